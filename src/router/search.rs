//! The rank and menu stages alone, for those who want tools found and not called.

use std::time::Instant;

use serde::Serialize;

use super::error::RouteError;
use super::menu::MenuEntry;
use super::planner::{Planner, most_tools};
use super::rank::rank;
use super::request::Request;
use super::toolbox::Toolbox;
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
    pub definition: ToolDefinition,
}

/// The best tools, up to `options.top_k` of them and within `options.budget`, and those always offered.
pub fn search(planner: &Planner, toolbox: &Toolbox, request: &Request) -> Result<Found, RouteError> {
    let (started, catalog, Request { conversation, options }) = (Instant::now(), toolbox.catalog(), request);
    let k = options.top_k.or(options.budget.map(most_tools)).unwrap_or(DEFAULT_TOOLS);
    // An always-offered tool needs its scores, however low it ranks.
    let scored = if toolbox.always().is_empty() { k } else { catalog.len() };
    let mut candidates =
        rank(toolbox, conversation, RankOptions { k: scored, fusion: options.fusion })?.whole.candidates;
    let ranked = candidates.iter().map(|candidate| candidate.tool).enumerate();
    let wanted = ranked.filter(|(place, tool)| *place < k || toolbox.always().contains(tool));
    let menu = planner.menu_with_always(
        toolbox,
        wanted.map(|(_, tool)| tool),
        options.budget.unwrap_or(usize::MAX),
    )?;
    let offered: std::collections::HashSet<_> = menu.entries.iter().map(|entry| entry.tool).collect();
    candidates.retain(|candidate| offered.contains(&candidate.tool));
    let tokens = menu.tokens();
    let found = |(entry, candidate): (MenuEntry, Candidate)| FoundTool {
        name: catalog.tools()[entry.tool].name.clone(),
        server: catalog.tools()[entry.tool].server.clone(),
        score: candidate.score,
        dense: candidate.dense,
        bm25: candidate.lexical,
        tokens: entry.tokens,
        definition: entry.definition,
    };
    let tools = menu.entries.into_iter().zip(candidates).map(found).collect();
    Ok(Found { tools, tokens, latency_ms: millis(started.elapsed()), warnings: menu.warnings })
}
