//! Keeps the database within its size limit, by deleting the least valuable data first.
//!
//! The newest flows, the unsent spans and the totals are each entitled to a *share*: a quarter of
//! the limit. When the database is nearly full, room is made in this order:
//!
//! 1. Successes (with `UNKNOWN` flows) that are older than the newest flows' share.
//! 2. Spans and totals beyond their shares.
//! 3. The oldest error replies, which can be most of a route's traffic.
//! 4. The oldest other failures, which therefore have whatever room is left.
//! 5. As a last resort, successes within the newest flows' share.
//!
//! Open flows are never deleted. Jobs do not count towards the limit, so they evict nothing. The
//! work is done in small steps, because commits wait while a sweep runs.

use std::collections::BTreeMap;

use rusqlite::Connection;

use super::retention::ERRORS_CUT_AT;

use super::retention::{
    DeletedFlow, FAILURES_CUT_AT, Reclaimed, SUCCESSES_CUT_AT, delete_flows, delete_rollups,
    rollup_range,
};
use super::rollups::{HOUR, MINUTE, SECOND};
use super::{Result, lookup, outbox, restore};
use crate::model::State;

/// The usual size of a flow with its indexes, used to convert the newest flows' share into rows.
const FLOW_BYTES: i64 = 250;
const MAX_ROWS_PER_STEP: i64 = 1_024;
/// Kept small, so that no commit waits long behind a sweep.
const STEPS_PER_SWEEP: i64 = 4;
/// The key in `rr_meta` of the row before which the successes have been deleted.
const SUCCESSES_FROM: &str = "successes_from";

/// The same for the error replies.
const ERRORS_FROM: &str = "errors_from";
const JOB_TABLES: &[&str] =
    &["rr_job", "rr_job_item", "rr_replayed", "sqlite_autoindex_rr_replayed_1", "rr_audit"];
const SPAN_TABLES: &[&str] = &["rr_outbox", "rr_outbox_in_order"];
const TOTAL_TABLES: &[&str] = &[
    "rr_rollup",
    "rr_rollup_state",
    "rr_rollup_operation",
    "rr_rollup_call",
    "rr_gap",
    "rr_gap_by_end",
];

#[derive(Debug)]
pub struct SizeLimit {
    max_bytes: i64,
    /// A fingerprint of the job tables when they were last measured, and their size in bytes then.
    jobs: Option<([i64; 3], i64)>,
    /// Measuring a table reads all of it, so spans and totals are measured again only after this
    /// many more failures have been deleted.
    failures_until_measured: i64,
    /// The bytes by which spans and totals were over their shares when measured, less what has been
    /// deleted since.
    excess_spans: i64,
    excess_totals: i64,
    /// Only open flows lie before this row.
    first_closed: i64,
}

struct Pages {
    file_bytes: i64,
    used_bytes: i64,
}

impl Pages {
    fn of(connection: &Connection) -> Result<Self> {
        let pragma = |statement| {
            connection.prepare_cached(statement)?.query_row([], |row| row.get::<_, i64>(0))
        };
        let size = pragma("PRAGMA page_size")?;
        let all = pragma("PRAGMA page_count")?;
        Ok(Self {
            file_bytes: all * size,
            used_bytes: (all - pragma("PRAGMA freelist_count")?) * size,
        })
    }
}

impl SizeLimit {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            max_bytes: i64::try_from(max_bytes).unwrap_or(i64::MAX),
            jobs: None,
            failures_until_measured: 0,
            excess_spans: 0,
            excess_totals: 0,
            first_closed: 0,
        }
    }

    /// Notes that the flow in row `seq` is no longer open, and so may be deleted.
    pub fn note_closed(&mut self, seq: i64) {
        self.first_closed = self.first_closed.min(seq);
    }

    fn share_bytes(&self) -> i64 {
        self.max_bytes / 4
    }

    fn share_rows(&self) -> i64 {
        self.share_bytes() / FLOW_BYTES
    }

    fn step_rows(&self) -> i64 {
        (self.share_rows() / 8).clamp(1, MAX_ROWS_PER_STEP)
    }

    /// Does enough to keep up with a commit of `written` changes, and a little more.
    pub fn enforce(
        &mut self,
        connection: &Connection,
        written: usize,
        reclaimed: &mut Reclaimed,
    ) -> Result<()> {
        for _ in 0..STEPS_PER_SWEEP + 4 * written as i64 / self.step_rows() {
            let pages = Pages::of(connection)?;
            // The last tenth is room for what arrives between two sweeps, and for jobs.
            let excess = pages.used_bytes - self.max_bytes / 10 * 9;
            let is_over = excess > 0 && excess > self.job_bytes(connection)?;
            let has_deleted = self.trim_to_shares(connection, &pages, reclaimed)?
                || (is_over && self.make_room(connection, reclaimed)?);
            if !has_deleted {
                return self.shrink_file(connection, &pages, reclaimed);
            }
        }
        reclaimed.has_more = true;
        Ok(())
    }

    fn shrink_file(
        &self,
        connection: &Connection,
        pages: &Pages,
        reclaimed: &mut Reclaimed,
    ) -> Result<()> {
        if pages.file_bytes
            > self.max_bytes.max(pages.used_bytes.saturating_add(self.max_bytes / 20))
        {
            let mut vacuum = connection.prepare("PRAGMA incremental_vacuum(1000)")?;
            vacuum.query_map([], |_| Ok(()))?.collect::<Result<()>>()?;
            reclaimed.has_more |= Pages::of(connection)?.file_bytes < pages.file_bytes;
        }
        Ok(())
    }

    fn job_bytes(&mut self, connection: &Connection) -> Result<i64> {
        // Each step of a job adds an audit entry, so the newest entry's id is part of the
        // fingerprint.
        let query =
            "SELECT coalesce((SELECT max(id) FROM rr_audit), 0), (SELECT count(*) FROM rr_job),
            coalesce((SELECT max(seq) FROM rr_replayed), 0) / 10000";
        let fingerprint = connection
            .prepare_cached(query)?
            .query_row([], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))?;
        let bytes = match self.jobs {
            Some((measured, bytes)) if measured == fingerprint => bytes,
            _ => bytes_of(connection, JOB_TABLES)?,
        };
        self.jobs = Some((fingerprint, bytes));
        Ok(bytes)
    }

    /// Deletes some spans or totals that are over their share. Returns `false` if neither is.
    fn trim_to_shares(
        &mut self,
        connection: &Connection,
        before: &Pages,
        reclaimed: &mut Reclaimed,
    ) -> Result<bool> {
        let (excess, has_deleted) = if self.excess_spans > 0 {
            (&mut self.excess_spans, drop_spans(connection, self.max_bytes / 1_000, reclaimed)?)
        } else if self.excess_totals > 0 {
            (&mut self.excess_totals, delete_oldest_totals(connection)?)
        } else {
            return Ok(false);
        };
        let freed = before.used_bytes - Pages::of(connection)?.used_bytes;
        *excess = if has_deleted { *excess - freed } else { 0 };
        Ok(true)
    }

    /// Takes one step towards freeing space. Returns `false` if no step is left to take.
    fn make_room(&mut self, connection: &Connection, reclaimed: &mut Reclaimed) -> Result<bool> {
        Ok(self.delete_successes(connection, self.share_rows(), reclaimed)?
            || self.measure_if_due(connection)?
            || self.delete_errors(connection, reclaimed)?
            || self.delete_failures(connection, reclaimed)?
            // Open flows, or very long ids, have taken the room that the shares count on.
            || self.delete_successes(connection, self.share_rows() / 8, reclaimed)?)
    }

    fn measure_if_due(&mut self, connection: &Connection) -> Result<bool> {
        if self.failures_until_measured > 0 {
            return Ok(false);
        }
        let share = self.share_bytes();
        let excess = |bytes| if bytes > share { bytes - share / 8 * 7 } else { 0 };
        self.excess_spans = excess(bytes_of(connection, SPAN_TABLES)?);
        self.excess_totals = excess(bytes_of(connection, TOTAL_TABLES)?);
        self.failures_until_measured = self.share_rows() / 16 + 1;
        Ok(true)
    }

    /// Deletes the successes in the next step's worth of rows, unless those rows are among the
    /// newest `spared`. Returns whether it advanced.
    fn delete_successes(
        &mut self,
        connection: &Connection,
        spared: i64,
        reclaimed: &mut Reclaimed,
    ) -> Result<bool> {
        let done = restore::meta(connection, SUCCESSES_FROM)?.unwrap_or(0);
        let query =
            "SELECT (SELECT min(seq) FROM rr_flow WHERE seq >= ?), (SELECT max(seq) FROM rr_flow)";
        let rows = connection.prepare_cached(query)?.query_row([done], |row| {
            Ok(Option::<i64>::zip(row.get(0)?, row.get::<_, Option<i64>>(1)?))
        })?;
        let step = self.step_rows();
        let Some((first, _)) = rows.filter(|(first, last)| first + step <= last - spared) else {
            return Ok(false);
        };

        let condition = format!(
            "seq >= ?2 AND seq < ?2 + ?1 AND state IN ({}, {})",
            State::Completed as u8,
            State::Unknown as u8
        );
        count_deleted(
            connection,
            &delete_flows(connection, &condition, (step, first))?,
            reclaimed,
        )?;
        restore::raise_meta(connection, SUCCESSES_FROM, first + step)?;
        lookup::outdate(connection, lookup::block_of(done)..lookup::block_of(first + step))?;

        // The last resort also counts towards the next measurement. Otherwise, with no failure to
        // delete, spans or totals could take the newest flows' share unnoticed.
        if spared < self.share_rows() {
            self.failures_until_measured -= step;
        }
        Ok(true)
    }

    /// Deletes the oldest error replies among the rows that [`Self::delete_successes`] has passed.
    /// Returns whether there were any.
    fn delete_errors(
        &mut self,
        connection: &Connection,
        reclaimed: &mut Reclaimed,
    ) -> Result<bool> {
        let done = restore::meta(connection, ERRORS_FROM)?.unwrap_or(0);
        let end = restore::meta(connection, SUCCESSES_FROM)?.unwrap_or(0);
        let condition = format!("seq >= ?2 AND seq < ?3 AND state = {}", State::ErrorReply as u8);
        let deleted = delete_flows(connection, &condition, (self.step_rows(), done, end))?;
        restore::raise_meta(connection, ERRORS_FROM, deleted.last().map_or(end, |flow| flow.seq))?;
        self.failures_until_measured -= deleted.len() as i64;
        count_deleted(connection, &deleted, reclaimed)?;
        Ok(!deleted.is_empty())
    }

    /// Deletes the oldest of what [`Self::delete_errors`] has left behind.
    fn delete_failures(
        &mut self,
        connection: &Connection,
        reclaimed: &mut Reclaimed,
    ) -> Result<bool> {
        let end = restore::meta(connection, SUCCESSES_FROM)?.unwrap_or(0);
        let deleted = delete_flows(
            connection,
            "seq >= ?2 AND seq < ?3",
            (self.step_rows(), self.first_closed, end),
        )?;
        self.first_closed = deleted.last().map_or(end, |flow| flow.seq);
        self.failures_until_measured -= (deleted.len() as i64).max(1);
        count_deleted(connection, &deleted, reclaimed)?;
        Ok(!deleted.is_empty())
    }
}

fn bytes_of(connection: &Connection, tables: &[&str]) -> Result<i64> {
    let mut select = connection.prepare_cached(
        "SELECT coalesce(sum(pgsize), 0) FROM dbstat WHERE name = ? AND aggregate = TRUE",
    )?;
    tables.iter().map(|table| select.query_row([table], |row| row.get::<_, i64>(0))).sum()
}

fn count_deleted(
    connection: &Connection,
    deleted: &[DeletedFlow],
    reclaimed: &mut Reclaimed,
) -> Result<()> {
    let mut newest = BTreeMap::new();
    for flow in deleted {
        let (key, count) = match flow.state {
            State::Completed | State::Unknown => (SUCCESSES_CUT_AT, &mut reclaimed.successes),
            State::ErrorReply => (ERRORS_CUT_AT, &mut reclaimed.errors),
            _ => (FAILURES_CUT_AT, &mut reclaimed.failures),
        };
        *count += 1;
        let started_at = newest.entry(key).or_insert(flow.started_at);
        *started_at = flow.started_at.max(*started_at);
    }
    for (key, started_at) in newest {
        restore::raise_meta(connection, key, started_at.0)?;
    }
    Ok(())
}

fn drop_spans(connection: &Connection, bytes: i64, reclaimed: &mut Reclaimed) -> Result<bool> {
    let dropped = outbox::drop_oldest(connection, bytes)?;
    reclaimed.spans += dropped;
    Ok(dropped > 0)
}

/// Deletes a few of the oldest rollups: minutes older than two hours, then seconds, then recent
/// minutes. The newest minute of both kinds is always kept. Returns whether any were deleted.
fn delete_oldest_totals(connection: &Connection) -> Result<bool> {
    for (span, spared) in [(MINUTE, 2 * HOUR), (SECOND, MINUTE), (MINUTE, MINUTE)] {
        if let Some((first, last)) = rollup_range(connection, span)?
            && delete_rollups(connection, span, (first + 10 * span).min(last - spared))? > 0
        {
            return Ok(true);
        }
    }
    Ok(false)
}
