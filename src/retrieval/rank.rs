//! Fuses the two retrievers over the parts of a query.

use anyhow::Result;

use super::Index;
use super::query::Query;
use crate::chat::Message;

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
        Self::Weighted(0.75)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RankOptions {
    /// The most candidates in each list.
    pub k: usize,
    pub fusion: Fusion,
}

impl Default for RankOptions {
    fn default() -> Self {
        Self { k: 10, fusion: Fusion::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// A position in the catalog.
    pub tool: usize,
    pub score: f32,
    /// The cosine with the query.
    pub dense: f32,
    /// BM25, from 0 to 1.
    pub lexical: f32,
}

/// One of several requests in a message, ranked by itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Clause {
    pub text: String,
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Best first. Ties go to the tool that comes first in the catalog.
    pub candidates: Vec<Candidate>,
    /// In the order spoken. Empty unless the last user message holds several requests.
    pub clauses: Vec<Clause>,
}

impl Index {
    /// Ranks the catalog for the next step of a conversation.
    pub fn rank(&self, messages: &[Message], options: &RankOptions) -> Result<Ranking> {
        let query = Query::of(messages);
        let texts: Vec<&str> = [&query.request]
            .into_iter()
            .chain(&query.clauses)
            .chain(&query.context)
            .map(String::as_str)
            .collect();
        let vectors = self.embedder.embed_queries(&texts)?;
        let mut lists =
            texts.iter().zip(&vectors).map(|(text, vector)| self.score(text, vector, options.fusion));
        let mut all = lists.next().unwrap_or_default();
        let clauses = (query.clauses.iter().zip(lists.by_ref()))
            .map(|(text, list)| Clause { text: text.clone(), candidates: best(list, options.k) })
            .collect();
        for (candidate, earlier) in all.iter_mut().zip(lists.next().unwrap_or_default()) {
            candidate.score = 0.7 * candidate.score + 0.3 * earlier.score;
        }
        Ok(Ranking { candidates: best(all, options.k), clauses })
    }

    /// Every tool, in the catalog's order.
    fn score(&self, text: &str, vector: &[f32], fusion: Fusion) -> Vec<Candidate> {
        let dense = self.dense_scores(vector);
        let mut lexical = self.bm25.scores(text);
        let top = lexical.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        lexical.iter_mut().for_each(|score| *score /= top);
        let scores = fuse(&dense, &lexical, fusion).into_iter().enumerate();
        scores
            .map(|(tool, score)| Candidate { tool, score, dense: dense[tool], lexical: lexical[tool] })
            .collect()
    }
}

fn fuse(dense: &[f32], lexical: &[f32], fusion: Fusion) -> Vec<f32> {
    let sum = |a: &[f32], b: &[f32], weight: f32| {
        a.iter().zip(b).map(|(a, b)| weight * a + (1.0 - weight) * b).collect()
    };
    match fusion {
        Fusion::Weighted(weight) => sum(dense, lexical, weight),
        Fusion::Rank => sum(&reciprocal_ranks(dense), &reciprocal_ranks(lexical), 0.5),
        Fusion::Dense => dense.to_vec(),
        Fusion::Lexical => lexical.to_vec(),
    }
}

/// Scaled so that first place is 1. A tool that did not match has no rank.
fn reciprocal_ranks(scores: &[f32]) -> Vec<f32> {
    let mut order: Vec<usize> = (0..scores.len()).filter(|&tool| scores[tool] != 0.0).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut ranks = vec![0.0; scores.len()];
    for (rank, tool) in order.into_iter().enumerate() {
        ranks[tool] = (RANK_OFFSET + 1.0) / (RANK_OFFSET + 1.0 + rank as f32);
    }
    ranks
}

fn best(mut candidates: Vec<Candidate>, k: usize) -> Vec<Candidate> {
    let order = |a: &Candidate, b: &Candidate| b.score.total_cmp(&a.score).then(a.tool.cmp(&b.tool));
    if k < candidates.len() {
        candidates.select_nth_unstable_by(k, order);
        candidates.truncate(k);
        candidates.shrink_to_fit();
    }
    candidates.sort_unstable_by(order);
    candidates
}
