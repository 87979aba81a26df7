//! Turns the firehose's records into observations.
//!
//! RabbitMQ gives a message no id, so a publish and its deliveries are matched by a hash of the
//! message's content. Identical messages are told apart by numbering their records in order.
//!
//! A reply must be reported on the address that its request gave as reply-to, which need not be a
//! queue. The decoder therefore remembers the reply addresses of recent requests.

use foldhash::HashMap;
use lapin::types::FieldTable;
use smallvec::SmallVec;

use crate::brokers::rabbitmq::capture::feed::Arrival;
use crate::brokers::rabbitmq::names;
use crate::brokers::rabbitmq::stats::peer_of;
use crate::brokers::rabbitmq::view::{self, DIRECT_REPLY_PREFIX};
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::{FailureInfo, queues};
use crate::model::event::Stage;
use crate::model::ids::{hash, mix};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, Observation, TimeDelta, Timestamp};
use crate::protocols::amqp091::{Properties, fields};

/// A message may have reached the broker this much before the marker that its record follows.
pub const RECORDING_TIME: TimeDelta = TimeDelta::millis(50);
const GENERATION: usize = 50_000;

/// What the decoder needs from the rest of the adapter.
pub trait QueueContext {
    fn count_publish(&mut self, queue: &Name, at: Timestamp);
    fn is_dead_letter_queue(&self, queue: &str) -> bool;
    fn is_stream(&self, queue: &str) -> bool;
    fn may_be_own_read(&mut self, queue: &str, user: &str, after: Timestamp) -> bool;
}

/// A map that forgets what has not been used for a generation or two.
#[derive(Default)]
struct Recent<T> {
    newer: HashMap<u64, T>,
    older: HashMap<u64, T>,
}

impl<T: Default> Recent<T> {
    fn entry(&mut self, key: u64) -> &mut T {
        if self.newer.len() >= GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.entry(key).or_insert_with(|| self.older.remove(&key).unwrap_or_default())
    }

    fn contains(&self, key: u64) -> bool {
        self.newer.contains_key(&key) || self.older.contains_key(&key)
    }
}

/// Counts the records of identical messages. A queue delivers such messages in the order of their
/// arrival.
#[derive(Default)]
struct Repeats {
    published: u32,
    delivered: u32,
}

pub struct Decoder {
    interpreter: Interpreter,
    traces_direct_replies: bool,
    /// Keeps this tap's messages that have no id apart from those of another tap.
    salt: u64,
    repeats: Recent<Repeats>,
    reply_addresses: Recent<()>,
}

struct Record<'a> {
    entries: &'a FieldTable,
    properties: Properties<'a>,
    identity: u64,
    exchange: &'a str,
    key: &'a str,
    arrival: Arrival,
    is_publish: bool,
}

impl Decoder {
    pub fn new(interpreter: Interpreter, traces_direct_replies: bool, salt: u64) -> Self {
        Self {
            interpreter,
            traces_direct_replies,
            salt,
            repeats: Recent::default(),
            reply_addresses: Recent::default(),
        }
    }

    pub fn read(
        &mut self,
        topic: &str,
        entries: &FieldTable,
        body: &[u8],
        arrival: Arrival,
        context: &mut impl QueueContext,
        found: &mut Vec<Observation>,
    ) {
        let properties =
            fields::table(entries, "properties").map(Properties::of_table).unwrap_or_default();
        let exchange = fields::text(entries, "exchange_name").unwrap_or_default();
        let key = fields::list(entries, "routing_keys")
            .first()
            .and_then(fields::text_of)
            .unwrap_or_default();
        let delivered_from = topic.strip_prefix("deliver.");
        let routed = fields::list(entries, "routed_queues").iter().filter_map(fields::text_of);
        let mut queues: SmallVec<[&str; 2]> = delivered_from.into_iter().chain(routed).collect();
        if names::is_internal(exchange) || delivered_from.is_some_and(names::is_internal) {
            return;
        }
        if queues.is_empty() && exchange.is_empty() {
            queues.push(key);
        }

        let salt = if properties.message_id.or(properties.correlation_id).is_some() {
            None
        } else {
            Some(self.salt)
        };
        let identity = salt
            .into_iter()
            .fold(view::identity(&properties, view::content_hash(&properties, body)), mix);
        let record = Record {
            entries,
            properties,
            identity,
            exchange,
            key,
            arrival,
            is_publish: delivered_from.is_none(),
        };
        if let Some(address) = properties.reply_to {
            self.reply_addresses.entry(hash(0, address.as_bytes()));
        }

        let mut places = SmallVec::<[Name; 2]>::new();
        for queue in queues {
            let queue = Name::from(queue);
            if record.is_publish && !view::is_temporary(&queue) {
                context.count_publish(&queue, arrival.at);
            }
            let failure = properties.headers.and_then(|headers| queues::read(headers, &queue));
            match failure.filter(|failure| {
                failure.origin.as_ref() != Some(&queue) && context.is_dead_letter_queue(&queue)
            }) {
                Some(failure) => found.extend(dead_letter_event(&record, &failure, queue)),
                None if !record.is_publish
                    && context.may_be_own_read(
                        &queue,
                        fields::text(entries, "user").unwrap_or_default(),
                        arrival.after,
                    ) =>
                {
                    return;
                }
                None => places.push(queue),
            }
        }

        // Deliveries from a stream are not traced, nor are direct replies before RabbitMQ 4.2.
        let is_unwatched = |queue: &Name| match queue.starts_with(DIRECT_REPLY_PREFIX) {
            true => !self.traces_direct_replies,
            false => context.is_stream(queue),
        };
        let is_followed = !places.iter().any(is_unwatched);
        for address in self.addresses(&record, places) {
            let mut event = self.event(&record, address);
            event.source.sees_deliveries &= is_followed;
            let mut event = view::interpret(event, &properties, &self.interpreter);
            // The Stream protocol is not traced, so a reply may reach a stream unseen.
            event.call.reply_to_matches_wildcard &=
                !properties.reply_to.is_some_and(|address| context.is_stream(address));
            found.push(Observation::Message(Box::new(event)));
        }
    }

    /// The addresses to report a record on. For a request these are the queues that it reached. For
    /// a reply it is what the request gave as reply-to, which is up to the two applications: a
    /// queue, a routing key, an exchange, or "exchange/key".
    fn addresses(&self, record: &Record, mut queues: SmallVec<[Name; 2]>) -> SmallVec<[Name; 2]> {
        let Record { exchange, key, properties, .. } = *record;
        if exchange.is_empty() {
            return queues;
        }
        let is_named = |address: &str| match properties.reply_to {
            Some(own) => own == address,
            None => self.reply_addresses.contains(hash(0, address.as_bytes())),
        };
        let both = format!("{exchange}/{key}");
        let others = [&*both, key, exchange].into_iter().filter(|other| !other.is_empty());
        let named: SmallVec<[&str; 3]> = others.clone().filter(|other| is_named(other)).collect();
        let is_settled = !named.is_empty() || queues.iter().any(|queue| is_named(queue));
        if !named.is_empty() {
            queues.retain(|queue| is_named(queue));
        }
        // From another node, a reply's record can come before that of its request.
        let may_be_early =
            !is_settled && properties.reply_to.is_none() && properties.correlation_id.is_some();
        for other in others.filter(|other| may_be_early || named.contains(other)) {
            if queues.iter().all(|queue| **queue != *other) {
                queues.push(other.into());
            }
        }
        queues
    }

    /// Equal messages are numbered in the order of their records, and each gets its own identity.
    fn event(&mut self, record: &Record, address: Name) -> MessageEvent {
        let repeats = self.repeats.entry(hash(record.identity, address.as_bytes()));
        let sent = TimeBounds::seen_at(record.arrival.at);
        let mut event =
            MessageEvent::new(view::FIREHOSE, address, record.identity, Stage::Published, sent);
        let not_before = Some(record.arrival.after - RECORDING_TIME);
        let number = if record.is_publish {
            let number = repeats.published;
            repeats.published = number.saturating_add(1);
            event.sent.earliest = not_before;
            // Which repeat a delivery belongs to is a guess, so no repeat counts as never
            // delivered.
            event.source.sees_deliveries = number == 0;
            number
        } else {
            let is_redelivery = fields::number(record.entries, "redelivered") == Some(1);
            let delivered = repeats.delivered.saturating_add((!is_redelivery).into());
            repeats.delivered = delivered.min(repeats.published.max(1));
            let user = fields::text(record.entries, "user").unwrap_or_default();
            let connection = fields::text(record.entries, "connection").unwrap_or_default();
            event.stage = Stage::Delivered;
            event.not_before = not_before;
            event.client = Some(format!("{user} at {}", peer_of(connection)).into());
            repeats.delivered.saturating_sub(1)
        };
        if number > 0 {
            event.identity = mix(record.identity ^ self.salt, number.into());
        }
        event
    }
}

/// The event for a request that is seen in a dead-letter queue. The broker does not trace its own
/// dead-lettering, but does trace a framework's, and each read of a dead-letter queue.
fn dead_letter_event(record: &Record, failure: &FailureInfo, queue: Name) -> Option<Observation> {
    record.properties.reply_to?;
    let at = failure.failed_at.unwrap_or(Timestamp::MAX).min(record.arrival.at);
    let stage =
        if failure.is_expiry() { Stage::Expired } else { Stage::dead_lettered(queue, None) };
    let sent = TimeBounds::seen_at(at);
    Some(
        MessageEvent::new(view::FIREHOSE, failure.origin.clone()?, record.identity, stage, sent)
            .into(),
    )
}
