//! The `auto` strategy, for a catalog that is over the budget.

use super::turn::Turn;
use super::{RouteError, Strategy};

/// Retrieval is sure when its winner leads by this much.
const SURE_LEAD: f32 = 0.05;
const MENU_TOOLS: usize = 3;

impl Turn<'_, '_> {
    pub(super) fn auto(&mut self) -> Result<Strategy, RouteError> {
        let ranking = self.rank(MENU_TOOLS)?;
        let best = ranking.candidates[0].score;
        let close = ranking.candidates.iter().filter(|candidate| best - candidate.score < SURE_LEAD);
        let menu = self.menu(close.map(|candidate| candidate.tool))?;
        let strategy = if menu.entries.len() == 1 { Strategy::Routed } else { Strategy::Menu };
        let messages = self.messages.clone();
        self.reply(self.step(&messages, menu))?;
        Ok(strategy)
    }
}
