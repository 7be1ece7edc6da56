//! What makes up for the parts of OpenAI's protocol that Ollama leaves out.

use serde_json::{Map, Value, json};

/// All that Ollama shows its model of a property's schema.
const KEPT: [&str; 7] = ["type", "description", "enum", "items", "properties", "required", "anyOf"];

/// Changes the request `body` for Ollama. Returns whether its reply will be a call written as text.
pub fn adapt(body: &mut Value) -> bool {
    // A model that can think does so by default, and may reach the token limit before it answers.
    body["reasoning_effort"] = "none".into();
    // `tool_choice` is ignored, but a response format is enforced.
    let format =
        body["tools"].as_array().filter(|_| body["tool_choice"] == "required").map(|tools| one_call(tools));
    for tool in body.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten() {
        describe_properties(&mut tool["function"]["parameters"]);
    }
    let Some(schema) = format else { return false };
    body["response_format"] =
        json!({"type": "json_schema", "json_schema": {"name": "call", "schema": schema}});
    true
}

/// The schema of `{"name", "arguments"}` for any one of `tools`.
fn one_call(tools: &[Value]) -> Value {
    let (mut definitions, mut calls) = (Map::new(), Vec::new());
    for (number, tool) in tools.iter().enumerate() {
        let (key, mut arguments) = (format!("tool{number}"), tool["function"]["parameters"].clone());
        let place = format!("#/$defs/{key}");
        move_references(&mut arguments, &place);
        definitions.insert(key, arguments);
        calls.push(json!({
            "type": "object",
            "properties": {"name": {"const": tool["function"]["name"]}, "arguments": {"$ref": place}},
            "required": ["name", "arguments"],
            "additionalProperties": false,
        }));
    }
    json!({"anyOf": calls, "$defs": definitions})
}

/// Points the references of a schema at its new `place` within another.
fn move_references(schema: &mut Value, place: &str) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| move_references(item, place)),
        Value::Object(fields) => {
            if let Some(Value::String(reference)) = fields.get_mut("$ref") {
                *reference = reference.replacen('#', place, 1);
            }
            fields.values_mut().for_each(|value| move_references(value, place));
        }
        _ => {}
    }
}

fn describe_properties(schema: &mut Value) {
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(Map::values_mut).for_each(describe);
}

/// Repeats in a property's description what Ollama would drop, such as its bounds.
fn describe(property: &mut Value) {
    describe_properties(property);
    property.get_mut("anyOf").and_then(Value::as_array_mut).into_iter().flatten().for_each(describe);
    let fields = property.as_object().into_iter().flatten().filter(|(key, _)| !KEPT.contains(&key.as_str()));
    let dropped: Vec<_> = fields.map(|(key, value)| format!("{key}: {value}")).collect();
    if !dropped.is_empty() {
        let description = property["description"].as_str().unwrap_or_default();
        property["description"] = format!("{description} ({})", dropped.join(", ")).trim_start().into();
    }
}
