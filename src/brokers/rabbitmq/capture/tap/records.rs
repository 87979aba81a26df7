//! Reads the firehose's records, and the copies that dead-letter exchanges send to the tap.

use lapin::message::Delivery;
use lapin::types::FieldTable;
use smallvec::SmallVec;

use crate::brokers::rabbitmq::capture::decoder::{Decoder, QueueContext, Record};
use crate::brokers::rabbitmq::capture::feed::Arrival;
use crate::brokers::rabbitmq::stats::peer_of;
use crate::brokers::rabbitmq::{names, view};
use crate::model::call::Peer;
use crate::model::conventions::Interpreter;
use crate::model::event::Stage;
use crate::model::ids::hash;
use crate::model::{MessageEvent, Name, Observation, TimeDelta, Timestamp};
use crate::protocols::amqp091::{Properties, fields};

/// A message may have reached the broker this much before the marker that its record follows.
pub const RECORDING_TIME: TimeDelta = TimeDelta::millis(50);

/// What only the tap needs from the rest of the adapter.
pub trait TapContext: QueueContext {
    fn may_be_own_read(&mut self, queue: &str, user: &str, after: Timestamp) -> bool;
    /// The service that a connection is named after. `connection` is the hash of the broker's name.
    fn service(&mut self, connection: u64) -> Option<Name>;
    /// The dead-letter queue that got the message, of which the tap has got a copy.
    fn dead_letter_queue(&self, exchange: &str, key: &str, headers: &FieldTable) -> Option<Name>;
}

pub struct RecordReader(Decoder);

impl RecordReader {
    /// Direct replies are traced from RabbitMQ 4.2 on.
    pub fn new(interpreter: Interpreter, traces_direct_replies: bool, salt: u64) -> Self {
        Self(Decoder::new(view::FIREHOSE, interpreter, traces_direct_replies, salt))
    }

    pub fn read(
        &mut self,
        topic: &str,
        entries: &FieldTable,
        body: &[u8],
        arrival: Arrival,
        context: &mut impl TapContext,
        found: &mut Vec<Observation>,
    ) {
        let text = |name| fields::text(entries, name).unwrap_or_default();
        let exchange = text("exchange_name");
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

        let is_publish = delivered_from.is_none();
        let connection = text("connection");
        let id = if connection.is_empty() { 0 } else { hash(0, connection.as_bytes()) };
        let peer = Peer {
            connection: id,
            channel: fields::number(entries, "channel").unwrap_or(0) as u32,
            service: view::sender(&properties)
                .filter(|_| is_publish)
                .or_else(|| context.service(id)),
        };
        let not_before = Some(arrival.after - RECORDING_TIME);
        let stamp = |event: &mut MessageEvent| {
            event.peer = Some(peer.clone());
            if is_publish {
                event.sent.earliest = not_before;
            } else {
                event.stage = Stage::Delivered;
                event.not_before = not_before;
                event.client = Some(format!("{} at {}", text("user"), peer_of(connection)).into());
            }
        };
        let record = Record {
            properties,
            identity: self.identity(&properties, body),
            exchange,
            key,
            queues: &queues,
            has_all_queues: entries.contains_key("routed_queues"),
            is_redelivery: delivered_from
                .map(|_| fields::number(entries, "redelivered") == Some(1)),
            at: arrival.at,
            stamp: &stamp,
        };
        // The agent's own read is no delivery, but of a dead-letter queue it still shows the dead letter.
        let is_own_read = |queue| {
            !context.is_dead_letter_queue(queue)
                && context.may_be_own_read(queue, text("user"), arrival.after)
        };
        if !delivered_from.is_some_and(is_own_read) {
            self.0.read(&record, context, found);
        }
    }

    /// Reads a message that a dead-letter exchange has copied to the tap's queue.
    pub fn read_dead_letter(
        &self,
        copy: &Delivery,
        arrival: Arrival,
        context: &impl TapContext,
    ) -> Option<Observation> {
        let (exchange, key) = (copy.exchange.as_str(), copy.routing_key.as_str());
        let properties = Properties::of_message(&copy.properties);
        let queue = context.dead_letter_queue(exchange, key, properties.headers?)?;
        let record = Record {
            properties: Properties { routing_key: Some(key), body: Some(&copy.data), ..properties },
            identity: Properties::read_unescaped(&copy.properties, |it| {
                self.identity(it, &copy.data)
            }),
            exchange,
            key,
            queues: &[],
            has_all_queues: false,
            is_redelivery: None,
            at: arrival.at,
            stamp: &|_| {},
        };
        self.0.read_dead_letter(&record, queue, context)
    }

    fn identity(&self, properties: &Properties, body: &[u8]) -> u64 {
        self.0.salted(view::identity(properties, body, body.len()), properties)
    }
}
