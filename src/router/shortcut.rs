//! What a request settles before any model is asked: a yes or no to a read-back, a phrase, or a failed action.

use std::time::Instant;

use super::caller::Proposal;
use super::phrase;
use super::rank::Ranking;
use super::request::{Request, ToolChoice};
use super::results::{self, Failure, Report};
use super::toolbox::Toolbox;

pub struct Shortcut {
    /// The calls that the user has confirmed, or that a phrase stands for.
    pub given: Option<Proposal>,
    /// The user has said no to the calls that were read back.
    pub is_dropped: bool,
    /// Our own account of the results since the request.
    pub report: Option<Report>,
}

impl Shortcut {
    pub fn find(toolbox: &Toolbox, request: &Request, is_remote: bool) -> Self {
        let Request { conversation, options } = request;
        let (catalog, wording) = (toolbox.catalog(), &toolbox.overlay().wording);
        let waiting = options.pending.take(conversation, Instant::now());
        let said = conversation.new_request().unwrap_or_default();
        let is_dropped = waiting.is_some() && wording.is_no(said);
        let released = waiting.filter(|_| wording.is_yes(said) && options.tool_choice != ToolChoice::None);
        let given = released
            .map(|calls| Proposal::confirmed(calls, catalog))
            .or_else(|| phrase::proposal(catalog, request));
        // A large model tells a failure well, and may find a way around it.
        let report = results::report(conversation, catalog, wording)
            .filter(|report| (report.is_templated || !is_remote) && !options.demands_a_call());
        Self { given, is_dropped, report }
    }

    /// Whether there is nothing left for retrieval or a model to decide.
    pub fn settles_all(&self) -> bool {
        let is_halted = self.report.as_ref().is_some_and(|report| report.failure == Some(Failure::OfAction));
        self.given.is_some() || self.is_dropped || is_halted
    }

    /// Whether the owner's templates tell every result, and `ranking` shows no step that is still to be made.
    pub fn tells_the_end(&self, request: &Request, ranking: &Ranking) -> bool {
        let made = request.conversation.calls_made().count();
        let has_steps_left = !request.options.parallel_calls && ranking.steps.len() > made
            || ranking.parts.iter().any(|part| !part.is_served);
        !has_steps_left && self.report.as_ref().is_some_and(|report| report.is_templated)
    }
}
