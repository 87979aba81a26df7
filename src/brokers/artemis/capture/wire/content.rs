//! Reads a message of any of the three protocols into [`Fields`].

use bytes::Bytes;

use crate::brokers::artemis::ids::{self, Id};
use crate::brokers::artemis::view::Fields;
use crate::model::conventions::Interpreter;
use crate::model::ids::{hash, mix};
use crate::model::{Name, Timestamp};
use crate::protocols::amqp10::message::{self as amqp10, Field};
use crate::protocols::amqp10::value::Value;
use crate::protocols::core::message::{self as core, Headers};
use crate::protocols::traffic::action::{Format, Message};

/// The kinds of Core message in which a bridge wraps an AMQP message.
const WRAPPERS: [i8; 2] = [7, 8];

pub struct Content {
    pub fields: Fields,
    /// The address that the message itself names.
    pub address: Option<Name>,
    /// The message id as the client on this connection sees it. The broker makes one up where the
    /// protocols of the sender and the consumer differ.
    pub shown_id: Option<Id>,
    /// The headers are out of reach, inside a bridge's wrapper.
    pub is_wrapped: bool,
}

impl Content {
    pub fn read(message: &Message, interpreter: &Interpreter, at: Timestamp) -> Option<Self> {
        let mut content = match &message.format {
            Format::Core => {
                let headers = Headers::read(&message.headers).ok()?;
                let envelope = Bytes::copy_from_slice(&message.headers);
                let body = (message.omitted == 0 || !message.body.is_empty())
                    .then(|| Bytes::copy_from_slice(&message.body));
                let fields = Fields::from_message(
                    &core::Message { envelope, body, delivery_count: 0 },
                    interpreter,
                )
                .ok()?;
                Self {
                    address: headers.address.map(|address| address.with(|text| Name::from(text))),
                    shown_id: headers.user_id.filter(|_| fields.is_amqp()).map(ids::jms_message_id),
                    is_wrapped: WRAPPERS.contains(&headers.kind),
                    fields,
                }
            }
            Format::Amqp10 => {
                let sections = amqp10::Message::read(&message.headers);
                Self {
                    fields: Fields::from_amqp(&sections, interpreter, at),
                    address: sections.field(Field::TO).and_then(Value::text).map(Name::from),
                    shown_id: sections.field(Field::MESSAGE_ID).and_then(Id::from_amqp),
                    is_wrapped: false,
                }
            }
            Format::OpenWire(own) => Self {
                fields: Fields::from_openwire(own, &message.headers, &message.body, interpreter),
                address: own.destination.as_ref().map(|destination| destination.name.clone()),
                shown_id: own.message_id.as_deref().map(Id::from_text),
                is_wrapped: false,
            },
            Format::Amqp091 { .. } => return None,
        };
        if message.omitted > 0 {
            content.fields.content.note_cut();
        }
        Some(content)
    }

    /// The hash of the sender's id, if that is unique and the consumer's protocol has kept it.
    pub fn identity(&self) -> Option<u64> {
        self.fields.own_id()?.identity()
    }

    /// What a message keeps in every protocol, besides its correlation id. Messages that have the
    /// same are delivered in the order in which they were sent.
    pub fn likeness(&self) -> u64 {
        hash(
            self.fields.timestamp as u64,
            self.fields.reply_address().map_or(&[], |it| it.as_bytes()),
        )
    }

    /// `None` for a binary id, which the broker rewrites for some consumers.
    pub fn correlation(&self) -> Option<u64> {
        match self.fields.correlation_id() {
            Some(Id::Binary(_)) => None,
            id => Some(id.and_then(|id| id.hashes().first().copied()).unwrap_or(0)),
        }
    }

    pub fn fingerprint(&self) -> u64 {
        mix(self.likeness(), self.correlation().unwrap_or(0))
    }
}

/// The [`Content::identity`] of a Core message that a Core client sent, from its headers alone.
pub fn core_identity(message: &Message) -> Option<u64> {
    let headers =
        Headers::read(&message.headers).ok().filter(|_| message.format == Format::Core)?;
    ids::jms_message_id(headers.user_id?).identity()
}
