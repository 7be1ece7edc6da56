//! Thresholds for confidence, as users write them in a flag, the config file or a request.

use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Thresholds;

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
        let list = match Value::deserialize(input)? {
            Value::Null => Ok(Vec::new()),
            Value::Object(table) => {
                table.iter().map(|(tool, value)| Self::new(tool, value.as_f64())).collect()
            }
            value => Self::new(ALL, value.as_f64()).map(|all| vec![all]),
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

impl Thresholds {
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
