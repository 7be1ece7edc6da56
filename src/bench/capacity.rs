//! How many tools each strategy takes within the user's limits, and which limit stops it there.

use std::collections::BTreeSet;

use serde::Serialize;

use super::figures::{Cell, Metric};
use super::limits::Limits;
use super::stats::{Estimate, ROUNDING};
use super::trial::{Arm, Sweep, group};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    /// Every prompt must fit.
    Context,
    MaxP95Ms,
    MaxJoules,
    MinRight,
}

/// One figure against its limit.
#[derive(Debug, Serialize)]
pub struct Check {
    pub limit: Limit,
    pub allowed: f64,
    #[serde(flatten)]
    pub measured: Estimate,
}

#[derive(Debug, Serialize)]
pub struct Capacity {
    pub strategy: Arm,
    /// The largest catalog whose figures meet every limit.
    pub size: Option<usize>,
    /// The largest whose whole intervals meet them, and the largest whose intervals do not rule it out.
    pub low: Option<usize>,
    pub high: Option<usize>,
    /// The catalog after `size`. Absent if `size` is the largest that was measured.
    pub next_size: Option<usize>,
    /// The limits that `next_size` misses.
    pub binding: Vec<Check>,
    /// Catalogs under `size` that missed a limit, which is usually noise.
    pub smaller_misses: Vec<usize>,
    /// Limits without a figure, such as joules without a sensor. They leave `low` absent.
    pub unmeasured: BTreeSet<Limit>,
}

impl Check {
    fn allows(&self, value: f64) -> bool {
        match self.limit {
            Limit::MinRight => value >= self.allowed - ROUNDING,
            _ => value <= self.allowed + ROUNDING,
        }
    }

    fn is_met(&self) -> bool {
        self.allows(self.measured.value)
    }

    /// Whether each end of the interval meets the limit. An end that is absent could lie anywhere.
    fn ends(&self) -> [Option<bool>; 2] {
        [self.measured.low, self.measured.high].map(|end| end.map(|end| self.allows(end)))
    }

    fn is_surely_met(&self) -> bool {
        self.ends() == [Some(true); 2]
    }

    fn may_be_met(&self) -> bool {
        self.ends()[usize::from(self.limit == Limit::MinRight)] != Some(false)
    }

    fn phrase(&self) -> String {
        let (value, allowed) = (self.measured.value, self.allowed);
        let percent = 100.0 * value;
        match self.limit {
            Limit::Context => format!("the context ({percent:.0}% of prompts do not fit)"),
            Limit::MaxP95Ms => format!("latency (p95 {value:.0} ms against {allowed})"),
            Limit::MaxJoules => format!("energy ({value:.2} J against {allowed})"),
            Limit::MinRight => format!("accuracy ({percent:.1}% right against {:.1}%)", 100.0 * allowed),
        }
    }
}

/// The checks of one catalog size, and the limits that it has no figure for.
fn checks(cell: &Cell, limits: &Limits) -> (Vec<Check>, Vec<Limit>) {
    let misfits = cell.misfit_share();
    let fit = Estimate { value: misfits, low: Some(misfits), high: Some(misfits), n: cell.cases };
    let (mut checks, mut unmeasured) =
        (vec![Check { limit: Limit::Context, allowed: 0.0, measured: fit }], Vec::new());
    let figure = |metric| cell.metrics.get(&metric).copied();
    for (limit, allowed, measured) in [
        (Limit::MaxP95Ms, limits.max_p95_ms, figure(Metric::LatencyP95Ms)),
        (Limit::MaxJoules, limits.max_joules, figure(Metric::Joules)),
        (Limit::MinRight, limits.min_right, figure(Metric::RightCall).or(figure(Metric::RightTool))),
    ] {
        match (allowed, measured) {
            (Some(allowed), Some(measured)) => checks.push(Check { limit, allowed, measured }),
            (Some(_), None) if !cell.never_fits() => unmeasured.push(limit),
            _ => {}
        }
    }
    (checks, unmeasured)
}

impl Capacity {
    /// One for each strategy that a user can choose, or none without limits. `cells` rise in size.
    pub fn of_each(cells: &[Cell], limits: &Limits) -> Vec<Self> {
        let strategy = |cell: &&Cell| {
            let is_whole = cell.variant.sweep == Sweep::Size && cell.tag.is_none();
            Some(cell.variant.strategy).filter(|&arm| limits.is_set() && is_whole && arm != Arm::Oracle)
        };
        group(cells, strategy).into_iter().map(|(arm, cells)| Self::of(arm, &cells, limits)).collect()
    }

    fn of(strategy: Arm, cells: &[&Cell], limits: &Limits) -> Self {
        let (checks, gaps): (Vec<_>, Vec<_>) = cells.iter().map(|cell| checks(cell, limits)).unzip();
        // A size without a figure passes only if the whole run lacks it, so a sensor that failed raises nothing.
        let fitting = || (0..cells.len()).filter(|&at| !cells[at].never_fits());
        let is_never_measured = |limit: &Limit| fitting().all(|at| gaps[at].contains(limit));
        let meets =
            |at: &usize| checks[*at].iter().all(Check::is_met) && gaps[*at].iter().all(is_never_measured);
        let is_sure = |at: &usize| gaps[*at].is_empty() && checks[*at].iter().all(Check::is_surely_met);
        let is_possible = |at: &usize| checks[*at].iter().all(Check::may_be_met);
        let (places, size_at) = (|| 0..cells.len(), |at: usize| cells[at].size);
        let largest = places().rfind(meets);
        let next = largest.map_or(0, |at| at + 1);
        Self {
            strategy,
            size: largest.map(size_at),
            low: places().rfind(|at| meets(at) && is_sure(at)).map(size_at),
            high: places().rfind(|at| meets(at) || is_possible(at)).map(size_at),
            next_size: cells.get(next).map(|cell| cell.size),
            smaller_misses: (0..next).filter(|at| !meets(at)).map(size_at).collect(),
            unmeasured: gaps.iter().flatten().copied().collect(),
            binding: checks.into_iter().nth(next).into_iter().flatten().filter(|one| !one.is_met()).collect(),
        }
    }

    pub fn sentence(&self) -> String {
        let (strategy, count) = (self.strategy, |size: Option<usize>| size.unwrap_or(0));
        let takes = self.size.map_or("no catalog that was measured".into(), |size| format!("{size} tools"));
        let binding: Vec<_> = self.binding.iter().map(Check::phrase).collect();
        let end = match self.next_size {
            None => "No limit binds, and no larger catalog was measured.".into(),
            Some(next) if binding.is_empty() => format!("At {next} tools a figure is missing."),
            Some(next) => format!("At {next} tools it is bound by {}.", binding.join(" and ")),
        };
        let (low, high) = (count(self.low), count(self.high));
        let mut sentence =
            format!("Within the limits, {strategy} takes {takes} (interval {low} to {high}). {end}");
        if !self.smaller_misses.is_empty() {
            let sizes: Vec<_> = self.smaller_misses.iter().map(usize::to_string).collect();
            sentence += &format!(" It also missed a limit at {} tools.", sizes.join(", "));
        }
        for limit in &self.unmeasured {
            sentence += match limit {
                Limit::MaxJoules => " No sensor gave the energy, so --max-joules is unchecked.",
                _ => " No request was answered, so --max-p95-ms is unchecked.",
            };
        }
        sentence
    }
}

#[cfg(test)]
mod tests {
    use super::super::trial::{Outcome, Share, Trial, Variant};
    use super::*;

    /// A request takes as many milliseconds as there are tools.
    fn cell(size: usize, cases: usize, right: usize, joules: Option<f64>) -> Cell {
        let block_share =
            joules.map(|joules| Share { joules, above_idle_joules: None, low_confidence: false });
        let trial = |case| Trial { block_share, ..Trial::sample(Arm::Full, size, case, case < right) };
        let trials: Vec<_> = (0..cases).map(trial).collect();
        Cell::of(Variant::new(Sweep::Size, Arm::Full), size, None, &trials.iter().collect::<Vec<_>>())
    }

    fn capacity(cells: &[Cell], ms: f64, joules: Option<f64>, right: f64) -> Capacity {
        let limits = Limits { max_p95_ms: Some(ms), max_joules: joules, min_right: Some(right) };
        Capacity::of_each(cells, &limits).remove(0)
    }

    fn binding(capacity: &Capacity) -> Vec<Limit> {
        capacity.binding.iter().map(|check| check.limit).collect()
    }

    #[test]
    fn each_limit_can_bind_and_the_interval_spans_the_sizes_in_doubt() {
        let cells = [(5, 98), (10, 84), (25, 77), (50, 40)]
            .map(|(size, right)| cell(size, 100, right, Some(size as f64 / 10.0)));
        for (ms, joules, right, sizes, bound) in [
            (99.0, 9.0, 0.8, [Some(5), Some(10), Some(25)], vec![Limit::MinRight]),
            (25.0, 9.0, 0.1, [Some(25); 3], vec![Limit::MaxP95Ms]),
            (20.0, 1.5, 0.1, [Some(10); 3], vec![Limit::MaxP95Ms, Limit::MaxJoules]),
            (99.0, 9.0, 0.1, [Some(50); 3], vec![]),
            (1.0, 9.0, 0.1, [None; 3], vec![Limit::MaxP95Ms]),
        ] {
            let found = capacity(&cells, ms, Some(joules), right);
            assert_eq!(([found.low, found.size, found.high], binding(&found)), (sizes, bound), "{found:?}");
        }
        assert!(Capacity::of_each(&cells, &Limits::default()).is_empty());
    }

    #[test]
    fn a_few_cases_or_a_missing_sensor_make_no_size_sure() {
        let few = capacity(&[cell(5, 6, 3, None), cell(10, 6, 6, None)], 99.0, None, 0.55);
        assert_eq!((few.low, few.size, few.smaller_misses), (None, Some(10), vec![5]));
        let blind = capacity(&[cell(5, 100, 100, None)], 99.0, Some(1.0), 0.5);
        assert_eq!((blind.low, blind.size), (None, Some(5)));
        assert!(blind.sentence().ends_with("--max-joules is unchecked."));
        let lost = capacity(&[cell(5, 100, 100, Some(0.5)), cell(10, 100, 100, None)], 99.0, Some(1.0), 0.5);
        assert_eq!((lost.size, lost.high), (Some(5), Some(10)));
    }

    #[test]
    fn a_list_that_does_not_fit_is_bound_by_the_context() {
        let sample = Trial::sample(Arm::Full, 9, 0, false);
        let misfit = Trial { outcome: Outcome::DoesNotFit, right_tool: None, record: None, ..sample };
        let cells = [cell(5, 9, 9, None), Cell::of(misfit.slot.variant, 9, None, &[&misfit])];
        let found = capacity(&cells, 99.0, None, 0.5);
        assert_eq!((found.size, found.high, binding(&found)), (Some(5), Some(5), vec![Limit::Context]));
        assert!(found.unmeasured.is_empty());
    }
}
