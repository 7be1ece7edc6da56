//! What an owner has declared about a tool whose definition is someone else's.

use std::collections::HashMap;

use serde_json::{Value, json};

/// The names that lead to a parameter, from the outermost object inwards.
pub type ParameterPath = Vec<String>;

#[derive(Debug, Default)]
pub struct Declared {
    /// The user must agree before a call is made.
    pub confirm: bool,
    /// Templates for the question that reads a call back, and for the reply to its result.
    pub question: Option<String>,
    pub success: Option<String>,
    pub failure: Option<String>,
    /// Names of units, by the JSON pointer of their argument.
    pub units: HashMap<String, String>,
    /// The words that give a number its sign, by the same pointer. Each is paired with whether it means minus.
    pub signs: HashMap<String, Vec<(String, bool)>>,
    /// Arguments that every call has, and that no model sees.
    pub fixed: Vec<(ParameterPath, Value)>,
    /// Arguments for the calls that lack them.
    pub defaults: Vec<(ParameterPath, Value)>,
}

impl Declared {
    /// Adds the fixed values and the defaults.
    pub(super) fn complete(&self, arguments: &mut Value) {
        for (path, value) in &self.defaults {
            place(arguments, path).filter(|at| at.is_null()).into_iter().for_each(|at| *at = value.clone());
        }
        for (path, value) in &self.fixed {
            place(arguments, path).into_iter().for_each(|at| *at = value.clone());
        }
    }

    /// Takes the fixed values out.
    pub(super) fn hide(&self, arguments: &mut Value) {
        for (key, parents) in self.fixed.iter().filter_map(|(path, _)| path.split_last()) {
            let parent = parents.iter().try_fold(&mut *arguments, |value, key| value.get_mut(key));
            if let Some(Value::Object(members)) = parent {
                members.shift_remove(key);
            }
        }
    }
}

/// The value at `path`, made if it is missing. `None` if something on the way is no object.
fn place<'a>(arguments: &'a mut Value, path: &[String]) -> Option<&'a mut Value> {
    path.iter().try_fold(arguments, |value, key| {
        if value.is_null() {
            *value = json!({});
        }
        Some(value.as_object_mut()?.entry(key).or_insert(Value::Null))
    })
}
