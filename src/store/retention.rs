//! Deletes data that is older than `retention`, and reports how far back the stored flows go.
//!
//! Each sweep deletes a bounded number of flows, because commits wait while it runs. Open flows are
//! never deleted. Minute totals outlive their flows, and a retired route's row is deleted only
//! after every flow and total that could refer to it.

use rusqlite::{Connection, OptionalExtension, Params};
use serde::{Deserialize, Serialize};

use super::rollups::{HOUR, MINUTE, SECOND};
use super::stats::EXACT_WINDOW;
use super::{Reader, Result, flows, jobs, lookup, restore};
use crate::model::{State, TimeDelta, Timestamp};

/// The most flows that one sweep deletes, so that no commit waits long behind it.
const MOST_AT_ONCE: i64 = 4_000;
/// Minute totals are small, and let a year's trend outlive the flows behind it.
const ROLLUP_AGE: TimeDelta = TimeDelta::minutes(400 * 24 * 60);
const AGE_CHECK_PERIOD: TimeDelta = TimeDelta::seconds(10);
const DAY: TimeDelta = TimeDelta::minutes(24 * 60);
/// Keys in `rr_meta`: the start of the newest success, error reply and other failure that the size
/// limit has deleted.
pub const SUCCESSES_CUT_AT: &str = "successes_cut_at";
pub const ERRORS_CUT_AT: &str = "errors_cut_at";
pub const FAILURES_CUT_AT: &str = "failures_cut_at";

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: TimeDelta,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reclaimed {
    /// Another sweep would find more to do.
    pub has_more: bool,
    /// How many the size limit deleted early. `UNKNOWN` flows count with the successes.
    pub successes: u64,
    pub errors: u64,
    pub failures: u64,
    pub spans: u64,
    pub has_deleted_routes: bool,
}

/// How far back the stored flows go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History {
    /// When the first stored flow was seen. A request that waited in its queue may have been sent
    /// long before.
    pub oldest: Option<Timestamp>,
    /// The size limit has deleted successes and failures that started up to these times.
    pub successes_cut_at: Option<Timestamp>,
    pub failures_cut_at: Option<Timestamp>,
    pub errors_cut_at: Option<Timestamp>,
}

impl History {
    /// The combined history of two databases.
    pub fn merge(self, other: Self) -> Self {
        Self {
            oldest: crate::model::time::least(self.oldest, other.oldest),
            successes_cut_at: self.successes_cut_at.max(other.successes_cut_at),
            failures_cut_at: self.failures_cut_at.max(other.failures_cut_at),
            errors_cut_at: self.errors_cut_at.max(other.errors_cut_at),
        }
    }

    pub fn successes_since(&self) -> Option<Timestamp> {
        self.failures_since().max(self.successes_cut_at)
    }

    pub fn errors_since(&self) -> Option<Timestamp> {
        self.failures_since().max(self.errors_cut_at)
    }

    pub fn failures_since(&self) -> Option<Timestamp> {
        self.oldest.max(self.failures_cut_at)
    }
}

impl Reader {
    /// `oldest` is clamped to `retained_since`, because only flows that are still open are older.
    pub fn history(&self, retained_since: Timestamp) -> Result<History> {
        let query = "SELECT started_at + seen_after FROM rr_flow ORDER BY seq LIMIT 1";
        let first: Option<Timestamp> = self.0.query_row(query, [], |row| row.get(0)).optional()?;
        let cut_at = |key| Ok::<_, rusqlite::Error>(restore::meta(&self.0, key)?.map(Timestamp));
        Ok(History {
            oldest: first.map(|first| first.max(retained_since)),
            successes_cut_at: cut_at(SUCCESSES_CUT_AT)?,
            failures_cut_at: cut_at(FAILURES_CUT_AT)?,
            errors_cut_at: cut_at(ERRORS_CUT_AT)?,
        })
    }
}

fn oldest_flow(connection: &Connection) -> Result<Option<Timestamp>> {
    connection
        .prepare_cached("SELECT min(started_at) FROM rr_flow")?
        .query_row([], |row| row.get(0))
}

#[derive(Debug)]
pub struct AgeLimit {
    age: TimeDelta,
    next_check: Timestamp,
}

impl AgeLimit {
    pub fn new(age: TimeDelta) -> Self {
        Self { age, next_check: Timestamp::MIN }
    }

    pub fn enforce(
        &mut self,
        connection: &Connection,
        now: Timestamp,
        reclaimed: &mut Reclaimed,
    ) -> Result<()> {
        if now < self.next_check {
            return Ok(());
        }

        let cutoff = now - self.age;
        let old = "started_at < ?2 AND started_at + seen_after < ?2";
        if delete_flows(connection, old, (MOST_AT_ONCE, cutoff))?.len() as i64 == MOST_AT_ONCE {
            reclaimed.has_more = true;
            return Ok(());
        }

        self.next_check = now + AGE_CHECK_PERIOD.min(self.age);
        delete_rollups(connection, SECOND, (now - EXACT_WINDOW).whole_seconds() - 2 * MINUTE)?;
        delete_rollups(connection, MINUTE, cutoff.min(now - ROLLUP_AGE).whole_seconds())?;
        for span in [MINUTE, HOUR] {
            delete_operations(connection, span, cutoff.whole_seconds() - HOUR)?;
        }
        jobs::delete_previews_before(connection, cutoff.min(now - DAY))?;
        reclaimed.has_deleted_routes = delete_unused_routes(connection, now)?;
        Ok(())
    }
}

/// Deletes the routes that were retired a day before the oldest flow and the oldest total, so that
/// nothing refers to them. Returns whether there were any.
fn delete_unused_routes(connection: &Connection, now: Timestamp) -> Result<bool> {
    let oldest_total =
        rollup_range(connection, MINUTE)?.map(|(first, _)| Timestamp::from_seconds(first));
    let before =
        [oldest_flow(connection)?, oldest_total].into_iter().flatten().fold(now, Timestamp::min)
            - DAY;
    let unused = "rr_expectation WHERE retired BETWEEN 1 AND ?";
    let run = |statement: String| connection.prepare_cached(&statement)?.execute([before]);
    run(format!("DELETE FROM rr_counter WHERE route IN (SELECT id FROM {unused})"))?;
    Ok(run(format!("DELETE FROM {unused}"))? > 0)
}

pub struct DeletedFlow {
    pub seq: i64,
    pub state: State,
    pub started_at: Timestamp,
}

/// Deletes up to `?1` flows that meet `condition` and are not open.
pub fn delete_flows(
    connection: &Connection,
    condition: &str,
    values: impl Params,
) -> Result<Vec<DeletedFlow>> {
    let query = format!(
        "SELECT seq, state, started_at FROM rr_flow WHERE {condition} AND seq NOT IN (SELECT flow FROM rr_open) LIMIT ?1"
    );
    let deleted: Vec<DeletedFlow> = connection
        .prepare_cached(&query)?
        .query_map(values, |row| {
            Ok(DeletedFlow { seq: row.get(0)?, state: row.get(1)?, started_at: row.get(2)? })
        })?
        .collect::<Result<_>>()?;
    let seqs: Vec<i64> = deleted.iter().map(|flow| flow.seq).collect();
    if let (Some(first), Some(last)) = (seqs.iter().min(), seqs.iter().max()) {
        flows::delete(connection, &serde_json::json!(seqs).to_string())?;
        lookup::drop_empty(connection, *first, *last)?;
    }
    Ok(deleted)
}

/// The starts of the first and the last rollup of a length, in seconds.
pub fn rollup_range(connection: &Connection, span: i64) -> Result<Option<(i64, i64)>> {
    let query = "SELECT (SELECT min(start) FROM rr_rollup WHERE span = ?1), (SELECT max(start) FROM rr_rollup WHERE span = ?1)";
    connection
        .prepare_cached(query)?
        .query_row([span], |row| Ok(Option::zip(row.get(0)?, row.get(1)?)))
}

fn delete_operations(connection: &Connection, span: i64, before: i64) -> Result<usize> {
    let delete = |statement| connection.prepare_cached(statement)?.execute((span, before));
    delete("DELETE FROM rr_rollup_call WHERE span = ? AND start < ?")?;
    delete("DELETE FROM rr_rollup_operation WHERE span = ? AND start < ?")
}

/// Deletes the rollups of length `span` that start before the second `before`. Deleting minutes
/// also deletes their hours and gaps.
pub fn delete_rollups(connection: &Connection, span: i64, before: i64) -> Result<usize> {
    if span == MINUTE {
        delete_rollups(connection, HOUR, before - HOUR + 1)?;
        connection
            .prepare_cached("DELETE FROM rr_gap WHERE ended_at < ?")?
            .execute([Timestamp::from_seconds(before)])?;
    }
    let delete = |statement| connection.prepare_cached(statement)?.execute((span, before));
    delete_operations(connection, span, before)?;
    delete("DELETE FROM rr_rollup_state WHERE span = ? AND start < ?")?;
    delete("DELETE FROM rr_rollup WHERE span = ? AND start < ?")
}
