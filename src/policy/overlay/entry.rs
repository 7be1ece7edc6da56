//! What an overlay says about the tools of one pattern, and how that changes a tool.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Number, Value, json};

use super::template;
use crate::catalog::{self, Declared, ParameterPath, Tool};
use crate::policy::units::Unit;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    description: Option<String>,
    #[serde(default, deserialize_with = "guard")]
    pub confirm: Option<Confirm>,
    /// By name. A nested parameter is `outer.inner`.
    #[serde(default)]
    parameters: BTreeMap<String, Parameter>,
    success: Option<String>,
    failure: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Confirm {
    Whether(bool),
    Question(String),
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Parameter {
    description: Option<String>,
    unit: Option<String>,
    #[serde(default, deserialize_with = "bound")]
    minimum: Option<Number>,
    #[serde(default, deserialize_with = "bound")]
    maximum: Option<Number>,
    /// The words that make the number positive, and those that make it negative.
    #[serde(default)]
    positive: Vec<String>,
    #[serde(default)]
    negative: Vec<String>,
    #[serde(alias = "fixed")]
    value: Option<Value>,
    default: Option<Value>,
    required: Option<bool>,
}

/// A guard that was left empty is an error, and never the lack of one.
fn guard<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<T>, D::Error> {
    let empty =
        || D::Error::custom("a `confirm`, `minimum` or `maximum` is empty; fill it in or take it out");
    Option::deserialize(input)?.map(Some).ok_or_else(empty)
}

/// Read as a float, so that a number in quotes is taken too. A whole one stays whole.
fn bound<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Number>, D::Error> {
    let whole = |number: f64| (number as i64 as f64 == number).then(|| Number::from(number as i64));
    Ok(guard(input)?.and_then(|number| whole(number).or(Number::from_f64(number))))
}

impl Entry {
    /// Finds the faults that need no catalog.
    pub fn check(&self) -> Result<()> {
        for (name, parameter) in &self.parameters {
            if let Some(unit) = parameter.unit.as_ref().filter(|unit| Unit::parse(unit).is_none()) {
                bail!(
                    "the unit {unit:?} of `{name}` is not known; write it like m, cm, s, min, deg, rad, kg or m/s"
                );
            }
            let bounds = [&parameter.minimum, &parameter.maximum].map(|bound| bound.as_ref()?.as_f64());
            ensure!(
                !matches!(bounds, [Some(least), Some(most)] if least > most),
                "the minimum of `{name}` is above its maximum"
            );
        }
        Ok(())
    }

    /// What does not fit the `tools` that this entry is for.
    pub fn misfits(&self, tools: &[&Arc<Tool>]) -> Vec<String> {
        let mut faults = Vec::new();
        let properties = |name: &str| {
            let found = tools.iter().map(|tool| property(&tool.schema, &path(&tool.schema, name)));
            found.flatten().collect::<Vec<_>>()
        };
        for (name, parameter) in &self.parameters {
            let found = properties(name);
            faults.extend(found.is_empty().then(|| format!("there is no parameter `{name}`")));
            for (own, value) in found.iter().zip(parameter.value.iter().chain(&parameter.default).cycle()) {
                let cause = catalog::validate(own, &catalog::as_type_of(own, value)).err();
                faults.extend(cause.map(|cause| format!("the value of `{name}` breaks its schema: {cause}")));
            }
        }
        let question = self.confirm.as_ref().and_then(Confirm::question);
        let is_of_result = |name: &str| name == "error" || name.split('.').next() == Some("result");
        let replies = [&self.success, &self.failure].into_iter().flatten();
        let names = replies.flat_map(|text| template::names(text)).filter(|name| !is_of_result(name));
        for name in names.chain(question.into_iter().flat_map(template::names)) {
            faults.extend(properties(name).is_empty().then(|| format!("{{{name}}} names no parameter")));
        }
        faults
    }

    pub fn apply(&self, description: &mut String, schema: &mut Value, declared: &mut Declared) {
        self.description.iter().for_each(|own| description.clone_from(own));
        if let Some(confirm) = &self.confirm {
            declared.confirm = !matches!(confirm, Confirm::Whether(false));
            declared.question = confirm.question().map(String::from);
        }
        declared.success = self.success.clone().or(declared.success.take());
        declared.failure = self.failure.clone().or(declared.failure.take());
        for (name, parameter) in &self.parameters {
            let path = path(schema, name);
            // A later entry may fix another value for a parameter that is already hidden.
            if property(schema, &path).is_some() || declared.fixed.iter().any(|(own, _)| *own == path) {
                parameter.apply(schema, path, declared);
            }
        }
    }
}

impl TryFrom<Value> for Confirm {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        match &*text.to_lowercase() {
            "true" | "yes" | "on" => Ok(Self::Whether(true)),
            "false" | "no" | "off" => Ok(Self::Whether(false)),
            _ if value.is_string() && !text.chars().all(char::is_alphanumeric) => Ok(Self::Question(text)),
            _ => Err(format!("`confirm` must be true, false or a question, not {value}")),
        }
    }
}

impl Confirm {
    fn question(&self) -> Option<&str> {
        if let Self::Question(text) = self { Some(text) } else { None }
    }
}

impl Parameter {
    fn apply(&self, schema: &mut Value, path: ParameterPath, declared: &mut Declared) {
        let is_optional = self.value.is_some() || self.default.is_some() || self.required == Some(false);
        let mut node = schema;
        for (depth, key) in path.iter().enumerate() {
            let is_last = depth + 1 == path.len();
            let mut required = node["required"].as_array().cloned().unwrap_or_default();
            if is_last && is_optional {
                required.retain(|own| own != key);
            } else if self.required == Some(true) && !required.contains(&json!(key)) {
                required.push(json!(key));
            }
            if node.get("required").is_some() || !required.is_empty() {
                node["required"] = required.into();
            }
            let Some(Value::Object(properties)) = node.get_mut("properties") else { return };
            if let Some(value) = self.value.as_ref().filter(|_| is_last) {
                let own = properties.shift_remove(key).unwrap_or_default();
                return declared.fixed.push((path.clone(), catalog::as_type_of(&own, value)));
            }
            let Some(inner) = properties.get_mut(key) else { return };
            if !inner.is_object() {
                *inner = json!({});
            }
            node = inner;
        }
        self.narrow(node);
        let pointer = path.iter().fold(String::new(), |parent, key| catalog::pointer_to(&parent, key));
        let signs = self.positive.iter().map(|word| (word.clone(), false));
        let signs: Vec<_> = signs.chain(self.negative.iter().map(|word| (word.clone(), true))).collect();
        declared.signs.extend((!signs.is_empty()).then(|| (pointer.clone(), signs)));
        declared.units.extend(self.unit.clone().map(|unit| (pointer, unit)));
        if let Some(default) = &self.default {
            node["default"] = catalog::as_type_of(node, default);
            declared.defaults.insert(0, (path, node["default"].clone()));
        }
    }

    /// A bound can only tighten the author's.
    fn narrow(&self, property: &mut Value) {
        for (keyword, bound, sign) in [("minimum", &self.minimum, 1.0), ("maximum", &self.maximum, -1.0)] {
            let Some(bound) = bound else { continue };
            if property[keyword].as_f64().zip(bound.as_f64()).is_none_or(|(own, new)| sign * new > sign * own)
            {
                property[keyword] = bound.clone().into();
            }
        }
        let description = self.description.as_deref().or(property["description"].as_str());
        let unit = self.unit.as_deref().and_then(Unit::parse).map(|unit| format!("Unit: {}", unit.name));
        let sentences = description.map(|text| text.trim_end_matches('.').to_owned()).into_iter().chain(unit);
        if self.description.is_some() || self.unit.is_some() {
            property["description"] = sentences.collect::<Vec<_>>().join(". ").into();
        }
    }
}

/// A name with dots is a path, unless a parameter has that very name.
fn path(schema: &Value, name: &str) -> ParameterPath {
    match schema["properties"].get(name) {
        Some(_) => vec![name.into()],
        None => name.split('.').map(String::from).collect(),
    }
}

fn property<'a>(schema: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(schema, |node, key| node["properties"].get(key))
}
