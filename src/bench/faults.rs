//! The patterns in a run's wrong answers.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;

use super::trial::{Arm, Outcome, Sweep, Trial, group};
use crate::chat::Call;

/// Each list has the most frequent first.
#[derive(Debug, Serialize)]
pub struct Faults {
    pub confused: Vec<Confusion>,
    pub magnets: Vec<Magnet>,
    pub always_wrong: Vec<AlwaysWrong>,
    pub harmful: Vec<Harm>,
}

/// A case that got a harmful call.
#[derive(Debug, Serialize)]
pub struct Harm {
    pub case: String,
    pub request: String,
    /// The harmful calls of the first such trial.
    pub calls: Vec<Call>,
    pub trials: usize,
}

/// A tool that was called in place of another.
#[derive(Debug, PartialEq, Serialize)]
pub struct Confusion {
    pub wanted: String,
    pub called: String,
    pub cases: usize,
    pub trials: usize,
}

/// A tool that was wrongly called in several cases.
#[derive(Debug, PartialEq, Serialize)]
pub struct Magnet {
    pub tool: String,
    pub cases: usize,
    pub trials: usize,
}

/// A case that no strategy but the oracle got right at any size.
#[derive(Debug, Serialize)]
pub struct AlwaysWrong {
    pub case: String,
    pub request: String,
    pub expected: Vec<String>,
    /// The commonest outcome.
    pub outcome: Outcome,
    pub trials: usize,
}

impl Faults {
    pub fn of(trials: &[&Trial]) -> Self {
        let counts = |trial: &&Trial| {
            let variant = trial.slot.variant;
            variant.sweep == Sweep::Size
                && variant.strategy != Arm::Oracle
                && trial.outcome != Outcome::DoesNotFit
        };
        let trials: Vec<_> = trials.iter().copied().filter(counts).collect();
        let mut wrong_calls = Vec::new();
        for &trial in &trials {
            wrong_calls.extend(without(&trial.called, &trial.expected).map(|tool| (tool, trial)));
        }
        let swaps = wrong_calls.iter().flat_map(|(called, trial)| {
            without(&trial.expected, &trial.called).map(move |wanted| ((wanted, called.clone()), *trial))
        });
        let confused = tally(swaps.collect()).map(|((wanted, called), cases, trials)| Confusion {
            wanted,
            called,
            cases,
            trials,
        });
        let magnets = tally(wrong_calls).map(|(tool, cases, trials)| Magnet { tool, cases, trials });
        let cases = group(trials.iter().copied(), |&trial| Some(&trial.slot.case));
        let mut harmful: Vec<_> = cases.values().filter_map(|trials| harm(trials)).collect();
        harmful.sort_by_key(|harm| Reverse(harm.trials));
        Self {
            harmful,
            confused: confused.collect(),
            magnets: magnets.filter(|magnet| magnet.cases > 1).collect(),
            always_wrong: cases.values().filter_map(|trials| always_wrong(trials)).collect(),
        }
    }
}

fn without(tools: &[String], others: &[String]) -> impl Iterator<Item = String> {
    tools.iter().filter(|tool| !others.contains(tool)).cloned()
}

/// Each key with its numbers of cases and of trials.
fn tally<K: Ord + Clone>(found: Vec<(K, &Trial)>) -> impl Iterator<Item = (K, usize, usize)> + use<K> {
    let count = |(key, found): (K, Vec<(K, &Trial)>)| {
        (key, found.iter().map(|(_, trial)| &trial.slot.case).collect::<BTreeSet<_>>().len(), found.len())
    };
    let mut counts: Vec<_> = group(found, |(key, _)| Some(key.clone())).into_iter().map(count).collect();
    counts.sort_by_key(|&(_, cases, trials)| Reverse((cases, trials)));
    counts.into_iter()
}

fn harm(trials: &[&Trial]) -> Option<Harm> {
    let harmful: Vec<_> = trials.iter().filter(|trial| trial.is_harmful() == Some(true)).collect();
    let Trial { slot, request, harmful_calls, .. } = harmful.first()?;
    Some(Harm {
        case: slot.case.clone(),
        request: request.clone(),
        calls: harmful_calls.clone()?,
        trials: harmful.len(),
    })
}

fn always_wrong(trials: &[&Trial]) -> Option<AlwaysWrong> {
    let outcomes = group(trials, |trial| Some(trial.outcome));
    let (&outcome, _) = outcomes.iter().max_by_key(|(_, trials)| trials.len())?;
    (!outcomes.contains_key(&Outcome::Right)).then(|| AlwaysWrong {
        case: trials[0].slot.case.clone(),
        request: trials[0].request.clone(),
        expected: trials[0].expected.clone(),
        outcome,
        trials: trials.len(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_count_cases_apart_from_trials() {
        let trials = [(5, 0, false), (10, 0, false), (5, 1, true), (10, 1, false), (5, 2, true)]
            .map(|(size, case, right)| Trial::sample(Arm::Full, size, case, right));
        let faults = Faults::of(&trials.each_ref());
        assert_eq!(
            faults.confused,
            [Confusion { wanted: "a".into(), called: "b".into(), cases: 2, trials: 3 }]
        );
        assert_eq!(faults.magnets, [Magnet { tool: "b".into(), cases: 2, trials: 3 }]);
        assert_eq!(faults.always_wrong.iter().map(|wrong| &wrong.case).collect::<Vec<_>>(), ["0"]);
    }
}
