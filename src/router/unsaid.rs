//! Tells a required value that the model made up from one that the user gave.
//!
//! Neither sign is enough alone: "a dozen" gives a 12 that appears nowhere, and the model hesitates over
//! how much of a name to copy. A value that is both absent and a toss-up is an invention.

use serde_json::Value;

use crate::catalog::Tool;
use crate::chat::Message;

/// The probability below which a value that nobody said counts as a guess.
const MIN_CERTAINTY: f32 = 0.4;

/// The question to ask in place of this call, if it rests on an invented value.
pub fn question(
    tool: &Tool,
    arguments: &Value,
    messages: &[Message],
    certainty: impl Fn(&str, &Value) -> Option<f32>,
) -> Option<String> {
    let required = tool.schema["required"].as_array()?.iter().filter_map(Value::as_str);
    let is_invented = |key: &&str| {
        let value = &arguments[key];
        let is_guess = value == "" || certainty(key, value).is_some_and(|chance| chance < MIN_CERTAINTY);
        is_guess && tool.schema["properties"][key].get("default").is_none() && !was_said(value, messages)
    };
    let missing: Vec<String> =
        required.filter(is_invented).map(|key| describe(key, &tool.schema["properties"][key])).collect();
    (!missing.is_empty()).then(|| format!("What should I use for {}?", missing.join(" and ")))
}

/// Whether any word of a string or number occurs in the conversation. Other values are taken on trust.
fn was_said(value: &Value, messages: &[Message]) -> bool {
    let text = match value {
        Value::String(text) => text.to_lowercase(),
        Value::Number(number) => number.as_f64().unwrap_or_default().to_string(),
        _ => return true,
    };
    let said = |message: &Message| {
        let calls = message.calls.iter().map(|call| call.arguments.to_string());
        calls.chain([message.content.clone()]).collect::<Vec<_>>().join(" ").to_lowercase()
    };
    let conversation: Vec<String> = messages.iter().map(said).collect();
    let mut words = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    words.any(|word| conversation.iter().any(|turn| turn.contains(word)))
}

fn describe(key: &str, property: &Value) -> String {
    let name = key.replace('_', " ");
    match property["enum"].as_array().filter(|options| options.len() <= 6) {
        Some(options) => {
            let option = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            format!("{name} ({})", options.iter().map(option).collect::<Vec<_>>().join(", "))
        }
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chat::Role;

    #[test]
    fn only_an_absent_and_doubtful_value_is_asked_for() {
        let properties = json!({"room_name": {"type": "string"}, "mode": {"enum": ["wet", "dry"]}, "laps": {"type": "integer"}});
        let schema = json!({"type": "object", "properties": properties, "required": ["room_name", "mode"]});
        let tool = Tool::from_value(&json!({"name": "mop", "inputSchema": schema})).unwrap();
        let arguments = json!({"room_name": "Hall", "mode": "wet", "laps": 3});
        let ask = |request: &str, certainty: f32| {
            question(&tool, &arguments, &[Message::new(Role::User, request)], |_, _| Some(certainty))
        };
        assert_eq!(ask("mop", 0.1).unwrap(), "What should I use for room name and mode (wet, dry)?");
        assert_eq!(ask("wet mop the hall", 0.1), None);
        assert_eq!(ask("soak the corridor", 0.9), None);
    }
}
