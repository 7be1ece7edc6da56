//! Puts calls into words: to be confirmed, or to tell what became of them.

use serde_json::Value;

use crate::catalog::{Catalog, Tool, pointer_to};
use crate::chat::Call;
use crate::policy::{Wording, template};
use crate::retrieval::spoken;

/// The question whose yes releases exactly these calls.
pub fn question(calls: &[Call], catalog: &Catalog, wording: &Wording) -> String {
    if let [call] = calls
        && let Some(question) = tool_of(call, catalog).and_then(|tool| owners_question(tool, call))
    {
        return question;
    }
    let described: Vec<_> = calls.iter().map(|call| describe(call, catalog)).collect();
    wording.confirm(&described.join(&format!(", {} ", wording.then)))
}

pub fn tool_of<'a>(call: &Call, catalog: &'a Catalog) -> Option<&'a Tool> {
    catalog.find(&call.name, call.server.as_deref()).map(|tool| &*catalog.tools()[tool])
}

/// The owner's own question, followed by any argument that it does not mention.
fn owners_question(tool: &Tool, call: &Call) -> Option<String> {
    let text = tool.declared()?.question.as_ref()?;
    let question = template::fill(text, |name| argument(tool, call, name))?;
    let mut unsaid = members(Some(tool), &tool.visible(call.arguments.clone()), "", "");
    unsaid.retain(|(name, _)| template::names(text).all(|said| said != name));
    Some(if unsaid.is_empty() { question } else { format!("{question} ({})", listed(unsaid)) })
}

/// A call as it can be read aloud: `set lock (door back)`.
pub fn describe(call: &Call, catalog: &Catalog) -> String {
    let tool = tool_of(call, catalog);
    let arguments = tool.map_or_else(|| call.arguments.clone(), |tool| tool.visible(call.arguments.clone()));
    let is_shared = catalog.named(&call.name).len() > 1;
    let server =
        call.server.as_ref().filter(|_| is_shared).map(|server| format!("{server}: ")).unwrap_or_default();
    match members(tool, &arguments, "", "") {
        none if none.is_empty() => format!("{server}{}", spoken(&call.name)),
        members => format!("{server}{} ({})", spoken(&call.name), listed(members)),
    }
}

/// Each value that is no object, by its dotted name, with the unit that the owner gave it.
fn members(tool: Option<&Tool>, value: &Value, name: &str, pointer: &str) -> Vec<(String, String)> {
    let Value::Object(object) = value else {
        let unit = tool.and_then(Tool::declared).and_then(|declared| declared.units.get(pointer));
        return vec![(
            name.into(),
            unit.map_or_else(|| plain(value), |unit| format!("{} {unit}", plain(value))),
        )];
    };
    let inner = |(key, value): (&String, &Value)| {
        members(tool, value, format!("{name}.{key}").trim_start_matches('.'), &pointer_to(pointer, key))
    };
    object.iter().flat_map(inner).collect()
}

fn listed(members: Vec<(String, String)>) -> String {
    members.iter().map(|(name, value)| format!("{} {value}", spoken(name))).collect::<Vec<_>>().join(", ")
}

/// The argument with this dotted name, or its default.
pub fn argument(tool: &Tool, call: &Call, name: &str) -> Option<String> {
    let arguments = tool.completed(call.arguments.clone());
    let default = || tool.schema["properties"][name].get("default");
    arguments.get(name).or_else(|| at_path(&arguments, name)).or_else(default).map(plain)
}

pub fn at_path<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    path.split('.')
        .try_fold(value, |value, key| value.get(key).or_else(|| value.get(key.parse::<usize>().ok()?)))
}

pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
