//! Reads each route's totals over a window, from the rollups.

use std::collections::BTreeMap;

use rusqlite::{Connection, Row};

use serde::{Deserialize, Serialize};

use super::rollups::{MINUTE, SECOND};
use super::{Reader, Result};
use crate::model::coverage::ratio;
use crate::model::histogram::Histogram;
use crate::model::{GapCause, Interval, Micros, Name, Reason, State};

/// A window up to this long starts on its very second; a longer one on the minute before.
pub const EXACT_WINDOW: Micros = Micros::minutes(60);
const MAX_GAPS: u32 = 1_000;

/// The time up to now that totals are asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub from: Micros,
    pub to: Micros,
}

impl Window {
    /// What spans and metrics report coverage over.
    pub fn recent(now: Micros) -> Self {
        let from = (now - Micros::minutes(5)).whole_seconds();
        Self { from: Micros::seconds(from - from.rem_euclid(MINUTE)), to: now }
    }

    pub fn last(length: Micros, now: Micros) -> Self {
        let step = if length <= EXACT_WINDOW { SECOND } else { MINUTE };
        let from = (now - length).whole_seconds().max(0);
        Self { from: Micros::seconds(from - from.rem_euclid(step)), to: now }
    }

    /// Selects the seconds up to the first whole minute, and the minutes from there on.
    fn rollups(self) -> String {
        let from = self.from.whole_seconds();
        let first_minute = from + (-from).rem_euclid(MINUTE);
        format!(
            "(span = {SECOND} AND start >= {from} AND start < {first_minute} OR span = {MINUTE} AND start >= {first_minute})"
        )
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RouteTotals {
    pub broker: Name,
    /// Missing for the stray replies that fit several routes.
    pub address: Option<Name>,
    pub is_retired: bool,
    pub verdicts: BTreeMap<(State, Option<Reason>), u64>,
    pub latencies: Histogram,
    pub seen: u64,
    pub counted: u64,
}

impl RouteTotals {
    /// Adds another member's totals of the same route.
    pub fn merge(&mut self, other: &Self) {
        self.is_retired &= other.is_retired;
        other
            .verdicts
            .iter()
            .for_each(|(verdict, count)| *self.verdicts.entry(*verdict).or_default() += count);
        self.latencies.merge(&other.latencies);
        (self.seen, self.counted) = (self.seen + other.seen, self.counted + other.counted);
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredGap {
    pub broker: Name,
    pub cause: GapCause,
    pub address: Option<Name>,
    pub period: Interval,
}

fn optional_name(row: &Row, column: usize) -> Result<Option<Name>> {
    Ok(Some(row.get::<_, Name>(column)?).filter(|name| !name.is_empty()))
}

impl Reader {
    /// Every route that was ever traced, by broker and address.
    pub fn route_totals(&self, window: Window) -> Result<Vec<RouteTotals>> {
        // One snapshot for the three queries.
        let snapshot = self.0.unchecked_transaction()?;
        let each = |query: &str, visit: &mut dyn FnMut(&Row) -> Result<()>| {
            snapshot.prepare(query)?.query_map([], visit)?.collect::<Result<()>>()
        };
        let count = |row: &Row, column| row.get(column).map(i64::unsigned_abs);
        let (mut routes, rollups) = (BTreeMap::<i64, RouteTotals>::new(), window.rollups());
        each("SELECT id, broker, request_address, retired FROM rr_expectation", &mut |row| {
            let totals = RouteTotals {
                broker: row.get(1)?,
                address: optional_name(row, 2)?,
                is_retired: row.get(3)?,
                ..RouteTotals::default()
            };
            routes.insert(row.get(0)?, totals);
            Ok(())
        })?;
        each(
            &format!("SELECT route, seen, counted, latencies FROM rr_rollup WHERE {rollups}"),
            &mut |row| {
                let totals = routes.entry(row.get(0)?).or_default();
                totals.seen += count(row, 1)?;
                totals.counted += count(row, 2)?;
                totals.latencies.merge_bytes(row.get_ref(3)?.as_blob()?);
                Ok(())
            },
        )?;
        each(
            &format!(
                "SELECT route, state, nullif(reason, 0), flows FROM rr_rollup_state WHERE flows > 0 AND {rollups}"
            ),
            &mut |row| {
                let verdicts = &mut routes.entry(row.get(0)?).or_default().verdicts;
                *verdicts.entry((row.get(1)?, row.get(2)?)).or_default() += count(row, 3)?;
                Ok(())
            },
        )?;
        let mut routes: Vec<RouteTotals> = routes.into_values().collect();
        routes.sort_by(|left, right| {
            (&left.broker, &left.address).cmp(&(&right.broker, &right.address))
        });
        Ok(routes)
    }

    /// The newest gaps that reach into the window, cut to it.
    pub fn gaps(&self, window: Window) -> Result<Vec<StoredGap>> {
        let query = "SELECT broker, cause, address, max(started_at, ?1), ended_at FROM rr_gap WHERE ended_at >= ?1 ORDER BY ended_at DESC LIMIT ?2";
        let mut select = self.0.prepare(query)?;
        let gaps = select.query_map((window.from, MAX_GAPS), |row| {
            let period = Interval::new(row.get(3)?, row.get(4)?);
            Ok(StoredGap {
                broker: row.get(0)?,
                cause: row.get(1)?,
                address: optional_name(row, 2)?,
                period,
            })
        })?;
        gaps.collect()
    }
}

pub(super) fn recent_coverage(
    connection: &Connection,
    route: i64,
    now: Micros,
) -> Result<Option<f64>> {
    let mut select = connection.prepare_cached(
        "SELECT total(seen), total(counted) FROM rr_rollup WHERE span = 60 AND route = ?1
        AND start IN (?2, ?2 + 60, ?2 + 120, ?2 + 180, ?2 + 240, ?2 + 300)",
    )?;
    let sums = select.query_row((route, Window::recent(now).from.whole_seconds()), |row| {
        Ok((row.get(0)?, row.get(1)?))
    });
    sums.map(|(seen, counted): (f64, f64)| ratio(seen as u64, counted as u64))
}
