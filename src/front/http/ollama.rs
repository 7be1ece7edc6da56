//! Translates Ollama's protocol. The model is always loaded, so `keep_alive` has nothing to do.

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
/// When the model is unloaded. Without such a time, `ollama ps` says that it is stopping.
const NEVER: &str = "2999-01-01T00:00:00Z";

pub async fn version() -> Json<Value> {
    Json(json!({"version": PROTOCOL_VERSION, "shortlist": env!("CARGO_PKG_VERSION")}))
}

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

pub async fn running(State(daemon): State<Arc<Daemon>>) -> Json<Value> {
    let model = &daemon.service.model;
    let gpu_bytes = if model.profile.device == "cuda" { model.bytes } else { 0 };
    let mut listed = tags(State(daemon)).await;
    for model in listed["models"].as_array_mut().into_iter().flatten() {
        (model["expires_at"], model["size_vram"]) = (NEVER.into(), gpu_bytes.into());
    }
    listed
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
    answer(&daemon, &body, &body.fields["messages"], Route::Chat).await
}

pub async fn generate(State(daemon): State<Arc<Daemon>>, body: Body) -> Result<Response, ApiError> {
    let messages = prompt_as_messages(&body.fields).map_err(ApiError::bad)?;
    answer(&daemon, &body, &messages, Route::Generate).await
}

async fn answer(
    daemon: &Arc<Daemon>,
    body: &Body,
    messages: &Value,
    route: Route,
) -> Result<Response, ApiError> {
    let streamed = body::flag(&body.fields, "stream").map_err(ApiError::bad)?.unwrap_or(true);
    let parts = Parts { model: body.model(&daemon.service.model.profile.model), route };
    // This is how clients ask for a model to be loaded.
    if body.fields["model"].is_string() && (messages.is_null() || *messages == json!([])) {
        let mut loaded = parts.part("");
        (loaded["done"], loaded["done_reason"]) = (true.into(), "load".into());
        return Ok(ndjson(line(&loaded).into()));
    }
    let events =
        daemon.chat(request(body, messages, &daemon.service.options).map_err(ApiError::bad)?).await?;
    if !streamed {
        let reply = events.reply().await?;
        return Ok(Json(finished(parts.with_calls(&reply.answer.text, &reply), &reply)).into_response());
    }
    let lines = events.stream().await?.map(move |event| Ok::<_, Infallible>(parts.lines(event)));
    Ok(ndjson(axum::body::Body::from_stream(lines)))
}

fn prompt_as_messages(fields: &Value) -> Result<Value> {
    // Each of these is a way round the chat template, and so round the tools. Clients send them empty.
    for key in ["raw", "template", "suffix", "context"] {
        let is_unset = [Value::Null, json!(false), json!(""), json!([])].contains(&fields[key]);
        ensure!(is_unset, "`{key}` is not supported; send a `prompt` alone, or a conversation to /api/chat");
    }
    ensure!(fields["images"].as_array().is_none_or(Vec::is_empty), "images are not supported, only text");
    let message = |key: &str, role| match &fields[key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok((!text.is_empty()).then(|| json!({"role": role, "content": text}))),
        _ => bail!("`{key}` must be text"),
    };
    let (system, prompt) = (message("system", "system")?, message("prompt", "user")?);
    ensure!(prompt.is_some() || fields["model"].is_string(), "`prompt` is empty");
    Ok(prompt.map_or(Value::Null, |prompt| system.into_iter().chain([prompt]).collect()))
}

fn request(body: &Body, messages: &Value, defaults: &Options) -> Result<ChatRequest> {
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
    chat::request(body, messages, options, compare)
}

fn format(value: &Value) -> Result<Option<Value>> {
    Ok(match value {
        Value::Object(_) => Some(value.clone()),
        _ if value == "json" => Some(json!({"type": "object"})),
        _ if value.is_null() || value == "" => None,
        _ => bail!("`format` must be \"json\" or a JSON Schema"),
    })
}

#[derive(Clone, Copy)]
enum Route {
    Chat,
    Generate,
}

/// What every part of one reply repeats.
struct Parts {
    model: String,
    route: Route,
}

impl Parts {
    fn lines(&self, event: Event) -> String {
        match event {
            Ok(ChatEvent::Text(text)) => line(&self.part(&text)),
            Ok(ChatEvent::Preview(_)) => String::new(),
            Ok(ChatEvent::Done(reply)) => {
                let calls = (!reply.labels.is_empty()).then(|| line(&self.with_calls("", &reply)));
                calls.unwrap_or_default() + &line(&finished(self.part(""), &reply))
            }
            Err(error) => line(&ApiError::from(error).ollama_body()),
        }
    }

    fn part(&self, text: &str) -> Value {
        let (key, content) = match self.route {
            Route::Chat => ("message", json!({"role": "assistant", "content": text})),
            Route::Generate => ("response", json!(text)),
        };
        json!({"model": self.model, "created_at": jiff::Timestamp::now().to_string(), key: content, "done": false})
    }

    fn with_calls(&self, text: &str, reply: &Reply) -> Value {
        let mut part = self.part(text);
        match self.route {
            _ if reply.labels.is_empty() => {}
            Route::Chat => {
                let call = |(index, (id, name, arguments))| json!({"id": id, "function": {"index": index, "name": name, "arguments": arguments}});
                part["message"]["tool_calls"] = reply.calls().enumerate().map(call).collect();
            }
            // Its clients read only text, so each call is a line of JSON after any other text.
            Route::Generate => {
                let call =
                    |(_, name, arguments)| body::one_line(&json!({"name": name, "arguments": arguments}));
                let before = (!reply.answer.text.is_empty()).then(|| text.to_owned());
                let lines: Vec<_> = before.into_iter().chain(reply.calls().map(call)).collect();
                part["response"] = lines.join("\n").into();
            }
        }
        part
    }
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
