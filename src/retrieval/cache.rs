//! Keeps vectors by the digest of their text, on disk and in memory.
//!
//! The cache only ever saves time. Processes share it through SQLite's locks, a damaged row or file is
//! rebuilt, and a disk that cannot be written costs one warning.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use clru::CLruCache;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};
use tracing::warn;

use super::Embedder;
use super::vectors::Vector;
use crate::base::digest::Digest;
use crate::base::paths;
use crate::base::sync::lock;

/// Part of the file's name. Raise it when the same text would give different bytes.
const FORMAT: u32 = 1;
const MEMORY_BYTES: usize = 16 << 20;
/// What an entry in memory costs beside its values: key, links and allocations.
const ENTRY_BYTES: usize = 128;
/// About 250 MB at 384 dimensions. Beyond it, the rows written longest ago go.
const MAX_ROWS: i64 = 500_000;
const CHECK_BYTES: usize = 8;

/// Where newly computed vectors are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persist {
    Disk,
    /// For tools that arrive in requests, which must not fill the disk.
    MemoryOnly,
}

/// The vectors of one embedding model.
pub struct VectorCache {
    pub(super) identity: Digest,
    dimensions: usize,
    state: Mutex<State>,
}

struct State {
    memory: CLruCache<Digest, Vector>,
    path: PathBuf,
    disk: Option<Connection>,
    has_warned: bool,
}

impl VectorCache {
    /// Opens the user's cache for this model.
    pub fn open(embedder: &Embedder) -> Self {
        Self::open_in(&paths::cache_dir().join("embeddings"), embedder)
    }

    pub fn open_in(folder: &Path, embedder: &Embedder) -> Self {
        let (identity, dimensions) = (embedder.identity(), embedder.dimensions());
        let entries = MEMORY_BYTES / (dimensions + ENTRY_BYTES);
        let memory =
            CLruCache::with_memory(entries.try_into().expect("a vector is smaller than the budget"), 0);
        let path = folder.join(format!("{}-v{FORMAT}.sqlite", &identity.to_string()[..16]));
        let state = Mutex::new(State { memory, path, disk: None, has_warned: false });
        Self { identity, dimensions, state }
    }

    /// The vector of each key, where it is known.
    pub(super) fn get(&self, keys: &[Digest]) -> Vec<Option<Vector>> {
        let mut state = lock(&self.state);
        let mut found: Vec<_> = keys.iter().map(|key| state.memory.get(key).cloned()).collect();
        if found.iter().all(Option::is_some) {
            return found;
        }
        state.with_disk(|disk| {
            let transaction = disk.transaction()?;
            let mut select = transaction.prepare_cached("SELECT vector FROM vectors WHERE key = ?1")?;
            for (key, slot) in keys.iter().zip(&mut found).filter(|(_, slot)| slot.is_none()) {
                let read = |row: &rusqlite::Row| {
                    Ok(row.get_ref(0)?.as_blob().ok().and_then(|bytes| decode(key, bytes, self.dimensions)))
                };
                *slot = select.query_row([&key.0], read).optional()?.flatten();
            }
            Ok(())
        });
        found
    }

    pub(super) fn put(&self, entries: Vec<(Digest, Vector)>, persist: Persist) {
        let mut state = lock(&self.state);
        if persist == Persist::MemoryOnly || !state.with_disk(|disk| write(disk, &entries)) {
            for (key, vector) in entries {
                state.memory.put(key, vector);
            }
        }
    }
}

impl State {
    /// Whether `work` succeeded, on a new file if the old one was damaged.
    fn with_disk(&mut self, mut work: impl FnMut(&mut Connection) -> Result<()>) -> bool {
        let mut outcome = self.attempt(&mut work);
        if outcome.as_ref().is_err_and(is_damage) && std::fs::remove_file(&self.path).is_ok() {
            outcome = self.attempt(&mut work);
        }
        if let Err(error) = &outcome
            && !std::mem::replace(&mut self.has_warned, true)
        {
            warn!(
                "embeddings cannot be kept in {}, so each start computes them: {error}",
                self.path.display()
            );
        }
        outcome.is_ok()
    }

    /// A connection that failed is dropped, so the next attempt sees a file that was replaced.
    fn attempt(&mut self, work: &mut impl FnMut(&mut Connection) -> Result<()>) -> Result<()> {
        let mut disk = self.disk.take().map_or_else(|| connect(&self.path), Ok)?;
        work(&mut disk)?;
        self.disk = Some(disk);
        Ok(())
    }
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    // `Unknown` is SQLite's plain error, which fixed statements meet only in a mangled schema or header.
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown))
}

fn connect(path: &Path) -> Result<Connection> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let disk = Connection::open(path)?;
    disk.busy_timeout(Duration::from_secs(5))?;
    // Damage is detected and repaired, so a write need not wait for the disk.
    disk.execute_batch(
        "PRAGMA synchronous = OFF;
         CREATE TABLE IF NOT EXISTS vectors (key BLOB NOT NULL UNIQUE, vector BLOB NOT NULL)",
    )?;
    Ok(disk)
}

fn write(disk: &mut Connection, entries: &[(Digest, Vector)]) -> Result<()> {
    let transaction = disk.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for (key, vector) in entries {
        let mut insert = transaction.prepare_cached("INSERT OR REPLACE INTO vectors VALUES (?1, ?2)")?;
        insert.execute((&key.0, encode(key, vector)))?;
    }
    transaction
        .execute("DELETE FROM vectors WHERE rowid <= ?1", [transaction.last_insert_rowid() - MAX_ROWS])?;
    Ok(transaction.commit()?)
}

/// The scale, the values, then a check of both, since SQLite does not notice a changed byte.
fn encode(key: &Digest, vector: &Vector) -> Vec<u8> {
    let mut bytes = vector.scale.to_le_bytes().to_vec();
    bytes.extend(vector.values.iter().map(|value| value.cast_unsigned()));
    bytes.extend_from_slice(&Digest::of([&key.0[..], &bytes]).0[..CHECK_BYTES]);
    bytes
}

fn decode(key: &Digest, bytes: &[u8], dimensions: usize) -> Option<Vector> {
    let (body, check) = bytes.split_last_chunk::<CHECK_BYTES>()?;
    let (scale, values) = body.split_first_chunk()?;
    (values.len() == dimensions && Digest::of([&key.0[..], body]).0.starts_with(check)).then(|| Vector {
        scale: f32::from_le_bytes(*scale),
        values: values.iter().map(|value| value.cast_signed()).collect(),
    })
}
