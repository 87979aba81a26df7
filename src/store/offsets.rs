//! The places that reading has reached in a broker's log, and the replies kept with them.

use rusqlite::Connection;
use serde::de::DeserializeOwned;

use super::{Reader, Result};
use crate::model::FlowId;
use crate::model::capture::offsets::Bookmark;
use crate::model::correlate::tracker::KeptReply;

pub fn write_bookmark(
    connection: &Connection,
    broker: &str,
    topic: &str,
    bookmark: Option<&Bookmark>,
) -> Result<()> {
    let written = match bookmark.and_then(|it| serde_json::to_string(it).ok()) {
        Some(json) => connection
            .prepare_cached("INSERT OR REPLACE INTO rr_bookmark VALUES (?, ?, ?)")?
            .execute((broker, topic, json)),
        None => connection
            .execute("DELETE FROM rr_bookmark WHERE broker = ? AND topic = ?", (broker, topic)),
    };
    written.map(drop)
}

pub fn write_kept(
    connection: &Connection,
    broker: &str,
    id: FlowId,
    kept: Option<&KeptReply>,
) -> Result<()> {
    let written = match kept.and_then(|it| serde_json::to_string(it).ok()) {
        Some(json) => connection
            .prepare_cached("INSERT OR REPLACE INTO rr_kept_reply VALUES (?, ?, ?)")?
            .execute((id, broker, json)),
        None => connection.prepare_cached("DELETE FROM rr_kept_reply WHERE id = ?")?.execute([id]),
    };
    written.map(drop)
}

pub fn bookmarks(connection: &Connection, broker: &str) -> Result<Vec<Bookmark>> {
    read(connection, "SELECT bookmark FROM rr_bookmark WHERE broker = ?", broker)
}

pub fn kept_replies(connection: &Connection, broker: &str) -> Result<Vec<KeptReply>> {
    read(connection, "SELECT reply FROM rr_kept_reply WHERE broker = ?", broker)
}

fn read<T: DeserializeOwned>(connection: &Connection, query: &str, broker: &str) -> Result<Vec<T>> {
    let mut select = connection.prepare(query)?;
    let rows = select
        .query_map([broker], |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?).ok()))?;
    rows.filter_map(Result::transpose).collect()
}

impl Reader {
    pub fn bookmarks(&self, broker: &str) -> Result<Vec<Bookmark>> {
        bookmarks(&self.0, broker)
    }
}
