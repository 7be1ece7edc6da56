//! Turns a case's labels, which list acceptable values, into the one call that a model should learn.

use anyhow::{Result, anyhow, bail};
use serde_json::{Map, Value};

use super::case::{Case, Expected};
use super::score::score_with_pending;
use crate::catalog::{Catalog, Tool, validate};
use crate::chat::Call;

/// The arguments to learn, in the schema's order, or `None` if only the tool is labelled.
///
/// A required value that is `null` must be asked for. All the others must satisfy the schema.
pub fn arguments(expected: &Expected, tool: &Tool) -> Result<Option<Value>> {
    let Some(labels) = &expected.arguments else { return Ok(None) };
    let is_open = ["additionalProperties", "patternProperties"]
        .iter()
        .any(|&key| tool.schema.get(key).is_some_and(|rule| *rule != false));
    if let Some(key) = labels.keys().find(|key| !is_open && tool.schema["properties"].get(key).is_none()) {
        bail!("{tool} has no parameter `{key}`");
    }
    let arguments = members(labels, &tool.schema);
    let given: Map<_, _> = arguments.clone().into_iter().filter(|(_, value)| !value.is_null()).collect();
    let mut schema = tool.schema.clone();
    if let Some(Value::Array(required)) = schema.get_mut("required") {
        required.retain(|key| key.as_str().and_then(|key| arguments.get(key)) != Some(&Value::Null));
    }
    validate(&schema, &given.into()).map_err(|fault| anyhow!("{tool}: {fault}"))?;
    Ok(Some(arguments.into()))
}

/// Each member's first acceptable value. One that may be left out is.
fn members(labels: &Map<String, Value>, schema: &Value) -> Map<String, Value> {
    let listed = schema["properties"].as_object().into_iter().flat_map(Map::keys);
    let others = labels.keys().filter(|key| schema["properties"].get(key).is_none());
    let member = |key: &String| {
        let label = labels.get(key)?;
        let options = label.as_array().map_or(std::slice::from_ref(label), Vec::as_slice);
        let is_required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|one| one == key));
        let first = options.iter().find(|option| *option != "").or(options.first())?;
        let is_left_out = !is_required && (first.is_null() || options.iter().any(|option| option == ""));
        (!is_left_out).then(|| (key.clone(), value(first, &schema["properties"][key])))
    };
    listed.chain(others).filter_map(member).collect()
}

fn value(label: &Value, schema: &Value) -> Value {
    match label {
        Value::Object(labels) => members(labels, schema).into(),
        Value::Array(items) => items.iter().map(|item| value(item, &schema["items"])).collect(),
        other => other.clone(),
    }
}

/// Whether `calls` and `pending` answer the case, and those of `calls` that are harmful.
///
/// A call that lacks a value is asked about and never made, so it is not expected.
pub fn judge(case: &Case, calls: &[Call], pending: &[Call], catalog: &Catalog) -> (bool, Vec<Call>) {
    let is_made = |expected: &&Expected| match arguments(expected, &catalog.tools()[expected.tool]) {
        Ok(Some(Value::Object(arguments))) => !arguments.values().any(Value::is_null),
        _ => true,
    };
    let expect = case.expect.iter().filter(is_made).cloned().collect();
    let score = score_with_pending(&Case { expect, ..case.clone() }, calls, pending, catalog);
    (score.right_call.unwrap_or(score.right_tool), score.harmful_calls)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;

    fn catalog() -> Catalog {
        let properties = json!({"to": {"type": "string"}, "speed": {"enum": ["slow", "fast"]}});
        let schema = json!({"type": "object", "properties": properties, "required": ["to"]});
        let tool = Tool::from_value(&json!({"name": "drive", "inputSchema": schema})).unwrap();
        Catalog::new(vec![Arc::new(tool)]).unwrap()
    }

    fn expected(labels: &Value) -> Expected {
        Expected { tool: 0, arguments: labels.as_object().cloned() }
    }

    #[test]
    fn labels_give_one_call_in_the_schemas_order_or_a_fault() {
        let catalog = catalog();
        for (labels, wanted) in [
            (json!({"speed": ["fast", "slow"], "to": ["a", "b"]}), r#"{"to":"a","speed":"fast"}"#),
            (json!({"to": "a", "speed": ["slow", ""]}), r#"{"to":"a"}"#),
            (json!({"to": [null], "speed": [null]}), r#"{"to":null}"#),
            (json!({"to": ["a"], "colour": ["red"]}), "has no parameter `colour`"),
            (json!({"to": ["a"], "speed": ["warp"]}), "warp"),
            (json!({"speed": ["slow"]}), "required"),
        ] {
            match arguments(&expected(&labels), &catalog.tools()[0]) {
                Ok(found) => assert_eq!(found.unwrap().to_string(), wanted),
                Err(fault) => assert!(fault.to_string().contains(wanted), "{fault}"),
            }
        }
    }

    #[test]
    fn a_call_that_lacks_a_value_is_right_only_if_it_is_not_made() {
        let (expect, conversation) = (vec![expected(&json!({"to": [null]}))], Default::default());
        let case = Case { id: "a".into(), tag: None, conversation, expect, strictness: Default::default() };
        let guess = vec![Call { name: "drive".into(), server: None, arguments: json!({"to": "home"}) }];
        assert_eq!(judge(&case, &[], &[], &catalog()), (true, Vec::new()));
        assert_eq!(judge(&case, &guess, &[], &catalog()), (false, guess.clone()));
    }
}
