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

/// `path`, with the home folder in place of a leading `~`, as a shell reads it.
pub fn expand_home(path: impl AsRef<Path>) -> PathBuf {
    match (path.as_ref().strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.as_ref().into(),
    }
}

/// `path` with `suffix` at the end of its name.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Keeps a damaged file for whoever wants to recover it, and never over an earlier one. Returns its new path.
pub fn set_aside(path: &Path) -> Result<PathBuf> {
    let mut names =
        (jiff::Timestamp::now().as_second()..).map(|time| with_suffix(path, &format!(".damaged-{time}")));
    let aside = names.find(|name| !name.exists()).expect("the names never end");
    std::fs::rename(path, &aside).with_context(|| format!("cannot set aside {}", path.display()))?;
    Ok(aside)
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
