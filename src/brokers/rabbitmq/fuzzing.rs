//! Fuzz targets that read arbitrary bytes as frames of both protocols, and as dead letters.

use std::sync::LazyLock;

use bytes::{BufMut, Bytes, BytesMut};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::capture::wire::content::with_content;
use super::dlq::letter::Letter;
use super::view;
use crate::fuzzing::{NOW, headers, track_alone};
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::Place;
use crate::model::event::Stage;
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Observation};
use crate::protocols::amqp091::{Properties, Rewriter};
use crate::protocols::rabbit_stream::{message, wire};
use crate::protocols::traffic::action;

const NAMES: [&str; 22] = [
    "x-death",
    "reason",
    "queue",
    "time",
    "count",
    "x-first-death-queue",
    "x-original-exchange",
    "x-original-routingKey",
    "x-exception-stacktrace",
    "x-exception-message",
    "x-dlq-error-type",
    "x-dlq-reason",
    "MT-Reason",
    "MT-Fault-InputAddress",
    "MT-Fault-ExceptionType",
    "NServiceBus.FailedQ",
    "NServiceBus.ExceptionInfo.ExceptionType",
    "timestamp_in_ms",
    "traceparent",
    "rbs2-source-queue",
    "rbs2-error-details",
    "routing-keys",
];

pub fn stream(bytes: &[u8]) {
    match bytes {
        [0, rest @ ..] => drop(wire::metadata(&mut Bytes::copy_from_slice(rest))),
        [1, rest @ ..] => message(Bytes::copy_from_slice(rest)),
        // A fuzzer would never guess a chunk's checksum.
        [entries, data @ ..] => {
            let mut chunk = vec![0; 3];
            let mut crc = flate2::Crc::new();
            crc.update(data);
            chunk.put_u16((*entries - 1).into());
            chunk.put_bytes(0xff, 28);
            for field in [crc.sum(), data.len() as u32, 0, 0] {
                chunk.put_u32(field);
            }
            chunk.put_slice(data);
            // Stop after a page of messages, as a browse does.
            let mut room = 500;
            let _ = wire::chunk(chunk.into(), |_, _, bytes| {
                if let Some(bytes) = bytes {
                    message(bytes);
                }
                room -= 1;
                room > 0
            });
        }
        [] => {}
    }
}

pub fn frames(bytes: &[u8]) {
    let rewritten = |mut rewriter: Rewriter, step: usize| {
        let mut out = BytesMut::new();
        for part in bytes.chunks(step) {
            rewriter.feed(part, &mut out);
        }
        out
    };
    for rewriter in [Rewriter::escaping, Rewriter::unescaping] {
        assert_eq!(rewritten(rewriter(), 3), rewritten(rewriter(), usize::MAX));
    }
}

/// Reads the bytes as each framework's envelope.
pub fn envelope(bytes: &[u8]) {
    let mut in_header = FieldTable::default();
    in_header.insert("retry_info".into(), AMQPValue::LongString(bytes.into()));
    for properties in [
        BasicProperties::default(),
        BasicProperties::default().with_headers(in_header),
        BasicProperties::default().with_type("EasyNetQ.SystemMessages.Error, EasyNetQ".into()),
    ] {
        check_letter(&properties, bytes, "calls-error");
    }
}

fn check_letter(properties: &BasicProperties, body: &[u8], queue: &str) {
    let place = Place { queue, exchange: "DLX", key: "calls" };
    let Some(failure) = Letter::read(&[], properties, body, place).failure else { return };
    let names = [failure.cause, failure.origin, failure.routing_key];
    assert!(names[0].is_some() && names.iter().flatten().all(|name| name.len() < 256));
}

fn message(bytes: Bytes) {
    if let Ok((mut message, body)) = message::decode(bytes) {
        message.set_bytes(&body);
        if let Ok(resent) = message::encode(&message) {
            assert_eq!(message::decode(resent.into()).unwrap().1, body);
        }
    }
}

fn table(bytes: &[u8]) -> FieldTable {
    let mut fields = FieldTable::default();
    for (name, kind, value) in headers(bytes, &NAMES) {
        let number = value.iter().fold(0u64, |number, byte| number << 8 | u64::from(*byte));
        let value = match kind % 6 {
            0 => AMQPValue::LongString(value.to_vec().into()),
            1 => AMQPValue::ByteArray(value.into()),
            2 => AMQPValue::LongLongInt(number.cast_signed()),
            3 => AMQPValue::Timestamp(number),
            4 => AMQPValue::Double(f64::from_bits(number)),
            _ => AMQPValue::FieldArray(vec![AMQPValue::FieldTable(table(value))].into()),
        };
        fields.insert(name.into(), value);
    }
    fields
}

pub fn dead_letter(bytes: &[u8]) {
    let properties =
        BasicProperties::default().with_headers(table(bytes)).with_reply_to("back".into());
    for holder in ["calls_error", "calls.dlq"] {
        check_letter(&properties, &[], holder);
    }
    let properties = Properties::of_message(&properties);
    let sent = TimeBounds::seen_at(NOW);
    let event = MessageEvent::new(view::FIREHOSE, "calls".into(), 0, Stage::Published, sent);
    let event = view::interpret(event, &properties, &Interpreter::default());
    track_alone([Observation::Message(event.into())]);
}

pub fn captured(message: &action::Message) {
    static INTERPRETER: LazyLock<Interpreter> = LazyLock::new(Interpreter::default);
    with_content(message, None, |content| {
        (content.identity(), view::read_call(&content.properties, "work", &INTERPRETER))
    });
}
