//! Reads the file of `--values`.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::list::{Item, List};
use crate::policy::watched::read_versioned;

/// Every value is compared with every request.
pub(super) const MAX_VALUES: usize = 20_000;
pub(super) const MAX_NAME_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    lists: Vec<ListEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ListEntry {
    /// `PARAMETER` of any tool, or `TOOLS.PARAMETER`.
    parameters: Vec<String>,
    values: Vec<String>,
    #[serde(default)]
    aliases: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    with: BTreeMap<String, BTreeMap<String, String>>,
}

pub(super) fn read(path: &Path) -> Result<Vec<List>> {
    let file: File = read_versioned(path)?;
    let count: usize = file.lists.iter().map(|list| list.values.len()).sum();
    ensure!(count <= MAX_VALUES, "{} has {count} values, and the limit is {MAX_VALUES}", path.display());
    let checked = |(entry, number): (ListEntry, usize)| {
        entry.checked().with_context(|| format!("in list {number} of {}", path.display()))
    };
    file.lists.into_iter().zip(1..).map(checked).collect()
}

impl ListEntry {
    fn checked(mut self) -> Result<List> {
        ensure!(!self.parameters.is_empty(), "`parameters` is empty");
        let parameter = |text: &String| {
            let (tools, name) = text.rsplit_once('.').unwrap_or(("*", text));
            Ok((tools.parse().map_err(anyhow::Error::msg)?, name.to_owned()))
        };
        let parameters = self.parameters.iter().map(parameter).collect::<Result<_>>()?;
        let selectors: BTreeSet<_> = self.with.values().flat_map(|with| with.keys().cloned()).collect();
        let (mut items, mut seen) = (Vec::new(), HashSet::new());
        for value in self.values.iter().filter(|value| seen.insert(*value)) {
            let names = [value.clone()].into_iter().chain(self.aliases.remove(value).unwrap_or_default());
            let with = self.with.remove(value).unwrap_or_default();
            let names: Vec<_> = names.collect();
            let is_short = names.iter().all(|name| name.len() <= MAX_NAME_BYTES);
            ensure!(is_short, "a value or alias is over the limit of {MAX_NAME_BYTES} bytes");
            let item = Item::new(names, with.into_iter().map(|(key, value)| (key, vec![value])));
            ensure!(
                !item.phrases.iter().all(Vec::is_empty),
                "{value:?} has no word to say; give it an alias"
            );
            items.push(item);
        }
        if let Some(stray) = self.aliases.keys().chain(self.with.keys()).next() {
            bail!("{stray:?} is under `aliases` or `with`, but is not one of the `values`");
        }
        Ok(List { parameters, items, selectors: selectors.into_iter().collect(), ..List::default() })
    }
}
