//! Reads queues for people and for jobs, and carries jobs out.
//!
//! RabbitMQ cannot browse a queue: a read takes messages unacknowledged and then requeues them
//! (`unacked_read`). `read_safety` refuses the queues that this would harm. On a quorum queue with
//! a delivery limit, jobs take from the head instead (`head`). The agent makes only one read of a
//! queue at a time.

mod alternates;
mod amqp10_check;
mod batch;
mod consumption;
mod conversion;
pub mod copy;
mod discovery;
mod fanout;
mod head;
pub mod letter;
mod monitor;
mod mutator;
mod next_hop;
mod origins;
mod read_safety;
pub mod summary;
mod taker;
mod target;
mod unacked_read;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::HashMap;
use lapin::message::Delivery;
use tokio::time::Instant;

pub use self::discovery::{Discovery, Profile};
use self::summary::Summaries;
use self::unacked_read::{Extent, Slot, Turn, UnackedRead};
use super::capture::tap::OwnReads;
use super::catalog::{self, Queue};
use super::connection::{Connection, OnDemand};
use super::contents;
use super::counter::Counter;
use super::lookup::Lookup;
use super::names::HOLDING_PREFIX;
use super::publisher::{Publisher, statistics_lag};
use super::stats::{StatsReader, kind_of};
use crate::brokers::BrokerError;
use crate::brokers::repair::{DlqDiscovery, QueueReader, Scan, ScanVisitor};
use crate::config::BrokerConfig;
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::Declared;
use crate::model::ids::hash;
use crate::model::repair::{MessageSummary, QueueSemantics, QueueState, ScanEnd};
use crate::model::stats::queue_snapshot::{Counters, QueueKind};
use crate::model::{Name, Observation, QueueSnapshot, TimeDelta};
use crate::{clock, lock};

pub const READING_NOTE: &str = "on RabbitMQ, to read a message is to take it and give it back: it is hidden from consumers meanwhile, and marked as redelivered afterwards";
/// How long the extent of a scan is kept. A preview uses the extent right after its scan.
const EXTENT_AGE: Duration = Duration::from_secs(60);
const MAX_NOTICED: usize = 10_000;
/// A request that was dead-lettered longer ago than this is no longer followed.
const NOTICED_AGE: TimeDelta = TimeDelta::minutes(15);

/// Clones share all of their state.
#[derive(Clone)]
pub struct RabbitDlq {
    connection: Arc<Connection>,
    /// Reads have their own connection, because a message that cannot be parsed ends the
    /// connection.
    reader: Arc<OnDemand>,
    pub lookup: Arc<Lookup>,
    counter: Arc<Counter>,
    discovery: Arc<Discovery>,
    pub publisher: Arc<Publisher>,
    own_reads: Arc<OwnReads>,
    interpreter: Interpreter,
    pub declared: Arc<[Declared]>,
    /// Locks that allow one read of a queue at a time, as two reads would each see only a part. A
    /// queue's lock is chosen by the hash of its name.
    turns: Arc<[Slot; 32]>,
    history: Arc<Mutex<History>>,
}

/// What our own reads and jobs have seen and done.
#[derive(Default)]
struct History {
    noticed: Vec<Observation>,
    /// How many messages jobs have taken from each queue.
    removed: HashMap<Name, u64>,
    /// How many messages a paused read holds of each queue.
    paused: HashMap<Name, u64>,
    /// How many messages the last read requeued on each quorum queue, kept until the queue's
    /// statistics show them.
    returned: HashMap<Name, (Instant, u64)>,
    /// What the last scan of each queue went through.
    scanned: HashMap<Name, (Instant, Extent)>,
}

impl RabbitDlq {
    pub fn new(
        connection: Arc<Connection>,
        stats: &StatsReader,
        own_reads: Arc<OwnReads>,
        config: &BrokerConfig,
    ) -> Self {
        let lookup = Arc::new(Lookup::new(stats.management.clone()));
        let counter = Arc::new(Counter::new(connection.clone(), stats.management.clone()));
        Self {
            reader: Arc::new(OnDemand::new(connection.clone(), "reader")),
            publisher: Arc::new(Publisher::new(
                connection.clone(),
                lookup.clone(),
                counter.clone(),
            )),
            connection,
            lookup,
            counter,
            discovery: stats.discovery.clone(),
            own_reads,
            interpreter: config.interpreter.clone(),
            declared: config.dead_letter_conventions.clone(),
            turns: Arc::default(),
            history: Arc::default(),
        }
    }

    pub async fn collects_unrouted(&self, queue: &str) -> Result<bool, BrokerError> {
        self.discovery.collects_unrouted(queue).await
    }

    fn slot(&self, queue: &str) -> Slot {
        self.turns[hash(0, queue.as_bytes()) as usize % self.turns.len()].clone()
    }

    /// Waits until no other read has the queue, and requeues what a paused read holds.
    async fn lock_queue(&self, queue: &str) -> Turn {
        let mut turn = self.slot(queue).lock_owned().await;
        UnackedRead::release_paused(&mut turn).await;
        turn
    }

    fn paused(&self, queue: &str) -> u64 {
        lock(&self.history).paused.get(queue).copied().unwrap_or(0)
    }

    fn note_removed(&self, queue: &Name, count: usize) {
        *lock(&self.history).removed.entry(queue.clone()).or_default() += count as u64;
    }

    /// How many messages are not ready because jobs have removed them, or hold them.
    fn removed(&self, queue: &str) -> u64 {
        let removed = lock(&self.history).removed.get(queue).copied().unwrap_or(0);
        removed + self.paused(queue)
    }

    fn note_returned(&self, queue: &Name, count: u64) {
        let returned = &mut lock(&self.history).returned;
        returned.retain(|_, (at, _)| at.elapsed() < statistics_lag() * 2);
        returned.insert(queue.clone(), (Instant::now(), count));
    }

    fn lately_returned(&self, queue: &str) -> u64 {
        let returned = lock(&self.history).returned.get(queue).copied();
        returned.filter(|(at, _)| at.elapsed() < statistics_lag() * 2).map_or(0, |(_, count)| count)
    }

    fn last_scan(&self, queue: &str) -> Option<Extent> {
        lock(&self.history).scanned.get(queue).map(|(_, extent)| *extent)
    }

    /// Returns `None` if the queue is gone.
    async fn counters(&self, queue: &Queue) -> Result<Option<Counters>, BrokerError> {
        let Some(count) = self.counter.observe(queue).await? else { return Ok(None) };
        // With no consumer, the reported unacknowledged messages may be those of our own last read.
        let in_delivery = match count.consumers {
            0 => 0,
            _ if count.is_live => queue.messages_unacknowledged,
            _ => {
                catalog::reported(&self.lookup.management, &queue.name)
                    .await?
                    .messages_unacknowledged
            }
        };
        Ok(Some(Counters {
            depth: count.ready.saturating_add(in_delivery.max(self.paused(&queue.name))),
            in_delivery,
            consumers: count.consumers,
            ..Counters::default()
        }))
    }

    /// Returns the queue if it may be read, or else an error that says why not.
    pub async fn admit(&self, name: &str) -> Result<Arc<Queue>, BrokerError> {
        let queue = self.lookup.existing_queue(name).await?;
        read_safety::check_takeable(&queue)?;
        if let Some(holding_queue) = read_safety::holding_queue(&queue) {
            let count = self.counters(&queue).await?.unwrap_or_default().depth;
            return Err(read_safety::refusal(&queue, &holding_queue, count));
        }
        read_safety::check_limit_is_lifted(&self.lookup, &queue).await.map(|()| queue)
    }

    /// Visits the queue's messages. `expected` is how many are likely to be needed.
    pub async fn read(
        &self,
        name: &str,
        expected: usize,
        mut visit: impl FnMut(&Delivery, MessageSummary) -> ControlFlow<()>,
    ) -> Result<(ScanEnd, Extent), BrokerError> {
        self.lookup.forget();
        let mut read = UnackedRead::open(self, name).await?;
        let mut summaries = Summaries::new(self, &read.queue().name);
        let mut seen = 0;
        'queue: while read.end().is_none() {
            let chunk =
                read.next(if seen < expected { expected - seen } else { usize::MAX }).await?;
            seen += chunk.len();
            for delivery in &chunk {
                let summary = summaries.read(delivery).await?;
                self.notice(name, &summary);
                if visit(delivery, summary).is_break() {
                    break 'queue;
                }
            }
        }
        let end = read.end().cloned().unwrap_or(ScanEnd::Complete);
        read.release().await.map(|extent| (end, extent))
    }

    fn notice(&self, queue: &str, summary: &MessageSummary) {
        let Some(request) = &summary.request else { return };
        let now = clock::now();
        let at = summary.died_at.unwrap_or(now).min(now);
        let noticed = &mut lock(&self.history).noticed;
        if now - at < NOTICED_AGE && noticed.len() < MAX_NOTICED && *request.address != *queue {
            noticed.extend(summary.removal(queue.into(), at).map(Observation::from));
        }
    }
}

#[async_trait]
impl DlqDiscovery for RabbitDlq {
    async fn learn(&self, _: &QueueSnapshot, most: usize) -> Result<bool, BrokerError> {
        self.discovery.learn(most).await
    }

    fn take_observations(&self) -> Vec<Observation> {
        std::mem::take(&mut lock(&self.history).noticed)
    }
}

#[async_trait]
impl QueueReader for RabbitDlq {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError> {
        let Some(queue) = self.lookup.queue(name).await? else { return Ok(None) };
        let Some(counters) = self.counters(&queue).await? else { return Ok(None) };
        let settings = &queue.settings;
        let is_dead_letter_queue =
            name.starts_with(HOLDING_PREFIX) || self.discovery.queues().contains(name);
        let keeps_nothing = settings.message_ttl == Some(0) && settings.dead_letter.is_none();
        let is_temporary = queue.exclusive || queue.auto_delete || settings.expires.is_some();
        Ok(Some(QueueState {
            name: queue.name.clone(),
            address: queue.name.clone(),
            kind: if is_dead_letter_queue { QueueKind::DeadLetter } else { kind_of(&queue) },
            counters,
            hazard: keeps_nothing.then_some("discards a message that no consumer takes at once"),
            caveat: is_temporary.then_some("is deleted, with its messages, once it is not in use"),
            semantics: QueueSemantics::default(),
            holding_queue: read_safety::holding_queue(&queue),
        }))
    }

    async fn scan(&self, scan: Scan<'_>, visit: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError> {
        let queue = scan.queue;
        let read = self.read(queue, 0, |delivery, summary| {
            let id = summary.id;
            visit(summary, &contents::Scanned { delivery, id })
        });
        let (end, extent) = read.await?;
        let scanned = &mut lock(&self.history).scanned;
        scanned.retain(|_, (at, _)| at.elapsed() < EXTENT_AGE);
        scanned.insert(queue.into(), (Instant::now(), extent));
        Ok(end)
    }

    fn duplicate_key(&self, id: i64) -> i64 {
        summary::duplicate_key(id)
    }
}
