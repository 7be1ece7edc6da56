//! What a tuned model's call is asked to be, and what it and an appraisal came to.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::grammar::Callable;
use super::job::{Calling, Gate, Output};
use crate::llm::prompt::syntax::{Syntax, read_json};

/// The call that a tuned model is to write.
#[derive(Clone, Copy, Debug)]
pub struct TunedCall<'a> {
    /// The tool's name in the prompt.
    pub name: &'a str,
    /// A schema that llguidance can express.
    pub schema: &'a Value,
    /// The parameters whose value may be `null`, which means that it must be asked for.
    pub nullable: &'a [&'a str],
    /// The words that arguments are probably taken from. Without them nothing is guessed.
    pub request: Option<&'a str>,
    pub max_tokens: usize,
}

impl<'a> TunedCall<'a> {
    pub(in crate::llm) fn calling(&self) -> Calling<'a> {
        let tools = vec![Callable { name: self.name, schema: self.schema }];
        Calling { tools, max_calls: 1, gate: Gate::Open, request: self.request, weighs_text: false }
    }
}

/// What a tuned model makes of one tool, as log-odds.
#[derive(Clone, Copy, Debug)]
pub struct TunedAppraisal {
    /// That the tool is called next.
    pub call: f32,
    /// That some other tool is, if this one is not. An adapter of format 1 cannot tell.
    pub need: Option<f32>,
}

#[derive(Clone, Debug)]
pub struct TunedOutput {
    /// `None` if the call was cut off.
    pub arguments: Option<Value>,
    /// The log-odds that another call follows this one. Minus infinity if this one was cut off.
    pub another_follows: f32,
    /// By top-level key.
    pub odds: HashMap<String, ValueOdds>,
}

/// What the model made of one value.
#[derive(Clone, Copy, Debug)]
pub struct ValueOdds {
    pub chosen: f32,
    /// The probability of the tokens that the schema forbids there. It is high for a value that was bent into
    /// an enum or a range.
    pub forbidden: f32,
}

impl TunedOutput {
    pub(in crate::llm) fn new(syntax: &Syntax, name: &str, mut output: Output, another_follows: f32) -> Self {
        let arguments = output.calls.pop().map(|(_, arguments)| arguments);
        let text = str::from_utf8(&output.written.bytes).ok().filter(|_| arguments.is_some());
        let members = text.map(|text| members(text, syntax.head(true, name).len())).unwrap_or_default();
        let odds = |(key, value, span): (String, Value, Range<usize>)| {
            // A number has no closing mark, so the token after it tells whether it was cut short.
            let allowed = output.written.odds(span.start..span.end + usize::from(value.is_number())).allowed;
            (
                key,
                ValueOdds {
                    chosen: output.written.odds(span).chosen.exp(),
                    forbidden: (1.0 - allowed.exp()).max(0.0),
                },
            )
        };
        Self { arguments, another_follows, odds: members.into_iter().map(odds).collect() }
    }
}

/// Each key of the object that starts at `start`, with its value and the bytes that spell the value.
fn members(text: &str, start: usize) -> Vec<(String, Value, Range<usize>)> {
    let mut rest = text.get(start..).unwrap_or_default();
    let next = || {
        let (key, after) = read_json(rest.strip_prefix(['{', ','])?.trim_start()).ok()?;
        let spelled = after.strip_prefix(':')?.trim_start();
        let value;
        (value, rest) = read_json(spelled).ok()?;
        Some((key.as_str()?.to_owned(), value, text.len() - spelled.len()..text.len() - rest.len()))
    };
    std::iter::from_fn(next).collect()
}
