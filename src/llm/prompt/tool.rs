//! A tool as the model reads it.

use serde_json::{Value, json};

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
}
