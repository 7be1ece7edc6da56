//! Search and embeddings. They need no language model, so they do not wait in its queue.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::Json;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::Gateway;
use super::body::{self, Body};
use super::error::ApiError;
use super::mcp::Offers;
use crate::chat::{Message, Role, parse_messages};
use crate::retrieval::Embedder;
use crate::router::{Found, Options};

const MAX_INPUTS: usize = 256;
/// Texts embedded between two checks for cancellation.
const BATCH: usize = 8;

pub async fn search(State(gateway): State<Arc<Gateway>>, body: Body) -> Result<Json<Found>, ApiError> {
    let (messages, options) = query(&body.fields, &gateway.options).map_err(ApiError::bad)?;
    let toolset = body.toolset().map_err(ApiError::bad)?;
    let ticket = gateway.lookups.admit()?;
    let (offer, _) = gateway
        .tools
        .offer(body.tools.as_ref(), Offers::all(gateway.tools.served()), toolset, &ticket)
        .await?;
    if offer.toolbox.catalog().is_empty() {
        return Err(ApiError::bad("there are no tools to search: send `tools`, or serve with --tools"));
    }
    let search = move |_: &_| {
        let _busy = gateway.meter.begin();
        let mut found = gateway.planner.search(&offer.toolbox, &messages, &options)?;
        found.warnings.extend(offer.warnings);
        Ok(Json(found))
    };
    ticket.blocking(search).await
}

fn query(fields: &Value, defaults: &Options) -> Result<(Vec<Message>, Options)> {
    let messages = match (fields["query"].as_str(), &fields["messages"]) {
        (Some(query), _) if !query.trim().is_empty() => vec![Message::new(Role::User, query)],
        (_, Value::Null) => bail!("a search needs text in `query`, or `messages`"),
        (_, messages) => parse_messages(messages)?,
    };
    let (top_k, budget) = (body::count(&fields["k"], "k")?, body::count(&fields["budget"], "budget")?);
    Ok((messages, Options { top_k, budget, ..defaults.clone() }))
}

pub async fn openai_embeddings(
    State(gateway): State<Arc<Gateway>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let encode: fn(&[f32]) -> Value = match body.fields["encoding_format"].as_str() {
        None | Some("float") => |vector| json!(vector),
        Some("base64") => {
            |vector| STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into()
        }
        Some(_) => return Err(ApiError::bad("`encoding_format` must be float or base64")),
    };
    let Embedded { vectors, tokens, report } = embed(&gateway, &body.fields).await?;
    let item = |(index, vector): (usize, &Vec<f32>)| json!({"object": "embedding", "index": index, "embedding": encode(vector)});
    Ok(Json(json!({
        "object": "list",
        "data": vectors.iter().enumerate().map(item).collect::<Value>(),
        "model": gateway.tools.embedder().name(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "shortlist": report,
    })))
}

pub async fn ollama_embeddings(
    State(gateway): State<Arc<Gateway>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let Embedded { vectors, tokens, report } = embed(&gateway, &body.fields).await?;
    let model = gateway.tools.embedder().name();
    Ok(Json(json!({"model": model, "embeddings": vectors, "prompt_eval_count": tokens, "shortlist": report})))
}

struct Embedded {
    vectors: Vec<Vec<f32>>,
    tokens: usize,
    report: Value,
}

async fn embed(gateway: &Gateway, fields: &Value) -> Result<Embedded, ApiError> {
    let (embedder, meter) = (gateway.tools.embedder().clone(), gateway.meter.clone());
    let inputs = inputs(fields, &embedder).map_err(ApiError::bad)?;
    let ticket = gateway.lookups.admit()?;
    let work = move |cancel: &crate::base::cancel::Cancel| {
        let (_busy, mut vectors) = (meter.begin(), Vec::new());
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        for batch in inputs.chunks(BATCH) {
            if cancel.is_cancelled() {
                return Err(ApiError::Deadline);
            }
            vectors.extend(embedder.embed(batch)?);
        }
        let counts: Vec<_> = inputs.iter().map(|input| embedder.count_tokens(input)).collect();
        let cut = inputs.iter().enumerate().filter(|(_, input)| !embedder.reads_whole(input));
        let warning = |(index, _): (usize, _)| {
            format!("only the first {} tokens of input {index} were read", counts[index])
        };
        let report = json!({"warnings": cut.map(warning).collect::<Vec<_>>()});
        Ok(Embedded { vectors, tokens: counts.iter().sum(), report })
    };
    ticket.blocking(work).await
}

fn inputs(fields: &Value, embedder: &Embedder) -> Result<Vec<String>> {
    let inputs = body::texts(&fields["input"]).context(
        "`input` must be text or an array of texts, not token ids; \
         in LangChain, set check_embedding_ctx_length=False",
    )?;
    ensure!((1..=MAX_INPUTS).contains(&inputs.len()), "`input` must hold from 1 to {MAX_INPUTS} texts");
    let dimensions = embedder.dimensions();
    let asked = body::count(&fields["dimensions"], "dimensions")?;
    ensure!(asked.is_none_or(|n| n == dimensions), "{} gives {dimensions} dimensions", embedder.name());
    Ok(inputs)
}
