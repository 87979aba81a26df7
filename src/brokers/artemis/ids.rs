//! Message and correlation ids, normalised so that Core, AMQP, OpenWire and STOMP forms match.
//!
//! The broker rewrites an id for each protocol, and a responder echoes the form that it saw. So an
//! id has one hash for each form in which it may come back, and two ids join if they share a hash.
//! All forms of one id must join, and distinct ids must not.

use crate::model::Name;
use crate::model::conventions::IdHashes;
use crate::model::ids::{hash, is_uuid};
use crate::model::text::{LONGEST_SHOWN_ID, shortened_id, show_binary};
use crate::protocols::amqp10::value::Value;

/// Each kind of id is hashed in a scope of its own, so that equal bytes of two kinds differ.
#[derive(Clone, Copy)]
enum Scope {
    Text,
    /// The text after an `ID:` prefix.
    Prefixed,
    Binary,
    BrokerId,
}

fn scoped(scope: Scope, bytes: &[u8]) -> u64 {
    hash(scope as u64, bytes)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Id {
    Text(Name),
    Binary(Vec<u8>),
    /// An AMQP id from a management listing, which does not say of what type it is.
    Untyped(Name),
}

impl Id {
    /// Reads an id as a Core consumer sees it.
    pub fn from_text(text: &str) -> Self {
        let binary =
            text.strip_prefix("ID:AMQP_BINARY:").and_then(|digits| const_hex::decode(digits).ok());
        binary.map_or_else(|| Self::Text(text.into()), Self::Binary)
    }

    /// Reads an AMQP correlation id, in the form that the broker gives it for a Core consumer.
    pub fn from_amqp(id: Value) -> Option<Self> {
        if let Some(bytes) = id.binary() {
            return (!bytes.is_empty()).then(|| Self::Binary(bytes.to_vec()));
        }
        let is_marked = |text: &str| {
            let kinds = ["UUID:", "ULONG:", "BINARY:", "STRING:", "NO_PREFIX:"];
            let rest = text.strip_prefix("ID:AMQP_");
            rest.is_some_and(|rest| kinds.iter().any(|kind| rest.starts_with(kind)))
        };
        Some(Self::Text(match (id.text(), id.uuid()) {
            (Some(""), _) => return None,
            (Some(text), _) if is_marked(text) => format!("ID:AMQP_STRING:{text}").into(),
            (Some(text), _) => text.into(),
            (_, Some(uuid)) => format!("ID:AMQP_UUID:{uuid}").into(),
            _ => format!("ID:AMQP_ULONG:{}", id.unsigned()?).into(),
        }))
    }

    /// Like [`Self::from_amqp`], for a message id. Over Core its text always starts with `ID:`.
    pub fn from_amqp_message_id(id: Value) -> Option<Self> {
        Some(match Self::from_amqp(id)? {
            Self::Text(text) if !text.starts_with("ID:") => {
                Self::Text(format!("ID:AMQP_NO_PREFIX:{text}").into())
            }
            id => id,
        })
    }

    /// Reads an AMQP id as Java prints it, which writes a binary's unprintable bytes as `\xNN`.
    pub fn from_listing(text: &str) -> Self {
        let mut pieces = text.split("\\x");
        let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
        for piece in pieces {
            let Some(byte) = piece.get(..2).and_then(|digits| const_hex::decode(digits).ok())
            else {
                return Self::Untyped(text.into());
            };
            bytes.extend(byte.iter().chain(&piece.as_bytes()[2..]));
        }
        if bytes == text.as_bytes() { Self::Untyped(text.into()) } else { Self::Binary(bytes) }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) | Self::Untyped(text) => text.is_empty(),
            Self::Binary(bytes) => bytes.is_empty(),
        }
    }

    /// The hashes of every form in which this id may come back.
    pub fn hashes(&self) -> IdHashes {
        let mut hashes = IdHashes::new();
        match self {
            Self::Text(text) => hashes.push(match text.strip_prefix("ID:AMQP_UUID:") {
                Some(uuid) => scoped(Scope::Prefixed, uuid.as_bytes()),
                None => text_hash(without_string_prefix(text)),
            }),
            Self::Binary(bytes) => {
                hashes.push(scoped(Scope::Binary, bytes));
                hashes.extend(std::str::from_utf8(bytes).ok().map(text_hash));
            }
            Self::Untyped(text) => {
                hashes.push(text_hash(text));
                if is_uuid(text) {
                    hashes.push(scoped(Scope::Prefixed, text.as_bytes()));
                } else if text.parse::<u64>().is_ok() {
                    hashes.push(text_hash(&format!("ID:AMQP_ULONG:{text}")));
                }
            }
        }
        hashes
    }

    /// The id as its sender would recognise it.
    pub fn shown(&self) -> Name {
        match self {
            Self::Text(text) if text.len() <= LONGEST_SHOWN_ID && !text.starts_with("ID:AMQP_") => {
                text.clone()
            }
            Self::Text(text) => shortened_id(without_string_prefix(text)),
            Self::Untyped(text) => shortened_id(text),
            Self::Binary(bytes) => shortened_id(&show_binary(bytes)),
        }
    }

    /// A hash of a message id that is the same in every view of the message. Returns `None` unless
    /// the id is of a kind that no two messages share: AMQP senders may number theirs from 1.
    pub fn identity(&self) -> Option<u64> {
        let bare = match self {
            Self::Text(text) => {
                text.strip_prefix("ID:AMQP_UUID:").unwrap_or(without_string_prefix(text))
            }
            Self::Untyped(text) => text,
            Self::Binary(bytes) => std::str::from_utf8(bytes).ok()?,
        };
        let is_generated =
            bare.starts_with("ID:") && bare.len() >= 20 && !bare.starts_with("ID:AMQP_");
        (is_generated || is_uuid(bare)).then(|| text_hash(bare))
    }

    /// The id as an AMQP uuid, if it is one, or is untyped and looks like one.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        let text = match self {
            Self::Text(text) => text.strip_prefix("ID:AMQP_UUID:")?,
            Self::Untyped(text) => text,
            Self::Binary(_) => return None,
        };
        uuid::Uuid::try_parse(text).ok().filter(|_| is_uuid(text)).map(uuid::Uuid::into_bytes)
    }

    /// If this is the id that a STOMP or OpenWire consumer is shown for a foreign message, the hash
    /// of the broker's own id that it is built from.
    pub fn broker_id_hash(&self) -> Option<u64> {
        let (Self::Text(text) | Self::Untyped(text)) = self else { return None };
        let digits_from = text.bytes().rposition(|byte| !byte.is_ascii_digit())? + 1;
        let (before, digits) = text.split_at_checked(digits_from)?;
        let is_stomp =
            before.strip_suffix(',').is_some_and(|consumer| consumer.parse::<u64>().is_ok());
        let is_openwire =
            before.ends_with(':') && before.starts_with("ID:") && before.contains(":-1:-1:");
        (is_stomp || is_openwire).then(|| digits.parse().ok().map(broker_id_hash))?
    }
}

/// Hashes the broker's own id, modulo the largest `int` because OpenWire shows it so.
pub fn broker_id_hash(id: i64) -> u64 {
    scoped(Scope::BrokerId, &(id % i64::from(i32::MAX)).to_le_bytes())
}

fn text_hash(text: &str) -> u64 {
    match text.strip_prefix("ID:") {
        Some(rest) => scoped(Scope::Prefixed, rest.as_bytes()),
        None => scoped(Scope::Text, text.as_bytes()),
    }
}

fn without_string_prefix(text: &str) -> &str {
    text.strip_prefix("ID:AMQP_NO_PREFIX:").or(text.strip_prefix("ID:AMQP_STRING:")).unwrap_or(text)
}

/// The `JMSMessageID` of a Core message. Java overwrites the UUID's version and variant when it
/// shows one, though the wire keeps them.
pub fn jms_message_id(mut user_id: [u8; 16]) -> Id {
    user_id[6] = user_id[6] & 0x0f | 0x10;
    user_id[8] = user_id[8] & 0x3f | 0x80;
    let mut text = [0; 39];
    text[..3].copy_from_slice(b"ID:");
    uuid::Uuid::from_bytes(user_id).hyphenated().encode_lower(&mut text[3..]);
    Id::Text(std::str::from_utf8(&text).unwrap_or_default().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "5f0c9d2e-7b1a-4c3d-9e8f-0a1b2c3d4e5f";

    fn joins(left: &Id, right: &Id) -> bool {
        left.hashes().iter().any(|hash| right.hashes().contains(hash))
    }

    fn text(text: &str) -> Id {
        Id::from_text(text)
    }

    #[test]
    fn the_forms_of_one_id_join() {
        let pairs = [
            (text("ID:AMQP_NO_PREFIX:order-7"), text("order-7")),
            (text(&format!("ID:AMQP_UUID:{UUID}")), text(&format!("ID:{UUID}"))),
            (text(&format!("ID:AMQP_UUID:{UUID}")), Id::from_listing(UUID)),
            (text("ID:AMQP_ULONG:42"), Id::from_listing("42")),
            (text("ID:AMQP_BINARY:00FF41"), Id::Binary(vec![0, 0xff, b'A'])),
            (Id::from_listing("\\x00\\xffA"), Id::Binary(vec![0, 0xff, b'A'])),
            (Id::Binary(b"order-7".to_vec()), text("order-7")),
        ];
        for (left, right) in pairs {
            assert!(joins(&left, &right), "{left:?} {right:?}");
        }
    }

    #[test]
    fn distinct_ids_never_join() {
        let distinct = [
            text("42"),
            text("ID:42"),
            text("ID:AMQP_ULONG:42"),
            text(UUID),
            text(&UUID.to_uppercase()),
            text(&format!("ID:AMQP_UUID:{UUID}")),
            text(&format!("ID:AMQP_STRING:ID:AMQP_UUID:{UUID}")),
            Id::Binary(vec![0x42]),
            text(&"x".repeat(300)),
            text(&"x".repeat(301)),
        ];
        for (n, left) in distinct.iter().enumerate() {
            for right in &distinct[n + 1..] {
                assert!(!joins(left, right), "{left:?} {right:?}");
            }
        }
    }

    #[test]
    fn a_message_has_one_identity_in_every_view_unless_its_id_may_repeat() {
        let qpid = format!("ID:{UUID}:1:1:1-7");
        for (native, listed) in [
            (format!("ID:AMQP_UUID:{UUID}"), UUID),
            (format!("ID:AMQP_NO_PREFIX:{UUID}"), UUID),
            (qpid.clone(), &qpid),
        ] {
            assert!(text(&native).identity().is_some());
            assert_eq!(text(&native).identity(), Id::from_listing(listed).identity());
        }
        for repeatable in ["ID:AMQP_NO_PREFIX:1", "ID:AMQP_ULONG:123456789012345", "ID:7"] {
            assert_eq!(text(repeatable).identity(), None);
        }
    }

    #[test]
    fn a_core_id_is_shown_as_java_shows_it() {
        assert_eq!(&*jms_message_id([0xff; 16]).shown(), "ID:ffffffff-ffff-1fff-bfff-ffffffffffff");
    }

    #[test]
    fn foreign_consumers_echo_the_brokers_own_id() {
        let id = i64::from(i32::MAX) + 12;
        for echoed in [format!("7,{id}"), format!("ID:{UUID}:-1:-1:0:12")] {
            assert_eq!(text(&echoed).broker_id_hash(), Some(broker_id_hash(id)), "{echoed}");
        }
        assert_eq!(text("order,12").broker_id_hash(), None);
    }
}
