//! Takes a queue's messages in order without acknowledging them, and gives all back at once.
//!
//! A crash gives them back too.

use std::sync::Arc;
use std::time::Duration;

use lapin::message::Delivery;
use tokio::sync::OwnedMutexGuard;

use super::taker::Taker;
use super::{RabbitDlq, conversion, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::capture::tap::OwnRead;
use crate::brokers::rabbitmq::catalog::{self, Queue};
use crate::brokers::rabbitmq::counter::Count;
use crate::model::explain::plural::agreeing;
use crate::model::repair::ScanEnd;

/// The broker keeps track of each held message in memory.
pub const MAX_HELD: u64 = 100_000;
const FIRST_CHUNK: usize = 8;
pub const LARGEST_CHUNK: usize = 2_000;
/// How often a read goes on because messages have come back since it began.
const MOST_EXTENSIONS: u32 = 5;
const COUNT_TIMEOUT: Duration = Duration::from_secs(2);

/// The messages that a read took.
#[derive(Clone, Copy)]
pub struct Extent {
    pub count: u64,
    pub has_decimal: bool,
}

pub struct UnackedRead {
    dlq: RabbitDlq,
    taker: Taker,
    /// When the read began.
    first_count: Count,
    /// A consumer would delete this queue by leaving, or take another's place.
    must_get: bool,
    /// Of those that were last seen to be ready.
    remaining: u64,
    chunk: usize,
    /// Taken, and not yet handed on.
    ahead: Vec<Delivery>,
    taken: u64,
    has_decimal: bool,
    /// The last message taken had been given back before, as the next may have.
    is_among_returned: bool,
    extensions: u32,
    has_met_returned_in_extension: bool,
    end: Option<ScanEnd>,
    _own: OwnRead,
    _turn: OwnedMutexGuard<()>,
}

impl UnackedRead {
    /// The only way to the messages of a queue that has no holding queue.
    pub async fn open(dlq: &RabbitDlq, name: &str) -> Result<Self, BrokerError> {
        let _turn = dlq.take_turn(name).await;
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
            has_decimal: false,
            is_among_returned: false,
            extensions: 0,
            has_met_returned_in_extension: false,
            end: None,
            _own,
            _turn,
        })
    }

    pub fn queue(&self) -> &Arc<Queue> {
        &self.taker.queue
    }

    /// Set once `next` has come to the end.
    pub fn end(&self) -> Option<&ScanEnd> {
        self.end.as_ref()
    }

    /// Up to `most` more messages, and at least one but at the end.
    pub async fn next(&mut self, most: usize) -> Result<Vec<Delivery>, BrokerError> {
        while self.ahead.is_empty() && self.end.is_none() {
            if self.take(most.max(1)).await? == 0 {
                self.end = self.check_end().await?;
            }
        }
        Ok(std::mem::take(&mut self.ahead))
    }

    /// Returns how many it has added to `ahead`.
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
        self.has_decimal |= chunk.iter().any(|it| conversion::has_decimal(&it.properties));
        self.ahead.extend(chunk);
        length
    }

    /// A read has seen the whole queue if at one moment nobody else holds a message, and none is
    /// ready but new arrivals. Messages that are given back go ahead of those. Nothing if it must go on.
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

    /// Takes these out of the queue for good, and returns once the queue has done so.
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
        // The channel keeps a burst of acknowledgements back. A consumer's coming and going is
        // committed behind them.
        let chunk = self.taker.consume(1, self.remaining.min(1) as usize).await?;
        self.add(chunk);
        Ok(())
    }

    /// Gives back all that is not acknowledged, and waits until the queue has it.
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
            // Messages may expire as they come back, so a quorum queue's consumers tell too.
            let is_back = |count: Count| {
                count.ready >= before.ready + held || (!is_classic && count.consumers == 0)
            };
            self.taker.await_count(COUNT_TIMEOUT, is_back).await?;
        }
        Ok(Extent { count: self.taken, has_decimal: self.has_decimal })
    }

    /// A quorum queue puts messages that are given back behind all that were given back before, so
    /// those must go back with them to keep the order.
    async fn take_returned(&mut self) -> Result<(), BrokerError> {
        if !self.is_among_returned || self.remaining == 0 {
            return Ok(());
        }
        // From RabbitMQ 4.0 a dead letter can be marked as redelivered by the queue that it died in.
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
