//! Rewrites schemas as people write them into well-formed JSON Schema 2020-12.
//!
//! Dialects (Python type names, older drafts, OpenAPI) are translated silently. A keyword that has no
//! possible meaning is dropped and reported. Unknown keywords stay, as hints to the model.

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use super::keywords::{Kind, child, kind, place};
use super::limits::{MAX_DEPTH, Unusable};
use super::types::{parse_type, type_names};
use super::values::{fit_to_type, flag, number};
use super::{decodable, refs};

type Object = Map<String, Value>;

const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// The normal form of any schema. It fails only on the limits of size and nesting.
pub fn normal_schema(schema: &Value) -> Result<Value> {
    normalise(schema, &mut Vec::new())
}

pub(super) fn normalise(schema: &Value, repairs: &mut Vec<String>) -> Result<Value> {
    let too_deep = || Unusable(format!("the schema is nested more than {MAX_DEPTH} levels deep"));
    if size(schema, MAX_DEPTH).ok_or_else(too_deep)? > MAX_SCHEMA_BYTES {
        bail!(Unusable(format!("the schema is over the limit of {MAX_SCHEMA_BYTES} bytes")));
    }
    let mut normaliser = Normaliser { repairs, has_refs: false };
    let mut normal = normaliser.schema(schema, "");
    if normaliser.has_refs {
        refs::drop_unusable(&mut normal, repairs);
    }
    Ok(normal)
}

/// The normal form of a tool's arguments, which are always an object.
pub(super) fn arguments(schema: &Value, repairs: &mut Vec<String>) -> Result<Value> {
    let mut normal = match schema {
        Value::Null | Value::Bool(true) => json!({}),
        Value::Array(list) => normalise(&from_parameter_list(list)?, repairs)?,
        Value::Object(map) if is_bare_properties(map) => {
            normalise(&json!({"type": "object", "properties": map}), repairs)?
        }
        Value::Object(_) => normalise(schema, repairs)?,
        Value::String(text) => match serde_json::from_str(text) {
            Ok(inner @ Value::Object(_)) => return arguments(&inner, repairs),
            _ => bail!(Unusable("its parameters are text, not a JSON Schema".into())),
        },
        _ => bail!(Unusable("its parameters are not a JSON Schema".into())),
    };
    let root = normal.as_object_mut().expect("an object normalises to an object");
    match root.get_mut("type") {
        None => drop(root.shift_insert(0, "type".into(), "object".into())),
        Some(kind) if type_names(kind).any(|name| name == "object") => *kind = "object".into(),
        Some(kind) => bail!(Unusable(format!("its parameters must be of type object, not {kind}"))),
    }
    root.entry("properties").or_insert_with(|| json!({}));
    decodable::check(&normal)?;
    Ok(normal)
}

/// `{"city": {"type": "string"}}`, without the object schema around it.
fn is_bare_properties(map: &Object) -> bool {
    let is_schema = |value: &Value| value.is_object() || value.as_str().and_then(parse_type).is_some();
    let structural = |key: &str| matches!(kind(key), Kind::Schema | Kind::SchemaMap) || key.starts_with("x-");
    !map.is_empty()
        && !map.get("type").is_some_and(Value::is_string)
        && map.iter().all(|(key, value)| !structural(key) && is_schema(value))
}

/// `[{"name": "city", "type": "string", "required": true}]`.
fn from_parameter_list(list: &[Value]) -> Result<Value> {
    let mut properties = Map::new();
    for parameter in list {
        let mut schema = parameter.as_object().cloned().unwrap_or_default();
        let Some(Value::String(name)) = schema.shift_remove("name") else {
            bail!(Unusable("a parameter in its list has no `name`".into()));
        };
        properties.insert(name, schema.into());
    }
    Ok(json!({"type": "object", "properties": properties}))
}

/// About the bytes of `value` as JSON, or `None` if it nests deeper than `depth`.
fn size(value: &Value, depth: usize) -> Option<usize> {
    match value {
        Value::String(text) => Some(text.len() + 3),
        Value::Array(list) => {
            let depth = depth.checked_sub(1)?;
            list.iter().try_fold(2, |sum, item| Some(sum + size(item, depth)?))
        }
        Value::Object(map) => {
            let depth = depth.checked_sub(1)?;
            map.iter().try_fold(2, |sum, (key, item)| Some(sum + key.len() + 3 + size(item, depth)?))
        }
        _ => Some(2),
    }
}

struct Normaliser<'a> {
    repairs: &'a mut Vec<String>,
    has_refs: bool,
}

impl Normaliser<'_> {
    fn schema(&mut self, schema: &Value, path: &str) -> Value {
        let source = match schema {
            Value::Object(map) => map,
            Value::Bool(_) => return schema.clone(),
            // `"city": "string"` and `"city": "The city's name"` are common shorthands.
            Value::String(text) => return parse_type(text).unwrap_or_else(|| json!({"description": text})),
            Value::Null => return json!({}),
            _ => {
                self.repairs.push(format!("{} is not a schema, so any value is accepted", place(path)));
                return json!({});
            }
        };
        // Exact capacities keep a large catalog small.
        let mut node = Map::with_capacity(source.len());
        for (key, value) in source {
            self.keyword(&mut node, source, key, value, path);
        }
        lift_required(&mut node, source);
        if source.get("nullable").and_then(flag) == Some(true) {
            allow_null(&mut node);
        }
        fit_to_type(&mut node, path, self.repairs);
        node.into()
    }

    fn keyword(&mut self, node: &mut Object, source: &Object, key: &str, value: &Value, path: &str) {
        let is_tuple = source.get("items").is_some_and(Value::is_array);
        let is_set = |key: &str| source.get(key).and_then(flag) == Some(true);
        let key = match (key, value) {
            // Without `$schema` and `$id`, every schema is one document of one draft.
            ("$schema" | "$id" | "$anchor" | "$dynamicAnchor" | "$vocabulary" | "nullable", _) => return,
            ("required", _) if required_flag(source).is_some() => return,
            (_, Value::Null) if kind(key) != Kind::Unknown && key != "const" => return,
            ("$dynamicRef" | "$recursiveRef", _) => "$ref",
            ("items", Value::Array(list)) if list.is_empty() => return,
            ("items", Value::Array(_)) => "prefixItems",
            ("additionalItems", _) if is_tuple => "items",
            ("additionalItems", _) => return,
            ("exclusiveMinimum" | "exclusiveMaximum", _) if flag(value).is_some() => return,
            ("minimum", _) if is_set("exclusiveMinimum") => "exclusiveMinimum",
            ("maximum", _) if is_set("exclusiveMaximum") => "exclusiveMaximum",
            ("dependencies", Value::Object(map)) if map.values().all(Value::is_array) => "dependentRequired",
            ("dependencies", _) => "dependentSchemas",
            ("type", _) => return self.types(node, source, value, path),
            _ => key,
        };
        self.has_refs |= key == "$ref";
        match self.value(key, value, path) {
            Some(value) => drop(node.insert(key.to_owned(), value)),
            None => self.repairs.push(format!("`{key}` of {} is malformed and is ignored", place(path))),
        }
    }

    fn value(&mut self, key: &str, value: &Value, path: &str) -> Option<Value> {
        match kind(key) {
            Kind::Schema => {
                Some(flag(value).map_or_else(|| self.schema(value, &child(path, key)), Value::Bool))
            }
            Kind::SchemaList => {
                let list = value.as_array().filter(|list| !list.is_empty())?.iter().enumerate();
                Some(list.map(|(index, item)| self.schema(item, &format!("{path}/{key}/{index}"))).collect())
            }
            // PHP and Lua write an empty map as `[]`.
            Kind::SchemaMap if value.as_array().is_some_and(Vec::is_empty) => Some(json!({})),
            Kind::SchemaMap => {
                let (source, path) = (value.as_object()?, child(path, key));
                let mut map = Map::with_capacity(source.len());
                for (name, item) in source {
                    map.insert(name.clone(), self.schema(item, &child(&path, name)));
                }
                Some(map.into())
            }
            Kind::Number => number(value).filter(|number| key != "multipleOf" || number.as_f64() > Some(0.0)),
            Kind::Count => {
                let count = number(value)?.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0)?;
                Some((count as u64).into())
            }
            Kind::Text if matches!(key, "description" | "title") && !value.is_string() => {
                Some(value.to_string().into())
            }
            Kind::Text => value.is_string().then(|| value.clone()),
            Kind::Flag => flag(value).map(Value::Bool),
            Kind::Other => other(key, value),
            Kind::Unknown => Some(value.clone()),
        }
    }

    fn types(&mut self, node: &mut Object, source: &Object, value: &Value, path: &str) {
        let names = match value {
            Value::String(name) => Some(name.clone()),
            // YAML reads an unquoted `null` in a list of types as a value.
            Value::Array(list) => (list.iter().map(|name| name.as_str().or(name.as_null().map(|()| "null"))))
                .collect::<Option<Vec<_>>>()
                .map(|names| names.join("|")),
            _ => None,
        };
        match names.as_deref().and_then(parse_type) {
            Some(Value::Object(parsed)) => {
                node.extend(parsed.into_iter().filter(|(key, _)| key == "type" || !source.contains_key(key)));
            }
            _ => {
                let written = value.to_string();
                let written = crate::base::text::head(&written, 60);
                self.repairs
                    .push(format!("type {written} of {} is unknown, so any type is accepted", place(path)));
            }
        }
    }
}

fn other(key: &str, value: &Value) -> Option<Value> {
    let is_names = |value: &Value| value.as_array().is_some_and(|list| list.iter().all(Value::is_string));
    match (key, value) {
        ("required", Value::String(_))
        | ("examples", Value::String(_) | Value::Number(_) | Value::Object(_)) => Some(json!([value])),
        ("required", Value::Array(names)) if is_names(value) => {
            let mut seen = std::collections::HashSet::new();
            let mut names = names.clone();
            names.retain(|name| seen.insert(name.clone()));
            Some(names.into())
        }
        ("enum", Value::Array(members)) if !members.is_empty() => Some(value.clone()),
        ("dependentRequired", Value::Object(map)) if map.values().all(is_names) => Some(value.clone()),
        ("examples", Value::Array(_)) | ("const", _) => Some(value.clone()),
        _ => None,
    }
}

/// Draft 3 and many hand-written schemas mark `"required": true` on the property itself.
fn lift_required(node: &mut Object, source: &Object) {
    let properties = source.get("properties").and_then(Value::as_object).into_iter().flatten();
    let is_marked = |schema: &Value| schema.as_object().and_then(required_flag) == Some(true);
    let marked: Vec<_> =
        properties.filter(|(_, schema)| is_marked(schema)).map(|(name, _)| json!(name)).collect();
    if !marked.is_empty() {
        let listed = node.get("required").and_then(Value::as_array).into_iter().flatten().cloned();
        let required = other("required", &listed.chain(marked).collect()).expect("these are names");
        node.insert("required".into(), required);
    }
}

/// `required` as a boolean. A word such as `yes` is one, unless a property has that name.
fn required_flag(schema: &Object) -> Option<bool> {
    let required = schema.get("required")?;
    let property = required.as_str().and_then(|name| schema.get("properties")?.get(name));
    flag(required).filter(|_| property.is_none())
}

fn allow_null(node: &mut Object) {
    if let Some(kind) = node.get_mut("type") {
        *kind = type_names(kind).filter(|&name| name != "null").chain(["null"]).collect();
    }
    if let Some(Value::Array(members)) = node.get_mut("enum")
        && !members.contains(&Value::Null)
    {
        members.push(Value::Null);
    }
}
