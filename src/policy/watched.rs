//! Files that are read again when they change.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use tracing::warn;

use crate::base::document::{self, Header};
use crate::base::sync::lock;

/// The format version of the files of examples, corrections and values.
pub const VERSION: u32 = 1;
pub(super) const MAX_FILE_BYTES: u64 = 16 << 20;

/// A file's inode, size and time of change. Absent if the file is.
type Stamp = Option<(u64, u64, i64, i64)>;

/// The parsed contents of a file. Each access checks the file with one `stat`, so no thread has to watch it.
pub struct Watched<T> {
    path: PathBuf,
    read: fn(&Path) -> Result<T>,
    last: Mutex<(Stamp, Arc<T>)>,
}

impl<T> Watched<T> {
    pub fn load(path: &Path, read: fn(&Path) -> Result<T>) -> Result<Self> {
        let last = Mutex::new((stamp(path), Arc::new(read(path)?)));
        Ok(Self { path: path.into(), read, last })
    }

    /// Uses `contents` until the file can be read.
    pub fn starting_with(contents: T, path: &Path, read: fn(&Path) -> Result<T>) -> Self {
        Self { path: path.into(), read, last: Mutex::new((None, Arc::new(contents))) }
    }

    /// The same `Arc` until the file changes. A change that cannot be read is reported once, and ignored.
    pub fn current(&self) -> Arc<T> {
        let mut last = lock(&self.last);
        let now = stamp(&self.path);
        if last.0 != now {
            last.0 = now;
            match (self.read)(&self.path) {
                Ok(contents) => last.1 = Arc::new(contents),
                Err(error) => warn!("{error:#}; its earlier contents stay in use"),
            }
        }
        last.1.clone()
    }
}

fn stamp(path: &Path) -> Stamp {
    // A pipe can be read only once.
    let file = path.metadata().ok().filter(|file| file.is_file())?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

/// Reads a YAML or JSON file whose `version`, if it has one, is not newer than ours.
pub fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = document::read(path, MAX_FILE_BYTES)?;
    document::from_yaml_or_json::<Header>(&text).unwrap_or_default().check(path, VERSION)?;
    document::from_yaml_or_json(&text).with_context(|| format!("in {}", path.display()))
}
