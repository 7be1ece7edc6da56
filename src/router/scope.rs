//! Takes out of a request whatever it asks of tools that are out of scope.
//!
//! Otherwise the request would go to such a tool's nearest neighbour, which is often its opposite. Only
//! retrieval knows these tools: none of them reaches a prompt.

use super::rank::{Ranked, Ranking};
use crate::chat::Conversation;

/// A denied tool must lead by this much, so that a twin which is in scope still serves its requests.
const MIN_LEAD: f32 = 0.1;

/// How much of a request is for tools that are out of scope.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Denied {
    #[default]
    Nothing,
    Part,
    All,
}

/// The conversation and its ranking without the parts that are denied.
pub fn allowed_part(conversation: Conversation, mut ranking: Ranking) -> (Conversation, Ranking, Denied) {
    let parts = ranking.parts.len();
    ranking.parts.retain(|part| !is_denied(&part.ranked));
    let denied = match (parts, ranking.parts.len()) {
        (0, _) if is_denied(&ranking.whole) => Denied::All,
        (all, kept) if all == kept => Denied::Nothing,
        (_, 0) => Denied::All,
        _ => Denied::Part,
    };
    if denied != Denied::Part {
        return (conversation, ranking, denied);
    }
    let words: Vec<_> = ranking.parts.iter().map(|part| &*part.text).collect();
    let conversation = conversation.with_request(&words.join(". "));
    if ranking.parts.len() == 1 {
        ranking.whole = ranking.parts.remove(0).ranked;
    }
    (conversation, ranking, denied)
}

fn is_denied(ranked: &Ranked) -> bool {
    let scores = ranked.best_denied.zip(ranked.candidates.first());
    scores.is_some_and(|(denied, allowed)| denied - allowed.score >= MIN_LEAD)
}
