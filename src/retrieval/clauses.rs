//! Decides which pieces of a message are requests of their own.
//!
//! A false split can cause a call that nobody asked for, while a missed one still leaves the piece's tool
//! among the candidates. So the rule leans towards not splitting.

use std::ops::Range;

use super::fusion::winner;
use super::pieces::{Opening, Piece};

/// A request matches some tool at least this well, and not much worse than the best piece does.
const MIN_SCORE: f32 = 0.28;
const MIN_SHARE_OF_BEST: f32 = 0.6;
/// What a piece must score beyond that if it does not begin like a request.
const UNCLEAR_SURCHARGE: f32 = 0.15;
/// A request's own tool fits it this much better than the tools of the other requests do.
const MIN_GAIN: f32 = 0.17;

/// One request within a message.
pub(super) struct Request {
    /// The piece that states it.
    pub piece: usize,
    /// That piece with the details that follow it.
    pub span: Range<usize>,
}

/// The requests in order, which cover the whole message, or none if there is only one.
pub(super) fn requests(pieces: &[Piece], scores: &[Vec<f32>]) -> Vec<Request> {
    let winners: Vec<_> = scores.iter().map(|scores| winner(scores)).collect();
    let mut by_score: Vec<usize> = (0..pieces.len()).collect();
    by_score.sort_by(|&a, &b| winners[b].1.total_cmp(&winners[a].1));
    let mut chosen: Vec<usize> = Vec::new();
    for piece in by_score {
        let score = winners[piece].1;
        let needed =
            chosen.first().map_or(MIN_SCORE, |&first| MIN_SCORE.max(MIN_SHARE_OF_BEST * winners[first].1));
        let is_strong = match pieces[piece].opening {
            Opening::Request => score >= needed,
            Opening::Unclear => chosen.is_empty() || score >= needed + UNCLEAR_SURCHARGE,
            Opening::Detail => false,
        };
        if is_strong && chosen.iter().all(|&other| score - scores[piece][winners[other].0] >= MIN_GAIN) {
            chosen.push(piece);
        }
    }
    if chosen.len() < 2 {
        return Vec::new();
    }
    chosen.sort_unstable();
    let start = |index: usize| if index == 0 { 0 } else { pieces[chosen[index]].span.start };
    let end =
        |index| if index + 1 < chosen.len() { start(index + 1) } else { pieces[pieces.len() - 1].span.end };
    (0..chosen.len()).map(|index| Request { piece: chosen[index], span: start(index)..end(index) }).collect()
}
