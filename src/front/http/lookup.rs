//! Search and embeddings. They need no language model, so they do not wait in its queue.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::Json;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::body::{self, Body};
use super::error::{ApiError, JsonReply};
use crate::app::{Daemon, Error};
use crate::chat::{Conversation, parse_messages};
use crate::retrieval::Embedder;
use crate::router::{self, Found, Options, Request};

const MAX_INPUTS: usize = 256;
/// Texts embedded between two checks for cancellation.
const BATCH: usize = 8;

pub async fn search(State(daemon): State<Arc<Daemon>>, body: Body) -> Result<Json<Found>, ApiError> {
    let request = query(&body.fields, &daemon.service.options).map_err(ApiError::bad)?;
    let toolset = body.toolset().map_err(ApiError::bad)?;
    let ticket = daemon.lookups.enter()?;
    let all = daemon.service.served.current().all;
    let catalog = all.source().clone();
    let offer = daemon.request_tools.offer(body.tools.as_ref(), all, catalog, toolset, &ticket).await?;
    if offer.toolbox.catalog().is_empty() {
        return Err(ApiError::bad("there are no tools to search: send `tools`, or serve with --tools"));
    }
    let search = move |_: &_| {
        let _busy = daemon.service.meter.begin();
        let mut found = router::search(&daemon.service.model.planner, &offer.toolbox, &request)?;
        found.warnings.extend(offer.warnings);
        Ok(Json(found))
    };
    Ok(ticket.blocking(search).await?)
}

fn query(fields: &Value, defaults: &Options) -> Result<Request> {
    let conversation = match (fields["query"].as_str(), &fields["messages"]) {
        (Some(query), _) if !query.trim().is_empty() => Conversation::of(query),
        (_, Value::Null) => bail!("a search needs text in `query`, or `messages`"),
        (_, messages) => parse_messages(messages)?.into_iter().collect(),
    };
    let (top_k, budget) = (body::count(&fields["k"], "k")?, body::count(&fields["budget"], "budget")?);
    Ok(Request { conversation, options: Options { top_k, budget, ..defaults.clone() } })
}

pub async fn openai_embeddings(State(daemon): State<Arc<Daemon>>, body: Body) -> JsonReply {
    let encode: fn(&[f32]) -> Value = match body.fields["encoding_format"].as_str() {
        None | Some("float") => |vector| json!(vector),
        Some("base64") => {
            |vector| STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into()
        }
        Some(_) => return Err(ApiError::bad("`encoding_format` must be float or base64")),
    };
    let (vectors, tokens, report) = embed(&daemon, &body.fields).await?;
    let item = |(index, vector): (usize, &Vec<f32>)| json!({"object": "embedding", "index": index, "embedding": encode(vector)});
    Ok(Json(json!({
        "object": "list",
        "data": vectors.iter().enumerate().map(item).collect::<Value>(),
        "model": daemon.service.served.indexer.embedder().name(),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "shortlist": report,
    })))
}

pub async fn ollama_embeddings(State(daemon): State<Arc<Daemon>>, body: Body) -> JsonReply {
    let (vectors, tokens, report) = embed(&daemon, &body.fields).await?;
    let model = daemon.service.served.indexer.embedder().name();
    Ok(Json(json!({"model": model, "embeddings": vectors, "prompt_eval_count": tokens, "shortlist": report})))
}

/// The vectors, the tokens read, and what goes under `shortlist` in the reply.
async fn embed(daemon: &Daemon, fields: &Value) -> Result<(Vec<Vec<f32>>, usize, Value), ApiError> {
    let (embedder, meter) = (daemon.service.served.indexer.embedder().clone(), daemon.service.meter.clone());
    let inputs = inputs(fields, &embedder).map_err(ApiError::bad)?;
    let ticket = daemon.lookups.enter()?;
    let work = move |cancel: &crate::base::cancel::Cancel| {
        let (_busy, mut vectors) = (meter.begin(), Vec::new());
        let inputs: Vec<_> = inputs.iter().map(String::as_str).collect();
        for batch in inputs.chunks(BATCH) {
            if cancel.is_cancelled() {
                return Err(Error::CANCELLED);
            }
            vectors.extend(embedder.embed(batch)?);
        }
        let counts: Vec<_> = inputs.iter().map(|input| embedder.count_tokens(input)).collect();
        let cut = inputs.iter().enumerate().filter(|(_, input)| !embedder.reads_whole(input));
        let warning = |(index, _): (usize, _)| {
            format!("only the first {} tokens of input {index} were read", counts[index])
        };
        let report = json!({"warnings": cut.map(warning).collect::<Vec<_>>()});
        Ok((vectors, counts.iter().sum(), report))
    };
    Ok(ticket.blocking(work).await?)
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
