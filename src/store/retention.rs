//! Keeps the database within its age and its size, a little at a time.

use rusqlite::{Connection, Params};

use super::rollups::{HOUR, MINUTE, SECOND};
use super::stats::EXACT_WINDOW;
use super::{Result, flows, lookup};
use crate::model::{Micros, State};

/// The most flows that one sweep deletes, so that no commit waits long behind it.
const MOST_AT_ONCE: i64 = 4_000;
/// Minute totals are small, and let a year's trend outlive the flows behind it.
const ROLLUP_AGE: Micros = Micros::minutes(400 * 24 * 60);
const AGE_CHECK_PERIOD: Micros = Micros::seconds(10);
/// A generous size of a flow, for deleting no more of them than is needed.
const FLOW_BYTES: i64 = 400;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Micros,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reclaimed {
    /// Another sweep would find more to do.
    pub has_more: bool,
    /// Lost for want of room, before their time.
    pub failures: usize,
    pub spans: u64,
}

#[derive(Debug)]
pub struct Sweeper {
    retention: Retention,
    next_age_check: Micros,
    /// No success lies before this row, so the failures there need not be read again.
    first_success: i64,
}

impl Sweeper {
    pub fn new(retention: Retention) -> Self {
        Self { retention, next_age_check: Micros::MIN, first_success: 0 }
    }

    pub fn sweep(&mut self, connection: &Connection, now: Micros) -> Result<Reclaimed> {
        let mut reclaimed = Reclaimed::default();
        if now >= self.next_age_check {
            self.by_age(connection, now, &mut reclaimed)?;
        }
        self.by_size(connection, &mut reclaimed)?;
        Ok(reclaimed)
    }

    fn by_age(
        &mut self,
        connection: &Connection,
        now: Micros,
        reclaimed: &mut Reclaimed,
    ) -> Result<()> {
        let cutoff = now - self.retention.age;
        let old = "started_at < ?2 AND started_at + seen_after < ?2";
        reclaimed.has_more =
            delete_flows(connection, old, (MOST_AT_ONCE, cutoff))?.len() as i64 == MOST_AT_ONCE;
        if reclaimed.has_more {
            return Ok(());
        }
        self.next_age_check = now + AGE_CHECK_PERIOD.min(self.retention.age);
        let rollup_cutoff = cutoff.min(now - ROLLUP_AGE);
        delete_rollups(connection, SECOND, (now - EXACT_WINDOW).whole_seconds() - 2 * MINUTE)?;
        delete_rollups(connection, MINUTE, rollup_cutoff.whole_seconds())?;
        connection.execute("DELETE FROM rr_gap WHERE ended_at < ?", [rollup_cutoff])?;
        // A discovered route whose queue has gone must not take up one of the places for ever.
        let gone = "SELECT route FROM rr_counter GROUP BY route HAVING max(read_at) < ?";
        connection.execute(
            &format!(
                "UPDATE rr_expectation SET retired = NOT retired WHERE retired <> (id IN ({gone}))"
            ),
            [cutoff],
        )?;
        Ok(())
    }

    /// Gives up what is least missed first, and failures and minute totals only when nothing else is left.
    fn by_size(&mut self, connection: &Connection, reclaimed: &mut Reclaimed) -> Result<()> {
        let pragma = |name: &str| {
            connection.query_row(&format!("PRAGMA {name}"), [], |row| row.get::<_, i64>(0))
        };
        let (page_size, pages, free_pages) =
            (pragma("page_size")?, pragma("page_count")?, pragma("freelist_count")?);
        let limit = i64::try_from(self.retention.max_bytes).unwrap_or(i64::MAX);
        // The last tenth is room for what arrives between two sweeps.
        let excess = (pages - free_pages) * page_size - limit / 10 * 9;
        if excess <= 0 {
            if pages * page_size > limit {
                let mut vacuum = connection.prepare("PRAGMA incremental_vacuum(1000)")?;
                vacuum.query_map([], |_| Ok(()))?.collect::<Result<()>>()?;
                reclaimed.has_more = true;
            }
            return Ok(());
        }
        let count = (excess / FLOW_BYTES + 100).min(MOST_AT_ONCE);
        let (completed, unknown) = (State::Completed as u8, State::Unknown as u8);
        let successes = delete_flows(
            connection,
            &format!("seq >= ?2 AND state = {completed}"),
            (count, self.first_success),
        )?;
        // Begins again at the end, since an old flow can still become a success.
        self.first_success = successes.last().copied().unwrap_or(0);
        reclaimed.has_more = !successes.is_empty()
            || drop_spans(connection, false, reclaimed)?
            || !delete_flows(connection, &format!("state <> 0 AND state = {unknown}"), [count])?
                .is_empty()
            || drop_spans(connection, true, reclaimed)?
            || delete_oldest_rollups(connection, SECOND)?
            || {
                reclaimed.failures = delete_flows(connection, "true", [count])?.len();
                reclaimed.failures > 0
            }
            || delete_oldest_rollups(connection, MINUTE)?;
        Ok(())
    }
}

/// Deletes up to `?1` flows that meet `condition` and are not open, and returns their rows.
fn delete_flows(connection: &Connection, condition: &str, values: impl Params) -> Result<Vec<i64>> {
    let query = format!(
        "SELECT seq FROM rr_flow WHERE {condition} AND seq NOT IN (SELECT flow FROM rr_open) LIMIT ?1"
    );
    let seqs: Vec<i64> = connection
        .prepare_cached(&query)?
        .query_map(values, |row| row.get(0))?
        .collect::<Result<_>>()?;
    if let (Some(first), Some(last)) = (seqs.iter().min(), seqs.iter().max()) {
        flows::delete(connection, &serde_json::json!(seqs).to_string())?;
        lookup::drop_empty(connection, *first, *last)?;
    }
    Ok(seqs)
}

fn drop_spans(
    connection: &Connection,
    has_failures: bool,
    reclaimed: &mut Reclaimed,
) -> Result<bool> {
    let statement = "DELETE FROM rr_outbox WHERE id = (SELECT min(id) FROM rr_outbox WHERE has_failures = ?) RETURNING spans";
    let dropped = connection
        .prepare_cached(statement)?
        .query_map([has_failures], |row| row.get::<_, u32>(0))?
        .sum::<Result<u32>>()?;
    reclaimed.spans += u64::from(dropped);
    Ok(dropped > 0)
}

fn delete_rollups(connection: &Connection, span: i64, before: i64) -> Result<usize> {
    if span == MINUTE {
        delete_rollups(connection, HOUR, before - HOUR + 1)?;
    }
    connection
        .execute("DELETE FROM rr_rollup_state WHERE span = ? AND start < ?", (span, before))?;
    connection.execute("DELETE FROM rr_rollup WHERE span = ? AND start < ?", (span, before))
}

/// The newest minute is never taken.
fn delete_oldest_rollups(connection: &Connection, span: i64) -> Result<bool> {
    let query = "SELECT min((SELECT min(start) FROM rr_rollup WHERE span = ?1) + 60 * ?1, (SELECT max(start) FROM rr_rollup WHERE span = ?1) - 60)";
    let before: Option<i64> = connection.query_row(query, [span], |row| row.get(0))?;
    before.map_or(Ok(false), |before| Ok(delete_rollups(connection, span, before)? > 0))
}
