//! What a reply is asked to be, and what it came to.

use std::ops::Range;

use serde_json::Value;

use super::grammar::Callable;
use super::sampling::Sampling;
use crate::llm::llama::logits::Odds;
use crate::llm::prompt::prompter::Prompt;
use crate::llm::prompt::template::python_json;

/// A prompt, and what its reply may be.
pub struct Job<'a> {
    pub prompt: &'a Prompt,
    /// Without it the reply is text.
    pub calling: Option<Calling<'a>>,
    /// A schema that a text reply must be the JSON of.
    pub format: Option<&'a Value>,
    pub sampling: &'a Sampling,
    pub stop: &'a [String],
    /// The text reports a result, so it may not end on the colon that announces it.
    pub reports: bool,
    pub max_tokens: usize,
}

/// The calls that a reply may make.
pub struct Calling<'a> {
    /// The likeliest first.
    pub tools: Vec<Callable<'a>>,
    pub max_calls: usize,
    pub gate: Gate<'a>,
    /// The words that arguments are probably taken from. Without them nothing is guessed.
    pub request: Option<&'a str>,
    /// Whether [`Appraisal::margin`] is wanted even if the gate does not need it. It takes every token's logit.
    pub weighs_text: bool,
}

/// Who decides whether a reply starts with a call.
#[derive(Clone, Copy)]
pub enum Gate<'a> {
    /// The model, which may also call after some text.
    Model,
    /// Nobody decides: the reply always starts with a call.
    Open,
    /// This test, at the reply's first token. If it fails, the reply is empty.
    If(&'a dyn Fn(&Appraisal) -> bool),
}

/// How well a tool suits a prompt, as read at the first token of the reply.
#[derive(Clone, Debug, Default)]
pub struct Appraisal {
    /// By how many logits it prefers a call to text. Infinite if text was not weighed.
    pub margin: f32,
    /// Its last layer's output there. Empty if that cannot be read.
    pub hidden_state: Vec<f32>,
}

#[derive(Debug, Default)]
pub struct Output {
    pub text: String,
    /// Positions in [`Calling::tools`], with arguments. Empty if the reply was cut off.
    pub calls: Vec<(usize, Value)>,
    pub cut_off: bool,
    /// The reply had started a call.
    pub called: bool,
    /// Present if the model was asked whether to call.
    pub appraisal: Option<Appraisal>,
    pub(super) written: Written,
}

/// The text of a reply's calls, and how sure the model was of it.
#[derive(Debug, Default)]
pub(super) struct Written {
    pub bytes: Vec<u8>,
    pub choices: Vec<Choice>,
}

impl Written {
    /// The odds of all the choices that spell these bytes.
    pub fn odds(&self, span: Range<usize>) -> Odds {
        let within =
            || self.choices.iter().filter(|one| one.bytes.end > span.start && one.bytes.start < span.end);
        Odds {
            chosen: within().map(|one| one.odds.chosen).sum(),
            allowed: within().map(|one| one.odds.allowed).sum(),
        }
    }
}

/// A token that was chosen rather than forced.
#[derive(Debug)]
pub(super) struct Choice {
    pub bytes: Range<usize>,
    pub odds: Odds,
}

impl Output {
    /// The probability that the model gave to this value of the argument `key`.
    pub fn probability(&self, key: &str, value: &Value) -> Option<f32> {
        let (text, value) = (str::from_utf8(&self.written.bytes).ok()?, python_json(value));
        let find = |label: String| Some(text.find(&format!("{label}{value}"))? + label.len());
        let start = find(format!("{}: ", Value::from(key))).or_else(|| find(format!("{key}=")))?;
        Some(self.written.odds(start..start + value.len()).chosen.exp())
    }
}
