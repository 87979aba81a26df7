//! Writes the trackers' changes, one batch per transaction.
//!
//! Flows, their rollups, their spans and the log offsets are committed together, so that they still
//! agree after a crash. A commit that fails writes nothing, and can be retried with the same
//! changes.
//!
//! A tracker may forget a message and later report it again as new. `rr_sighting` maps such a
//! message to its first row, and [`amendment::decide`] says whether the report replaces the stored
//! flow. A replaced flow is subtracted from the rollups before its new version is added.

use foldhash::{HashMap, HashSet};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

use super::flows::{self, FlowRow};
use super::retention::{AgeLimit, Reclaimed, Retention};
use super::rollups::{self, Rollups};
use super::size_limit::SizeLimit;
use super::{Database, Result, SpanBatch, lookup, offsets, outbox, restore, stats};
use crate::model::correlate::amendment::{self, StoredVerdict};
use crate::model::correlate::route_table::Route;
use crate::model::correlate::tracker::{FlowChange, Saved};
use crate::model::stats::coverage::Counted;
use crate::model::{Change, Flow, Gap, Name, TimeDelta, Timestamp};
use crate::store::BrokerNames;

/// How long a route's coverage is reused for its spans.
const COVERAGE_MAX_AGE: TimeDelta = TimeDelta::seconds(1);
/// Small enough that a batch's spans are still in the CPU cache when they are compressed.
const CHANGES_PER_SPAN_BATCH: usize = 128;

/// Turns verdicts into spans, which are stored in the same transaction.
pub trait SpanSink {
    /// Makes the spans of a verdict, and returns whether it made any. `is_amendment` means that the
    /// flow's first spans were made already.
    fn add(
        &mut self,
        broker: usize,
        flow: &Flow,
        is_amendment: bool,
        coverage: Option<f64>,
        now: Timestamp,
    ) -> bool;

    fn take(&mut self) -> Vec<SpanBatch>;
}

/// A flow that is new or in a new state.
#[derive(Clone, Debug)]
pub struct Transition {
    pub broker: usize,
    pub flow: Flow,
    /// The flow had a verdict before this one.
    pub is_amendment: bool,
}

/// Where an earlier run left off.
pub struct Resumption {
    /// One for each broker.
    pub trackers: Vec<Saved>,
    pub next_row: u64,
    /// The time of the last commit.
    pub alive_at: Option<Timestamp>,
}

type RouteIds = HashMap<(usize, Name), i64>;

pub struct Writer {
    connection: Connection,
    brokers: Vec<BrokerNames>,
    route_ids: RouteIds,
    coverage: (Timestamp, HashMap<i64, Option<f64>>),
    age_limit: AgeLimit,
    size_limit: SizeLimit,
}

impl Writer {
    pub fn open(
        database: &Database,
        brokers: Vec<BrokerNames>,
        retention: Retention,
    ) -> Result<Self> {
        Ok(Self {
            connection: database.connect()?,
            brokers,
            route_ids: HashMap::default(),
            coverage: Default::default(),
            age_limit: AgeLimit::new(retention.age),
            size_limit: SizeLimit::new(retention.max_bytes),
        })
    }

    /// Writes all of `changes` or, on an error, none. Each change is paired with its broker's
    /// index.
    pub fn commit(
        &mut self,
        changes: &[(usize, Change)],
        now: Timestamp,
        mut spans: Option<&mut dyn SpanSink>,
    ) -> Result<Vec<Transition>> {
        if now - self.coverage.0 > COVERAGE_MAX_AGE {
            self.coverage = (now, HashMap::default());
        }
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut batch = Batch {
            connection: &transaction,
            brokers: &self.brokers,
            // Moved out of the cache, so that ids from a failed transaction are not kept.
            route_ids: std::mem::take(&mut self.route_ids),
            coverage: &mut self.coverage.1,
            size_limit: &mut self.size_limit,
            now,
            rollups: Rollups::default(),
            changed_blocks: HashSet::default(),
            highest_seq: 0,
            transitions: Vec::new(),
        };

        for chunk in changes.chunks(CHANGES_PER_SPAN_BATCH) {
            let written = chunk.iter().try_for_each(|(broker, change)| {
                batch.write(*broker, change, spans.as_deref_mut())
            });
            // Drain the spans even after a failure, because the retry makes them again.
            let span_batches = spans.as_deref_mut().map(SpanSink::take).unwrap_or_default();
            written?;
            for span_batch in &span_batches {
                outbox::insert(&transaction, span_batch, now)?;
            }
        }

        let (route_ids, transitions) = batch.finish()?;
        transaction.commit()?;
        self.route_ids = route_ids;
        Ok(transitions)
    }

    pub fn saved(&self) -> Result<Resumption> {
        let trackers = self
            .brokers
            .iter()
            .map(|names| restore::saved(&self.connection, names))
            .collect::<Result<_>>()?;
        let meta = |key| restore::meta(&self.connection, key);
        let next_row = meta("next_row")?.unwrap_or(1).cast_unsigned();
        Ok(Resumption { trackers, next_row, alive_at: meta("alive_at")?.map(Timestamp) })
    }

    /// Does a bounded amount of housekeeping, plus more in proportion to the number of changes
    /// `written`.
    pub fn do_housekeeping(&mut self, now: Timestamp, written: usize) -> Result<Reclaimed> {
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut reclaimed = Reclaimed::default();
        self.age_limit.enforce(&transaction, now, &mut reclaimed)?;
        if reclaimed.has_deleted_routes {
            self.route_ids.clear();
        }
        self.size_limit.enforce(&transaction, written, &mut reclaimed)?;
        reclaimed.has_more |= lookup::seal_next(&transaction)?;
        reclaimed.has_more |= rollups::sum_next_hour(&transaction, now)?;
        transaction.commit()?;
        Ok(reclaimed)
    }
}

/// One transaction's worth of changes.
struct Batch<'a> {
    connection: &'a Connection,
    brokers: &'a [BrokerNames],
    route_ids: RouteIds,
    coverage: &'a mut HashMap<i64, Option<f64>>,
    size_limit: &'a mut SizeLimit,
    now: Timestamp,
    rollups: Rollups,
    changed_blocks: HashSet<i64>,
    highest_seq: i64,
    transitions: Vec<Transition>,
}

impl Batch<'_> {
    fn write(
        &mut self,
        broker: usize,
        change: &Change,
        spans: Option<&mut (dyn SpanSink + '_)>,
    ) -> Result<()> {
        let connection = self.connection;
        let name = &self.brokers[broker].broker;
        match change {
            Change::Flow(change) => self.write_flow(broker, change, spans),
            Change::Withdrawn { row } => self.withdraw(row.cast_signed()),
            Change::Closed { id, row } => {
                self.close(self.row_of_message(*id)?.unwrap_or(row.cast_signed()))
            }
            Change::HandedOff { id, row } => {
                self.hand_off(self.row_of_message(*id)?.unwrap_or(row.cast_signed()))
            }
            Change::Route(route) => self.write_route(broker, route),
            Change::RouteForgotten(address) => self.forget_route(broker, address),
            Change::Counted(counted) => self.write_counted(broker, counted),
            Change::NotRequests { address, at, count } => {
                let route = self.route_id(broker, address)?;
                self.rollups.subtract_counted(route, *at, *count);
                Ok(())
            }
            Change::Gap(gap) => self.write_gap(broker, gap),
            Change::TopicOffsets(topic, position) => {
                offsets::write_position(connection, name, topic, position.as_deref())
            }
            Change::Kept(id, kept) => offsets::write_kept(connection, name, *id, kept.as_deref()),
        }
    }

    fn run(&self, statement: &str, values: impl rusqlite::Params) -> Result<()> {
        self.connection.prepare_cached(statement)?.execute(values).map(drop)
    }

    fn route_id(&mut self, broker: usize, address: &Name) -> Result<i64> {
        let key = (broker, address.clone());
        if let Some(id) = self.route_ids.get(&key) {
            return Ok(*id);
        }
        let statement =
            "INSERT INTO rr_expectation (broker, request_address, traced_since) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET broker = broker RETURNING id";
        let id = self
            .connection
            .prepare_cached(statement)?
            .query_row((&self.brokers[broker].broker, address, self.now), |row| row.get(0))?;
        self.route_ids.insert(key, id);
        Ok(id)
    }

    /// The row in which a message that may be found again in its queue was first stored.
    fn row_of_message(&self, id: crate::model::FlowId) -> Result<Option<i64>> {
        self.connection
            .prepare_cached("SELECT flow FROM rr_sighting WHERE id = ?")?
            .query_row([id], |row| row.get(0))
            .optional()
    }

    fn write_flow(
        &mut self,
        broker: usize,
        change: &FlowChange,
        spans: Option<&mut (dyn SpanSink + '_)>,
    ) -> Result<()> {
        let flow = &change.flow;
        let own_seq = change.row.cast_signed();
        self.highest_seq = self.highest_seq.max(own_seq);
        let known_row = if change.may_reappear.contains(&flow.id) {
            self.row_of_message(flow.id)?
        } else {
            None
        };
        let seq = known_row.unwrap_or(own_seq);
        let old = if change.is_new && known_row.is_none() {
            None
        } else {
            flows::find(self.connection, seq)?
        };

        let stored = old.as_ref().map(|(.., old)| StoredVerdict {
            id: old.id,
            state: old.state,
            was_forgotten: seq != own_seq,
        });
        let Some(update) = amendment::decide(flow.id, flow.state, stored, change.imported) else {
            return Ok(());
        };

        let route = self.route_id(broker, &flow.request_address.clone().unwrap_or_default())?;
        let mut row = FlowRow { seq, route, first_seen: change.first_seen, is_exported: false };
        if let Some((old_row, _, old)) = &old {
            self.rollups.add_flow(old_row.route, old_row.first_seen, old, -1);
            row.first_seen = old_row.first_seen;
            row.is_exported = old_row.is_exported;
        }
        self.rollups.add_flow(route, row.first_seen, flow, 1);
        if old.as_ref().is_none_or(|(.., old)| lookup::outdates(old, flow)) {
            self.changed_blocks.insert(lookup::block_of(seq));
        }

        row.is_exported |= change.imported.is_some();
        if let Some(spans) = spans.filter(|_| update.has_new_verdict) {
            row.is_exported |=
                spans.add(broker, flow, row.is_exported, self.recent_coverage(route)?, self.now);
        }

        flows::write(self.connection, &row, flow)?;
        flows::write_events(
            self.connection,
            seq,
            flow,
            update.adds_verdict_event.then_some(self.now),
        )?;
        for id in &change.may_reappear {
            self.run("INSERT OR REPLACE INTO rr_sighting VALUES (?, ?)", (id, seq))?;
        }
        match change.open.as_ref().and_then(|request| serde_json::to_string(request).ok()) {
            Some(request) => {
                self.run("INSERT OR REPLACE INTO rr_open VALUES (?, ?)", (seq, request))?
            }
            None if old.is_some() => self.close(seq)?,
            None => {}
        }

        if update.has_new_state {
            self.transitions.push(Transition {
                broker,
                flow: flow.clone(),
                is_amendment: update.is_amendment,
            });
        }
        Ok(())
    }

    fn recent_coverage(&mut self, route: i64) -> Result<Option<f64>> {
        if let Some(ratio) = self.coverage.get(&route) {
            return Ok(*ratio);
        }
        let ratio = stats::recent_coverage(self.connection, route, self.now)?;
        self.coverage.insert(route, ratio);
        Ok(ratio)
    }

    fn withdraw(&mut self, seq: i64) -> Result<()> {
        let Some((row, _, flow)) = flows::find(self.connection, seq)? else { return Ok(()) };
        self.rollups.add_flow(row.route, row.first_seen, &flow, -1);
        flows::delete(self.connection, &format!("[{seq}]")).map(drop)
    }

    /// Deletes a flow that was handed off to another member. An answered row stays: the tracker had
    /// forgotten that flow, and handed off only a message of it that was found again.
    fn hand_off(&mut self, seq: i64) -> Result<()> {
        let stored = flows::find(self.connection, seq)?;
        if stored.is_some_and(|(.., flow)| !flow.state.is_answered()) {
            self.withdraw(seq)
        } else {
            Ok(())
        }
    }

    fn close(&mut self, seq: i64) -> Result<()> {
        self.size_limit.note_closed(seq);
        self.run("DELETE FROM rr_open WHERE flow = ?", [seq])
    }

    fn write_route(&mut self, broker: usize, route: &Route) -> Result<()> {
        let id = self.route_id(broker, &route.address)?;
        let retired_at = if route.is_retired { self.now } else { Timestamp::EPOCH };
        self.run(
            "UPDATE rr_expectation SET retired = ?, declared = ?, confirmed = ?, timeout = ?, expect_replies = ? WHERE id = ?",
            (retired_at, route.is_declared, route.is_confirmed, route.timeout, route.expect_replies, id),
        )
    }

    fn forget_route(&mut self, broker: usize, address: &Name) -> Result<()> {
        let id = self.route_id(broker, address)?;
        self.route_ids.remove(&(broker, address.clone()));
        self.run("DELETE FROM rr_counter WHERE route = ?", [id])?;
        self.run("UPDATE rr_expectation SET retired = ? WHERE id = ?", (self.now, id))
    }

    fn write_counted(&mut self, broker: usize, counted: &Counted) -> Result<()> {
        let route = self.route_id(broker, &counted.address)?;
        let reading = counted.reading;
        self.rollups.add_counted(route, reading.at, counted.requests);
        let node = self.brokers[broker].node_name(counted.node);
        let [epoch, added, depth] =
            [reading.epoch, reading.added, reading.depth].map(u64::cast_signed);
        self.run(
            "INSERT OR REPLACE INTO rr_counter VALUES (?, ?, ?, ?, ?, ?, ?)",
            (route, node, reading.at, reading.node_started_at, epoch, added, depth),
        )
    }

    fn write_gap(&self, broker: usize, gap: &Gap) -> Result<()> {
        let names = &self.brokers[broker];
        let node = gap.node.map(|node| names.node_name(node));
        self.run(
            "INSERT INTO rr_gap VALUES (?, ?, ?, coalesce(?, ''), coalesce(?, ''), ?)
            ON CONFLICT DO UPDATE SET ended_at = max(ended_at, excluded.ended_at)",
            (gap.period.from, &names.broker, gap.cause, node, &gap.address, gap.period.through),
        )
    }

    fn finish(self) -> Result<(RouteIds, Vec<Transition>)> {
        for block in &self.changed_blocks {
            lookup::unseal(self.connection, *block)?;
        }
        restore::raise_meta(self.connection, "next_row", self.highest_seq + 1)?;
        self.run("INSERT OR REPLACE INTO rr_meta VALUES ('alive_at', ?)", [self.now])?;
        self.rollups.write(self.connection)?;
        Ok((self.route_ids, self.transitions))
    }
}
