//! The text that stands for a tool in each retriever.

use serde_json::Value;

use super::words::spoken;
use crate::base::text::head;
use crate::catalog::Tool;

/// A description says what the tool does first; pages of usage notes only blur it.
const MAX_DESCRIPTION_BYTES: usize = 2000;
const MAX_PASSAGE_BYTES: usize = 1000;
const MAX_PARAMETER_DEPTH: usize = 6;

/// The texts whose mean vector stands for the tool: its purpose, and the same with its parameters.
pub fn passages(tool: &Tool) -> Vec<String> {
    let purpose = format!("{}: {}", spoken(&tool.name), head(tool.description.trim(), MAX_PASSAGE_BYTES));
    let mut detail = purpose.clone();
    parameters(&tool.schema, MAX_PARAMETER_DEPTH, &mut |part, text| {
        if detail.len() < MAX_PASSAGE_BYTES {
            match part {
                Part::Name => detail.extend([". ", &spoken(text)]),
                Part::Description => detail.extend([": ", head(text, MAX_PASSAGE_BYTES)]),
                Part::Choice => detail.extend([", ", &spoken(text)]),
            }
        }
    });
    if detail == purpose { vec![purpose] } else { vec![purpose, detail] }
}

/// The texts that BM25 indexes, each with how many times its words count.
pub(super) fn fields(tool: &Tool) -> Vec<(&str, f32)> {
    let mut fields = vec![(tool.name.as_str(), 2.0), (head(&tool.description, MAX_DESCRIPTION_BYTES), 1.0)];
    fields.extend(tool.server.as_deref().map(|server| (server, 1.0)));
    fields.extend(tool.examples.iter().map(|example| (head(example, MAX_DESCRIPTION_BYTES), 1.0)));
    parameters(&tool.schema, MAX_PARAMETER_DEPTH, &mut |part, text| {
        let weight = if matches!(part, Part::Choice) { 1.0 } else { 0.5 };
        fields.push((head(text, MAX_DESCRIPTION_BYTES), weight));
    });
    fields
}

#[derive(Clone, Copy)]
enum Part {
    Name,
    Description,
    Choice,
}

/// Visits the names, descriptions and allowed values in a schema, in the author's order.
fn parameters<'a>(schema: &'a Value, depth: usize, visit: &mut impl FnMut(Part, &'a str)) {
    let (Some(node), Some(depth)) = (schema.as_object(), depth.checked_sub(1)) else { return };
    if let Some(Value::String(description)) = node.get("description") {
        visit(Part::Description, description);
    }
    for (key, value) in node {
        match (key.as_str(), value) {
            ("enum", Value::Array(choices)) => {
                choices.iter().filter_map(Value::as_str).for_each(|choice| visit(Part::Choice, choice));
            }
            ("const", Value::String(choice)) => visit(Part::Choice, choice),
            ("items", _) => parameters(value, depth, visit),
            ("anyOf" | "oneOf" | "allOf", Value::Array(parts)) => {
                parts.iter().for_each(|part| parameters(part, depth, visit));
            }
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                for (name, schema) in named {
                    visit(Part::Name, name);
                    parameters(schema, depth, visit);
                }
            }
            _ => {}
        }
    }
}
