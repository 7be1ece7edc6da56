//! What the chat protocols have in common.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::body::Body;
use super::error::ApiError;
use crate::app::{ChatRequest, Reply};
use crate::chat::{Conversation, parse_messages};
use crate::router::{Options, Request, ToolChoice};

/// How Open WebUI opens its requests for titles, tags and follow-ups.
const SIDE_TASK: &str = "### Task:";

/// The request in `body`. `options` are what its protocol has made of its own fields.
pub fn request(body: Body, mut options: Options, compare: bool) -> Result<ChatRequest> {
    let conversation: Conversation = parse_messages(&body.fields["messages"])?.into_iter().collect();
    let (choice, has_tools) = (choice(&body.fields["tool_choice"])?, body.tools.is_some());
    let is_side_task =
        !has_tools && conversation.new_request().is_some_and(|words| words.starts_with(SIDE_TASK));
    let wants_text = choice.is_none() && (is_side_task || !has_tools && options.format.is_some());
    options.tool_choice = choice.unwrap_or_default();
    options.model = body.fields["model"].as_str().map(String::from);
    // A side task's words never come again, so they should not push others out of the cache.
    options.fresh = compare || is_side_task;
    let request = Request { conversation, options };
    Ok(ChatRequest { request, toolset: body.toolset()?, tools: body.tools, compare, wants_text })
}

fn choice(value: &Value) -> Result<Option<ToolChoice>> {
    Ok(Some(match (value.as_str(), value["function"]["name"].as_str()) {
        _ if value.is_null() => return Ok(None),
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required" | "any"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => bail!("`tool_choice` must be auto, none, required, or a function with a name"),
    }))
}

/// What a reply carries under `shortlist`.
pub fn report(reply: &Reply) -> Value {
    let mut report = json!(reply.answer.record);
    match &reply.baseline {
        Some(Ok(baseline)) => report["baseline"] = json!(baseline),
        Some(Err(error)) => report["baseline"] = ApiError::from(error).openai_body(),
        None => {}
    }
    report
}
