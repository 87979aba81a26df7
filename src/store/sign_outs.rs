//! The console's sessions that have been signed out, and whose cookies have not expired yet.

use foldhash::HashMap;

use super::{Database, Result};
use crate::model::Timestamp;

impl Database {
    /// Each session, with the time at which its cookie expires.
    pub fn sign_outs(&self) -> Result<HashMap<String, Timestamp>> {
        let connection = self.connect_read_only()?;
        let mut select = connection.prepare("SELECT session, until FROM rr_sign_out")?;
        select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn add_sign_out(&self, session: &str, until: Timestamp, now: Timestamp) -> Result<()> {
        let connection = self.connect_durably()?;
        connection.execute("DELETE FROM rr_sign_out WHERE until < ?", [now])?;
        connection
            .execute("INSERT OR IGNORE INTO rr_sign_out VALUES (?, ?)", (session, until))
            .map(drop)
    }
}
