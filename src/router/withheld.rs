//! Recognises a request for a tool that is out of scope.
//!
//! Left to the router, it would go to that tool's nearest neighbour, which is often its opposite. Only
//! retrieval knows these tools: none reaches a prompt.

use anyhow::Result;

use crate::chat::{Message, Role};
use crate::retrieval::{Candidate, Index, RankOptions};

/// A withheld tool must lead by this much, so that a twin which is in scope still serves its requests.
const MIN_LEAD: f32 = 0.1;

pub struct Withheld {
    /// Of every tool, in scope or not.
    pub index: Index,
    pub is_offered: Vec<bool>,
}

impl Withheld {
    /// If the last user message asks for a withheld tool, the parts of it that do not.
    pub fn remainder(&self, messages: &[Message]) -> Result<Option<Vec<String>>> {
        let Some(last) = messages.iter().rposition(|message| message.role == Role::User) else {
            return Ok(None);
        };
        let withheld = self.is_offered.iter().filter(|&&offered| !offered).count();
        let options = RankOptions { k: withheld + 1, ..RankOptions::default() };
        let ranking = self.index.rank_with(&messages[..=last], &options, &|_, _| {})?;
        if ranking.clauses.is_empty() {
            return Ok(self.leads(&ranking.candidates).then(Vec::new));
        }
        let allowed = ranking.clauses.iter().filter(|clause| !self.leads(&clause.candidates));
        let parts: Vec<_> = allowed.map(|clause| clause.text.clone()).collect();
        Ok((parts.len() < ranking.clauses.len()).then_some(parts))
    }

    fn leads(&self, candidates: &[Candidate]) -> bool {
        let offered = candidates.iter().find(|candidate| self.is_offered[candidate.tool]);
        offered.is_some_and(|offered| candidates[0].score - offered.score >= MIN_LEAD)
    }
}
