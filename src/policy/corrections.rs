//! The examples that users add one by one, kept in one file for every process.
//!
//! Writers take turns under a lock and replace the file whole, so readers need none.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::watched::{VERSION, read_versioned};
use super::wording::wording;
use crate::base::paths;
use crate::base::text::head;
use crate::catalog::{Catalog, Tool};

const MAX_TEXT_BYTES: usize = 1000;
/// With the longest texts, this many still fit the size that a file may have.
const MAX_CORRECTIONS: usize = 5000;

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

pub struct Corrections {
    pub(super) path: PathBuf,
}

impl Corrections {
    pub fn in_state_dir() -> Self {
        Self { path: paths::state_dir().join("examples.json") }
    }

    /// Oldest first.
    pub fn list(&self) -> Result<Vec<Correction>> {
        read(&self.path)
    }

    /// Stores a checked correction, in place of any with the same wording.
    pub fn add(&self, correction: Correction) -> Result<()> {
        self.change(|all| {
            remove(all, &correction.text);
            ensure!(
                all.len() < MAX_CORRECTIONS,
                "the limit of {MAX_CORRECTIONS} corrections is reached; move some to a file for --examples"
            );
            all.push(correction);
            Ok(())
        })
    }

    /// Returns the correction that had this wording, if one did.
    pub fn remove(&self, text: &str) -> Result<Option<Correction>> {
        self.change(|all| Ok(remove(all, head(text, 2 * MAX_TEXT_BYTES))))
    }

    fn change<T>(&self, edit: impl FnOnce(&mut Vec<Correction>) -> Result<T>) -> Result<T> {
        let unwritable = || format!("cannot write {}", self.path.display());
        self.path.parent().map(fs::create_dir_all).transpose().with_context(unwritable)?;
        let lock = File::create(self.path.with_extension("lock")).with_context(unwritable)?;
        lock.lock().with_context(unwritable)?;
        let mut corrections = self.list()?;
        let result = edit(&mut corrections)?;
        let json = serde_json::to_vec_pretty(&Stored { version: VERSION, corrections })?;
        paths::write_atomically(&self.path, &json).with_context(unwritable)?;
        Ok(result)
    }
}

fn remove(all: &mut Vec<Correction>, text: &str) -> Option<Correction> {
    let words = wording(text);
    all.iter().position(|correction| wording(&correction.text) == words).map(|position| all.remove(position))
}

pub(super) fn read(path: &Path) -> Result<Vec<Correction>> {
    if path.exists() { Ok(read_versioned::<Stored>(path)?.corrections) } else { Ok(Vec::new()) }
}
