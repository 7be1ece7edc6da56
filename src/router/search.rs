//! Retrieval and budgeting without the model's weights.

use std::collections::HashSet;
use std::time::Instant;

use serde::Serialize;

use super::planner::{MenuEntry, most_tools};
use super::{Options, Planner, RouteError, Toolbox};
use crate::chat::Message;
use crate::llm::ToolDefinition;
use crate::machine::measure::millis;
use crate::retrieval::{Candidate, RankOptions};

/// How many tools are found when neither a count nor a budget is given.
const DEFAULT_TOOLS: usize = 5;

#[derive(Debug, Serialize)]
pub struct Found {
    /// Best first.
    pub tools: Vec<FoundTool>,
    pub tokens: usize,
    pub latency_ms: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct FoundTool {
    pub name: String,
    pub server: Option<String>,
    pub score: f32,
    pub dense: f32,
    pub bm25: f32,
    pub tokens: usize,
    /// The definition that takes those tokens.
    #[serde(skip)]
    pub shown: ToolDefinition,
}

impl Planner {
    /// The best tools, up to `options.top_k` of them and within `options.budget`, and those always offered.
    pub fn search(
        &self,
        toolbox: &Toolbox,
        messages: &[Message],
        options: &Options,
    ) -> Result<Found, RouteError> {
        let (started, catalog) = (Instant::now(), toolbox.catalog());
        let k = options.top_k.or(options.budget.map(most_tools)).unwrap_or(DEFAULT_TOOLS);
        // An always-offered tool needs its scores, however low it ranks.
        let scored = if toolbox.always().is_empty() { k } else { catalog.len() };
        let mut candidates =
            toolbox.rank(messages, &RankOptions { k: scored, fusion: options.fusion })?.candidates;
        let wanted = candidates
            .iter()
            .enumerate()
            .filter(|(place, found)| *place < k || toolbox.always().contains(&found.tool));
        let ranked = wanted.map(|(_, candidate)| candidate.tool);
        let menu = self.menu_with_always(toolbox, ranked, options.budget.unwrap_or(usize::MAX))?;
        let offered: HashSet<_> = menu.entries.iter().map(|entry| entry.tool).collect();
        candidates.retain(|candidate| offered.contains(&candidate.tool));
        let tokens = menu.tokens();
        let found = |(entry, candidate): (MenuEntry, Candidate)| FoundTool {
            name: catalog.tools()[entry.tool].name.clone(),
            server: catalog.tools()[entry.tool].server.clone(),
            score: candidate.score,
            dense: candidate.dense,
            bm25: candidate.lexical,
            tokens: entry.tokens,
            shown: entry.shown,
        };
        let tools = menu.entries.into_iter().zip(candidates).map(found).collect();
        Ok(Found { tools, tokens, latency_ms: millis(started.elapsed()), warnings: menu.warnings })
    }
}
