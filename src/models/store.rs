//! Large files on disk: checksums, locks between processes, free space and progress.

use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use sha2::{Digest as _, Sha256};
use tracing::info;

use crate::base::digest::Digest;
use crate::base::paths;

const MAKE_ROOM: &str = "free some space, or point XDG_CACHE_HOME and HF_HOME at a larger disk";

pub fn sha256(path: &Path) -> Result<String> {
    let hash = || -> io::Result<Digest> {
        let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 1 << 20]);
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(Digest(hasher.finalize().into())),
                read => hasher.update(&buffer[..read]),
            }
        }
    };
    Ok(hash().with_context(|| format!("cannot read {}", path.display()))?.to_string())
}

/// [`sha256`], kept in `notes` for as long as the file's size and modification time stay the same.
pub fn cached_sha256(path: &Path, notes: &Path) -> Result<String> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    let stamp = format!("{} {}.{} ", metadata.len(), metadata.mtime(), metadata.mtime_nsec());
    let note = notes.join(Digest::of([path.as_os_str().as_bytes()]).to_string());
    // A note that is cut or garbled says nothing about the file.
    if let Some(known) = fs::read_to_string(&note).unwrap_or_default().strip_prefix(&stamp)
        && known.len() == 2 * size_of::<Digest>()
        && known.bytes().all(|byte| byte.is_ascii_hexdigit())
    {
        return Ok(known.to_owned());
    }
    let digest = sha256(path)?;
    // A read-only cache costs time on the next start, and nothing else.
    let _ = paths::write_atomically(&note, format!("{stamp}{digest}").as_bytes());
    Ok(digest)
}

/// The user's folder for [`cached_sha256`].
pub fn checksum_cache() -> PathBuf {
    paths::cache_dir().join("checksums")
}

/// Waits for sole use of `folder`, which it creates. The lock ends with the returned file or the process.
pub fn lock(folder: &Path, model: &str) -> Result<File> {
    let take = || -> io::Result<File> {
        fs::create_dir_all(folder)?;
        let file = File::open(folder)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                info!("Waiting for another pull before {model}");
                file.lock()?;
            }
            outcome => outcome?,
        }
        Ok(file)
    };
    take().with_context(|| format!("cannot write to {}", folder.display()))
}

/// Fails before any work is done if `folder` lacks room for `bytes` more.
pub fn require_space(folder: &Path, bytes: u64) -> Result<()> {
    let path = CString::new(folder.as_os_str().as_bytes())?;
    let mut stats = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: both pointers are valid for the call, and `stats` is read only after success filled it.
    let stats =
        unsafe { (libc::statvfs(path.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init()) };
    // Some network file systems report no size at all; there the writes themselves will tell.
    let Some(stats) = stats.filter(|stats| stats.f_blocks > 0) else { return Ok(()) };
    let free = stats.f_bavail.saturating_mul(stats.f_frsize);
    ensure!(
        free >= bytes,
        "the disk is too full: {} needs {} and has {} free; {MAKE_ROOM}",
        folder.display(),
        DecimalBytes(bytes),
        DecimalBytes(free)
    );
    Ok(())
}

/// Adds the cure to an error that a full disk caused.
pub fn explain_full_disk(error: anyhow::Error) -> anyhow::Error {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    if causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
        return error.context(format!("the disk is full; {MAKE_ROOM}"));
    }
    error
}

/// Gives a finished file its real name, so that a power cut leaves it whole or absent.
pub fn publish(finished: &Path, path: &Path) -> Result<()> {
    File::open(finished)
        .and_then(|file| file.sync_all())
        .and_then(|()| fs::rename(finished, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A bar on stderr, drawn only on a terminal and cleared when dropped.
pub fn progress(label: &str, bytes: u64) -> ProgressBar {
    let template = "  {msg:22} [{bar:28}] {decimal_bytes}/{decimal_total_bytes}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(bytes)
        .with_style(style)
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_checksum_is_remembered_until_the_size_or_time_changes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let checksum = |content: &str, time| {
            fs::write(&path, content).unwrap();
            File::open(&path).unwrap().set_modified(time).unwrap();
            cached_sha256(&path, folder.path()).unwrap()
        };
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(checksum("abc", SystemTime::UNIX_EPOCH), abc);
        assert_eq!(checksum("xyz", SystemTime::UNIX_EPOCH), abc);
        assert_eq!(checksum("abcd", SystemTime::UNIX_EPOCH), sha256(&path).unwrap());
        assert_eq!(checksum("wxyz", SystemTime::now()), sha256(&path).unwrap());
    }

    #[test]
    fn a_note_that_is_cut_or_garbled_is_made_again() {
        let (file, notes) = (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap());
        let right = cached_sha256(file.path(), notes.path()).unwrap();
        let note = fs::read_dir(&notes).unwrap().next().unwrap().unwrap().path();
        let whole = fs::read(&note).unwrap();
        for (lost, filler) in [(1, 0), (64, 0), (10, 10), (whole.len(), 0)] {
            fs::write(&note, [&whole[..whole.len() - lost], &vec![0; filler]].concat()).unwrap();
            assert_eq!(cached_sha256(file.path(), notes.path()).unwrap(), right);
            assert_eq!(fs::read(&note).unwrap(), whole);
        }
    }

    #[test]
    fn a_full_disk_is_named_before_and_during_a_write() {
        let early = require_space(&std::env::temp_dir(), u64::MAX).unwrap_err();
        assert!(early.to_string().starts_with("the disk is too full"), "{early}");
        let write = File::options().write(true).open("/dev/full").unwrap().write_all(b"x");
        let late = explain_full_disk(write.context("cannot write").unwrap_err());
        assert!(late.to_string().starts_with("the disk is full"), "{late}");
    }
}
