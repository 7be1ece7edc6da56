//! The seam between the pipeline and whatever proposes the calls.

use std::collections::HashMap;

use serde_json::Value;

use super::error::RouteError;
use super::hashes::Hashes;
use super::menu::{Menu, Offer};
use super::record::{Finish, Prefix, Record};
use super::request::{Control, Options};
use super::task::Task;
use crate::base::cancel::Cancel;
use crate::catalog::{Catalog, check_schema};
use crate::chat::Call;
use crate::llm::{Lane, Prefixes, ValueOdds};

/// A model, local or not. It proposes calls and writes text, and `admit` decides what becomes of them.
pub trait Caller {
    fn profile(&self) -> &Profile;

    /// Proposes calls of the offered tools, or none.
    fn propose(&mut self, task: &Task, offer: &Offer, control: &mut Control) -> Result<Proposal, RouteError>;

    /// Answers in text, from a prompt without tools.
    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError>;

    /// Caches what every request with this system prompt and offer starts with, unless that is cached.
    /// Returns how many tokens of the cache the offer's tools take.
    fn warm(&mut self, _task: &Task, _offer: &Offer, _cancel: &Cancel) -> Result<usize, RouteError> {
        Ok(0)
    }

    /// The prefixes in memory, apart from the full list's.
    fn prefixes(&self) -> Prefixes {
        Prefixes::default()
    }

    /// Forgets the prefixes in memory that are not in `kept`.
    fn keep_prefixes(&mut self, _lane: Lane, _kept: &Prefixes) {}
}

/// What a caller is, and what it can do.
#[derive(Clone, Debug)]
pub struct Profile {
    pub model: String,
    pub device: String,
    /// It runs on another server. Such a model is larger, and is always given a list to pick from.
    pub is_remote: bool,
    /// Its calls come with a calibrated confidence.
    pub has_confidence: bool,
    /// A larger model takes what it is unsure of. A pick from a list has no confidence, so `auto` gives it none.
    pub has_fallback: bool,
    /// It has a routing adapter. That sees one tool at a time, so `auto` never gives it a list.
    pub is_tuned: bool,
    /// Those of its own files.
    pub hashes: Hashes,
}

impl Profile {
    /// A reply that cannot be used is the fault of the server that gave it, if there is one.
    pub(super) fn blame(&self, error: RouteError) -> RouteError {
        match error {
            RouteError::InvalidReply(cause) if self.is_remote => {
                RouteError::bad_gateway(format!("gave a reply that cannot be used: {cause}"))
            }
            other => other,
        }
    }

    /// Refuses thresholds that no call of this caller could be held to.
    pub fn check(&self, options: &Options) -> Result<(), RouteError> {
        options.format.iter().try_for_each(check_schema).map_err(|error| {
            RouteError::BadRequest(format!("the response format cannot be kept to as it is written: {error}"))
        })?;
        if self.has_confidence || !options.min_confidence.is_set() {
            return Ok(());
        }
        let model = if self.is_remote { "an upstream server" } else { &self.model };
        Err(RouteError::BadRequest(format!("{model} gives no confidence, so no threshold can be set")))
    }
}

/// A call that no check has seen yet.
#[derive(Clone, Debug, Default)]
pub struct ProposedCall {
    /// The tool's label in the catalog.
    pub name: String,
    pub arguments: Value,
    /// The chance that this is the right tool.
    pub confidence: Option<f32>,
    pub odds: ValueProbabilities,
    /// The words of the request that it serves, if those are not the whole request.
    pub part: Option<String>,
}

/// What the model's own probabilities say about each argument's value.
#[derive(Clone, Debug, Default)]
pub enum ValueProbabilities {
    /// The call was not decoded here.
    #[default]
    Unknown,
    /// The owner or the user gave the call as it is, so only its schema is checked.
    Given,
    /// A script gave it, and is sure of every value.
    Certain,
    /// The probability of each value. A stock model makes up what it was not told, but is less sure of that.
    Stock(HashMap<String, f32>),
    /// A tuned model writes `null` for what it was not told, and a value as it was named, even if the grammar
    /// forbids that.
    Tuned(HashMap<String, ValueOdds>),
}

/// A caller's reply, and what it cost.
#[derive(Default)]
pub struct Proposal {
    pub calls: Vec<ProposedCall>,
    /// The request has a further step, which no tool suited.
    pub is_incomplete: bool,
    /// The chance that no call is right, if there is none and the caller can tell.
    pub no_call_confidence: Option<f32>,
    /// The calls were read back, and the user has said yes.
    pub is_confirmed: bool,
    /// `None` if the caller wrote nothing, as when it finds that no tool suits.
    pub text: Option<String>,
    /// The caller fills in what only it knows: the tools that it was shown, its tokens and its times.
    pub record: Record,
    /// The tokens of its first prompt apart from the tools, from which the full list's length follows.
    pub frame_tokens: usize,
}

impl Proposal {
    /// Calls that took no model, by their tools' labels.
    pub(super) fn given(calls: impl IntoIterator<Item = (String, Value)>) -> Self {
        let call = |(name, arguments)| ProposedCall {
            name,
            arguments,
            odds: ValueProbabilities::Given,
            ..ProposedCall::default()
        };
        let record = Record { prefix: Prefix::Warm, ..Record::default() };
        Self { calls: calls.into_iter().map(call).collect(), record, ..Self::default() }
    }

    pub(super) fn confirmed(calls: Vec<Call>, catalog: &Catalog) -> Self {
        let label = |call: &Call| {
            let tool = catalog.find(&call.name, call.server.as_deref());
            tool.map_or_else(
                || format!("{}/{}", call.server.as_deref().unwrap_or_default(), call.name),
                |tool| catalog.label(tool).into(),
            )
        };
        Self {
            is_confirmed: true,
            ..Self::given(calls.into_iter().map(|call| (label(&call), call.arguments)))
        }
    }

    /// Records that the model answered from `menu`, in a prompt of `prompt_tokens`.
    pub fn note_menu(&mut self, menu: &Menu, prompt_tokens: usize) {
        if self.record.menu.is_empty() {
            self.frame_tokens = prompt_tokens.saturating_sub(menu.tokens());
        }
        let names = menu.entries.iter().map(|entry| entry.definition.name.clone());
        let (menu_tokens, warnings) = (menu.tokens(), menu.warnings.clone());
        self.record.merge_lists(Record { menu: names.collect(), menu_tokens, warnings, ..Record::default() });
    }

    /// Records that the reply reached the token limit, perhaps in the middle of a call.
    pub fn note_cut_off(&mut self, in_a_call: bool) {
        self.record.finish = Finish::Length;
        if in_a_call {
            self.record.warnings.push("a call was cut off at the token limit, so none is returned".into());
        }
    }
}
