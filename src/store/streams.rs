//! The record of changes to streams' leaders and members.

use super::{Database, Reader, Result};
use crate::model::topology::Change;

/// Older changes make room for newer ones.
const MAX_CHANGES: i64 = 20_000;

impl Database {
    pub fn record_stream_changes(&self, broker: &str, changes: &[Change]) -> Result<()> {
        let mut connection = self.connect_durably()?;
        let transaction = connection.transaction()?;
        for Change { at, stream, what } in changes {
            transaction.execute(
                "INSERT INTO rr_stream_change VALUES (NULL, ?, ?, ?, ?)",
                (at, broker, &**stream, what),
            )?;
        }
        transaction.execute(
            "DELETE FROM rr_stream_change WHERE id <= ?",
            [transaction.last_insert_rowid() - MAX_CHANGES],
        )?;
        transaction.commit()
    }
}

impl Reader {
    /// Newest first.
    pub fn stream_changes(&self, broker: &str, limit: u32) -> Result<Vec<Change>> {
        let mut select = self.0.prepare("SELECT at, stream, change FROM rr_stream_change WHERE broker = ? ORDER BY id DESC LIMIT ?")?;
        let changes = select.query_map((broker, limit), |row| {
            Ok(Change { at: row.get(0)?, stream: row.get(1)?, what: row.get(2)? })
        })?;
        changes.collect()
    }
}
