//! The audit log: what was done to a broker on a person's behalf.

use rusqlite::Connection;

use serde::{Deserialize, Serialize};

use super::{Database, Reader, Result};
use crate::model::Timestamp;

/// Older entries make room for newer ones.
const MAX_ENTRIES: i64 = 100_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    pub at: Timestamp,
    pub actor: String,
    pub action: String,
    pub broker: String,
    pub subject: String,
    pub detail: Option<String>,
    /// The id of the job that the entry is about, if any.
    pub job: Option<String>,
}

impl AuditEntry {
    /// Returns only once the entry is on disk.
    pub fn record(&self, database: &Database) -> Result<()> {
        self.insert(&database.connect_durably()?)
    }

    pub(super) fn insert(&self, connection: &Connection) -> Result<()> {
        let Self { at, actor, action, broker, subject, detail, job } = self;
        connection.execute(
            "INSERT INTO rr_audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (at, actor, action, broker, subject, detail, job),
        )?;
        let newest = connection.last_insert_rowid();
        connection.execute("DELETE FROM rr_audit WHERE id <= ?", [newest - MAX_ENTRIES]).map(drop)
    }
}

impl Reader {
    /// Newest first.
    pub fn audit(&self, limit: u32) -> Result<Vec<AuditEntry>> {
        // A job that was refused, or has been deleted since, cannot be looked up.
        let mut select = self.0.prepare(
            "SELECT a.*, j.id AS kept_job FROM rr_audit a LEFT JOIN rr_job j ON j.id = a.job ORDER BY a.id DESC LIMIT ?",
        )?;
        let entries = select.query_map([limit], |row| {
            Ok(AuditEntry {
                at: row.get("at")?,
                actor: row.get("actor")?,
                action: row.get("action")?,
                broker: row.get("broker")?,
                subject: row.get("subject")?,
                detail: row.get("detail")?,
                job: row.get("kept_job")?,
            })
        })?;
        entries.collect()
    }
}
