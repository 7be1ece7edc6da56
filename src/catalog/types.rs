//! Type names: JSON Schema's, and those that generators copy from Python, TypeScript and Java.

use serde_json::{Value, json};

/// Bounds the recursion over nested brackets.
const MAX_TYPE_BYTES: usize = 100;

/// The schema that a type name stands for: `str`, `List[int]`, `string[]`, `Optional[float]`, `int | None`.
pub(super) fn parse_type(name: &str) -> Option<Value> {
    if name.len() > MAX_TYPE_BYTES {
        return None;
    }
    let name = name.trim().to_ascii_lowercase();
    let name = name.trim_end_matches(", optional").trim_start_matches("typing.");
    if let alternatives @ [_, _, ..] = &split(name, '|')[..] {
        return union(alternatives);
    }
    if let Some(item) = name.strip_suffix("[]") {
        return Some(array_of(item));
    }
    let (outer, inner) = match name.split_once(['[', '(', '<']) {
        Some((outer, rest)) => (outer.trim(), Some(rest.strip_suffix([']', ')', '>'])?)),
        None => (name, None),
    };
    let plain = match (outer, inner) {
        ("optional", Some(inner)) => return union(&[inner, "null"]),
        ("union", Some(inner)) => return union(&split(inner, ',')),
        ("array" | "list" | "set" | "sequence" | "arraylist", Some(item)) => return Some(array_of(item)),
        ("array" | "list" | "set" | "sequence" | "arraylist" | "tuple", _) => "array",
        ("object" | "dict" | "map" | "mapping" | "hashmap" | "record", _) => "object",
        ("string" | "str" | "text" | "char", None) => "string",
        ("integer" | "int" | "long" | "int32" | "int64", None) => "integer",
        ("number" | "float" | "double" | "decimal" | "float32" | "float64", None) => "number",
        ("boolean" | "bool", None) => "boolean",
        ("null" | "none" | "nonetype", None) => "null",
        ("any" | "", None) => return Some(json!({})),
        _ => return None,
    };
    Some(json!({"type": plain}))
}

fn array_of(item: &str) -> Value {
    match parse_type(item) {
        Some(items) => json!({"type": "array", "items": items}),
        None => json!({"type": "array"}),
    }
}

fn union(alternatives: &[&str]) -> Option<Value> {
    let mut names: Vec<String> = Vec::new();
    for alternative in alternatives {
        let Some(kind) = parse_type(alternative)?.get("type").cloned() else { return Some(json!({})) };
        for name in type_names(&kind) {
            if !names.iter().any(|known| known == name) {
                names.push(name.to_owned());
            }
        }
    }
    Some(json!({"type": names}))
}

/// Splits at each `separator` outside brackets.
fn split(text: &str, separator: char) -> Vec<&str> {
    let mut depth = 0;
    let is_boundary = |c| {
        depth += i32::from("[(<".contains(c)) - i32::from("])>".contains(c));
        c == separator && depth == 0
    };
    text.split(is_boundary).collect()
}

/// Whether an object's `schema` requires the member `key`.
pub fn requires(schema: &Value, key: &str) -> bool {
    schema["required"].as_array().is_some_and(|keys| keys.contains(&key.into()))
}

/// The names in the value of a `type` keyword.
pub fn type_names(kind: &Value) -> impl Iterator<Item = &str> {
    kind.as_array().map_or(std::slice::from_ref(kind), Vec::as_slice).iter().filter_map(Value::as_str)
}

pub(super) fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(number) => {
            name == "number" || name == "integer" && number.as_f64().is_some_and(|n| n.fract() == 0.0)
        }
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}
