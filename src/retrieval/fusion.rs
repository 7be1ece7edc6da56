//! Makes one score of the dense and the lexical one.

/// Reciprocal rank fusion's constant (Cormack, Clarke and Büttcher, 2009).
const RANK_OFFSET: f32 = 60.0;

/// How the dense and lexical scores become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fusion {
    /// A weighted sum, with this weight (0 to 1) on the dense score.
    Weighted(f32),
    /// Reciprocal rank fusion.
    Rank,
    Dense,
    Lexical,
}

impl Default for Fusion {
    fn default() -> Self {
        Self::Weighted(0.65)
    }
}

/// How well one text matches each tool, in the catalog's order.
pub(super) struct Scores {
    pub dense: Vec<f32>,
    pub lexical: Vec<f32>,
}

impl Scores {
    pub fn fused(&self, fusion: Fusion) -> Vec<f32> {
        match fusion {
            Fusion::Weighted(weight) => blend(&self.dense, &self.lexical, weight),
            Fusion::Rank => blend(&reciprocal_ranks(&self.dense), &reciprocal_ranks(&self.lexical), 0.5),
            Fusion::Dense => self.dense.clone(),
            Fusion::Lexical => self.lexical.clone(),
        }
    }
}

/// `weight` of `a`, and the rest of `b`.
pub(super) fn blend(a: &[f32], b: &[f32], weight: f32) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| weight * a + (1.0 - weight) * b).collect()
}

/// The first tool with the highest score, and that score.
pub(super) fn winner(scores: &[f32]) -> (usize, f32) {
    let better =
        |best: (usize, f32), (tool, &score): (usize, &f32)| if score > best.1 { (tool, score) } else { best };
    scores.iter().enumerate().fold((0, f32::MIN), better)
}

/// The `k` tools with the highest scores, best first, and in the catalog's order on a tie.
pub(super) fn best(scores: &[f32], k: usize) -> Vec<usize> {
    let order = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
    let mut tools: Vec<usize> = (0..scores.len()).collect();
    if k < tools.len() {
        tools.select_nth_unstable_by(k, order);
        tools.truncate(k);
    }
    tools.sort_unstable_by(order);
    tools
}

/// Scaled so that first place is 1. A tool that did not match has no rank.
fn reciprocal_ranks(scores: &[f32]) -> Vec<f32> {
    let mut ranks = vec![0.0; scores.len()];
    for (rank, tool) in best(scores, scores.len()).into_iter().filter(|&tool| scores[tool] != 0.0).enumerate()
    {
        ranks[tool] = (RANK_OFFSET + 1.0) / (RANK_OFFSET + 1.0 + rank as f32);
    }
    ranks
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn selection_agrees_with_a_stable_sort(levels in prop::collection::vec(-3i8..4, 1..60), k in 0usize..70) {
            let scores: Vec<f32> = levels.iter().copied().map(f32::from).collect();
            let mut sorted: Vec<usize> = (0..levels.len()).collect();
            sorted.sort_by_key(|&tool| -levels[tool]);
            prop_assert_eq!(winner(&scores).0, sorted[0]);
            sorted.truncate(k);
            prop_assert_eq!(best(&scores, k), sorted);
        }
    }
}
