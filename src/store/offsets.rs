//! Stores the offsets up to which a broker's log has been read, and the replies before those
//! offsets that must survive a restart.

use rusqlite::Connection;
use serde::de::DeserializeOwned;

use super::{Reader, Result};
use crate::model::FlowId;
use crate::model::capture::offsets::TopicOffsets;
use crate::model::correlate::tracker::KeptReply;

pub fn write_position(
    connection: &Connection,
    broker: &str,
    topic: &str,
    position: Option<&TopicOffsets>,
) -> Result<()> {
    let written = match position.and_then(|it| serde_json::to_string(it).ok()) {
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

pub fn positions(connection: &Connection, broker: &str) -> Result<Vec<TopicOffsets>> {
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
    pub fn positions(&self, broker: &str) -> Result<Vec<TopicOffsets>> {
        positions(&self.0, broker)
    }
}
