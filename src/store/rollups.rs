//! Keeps each route's totals per second, minute and hour (the rollups) in step with the flows.
//!
//! A flow counts in the period in which it was first seen. When a flow is amended, its old version
//! is subtracted and the new one added, in the transaction that writes the flow. Seconds and
//! minutes are updated at every commit. An hour is summed from its minutes once it is over, and
//! only from then on is it updated with them.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension};

use super::calls::{self, CallNames, CallTotals};
use super::columns::Coded;
use super::operations::{self, OperationTotals};
use super::{Result, restore};
use crate::model::stats::histogram::Histogram;
use crate::model::{Flow, Name, Reason, State, Timestamp};

pub const SECOND: i64 = 1;
pub const MINUTE: i64 = 60;
pub const HOUR: i64 = 3_600;

#[derive(Debug, Default)]
struct Delta {
    seen: i64,
    counted: i64,
    verdicts: BTreeMap<(State, Option<Reason>), i64>,
    latencies: Histogram,
    operations: HashMap<Name, OperationTotals>,
    calls: HashMap<CallNames, CallTotals>,
}

/// What one transaction adds to the totals, by route and second.
#[derive(Debug, Default)]
pub struct Rollups(HashMap<(i64, i64), Delta>);

impl Rollups {
    /// Adds a flow to the totals or, with a `sign` of -1, subtracts it.
    pub fn add_flow(&mut self, route: i64, first_seen: Timestamp, flow: &Flow, sign: i64) {
        let delta = self.0.entry((route, first_seen.whole_seconds())).or_default();
        *delta.verdicts.entry((flow.state, flow.reason)).or_default() += sign;
        if flow.state != State::OrphanedReply {
            delta.seen += sign;
            let labels = &flow.labels;
            let names =
                [&labels.requester, &labels.operation, &labels.responder].map(Option::clone);
            delta.calls.entry(names).or_default().add_flow(flow, sign);
        }
        if let Some(latency) = flow.latency {
            delta.latencies.add(latency.value, sign);
        }
        if let Some(operation) = &flow.labels.operation {
            delta.operations.entry(operation.clone()).or_default().add_flow(flow, sign);
        }
    }

    /// Takes messages that are no requests off the broker's count. The two are seen a moment apart,
    /// so one period's count can be negative.
    pub fn subtract_counted(&mut self, route: i64, at: Timestamp, messages: u64) {
        let counted = &mut self.0.entry((route, at.whole_seconds())).or_default().counted;
        *counted = counted.saturating_sub_unsigned(messages);
    }

    pub fn add_counted(&mut self, route: i64, at: Timestamp, requests: u64) {
        if requests > 0 {
            let counted = &mut self.0.entry((route, at.whole_seconds())).or_default().counted;
            *counted = counted.saturating_add(requests.min(u32::MAX.into()) as i64);
        }
    }

    pub fn write(self, connection: &Connection) -> Result<()> {
        let hours_until = hours_until(connection)?;
        for ((route, second), delta) in self.0 {
            for span in [SECOND, MINUTE].into_iter().chain((second < hours_until).then_some(HOUR)) {
                delta.write(connection, (span, second - second.rem_euclid(span), route))?;
            }
        }
        Ok(())
    }
}

/// The second before which hourly rollups exist. The current hour has none, because its histogram
/// is too large to rewrite at every commit.
pub fn hours_until(connection: &Connection) -> Result<i64> {
    Ok(restore::meta(connection, "hours_until")?.unwrap_or(0))
}

/// Sums the minutes of the next hour that is over. Returns `false` if there is no such hour.
pub fn sum_next_hour(connection: &Connection, now: Timestamp) -> Result<bool> {
    let next: Option<i64> = connection
        .prepare_cached("SELECT min(start) FROM rr_rollup WHERE span = 60 AND start >= ?")?
        .query_row([hours_until(connection)?], |row| row.get(0))?;
    let start = next.map(|minute| minute - minute.rem_euclid(HOUR));
    let Some(start) = start.filter(|start| start + HOUR + MINUTE < now.whole_seconds()) else {
        return Ok(false);
    };

    let minutes = format!("span = {MINUTE} AND start >= {start} AND start < {}", start + HOUR);
    let mut sums = HashMap::<i64, Delta>::default();
    let mut select = connection.prepare(&format!(
        "SELECT route, seen, counted, latencies FROM rr_rollup WHERE {minutes}"
    ))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let sum = sums.entry(row.get(0)?).or_default();
        sum.seen += row.get::<_, i64>(1)?;
        sum.counted += row.get::<_, i64>(2)?;
        sum.latencies.merge_bytes(row.get_ref(3)?.as_blob()?);
    }

    for (route, operations) in operations::sum(connection, &minutes)? {
        for (operation, totals) in operations.busiest_first() {
            totals.write(connection, (HOUR, start, route), &operation)?;
        }
    }
    for (route, names, totals) in calls::sum(connection, &minutes)? {
        totals.write(connection, (HOUR, start, route), &names)?;
    }
    for (route, sum) in &sums {
        sum.write(connection, (HOUR, start, *route))?;
    }
    connection.execute_batch(&format!(
        "INSERT OR REPLACE INTO rr_rollup_state SELECT {HOUR}, {start}, route, state, reason, sum(flows)
            FROM rr_rollup_state WHERE {minutes} GROUP BY route, state, reason;
        INSERT OR REPLACE INTO rr_meta VALUES ('hours_until', {start} + {HOUR})"
    ))?;
    Ok(true)
}

impl Delta {
    fn write(&self, connection: &Connection, (span, start, route): (i64, i64, i64)) -> Result<()> {
        let mut select = connection.prepare_cached("SELECT seen, counted, latencies FROM rr_rollup WHERE span = ? AND start = ? AND route = ?")?;
        let old = select
            .query_row((span, start, route), |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)));
        let (seen, counted, old_latencies): (i64, i64, Vec<u8>) =
            old.optional()?.unwrap_or_default();
        let mut latencies = self.latencies.clone();
        latencies.merge_bytes(&old_latencies);
        let mut replace = connection
            .prepare_cached("INSERT OR REPLACE INTO rr_rollup VALUES (?, ?, ?, ?, ?, ?)")?;
        replace.execute((
            span,
            start,
            route,
            (seen + self.seen).max(0),
            counted + self.counted,
            latencies.to_bytes(),
        ))?;

        for (operation, change) in &self.operations {
            change.write(connection, (span, start, route), operation)?;
        }
        for (names, change) in &self.calls {
            change.write(connection, (span, start, route), names)?;
        }
        // The rollup of an old flow's second may have been deleted by the time the flow is amended,
        // so counts are clamped at zero.
        let mut add = connection.prepare_cached(
            "INSERT INTO rr_rollup_state VALUES (?1, ?2, ?3, ?4, ?5, max(?6, 0)) ON CONFLICT DO UPDATE SET flows = max(flows + ?6, 0)",
        )?;
        for ((state, reason), change) in self.verdicts.iter().filter(|(_, change)| **change != 0) {
            add.execute((span, start, route, state, reason.map_or(0, Coded::code), change))?;
        }
        Ok(())
    }
}
