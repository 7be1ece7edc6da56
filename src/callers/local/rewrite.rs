//! A second search, by the model's own description of the tool that it needs (MCP-Zero, arXiv 2506.01056).

use std::collections::HashMap;

use super::session::Session;
use crate::chat::Conversation;
use crate::llm::TunedPrompt;
use crate::retrieval::{Candidate, RankOptions};
use crate::router::{RouteError, rank};

/// Under these log-odds that some tool is needed, the model describes none.
const LEAST_NEED: f32 = -1.0;
/// Servers are ranked among this many of the best tools, and the best of them keep theirs.
const TOOLS_RANKED: usize = 24;
const SERVERS_KEPT: usize = 3;
/// A server scores the mean of its best tools, up to this many.
const TOOLS_PER_SERVER: usize = 2;

/// The best tools for what the model says it needs, having declined the tool of `prompt`.
pub fn search(session: &mut Session, prompt: &TunedPrompt) -> Result<Vec<Candidate>, RouteError> {
    if !session.engine.describes_needs() {
        session.warn("--rewrite did nothing: it needs an adapter of format 2; train yours again".into());
        return Ok(Vec::new());
    }
    let task = session.task;
    let Some(need) = session.engine.describe_need(prompt, LEAST_NEED, &mut session.run)? else {
        return Ok(Vec::new());
    };
    tracing::debug!("the model needs a tool to: {need}");
    session.proposal.record.rewritten = true;
    let options = RankOptions { k: TOOLS_RANKED, fusion: task.options.fusion };
    let found = rank(task.toolbox, &Conversation::of(&need), options)?.whole.candidates;
    Ok(of_best_servers(found, |tool| task.catalog().tools()[tool].server.as_deref()))
}

/// Tools without a server count as one server's.
fn of_best_servers<'a>(
    mut found: Vec<Candidate>,
    server_of: impl Fn(usize) -> Option<&'a str>,
) -> Vec<Candidate> {
    let mut scores = HashMap::<_, Vec<f32>>::new();
    found.iter().for_each(|one| scores.entry(server_of(one.tool)).or_default().push(one.score));
    let mean = |(server, scores): (_, Vec<f32>)| {
        let best = &scores[..scores.len().min(TOOLS_PER_SERVER)];
        (server, best.iter().sum::<f32>() / best.len() as f32)
    };
    let mut servers: Vec<_> = scores.into_iter().map(mean).collect();
    servers.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    found.retain(|one| servers.iter().take(SERVERS_KEPT).any(|(server, _)| *server == server_of(one.tool)));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_match_on_an_unrelated_server_is_dropped() {
        let tools = [
            ("a", 0.6),
            ("b", 0.55),
            ("c", 0.54),
            ("d", 0.5),
            ("d", 0.5),
            ("c", 0.5),
            ("a", 0.5),
            ("b", 0.1),
        ];
        let candidate = |(tool, &(_, score))| Candidate { tool, score, dense: 0.0, lexical: 0.0 };
        let kept =
            of_best_servers(tools.iter().enumerate().map(candidate).collect(), |tool| Some(tools[tool].0));
        assert_eq!(kept.iter().map(|one| one.tool).collect::<Vec<_>>(), [0, 2, 3, 4, 5, 6]);
    }
}
