//! What a framework's convention says about a request or a reply, beyond its ids.

use serde::{Deserialize, Serialize};

use super::flow::ReplyTo;
use super::{Name, Timestamp};

/// What a message can be in a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// A request if it names a reply address, and possibly a reply.
    #[default]
    Any,
    /// A request and no reply, even if it is sent to its own reply address.
    Request,
    /// Neither: the message wants no reply, whatever reply address it names.
    OneWay,
}

/// Whether every request of a convention is meant to be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReplyIs {
    /// Silence is a failure even on a route that has never shown a reply.
    Required,
    /// Commands look like requests, so silence is a failure only for an operation that has been
    /// seen answered.
    Optional,
}

/// Stored as JSON with its request, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestDetails {
    pub convention: Name,
    pub operation: Option<Name>,
    pub requester: Option<Name>,
    pub responder: Option<Name>,
    /// Where errors are sent, if that is not the reply address.
    pub fault_to: Option<ReplyTo>,
    /// The only partition of the reply topic that the caller reads.
    pub reply_partition: Option<i32>,
    /// The responder is not to start before this time.
    pub due: Option<Timestamp>,
    /// 0 for the first attempt. `None` if the convention has no retries that keep the id.
    pub attempt: Option<u32>,
    pub reply_is: Option<ReplyIs>,
    /// The caller may collect its reply much later, or never.
    pub reply_may_wait: bool,
    /// The outcome of a reply that has no [`Reading`] by this convention.
    pub unmarked_outcome: Outcome,
}

/// What a reply means for its call. Of two readings of one reply, the greater counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Outcome {
    Unreadable,
    /// More replies are to come.
    Progress,
    Success,
    Error,
    /// The reply went to a partition that the caller does not read.
    WrongPartition,
}

impl Outcome {
    /// Whether the caller stops waiting at such a reply.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Unreadable | Self::Success | Self::Error)
    }
}

/// What a reply says if it follows one convention.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reading {
    pub convention: Name,
    /// The reply itself shows that it follows the convention.
    pub is_marked: bool,
    pub outcome: Outcome,
    pub error_type: Option<Name>,
    pub responder: Option<Name>,
}

/// The client at one end of a message, as far as a source can tell clients apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Peer {
    /// A hash that is the same for all messages of one connection. 0 if that is not known.
    pub connection: u64,
    /// The channel or session within the connection.
    pub channel: u32,
    /// The name that the application gave its connection.
    pub service: Option<Name>,
}

/// How much two peers have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    None,
    Connection,
    Channel,
}

impl Likeness {
    pub fn of(left: Option<&Peer>, right: Option<&Peer>) -> Self {
        match left.zip(right).filter(|(a, b)| a.connection == b.connection && a.connection != 0) {
            Some((left, right)) if left.channel == right.channel => Self::Channel,
            Some(_) => Self::Connection,
            None => Self::None,
        }
    }
}
