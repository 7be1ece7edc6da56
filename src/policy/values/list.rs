//! A list of values, and which parameters of which tools take them.

use serde_json::Value;

use super::phrase::{Term, phrase};
use crate::catalog::{Tool, type_names};
use crate::policy::pattern::Pattern;

/// One value of a list, with its aliases.
#[derive(Debug)]
pub(super) struct Item {
    /// The value, then its aliases.
    pub names: Vec<String>,
    /// The terms of each name.
    pub phrases: Vec<Vec<Term>>,
    /// Other arguments that go with it, such as a device's room.
    pub with: Vec<Companion>,
}

/// An argument that belongs with an item, such as `area: "Kitchen"` with the kitchen's lamp.
#[derive(Debug)]
pub(super) struct Companion {
    pub parameter: String,
    pub value: String,
    /// The terms of the value and of each alias.
    pub phrases: Vec<Vec<Term>>,
}

impl Item {
    /// Each list of names starts with the value.
    pub fn new(names: Vec<String>, with: impl IntoIterator<Item = (String, Vec<String>)>) -> Self {
        let phrases = |names: &[String]| names.iter().map(|name| phrase(name)).collect();
        let companion = |(parameter, names): (String, Vec<String>)| {
            Some(Companion { parameter, phrases: phrases(&names), value: names.into_iter().next()? })
        };
        Self { phrases: phrases(&names), names, with: with.into_iter().filter_map(companion).collect() }
    }

    pub fn value(&self) -> &str {
        &self.names[0]
    }

    pub fn companion(&self, parameter: &str) -> Option<&str> {
        self.with.iter().find(|with| with.parameter == parameter).map(|with| with.value.as_str())
    }

    /// Whether the tool's own enums allow this value, and all that goes with it.
    pub fn suits(&self, tool: &Tool, parameter: &str) -> bool {
        let arguments = self.with.iter().map(|with| (with.parameter.as_str(), with.value.as_str()));
        arguments.chain([(parameter, self.value())]).all(|(parameter, value)| allows(tool, parameter, value))
    }
}

#[derive(Debug, Default)]
pub(super) struct List {
    /// Tools, and their parameter that takes these values.
    pub parameters: Vec<(Pattern, String)>,
    /// Tools that are left out although `parameters` matches them.
    pub except: Option<Pattern>,
    pub items: Vec<Item>,
    /// Parameters that pick items without naming them, such as `area`. The companions' parameters are among them.
    pub selectors: Vec<String>,
    /// The value that is meant when none is spoken.
    pub implied: Option<String>,
    pub unlisted: Unlisted,
}

/// What becomes of a call whose value is not among those of the list that the conversation speaks of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Unlisted {
    /// It becomes a question.
    #[default]
    Ask,
    /// The list is incomplete, so a value that the user said stands.
    PassIfSaid,
    /// No value can do harm, so it stands.
    Pass,
}

impl List {
    pub fn parameters_of<'a>(&'a self, tool: &'a Tool) -> impl Iterator<Item = &'a str> {
        let takes = |(tools, parameter): &&(Pattern, String)| {
            is_text(&tool.schema["properties"][parameter])
                && tools.matches(tool)
                && !self.except.as_ref().is_some_and(|except| except.matches(tool))
        };
        self.parameters.iter().filter(takes).map(|(_, parameter)| parameter.as_str())
    }
}

fn allows(tool: &Tool, parameter: &str, value: &str) -> bool {
    choices(&tool.schema["properties"][parameter])
        .is_none_or(|choices| choices.iter().any(|choice| choice == value))
}

/// The enum of a parameter or of its items.
pub(super) fn choices(property: &Value) -> Option<&Vec<Value>> {
    forms(property).find_map(|form| form["enum"].as_array().or(form["items"]["enum"].as_array()))
}

/// A parameter's schema, then its alternatives.
fn forms(property: &Value) -> impl Iterator<Item = &Value> {
    let alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|key| property[key].as_array()).flatten();
    [property].into_iter().chain(alternatives)
}

fn has_type(schema: &Value, name: &str) -> bool {
    type_names(&schema["type"]).any(|own| own == name)
}

/// Whether a parameter takes a string, or an array of them.
pub(super) fn is_text(property: &Value) -> bool {
    let is_string = |schema: &Value| has_type(schema, "string") || schema["enum"][0].is_string();
    forms(property).any(|form| is_string(form) || is_string(&form["items"]))
}

pub(super) fn is_array(property: &Value) -> bool {
    !forms(property).any(|form| has_type(form, "string"))
        && forms(property).any(|form| has_type(form, "array"))
}
