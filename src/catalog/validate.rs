//! Checks a value against a whole schema. It never reads a file or the network.

use anyhow::{Result, bail};
use jsonschema::Draft;
use serde_json::{Value, json};

use super::keywords::place;
use super::normal::{normal_schema, normalise};
use super::{decodable, refs};
use crate::base::text::head;

/// Messages quote the offending value, which may be of any size.
const MAX_MESSAGE_BYTES: usize = 400;

/// A compiled schema. One that cannot be compiled refuses every value, and says why.
#[derive(Debug)]
pub struct Validator(Result<jsonschema::Validator, String>);

impl Validator {
    /// Compiles any schema. It fails only on the limits of size and nesting.
    pub fn new(schema: &Value) -> Result<Self> {
        Ok(Self::of_normal(&normal_schema(schema)?))
    }

    pub(super) fn of_normal(schema: &Value) -> Self {
        Self(compile(schema).or_else(|_| compile(&without_broken_patterns(schema))))
    }

    /// The error names the first place where `value` breaks the schema.
    pub fn validate(&self, value: &Value) -> Result<(), String> {
        let validator = self.0.as_ref().map_err(|error| format!("the schema cannot be checked: {error}"))?;
        validator.validate(value).map_err(|error| {
            let message = match error.instance_path().as_str() {
                "" => error.to_string(),
                path => format!("`{}`: {error}", &path[1..]),
            };
            head(&message, MAX_MESSAGE_BYTES).to_owned()
        })
    }
}

/// Checks one value against any schema. To check many, keep a [`Validator`].
pub fn validate(schema: &Value, value: &Value) -> Result<(), String> {
    Validator::new(schema).map_err(|error| error.to_string())?.validate(value)
}

/// Refuses a schema that would have to be repaired. A reply under it could break what its author meant.
pub fn check_schema(schema: &Value) -> Result<()> {
    let mut faults = Vec::new();
    let normal = normalise(schema, &mut faults)?;
    decodable::check(&normal)?;
    refs::walk(&normal, "", &mut |subschema, path| {
        let keys =
            subschema["patternProperties"].as_object().into_iter().flat_map(|patterns| patterns.keys());
        let patterns = keys.map(|key| ("patternProperties", json!(key)));
        for (keyword, pattern) in patterns.chain(subschema.get("pattern").map(|own| ("pattern", own.clone())))
        {
            if !is_pattern(&pattern) {
                faults.push(format!("`{keyword}` of {} is not a regular expression", place(path)));
            }
        }
    });
    faults.first().map_or(Ok(()), |fault| bail!("{}", head(fault, MAX_MESSAGE_BYTES)))
}

fn compile(schema: &Value) -> Result<jsonschema::Validator, String> {
    let options = jsonschema::options().with_draft(Draft::Draft202012).offline();
    options.build(schema).map_err(|error| head(&error.to_string(), MAX_MESSAGE_BYTES).to_owned())
}

pub(super) fn is_pattern(pattern: &Value) -> bool {
    compile(&json!({"pattern": pattern})).is_ok()
}

/// A pattern that is no regular expression says nothing about a value. The grammar's report names it.
fn without_broken_patterns(schema: &Value) -> Value {
    let mut repaired = schema.clone();
    refs::walk(schema, "", &mut |subschema, path| {
        let Some(Value::Object(node)) = repaired.pointer_mut(path) else { return };
        if subschema.get("pattern").is_some_and(|pattern| !is_pattern(pattern)) {
            node.shift_remove("pattern");
        }
        if let Some(Value::Object(patterns)) = node.get_mut("patternProperties") {
            patterns.retain(|pattern, _| is_pattern(&json!(pattern)));
        }
    });
    repaired
}
