//! The log of records: one SQLite file, with a version and a size beyond which the oldest rows go.
//!
//! It is written through a write-ahead log, so a killed daemon loses no row, a power cut loses at most the last
//! ones, and it can be read while the daemon runs. Damage costs only the rows that it has hit.

mod history;
mod rows;

use std::fs;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags, Row, ffi, params};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

pub(super) use self::history::history;
use self::rows::is_damage;
use super::tool_list::ToolList;
use crate::base::paths;
use crate::machine::measure::Energy;
use crate::router::Record;

const VERSION: i64 = 1;
/// Tells this file from another program's database: `SHLG`.
const APPLICATION_ID: i64 = 0x5348_4c47;
const PATIENCE: Duration = Duration::from_secs(2);
/// A full log drops this share of its rows at once, so that it does not drop one for each that it takes.
const TRIM_DIVISOR: i64 = 10;
/// The write-ahead log is moved into the file when it has this many pages.
const CHECKPOINT_PAGES: i64 = 256;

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
    /// With the inode of its file, which may be deleted or set aside meanwhile.
    database: Option<(Connection, u64)>,
}

impl Writer {
    pub fn new(path: PathBuf, max_bytes: u64) -> Self {
        Self { path, max_bytes, database: None }
    }

    /// Reads the whole file once, since appending would never meet damage in its middle.
    pub fn open(&mut self) -> Result<()> {
        self.write(|database| {
            let verdict: String = database.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
            ensure!(
                verdict == "ok",
                rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), None)
            );
            Ok(())
        })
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

    pub fn set_energy(&mut self, id: &str, energy: Option<&Energy>) -> Result<()> {
        let update = "UPDATE entries SET entry = json_set(entry, '$.record.energy', json(?2)) WHERE id = ?1";
        let json = serde_json::to_string(&energy)?;
        self.write(|database| Ok(database.execute(update, (id, &json)).map(drop)?))
    }

    /// Does the slow work that a write leaves: it drops old rows, and waits for the disk.
    pub fn tidy(&mut self) -> Result<()> {
        let max_bytes = self.max_bytes;
        self.write(|database| trim(database, max_bytes))?;
        let Some((database, _)) = &self.database else { return Ok(()) };
        let waiting = |row: &Row| Ok(row.get::<_, i64>(1)? - row.get::<_, i64>(2)?);
        if database.query_row("PRAGMA wal_checkpoint(NOOP)", [], waiting)? >= CHECKPOINT_PAGES {
            // The first write after a checkpoint waits for the disk too, so it is made here.
            database
                .execute_batch(&format!("PRAGMA wal_checkpoint(PASSIVE); PRAGMA user_version = {VERSION}"))?;
        }
        Ok(())
    }

    fn write(&mut self, change: impl Fn(&Connection) -> Result<()>) -> Result<()> {
        match self.attempt(&change) {
            Err(error) if is_damage(&error) => self.start_anew().and_then(|()| self.attempt(&change)),
            outcome => outcome,
        }
        .with_context(|| format!("cannot write the log {}", self.path.display()))
    }

    fn attempt(&mut self, change: impl FnOnce(&Connection) -> Result<()>) -> Result<()> {
        let inode = || self.path.metadata().map(|file| file.ino());
        let (mut database, inode) = match self.database.take() {
            Some(kept) if inode().is_ok_and(|inode| inode == kept.1) => kept,
            stale => {
                drop(stale);
                (self.connect()?, inode()?)
            }
        };
        let transaction = database.transaction()?;
        change(&transaction)?;
        transaction.commit()?;
        self.database = Some((database, inode));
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
             PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 2097152; PRAGMA cache_size = -256;
             PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; {SCHEMA}"
        ))?;
        Ok(database)
    }

    /// Sets a damaged file aside, and begins a new one with the rows that can still be read.
    fn start_anew(&mut self) -> Result<()> {
        let aside = paths::set_aside(&self.path)?;
        for side in ["-wal", "-shm"] {
            _ = fs::rename(paths::with_suffix(&self.path, side), paths::with_suffix(&aside, side));
        }
        let mut kept = 0;
        let copied =
            self.attempt(|database| Reader::open(&aside)?.copy_to(database).map(|count| kept = count));
        let outcome = match copied {
            Ok(()) => format!("{kept} of its entries could be kept"),
            Err(error) => format!("none of its entries could be kept: {error:#}"),
        };
        warn!("the log was damaged, and is set aside as {}; {outcome}", aside.display());
        Ok(())
    }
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
            // Otherwise SQLite reads nothing of a file whose end is cut off.
            database.execute_batch("PRAGMA writable_schema = ON")?;
            check_format(&database, path).map(|()| Self(database))
        };
        open().with_context(|| format!("cannot read the log {}", path.display()))
    }

    pub fn for_each(&self, take: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        if !rows::for_each(&self.0, "entries", entry, take)? {
            warn!("the log is damaged, and the entries that cannot be read are left out");
        }
        Ok(())
    }

    /// The tools that logged requests brought, newest list first.
    pub fn request_tools(&self) -> Result<Vec<std::sync::Arc<crate::catalog::Tool>>> {
        let read =
            |row: &Row| ToolList::new(&row.get::<_, String>("json")?)?.map(|list| list.parse()).transpose();
        let mut lists = Vec::new();
        let take = |list| {
            lists.push(list);
            Ok(())
        };
        if !rows::for_each(&self.0, "tool_lists", read, take)? {
            warn!("the logged lists of tools that cannot be read are left out");
        }
        Ok(lists.into_iter().flatten().rev().flat_map(|(tools, _)| tools).collect())
    }

    /// Copies the rows that can be read, and counts the entries among them.
    fn copy_to(&self, target: &Connection) -> Result<usize> {
        let texts = |row: &Row, columns: &[&str]| -> Result<Vec<Option<String>>> {
            columns.iter().map(|&column| Ok(row.get(column)?)).collect()
        };
        let insert =
            |sql, values| Ok(target.prepare_cached(sql)?.execute(rusqlite::params_from_iter(values))?);
        let list = |row: &Row| texts(row, &["digest", "json"]);
        let add_list = "INSERT OR IGNORE INTO tool_lists VALUES (?1, ?2)";
        rows::for_each(&self.0, "tool_lists", list, |row| insert(add_list, row).map(drop))?;
        let sound = |row: &Row| entry(row).and_then(|_| texts(row, &["id", "entry", "baseline", "tools"]));
        let add_entry = "INSERT OR IGNORE INTO entries (id, entry, baseline, tools) VALUES (?1, ?2, ?3, ?4)";
        let mut count = 0;
        rows::for_each(&self.0, "entries", sound, |row| insert(add_entry, row).map(|added| count += added))?;
        Ok(count)
    }
}

fn entry(row: &Row) -> Result<Entry> {
    let (entry, baseline): (String, Option<String>) = (row.get("entry")?, row.get("baseline")?);
    let baseline = baseline.as_deref().map(serde_json::from_str).transpose()?;
    Ok(Entry { baseline, ..serde_json::from_str(&entry)? })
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
            writer.tidy().unwrap();
            assert!(paths::with_suffix(&path, "-wal").metadata().unwrap().len() < 2 << 20);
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
    fn damage_to_any_page_of_rows_costs_only_those_rows() {
        const PAGE: usize = 4096;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log");
        let mut writer = Writer::new(path.clone(), 1 << 20);
        // A log that has run for long starts at a high number.
        let first = "INSERT INTO entries (number, id, entry) VALUES (1000000, '0', ?1)";
        let json = serde_json::to_string(&entry(0)).unwrap();
        writer.write(|database| Ok(database.execute(first, [&json]).map(drop)?)).unwrap();
        for number in 1..60 {
            let text = (number % 25 == 0).then(|| "long ".repeat(2000));
            writer.append(&Entry { text, ..entry(number) }, None).unwrap();
        }
        drop(writer);
        let sound = fs::read(&path).unwrap();
        let rows_in = |bytes: &[u8]| String::from_utf8_lossy(bytes).matches(r#"{"version":1,"#).count();
        // The first three pages are the header, a map of the pages, and the root of the table.
        for start in (3 * PAGE..sound.len()).step_by(PAGE) {
            let mut overwritten = sound.clone();
            overwritten[start..start + PAGE].fill(0xff);
            let is_last = start + PAGE == sound.len();
            for damaged in [Some(&overwritten[..]), is_last.then(|| &sound[..start])].into_iter().flatten() {
                let path = folder.path().join(format!("{start}-{}", damaged.len()));
                fs::write(&path, damaged).unwrap();
                let read = ids(&path);
                // A long entry goes on in pages of its own.
                let most_lost = rows_in(&sound[start..start + PAGE]).max(1);
                assert!(read.len() >= 60 - most_lost && read.is_sorted_by(|a, b| a < b), "{start}: {read:?}");
                let mut writer = Writer::new(path.clone(), 1 << 20);
                writer.open().and_then(|()| writer.append(&entry(60), None)).unwrap();
                assert_eq!(ids(&path), [read, vec![60]].concat(), "{start}");
            }
        }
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
