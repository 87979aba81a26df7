//! Takes a queue's messages in order without acknowledging them, and requeues all at once.
//!
//! A crash requeues the messages too, so a read loses none. A read holds at most [`MAX_HELD`]
//! messages, and ends as `Partial` if it may have missed any, for instance because another client
//! holds some. On a quorum queue, a read that stops early also takes the messages that were
//! requeued before, so that the queue keeps its order.
//!
//! A job pauses its read between two batches, so that the next batch need not read past the same
//! messages again. Any other read of the queue ends a paused one first.

use std::sync::Arc;
use std::time::Duration;

use lapin::message::Delivery;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep};

use super::taker::Taker;
use super::{RabbitDlq, conversion, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::capture::tap::OwnRead;
use crate::brokers::rabbitmq::catalog::{self, Queue};
use crate::brokers::rabbitmq::counter::Count;
use crate::lock;
use crate::model::explain::plural::agreeing;
use crate::model::repair::ScanEnd;

/// The broker keeps track of each held message in memory.
pub const MAX_HELD: u64 = 100_000;
const FIRST_CHUNK: usize = 8;
pub const LARGEST_CHUNK: usize = 2_000;
/// How many times a read may be extended because messages have been requeued since it began.
const MOST_EXTENSIONS: u32 = 5;
const COUNT_TIMEOUT: Duration = Duration::from_secs(2);
/// A paused read ends after this long.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// An older read is not paused, so that it stays well within the broker's `consumer_timeout`, which
/// is 30 minutes by default and cannot be set below one.
const OLDEST_PAUSED: Duration = Duration::from_secs(45);

/// The lock of a queue, which holds its paused read, if any.
pub type Slot = Arc<Mutex<Option<Box<UnackedRead>>>>;
pub type Turn = OwnedMutexGuard<Option<Box<UnackedRead>>>;

/// The messages that a read took.
#[derive(Clone, Copy)]
pub struct Extent {
    pub count: u64,
    pub breaks_conversion: bool,
}

pub struct UnackedRead {
    dlq: RabbitDlq,
    taker: Taker,
    /// The queue's count when the read began.
    first_count: Count,
    /// Use `basic.get`, as a consumer would delete this queue by leaving, or take the place of a
    /// single active consumer.
    must_get: bool,
    /// How many of the messages that were last seen to be ready have not been taken yet.
    remaining: u64,
    chunk: usize,
    /// Messages that have been taken, and not yet returned by `next`.
    ahead: Vec<Delivery>,
    taken: u64,
    breaks_conversion: bool,
    /// The last message taken had been requeued before, so the next may have been too.
    is_among_returned: bool,
    extensions: u32,
    has_met_returned_in_extension: bool,
    end: Option<ScanEnd>,
    _own: OwnRead,
    opened_at: Instant,
    /// When the read was last paused.
    paused_at: Option<Instant>,
    /// Missing while the read is paused.
    turn: Option<Turn>,
}

impl UnackedRead {
    /// Starts a read. This is the only way to the messages of a queue that has no holding queue.
    pub async fn open(dlq: &RabbitDlq, name: &str) -> Result<Self, BrokerError> {
        let turn = dlq.lock_queue(name).await;
        let queue = dlq.admit(name).await?;
        let session = dlq.reader.session().await?;
        let _own = dlq.own_reads.begin(&queue.name, &session.user);
        let must_get = queue.auto_delete || read_safety::has_single_consumer(&queue);
        let taker = Taker::open(session, dlq.counter.clone(), queue).await?;
        let first_count = taker.count().await?;
        Ok(Self {
            dlq: dlq.clone(),
            taker,
            first_count,
            must_get,
            remaining: first_count.ready,
            chunk: FIRST_CHUNK,
            ahead: Vec::new(),
            taken: 0,
            breaks_conversion: false,
            is_among_returned: false,
            extensions: 0,
            has_met_returned_in_extension: false,
            end: None,
            _own,
            opened_at: Instant::now(),
            paused_at: None,
            turn: Some(turn),
        })
    }

    /// Goes on with the queue's paused read, or else starts a read.
    pub async fn resume(dlq: &RabbitDlq, name: &str) -> Result<Self, BrokerError> {
        let mut turn = dlq.slot(name).lock_owned().await;
        let Some(mut read) = turn.take_if(|paused| *paused.queue().name == *name) else {
            drop(turn);
            return Self::open(dlq, name).await;
        };
        lock(&dlq.history).paused.remove(name);
        read.turn = Some(turn);
        read.taker.relieve_channel().await;
        Ok(*read)
    }

    /// Whether the read began in an earlier batch, and so may have passed this batch's messages.
    pub fn is_resumed(&self) -> bool {
        self.paused_at.is_some()
    }

    /// Keeps the messages for a moment, unless that saves nothing or hides them from a consumer.
    pub async fn pause(mut self) -> Result<(), BrokerError> {
        let is_useful = self.taker.held() > 0 && self.end.is_none();
        let is_harmless =
            self.first_count.consumers == 0 && self.opened_at.elapsed() < OLDEST_PAUSED;
        let Some(mut turn) = self.turn.take_if(|_| is_useful && is_harmless) else {
            return self.release().await.map(drop);
        };
        let paused_at = Some(Instant::now());
        self.paused_at = paused_at;
        lock(&self.dlq.history).paused.insert(self.queue().name.clone(), self.taker.held());
        *turn = Some(Box::new(self));
        let slot = OwnedMutexGuard::mutex(&turn).clone();
        tokio::spawn(async move {
            sleep(LONGEST_PAUSE).await;
            let mut turn = slot.lock_owned().await;
            if turn.as_ref().is_some_and(|paused| paused.paused_at == paused_at) {
                Self::release_paused(&mut turn).await;
            }
        });
        Ok(())
    }

    pub async fn release_paused(turn: &mut Turn) {
        let Some(paused) = turn.take() else { return };
        lock(&paused.dlq.history).paused.remove(&paused.queue().name);
        // After an error the channel is closed, which requeues the messages too.
        let _ = paused.release().await;
    }

    /// Has the next call of `next` return these messages again.
    pub fn put_back(&mut self, unexamined: impl Iterator<Item = Delivery>) {
        self.ahead.splice(..0, unexamined);
    }

    pub fn queue(&self) -> &Arc<Queue> {
        &self.taker.queue
    }

    /// Set once `next` has come to the end.
    pub fn end(&self) -> Option<&ScanEnd> {
        self.end.as_ref()
    }

    /// Returns up to `most` more messages. The result is empty only at the end of the read.
    pub async fn next(&mut self, most: usize) -> Result<Vec<Delivery>, BrokerError> {
        while self.ahead.is_empty() && self.end.is_none() {
            if self.take(most.max(1)).await? == 0 {
                self.end = self.check_end().await?;
            }
        }
        Ok(std::mem::take(&mut self.ahead))
    }

    /// Takes the next chunk, and returns how many messages were added to `ahead`.
    async fn take(&mut self, most: usize) -> Result<usize, BrokerError> {
        let room = self.remaining.min(MAX_HELD.saturating_sub(self.taker.held()));
        let count = self.chunk.min(most).min(room as usize);
        let chunk = match count {
            0 => return Ok(0),
            _ if self.must_get => self.taker.get(count).await?,
            _ => self.taker.consume(count, count).await?,
        };
        self.chunk = (self.chunk * 4).min(self.taker.fitting()).min(LARGEST_CHUNK);
        Ok(self.add(chunk))
    }

    fn add(&mut self, chunk: Vec<Delivery>) -> usize {
        let length = chunk.len();
        self.taken += length as u64;
        self.remaining = if length == 0 { 0 } else { self.remaining.saturating_sub(length as u64) };
        if let Some(last) = chunk.last() {
            self.is_among_returned = last.redelivered;
        }
        self.has_met_returned_in_extension |= chunk.iter().any(|delivery| delivery.redelivered);
        self.breaks_conversion |=
            chunk.iter().any(|it| conversion::breaks_conversion(&it.properties));
        self.ahead.extend(chunk);
        length
    }

    /// Returns how the read has ended, or `None` if it must go on. A read has seen the whole queue
    /// if at one instant no other client holds a message, and only new arrivals are ready. Requeued
    /// messages go ahead of new arrivals.
    async fn check_end(&mut self) -> Result<Option<ScanEnd>, BrokerError> {
        let partial = |reason: String| Ok(Some(ScanEnd::Partial(reason)));
        let queue = self.queue().clone();
        let (ready, held_elsewhere) = if queue.is_classic() {
            let totals = catalog::describe(&self.dlq.lookup.management, &queue.name).await?;
            let Some(totals) = totals.filter(|it| it.messages_unacknowledged >= self.taker.held())
            else {
                return partial("the queue was deleted or restarted during the read".to_owned());
            };
            let others = totals.messages_unacknowledged - self.taker.held();
            (totals.ready(), (others > 0).then(|| agreeing(others, "message is", "messages are")))
        } else {
            let count = self.taker.count().await?;
            if count.consumers < self.taker.own_consumers() {
                return partial("the queue lost its leader during the read".to_owned());
            }
            let has_others = count.consumers > self.taker.own_consumers();
            (count.ready, has_others.then(|| "messages may be".to_owned()))
        };

        if let Some(some) = held_elsewhere {
            return partial(format!(
                "{some} held by another client of {}, or by a lost connection that the broker has not closed yet",
                queue.name
            ));
        } else if ready > 0 && self.taker.held() >= MAX_HELD {
            return partial(format!("only the first {MAX_HELD} messages of the queue can be read"));
        } else if ready == 0 || (self.extensions > 0 && !self.has_met_returned_in_extension) {
            return Ok(Some(ScanEnd::Complete));
        } else if self.extensions >= MOST_EXTENSIONS {
            return partial(format!("another client keeps giving messages back to {}", queue.name));
        }

        self.extensions += 1;
        self.has_met_returned_in_extension = false;
        self.remaining = ready;
        Ok(None)
    }

    /// Removes these messages from the queue for good, and returns once the queue has done so.
    pub async fn acknowledge(&mut self, tags: &[u64]) -> Result<(), BrokerError> {
        if tags.is_empty() {
            return Ok(());
        }
        self.taker.send_acks(tags).await?;
        self.dlq.note_removed(&self.queue().name, tags.len());
        if self.queue().is_classic() {
            return self.taker.await_classic_acks(self.first_count.is_live).await;
        }
        // A quorum queue forgets a cancelled consumer at its last acknowledgement.
        let is_forgotten = |count: Count| count.consumers == 0;
        if self.taker.held() == 0
            && self.first_count.consumers == 0
            && self.taker.await_count(COUNT_TIMEOUT, is_forgotten).await?
        {
            return Ok(());
        }
        // The channel holds back a burst of acknowledgements. Attaching and cancelling a consumer
        // is committed after them, and so waits for them.
        let chunk = self.taker.consume(1, self.remaining.min(1) as usize).await?;
        self.add(chunk);
        Ok(())
    }

    /// Requeues every unacknowledged message, and waits until the queue has them back.
    pub async fn release(mut self) -> Result<Extent, BrokerError> {
        let is_classic = self.queue().is_classic();
        if !is_classic && self.taker.held() > 0 {
            self.take_returned().await?;
            self.dlq.note_returned(&self.queue().name, self.taker.held());
        }
        let before = self.taker.count().await?;
        self.taker.close().await?;
        let others = if is_classic { before.consumers } else { self.first_count.consumers };
        let held = self.taker.held();
        if held > 0 && others == 0 {
            // Messages may expire as they are requeued, so on a quorum queue the end of our
            // consumers is a sign too.
            let is_back = |count: Count| {
                count.ready >= before.ready + held || (!is_classic && count.consumers == 0)
            };
            self.taker.await_count(COUNT_TIMEOUT, is_back).await?;
        }
        Ok(Extent { count: self.taken, breaks_conversion: self.breaks_conversion })
    }

    /// Takes the rest of the messages that were requeued before. A quorum queue puts requeued
    /// messages behind all that were requeued earlier, so both must go back together to keep the
    /// order.
    async fn take_returned(&mut self) -> Result<(), BrokerError> {
        if !self.is_among_returned || self.remaining == 0 {
            return Ok(());
        }
        // `redelivered` alone is not enough: from RabbitMQ 4.0 the queue that dead-lettered a
        // message can have set that flag.
        let name = self.queue().name.clone();
        let reported = catalog::reported(&self.dlq.lookup.management, &name).await?;
        let returned = match reported.messages_ready_returned {
            Some(reported) => reported.max(self.dlq.lately_returned(&name)),
            None if self.dlq.lookup.policies().await?.has_default_delivery_limit => {
                self.dlq.lately_returned(&name)
            }
            None => u64::MAX,
        };
        while self.is_among_returned && self.taken < returned {
            self.ahead.clear();
            if self.take((returned - self.taken).min(MAX_HELD) as usize).await? == 0 {
                break;
            }
        }
        Ok(())
    }
}
