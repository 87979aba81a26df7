//! Shows a message of either protocol as the AMQP 0-9-1 message that the broker takes it for.

use std::borrow::Cow;

use lapin::types::{AMQPValue, FieldTable};
use percent_encoding::percent_decode_str;

use crate::brokers::rabbitmq::view;
use crate::model::conventions::direct_reply;
use crate::protocols::amqp10::message::{
    self as amqp10, ANNOTATIONS, APPLICATION_PROPERTIES, DATA, Field,
};
use crate::protocols::amqp10::value::Value;
use crate::protocols::amqp091::{Properties, header_frame};
use crate::protocols::traffic::action::{Format, Message};

/// Where AMQP 1.0 clients declare and bind, and renew their tokens.
pub const MANAGEMENT: &str = "/management";

pub struct Content<'a> {
    /// With the body only if all of it is there.
    pub properties: Properties<'a>,
    /// The exchange and the routing key.
    pub route: Option<(&'a str, &'a str)>,
    /// The message was not converted from AMQP 1.0.
    pub is_amqp091: bool,
    body_start: &'a [u8],
    body_length: usize,
}

impl Content<'_> {
    /// The identity under which a dead-letter queue shows the message.
    pub fn stored_identity(&self) -> u64 {
        view::identity(&self.properties, self.body_start, self.body_length)
    }

    /// The same at the publish and at each delivery, also under direct reply-to.
    pub fn identity(&self) -> u64 {
        let reply_to = self.properties.reply_to.map(direct_reply::as_published);
        view::identity(
            &Properties { reply_to, ..self.properties },
            self.body_start,
            self.body_length,
        )
    }
}

/// Calls `read` with a message's content. `target` is that of an AMQP 1.0 publish's link.
pub fn with_content<T>(
    message: &Message,
    target: Option<&str>,
    read: impl FnOnce(Content) -> T,
) -> Option<T> {
    let Format::Amqp091 { exchange, key } = &message.format else {
        return (message.format == Format::Amqp10).then(|| of_amqp10(message, target, read));
    };
    let read = |properties: Properties| {
        let (body_start, route) = (&*message.body, Some((&**exchange, &**key)));
        // Some versions pass the reply address of an AMQP 1.0 client on as it was written.
        let reply_to = properties.reply_to.map(queue_name);
        let body = (message.omitted == 0).then_some(body_start);
        let properties = Properties {
            reply_to: reply_to.as_deref(),
            routing_key: Some(key),
            body,
            ..properties
        };
        read(Content {
            properties,
            route,
            is_amqp091: true,
            body_start,
            body_length: body_start.len() + message.omitted,
        })
    };
    header_frame::with_properties(&message.headers, read).ok()
}

fn of_amqp10<T>(message: &Message, target: Option<&str>, read: impl FnOnce(Content) -> T) -> T {
    let sections = amqp10::Message::read(&message.headers);
    let text = |field| sections.field(field).and_then(Value::text);
    let id = |field| sections.field(field).map(view::id_from_amqp10);
    let (message_id, correlation_id) = (id(Field::MESSAGE_ID), id(Field::CORRELATION_ID));
    let reply_to = text(Field::REPLY_TO).map(queue_name);
    let expiration =
        sections.field(Field::TIME_TO_LIVE).and_then(Value::unsigned).map(|it| it.to_string());
    let mut headers = FieldTable::default();
    for (name, value) in
        sections.entries(ANNOTATIONS).chain(sections.entries(APPLICATION_PROPERTIES))
    {
        if let (Ok(name), Some(value)) = (lapin::types::ShortString::try_new(name), header(value)) {
            headers.insert(name, value);
        }
    }

    let annotation = |name| sections.entry(ANNOTATIONS, name).and_then(Value::text);
    let sent_to = target.or(text(Field::TO)).map(|address| route_of(address, text(Field::SUBJECT)));
    let route =
        annotation("x-exchange").zip(annotation("x-routing-key")).filter(|_| target.is_none());
    let route = route.or(sent_to.as_ref().map(|(exchange, key)| (&**exchange, &**key)));
    let body_start = body_of(&message.headers, &sections);
    let body_length = match sections.body().next() {
        // Later sections, such as a footer, may have been left out.
        Some(section) if section.kind == DATA => body_start.len(),
        _ => body_start.len() + message.omitted,
    };
    let properties = Properties {
        message_id: message_id.as_deref(),
        correlation_id: correlation_id.as_deref(),
        reply_to: reply_to.as_deref(),
        expiration: expiration.as_deref(),
        headers: Some(&headers),
        kind: annotation("x-basic-type"),
        content_type: text(Field::CONTENT_TYPE),
        content_encoding: text(Field::CONTENT_ENCODING),
        app_id: text(Field::GROUP_ID),
        priority: sections.field(Field::PRIORITY).and_then(Value::integer),
        routing_key: route.map(|(_, key)| key),
        body: (body_length == body_start.len()).then_some(body_start),
    };
    let properties = properties.normalized();
    read(Content { properties, route, is_amqp091: false, body_start, body_length })
}

/// An AMQP 0-9-1 consumer gets the bytes of a data section, and any other body as it is encoded.
fn body_of<'a>(encoded: &'a [u8], sections: &amqp10::Message<'a>) -> &'a [u8] {
    match sections.body().next() {
        Some(section) if section.kind == DATA => section.value.data,
        _ => sections
            .start_of_cut_data()
            .or_else(|| amqp10::encoded_body(encoded))
            .unwrap_or_default(),
    }
}

fn header(value: Value) -> Option<AMQPValue> {
    let bytes = value.text().map(str::as_bytes).or(value.binary());
    let number = || value.integer().map(AMQPValue::LongLongInt);
    bytes
        .map(|bytes| AMQPValue::LongString(bytes.into()))
        .or_else(number)
        .or(value.boolean().map(AMQPValue::Boolean))
}

/// The queue of an AMQP 1.0 address. Any other name stays as it is.
pub fn queue_name(address: &str) -> Cow<'_, str> {
    address
        .strip_prefix("/queues/")
        .map_or(address.into(), |name| percent_decode_str(name).decode_utf8_lossy())
}

/// The exchange and the key of an AMQP 1.0 address, in its current form or in that before 4.0.
pub fn route_of<'a>(address: &'a str, subject: Option<&'a str>) -> (Cow<'a, str>, Cow<'a, str>) {
    let decoded = |name| percent_decode_str(name).decode_utf8_lossy();
    let subject = subject.unwrap_or_default();
    let parts =
        address.strip_prefix('/').map(|rest| rest.split_once('/').unwrap_or((rest, subject)));
    let (exchange, key) = match parts {
        Some(("queues" | "queue", queue)) => ("", queue),
        Some(("amq", rest)) => ("", rest.trim_start_matches("queue/")),
        Some(("exchanges", rest)) => rest.split_once('/').unwrap_or((rest, "")),
        Some(("exchange", rest)) => rest.split_once('/').unwrap_or((rest, subject)),
        Some(("topic", key)) => ("amq.topic", key),
        _ => return ("".into(), address.into()),
    };
    (decoded(exchange), decoded(key))
}
