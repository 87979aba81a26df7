//! Reads [`Fields`] from an AMQP message, as the broker's conversion to Core would show them.

use super::content::Content;
use super::reply_to::reply_to;
use super::{FAILURE_CAUSE, Fields, Interpreter, OPENWIRE_ID, bare_address, openwire_id};
use crate::brokers::artemis::ids::Id;
use crate::model::{Name, Timestamp};
use crate::protocols::amqp10::message::{ANNOTATIONS, APPLICATION_PROPERTIES, Field, Message};
use crate::protocols::amqp10::value::Value;

impl Fields {
    /// Reads an AMQP message's headers. AMQP does not carry the broker's own id, so that is left 0.
    /// A time to live counts from `seen_at`.
    pub fn from_amqp(message: &Message, interpreter: &Interpreter, seen_at: Timestamp) -> Self {
        let number = |field| message.field(field).and_then(Value::integer);
        let from_now = |millis: i64| (seen_at.0 / 1_000).saturating_add(millis);
        let time_to_live = number(Field::TIME_TO_LIVE).filter(|millis| *millis > 0);
        let user = message.field(Field::USER_ID).and_then(Value::binary);
        let mut fields = Self {
            is_amqp: true,
            timestamp: number(Field::CREATION_TIME).unwrap_or(0),
            expiration: number(Field::EXPIRY_TIME).or(time_to_live.map(from_now)).unwrap_or(0),
            native_id: message.field(Field::MESSAGE_ID).and_then(Id::from_amqp_message_id),
            correlation_id: message.field(Field::CORRELATION_ID).and_then(Id::from_amqp),
            reply_to: message.field(Field::REPLY_TO).and_then(Value::text).and_then(reply_to),
            content: Content::of_amqp(message, interpreter),
            user: user.and_then(|user| std::str::from_utf8(user).ok()).map(Name::from),
            ..Self::default()
        };

        for (key, value) in message.entries(ANNOTATIONS) {
            let name = || value.text().map(Name::from);
            match (key, value.integer()) {
                ("x-opt-ORIG-ADDRESS", _) => fields.origin.address = name().map(bare_address),
                ("x-opt-ORIG-QUEUE", _) => fields.origin.queue = name(),
                ("x-opt-ORIG-MESSAGE-ID", id) => fields.origin.broker_id = id,
                ("x-opt-ACTUAL-EXPIRY", at) => fields.origin.expired_at = at,
                ("x-opt-ingress-time", at) => fields.ingress_at = at,
                ("x-opt-delivery-time", Some(at)) => fields.scheduled_for = at,
                ("x-opt-jms-reply-to", kind) => fields.set_reply_kind(kind),
                _ => {}
            }
        }

        for (key, value) in message.entries(APPLICATION_PROPERTIES) {
            if key == FAILURE_CAUSE {
                fields.origin.failure = value.text().map(Name::from);
            } else if key == OPENWIRE_ID {
                fields.native_id = header_of(value).and_then(openwire_id);
            }
            fields.add_application_property(key, interpreter, || header_of(value));
        }
        fields
    }
}

fn header_of(value: Value) -> Option<Id> {
    if let Some(text) = value.text() {
        return Some(Id::from_text(text));
    }
    if let Some(bytes) = value.binary() {
        return Some(Id::Binary(bytes.to_vec()));
    }
    let number = value.integer().map(|number| number.to_string());
    let fraction = value.float().map(|number| number.to_string());
    let flag = value.boolean().map(|flag| flag.to_string());
    let uuid = value.uuid().map(|uuid| uuid.to_string());
    number.or(fraction).or(flag).or(uuid).as_deref().map(Id::from_text)
}
