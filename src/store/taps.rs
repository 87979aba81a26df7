//! Stores the taps that users have requested, so that they survive a restart.

use rusqlite::OptionalExtension;

use super::{Database, Reader, Result};
use crate::model::Timestamp;
use crate::model::capture::tap::TapSpec;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredTaps {
    pub specs: Vec<TapSpec>,
    pub changed_at: Timestamp,
}

impl StoredTaps {
    /// Returns only once the taps are on disk.
    pub fn record(&self, database: &Database, broker: &str) -> Result<()> {
        let values = (broker, serde_json::json!(self.specs).to_string(), self.changed_at);
        database
            .connect_durably()?
            .execute("INSERT OR REPLACE INTO rr_tap VALUES (?, ?, ?)", values)
            .map(drop)
    }
}

impl Reader {
    pub fn taps(&self, broker: &str) -> Result<Option<StoredTaps>> {
        let query = "SELECT orders, changed_at FROM rr_tap WHERE broker = ?";
        let found = self.0.query_row(query, [broker], |row| {
            let specs = serde_json::from_str(row.get_ref(0)?.as_str()?).unwrap_or_default();
            Ok(StoredTaps { specs, changed_at: row.get(1)? })
        });
        found.optional()
    }
}
