//! One tool, read from any of the shapes that APIs give it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::declared::Declared;
use super::grammar::{self, GrammarSchema};
use super::limits::Unusable;
use super::normal;
use super::validate::Validator;
use super::values::flag;
use crate::base::digest::Digest;

const MAX_NAME_BYTES: usize = 256;
const MAX_DESCRIPTION_BYTES: usize = 256 << 10;
const MAX_EXAMPLES: usize = 1000;
/// Few enough that `outputSchema` is not taken for `inputSchema`.
const MAX_TYPOS: usize = 2;

/// Where MCP, OpenAI and Ollama, Anthropic, and Gemini keep the schema of the arguments.
const SCHEMA_KEYS: [&str; 4] = ["inputSchema", "parameters", "input_schema", "parametersJsonSchema"];

/// What MCP's annotations say about a tool's effects. `None` where they say nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hints {
    pub read_only: Option<bool>,
    pub destructive: Option<bool>,
}

/// A tool in normal form. To change one, use the `with_` methods, which renew its digest.
#[derive(Debug)]
pub struct Tool {
    pub name: String,
    pub server: Option<String>,
    pub description: String,
    /// An object schema in JSON Schema 2020-12, with `properties`, and keys in the author's order.
    pub schema: Value,
    /// Requests that this tool serves, in users' words.
    pub examples: Vec<String>,
    pub hints: Hints,
    /// Covers every field above.
    pub digest: Digest,
    /// Present if the owner's overlay applies to it, with the tool as its author defined it.
    declared: Option<Arc<(Declared, Arc<Tool>)>>,
    /// What was wrong with the schema as written, and what was done about it.
    pub repairs: Vec<String>,
    // Boxed, because most tools of a large catalog are never called.
    validator: OnceLock<Box<Validator>>,
    grammar: OnceLock<Box<GrammarSchema>>,
}

impl Tool {
    /// Reads a tool in the shape of MCP, OpenAI (chat or responses), Anthropic or Ollama.
    pub fn from_value(value: &Value) -> Result<Self> {
        ensure!(value.is_object(), "a tool must be an object with a `name`");
        // Home Assistant's Extended OpenAI Conversation has the tool under `spec`, and a script under `function`.
        let spec = value.get("spec").filter(|spec| spec["name"].is_string());
        let inner = spec.or(value.get("function").filter(|function| function.is_object())).unwrap_or(value);
        let field = |key: &str| [&inner[key], &value[key]].into_iter().find(|found| !found.is_null());
        let name = match (field("name"), value["type"].as_str()) {
            (Some(name), _) => identifier("name", name)?.context("a tool's `name` is empty")?,
            (None, Some(kind)) if !matches!(kind, "function" | "object") => {
                let kind = crate::base::text::head(kind, MAX_NAME_BYTES);
                bail!(Unusable(format!("tools of type {kind:?} are not supported, only functions")))
            }
            (None, _) if ["mcpServers", "servers", "mcp"].iter().any(|key| value[key].is_object()) => {
                bail!("this is a list of MCP servers, not of tools; give it with --mcp")
            }
            (None, _) => bail!("a tool needs a `name`"),
        };
        let read = || -> Result<Self> {
            let server = field("server").map(|server| identifier("server", server)).transpose()?.flatten();
            let mut repairs = Vec::new();
            let mut field_or_typo = |keys: &[&str]| {
                keys.iter().find_map(|key| field(key)).or_else(|| misspelt(inner, keys, &mut repairs))
            };
            let description = description(field_or_typo(&["description"]).or(field("title")))?;
            let schema = field_or_typo(&SCHEMA_KEYS).unwrap_or(&Value::Null);
            let schema = normal::arguments(schema, &mut repairs)?;
            let examples = examples(field("examples"))?;
            let hint = |key: &str| field("annotations").and_then(|annotations| flag(&annotations[key]));
            let hints = Hints { read_only: hint("readOnlyHint"), destructive: hint("destructiveHint") };
            Ok(Self::assemble(name.clone(), server, description, schema, examples, hints, repairs))
        };
        read().with_context(|| format!("tool `{name}`"))
    }

    fn assemble(
        name: String,
        server: Option<String>,
        description: String,
        schema: Value,
        examples: Vec<String>,
        hints: Hints,
        repairs: Vec<String>,
    ) -> Self {
        let parts = [&name, server.as_deref().unwrap_or_default(), &description, &schema.to_string()];
        let hinted = (hints != Hints::default()).then(|| format!("{hints:?}"));
        let digest = Digest::of(parts.into_iter().chain(examples.iter().chain(&hinted).map(String::as_str)));
        let (validator, grammar) = Default::default();
        Self {
            name,
            server,
            description,
            schema,
            examples,
            hints,
            digest,
            declared: None,
            repairs,
            validator,
            grammar,
        }
    }

    /// The same tool on `server`.
    pub fn with_server(&self, server: &str) -> Self {
        self.copy(Some(server.to_owned()), self.examples.clone())
    }

    /// The same tool with these examples in place of its own.
    pub fn with_examples(&self, examples: Vec<String>) -> Self {
        self.copy(self.server.clone(), examples)
    }

    fn copy(&self, server: Option<String>, examples: Vec<String>) -> Self {
        let (name, description) = (self.name.clone(), self.description.clone());
        let (schema, repairs) = (self.schema.clone(), self.repairs.clone());
        let tool = Self::assemble(name, server, description, schema, examples, self.hints, repairs);
        Self { declared: self.declared.clone(), ..tool }
    }

    /// The same tool as its owner has described and narrowed it.
    pub fn with_declared(self: &Arc<Self>, description: String, schema: Value, declared: Declared) -> Self {
        let (name, server, examples) = (self.name.clone(), self.server.clone(), self.examples.clone());
        let tool =
            Self::assemble(name, server, description, schema, examples, self.hints, self.repairs.clone());
        Self { declared: Some(Arc::new((declared, self.clone()))), ..tool }
    }

    pub fn declared(&self) -> Option<&Declared> {
        self.declared.as_deref().map(|(declared, _)| declared)
    }

    pub fn needs_confirmation(&self) -> bool {
        self.declared().is_some_and(|declared| declared.confirm)
    }

    /// `arguments` with the owner's fixed values and defaults.
    pub fn completed(&self, mut arguments: Value) -> Value {
        self.declared().into_iter().for_each(|declared| declared.complete(&mut arguments));
        arguments
    }

    /// `arguments` as a model sees them, without the fixed ones.
    pub fn visible(&self, mut arguments: Value) -> Value {
        self.declared().into_iter().for_each(|declared| declared.hide(&mut arguments));
        arguments
    }

    /// Checks arguments against the whole schema, including what the grammar leaves out.
    pub fn validate(&self, arguments: &Value) -> Result<(), String> {
        let validator = self.validator.get_or_init(|| Box::new(Validator::of_normal(&self.schema)));
        let Some((_, original)) = self.declared.as_deref() else { return validator.validate(arguments) };
        let whole = self.completed(arguments.clone());
        validator.validate(&self.visible(whole.clone()))?;
        original.validate(&whole)
    }

    /// The schema to decode under. The first call compiles it, to prove that it can be.
    pub fn grammar_schema(&self) -> &GrammarSchema {
        self.grammar.get_or_init(|| Box::new(grammar::of_normal(&self.schema)))
    }

    /// Whether two definitions differ at most in their server and the order of their keys.
    pub(super) fn same_as(&self, other: &Self) -> bool {
        (&self.name, &self.description, &self.schema, &self.examples)
            == (&other.name, &other.description, &other.schema, &other.examples)
    }
}

/// Names the tool in a message.
impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.name)?;
        self.server.iter().try_for_each(|server| write!(f, " of `{server}`"))
    }
}

/// The value under a key that is one slip from one of `keys`. A key that is a little further off may be another
/// word, so it is only reported.
fn misspelt<'a>(tool: &'a Value, keys: &[&str], repairs: &mut Vec<String>) -> Option<&'a Value> {
    tool.as_object()?.iter().filter(|(_, value)| !value.is_null()).find_map(|(written, value)| {
        let similar = keys.iter().filter(|key| written.len().abs_diff(key.len()) <= MAX_TYPOS);
        let distances =
            similar.map(|key| (strsim::osa_distance(&written.to_lowercase(), &key.to_lowercase()), key));
        let (typos, key) = distances.min().filter(|&(typos, _)| typos <= MAX_TYPOS)?;
        repairs.push(match typos {
            0 | 1 => format!("the key {written:?} is read as `{key}`"),
            _ => format!("the key {written:?} is unknown and is ignored; did you mean `{key}`?"),
        });
        (typos <= 1).then_some(value)
    })
}

/// A name, or `None` if it is blank.
fn identifier(key: &str, value: &Value) -> Result<Option<String>> {
    let text = value.as_str().with_context(|| format!("a tool's `{key}` must be text"))?;
    ensure!(text.len() <= MAX_NAME_BYTES, "a tool's `{key}` is over the limit of {MAX_NAME_BYTES} bytes");
    ensure!(!text.contains(char::is_control), "a tool's `{key}` has a control character: {text:?}");
    Ok((!text.trim().is_empty()).then(|| text.to_owned()))
}

fn description(value: Option<&Value>) -> Result<String> {
    let text = match value {
        None => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    };
    if text.len() > MAX_DESCRIPTION_BYTES {
        bail!(Unusable(format!("its description is over the limit of {MAX_DESCRIPTION_BYTES} bytes")));
    }
    Ok(text)
}

/// Only text counts: other formats use the same key for sample arguments.
fn examples(value: Option<&Value>) -> Result<Vec<String>> {
    let list = value.map_or(&[][..], |one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice));
    if list.len() > MAX_EXAMPLES {
        bail!(Unusable(format!("its examples are over the limit of {MAX_EXAMPLES}")));
    }
    let texts = list.iter().filter_map(Value::as_str).map(str::trim);
    Ok(texts.filter(|text| !text.is_empty()).map(str::to_owned).collect())
}
