//! The tools that a caller is given.

use crate::llm::ToolDefinition;

#[derive(Clone, Debug)]
pub struct MenuEntry {
    /// A position in the catalog.
    pub tool: usize,
    pub definition: ToolDefinition,
    pub tokens: usize,
}

/// The tools of one prompt, best first.
#[derive(Clone, Debug, Default)]
pub struct Menu {
    pub entries: Vec<MenuEntry>,
    /// Tools that were shortened or left out for their size.
    pub warnings: Vec<String>,
}

impl Menu {
    pub fn tokens(&self) -> usize {
        self.entries.iter().map(|entry| entry.tokens).sum()
    }

    /// The tools in the catalog's order, so that one set of tools is always one prefix.
    pub fn definitions(&self) -> Vec<ToolDefinition> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_key(|entry| entry.tool);
        entries.into_iter().map(|entry| entry.definition.clone()).collect()
    }
}

/// Which tools a caller may propose, and how it is to see them.
pub enum Offer {
    /// One tool, which must be called: `tool_choice` or one of the owner's examples has named it.
    Named(Menu),
    /// Tools in one prompt, among which the model picks.
    List(Menu),
    /// The whole catalog in one prompt, however long that is. This is the baseline.
    Full(Menu),
    /// The ranking's first `limit` tools at most, and those of `--always`, each in a prompt of its own.
    /// Such a prompt repeats from request to request, so it stays cached.
    OneAtATime { limit: usize },
}

impl Offer {
    /// For calls that no caller proposed. Any tool in scope may be among them.
    pub const GIVEN: Self = Self::OneAtATime { limit: 0 };

    pub fn menu(&self) -> Option<&Menu> {
        match self {
            Self::Named(menu) | Self::List(menu) | Self::Full(menu) => Some(menu),
            Self::OneAtATime { .. } => None,
        }
    }
}
