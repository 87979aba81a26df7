//! A message's basic properties, and their [`MessageView`].

use std::sync::LazyLock;

use lapin::BasicProperties;
use lapin::types::{FieldTable, ShortString};

use super::fields::{bytes_of, table, text};
use crate::model::TimeDelta;
use crate::model::conventions::{Broker, HeaderValue, Headers, MessageView, ViewedId};
use crate::model::escaping::unescape;
use crate::model::flow::{ReplyKind, ReplyTo};

static NO_HEADERS: LazyLock<FieldTable> = LazyLock::new(FieldTable::default);

/// The properties that a flow needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties<'a> {
    pub message_id: Option<&'a [u8]>,
    pub correlation_id: Option<&'a [u8]>,
    pub reply_to: Option<&'a str>,
    pub expiration: Option<&'a str>,
    pub headers: Option<&'a FieldTable>,
    pub kind: Option<&'a str>,
    pub content_type: Option<&'a str>,
    pub content_encoding: Option<&'a str>,
    pub app_id: Option<&'a str>,
    pub priority: Option<i64>,
    /// The routing key and the body are not properties, so the caller adds them if it has them.
    pub routing_key: Option<&'a str>,
    pub body: Option<&'a [u8]>,
}

impl<'a> Properties<'a> {
    pub fn of_message(properties: &'a BasicProperties) -> Self {
        let text = |property: &'a Option<ShortString>| property.as_ref().map(ShortString::as_str);
        let read = Self {
            message_id: text(properties.message_id()).map(str::as_bytes),
            correlation_id: text(properties.correlation_id()).map(str::as_bytes),
            reply_to: text(properties.reply_to()),
            expiration: text(properties.expiration()),
            headers: properties.headers().as_ref(),
            kind: text(properties.kind()),
            content_type: text(properties.content_type()),
            content_encoding: text(properties.content_encoding()),
            app_id: text(properties.app_id()),
            priority: properties.priority().map(i64::from),
            ..Self::default()
        };
        read.normalized()
    }

    /// Calls `read` with a message's properties as `of_table` would give them, where ids are not
    /// escaped and a reply address is text or missing. A message's identity depends on that.
    pub fn read_unescaped<T>(message: &BasicProperties, read: impl FnOnce(&Properties) -> T) -> T {
        let escaped = Properties::of_message(message);
        let [message_id, correlation_id, reply_to] =
            [escaped.message_id, escaped.correlation_id, escaped.reply_to.map(str::as_bytes)]
                .map(|text| text.map(unescape));
        read(&Properties {
            message_id: message_id.as_deref(),
            correlation_id: correlation_id.as_deref(),
            reply_to: reply_to.as_deref().and_then(|bytes| std::str::from_utf8(bytes).ok()),
            ..escaped
        })
    }

    /// Reads properties that are written as a table, as in the records of RabbitMQ's firehose.
    pub fn of_table(properties: &'a FieldTable) -> Self {
        let bytes = |key| properties.inner().get(key).and_then(bytes_of);
        let read = Self {
            message_id: bytes("message_id"),
            correlation_id: bytes("correlation_id"),
            reply_to: text(properties, "reply_to"),
            expiration: text(properties, "expiration"),
            headers: table(properties, "headers"),
            kind: text(properties, "type"),
            content_type: text(properties, "content_type"),
            content_encoding: text(properties, "content_encoding"),
            app_id: text(properties, "app_id"),
            priority: super::fields::number(properties, "priority"),
            ..Self::default()
        };
        read.normalized()
    }

    /// Treats empty ids and reply addresses as missing, and recovers long or binary AMQP 1.0 ids,
    /// which the broker moves into headers.
    pub fn normalized(self) -> Self {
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
}

impl MessageView for Properties<'_> {
    const BROKER: Broker = Broker::RabbitMq;

    fn headers(&self) -> &dyn Headers {
        self.headers.unwrap_or_else(|| &NO_HEADERS)
    }

    fn message_id(&self, _: bool) -> ViewedId {
        let mut id = self.message_id.map(|id| ViewedId::of_bytes(0, id)).unwrap_or_default();
        // If the message id equals the correlation id, a reply is taken to echo the correlation id,
        // as is the convention in AMQP.
        if self.message_id == self.correlation_id {
            id.hashes.clear();
        }
        id
    }

    fn own_id_as_quoted(&self) -> ViewedId {
        self.message_id.map(Self::id_of_bytes).unwrap_or_default()
    }

    fn correlation_id(&self) -> ViewedId {
        self.correlation_id.map(|id| ViewedId::of_bytes(0, id)).unwrap_or_default()
    }

    /// The protocol does not say whether the address is a temporary one.
    fn reply_to(&self) -> Option<ReplyTo> {
        Some(ReplyTo { kind: ReplyKind::Queue, address: self.reply_to?.into() })
    }

    fn property(&self, name: &str) -> Option<HeaderValue<'_>> {
        let text = match name {
            "type" => self.kind,
            "content_type" => self.content_type,
            "content_encoding" => self.content_encoding,
            "app_id" => self.app_id,
            "priority" => return self.priority.map(HeaderValue::Number),
            _ => None,
        };
        text.map(HeaderValue::Text)
    }

    fn routing_key(&self) -> Option<&str> {
        self.routing_key
    }

    fn body(&self) -> Option<&[u8]> {
        self.body
    }

    fn time_to_live(&self) -> Option<TimeDelta> {
        self.expiration?.parse().ok().map(TimeDelta::millis)
    }
}
