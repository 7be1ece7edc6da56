//! Which tools the server is shown. The choice among them is always the larger model's.

use crate::catalog::Catalog;
use crate::machine::measure::Record;
use crate::router::{Menu, Options, Planner, Request, RouteError, Strategy, ToolChoice, Toolbox};

/// A larger model reads faster, and chooses well among more tools, than the local one.
const DEFAULT_BUDGET_TOKENS: usize = 1500;
/// More past calls than this would let a long conversation crowd out its last request.
const KEPT_CALLS: usize = 3;

pub struct Plan {
    strategy: Strategy,
    pub menu: Menu,
    catalog_tokens: usize,
}

pub fn plan(planner: &Planner, toolbox: &Toolbox, request: &Request) -> Result<Plan, RouteError> {
    let (options, catalog) = (&request.options, toolbox.catalog());
    if options.min_confidence.is_set() {
        return Err(RouteError::BadRequest(
            "an upstream server gives no confidence, so no threshold can be set".into(),
        ));
    }
    let (budget, catalog_tokens) =
        (options.budget.unwrap_or(DEFAULT_BUDGET_TOKENS), planner.catalog_tokens(toolbox)?);
    let fits = catalog_tokens <= budget && options.top_k.is_none_or(|k| catalog.len() <= k);
    let best = |top_k| {
        ranked(planner, toolbox, request, &Options { top_k, budget: Some(budget), ..options.clone() })
    };
    let (strategy, menu) = match (&options.tool_choice, options.strategy) {
        (ToolChoice::Required, _) if catalog.is_empty() => {
            return Err(RouteError::BadRequest("a tool call is required, but there are no tools".into()));
        }
        (choice, _) if catalog.is_empty() || *choice == ToolChoice::None => (Strategy::Menu, Menu::default()),
        (&ToolChoice::Named(tool), _) => (Strategy::Routed, planner.menu(catalog, [tool], budget)?),
        (_, Strategy::Full) => (Strategy::Full, planner.whole(toolbox)?),
        (_, Strategy::Auto) if fits => (Strategy::Full, planner.whole(toolbox)?),
        (_, Strategy::Routed) => {
            (Strategy::Routed, planner.menu_with_always(toolbox, best(Some(1))?, budget)?)
        }
        (_, Strategy::Auto | Strategy::Menu) => {
            (Strategy::Menu, planner.menu_with_always(toolbox, best(options.top_k)?, budget)?)
        }
    };
    Ok(Plan { strategy, menu, catalog_tokens })
}

/// The best tool, then those that the conversation has called, latest first, then the next best.
fn ranked(
    planner: &Planner,
    toolbox: &Toolbox,
    request: &Request,
    options: &Options,
) -> Result<Vec<usize>, RouteError> {
    let catalog = toolbox.catalog();
    let found = planner.search(toolbox, &request.messages, options)?.tools;
    let mut found = found.iter().filter_map(|tool| catalog.find(&tool.name, tool.server.as_deref()));
    let calls = request.messages.iter().rev().flat_map(|message| &message.calls);
    let called = calls.filter_map(|call| catalog.find(&call.name, call.server.as_deref()));
    let mut tools = Vec::new();
    for tool in found.next().into_iter().chain(called.take(KEPT_CALLS)).chain(found) {
        if !tools.contains(&tool) {
            tools.push(tool);
        }
    }
    tools.truncate(options.top_k.unwrap_or(usize::MAX));
    Ok(tools)
}

impl Plan {
    /// Completes a record that has the server's token counts.
    pub fn describe(self, catalog: &Catalog, record: &mut Record) {
        record.strategy = self.strategy.to_string();
        record.catalog_tools = catalog.len();
        record.menu = self.menu.entries.iter().map(|entry| entry.shown.name.clone()).collect();
        record.menu_tokens = self.menu.tokens();
        let left_out =
            if record.menu.is_empty() { 0 } else { self.catalog_tokens.saturating_sub(record.menu_tokens) };
        record.full_prompt_tokens = record.prompt_tokens + left_out;
        record.warnings.extend(self.menu.warnings);
    }
}
