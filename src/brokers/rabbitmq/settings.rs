//! A queue's effective settings, from its arguments and the policies that apply to it.

use crate::model::Name;

/// Where a queue sends its dead letters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetterRoute {
    pub exchange: Name,
    /// If set, this key replaces the message's own routing keys.
    pub routing_key: Option<Name>,
}

/// A queue's effective settings. If it is not certain which policy is in force, these are the
/// strictest that may apply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// In milliseconds.
    pub message_ttl: Option<u64>,
    pub expires: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    /// At its length limit the queue refuses a new message, and drops or dead-letters none.
    pub rejects_publish: bool,
    pub dead_letter: Option<DeadLetterRoute>,
    /// How many times a message may be requeued before it is discarded.
    pub delivery_limit: Option<u64>,
    /// A requeued message is hidden for a time.
    pub delays_returns: bool,
}

impl Settings {
    pub fn has_length_limit(&self) -> bool {
        self.max_length.or(self.max_bytes).is_some()
    }

    /// Whether the queue can lose a message that nobody touches.
    pub fn can_discard(&self) -> bool {
        self.has_length_limit() || self.message_ttl.or(self.expires).is_some()
    }

    pub(super) fn strictest(self, other: Self) -> Self {
        let lowest = |one: Option<u64>, other: Option<u64>| one.into_iter().chain(other).min();
        Self {
            message_ttl: lowest(self.message_ttl, other.message_ttl),
            expires: lowest(self.expires, other.expires),
            max_length: lowest(self.max_length, other.max_length),
            max_bytes: lowest(self.max_bytes, other.max_bytes),
            rejects_publish: self.rejects_publish && other.rejects_publish,
            dead_letter: self.dead_letter.or(other.dead_letter),
            delivery_limit: lowest(self.delivery_limit, other.delivery_limit),
            delays_returns: self.delays_returns || other.delays_returns,
        }
    }
}
