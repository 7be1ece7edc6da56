//! Where shortlist keeps its files, following the XDG base directory rules.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The folder for whatever can be rebuilt: converted models, embeddings, prefixes.
pub fn cache_dir() -> PathBuf {
    base("XDG_CACHE_HOME", ".cache").join("shortlist")
}

/// The folder for what users store: the query log and examples.
pub fn state_dir() -> PathBuf {
    base("XDG_STATE_HOME", ".local/state").join("shortlist")
}

/// The folder of the user's `config.toml`.
pub fn config_dir() -> PathBuf {
    base("XDG_CONFIG_HOME", ".config").join("shortlist")
}

fn base(variable: &str, under_home: &str) -> PathBuf {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(under_home))
}

/// Replaces `path` whole or not at all, power cuts included. Creates its folder if needed.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = match path.parent() {
        Some(parent) if !parent.as_os_str().is_empty() => parent,
        _ => Path::new("."),
    };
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
