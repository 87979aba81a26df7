//! Converts between Core messages and the [`Message`] that users view and edit, keeping every type.

use crate::model::Timestamp;
use crate::model::message::{BodyType, Header, Message, Typed};
use crate::protocols::core::message::{self, Value};
use crate::protocols::core::wire::{Reader, Writer};
use crate::protocols::core::{Result, values};

const BODY_TYPES: [(i8, BodyType); 6] = [
    (0, BodyType::Plain),
    (2, BodyType::Object),
    (3, BodyType::Text),
    (4, BodyType::Bytes),
    (5, BodyType::Map),
    (6, BodyType::Stream),
];
const CONTENT_TYPE: &str = "_AMQ_CONTENT_TYPE";
/// Prefixes of headers that describe an earlier delivery. If resent, they would make the broker
/// discard the message as a duplicate, route it elsewhere, or misread its body.
const NOT_RESENT: [&str; 4] = ["_AMQ_DUPL_ID", "_AMQ_ROUT", "_AMQ_LARGE_", "_AMQ_BRIDGE_DUP"];

pub fn body_type(code: i64) -> BodyType {
    BODY_TYPES
        .iter()
        .find(|(known, _)| i64::from(*known) == code)
        .map_or(BodyType::Plain, |(_, kind)| *kind)
}

pub fn type_code(kind: BodyType) -> i8 {
    BODY_TYPES.iter().find(|(_, known)| *known == kind).map_or(0, |(code, _)| *code)
}

pub fn time(millis: i64) -> Option<String> {
    (millis > 0).then(|| Timestamp::from_millis(millis).to_iso())
}

/// The reverse of [`time`].
pub fn millis(time: &Option<String>) -> std::result::Result<Option<i64>, String> {
    let parsed = time.as_deref().map(str::parse::<jiff::Timestamp>).transpose();
    parsed
        .map(|time| time.map(jiff::Timestamp::as_millisecond))
        .map_err(|_| "a time is malformed; write it as 2026-01-31T08:00:00Z".to_owned())
}

pub fn is_resent(header: &str) -> bool {
    !NOT_RESENT.iter().any(|name| header.starts_with(name))
}

fn stated_content_type(message: &Message) -> Option<String> {
    let names = [CONTENT_TYPE, "JMS_AMQP_ContentType", "content-type", "contentType"];
    let is_stated =
        |header: &&Header| names.iter().any(|name| name.eq_ignore_ascii_case(&header.name));
    message.headers.iter().find(is_stated).map(Header::text)
}

/// Sorts the headers, and sets the content type from them.
pub fn complete(message: &mut Message) {
    message.headers.sort_by(|left, right| left.name.cmp(&right.name));
    message.content_type =
        Some(stated_content_type(message).unwrap_or(message.implied_content_type().to_owned()));
}

/// Reads everything but the body, which the caller adds with [`set_body`].
pub fn read(source: &message::Message) -> Result<Message> {
    let mut read = source.headers()?;
    let mut headers = Vec::new();
    while let Some((name, value)) = read.properties.next().transpose()? {
        let typed = match (value, read.properties.tag) {
            (Value::Null, _) => Typed::Null,
            (Value::Boolean(flag), _) => Typed::Boolean(flag),
            (Value::Bytes(bytes), _) => Typed::Bytes(bytes.to_vec()),
            (Value::Text(text), _) => Typed::String(text.decode()),
            (Value::Integer(number), 3) => Typed::Byte(number as i8),
            (Value::Integer(number), 5) => Typed::Short(number as i16),
            (Value::Integer(number), 6) => Typed::Int(number as i32),
            (Value::Integer(number), 11) => Typed::Char(number as u16),
            (Value::Integer(number), _) => Typed::Long(number),
            (Value::Float(number), 8) => Typed::Float(number as f32),
            (Value::Float(number), _) => Typed::Double(number),
        };
        headers.push(Header::new(name.decode(), typed));
    }

    let mut message = Message {
        id: Some(read.message_id.to_string()),
        timestamp: time(read.timestamp),
        expires_at: time(read.expiration),
        durable: Some(read.is_durable),
        priority: u8::try_from(read.priority).ok(),
        body_type: Some(body_type(read.kind.into())),
        headers,
        ..Message::default()
    };
    complete(&mut message);
    Ok(message)
}

pub fn set_body(message: &mut Message, body: &[u8]) {
    let kind = message::Kind::of(type_code(message.kind()).into());
    message.values = kind.and_then(|kind| values::to_json(kind, body));
    let mut reader = Reader(body);
    let text = reader.optional(Reader::text).ok().filter(|_| reader.0.is_empty());
    match text
        .filter(|_| message.body_type == Some(BodyType::Text))
        .map(|text| text.map(|text| text.decode()))
    {
        // Show text only if it encodes back to the same bytes. A lone surrogate does not.
        Some(text) if Writer::default().optional(text.as_deref(), Writer::text).0 == body => {
            message.set_text(text)
        }
        _ => message.set_bytes(body),
    }
}

/// The headers to send. The content type is added if the headers and body do not already imply it.
pub fn headers_to_send(message: &Message) -> std::result::Result<Vec<(&str, Typed)>, String> {
    let kept = message.headers.iter().filter(|header| is_resent(&header.name));
    let mut headers = kept
        .map(|header| Ok((&*header.name, header.typed()?)))
        .collect::<std::result::Result<Vec<_>, String>>()?;
    let known = stated_content_type(message).unwrap_or(message.implied_content_type().to_owned());
    if let Some(given) = message.content_type.clone().filter(|given| *given != known) {
        headers.push((CONTENT_TYPE, Typed::String(given)));
    }
    Ok(headers)
}

/// Encodes the envelope and the body. A message keeps its id and timestamp if it has them.
pub fn write(
    message: &Message,
    address: &str,
    now: Timestamp,
) -> std::result::Result<(Vec<u8>, Vec<u8>), String> {
    let own_id = message
        .message_id
        .as_deref()
        .and_then(|id| uuid::Uuid::try_parse(id.strip_prefix("ID:")?).ok());
    let user_id = own_id.unwrap_or_else(uuid::Uuid::new_v4).into_bytes();
    let headers = headers_to_send(message)?;

    let writer = Writer::default().i64(0).optional(Some(address), Writer::text).i8(1).raw(&user_id);
    let writer = writer.i8(type_code(message.kind())).bool(message.durable.unwrap_or(true));
    // An expiry that has passed would make the broker discard the message.
    let expiration = millis(&message.expires_at)?.filter(|at| Timestamp::from_millis(*at) > now);
    let writer = writer
        .i64(expiration.unwrap_or(0))
        .i64(millis(&message.timestamp)?.unwrap_or(now.0 / 1_000));
    let writer = writer
        .i8(message.priority.unwrap_or(4) as i8)
        .optional(Some(headers.len()), Writer::length);
    let envelope =
        headers.iter().fold(writer, |writer, (name, value)| write_value(writer.text(name), value));

    let body = match message.kind() {
        BodyType::Text if !message.is_base64() => {
            Writer::default().optional(message.body.as_deref(), Writer::text).0
        }
        _ => message.body_bytes()?,
    };
    Ok((envelope.0, body))
}

fn write_value(writer: Writer, value: &Typed) -> Writer {
    match value {
        Typed::Boolean(flag) => writer.i8(2).bool(*flag),
        Typed::Byte(number) => writer.i8(3).i8(*number),
        Typed::Bytes(bytes) => writer.i8(4).length(bytes.len()).raw(bytes),
        Typed::Short(number) => writer.i8(5).raw(&number.to_be_bytes()),
        Typed::Int(number) => writer.i8(6).i32(*number),
        Typed::Long(number) => writer.i8(7).i64(*number),
        Typed::Float(number) => writer.i8(8).raw(&number.to_be_bytes()),
        Typed::Double(number) => writer.i8(9).raw(&number.to_be_bytes()),
        Typed::String(text) => writer.i8(10).text(text),
        Typed::Char(unit) => writer.i8(11).raw(&unit.to_be_bytes()),
        // The transports refuse the types that JMS lacks.
        _ => writer.i8(0),
    }
}
