//! Takes a queue's messages in order without acknowledging them, and gives all back at once.
//!
//! They come a chunk at a time, each to a consumer of its own, so that the broker sends no more
//! than we have room for. A crash gives them back too.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::BasicAckOptions;
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, timeout};

use super::gate;
use crate::brokers::Fault;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::session::{Session, close_channel, short};

/// The broker keeps track of each held message in memory.
pub const MAX_HELD: u64 = 100_000;
const FIRST_CHUNK: usize = 8;
const LARGEST_CHUNK: usize = 2_000;
const CHUNK_BYTES: usize = 8 << 20;
/// After this much silence we ask whether somebody else has taken the rest.
const SILENCE: Duration = Duration::from_millis(250);
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const RETURN_PATIENCE: Duration = Duration::from_secs(2);
const RETURN_POLL: Duration = Duration::from_millis(10);

pub struct Hold {
    session: Arc<Session>,
    channel: Channel,
    queue: ShortString,
    action: String,
    is_classic: bool,
    /// A consumer would delete this queue by leaving, or take another's place.
    must_get: bool,
    /// Of those that were waiting at the start.
    remaining: u64,
    held: u64,
    chunk: usize,
    largest_body: usize,
    consumers: u32,
    /// Every delivery up to this one is acknowledged.
    settled_through: u64,
    has_settled_singly: bool,
    /// The last message taken had been given back before, as the next may have.
    is_among_returned: bool,
}

impl Hold {
    /// The queue must have passed the gate.
    pub async fn open(session: Arc<Session>, queue: &Queue) -> Result<Self, Fault> {
        let channel = session.channel().await?;
        let (remaining, _) = session.count(&channel, &queue.name).await?;
        Ok(Self {
            session,
            channel,
            queue: short(&queue.name)?,
            action: format!("read {}", queue.name),
            is_classic: queue.is_classic(),
            must_get: queue.auto_delete || gate::has_single_consumer(queue),
            remaining,
            held: 0,
            chunk: FIRST_CHUNK,
            largest_body: 1,
            consumers: 0,
            settled_through: 0,
            has_settled_singly: false,
            is_among_returned: false,
        })
    }

    /// Up to `most` more messages, or none at the end.
    pub async fn next(&mut self, most: usize) -> Result<Vec<Delivery>, Fault> {
        let count =
            self.remaining.min(MAX_HELD.saturating_sub(self.held)).min(self.chunk.min(most) as u64)
                as usize;
        let chunk = match count {
            0 => Vec::new(),
            _ if self.must_get => self.get(count).await?,
            _ => self.consume(count, count).await?,
        };
        self.remaining = if chunk.is_empty() && count > 0 {
            0
        } else {
            self.remaining.saturating_sub(chunk.len() as u64)
        };
        self.held += chunk.len() as u64;
        self.is_among_returned =
            chunk.last().map_or(self.is_among_returned, |delivery| delivery.redelivered);
        self.largest_body =
            chunk.iter().map(|delivery| delivery.data.len()).fold(self.largest_body, usize::max);
        self.chunk = (self.chunk * 4).min(CHUNK_BYTES / self.largest_body).clamp(1, LARGEST_CHUNK);
        Ok(chunk)
    }

    async fn get(&self, count: usize) -> Result<Vec<Delivery>, Fault> {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while chunk.len() < count
            && bytes < CHUNK_BYTES
            && let Some(got) = self
                .session
                .ask(&self.action, self.channel.basic_get(self.queue.clone(), Default::default()))
                .await?
        {
            bytes += got.data.len();
            chunk.push(got.delivery);
        }
        Ok(chunk)
    }

    async fn consume(&mut self, count: usize, awaited: usize) -> Result<Vec<Delivery>, Fault> {
        // A quorum queue takes messages back in the order of their consumers' tags.
        self.consumers += 1;
        let tag = ShortString::from(format!("{OWN_PREFIX}reader.{:08}", self.consumers));
        let Self { session, channel, action, .. } = &*self;
        session.ask(action, channel.basic_qos(count as u16, Default::default())).await?;
        let consume = channel.basic_consume(
            self.queue.clone(),
            tag.clone(),
            Default::default(),
            FieldTable::default(),
        );
        let (mut consumer, mut chunk, mut heard_at) =
            (session.ask(action, consume).await?, Vec::new(), Instant::now());
        let mut bytes = 0;
        while chunk.len() < awaited && bytes < CHUNK_BYTES {
            match timeout(SILENCE, consumer.next()).await {
                Ok(Some(delivery)) => {
                    let delivery = delivery.map_err(|error| session.fault(error.into(), action))?;
                    bytes += delivery.data.len();
                    chunk.push(delivery);
                    heard_at = Instant::now();
                }
                Ok(None) => {
                    return Err(Fault::outage(format!(
                        "cannot {action}: the broker ended the read; try again"
                    )));
                }
                Err(_) if heard_at.elapsed() > LONGEST_SILENCE => {
                    return Err(Fault::outage(format!(
                        "cannot {action}: the broker hands out no message; try again"
                    )));
                }
                Err(_) if session.count(channel, self.queue.as_str()).await?.0 == 0 => break,
                Err(_) => {}
            }
        }
        session.ask(action, channel.basic_cancel(tag, Default::default())).await?;
        while let Some(delivery) =
            session.ask(action, async { consumer.next().await.transpose() }).await?
        {
            chunk.push(delivery);
        }
        Ok(chunk)
    }

    /// Takes these out of the queue for good. Their tags must rise.
    pub async fn acknowledge(&mut self, tags: &[u64]) -> Result<(), Fault> {
        let unbroken = tags
            .iter()
            .zip(self.settled_through + 1..)
            .take_while(|(tag, next)| *tag == next)
            .count();
        self.settled_through += unbroken as u64;
        let at_once = (unbroken > 0).then_some((self.settled_through, true));
        for (tag, multiple) in
            at_once.into_iter().chain(tags[unbroken..].iter().map(|tag| (*tag, false)))
        {
            self.session
                .ask(&self.action, self.channel.basic_ack(tag, BasicAckOptions { multiple }))
                .await?;
        }
        self.held -= tags.len() as u64;
        self.has_settled_singly |= tags.len() > unbroken;
        Ok(())
    }

    /// Gives back all that is not acknowledged, and waits until the queue has it.
    pub async fn release(mut self) -> Result<(), Fault> {
        // A quorum queue puts these behind all that were given back before, so those must go back with them.
        while !self.is_classic && self.held > 0 && self.is_among_returned {
            if self.next(usize::MAX).await?.is_empty() {
                break;
            }
        }
        if !self.is_classic && self.has_settled_singly {
            // The channel keeps a burst of acknowledgements back, and would drop them as it closes.
            // A consumer's coming and going is committed behind them.
            self.held += self.consume(1, 0).await?.len() as u64;
        }
        let (waiting, others) = self.session.count(&self.channel, self.queue.as_str()).await?;
        close_channel(&self.channel)
            .await
            .map_err(|failure| self.session.fault(failure, &self.action))?;
        if self.held > 0 && (others == 0 || !self.is_classic) {
            let (channel, give_up_at) =
                (self.session.channel().await?, Instant::now() + RETURN_PATIENCE);
            while self.session.count(&channel, self.queue.as_str()).await?.0 < waiting + self.held
                && Instant::now() < give_up_at
            {
                tokio::time::sleep(RETURN_POLL).await;
            }
        }
        Ok(())
    }
}
