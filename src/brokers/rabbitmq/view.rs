//! What RabbitMQ adds to a message's properties: its identity, and the kind of its addresses.

use crate::model::MessageEvent;
use crate::model::Name;
use crate::model::Timestamp;
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::conventions::Interpreter;
use crate::model::event::CallFields;
use crate::model::flow::ReplyKind;
use crate::model::ids::{hash, mix};
use crate::protocols::amqp10::value::Value;
use crate::protocols::amqp091::{Properties, fields};
use lapin::message::Delivery;

/// The profile with no tap: only counters, as reading a queue would disturb it.
pub const UNTAPPED: SourceProfile = SourceProfile {
    sees_consumers: true,
    sees_replies_without_id: true,
    ..SourceProfile::new(Visibility::CountersOnly)
};
pub const FIREHOSE: SourceProfile = SourceProfile {
    visibility: Visibility::AllAddresses,
    proof: Some(Proof::Marker),
    sees_deliveries: true,
    ..UNTAPPED
};
/// A person's read of a dead-letter queue.
pub const QUEUE_READ: SourceProfile = SourceProfile { visibility: Visibility::Browsed, ..UNTAPPED };

pub const GENERATED_PREFIX: &str = "amq.gen-";
pub const DIRECT_REPLY_PREFIX: &str = "amq.rabbitmq.reply-to.";
/// The header that counts how many times a message has been replayed.
pub const REPLAYS: &str = "x-brokerscope-replays";

/// Whether a queue's name shows that it serves one caller.
pub fn is_temporary(name: &str) -> bool {
    [GENERATED_PREFIX, DIRECT_REPLY_PREFIX, "spring.gen-"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// The service that a message names as its sender. FastStream puts its own name and version there.
pub fn sender(properties: &Properties) -> Option<Name> {
    properties.app_id.filter(|id| !id.is_empty() && !id.starts_with("faststream-")).map(Name::from)
}

/// An AMQP 1.0 message id or correlation id, as the broker gives it to an AMQP 0-9-1 consumer.
pub fn id_from_amqp10(id: Value) -> Vec<u8> {
    let text = id.uuid().map(|uuid| uuid.urn().to_string());
    let text = text.or_else(|| Some(id.unsigned()?.to_string()));
    text.map_or_else(|| id.data.to_vec(), String::into_bytes)
}

pub fn replay_count(properties: &Properties) -> i64 {
    properties.headers.and_then(|headers| fields::number(headers, REPLAYS)).unwrap_or(0)
}

/// A hash of a message's ids, reply-to and body. The hash is the same wherever the message goes,
/// and however often it is replayed.
pub fn content_hash(properties: &Properties, body: &[u8]) -> u64 {
    let Properties { message_id, correlation_id, reply_to, .. } = *properties;
    let parts = [message_id, correlation_id, reply_to.map(str::as_bytes), Some(body)];
    parts.into_iter().fold(0, |scope, part| hash(scope, part.unwrap_or_default()))
}

/// How much of a body goes into a message's identity. The wire skips the rest.
pub const IDENTIFYING_BYTES: usize = 4_096;

/// Identifies a message and its attempt, because the broker gives messages no id of its own. `start`
/// is the start of a body of `length` bytes.
pub fn identity(properties: &Properties, start: &[u8], length: usize) -> u64 {
    let content = content_hash(properties, &start[..start.len().min(IDENTIFYING_BYTES)]);
    let content = if length > IDENTIFYING_BYTES { mix(content, length as u64) } else { content };
    mix(content, replay_count(properties) as u64)
}

/// The address that a STOMP destination stands for: a queue's name, or "exchange/key". The broker
/// passes a STOMP client's reply-to on as the client wrote it.
fn without_stomp_prefix(address: &Name) -> Option<Name> {
    let (kind, rest) = address.strip_prefix('/')?.split_once('/')?;
    let plain = match kind {
        "queue" | "reply-queue" | "exchange" => rest.to_owned(),
        "amq" => rest.strip_prefix("queue/")?.to_owned(),
        "topic" => format!("amq.topic/{rest}"),
        _ => return None,
    };
    Some(percent_encoding::percent_decode_str(&plain).decode_utf8_lossy().into())
}

/// Reads the call of a message that went to `address`.
pub fn read_call(properties: &Properties, address: &str, interpreter: &Interpreter) -> CallFields {
    let mut call = interpreter.read(properties, address);
    let fault_to = call.request.as_mut().and_then(|details| details.fault_to.as_mut());
    for reply_to in call.reply_to.iter_mut().chain(fault_to) {
        if let Some(address) = without_stomp_prefix(&reply_to.address) {
            reply_to.address = address;
        }
        if is_temporary(&reply_to.address) {
            reply_to.kind = ReplyKind::Temporary;
        }
    }
    // The firehose is bound with `#`.
    call.reply_to_matches_wildcard = call.reply_to.is_some();
    call
}

pub fn with_call(mut event: MessageEvent, call: CallFields) -> MessageEvent {
    // A queue may really have such a name, and its replies must be on the address that requests give.
    if call.reply_to.is_none()
        && let Some(address) = without_stomp_prefix(&event.address)
    {
        event.address = address;
    }
    MessageEvent { address_is_temporary: is_temporary(&event.address), call, ..event }
}

/// Completes an event with what the message's properties say.
pub fn interpret(
    event: MessageEvent,
    properties: &Properties,
    interpreter: &Interpreter,
) -> MessageEvent {
    let call = read_call(properties, &event.address, interpreter);
    with_call(event, call)
}

/// A larger timestamp is taken as milliseconds, which some clients put where seconds belong.
const LATEST_SECONDS: u64 = 100_000_000_000;

/// Whether the broker sets a header anew at each delivery.
pub fn is_per_delivery(header: &str) -> bool {
    matches!(header, "x-delivery-count" | "x-acquired-count")
}

pub fn sent_at(delivery: &Delivery) -> Option<Timestamp> {
    let stamp = delivery.properties.timestamp().filter(|stamp| *stamp > 0)?;
    let time = i64::try_from(stamp).ok()?;
    Some(if stamp > LATEST_SECONDS {
        Timestamp::from_millis(time)
    } else {
        Timestamp::from_seconds(time)
    })
}
