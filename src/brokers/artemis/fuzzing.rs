//! Fuzz targets that decode arbitrary bytes as Core frames and as dead letters' headers.

use std::sync::LazyLock;

use bytes::BytesMut;

use super::capture::wire::content::Content;
use super::core::contents;
use super::dlq::{filters, summary};
use super::view::Fields;
use crate::brokers::artemis::view::EventContext;
use crate::fuzzing::{NOW, headers, track_alone};
use crate::model::Observation;
use crate::model::conventions::Interpreter;
use crate::protocols::core::Result;
use crate::protocols::core::framing::{Decoder, Frame};
use crate::protocols::core::message::Message;
use crate::protocols::core::packet::{Incoming, Part};
use crate::protocols::core::wire::Writer;
use crate::protocols::traffic::action;

const NAMES: [&str; 14] = [
    "_AMQ_ORIG_ADDRESS",
    "_AMQ_ORIG_QUEUE",
    "_AMQ_ORIG_MESSAGE_ID",
    "_AMQ_ACTUAL_EXPIRY",
    "_AMQ_SCHED_DELIVERY",
    "_AMQ_INGRESS_TIMESTAMP",
    "_AMQ_LARGE_COMPRESSED",
    "dlqDeliveryFailureCause",
    "JMSCorrelationID",
    "JMSReplyTo",
    "JMS_AMQP_HEADER",
    "NATIVE_MESSAGE_ID",
    "__HDR_MESSAGE_ID",
    "traceparent",
];

/// Decodes frames. The first byte sets the size of the pieces in which the rest arrives, which must
/// make no difference.
pub fn frames(bytes: &[u8]) {
    let [piece, stream @ ..] = bytes else { return };
    let whole = decode(stream, stream.len().max(1));
    assert_eq!(whole, decode(stream, usize::from(*piece) + 1));
    let messages = whole.into_iter().flatten().filter_map(|frame| match frame.packet {
        Incoming::Delivery { part: Part::Whole(message), .. } => Some(message),
        _ => None,
    });
    track_alone(messages.zip(["calls", "replies"].iter().cycle()).filter_map(
        |(message, address)| {
            show(&message);
            let fields = Fields::from_message(&message, &Interpreter::default()).ok()?;
            let event = fields.into_event(
                EventContext::published((*address).into(), 0, NOW),
                &Interpreter::default(),
            );
            Some(Observation::Message(event.into()))
        },
    ));
}

/// Decodes `stream` in pieces of `piece` bytes, up to and including the first error.
fn decode(stream: &[u8], piece: usize) -> Vec<Result<Frame>> {
    let mut decoder = Decoder::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for piece in stream.chunks(piece) {
        buffer.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut buffer).transpose() {
            frames.push(frame);
            if frames.last().is_some_and(Result::is_err) {
                return frames;
            }
        }
    }
    frames
}

/// Checks that a message as shown to a user can be sent again with the same body.
fn show(message: &Message) {
    let _ = message.text();
    if let (Ok(mut shown), Ok(body)) = (contents::read(message), message.plain_body()) {
        contents::set_body(&mut shown, &body);
        let (_, resent) = contents::write(&shown, "calls", NOW).unwrap();
        assert_eq!(resent, body);
    }
}

pub fn dead_letter(bytes: &[u8]) {
    let properties = headers(bytes, &NAMES);
    let start = Writer::default().i64(1).absent(1).i8(1).raw(&[7; 16]).i8(3).bool(true);
    let start = start.i64(0).i64(1).i8(4).optional(Some(properties.len()), Writer::length);

    let envelope =
        properties.into_iter().fold(start, |writer, (name, tag, value)| match tag % 12 {
            10 => writer.text(name).i8(10).text(&String::from_utf8_lossy(value)),
            4 => writer.text(name).i8(4).length(value.len()).raw(value),
            tag => writer.text(name).i8(tag as i8).raw(value),
        });
    let message = Message { envelope: envelope.0.into(), body: None, delivery_count: 1 };
    let Ok(fields) = Fields::from_message(&message, &Interpreter::default()) else { return };

    let dead_letter = summary::of(fields, 0);
    if let Some(handle) = dead_letter.handle.as_deref() {
        let quotes = filters::exact([handle]).matches('\'').count();
        assert!(quotes.is_multiple_of(2), "{handle:?} ends a string of its filter");
    }
    track_alone(dead_letter.request.map(Observation::Message));
}

pub fn captured(message: &action::Message) {
    static INTERPRETER: LazyLock<Interpreter> = LazyLock::new(Interpreter::default);
    if let Some(content) = Content::read(message, &INTERPRETER, NOW) {
        content.fingerprint();
        content.fields.into_event(EventContext::published("work".into(), 0, NOW), &INTERPRETER);
    }
}
