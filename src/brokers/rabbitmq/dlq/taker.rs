//! Takes messages from a queue, and tracks those that are not acknowledged.
//!
//! Messages come a chunk at a time. Each chunk goes to a consumer of its own, which is cancelled
//! before any acknowledgement, so that the broker sends no more than was asked for. Closing the
//! channels requeues every message that is still held.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, sleep, timeout};

use super::read_safety;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::counter::{Count, Counter};
use crate::brokers::rabbitmq::session::{Session, close_channel, short};
use crate::model::text::printable;

pub const CHUNK_BYTES: usize = 8 << 20;
/// After this much silence, check whether another client has taken the remaining messages.
const SILENCE: Duration = Duration::from_millis(250);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
const SHORTEST_POLL: Duration = Duration::from_millis(1);
const LONGEST_POLL: Duration = Duration::from_millis(50);
/// For each single acknowledgement, the broker goes through the channel's older unacknowledged
/// messages. So a job that has passed over this many goes on with a further channel.
const MAX_PASSED_ON_CHANNEL: usize = 2_500;
/// Well within the `channel_max` of managed brokers.
const MAX_CHANNELS: usize = 40;

/// A channel's own delivery tags start at 1. With `tag_offset` added, they are unique in the read.
struct Numbered {
    channel: Channel,
    tag_offset: u64,
}

pub struct Taker {
    session: Arc<Session>,
    /// The channel on which messages are taken.
    current: Numbered,
    /// The channels before that, oldest first. They only hold messages.
    earlier: Vec<Numbered>,
    /// The channels that have had an acknowledgement since the queue last confirmed them.
    unconfirmed: Vec<Channel>,
    last_tag: u64,
    counter: Arc<Counter>,
    pub queue: Arc<Queue>,
    action: String,
    consumers_made: u32,
    /// The delivery tags of the unacknowledged messages.
    held: BTreeSet<u64>,
    /// The delivery tags that each consumer was given, while any of them is unacknowledged.
    consumers: Vec<RangeInclusive<u64>>,
    largest_body: usize,
}

impl Taker {
    pub async fn open(
        session: Arc<Session>,
        counter: Arc<Counter>,
        queue: Arc<Queue>,
    ) -> Result<Self, BrokerError> {
        Ok(Self {
            current: Numbered { channel: session.channel().await?, tag_offset: 0 },
            earlier: Vec::new(),
            unconfirmed: Vec::new(),
            last_tag: 0,
            session,
            counter,
            action: format!("read {}", queue.name),
            queue,
            consumers_made: 0,
            held: BTreeSet::new(),
            consumers: Vec::new(),
            largest_body: 1,
        })
    }

    /// Takes further messages on a new channel, if the current one holds many. A quorum queue would
    /// lose its order when several channels give messages back.
    pub async fn relieve_channel(&mut self) {
        let passed = self.held.range(self.current.tag_offset + 1..).nth(MAX_PASSED_ON_CHANNEL);
        if passed.is_some()
            && self.queue.is_classic()
            && self.earlier.len() + 1 < MAX_CHANNELS
            && let Ok(channel) = self.session.channel().await
        {
            let next = Numbered { channel, tag_offset: self.last_tag };
            self.earlier.push(std::mem::replace(&mut self.current, next));
        }
    }

    pub fn held(&self) -> u64 {
        self.held.len() as u64
    }

    /// How many of a quorum queue's consumers are ours.
    pub fn own_consumers(&self) -> u64 {
        self.consumers.len() as u64
    }

    /// How many messages like the largest so far fit in memory.
    pub fn fitting(&self) -> usize {
        (CHUNK_BYTES / self.largest_body).max(1)
    }

    pub async fn count(&self) -> Result<Count, BrokerError> {
        self.counter.current(&self.queue).await?.ok_or_else(|| {
            let name = printable(&self.queue.name);
            BrokerError::transient(format!("the queue {name} is gone, or its node is down"))
                .with_remedy("check it")
        })
    }

    /// Polls the queue's count until `passes` accepts it. Returns whether that happened in time.
    pub async fn await_count(
        &self,
        within: Duration,
        passes: impl Fn(Count) -> bool,
    ) -> Result<bool, BrokerError> {
        let started_at = Instant::now();
        while !passes(self.count().await?) {
            if started_at.elapsed() > within {
                return Ok(false);
            }
            sleep((started_at.elapsed() / 4).clamp(SHORTEST_POLL, LONGEST_POLL)).await;
        }
        Ok(true)
    }

    fn hold(&mut self, deliveries: &mut [Delivery]) {
        deliveries.iter_mut().for_each(|it| it.delivery_tag += self.current.tag_offset);
        let (Some(first), Some(last)) = (deliveries.first(), deliveries.last()) else { return };
        self.last_tag = last.delivery_tag;
        self.consumers.push(first.delivery_tag..=last.delivery_tag);
        for delivery in deliveries {
            self.held.insert(delivery.delivery_tag);
            self.largest_body = self.largest_body.max(delivery.data.len());
        }
    }

    /// Takes up to `count` messages with `basic.get`. Slower than `consume`, but attaches no
    /// consumer, and no message can be in flight unseen.
    pub async fn get(&mut self, count: usize) -> Result<Vec<Delivery>, BrokerError> {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while chunk.len() < count && bytes < CHUNK_BYTES {
            let get = self.current.channel.basic_get(short(&self.queue.name)?, Default::default());
            let Some(mut got) = self.session.ask(&self.action, get).await? else { break };
            bytes += got.data.len();
            self.hold(std::slice::from_mut(&mut got.delivery));
            chunk.push(got.delivery);
        }
        Ok(chunk)
    }

    /// Takes up to `count` messages, and waits for `awaited` of them while the queue has any.
    pub async fn consume(
        &mut self,
        count: usize,
        awaited: usize,
    ) -> Result<Vec<Delivery>, BrokerError> {
        // A quorum queue takes messages back in the order of their consumers' tags.
        self.consumers_made += 1;
        let tag = ShortString::from(format!("{OWN_PREFIX}reader.{:08}", self.consumers_made));
        let Self { session, current: Numbered { channel, .. }, action, queue, .. } = &*self;
        session.ask(action, channel.basic_qos(count as u16, Default::default())).await?;
        let consume = channel.basic_consume(
            short(&queue.name)?,
            tag.clone(),
            Default::default(),
            FieldTable::default(),
        );
        let mut consumer = session.ask(action, consume).await?;

        let mut chunk = Vec::new();
        let mut bytes = 0;
        let mut heard_at = Instant::now();
        // A quorum queue requeues what is in flight at a cancel, and counts that as a delivery.
        let may_stop_early = read_safety::holding_queue(queue).is_none();
        while chunk.len() < awaited && (bytes < CHUNK_BYTES || !may_stop_early) {
            match timeout(SILENCE, consumer.next()).await {
                Ok(Some(delivery)) => {
                    let delivery = delivery.map_err(|error| session.error(error.into(), action))?;
                    bytes += delivery.data.len();
                    chunk.push(delivery);
                    heard_at = Instant::now();
                }
                Ok(None) => {
                    return Err(BrokerError::transient(format!(
                        "cannot {action}: the broker ended the read"
                    ))
                    .with_remedy("try again"));
                }
                Err(_) if heard_at.elapsed() > SILENCE_TIMEOUT => {
                    if self.count().await?.ready == 0 {
                        break;
                    }
                    return Err(BrokerError::transient(format!(
                        "cannot {action}: the broker hands out no message"
                    ))
                    .with_remedy("try again"));
                }
                // With no other consumer, a message that has left a quorum queue is on its way to
                // us, or has expired.
                Err(_) => {
                    let count = self.count().await?;
                    let is_alone = count.consumers <= self.own_consumers() + 1;
                    let is_due = !may_stop_early && is_alone && heard_at.elapsed() < SILENCE * 8;
                    if count.ready == 0 && !is_due {
                        break;
                    }
                }
            }
        }

        session.ask(action, channel.basic_cancel(tag, Default::default())).await?;
        while let Some(delivery) =
            session.ask(action, async { consumer.next().await.transpose() }).await?
        {
            chunk.push(delivery);
        }
        self.hold(&mut chunk);
        Ok(chunk)
    }

    /// Sends acknowledgements, which the broker does not confirm. `tags` must be in ascending
    /// order.
    pub async fn send_acks(&mut self, tags: &[u64]) -> Result<(), BrokerError> {
        let mut rest = tags;
        for Numbered { channel, tag_offset } in self.earlier.iter().chain([&self.current]).rev() {
            let own;
            (rest, own) = rest.split_at(rest.partition_point(|tag| tag <= tag_offset));
            let held = self.held.range(tag_offset + 1..);
            let oldest = own.iter().zip(held).take_while(|(tag, held)| tag == held).count();
            let at_once = own[..oldest].last().map(|tag| (*tag, true));
            let singly = own[oldest..].iter().map(|tag| (*tag, false));
            for (tag, multiple) in at_once.into_iter().chain(singly) {
                let ack = channel.basic_ack(tag - tag_offset, BasicAckOptions { multiple });
                self.session.ask(&self.action, ack).await?;
            }
            if !own.is_empty() && self.unconfirmed.iter().all(|it| it.id() != channel.id()) {
                self.unconfirmed.push(channel.clone());
            }
        }
        for tag in tags {
            self.held.remove(tag);
        }
        self.consumers.retain(|tags| self.held.range(tags.clone()).next().is_some());
        Ok(())
    }

    /// Waits until a classic queue has processed the acknowledgements. Such a queue answers a
    /// channel only after all that the channel sent to it before.
    pub async fn await_classic_acks(&mut self, may_declare: bool) -> Result<(), BrokerError> {
        for channel in std::mem::take(&mut self.unconfirmed) {
            if may_declare {
                self.session.count(&channel, &self.queue.name).await?;
            } else {
                self.session.ask(&self.action, channel.basic_qos(1, Default::default())).await?;
                self.count().await?;
            }
        }
        Ok(())
    }

    /// Closes the channels, which requeues every unacknowledged message.
    pub async fn close(&self) -> Result<(), BrokerError> {
        let mut outcome = Ok(());
        for Numbered { channel, .. } in self.earlier.iter().chain([&self.current]) {
            outcome = outcome.and(close_channel(channel).await);
        }
        outcome.map_err(|failure| self.session.error(failure, &self.action))
    }
}
