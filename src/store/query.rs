//! Finds stored flows by filter, a page at a time.
//!
//! `rr_flow` is indexed only by time, so a query takes one of three paths:
//!
//! - With an id, the blocks' Bloom filters give the rows (see `lookup`).
//! - With a route or a label, if successes may match, only the blocks that hold it are scanned.
//! - Otherwise an index on time is used. Flows that did not complete have a partial index.
//!
//! All three paths return flows in [`Cursor`] order, and each query reads one database snapshot.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::lookup::{self, Key};
use super::{Database, Result, flows};
use crate::model::flow::{DeadlineSource, Event, EventKind};
use crate::model::glob::Glob;
use crate::model::{Flow, FlowId, Name, State, TimeDelta, Timestamp};

/// A flow's position in time order, for paging: its start, and its id to break ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor(pub Timestamp, pub i64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FlowFilter {
    pub id: Option<FlowId>,
    pub broker: Option<String>,
    pub route: Option<String>,
    /// An empty list matches every state.
    pub states: Vec<State>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub correlation_id: Option<String>,
    pub message_id: Option<String>,
    pub trace_id: Option<[u8; 16]>,
    /// Matches a correlation, message, trace or flow id.
    pub any_id: Option<String>,
    pub before: Option<Cursor>,
    pub oldest_first: bool,
    pub operation: Option<String>,
    #[serde(default)]
    pub requester: Option<String>,
    #[serde(default)]
    pub responder: Option<String>,
    /// `route` is a pattern.
    #[serde(default)]
    pub is_pattern: bool,
    /// First seen from this time on, which is how totals count a flow.
    #[serde(default)]
    pub seen_since: Option<Timestamp>,
}

impl FlowFilter {
    /// A flow must have one key of each list.
    fn keys(&self) -> Vec<Vec<Key>> {
        let exact = [
            self.id.map(Key::Flow),
            self.correlation_id.clone().map(Key::Correlation),
            self.message_id.clone().map(Key::Message),
            self.trace_id.map(Key::Trace),
        ];
        let lists = exact.into_iter().flatten().map(|key| vec![key]);
        lists.chain(self.any_id.as_deref().map(Key::candidates_for)).collect()
    }

    /// The column and the value of each label that a flow must have.
    fn labels(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let labels = [
            ("operation", &self.operation),
            ("requester", &self.requester),
            ("responder", &self.responder),
        ];
        labels.into_iter().filter_map(|(column, value)| Some((column, value.as_ref()?)))
    }

    fn may_complete(&self) -> bool {
        self.states.is_empty() || self.states.contains(&State::Completed)
    }

    /// The first and the last time at which a flow that passes may have started.
    fn period(&self) -> (Timestamp, Timestamp) {
        let last = [self.until.map(|until| until - TimeDelta(1)), self.before.map(|it| it.0)];
        (
            self.since.unwrap_or(Timestamp::MIN),
            last.into_iter().flatten().min().unwrap_or(Timestamp::MAX),
        )
    }

    /// The SQL conditions on time, state and labels. They hold only digits, so they need no
    /// escaping.
    fn conditions(&self) -> Vec<String> {
        let (Timestamp(first), Timestamp(last)) = self.period();
        let mut conditions = vec![format!("f.started_at BETWEEN {first} AND {last}")];
        if let Some(Cursor(Timestamp(started_at), id)) = self.before {
            conditions.push(format!("(f.started_at < {started_at} OR f.id < {id})"));
        }
        if !self.states.is_empty() {
            conditions
                .push(format!("f.state IN ({})", list(self.states.iter().map(|it| *it as i64))));
        }
        for (column, value) in self.labels() {
            conditions.push(format!("f.{column} = CAST(x'{}' AS TEXT)", const_hex::encode(value)));
        }
        if let Some(Timestamp(seen_since)) = self.seen_since {
            conditions.push(format!("f.started_at + f.seen_after >= {seen_since}"));
        }
        // SQLite uses the partial index only if the condition is spelt as it is there.
        if !self.may_complete() {
            conditions.push("f.state <> 0".to_owned());
        }
        conditions
    }
}

fn list(numbers: impl IntoIterator<Item = i64>) -> String {
    numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(",")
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
        let _snapshot = self.0.unchecked_transaction()?;
        let earliest = filter.seen_since.map(|it| self.earliest_seen_since(it)).transpose()?;
        let filter = &FlowFilter { since: filter.since.max(earliest), ..filter.clone() };
        let mut conditions = filter.conditions();
        let keys = filter.keys();
        for keys in &keys {
            conditions.push(format!("f.seq IN ({})", list(lookup::find(&self.0, keys)?)));
        }
        let routes = self.route_ids(filter)?;
        if let Some(routes) = &routes {
            conditions.push(format!("f.route IN ({routes})"));
        }
        let conditions = conditions.join(" AND ");

        let seqs = match routes {
            _ if !keys.is_empty() => self.first("NOT INDEXED", &conditions, filter, limit)?,
            Some(routes) if filter.may_complete() => {
                self.first_in_blocks(&routes, &conditions, filter, limit)?
            }
            _ => self.first("", &conditions, filter, limit)?,
        };

        let found = seqs.into_iter().filter_map(|(_, seq)| flows::find(&self.0, seq).transpose());
        found
            .map(|it| it.map(|(row, broker, flow)| StoredFlow { seq: row.seq, broker, flow }))
            .collect()
    }

    /// A time before which no flow was sent that was first seen at `seen_since` or later.
    fn earliest_seen_since(&self, seen_since: Timestamp) -> Result<Timestamp> {
        // The delay is spelt as it is in the partial index.
        let query = "SELECT min(?1 - 60000000, coalesce(min(+started_at), ?1)) FROM rr_flow INDEXED BY rr_flow_seen_late
            WHERE seen_after > 60000000 AND started_at + seen_after >= ?1";
        self.0.query_row(query, [seen_since], |row| row.get(0))
    }

    /// The ids of the matching routes, separated by commas. Returns `None` if the filter names no
    /// broker, route or label.
    fn route_ids(&self, filter: &FlowFilter) -> Result<Option<String>> {
        if filter.broker.is_none() && filter.route.is_none() && filter.labels().next().is_none() {
            return Ok(None);
        }
        let pattern = filter.route.as_deref().filter(|_| filter.is_pattern).map(Glob::new);
        let exact = filter.route.as_ref().filter(|_| !filter.is_pattern);
        let mut select = self.0.prepare(
            "SELECT id, request_address FROM rr_expectation WHERE broker = coalesce(?, broker) AND request_address = coalesce(?, request_address)",
        )?;
        let routes =
            select.query_map((&filter.broker, exact), |row| Ok((row.get(0)?, row.get(1)?)))?;
        let mut routes = routes.collect::<Result<Vec<(i64, String)>>>()?;
        routes.retain(|(_, address)| pattern.as_ref().is_none_or(|it| it.matches(address)));
        Ok(Some(list(routes.into_iter().map(|(id, _)| id))))
    }

    /// The cursors and the seq numbers of the first flows that meet `conditions`.
    fn first(
        &self,
        hint: &str,
        conditions: &str,
        filter: &FlowFilter,
        limit: u32,
    ) -> Result<Vec<(Cursor, i64)>> {
        let order = if filter.oldest_first { "ASC" } else { "DESC" };
        let mut select = self.0.prepare(&format!(
            "SELECT f.started_at, f.id, f.seq FROM rr_flow f {hint} WHERE {conditions}
            ORDER BY f.started_at {order}, f.id {order} LIMIT {limit}"
        ))?;
        select.query_map([], |row| Ok((Cursor(row.get(0)?, row.get(1)?), row.get(2)?)))?.collect()
    }

    /// Like [`Self::first`], but scans only the blocks that hold `routes`. The index on time would
    /// read every flow of the busy routes to find the flows of a quiet route.
    fn first_in_blocks(
        &self,
        routes: &str,
        conditions: &str,
        filter: &FlowFilter,
        limit: u32,
    ) -> Result<Vec<(Cursor, i64)>> {
        let mut blocks = lookup::blocks_with(&self.0, routes, filter.states == [State::Completed])?;
        let (from, through) = filter.period();
        blocks.retain(|block| block.latest >= from && block.earliest <= through);
        match filter.oldest_first {
            true => blocks.sort_by_key(|block| block.earliest),
            false => blocks.sort_by_key(|block| Reverse(block.latest)),
        }

        let labels: Vec<_> = filter.labels().map(|(_, value)| value).collect();
        let mut found: Vec<(Cursor, i64)> = Vec::new();
        for block in blocks {
            let is_beyond = |(Cursor(last, _), _): &(Cursor, i64)| match filter.oldest_first {
                true => block.earliest > *last,
                false => block.latest < *last,
            };
            if found.len() == limit as usize && found.last().is_none_or(is_beyond) {
                break;
            }
            if !lookup::may_hold_labels(&self.0, block.block, &labels)? {
                continue;
            }
            let (first, last) = lookup::rows_of(block.block);
            let in_block = format!("f.seq BETWEEN {first} AND {last} AND {conditions}");
            found.extend(self.first("NOT INDEXED", &in_block, filter, limit)?);
            found.sort_by(|a, b| if filter.oldest_first { a.cmp(b) } else { b.cmp(a) });
            found.truncate(limit as usize);
        }
        Ok(found)
    }

    /// Everything that happened to a flow, in order.
    pub fn timeline(&self, stored: &StoredFlow) -> Result<Vec<Event>> {
        let flow = &stored.flow;
        let mut events = flows::read_events(&self.0, stored.seq)?;
        events.extend_from_slice(&flow.events);
        let requested = Event::new(EventKind::Requested, flow.started_at, flow.producer.clone());
        events.extend(flow.deadline.map(|_| requested));
        events.extend(flow.replied_at.map(|at| Event::new(EventKind::Replied, at, None)));
        events.sort_by_key(|event| (event.at, event.kind));
        Ok(events)
    }

    /// The deadlines of a broker's newest flows that did not complete, where the deadline came from
    /// a time to live.
    pub fn recorded_deadlines(&self, broker: &str) -> Result<HashMap<FlowId, Timestamp>> {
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

    /// The subset of `ids` that belong to stored flows that did not complete.
    pub fn not_completed_among(&self, ids: &[FlowId]) -> Result<HashSet<FlowId>> {
        let ids = serde_json::json!(ids.iter().map(|id| id.0.cast_signed()).collect::<Vec<_>>())
            .to_string();
        let query = "SELECT id FROM rr_flow INDEXED BY rr_flow_trouble_by_time WHERE state <> 0 AND id IN (SELECT value FROM json_each(?))";
        self.0.prepare(query)?.query_map([ids], |row| row.get(0))?.collect()
    }
}
