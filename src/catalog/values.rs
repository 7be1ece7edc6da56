//! Fits the values that a schema names to its `type`. YAML reads an unquoted `102` as a number, whatever the
//! type beside it, and some generators write every member of an `enum` as text.

use serde_json::{Map, Value, json};

use super::keywords::{child, place};
use super::types::{has_type, type_names};
use crate::base::lenient::boolean;
use crate::base::text::head;

/// How much of a list of values a warning quotes.
const MAX_QUOTED_BYTES: usize = 100;

/// Converts `enum`, `const` and `default`, and reports each value that may not be the one that was meant.
pub(super) fn fit_to_type(node: &mut Map<String, Value>, path: &str, repairs: &mut Vec<String>) {
    if node.contains_key("enum") {
        fit_enum(node, path, repairs);
    }
    for key in ["const", "default"] {
        let Some((value, kind)) = node.get(key).zip(node.get("type")) else { continue };
        let Some(fitted) = converted(value, kind) else { continue };
        if key == "const" && fitted.is_string() {
            repairs.push(format!("`const` of {} is read as {fitted}; put it in quotes", place(path)));
        }
        node[key] = fitted;
    }
}

fn fit_enum(node: &mut Map<String, Value>, path: &str, repairs: &mut Vec<String>) {
    let Some(kind) = node.get("type").cloned() else { return };
    let Some(Value::Array(members)) = node.get_mut("enum") else { return };
    let mut report = |values: &[Value], fault: &str| {
        let values = json!(values).to_string();
        repairs.push(format!("in `enum` of {}, {} {fault}", place(path), head(&values, MAX_QUOTED_BYTES)));
    };
    let mut now_text = Vec::new();
    for member in members.iter_mut() {
        let Some(fitted) = converted(member, &kind) else { continue };
        now_text.extend(fitted.is_string().then(|| fitted.clone()));
        *member = fitted;
    }
    // The spelling is lost by now: `1.10` has become 1.1, and `0x48` has become 72.
    if !now_text.is_empty() {
        report(&now_text, "are read as text; put them in quotes");
    }
    let stated = || members.iter().filter(|member| !member.is_null());
    let strays: Vec<_> = stated().filter(|member| !fits(member, &kind)).cloned().collect();
    if strays.is_empty() {
        return;
    }
    if strays.len() < stated().count() {
        return report(&strays, "are not of its `type`, so they are never chosen");
    }
    // No value satisfies an `enum` whose members all contradict `type`. The members say what was meant.
    let are_all_text = members.iter().all(Value::is_string);
    if kind == "array" && node.get("items").is_none_or(Value::is_object) {
        let members = node.shift_remove("enum").expect("it was just read");
        let items = node.entry("items").or_insert_with(|| json!({}));
        items["enum"] = members;
        return fit_to_type(
            items.as_object_mut().expect("it was just checked"),
            &child(path, "items"),
            repairs,
        );
    }
    repairs.push(format!("`enum` of {} contradicts its `type`, which is ignored", place(path)));
    if are_all_text {
        node.insert("type".into(), "string".into());
    } else {
        node.shift_remove("type");
    }
}

/// `value` as the type that `schema` wants, if it is of another type and can be converted.
pub fn as_type_of(schema: &Value, value: &Value) -> Value {
    converted(value, &schema["type"]).unwrap_or_else(|| value.clone())
}

fn fits(value: &Value, kind: &Value) -> bool {
    type_names(kind).any(|name| has_type(value, name))
}

/// The same value as one of type `kind`, if it is of another type and can be converted.
fn converted(value: &Value, kind: &Value) -> Option<Value> {
    let other = match value {
        _ if fits(value, kind) => return None,
        Value::Number(_) | Value::Bool(_) => value.to_string().into(),
        // "Yes" and "on" are words that a tool may well take as they are.
        Value::String(text) => {
            number(value).or(text.to_ascii_lowercase().parse::<bool>().ok().map(Value::from))?
        }
        _ => return None,
    };
    fits(&other, kind).then_some(other)
}

/// A number, or text that spells one.
pub(super) fn number(value: &Value) -> Option<Value> {
    match value {
        Value::Number(_) => Some(value.clone()),
        Value::String(text) => {
            let integer = text.trim().replace('_', "").parse::<i64>().map(Value::from);
            integer.or_else(|_| serde_json::from_str(text).map(Value::Number)).ok()
        }
        _ => None,
    }
}

/// A boolean, or a word for one.
pub(super) fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| boolean(value.as_str()?))
}
