//! Thresholds for confidence, as users write them in a flag, the config file or a request.

use std::collections::HashMap;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::pattern::Pattern;
use crate::base::lenient::Lenient;
use crate::catalog::{Catalog, Tool};

/// Stands for every tool that has no threshold of its own.
const ALL: &str = "*";

#[derive(Clone, Debug, PartialEq)]
pub struct Threshold {
    tool: String,
    value: f32,
}

impl Threshold {
    fn new(tool: &str, value: Option<f64>) -> Result<Self, &'static str> {
        let value = value.filter(|value| (0.0..=1.0).contains(value));
        let value = value.ok_or("a minimum confidence must be a number from 0 to 1")? as f32;
        Ok(Self { tool: tool.into(), value })
    }

    /// Reads a number for all tools, or a table of them by name.
    pub fn list<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Self>, D::Error> {
        let number = |value: &Value| f64::deserialize(Lenient(value)).ok();
        let list = match Value::deserialize(input)? {
            Value::Null => Ok(Vec::new()),
            Value::Object(table) => {
                table.iter().map(|(tool, value)| Self::new(tool, number(value))).collect()
            }
            value => Self::new(ALL, number(&value)).map(|all| vec![all]),
        };
        list.map_err(D::Error::custom)
    }
}

/// `0.6` or `TOOL=0.9`.
impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (tool, value) = text.rsplit_once('=').unwrap_or((ALL, text));
        Self::new(tool.trim(), value.trim().parse().ok())
    }
}

fn matches(pattern: &str, tool: &Tool) -> bool {
    pattern.parse::<Pattern>().is_ok_and(|pattern| pattern.matches(tool))
}

/// A threshold for all tools, and others in its place for some, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thresholds {
    all: f32,
    by_tool: HashMap<String, f32>,
}

impl Thresholds {
    /// The threshold under the tool's own name, or else the highest of the patterns that match it.
    pub fn of(&self, catalog: &Catalog, tool: usize) -> f32 {
        let named = |name: &str| self.by_tool.get(name).copied();
        let (label, tool) = (catalog.label(tool), &catalog.tools()[tool]);
        let matching = self.by_tool.iter().filter(|(pattern, _)| matches(pattern, tool));
        let highest = || matching.map(|(_, &value)| value).reduce(f32::max);
        named(label).or(named(&tool.name)).or_else(highest).unwrap_or(self.all)
    }

    pub fn is_set(&self) -> bool {
        self.by_tool.values().chain([&self.all]).any(|&threshold| threshold > 0.0)
    }

    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let names_a_tool = |name: &str| {
            catalog.find(name, None).is_some() || catalog.tools().iter().any(|tool| matches(name, tool))
        };
        let unused = self.by_tool.keys().filter(|name| !names_a_tool(name));
        unused.map(|name| format!("the threshold of `{name}` matches no tool of the catalog")).collect()
    }

    /// These thresholds, with `changes` laid over them in order.
    pub fn with(mut self, changes: &[Threshold]) -> Self {
        for Threshold { tool, value } in changes {
            if tool == ALL {
                self.all = *value;
            } else {
                self.by_tool.insert(tool.clone(), *value);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn later_thresholds_replace_only_their_own() {
        let file = Threshold::list(json!({"*": 0.25, "unlock": 1, "drive": 0.5})).unwrap();
        let flags = ["0.5".parse().unwrap(), "drive=0.75".parse().unwrap()];
        let by_tool = [("unlock".into(), 1.0), ("drive".into(), 0.75)].into();
        assert_eq!(Thresholds::default().with(&file).with(&flags), Thresholds { all: 0.5, by_tool });
        assert!(["NaN", "60", "a=-1", "a"].iter().all(|text| text.parse::<Threshold>().is_err()));
    }
}
