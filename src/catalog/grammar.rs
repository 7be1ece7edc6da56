//! Derives the schema to decode under from a normal schema.
//!
//! The result has been compiled by llguidance. It is stricter than the original in one way, that
//! unlisted keys are forbidden, and each way in which it is looser is listed. So a decoded value must
//! still be validated.

use std::collections::HashMap;
use std::fmt;
use std::panic::AssertUnwindSafe;

use anyhow::Result;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use serde_json::{Map, Value, json};

use super::keywords::{Kind, child, kind, place};
use super::normal::normal_schema;
use super::types::type_names;
use super::{refs, validate};

/// A counted repetition is unrolled, so a large bound costs time on every request and stops no model.
const MAX_LENGTH: u64 = 1024;
const MAX_COUNT: u64 = 64;

const INEXPRESSIBLE: &str = "not if then else contains minContains maxContains uniqueItems propertyNames \
    dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties";
const FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// A schema that llguidance's JSON compiler accepts, without annotations.
#[derive(Clone, Debug)]
pub struct GrammarSchema {
    /// Always a JSON object. Its references point into its own `$defs`.
    pub schema: Value,
    pub loosened: Vec<Loosened>,
}

/// A keyword that decoding does not enforce.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loosened {
    pub keyword: String,
    /// The JSON pointer of the subschema that holds it, in the normal schema.
    pub path: String,
    pub reason: String,
}

impl fmt::Display for Loosened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { keyword, path, reason } = self;
        write!(f, "`{keyword}` of {} is not enforced while decoding: {reason}", place(path))
    }
}

/// The schema to decode under, for any schema. It fails only on the limits of size and nesting.
pub fn grammar_schema(schema: &Value) -> Result<GrammarSchema> {
    Ok(of_normal(&normal_schema(schema)?))
}

pub(super) fn of_normal(root: &Value) -> GrammarSchema {
    let mut error = String::new();
    for level in [Level::Full, Level::Probed, Level::Shape] {
        let grammar = Rewriter::rewrite(root, level, &error);
        match compile(&grammar.schema) {
            Ok(()) => return grammar,
            Err(refusal) => error = refusal,
        }
    }
    let mut schema = Map::new();
    let mut loosened = Vec::new();
    for (key, value) in root.as_object().into_iter().flatten() {
        if key == "type" {
            schema.insert(key.clone(), value.clone());
        } else if !is_annotation(key) {
            loosened.push(Loosened { keyword: key.clone(), path: String::new(), reason: error.clone() });
        }
    }
    GrammarSchema { schema: schema.into(), loosened }
}

/// The error is the first line of the compiler's complaint.
fn compile(schema: &Value) -> Result<(), String> {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema.clone()));
    // Below the defaults, because a menu's grammar holds several tools.
    let limits =
        ParserLimits { initial_lexer_fuel: 250_000, max_grammar_size: 100_000, ..Default::default() };
    let check = AssertUnwindSafe(|| Ok(grammar.validate(None, limits).into_error()));
    match llguidance::panic_utils::catch_unwind(check).unwrap_or_else(|panic| Some(panic.to_string())) {
        None => Ok(()),
        Some(error) => {
            let line = crate::base::text::head(error.lines().next().unwrap_or_default(), 160);
            Err(format!("the grammar compiler refuses it ({line})"))
        }
    }
}

fn is_annotation(key: &str) -> bool {
    match kind(key) {
        Kind::Text => !matches!(key, "pattern" | "format" | "$ref"),
        Kind::Flag => key != "uniqueItems",
        Kind::Unknown => true,
        _ => matches!(key, "examples" | "$defs" | "definitions"),
    }
}

/// How much of the schema an attempt keeps. Each is tried only if the one before did not compile.
#[derive(Clone, Copy, PartialEq)]
enum Level {
    /// Every keyword that the compiler knows.
    Full,
    /// The constraints on each value that compile by themselves.
    Probed,
    /// As `Probed`, without references and combinations of schemas.
    Shape,
}

/// Whether a subschema describes its value alone, and so may forbid the keys that it does not list.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Extent {
    Complete,
    /// One of several subschemas that describe the value together.
    Partial,
}

struct Rewriter<'a> {
    root: &'a Value,
    level: Level,
    /// Why the attempt before failed.
    error: &'a str,
    /// The targets of references, which become `$defs/0`, `$defs/1` and so on.
    targets: Vec<(String, Extent)>,
    numbers: HashMap<(String, Extent), usize>,
    loosened: Vec<Loosened>,
}

impl<'a> Rewriter<'a> {
    fn rewrite(root: &'a Value, level: Level, error: &'a str) -> GrammarSchema {
        let (targets, numbers, loosened) = Default::default();
        let mut rewriter = Self { root, level, error, targets, numbers, loosened };
        let mut schema = rewriter.schema(root, "", Extent::Complete);
        if !schema.is_object() {
            schema = json!({});
        }
        let mut definitions = Map::new();
        while let Some((path, extent)) = rewriter.targets.get(definitions.len()).cloned() {
            let target = root.pointer(&path).unwrap_or(&Value::Bool(true));
            definitions.insert(definitions.len().to_string(), rewriter.schema(target, &path, extent));
        }
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        rewriter.loosened.sort();
        rewriter.loosened.dedup();
        GrammarSchema { schema, loosened: rewriter.loosened }
    }

    fn schema(&mut self, schema: &Value, path: &str, extent: Extent) -> Value {
        let Value::Object(source) = schema else { return schema.clone() };
        // Zod writes "absent" so, as one alternative. Loosened, it would let every value through.
        if !path.is_empty() && (schema["not"] == json!({}) || schema["not"] == true) {
            return false.into();
        }
        let is_combined = sources_of_keys(source) > 1;
        let inner = if is_combined { Extent::Partial } else { extent };
        let mut node = Map::new();
        for (key, value) in source {
            if is_annotation(key) || key == "uniqueItems" && value == false {
                continue;
            }
            if let Some(reason) = self.why_unsupported(source, key, value) {
                self.loosen(key, path, reason);
            } else if key == "oneOf" {
                self.loosen(key, path, "it is decoded as `anyOf`".into());
                node.insert("anyOf".into(), self.value(key, value, path, inner));
            } else {
                node.insert(key.clone(), self.value(key, value, path, inner));
            }
        }
        if self.level != Level::Full {
            self.probe(&mut node, path);
        }
        if extent == Extent::Complete
            && (is_combined || sources_of_keys(source) == usize::from(lists_keys(source)))
        {
            self.close(&mut node, schema, path);
        }
        node.into()
    }

    fn why_unsupported(&self, source: &Map<String, Value>, key: &str, value: &Value) -> Option<String> {
        let is_over = |limit| value.as_u64() > Some(limit);
        let is_never_string = |kind: &Value| type_names(kind).all(|name| name != "string");
        let reason = match key {
            "allOf" | "anyOf" | "oneOf" | "$ref" | "patternProperties" | "minProperties"
            | "maxProperties"
                if self.level == Level::Shape =>
            {
                self.error
            }
            "minLength" | "maxLength" if is_over(MAX_LENGTH) => "so large a bound is too costly",
            "minItems" | "maxItems" | "minProperties" | "maxProperties" if is_over(MAX_COUNT) => {
                "so large a bound is too costly"
            }
            "format" if source.get("type").is_some_and(is_never_string) => return None,
            "format" if !FORMATS.iter().any(|format| value == format) => "the format is unknown",
            "pattern" if !validate::is_pattern(value) => {
                "it is not a regular expression, and is never checked"
            }
            "oneOf" if source.contains_key("anyOf") => "it stands beside `anyOf`",
            _ if INEXPRESSIBLE.split(' ').any(|keyword| keyword == key) => "a grammar cannot express it",
            _ => return None,
        };
        Some(reason.to_owned())
    }

    fn value(&mut self, key: &str, value: &Value, path: &str, extent: Extent) -> Value {
        let path = child(path, key);
        match (kind(key), value) {
            (Kind::Schema, _) => self.schema(value, &path, Extent::Complete),
            (Kind::SchemaList, Value::Array(list)) => {
                let extent = if key == "prefixItems" { Extent::Complete } else { extent };
                (list.iter().enumerate())
                    .map(|(index, item)| self.schema(item, &format!("{path}/{index}"), extent))
                    .collect()
            }
            (Kind::SchemaMap, Value::Object(map)) => (map.iter())
                .map(|(name, item)| (name.clone(), self.schema(item, &child(&path, name), Extent::Complete)))
                .collect(),
            _ if key == "$ref" => {
                let target = (refs::pointer(value).unwrap_or_default(), extent);
                let number = *self.numbers.entry(target.clone()).or_insert_with(|| {
                    self.targets.push(target);
                    self.targets.len() - 1
                });
                format!("#/$defs/{number}").into()
            }
            _ => value.clone(),
        }
    }

    /// Adds the constraints on a value one at a time, and drops each that stops it compiling.
    fn probe(&mut self, node: &mut Map<String, Value>, path: &str) {
        let mut kept: Map<_, _> =
            node.get("type").map(|kind| ("type".into(), kind.clone())).into_iter().collect();
        node.retain(|key, value| {
            let is_constraint = matches!(kind(key), Kind::Number | Kind::Count)
                || matches!(key.as_str(), "pattern" | "format" | "enum" | "const");
            if !is_constraint {
                return true;
            }
            kept.insert(key.clone(), value.clone());
            let Err(reason) = compile(&kept.clone().into()) else { return true };
            kept.shift_remove(key);
            self.loosen(key, path, reason);
            false
        });
    }

    /// Forbids the keys that neither `schema` nor the subschemas combined with it list.
    fn close(&self, node: &mut Map<String, Value>, schema: &Value, path: &str) {
        let mut parts = vec![schema];
        let mut next = 0;
        while let Some(&part) = parts.get(next) {
            parts.extend(refs::in_place(self.root, part));
            next += 1;
        }
        let listed = || parts.iter().filter_map(|part| part["properties"].as_object());
        let extra = &schema["additionalProperties"];
        let is_open = match listed().any(|properties| !properties.is_empty()) {
            true => extra.as_object().is_some_and(|extra| !extra.is_empty()),
            // With no names, the root takes no arguments, while a nested object is free-form.
            false => !(path.is_empty() && listed().next().is_some() && extra.is_null()),
        };
        if is_open || extra == false || parts.iter().any(|part| part.get("patternProperties").is_some()) {
            return;
        }
        let required =
            parts.iter().filter_map(|part| part["required"].as_array()).flatten().filter_map(Value::as_str);
        let mut properties = node.shift_remove("properties").unwrap_or_else(|| json!({}));
        let known = properties.as_object_mut().expect("the schema is normal");
        for name in listed().flat_map(Map::keys).map(String::as_str).chain(required) {
            known.entry(name).or_insert_with(|| json!({}));
        }
        // First, because the compiler orders an object's keys by the first subschema that lists them.
        node.shift_insert(usize::from(node.contains_key("type")), "properties".into(), properties);
        node.insert("additionalProperties".into(), false.into());
    }

    fn loosen(&mut self, keyword: &str, path: &str, reason: String) {
        self.loosened.push(Loosened { keyword: keyword.into(), path: path.into(), reason });
    }
}

fn lists_keys(schema: &Map<String, Value>) -> bool {
    schema.get("properties").and_then(Value::as_object).is_some_and(|properties| !properties.is_empty())
        || schema.get("required").and_then(Value::as_array).is_some_and(|names| !names.is_empty())
}

/// How many parts of a schema may each add keys to the same object.
fn sources_of_keys(schema: &Map<String, Value>) -> usize {
    let alternatives = ["anyOf", "oneOf", "$ref"].into_iter().filter(|key| schema.contains_key(*key)).count();
    let all_of = schema.get("allOf").and_then(Value::as_array).map_or(0, Vec::len);
    usize::from(lists_keys(schema)) + alternatives + all_of
}
