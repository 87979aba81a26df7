//! Remembers which records of a log have been replayed, because a replay does not remove them.

use rusqlite::Connection;

use super::Result;

/// Beyond this many records, the oldest are forgotten.
const MAX_REMEMBERED: i64 = 1_000_000;

pub(super) fn remember(
    connection: &Connection,
    broker: &str,
    queue: &str,
    marks: impl Iterator<Item = u64>,
) -> Result<()> {
    let mut insert =
        connection.prepare("INSERT OR IGNORE INTO rr_replayed VALUES (NULL, ?, ?, ?)")?;
    for mark in marks {
        insert.execute((broker, queue, mark.cast_signed()))?;
    }
    let forget = "DELETE FROM rr_replayed WHERE seq <= (SELECT max(seq) FROM rr_replayed) - ?";
    connection.execute(forget, [MAX_REMEMBERED]).map(drop)
}
