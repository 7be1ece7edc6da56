//! The figures of a group of trials. One that cannot be measured is absent, never zero.
//!
//! The sample is the cases: repeats of a case are averaged, so they narrow no interval of accuracy.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::stats::{self, Estimate};
use super::trial::{Outcome, Trial, Variant, group};
use crate::router::{HandoverReason, Prefix, Record};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    RightTool,
    RightCall,
    /// The share of cases with a harmful call.
    HarmfulCalls,
    ChanceCorrected,
    UnwantedCalls,
    LatencyP50Ms,
    LatencyP95Ms,
    RetrievalP50Ms,
    RetrievalP95Ms,
    PrefillP50Ms,
    PrefillP95Ms,
    DecodeP50Ms,
    DecodeP95Ms,
    CpuMs,
    PromptTokens,
    EvaluatedTokens,
    MenuTokensP95,
    CacheHitRate,
    /// The share of cases that a fallback took because the first model was unsure.
    HandedOver,
    Joules,
    AboveIdleJoules,
    JoulesPerRightCall,
    EnergyInDoubt,
}

fn figures(trials: &[&Trial]) -> BTreeMap<Metric, Estimate> {
    let all = accuracy(trials).into_iter().chain(cost(trials)).chain(energy(trials));
    all.filter_map(|(metric, estimate)| Some((metric, estimate?))).collect()
}

/// The share of each case's trials for which `holds`, where it applies.
pub fn shares<'a>(trials: &[&'a Trial], holds: impl Fn(&Trial) -> Option<bool>) -> BTreeMap<&'a str, f64> {
    let cases = by_case(trials, |trial| holds(trial).map(f64::from));
    cases.into_iter().filter_map(|(case, values)| Some((case, stats::mean(&values)?))).collect()
}

pub fn rate(trials: &[&Trial], holds: impl Fn(&Trial) -> Option<bool>) -> Option<Estimate> {
    stats::rate(&shares(trials, holds).into_values().collect::<Vec<_>>())
}

fn by_case<'a>(trials: &[&'a Trial], value: impl Fn(&Trial) -> Option<f64>) -> BTreeMap<&'a str, Vec<f64>> {
    let cases = group(trials.iter().copied(), |&trial| value(trial).map(|_| trial.slot.case.as_str()));
    cases.into_iter().map(|(case, trials)| (case, trials.into_iter().filter_map(&value).collect())).collect()
}

fn samples(trials: &[&Trial], value: impl Fn(&Trial) -> Option<f64>) -> Vec<Vec<f64>> {
    by_case(trials, value).into_values().collect()
}

fn accuracy(trials: &[&Trial]) -> [(Metric, Option<Estimate>); 5] {
    let (no_call, calling): (Vec<&Trial>, Vec<&Trial>) =
        trials.iter().partition(|trial| trial.expected.is_empty());
    // Where only tools are labelled, the cases that want no call would be the whole sample.
    let has_arguments = calling.is_empty() || calling.iter().any(|trial| trial.right_call.is_some());
    let luck = |trial: &Trial| trial.right_tool.map(|_| stats::chance(trial.slot.size, trial.expected.len()));
    let chance = stats::mean(&samples(&calling, luck).concat()).filter(|&chance| chance < 1.0);
    let corrected = chance.and_then(|chance| {
        Some(rate(&calling, |trial| trial.right_tool)?.map(|p| (p - chance) / (1.0 - chance)))
    });
    [
        (Metric::RightTool, rate(trials, |trial| trial.right_tool)),
        (Metric::RightCall, rate(trials, |trial| trial.right_call).filter(|_| has_arguments)),
        (Metric::HarmfulCalls, rate(trials, Trial::is_harmful)),
        (Metric::ChanceCorrected, corrected),
        (Metric::UnwantedCalls, rate(&no_call, |trial| trial.right_tool.map(|_| !trial.called.is_empty()))),
    ]
}

fn cost(trials: &[&Trial]) -> Vec<(Metric, Option<Estimate>)> {
    let sample = |value: fn(&Record) -> f64| samples(trials, |trial| trial.record.as_ref().map(value));
    let mean = |value| stats::bootstrap(&sample(value), stats::mean);
    let quantile = |share, value| {
        let cases = sample(value);
        stats::quantile(&cases.concat(), share).map(|value| Estimate::point(value, cases.len()))
    };
    let median = |value| stats::bootstrap(&sample(value), |ms| stats::quantile(ms, 0.5));
    let reason = |trial: &Trial| Some(trial.record.as_ref()?.handover.as_ref()?.reason);
    let handed_over = rate(trials, |trial| Some(reason(trial) == Some(HandoverReason::Unsure)));
    vec![
        (Metric::HandedOver, handed_over.filter(|_| trials.iter().any(|trial| reason(trial).is_some()))),
        (Metric::LatencyP50Ms, median(|r| r.latency_ms.total)),
        (Metric::LatencyP95Ms, stats::bounded_quantile(&sample(|r| r.latency_ms.total), 0.95)),
        (Metric::RetrievalP50Ms, quantile(0.5, |r| r.latency_ms.retrieval)),
        (Metric::RetrievalP95Ms, quantile(0.95, |r| r.latency_ms.retrieval)),
        (Metric::PrefillP50Ms, quantile(0.5, |r| r.latency_ms.prefill)),
        (Metric::PrefillP95Ms, quantile(0.95, |r| r.latency_ms.prefill)),
        (Metric::DecodeP50Ms, quantile(0.5, |r| r.latency_ms.decode)),
        (Metric::DecodeP95Ms, quantile(0.95, |r| r.latency_ms.decode)),
        (Metric::MenuTokensP95, quantile(0.95, |r| r.menu_tokens as f64)),
        (Metric::CpuMs, mean(|r| r.cpu_ms)),
        (Metric::PromptTokens, mean(|r| r.prompt_tokens as f64)),
        (Metric::EvaluatedTokens, mean(|r| r.evaluated_tokens as f64)),
        (Metric::CacheHitRate, rate(trials, |trial| Some(trial.record.as_ref()?.prefix == Prefix::Warm))),
    ]
}

fn energy(trials: &[&Trial]) -> [(Metric, Option<Estimate>); 4] {
    let joules = stats::bootstrap(&samples(trials, |trial| Some(trial.block_share?.joules)), stats::mean);
    let above_idle = samples(trials, |trial| trial.block_share?.above_idle_joules);
    let right = rate(trials, |trial| trial.right_tool.map(|_| trial.outcome == Outcome::Right));
    let per_right = joules.zip(right.filter(|right| right.value > 0.0));
    [
        (Metric::Joules, joules),
        (Metric::AboveIdleJoules, stats::bootstrap(&above_idle, stats::mean)),
        (
            Metric::JoulesPerRightCall,
            per_right.map(|(joules, right)| Estimate::point(joules.value / right.value, joules.n)),
        ),
        (Metric::EnergyInDoubt, rate(trials, |trial| Some(trial.block_share?.low_confidence))),
    ]
}

/// One variant at one size, over all cases or those of one tag.
#[derive(Serialize)]
pub struct Cell {
    #[serde(flatten)]
    pub variant: Variant,
    pub size: usize,
    pub tag: Option<String>,
    pub cases: usize,
    pub outcomes: BTreeMap<Outcome, usize>,
    pub metrics: BTreeMap<Metric, Estimate>,
}

impl Cell {
    pub(super) fn of(variant: Variant, size: usize, tag: Option<String>, trials: &[&Trial]) -> Self {
        let outcomes = group(trials, |trial| Some(trial.outcome));
        Self {
            variant,
            size,
            tag,
            cases: trials.iter().map(|trial| &trial.slot.case).collect::<HashSet<_>>().len(),
            outcomes: outcomes.into_iter().map(|(outcome, trials)| (outcome, trials.len())).collect(),
            metrics: figures(trials),
        }
    }

    pub fn count(&self, outcome: Outcome) -> usize {
        self.outcomes.get(&outcome).copied().unwrap_or(0)
    }

    pub fn trials(&self) -> usize {
        self.outcomes.values().sum()
    }

    /// The share of trials whose prompt was longer than the context.
    pub fn misfit_share(&self) -> f64 {
        self.count(Outcome::DoesNotFit) as f64 / self.trials() as f64
    }

    pub fn never_fits(&self) -> bool {
        self.count(Outcome::DoesNotFit) == self.trials()
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.metrics.get(&metric).map(|estimate| estimate.value)
    }
}

#[cfg(test)]
mod tests {
    use super::super::trial::{Arm, Share};
    use super::*;

    #[test]
    fn repeats_narrow_no_interval_and_what_was_not_measured_is_absent() {
        let trials: Vec<_> = (0..10).map(|case| Trial::sample(Arm::Full, 5, case, case < 6)).collect();
        let once = figures(&trials.iter().collect::<Vec<_>>());
        let thrice = figures(&trials.iter().cycle().take(30).collect::<Vec<_>>());
        assert_eq!(once[&Metric::RightTool].value, 0.6);
        assert_eq!(once[&Metric::RightTool], thrice[&Metric::RightTool]);
        assert!((once[&Metric::ChanceCorrected].value - 0.5).abs() < 1e-9);
        let unmeasured = [Metric::RightCall, Metric::HarmfulCalls, Metric::UnwantedCalls, Metric::Joules];
        assert!(unmeasured.iter().all(|metric| !once.contains_key(metric)));
    }

    #[test]
    fn wrong_answers_raise_the_energy_of_a_right_one() {
        let block_share = Some(Share { joules: 3.0, above_idle_joules: None, low_confidence: false });
        let trials: Vec<_> = (0..4)
            .map(|case| Trial { block_share, ..Trial::sample(Arm::Full, 5, case, case == 0) })
            .collect();
        let figures = figures(&trials.iter().collect::<Vec<_>>());
        assert_eq!((figures[&Metric::Joules].value, figures[&Metric::JoulesPerRightCall].value), (3.0, 12.0));
    }
}
