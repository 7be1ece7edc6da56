//! The log of records: one SQLite file, with a version and a size beyond which the oldest rows go.
//!
//! It is written through a write-ahead log, so a crash loses at most the last rows, and it can be read
//! while the daemon runs.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::tool_list::ToolList;
use crate::router::Record;

const VERSION: i64 = 1;
/// Tells this file from another program's database: `SHLG`.
const APPLICATION_ID: i64 = 0x5348_4c47;
const PATIENCE: Duration = Duration::from_secs(2);
/// A full log drops this share of its rows at once, so that it does not drop one for each that it takes.
const TRIM_DIVISOR: i64 = 10;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, entry TEXT NOT NULL, baseline TEXT, tools TEXT
    );
    CREATE TABLE IF NOT EXISTS tool_lists (digest TEXT PRIMARY KEY, json TEXT NOT NULL);";

/// One answered request.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub version: i64,
    /// RFC 3339, in UTC.
    pub time: String,
    pub record: Record,
    pub calls: Vec<LoggedCall>,
    /// Like `text` and the calls' arguments, only with `--log-text`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub messages: Option<Vec<Value>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
}

#[derive(Serialize, Deserialize)]
pub struct LoggedCall {
    pub name: String,
    pub server: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arguments: Option<Value>,
}

/// How the full list answered the same request.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Baseline {
    Answered { record: Box<Record>, calls: Vec<LoggedCall>, same_calls: bool },
    Failed { error: Failure },
}

#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
}

impl Entry {
    pub(super) fn now(record: Record, calls: Vec<LoggedCall>) -> Self {
        let time = format!("{:.3}", jiff::Timestamp::now());
        Self { version: VERSION, time, record, calls, messages: None, text: None, baseline: None }
    }
}

/// The file is not for this program to change.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Foreign(String);

fn check_format(database: &Connection, path: &Path) -> Result<()> {
    let number = |sql| database.query_row(sql, [], |row| row.get::<_, i64>(0));
    let (path, version) = (path.display(), number("PRAGMA user_version")?);
    let is_ours = number("PRAGMA application_id")? == APPLICATION_ID;
    ensure!(
        is_ours || number("SELECT count(*) FROM sqlite_schema")? == 0,
        Foreign(format!("{path} is a database of some other program, not a log"))
    );
    ensure!(
        version <= VERSION,
        Foreign(format!("the log {path} has version {version}, and this shortlist reads up to {VERSION}"))
    );
    Ok(())
}

/// Writes the log. After a failure it opens the file anew, so it recovers when the disk does.
pub(super) struct Writer {
    path: PathBuf,
    max_bytes: u64,
    database: Option<Connection>,
}

impl Writer {
    pub fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, max_bytes, database: None }
    }

    pub fn open(&mut self) -> Result<()> {
        self.write(|_| Ok(()))
    }

    pub fn append(&mut self, entry: &Entry, tools: Option<&ToolList>) -> Result<()> {
        let (json, digest) = (serde_json::to_string(entry)?, tools.map(|list| list.digest.to_string()));
        let bytes = json.len() + tools.map_or(0, |list| list.json.len());
        ensure!(bytes as u64 <= self.max_bytes / 2, "an entry of {bytes} bytes is over half of --log-size");
        self.write(|database| {
            if let Some(list) = tools {
                let insert = "INSERT OR IGNORE INTO tool_lists VALUES (?1, ?2)";
                database.execute(insert, params![digest, list.json])?;
            }
            let insert = "INSERT INTO entries (id, entry, tools) VALUES (?1, ?2, ?3)";
            Ok(database.execute(insert, params![entry.record.id, json, digest]).map(drop)?)
        })
    }

    pub fn add_baseline(&mut self, id: &str, baseline: &Baseline) -> Result<()> {
        let (update, json) =
            ("UPDATE entries SET baseline = ?2 WHERE id = ?1", serde_json::to_string(baseline)?);
        self.write(|database| Ok(database.execute(update, (id, &json)).map(drop)?))
    }

    fn write(&mut self, change: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        match self.attempt(&change) {
            Err(error) if is_damage(&error) => self.set_aside().and_then(|()| self.attempt(&change)),
            outcome => outcome,
        }
        .with_context(|| format!("cannot write the log {}", self.path.display()))
    }

    fn attempt(&mut self, change: &impl Fn(&Connection) -> Result<()>) -> Result<()> {
        let kept = self.database.take().filter(|_| self.path.exists());
        let mut database = kept.map_or_else(|| self.connect(), Ok)?;
        let transaction = database.transaction()?;
        change(&transaction)?;
        trim(&transaction, self.max_bytes)?;
        transaction.commit()?;
        self.database = Some(database);
        Ok(())
    }

    fn connect(&self) -> Result<Connection> {
        self.path.parent().map(fs::create_dir_all).transpose()?;
        // It may come to hold what people said, so it is private. SQLite's side files copy the mode.
        fs::OpenOptions::new().append(true).create(true).mode(0o600).open(&self.path)?;
        let database = Connection::open(&self.path)?;
        database.busy_timeout(PATIENCE)?;
        check_format(&database, &self.path)?;
        database.execute_batch(&format!(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 262144; PRAGMA cache_size = -256;
             PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; {SCHEMA}"
        ))?;
        Ok(database)
    }

    /// Keeps a damaged file for whoever wants to recover it, and never over an earlier one.
    fn set_aside(&self) -> Result<()> {
        let aside = format!(".damaged-{}", jiff::Timestamp::now().as_second());
        let named =
            |suffix: &str| PathBuf::from(OsString::from_iter([self.path.as_os_str(), suffix.as_ref()]));
        fs::rename(&self.path, named(&aside))?;
        for side in ["-wal", "-shm"] {
            _ = fs::rename(named(side), named(&format!("{aside}{side}")));
        }
        tracing::warn!("the log was damaged, and is kept as {}", named(&aside).display());
        Ok(())
    }
}

fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

fn trim(database: &Connection, max_bytes: u64) -> Result<()> {
    let used = "SELECT (page_count - freelist_count) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
    let oldest = "DELETE FROM entries WHERE number IN
                  (SELECT number FROM entries ORDER BY number LIMIT (SELECT count(*) / ?1 + 1 FROM entries))";
    let unused =
        "DELETE FROM tool_lists WHERE digest NOT IN (SELECT tools FROM entries WHERE tools NOT NULL)";
    while database.query_row(used, [], |row| row.get::<_, i64>(0))? as u64 > max_bytes
        && database.execute(oldest, [TRIM_DIVISOR])? > 0
    {
        database.execute(unused, [])?;
    }
    Ok(())
}

/// Reads the log, oldest entry first.
pub struct Reader(Connection);

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.exists(), "there is no log at {}; `shortlist serve` writes it", path.display());
        let open = || {
            let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
            database.busy_timeout(PATIENCE)?;
            check_format(&database, path).map(|()| Self(database))
        };
        open().with_context(|| format!("cannot read the log {}", path.display()))
    }

    pub fn for_each(&self, mut take: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let mut select = self.0.prepare("SELECT entry, baseline FROM entries ORDER BY number")?;
        for row in select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (entry, baseline): (String, Option<String>) = row?;
            let baseline = baseline.as_deref().map(serde_json::from_str).transpose()?;
            take(Entry { baseline, ..serde_json::from_str(&entry)? })?;
        }
        Ok(())
    }

    /// The tools that logged requests brought, newest list first.
    pub fn request_tools(&self) -> Result<Vec<std::sync::Arc<crate::catalog::Tool>>> {
        let mut select = self.0.prepare("SELECT json FROM tool_lists ORDER BY rowid DESC")?;
        let mut tools = Vec::new();
        for json in select.query_map([], |row| row.get::<_, String>(0))? {
            if let Some(list) = ToolList::new(&json?)? {
                tools.extend(list.parse()?.0);
            }
        }
        Ok(tools)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 64 << 10;

    fn entry(number: usize) -> Entry {
        Entry::now(Record { id: number.to_string(), ..Record::default() }, Vec::new())
    }

    fn ids(path: &Path) -> Vec<usize> {
        let mut ids = Vec::new();
        let take = |entry: Entry| {
            ids.push(entry.record.id.parse()?);
            Ok(())
        };
        Reader::open(path).unwrap().for_each(take).unwrap();
        ids
    }

    #[test]
    fn the_oldest_entries_and_their_tools_make_room() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut writer = Writer::new(path.clone(), SIZE);
        for number in 0..400 {
            let list = ToolList::new(&format!(r#"[{{"name": "tool{number}"}}]"#)).unwrap();
            writer.append(&entry(number), list.as_ref()).unwrap();
        }
        drop(writer);
        assert!(path.metadata().unwrap().len() <= SIZE);
        let kept = ids(&path);
        assert!(kept.len() > 20 && kept.iter().copied().eq(400 - kept.len()..400), "{kept:?}");
        assert_eq!(Reader::open(&path).unwrap().request_tools().unwrap().len(), kept.len());
    }

    #[test]
    fn a_damaged_log_is_kept_aside() {
        let folder = tempfile::tempdir().unwrap();
        let (path, noise) = (folder.path().join("log"), [7u8; 5000]);
        fs::write(&path, noise).unwrap();
        Writer::new(path.clone(), SIZE).append(&entry(1), None).unwrap();
        assert_eq!(ids(&path), [1]);
        assert!(fs::read_dir(&folder).unwrap().any(|file| fs::read(file.unwrap().path()).unwrap() == noise));
    }

    #[test]
    fn a_newer_log_or_another_database_is_refused() {
        let newer = format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 2");
        for (sql, cause) in [(newer.as_str(), "has version 2"), ("CREATE TABLE mine (x)", "other program")] {
            let file = tempfile::NamedTempFile::new().unwrap();
            Connection::open(file.path()).unwrap().execute_batch(sql).unwrap();
            let error = Writer::new(file.path().into(), SIZE).open().unwrap_err();
            assert!(error.is::<Foreign>() && format!("{error:#}").contains(cause), "{error:#}");
            assert!(Reader::open(file.path()).is_err());
        }
    }
}
