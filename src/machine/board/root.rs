//! The folder that stands for `/`, and the one way in which kernel files are read.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// More than `/proc/cpuinfo` holds on the largest machines.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Where `/sys`, `/proc`, `/etc` and `/var` are found: `/`, or the `--sysfs-root` of a simulated board.
#[derive(Clone, Debug, Default)]
pub struct Root(Option<PathBuf>);

impl Root {
    /// The real machine for `None` or `/`, otherwise a simulated one.
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self(folder.filter(|folder| folder != Path::new("/")))
    }

    /// Whether figures read under this root must be marked as simulated.
    pub fn is_simulated(&self) -> bool {
        self.0.is_some()
    }

    /// Where an absolute path lies under this root.
    pub fn path(&self, absolute: &str) -> PathBuf {
        self.0.as_deref().unwrap_or(Path::new("/")).join(absolute.trim_start_matches('/'))
    }

    pub(super) fn text(&self, absolute: &str) -> Option<String> {
        read_text(&self.path(absolute)).ok()
    }
}

/// Reads a small kernel file afresh, without the blanks and NULs around its text.
///
/// A pipe or device in its place is an error, not a wait.
pub fn read_text(path: &Path) -> io::Result<String> {
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim_matches(|c: char| c.is_whitespace() || c == '\0').to_owned())
}

pub(super) fn read_number<T: FromStr>(path: &Path) -> Option<T> {
    read_text(path).ok()?.parse().ok()
}

/// The entries of `folder` whose names start with `prefix`, sorted. Empty if it cannot be listed.
pub fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut found: Vec<_> = named.map(|entry| entry.path()).collect();
    found.sort();
    found
}
