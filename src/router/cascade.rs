//! Two callers as one: a small model routes, and a larger one takes what it is unsure of and writes the text.
//!
//! The pipeline sees one caller, so the larger model's calls pass the same checks as any others.

use std::sync::Arc;

use super::caller::{Caller, Profile, Proposal};
use super::error::RouteError;
use super::menu::Offer;
use super::offer;
use super::planner::Planner;
use super::record::{Finish, Handover, HandoverReason, Record};
use super::request::{Control, Options, Strategy};
use super::task::Task;
use crate::base::cancel::Cancel;
use crate::llm::{Lane, Prefixes};

/// The larger model, and when it takes over.
pub struct Fallback {
    pub caller: Box<dyn Caller>,
    /// Has its vocabulary and its budget.
    pub planner: Arc<Planner>,
    /// It takes the requests of which the first model is less sure than this.
    pub below: f32,
}

pub struct Cascade {
    first: Box<dyn Caller>,
    fallback: Fallback,
    profile: Profile,
}

impl Cascade {
    pub fn new(first: Box<dyn Caller>, fallback: Fallback) -> Self {
        let mut profile = Profile { has_fallback: true, ..first.profile().clone() };
        profile.hashes.fallback.clone_from(&fallback.caller.profile().hashes.model);
        Self { first, fallback, profile }
    }

    /// Puts `task` to the fallback. The inner error is a failure that the first model may still make up for,
    /// since the client has seen nothing of it.
    fn hand_over(
        &mut self,
        task: &Task,
        control: &mut Control,
        work: impl FnOnce(&mut dyn Caller, &Task, &mut Control) -> Result<Proposal, RouteError>,
    ) -> Result<Result<Proposal, String>, RouteError> {
        let Fallback { caller, planner, .. } = &mut self.fallback;
        if task.options.is_rehearsal && caller.profile().is_remote {
            return Ok(Err("a rehearsal is not sent to a server".into()));
        }
        // The model that a client names is the first one.
        let options = Options { model: None, ..task.options.clone() };
        let (cancel, mut has_spoken) = (control.cancel.clone(), false);
        let mut send = |text: &str| {
            has_spoken |= !text.is_empty();
            control.send(text);
        };
        let task = Task { planner, options: &options, ..*task };
        match work(&mut **caller, &task, &mut Control { cancel, on_text: Some(&mut send) }) {
            Ok(mut proposal) => {
                if proposal.record.model.is_empty() {
                    proposal.record.model.clone_from(&caller.profile().model);
                }
                Ok(Ok(proposal))
            }
            Err(error) if has_spoken || matches!(error, RouteError::Cancelled) => Err(error),
            Err(error) => {
                Ok(Err(format!("the fallback failed, so {} answered: {error}", self.profile.model)))
            }
        }
    }

    fn handover(&self, reason: HandoverReason, confidence: Option<f32>) -> Option<Handover> {
        Some(Handover { from: self.profile.model.clone(), reason, confidence })
    }
}

impl Caller for Cascade {
    fn profile(&self) -> &Profile {
        &self.profile
    }

    fn propose(&mut self, task: &Task, offer: &Offer, control: &mut Control) -> Result<Proposal, RouteError> {
        // A named tool leaves nothing to be unsure of, and lists are baselines of the first model.
        let &Offer::OneAtATime { limit } = offer else { return self.first.propose(task, offer, control) };
        let mut own = self.first.propose(task, offer, &mut Control::new(&control.cancel))?;
        // Nobody has seen its text, and the pipeline asks for one if it needs one.
        if own.text.take().is_some() && own.calls.is_empty() {
            own.record.finish = Finish::Stop;
        }
        let confidence = certainty(&own);
        if confidence.unwrap_or(0.0) >= self.fallback.below || has_urgent_stop(&own, task) {
            return Ok(own);
        }
        let mut taken = match self
            .hand_over(task, control, |caller, task, control| pick(caller, task, limit, control))?
        {
            Ok(taken) => taken,
            Err(warning) => {
                own.record.warnings.push(warning);
                return Ok(own);
            }
        };
        // Thresholds are set for the first model's confidence, so a tool that it did not choose meets none.
        for call in &mut taken.calls {
            call.confidence =
                own.calls.iter().find(|own| own.name == call.name).and_then(|own| own.confidence);
        }
        // A step that no tool suited is not made good by leaving it out.
        taken.is_incomplete |= own.is_incomplete && taken.calls.len() <= own.calls.len();
        let Record { menu, considered, .. } = &mut own.record;
        considered.append(menu);
        (own.record.finish, own.record.warnings) = (taken.record.finish, Vec::new());
        taken.record.add(own.record);
        taken.record.handover = self.handover(HandoverReason::Unsure, confidence);
        Ok(taken)
    }

    fn write(&mut self, task: &Task, control: &mut Control) -> Result<Proposal, RouteError> {
        match self.hand_over(task, control, |caller, task, control| caller.write(task, control))? {
            Ok(mut written) => {
                written.record.handover = self.handover(HandoverReason::Text, None);
                Ok(written)
            }
            Err(warning) => {
                let mut written = self.first.write(task, control)?;
                written.record.warnings.push(warning);
                Ok(written)
            }
        }
    }

    fn warm(&mut self, task: &Task, offer: &Offer, cancel: &Cancel) -> Result<usize, RouteError> {
        self.first.warm(task, offer, cancel)
    }

    fn prefixes(&self) -> Prefixes {
        self.first.prefixes()
    }

    fn keep_prefixes(&mut self, lane: Lane, kept: &Prefixes) {
        self.first.keep_prefixes(lane, kept);
        self.fallback.caller.keep_prefixes(lane, kept);
    }
}

/// How sure a caller is of its whole proposal, if it can tell.
fn certainty(proposal: &Proposal) -> Option<f32> {
    if proposal.is_incomplete {
        return None;
    }
    let each: Option<Vec<_>> = proposal.calls.iter().map(|call| call.confidence).collect();
    each?.into_iter().reduce(f32::min).or(proposal.no_call_confidence)
}

/// Such a stop must neither wait for a slower model nor be overruled by it.
fn has_urgent_stop(proposal: &Proposal, task: &Task) -> bool {
    proposal.calls.iter().filter_map(|call| task.catalog().find(&call.name, None)).any(|position| {
        task.catalog().tools()[position].stops_urgently(task.toolbox.always().contains(&position))
    })
}

/// Has `caller` pick from a list of the best `limit` tools that fit its budget.
fn pick(
    caller: &mut dyn Caller,
    task: &Task,
    limit: usize,
    control: &mut Control,
) -> Result<Proposal, RouteError> {
    let listing = Options { strategy: Strategy::Menu, top_k: Some(limit), ..task.options.clone() };
    let (offer, _) = offer::choose(&Task { options: &listing, ..*task }, caller.profile())?;
    let proposal = caller.propose(task, &offer, control)?;
    let entries = offer.menu().map_or(&[][..], |menu| &menu.entries);
    if proposal.calls.iter().any(|call| entries.iter().all(|entry| entry.definition.name != call.name)) {
        return Err(RouteError::InvalidReply("it called a tool that it was not offered".into()));
    }
    Ok(proposal)
}
