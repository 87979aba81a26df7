//! Each operation's totals per second, minute and hour, kept beside those of its route.
//!
//! A route has at most [`MAX_OPERATIONS`] rows in one period, and further operations share the row
//! [`OTHER`]. A period's rows are deleted only together, so an amended flow is subtracted from the
//! row to which it was added.

use std::collections::BTreeMap;

use rusqlite::{Connection, OptionalExtension, Row};
use serde::{Deserialize, Serialize};

use super::Result;
use crate::model::bounds::{MAX_OPERATIONS, OTHER};
use crate::model::stats::histogram::Histogram;
use crate::model::{Flow, Name, State};

/// The flows of one operation. As a change to stored totals, the counts may be negative.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OperationTotals {
    states: BTreeMap<State, i64>,
    pub latencies: Histogram,
}

impl OperationTotals {
    pub(super) fn add_flow(&mut self, flow: &Flow, sign: i64) {
        *self.states.entry(flow.state).or_default() += sign;
        if let Some(latency) = flow.latency {
            self.latencies.add(latency.value, sign);
        }
    }

    fn merge(&mut self, other: &Self) {
        for (state, count) in &other.states {
            *self.states.entry(*state).or_default() += count;
        }
        self.latencies.merge(&other.latencies);
    }

    pub fn counts(&self) -> BTreeMap<State, u64> {
        let counts = self.states.iter().filter(|(_, count)| **count > 0);
        counts.map(|(state, count)| (*state, count.unsigned_abs())).collect()
    }

    fn read(row: &Row) -> Result<Self> {
        let states = serde_json::from_str(row.get_ref("states")?.as_str()?).unwrap_or_default();
        let mut latencies = Histogram::default();
        latencies.merge_bytes(row.get_ref("latencies")?.as_blob()?);
        Ok(Self { states, latencies })
    }

    /// Adds this change to the totals of `operation` in one period of one route.
    pub(super) fn write(
        &self,
        connection: &Connection,
        (span, start, route): (i64, i64, i64),
        mut operation: &str,
    ) -> Result<()> {
        const PERIOD: &str = "FROM rr_rollup_operation WHERE span = ? AND start = ? AND route = ?";
        let find = |operation: &str| {
            let query = format!("SELECT states, latencies {PERIOD} AND operation = ?");
            let mut select = connection.prepare_cached(&query)?;
            select.query_row((span, start, route, operation), Self::read).optional()
        };
        let is_full = || {
            let mut count = connection.prepare_cached(&format!("SELECT count(*) {PERIOD}"))?;
            count.query_row((span, start, route), |row| {
                Ok(row.get::<_, i64>(0)? >= MAX_OPERATIONS as i64)
            })
        };
        let mut stored = find(operation)?;
        if stored.is_none() && is_full()? {
            operation = OTHER;
            stored = find(operation)?;
        }

        let mut sum = stored.unwrap_or_default();
        sum.merge(self);
        let states = serde_json::json!(sum.counts()).to_string();
        connection
            .prepare_cached("INSERT OR REPLACE INTO rr_rollup_operation VALUES (?, ?, ?, ?, ?, ?)")?
            .execute((span, start, route, operation, states, sum.latencies.to_bytes()))
            .map(drop)
    }
}

/// One route's totals by operation, of which at most twice the limit are held while they are summed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Operations(pub BTreeMap<Name, OperationTotals>);

impl Operations {
    fn add(&mut self, operation: &str, totals: &OperationTotals) {
        let has_room = self.0.len() < 2 * MAX_OPERATIONS || self.0.contains_key(operation);
        self.0.entry(if has_room { operation } else { OTHER }.into()).or_default().merge(totals);
    }

    pub fn merge(&mut self, other: &Self) {
        for (operation, totals) in &other.0 {
            self.add(operation, totals);
        }
    }

    /// The operations that have flows, busiest first, and last the sum of those beyond the limit.
    pub fn busiest_first(&self) -> Vec<(Name, OperationTotals)> {
        let flows = |totals: &OperationTotals| totals.counts().into_values().sum::<u64>();
        let mut named = Vec::from_iter(self.0.clone());
        named.sort_by_cached_key(|(name, it)| (**name == *OTHER, std::cmp::Reverse(flows(it))));
        let kept = named.iter().filter(|(name, _)| **name != *OTHER).count().min(MAX_OPERATIONS);
        let mut other = OperationTotals::default();
        for (_, totals) in named.split_off(kept) {
            other.merge(&totals);
        }
        named.push((OTHER.into(), other));
        named.retain(|(_, totals)| flows(totals) > 0);
        named
    }
}

/// Sums the rows that meet the SQL `condition`, by route id.
pub(super) fn sum(connection: &Connection, condition: &str) -> Result<BTreeMap<i64, Operations>> {
    let mut select =
        connection.prepare(&format!("SELECT * FROM rr_rollup_operation WHERE {condition}"))?;
    let mut rows = select.query([])?;
    let mut sums = BTreeMap::<i64, Operations>::new();
    while let Some(row) = rows.next()? {
        let operation = row.get_ref("operation")?.as_str()?;
        sums.entry(row.get("route")?).or_default().add(operation, &OperationTotals::read(row)?);
    }
    Ok(sums)
}

/// The operations of each route, by broker and address.
pub type RouteOperations = BTreeMap<(Name, Name), Operations>;
