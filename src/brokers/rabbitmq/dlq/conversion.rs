//! What the broker loses when it converts a message between AMQP 1.0 and AMQP 0-9-1.
//!
//! From RabbitMQ 4.0 a message is stored as it was sent, and converted for each reader. Jobs read
//! and copy over AMQP 0-9-1, so they must skip a message that would lose parts in that conversion.

use lapin::BasicProperties;
use lapin::types::AMQPValue;
use percent_encoding::percent_decode_str;

use crate::brokers::rabbitmq::view::{self, content_hash};
use crate::model::escaping::{has_lost_bytes, unescape};
use crate::protocols::amqp10::message::{
    ANNOTATIONS, APPLICATION_PROPERTIES, DATA, FOOTER, Field, Message, PROPERTIES,
};
use crate::protocols::amqp10::value::Value;
use crate::protocols::amqp091::Properties;
use crate::protocols::amqp091::fields::{number_of, text_of};

pub const NOT_WHOLE: &str = "it was sent over AMQP 1.0, and has parts that a copy over AMQP 0-9-1 could lose, such as a subject; move it with an AMQP 1.0 shovel";

/// `to`, `subject`, `absolute-expiry-time`, `group-sequence` and `reply-to-group-id`.
const DROPPED_FIELDS: [usize; 5] = [2, 3, 8, 11, 12];
const BROKERS_OWN_ANNOTATIONS: [&str; 2] = ["x-opt-deaths", "x-opt-rabbitmq-received-time"];
const QUEUE_PREFIX: &str = "/queues/";
const SHORT_STRING: usize = 255;
/// A later time is one that an AMQP 0-9-1 client gave in the wrong unit, and that has overflowed.
const LATEST_MILLIS: i64 = 100_000_000_000_000;

/// What the broker does with a reply address as it converts a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplyAddresses {
    Unchanged,
    /// From RabbitMQ 4.2, the queue `x` is `/queues/x` in AMQP 1.0.
    Translated,
}

/// Whether a message that was read over AMQP 0-9-1 shows that it was sent over AMQP 1.0. A body of
/// plain bytes with no annotation leaves no sign.
pub fn is_converted(properties: &BasicProperties) -> bool {
    let headers = || properties.headers().iter().flatten();
    let is_sign = |name: &str, value: &AMQPValue| {
        let is_id = matches!(name, "x-message-id" | "x-correlation-id");
        name.starts_with("x-opt-")
            || (is_id && text_of(value).is_none() && number_of(value).is_none())
    };
    let is_converted = properties.kind().as_ref().is_some_and(|kind| kind.as_str() == "amqp-1.0")
        || headers().any(|(name, value)| is_sign(name.as_str(), value));
    // Before RabbitMQ 4.0 the AMQP 1.0 parts travel in `x-amqp-1.0-` headers, so a copy keeps them.
    is_converted && !headers().any(|(name, _)| name.as_str().starts_with("x-amqp-1.0-"))
}

/// The broker fails, and logs a crash, when it converts a decimal header for an AMQP 1.0 reader, or
/// a reply address that is not UTF-8.
pub fn breaks_conversion(properties: &BasicProperties) -> bool {
    fn contains_decimal(value: &AMQPValue) -> bool {
        match value {
            AMQPValue::FieldArray(items) => items.into_iter().any(contains_decimal),
            AMQPValue::FieldTable(entries) => entries.inner().values().any(contains_decimal),
            _ => matches!(value, AMQPValue::DecimalValue(_)),
        }
    }
    let is_binary = |text: &str| {
        has_lost_bytes(text) || std::str::from_utf8(&unescape(text.as_bytes())).is_err()
    };
    properties.headers().iter().flatten().any(|(_, value)| contains_decimal(value))
        || properties.reply_to().as_ref().is_some_and(|address| is_binary(address.as_str()))
}

/// Whether a copy over AMQP 0-9-1 gives an AMQP 1.0 consumer the same message. That holds for every
/// message that was sent over AMQP 0-9-1.
pub fn survives_round_trip(message: &Message, addresses: ReplyAddresses) -> bool {
    let is_short = |text: &str| text.len() <= SHORT_STRING;
    let is_kept_id = |id: Value| {
        id.uuid().is_some() || id.text().is_some_and(is_short) || is_from_short_string(id)
    };
    let is_kept_annotation = |(name, value): (&str, Value)| {
        BROKERS_OWN_ANNOTATIONS.contains(&name)
            || (name.starts_with("x-") && !name.starts_with("x-opt-") && keeps_type(value))
    };
    // An `x-` header comes back as an annotation.
    let is_kept_property = |(name, value): (&str, Value)| {
        is_short(name) && !name.starts_with("x-") && keeps_type(value)
    };
    let is_kept_address = |address: Value| {
        address.text().is_some_and(|text| match addresses {
            ReplyAddresses::Unchanged => is_short(text),
            ReplyAddresses::Translated => text.starts_with(QUEUE_PREFIX),
        })
    };
    message.is_well_formed
        && message.body().map(|section| section.kind).eq([DATA])
        && message.section(FOOTER).is_none()
        && DROPPED_FIELDS.iter().all(|place| message.field(Field(PROPERTIES, *place)).is_none())
        && message.field(Field::MESSAGE_ID).is_none_or(is_kept_id)
        && message.field(Field::CORRELATION_ID).is_none_or(is_kept_id)
        && message.field(Field::REPLY_TO).is_none_or(is_kept_address)
        && message.field(Field::CREATION_TIME).is_none_or(keeps_type)
        && message.entries(ANNOTATIONS).all(is_kept_annotation)
        && message.entries(APPLICATION_PROPERTIES).all(is_kept_property)
}

/// AMQP 1.0 allows only UTF-8 in a string, but the broker does not check what it converts.
fn is_from_short_string(value: Value) -> bool {
    value.is_string() && value.text().is_none() && value.data.len() <= SHORT_STRING
}

fn keeps_type(value: Value) -> bool {
    match value.code {
        // A timestamp is cut to seconds.
        0x83 => {
            value.integer().is_some_and(|it| it % 1_000 == 0 || !(0..LATEST_MILLIS).contains(&it))
        }
        // Described values, ulong, char, decimals, uuid, symbols and arrays.
        0x00 | 0x44 | 0x53 | 0x80 | 0x73 | 0x74 | 0x84 | 0x94 | 0x98 | 0xa3 | 0xb3 | 0xe0
        | 0xf0 => false,
        _ => true,
    }
}

/// The identity that the message has when it is read over AMQP 0-9-1, if its body is plain bytes.
pub fn identity(message: &Message, addresses: ReplyAddresses) -> u64 {
    let id = |field| message.field(field).map(view::id_from_amqp10);
    let message_id = id(Field::MESSAGE_ID);
    let correlation_id = id(Field::CORRELATION_ID);
    let reply_to = message.field(Field::REPLY_TO).and_then(Value::text).and_then(|address| {
        let queue =
            address.strip_prefix(QUEUE_PREFIX).filter(|_| addresses == ReplyAddresses::Translated);
        queue.map_or(Some(address.into()), |queue| percent_decode_str(queue).decode_utf8().ok())
    });
    let envelope = Properties {
        message_id: message_id.as_deref(),
        correlation_id: correlation_id.as_deref(),
        reply_to: reply_to.as_deref(),
        ..Properties::default()
    };
    content_hash(&envelope, &message.body().map(|it| it.value.data).collect::<Vec<_>>().concat())
}
