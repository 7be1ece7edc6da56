//! Turns the items of a request's `input` into the messages of OpenAI's chat protocol.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use crate::base::text::head;
use crate::chat::parse_messages;

/// How much of an unknown type an error repeats.
const QUOTED_BYTES: usize = 64;

pub fn append(messages: &mut Vec<Value>, input: &Value) -> Result<()> {
    match input {
        Value::Null => {}
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                let message = message(item).with_context(|| format!("input[{index}]"))?;
                message.into_iter().for_each(|message| push(messages, message));
            }
        }
        _ => bail!("`input` must be text or an array of items"),
    }
    Ok(())
}

/// `None` for another model's reasoning, which ours cannot read.
fn message(item: &Value) -> Result<Option<Value>> {
    ensure!(item.is_object(), "an item must be an object");
    let message = match item["type"].as_str().unwrap_or("message") {
        "message" => json!({"role": item["role"], "content": item["content"]}),
        "function_call" => {
            let function = json!({"name": item["name"], "arguments": item["arguments"]});
            json!({"role": "assistant", "tool_calls": [{"id": item["call_id"], "function": function}]})
        }
        "function_call_output" => {
            json!({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        }
        "reasoning" => return Ok(None),
        kind => bail!(
            "items of type {:?} are not supported, only message, function_call and function_call_output",
            head(kind, QUOTED_BYTES)
        ),
    };
    // It is read here as well as later, so that an error names the item and not a message.
    parse_messages(&json!([message])).map_err(|error| anyhow!("{}", error.root_cause()))?;
    Ok(Some(message))
}

/// A reply's text and each of its calls are separate items, and one message.
fn push(messages: &mut Vec<Value>, message: Value) {
    match (messages.last_mut(), message["tool_calls"].get(0)) {
        (Some(last), Some(call)) if last["role"] == "assistant" => match &mut last["tool_calls"] {
            Value::Array(calls) => calls.push(call.clone()),
            none => *none = json!([call]),
        },
        _ => messages.push(message),
    }
}
