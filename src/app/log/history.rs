//! What the log says about the use of tools.

use std::path::Path;

use anyhow::Result;

use super::{Entry, Reader};
use crate::policy::{History, Use};

/// Older requests say little about today's, and take time to read at each start.
const NEWEST_ENTRIES: i64 = 10_000;
const MAX_SHOWN: usize = 16;

/// The newest requests in the log at `path`. Nothing depends on them, so a log that cannot be read only warns.
pub fn history(path: &Path) -> History {
    let read = || -> Result<History> {
        let Reader(database) = Reader::open(path)?;
        let mut newest = database.prepare("SELECT entry FROM entries ORDER BY number DESC LIMIT ?1")?;
        let rows = newest.query_map([NEWEST_ENTRIES], |row| row.get::<_, String>(0))?.map_while(Result::ok);
        Ok(History(rows.filter_map(|json| serde_json::from_str(&json).ok()).map(used).collect()))
    };
    if !path.is_file() {
        return History::default();
    }
    read().inspect_err(|error| tracing::warn!("past requests are not used: {error:#}")).unwrap_or_default()
}

fn used(Entry { record, calls, .. }: Entry) -> Use {
    let run = record.steps.into_iter().flat_map(|step| step.calls).map(|call| (call.name, call.server));
    let mut shown = [record.menu, record.considered].concat();
    shown.sort_unstable();
    shown.dedup();
    // A long menu was a list, which says nothing about any one tool in it.
    let shown = if shown.len() > MAX_SHOWN { Vec::new() } else { shown };
    Use { called: calls.into_iter().map(|call| (call.name, call.server)).chain(run).collect(), shown }
}
