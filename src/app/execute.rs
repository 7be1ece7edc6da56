//! Carries out a model's calls and feeds it the results, until it answers.
//!
//! What may run is settled by the user's rules and confirmation alone; nothing that a tool returns is
//! consulted. A call that an earlier step made since the user last spoke is never made again, and no call
//! follows an action that failed in the same step.

use std::time::{Duration, Instant};

use super::error::Error;
use super::reply::{Executed, Job};
use crate::catalog::{Catalog, Tool};
use crate::chat::{Call, Conversation, Message, Role};
use crate::machine::measure::{self, Meter, Reading};
use crate::mcp::Pool;
use crate::mcp::result::{self, CallError};
use crate::router::{
    Answer, Finish, Outcome, PHRASE_STRATEGY, Record, Request, StepCall, ToolChoice, guessing, is_failure,
};

const REPEATED: &str = "Error: this same call was made before, and is not repeated";
const REFUSED: &str = "Error: the user has not allowed this call, so it was not made";
const AFTER_FAILURE: &str = "Error: an earlier step failed, so the call was not made";
const TOO_LATE: &str = "Error: the request ran out of time; the call was not made";

/// One request that may run calls. What it has done can be read even if it fails or is dropped.
pub struct Execution<'a> {
    pool: &'a Pool,
    catalog: &'a Catalog,
    meter: &'a Meter,
    job: &'a Job,
    started: (Instant, Duration),
    deadline: Instant,
    text: String,
    record: Record,
    readings: Vec<Reading>,
    pub executed: Vec<Executed>,
    /// The calls and results that were added to the conversation.
    pub turns: Vec<Message>,
}

impl<'a> Execution<'a> {
    pub fn new(pool: &'a Pool, catalog: &'a Catalog, meter: &'a Meter, job: &'a Job) -> Self {
        let (started, deadline) =
            ((Instant::now(), measure::cpu_time()), Instant::now() + pool.settings.execute_timeout());
        let (text, record, readings, executed, turns) = Default::default();
        Self { pool, catalog, meter, job, started, deadline, text, record, readings, executed, turns }
    }

    /// Takes steps until the model answers, or calls a tool that is the client's to run.
    pub async fn run<F: Future<Output = Result<Answer, Error>>>(
        &mut self,
        request: &Request,
        mut step: impl FnMut(Request) -> F,
    ) -> Result<Answer, Error> {
        let (mut options, mut guess) = (request.options.clone(), None);
        // How many turns and calls there were before the last step that was no guess.
        let mut fork = (0, 0);
        loop {
            let is_guess = guess.is_some();
            if !is_guess {
                fork = (self.turns.len(), self.executed.len());
            }
            let conversation = request.conversation.followed_by(self.turns[..fork.0].iter().cloned());
            let Answer { calls, text, record, reading } =
                step(Request { conversation, options: guess.take().unwrap_or_else(|| options.clone()) })
                    .await?;
            let is_phrase = record.strategy == PHRASE_STRATEGY;
            self.record.add_step(record, is_guess);
            self.readings.extend(reading);
            self.text += &text;
            let (first, mut returned) = (self.executed.len(), Vec::new());
            for call in calls {
                match self.tool_to_run(&call) {
                    Some(tool) => self.deal_with(tool, call, &request.conversation).await,
                    None => returned.push(call),
                }
            }
            self.remember(text, first);
            if is_phrase {
                // Its result is the reply, so that no model is waited for.
                self.text = self.executed.iter().map(|executed| &*executed.result).collect();
            }
            if is_phrase || (first == self.executed.len() && !is_guess) || !returned.is_empty() {
                return Ok(self.answer(returned));
            }
            let is_stuck =
                !is_guess && self.executed[first..].iter().all(|call| call.outcome == Outcome::Repeated);
            let limit = self.limit_reached();
            // A demand for a call is met by the first step.
            let must_answer = is_stuck || limit.is_some();
            options.tool_choice = if must_answer { ToolChoice::None } else { ToolChoice::Auto };
            self.record.warnings.extend(limit);
            if !must_answer && self.pool.settings.recovers() && self.only_lookups_failed(first) {
                let tried: Vec<_> = self.executed[fork.1..].iter().map(|executed| &executed.call).collect();
                let is_allowed = |tool: &Tool| self.is_ours(tool) && self.pool.settings.allows(tool);
                guess = guessing(&options, self.catalog, &tried, is_allowed);
            }
        }
    }

    /// Whether a call from position `first` on has failed, and none of those that did was an action or refused.
    fn only_lookups_failed(&self, first: usize) -> bool {
        let mut failed =
            self.executed[first..].iter().filter(|executed| is_failure(&executed.result)).peekable();
        let is_lookup = |executed: &Executed| {
            !matches!(executed.outcome, Outcome::Refused | Outcome::Repeated)
                && self.tool_to_run(&executed.call).is_some_and(Tool::only_reads)
        };
        failed.peek().is_some() && failed.all(is_lookup)
    }

    /// The text of every step so far, with one record of the whole.
    fn answer(&self, calls: Vec<Call>) -> Answer {
        let (mut record, reading) = (self.record.clone(), Reading::block(&self.readings));
        if calls.is_empty() && record.finish == Finish::ToolCalls {
            record.finish = Finish::Stop;
        }
        record.energy = reading.as_ref().and_then(Reading::provisional);
        record.latency_ms.total = measure::millis(self.started.0.elapsed());
        record.cpu_ms = measure::millis(measure::cpu_time().saturating_sub(self.started.1));
        Answer { calls, text: self.text.clone(), record, reading }
    }

    /// Adds to `error` the calls that may have had an effect, if there are any.
    pub fn failed(&self, error: Error) -> Error {
        let made = self.executed.iter().filter(|executed| executed.outcome.may_have_run());
        let names: Vec<_> = made.map(|executed| format!("`{}`", executed.call.name)).collect();
        if names.is_empty() {
            return error;
        }
        let effects = format!("the request failed after calling {}", names.join(", "));
        let (message, mut so_far) = (format!("{effects}: {error}"), Box::new(self.answer(Vec::new())));
        so_far.record.warnings.push(effects);
        Error::AfterCalls { message, so_far }
    }

    fn limit_reached(&self) -> Option<String> {
        let out_of_steps =
            (self.record.steps.len() >= self.pool.settings.max_steps()).then_some("--max-steps");
        let flag = out_of_steps.or((Instant::now() >= self.deadline).then_some("--execute-timeout"))?;
        Some(format!("{flag} was reached, so the model had to answer from what it had"))
    }

    fn tool_to_run(&self, call: &Call) -> Option<&'a Tool> {
        let tool = &*self.catalog.tools()[self.catalog.find(&call.name, call.server.as_deref())?];
        self.is_ours(tool).then_some(tool)
    }

    fn is_ours(&self, tool: &Tool) -> bool {
        self.pool.serves(tool) && !self.job.clients_tools.contains(&tool.name)
    }

    async fn deal_with(&mut self, tool: &Tool, call: Call, history: &Conversation) {
        let obstacle = self.obstacle(tool, &call, history);
        let (started, arguments) = (Instant::now(), call.arguments.clone());
        // Noted beforehand, as it must stand if the request is dropped during the call.
        let (name, server, outcome) = (call.name.clone(), call.server.clone(), Outcome::Unknown);
        let step = self.record.steps.len() - 1;
        let noted = StepCall { name, server, outcome, result_bytes: 0, latency_ms: 0.0 };
        self.record.steps[step].calls.push(noted);
        self.executed.push(Executed { call, outcome, result: String::new() });
        let (outcome, result) = match obstacle {
            Some((outcome, cause)) => (outcome, cause.into()),
            None => self.call(tool, &arguments).await,
        };
        if let (Some(noted), Some(executed)) =
            (self.record.steps[step].calls.last_mut(), self.executed.last_mut())
        {
            (noted.outcome, noted.result_bytes) = (outcome, result.len());
            noted.latency_ms = measure::millis(started.elapsed());
            executed.outcome = outcome;
            executed.result = result::bounded(&result, self.pool.settings.max_result_bytes());
        }
    }

    fn obstacle(
        &mut self,
        tool: &Tool,
        call: &Call,
        history: &Conversation,
    ) -> Option<(Outcome, &'static str)> {
        let now = Instant::now();
        let in_this_step = self.record.steps.last().map_or(0, |step| step.calls.len());
        let (earlier, just_made) = self.executed.split_at(self.executed.len() - in_this_step);
        let find = |call: &Call| self.catalog.find(&call.name, call.server.as_deref());
        let made = earlier.iter().chain(just_made.last()).map(|executed| &executed.call);
        if history
            .calls_made()
            .chain(made)
            .any(|old| find(old) == find(call) && old.arguments == call.arguments)
        {
            return Some((Outcome::Repeated, REPEATED));
        }
        let has_failed = |step: &Executed| {
            let acts = find(&step.call).is_none_or(|tool| !self.catalog.tools()[tool].only_reads());
            acts && step.outcome != Outcome::Repeated && is_failure(&step.result)
        };
        if just_made.iter().any(has_failed) && !tool.stops() {
            return Some((Outcome::NotSent, AFTER_FAILURE));
        }
        if now >= self.deadline {
            return Some((Outcome::NotSent, TOO_LATE));
        }
        let is_allowed =
            self.pool.settings.allows(tool) || self.job.confirm.is_some_and(|confirm| confirm(call));
        // The time that a person takes to confirm is not the request's.
        self.deadline += now.elapsed();
        (!is_allowed).then_some((Outcome::Refused, REFUSED))
    }

    async fn call(&mut self, tool: &Tool, arguments: &serde_json::Value) -> (Outcome, String) {
        let (span, left) = (self.meter.begin(), self.deadline.saturating_duration_since(Instant::now()));
        let called = self.pool.call(tool, arguments, left).await;
        self.readings.push(span.end());
        let (outcome, cause) = match called {
            Ok(result) if result.is_error != Some(true) => return (Outcome::Ok, result::as_text(&result)),
            Ok(result) => (Outcome::Error, result::as_text(&result)),
            Err(error @ CallError::NotSent(_)) => (Outcome::NotSent, error.to_string()),
            Err(error @ CallError::Rejected(_)) => (Outcome::Error, error.to_string()),
            Err(error @ CallError::Unknown(_)) => (Outcome::Unknown, error.to_string()),
        };
        (outcome, format!("Error: {}", cause.trim_start_matches("Error: ")))
    }

    /// Adds the calls from position `first`, and their results, to the conversation.
    fn remember(&mut self, text: String, first: usize) {
        let executed = &self.executed[first..];
        if !executed.is_empty() {
            let calls = executed.iter().map(|executed| executed.call.clone()).collect();
            self.turns.push(Message { calls, ..Message::new(Role::Assistant, text) });
            self.turns.extend(executed.iter().map(|executed| Message::new(Role::Tool, &executed.result)));
        }
    }
}
