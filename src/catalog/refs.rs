//! `$ref`. In a normal schema each one points at a subschema of the same document, and following
//! references without descending into the value always ends soon. Nothing is ever fetched.

use std::collections::HashSet;

use serde_json::Value;

use super::keywords::{Kind, child, kind, place};

/// The most subschemas that one reference may apply to one value, and the longest chain of them.
const MAX_EXPANSION: usize = 500;
const MAX_CHAIN: usize = 16;

/// Calls `visit` with each subschema of a normal schema and its JSON pointer, outermost first.
pub(super) fn walk<'a>(schema: &'a Value, path: &str, visit: &mut impl FnMut(&'a Value, &str)) {
    visit(schema, path);
    for (key, value) in schema.as_object().into_iter().flatten() {
        match (kind(key), value) {
            (Kind::Schema, _) => walk(value, &child(path, key), visit),
            (Kind::SchemaList, Value::Array(list)) => {
                for (index, item) in list.iter().enumerate() {
                    walk(item, &format!("{path}/{key}/{index}"), visit);
                }
            }
            (Kind::SchemaMap, Value::Object(map)) => {
                for (name, item) in map {
                    walk(item, &child(&child(path, key), name), visit);
                }
            }
            _ => {}
        }
    }
}

/// The JSON pointer in a reference to the same document, with its percent escapes decoded.
pub(super) fn pointer(reference: &Value) -> Option<String> {
    let mut parts = reference.as_str()?.strip_prefix('#')?.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(part.get(..2)?, 16).ok()?);
        bytes.extend(part[2..].bytes());
    }
    String::from_utf8(bytes).ok()
}

/// The subschemas that apply to the same value as `schema` does.
pub(super) fn in_place<'a>(root: &'a Value, schema: &'a Value) -> impl Iterator<Item = &'a Value> {
    let lists = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    let singles = ["not", "if", "then", "else"].into_iter().filter_map(|key| schema.get(key));
    let dependents = schema["dependentSchemas"].as_object().into_iter().flat_map(|map| map.values());
    let target = pointer(&schema["$ref"]).and_then(|pointer| root.pointer(&pointer));
    lists.chain(singles).chain(dependents).chain(target)
}

/// Removes the references that are remote, dangling, circular or explosive, and escapes the rest.
pub(super) fn drop_unusable(root: &mut Value, repairs: &mut Vec<String>) {
    let mut subschemas = HashSet::new();
    let mut references = Vec::new();
    walk(root, "", &mut |schema, path| {
        subschemas.insert(path.to_owned());
        references.extend(schema.get("$ref").map(|reference| (path.to_owned(), pointer(reference))));
    });
    for (path, target) in references {
        let verdict = match target {
            None => Err("is outside the schema, and is never fetched"),
            Some(target) if !subschemas.contains(&target) => Err("points at no subschema"),
            Some(target) => {
                let schema = root.pointer(&target).expect("it was just walked");
                let ends = ends_soon(root, schema, MAX_CHAIN, &mut { MAX_EXPANSION });
                if ends { Ok(escaped(&target)) } else { Err("is circular or expands too far") }
            }
        };
        let node = root.pointer_mut(&path).and_then(Value::as_object_mut).expect("it was just walked");
        match verdict {
            Ok(reference) => node["$ref"] = reference.into(),
            Err(fault) => {
                node.shift_remove("$ref");
                repairs.push(format!("`$ref` of {} {fault}, so it is ignored", place(&path)));
            }
        }
    }
}

fn ends_soon(root: &Value, schema: &Value, depth: usize, budget: &mut usize) -> bool {
    *budget = budget.saturating_sub(1);
    *budget > 0 && depth > 0 && in_place(root, schema).all(|part| ends_soon(root, part, depth - 1, budget))
}

/// The URI fragment for a JSON pointer. Generators leave names such as `Page[Item]` unescaped.
fn escaped(pointer: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/$_-.~".contains(&byte);
    let escape = |byte: u8| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") };
    std::iter::once("#".to_owned()).chain(pointer.bytes().map(escape)).collect()
}
