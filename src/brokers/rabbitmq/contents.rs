//! Translates between AMQP 0-9-1 messages and the form in which people see and send them.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, DecimalValue, FieldTable, ShortString};

use crate::brokers::rabbitmq::view::sent_at;
use crate::model::Timestamp;
use crate::model::body::{Body, Contents};
use crate::model::message::{BodyType, Header, Message, Transport, Typed};
use crate::model::repair::Changes;

/// The largest body that is included in a list of messages.
pub const LARGEST_BODY: usize = 32 << 10;
const LEFT_OUT: &str = "a large body is left out of a list; ask for this message by its id";
/// All of a message's properties must fit one frame, of 128 KiB by default.
const LARGEST_HEADERS: usize = 100 << 10;
pub const PERSISTENT: u8 = 2;

pub fn set_body(message: &mut Message, body: &[u8], largest: usize) {
    message.body_type = Some(BodyType::Bytes);
    if body.len() > largest { message.note_truncation(LEFT_OUT) } else { message.set_bytes(body) }
}

pub fn describe(delivery: &Delivery, id: i64, largest_body: usize) -> Message {
    let properties = &delivery.properties;
    let mut others = named_properties(properties);
    others.insert("exchange".to_owned(), delivery.exchange.to_string());
    others.insert("routing_key".to_owned(), delivery.routing_key.to_string());
    let mut message = Message {
        id: Some(id.to_string()),
        transport: Some(Transport::Amqp),
        message_id: others.remove("message_id"),
        content_type: others.remove("content_type"),
        timestamp: sent_at(delivery).map(Timestamp::to_iso),
        durable: Some(*properties.delivery_mode() == Some(PERSISTENT)),
        priority: *properties.priority(),
        headers: properties
            .headers()
            .iter()
            .flatten()
            .map(|(name, value)| Header::new(name.as_str(), typed(value)))
            .collect(),
        properties: others,
        ..Message::default()
    };
    set_body(&mut message, &delivery.data, largest_body);
    message
}

/// A message that a scan is passing.
pub struct Scanned<'a> {
    pub delivery: &'a Delivery,
    pub id: i64,
}

impl Contents for Scanned<'_> {
    fn body(&self) -> Option<Body<'_>> {
        let Delivery { data, properties, .. } = self.delivery;
        Some(Body {
            bytes: data.into(),
            content_type: properties.content_type().as_ref().map(ShortString::as_str),
            content_encoding: properties.content_encoding().as_ref().map(ShortString::as_str),
            is_text: false,
        })
    }

    fn value_of(&self, name: &str) -> Option<String> {
        value_of(self.delivery, name)
    }

    fn to_message(&self) -> Message {
        describe(self.delivery, self.id, usize::MAX)
    }
}

/// Applies an edit to a message that is about to be copied.
pub fn edit(delivery: &mut Delivery, changes: &Changes) -> Result<(), String> {
    let added = properties(&Message { headers: changes.headers.clone(), ..Message::default() })?;
    let kept = delivery.properties.headers().iter().flatten();
    let kept = kept.filter(|(name, _)| !changes.drops(name.as_str().as_bytes()));
    let headers = kept.chain(added.headers().iter().flatten());
    let headers: BTreeMap<_, _> = headers.map(|(name, it)| (name.clone(), it.clone())).collect();
    delivery.properties = delivery.properties.clone().with_headers(headers.into());
    if let Some(body) = &changes.body {
        delivery.data.clone_from(body);
    }
    Ok(())
}

/// The properties that are text, by name.
pub fn texts(properties: &BasicProperties) -> impl Iterator<Item = (&'static str, &ShortString)> {
    let texts = [
        ("message_id", properties.message_id()),
        ("content_type", properties.content_type()),
        ("content_encoding", properties.content_encoding()),
        ("correlation_id", properties.correlation_id()),
        ("reply_to", properties.reply_to()),
        ("expiration", properties.expiration()),
        ("type", properties.kind()),
        ("user_id", properties.user_id()),
        ("app_id", properties.app_id()),
        ("cluster_id", properties.cluster_id()),
    ];
    texts.into_iter().filter_map(|(name, text)| Some((name, text.as_ref()?)))
}

fn named_properties(properties: &BasicProperties) -> BTreeMap<String, String> {
    texts(properties)
        .map(|(name, text)| (name.to_owned(), text.to_string()))
        .chain(properties.timestamp().map(|stamp| ("timestamp".to_owned(), stamp.to_string())))
        .collect()
}

/// A header, or else a property, as text.
pub fn value_of(delivery: &Delivery, name: &str) -> Option<String> {
    let properties = &delivery.properties;
    let header = properties.headers().as_ref().and_then(|headers| headers.inner().get(name));
    header.map(|value| Header::new(name, typed(value)).text()).or_else(|| match name {
        "exchange" => Some(delivery.exchange.to_string()),
        "routing_key" => Some(delivery.routing_key.to_string()),
        _ => named_properties(properties).remove(name),
    })
}

fn typed(value: &AMQPValue) -> Typed {
    match value {
        AMQPValue::Boolean(flag) => Typed::Boolean(*flag),
        AMQPValue::ShortShortInt(number) => Typed::Byte(*number),
        AMQPValue::ShortShortUInt(number) => Typed::UnsignedByte(*number),
        AMQPValue::ShortInt(number) => Typed::Short(*number),
        AMQPValue::ShortUInt(number) => Typed::UnsignedShort(*number),
        AMQPValue::LongInt(number) => Typed::Int(*number),
        AMQPValue::LongUInt(number) => Typed::UnsignedInt(*number),
        AMQPValue::LongLongInt(number) => Typed::Long(*number),
        AMQPValue::Float(number) => Typed::Float(*number),
        AMQPValue::Double(number) => Typed::Double(*number),
        AMQPValue::DecimalValue(number) => {
            Typed::Decimal { value: number.value, scale: number.scale }
        }
        AMQPValue::ShortString(text) => Typed::String(text.to_string()),
        AMQPValue::LongString(text) => String::from_utf8(text.as_bytes().to_vec())
            .map_or_else(|error| Typed::RawString(error.into_bytes()), Typed::String),
        AMQPValue::FieldArray(items) => Typed::Array(items.into_iter().map(typed).collect()),
        AMQPValue::Timestamp(seconds) => Typed::Timestamp(*seconds),
        AMQPValue::FieldTable(entries) => Typed::Table(
            entries.into_iter().map(|(name, value)| (name.to_string(), typed(value))).collect(),
        ),
        AMQPValue::ByteArray(bytes) => Typed::Bytes(bytes.as_slice().to_vec()),
        AMQPValue::Void => Typed::Null,
    }
}

fn field(value: Typed) -> Result<AMQPValue, String> {
    Ok(match value {
        Typed::Boolean(flag) => AMQPValue::Boolean(flag),
        Typed::Byte(number) => AMQPValue::ShortShortInt(number),
        Typed::UnsignedByte(number) => AMQPValue::ShortShortUInt(number),
        Typed::Short(number) => AMQPValue::ShortInt(number),
        Typed::UnsignedShort(number) => AMQPValue::ShortUInt(number),
        Typed::Int(number) => AMQPValue::LongInt(number),
        Typed::UnsignedInt(number) => AMQPValue::LongUInt(number),
        Typed::Long(number) => AMQPValue::LongLongInt(number),
        Typed::Float(number) => AMQPValue::Float(number),
        Typed::Double(number) => AMQPValue::Double(number),
        Typed::Decimal { value, scale } => AMQPValue::DecimalValue(DecimalValue { scale, value }),
        Typed::String(text) => AMQPValue::LongString(text.into()),
        Typed::RawString(bytes) => AMQPValue::LongString(bytes.into()),
        Typed::Array(items) => AMQPValue::FieldArray(
            items.into_iter().map(field).collect::<Result<Vec<_>, _>>()?.into(),
        ),
        Typed::Timestamp(seconds) => AMQPValue::Timestamp(seconds),
        Typed::Table(entries) => AMQPValue::FieldTable(table(entries)?),
        Typed::Bytes(bytes) => AMQPValue::ByteArray(bytes.into()),
        Typed::Null => AMQPValue::Void,
        Typed::Char(_) => {
            return Err("AMQP has no header of type CHAR; make it a STRING".to_owned());
        }
    })
}

fn table(entries: Vec<(String, Typed)>) -> Result<FieldTable, String> {
    let entries = entries
        .into_iter()
        .map(|(name, value)| Ok((short("a header's name", &name)?, field(value)?)));
    entries.collect::<Result<BTreeMap<_, _>, String>>().map(FieldTable::from)
}

fn short(what: &str, text: &str) -> Result<ShortString, String> {
    ShortString::try_new(text).map_err(|_| format!("{what} is over 255 bytes; shorten it"))
}

/// The AMQP properties of a message that is to be sent, or the reason why it cannot be sent.
pub fn properties(message: &Message) -> Result<BasicProperties, String> {
    let mut properties = BasicProperties::default()
        .with_delivery_mode(if message.durable == Some(false) { 1 } else { PERSISTENT });
    if message
        .headers
        .iter()
        .map(|header| header.name.len() + header.text().len() + 6)
        .sum::<usize>()
        > LARGEST_HEADERS
    {
        return Err("its headers are over 100 KiB; move some into the body".to_owned());
    }

    if !message.headers.is_empty() {
        let entries =
            message.headers.iter().map(|header| Ok((header.name.clone(), header.typed()?)));
        properties = properties.with_headers(table(entries.collect::<Result<_, String>>()?)?);
    }
    if let Some(priority) = message.priority {
        properties = properties.with_priority(priority);
    }

    let own = [("message_id", &message.message_id), ("content_type", &message.content_type)];
    let own = own.into_iter().filter_map(|(name, text)| Some((name, text.as_ref()?)));
    for (name, text) in
        message.properties.iter().map(|(name, text)| (name.as_str(), text)).chain(own)
    {
        let value = short(name, text)?;
        let number = || {
            text.parse::<u64>().map_err(|_| format!("its {name} is not a whole number; give one"))
        };
        properties = match name {
            "message_id" => properties.with_message_id(value),
            "content_type" => properties.with_content_type(value),
            "content_encoding" => properties.with_content_encoding(value),
            "correlation_id" => properties.with_correlation_id(value),
            "reply_to" => properties.with_reply_to(value),
            "expiration" => number().map(|_| properties.with_expiration(value))?,
            "timestamp" => properties.with_timestamp(number()?),
            "type" => properties.with_type(value),
            "user_id" => properties.with_user_id(value),
            "app_id" => properties.with_app_id(value),
            "cluster_id" => properties.with_cluster_id(value),
            // These two say how a browsed message arrived, and not where it is to go.
            "exchange" | "routing_key" => properties,
            _ => return Err(format!("AMQP has no property {name:?}; make it a header")),
        };
    }
    Ok(properties)
}
