//! A tool as the model reads it.

use serde_json::{Value, json};

use super::template::compact_json;

#[derive(Clone, Debug, PartialEq)]
pub struct ToolDefinition {
    pub name: String,
    pub description: String,
    pub parameters: Value,
}

impl ToolDefinition {
    /// The tool in OpenAI's shape, which chat templates expect.
    pub fn to_json(&self) -> Value {
        let function =
            json!({"name": self.name, "description": self.description, "parameters": self.parameters});
        json!({"type": "function", "function": function})
    }

    /// A line for the tool and one for each parameter, in under half the tokens of its JSON.
    pub(super) fn signature(&self) -> String {
        let keyword = |(key, value): (&String, &Value)| format!("{key} {}", compact_json(value));
        let required = self.parameters["required"].as_array();
        let mut lines = vec![format!("{}: {}", self.name, self.description)];
        for (key, field) in self.parameters["properties"].as_object().into_iter().flatten() {
            let (key, text) = (Value::from(key.as_str()), |key| field[key].as_str().unwrap_or_default());
            let optional = if required.is_some_and(|keys| keys.contains(&key)) { "" } else { "optional" };
            let is_other = |(key, value): &(&String, &Value)| {
                !(value.is_string() && (*key == "type" || *key == "description"))
            };
            let others = field.as_object().into_iter().flatten().filter(is_other).map(keyword);
            let facts: Vec<_> = [text("type"), optional]
                .map(String::from)
                .into_iter()
                .chain(others)
                .filter(|fact| !fact.is_empty())
                .collect();
            let colon = if text("description").is_empty() { "" } else { ": " };
            lines.push(format!(
                "{} ({}){colon}{}",
                compact_json(&key),
                facts.join(", "),
                text("description")
            ));
        }
        let is_untold = |(key, value): &(&String, &Value)| {
            !["type", "properties", "required"].contains(&key.as_str()) && **value != false
        };
        lines.extend(self.parameters.as_object().into_iter().flatten().filter(is_untold).map(keyword));
        lines.join("\n")
    }
}
