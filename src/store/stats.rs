//! Reads each route's totals over a window, from the rollups.

use std::collections::BTreeMap;

use rusqlite::{Connection, OptionalExtension, Row};

use serde::{Deserialize, Serialize};

use super::calls::{self, Calls};
use super::operations::{self, RouteOperations};
use super::rollups::{self, HOUR, MINUTE, SECOND};
use super::{Reader, Result};
use crate::model::glob::Glob;
use crate::model::stats::coverage::ratio;
use crate::model::stats::histogram::Histogram;
use crate::model::{GapCause, Interval, Name, Reason, State, TimeDelta, Timestamp};

/// A window up to this long starts on its exact second. A longer window's start is rounded down to
/// the minute.
pub const EXACT_WINDOW: TimeDelta = TimeDelta::minutes(60);
const MAX_GAPS: u32 = 1_000;
const MAX_STEPS: i64 = 72;
/// The step lengths of a chart, in seconds. Each is a round number that whole rollups add up to.
const STEPS: [i64; 15] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1_800, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR];

/// The period, ending now, for which totals are requested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub from: Timestamp,
    pub to: Timestamp,
}

impl Window {
    /// The window over which spans and metrics report coverage.
    pub fn recent(now: Timestamp) -> Self {
        let from = (now - TimeDelta::minutes(5)).whole_seconds();
        Self { from: Timestamp::from_seconds(from - from.rem_euclid(MINUTE)), to: now }
    }

    pub fn last(length: TimeDelta, now: Timestamp) -> Self {
        let step = if length <= EXACT_WINDOW { SECOND } else { MINUTE };
        let from = (now - length).whole_seconds().max(0);
        Self { from: Timestamp::from_seconds(from - from.rem_euclid(step)), to: now }
    }

    /// The shortest chart step, in seconds, that divides the window into at most `MAX_STEPS`.
    pub fn step(self) -> i64 {
        let shortest = ((self.to - self.from).whole_seconds() + MAX_STEPS - 1) / MAX_STEPS;
        let whole_days = || shortest + (-shortest).rem_euclid(24 * HOUR);
        STEPS.into_iter().find(|step| *step >= shortest).unwrap_or_else(whole_days)
    }

    /// An SQL condition that selects the fewest rollups that cover the window, using no minute or
    /// hour that is longer than `step`.
    fn rollups(self, step: i64, hours_until: i64) -> String {
        let from = self.from.whole_seconds();
        let next =
            |span: i64| if span <= step { from + (-from).rem_euclid(span) } else { i64::MAX };
        let first_minute = next(MINUTE);
        let first_hour = next(HOUR);
        let after_hours = hours_until.max(first_hour);
        let ranges = [
            (SECOND, from, first_minute),
            (MINUTE, first_minute, first_hour),
            (HOUR, first_hour, after_hours),
            (MINUTE, after_hours, i64::MAX),
        ];
        let ranges = ranges.map(|(span, from, until)| {
            format!("span = {span} AND start >= {from} AND start < {until}")
        });
        format!("({})", ranges.join(" OR "))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RouteTotals {
    pub broker: Name,
    /// `None` for the orphan replies that fit several routes.
    pub address: Option<Name>,
    pub is_retired: bool,
    pub verdicts: BTreeMap<(State, Option<Reason>), u64>,
    pub latencies: Histogram,
    pub seen: u64,
    /// Negative if one-way messages have been seen that the broker's counters do not show yet.
    counted: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteName {
    pub broker: Name,
    pub address: Name,
    pub traced_since: Timestamp,
}

impl RouteTotals {
    /// The requests that the broker counted.
    pub fn counted(&self) -> u64 {
        self.counted.max(0).unsigned_abs()
    }

    pub fn counts(&self) -> BTreeMap<State, u64> {
        let mut counts = BTreeMap::new();
        for ((state, _), count) in &self.verdicts {
            *counts.entry(*state).or_default() += count;
        }
        counts
    }

    /// Adds another member's totals of the same route.
    pub fn merge(&mut self, other: &Self) {
        self.is_retired &= other.is_retired;
        for (verdict, count) in &other.verdicts {
            *self.verdicts.entry(*verdict).or_default() += count;
        }
        self.latencies.merge(&other.latencies);
        self.seen += other.seen;
        self.counted += other.counted;
    }
}

/// One route's totals for each step, keyed by the step's start in seconds. Empty steps are omitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RouteSeries {
    pub broker: Name,
    pub address: Name,
    pub traced_since: Timestamp,
    pub steps: BTreeMap<i64, RouteTotals>,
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
    /// An SQL condition on a rollup, for the routes that a name or a pattern selects.
    fn is_chosen(&self, route: Option<&str>) -> Result<String> {
        let Some(route) = route else { return Ok("true".to_owned()) };
        let pattern = Glob::new(route.trim());
        let mut select = self.0.prepare("SELECT id, request_address FROM rr_expectation")?;
        let ids = select.query_map([], |row| {
            let address = row.get_ref(1)?.as_str()?;
            let is_chosen = address == route || pattern.matches(address);
            Ok(is_chosen.then_some(row.get::<_, i64>(0)?.to_string()))
        })?;
        let ids = ids.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        Ok(format!("route IN ({})", ids.join(",")))
    }

    /// The routes that are traced or have totals in the window, by broker and address. With `route`,
    /// only the routes that this name or pattern selects have their totals.
    pub fn route_totals(&self, window: Window, route: Option<&str>) -> Result<Vec<RouteTotals>> {
        let _snapshot = self.0.unchecked_transaction()?;
        let mut select = self.0.prepare(
            "SELECT id, broker, request_address, retired <> 0 FROM rr_expectation
            WHERE retired = 0 OR id IN (SELECT value FROM json_each(?)) ORDER BY +broker, request_address",
        )?;
        let mut sums = self.sum_rollups(window, i64::MAX, &self.is_chosen(route)?)?;
        let with_totals = serde_json::Value::from_iter(sums.keys().map(|(route, _)| *route));
        let routes = select.query_map([with_totals.to_string()], |row| {
            Ok(RouteTotals {
                broker: row.get(1)?,
                address: optional_name(row, 2)?,
                is_retired: row.get(3)?,
                ..sums.remove(&(row.get(0)?, 0)).unwrap_or_default()
            })
        });
        routes?.collect()
    }

    pub fn operations(&self, window: Window, route: Option<&str>) -> Result<RouteOperations> {
        let _snapshot = self.0.unchecked_transaction()?;
        let rollups = window.rollups(i64::MAX, rollups::hours_until(&self.0)?);
        let sums = operations::sum(&self.0, &format!("{rollups} AND {}", self.is_chosen(route)?))?;
        let mut routes = RouteOperations::new();
        for (id, operations) in sums {
            routes.extend(self.route(id)?.map(|route| (route, operations)));
        }
        Ok(routes)
    }

    pub fn calls(&self, window: Window) -> Result<Calls> {
        let _snapshot = self.0.unchecked_transaction()?;
        let rollups = window.rollups(i64::MAX, rollups::hours_until(&self.0)?);
        let mut calls = Calls::new();
        for (id, names, totals) in calls::sum(&self.0, &rollups)? {
            calls.extend(self.route(id)?.map(|(broker, route)| ((broker, route, names), totals)));
        }
        Ok(calls)
    }

    /// A route's broker and address.
    fn route(&self, id: i64) -> Result<Option<(Name, Name)>> {
        let query = "SELECT broker, request_address FROM rr_expectation WHERE id = ?";
        self.0
            .prepare_cached(query)?
            .query_row([id], |row| Ok((row.get(0)?, row.get(1)?)))
            .optional()
    }

    /// The broker and address of each route that has been traced, those that still are first.
    pub fn route_names(&self) -> Result<Vec<RouteName>> {
        let query = "SELECT broker, request_address, traced_since FROM rr_expectation WHERE request_address <> '' ORDER BY retired <> 0";
        let name = |row: &rusqlite::Row| {
            Ok(RouteName { broker: row.get(0)?, address: row.get(1)?, traced_since: row.get(2)? })
        };
        self.0.prepare(query)?.query_map([], name)?.collect()
    }

    /// Returns the series of each route, on any broker, that has one of these addresses.
    pub fn route_series(&self, window: Window, addresses: &[String]) -> Result<Vec<RouteSeries>> {
        let _snapshot = self.0.unchecked_transaction()?;
        let mut select = self.0.prepare(
            "SELECT id, broker, request_address, traced_since FROM rr_expectation WHERE request_address IN (SELECT value FROM json_each(?))",
        )?;
        let routes = select.query_map([serde_json::json!(addresses).to_string()], |row| {
            let traced_since = row.get(3)?;
            let steps = BTreeMap::new();
            Ok((
                row.get(0)?,
                RouteSeries { broker: row.get(1)?, address: row.get(2)?, traced_since, steps },
            ))
        });
        let mut routes = routes?.collect::<Result<BTreeMap<i64, RouteSeries>>>()?;

        let ids: Vec<String> = routes.keys().map(i64::to_string).collect();
        let chosen = format!("route IN ({})", ids.join(","));
        for ((route, start), totals) in self.sum_rollups(window, window.step(), &chosen)? {
            if let Some(series) = routes.get_mut(&route) {
                series.steps.insert(start, totals);
            }
        }
        Ok(routes.into_values().collect())
    }

    /// Sums the window's rollups, keyed by route id and the start of each step.
    fn sum_rollups(
        &self,
        window: Window,
        step: i64,
        condition: &str,
    ) -> Result<BTreeMap<(i64, i64), RouteTotals>> {
        let rollups = window.rollups(step, rollups::hours_until(&self.0)?);
        let mut sums = BTreeMap::<(i64, i64), RouteTotals>::new();
        let mut add = |columns: &str, add: &dyn Fn(&mut RouteTotals, &Row) -> Result<()>| {
            let query = format!(
                "SELECT route, start - start % {step}, {columns} AND {rollups} AND {condition}"
            );
            let mut select = self.0.prepare(&query)?;
            let added = select
                .query_map([], |row| add(sums.entry((row.get(0)?, row.get(1)?)).or_default(), row));
            added?.collect::<Result<()>>()
        };

        let count = |row: &Row, column| row.get(column).map(i64::unsigned_abs);
        add("seen, counted, latencies FROM rr_rollup WHERE true", &|sum, row| {
            sum.seen += count(row, 2)?;
            sum.counted += row.get::<_, i64>(3)?;
            sum.latencies.merge_bytes(row.get_ref(4)?.as_blob()?);
            Ok(())
        })?;
        add(
            "state, nullif(reason, 0), flows FROM rr_rollup_state WHERE flows > 0",
            &|sum, row| {
                *sum.verdicts.entry((row.get(2)?, row.get(3)?)).or_default() += count(row, 4)?;
                Ok(())
            },
        )?;
        Ok(sums)
    }

    /// The newest gaps that overlap the window, with their starts clipped to it.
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
    now: Timestamp,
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
