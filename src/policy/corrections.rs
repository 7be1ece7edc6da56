//! The examples that users add one by one, kept in one file for every process.
//!
//! Writers take turns under a lock and replace the file whole, so readers need none. A damaged file is set
//! aside, and the corrections that can still be read in it are kept.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::watched::{MAX_FILE_BYTES, VERSION, Watched, read_versioned};
use crate::base::document::NewerVersion;
use crate::base::paths;
use crate::base::text::head;
use crate::catalog::{Catalog, Tool};
use crate::retrieval::spoken;

const MAX_TEXT_BYTES: usize = 1000;
/// With the longest texts, this many still fit the size that a file may have.
const MAX_CORRECTIONS: usize = 5000;
/// Room for the longest text and names, with every character escaped.
const MAX_STORED_BYTES: usize = 16 << 10;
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

fn path() -> PathBuf {
    paths::state_dir().join("examples.json")
}

/// Oldest first.
pub fn list() -> Result<Vec<Correction>> {
    read(&path()).or_else(|_| lock().and_then(|_lock| read_or_repair()))
}

/// Follows the file. While it does, damage is only reported, since it may be an editor's save in progress.
pub(super) fn watch() -> Result<Watched<Vec<Correction>>> {
    let corrections = match list() {
        Err(error) if !error.is::<NewerVersion>() => {
            warn!("{error:#}");
            salvage(&path()).unwrap_or_default()
        }
        outcome => outcome?,
    };
    Ok(Watched::starting_with(corrections, &path(), read))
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
    let _lock = lock()?;
    let mut corrections = read_or_repair()?;
    let result = edit(&mut corrections)?;
    write(corrections).map(|()| result)
}

fn lock() -> Result<File> {
    let file =
        fs::create_dir_all(paths::state_dir()).and_then(|()| File::create(path().with_extension("lock")));
    let locked = file.and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot write {}", path().display()))
}

fn write(corrections: Vec<Correction>) -> Result<()> {
    paths::write_atomically(&path(), &serde_json::to_vec_pretty(&Stored { version: VERSION, corrections })?)
}

/// The caller holds the lock.
fn read_or_repair() -> Result<Vec<Correction>> {
    let damage = match read(&path()) {
        Err(error) if !error.is::<NewerVersion>() => error,
        outcome => return outcome,
    };
    let kept = salvage(&path()).with_context(|| format!("cannot read {}", path().display()))?;
    let (aside, count) = (paths::set_aside(&path())?, kept.len());
    warn!("{damage:#}; it is set aside as {}, and {count} of its corrections could be kept", aside.display());
    write(kept.clone()).map(|()| kept)
}

/// Each whole correction in a file, whatever lies around it.
fn salvage(path: &Path) -> Result<Vec<Correction>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    let correction_at = |start: usize| {
        let rest = &bytes[start..bytes.len().min(start + MAX_STORED_BYTES)];
        Correction::deserialize(&mut serde_json::Deserializer::from_slice(rest)).ok()
    };
    let starts = (0..bytes.len()).filter(|&at| bytes[at] == b'{');
    Ok(starts.filter_map(correction_at).take(MAX_CORRECTIONS).collect())
}

fn take(all: &mut Vec<Correction>, text: &str) -> Option<Correction> {
    let words = wording(text);
    all.iter().position(|correction| wording(&correction.text) == words).map(|position| all.remove(position))
}

fn read(path: &Path) -> Result<Vec<Correction>> {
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
