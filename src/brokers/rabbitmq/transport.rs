//! Browses and sends whole messages: over AMQP for a queue, and over the Stream protocol for a
//! stream.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::contents::{self, LARGEST_BODY};
use super::dlq::copy::{Draft, Routing, Unrouted};
use super::dlq::letter::Letter;
use super::dlq::{READING_NOTE, RabbitDlq};
use super::publisher::{self, Confirm, ConfirmedPublisher, Outgoing, Published, Room, Via};
use super::session::short;
use super::stream::{OverStream, StreamTopology};
use crate::brokers::BrokerError;
use crate::brokers::repair::{Browsed, MessageTransport, Page, SendOutcome, Transports};
use crate::model::Name;
use crate::model::conventions::dead_letters::Place;
use crate::model::message::{Message, Transport};
use crate::model::repair::QueueState;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::text::printable;

pub struct Messages {
    pub node: Name,
    pub queues: Arc<RabbitDlq>,
    pub streams: Arc<StreamTopology>,
}

impl Transports for Messages {
    fn choose(
        &self,
        queue: &QueueState,
        _: usize,
    ) -> Result<Arc<dyn MessageTransport>, BrokerError> {
        Ok(match queue.kind {
            QueueKind::Stream => Arc::new(OverStream::new(self.node.clone(), self.streams.clone())),
            _ => Arc::new(OverAmqp {
                node: self.node.clone(),
                queues: self.queues.clone(),
                publishers: Mutex::default(),
            }),
        })
    }

    fn read_cost(&self) -> Option<&'static str> {
        Some(READING_NOTE)
    }
}

struct OverAmqp {
    node: Name,
    queues: Arc<RabbitDlq>,
    /// The publishers that are reused for all the messages of one request.
    publishers: Mutex<Vec<(Via, ConfirmedPublisher)>>,
}

impl OverAmqp {
    fn describe(
        &self,
        delivery: &lapin::message::Delivery,
        id: i64,
        largest_body: usize,
    ) -> Message {
        Message {
            node: Some(self.node.to_string()),
            ..contents::describe(delivery, id, largest_body)
        }
    }

    /// Returns the message as it is to be published, and which of `publishers` is to do that.
    async fn prepare(
        &self,
        queue: &QueueState,
        message: &Message,
        publishers: &mut Vec<(Via, ConfirmedPublisher)>,
    ) -> Result<(usize, Outgoing<'static>), BrokerError> {
        let properties = contents::properties(message).map_err(BrokerError::input)?;
        let body = message.body_bytes().map_err(BrokerError::input)?;
        let target = match publishers.first() {
            Some((_, publisher)) => publisher.queue.clone(),
            None => self.queues.lookup.existing_queue(&queue.name).await?,
        };

        let property = |name: &str| message.properties.get(name).map(String::as_str);
        let place = Place {
            queue: &queue.name,
            exchange: property("exchange").unwrap_or_default(),
            key: property("routing_key").unwrap_or(&queue.name),
        };
        let failure = Letter::read(&self.queues.declared, &properties, &body, place).failure;
        let noted = properties.headers().as_ref().and_then(Unrouted::from_headers);
        let unrouted = match (&failure, noted, Unrouted::of(place.exchange, &queue.name)) {
            (None, Some(noted), _) => Some(noted),
            (None, None, Some(own)) if self.queues.collects_unrouted(&queue.name).await? => {
                Some(own)
            }
            _ => None,
        };
        let (via, key) = if (failure.is_some() || unrouted.is_some()) && !target.exclusive {
            let routing = Routing::of(&properties, failure.as_ref(), place.key, &queue.name);
            (Via::ReplayExchange, routing.keys(&queue.name).swap_remove(0))
        } else {
            (Via::DefaultExchange, queue.name.clone())
        };

        let index = publishers.iter().position(|(of, _)| *of == via).unwrap_or(publishers.len());
        if index == publishers.len() {
            publishers.push((via, self.queues.publisher.open(target, via).await?));
        }
        let publisher = &publishers[index].1;

        let mut draft = Draft::unchanged(&properties, publisher.user());
        if let Some(unrouted) = &unrouted {
            draft.note_unrouted(unrouted);
        }
        // Some origins are known only by the exchange and key that the copy no longer has.
        if let Some(origin) =
            failure.and_then(|it| it.origin).filter(|_| via == Via::ReplayExchange)
        {
            draft.keep_origin(&self.queues.declared, &body, &origin, &queue.name);
        }
        let draft = if via == Via::DefaultExchange { draft.without_cc() } else { draft };
        let outgoing = Outgoing {
            routing_key: short(&key)?,
            properties: draft.finish(),
            body: body.into(),
            is_lost_if_expired: false,
        };

        Ok((index, outgoing))
    }
}

/// Publishes messages without waiting for each confirm in turn, until all are stored or one is not.
async fn publish(
    publisher: &mut ConfirmedPublisher,
    mut messages: Vec<Outgoing<'_>>,
    outcomes: &mut Vec<SendOutcome>,
) {
    let not_sent = |reason: &str| {
        BrokerError::transient(format!("the message was not sent, as {}", printable(reason)))
    };
    while !messages.is_empty() && outcomes.iter().all(Result::is_ok) {
        let room = match publisher.room_to_the_limit(&messages).await {
            Ok(Room::For(room)) => room,
            Ok(Room::None(reason)) => return outcomes.push(Err(not_sent(&reason))),
            Err(error) => return outcomes.push(Err(error)),
        };
        let Published { confirms, error } =
            publisher.publish(messages.drain(..room).collect()).await;
        let full = || not_sent(&publisher::full(&publisher.queue.name));
        outcomes.extend(confirms.into_iter().map(|confirm| match confirm {
            Confirm::Stored => Ok(None),
            Confirm::Refused => Err(full()),
            Confirm::Unknown => Err(error.clone().unwrap_or_else(full)),
        }));
    }
}

#[async_trait]
impl MessageTransport for OverAmqp {
    fn kind(&self) -> Transport {
        Transport::Amqp
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        let mut browsed = Vec::new();
        let mut to_skip = page.offset;
        let read =
            self.queues.read(queue, page.offset.saturating_add(page.limit), |delivery, summary| {
                match to_skip.checked_sub(1) {
                    Some(rest) => to_skip = rest,
                    None => {
                        browsed.push((self.describe(delivery, summary.id, LARGEST_BODY), summary))
                    }
                }
                if browsed.len() < page.limit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            });
        read.await.map(|_| browsed)
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        contents::properties(message).map(drop)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        let mut found = None;
        let read = self.queues.read(queue, 0, |delivery, summary| {
            found = (summary.id == id).then(|| (self.describe(delivery, id, usize::MAX), summary));
            if found.is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.await.map(|_| found)
    }

    /// A dead letter keeps its routing key, so that it can be replayed or dead-lettered again as
    /// before.
    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome> {
        let mut publishers = self.publishers.lock().await;
        let mut runs: Vec<(usize, Vec<Outgoing>)> = Vec::new();
        let mut unprepared = None;
        for message in messages {
            match (self.prepare(queue, message, &mut publishers).await, runs.last_mut()) {
                (Ok((index, outgoing)), Some((last, run))) if *last == index => run.push(outgoing),
                (Ok((index, outgoing)), _) => runs.push((index, vec![outgoing])),
                (Err(error), _) => {
                    unprepared = Some(error);
                    break;
                }
            }
        }

        // Each publisher has its own channel, so only one run at a time keeps the order.
        let mut outcomes = Vec::new();
        for (index, run) in runs {
            publish(&mut publishers[index].1, run, &mut outcomes).await;
        }
        if outcomes.iter().all(Result::is_ok) {
            outcomes.extend(unprepared.map(Err));
        }
        outcomes
    }
}
