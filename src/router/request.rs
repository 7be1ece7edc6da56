//! What front ends ask of the router, and what they get back.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::pending::Pending;
use super::record::Record;
use crate::base::cancel::Cancel;
use crate::chat::{Call, Conversation};
use crate::llm::Sampling;
use crate::machine::measure::Reading;
use crate::policy::{Phrase, Thresholds};
use crate::retrieval::Fusion;

/// What the prompt lists.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The model appraises the best few tools, one at a time
    #[default]
    Auto,
    /// Only the best tool; the model fills in its arguments, or declines
    Routed,
    /// The best tools that fit the budget; the model picks
    Menu,
    /// Every tool; the baseline
    Full,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Routed => "routed",
            Self::Menu => "menu",
            Self::Full => "full",
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    /// Text, from a prompt without tools.
    None,
    Required,
    /// A call of the tool with this label. Retrieval is skipped.
    Named(String),
}

#[derive(Clone, Debug)]
pub struct Options {
    pub strategy: Strategy,
    /// Tokens for the menu. The model's default if absent.
    pub budget: Option<usize>,
    /// The most tools in the menu.
    pub top_k: Option<usize>,
    pub fusion: Fusion,
    /// The right tools, which a benchmark's oracle puts in place of retrieval's ranking.
    pub oracle: Option<Vec<usize>>,
    /// If no tool suits, a tuned model describes the one that it needs, and that is searched for.
    pub rewrites: bool,
    /// Present for a guess after a failure: the only tools that it may call, in rising order. It writes no text.
    pub guess_among: Option<Arc<[usize]>>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// The confidence below which a tool is not called.
    pub min_confidence: Thresholds,
    /// Requests that get a fixed call, without the model.
    pub phrases: Arc<[Phrase]>,
    /// The calls that wait for a yes. Requests that continue each other's conversations must share it.
    pub pending: Arc<Pending>,
    /// The model that the client named. Only an upstream server has more than one.
    pub model: Option<String>,
    /// A JSON Schema for a text reply.
    pub format: Option<Value>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    /// The reply also ends where the context does.
    pub max_tokens: usize,
    /// Evaluate the conversation's own words even if they are cached, as a benchmark must.
    pub fresh: bool,
    /// Nobody asked: the request only pages the weights in, so it does not leave the device.
    pub is_rehearsal: bool,
    /// How many times faster the device evaluates a token in a batch than alone, if that was measured.
    pub prefill_speedup: Option<f32>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            strategy: Strategy::Auto,
            budget: None,
            top_k: None,
            fusion: Fusion::default(),
            oracle: None,
            rewrites: false,
            guess_among: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            min_confidence: Thresholds::default(),
            phrases: Arc::default(),
            pending: Arc::default(),
            model: None,
            format: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            max_tokens: 512,
            fresh: false,
            is_rehearsal: false,
            prefill_speedup: None,
        }
    }
}

impl Options {
    pub fn demands_a_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    /// The full list and the oracle show what the model does by itself, so examples and refusals stay out.
    pub fn is_baseline(&self) -> bool {
        self.strategy == Strategy::Full || self.oracle.is_some()
    }

    /// The same options for the full list, against which the other strategies are compared.
    pub fn for_full_list(&self) -> Self {
        Self { strategy: Strategy::Full, phrases: Arc::default(), pending: Arc::default(), ..self.clone() }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub conversation: Conversation,
    pub options: Options,
}

impl Request {
    /// The fixed phrases that the user has just said.
    pub fn phrases(&self) -> impl Iterator<Item = &Phrase> {
        let said = self.conversation.new_request();
        self.options.phrases.iter().filter(move |phrase| said.is_some_and(|said| phrase.matches(said)))
    }
}

/// How a front end follows and stops a request.
#[derive(Default)]
pub struct Control<'a> {
    pub cancel: Cancel,
    /// Gets the reply's text as it is decoded. Calls come only whole, in the answer.
    pub on_text: Option<&'a mut dyn FnMut(&str)>,
}

impl Control<'_> {
    /// For a request whose text nobody follows.
    pub fn new(cancel: &Cancel) -> Self {
        Self { cancel: cancel.clone(), on_text: None }
    }

    pub fn send(&mut self, text: &str) {
        self.on_text.iter_mut().for_each(|on_text| on_text(text));
    }
}

#[derive(Clone, Serialize)]
pub struct Answer {
    pub calls: Vec<Call>,
    pub text: String,
    pub record: Record,
    /// Gives the settled energy later.
    #[serde(skip)]
    pub reading: Option<Reading>,
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.record.fmt(f)
    }
}

impl Answer {
    /// Waits for a lagging sensor, and puts its final figure in the record.
    pub fn settle(&mut self) {
        self.record.energy = self.reading.as_ref().and_then(Reading::settle);
    }
}
