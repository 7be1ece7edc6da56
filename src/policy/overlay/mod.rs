//! The overlay: what an owner declares about tools that are defined elsewhere. `docs/safety.md` has the format.

mod entry;
pub mod template;
mod wording;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::{Map, Value};

use self::entry::Entry;
pub use self::wording::Wording;
use super::pattern::Pattern;
use super::scope::Scopes;
use super::watched::{Watched, read_versioned};
use crate::base::digest::Digest;
use crate::base::lenient::Lenient;
use crate::catalog::{Catalog, Declared, Tool};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    #[serde(rename = "version")]
    _version: Option<serde::de::IgnoredAny>,
    /// By pattern. Where several match a tool, the later one wins.
    tools: Option<Map<String, Value>>,
    messages: Option<Value>,
}

struct File {
    entries: Vec<(Pattern, Entry)>,
    wording: Option<Wording>,
    digest: Digest,
}

impl File {
    fn read(path: &Path) -> Result<Self> {
        let Source { tools, messages, .. } = read_versioned(path)?;
        let parse = || {
            let tools = tools.unwrap_or_default();
            let digest = Digest::of([serde_json::to_string(&(&tools, &messages))?]);
            let entry = |(pattern, entry): (String, Value)| {
                let checked = Entry::deserialize(Lenient(entry))
                    .map_err(Into::into)
                    .and_then(|entry| entry.check().map(|()| entry));
                let entry = checked.with_context(|| format!("the tools `{pattern}`"))?;
                Ok((pattern.parse().map_err(|cause: &str| anyhow!("{cause}"))?, entry))
            };
            let wording =
                messages.map(Lenient).map(Wording::deserialize).transpose().context("`messages`")?;
            wording.iter().try_for_each(Wording::check)?;
            anyhow::Ok(Self {
                entries: tools.into_iter().map(entry).collect::<Result<_>>()?,
                wording,
                digest,
            })
        };
        parse().with_context(|| format!("in {}", path.display()))
    }
}

/// The overlay's files, which are followed.
#[derive(Default)]
pub struct OverlayFiles {
    files: Vec<Watched<File>>,
    confirms_destructive: bool,
}

impl OverlayFiles {
    pub fn load(paths: &[PathBuf], confirms_destructive: bool) -> Result<Self> {
        let files = paths.iter().map(|path| Watched::load(path, File::read)).collect::<Result<_>>()?;
        Ok(Self { files, confirms_destructive })
    }

    pub fn current(&self) -> Overlay {
        let files: Vec<_> = self.files.iter().map(Watched::current).collect();
        let wording = files.iter().rev().find_map(|file| file.wording.clone()).unwrap_or_default();
        Overlay { files, wording, confirms_destructive: self.confirms_destructive }
    }
}

/// A snapshot of the overlay. It stays the same when its files change.
#[derive(Clone)]
pub struct Overlay {
    files: Vec<Arc<File>>,
    pub wording: Wording,
    confirms_destructive: bool,
}

impl Overlay {
    /// Whether no file was read again between the two.
    pub fn is_same(&self, other: &Self) -> bool {
        self.files.iter().map(Arc::as_ptr).eq(other.files.iter().map(Arc::as_ptr))
    }

    /// `None` without a file.
    pub fn digest(&self) -> Option<Digest> {
        (!self.files.is_empty()).then(|| Digest::of(self.files.iter().map(|file| file.digest.0)))
    }

    fn entries(&self) -> impl Iterator<Item = &(Pattern, Entry)> {
        self.files.iter().flat_map(|file| &file.entries)
    }

    /// Whether the overlay says either way if `tool` needs confirming.
    pub fn settles_confirmation(&self, tool: &Tool) -> bool {
        self.entries().any(|(pattern, entry)| entry.confirm.is_some() && pattern.matches(tool))
    }

    /// The catalog as the owner has declared it.
    pub fn apply(&self, catalog: &Arc<Catalog>, scopes: &Scopes) -> Result<Arc<Catalog>> {
        if self.files.is_empty() && !self.confirms_destructive {
            return Ok(catalog.clone());
        }
        Ok(Catalog::new(catalog.tools().iter().map(|tool| self.declare(tool, scopes)).collect())?.into())
    }

    fn declare(&self, tool: &Arc<Tool>, scopes: &Scopes) -> Arc<Tool> {
        let mut entries = self.entries().filter(|(pattern, _)| pattern.matches(tool)).peekable();
        let confirm = self.confirms_destructive && tool.is_marked_destructive();
        if tool.declared().is_some() || entries.peek().is_none() && !confirm {
            return tool.clone();
        }
        let (mut description, mut schema) = (tool.description.clone(), tool.schema.clone());
        let mut declared = Declared { confirm, ..Declared::default() };
        entries.for_each(|(_, entry)| entry.apply(&mut description, &mut schema, &mut declared));
        // A stop that must always be at hand never waits for a yes.
        declared.confirm &= !(tool.stops() && scopes.is_always(tool));
        tool.with_declared(description, schema, declared).into()
    }

    /// A mistyped pattern or parameter guards nothing, so each is reported.
    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let faults = |(pattern, entry): &(Pattern, Entry)| {
            let tools: Vec<_> = catalog.tools().iter().filter(|tool| pattern.matches(tool)).collect();
            if tools.is_empty() {
                return vec![format!("the overlay's {pattern} matches no tool of the catalog")];
            }
            entry.misfits(&tools).iter().map(|fault| format!("in the overlay's {pattern}, {fault}")).collect()
        };
        self.entries().flat_map(faults).collect()
    }
}
