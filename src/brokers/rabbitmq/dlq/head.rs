//! Takes messages from the head of a quorum queue that has a delivery limit.
//!
//! Each requeue counts towards the limit, at which the broker discards the message, so such a queue
//! cannot be scanned. A job instead passes on every message that it takes, and a message that its
//! target does not take goes to the holding queue. The room in the expected targets is checked
//! before messages are taken, and originals are acknowledged only after their copies are confirmed.
//!
//! The exception is a message that a copy could change, such as one sent over AMQP 1.0. It is left
//! in the queue if one more requeue cannot discard it.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use lapin::message::Delivery;

use super::copy::Routing;
use super::fanout::{self, Fanout};
use super::letter::why_incomplete;
use super::summary::Summaries;
use super::taker::Taker;
use super::target::Target;
use super::{RabbitDlq, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::capture::tap::OwnRead;
use crate::brokers::rabbitmq::publisher::{self, Confirm, Room};
use crate::brokers::rabbitmq::{catalog, contents, names};
use crate::brokers::repair::{Browsed, Destination, Forwarded, HeadReader};
use crate::model::Name;
use crate::model::repair::Action;
use crate::model::text::printable;
use crate::protocols::amqp091::fields;

const LARGEST_CHUNK: usize = 100;
/// The most AMQP 1.0 messages that a run leaves in the queue. Each has a delivery counted against
/// it.
const MOST_LEFT: u64 = 100;
const ACK_TIMEOUT: Duration = Duration::from_secs(20);
/// How long another client is given to finish with the last messages.
const OTHERS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct QuorumHead {
    dlq: RabbitDlq,
    taker: Taker,
    action: Action,
    holding_queue: Name,
    summaries: Summaries,
    /// How many messages to take next. Starts at one, as the messages' sizes and targets are
    /// unknown.
    chunk: usize,
    largest_chunk: usize,
    /// The messages that have been taken and not yet forwarded, with their ids and routes.
    in_hand: Vec<(i64, Delivery, Routing)>,
    /// The targets that the next messages are likely to have, each with the size of its last copy
    /// and whether it discards what expires.
    expected: BTreeMap<Name, (u64, bool)>,
    _own: OwnRead,
}

impl QuorumHead {
    pub async fn open(
        dlq: &RabbitDlq,
        source: &str,
        action: Action,
        target: Option<&str>,
    ) -> Result<Self, BrokerError> {
        let queue = dlq.lookup.existing_queue(source).await?;
        read_safety::check_takeable(&queue)?;
        dlq.check_head_job(&queue, action).await?;
        let holding_queue = names::holding_queue(source);
        let target = target.filter(|target| **target != *holding_queue);
        // From 4.3 a dead letter brings its delivery count along, so one return can discard it.
        let is_one_at_a_time = dlq.lookup.management.facts().await?.is_at_least([4, 3]);
        let session = dlq.reader.session().await?;
        Ok(Self {
            dlq: dlq.clone(),
            action,
            summaries: Summaries::new(dlq, &queue.name),
            chunk: 1,
            largest_chunk: if is_one_at_a_time { 1 } else { LARGEST_CHUNK },
            in_hand: Vec::new(),
            expected: target.map(|target| (target.into(), (1, false))).into_iter().collect(),
            holding_queue,
            _own: dlq.own_reads.begin(&queue.name, &session.user),
            taker: Taker::open(session, dlq.counter.clone(), queue).await?,
        })
    }

    async fn target(&self, name: &Name) -> Result<Option<Target>, BrokerError> {
        Target::open(&self.dlq, self.action, &self.taker.queue, name).await
    }

    /// How many of `most` messages the expected targets have room for. A full or missing target
    /// stops the job, as the whole queue would otherwise go to the holding queue.
    async fn room(&self, mut most: usize) -> Result<usize, BrokerError> {
        if !self.action.may_destroy() {
            self.dlq.lookup.check_no_alarm().await?;
            self.dlq.check_holding_queue(&self.holding_queue).await?;
            self.dlq.publisher.session().await?;
        }
        for (name, (size, is_lossy)) in &self.expected {
            let room = match self.target(name).await? {
                Some(mut target) => {
                    target.publisher.room_for(&vec![*size; most], *is_lossy).await?
                }
                None => Room::None(publisher::missing(name)),
            };
            match room {
                Room::For(room) => most = room,
                Room::None(reason) => {
                    let reason = printable(&reason);
                    return Err(BrokerError::transient(reason.to_string())
                        .with_remedy("resume the job when that has changed"));
                }
            }
        }
        Ok(most)
    }

    /// Sends the messages at `indexes` of `in_hand` to the queues `names`, and notes in `reasons`
    /// why they did not take a message.
    async fn send(
        &mut self,
        names: &[Name],
        indexes: Vec<usize>,
        reasons: &mut [Option<Name>],
    ) -> Result<(), BrokerError> {
        let mut fanout =
            match Fanout::open(&self.dlq, self.action, &self.taker.queue, names).await? {
                Ok(fanout) => fanout,
                Err(reason) => {
                    for index in indexes {
                        reasons[index] = Some(reason.clone());
                    }
                    return Ok(());
                }
            };

        let mut due = Vec::new();
        let mut copies = fanout.no_copies();
        for index in indexes {
            let (id, delivery, routing) = &self.in_hand[index];
            match fanout.add(&mut copies, *id, delivery, routing).await? {
                Ok(()) => due.push(index),
                Err(reason) => reasons[index] = Some(reason),
            }
        }
        let name = &names[0];
        if *name != self.holding_queue {
            self.expected.extend(fanout.last_sizes(&copies));
        }

        while !due.is_empty() {
            let room = match fanout.room(&copies).await? {
                Room::For(room) => room,
                Room::None(reason) => {
                    for index in due {
                        reasons[index] = Some(reason.clone());
                    }
                    break;
                }
            };
            let published = fanout.publish(&mut copies, room).await;
            published.error.map_or(Ok(()), Err)?;
            for (index, confirm) in due.drain(..room).zip(published.confirms) {
                if confirm != Confirm::Stored {
                    reasons[index] = Some(publisher::full(name));
                }
            }
        }
        Ok(())
    }

    /// Whether a message cannot be copied whole, and can be requeued without being discarded, even
    /// if a crash follows.
    fn should_leave(&self, delivery: &Delivery) -> bool {
        let returns = delivery.properties.headers().as_ref();
        let returns = returns.and_then(|it| fields::number(it, "x-delivery-count")).unwrap_or(0);
        let limit = self.taker.queue.settings.delivery_limit;
        why_incomplete(delivery).is_some()
            && limit.is_none_or(|limit| returns.unsigned_abs() + 1 < limit)
    }

    /// Acknowledges `tags`, and waits until the queue has committed that. The sign is the consumer
    /// count: the queue forgets each of our consumers on committing its last acknowledgement.
    async fn acknowledge(&mut self, tags: &[u64]) -> Result<(), BrokerError> {
        let own = self.taker.own_consumers();
        let others = self.taker.count().await?.consumers.saturating_sub(own);
        self.taker.send_acks(tags).await?;
        let staying = others + self.taker.own_consumers();
        let is_committed = if tags.is_empty() || self.taker.own_consumers() < own {
            self.taker.await_count(ACK_TIMEOUT, |count| count.consumers <= staying).await?
        } else {
            // The consumer of these tags still holds a message that is left in the queue, so only
            // the statistics can tell.
            tokio::time::sleep(publisher::statistics_lag()).await;
            let management = &self.dlq.lookup.management;
            let reported = catalog::reported(management, &self.taker.queue.name).await?;
            others > 0 || reported.messages_unacknowledged <= self.taker.held()
        };
        if is_committed {
            return Ok(());
        }
        Err(BrokerError::transient(format!(
            "{} has not shown that it took the acknowledgements",
            printable(&self.taker.queue.name)
        ))
        .with_remedy("check that it has a leader"))
    }
}

/// Adds a warning about the delivery limit to the error of a read. A message that cannot be
/// converted or parsed fails every try, and would be discarded in the end.
fn warn_of_count(error: BrokerError) -> BrokerError {
    BrokerError::new(error.kind, error.to_string()).with_remedy("each such try counts against the delivery limit, so if it fails the same way again, move the messages with an AMQP 1.0 shovel")
}

#[async_trait]
impl HeadReader for QuorumHead {
    fn origins(&self) -> Vec<Name> {
        let feeders = self.dlq.discovery.feeders(&self.taker.queue.name);
        feeders.into_iter().map(|queue| queue.name).collect()
    }

    async fn take(&mut self, most: usize) -> Result<Vec<Browsed>, BrokerError> {
        let name = printable(&self.taker.queue.name);
        if self.taker.held() >= MOST_LEFT {
            return Err(read_safety::amqp10_refusal(&self.taker.queue));
        }

        self.dlq.lookup.allow_reuse();
        let own = self.taker.own_consumers();
        let most = self.room(most.min(self.chunk).min(self.taker.fitting()).max(1)).await?;
        let count = self.taker.count().await?;
        // Asking a consumer for more than is certain to come could return a message unseen.
        let certain = most.min(usize::try_from(count.ready).unwrap_or(most));
        let mut taken = match count.consumers <= own && certain > 1 {
            true => self.taker.consume(certain, certain).await.map_err(warn_of_count)?,
            false => Vec::new(),
        };
        if taken.is_empty() {
            taken = self.taker.get(most).await.map_err(warn_of_count)?;
        }
        if taken.is_empty() {
            let is_settled =
                self.taker.await_count(OTHERS_TIMEOUT, |it| it.consumers <= own).await?;
            taken = self.taker.get(most).await.map_err(warn_of_count)?;
            if taken.is_empty() && !is_settled {
                return Err(BrokerError::transient(format!("messages may be held by another client of {name}, or by a lost connection that the broker has not closed yet")).with_remedy("resume the job when they are back"));
            }
        }

        self.dlq.note_removed(&self.taker.queue.name, taken.len());
        self.chunk = (self.chunk * 4).min(self.largest_chunk);
        let mut browsed = Vec::new();
        for delivery in taken {
            // Do not fail here, as an error would requeue all these messages. A message with no
            // origin goes to the holding queue.
            let summary = self.summaries.read_or_bare(&delivery).await;
            let message = contents::describe(&delivery, summary.id, usize::MAX);
            let routing = Routing::from_handle(summary.handle.as_deref()).unwrap_or_default();
            self.in_hand.push((summary.id, delivery, routing));
            browsed.push((message, summary));
        }
        Ok(browsed)
    }

    async fn forward(
        &mut self,
        destinations: &[Destination],
    ) -> Result<Vec<Forwarded>, BrokerError> {
        assert_eq!(destinations.len(), self.in_hand.len(), "each message has one destination");
        self.dlq.lookup.allow_reuse();
        let mut reasons = vec![None; destinations.len()];
        let is_left: Vec<bool> =
            self.in_hand.iter().map(|(_, it, _)| self.should_leave(it)).collect();
        if is_left.contains(&true) {
            // Take one at a time from now on, so that each further message that is left has a
            // consumer to itself.
            self.chunk = 1;
            self.largest_chunk = 1;
        }

        let mut by_targets = BTreeMap::<Vec<Name>, Vec<usize>>::new();
        for (index, destination) in destinations.iter().enumerate() {
            let (_, delivery, routing) = &self.in_hand[index];
            if let Some(reason) = why_incomplete(delivery) {
                reasons[index] = Some(reason.into());
            } else if let Destination::Target(name) = destination {
                by_targets
                    .entry(fanout::queues(self.action, name, routing))
                    .or_default()
                    .push(index);
            }
        }
        self.expected.retain(|name, _| by_targets.keys().any(|names| names.contains(name)));
        for (names, indexes) in by_targets {
            match self.send(&names, indexes.clone(), &mut reasons).await {
                // A permission is missing, which shows before anything is published.
                Err(error) if error.is_permanent() => {
                    let reason = Name::from(error.to_string());
                    for index in indexes {
                        reasons[index] = Some(reason.clone());
                    }
                }
                sent => sent?,
            }
        }

        let is_held = |index: &usize| {
            !is_left[*index]
                && (reasons[*index].is_some() || destinations[*index] == Destination::Holding)
        };
        let held: Vec<usize> = (0..destinations.len()).filter(is_held).collect();
        if !held.is_empty() {
            let mut refusals = vec![None; destinations.len()];
            let names = [self.holding_queue.clone()];
            self.send(&names, held, &mut refusals).await?;
            if let Some(refusal) = refusals.into_iter().flatten().next() {
                return Err(BrokerError::transient(printable(&refusal)));
            }
        }

        let passed_on = self.in_hand.drain(..).zip(&is_left).filter(|(_, is_left)| !**is_left);
        let tags: Vec<u64> = passed_on.map(|((_, it, _), _)| it.delivery_tag).collect();
        self.acknowledge(&tags).await?;
        let forwarded = reasons.into_iter().zip(is_left).map(|outcome| match outcome {
            (Some(reason), true) => Forwarded::Left(reason),
            (Some(reason), false) => Forwarded::Held(reason),
            (None, _) => Forwarded::Sent,
        });
        Ok(forwarded.collect())
    }
}
