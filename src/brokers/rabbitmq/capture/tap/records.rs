//! Turns the firehose's records into observations.
//!
//! RabbitMQ gives a message no id, so a publish and its deliveries are matched by a hash of the
//! message's content. Identical messages are told apart by numbering their records in order.
//!
//! A reply must be reported on the address that its request gave as reply-to, which need not be a
//! queue. The decoder therefore remembers the reply addresses of recent requests.

use lapin::message::Delivery;
use lapin::types::FieldTable;
use smallvec::SmallVec;

use crate::brokers::rabbitmq::capture::feed::Arrival;
use crate::brokers::rabbitmq::capture::recent::Recent;
use crate::brokers::rabbitmq::names;
use crate::brokers::rabbitmq::stats::peer_of;
use crate::brokers::rabbitmq::view::{self, DIRECT_REPLY_PREFIX};
use crate::model::call::{Peer, Role};
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::{Declared, FailureInfo, Place, queues};
use crate::model::event::{CallFields, Stage};
use crate::model::ids::{hash, mix};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, Observation, TimeDelta, Timestamp};
use crate::protocols::amqp091::{Properties, fields};

/// A message may have reached the broker this much before the marker that its record follows.
pub const RECORDING_TIME: TimeDelta = TimeDelta::millis(50);

/// What the decoder needs from the rest of the adapter.
pub trait QueueContext {
    fn count_publish(&mut self, queue: &Name, at: Timestamp);
    fn is_dead_letter_queue(&self, queue: &str) -> bool;
    fn dead_letter_conventions(&self) -> &[Declared] {
        &[]
    }
    fn is_stream(&self, queue: &str) -> bool;
    fn may_be_own_read(&mut self, queue: &str, user: &str, after: Timestamp) -> bool;
    /// The service that a connection is named after. `connection` is the hash of the broker's name.
    fn service(&mut self, connection: u64) -> Option<Name>;
    /// Whether `queue` would dead-letter a message with this key where the tap gets no copy.
    fn hides_rejection(&self, queue: &str, key: &str) -> bool;
    /// The dead-letter queue that got the message, of which the tap has got a copy.
    fn dead_letter_queue(&self, exchange: &str, key: &str, headers: &FieldTable) -> Option<Name>;
}

/// Counts the records of identical messages. A queue delivers such messages in the order of their
/// arrival.
#[derive(Default)]
struct Repeats {
    published: u32,
    delivered: u32,
    redelivered: u32,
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
    /// As read for the first queue that the message reached.
    call: CallFields,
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
        let exchange = fields::text(entries, "exchange_name").unwrap_or_default();
        let key = fields::list(entries, "routing_keys")
            .first()
            .and_then(fields::text_of)
            .unwrap_or_default();
        let delivered_from = topic.strip_prefix("deliver.");
        if names::is_internal(exchange) || delivered_from.is_some_and(names::is_internal) {
            return;
        }
        let properties =
            fields::table(entries, "properties").map(Properties::of_table).unwrap_or_default();
        let properties = Properties { routing_key: Some(key), body: Some(body), ..properties };

        let routed = fields::list(entries, "routed_queues").iter().filter_map(fields::text_of);
        let routed = routed.filter(|queue| !names::is_internal(queue));
        let mut queues: SmallVec<[&str; 2]> = delivered_from.into_iter().chain(routed).collect();
        if queues.is_empty() && exchange.is_empty() {
            queues.push(key);
        }
        // A message that reached no queue is reported under its routing key.
        let first = queues.first().copied().unwrap_or(if key.is_empty() { exchange } else { key });
        let record = Record {
            entries,
            properties,
            call: view::read_call(&properties, first, &self.interpreter),
            identity: self.identity(&properties, body),
            exchange,
            key,
            arrival,
            is_publish: delivered_from.is_none(),
        };
        let fault_to = record.call.request.as_ref().and_then(|details| details.fault_to.as_ref());
        for reply_to in record.call.reply_to.iter().chain(fault_to) {
            self.reply_addresses.entry(hash(0, reply_to.address.as_bytes()));
        }

        if queues.is_empty() && is_lost_request(&record) {
            let event = self.event(&record, first.into(), context);
            let event = MessageEvent { stage: Stage::Unroutable, ..event };
            return found.push(view::with_call(event, record.call).into());
        }
        let Some(places) = live_queues(&record, &queues, context, found) else { return };

        // Deliveries from a stream are not traced, nor are direct replies before RabbitMQ 4.2.
        let is_unwatched = |queue: &Name| match queue.starts_with(DIRECT_REPLY_PREFIX) {
            true => !self.traces_direct_replies,
            false => context.is_stream(queue),
        };
        let is_followed = !places.iter().any(is_unwatched);
        for address in self.addresses(&record, places) {
            let mut call = match record.call.reply_to {
                Some(_) if *address != *first => {
                    view::read_call(&properties, &address, &self.interpreter)
                }
                _ => record.call.clone(),
            };
            let mut event = self.event(&record, address, context);
            event.source.sees_deliveries &= is_followed;
            if let Some(reply_to) = &call.reply_to {
                // The Stream protocol is not traced, so a reply may reach a stream unseen.
                call.reply_to_matches_wildcard &= !context.is_stream(&reply_to.address);
                event.hides_rejection = context.hides_rejection(&event.address, key);
            }
            found.push(view::with_call(event, call).into());
        }
    }

    /// Reads a message that a dead-letter exchange has copied to the tap's queue.
    pub fn read_dead_letter(
        &self,
        copy: &Delivery,
        arrival: Arrival,
        context: &impl QueueContext,
    ) -> Option<Observation> {
        let key = copy.routing_key.as_str();
        let properties = Properties::of_message(&copy.properties);
        let properties =
            Properties { routing_key: Some(key), body: Some(&copy.data), ..properties };
        let exchange = copy.exchange.as_str();
        let queue = context.dead_letter_queue(exchange, key, properties.headers?)?;
        let record = Record {
            entries: &FieldTable::default(),
            properties,
            call: view::read_call(&properties, &queue, &self.interpreter),
            identity: Properties::read_unescaped(&copy.properties, |it| {
                self.identity(it, &copy.data)
            }),
            exchange,
            key,
            arrival,
            is_publish: true,
        };
        // The broker notes the time in whole seconds, so the copy's arrival is closer.
        let failure = FailureInfo { failed_at: None, ..failure(&record, &queue, context)? };
        dead_letter_event(&record, &failure, queue)
    }

    fn identity(&self, properties: &Properties, body: &[u8]) -> u64 {
        let identity = view::identity(properties, view::content_hash(properties, body));
        let has_id = properties.message_id.or(properties.correlation_id).is_some();
        if has_id { identity } else { mix(identity, self.salt) }
    }

    /// The addresses to report a record on. For a request these are the queues that it reached. For
    /// a reply it is what the request gave as reply-to, which is up to the two applications: a
    /// queue, a routing key, an exchange, or "exchange/key".
    fn addresses(&self, record: &Record, mut queues: SmallVec<[Name; 2]>) -> SmallVec<[Name; 2]> {
        let Record { exchange, key, ref call, .. } = *record;
        if exchange.is_empty() || call.role != Role::Any {
            return queues;
        }

        let is_named = |address: &str| match &call.reply_to {
            Some(own) => *own.address == *address,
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
        let may_be_early = !is_settled && call.reply_to.is_none() && !call.echoes.is_empty();
        for other in others.filter(|other| may_be_early || named.contains(other)) {
            if queues.iter().all(|queue| **queue != *other) {
                queues.push(other.into());
            }
        }
        queues
    }

    /// Equal messages are numbered in the order of their records, and each gets its own identity.
    fn event(
        &mut self,
        record: &Record,
        address: Name,
        context: &mut impl QueueContext,
    ) -> MessageEvent {
        let repeats = self.repeats.entry(hash(record.identity, address.as_bytes()));
        let sent = TimeBounds::seen_at(record.arrival.at);
        let mut event =
            MessageEvent::new(view::FIREHOSE, address, record.identity, Stage::Published, sent);
        let not_before = Some(record.arrival.after - RECORDING_TIME);
        let connection = fields::text(record.entries, "connection").unwrap_or_default();
        event.peer = Some(peer(record, connection, context));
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
            repeats.redelivered = repeats.redelivered.saturating_add(is_redelivery.into());
            event.redeliveries = repeats.redelivered;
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

fn peer(record: &Record, connection: &str, context: &mut impl QueueContext) -> Peer {
    let connection = if connection.is_empty() { 0 } else { hash(0, connection.as_bytes()) };
    let channel = fields::number(record.entries, "channel").unwrap_or(0) as u32;
    // FastStream puts its own name and version where the application's belongs.
    let app_id =
        record.properties.app_id.filter(|id| record.is_publish && !id.starts_with("faststream-"));
    let service = app_id.filter(|id| !id.is_empty()).map(Name::from);
    Peer { connection, channel, service: service.or_else(|| context.service(connection)) }
}

/// Whether a record with no queue is that of a request which no responder will get. The
/// delayed-message exchange routes its messages later, and a reply may have copied the reply-to.
fn is_lost_request(record: &Record) -> bool {
    let Record { entries, properties, exchange, key, .. } = record;
    let is_delayed = properties.headers.is_some_and(|headers| headers.contains_key("x-delay"));
    let is_elsewhere =
        |address: &str| ![*key, *exchange, &format!("{exchange}/{key}")].contains(&address);
    entries.contains_key("routed_queues")
        && !is_delayed
        && record.call.reply_to.as_ref().is_some_and(|it| is_elsewhere(&it.address))
}

/// Counts a publish, and reports the dead letters among `queues`. Returns the other queues, or
/// `None` for a delivery that may have been the agent's own read.
fn live_queues(
    record: &Record,
    queues: &[&str],
    context: &mut impl QueueContext,
    found: &mut Vec<Observation>,
) -> Option<SmallVec<[Name; 2]>> {
    let mut live = SmallVec::new();
    for &queue in queues {
        let queue = Name::from(queue);
        if record.is_publish && !view::is_temporary(&queue) {
            context.count_publish(&queue, record.arrival.at);
        }
        // aio-pika has an expired request dead-lettered to its caller's reply queue.
        let is_returned = |failure: &FailureInfo| {
            failure.is_expiry()
                && record.call.reply_to.as_ref().is_some_and(|it| it.address == queue)
        };
        let failure = failure(record, &queue, context);
        if let Some(failure) =
            failure.filter(|it| context.is_dead_letter_queue(&queue) || is_returned(it))
        {
            found.extend(dead_letter_event(record, &failure, queue));
            continue;
        }
        let user = || fields::text(record.entries, "user").unwrap_or_default();
        if !record.is_publish && context.may_be_own_read(&queue, user(), record.arrival.after) {
            return None;
        }
        live.push(queue);
    }
    Some(live)
}

/// What the headers of a message in `queue` say about its failure in another queue.
fn failure(record: &Record, queue: &Name, context: &impl QueueContext) -> Option<FailureInfo> {
    let place = Place { queue, exchange: record.exchange, key: record.key };
    let failure =
        queues::read(context.dead_letter_conventions(), record.properties.headers?, place)?;
    (failure.origin.as_ref() != Some(queue)).then_some(failure)
}

/// The event for a request that is seen in a dead-letter queue. The broker does not trace its own
/// dead-lettering, but does trace a framework's, and each read of a dead-letter queue.
fn dead_letter_event(record: &Record, failure: &FailureInfo, queue: Name) -> Option<Observation> {
    record.call.reply_to.as_ref()?;
    let at = failure.failed_at.unwrap_or(Timestamp::MAX).min(record.arrival.at);
    let stage =
        if failure.is_expiry() { Stage::Expired } else { Stage::dead_lettered(queue, None) };
    let sent = TimeBounds::seen_at(at);
    Some(
        MessageEvent::new(view::FIREHOSE, failure.origin.clone()?, record.identity, stage, sent)
            .into(),
    )
}
