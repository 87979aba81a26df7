//! Reads flows.

use serde::{Deserialize, Serialize};

use crate::model::flow::DeadlineSource;
use foldhash::{HashMap, HashSet};
use rusqlite::{Connection, ToSql};

use super::lookup::{self, Key};
use super::{Database, Result, flows};
use crate::model::flow::{Event, EventKind};
use crate::model::{Flow, FlowId, Micros, Name, State};

/// A flow's place in the order of time: its start, and its id to break ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor(pub Micros, pub i64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlowFilter {
    pub id: Option<FlowId>,
    pub broker: Option<String>,
    pub route: Option<String>,
    /// Empty for any.
    pub states: Vec<State>,
    pub since: Option<Micros>,
    pub until: Option<Micros>,
    pub correlation_id: Option<String>,
    pub trace_id: Option<[u8; 16]>,
    pub before: Option<Cursor>,
    pub oldest_first: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredFlow {
    seq: i64,
    pub broker: Name,
    pub flow: Flow,
}

impl StoredFlow {
    pub fn cursor(&self) -> Cursor {
        Cursor(self.flow.started_at, self.flow.id.0.cast_signed())
    }
}

/// A read-only connection.
pub struct Reader(pub(super) Connection);

impl Reader {
    pub fn open(database: &Database) -> Result<Self> {
        database.connect_read_only().map(Self)
    }

    /// The first flows that pass the filter, without their events.
    pub fn flows(&self, filter: &FlowFilter, limit: u32) -> Result<Vec<StoredFlow>> {
        let mut conditions = vec!["true".to_owned()];
        let mut values: Vec<Box<dyn ToSql + '_>> = Vec::new();
        let mut require = |condition: &str, value: Option<Box<dyn ToSql>>| {
            if let Some(value) = value {
                conditions.push(condition.to_owned());
                values.push(value);
            }
        };
        let keys = [
            filter.id.map(Key::Flow),
            filter.correlation_id.clone().map(Key::Correlation),
            filter.trace_id.map(Key::Trace),
        ];
        for key in keys.iter().flatten() {
            let seqs = serde_json::json!(lookup::find(&self.0, key)?).to_string();
            require("f.seq IN (SELECT value FROM json_each(?))", boxed(Some(seqs)));
        }
        require(
            "f.route IN (SELECT id FROM rr_expectation WHERE broker = ?)",
            boxed(filter.broker.clone()),
        );
        require(
            "f.route IN (SELECT id FROM rr_expectation WHERE request_address = ?)",
            boxed(filter.route.clone()),
        );
        require("f.started_at >= ?", boxed(filter.since));
        require("f.started_at < ?", boxed(filter.until));
        if let Some(Cursor(Micros(started_at), id)) = filter.before {
            conditions.push(format!(
                "f.started_at <= {started_at} AND (f.started_at < {started_at} OR f.id < {id})"
            ));
        }
        if !filter.states.is_empty() {
            let codes: Vec<String> =
                filter.states.iter().map(|state| (*state as u8).to_string()).collect();
            conditions.push(format!("f.state IN ({})", codes.join(",")));
            if !filter.states.contains(&State::Completed) {
                // Spelt as in the partial index, or SQLite would not use that.
                conditions.push("f.state <> 0".to_owned());
            }
        }
        let order = if filter.oldest_first { "ASC" } else { "DESC" };
        let query = format!(
            "{} WHERE {} ORDER BY f.started_at {order}, f.id {order} LIMIT {limit}",
            flows::SELECT,
            conditions.join(" AND ")
        );
        let mut select = self.0.prepare(&query)?;
        let found = select.query_map(rusqlite::params_from_iter(values), |row| {
            let (row, broker, flow) = flows::read(row)?;
            Ok(StoredFlow { seq: row.seq, broker, flow })
        })?;
        found.collect()
    }

    /// Everything that happened to a flow, in order.
    pub fn timeline(&self, stored: &StoredFlow) -> Result<Vec<Event>> {
        let flow = &stored.flow;
        let mut events = flows::read_events(&self.0, stored.seq)?;
        let ends = [
            (EventKind::Requested, flow.deadline.map(|_| flow.started_at)),
            (EventKind::Replied, flow.replied_at),
        ];
        events.extend(
            ends.into_iter().filter_map(|(kind, at)| Some(Event { kind, at: at?, detail: None })),
        );
        events.sort_by_key(|event| (event.at, event.kind));
        Ok(events)
    }

    /// The deadlines that came from a time to live, of a broker's newest flows that did not complete.
    pub fn recorded_deadlines(&self, broker: &str) -> Result<HashMap<FlowId, Micros>> {
        const MOST: u32 = 300_000;
        let query = "SELECT f.id, f.started_at + f.timeout FROM rr_flow f CROSS JOIN rr_expectation r ON r.id = f.route
            WHERE f.state <> 0 AND r.broker = ? AND f.deadline_source = ? ORDER BY f.started_at DESC LIMIT ?";
        let mut select = self.0.prepare(query)?;
        select
            .query_map((broker, DeadlineSource::Expiration, MOST), |row| {
                Ok((row.get(0)?, row.get(1)?))
            })?
            .collect()
    }

    /// Those of `ids` that belong to a stored flow that did not complete.
    pub fn troubled_among(&self, ids: &[FlowId]) -> Result<HashSet<FlowId>> {
        let ids = serde_json::json!(ids.iter().map(|id| id.0.cast_signed()).collect::<Vec<_>>())
            .to_string();
        let query = "SELECT id FROM rr_flow INDEXED BY rr_flow_trouble_by_time WHERE state <> 0 AND id IN (SELECT value FROM json_each(?))";
        self.0.prepare(query)?.query_map([ids], |row| row.get(0))?.collect()
    }

    pub fn spans_waiting(&self) -> Result<i64> {
        self.0.query_row("SELECT coalesce(sum(spans), 0) FROM rr_outbox", [], |row| row.get(0))
    }
}

fn boxed(value: Option<impl ToSql + 'static>) -> Option<Box<dyn ToSql>> {
    value.map(|value| Box::new(value) as _)
}
