//! Remembers which records of a log have been replayed, since they stay in it.

use foldhash::HashSet;
use rusqlite::Connection;

use super::{JobStore, Result};

/// The oldest beyond this many are forgotten.
const MAX_REMEMBERED: i64 = 1_000_000;

impl JobStore {
    /// The marks of a queue's replayed records.
    pub fn replayed(&self, broker: &str, queue: &str) -> Result<HashSet<u64>> {
        let mut select =
            self.0.prepare("SELECT mark FROM rr_replayed WHERE broker = ? AND queue = ?")?;
        select.query_map((broker, queue), |row| row.get(0).map(i64::cast_unsigned))?.collect()
    }

    pub fn remember_replayed(
        &mut self,
        broker: &str,
        queue: &str,
        marks: HashSet<u64>,
    ) -> Result<()> {
        self.commit(|connection| remember(connection, broker, queue, marks.into_iter()))
    }
}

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
