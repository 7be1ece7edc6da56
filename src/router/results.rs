//! Reads what became of the calls made since the request, and tells it without a model where it can.

use serde_json::Value;

use super::read_back::{argument, at_path, describe, plain, tool_of};
use crate::base::text::head;
use crate::catalog::Catalog;
use crate::chat::{Call, Conversation, Role};
use crate::policy::{Wording, template};
use crate::retrieval::{is_listed, words};

/// The most of an error that is read aloud.
const MAX_ERROR_BYTES: usize = 300;
/// Longer results are data, and are not searched for a verdict in Python's notation.
const MAX_PYTHON_BYTES: usize = 4000;
/// The keys by which results commonly say that all went well, or that it did not.
const SUCCESS_KEYS: &str = "ok success succeeded successful";
const ERROR_KEYS: &str = "error errors iserror is_error exception error_code error_msg error_message";
const STATUS_KEYS: &str = "status result response_type";
const FAILED: &str = "error failed failure aborted rejected denied";
/// How the text of an error starts, in common libraries.
const ERROR_STARTS: [&str; 6] = ["error", "failed", "failure", "exception", "traceback", "an error occurred"];

/// Our own account of the results.
pub struct Report {
    pub text: String,
    /// `None` if every call succeeded.
    pub failure: Option<Failure>,
    /// The owner's templates gave every word of it.
    pub is_templated: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Failure {
    OfReading,
    /// The world is not as the later steps assume.
    OfAction,
}

/// `None` if there are no results, or if it takes a model to tell them.
pub fn report(conversation: &Conversation, catalog: &Catalog, wording: &Wording) -> Option<Report> {
    conversation.last().filter(|last| last.role == Role::Tool)?;
    let results = conversation.since_request().iter().filter(|message| message.role == Role::Tool);
    let steps: Vec<_> = conversation
        .calls_made()
        .zip(results)
        .map(|(call, result)| Step::new(call, &result.content))
        .collect();
    let mut report = Report { text: String::new(), failure: None, is_templated: true };
    for (at, step) in steps.iter().enumerate() {
        let tool = tool_of(step.call, catalog);
        let only_reads = tool.is_some_and(|tool| tool.only_reads() || tool.takes_the_answer());
        // A failure is past once the call has succeeded. A failed lookup is past once anything has.
        let mends = |later: &Step| later.error.is_none() && (only_reads || later.call == step.call);
        if step.error.is_some() && steps[at + 1..].iter().any(mends) {
            continue;
        }
        let own = step.in_owners_words(catalog);
        report.is_templated &= own.is_some();
        let told = step.error.as_ref().map(|error| wording.failure(&describe(step.call, catalog), error));
        own.or(told).into_iter().for_each(|sentence| report.text += &format!("{sentence} "));
        let failure =
            step.error.as_ref().map(|_| if only_reads { Failure::OfReading } else { Failure::OfAction });
        report.failure = if failure > report.failure { failure } else { report.failure };
    }
    report.text.truncate(report.text.trim_end().len());
    Some(report).filter(|report| !steps.is_empty() && (report.failure.is_some() || report.is_templated))
}

struct Step<'a> {
    call: &'a Call,
    result: Value,
    error: Option<String>,
}

impl<'a> Step<'a> {
    fn new(call: &'a Call, result: &str) -> Self {
        let result = parse(result.trim());
        Self { call, error: error(&result).map(|error| head(&error, MAX_ERROR_BYTES).into()), result }
    }

    fn in_owners_words(&self, catalog: &Catalog) -> Option<String> {
        let tool = tool_of(self.call, catalog)?;
        let declared = tool.declared()?;
        let text = if self.error.is_some() { &declared.failure } else { &declared.success };
        template::fill(text.as_ref()?, |name| match name.split_once('.') {
            Some(("result", path)) => at_path(&self.result, path).map(plain),
            _ if name == "result" => Some(plain(&self.result)),
            _ if name == "error" => self.error.clone(),
            _ => argument(tool, self.call, name),
        })
    }
}

/// Whether a tool's result says that its call failed.
pub fn is_failure(result: &str) -> bool {
    error(&parse(result.trim())).is_some()
}

/// Python's clients send `str()` of a dictionary, which YAML reads.
fn parse(result: &str) -> Value {
    let is_dictionary = result.starts_with("{'") && result.len() <= MAX_PYTHON_BYTES;
    let as_python = || serde_saphyr::from_str(result).ok().filter(|_| is_dictionary);
    let as_json = serde_json::from_str(result).ok();
    as_json.or_else(|| is_dictionary.then(as_python)?).unwrap_or_else(|| result.into())
}

/// The cause, if `result` says that the call failed.
fn error(result: &Value) -> Option<String> {
    let Value::Object(members) = result else {
        let text = result.as_str()?;
        let start = head(text, 40).to_lowercase();
        let is_error = ERROR_STARTS.iter().any(|mark| {
            start.strip_prefix(mark).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
        });
        return is_error.then(|| text.trim_start_matches("Error: ").into());
    };
    let is_nothing = |value: &Value| is_listed(&plain(value), "null none false 0 0.0 [] {} ") || value == "";
    let says_so = |(key, value): &(&String, &Value)| {
        is_listed(key, ERROR_KEYS) && !is_nothing(value)
            || is_listed(key, SUCCESS_KEYS) && is_listed(&plain(value), "false")
            || is_listed(key, STATUS_KEYS) && value.as_str().is_some_and(|status| is_listed(status, FAILED))
    };
    members.iter().find(says_so)?;
    let is_cause = |(key, value): &(&String, &Value)| {
        words(key).any(|word| is_listed(word, "error message reason detail exception"))
            && !value.is_boolean()
            && !is_nothing(value)
    };
    let cause = |(key, value): (&String, &Value)| match value.get("message").unwrap_or(value) {
        Value::String(text) => text.clone(),
        other => format!("{} {other}", key.replace('_', " ")),
    };
    let causes: Vec<_> = members.iter().filter(is_cause).map(cause).collect();
    Some(if causes.is_empty() { result.to_string() } else { causes.join(", ") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_from_data_that_only_mentions_one() {
        let cause = |result| error(&parse(result));
        assert_eq!(cause("{'ok': False, 'error': 'bolt jammed'}").unwrap(), "bolt jammed");
        assert_eq!(cause(r#"{"success":false,"error_code":904}"#).unwrap(), "error code 904");
        assert_eq!(cause("Error: no power").unwrap(), "no power");
        for fine in
            [r#"{"error_code": 0, "error_msg": ""}"#, "{'error': None}", "Errors: none", r#"["error"]"#, "ok"]
        {
            assert_eq!(cause(fine), None, "{fine}");
        }
    }
}
