//! Which tools are always offered, never offered, or offered only to a toolset. A denial outranks the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::pattern::Pattern;
use crate::base::text::head;
use crate::catalog::{Catalog, Tool};

#[derive(Debug, thiserror::Error)]
#[error("there is no toolset {name:?}; {known}")]
pub struct UnknownToolset {
    name: String,
    known: String,
}

#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scopes {
    /// Put these tools in every menu: NAME, SERVER or SERVER/NAME, with * for any text
    #[arg(long, global = true, value_name = "TOOLS", value_delimiter = ',', env = "SHORTLIST_ALWAYS")]
    always: Vec<Pattern>,
    /// Never offer these tools
    #[arg(long, global = true, value_name = "TOOLS", value_delimiter = ',', env = "SHORTLIST_DENY")]
    deny: Vec<Pattern>,
    /// Offer these tools only to requests that select this toolset
    #[arg(long, global = true, value_name = "TOOLSET=TOOLS", value_parser = membership)]
    #[serde(skip)]
    only_in: Vec<(String, Vec<Pattern>)>,
    #[arg(skip)]
    toolsets: BTreeMap<String, Vec<Pattern>>,
}

fn membership(text: &str) -> Result<(String, Vec<Pattern>), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
    let (name, tools) = parts.ok_or("write it as TOOLSET=TOOLS, such as 'admin=reboot,delete_*'")?;
    Ok((name.trim().into(), tools.split(',').map(str::parse).collect::<Result<_, _>>()?))
}

impl Scopes {
    /// Both together, so that a flag never lifts a denial of the config file.
    pub fn and(mut self, other: Self) -> Self {
        self.always.extend(other.always);
        self.deny.extend(other.deny);
        self.only_in.extend(other.only_in.into_iter().chain(other.toolsets));
        self
    }

    fn members(&self) -> impl Iterator<Item = (&str, &Pattern)> {
        let toolsets = self.only_in.iter().map(|(name, tools)| (name, tools)).chain(&self.toolsets);
        toolsets.flat_map(|(name, tools)| tools.iter().map(move |pattern| (name.as_str(), pattern)))
    }

    pub fn check(&self, toolset: Option<&str>) -> Result<(), UnknownToolset> {
        let mut names: Vec<_> =
            self.only_in.iter().map(|(name, _)| name).chain(self.toolsets.keys()).collect();
        let Some(name) = toolset.filter(|name| !names.iter().any(|known| known == name)) else {
            return Ok(());
        };
        names.sort();
        names.dedup();
        let known = match &names[..] {
            [] => "define one with --only-in or under [scopes.toolsets]".into(),
            names => format!("the toolsets are {names:?}"),
        };
        Err(UnknownToolset { name: head(name, 100).into(), known })
    }

    pub fn offers(&self, tool: &Tool, toolset: Option<&str>) -> bool {
        let mut toolsets = self.members().filter(|(_, pattern)| pattern.matches(tool)).peekable();
        !self.deny.iter().any(|pattern| pattern.matches(tool))
            && (toolsets.peek().is_none() || toolsets.any(|(name, _)| Some(name) == toolset))
    }

    /// The tools of `catalog` that are offered under `toolset`.
    pub fn apply(&self, catalog: &Arc<Catalog>, toolset: Option<&str>) -> anyhow::Result<Arc<Catalog>> {
        let offered: Vec<_> =
            catalog.tools().iter().filter(|tool| self.offers(tool, toolset)).cloned().collect();
        Ok(if offered.len() == catalog.len() { catalog.clone() } else { Catalog::new(offered)?.into() })
    }

    pub fn is_always(&self, tool: &Tool) -> bool {
        self.always.iter().any(|pattern| pattern.matches(tool))
    }

    /// A mistyped denial denies nothing, so each pattern that names no tool is reported.
    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let patterns = self.always.iter().chain(&self.deny).chain(self.members().map(|(_, pattern)| pattern));
        let unused = patterns.filter(|pattern| !catalog.tools().iter().any(|tool| pattern.matches(tool)));
        unused.map(|pattern| format!("the scope {pattern} matches no tool of the catalog")).collect()
    }
}
