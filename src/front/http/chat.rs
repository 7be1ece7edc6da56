//! What the chat protocols have in common.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::body::Body;
use super::error::ApiError;
use super::open_webui;
use crate::app::{ChatRequest, Reply, ToolList};
use crate::chat::parse_messages;
use crate::router::{Options, Request, ToolChoice};

/// The request in `body`. `messages` and `options` are what its protocol has made of its own fields.
pub fn request(body: &Body, messages: &Value, mut options: Options, compare: bool) -> Result<ChatRequest> {
    let conversation = open_webui::with_documents_apart(parse_messages(messages)?.into_iter().collect());
    let (choice, tools) = choice_and_tools(body)?;
    let has_tools = tools.is_some();
    let is_side_task = !has_tools && open_webui::is_side_task(&conversation);
    let wants_text = choice.is_none() && (is_side_task || !has_tools && options.format.is_some());
    options.tool_choice = choice.unwrap_or_default();
    options.model = body.fields["model"].as_str().map(String::from);
    // A side task's words never come again, so they should not push others out of the cache.
    options.fresh = compare || is_side_task;
    let request = Request { conversation, options };
    Ok(ChatRequest { request, toolset: body.toolset()?, tools, compare, wants_text })
}

/// The request's `tool_choice`, and its tools as far as that allows them.
fn choice_and_tools(body: &Body) -> Result<(Option<ToolChoice>, Option<ToolList>)> {
    let value = &body.fields["tool_choice"];
    if value["type"] != "allowed_tools" {
        return Ok((choice(value)?, body.tools.clone()));
    }
    // The chat protocol nests what the Responses protocol writes flat.
    let allowed = value.get("allowed_tools").unwrap_or(value);
    let listed = allowed["tools"].as_array().context("`allowed_tools` needs an array of `tools`")?;
    let names: Vec<_> = listed.iter().filter_map(function_name).map(String::from).collect();
    let tools = body.tools.as_ref().context("`allowed_tools` needs the request's own `tools`")?;
    Ok(match choice(&allowed["mode"])? {
        Some(ToolChoice::Required) if names.is_empty() => bail!("`allowed_tools` names no function to call"),
        _ if names.is_empty() => (Some(ToolChoice::None), Some(tools.clone())),
        mode => (mode, Some(tools.only(names))),
    })
}

fn function_name(value: &Value) -> Option<&str> {
    value["function"]["name"].as_str().or(value["name"].as_str().filter(|_| value["type"] == "function"))
}

fn choice(value: &Value) -> Result<Option<ToolChoice>> {
    Ok(Some(match (value.as_str(), function_name(value)) {
        _ if value.is_null() => return Ok(None),
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required" | "any"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.into()),
        _ => bail!("`tool_choice` must be auto, none, required, allowed_tools, or a function with a name"),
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
