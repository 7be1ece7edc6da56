//! The seam between the pipeline and whatever proposes the calls.

use std::collections::HashMap;

use serde_json::Value;

use super::error::RouteError;
use super::menu::{Menu, Offer};
use super::record::{Finish, Record};
use super::request::{Control, Options};
use super::task::Task;
use crate::base::cancel::Cancel;
use crate::chat::Conversation;
use crate::llm::{Lane, Prefixes};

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
    pub tuned_for: TunedFor,
}

/// The requests that a caller answers with a routing adapter. An adapter sees one tool at a time, so `auto`
/// never gives it a list.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TunedFor {
    Nothing,
    /// Those that open a conversation. A judge's vote takes the later ones.
    Openings,
    Everything,
}

impl Profile {
    pub fn is_tuned_for(&self, conversation: &Conversation) -> bool {
        self.tuned_for == TunedFor::Everything
            || self.tuned_for == TunedFor::Openings && conversation.is_opening()
    }

    /// Refuses thresholds that no call of this caller could be held to.
    pub fn check(&self, options: &Options) -> Result<(), RouteError> {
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
    /// The probability of the value. A stock model makes up what it was not told, but is less sure of that.
    Chosen(HashMap<String, f32>),
    /// The probability of what the grammar forbade in its place. A tuned model writes `null` for what it was
    /// not told, so only a value that the grammar bent is in doubt.
    Forbidden(HashMap<String, f32>),
}

/// A caller's reply, and what it cost.
#[derive(Default)]
pub struct Proposal {
    pub calls: Vec<ProposedCall>,
    /// `None` if the caller wrote nothing, as when it finds that no tool suits.
    pub text: Option<String>,
    /// The caller fills in what only it knows: the tools that it was shown, its tokens and its times.
    pub record: Record,
    /// The tokens of its first prompt apart from the tools, from which the full list's length follows.
    pub frame_tokens: usize,
}

impl Proposal {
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
