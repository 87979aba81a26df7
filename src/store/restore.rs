//! Reads back what a tracker needs to carry on from an earlier run.

use rusqlite::{Connection, OptionalExtension, Row};

use super::{BrokerNames, Reader, Result, offsets};
use crate::model::correlate::tracker::Saved;
use crate::model::correlate::verdict::Verdict;
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::stats::coverage::CounterSample;
use crate::model::{Name, NodeIndex, Timestamp};

/// Shared reply addresses are learnt again from this many of the newest flows.
const RECENT_FLOWS: i64 = 10_000;

pub fn saved(connection: &Connection, names: &BrokerNames) -> Result<Saved> {
    let broker = &*names.broker;
    let routes = "SELECT request_address, confirmed FROM rr_expectation WHERE broker = ? AND request_address <> '' AND retired = 0 ORDER BY id DESC";
    let reply_addresses = format!(
        "SELECT DISTINCT r.request_address, f.reply_kind, f.reply_address
        FROM (SELECT * FROM rr_flow ORDER BY seq DESC LIMIT {RECENT_FLOWS}) f JOIN rr_expectation r ON r.id = f.route
        WHERE r.broker = ? AND f.reply_kind <> {}",
        ReplyKind::Temporary as u8
    );
    let readings = "SELECT r.request_address, c.* FROM rr_counter c JOIN rr_expectation r ON r.id = c.route WHERE r.broker = ?";
    let open = "SELECT f.seq, f.state, f.reason, o.request
        FROM rr_open o CROSS JOIN rr_flow f ON f.seq = o.flow JOIN rr_expectation r ON r.id = f.route WHERE r.broker = ?";

    Ok(Saved {
        positions: offsets::positions(connection, broker)?,
        kept_replies: offsets::kept_replies(connection, broker)?,
        routes: select(connection, routes, broker, |row| Ok(Some((row.get(0)?, row.get(1)?))))?,
        reply_addresses: select(connection, &reply_addresses, broker, |row| {
            Ok(Some((row.get(0)?, ReplyTo { kind: row.get(1)?, address: row.get(2)? })))
        })?,
        readings: select(connection, readings, broker, |row| reading(row, names))?,
        open: select(connection, open, broker, |row| {
            let seq = row.get::<_, i64>(0)?;
            let verdict = Verdict { state: row.get(1)?, reason: row.get(2)? };
            let request = serde_json::from_str(&row.get::<_, String>(3)?).ok();
            Ok(request.map(|request| (seq.cast_unsigned(), verdict, request)))
        })?,
    })
}

pub fn meta(connection: &Connection, key: &str) -> Result<Option<i64>> {
    connection
        .prepare_cached("SELECT value FROM rr_meta WHERE key = ?")?
        .query_row([key], |row| row.get(0))
        .optional()
}

/// Sets a value in `rr_meta`, unless the stored value is higher.
pub fn raise_meta(connection: &Connection, key: &str, value: i64) -> Result<()> {
    let raise = "INSERT INTO rr_meta VALUES (?, ?) ON CONFLICT DO UPDATE SET value = max(value, excluded.value)";
    connection.prepare_cached(raise)?.execute((key, value)).map(drop)
}

impl Reader {
    /// The time of the writer's last commit.
    pub fn alive_at(&self) -> Result<Option<Timestamp>> {
        Ok(meta(&self.0, "alive_at")?.map(Timestamp))
    }
}

fn select<T>(
    connection: &Connection,
    query: &str,
    broker: &str,
    read: impl FnMut(&Row) -> Result<Option<T>>,
) -> Result<Vec<T>> {
    connection.prepare(query)?.query_map([broker], read)?.filter_map(Result::transpose).collect()
}

fn reading(row: &Row, names: &BrokerNames) -> Result<Option<(Name, NodeIndex, CounterSample)>> {
    let node: String = row.get("node")?;
    let Some(index) = names.node_named(&node) else { return Ok(None) };
    let count = |column| row.get(column).map(i64::cast_unsigned);
    let sample = CounterSample {
        at: row.get("read_at")?,
        node_started_at: row.get("node_started_at")?,
        epoch: count("epoch")?,
        added: count("added")?,
        depth: count("depth")?,
    };
    Ok(Some((row.get(0)?, index, sample)))
}
