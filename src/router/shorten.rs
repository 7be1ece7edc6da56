//! How a tool is written into a prompt: whole, or shortened step by step to fit a budget.
//!
//! Only the prompt is shortened. The grammar and the validator always have the whole schema.

use serde_json::{Map, Value};

use crate::base::text;
use crate::catalog::Tool;
use crate::llm::ToolDefinition;

/// Keywords that cost tokens and tell the model nothing.
const SILENT: [&str; 4] = ["$schema", "$id", "$comment", "title"];
/// Keywords whose values are data, not schemas.
const DATA: [&str; 5] = ["enum", "const", "default", "examples", "required"];
/// Keywords whose values map names to schemas.
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

/// How much of a tool is kept.
#[derive(Clone, Copy)]
pub struct Detail {
    description_bytes: usize,
    parameter_description_bytes: usize,
    optional_parameters: bool,
    /// How many levels of subschemas are spelled out.
    depth: usize,
}

impl Detail {
    pub const WHOLE: Self = Self::new(usize::MAX, usize::MAX, true, usize::MAX);
    /// Ever shorter.
    pub const SHORTENED: [Self; 6] = [
        Self::new(600, 160, true, usize::MAX),
        Self::new(300, 60, true, usize::MAX),
        Self::new(200, 0, true, usize::MAX),
        Self::new(200, 0, true, 1),
        Self::new(100, 0, false, 1),
        Self::new(0, 0, false, 0),
    ];

    const fn new(
        description_bytes: usize,
        parameter_description_bytes: usize,
        optional_parameters: bool,
        depth: usize,
    ) -> Self {
        Self { description_bytes, parameter_description_bytes, optional_parameters, depth }
    }

    pub fn define(self, tool: &Tool, label: &str) -> ToolDefinition {
        let mut parameters = self.schema(&tool.schema, 0);
        if !self.optional_parameters
            && let Some(properties) = parameters.get_mut("properties").and_then(Value::as_object_mut)
        {
            let required = tool.schema["required"].as_array();
            properties.retain(|key, _| required.is_some_and(|keys| keys.contains(&key.as_str().into())));
        }
        let description = shorten(&tool.description, self.description_bytes).into();
        ToolDefinition { name: label.into(), description, parameters }
    }

    fn schema(self, schema: &Value, depth: usize) -> Value {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Array(schemas) => {
                return schemas.iter().map(|schema| self.schema(schema, depth)).collect();
            }
            other => return other.clone(),
        };
        let mut kept = Map::new();
        for (keyword, value) in keywords {
            let value = match (keyword.as_str(), value) {
                (keyword, _) if SILENT.contains(&keyword) || (depth > self.depth && keyword != "type") => {
                    continue;
                }
                ("additionalProperties", Value::Bool(false)) => continue,
                ("$defs" | "definitions", _) if self.depth != usize::MAX => continue,
                ("description", Value::String(text)) => match shorten(text, self.parameter_description_bytes)
                {
                    "" => continue,
                    text => text.into(),
                },
                (keyword, _) if DATA.contains(&keyword) => value.clone(),
                (keyword, Value::Object(schemas)) if NAMED.contains(&keyword) => schemas
                    .iter()
                    .map(|(name, schema)| (name.clone(), self.schema(schema, depth + 1)))
                    .collect(),
                _ => self.schema(value, depth + 1),
            };
            kept.insert(keyword.clone(), value);
        }
        Value::Object(kept)
    }
}

/// Cuts at the end of a sentence if there is one, else at the end of a word.
fn shorten(description: &str, max_bytes: usize) -> &str {
    let description = description.trim();
    let head = text::head(description, max_bytes);
    if head.len() == description.len() {
        return description;
    }
    let sentence = head.rfind(". ").or(head.rfind(".\n")).map(|at| at + 1);
    head[..sentence.or(head.rfind(char::is_whitespace)).unwrap_or(head.len())].trim_end()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn parameters_named_like_keywords_are_kept() {
        let properties =
            json!({"title": {"type": "string", "title": "Title"}, "description": {"default": {"title": 1}}});
        let tool =
            json!({"name": "a", "inputSchema": {"type": "object", "title": "A", "properties": properties}});
        assert_eq!(
            Detail::WHOLE.define(&Tool::from_value(&tool).unwrap(), "a").parameters,
            json!({"type": "object", "properties": {"title": {"type": "string"}, "description": {"default": {"title": 1}}}})
        );
    }

    #[test]
    fn descriptions_are_cut_at_a_sentence_or_a_word() {
        assert_eq!(shorten("One two. Three four five", 20), "One two.");
        assert_eq!(shorten("One two three", 9), "One two");
        assert_eq!(shorten("一二三", 7), "一二");
    }
}
