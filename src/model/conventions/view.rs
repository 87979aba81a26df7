//! The view of a message that each codec provides.

use std::borrow::Cow;

use smallvec::SmallVec;

use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::ids::hash;
use crate::model::text::{shortened_id, show_binary};
use crate::model::{Name, TimeDelta};

/// A message's application headers, or a table inside them.
pub trait Headers {
    /// The value of a header. Where a name can repeat, this is its last value.
    fn get(&self, name: &str) -> Option<HeaderValue<'_>>;

    /// Calls `visit` with each header, in the order in which the headers were added if the protocol
    /// keeps that order.
    fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a str, HeaderValue<'a>));

    /// The items of a header that is an array.
    fn items(&self, _name: &str) -> Vec<HeaderValue<'_>> {
        Vec::new()
    }

    /// A header's value as text. A header of another type counts as missing.
    fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.text()
    }
}

#[derive(Clone, Copy)]
pub enum HeaderValue<'a> {
    Text(&'a str),
    /// Many protocols do not tell text from bytes.
    Bytes(&'a [u8]),
    Number(i64),
    Flag(bool),
    Table(&'a dyn Headers),
    /// A null, or a type that no convention reads.
    Other,
}

impl<'a> HeaderValue<'a> {
    pub fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::Text(text) => Some(text.as_bytes()),
            Self::Bytes(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn text(self) -> Option<&'a str> {
        match self {
            Self::Text(text) => Some(text),
            other => std::str::from_utf8(other.bytes()?).ok(),
        }
    }

    pub fn number(self) -> Option<i64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    pub fn table(self) -> Option<&'a dyn Headers> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }
}

/// The hash of each form in which an id may come back in a reply.
pub type IdHashes = SmallVec<[u64; 4]>;

/// A message id or a correlation id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ViewedId {
    /// The id as its sender would recognise it.
    pub shown: Option<Name>,
    pub hashes: IdHashes,
}

impl ViewedId {
    /// An id in a protocol that returns ids byte for byte. Ids join only within one `scope`.
    pub fn of_bytes(scope: u64, id: &[u8]) -> Self {
        let shown = Some(shortened_id(&show_binary(id)));
        Self { shown, hashes: smallvec::smallvec![hash(scope, id)] }
    }
}

/// The broker that a message passes through. A convention may apply to only some brokers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Broker {
    Artemis,
    RabbitMq,
    Kafka,
}

impl Broker {
    /// Whether messages have their own fields for a correlation id and a reply address. If not,
    /// frameworks carry these in headers.
    pub fn has_call_fields(self) -> bool {
        self != Self::Kafka
    }
}

/// One message. The defaults suit a protocol that has nothing but headers.
pub trait MessageView {
    const BROKER: Broker;

    fn headers(&self) -> &dyn Headers;

    /// Called only for a request. `has_correlation_id` says whether the request has another id too.
    fn message_id(&self, _has_correlation_id: bool) -> ViewedId {
        ViewedId::default()
    }

    fn correlation_id(&self) -> ViewedId {
        ViewedId::default()
    }

    /// The hash of a broker's own message id that the correlation id was built from, if it was.
    fn echoed_broker_id(&self) -> Option<u64> {
        None
    }

    /// The message id, with the hashes under which a reply may quote it.
    fn own_id_as_quoted(&self) -> ViewedId {
        self.message_id(true)
    }

    /// An id that was taken from a body, or from a part of a header.
    fn id_of_bytes(id: &[u8]) -> ViewedId {
        ViewedId::of_bytes(0, id)
    }

    /// The id in a header, hashed within `scope`.
    fn id_in_header(&self, name: &str, scope: u64) -> Option<ViewedId> {
        let id: Cow<[u8]> = match self.headers().get(name)? {
            HeaderValue::Number(number) => number.to_string().into_bytes().into(),
            value => value.bytes()?.into(),
        };
        (!id.is_empty()).then(|| ViewedId::of_bytes(scope, &id))
    }

    /// Whether some responders see the message under an id that the agent cannot know.
    fn has_hidden_id(&self) -> bool {
        false
    }

    fn reply_to(&self) -> Option<ReplyTo> {
        None
    }

    /// The reply address that a header or a body gives as `name`, if that is a valid one.
    fn reply_address(&self, name: &[u8]) -> Option<ReplyTo> {
        let address = std::str::from_utf8(name).ok()?.into();
        Some(ReplyTo { kind: ReplyKind::Queue, address })
    }

    /// Where a message that has an id and names no reply address is answered.
    fn implied_reply_to(&self) -> Option<ReplyTo> {
        None
    }

    /// One of the protocol's own properties: `type`, `content_type`, `content_encoding`, `app_id`
    /// or `priority`. For JMS, `type` is the kind of message, such as `text` or `object`.
    fn property(&self, _name: &str) -> Option<HeaderValue<'_>> {
        None
    }

    fn routing_key(&self) -> Option<&str> {
        None
    }

    /// The whole payload. Returns `None` if the source does not have all of it.
    fn body(&self) -> Option<&[u8]> {
        None
    }

    fn time_to_live(&self) -> Option<TimeDelta> {
        None
    }
}

/// JSON stands in for a message's headers in tests.
#[cfg(test)]
mod tests {
    use serde_json::Value as Json;

    use super::*;

    fn value(json: &Json) -> HeaderValue<'_> {
        match json {
            Json::String(text) => HeaderValue::Text(text),
            Json::Bool(flag) => HeaderValue::Flag(*flag),
            Json::Object(_) => HeaderValue::Table(json),
            _ => json.as_i64().map_or(HeaderValue::Other, HeaderValue::Number),
        }
    }

    impl Headers for Json {
        fn get(&self, name: &str) -> Option<HeaderValue<'_>> {
            self.as_object()?.get(name).map(value)
        }

        fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a str, HeaderValue<'a>)) {
            for (name, json) in self.as_object().into_iter().flatten() {
                visit(name, value(json));
            }
        }

        fn items(&self, name: &str) -> Vec<HeaderValue<'_>> {
            self[name].as_array().into_iter().flatten().map(value).collect()
        }
    }
}
