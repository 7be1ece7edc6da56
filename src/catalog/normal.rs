//! Rewrites schemas as people write them into well-formed JSON Schema 2020-12.
//!
//! Dialects (Python type names, older drafts, OpenAPI) are translated silently. A keyword that has no
//! possible meaning is dropped and reported. Unknown keywords stay, as hints to the model.

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};

use super::keywords::{Kind, child, kind, place};
use super::limits::{MAX_DEPTH, Unusable};
use super::refs;
use super::types::{has_type, parse_type, type_names};

type Object = Map<String, Value>;

const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// The normal form of any schema. It fails only on the limits of size and nesting.
pub fn normal_schema(schema: &Value) -> Result<Value> {
    normalise(schema, &mut Vec::new())
}

fn normalise(schema: &Value, repairs: &mut Vec<String>) -> Result<Value> {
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
        if source.get("nullable") == Some(&Value::Bool(true)) {
            allow_null(&mut node);
        }
        self.reconcile_enum(&mut node, path);
        node.into()
    }

    fn keyword(&mut self, node: &mut Object, source: &Object, key: &str, value: &Value, path: &str) {
        let is_tuple = source.get("items").is_some_and(Value::is_array);
        let is_set = |flag: &str| source.get(flag) == Some(&Value::Bool(true));
        let key = match (key, value) {
            // Without `$schema` and `$id`, every schema is one document of one draft.
            ("$schema" | "$id" | "$anchor" | "$dynamicAnchor" | "$vocabulary" | "nullable", _) => return,
            ("required", Value::Bool(_)) => return,
            (_, Value::Null) if kind(key) != Kind::Unknown && key != "const" => return,
            ("$dynamicRef" | "$recursiveRef", _) => "$ref",
            ("items", Value::Array(list)) if list.is_empty() => return,
            ("items", Value::Array(_)) => "prefixItems",
            ("additionalItems", _) if is_tuple => "items",
            ("additionalItems", _) | ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(_)) => return,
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
            Kind::Schema => Some(self.schema(value, &child(path, key))),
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
            Kind::Flag => value.is_boolean().then(|| value.clone()),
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

    /// No value satisfies an `enum` whose members all contradict `type`. The members say what was meant.
    fn reconcile_enum(&mut self, node: &mut Object, path: &str) {
        let (Some(Value::Array(members)), Some(kind)) = (node.get("enum"), node.get("type")) else { return };
        let is_of_type = |member| type_names(kind).any(|name| has_type(member, name));
        if members.iter().filter(|member| !member.is_null()).any(is_of_type)
            || members.iter().all(Value::is_null)
        {
            return;
        }
        if kind == "array" && node.get("items").is_none_or(Value::is_object) {
            let members = node.shift_remove("enum").expect("it was just read");
            let items = node.entry("items").or_insert_with(|| json!({}));
            items["enum"] = members;
            self.reconcile_enum(items.as_object_mut().expect("it was just checked"), &child(path, "items"));
        } else {
            self.repairs.push(format!("`enum` of {} contradicts its `type`, which is ignored", place(path)));
            if members.iter().all(Value::is_string) {
                node.insert("type".into(), "string".into());
            } else {
                node.shift_remove("type");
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

fn number(value: &Value) -> Option<Value> {
    match value {
        Value::Number(_) => Some(value.clone()),
        Value::String(text) => serde_json::from_str(text).ok().map(Value::Number),
        _ => None,
    }
}

/// Draft 3 and many hand-written schemas mark `"required": true` on the property itself.
fn lift_required(node: &mut Object, source: &Object) {
    let properties = source.get("properties").and_then(Value::as_object).into_iter().flatten();
    let marked: Vec<_> =
        properties.filter(|(_, schema)| schema["required"] == true).map(|(name, _)| json!(name)).collect();
    if !marked.is_empty() {
        let listed = node.get("required").and_then(Value::as_array).into_iter().flatten().cloned();
        let required = other("required", &listed.chain(marked).collect()).expect("these are names");
        node.insert("required".into(), required);
    }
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
