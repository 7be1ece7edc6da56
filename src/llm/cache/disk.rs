//! Keeps prefix states across restarts, within a budget.
//!
//! A file is a checksum and a state. Its name covers the model, the settings and the library version
//! as well as the tokens. A torn or foreign file fails the checksum and is computed again, so writes
//! need no `fsync`.
//!
//! When the folder is full, a state takes the place only of those that were used less. So a catalog that is far
//! larger than the budget keeps its most used tools, and does not wear the storage out.

use std::collections::HashMap;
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
    /// How many requests of this process have used each file, whether or not it was kept.
    uses: HashMap<PathBuf, u32>,
    failed: bool,
}

impl PrefixDisk {
    pub fn new(folder: PathBuf, identity: Digest, max_bytes: u64) -> Self {
        Self { folder, identity, max_bytes, bytes: None, uses: HashMap::new(), failed: false }
    }

    pub fn note_use(&mut self, key: &Digest) {
        let uses = self.uses.entry(self.path(key)).or_default();
        *uses = uses.saturating_add(1);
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
        if self.failed || self.has(key) {
            return;
        }
        if let Err(error) = self.try_write(key, state) {
            tracing::warn!("prefixes are not saved in {}: {error}", self.folder.display());
            self.failed = true;
        }
    }

    fn try_write(&mut self, key: &Digest, state: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        if self.make_room(key, 32 + state.len() as u64)? {
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&self.checksum(key, state))?;
            file.write_all(state)?;
            file.persist(self.path(key))?;
        }
        Ok(())
    }

    /// Removes the least used files, the oldest of them first, if that makes room for `size` bytes.
    fn make_room(&mut self, key: &Digest, size: u64) -> io::Result<bool> {
        if let Some(bytes) = self.bytes.as_mut().filter(|bytes| **bytes + size <= self.max_bytes) {
            *bytes += size;
            return Ok(true);
        }
        let uses = |path: &PathBuf| self.uses.get(path).copied().unwrap_or(0);
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((uses(&entry.path()), metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter_map(describe).collect();
        files.sort();
        // Files that this process has not used may be those of another catalog, so they make way for any.
        let (spare, kept) =
            files.split_at(files.partition_point(|file| file.0 < uses(&self.path(key)).max(1)));
        let [spare_bytes, kept_bytes] =
            [spare, kept].map(|files| files.iter().map(|file| file.2).sum::<u64>());
        let fits = kept_bytes + size <= self.max_bytes;
        let mut bytes = spare_bytes + kept_bytes + if fits { size } else { 0 };
        for (_, _, size, path) in spare {
            if bytes > self.max_bytes && fs::remove_file(path).is_ok() {
                bytes -= size;
            }
        }
        self.bytes = Some(bytes);
        Ok(fits)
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

    #[test]
    fn a_full_folder_keeps_the_most_used_and_is_seldom_written() {
        let folder = tempfile::tempdir().unwrap();
        let mut disk = PrefixDisk::new(folder.path().into(), Digest::of(["model"]), 1000);
        let (mut rng, mut writes) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..1000 {
            let key = Digest::of([[if rng.bool() { rng.u8(..3) } else { rng.u8(3..) }]]);
            disk.note_use(&key);
            let was_there = disk.has(&key);
            disk.write(&key, &[0; 200]);
            writes += usize::from(!was_there && disk.has(&key));
        }
        assert!((0..3).all(|n| disk.has(&Digest::of([[n]]))));
        assert!(writes < 30, "{writes} of about 500 misses were written");
    }
}
