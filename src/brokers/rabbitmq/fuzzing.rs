//! Fuzz targets that read arbitrary bytes as Stream frames and as dead letters' headers.

use bytes::{BufMut, Bytes};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::view;
use crate::fuzzing::{NOW, headers, track_alone};
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::queues;
use crate::model::event::Stage;
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Observation};
use crate::protocols::amqp091::Properties;
use crate::protocols::rabbit_stream::{message, wire};

const NAMES: [&str; 19] = [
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
    let fields = table(bytes);
    for holder in ["calls_error", "calls.dlq"] {
        assert!(queues::read(&fields, holder).is_none_or(|death| death.cause.unwrap().len() < 256));
    }
    let properties = BasicProperties::default().with_headers(fields).with_reply_to("back".into());
    let properties = Properties::of_message(&properties);
    let sent = TimeBounds::seen_at(NOW);
    let event = MessageEvent::new(view::FIREHOSE, "calls".into(), 0, Stage::Published, sent);
    let event = view::interpret(event, &properties, &Interpreter::default());
    track_alone([Observation::Message(event.into())]);
}
