//! The admit stage: the checks that every call passes before it leaves, whoever proposed it.
//!
//! It is a pure function of the proposal and the rules, and needs no model. `docs/safety.md` lists the checks.

mod choices;
mod dates;
mod draft;
mod invented;
mod numbers;
mod said;
mod signs;
mod slots;
#[cfg(test)]
mod tests;
mod verbatim;

use self::draft::Draft;
pub use self::invented::is_unfounded;
pub use self::said::quantities;
use super::caller::{Profile, Proposal, ValueProbabilities};
use super::error::RouteError;
use super::menu::Offer;
use super::read_back;
use super::record::{Finish, Reason, Record, Withheld};
use super::request::{Options, Strategy};
use super::scope::Denied;
use crate::base::text::head;
use crate::catalog::{self, Catalog};
use crate::chat::{Call, Conversation, Role};
use crate::policy::{Grounding, Values, Wording};
use crate::retrieval::{is_function_word, terms, words};

const OUT_OF_SCOPE: &str = "the request is for a tool that is out of scope";
const MAX_QUOTED_BYTES: usize = 256;

/// What a proposal is checked against.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The tools in scope, and the positions of those that are always offered.
    pub catalog: &'a Catalog,
    pub always: &'a [usize],
    pub conversation: &'a Conversation,
    pub options: &'a Options,
    /// `None` if the caller was only asked for text.
    pub offer: Option<&'a Offer>,
    pub denied: Denied,
    /// The owner's lists of values, and the test for words that name an action and so no value.
    pub values: &'a Values,
    pub is_verb: &'a dyn Fn(&str) -> bool,
    pub wording: &'a Wording,
}

#[derive(Debug, Default)]
pub struct Admitted {
    pub calls: Vec<Call>,
    /// The calls that wait for the user's yes. The last sentence reads them back.
    pub pending: Vec<Call>,
    pub withheld: Vec<Withheld>,
    /// The lowest confidence among the calls, pending or not.
    pub confidence: Option<f32>,
    /// Questions and refusals for the user, which stand in for the calls that were not admitted.
    pub sentences: Vec<String>,
    pub warnings: Vec<String>,
}

/// A call that has passed its own checks.
struct Passed {
    position: usize,
    call: Call,
    confidence: Option<f32>,
}

/// The calls that may be made. An error means that the request cannot be answered as it was put.
pub fn admit(proposal: &Proposal, rules: &Rules) -> Result<Admitted, RouteError> {
    let (mut admitted, options, wording) = (Admitted::default(), rules.options, rules.wording);
    match rules.denied {
        Denied::Nothing => {}
        Denied::All if options.demands_a_call() => return Err(RouteError::BadRequest(OUT_OF_SCOPE.into())),
        Denied::All => admitted.say(&wording.not_allowed),
        Denied::Part if rules.conversation.new_request().is_some() => admitted.say(&wording.partly_allowed),
        Denied::Part => {}
    }
    admitted.warnings.extend((rules.denied != Denied::Nothing).then(|| OUT_OF_SCOPE.into()));
    if proposal.record.finish == Finish::Length {
        return Ok(admitted);
    }
    let passed = admitted.check_each(proposal, rules)?;
    admitted.keep_together(passed, proposal, rules);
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
    fn check_each(&mut self, proposal: &Proposal, rules: &Rules) -> Result<Vec<Passed>, RouteError> {
        let (mut positions, mut drafts, mut passed) = (Vec::new(), Vec::new(), Vec::new());
        let is_all = rules.options.parallel_calls || proposal.is_confirmed;
        for call in proposal.calls.iter().take(if is_all { usize::MAX } else { 1 }) {
            let position = rules.offered_tool(&call.name)?;
            let mut draft = Draft::new(&rules.catalog.tools()[position], call);
            if let Some(warning) = rules.below_threshold(position, &draft) {
                self.withhold(&draft, Reason::Unsure, &rules.wording.unsure);
                self.warnings.push(warning);
            } else if rules.is_ordered_by_a_result(&draft) {
                let warning =
                    format!("a call of {} was asked for by a tool's result, not by the user", draft.tool);
                self.withheld.push(Withheld {
                    call: draft.as_call(),
                    reason: Reason::Denied,
                    detail: warning.clone(),
                });
                self.warnings.push(warning);
            } else if let Err(question) = rules.bind_listed_values(&mut draft) {
                if rules.options.demands_a_call() {
                    return Err(RouteError::BadRequest(format!(
                        "the request names no listed value: {question}"
                    )));
                }
                self.withhold(&draft, Reason::UnlistedValue, &question);
            } else {
                positions.push(position);
                drafts.push(draft);
            }
        }
        rules.check_values(&mut drafts);
        for (position, draft) in positions.into_iter().zip(drafts) {
            // Where a call is demanded there is nobody to ask, and only a value that is known to be wrong stops it.
            match draft.question(rules.wording) {
                Some((reason, question)) if !rules.options.demands_a_call() => {
                    self.withhold(&draft, reason, &question)
                }
                Some((Reason::OutOfRange, question)) => return Err(RouteError::BadRequest(question)),
                _ => {
                    let (tool, call) = (draft.tool, draft.as_call());
                    let broken = |cause| {
                        RouteError::InvalidReply(format!("the call of {tool} breaks its schema: {cause}"))
                    };
                    tool.validate(&call.arguments).map_err(broken)?;
                    let left_out = |name| format!("tool {tool}: `{name}` was left out, since nobody said it");
                    self.warnings.extend(draft.dropped.iter().map(left_out));
                    passed.push(Passed { position, call, confidence: draft.call.confidence });
                }
            }
        }
        Ok(passed)
    }

    /// A request's steps are made, wait for a yes, or are withheld, all together. An urgent stop is always made.
    fn keep_together(&mut self, passed: Vec<Passed>, proposal: &Proposal, rules: &Rules) {
        let tool = |one: &Passed| &*rules.catalog.tools()[one.position];
        let is_urgent = |one: &Passed| {
            tool(one).stops_urgently(rules.always.contains(&one.position)) && !tool(one).needs_confirmation()
        };
        let obstacle = match proposal.is_incomplete {
            _ if !self.sentences.is_empty() => Some((Reason::OtherStep, &rules.wording.other_steps)),
            true => Some((Reason::Incomplete, &rules.wording.incomplete)),
            false => None,
        };
        let must_wait = !proposal.is_confirmed && passed.iter().any(|one| tool(one).needs_confirmation());
        let has_stop = passed.iter().any(is_urgent);
        for one in passed {
            match obstacle.filter(|_| !is_urgent(&one)) {
                Some((reason, sentence)) => {
                    self.withheld.push(Withheld { call: one.call, reason, detail: sentence.clone() });
                    if !has_stop {
                        self.say(sentence);
                    }
                }
                None => {
                    // A stop that is shouted three times is one stop.
                    if is_urgent(&one) && self.calls.last() == Some(&one.call) {
                        continue;
                    }
                    self.confidence = self.confidence.into_iter().chain(one.confidence).reduce(f32::min);
                    if must_wait && !is_urgent(&one) { &mut self.pending } else { &mut self.calls }
                        .push(one.call);
                }
            }
        }
        if !self.pending.is_empty() {
            self.say(&read_back::question(&self.pending, rules.catalog, rules.wording));
        }
    }

    fn withhold(&mut self, draft: &Draft, reason: Reason, sentence: &str) {
        self.withheld.push(Withheld { call: draft.as_call(), reason, detail: sentence.into() });
        self.say(sentence);
    }

    pub fn say(&mut self, sentence: &str) {
        if !self.sentences.iter().any(|said| said == sentence) {
            self.sentences.push(sentence.into());
        }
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
        record.withheld.clone_from(&self.withheld);
        record.pending.clone_from(&self.pending);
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
    fn below_threshold(&self, tool: usize, draft: &Draft) -> Option<String> {
        let is_named = matches!(self.offer, Some(Offer::Named(_))) || draft.is_given();
        let threshold = self.options.min_confidence.of(self.catalog, tool);
        let (name, confidence) = (&draft.call.name, draft.call.confidence.unwrap_or(0.0));
        (!self.options.demands_a_call() && !is_named && confidence < threshold).then(|| {
            format!(
                "a call of `{name}` was below the confidence threshold: {confidence:.3} against {threshold}"
            )
        })
    }

    /// Whether a result since the request names an acting tool in full, and nobody else has used its verb.
    fn is_ordered_by_a_result(&self, draft: &Draft) -> bool {
        let stems = |text: &str| words(text).flat_map(terms).collect::<Vec<_>>();
        let name: Vec<_> =
            words(&draft.tool.name).filter(|word| !is_function_word(word)).flat_map(terms).collect();
        let mut results =
            self.conversation.since_request().iter().filter(|message| message.role == Role::Tool);
        let has_name = |text: &str| {
            let heard = stems(text);
            name.iter().all(|stem| heard.contains(stem))
        };
        let is_asked = || {
            let mut turns =
                self.conversation.iter().filter(|message| matches!(message.role, Role::User | Role::System));
            name.first().is_none_or(|verb| turns.any(|turn| stems(&turn.content).contains(verb)))
        };
        let is_harmless = draft.tool.only_reads() || draft.tool.takes_the_answer();
        !is_harmless && results.any(|result| has_name(&result.content)) && !is_asked()
    }

    /// Puts listed values in place of their aliases. The error is a question about a value that no list has.
    fn bind_listed_values(&self, draft: &mut Draft) -> Result<(), String> {
        let part = draft.call.part.as_ref().map(|words| self.conversation.with_request(words));
        let grounding = Grounding::new(self.values, self.is_verb, part.as_ref().unwrap_or(self.conversation));
        let is_open = draft.arguments.is_object() && !draft.is_given();
        let Some(mut binding) = grounding.bind(draft.tool).filter(|_| is_open) else { return Ok(()) };
        // A larger model may rightly infer a listed value that nobody named.
        if matches!(draft.call.odds, ValueProbabilities::Unknown | ValueProbabilities::Certain) {
            binding.allow_listed_values(&draft.arguments);
        }
        binding.resolve(&mut draft.arguments)
    }

    /// Corrects what code can work out from the user's words, and notes what remains in doubt.
    fn check_values(&self, drafts: &mut [Draft]) {
        if drafts.iter().any(|draft| draft.is_given() || draft.tool.takes_the_answer()) {
            return;
        }
        drafts.iter_mut().for_each(|draft| verbatim::restore(draft, self.conversation));
        if let [only] = drafts {
            dates::resolve(only, self.conversation);
        }
        numbers::reconcile(drafts, self.conversation);
        signs::apply(drafts, self.conversation);
        for draft in drafts {
            invented::missing(draft);
            choices::check(draft, self.conversation);
            // The other strategies are baselines, and leave the remaining values to the model.
            if self.options.strategy == Strategy::Auto {
                invented::guessed(draft, self.conversation);
            }
        }
    }
}
