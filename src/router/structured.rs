//! Answers for clients that want structure: JSON in a response format, or a call of an answer tool.
//!
//! Agent libraries get a structured answer by requiring a call at every step, and adding a tool that takes the
//! answer. Such a request is routed as one that may end in JSON, and that JSON then becomes the call. So the
//! demand for a call never forces an action.

use serde_json::Value;

use super::record::Finish;
use super::request::{Answer, Options, ToolChoice};
use crate::catalog::{self, Catalog};
use crate::chat::Call;
use crate::retrieval::{is_listed, words};

/// The names of fields that hold what is said to the user, and of those that say whether all went well.
const SPEECH: &str =
    "speech spoken say message text answer reply response summary explanation reason status result output";
const SUCCESS: &str = "success succeeded successful ok done completed worked";
const FAILURE: &str = "error failed failure";

/// The tool that takes the answer, if a call is required and there are other tools.
pub fn answer_tool(catalog: &Catalog, options: &Options) -> Option<usize> {
    if options.tool_choice != ToolChoice::Required || catalog.len() < 2 {
        return None;
    }
    // Some libraries name the tool after the answer's class.
    let classes =
        || (0..catalog.len()).filter(|&tool| catalog.tools()[tool].name.starts_with(char::is_uppercase));
    let class = || classes().next().filter(|_| classes().count() == 1);
    catalog.tools().iter().position(|tool| tool.takes_the_answer()).or_else(class)
}

/// The options under which the reply is either other calls or the arguments of `tool`.
pub fn options_for(tool: usize, catalog: &Catalog, options: &Options) -> Options {
    let format = Some(catalog.tools()[tool].schema.clone());
    Options { tool_choice: ToolChoice::Auto, format, stop: Vec::new(), ..options.clone() }
}

/// Turns the JSON of an answer without calls into a call of `tool`.
pub fn as_call(mut answer: Answer, tool: usize, catalog: &Catalog) -> Answer {
    let (text, tool) = (std::mem::take(&mut answer.text), &catalog.tools()[tool]);
    if let (true, Ok(arguments)) = (answer.calls.is_empty(), serde_json::from_str(&text)) {
        answer.calls.push(Call { name: tool.name.clone(), server: tool.server.clone(), arguments });
        answer.record.finish = Finish::ToolCalls;
    }
    answer
}

/// `reply` with our own `speech` and the true outcome in the fields for them. `None` if the result does not
/// satisfy `schema`, or has no place for the speech.
pub fn stamped(schema: &Value, mut reply: Value, speech: Option<&str>, succeeded: bool) -> Option<Value> {
    let (fields, mut unsaid) = (reply.as_object_mut()?, speech);
    for (key, property) in schema["properties"].as_object()? {
        let is_named = |list| words(key).any(|word| is_listed(word, list));
        let takes = |value: &Value| catalog::validate(property, value).is_ok();
        if property["type"] == "boolean" && (is_named(SUCCESS) || is_named(FAILURE)) {
            fields.insert(key.clone(), (is_named(SUCCESS) == succeeded).into());
        } else if let Some(text) = unsaid.map(Value::from).filter(|text| is_named(SPEECH) && takes(text)) {
            fields.insert(key.clone(), text);
            unsaid = None;
        }
    }
    (unsaid.is_none() && catalog::validate(schema, &reply).is_ok()).then_some(reply)
}
