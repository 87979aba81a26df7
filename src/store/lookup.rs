//! Finds flows by id or by route, with no index on either.
//!
//! An index on a random id would cost more than all other work on a flow. Instead `rr_flow` is
//! divided into blocks of consecutive rows, and a summary of each block says whether to scan it: a
//! Bloom filter of its ids and labels (`rr_block`), and each route's range of start times (`rr_block_route`).
//!
//! - A block with a summary is *sealed*. An unsealed block is always scanned.
//! - A summary may give false hits, but must never miss a row. So the writer unseals a block when
//!   it adds a row or changes a summarised value, and housekeeping seals the block again.
//! - The newest block is not sealed, because it is still filling.
//! - The hashing is part of the file format.

use std::collections::BTreeSet;

use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, OptionalExtension};

use super::Result;
use crate::model::conventions::trace_headers::traceparent;
use crate::model::ids::hash;
use crate::model::text::show_binary;
use crate::model::{Flow, FlowId, State, Timestamp};

const BLOCK_ROWS: i64 = 4_096;
/// About ten bits for each of a row's four ids, for about 1% of false hits.
const FILTER_BYTES_PER_ROW: usize = 5;
const SMALLEST_FILTER: usize = 64;
const PROBES: u32 = 6;
/// A search stops at about this many flows, so an id that more flows share finds only the newest.
const MAX_FOUND: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Flow(FlowId),
    Correlation(String),
    Message(String),
    Trace([u8; 16]),
}

impl Key {
    /// Every key that `text` could stand for, when a user pastes an id from a log.
    pub fn candidates_for(text: &str) -> Vec<Self> {
        let respelt = text.strip_prefix("ID:").map_or_else(|| format!("ID:{text}"), str::to_owned);
        // A binary id is stored as text or as a UUID where it can be, and otherwise in hex.
        let hex = text.strip_prefix("0x").unwrap_or(text).replace('-', "");
        let binary = const_hex::decode(hex).map(|bytes| show_binary(&bytes)).ok();
        let in_other_case = binary.as_ref().map(|_| [text.to_lowercase(), text.to_uppercase()]);
        let spellings = [text.to_owned(), respelt].into_iter().chain(binary);
        let spellings =
            BTreeSet::from_iter(spellings.chain(in_other_case.into_iter().flatten())).into_iter();
        let trace_id =
            const_hex::decode_to_array(text).ok().or_else(|| Some(traceparent(text)?.trace_id));
        spellings
            .flat_map(|id| [Self::Correlation(id.clone()), Self::Message(id)])
            .chain(trace_id.map(Self::Trace))
            .chain(text.parse().ok().map(Self::Flow))
            .collect()
    }

    fn condition(&self) -> (&'static str, Value) {
        match self {
            Self::Flow(id) => ("id = ?3", Value::Integer(id.0.cast_signed())),
            Self::Correlation(id) => ("correlation_id = ?3", Value::Text(id.clone())),
            Self::Message(id) => ("request_message_id = ?3", Value::Text(id.clone())),
            Self::Trace(id) => ("?3 IN (trace_id, linked_trace_id)", Value::Blob(id.to_vec())),
        }
    }
}

pub fn block_of(seq: i64) -> i64 {
    seq / BLOCK_ROWS
}

pub fn rows_of(block: i64) -> (i64, i64) {
    (block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS - 1)
}

fn hash_of(value: ValueRef) -> Option<u64> {
    match value {
        ValueRef::Integer(number) => Some(hash(0, &number.to_le_bytes())),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(hash(0, bytes)),
        _ => None,
    }
}

/// The byte indexes and bit masks of a hash in a Bloom filter of `length` bytes.
fn bits(hashed: u64, length: usize) -> impl Iterator<Item = (usize, u8)> {
    (0..PROBES).map(move |probe| {
        let spread = (hashed as u32).wrapping_add(probe.wrapping_mul((hashed >> 32) as u32));
        let bit = spread as usize % (length * 8);
        (bit / 8, 1 << (bit % 8))
    })
}

/// A block with no filter may hold anything.
fn may_hold(filter: &[u8], hashed: u64) -> bool {
    filter.is_empty() || bits(hashed, filter.len()).all(|(byte, mask)| filter[byte] & mask != 0)
}

/// Whether replacing the flow `old` with `new` invalidates the summary of its block.
pub fn outdates(old: &Flow, new: &Flow) -> bool {
    let is_success = |flow: &Flow| matches!(flow.state, State::Completed | State::AwaitingReply);
    old.correlation_id != new.correlation_id
        || old.request_message_id != new.request_message_id
        || old.trace_id() != new.trace_id()
        || old.labels.operation != new.labels.operation
        || old.labels.requester != new.labels.requester
        || old.labels.responder != new.labels.responder
        || old.request_address != new.request_address
        || old.started_at != new.started_at
        || (is_success(new) && !is_success(old))
}

/// Clears a block's filter, so that searches scan the block until it is sealed again.
pub fn unseal(connection: &Connection, block: i64) -> Result<()> {
    connection
        .prepare_cached("INSERT OR REPLACE INTO rr_block VALUES (?, NULL)")?
        .execute([block])
        .map(drop)
}

/// Unseals blocks that have lost most of their rows, so that their summaries are rebuilt smaller.
pub fn outdate(connection: &Connection, blocks: std::ops::Range<i64>) -> Result<()> {
    let statement = "UPDATE rr_block SET filter = NULL WHERE block >= ? AND block < ?";
    connection.prepare_cached(statement)?.execute((blocks.start, blocks.end)).map(drop)
}

/// Seals one block that is full and unsealed. Returns `false` if there is no such block.
pub fn seal_next(connection: &Connection) -> Result<bool> {
    let query = "SELECT block FROM rr_block WHERE filter IS NULL AND block < (SELECT max(block) FROM rr_block) LIMIT 1";
    let Some(block) =
        connection.prepare_cached(query)?.query_row([], |row| row.get(0)).optional()?
    else {
        return Ok(false);
    };

    let mut hashes = Vec::new();
    let mut labels = foldhash::HashSet::default();
    let mut row_count = 0;
    let mut select = connection.prepare_cached("SELECT id, correlation_id, request_message_id, trace_id, linked_trace_id, operation, requester, responder FROM rr_flow WHERE seq BETWEEN ? AND ?")?;
    let mut rows = select.query(rows_of(block))?;
    while let Some(row) = rows.next()? {
        row_count += 1;
        for column in 0..5 {
            hashes.extend(hash_of(row.get_ref(column)?));
        }
        for column in 5..8 {
            labels.extend(hash_of(row.get_ref(column)?));
        }
    }
    hashes.extend(labels);

    let length = SMALLEST_FILTER.max(row_count * FILTER_BYTES_PER_ROW);
    let mut filter = vec![0u8; length];
    for (byte, mask) in hashes.into_iter().flat_map(|hashed| bits(hashed, length)) {
        filter[byte] |= mask;
    }

    delete_routes_of(connection, block)?;
    connection
        .prepare_cached("UPDATE rr_block SET filter = ? WHERE block = ?")?
        .execute((filter, block))?;
    let (first, last) = rows_of(block);
    connection
        .prepare_cached(
            "INSERT OR REPLACE INTO rr_block_route SELECT route, ?, min(started_at), max(started_at), max(state IN (?, ?))
            FROM rr_flow WHERE seq BETWEEN ? AND ? GROUP BY route",
        )?
        .execute((block, State::Completed, State::AwaitingReply, first, last))?;
    Ok(true)
}

/// Drops the summaries of blocks that have no rows left, among the blocks that span `first_seq` to
/// `last_seq`.
pub fn drop_empty(connection: &Connection, first_seq: i64, last_seq: i64) -> Result<()> {
    let statement = "DELETE FROM rr_block WHERE block BETWEEN ?1 AND ?2
        AND NOT EXISTS (SELECT 1 FROM rr_flow WHERE seq BETWEEN block * ?3 AND (block + 1) * ?3 - 1) RETURNING block";
    let dropped: Vec<i64> = connection
        .prepare_cached(statement)?
        .query_map((block_of(first_seq), block_of(last_seq), BLOCK_ROWS), |row| row.get(0))?
        .collect::<Result<_>>()?;
    dropped.into_iter().try_for_each(|block| delete_routes_of(connection, block))
}

fn delete_routes_of(connection: &Connection, block: i64) -> Result<()> {
    connection
        .prepare_cached("DELETE FROM rr_block_route WHERE block = ?")?
        .execute([block])
        .map(drop)
}

/// The seq numbers of the flows that have any of these keys.
pub fn find(connection: &Connection, keys: &[Key]) -> Result<Vec<i64>> {
    let scans = keys.iter().map(Key::condition).map(|(condition, value)| {
        let query = format!("SELECT seq FROM rr_flow WHERE seq BETWEEN ?1 AND ?2 AND {condition}");
        Ok((connection.prepare(&query)?, hash_of((&value).into()).unwrap_or_default(), value))
    });
    let mut scans = scans.collect::<Result<Vec<_>>>()?;
    let mut select =
        connection.prepare("SELECT block, filter FROM rr_block ORDER BY block DESC")?;
    let mut blocks = select.query([])?;
    let mut found = Vec::new();
    while found.len() < MAX_FOUND
        && let Some(block) = blocks.next()?
    {
        let (first, last) = rows_of(block.get(0)?);
        let filter = block.get_ref(1)?.as_blob().unwrap_or_default();
        for (scan, _, value) in scans.iter_mut().filter(|(_, hashed, _)| may_hold(filter, *hashed))
        {
            for seq in scan.query_map((first, last, &*value), |row| row.get(0))? {
                found.push(seq?);
            }
        }
    }
    Ok(found)
}

/// Whether a block may hold flows with each of these operations or service names.
pub fn may_hold_labels(connection: &Connection, block: i64, labels: &[&String]) -> Result<bool> {
    if labels.is_empty() {
        return Ok(true);
    }
    let mut select = connection.prepare_cached("SELECT filter FROM rr_block WHERE block = ?")?;
    let found = select.query_row([block], |row| {
        let filter = row.get_ref(0)?.as_blob().unwrap_or_default();
        Ok(labels.iter().all(|label| may_hold(filter, hash(0, label.as_bytes()))))
    });
    Ok(found.optional()?.unwrap_or(true))
}

/// A block to scan, with bounds on the start times of the wanted flows in it.
pub struct Candidate {
    pub block: i64,
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

/// The blocks that may hold flows of `routes`, a comma-separated list of route ids.
pub fn blocks_with(
    connection: &Connection,
    routes: &str,
    only_successes: bool,
) -> Result<Vec<Candidate>> {
    let query = format!(
        "WITH unsealed AS (SELECT block FROM rr_block WHERE filter IS NULL)
        SELECT block, ?1, ?2 FROM unsealed UNION ALL
        SELECT block, min(earliest), max(latest) FROM rr_block_route
        WHERE route IN ({routes}) AND has_successes >= ?3 AND block NOT IN unsealed GROUP BY block"
    );
    let mut select = connection.prepare(&query)?;
    let candidates = select.query_map((Timestamp::MIN, Timestamp::MAX, only_successes), |row| {
        Ok(Candidate { block: row.get(0)?, earliest: row.get(1)?, latest: row.get(2)? })
    });
    candidates?.collect()
}
