//! Finds flows by id with no index on the id: a Bloom filter says which blocks of rows to scan.
//!
//! The hashing is part of the file format.

use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, OptionalExtension};

use super::Result;
use crate::model::FlowId;
use crate::model::ids::hash;

const BLOCK_ROWS: i64 = 4_096;
/// About ten bits for each of a row's three ids, for under 1% of false hits.
const FILTER_BYTES: usize = 16_000;
const PROBES: u32 = 6;
/// An id that more flows share than this is found on its newest ones only.
const MAX_FOUND: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Flow(FlowId),
    Correlation(String),
    Trace([u8; 16]),
}

pub fn block_of(seq: i64) -> i64 {
    seq / BLOCK_ROWS
}

fn rows_of(block: i64) -> (i64, i64) {
    (block * BLOCK_ROWS, (block + 1) * BLOCK_ROWS - 1)
}

/// The bytes and the bit masks that stand for a value.
fn bits(value: ValueRef) -> impl Iterator<Item = (usize, u8)> + use<> {
    let hashed = match value {
        ValueRef::Integer(number) => Some(hash(0, &number.to_le_bytes())),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Some(hash(0, bytes)),
        _ => None,
    };
    hashed.into_iter().flat_map(|hashed| {
        (0..PROBES).map(move |probe| {
            let bit = (hashed as u32).wrapping_add(probe.wrapping_mul((hashed >> 32) as u32))
                as usize
                % (FILTER_BYTES * 8);
            (bit / 8, 1 << (bit % 8))
        })
    })
}

/// Has a block scanned in full until it is sealed again.
pub fn unseal(connection: &Connection, block: i64) -> Result<()> {
    connection
        .prepare_cached("INSERT OR REPLACE INTO rr_block VALUES (?, NULL)")?
        .execute([block])
        .map(drop)
}

/// Builds the filter of one block that is full and has none. Returns whether there was one.
pub fn seal_next(connection: &Connection) -> Result<bool> {
    let query = "SELECT block FROM rr_block WHERE filter IS NULL AND block < (SELECT max(block) FROM rr_block) LIMIT 1";
    let Some(block) =
        connection.prepare_cached(query)?.query_row([], |row| row.get(0)).optional()?
    else {
        return Ok(false);
    };
    let mut filter = vec![0u8; FILTER_BYTES];
    let mut select = connection.prepare_cached("SELECT id, correlation_id, trace_id, linked_trace_id FROM rr_flow WHERE seq BETWEEN ? AND ?")?;
    let mut rows = select.query(rows_of(block))?;
    while let Some(row) = rows.next()? {
        for column in 0..4 {
            bits(row.get_ref(column)?).for_each(|(byte, mask)| filter[byte] |= mask);
        }
    }
    connection
        .prepare_cached("UPDATE rr_block SET filter = ? WHERE block = ?")?
        .execute((filter, block))?;
    Ok(true)
}

/// Drops the filters of blocks that have no rows left, among those from `first` to `last`.
pub fn drop_empty(connection: &Connection, first_seq: i64, last_seq: i64) -> Result<()> {
    let statement = "DELETE FROM rr_block WHERE block BETWEEN ?1 AND ?2
        AND NOT EXISTS (SELECT 1 FROM rr_flow WHERE seq BETWEEN block * ?3 AND (block + 1) * ?3 - 1)";
    connection
        .prepare_cached(statement)?
        .execute((block_of(first_seq), block_of(last_seq), BLOCK_ROWS))
        .map(drop)
}

/// The seq numbers of the flows that have this key.
pub fn find(connection: &Connection, key: &Key) -> Result<Vec<i64>> {
    let (condition, value) = match key {
        Key::Flow(id) => ("id = ?3", Value::Integer(id.0.cast_signed())),
        Key::Correlation(id) => ("correlation_id = ?3", Value::Text(id.clone())),
        Key::Trace(id) => ("?3 IN (trace_id, linked_trace_id)", Value::Blob(id.to_vec())),
    };
    let wanted: Vec<(usize, u8)> = bits((&value).into()).collect();
    let mut scan = connection
        .prepare(&format!("SELECT seq FROM rr_flow WHERE seq BETWEEN ?1 AND ?2 AND {condition}"))?;
    let mut select =
        connection.prepare("SELECT block, filter FROM rr_block ORDER BY block DESC")?;
    let (mut blocks, mut found) = (select.query([])?, Vec::new());
    while found.len() < MAX_FOUND
        && let Some(block) = blocks.next()?
    {
        let filter = block.get_ref(1)?.as_blob().unwrap_or_default();
        if wanted.iter().all(|(byte, mask)| filter.get(*byte).is_none_or(|bits| bits & mask != 0)) {
            let (first, last) = rows_of(block.get(0)?);
            found.extend(
                scan.query_map((first, last, &value), |row| row.get(0))?
                    .collect::<Result<Vec<i64>>>()?,
            );
        }
    }
    Ok(found)
}
