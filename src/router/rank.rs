//! The rank stage: retrieval's order of the tools that are in scope.

use anyhow::Result;

use super::toolbox::Toolbox;
use crate::chat::Conversation;
use crate::retrieval::{Candidate, RankOptions};

/// Puts the tool of a repeated example ahead of any other, since scores reach about 1.
const EXAMPLE_GAIN: f32 = 1.0;

#[derive(Clone, Default)]
pub struct Ranking {
    pub whole: Ranked,
    /// In the order spoken. Empty unless the request asks for several things.
    pub parts: Vec<Part>,
    /// The likeliest tools for each step that the request may hold, in the order spoken.
    pub steps: Vec<Vec<usize>>,
}

/// One of the things that a request asks for.
#[derive(Clone)]
pub struct Part {
    /// In the user's own words.
    pub text: String,
    /// A call since the request has answered it.
    pub is_served: bool,
    pub ranked: Ranked,
}

/// The tools for a request, or for one part of it.
#[derive(Clone, Default)]
pub struct Ranked {
    /// Best first.
    pub candidates: Vec<Candidate>,
    /// The score of the best tool that is out of scope. It cannot be called, but it is still a rival.
    pub best_denied: Option<f32>,
}

impl Ranking {
    /// The whole request's ranking of `tools` alone, which are in rising order.
    pub(super) fn only(mut self, tools: &[usize]) -> Self {
        self.whole.candidates.retain(|candidate| tools.binary_search(&candidate.tool).is_ok());
        Self { whole: self.whole, ..Self::default() }
    }

    /// Takes `tool` out, unless it is a list's only one.
    pub(super) fn remove(&mut self, tool: usize) {
        let lists = self.parts.iter_mut().map(|part| &mut part.ranked).chain([&mut self.whole]);
        for ranked in lists.filter(|ranked| ranked.candidates.len() > 1) {
            ranked.candidates.retain(|candidate| candidate.tool != tool);
        }
        self.steps.iter_mut().for_each(|tools| tools.retain(|&other| other != tool));
    }
}

impl Ranked {
    /// How far `candidate` is ahead of the best other tool, in scope or not.
    pub fn lead(&self, candidate: &Candidate) -> f32 {
        let next = self.candidates.iter().find(|other| other.tool != candidate.tool).map(|next| next.score);
        candidate.score - next.into_iter().chain(self.best_denied).reduce(f32::max).unwrap_or(0.0)
    }
}

/// Ranks the tools, in favour of a repeated example's tool, of those that take a value that is named, and of
/// those that go with the best.
pub fn rank(toolbox: &Toolbox, conversation: &Conversation, options: RankOptions) -> Result<Ranking> {
    let (index, values) = (toolbox.index(), toolbox.values(conversation));
    let favour = |request: &str, scores: &mut [f32]| {
        values.boost(request, index.catalog(), scores);
        if let Some(tool) = toolbox.example_tool(request).filter(|_| conversation.new_request().is_some()) {
            scores[toolbox.position_in_index(tool)] += EXAMPLE_GAIN;
        }
        toolbox.sets.lift(scores);
    };
    // The index holds the tools that are out of scope too, and any of them may come first.
    let denied = index.catalog().len() - toolbox.catalog().len();
    let deeper = RankOptions { k: options.k.saturating_add(denied), ..options };
    let ranking = index.rank_with(conversation, &deeper, &favour)?;
    let in_scope = |found: Vec<Candidate>| {
        let scoped = |one: &Candidate| Some(Candidate { tool: toolbox.position_in_scope(one.tool)?, ..*one });
        Ranked {
            candidates: found.iter().filter_map(scoped).take(options.k).collect(),
            best_denied: found.iter().find(|one| scoped(one).is_none()).map(|one| one.score),
        }
    };
    let parts = ranking.clauses.into_iter().map(|clause| Part {
        text: clause.text,
        is_served: clause.is_served,
        ranked: in_scope(clause.candidates),
    });
    let step =
        |tools: Vec<usize>| tools.into_iter().filter_map(|tool| toolbox.position_in_scope(tool)).collect();
    let steps = ranking.steps.into_iter().map(step).collect();
    Ok(Ranking { parts: parts.collect(), steps, whole: in_scope(ranking.candidates) })
}
