//! Carries out a model's calls and feeds it the results, until it answers.
//!
//! Who may run what is settled by the caller, from the catalog's own tools; nothing that a tool returns is
//! consulted. A call that was made since the user last spoke is never made again.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::Pool;
use super::result::{self, CallError};
use crate::catalog::Tool;
use crate::chat::{Call, Message, Role};
use crate::measure::{self, Finish, Meter, Outcome, Reading, Record, Step, StepCall};
use crate::router::{Answer, Request, ToolChoice, Toolbox};

/// What becomes of a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Permit {
    Run,
    /// The model is told that it was refused.
    Refuse,
    /// It is the caller's to run, and ends the request.
    Return,
}

/// A call that was dealt with here, and what the model read of it.
#[derive(Clone, Serialize)]
pub struct Executed {
    #[serde(flatten)]
    pub call: Call,
    pub outcome: Outcome,
    pub result: String,
}

/// What has been done so far. It matters even if the request then fails.
#[derive(Default)]
pub struct Transcript {
    pub executed: Vec<Executed>,
    /// The same as turns of the conversation.
    pub messages: Vec<Message>,
}

impl Transcript {
    /// For an error's message, if any call may have had an effect.
    pub fn effects(&self) -> Option<String> {
        let made = self.executed.iter().filter(|executed| executed.outcome.may_have_run());
        let names: Vec<_> = made.map(|executed| format!("`{}`", executed.call.name)).collect();
        (!names.is_empty()).then(|| format!("the request failed after calling {}", names.join(", ")))
    }
}

/// One request that may run calls.
pub struct Execution<'a> {
    pool: &'a Pool,
    toolbox: &'a Toolbox,
    meter: &'a Meter,
    request: Request,
    deadline: Instant,
    readings: Vec<Reading>,
    pub transcript: Transcript,
}

impl<'a> Execution<'a> {
    pub fn new(pool: &'a Pool, toolbox: &'a Toolbox, meter: &'a Meter, request: Request) -> Self {
        let deadline = Instant::now() + pool.settings.execute_timeout();
        Self {
            pool,
            toolbox,
            meter,
            request,
            deadline,
            readings: Vec::new(),
            transcript: Transcript::default(),
        }
    }

    /// The answer holds the text of every step, the calls to return, and one record of the whole.
    pub async fn run<E, F: Future<Output = Result<Answer, E>>>(
        &mut self,
        mut model: impl FnMut(Request) -> F,
        mut permit: impl FnMut(&Tool, &Call) -> Permit,
    ) -> Result<Answer, E> {
        let (started, cpu) = (Instant::now(), measure::cpu_time());
        let (mut record, mut text) = (Record::default(), String::new());
        let returned = loop {
            let is_last = self.request.options.tool_choice == ToolChoice::None;
            let answer = model(self.request.clone()).await?;
            self.readings.extend(answer.reading);
            text += &answer.text;
            let calls = if is_last { Vec::new() } else { answer.calls };
            let (made, returned) = self.step(calls, answer.text, &mut permit).await;
            let is_done = made.is_empty() || !returned.is_empty();
            let is_stuck = made.iter().all(|call| call.outcome == Outcome::Repeated);
            record.add_step(Step::of(&answer.record, made), answer.record);
            if is_done {
                break returned;
            }
            let limit = self.limit_reached(record.steps.len());
            // A demand for a call is met by the first step.
            self.request.options.tool_choice =
                if is_stuck || limit.is_some() { ToolChoice::None } else { ToolChoice::Auto };
            record.warnings.extend(limit);
        };
        if returned.is_empty() && record.finish == Finish::ToolCalls {
            record.finish = Finish::Stop;
        }
        let reading = Reading::block(&self.readings);
        record.energy = reading.as_ref().and_then(Reading::provisional);
        record.latency_ms.total = measure::millis(started.elapsed());
        record.cpu_ms = measure::millis(measure::cpu_time().saturating_sub(cpu));
        Ok(Answer { calls: returned, text, record, reading })
    }

    fn limit_reached(&self, steps: usize) -> Option<String> {
        let flag = match () {
            () if steps >= self.pool.settings.max_steps() => "--max-steps",
            () if Instant::now() >= self.deadline => "--execute-timeout",
            () => return None,
        };
        Some(format!("{flag} was reached, so the model had to answer from what it had"))
    }

    /// Deals with one reply's calls in order. Returns those dealt with here, and those for the caller.
    async fn step(
        &mut self,
        calls: Vec<Call>,
        text: String,
        permit: &mut impl FnMut(&Tool, &Call) -> Permit,
    ) -> (Vec<StepCall>, Vec<Call>) {
        let (catalog, first) = (self.toolbox.catalog(), self.transcript.executed.len());
        let (mut made, mut returned) = (Vec::new(), Vec::new());
        for call in calls {
            let tool = catalog.find(&call.name, call.server.as_deref()).map(|tool| &*catalog.tools()[tool]);
            let is_repeat = tool.is_some_and(|tool| self.pool.serves(tool)) && self.was_made(&call);
            let asked = Instant::now();
            let permit = tool.filter(|_| !is_repeat).map_or(Permit::Refuse, |tool| permit(tool, &call));
            // The time that a person takes to confirm is not the request's.
            self.deadline += asked.elapsed();
            let started = Instant::now();
            let (outcome, result) = match (permit, tool) {
                (Permit::Return, _) => {
                    returned.push(call);
                    continue;
                }
                (Permit::Run, Some(tool)) => self.call(tool, &call).await,
                _ if is_repeat => {
                    (Outcome::Repeated, "Error: this same call was made before, and is not repeated".into())
                }
                _ => {
                    (Outcome::Refused, "Error: the user has not allowed this call, so it was not made".into())
                }
            };
            let (name, server, latency_ms) =
                (call.name.clone(), call.server.clone(), measure::millis(started.elapsed()));
            made.push(StepCall { name, server, outcome, result_bytes: result.len(), latency_ms });
            let result = result::bounded(&result, self.pool.settings.max_result_bytes());
            self.transcript.executed.push(Executed { call, outcome, result });
        }
        self.remember(text, first);
        (made, returned)
    }

    async fn call(&mut self, tool: &Tool, call: &Call) -> (Outcome, String) {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left == Duration::ZERO {
            return (Outcome::NotSent, "Error: the request ran out of time; the call was not made".into());
        }
        let span = self.meter.begin();
        let called = self.pool.call(tool, &call.arguments, left).await;
        self.readings.push(span.end());
        match called {
            Ok(result) if result.is_error == Some(true) => {
                (Outcome::Error, format!("Error: {}", result::as_text(&result)))
            }
            Ok(result) => (Outcome::Ok, result::as_text(&result)),
            Err(error @ CallError::NotSent(_)) => (Outcome::NotSent, format!("Error: {error}")),
            Err(error @ CallError::Rejected(_)) => (Outcome::Error, format!("Error: {error}")),
            Err(error @ CallError::Unknown(_)) => (Outcome::Unknown, format!("Error: {error}")),
        }
    }

    fn was_made(&self, call: &Call) -> bool {
        let catalog = self.toolbox.catalog();
        let find = |call: &Call| catalog.find(&call.name, call.server.as_deref());
        let since_user = self.request.messages.iter().rev().take_while(|message| message.role != Role::User);
        let history = since_user.flat_map(|message| &message.calls);
        let mut made = history.chain(self.transcript.executed.iter().map(|executed| &executed.call));
        made.any(|earlier| find(earlier) == find(call) && earlier.arguments == call.arguments)
    }

    /// Adds the calls from position `first` of the transcript, and their results, to the conversation.
    fn remember(&mut self, text: String, first: usize) {
        let executed = &self.transcript.executed[first..];
        if executed.is_empty() {
            return;
        }
        let calls = executed.iter().map(|executed| executed.call.clone()).collect();
        let mut turns = vec![Message { calls, ..Message::new(Role::Assistant, text) }];
        turns.extend(executed.iter().map(|executed| Message::new(Role::Tool, &executed.result)));
        self.request.messages.extend(turns.clone());
        self.transcript.messages.extend(turns);
    }
}
