//! The figures of one group of trials: a row of most tables, and a point of most charts.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::figures::{Figures, Metric, figures};
use super::trial::{Outcome, Trial, Variant, group};

/// One variant at one size, over all cases or those of one tag.
#[derive(Serialize)]
pub struct Cell {
    #[serde(flatten)]
    pub variant: Variant,
    pub size: usize,
    pub tag: Option<String>,
    pub cases: usize,
    pub outcomes: BTreeMap<Outcome, usize>,
    pub metrics: Figures,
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

    pub fn never_fits(&self) -> bool {
        self.count(Outcome::DoesNotFit) == self.trials()
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.metrics.get(&metric).map(|estimate| estimate.value)
    }
}
