//! Ranks tools for a conversation: by the request, by each of its pieces, and by the turns around it.

use anyhow::Result;

use super::Index;
use super::clauses::requests;
use super::fusion::{Fusion, Scores, best, blend, winner};
use super::pieces::{Opening, Piece, pieces, standalone};
use super::query::Query;
use crate::chat::Message;

/// How fast a piece's support falls behind its winner. Steeply, so that the winners of all pieces come
/// before the near neighbours of any one.
const PIECE_FALLOFF: f32 = 3.0;
/// The context's weight beside the request's 1, for a request that matches no tool, and for one that does.
const CONTEXT_WEIGHTS: (f32, f32) = (0.8, 0.1);
/// The best scores of those two kinds of request.
const REQUEST_SCORES: (f32, f32) = (0.1, 0.45);
/// A reply to the assistant's question gives values, and the goal lies in the turns before it.
const REPLY_WEIGHT: f32 = 0.6;
/// Once a tool has used those values, the goal is all that remains.
const SPENT_REPLY_WEIGHT: f32 = 4.0;
/// Tools called lately stay among the candidates, right behind this many.
const PLACES_BEFORE_CALLED: usize = 3;
const MAX_CALLED_KEPT: usize = 3;
/// A piece brings this many tools at most, which score at least this, and this close to its best.
const TOOLS_PER_STEP: usize = 3;
const MIN_STEP_SCORE: f32 = 0.28;
const MAX_STEP_GAP: f32 = 0.1;
/// Enough to settle an order, too little to look like a lead.
const NUDGE: f32 = 1e-3;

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
    /// At most about 1. It also reflects earlier turns and the parts of the request.
    pub score: f32,
    /// The cosine with the request, scaled so that unrelated texts score 0 under any model.
    pub dense: f32,
    /// BM25 of the request, from 0 to 1.
    pub lexical: f32,
}

/// One of several requests in a message, ranked by itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Clause {
    /// In the user's own words.
    pub text: String,
    /// A call since the user's message has answered it.
    pub is_served: bool,
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranking {
    /// Best first. Ties go to the tool that comes first in the catalog.
    pub candidates: Vec<Candidate>,
    /// In the order spoken. Empty unless the last user message holds several requests.
    pub clauses: Vec<Clause>,
    /// The best tools of each piece of that message that might be a step, in the order spoken. Unlike the
    /// clauses, pieces may be for the same tool or its twin.
    pub steps: Vec<Vec<usize>>,
}

impl Index {
    /// Ranks the catalog for the next step of a conversation.
    #[cfg(test)]
    pub fn rank(&self, messages: &[Message], options: &RankOptions) -> Result<Ranking> {
        self.rank_with(messages, options, &|_, _| {})
    }

    /// The same, with `adjust` changing the tools' scores for the request, and for each of its clauses.
    pub fn rank_with(
        &self,
        messages: &[Message],
        options: &RankOptions,
        adjust: &dyn Fn(&str, &mut [f32]),
    ) -> Result<Ranking> {
        if self.catalog().is_empty() {
            return Ok(Ranking::default());
        }
        let query = Query::of(messages, self.catalog());
        let pieces = pieces(&query.request, &self.verbs);
        let mut texts = vec![query.request.as_str()];
        texts.extend(pieces.iter().map(|piece| standalone(&query.request[piece.span.clone()])));
        texts.extend((!query.context.is_empty()).then_some(query.context.as_str()));
        let all = self.scores(&texts)?;
        let (whole, by_piece) = (&all[0], &all[1..=pieces.len()]);
        let ranker = Ranker { query: &query, context: all.get(1 + pieces.len()), options };

        // The thresholds that tell a request are on the default scale, whichever fusion orders the tools.
        let usual: Vec<_> = by_piece.iter().map(|scores| scores.fused(Fusion::default())).collect();
        let requests = requests(&pieces, &usual);
        let request_scores: Vec<_> = requests.iter().map(|request| &usual[request.piece][..]).collect();
        let served = served(&query.called_since, &request_scores);
        let steps = steps(&pieces, by_piece, options.fusion);
        let mut clauses = Vec::new();
        let mut clause_winners = Vec::new();
        for (request, is_served) in requests.into_iter().zip(served) {
            let own = &by_piece[request.piece];
            let mut scores = ranker.in_context(own.fused(options.fusion), own);
            let searched = standalone(&query.request[request.span.clone()]);
            self.favour_readers(searched, &mut scores);
            adjust(searched, &mut scores);
            let text = standalone(query.own_words(request.span)).to_owned();
            clause_winners.push((winner(&scores).0, is_served));
            clauses.push(Clause { text, is_served, candidates: ranker.candidates(&scores, own) });
        }
        let mut scores = ranker.in_context(ranker.with_pieces(whole, by_piece), whole);
        if pieces.is_empty() {
            self.favour_readers(&query.request, &mut scores);
        }
        adjust(&query.request, &mut scores);
        ranker.promote(&mut scores, &clause_winners);
        Ok(Ranking { candidates: ranker.candidates(&scores, whole), clauses, steps })
    }
}

struct Ranker<'a> {
    query: &'a Query<'a>,
    context: Option<&'a Scores>,
    options: &'a RankOptions,
}

impl Ranker<'_> {
    /// Lifts the tools that one piece asks for. The whole request's winner stays first.
    fn with_pieces(&self, whole: &Scores, pieces: &[Scores]) -> Vec<f32> {
        let plain = whole.fused(self.options.fusion);
        let mut scores = plain.clone();
        for piece in pieces {
            let piece = piece.fused(self.options.fusion);
            let (_, top) = winner(&piece);
            for ((score, plain), own) in scores.iter_mut().zip(&plain).zip(piece) {
                *score = score.max(plain.midpoint(own - PIECE_FALLOFF * (top - own)));
            }
        }
        lift(&mut scores, &[winner(&plain).0], 0);
        scores
    }

    /// The less a text says by itself, the more the turns around it count.
    fn in_context(&self, scores: Vec<f32>, own: &Scores) -> Vec<f32> {
        let Some(context) = self.context else { return scores };
        let (_, top) = winner(&own.fused(Fusion::default()));
        let clarity = ((top - REQUEST_SCORES.0) / (REQUEST_SCORES.1 - REQUEST_SCORES.0)).clamp(0.0, 1.0);
        let least = match (self.query.is_reply, self.query.is_spent) {
            (true, true) => SPENT_REPLY_WEIGHT,
            (true, false) => REPLY_WEIGHT,
            (false, _) => 0.0,
        };
        let weight = least.max(CONTEXT_WEIGHTS.0 + clarity * (CONTEXT_WEIGHTS.1 - CONTEXT_WEIGHTS.0));
        blend(&scores, &context.fused(self.options.fusion), 1.0 / (1.0 + weight))
    }

    /// Keeps the tools called lately in reach, and puts each clause's winner in front: the next one first.
    fn promote(&self, scores: &mut [f32], clause_winners: &[(usize, bool)]) {
        let called = self.query.called_since.iter().rev().chain(&self.query.called_before);
        lift(scores, &called.copied().take(MAX_CALLED_KEPT).collect::<Vec<_>>(), PLACES_BEFORE_CALLED);
        lift(scores, &clause_winners.iter().map(|&(tool, _)| tool).collect::<Vec<_>>(), 0);
        if let Some(&(next, _)) = clause_winners.iter().find(|(_, is_served)| !is_served)
            && !self.query.called_since.is_empty()
        {
            lift(scores, &[next], 0);
        }
    }

    fn candidates(&self, scores: &[f32], own: &Scores) -> Vec<Candidate> {
        let Scores { dense, lexical } = own;
        let candidate =
            |tool| Candidate { tool, score: scores[tool], dense: dense[tool], lexical: lexical[tool] };
        best(scores, self.options.k).into_iter().map(candidate).collect()
    }
}

fn steps(pieces: &[Piece], scores: &[Scores], fusion: Fusion) -> Vec<Vec<usize>> {
    let leaders = |scores: &Scores| {
        let scores = scores.fused(fusion);
        let (_, top) = winner(&scores);
        let is_close = |&tool: &usize| scores[tool] >= MIN_STEP_SCORE.max(top - MAX_STEP_GAP);
        best(&scores, TOOLS_PER_STEP).into_iter().filter(is_close).collect::<Vec<_>>()
    };
    let requests = pieces.iter().zip(scores).filter(|(piece, _)| piece.opening != Opening::Detail);
    requests.map(|(_, scores)| leaders(scores)).filter(|tools| !tools.is_empty()).collect()
}

/// Raises each of `tools` until at most `behind` of the others are ahead of it.
fn lift(scores: &mut [f32], tools: &[usize], behind: usize) {
    if tools.is_empty() {
        return;
    }
    let leaders = best(scores, behind + tools.len() + 1);
    let Some(rival) = leaders.into_iter().filter(|tool| !tools.contains(tool)).nth(behind) else { return };
    for &tool in tools {
        if scores[tool] < scores[rival] || scores[tool] == scores[rival] && tool > rival {
            scores[tool] = scores[rival] + NUDGE;
        }
    }
}

/// Which clauses have had their call. A call answers the open clause whose best tool it comes nearest to.
fn served(called: &[usize], clauses: &[&[f32]]) -> Vec<bool> {
    let mut served = vec![false; clauses.len()];
    for (position, &tool) in called.iter().enumerate() {
        let nearness: Vec<f32> = clauses.iter().map(|scores| scores[tool] - winner(scores).1).collect();
        // The same tool again is a retry or a second value, not the answer to another clause.
        if let Some(clause) = best(&nearness, clauses.len()).into_iter().find(|&clause| !served[clause])
            && !called[..position].contains(&tool)
        {
            served[clause] = true;
        }
    }
    served
}
