//! Reads a table of the log from end to end, going around the pages that are damaged.

use anyhow::Result;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Row};

/// Past a damaged page, the search for a sound one takes steps of this share of the way that it has come.
const STEP_DIVISOR: i64 = 64;

pub fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
}

/// Passes each row of `table` to `take`, oldest first, as `read` makes it. A row has its number and then its
/// columns. Returns whether every row could be read.
pub fn for_each<T>(
    database: &Connection,
    table: &str,
    read: impl Fn(&Row) -> Result<T>,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<bool> {
    let mut select =
        database.prepare(&format!("SELECT rowid, * FROM {table} WHERE rowid >= ?1 ORDER BY rowid"))?;
    let (mut next, mut is_whole) = (0, true);
    loop {
        let mut rows = select.query([next])?;
        loop {
            let row = match rows.next().map_err(anyhow::Error::from) {
                Ok(Some(row)) => row,
                Ok(None) => return Ok(is_whole),
                Err(error) if is_damage(&error) => break,
                Err(error) => return Err(error),
            };
            next = row.get::<_, i64>(0)?.saturating_add(1).max(next);
            match read(row) {
                Ok(row) => take(row)?,
                Err(_) => is_whole = false,
            }
        }
        let Some(resumed) = first_reachable_after(database, table, next)? else { return Ok(false) };
        (next, is_whole) = (resumed, false);
    }
}

/// The lowest number above `lost` whose row can be found.
fn first_reachable_after(database: &Connection, table: &str, lost: i64) -> Result<Option<i64>> {
    let numbers = format!("SELECT rowid FROM {table} WHERE rowid >");
    let mut upwards = database.prepare(&format!("{numbers} ?1 ORDER BY rowid"))?;
    let mut downwards = database.prepare(&format!("{numbers} ?1 AND rowid <= ?2 ORDER BY rowid DESC"))?;
    let probes =
        std::iter::successors(Some(lost), |probe| probe.checked_add(1 + (probe - lost) / STEP_DIVISOR));
    for probe in probes {
        let Ok(above) = upwards.query_row([probe], |row| row.get(0)).optional() else { continue };
        // The last step may have passed over sound rows.
        let passed = downwards.query_map([lost, probe], |row| row.get(0))?.map_while(Result::ok);
        return Ok(passed.last().or(above).filter(|&number| number > lost));
    }
    Ok(None)
}
