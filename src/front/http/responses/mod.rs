//! Translates OpenAI's Responses protocol, which the Agents SDK and Pydantic AI speak by default.

mod input;
mod output;
mod store;

use std::sync::Arc;

use anyhow::{Result, ensure};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};

use self::output::Output;
pub use self::store::Store;
use super::body::{self, Body};
use super::error::ApiError;
use super::{chat, openai};
use crate::app::{ChatEvent, ChatRequest, Daemon, Reply};
use crate::router::Options;

/// These need state on the server that is not kept here. Ignoring one would change the answer.
const UNSUPPORTED: [&str; 3] = ["conversation", "prompt", "background"];

pub async fn create(
    State(daemon): State<Arc<Daemon>>,
    Extension(store): Extension<Arc<Store>>,
    body: Body,
) -> Result<Response, ApiError> {
    let streamed = body::flag(&body.fields, "stream").map_err(ApiError::bad)?.unwrap_or(false);
    let is_stored = body::flag(&body.fields, "store").map_err(ApiError::bad)?.unwrap_or(true);
    let mut history = store.recall(&body.fields["previous_response_id"])?;
    input::append(&mut history, &body.fields["input"]).map_err(ApiError::bad)?;
    let id = uuid::Uuid::new_v4().simple().to_string();
    let mut output = Output::new(&id, &body, &daemon.service.model.profile.model);
    let events =
        daemon.chat(request(body, &history, &daemon.service.options).map_err(ApiError::bad)?).await?;
    let response_id = output.id();
    let mut keep = move |reply: &Reply| {
        if is_stored {
            history.push(openai::message(reply));
            store.keep(&response_id, &history);
        }
    };
    if !streamed {
        let reply = events.reply().await?;
        keep(&reply);
        return Ok(Json(output.whole(&reply)).into_response());
    }
    let opening = output.opening();
    let rest = events.stream().await?.map(move |event| {
        if let Ok(ChatEvent::Done(reply)) = &event {
            keep(reply);
        }
        output.frames(event)
    });
    Ok(openai::event_stream(stream::iter([opening]).chain(rest)))
}

fn request(body: Body, history: &[Value], defaults: &Options) -> Result<ChatRequest> {
    let fields = &body.fields;
    for key in UNSUPPORTED {
        ensure!(
            fields[key].is_null() || fields[key] == false,
            "`{key}` is not supported; send the whole `input`, or a `previous_response_id`"
        );
    }
    ensure!(!history.is_empty(), "`input` is empty");
    // Instructions hold for one response, so they are no part of the stored history.
    let instructions = &fields["instructions"];
    ensure!(instructions.is_null() || instructions.is_string(), "`instructions` must be text");
    let system = instructions.as_str().filter(|text| !text.is_empty());
    let system = system.map(|text| json!({"role": "system", "content": text}));
    let messages = system.into_iter().chain(history.iter().cloned()).collect();
    let (options, compare) = body.options(defaults)?;
    let format = &fields["text"]["format"];
    let options = Options {
        max_tokens: body::count(&fields["max_output_tokens"], "max_output_tokens")?
            .unwrap_or(options.max_tokens),
        parallel_calls: body::flag(fields, "parallel_tool_calls")?.unwrap_or(true),
        format: openai::format(format, "text.format", "/schema")?,
        sampling: body::sampling(fields)?,
        ..options
    };
    chat::request(&body, &messages, options, compare)
}
