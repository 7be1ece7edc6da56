//! Tools in one normal form, and immutable catalogs of them.
//!
//! Loading only parses and normalises. A tool's validator and grammar are built on first use, so one
//! awkward schema costs nothing to the rest.

mod declared;
mod decodable;
mod grammar;
mod keywords;
mod limits;
mod load;
mod normal;
mod parse;
mod refs;
mod tool;
mod types;
mod validate;
mod values;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use self::declared::{Declared, ParameterPath};
pub use self::grammar::grammar_schema;
pub use self::keywords::child as pointer_to;
pub use self::limits::MAX_PROPERTIES;
use self::limits::MAX_TOOLS;
pub use self::tool::Tool;
pub use self::types::requires;
pub use self::types::type_names;
pub use self::validate::{Validator, check_schema, validate};
pub use self::values::as_type_of;
use crate::base::digest::Digest;
use crate::base::text::head;

/// The longest name of a function that OpenAI's API and most MCP hosts take.
const MAX_LABEL_BYTES: usize = 64;
/// A long label keeps this much of its server, before its name is cut.
const MIN_SERVER_BYTES: usize = 16;

/// A set of tools in the order given. No two have the same name and server.
#[derive(Debug)]
pub struct Catalog {
    tools: Vec<Arc<Tool>>,
    /// Positions in `tools`, sorted by name.
    by_name: Vec<usize>,
    /// The labels of the tools that share a name.
    labels: HashMap<usize, String>,
    digest: Digest,
    warnings: Vec<String>,
}

impl Catalog {
    /// Exact duplicates merge. Of different tools with one name and server, the first stays, with a warning.
    pub fn new(tools: Vec<Arc<Tool>>) -> Result<Self> {
        ensure!(tools.len() <= MAX_TOOLS, "{} tools are over the limit of {MAX_TOOLS}", tools.len());
        let mut warnings = Vec::new();
        let tools = distinct(&tools, &mut warnings);
        for tool in &tools {
            warnings.extend(tool.repairs.iter().map(|repair| format!("tool {tool}: {repair}")));
        }
        let mut by_name: Vec<usize> = (0..tools.len()).collect();
        by_name.sort_by_key(|&index| &tools[index].name);
        let labels = labels(&tools, &by_name);
        let digest = Digest::of(tools.iter().map(|tool| tool.digest.0));
        Ok(Self { tools, by_name, labels, digest, warnings })
    }

    /// Reads files and folders of tools. `docs/catalogs.md` has the formats and limits.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut warnings = Vec::new();
        let mut catalog = Self::new(load::tools(paths, &mut warnings)?)?;
        catalog.warnings.splice(..0, warnings);
        Ok(catalog)
    }

    pub fn tools(&self) -> &[Arc<Tool>] {
        &self.tools
    }

    pub fn len(&self) -> usize {
        self.tools.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tools.is_empty()
    }

    /// The unique name that the model sees: the tool's own, or `server__name` when that is shared.
    pub fn label(&self, index: usize) -> &str {
        self.labels.get(&index).unwrap_or(&self.tools[index].name)
    }

    /// Finds a tool. Without `server`, the name must be unambiguous, or a label.
    pub fn find(&self, name: &str, server: Option<&str>) -> Option<usize> {
        let named = self.named(name);
        let exact = named.iter().find(|&&index| self.tools[index].server.as_deref() == server);
        match (exact, server, named) {
            (Some(&index), _, _) | (None, None, &[index]) => Some(index),
            (None, None, []) => self.labels.iter().find(|(_, label)| *label == name).map(|(&index, _)| index),
            _ => None,
        }
    }

    /// Every tool with this name, whatever its server.
    pub fn named(&self, name: &str) -> &[usize] {
        let from = &self.by_name[self.by_name.partition_point(|&index| *self.tools[index].name < *name)..];
        &from[..from.partition_point(|&index| self.tools[index].name == name)]
    }

    /// Changes whenever a tool or the order does.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Changes whenever a tool's definition does, but not with its examples or the order.
    pub fn definitions_digest(&self) -> Digest {
        let mut digests: Vec<_> =
            self.tools.iter().map(|tool| tool.with_examples(Vec::new()).digest.0).collect();
        digests.sort_unstable();
        Digest::of(digests)
    }

    /// What was skipped or repaired while loading.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn distinct(tools: &[Arc<Tool>], warnings: &mut Vec<String>) -> Vec<Arc<Tool>> {
    let mut first = HashMap::with_capacity(tools.len());
    let mut kept = Vec::with_capacity(tools.len());
    for tool in tools {
        let position = *first.entry((&tool.name, &tool.server)).or_insert(kept.len());
        match kept.get(position) {
            None => kept.push(Arc::clone(tool)),
            Some(earlier) if earlier.same_as(tool) => {}
            Some(_) => warnings.push(format!(
                "tool {tool} has two different definitions, and only the first is used; \
                 rename one, or give each its own `server`"
            )),
        }
    }
    kept
}

fn labels(tools: &[Arc<Tool>], by_name: &[usize]) -> HashMap<usize, String> {
    let names: HashSet<&str> = tools.iter().map(|tool| tool.name.as_str()).collect();
    let mut uses = HashMap::<String, usize>::new();
    let mut taken = HashSet::new();
    let mut labels = HashMap::new();
    let shared = by_name.chunk_by(|&a, &b| tools[a].name == tools[b].name).filter(|group| group.len() > 1);
    for &index in shared.flatten() {
        let Some(server) = &tools[index].server else { continue };
        let prefix = server.replace(|c: char| !c.is_alphanumeric() && c != '-', "_");
        let count = uses.entry(label(&prefix, &tools[index].name, 1)).or_default();
        let label = loop {
            *count += 1;
            let label = label(&prefix, &tools[index].name, *count);
            if !names.contains(label.as_str()) && taken.insert(label.clone()) {
                break label;
            }
        };
        labels.insert(index, label);
    }
    labels
}

/// `server__name`, or `server__name_2` for the second that would be called so.
fn label(server: &str, name: &str, count: usize) -> String {
    let suffix = if count == 1 { String::new() } else { format!("_{count}") };
    let room = MAX_LABEL_BYTES - "__".len() - suffix.len();
    let server = ends_of(server, room.saturating_sub(name.len()).max(MIN_SERVER_BYTES));
    format!("{server}__{}{suffix}", ends_of(name, room - server.len()))
}

/// `text` within `max_bytes`. The middle goes, since names that are alike mostly differ at an end.
fn ends_of(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    let start = head(text, max_bytes / 2);
    format!("{start}{}", &text[text.ceil_char_boundary(text.len() - (max_bytes - start.len()))..])
}

#[cfg(test)]
mod tests;
