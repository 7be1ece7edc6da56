//! Translates OpenAI's chat protocol.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use axum::Json;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, Stream, StreamExt};
use serde_json::{Value, json};

use super::body::{self, Body};
use super::chat;
use super::error::ApiError;
use crate::app::{ChatEvent, ChatRequest, Daemon, Event, Reply};
use crate::router::Options;

pub async fn models(State(daemon): State<Arc<Daemon>>) -> Json<Value> {
    let models: Value =
        daemon.service.model.names().await.iter().map(|name| describe(&daemon, name)).collect();
    Json(json!({"object": "list", "data": models}))
}

pub async fn model(State(daemon): State<Arc<Daemon>>, Path(name): Path<String>) -> Json<Value> {
    Json(describe(&daemon, &name))
}

fn describe(daemon: &Daemon, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": daemon.started.as_second(), "owned_by": "shortlist"})
}

pub async fn chat(State(daemon): State<Arc<Daemon>>, body: Body) -> Result<Response, ApiError> {
    let streamed = body::flag(&body.fields, "stream").map_err(ApiError::bad)?.unwrap_or(false);
    let completion = Completion {
        id: format!("chatcmpl-{}", uuid::Uuid::new_v4().simple()),
        created: jiff::Timestamp::now().as_second(),
        model: body.model(&daemon.service.model.profile.model),
        usage_chunk: body.fields["stream_options"]["include_usage"] == true,
    };
    let events = daemon.chat(request(body, &daemon.service.options).map_err(ApiError::bad)?).await?;
    if !streamed {
        return Ok(Json(completion.whole(&*events.reply().await?)).into_response());
    }
    // Home Assistant takes the role only from a chunk without calls.
    let opening = sse(&completion.chunk(json!({"role": "assistant", "content": ""}), Value::Null));
    let rest = events.stream().await?.map(move |event| completion.frames(event));
    Ok(event_stream(stream::iter([opening]).chain(rest)))
}

pub fn event_stream(frames: impl Stream<Item = String> + Send + 'static) -> Response {
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, axum::body::Body::from_stream(frames.map(Ok::<_, Infallible>))).into_response()
}

fn request(body: Body, defaults: &Options) -> Result<ChatRequest> {
    let fields = &body.fields;
    ensure!(body::count(&fields["n"], "n")?.is_none_or(|n| n == 1), "`n` must be 1");
    ensure!(fields["functions"].is_null(), "`functions` is not supported; send them as `tools`");
    let (options, compare) = body.options(defaults)?;
    let limit = ["max_completion_tokens", "max_tokens"].into_iter().find(|key| !fields[key].is_null());
    let options = Options {
        max_tokens: match limit {
            // llama-server's clients send -1 to ask for no limit.
            Some(key) if fields[key] == -1 => body::MAX_COUNT as usize,
            Some(key) => body::count(&fields[key], key)?.unwrap_or(options.max_tokens),
            None => options.max_tokens,
        },
        parallel_calls: body::flag(fields, "parallel_tool_calls")?.unwrap_or(true),
        format: format(&fields["response_format"], "response_format", "/json_schema/schema")?,
        sampling: body::sampling(fields)?,
        stop: body::stop(fields)?,
        ..options
    };
    chat::request(&body, &fields["messages"], options, compare)
}

/// The schema that the field `name` asks for. Each of OpenAI's protocols keeps it at a `pointer` of its own.
pub fn format(value: &Value, name: &str, pointer: &str) -> Result<Option<Value>> {
    Ok(match value["type"].as_str() {
        _ if value.is_null() => None,
        Some("text") => None,
        Some("json_object") => Some(value.get("schema").cloned().unwrap_or(json!({"type": "object"}))),
        Some("json_schema") => {
            let schema = value.pointer(pointer).filter(|schema| schema.is_object());
            let place = pointer[1..].replace('/', ".");
            Some(schema.with_context(|| format!("`{name}` needs an object at `{place}`"))?.clone())
        }
        _ => bail!("the type of `{name}` must be text, json_object or json_schema"),
    })
}

/// What every part of one reply repeats.
struct Completion {
    id: String,
    created: i64,
    model: String,
    usage_chunk: bool,
}

impl Completion {
    fn object(&self, kind: &str, choices: Value) -> Value {
        json!({"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices})
    }

    fn whole(&self, reply: &Reply) -> Value {
        let choice =
            json!({"index": 0, "message": message(reply), "finish_reason": reply.answer.record.finish});
        with_costs(self.object("chat.completion", json!([choice])), reply)
    }

    fn chunk(&self, delta: Value, finish: Value) -> Value {
        self.object("chat.completion.chunk", json!([{"index": 0, "delta": delta, "finish_reason": finish}]))
    }

    fn frames(&self, event: Event) -> String {
        match event {
            Ok(ChatEvent::Text(text)) => sse(&self.chunk(json!({"content": text}), Value::Null)),
            Ok(ChatEvent::Preview(answer)) => {
                let mut chunk = self.chunk(json!({}), Value::Null);
                chunk["shortlist_preview"] = json!(answer);
                sse(&chunk)
            }
            Ok(ChatEvent::Done(reply)) => {
                self.ending(&reply).iter().map(sse).collect::<String>() + "data: [DONE]\n\n"
            }
            Err(error) => sse(&ApiError::from(error).openai_body()),
        }
    }

    /// Each call whole in a chunk of its own, then the finish with an empty delta, as all clients can read.
    fn ending(&self, reply: &Reply) -> Vec<Value> {
        let call_chunk = |(index, mut call): (usize, Value)| {
            call["index"] = index.into();
            self.chunk(json!({"tool_calls": [call]}), Value::Null)
        };
        let mut chunks: Vec<_> = calls(reply).into_iter().enumerate().map(call_chunk).collect();
        let mut finish = self.chunk(json!({}), json!(reply.answer.record.finish));
        if self.usage_chunk {
            chunks.extend([finish, with_costs(self.object("chat.completion.chunk", json!([])), reply)]);
        } else {
            finish["shortlist"] = chat::report(reply);
            chunks.push(finish);
        }
        chunks
    }
}

/// The reply as a message, which is also how it comes back in a later request.
pub fn message(reply: &Reply) -> Value {
    let (text, calls) = (&reply.answer.text, calls(reply));
    let content = (calls.is_empty() || !text.is_empty()).then_some(text);
    let mut message = json!({"role": "assistant", "content": content});
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn calls(reply: &Reply) -> Vec<Value> {
    let call = |(id, name, arguments): (_, _, &Value)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}});
    reply.calls().map(call).collect()
}

fn with_costs(mut object: Value, reply: &Reply) -> Value {
    let record = &reply.answer.record;
    object["usage"] = json!({
        "prompt_tokens": record.prompt_tokens,
        "completion_tokens": record.completion_tokens,
        "total_tokens": record.prompt_tokens + record.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
    });
    object["shortlist"] = chat::report(reply);
    object
}

fn sse(event: &Value) -> String {
    format!("data: {}\n\n", body::one_line(event))
}
