//! Summarises the messages of one pass through a queue.

use std::sync::Arc;

use foldhash::HashMap;
use lapin::message::Delivery;
use lapin::types::AMQPValue;

use super::RabbitDlq;
use super::copy::{self, Routing};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::names::REPLAY_PREFIX;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::brokers::rabbitmq::view::{self, is_per_delivery, sent_at};
use crate::clock;
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::FailureInfo;
use crate::model::event::{QueuedState, Stage};
use crate::model::ids::{hash, mix};
use crate::model::repair::{MessageSummary, Origin};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, Timestamp};
use crate::protocols::amqp091::Properties;
use crate::protocols::amqp091::fields::{bytes_of, number_of};

/// A message's id is its hash, followed by its number among equal messages. The 53 bits fit a JSON
/// number.
const HASH_BITS: u32 = 36;
const NUMBER_BITS: u32 = 17;
/// The most exchanges to read in one pass. Each costs two management calls.
const MAX_EXCHANGES: usize = 50;

pub fn duplicate_key(id: i64) -> i64 {
    id >> NUMBER_BITS
}

/// A message's duplicate key, and its identity.
pub fn fingerprint(delivery: &Delivery) -> (i64, u64) {
    let envelope = Properties::of_message(&delivery.properties);
    let identity = view::content_hash(&envelope, &delivery.data);
    let headers =
        envelope.headers.into_iter().flatten().filter(|(name, _)| !is_per_delivery(name.as_str()));
    let whole = headers.fold(identity, |scope, (name, value)| {
        digest(hash(scope, name.as_str().as_bytes()), value)
    });
    let properties = &delivery.properties;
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
    management: Arc<Management>,
    interpreter: Interpreter,
    queue: Name,
    /// The number of the last message with each duplicate key.
    duplicates: HashMap<i64, i64>,
    exchanges: HashMap<Name, Exchange>,
}

impl Summaries {
    pub fn new(dlq: &RabbitDlq, queue: &Name) -> Self {
        Self {
            management: dlq.lookup.management.clone(),
            interpreter: dlq.interpreter.clone(),
            queue: queue.clone(),
            duplicates: HashMap::default(),
            exchanges: HashMap::default(),
        }
    }

    /// Summarises a message. Also returns when the message was dead-lettered, if its headers say.
    pub async fn read(
        &mut self,
        delivery: &Delivery,
    ) -> Result<(MessageSummary, Option<Timestamp>), BrokerError> {
        let failure = copy::failure(&delivery.properties, &self.queue);
        let origin = self.failed_queue(failure.as_ref()).await?;
        let died_at = failure.as_ref().and_then(|failure| failure.failed_at);
        Ok((self.summarize(delivery, failure, origin), died_at))
    }

    /// Like `read`, but leaves the origin out if it cannot be looked up.
    pub async fn read_or_bare(&mut self, delivery: &Delivery) -> MessageSummary {
        let failure = copy::failure(&delivery.properties, &self.queue);
        let origin = self.failed_queue(failure.as_ref()).await.unwrap_or_default();
        self.summarize(delivery, failure, origin)
    }

    fn summarize(
        &mut self,
        delivery: &Delivery,
        failure: Option<FailureInfo>,
        origin: Option<Name>,
    ) -> MessageSummary {
        let Delivery { properties, routing_key, .. } = delivery;
        let (key, identity) = fingerprint(delivery);
        let number = self.duplicates.entry(key).and_modify(|number| *number += 1).or_default();
        let routing = Routing::of(properties, failure.as_ref(), routing_key.as_str(), &self.queue);
        let mut summary = MessageSummary {
            id: key << NUMBER_BITS | *number,
            handle: serde_json::to_string(&routing).ok(),
            identity: Some(identity),
            sent_at: sent_at(delivery),
            ..MessageSummary::default()
        };
        let Some(failure) = failure else { return summary };
        let envelope = Properties::of_message(properties);
        summary.sent_at = summary.sent_at.or(failure.failed_at);
        summary.expired_at = failure.failed_at.filter(|_| failure.is_expiry());
        summary.request = origin.clone().filter(|_| envelope.reply_to.is_some()).map(|queue| {
            let identity = view::identity(&envelope, identity);
            let stage = Stage::Queued(QueuedState::Unknown);
            let seen = TimeBounds::seen_at(clock::now());
            let event = MessageEvent::new(view::QUEUE_READ, queue, identity, stage, seen);
            Box::new(view::interpret(event, &envelope, &self.interpreter))
        });
        summary.origin = Origin { address: origin.clone(), queue: origin, cause: failure.cause };
        summary
    }

    async fn failed_queue(
        &mut self,
        failure: Option<&FailureInfo>,
    ) -> Result<Option<Name>, BrokerError> {
        let Some(failure) = failure else { return Ok(None) };
        let Some((exchange, key)) = &failure.route else { return Ok(failure.origin.clone()) };
        if !self.exchanges.contains_key(exchange)
            && self.exchanges.len() < MAX_EXCHANGES
            && exchange.len() <= u8::MAX.into()
        {
            let read = Exchange::read(&self.management, exchange).await?;
            self.exchanges.insert(exchange.clone(), read);
        }
        let bound = self.exchanges.get(exchange).and_then(|exchange| exchange.sole_queue(key));
        // An earlier replay's exchange has gone if its queue was declared anew.
        Ok(bound.or_else(|| exchange.strip_prefix(REPLAY_PREFIX).map(Name::from)))
    }
}
