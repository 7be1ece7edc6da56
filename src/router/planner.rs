//! Fits ranked tools into a token budget, counted with the model's own tokenizer.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use clru::CLruCache;

use super::error::RouteError;
use super::menu::{Menu, MenuEntry};
use super::shorten::Detail;
use super::toolbox::Toolbox;
use crate::base::digest::Digest;
use crate::base::paths;
use crate::base::sync::lock;
use crate::catalog::Catalog;
use crate::llm::{Prompter, ToolDefinition};

/// Tools whose token counts are remembered, at about 100 bytes each.
const COUNTED_TOOLS: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// Counting more tools than this delays a start noticeably, so their sum is kept on disk.
const SLOW_TO_COUNT: usize = 200;

/// Counts tools in a model's vocabulary.
pub trait TokenCounter: Send + Sync {
    /// The tokens that `tool` adds to a list of tools.
    fn tool_tokens(&self, tool: &ToolDefinition) -> Result<usize>;

    /// Changes whenever a count could.
    fn digest(&self) -> Digest;
}

impl TokenCounter for Prompter {
    fn tool_tokens(&self, tool: &ToolDefinition) -> Result<usize> {
        Prompter::tool_tokens(self, tool)
    }

    fn digest(&self) -> Digest {
        Prompter::digest(self)
    }
}

/// Makes menus. It needs a model's vocabulary, but not its weights.
pub struct Planner {
    counter: Arc<dyn TokenCounter>,
    default_budget: usize,
    counts: Mutex<CLruCache<Digest, usize>>,
}

impl Planner {
    pub fn new(counter: Arc<dyn TokenCounter>, default_budget: usize) -> Self {
        Self { counter, default_budget, counts: Mutex::new(CLruCache::new(COUNTED_TOOLS)) }
    }

    /// A planner with the same vocabulary.
    pub fn with_budget(&self, default_budget: usize) -> Self {
        Self::new(self.counter.clone(), default_budget)
    }

    pub fn default_budget(&self) -> usize {
        self.default_budget
    }

    /// The tokens that a whole tool adds to a prompt.
    pub fn tool_tokens(&self, catalog: &Catalog, tool: usize) -> Result<usize> {
        let key = Digest::of([&catalog.tools()[tool].digest.0[..], catalog.label(tool).as_bytes()]);
        let counts = || lock(&self.counts);
        if let Some(&tokens) = counts().get(&key) {
            return Ok(tokens);
        }
        let tokens = self.counter.tool_tokens(&define(catalog, tool, Detail::WHOLE))?;
        counts().put(key, tokens);
        Ok(tokens)
    }

    /// The tokens of every tool together. Only the first call for a catalog counts them.
    pub fn catalog_tokens(&self, toolbox: &Toolbox) -> Result<usize> {
        let mut sums = lock(&toolbox.tokens);
        if let Some(&(_, tokens)) = sums.iter().find(|(vocabulary, _)| *vocabulary == self.counter.digest()) {
            return Ok(tokens);
        }
        let catalog = toolbox.catalog();
        let key = Digest::of([
            &catalog.digest().0[..],
            &self.counter.digest().0,
            env!("CARGO_PKG_VERSION").as_bytes(),
        ]);
        let note = (toolbox.is_persistent() && catalog.len() > SLOW_TO_COUNT)
            .then(|| paths::cache_dir().join("tokens").join(key.to_string()));
        // Without its line break, the number may have been cut short.
        let noted = |path| std::fs::read_to_string(path).ok()?.strip_suffix('\n')?.parse().ok();
        let tokens = match note.as_ref().and_then(noted) {
            Some(tokens) => tokens,
            None => {
                let tokens =
                    (0..catalog.len()).map(|tool| self.tool_tokens(catalog, tool)).sum::<Result<usize>>()?;
                // Without the note, the next start counts again.
                _ = note.map(|path| paths::write_atomically(&path, format!("{tokens}\n").as_bytes()));
                tokens
            }
        };
        sums.push((self.counter.digest(), tokens));
        Ok(tokens)
    }

    /// Takes tools from `ranked` until the next would pass `budget`.
    ///
    /// A tool that is larger than the whole budget is shortened to the room left, or reported. The menu
    /// is never empty unless `ranked` is: if the first tool cannot fit, that is an error.
    pub fn menu(
        &self,
        catalog: &Catalog,
        ranked: impl IntoIterator<Item = usize>,
        budget: usize,
    ) -> Result<Menu, RouteError> {
        let mut menu = Menu::default();
        for tool in ranked {
            let (whole, room) = (self.entry(catalog, tool)?, budget - menu.tokens());
            if whole.tokens <= room {
                menu.entries.push(whole);
                continue;
            }
            if whole.tokens <= budget {
                break;
            }
            let too_large = format!(
                "tool {} takes {} tokens, over the budget of {budget}",
                catalog.tools()[tool],
                whole.tokens
            );
            let short = self.shortened(catalog, tool, room)?;
            if short.tokens <= room {
                menu.warnings.push(format!("{too_large}, and was shortened to {}", short.tokens));
                menu.entries.push(short);
            } else if menu.entries.is_empty() {
                let least = short.tokens;
                return Err(RouteError::BadRequest(format!(
                    "{too_large}; raise the budget to at least {least}"
                )));
            } else {
                menu.warnings.push(format!("{too_large}, and was left out"));
                break;
            }
        }
        Ok(menu)
    }

    /// The same as [`Self::menu`], in the room that the toolbox's always-offered tools leave.
    pub fn menu_with_always(
        &self,
        toolbox: &Toolbox,
        ranked: impl IntoIterator<Item = usize>,
        budget: usize,
    ) -> Result<Menu, RouteError> {
        let (catalog, always) = (toolbox.catalog(), toolbox.always());
        if always.is_empty() {
            return self.menu(catalog, ranked, budget);
        }
        let fixed = self.menu(catalog, always.iter().copied(), usize::MAX)?;
        let crowded = || {
            RouteError::BadRequest(format!(
                "the tools of --always take {} tokens, which leaves no room in the budget of {budget}",
                fixed.tokens()
            ))
        };
        let room = budget.checked_sub(fixed.tokens()).ok_or_else(crowded)?;
        let ranked: Vec<_> = ranked.into_iter().collect();
        let others = ranked.iter().copied().filter(|tool| !always.contains(tool));
        let mut menu = self.menu(catalog, others, room).map_err(|error| match error {
            RouteError::BadRequest(_) => crowded(),
            other => other,
        })?;
        menu.entries.extend(fixed.entries);
        menu.entries
            .sort_by_key(|entry| ranked.iter().position(|&tool| tool == entry.tool).unwrap_or(usize::MAX));
        Ok(menu)
    }

    /// Every tool, whole.
    pub fn whole(&self, catalog: &Catalog) -> Result<Menu> {
        let entries = (0..catalog.len()).map(|tool| self.entry(catalog, tool)).collect::<Result<_>>()?;
        Ok(Menu { entries, warnings: Vec::new() })
    }

    fn entry(&self, catalog: &Catalog, tool: usize) -> Result<MenuEntry> {
        Ok(MenuEntry {
            tool,
            definition: define(catalog, tool, Detail::WHOLE),
            tokens: self.tool_tokens(catalog, tool)?,
        })
    }

    /// The fullest form that fits `room`, or else the shortest.
    fn shortened(&self, catalog: &Catalog, tool: usize, room: usize) -> Result<MenuEntry> {
        let mut entry = self.entry(catalog, tool)?;
        for detail in Detail::SHORTENED {
            if entry.tokens > room {
                entry.definition = define(catalog, tool, detail);
                entry.tokens = self.counter.tool_tokens(&entry.definition)?;
            }
        }
        Ok(entry)
    }
}

/// More tools than this cannot fit `budget`, since none is rendered in under 16 tokens.
pub(super) fn most_tools(budget: usize) -> usize {
    budget / 16 + 1
}

fn define(catalog: &Catalog, tool: usize, detail: Detail) -> ToolDefinition {
    detail.define(&catalog.tools()[tool], catalog.label(tool))
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::chat::{Message, Role};
    use crate::models;

    static PROMPTER: LazyLock<Arc<Prompter>> =
        LazyLock::new(|| Prompter::load(&models::llm(None, false).unwrap()).unwrap().into());
    static PLANNER: LazyLock<Planner> = LazyLock::new(|| Planner::new(PROMPTER.clone(), 400));
    static ROBOT: LazyLock<Catalog> = LazyLock::new(|| {
        Catalog::load(&[concat!(env!("CARGO_MANIFEST_DIR"), "/examples/robot/tools.json").into()]).unwrap()
    });

    /// The tokens that `menu` really adds to a prompt that lists one other tool.
    fn growth(menu: &Menu) -> usize {
        let other = define(&ROBOT, 0, Detail::WHOLE);
        let count = |tools: &[ToolDefinition]| {
            PROMPTER.prompt(&[Message::new(Role::User, "Hi")], tools).unwrap().token_count()
        };
        count(&[vec![other.clone()], menu.definitions()].concat()) - count(&[other])
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_menu_is_the_best_tools_within_the_budget(
            ranked in subsequence(Vec::from_iter(0..ROBOT.len()), 1..10).prop_shuffle(),
            budget in prop_oneof![1..100_usize, 100..700_usize],
        ) {
            let whole = |tool: usize| PLANNER.tool_tokens(&ROBOT, tool).unwrap();
            let menu = match PLANNER.menu(&ROBOT, ranked.clone(), budget) {
                Ok(menu) => menu,
                Err(error) => {
                    let least = PLANNER.shortened(&ROBOT, ranked[0], 0).unwrap().tokens;
                    let cure = format!("at least {least}");
                    prop_assert!(least > budget && error.to_string().ends_with(&cure));
                    return Ok(());
                }
            };
            let tools: Vec<_> = menu.entries.iter().map(|entry| entry.tool).collect();
            prop_assert!(!tools.is_empty() && ranked.starts_with(&tools) && tools.len() <= most_tools(budget));
            prop_assert!(menu.tokens() <= budget);
            prop_assert_eq!(growth(&menu), menu.tokens());
            prop_assert!(ranked.get(tools.len()).is_none_or(|&next| menu.tokens() + whole(next) > budget));
            for entry in menu.entries.iter().filter(|entry| entry.tokens < whole(entry.tool)) {
                let named = format!("`{}`", entry.definition.name);
                prop_assert!(menu.warnings.iter().any(|w| w.contains(&named) && w.contains("shortened")));
            }
        }
    }
}
