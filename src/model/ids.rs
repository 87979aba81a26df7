//! Ids. Each is a hash of explicit bytes, so every agent and release computes the same value.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Hashes `bytes` within `scope`: equal bytes in different scopes give different results.
pub fn hash(scope: u64, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, scope)
}

pub fn mix(scope: u64, value: u64) -> u64 {
    let both = (u128::from(scope) << 64) | u128::from(value);
    hash(0, &both.to_le_bytes())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FlowId(pub u64);

impl FlowId {
    /// `identity` stands for the message's id and attempt: see [`super::MessageEvent::identity`].
    pub fn new(broker: &str, address: &str, identity: u64) -> Self {
        Self(mix(hash(hash(0, broker.as_bytes()), address.as_bytes()), identity))
    }

    /// The flow's own trace, used when the caller's cannot be joined.
    pub fn trace_id(self) -> [u8; 16] {
        ((u128::from(mix(1, self.0) | 1) << 64) | u128::from(mix(2, self.0))).to_be_bytes()
    }

    /// The id of this flow's span number `ordinal`; never all zero.
    pub fn span_id(self, ordinal: u64) -> [u8; 8] {
        mix(ordinal.wrapping_add(3), self.0).max(1).to_be_bytes()
    }
}

impl fmt::Display for FlowId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl FromStr for FlowId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = const_hex::decode_to_array(text.trim())
            .map_err(|_| format!("{text:?} is not a flow id: it has 16 hexadecimal digits"))?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

/// One stored copy of a message, as the broker itself names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BrokerMessageKey(pub u64);

pub fn is_uuid(text: &str) -> bool {
    text.len() == 36 && uuid::Uuid::try_parse(text).is_ok()
}

/// Whether a name is one word of a form that Artemis's clients give to temporary queues.
pub fn is_generated_name(name: &str) -> bool {
    let has_uuid_form = name.len() == 36
        && name.is_ascii()
        && [8, 13, 18, 23].iter().all(|at| name.as_bytes()[*at] == b'-');
    (has_uuid_form || name.starts_with("ID:")) && !name.contains('.')
}

/// SplitMix64's finaliser. Every release must compute the same, or members would disagree.
pub fn score(rank: u64, subject: u64) -> u64 {
    let mut mixed = rank.wrapping_add(subject.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_id_reads_back_and_a_bad_one_says_why() {
        let id = FlowId::new("main", "orders", 7);
        assert_eq!(id.to_string().to_uppercase().parse(), Ok(id));
        assert!("12é4567890abcde".parse::<FlowId>().unwrap_err().contains("16 hexadecimal"));
    }

    #[test]
    fn the_parts_of_a_flow_id_do_not_run_together() {
        assert_ne!(FlowId::new("ab", "c", 1), FlowId::new("a", "bc", 1));
        assert_ne!(FlowId::new("a", "b", 1), FlowId::new("a", "b", 2));
    }
}
