//! Translates Ollama's chat protocol. The model is always loaded, so `keep_alive` has nothing to do.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use axum::Json;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};

use super::body::{self, Body};
use super::chat;
use super::error::ApiError;
use crate::app::{ChatEvent, ChatRequest, Daemon, Event, Reply};
use crate::base::digest::Digest;
use crate::router::{Finish, Options};

/// The release of Ollama whose protocol is spoken. Clients turn features off for lower ones.
const PROTOCOL_VERSION: &str = "0.12.0";

pub async fn version() -> Json<Value> {
    Json(json!({"version": PROTOCOL_VERSION, "shortlist": env!("CARGO_PKG_VERSION")}))
}

/// Answers `/api/tags` and `/api/ps`.
pub async fn tags(State(daemon): State<Arc<Daemon>>) -> Json<Value> {
    let describe = |name: &String| {
        json!({
            "name": name,
            "model": name,
            "modified_at": daemon.started.to_string(),
            "size": daemon.service.model.bytes,
            "digest": Digest::of([name]).to_string(),
            "details": {"format": "gguf"},
        })
    };
    Json(json!({"models": daemon.service.model.names().await.iter().map(describe).collect::<Value>()}))
}

pub async fn show(State(daemon): State<Arc<Daemon>>, _: Body) -> Json<Value> {
    Json(json!({
        "modified_at": daemon.started.to_string(),
        "details": {"format": "gguf"},
        "model_info": {"general.name": daemon.service.model.profile.model},
        "capabilities": ["completion", "tools"],
    }))
}

/// Every name is served already, so nothing is fetched.
pub async fn pull(_: Body) -> Response {
    ndjson(line(&json!({"status": "success"})).into())
}

pub async fn chat(State(daemon): State<Arc<Daemon>>, body: Body) -> Result<Response, ApiError> {
    let streamed = body::flag(&body.fields, "stream").map_err(ApiError::bad)?.unwrap_or(true);
    let (model, messages) = (body.model(&daemon.service.model.profile.model), &body.fields["messages"]);
    // This is how clients ask for a model to be loaded.
    if body.fields["model"].is_string() && (messages.is_null() || *messages == json!([])) {
        let mut loaded = part(&model, "");
        (loaded["done"], loaded["done_reason"]) = (true.into(), "load".into());
        return Ok(ndjson(line(&loaded).into()));
    }
    let events = daemon.chat(request(body, &daemon.service.options).map_err(ApiError::bad)?).await?;
    if !streamed {
        let reply = events.reply().await?;
        return Ok(
            Json(finished(with_calls(part(&model, &reply.answer.text), &reply), &reply)).into_response()
        );
    }
    let lines = events.stream().await?.map(move |event| Ok::<_, Infallible>(lines(&model, event)));
    Ok(ndjson(axum::body::Body::from_stream(lines)))
}

fn request(body: Body, defaults: &Options) -> Result<ChatRequest> {
    let (fields, settings) = (&body.fields, &body.fields["options"]);
    ensure!(settings.is_null() || settings.is_object(), "`options` must be an object");
    let (options, compare) = body.options(defaults)?;
    let options = Options {
        max_tokens: match body::number(settings, "num_predict", -2.0..=f64::from(u32::MAX))? {
            None => options.max_tokens,
            Some(limit) if limit < 1.0 => body::MAX_COUNT as usize,
            Some(limit) => limit as usize,
        },
        format: format(&fields["format"])?,
        sampling: body::sampling(settings)?,
        stop: body::stop(settings)?,
        ..options
    };
    chat::request(&body, &fields["messages"], options, compare)
}

fn format(value: &Value) -> Result<Option<Value>> {
    Ok(match value {
        Value::Object(_) => Some(value.clone()),
        _ if value == "json" => Some(json!({"type": "object"})),
        _ if value.is_null() || value == "" => None,
        _ => bail!("`format` must be \"json\" or a JSON Schema"),
    })
}

fn lines(model: &str, event: Event) -> String {
    match event {
        Ok(ChatEvent::Text(text)) => line(&part(model, &text)),
        Ok(ChatEvent::Done(reply)) => {
            let calls = (!reply.labels.is_empty()).then(|| line(&with_calls(part(model, ""), &reply)));
            calls.unwrap_or_default() + &line(&finished(part(model, ""), &reply))
        }
        Err(error) => line(&ApiError::from(error).ollama_body()),
    }
}

fn part(model: &str, text: &str) -> Value {
    json!({
        "model": model,
        "created_at": jiff::Timestamp::now().to_string(),
        "message": {"role": "assistant", "content": text},
        "done": false,
    })
}

fn with_calls(mut part: Value, reply: &Reply) -> Value {
    if !reply.labels.is_empty() {
        let call = |(index, (id, name, arguments))| json!({"id": id, "function": {"index": index, "name": name, "arguments": arguments}});
        part["message"]["tool_calls"] = reply.calls().enumerate().map(call).collect();
    }
    part
}

fn finished(mut part: Value, reply: &Reply) -> Value {
    let (record, nanoseconds) = (&reply.answer.record, |ms: f64| json!((ms * 1e6) as u64));
    part["done"] = true.into();
    part["done_reason"] = if record.finish == Finish::Length { "length" } else { "stop" }.into();
    part["total_duration"] = nanoseconds(record.latency_ms.total);
    part["load_duration"] = 0.into();
    part["prompt_eval_count"] = record.prompt_tokens.into();
    part["prompt_eval_duration"] = nanoseconds(record.latency_ms.prefill);
    part["eval_count"] = record.completion_tokens.into();
    part["eval_duration"] = nanoseconds(record.latency_ms.decode);
    part["shortlist"] = chat::report(reply);
    part
}

fn line(value: &Value) -> String {
    body::one_line(value) + "\n"
}

fn ndjson(body: axum::body::Body) -> Response {
    ([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}
