//! A message's identity: a hash that stays the same wherever the broker moves the message, and
//! whatever id the broker gives it.
//!
//! The identity comes from the sender's id, if that id is of a kind that no two messages share. For
//! any other message, the upper half comes from the timestamp, and the lower half from the
//! contents.
//!
//! Contents hash differently in a listing and over Core, so each kind of message takes its content
//! hash from one view only. The lower half is zero for a Core message in a listing, and for the
//! AMQP messages of JMS clients, which scans read both ways. Compare identities with [`is_same`].

use crate::brokers::artemis::conversion::Conversion;
use crate::brokers::artemis::rows::Row;
use crate::brokers::artemis::view::Fields;
use crate::model::conventions::Interpreter;
use crate::model::ids::{hash, mix};
use crate::protocols::core::message::{Message, Value};

const CONTENTS: u64 = 0xffff_ffff;
/// The longest body that is hashed. A scan for headers does not receive a longer one.
const LONGEST_BODY: usize = 32 << 10;
/// Prefixes of the properties that the broker and its clients add or change in transit.
const CHANGING_PROPERTIES: [&str; 5] = ["_AMQ", "__", "JMSX", "x-opt-", "dlqDeliveryFailureCause"];

pub fn of(fields: &Fields) -> u64 {
    fields.own_id().and_then(|id| id.identity()).unwrap_or_else(|| {
        let contents = fields.content_hash.map_or(0, |hash| (hash & CONTENTS).max(1));
        mix(1, fields.timestamp.cast_unsigned()) & !CONTENTS | contents
    })
}

/// Whether these may be the identities of one message.
pub fn is_same(left: u64, right: u64) -> bool {
    let lacks_contents = left & CONTENTS == 0 || right & CONTENTS == 0;
    left == right || (lacks_contents && left & !CONTENTS == right & !CONTENTS)
}

fn needs_contents(fields: &Fields) -> bool {
    fields.own_id().and_then(|id| id.identity()).is_none()
}

/// Prepares the fields of a message that Core has delivered for [`of`].
pub fn with_contents(mut fields: Fields, message: &Message) -> Fields {
    if !fields.is_amqp() && needs_contents(&fields) {
        fields.content_hash = content_hash(message);
    }
    fields
}

/// The fields of a listed message, prepared for [`of`].
pub fn fields_of(row: &Row) -> Fields {
    let mut fields = row.fields(&Interpreter::default());
    if row.is_amqp() && !Conversion::Jms.covers(row.jms_type()) && needs_contents(&fields) {
        let is_senders = |name: &str| {
            name.starts_with("applicationProperties.") || name == "properties.correlationId"
        };
        let properties = row.properties().filter(|(name, ..)| is_senders(name));
        let sum = properties.fold(0u64, |sum, (name, _, value)| {
            sum.wrapping_add(hash(hash(0, name.as_bytes()), stable(&value.to_string())))
        });
        let texts = [row.text("userID"), row.text("text")];
        fields.content_hash = Some(texts.iter().fold(sum, |all, text| hash(all, stable(text))));
    }
    fields
}

/// Java prints an array as `[I@1b6d3586`, with a number that changes each time.
fn stable(text: &str) -> &[u8] {
    text.split('@').next().unwrap_or_default().as_bytes()
}

/// A hash of what the sender wrote: the application's properties, in any order, and a small body.
fn content_hash(message: &Message) -> Option<u64> {
    let mut sum = 0u64;
    let mut is_large = false;
    for property in message.headers().ok()?.properties {
        let (key, value) = property.ok()?;
        is_large |= key.is("_AMQ_LARGE_SIZE");
        if CHANGING_PROPERTIES.iter().any(|prefix| key.starts_with(prefix)) {
            continue;
        }
        let scope = key.with(|key| hash(0, key.as_bytes()));
        sum = sum.wrapping_add(match value {
            Value::Null => scope,
            Value::Boolean(flag) => mix(scope, flag.into()),
            Value::Integer(number) => mix(scope, number.cast_unsigned()),
            Value::Float(number) => mix(scope, number.to_bits()),
            Value::Bytes(bytes) => hash(scope, bytes),
            Value::Text(text) => text.with(|text| hash(scope, text.as_bytes())),
        });
    }
    let body = message.body.as_deref().filter(|body| !is_large && body.len() <= LONGEST_BODY);
    Some(hash(sum, body.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocols::core::message::{BODY_OFFSET, encode_text};

    /// The identity of a message that has no id and no timestamp.
    fn identity(body: &str, properties: &[(&str, &str)]) -> u64 {
        let encoded = bytes::Bytes::from(encode_text("orders", body, properties));
        let body_end = 4 + usize::from(encoded[3]) - BODY_OFFSET;
        let body = Some(encoded.slice(4..body_end));
        let message = Message { envelope: encoded.slice(body_end..), body, delivery_count: 0 };
        let fields = Fields::from_message(&message, &Interpreter::default()).unwrap();
        of(&with_contents(fields, &message))
    }

    #[test]
    fn a_message_with_no_id_is_known_by_what_its_sender_wrote() {
        let first = identity("one", &[("a", "1"), ("b", "2")]);
        assert_eq!(first, identity("one", &[("b", "2"), ("_AMQ_ORIG_QUEUE", "DLQ"), ("a", "1")]));
        assert!(!is_same(first, identity("two", &[("a", "1"), ("b", "2")])));
        assert!(!is_same(first, identity("one", &[("a", "2"), ("b", "1")])));
    }

    #[test]
    fn in_a_listing_it_is_known_by_its_timestamp_alone() {
        let mut listed = Fields::with_id(7);
        assert!(is_same(of(&listed), identity("one", &[])));
        listed.timestamp = 1;
        assert!(!is_same(of(&listed), identity("one", &[])));
    }
}
