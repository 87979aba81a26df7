//! Checks the names that a dead letter's headers give, since a replay sends to them.

use crate::model::Name;
use crate::model::conventions::HeaderValue;
use crate::model::escaping::{LONGEST, escape};

const LONGEST_TOPIC: usize = 249;

/// A key may be any bytes, so it is escaped as the key of a delivery is.
pub fn routing_key(value: Option<HeaderValue>) -> Option<Name> {
    value?.bytes().filter(|bytes| bytes.len() <= LONGEST).map(|bytes| escape(bytes).into())
}

pub fn queue_name(text: Option<&str>) -> Option<Name> {
    text.filter(|name| (1..=LONGEST).contains(&name.len())).map(Name::from)
}

/// Kafka's own topics are left out, as no application's message belongs there.
pub fn topic_name(bytes: &[u8]) -> Option<&str> {
    let is_legal = (1..=LONGEST_TOPIC).contains(&bytes.len())
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    let name = std::str::from_utf8(bytes).ok().filter(|_| is_legal)?;
    let is_own = ["__consumer_offsets", "__transaction_state", "__share_group_state", ".", ".."];
    (!is_own.contains(&name)).then_some(name)
}
