//! Messages and calls, and how they are read from what clients send.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    #[serde(alias = "function")]
    Tool,
}

/// A tool call, with the catalog's own names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub name: String,
    #[serde(default)]
    pub server: Option<String>,
    /// An object. In history only, a string holds arguments that were not valid JSON.
    pub arguments: Value,
}

/// One turn of a conversation. Tool results pair with the calls before them by order.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// The calls that an assistant message made.
    pub calls: Vec<Call>,
    /// The id of its first call, if the client kept that.
    pub call_id: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), calls: Vec::new(), call_id: None }
    }

    /// The message in OpenAI's shape, with arguments as objects. `parse_messages` reads it back.
    pub fn to_json(&self) -> Value {
        let mut message = json!({"role": self.role, "content": self.content});
        if !self.calls.is_empty() {
            let call = |call| json!({"type": "function", "function": call});
            message["tool_calls"] = self.calls.iter().map(call).collect();
        }
        message
    }
}

/// Reads a `messages` array as OpenAI and Ollama clients write it.
///
/// Results that carry a `tool_call_id` are put in the order of their calls.
pub fn parse_messages(messages: &Value) -> Result<Vec<Message>> {
    let list = messages.as_array().context("`messages` must be an array")?;
    ensure!(!list.is_empty(), "`messages` is empty");
    in_call_order(list)
        .into_iter()
        .map(|(index, message)| parse_message(message).with_context(|| format!("messages[{index}]")))
        .collect()
}

fn in_call_order(list: &[Value]) -> Vec<(usize, &Value)> {
    let mut ordered: Vec<_> = list.iter().enumerate().collect();
    for turn in ordered.chunk_by_mut(|_, (_, next)| next["role"] == "tool") {
        let ((_, first), results) = turn.split_first_mut().expect("chunks are never empty");
        if let Some(calls) = first["tool_calls"].as_array() {
            results.sort_by_cached_key(|(_, result)| {
                let answered = |call: &Value| call["id"].is_string() && call["id"] == result["tool_call_id"];
                calls.iter().position(answered).unwrap_or(usize::MAX)
            });
        }
    }
    ordered
}

fn parse_message(message: &Value) -> Result<Message> {
    ensure!(message.is_object(), "a message must be an object with `role` and `content`");
    let role =
        Role::deserialize(&message["role"]).ok().context("`role` must be system, user, assistant or tool")?;
    ensure!(message["images"].as_array().is_none_or(Vec::is_empty), "images are not supported, only text");
    let calls = match &message["tool_calls"] {
        Value::Null => Vec::new(),
        Value::Array(calls) => calls.iter().map(parse_call).collect::<Result<_>>()?,
        _ => bail!("`tool_calls` must be an array"),
    };
    let content = match &message["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_part).collect::<Result<Vec<_>>>()?.join("\n"),
        structured if role == Role::Tool => structured.to_string(),
        _ => bail!("`content` must be text or an array of text parts"),
    };
    let call_id = message["tool_calls"][0]["id"].as_str().map(String::from);
    Ok(Message { role, content, calls, call_id })
}

fn text_part(part: &Value) -> Result<&str> {
    part.as_str()
        .or(part["text"].as_str())
        .or(part["refusal"].as_str())
        .with_context(|| format!("content of type {} is not supported, only text", part["type"]))
}

fn parse_call(call: &Value) -> Result<Call> {
    let function = call.get("function").unwrap_or(call);
    let name = function["name"].as_str().context("a tool call needs a `name`")?;
    let arguments = match &function["arguments"] {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        // A cut-off call stays as raw text, so that it cannot fail every later turn.
        Value::String(text) => {
            serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or(json!(text))
        }
        other => other.clone(),
    };
    Ok(Call { name: name.to_owned(), server: function["server"].as_str().map(str::to_owned), arguments })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_follow_the_order_of_their_calls() {
        let call = |id| json!({"id": id, "function": {"name": id, "arguments": "{\"x\": 1}"}});
        let messages = parse_messages(&json!([
            {"role": "assistant", "content": null, "tool_calls": [call("a"), call("b")]},
            {"role": "tool", "tool_call_id": "b", "content": "second"},
            {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "first"}]},
        ]))
        .unwrap();
        assert_eq!(messages[0].calls[0].arguments, json!({"x": 1}));
        assert_eq!([&messages[1].content, &messages[2].content], ["first", "second"]);
    }

    #[test]
    fn cut_off_arguments_are_kept_as_text() {
        let calls = json!([{"function": {"name": "a", "arguments": "{\"x\": "}}]);
        let messages = parse_messages(&json!([{"role": "assistant", "tool_calls": calls}])).unwrap();
        assert_eq!(messages[0].calls[0].arguments, json!("{\"x\": "));
        assert_eq!(parse_messages(&json!([messages[0].to_json()])).unwrap(), messages);
    }

    #[test]
    fn a_bad_message_is_named() {
        let error = parse_messages(&json!([{"role": "user", "content": "hi"}, {"role": "robot"}]));
        assert!(format!("{:#}", error.unwrap_err()).starts_with("messages[1]: `role` must be"));
    }
}
