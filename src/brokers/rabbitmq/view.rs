//! Reads a message's properties, from the message itself or from the firehose's record of it.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use crate::model::conventions::rabbitmq::Headers;
use crate::model::flow::{MatchedBy, ReplyKind, ReplyTo};
use crate::model::ids::{hash, mix};
use crate::model::observation::{JoinKey, Presence};
use crate::model::route::CorrelationHeaders;
use crate::model::text::show_binary;
use crate::model::time_bounds::TimeBounds;
use crate::model::trace_context::{Carrier, Carriers};
use crate::model::{BrokerMessageKey, MessageEvent, Name, TimeDelta};

pub const GENERATED_PREFIX: &str = "amq.gen-";
pub const DIRECT_REPLY_PREFIX: &str = "amq.rabbitmq.reply-to.";
/// How often a message has been replayed.
pub const REPLAYS: &str = "x-brokerscope-replays";
const LONGEST_ID: usize = 256;

/// Whether a queue's name shows that it serves one caller.
pub fn is_temporary(name: &str) -> bool {
    [GENERATED_PREFIX, DIRECT_REPLY_PREFIX, "spring.gen-"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

pub fn bytes_of(value: &AMQPValue) -> Option<&[u8]> {
    match value {
        AMQPValue::LongString(text) => Some(text.as_bytes()),
        AMQPValue::ShortString(text) => Some(text.as_str().as_bytes()),
        AMQPValue::ByteArray(bytes) => Some(bytes.as_slice()),
        _ => None,
    }
}

pub fn text_of(value: &AMQPValue) -> Option<&str> {
    std::str::from_utf8(bytes_of(value)?).ok()
}

pub fn number_of(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        AMQPValue::Timestamp(number) => number.try_into().ok()?,
        _ => return None,
    })
}

pub fn text<'a>(table: &'a FieldTable, key: &str) -> Option<&'a str> {
    text_of(table.inner().get(key)?)
}

pub fn number(table: &FieldTable, key: &str) -> Option<i64> {
    number_of(table.inner().get(key)?)
}

pub fn table<'a>(table: &'a FieldTable, key: &str) -> Option<&'a FieldTable> {
    table.inner().get(key)?.as_field_table()
}

pub fn list<'a>(table: &'a FieldTable, key: &str) -> &'a [AMQPValue] {
    table.inner().get(key).and_then(AMQPValue::as_array).map_or(&[], |array| array.as_slice())
}

impl Headers for FieldTable {
    fn text(&self, name: &str) -> Option<&str> {
        text(self, name)
    }

    fn number(&self, name: &str) -> Option<i64> {
        number(self, name)
    }

    fn first_text(&self, name: &str) -> Option<&str> {
        text_of(list(self, name).first()?)
    }

    fn tables(&self, name: &str) -> Vec<&Self> {
        list(self, name).iter().filter_map(AMQPValue::as_field_table).collect()
    }
}

/// What a flow needs of a message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Envelope<'a> {
    pub message_id: Option<&'a [u8]>,
    pub correlation_id: Option<&'a [u8]>,
    pub reply_to: Option<&'a str>,
    pub expiration: Option<&'a str>,
    pub headers: Option<&'a FieldTable>,
}

impl<'a> Envelope<'a> {
    pub fn of_message(properties: &'a BasicProperties) -> Self {
        let text = |property: &'a Option<ShortString>| property.as_ref().map(ShortString::as_str);
        let envelope = Self {
            message_id: text(properties.message_id()).map(str::as_bytes),
            correlation_id: text(properties.correlation_id()).map(str::as_bytes),
            reply_to: text(properties.reply_to()),
            expiration: text(properties.expiration()),
            headers: properties.headers().as_ref(),
        };
        envelope.tidied()
    }

    pub fn of_record(properties: &'a FieldTable) -> Self {
        let bytes = |key| properties.inner().get(key).and_then(bytes_of);
        let envelope = Self {
            message_id: bytes("message_id"),
            correlation_id: bytes("correlation_id"),
            reply_to: text(properties, "reply_to"),
            expiration: text(properties, "expiration"),
            headers: table(properties, "headers"),
        };
        envelope.tidied()
    }

    /// The broker moves an AMQP 1.0 id that is long or binary into a header.
    fn tidied(self) -> Self {
        let id = |own: Option<&'a [u8]>, key| {
            own.or_else(|| bytes_of(self.headers?.inner().get(key)?)).filter(|id| !id.is_empty())
        };
        Self {
            message_id: id(self.message_id, "x-message-id"),
            correlation_id: id(self.correlation_id, "x-correlation-id"),
            reply_to: self.reply_to.filter(|address| !address.is_empty()),
            ..self
        }
    }

    pub fn replays(&self) -> i64 {
        self.headers.and_then(|headers| number(headers, REPLAYS)).unwrap_or(0)
    }

    pub fn has_id(&self) -> bool {
        self.message_id.or(self.correlation_id).is_some()
    }

    /// The same wherever the message goes, and however often it is replayed.
    pub fn content(&self, body: &[u8]) -> u64 {
        let parts =
            [self.message_id, self.correlation_id, self.reply_to.map(str::as_bytes), Some(body)];
        parts.into_iter().fold(0, |scope, part| hash(scope, part.unwrap_or_default()))
    }

    /// Stands for the message and its attempt. The broker gives messages no id of its own.
    pub fn identity(&self, body: &[u8]) -> u64 {
        mix(self.content(body), self.replays() as u64)
    }

    pub fn event(
        &self,
        address: Name,
        identity: u64,
        sent: TimeBounds,
        presence: Presence,
        custom: &CorrelationHeaders,
    ) -> MessageEvent {
        let (locator, address_is_temporary) = (locator(&address, identity), is_temporary(&address));
        let mut event = MessageEvent {
            identity,
            address_is_temporary,
            ..MessageEvent::bare(address, locator, sent, presence)
        };
        let key = |id, kind| JoinKey { hash: hash(0, id), kind };
        let mut keys = smallvec::SmallVec::from_iter(
            self.correlation_id.map(|id| key(id, MatchedBy::CorrelationId)),
        );
        event.correlation_id = self.correlation_id.map(shown);
        let mut carriers = Carriers::default();
        for (name, value) in self.headers.into_iter().flatten() {
            let name = name.as_str();
            if let Some(scope) = custom.scope_of(name)
                && let Some(id) = bytes_of(value)
                    .map(<[u8]>::to_vec)
                    .or(number_of(value).map(|id| id.to_string().into_bytes()))
            {
                keys.push(JoinKey { hash: hash(scope, &id), kind: MatchedBy::Header });
                event.correlation_id.get_or_insert_with(|| shown(&id));
            }
            if name.bytes().next().is_some_and(Carrier::may_start_with)
                && let Some((carrier, text)) = Carrier::named(name).zip(text_of(value))
            {
                carriers.add(carrier, text);
            }
        }
        event.trace = carriers.context();
        event.echoes = keys.iter().map(|key: &JoinKey| key.hash).collect();
        let Some(address) = self.reply_to else { return event };

        if let Some(id) = self.message_id.filter(|id| Some(*id) != self.correlation_id) {
            keys.insert(0, key(id, MatchedBy::MessageId));
        }
        let kind = if is_temporary(address) { ReplyKind::Temporary } else { ReplyKind::Queue };
        MessageEvent {
            answers_to: keys,
            message_id: self.message_id.map(shown),
            reply_to: Some(ReplyTo { kind, address: address.into() }),
            // The firehose copies every reply address without being told to.
            reply_has_generated_name: true,
            time_to_live: self
                .expiration
                .and_then(|millis| millis.parse().ok())
                .filter(|millis| *millis > 0)
                .map(TimeDelta::millis),
            ..event
        }
    }
}

pub fn locator(queue: &str, identity: u64) -> BrokerMessageKey {
    BrokerMessageKey(hash(identity, queue.as_bytes()))
}

fn shown(id: &[u8]) -> Name {
    let text = show_binary(id);
    text[..text.floor_char_boundary(LONGEST_ID)].into()
}
