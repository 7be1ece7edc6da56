//! What front ends ask of the router, and what they get back.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::cancel::Cancel;
use crate::chat::{Call, Message};
use crate::llm::{self, Sampling};
use crate::machine::measure::{Reading, Record};
use crate::retrieval::Fusion;

/// What the prompt lists.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The quickest of the others that suits the request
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
    /// A call of the tool at this position in the catalog. Retrieval is skipped.
    Named(usize),
}

/// A threshold for all tools, and others in its place for some, by name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thresholds {
    pub all: f32,
    pub by_tool: HashMap<String, f32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    pub strategy: Strategy,
    /// Tokens for the menu. The model's default if absent.
    pub budget: Option<usize>,
    /// The most tools in the menu.
    pub top_k: Option<usize>,
    pub fusion: Fusion,
    /// Positions in the catalog that stand in for retrieval's ranking, as a benchmark's oracle does.
    pub ranking: Option<Vec<usize>>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// The confidence below which a tool is not called.
    pub min_confidence: Thresholds,
    /// A JSON Schema for a text reply.
    pub format: Option<Value>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    /// The reply also ends where the context does.
    pub max_tokens: usize,
    /// Evaluate the conversation's own words even if they are cached, as a benchmark must.
    pub fresh: bool,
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
            ranking: None,
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            min_confidence: Thresholds::default(),
            format: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            max_tokens: 512,
            fresh: false,
            prefill_speedup: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub messages: Vec<Message>,
    pub options: Options,
}

/// How a caller follows and stops a request.
#[derive(Default)]
pub struct Control<'a> {
    pub cancel: Cancel,
    /// Gets the reply's text as it is decoded. Calls come only whole, in the answer.
    pub on_text: Option<&'a mut dyn FnMut(&str)>,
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

impl Answer {
    /// Waits for a lagging sensor, and puts its final figure in the record.
    pub fn settle(&mut self) {
        self.record.energy = self.reading.as_ref().and_then(Reading::settle);
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RouteError {
    #[error("the request was cancelled")]
    Cancelled,
    #[error("the prompt takes {prompt_tokens} tokens, which does not fit a context of {context_tokens}")]
    DoesNotFit { prompt_tokens: usize, context_tokens: usize },
    /// The request cannot be served as it stands.
    #[error("{0}")]
    BadRequest(String),
    /// The model's reply broke a part of its schema that no grammar can express.
    #[error("{0}")]
    InvalidReply(String),
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

impl From<llm::Error> for RouteError {
    fn from(error: llm::Error) -> Self {
        match error {
            llm::Error::Cancelled => Self::Cancelled,
            llm::Error::DoesNotFit { prompt_tokens, context_tokens } => {
                Self::DoesNotFit { prompt_tokens, context_tokens }
            }
            llm::Error::Failed(cause) => Self::Internal(cause),
        }
    }
}
