//! Keeps prefix states across restarts, within a budget.
//!
//! A file is a checksum and a state. Its name covers the model, the settings and the library version
//! as well as the tokens. A torn or foreign file fails the checksum and is computed again, so writes
//! need no `fsync`.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use crate::base::digest::Digest;

pub struct PrefixDisk {
    folder: PathBuf,
    identity: Digest,
    max_bytes: u64,
    /// An upper estimate of the folder's size, once it has been measured.
    bytes: Option<u64>,
    failed: bool,
}

impl PrefixDisk {
    pub fn new(folder: PathBuf, identity: Digest, max_bytes: u64) -> Self {
        Self { folder, identity, max_bytes, bytes: None, failed: false }
    }

    pub fn has(&self, key: &Digest) -> bool {
        self.path(key).exists()
    }

    pub fn read(&self, key: &Digest) -> Option<Vec<u8>> {
        let path = self.path(key);
        let mut file = File::open(&path).ok()?;
        let (mut checksum, mut state) = ([0; 32], Vec::new());
        let read = file.read_exact(&mut checksum).and_then(|()| file.read_to_end(&mut state));
        if read.is_err() || checksum != self.checksum(key, &state) {
            _ = fs::remove_file(path);
            return None;
        }
        // The time of last use orders eviction; failing to set it only makes that less exact.
        _ = file.set_modified(SystemTime::now());
        Some(state)
    }

    /// Saves a state. After a failure this warns once and stops trying: answers do not need the disk.
    pub fn write(&mut self, key: &Digest, state: &[u8]) {
        if self.failed || state.len() as u64 > self.max_bytes || self.has(key) {
            return;
        }
        if let Err(error) = self.try_write(key, state) {
            tracing::warn!("prefixes are not saved in {}: {error}", self.folder.display());
            self.failed = true;
        }
    }

    fn try_write(&mut self, key: &Digest, state: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&self.checksum(key, state))?;
        file.write_all(state)?;
        file.persist(self.path(key))?;
        self.bytes = match self.bytes.map(|bytes| bytes + 32 + state.len() as u64) {
            Some(bytes) if bytes <= self.max_bytes => Some(bytes),
            _ => Some(self.evict()?),
        };
        Ok(())
    }

    /// Removes the least recently used files until the rest fit, and returns their size.
    fn evict(&self) -> io::Result<u64> {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        files.sort();
        let mut bytes: u64 = files.iter().map(|(_, size, _)| size).sum();
        for (_, size, path) in files {
            if bytes > self.max_bytes && fs::remove_file(path).is_ok() {
                bytes -= size;
            }
        }
        Ok(bytes)
    }

    fn checksum(&self, key: &Digest, state: &[u8]) -> [u8; 32] {
        Digest::of([&self.identity.0[..], &key.0, state]).0
    }

    fn path(&self, key: &Digest) -> PathBuf {
        self.folder.join(Digest::of([self.identity.0, key.0]).to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_foreign_state_is_not_returned() {
        let folder = tempfile::tempdir().unwrap();
        let open = |identity| PrefixDisk::new(folder.path().into(), Digest::of([identity]), 1000);
        let (mut disk, key) = (open("model"), Digest::of(["tokens"]));
        disk.write(&key, b"state");
        assert_eq!(open("model").read(&key).unwrap(), b"state");
        assert_eq!(open("other model").read(&key), None);

        let mut bytes = fs::read(disk.path(&key)).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(disk.path(&key), bytes).unwrap();
        assert_eq!(disk.read(&key), None);
        assert!(!disk.has(&key));
    }

    #[test]
    fn the_folder_stays_within_its_budget() {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = PrefixDisk::new(folder.path().into(), Digest::of(["model"]), 1000);
        (0..10).for_each(|n| disk.write(&Digest::of([[n]]), &[n; 200]));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 4);
    }
}
