//! The admit stage: the checks that every call passes before it leaves, whoever proposed it.
//!
//! It is a pure function of the proposal and the rules, and needs no model.

mod invented;

use std::collections::HashMap;

use serde_json::Value;

pub use self::invented::is_quantity;
use super::caller::{Profile, Proposal, ProposedCall, ValueProbabilities};
use super::error::RouteError;
use super::menu::Offer;
use super::record::{Finish, Record};
use super::request::{Options, Strategy};
use super::scope::Denied;
use crate::base::text::head;
use crate::catalog::{self, Catalog};
use crate::chat::{Call, Conversation};
use crate::policy::{Grounding, Values};

const NOT_ALLOWED: &str = "I am not allowed to do that.";
const PARTLY_ALLOWED: &str = "I am not allowed to do part of that.";
const OUT_OF_SCOPE: &str = "the request is for a tool that is out of scope";
const UNSURE: &str = "I am not sure enough of what you want. Could you put it another way?";
const MAX_QUOTED_BYTES: usize = 256;

/// What a proposal is checked against.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The tools in scope.
    pub catalog: &'a Catalog,
    pub conversation: &'a Conversation,
    pub options: &'a Options,
    /// `None` if the caller was only asked for text.
    pub offer: Option<&'a Offer>,
    pub denied: Denied,
    /// The owner's lists of values, and the test for words that name an action and so no value.
    pub values: &'a Values,
    pub is_verb: &'a dyn Fn(&str) -> bool,
}

#[derive(Debug, Default)]
pub struct Admitted {
    pub calls: Vec<Call>,
    /// The lowest confidence among the calls.
    pub confidence: Option<f32>,
    /// Questions and refusals for the user, which stand in for the calls that were not admitted.
    pub sentences: Vec<String>,
    pub warnings: Vec<String>,
}

/// The calls that may be made. An error means that the request cannot be answered as it was put.
pub fn admit(proposal: &Proposal, rules: &Rules) -> Result<Admitted, RouteError> {
    let (mut admitted, options) = (Admitted::default(), rules.options);
    match rules.denied {
        Denied::Nothing => {}
        Denied::All if options.demands_a_call() => return Err(RouteError::BadRequest(OUT_OF_SCOPE.into())),
        Denied::All => admitted.withhold(NOT_ALLOWED, Some(OUT_OF_SCOPE.into())),
        Denied::Part if rules.conversation.new_request().is_some() => {
            admitted.withhold(PARTLY_ALLOWED, Some(OUT_OF_SCOPE.into()));
        }
        Denied::Part => admitted.warnings.push(OUT_OF_SCOPE.into()),
    }
    if proposal.record.finish == Finish::Length {
        return Ok(admitted);
    }
    for call in proposal.calls.iter().take(if options.parallel_calls { usize::MAX } else { 1 }) {
        admitted.consider(call, rules)?;
    }
    if proposal.calls.is_empty() && options.demands_a_call() {
        return Err(RouteError::InvalidReply("it is text, though a call was required".into()));
    }
    if let (Some(schema), Some(text), []) = (&options.format, &proposal.text, &proposal.calls[..]) {
        let reply = serde_json::from_str(text).map_err(|error| error.to_string());
        let broken =
            |cause| RouteError::InvalidReply(format!("the reply breaks the response format: {cause}"));
        reply.and_then(|reply| catalog::validate(schema, &reply)).map_err(broken)?;
    }
    Ok(admitted)
}

impl Admitted {
    /// Adds the call, or the question that takes its place.
    fn consider(&mut self, call: &ProposedCall, rules: &Rules) -> Result<(), RouteError> {
        let position = rules.offered_tool(&call.name)?;
        if let Some(warning) = rules.below_threshold(position, call) {
            self.withhold(UNSURE, Some(warning));
            return Ok(());
        }
        let arguments = match rules.grounded_arguments(position, call) {
            Ok(arguments) => arguments,
            Err(question) if rules.options.demands_a_call() => {
                return Err(RouteError::BadRequest(format!("the request names no listed value: {question}")));
            }
            Err(question) => {
                self.withhold(&question, None);
                return Ok(());
            }
        };
        let tool = &rules.catalog.tools()[position];
        let broken =
            |cause| RouteError::InvalidReply(format!("the call of {tool} breaks its schema: {cause}"));
        tool.validate(&arguments).map_err(broken)?;
        self.confidence = self.confidence.into_iter().chain(call.confidence).reduce(f32::min);
        self.calls.push(Call { name: tool.name.clone(), server: tool.server.clone(), arguments });
        Ok(())
    }

    fn withhold(&mut self, sentence: &str, warning: Option<String>) {
        if !self.sentences.iter().any(|said| said == sentence) {
            self.sentences.push(sentence.into());
        }
        self.warnings.extend(warning);
    }

    /// Completes a caller's part of the record with what was decided here.
    pub fn record(&self, mut record: Record, caller: &Profile, catalog: &Catalog) -> Record {
        record.id = uuid::Uuid::new_v4().simple().to_string();
        if record.model.is_empty() {
            record.model.clone_from(&caller.model);
        }
        record.device.clone_from(&caller.device);
        record.catalog_tools = catalog.len();
        record.confidence = self.confidence;
        record.considered.retain(|tool| !record.menu.contains(tool));
        record.warnings.extend_from_slice(&self.warnings);
        if !self.calls.is_empty() {
            record.finish = Finish::ToolCalls;
        }
        record
    }
}

impl Rules<'_> {
    fn offered_tool(&self, name: &str) -> Result<usize, RouteError> {
        let is_offered = |&tool: &usize| {
            let lists = |menu: &super::menu::Menu| menu.entries.iter().any(|entry| entry.tool == tool);
            self.offer.is_some_and(|offer| offer.menu().is_none_or(lists))
        };
        self.catalog.find(name, None).filter(is_offered).ok_or_else(|| {
            let name = head(name, MAX_QUOTED_BYTES);
            RouteError::InvalidReply(format!("the model called {name:?}, which it was not offered"))
        })
    }

    /// The warning for a call that its threshold stops. A call without a confidence meets no threshold.
    fn below_threshold(&self, tool: usize, call: &ProposedCall) -> Option<String> {
        let is_models_choice = !self.options.demands_a_call() && !matches!(self.offer, Some(Offer::Named(_)));
        let threshold = self.options.min_confidence.of(self.catalog, tool);
        let (name, confidence) = (&call.name, call.confidence.unwrap_or(0.0));
        (is_models_choice && confidence < threshold).then(|| {
            format!(
                "a call of `{name}` was below the confidence threshold: {confidence:.3} against {threshold}"
            )
        })
    }

    /// The arguments with listed values in place of their aliases, or a question about a value that the
    /// user did not give.
    fn grounded_arguments(&self, tool: usize, call: &ProposedCall) -> Result<Value, String> {
        let (tool, mut arguments) = (&self.catalog.tools()[tool], call.arguments.clone());
        invented::fill_defaults(tool, &mut arguments);
        let part = call.part.as_ref().map(|words| self.conversation.with_request(words));
        let grounding = Grounding::new(self.values, self.is_verb, part.as_ref().unwrap_or(self.conversation));
        if let Some(mut binding) = grounding.bind(tool).filter(|_| arguments.is_object()) {
            // A larger model may rightly infer a listed value that nobody named.
            if matches!(call.odds, ValueProbabilities::Unknown) {
                binding.allow_listed_values(&arguments);
            }
            binding.resolve(&mut arguments)?;
        }
        if self.options.demands_a_call() {
            return Ok(arguments);
        }
        // A value that a list has settled is not the model's guess, however unsure the model was of its spelling.
        let unless_settled = |odds: &HashMap<String, f32>, key: &str| {
            odds.get(key).copied().filter(|_| arguments[key] == call.arguments[key])
        };
        let mut doubtful = invented::missing(tool, &arguments);
        match &call.odds {
            ValueProbabilities::Forbidden(odds) => {
                doubtful.extend(invented::bent(tool, &arguments, self.conversation, |key| {
                    unless_settled(odds, key)
                }));
            }
            // The other strategies are baselines, and leave the values to the model.
            ValueProbabilities::Chosen(odds) if self.options.strategy == Strategy::Auto => {
                doubtful.extend(invented::guessed(tool, &arguments, self.conversation, |key| {
                    unless_settled(odds, key)
                }));
            }
            _ => {}
        }
        invented::question(tool, &doubtful).map_or_else(|| Ok(arguments.clone()), Err)
    }
}
