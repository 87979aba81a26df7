//! Reads [`Fields`] from an OpenWire message, as the broker's conversion to Core would show them.

use super::content::Content;
use super::reply_to::reply_to;
use super::{Fields, bare_address};
use crate::brokers::artemis::ids::Id;
use crate::model::Name;
use crate::model::conventions::Interpreter;
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::protocols::core::wire::from_modified_utf8;
use crate::protocols::openwire::message::{self, Destination, Value};

impl Fields {
    pub fn from_openwire(
        message: &message::Fields,
        properties: &[u8],
        body: &[u8],
        interpreter: &Interpreter,
    ) -> Self {
        let id =
            |text: &Option<Name>| text.as_deref().filter(|it| !it.is_empty()).map(Id::from_text);
        let mut fields = Self {
            timestamp: message.timestamp,
            expiration: message.expiration,
            // The broker makes up an id for a message that came by another protocol.
            native_id: id(&message.message_id).filter(|id| id.broker_id_hash().is_none()),
            correlation_id: id(&message.correlation_id),
            reply_to: message.reply_to.as_ref().and_then(reply_address),
            content: Content::of_openwire(message, body, interpreter),
            ..Self::default()
        };
        for (key, value) in message::properties(properties) {
            let Ok(key) = std::str::from_utf8(key) else { continue };
            match (key, value) {
                ("_AMQ_ORIG_ADDRESS", Value::Text(text)) => {
                    fields.origin.address = Some(bare_address(from_modified_utf8(text).into()));
                }
                ("_AMQ_ORIG_MESSAGE_ID", Value::Integer(id)) => fields.origin.broker_id = Some(id),
                _ => fields.add_application_property(key, interpreter, || header_of(value)),
            }
        }
        fields
    }
}

fn reply_address(destination: &Destination) -> Option<ReplyTo> {
    let kind = match destination {
        Destination { is_temporary: true, .. } => ReplyKind::Temporary,
        Destination { is_topic: true, .. } => ReplyKind::Topic,
        _ => ReplyKind::Queue,
    };
    let named = reply_to(&destination.name)?;
    Some(ReplyTo { kind: kind.max(named.kind), ..named })
}

fn header_of(value: Value) -> Option<Id> {
    Some(Id::from_text(&match value {
        Value::Null => return None,
        Value::Bytes(bytes) => return Some(Id::Binary(bytes.to_vec())),
        Value::Text(text) => from_modified_utf8(text),
        Value::Boolean(flag) => flag.to_string(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
    }))
}
