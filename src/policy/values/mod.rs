//! Lists of the names that parameters take, such as waypoints, rooms and devices.
//!
//! A list never enters a prompt. It narrows the grammar to the values that the conversation speaks of, and
//! a call that names anything else becomes a question: see [`Binding`].

mod binding;
mod file;
mod home;
mod list;
mod mention;
mod phrase;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;

pub use self::binding::Grounding;
use self::home::Home;
use self::list::{Item, List, Unlisted, is_text};
use self::mention::Utterance;
use super::pattern::Pattern;
use super::watched::Watched;
use crate::base::digest::Digest;
use crate::base::sync::lock;
use crate::catalog::{Catalog, Tool};
use crate::chat::{Message, Role};

/// Added to a tool's retrieval score, which is at most about 1, if it takes a value that the request names.
const TAKES_VALUE: f32 = 0.1;
/// Added instead if the tool's enums rule out every value named.
const REFUSES_VALUE: f32 = -0.2;

/// Where lists come from: the user's files, and Home Assistant's system prompts.
#[derive(Default)]
pub struct ValueLists {
    files: Vec<Watched<Vec<List>>>,
    /// The lists of the last system prompt, which seldom changes.
    home: Mutex<Option<(Digest, Home)>>,
}

impl ValueLists {
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let files = files.iter().map(|path| Watched::load(path, file::read)).collect::<Result<_>>()?;
        Ok(Self { files, ..Self::default() })
    }

    /// The lists that hold for a conversation, the files' first.
    pub fn current(&self, messages: &[Message]) -> Values {
        let mut lists: Vec<_> = self.files.iter().map(Watched::current).collect();
        let mut prompts = messages.iter().rev().filter(|message| message.role == Role::System);
        if let Some(prompt) = prompts.find(|message| home::has_entities(&message.content)) {
            let key = Digest::of([&prompt.content]);
            let mut home = lock(&self.home);
            home.take_if(|(of, _)| *of != key);
            lists.push(home.get_or_insert_with(|| (key, Home::read(&prompt.content))).1.lists(messages));
        }
        Values(lists)
    }

    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let values = self.current(&[]);
        let is_unused = |(tools, parameter): &&(Pattern, String)| {
            let takes =
                |tool: &Arc<Tool>| tools.matches(tool) && is_text(&tool.schema["properties"][parameter]);
            !catalog.tools().iter().any(takes)
        };
        let unused = values.lists().flat_map(|list| &list.parameters).filter(is_unused);
        let warning = |(tools, name): &(Pattern, String)| {
            format!("no tool {tools} has a text parameter `{name}` for its listed values")
        };
        unused.map(warning).collect()
    }
}

/// The lists of one request.
#[derive(Default)]
pub struct Values(Vec<Arc<Vec<List>>>);

impl Values {
    fn lists(&self) -> impl Iterator<Item = &List> {
        self.0.iter().flat_map(|lists| lists.iter())
    }

    /// Raises the scores of the tools that can take what `request` names.
    pub fn boost(&self, request: &str, catalog: &Catalog, scores: &mut [f32]) {
        // A question about a device is often for a tool that takes none, such as one that reports all states.
        let takes = if request.contains(['?', '？', '؟']) { 0.0 } else { TAKES_VALUE };
        let gain =
            |item: &Item, tool, parameter| if item.suits(tool, parameter) { takes } else { REFUSES_VALUE };
        let mut gains = HashMap::<usize, f32>::new();
        // A tool that takes any value is no better for taking this one.
        for list in self.lists().filter(|list| list.unlisted != Unlisted::Pass) {
            let named =
                Utterance::new(request).mentions(&list.items.iter().collect::<Vec<_>>(), &|_| true).best;
            for (position, tool) in catalog.tools().iter().enumerate().filter(|_| !named.is_empty()) {
                let each =
                    list.parameters_of(tool).flat_map(|name| named.iter().map(move |item| (name, item)));
                if let Some(best) = each.map(|(name, item)| gain(item, tool, name)).reduce(f32::max) {
                    // A tool that is made for another kind of device is no better for taking its room.
                    let gain = gains.entry(position).or_insert(best);
                    *gain = if best.min(*gain) < 0.0 { best.min(*gain) } else { best.max(*gain) };
                }
            }
        }
        gains.into_iter().for_each(|(tool, gain)| scores[tool] += gain);
    }
}

#[cfg(test)]
mod tests;
