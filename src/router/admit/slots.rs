//! The places in a call's arguments, each with its part of the schema.

use serde_json::Value;

use crate::catalog::{Tool, pointer_to, requires, type_names};
use crate::policy::{Dimension, MAX_UNIT_WORDS, Unit, spelled_out};
use crate::retrieval::{is_listed, words};

/// One value that is no object or array, or a top-level parameter that was left out.
#[derive(Clone)]
pub struct Slot<'a> {
    pub pointer: String,
    pub name: String,
    pub property: &'a Value,
    /// The schema of the object that it is in.
    parent: &'a Value,
    pub is_required: bool,
    /// `None` if it was left out.
    pub value: Option<Value>,
}

pub fn slots<'a>(tool: &'a Tool, arguments: &Value) -> Vec<Slot<'a>> {
    let (property, value) = (&tool.schema, Some(arguments.clone()));
    let whole = Slot {
        pointer: String::new(),
        name: String::new(),
        property,
        parent: property,
        is_required: true,
        value,
    };
    let keys = tool.schema["properties"].as_object().into_iter().flatten().map(|(key, _)| key);
    let mut found = Vec::new();
    whole.clone().collect_into(&mut found);
    found.extend(keys.filter(|key| arguments.get(key).is_none()).map(|key| whole.member(key, None)));
    found.retain(|slot| arguments.is_object() && !slot.pointer.is_empty());
    found
}

impl<'a> Slot<'a> {
    fn member(&self, key: &str, value: Option<Value>) -> Self {
        let is_required = requires(self.property, key);
        let (pointer, property) = (pointer_to(&self.pointer, key), &self.property["properties"][key]);
        Self { pointer, name: key.into(), property, parent: self.property, is_required, value }
    }

    fn collect_into(mut self, found: &mut Vec<Self>) {
        match self.value.take() {
            Some(Value::Object(members)) => {
                members
                    .into_iter()
                    .for_each(|(key, value)| self.member(&key, Some(value)).collect_into(found));
            }
            Some(Value::Array(items)) => {
                for (at, item) in items.into_iter().enumerate() {
                    let (pointer, property) = (format!("{}/{at}", self.pointer), &self.property["items"]);
                    Self { pointer, property, is_required: true, value: Some(item), ..self.clone() }
                        .collect_into(found);
                }
            }
            value => found.push(Self { value, ..self }),
        }
    }

    pub fn number(&self) -> Option<f64> {
        self.value.as_ref()?.as_f64()
    }

    pub fn text(&self) -> Option<&str> {
        self.value.as_ref()?.as_str()
    }

    pub fn is_empty(&self) -> bool {
        self.value.as_ref().is_none_or(Value::is_null)
    }

    pub fn is_top_level(&self) -> bool {
        self.pointer.matches('/').count() == 1
    }

    /// The property, and its alternatives.
    fn schemas(&self) -> impl Iterator<Item = &'a Value> {
        [self.property].into_iter().chain(self.property["anyOf"].as_array().into_iter().flatten())
    }

    pub fn takes(&self, kind: &str) -> bool {
        self.schemas().any(|schema| type_names(&schema["type"]).any(|own| own == kind))
    }

    pub fn choices(&self) -> Option<&'a Vec<Value>> {
        self.schemas().find_map(|schema| schema["enum"].as_array())
    }

    /// Writes `value` into the arguments, or with `None` takes the argument out.
    pub fn set(&mut self, arguments: &mut Value, value: Option<Value>) {
        let parent = arguments.pointer_mut(self.pointer.rsplit_once('/').unwrap_or_default().0);
        match (parent, &value) {
            (Some(Value::Object(members)), Some(value)) => {
                drop(members.insert(self.name.clone(), value.clone()))
            }
            (Some(Value::Object(members)), None) => drop(members.shift_remove(&self.name)),
            _ => arguments.pointer_mut(&self.pointer).into_iter().for_each(|at| *at = value.clone().into()),
        }
        self.value = value;
    }

    /// The unit of its numbers: the owner's, or else the one that its name or description gives.
    pub fn unit(&self, tool: &Tool) -> Option<Unit> {
        if let Some(unit) = tool.declared().and_then(|declared| declared.units.get(&self.pointer)) {
            return Unit::parse(unit);
        }
        let siblings = || self.parent["properties"].as_object().into_iter().flatten();
        let has_sibling = |list| siblings().any(|(key, _)| words(key).any(|word| is_listed(word, list)));
        if has_sibling("unit units") {
            return None;
        }
        let name = self.name.to_lowercase();
        // `hour` is a time of day, and beside a maximum, `min` is no minute.
        let is_misleading = is_listed(&name, "hour minute second day week min")
            || name.ends_with("min") && has_sibling("max");
        let is_number =
            |property: &Value| type_names(&property["type"]).any(|kind| is_listed(kind, "number integer"));
        let is_alone = siblings().filter(|(_, property)| is_number(property)).count() == 1;
        let described = self.property["description"].as_str().and_then(|text| in_description(text, false));
        // Degrees are an angle's, unless the description gives a temperature's scale.
        let is_a_temperature = described.is_some_and(|unit| unit.dimension == Dimension::Temperature);
        in_name(&self.name)
            .filter(|unit| !(is_misleading || unit.name == "degree" && is_a_temperature))
            .or(described)
            .or_else(|| in_description(&tool.description, true).filter(|_| is_alone))
    }
}

/// `distance_m`, `angleDeg`, `minutes`.
fn in_name(name: &str) -> Option<Unit> {
    let lower: Vec<_> = words(name).map(str::to_lowercase).collect();
    let parts: Vec<_> = lower.iter().map(String::as_str).collect();
    let mut endings = (parts.len().saturating_sub(MAX_UNIT_WORDS)..parts.len()).map(|from| &parts[from..]);
    // Without "per", `speed_m_s` would end in seconds.
    let rate = match parts[..] {
        [.., amount, time] => Unit::of_words(&[amount, "per", time]),
        _ => None,
    };
    rate.or_else(|| endings.find_map(Unit::of_words))
        .filter(|_| name.len() > 1 && !parts.ends_with(&["turn"]))
}

/// The one unit that a description names. A letter or a singular counts only after "in", or in brackets.
fn in_description(description: &str, needs_lead: bool) -> Option<Unit> {
    let text = spelled_out(description).to_lowercase().replace(['(', '['], " in ");
    let parts: Vec<_> = words(&text).collect();
    let (mut found, mut at) = (Vec::<Unit>::new(), 0);
    while at < parts.len() {
        let lengths = (1..=MAX_UNIT_WORDS.min(parts.len() - at)).rev();
        let named =
            lengths.filter_map(|length| Some((Unit::of_words(&parts[at..at + length])?, length))).next();
        let (word, has_lead) = (parts[at], at > 0 && parts[at - 1] == "in");
        let is_plain =
            word.len() > 1 && (parts.len() == 1 || word.ends_with('s')) || is_listed(word, "feet percent");
        let is_clear = |unit: &Unit| {
            has_lead
                || !needs_lead && (is_plain || unit.dimension == Dimension::Temperature && word.len() > 1)
        };
        found.extend(named.map(|(unit, _)| unit).filter(is_clear));
        at += named.map_or(1, |(_, length)| length);
    }
    // Where a decimal is wanted, a percentage only gives an example.
    let wants_a_decimal = parts.iter().any(|word| is_listed(word, "decimal fraction"));
    found.retain(|unit| !(wants_a_decimal && unit.dimension == Dimension::Share));
    found.first().copied().filter(|first| found.iter().all(|unit| unit == first))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_unit_comes_from_a_name_or_a_description_that_leaves_no_doubt() {
        let unit = |name: &str, description: &str| {
            let schema = json!({"properties": {name: {"type": "number", "description": description}}});
            let tool = Tool::from_value(&json!({"name": "go", "inputSchema": schema})).unwrap();
            slots(&tool, &json!({}))[0].unit(&tool).map_or("", |unit| unit.name)
        };
        assert_eq!(
            [unit("depth_mm", ""), unit("rateMetresPerSecond", "")],
            ["millimeter", "meter per second"]
        );
        assert_eq!(
            [unit("t", "How long, in seconds"), unit("v", "Speed (km/h)")],
            ["second", "kilometer per hour"]
        );
        assert_eq!(unit("degrees", "Degrees Celsius"), unit("celsius", ""));
        assert_eq!(unit("degrees", "How far to turn"), "degree");
        let doubtful =
            [unit("n", ""), unit("hour", ""), unit("x", "The second value"), unit("x", "Inches or feet")];
        assert_eq!(doubtful, [""; 4]);
    }
}
