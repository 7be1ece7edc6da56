//! What a run recommends. Every comparison pairs the same cases, and a part without evidence is absent.

use std::collections::BTreeMap;

use serde::Serialize;

use super::figures::{Cell, Metric, shares};
use super::ranking::{Measure, Ranked, by_method};
use super::stats::{self, SIGNIFICANCE, sign_test};
use super::store::Settings;
use super::trial::{Arm, Outcome, Sweep, Trial, Variant};

/// With fewer cases than this, only a collapse is significant.
pub const FEW_CASES: usize = 30;
const BUDGET_STEP: usize = 50;
const WEIGHT_CUTOFF: usize = 5;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub largest_list: Option<LargestList>,
    pub menu: Option<MenuAdvice>,
    pub fusion: Option<FusionAdvice>,
    pub against_full: Vec<Comparison>,
}

/// The largest full list up to which no size is significantly less accurate than the smallest.
#[derive(Debug, Serialize)]
pub struct LargestList {
    pub size: usize,
    pub cases: usize,
    pub right_tool: f64,
    pub smallest_size: usize,
    pub smallest_right_tool: f64,
    /// The next size, and its right tool rate unless it does not fit.
    pub next_size: Option<usize>,
    pub next_right_tool: Option<f64>,
}

/// The shortest menu within one standard error of the most accurate, and a budget that holds it.
#[derive(Debug, PartialEq, Serialize)]
pub struct MenuAdvice {
    pub top_k: usize,
    pub budget: usize,
}

/// The weight in use, unless the one with the best nDCG@5 is significantly better.
#[derive(Debug, Serialize)]
pub struct FusionAdvice {
    pub dense_weight: f32,
    pub changed: bool,
    pub ndcg: f64,
}

/// The first short strategy against the full list at one size.
#[derive(Debug, Serialize)]
pub struct Comparison {
    pub strategy: Arm,
    pub size: usize,
    /// The full list's median latency over the strategy's.
    pub speed_up: f64,
    /// The strategy's right tool rate less the full list's.
    pub right_tool_gain: f64,
    pub significant: bool,
}

impl Advice {
    pub fn of(trials: &[&Trial], cells: &[Cell], rankings: &[Ranked], settings: &Settings) -> Self {
        let sweep = |sweep, strategy| -> Vec<&Cell> {
            let is_wanted = |cell: &&Cell| (cell.variant.sweep, cell.variant.strategy) == (sweep, strategy);
            cells.iter().filter(|cell| cell.tag.is_none()).filter(is_wanted).collect()
        };
        let full = sweep(Sweep::Size, Arm::Full);
        let short = settings.design.strategies.iter().filter(|&&strategy| strategy < Arm::Full).take(1);
        let short = short.flat_map(|&strategy| sweep(Sweep::Size, strategy));
        Self {
            largest_list: largest_list(trials, &full),
            menu: menu(&sweep(Sweep::TopK, Arm::Menu)),
            fusion: settings.dense_weight.and_then(|weight| fusion(rankings, weight)),
            against_full: short
                .filter_map(|short| compare(trials, short, full.iter().find(|full| full.size == short.size)?))
                .collect(),
        }
    }

    pub fn sentences(&self) -> Vec<String> {
        let menu = self.menu.as_ref().map(|MenuAdvice { top_k, budget }| {
            format!("Use --budget {budget}. It holds a menu of {top_k}, the shortest that came within one standard error of the best.")
        });
        let fusion = self.fusion.as_ref().map(|FusionAdvice { dense_weight, changed, ndcg }| match changed {
            true => format!("Use --dense-weight {dense_weight}: it ranks significantly better than the present one (nDCG@5 {ndcg:.2})."),
            false => format!("Keep --dense-weight {dense_weight} (nDCG@5 {ndcg:.2}): no other weight ranks significantly better."),
        });
        let list = self.largest_list.as_ref().map(LargestList::sentence);
        let comparison = self.against_full.last().map(Comparison::sentence);
        [list, comparison, self.full_wins(), menu, fusion].into_iter().flatten().collect()
    }

    fn full_wins(&self) -> Option<String> {
        let strategy = self.against_full.first()?.strategy;
        let sizes = |wins: fn(&Comparison) -> bool| {
            let sizes: Vec<_> =
                self.against_full.iter().filter(|one| wins(one)).map(|one| one.size.to_string()).collect();
            if sizes.is_empty() { "no size".into() } else { format!("{} tools", sizes.join(", ")) }
        };
        Some(format!(
            "Against {strategy}, the warm full list is quicker at {}, and more often right at {} (significantly at {}).",
            sizes(|one| one.speed_up < 1.0),
            sizes(|one| one.right_tool_gain < 0.0),
            sizes(|one| one.right_tool_gain < 0.0 && one.significant),
        ))
    }
}

impl LargestList {
    fn sentence(&self) -> String {
        let Self { size, smallest_size, cases, .. } = self;
        let (now, first) = (100.0 * self.right_tool, 100.0 * self.smallest_right_tool);
        let from = if size == smallest_size {
            String::new()
        } else {
            format!(", from {first:.0}% at {smallest_size}")
        };
        let next = match (self.next_size, self.next_right_tool) {
            (Some(next), Some(rate)) => format!(" At {next} it falls to {:.0}%.", 100.0 * rate),
            (Some(next), None) => format!(" A list of {next} does not fit."),
            (None, _) => String::new(),
        };
        let doubt = if *cases < FEW_CASES {
            format!(" With only {cases} cases, even a large loss may not be significant.")
        } else {
            String::new()
        };
        format!(
            "The largest full list without a significant loss has {size} tools (right tool {now:.0}%{from}).{next}{doubt}"
        )
    }
}

impl Comparison {
    fn sentence(&self) -> String {
        let Self { strategy, size, speed_up, .. } = self;
        let (points, not) = (100.0 * self.right_tool_gain, if self.significant { "" } else { "not " });
        format!(
            "At {size} tools, {strategy} runs at {speed_up:.1} times the speed of the warm full list, and its right tool rate differs by {points:+.0} points ({not}significant)."
        )
    }
}

/// For each case in both cells, by how much the first was more often right.
fn leads(trials: &[&Trial], first: &Cell, second: &Cell) -> Vec<f64> {
    let right = |variant: Variant, size| {
        shares(trials, |trial| {
            trial.right_tool.filter(|_| (trial.slot.variant, trial.slot.size) == (variant, size))
        })
    };
    let (first, second) = (right(first.variant, first.size), right(second.variant, second.size));
    first.iter().filter_map(|(case, share)| Some(share - second.get(case)?)).collect()
}

fn largest_list(trials: &[&Trial], full: &[&Cell]) -> Option<LargestList> {
    let smallest = full.first().filter(|_| full.len() > 1)?;
    let fits = |cell: &Cell| cell.count(Outcome::DoesNotFit) == 0;
    let holds = |cell: &&&Cell| fits(cell) && sign_test(leads(trials, smallest, cell)) >= SIGNIFICANCE;
    let held = full.iter().take_while(holds).count();
    let (largest, next) = (full[held.checked_sub(1)?], full.get(held));
    Some(LargestList {
        size: largest.size,
        cases: largest.cases,
        right_tool: largest.value(Metric::RightTool)?,
        smallest_size: smallest.size,
        smallest_right_tool: smallest.value(Metric::RightTool)?,
        next_size: next.map(|next| next.size),
        next_right_tool: next.filter(|next| fits(next)).and_then(|next| next.value(Metric::RightTool)),
    })
}

fn menu(menus: &[&Cell]) -> Option<MenuAdvice> {
    let rate = |cell: &Cell| cell.value(Metric::RightTool).unwrap_or(0.0);
    let best = menus.iter().map(|cell| rate(cell)).reduce(f64::max)?;
    let error = (best * (1.0 - best) / menus[0].cases as f64).sqrt();
    let chosen = menus.iter().find(|cell| rate(cell) >= best - error)?;
    let budget = (chosen.value(Metric::MenuTokensP95)?.ceil() as usize).next_multiple_of(BUDGET_STEP);
    Some(MenuAdvice { top_k: chosen.variant.top_k?, budget })
}

fn fusion(rankings: &[Ranked], present: f32) -> Option<FusionAdvice> {
    let scored = by_method(rankings).into_iter().filter_map(|(method, ranked)| {
        let scores: BTreeMap<_, _> =
            ranked.iter().map(|&one| (&one.case, one.score(Measure::Ndcg, WEIGHT_CUTOFF))).collect();
        Some((method.dense_weight()?, stats::mean(&scores.values().copied().collect::<Vec<_>>())?, scores))
    });
    let scored: Vec<_> = scored.collect();
    let now = scored.iter().rfind(|(weight, ..)| *weight == present)?;
    let best = scored.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let gains = best.2.iter().filter_map(|(case, score)| Some(score - now.2.get(case)?));
    // The best of several is likelier to lead by luck (Bonferroni's correction).
    let changed = sign_test(gains) * ((scored.len() - 1) as f64) < SIGNIFICANCE && best.0 != present;
    let &(dense_weight, ndcg, _) = if changed { best } else { now };
    Some(FusionAdvice { dense_weight, changed, ndcg })
}

fn compare(trials: &[&Trial], short: &Cell, full: &Cell) -> Option<Comparison> {
    let leads = leads(trials, short, full);
    Some(Comparison {
        strategy: short.variant.strategy,
        size: short.size,
        speed_up: full.value(Metric::LatencyP50Ms)? / short.value(Metric::LatencyP50Ms)?,
        right_tool_gain: stats::mean(&leads)?,
        significant: stats::two_sided_sign_test(&leads) < SIGNIFICANCE,
    })
}

#[cfg(test)]
mod tests {
    use super::super::ranking::Method;
    use super::super::store::Results;
    use super::super::summary::Summary;
    use super::*;

    /// Each row is a strategy, a size, a menu size, and how many of 40 cases are right.
    fn advice(rows: &[(Arm, usize, Option<usize>, usize)]) -> Advice {
        let mut run = Results::default();
        run.header.settings.models.insert("m".into(), String::new());
        run.header.settings.design.strategies = vec![Arm::Full, Arm::Auto];
        for &(strategy, size, top_k, right) in rows {
            for case in 0..40 {
                let mut trial = Trial::sample(strategy, size, case, case < right);
                if let (Some(k), Some(record)) = (top_k, &mut trial.record) {
                    (trial.slot.variant, record.menu_tokens) =
                        (Variant { sweep: Sweep::TopK, strategy, top_k }, 90 * k);
                }
                run.trials.push(trial);
            }
        }
        Summary::of_runs(&[run]).remove(0).recommendation
    }

    #[test]
    fn the_largest_list_is_the_one_before_the_first_significant_loss() {
        let sizes = [(5, 36), (10, 37), (25, 33), (50, 25), (100, 36)];
        let list = advice(&sizes.map(|(size, right)| (Arm::Full, size, None, right))).largest_list.unwrap();
        assert_eq!((list.size, list.next_size, list.next_right_tool), (25, Some(50), Some(0.625)));
    }

    #[test]
    fn the_budget_holds_the_shortest_menu_that_is_about_as_good_as_the_best() {
        let menus = [(1, 20), (3, 31), (5, 32)].map(|(k, right)| (Arm::Menu, 70, Some(k), right));
        assert_eq!(advice(&menus).menu, Some(MenuAdvice { top_k: 3, budget: 300 }));
    }

    #[test]
    fn the_sizes_at_which_the_full_list_wins_are_named() {
        let both = |(size, full)| [(Arm::Full, size, None, full), (Arm::Auto, size, None, 30)];
        let wins = advice([(5, 38), (10, 31), (50, 9)].map(both).as_flattened()).full_wins().unwrap();
        assert!(wins.ends_with("more often right at 5, 10 tools (significantly at 5 tools)."), "{wins}");
    }

    #[test]
    fn the_weight_changes_only_for_a_significant_gain() {
        let weight = |misses: usize| {
            let ranked = |method, case: usize, found: bool| Ranked {
                method,
                case: case.to_string(),
                tag: None,
                expected: vec!["a".into()],
                ranking: vec![if found { "a" } else { "b" }.into()],
                latency_ms: 0.0,
            };
            let both = |case| {
                [ranked(Method::Weighted(0.75), case, case >= misses), ranked(Method::Bm25, case, true)]
            };
            fusion(&(0..20).flat_map(both).collect::<Vec<_>>(), 0.75).unwrap().dense_weight
        };
        assert_eq!([weight(2), weight(8)], [0.75, 0.0]);
    }
}
