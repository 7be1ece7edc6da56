//! What the stages before the caller have settled about a request.

use super::error::RouteError;
use super::menu::Menu;
use super::planner::Planner;
use super::rank::Ranking;
use super::request::Options;
use super::toolbox::Toolbox;
use crate::catalog::Catalog;
use crate::chat::Conversation;

/// Callers read it, and nothing changes it.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub toolbox: &'a Toolbox,
    pub planner: &'a Planner,
    /// Its past calls are under the catalog's labels, which are the names that a model sees.
    pub conversation: &'a Conversation,
    pub options: &'a Options,
    /// Empty where no stage needs it.
    pub ranking: &'a Ranking,
}

impl<'a> Task<'a> {
    pub fn catalog(&self) -> &'a Catalog {
        self.toolbox.catalog()
    }

    /// The most tokens that the tools of one prompt may take.
    pub fn budget(&self) -> usize {
        self.options.budget.unwrap_or(self.planner.default_budget())
    }

    /// The menu that holds only `tool`, shortened if it is over the budget.
    pub fn alone(&self, tool: usize) -> Result<Menu, RouteError> {
        self.planner.menu(self.catalog(), [tool], self.budget())
    }

    /// The tools called since the request, in order.
    pub fn tools_called(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.conversation.calls_made().filter_map(|call| self.catalog().find(&call.name, None))
    }
}
