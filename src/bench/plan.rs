//! Which catalogs a run uses and which cases run on each. The same design always gives the same plan.
//!
//! Each catalog starts from its cases' own tools and grows by decoys, so a smaller one lies within
//! every larger one, and the same cases run at every size.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::suite::Suite;
use super::trial::{Arm, Sweep, Variant};

/// The needle test rotates the list, so that the wanted tool stands in each of this many parts of it.
pub const NEEDLE_POSITIONS: usize = 5;
/// At most this share of the smallest catalog is tools that the cases want, so that it has decoys too.
const TARGET_SHARE: f64 = 0.6;
const MIN_CATALOGS: usize = 2;

/// The order in which decoys join a catalog.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DecoyOrder {
    /// The tools most like the targets come first
    #[default]
    Nearest,
    /// Any tools
    Random,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Design {
    /// Rising, and none over the catalog's size.
    pub sizes: Vec<usize>,
    pub strategies: Vec<Arm>,
    /// The values of `top_k` that are swept on the largest catalog.
    pub menu_sizes: Vec<usize>,
    /// The most cases, over all catalogs.
    pub limit: usize,
    /// The most catalogs. Absent means as many as `limit` needs.
    pub catalogs: Option<usize>,
    pub decoy_order: DecoyOrder,
    pub repeats: usize,
    pub needle: bool,
    pub seed: u64,
}

/// One list of tools, and all that runs on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    pub catalog: usize,
    /// How many times the needle test has rotated the list.
    pub turn: usize,
    /// Positions in the suite's catalog, in the order listed.
    pub tools: Vec<usize>,
    pub cases: Vec<usize>,
    pub variants: Vec<Variant>,
}

impl Design {
    /// The stages in the order in which they run. `similarity` compares two of the suite's tools.
    pub fn stages(&self, suite: &Suite, similarity: impl Fn(usize, usize) -> f32) -> Vec<Stage> {
        let mut random = Rng::with_seed(self.seed);
        let (all, groups) = (suite.catalog.len(), self.groups(suite, &mut random));
        let (mut stages, mut whole) = (Vec::new(), None);
        for (catalog, cases) in groups.iter().enumerate() {
            let listed = shuffled(all, &mut random);
            let targets = cases.iter().flat_map(|&case| suite.cases[case].tools()).collect();
            let growth = self.growth(suite, &targets, &similarity, &mut random);
            for &size in &self.sizes {
                let members: BTreeSet<_> = growth.iter().take(size).collect();
                let tools =
                    listed.iter().filter(|tool| size == all || members.contains(tool)).copied().collect();
                let stage =
                    Stage { catalog, turn: 0, tools, cases: cases.clone(), variants: self.variants(size) };
                if size < all {
                    stages.push(stage);
                } else {
                    // At full size all catalogs are the same, so they share one stage and one long prefix.
                    whole.get_or_insert(Stage { cases: groups.concat(), ..stage });
                }
            }
        }
        stages.extend(whole);
        let needles: Vec<_> =
            stages.iter().filter(|_| self.needle).flat_map(|stage| stage.turned(suite)).collect();
        [stages, needles].concat()
    }

    fn variants(&self, size: usize) -> Vec<Variant> {
        let is_largest = self.sizes.last() == Some(&size);
        let strategies = self.strategies.iter().filter(|&&strategy| is_largest || strategy != Arm::Oracle);
        let menus = self.menu_sizes.iter().filter(|_| is_largest);
        (strategies.map(|&strategy| Variant::new(Sweep::Size, strategy)))
            .chain(menus.map(|&k| Variant { top_k: Some(k), ..Variant::new(Sweep::TopK, Arm::Menu) }))
            .collect()
    }

    /// Deals cases out to catalogs. Each gets the suite's share of cases that want no call.
    fn groups(&self, suite: &Suite, random: &mut Rng) -> Vec<Vec<usize>> {
        let mut order = shuffled(suite.cases.len(), random);
        let limit = self.limit.min(order.len());
        if self.sizes[0] == suite.catalog.len() {
            order.truncate(limit);
            return vec![order];
        }
        let most_targets = (self.sizes[0] as f64 * TARGET_SHARE).ceil() as usize;
        let (mut no_call, mut calling): (Vec<_>, Vec<_>) =
            order.into_iter().partition(|&case| suite.cases[case].expect.is_empty());
        let no_call_share = no_call.len() as f64 / suite.cases.len() as f64;
        let quota = limit.div_ceil(self.catalogs.unwrap_or(MIN_CATALOGS));
        let (mut groups, mut dealt, mut dealt_no_call) = (Vec::new(), 0, 0);
        while dealt < limit && self.catalogs.is_none_or(|most| groups.len() < most) {
            let (mut group, mut targets) = (Vec::new(), BTreeSet::new());
            while group.len() < quota.min(limit - dealt) {
                let no_call_is_due =
                    (dealt_no_call as f64 + 0.5) <= no_call_share * (dealt + group.len() + 1) as f64;
                let fits = |&case: &usize| suite.cases[case].tools().union(&targets).count() <= most_targets;
                if let Some(case) = no_call.pop_if(|_| no_call_is_due) {
                    dealt_no_call += 1;
                    group.push(case);
                } else if let Some(at) = calling.iter().position(fits) {
                    targets.extend(suite.cases[calling[at]].tools());
                    group.push(calling.remove(at));
                } else {
                    break;
                }
            }
            if group.is_empty() {
                break;
            }
            dealt += group.len();
            groups.push(group);
        }
        groups
    }

    /// The suite's tools in the order in which they join: targets, the suite's own, then padding.
    fn growth(
        &self,
        suite: &Suite,
        targets: &BTreeSet<usize>,
        similarity: impl Fn(usize, usize) -> f32,
        random: &mut Rng,
    ) -> Vec<usize> {
        let mut tools = shuffled(suite.catalog.len(), random);
        if self.decoy_order == DecoyOrder::Nearest && self.sizes[0] < tools.len() {
            // By rank, not by score, so that each target gets its neighbours in turn.
            let mut best_rank = vec![usize::MAX; tools.len()];
            for &target in targets {
                let others = tools.iter().filter(|tool| !targets.contains(tool));
                let mut near: Vec<_> = others.map(|&tool| (similarity(target, tool), tool)).collect();
                near.sort_by(|a, b| b.0.total_cmp(&a.0));
                for (rank, (_, tool)) in near.into_iter().enumerate() {
                    best_rank[tool] = best_rank[tool].min(rank);
                }
            }
            tools.sort_by_key(|&tool| best_rank[tool]);
        }
        tools.sort_by_key(|tool| (!targets.contains(tool), *tool >= suite.own_tools));
        tools
    }
}

impl Stage {
    /// The other rotations of the list, which together put every tool in every part of it.
    fn turned(&self, suite: &Suite) -> Vec<Self> {
        let cases: Vec<_> =
            self.cases.iter().copied().filter(|&case| suite.cases[case].tools().len() == 1).collect();
        let turns = NEEDLE_POSITIONS.min(self.tools.len());
        let turned = |turn| {
            let mut tools = self.tools.clone();
            tools.rotate_right(turn * self.tools.len() / turns);
            let variants = vec![Variant::new(Sweep::Needle, Arm::Full)];
            Self { catalog: self.catalog, turn, tools, cases: cases.clone(), variants }
        };
        (1..turns).filter(|_| !cases.is_empty()).map(turned).collect()
    }
}

pub fn shuffled(count: usize, random: &mut Rng) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    random.shuffle(&mut order);
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    fn design(seed: u64) -> Design {
        let (sizes, strategies) = (vec![5, 10, 25, 70], vec![Arm::Full]);
        Design { sizes, strategies, limit: 20, seed, ..Design::default() }
    }

    fn closeness(a: usize, b: usize) -> f32 {
        -(a.abs_diff(b) as f32)
    }

    #[test]
    fn catalogs_are_nested_and_hold_the_tools_of_the_same_cases_at_every_size() {
        let suite = Suite::example().unwrap();
        for seed in 0..50 {
            let stages = design(seed).stages(&suite, closeness);
            assert_eq!(stages, design(seed).stages(&suite, closeness));
            assert_ne!(stages, design(seed + 1).stages(&suite, closeness));
            let cases_at = |size| -> BTreeSet<_> {
                let of_size = stages.iter().filter(|stage| stage.tools.len() == size);
                of_size.flat_map(|stage| &stage.cases).collect()
            };
            assert_eq!(cases_at(5).len(), 20);
            assert!([10, 25, 70].into_iter().all(|size| cases_at(size) == cases_at(5)));
            assert_eq!(cases_at(5).iter().filter(|case| suite.cases[***case].expect.is_empty()).count(), 3);
            for stage in &stages {
                let mut wanted = stage.cases.iter().flat_map(|&case| suite.cases[case].tools());
                assert!(wanted.all(|tool| stage.tools.contains(&tool)));
            }
            for pair in stages.windows(2).filter(|pair| pair[0].catalog == pair[1].catalog) {
                assert!(pair[0].tools.iter().all(|tool| pair[1].tools.contains(tool)));
            }
        }
    }

    #[test]
    fn the_nearest_tools_join_first_and_padding_last() {
        let suite = Suite { own_tools: 32, ..Suite::example().unwrap() };
        let growth = design(0).growth(&suite, &[10, 30].into(), closeness, &mut Rng::with_seed(0));
        assert_eq!(BTreeSet::from_iter(growth[..6].to_vec()), [9, 10, 11, 29, 30, 31].into());
        assert!(growth[..32].iter().all(|&tool| tool < 32));
    }

    #[test]
    fn the_needle_takes_a_tool_through_every_fifth_of_the_list() {
        let design = Design { sizes: vec![70], needle: true, ..design(0) };
        let stages = design.stages(&Suite::example().unwrap(), closeness);
        let fifth = |stage: &Stage| stage.tools.iter().position(|&tool| tool == 3).unwrap() * 5 / 70;
        assert_eq!(stages.iter().map(fifth).collect::<BTreeSet<_>>(), (0..5).collect());
    }
}
