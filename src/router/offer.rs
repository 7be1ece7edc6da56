//! The menu stage: which tools each strategy offers, to a local model and a remote one alike.

use super::caller::Profile;
use super::error::RouteError;
use super::menu::Offer;
use super::planner::{Planner, most_tools};
use super::request::{Options, Strategy, ToolChoice};
use super::task::Task;
use super::toolbox::Toolbox;
use crate::chat::Conversation;

/// A list keeps the tool of one earlier call for each so many tokens of its budget, and at most three.
/// More would let a long conversation crowd out its last request.
const BUDGET_PER_KEPT_CALL: usize = 400;
const MAX_KEPT_CALLS: usize = 3;

/// The tool that must be called, because `tool_choice` names it or the request repeats one of its examples.
pub fn named_tool(
    toolbox: &Toolbox,
    conversation: &Conversation,
    options: &Options,
) -> Result<Option<usize>, RouteError> {
    match &options.tool_choice {
        ToolChoice::Named(name) => toolbox.catalog().find(name, None).map(Some).ok_or_else(|| {
            RouteError::BadRequest(format!("`tool_choice` names `{name}`, which is not among the tools"))
        }),
        ToolChoice::Required if toolbox.catalog().is_empty() => {
            Err(RouteError::BadRequest("a tool call is required, but there are no tools".into()))
        }
        ToolChoice::None => Ok(None),
        _ if options.is_baseline() => Ok(None),
        _ => Ok(conversation.new_request().and_then(|request| toolbox.example_tool(request))),
    }
}

/// The offer for a request that leaves the tool open, and the strategy that the record names for it.
pub fn choose(task: &Task, caller: &Profile) -> Result<(Offer, Strategy), RouteError> {
    let (planner, top_k) = (task.planner, task.options.top_k.unwrap_or(usize::MAX));
    Ok(match task.options.strategy {
        Strategy::Full => (Offer::Full(planner.whole(task.catalog())?), Strategy::Full),
        Strategy::Auto if lists_whole(caller, planner, task.toolbox, task.options)? => {
            (Offer::List(planner.whole(task.catalog())?), Strategy::Full)
        }
        Strategy::Auto if !caller.is_remote => (Offer::OneAtATime { limit: top_k }, Strategy::Routed),
        Strategy::Routed if !caller.is_remote => (Offer::OneAtATime { limit: 1 }, Strategy::Routed),
        Strategy::Routed => (list(task, 1)?, Strategy::Routed),
        Strategy::Auto | Strategy::Menu => (list(task, top_k)?, Strategy::Menu),
    })
}

/// Whether `auto` lists the whole catalog: for a stock model on its own, within the budget and `--top-k`.
pub fn lists_whole(
    caller: &Profile,
    planner: &Planner,
    toolbox: &Toolbox,
    options: &Options,
) -> anyhow::Result<bool> {
    if caller.is_tuned || caller.has_fallback {
        return Ok(false);
    }
    let is_few = options.top_k.is_none_or(|k| toolbox.catalog().len() <= k);
    Ok(is_few && planner.catalog_tokens(toolbox)? <= options.budget.unwrap_or(planner.default_budget()))
}

/// The best tool, then those that the conversation has called, latest first, then the next best.
fn list(task: &Task, top_k: usize) -> Result<Offer, RouteError> {
    let mut ranked = task.ranking.whole.candidates.iter().map(|candidate| candidate.tool);
    let calls = task.conversation.iter().rev().flat_map(|message| &message.calls);
    let called = calls.filter_map(|call| task.catalog().find(&call.name, None));
    let kept = if task.options.is_baseline() { 0 } else { task.budget() / BUDGET_PER_KEPT_CALL };
    let best = ranked.next();
    let mut seen = std::collections::HashSet::new();
    let tools = best.into_iter().chain(called.take(kept.min(MAX_KEPT_CALLS))).chain(ranked);
    let tools = tools.filter(|&tool| seen.insert(tool)).take(top_k.min(most_tools(task.budget())));
    Ok(Offer::List(task.planner.menu_with_always(task.toolbox, tools, task.budget())?))
}
