//! Where shortlist keeps its files, following the XDG base directory rules.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The folder for whatever can be rebuilt: converted models, embeddings, prefixes.
pub fn cache_dir() -> PathBuf {
    base("XDG_CACHE_HOME", ".cache")
}

/// The folder for what users store: the query log and examples.
pub fn state_dir() -> PathBuf {
    base("XDG_STATE_HOME", ".local/state")
}

/// The folder of the user's `config.toml`.
pub fn config_dir() -> PathBuf {
    base("XDG_CONFIG_HOME", ".config")
}

fn base(variable: &str, under_home: &str) -> PathBuf {
    let base = env::var_os(variable).filter(|value| !value.is_empty());
    base.map_or_else(|| env::home_dir().unwrap_or_default().join(under_home), PathBuf::from).join("shortlist")
}

/// Replaces `path` whole or not at all, power cuts included. Creates its folder if needed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    // Temporary files are private by default; the result should follow the umask like any other file.
    let mut file = tempfile::Builder::new()
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666))
        .tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
