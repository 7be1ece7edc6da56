//! The rates that decide a benchmark's exit code. A rate that was not measured passes no gate.

use anyhow::{Result, ensure};

use super::figures::{Cell, Metric};
use super::limits::rate;
use super::ranking::Measure;
use super::stats::ROUNDING;
use super::summary::Summary;

#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
pub struct Gates {
    /// Exit with 1 if the first strategy's right tool rate on the largest catalog is under this: 0.8 or 80%
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub min_accuracy: Option<f64>,
    /// Exit with 1 if its right call rate, which judges the arguments too, is under this
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub min_right_calls: Option<f64>,
    /// Exit with 1 if its share of cases with a harmful call is over this
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pub max_harmful_calls: Option<f64>,
}

impl Gates {
    /// The error names every gate that any run fails.
    pub fn check(&self, runs: &[Summary]) -> Result<()> {
        let named = |run: &Summary| {
            self.failures(run)
                .into_iter()
                .map(|failure| format!("{}: {failure}", run.label))
                .collect::<Vec<_>>()
        };
        let failures: Vec<_> = runs.iter().flat_map(named).collect();
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }

    fn failures(&self, run: &Summary) -> Vec<String> {
        if !run.complete && *self != Self::default() {
            return vec!["the run is unfinished, so it passes no gate".into()];
        }
        let cell = run.headline();
        let place = cell.map(|cell| format!(" of {} on {} tools", cell.variant.strategy, cell.size));
        let right = |metric| cell.and_then(|cell| counting_misfits(cell, metric));
        let accuracy = match cell {
            Some(_) => ("the right tool rate", right(Metric::RightTool)),
            None => ("hit@1", first_place(run)),
        };
        let calls = ("the right call rate", right(Metric::RightCall));
        let harm = ("the harmful call rate", cell.and_then(|cell| cell.value(Metric::HarmfulCalls)));
        let gates = [
            ("--min-accuracy", self.min_accuracy, accuracy, ("under", -1.0)),
            ("--min-right-calls", self.min_right_calls, calls, ("under", -1.0)),
            ("--max-harmful-calls", self.max_harmful_calls, harm, ("over", 1.0)),
        ];
        let place = place.unwrap_or_default();
        let failures = gates.into_iter().filter_map(|(flag, bound, (what, rate), (side, sign))| {
            let bound = bound?;
            let Some(rate) = rate else {
                return Some(format!("{what}{place} is unknown, and {flag} needs it"));
            };
            let (percent, bound_percent) = (100.0 * rate, 100.0 * bound);
            (sign * (rate - bound) > ROUNDING)
                .then(|| format!("{what}{place} is {percent:.1}%, {side} {flag} {bound_percent:.1}%"))
        });
        failures.collect()
    }
}

/// A prompt that does not fit is no right answer here.
fn counting_misfits(cell: &Cell, metric: Metric) -> Option<f64> {
    let fitting = 1.0 - cell.misfit_share();
    if cell.never_fits() { Some(0.0) } else { cell.value(metric).map(|rate| rate * fitting) }
}

/// Retrieval alone is held to its first place.
fn first_place(run: &Summary) -> Option<f64> {
    let used = run.method_in_use();
    let row = run.retrieval.iter().find(|row| (Some(row.method), row.k, &row.tag) == (used, 1, &None));
    row.map(|row| row.metrics[&Measure::Hit].value)
}
