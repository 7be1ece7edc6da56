//! The reply stage: what is said when no call is made, by us or else by the model.

use serde_json::json;

use super::admit::{Admitted, Rules, admit};
use super::caller::{Caller, Proposal};
use super::error::RouteError;
use super::record::Finish;
use super::request::Control;
use super::results::Report;
use super::scope::Denied;
use super::structured::stamped;
use super::task::Task;

/// For the reply when no tool suits. If it is told that it has no tool, a small model refuses even small talk.
const BE_BRIEF: &str = "Answer in one short sentence.";
/// With this score from retrieval, a request is about the tools. A small model would then claim to have acted,
/// or make up a reading.
const ON_TOPIC_SCORE: f32 = 0.4;

pub struct Replier<'a> {
    pub caller: &'a mut dyn Caller,
    pub task: &'a Task<'a>,
    pub rules: Rules<'a>,
    pub report: Option<&'a Report>,
}

impl Replier<'_> {
    /// Returns our own words, which follow the model's. What the model writes goes to `control` and `proposal.text`.
    pub fn reply(
        mut self,
        proposal: &mut Proposal,
        admitted: &mut Admitted,
        control: &mut Control,
    ) -> Result<Option<String>, RouteError> {
        let is_over = !admitted.calls.is_empty() || proposal.record.finish == Finish::Length;
        let report = self.report.filter(|_| admitted.calls.is_empty() && admitted.pending.is_empty());
        let mut sentences: Vec<_> = report.map(|report| report.text.clone()).into_iter().collect();
        sentences.extend(admitted.sentences.iter().cloned());
        let succeeded =
            admitted.sentences.is_empty() && report.is_some_and(|report| report.failure.is_none());
        let is_declined =
            sentences.is_empty() && !is_over && proposal.text.is_none() && self.is_about_the_tools();
        if is_declined {
            sentences.push(self.rules.wording.nothing_done.clone());
        }
        let own = sentences.join(" ");
        match &self.task.options.format {
            _ if own.is_empty() && (is_over || proposal.text.is_some()) => {}
            _ if own.is_empty() => {
                let has_results = self.task.conversation.calls_made().next().is_some();
                self.write(proposal, (!has_results).then_some(BE_BRIEF), control)?;
            }
            Some(_) if is_over && report.is_none() => admitted.warnings.append(&mut sentences),
            Some(schema) => {
                let reply = match stamped(schema, json!({}), Some(&own), succeeded) {
                    Some(reply) => reply.to_string(),
                    // The format has other fields, which only a model can fill.
                    None => {
                        let instruction = format!("Tell the user: {own}");
                        let mut muted = Control::new(&control.cancel);
                        self.write(proposal, (!is_declined).then_some(&instruction), &mut muted)?;
                        let text = proposal.text.take().unwrap_or_default();
                        let stamp =
                            |speech| stamped(schema, serde_json::from_str(&text).ok()?, speech, succeeded);
                        stamp(Some(&own))
                            .or_else(|| stamp(None))
                            .map_or(text.clone(), |reply| reply.to_string())
                    }
                };
                proposal.text = None;
                admitted.warnings.extend(admitted.sentences.iter().cloned());
                return Ok(Some(reply));
            }
            None => return Ok(Some(own)),
        }
        Ok(None)
    }

    /// Whether a new request is close to a tool. A question about an earlier result is left to the model.
    fn is_about_the_tools(&self) -> bool {
        let Task { conversation, ranking, .. } = self.task;
        let Some(best) = ranking.whole.candidates.first().filter(|best| best.score >= ON_TOPIC_SCORE) else {
            return false;
        };
        let has_earlier_calls = conversation.iter().any(|message| !message.calls.is_empty());
        conversation.new_request().is_some()
            && !(has_earlier_calls && self.task.catalog().tools()[best.tool].only_reads())
    }

    /// Has the model write the reply, which is checked like any other.
    fn write(
        &mut self,
        proposal: &mut Proposal,
        instruction: Option<&str>,
        control: &mut Control,
    ) -> Result<(), RouteError> {
        let instructed = instruction.map(|instruction| self.task.conversation.with_instruction(instruction));
        let conversation = instructed.as_ref().unwrap_or(self.task.conversation);
        let written = self.caller.write(&Task { conversation, ..*self.task }, control)?;
        let rules = Rules { offer: None, denied: Denied::Nothing, ..self.rules };
        admit(&written, &rules).map_err(|error| self.caller.profile().blame(error))?;
        proposal.text = written.text;
        if proposal.record.menu.is_empty() && !written.record.menu.is_empty() {
            proposal.frame_tokens = written.frame_tokens;
        }
        proposal.record.add(written.record);
        Ok(())
    }
}
