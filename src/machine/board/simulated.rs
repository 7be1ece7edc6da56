//! Simulated boards for tests, unpacked from `tests/boards/NAME.toml` into a temporary folder.
//!
//! The integration tests include this file by path, so it uses nothing from the crate.

use std::fs;
use std::path::{Path, PathBuf};

/// A folder to pass as `--sysfs-root`, removed when dropped.
pub struct Tree(tempfile::TempDir);

impl Tree {
    /// A machine that shows nothing at all.
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// One of the boards in `tests/boards`, where each table is a folder and each key a file.
    pub fn of(board: &str) -> Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/boards/{board}.toml"));
        let folders: toml::Table = fs::read_to_string(source).unwrap().parse().unwrap();
        let tree = Self::empty();
        for (folder, files) in &folders {
            for (name, content) in files.as_table().unwrap() {
                let text = content.as_str().map_or_else(|| content.to_string(), str::to_owned);
                tree.write(&format!("{folder}/{name}"), &text);
            }
        }
        tree
    }

    /// The folder that stands for `/`.
    pub fn folder(&self) -> PathBuf {
        self.0.path().to_owned()
    }

    /// Where an absolute path lies in the tree.
    pub fn path(&self, absolute: &str) -> PathBuf {
        self.0.path().join(absolute.trim_start_matches('/'))
    }

    /// Rewrites a file in place, so that a reader may find it empty for a moment.
    pub fn write(&self, absolute: &str, text: &str) {
        let path = self.path(absolute);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
}
