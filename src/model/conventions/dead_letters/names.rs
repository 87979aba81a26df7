//! Checks the names that a dead letter's headers give, since a replay sends to them.

use crate::model::Name;

/// The longest queue name or routing key, in bytes.
const LONGEST_NAME: usize = 255;
const LONGEST_TOPIC: usize = 249;

pub fn routing_key(text: Option<&str>) -> Option<Name> {
    text.filter(|text| text.len() <= LONGEST_NAME).map(Name::from)
}

pub fn queue_name(text: Option<&str>) -> Option<Name> {
    routing_key(text).filter(|name| !name.is_empty())
}

/// Kafka's own topics are left out, as no application's message belongs there.
pub fn topic_name(bytes: &[u8]) -> Option<&str> {
    let is_legal = (1..=LONGEST_TOPIC).contains(&bytes.len())
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    let name = std::str::from_utf8(bytes).ok().filter(|_| is_legal)?;
    let is_own = ["__consumer_offsets", "__transaction_state", "__share_group_state", ".", ".."];
    (!is_own.contains(&name)).then_some(name)
}
