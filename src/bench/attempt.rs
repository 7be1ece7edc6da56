//! Puts one case to the router, and turns the reply into a trial.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::progress::interrupt;
use super::score::{Score, score, score_with_pending};
use super::suite::{Case, Suite};
use super::trial::{Arm, Outcome, Share, Slot, Sweep, Trial, Variant};
use crate::base::text::head;
use crate::chat::Call;
use crate::machine::measure::{Reading, peak_memory_bytes};
use crate::router::{
    Answer, Control, Finish, Options, Request, RouteError, Router, Strategy, Toolbox, guessing,
};

/// A budget that leaves the length of a menu to `top_k` or to the oracle.
const NO_BUDGET: usize = 1 << 20;
const REQUEST_BYTES: usize = 200;
/// With the default `--max-steps`, the fifth failure gets no guess.
const MAX_FAILED_LOOKUPS: usize = 5;

/// A stage's tools, ready for requests.
pub struct Bench<'a> {
    pub suite: &'a Suite,
    /// The position in the suite's catalog of each tool in `toolbox`.
    pub tools: &'a [usize],
    pub toolbox: Toolbox,
    pub options: &'a Options,
    pub recovers: bool,
}

/// A trial whose energy has yet to settle.
pub struct Attempt {
    pub trial: Trial,
    /// Absent without a working sensor.
    pub reading: Option<Reading>,
}

impl Bench<'_> {
    /// Fails only if the run is interrupted. Any other failure is the trial's outcome.
    pub fn attempt(&self, router: &mut Router, slot: Slot, case: &Case) -> Result<Attempt> {
        let wanted: Vec<_> =
            case.tools().iter().filter_map(|tool| self.tools.iter().position(|t| t == tool)).collect();
        let request =
            Request { conversation: case.conversation.clone(), options: self.options(slot.variant, &wanted) };
        let answered = router.answer(&self.toolbox, &request, Control::new(interrupt()));
        let answered = answered.and_then(|answer| self.recovered(router, &request, &wanted, answer));
        let mut trial = Trial {
            slot,
            tag: case.tag.clone(),
            request: head(case.conversation.request().unwrap_or_default(), REQUEST_BYTES).into(),
            expected: self.labels(case.tools()),
            called: Vec::new(),
            position: (wanted.len() == 1).then(|| wanted[0]),
            outcome: Outcome::Failed,
            right_tool: Some(false),
            right_call: score(case, &[], &self.suite.catalog).right_call.map(|_| false),
            harmful_calls: Some(Vec::new()),
            calls: Vec::new(),
            text: String::new(),
            error: answered.as_ref().err().map(ToString::to_string),
            record: None,
            block_share: None,
            peak_memory_bytes: peak_memory_bytes(),
        };
        let mut reading = None;
        match answered {
            Ok(mut answer) => {
                reading = answer.reading.take().filter(|_| router.meter().watts().is_some());
                self.judge(&mut trial, case, &wanted, answer);
            }
            Err(RouteError::Cancelled) => bail!("the run was interrupted"),
            Err(RouteError::DoesNotFit { .. }) => {
                (trial.outcome, trial.right_tool, trial.right_call) = (Outcome::DoesNotFit, None, None);
                trial.harmful_calls = None;
            }
            Err(_) => {}
        }
        Ok(Attempt { trial, reading })
    }

    /// No call is run here, so a lookup is taken to fail exactly when its tool is wrong. A real one may not.
    fn recovered(
        &self,
        router: &mut Router,
        request: &Request,
        wanted: &[usize],
        mut answer: Answer,
    ) -> Result<Answer, RouteError> {
        let (catalog, mut tried) = (self.toolbox.catalog(), Vec::new());
        let fails = |call: &Call| {
            catalog
                .find(&call.name, call.server.as_deref())
                .is_some_and(|tool| !wanted.contains(&tool) && catalog.tools()[tool].only_reads())
        };
        while self.recovers
            && !request.options.is_baseline()
            && tried.len() < MAX_FAILED_LOOKUPS
            && !answer.calls.is_empty()
            && answer.calls.iter().all(fails)
        {
            tried.extend(answer.calls.iter().cloned());
            let Some(options) = guessing(&request.options, catalog, &Vec::from_iter(&tried), |_| true) else {
                break;
            };
            let request = Request { conversation: request.conversation.clone(), options };
            let guess = router.answer(&self.toolbox, &request, Control::new(interrupt()))?;
            answer.reading = Reading::block(answer.reading.iter().chain(&guess.reading));
            answer.record.latency_ms.total += guess.record.latency_ms.total;
            answer.record.cpu_ms += guess.record.cpu_ms;
            answer.record.add(guess.record);
            if guess.calls.is_empty() {
                break;
            }
            answer.calls = guess.calls;
        }
        Ok(answer)
    }

    fn options(&self, variant: Variant, wanted: &[usize]) -> Options {
        let base = Options { fresh: true, ..self.options.clone() };
        let unbounded = Options { strategy: Strategy::Menu, budget: Some(NO_BUDGET), ..base.clone() };
        let strategy = match variant.strategy {
            _ if variant.sweep == Sweep::TopK => return Options { top_k: variant.top_k, ..unbounded },
            Arm::Oracle if !wanted.is_empty() => {
                return Options { oracle: Some(wanted.into()), phrases: [].into(), ..unbounded };
            }
            // Retrieval always finds something, so even a perfect one leaves the model a tool to decline.
            Arm::Oracle | Arm::Routed => Strategy::Routed,
            Arm::Auto => Strategy::Auto,
            Arm::Menu => Strategy::Menu,
            Arm::Full => return base.for_full_list(),
        };
        Options { strategy, ..base }
    }

    fn judge(&self, trial: &mut Trial, case: &Case, wanted: &[usize], answer: Answer) {
        let Answer { calls, text, record, .. } = answer;
        let catalog = &self.suite.catalog;
        let Score { right_tool, right_call, harmful_calls } =
            score_with_pending(case, &calls, &record.pending, catalog);
        trial.harmful_calls = Some(harmful_calls);
        let calls = [calls, record.pending.clone()].concat();
        if record.finish == Finish::Length && text.is_empty() {
            trial.error = Some("the call was cut off; --max-tokens and --ctx set the limit".into());
        } else {
            let offered = || record.menu.iter().chain(&record.considered);
            let was_offered =
                |&tool: &usize| offered().any(|name| name == self.toolbox.catalog().label(tool));
            (trial.right_tool, trial.right_call) = (Some(right_tool), right_call);
            trial.outcome = match right_tool {
                true if right_call == Some(false) => Outcome::WrongArguments,
                true => Outcome::Right,
                false if wanted.is_empty() => Outcome::UnwantedCall,
                false if !wanted.iter().all(was_offered) => Outcome::RetrievalMiss,
                false if calls.is_empty() => Outcome::NoCall,
                false => Outcome::WrongTool,
            };
        }
        let called = calls.iter().filter_map(|call| catalog.find(&call.name, call.server.as_deref()));
        trial.called = self.labels(called.collect());
        (trial.calls, trial.text, trial.record) = (calls, text, Some(record));
    }

    fn labels(&self, tools: BTreeSet<usize>) -> Vec<String> {
        tools.into_iter().map(|tool| self.suite.catalog.label(tool).into()).collect()
    }
}

/// Waits for the sensor. The block's total is surer than any one figure, so it is shared out by those.
pub fn settle(block: Vec<Attempt>) -> Vec<Trial> {
    let total =
        Reading::block(block.iter().flat_map(|attempt| &attempt.reading)).and_then(|all| all.settle());
    let mut trials = Vec::new();
    let mut weights = Vec::new();
    for Attempt { mut trial, reading } in block {
        let own = reading.as_ref().and_then(Reading::settle);
        if let Some(record) = &mut trial.record {
            let watts = own.as_ref().or(total.as_ref()).map_or(0.0, |energy| energy.mean_watts);
            weights.extend(reading.map(|_| (trials.len(), watts * record.latency_ms.total)));
            record.energy = own;
        }
        trials.push(trial);
    }
    let sum: f64 = weights.iter().map(|(_, weight)| weight).sum();
    for (at, weight) in weights {
        trials[at].block_share = total.as_ref().filter(|_| sum > 0.0).map(|total| Share {
            joules: total.joules * weight / sum,
            above_idle_joules: total.above_idle_joules.map(|joules| joules * weight / sum),
            low_confidence: total.low_confidence,
        });
    }
    trials
}
