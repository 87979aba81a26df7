//! Summarises the messages of one pass through a queue.

use std::sync::Arc;

use foldhash::HashMap;
use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::AMQPValue;

use super::RabbitDlq;
use super::copy::{Routing, Unrouted};
use super::letter::{self, Letter};
use super::origins::{Origins, Reached};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::view::{self, is_per_delivery, sent_at};
use crate::clock;
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::Declared;
use crate::model::event::{QueuedState, Stage};
use crate::model::ids::{hash, mix};
use crate::model::repair::{MessageSummary, Origin};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name};
use crate::protocols::amqp091::Properties;
use crate::protocols::amqp091::fields::{bytes_of, number_of};

/// A message's id is its hash, followed by its number among equal messages. The 53 bits fit a JSON
/// number.
const HASH_BITS: u32 = 36;
const NUMBER_BITS: u32 = 17;

pub fn duplicate_key(id: i64) -> i64 {
    id >> NUMBER_BITS
}

/// A message's duplicate key, and its identity.
pub fn fingerprint(delivery: &Delivery) -> (i64, u64) {
    let properties = &delivery.properties;
    let identity =
        Properties::read_unescaped(properties, |traced| view::content_hash(traced, &delivery.data));
    let headers = properties.headers().iter().flatten();
    let headers = headers.filter(|(name, _)| !is_per_delivery(name.as_str()));
    let whole = headers.fold(identity, |scope, (name, value)| {
        digest(hash(scope, name.as_str().as_bytes()), value)
    });
    let rest =
        [properties.kind(), properties.content_type(), properties.app_id()].into_iter().flatten();
    let whole = rest.fold(mix(whole, properties.timestamp().unwrap_or(0)), |scope, text| {
        hash(scope, text.as_str().as_bytes())
    });
    ((whole >> (u64::BITS - HASH_BITS)) as i64, identity)
}

fn digest(scope: u64, value: &AMQPValue) -> u64 {
    match (value, bytes_of(value), number_of(value)) {
        (AMQPValue::FieldArray(items), ..) => items.into_iter().fold(scope, digest),
        (AMQPValue::FieldTable(entries), ..) => {
            entries.into_iter().fold(scope, |scope, (name, value)| {
                digest(hash(scope, name.as_str().as_bytes()), value)
            })
        }
        (_, Some(bytes), _) => hash(scope, bytes),
        (_, _, Some(number)) => mix(scope, number as u64),
        (AMQPValue::Boolean(flag), ..) => mix(scope, (*flag).into()),
        (AMQPValue::Float(number), ..) => mix(scope, number.to_bits().into()),
        (AMQPValue::Double(number), ..) => mix(scope, number.to_bits()),
        (AMQPValue::DecimalValue(number), ..) => {
            mix(mix(scope, number.value.into()), number.scale.into())
        }
        _ => scope,
    }
}

pub struct Summaries {
    interpreter: Interpreter,
    declared: Arc<[Declared]>,
    queue: Name,
    origins: Origins,
    /// The number of the last message with each duplicate key.
    duplicates: HashMap<i64, i64>,
}

/// Where a message came from.
#[derive(Default)]
enum Source {
    #[default]
    Unknown,
    Queue(Name),
    Unrouted(Unrouted, Reached),
}

impl Summaries {
    pub fn new(dlq: &RabbitDlq, queue: &Name) -> Self {
        Self {
            interpreter: dlq.interpreter.clone(),
            declared: dlq.declared.clone(),
            queue: queue.clone(),
            origins: Origins::new(dlq.lookup.clone(), dlq.discovery.clone(), queue.clone()),
            duplicates: HashMap::default(),
        }
    }

    pub async fn read(&mut self, delivery: &Delivery) -> Result<MessageSummary, BrokerError> {
        let letter = Letter::of(&self.declared, delivery, &self.queue);
        let source = self.source(delivery, &letter).await?;
        Ok(self.summarize(delivery, &letter, source))
    }

    /// Like `read`, but leaves the origin out if it cannot be looked up.
    pub async fn read_or_bare(&mut self, delivery: &Delivery) -> MessageSummary {
        let letter = Letter::of(&self.declared, delivery, &self.queue);
        let source = self.source(delivery, &letter).await.unwrap_or_default();
        self.summarize(delivery, &letter, source)
    }

    fn routing(&self, delivery: &Delivery, letter: &Letter) -> Routing {
        let key = delivery.routing_key.as_str();
        Routing::of(&delivery.properties, letter.failure.as_ref(), key, &self.queue)
    }

    async fn source(
        &mut self,
        delivery: &Delivery,
        letter: &Letter,
    ) -> Result<Source, BrokerError> {
        let source = match &letter.failure {
            Some(failure) => self.origins.failed_queue(failure, delivery).await?.map(Source::Queue),
            None => {
                let keys = self.routing(delivery, letter).keys(&self.queue);
                let found = self.origins.unrouted(delivery, &keys).await?;
                found.map(|(unrouted, reached)| Source::Unrouted(unrouted, reached))
            }
        };
        Ok(source.unwrap_or_default())
    }

    fn summarize(
        &mut self,
        delivery: &Delivery,
        letter: &Letter,
        source: Source,
    ) -> MessageSummary {
        let (key, identity) = fingerprint(delivery);
        let number = *self.duplicates.entry(key).and_modify(|number| *number += 1).or_default();
        let mut routing = self.routing(delivery, letter);
        let mut summary = MessageSummary {
            id: key << NUMBER_BITS | number,
            identity: Some(identity),
            sent_at: sent_at(delivery),
            ..MessageSummary::default()
        };
        if let Some(failure) = &letter.failure {
            summary.sent_at = summary.sent_at.or(failure.failed_at);
            summary.expired_at = failure.failed_at.filter(|_| failure.is_expiry());
            summary.died_at = failure.failed_at;
            summary.origin.set_cause(failure.cause.as_ref(), failure.text.as_ref());
            summary.error_text.clone_from(&failure.text);
        }
        match source {
            Source::Unknown => {}
            Source::Queue(queue) => {
                let is_by_route = letter.failure.as_ref().is_some_and(|it| it.route.is_some());
                routing.origin = is_by_route.then(|| queue.clone());
                match letter.original(delivery) {
                    Ok((properties, body)) => {
                        let key = &routing.keys(&queue)[0];
                        summary.request = self.request(&queue, key, properties, body);
                    }
                    Err(reason) => summary.replay_to = Some(Err(reason)),
                }
                summary.origin.address = Some(queue.clone());
                summary.origin.queue = Some(queue);
            }
            Source::Unrouted(unrouted, reached) => {
                let first = reached.map(|mut targets| {
                    routing.other_targets = targets.split_off(1);
                    targets.swap_remove(0)
                });
                summary.origin = Origin {
                    address: Some(unrouted.exchange.clone()),
                    queue: first.clone().ok(),
                    cause: Some(
                        format!("unroutable key {:?}", delivery.routing_key.as_str()).into(),
                    ),
                    error: None,
                };
                summary.replay_to = Some(first);
                routing.unrouted = Some(unrouted);
            }
        }
        if let Some(reason) = letter::why_incomplete(delivery) {
            summary.replay_to = Some(Err(reason.into()));
        }
        MessageSummary { handle: serde_json::to_string(&routing).ok(), ..summary }
    }

    /// The message as a request in `queue`, if it has a reply address.
    fn request(
        &self,
        queue: &Name,
        key: &str,
        properties: &BasicProperties,
        body: &[u8],
    ) -> Option<Box<MessageEvent>> {
        Properties::read_unescaped(properties, |traced| {
            let whole = Properties { routing_key: Some(key), body: Some(body), ..*traced };
            let call = view::read_call(&whole, queue, &self.interpreter);
            call.reply_to.as_ref()?;
            let identity = view::identity(traced, body, body.len());
            let stage = Stage::Queued(QueuedState::Unknown);
            let seen = TimeBounds::seen_at(clock::now());
            let event = MessageEvent::new(view::QUEUE_READ, queue.clone(), identity, stage, seen);
            Some(Box::new(view::with_call(event, call)))
        })
    }
}
