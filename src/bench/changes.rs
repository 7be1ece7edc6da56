//! What changed from one run to another, case by case.

use std::collections::BTreeMap;

use serde::Serialize;

use super::figures::Cell;
use super::stats::{self, Estimate, ROUNDING, SIGNIFICANCE};
use super::summary::Summary;
use super::trial::{Arm, Outcome, Sweep, Trial, group};
use crate::chat::Call;

/// A later run against the first, on the cases that both have.
#[derive(Serialize)]
pub struct Changes {
    pub before: Side,
    pub after: Side,
    pub cases: usize,
    pub right: Shift,
    /// Absent for results that were stored without harmful calls.
    pub harmful: Option<Shift>,
    /// Each is after over before.
    pub ratios: BTreeMap<Cost, Ratio>,
    pub broke: Vec<Changed>,
    pub mended: Vec<Changed>,
    /// Cases that were wrong already, and now get a harmful call.
    pub became_harmful: Vec<Changed>,
}

#[derive(Serialize)]
pub struct Side {
    pub run: String,
    pub strategy: Arm,
    pub size: usize,
}

/// A rate in both runs.
#[derive(Serialize)]
pub struct Shift {
    pub before: f64,
    pub after: f64,
    /// Of McNemar's exact test, two-sided.
    pub p: f64,
    pub exceeds_noise: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cost {
    Latency,
    Joules,
    EvaluatedTokens,
}

/// The geometric mean of the cases' own ratios.
#[derive(Serialize)]
pub struct Ratio {
    #[serde(flatten)]
    pub estimate: Estimate,
    pub exceeds_noise: bool,
}

#[derive(Serialize)]
pub struct Changed {
    pub case: String,
    pub request: String,
    pub calls_before: Vec<Call>,
    pub calls_after: Vec<Call>,
    pub outcome_before: Outcome,
    pub outcome_after: Outcome,
}

/// The repeats of one case.
type Repeats<'a> = Vec<&'a Trial>;
type Pair<'a> = [Repeats<'a>; 2];
type Measure = fn(&Trial) -> Option<f64>;

const RIGHT: Measure = |trial| Some(f64::from(trial.outcome == Outcome::Right));
const HARMFUL: Measure = |trial| trial.is_harmful().map(f64::from);
const COSTS: [(Cost, Measure); 3] = [
    (Cost::Latency, |trial| Some(trial.record.as_ref()?.latency_ms.total)),
    (Cost::Joules, |trial| Some(trial.block_share?.joules)),
    (Cost::EvaluatedTokens, |trial| Some(trial.record.as_ref()?.evaluated_tokens as f64)),
];

impl Changes {
    /// Each later run against the first, for each strategy and size that they share.
    pub fn of_runs(runs: &[Summary]) -> Vec<Self> {
        let mut runs = runs.iter().filter(|run| run.model.is_some());
        let Some(first) = runs.next() else { return Vec::new() };
        let against_first = |later: &Summary| -> Vec<_> {
            let cells = paired_cells(first, later).into_iter();
            cells.filter_map(|(before, after)| Self::of([(first, before), (later, after)])).collect()
        };
        runs.flat_map(against_first).collect()
    }

    fn of(sides: [(&Summary, &Cell); 2]) -> Option<Self> {
        let pairs = paired_cases(sides.map(|(run, cell)| cases(run, cell)));
        let [before, after] = sides.map(|(run, cell)| Side {
            run: run.label.clone(),
            strategy: cell.variant.strategy,
            size: cell.size,
        });
        let gain = |pair: &Pair, measure| means(pair, measure).map_or(0.0, |[before, after]| after - before);
        let listed = |holds: &dyn Fn(&Pair) -> bool| {
            pairs.iter().filter(|pair| holds(pair)).map(Changed::of).collect()
        };
        Some(Self {
            before,
            after,
            cases: pairs.len(),
            right: Shift::of(&pairs, RIGHT)?,
            harmful: Shift::of(&pairs, HARMFUL),
            ratios: COSTS
                .iter()
                .filter_map(|&(cost, measure)| Some((cost, Ratio::of(&pairs, measure)?)))
                .collect(),
            broke: listed(&|pair| gain(pair, RIGHT) < -ROUNDING),
            mended: listed(&|pair| gain(pair, RIGHT) > ROUNDING),
            became_harmful: listed(&|pair| {
                gain(pair, HARMFUL) > ROUNDING && gain(pair, RIGHT).abs() <= ROUNDING
            }),
        })
    }
}

/// Cells of one strategy and size go together. So do the largest catalogs, where a suite has grown or shrunk,
/// and failing all else the first strategies.
fn paired_cells<'a>(before: &'a Summary, after: &'a Summary) -> Vec<(&'a Cell, &'a Cell)> {
    let largest = |run: &Summary| run.sweep(Sweep::Size).map(|cell| cell.size).max();
    let partner = |cell: &'a Cell| {
        let alike = || before.sweep(Sweep::Size).filter(|other| other.variant == cell.variant);
        let is_largest = Some(cell.size) == largest(after);
        let other_largest = || alike().find(|other| is_largest && Some(other.size) == largest(before));
        Some((alike().find(|other| other.size == cell.size).or_else(other_largest)?, cell))
    };
    let pairs: Vec<_> = after.sweep(Sweep::Size).filter_map(partner).collect();
    if pairs.is_empty() { before.headline().zip(after.headline()).into_iter().collect() } else { pairs }
}

fn cases<'a>(run: &Summary<'a>, cell: &Cell) -> Vec<Repeats<'a>> {
    let is_in_cell = |trial: &Trial| (trial.slot.variant, trial.slot.size) == (cell.variant, cell.size);
    let cases = group(run.trials.iter().copied(), |&trial| is_in_cell(trial).then_some(&trial.slot.case));
    cases.into_values().collect()
}

/// Cases go together by their words, since a sheet's ids are line numbers, which move. Where several have the
/// same words, the id decides.
fn paired_cases(sides: [Vec<Repeats<'_>>; 2]) -> Vec<Pair<'_>> {
    let [mut before, after] = sides.map(|cases| group(cases, |repeats| Some(repeats[0].request.clone())));
    let mut pairs = Vec::new();
    for (request, later) in after {
        let mut earlier = before.remove(&request).unwrap_or_default();
        let is_unique = earlier.len() == 1 && later.len() == 1;
        for repeats in later {
            let same =
                earlier.iter().position(|other| is_unique || other[0].slot.case == repeats[0].slot.case);
            pairs.extend(same.map(|at| [earlier.swap_remove(at), repeats]));
        }
    }
    pairs
}

fn means(pair: &Pair, measure: Measure) -> Option<[f64; 2]> {
    let mean =
        |repeats: &Repeats| stats::mean(&repeats.iter().copied().filter_map(measure).collect::<Vec<_>>());
    Some([mean(&pair[0])?, mean(&pair[1])?])
}

impl Shift {
    fn of(pairs: &[Pair], measure: Measure) -> Option<Self> {
        let both: Vec<_> = pairs.iter().filter_map(|pair| means(pair, measure)).collect();
        let mean = |side: usize| stats::mean(&both.iter().map(|pair| pair[side]).collect::<Vec<_>>());
        let p = stats::two_sided_sign_test(
            &both.iter().map(|[before, after]| after - before).collect::<Vec<_>>(),
        );
        Some(Self { before: mean(0)?, after: mean(1)?, p, exceeds_noise: p < SIGNIFICANCE })
    }
}

impl Ratio {
    fn of(pairs: &[Pair], measure: Measure) -> Option<Self> {
        let both = pairs.iter().filter_map(|pair| means(pair, measure));
        let logs: Vec<_> =
            both.map(|[before, after]| (after / before).ln()).filter(|log| log.is_finite()).collect();
        let groups: Vec<_> = logs.iter().map(|&log| vec![log]).collect();
        let estimate = stats::bootstrap(&groups, stats::mean)?.map(f64::exp);
        let excludes_one = estimate.low.zip(estimate.high).is_some_and(|(low, high)| low > 1.0 || high < 1.0);
        // A bootstrap of a handful of cases is too sure of itself, and the sign test is not.
        Some(Self {
            estimate,
            exceeds_noise: excludes_one && stats::two_sided_sign_test(&logs) < SIGNIFICANCE,
        })
    }
}

impl Changed {
    /// Each side shows a repeat that went wrong, if it has one.
    fn of(pair: &Pair) -> Self {
        let [before, after] = pair.each_ref().map(|repeats| {
            repeats.iter().find(|trial| trial.outcome != Outcome::Right).unwrap_or(&repeats[0])
        });
        Self {
            case: after.slot.case.clone(),
            request: after.request.clone(),
            calls_before: before.calls.clone(),
            calls_after: after.calls.clone(),
            outcome_before: before.outcome,
            outcome_after: after.outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::super::store::Results;
    use super::*;

    /// A request takes as many milliseconds as there are tools. `first_id` shifts the ids under the same words.
    fn run(size: usize, cases: Range<usize>, wrong: Range<usize>, first_id: usize) -> Results {
        let mut run = Results::default();
        run.header.settings.models.insert("m".into(), String::new());
        let trial = |case| Trial {
            request: format!("request {case}"),
            ..Trial::sample(Arm::Auto, size, first_id + case, !wrong.contains(&case))
        };
        Results { trials: cases.map(trial).collect(), ..run }
    }

    fn changes(runs: &[Results]) -> Vec<Changes> {
        Changes::of_runs(&Summary::of_runs(runs))
    }

    #[test]
    fn cases_pair_by_their_words_across_catalogs_and_moved_lines() {
        let found = changes(&[run(50, 0..40, 0..3, 0), run(100, 1..45, 2..14, 7)]).remove(0);
        assert_eq!((found.cases, found.broke.len(), found.mended.len()), (39, 11, 1));
        assert_eq!((&*found.mended[0].request, &*found.mended[0].case), ("request 1", "8"));
        assert!((found.right.p - 26.0 / 4096.0).abs() < 1e-9 && found.right.exceeds_noise);
        let latency = &found.ratios[&Cost::Latency];
        assert!((latency.estimate.value - 2.0).abs() < 1e-9 && latency.exceeds_noise);
        assert!(!found.ratios.contains_key(&Cost::Joules));
    }

    #[test]
    fn a_small_difference_or_a_small_sample_is_noise() {
        let same = changes(&[run(50, 0..40, 0..3, 0), run(50, 0..40, 1..5, 0)]).remove(0);
        assert!(!same.right.exceeds_noise && !same.ratios[&Cost::Latency].exceeds_noise);
        let few = changes(&[run(50, 0..3, 0..0, 0), run(100, 0..3, 0..3, 0)]).remove(0);
        assert!(!few.right.exceeds_noise && !few.ratios[&Cost::Latency].exceeds_noise);
        assert!(changes(&[run(50, 0..3, 0..0, 0), run(50, 3..6, 0..0, 0)]).is_empty());
    }
}
