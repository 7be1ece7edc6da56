//! The examples that users add one by one, kept in one file for every process.
//!
//! Writers take turns under a lock and replace the file whole, so readers need none.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::watched::{VERSION, read_versioned};
use crate::base::paths;
use crate::base::text::head;
use crate::catalog::{Catalog, Tool};
use crate::retrieval::spoken;

const MAX_TEXT_BYTES: usize = 1000;
/// With the longest texts, this many still fit the size that a file may have.
const MAX_CORRECTIONS: usize = 5000;
/// Words that two ways of saying one request may differ in. Any other word can turn its meaning around.
const COURTESIES: [&str; 5] = ["please", "thanks", "kindly", "hey", "the"];
const OPENINGS: [&str; 3] = ["can you ", "could you ", "would you "];

/// A request, and the tool that serves it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Correction {
    pub text: String,
    pub tool: String,
    #[serde(default)]
    pub server: Option<String>,
}

impl Correction {
    /// Checks the text, and if `catalog` is given, that it has the tool.
    pub fn checked(self, catalog: Option<&Catalog>) -> Result<Self> {
        ensure!(self.text.len() <= MAX_TEXT_BYTES, "an example is over the limit of {MAX_TEXT_BYTES} bytes");
        let text =
            self.text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let text = text.collect::<Vec<_>>().join(" ");
        ensure!(!wording(&text).is_empty(), "an example needs the words of a request");
        let named = Tool::from_value(&serde_json::json!({"name": self.tool, "server": self.server}))?;
        let tool = match catalog.map(|catalog| (catalog, catalog.find(&named.name, named.server.as_deref())))
        {
            None => &named,
            Some((catalog, Some(tool))) => &catalog.tools()[tool],
            Some((catalog, None)) if named.server.is_none() && !catalog.named(&named.name).is_empty() => {
                bail!("several servers have a tool {named}; name the server too")
            }
            Some(_) => bail!("the catalog has no tool {named}"),
        };
        Ok(Self { text, tool: tool.name.clone(), server: tool.server.clone() })
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    corrections: Vec<Correction>,
}

pub(super) fn path() -> PathBuf {
    paths::state_dir().join("examples.json")
}

/// Oldest first.
pub fn list() -> Result<Vec<Correction>> {
    read(&path())
}

/// Stores a checked correction, in place of any with the same wording.
pub fn add(correction: Correction) -> Result<()> {
    change(|all| {
        take(all, &correction.text);
        let cure = "move some to a file for --examples";
        ensure!(all.len() < MAX_CORRECTIONS, "the limit of {MAX_CORRECTIONS} corrections is reached; {cure}");
        all.push(correction);
        Ok(())
    })
}

/// Returns the correction that had this wording, if one did.
pub fn remove(text: &str) -> Result<Option<Correction>> {
    change(|all| Ok(take(all, head(text, 2 * MAX_TEXT_BYTES))))
}

fn change<T>(edit: impl FnOnce(&mut Vec<Correction>) -> Result<T>) -> Result<T> {
    let path = path();
    let lock =
        fs::create_dir_all(paths::state_dir()).and_then(|()| File::create(path.with_extension("lock")));
    let lock = lock.and_then(|file| file.lock().map(|()| file));
    let _lock = lock.with_context(|| format!("cannot write {}", path.display()))?;
    let mut corrections = list()?;
    let result = edit(&mut corrections)?;
    paths::write_atomically(&path, &serde_json::to_vec_pretty(&Stored { version: VERSION, corrections })?)?;
    Ok(result)
}

fn take(all: &mut Vec<Correction>, text: &str) -> Option<Correction> {
    let words = wording(text);
    all.iter().position(|correction| wording(&correction.text) == words).map(|position| all.remove(position))
}

pub(super) fn read(path: &Path) -> Result<Vec<Correction>> {
    if path.exists() { Ok(read_versioned::<Stored>(path)?.corrections) } else { Ok(Vec::new()) }
}

/// A request without its case, punctuation and courtesies.
///
/// Embeddings cannot stand in for this: they put "lock the door" and "unlock the door" side by side.
pub(super) fn wording(text: &str) -> String {
    let text = spoken(&text.to_lowercase());
    let text = text.split(' ').filter(|word| !COURTESIES.contains(word)).collect::<Vec<_>>().join(" ");
    OPENINGS.iter().find_map(|opening| text.strip_prefix(opening)).unwrap_or(&text).to_owned()
}
