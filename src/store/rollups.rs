//! Keeps the totals for each second and minute in step with the flows.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rusqlite::{Connection, OptionalExtension};

use super::Result;
use super::columns::Coded;
use crate::model::histogram::Histogram;
use crate::model::{Flow, Micros, Reason, State};

pub const SECOND: i64 = 1;
pub const MINUTE: i64 = 60;

#[derive(Debug, Default)]
struct Delta {
    seen: i64,
    counted: i64,
    verdicts: BTreeMap<(State, Option<Reason>), i64>,
    latencies: Histogram,
}

/// What one transaction adds to the totals, by route and second.
#[derive(Debug, Default)]
pub struct Rollups(HashMap<(i64, i64), Delta>);

impl Rollups {
    /// Counts a flow in, or with a `sign` of -1, out again.
    pub fn add_flow(&mut self, route: i64, first_seen: Micros, flow: &Flow, sign: i64) {
        let delta = self.0.entry((route, first_seen.whole_seconds())).or_default();
        *delta.verdicts.entry((flow.state, flow.reason)).or_default() += sign;
        if flow.state != State::OrphanedReply {
            delta.seen += sign;
        }
        if let Some(latency) = flow.latency {
            delta.latencies.add(latency.value, sign);
        }
    }

    pub fn add_counted(&mut self, route: i64, at: Micros, requests: u64) {
        if requests > 0 {
            let counted = &mut self.0.entry((route, at.whole_seconds())).or_default().counted;
            *counted = counted.saturating_add(requests.min(u32::MAX.into()) as i64);
        }
    }

    pub fn write(self, connection: &Connection) -> Result<()> {
        for ((route, second), delta) in self.0 {
            for span in [SECOND, MINUTE] {
                delta.write(connection, (span, second - second.rem_euclid(span), route))?;
            }
        }
        Ok(())
    }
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

        // An old flow's second may be gone by the time it is amended, so nothing may go below zero.
        let mut add = connection.prepare_cached(
            "INSERT INTO rr_rollup_state VALUES (?1, ?2, ?3, ?4, ?5, max(?6, 0)) ON CONFLICT DO UPDATE SET flows = max(flows + ?6, 0)",
        )?;
        for ((state, reason), change) in self.verdicts.iter().filter(|(_, change)| **change != 0) {
            add.execute((span, start, route, state, reason.map_or(0, Coded::code), change))?;
        }
        Ok(())
    }
}
