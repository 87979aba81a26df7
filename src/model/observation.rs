//! The facts that sources report, and the order in which a source must report them.
//!
//! The tracker merges evidence only by union, minimum and maximum. So message events may arrive in
//! any order and any number of times, and the final flows are the same. A verdict that has been
//! exported cannot be taken back, though, and so a source must keep these rules:
//!
//! 1. A [`Completeness`] claim comes after every message event that it covers, and through the same
//!    sender. A claim that overtook a reply would prove a timeout that did not happen.
//! 2. A [`Gap`] comes before, or in the same batch as, any claim whose period it overlaps.
//! 3. A [`Checkpoint`] is the last observation of its batch, and covers all records before it.
//! 4. A node's [`Observation::Counters`] come before the messages that a browse finds afterwards,
//!    so that a request is counted before it is seen.
//! 5. Whatever a source drops, it reports as a gap.
//!
//! One shortcut does depend on order. An announced delivery is dropped if a wildcard tap is already
//! known to copy that address. If it is kept, it can turn a timeout into `UNKNOWN`.
//!
//! Between members, [`Router`](super::cluster::Router) keeps this order on each link, and puts its
//! routing report ahead of the claims.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::capture::offsets::Checkpoint;
use super::capture::profile::Proof;
use super::flow::GapCause;
use super::{Interval, MessageEvent, Name, NodeIndex, QueueSnapshot, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Observation {
    Message(Box<MessageEvent>),
    Complete(Completeness),
    Gap(Gap),
    Counters(Arc<QueueSnapshot>),
    Checkpoint(Box<Checkpoint>),
    /// A temporary reply queue was deleted, at this time or shortly before.
    ReplyQueueDeleted {
        address: Name,
        at: Timestamp,
        /// When a node deleted the queue, by that node's clock.
        #[serde(default)]
        broker_clock: Option<(NodeIndex, Timestamp)>,
    },
    /// Throughout `period` on `node`, consumers were attached at the listed times and no others.
    ConsumerPresence {
        node: NodeIndex,
        period: Interval,
        attended: Vec<(Name, Interval)>,
    },
    /// Nothing at all happened on `node`: another node was serving in its place.
    Passive {
        node: NodeIndex,
        period: Interval,
    },
    /// During these periods `node` counted dead letters from these addresses that have not been
    /// read. This replaces the node's last such report, unless they will never be read.
    DeadLettersUnread {
        node: NodeIndex,
        periods: Vec<(Name, Interval)>,
        is_final: bool,
    },
    Captured(Box<Captured>),
}

/// How far the packets of one server have been read. It is a claim, and keeps a claim's order.
///
/// A node may consist of several servers that share their queues. It is complete for the periods in
/// which all of them are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Captured {
    pub node: NodeIndex,
    pub server: u64,
    /// All the node's servers, as this server's agent knows them.
    pub servers: Vec<u64>,
    /// Every message and delivery on the server in this period has been reported.
    pub unbroken: Interval,
}

/// A claim that every message within `scope` on `node` during `period` has been reported.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completeness {
    pub node: NodeIndex,
    pub scope: Scope,
    pub period: Interval,
    pub proof: Proof,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// One address, which exists on the node.
    Address(Name),
    /// One address, which the node does not have.
    AbsentAddress(Name),
    /// Every address that a tap's wildcard matches, such as the generated names of temporary queues.
    Wildcard,
    /// Every address, and every delivery as well.
    Everything,
}

/// A period that was not fully observed. While it lasts it is reported again, with the same start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub cause: GapCause,
    /// The node and the address that the gap is limited to, if any.
    pub node: Option<NodeIndex>,
    pub address: Option<Name>,
    pub period: Interval,
}

impl Gap {
    pub fn everywhere(cause: GapCause, period: Interval) -> Self {
        Self { cause, node: None, address: None, period }
    }
}

impl Observation {
    pub fn complete(node: NodeIndex, scope: Scope, period: Interval, proof: Proof) -> Self {
        Self::Complete(Completeness { node, scope, period, proof })
    }

    /// Whether this is a request or a reply, as the metrics of forwarding count them.
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Message(event) if !event.stage.is_removal())
    }

    /// Replaces the number of the node that the observation is about.
    pub fn renumber(&mut self, number: NodeIndex) {
        match self {
            Self::Message(event) => {
                if let Some((node, _)) = &mut event.sent.broker_clock {
                    *node = number;
                }
            }
            Self::ConsumerPresence { node, .. }
            | Self::Complete(Completeness { node, .. })
            | Self::Passive { node, .. }
            | Self::DeadLettersUnread { node, .. }
            | Self::ReplyQueueDeleted { broker_clock: Some((node, _)), .. }
            | Self::Gap(Gap { node: Some(node), .. }) => *node = number,
            Self::Captured(captured) => captured.node = number,
            Self::Counters(snapshot) => Arc::make_mut(snapshot).node = number,
            Self::Gap(_) | Self::Checkpoint(_) | Self::ReplyQueueDeleted { .. } => {}
        }
    }
}

impl From<MessageEvent> for Observation {
    fn from(event: MessageEvent) -> Self {
        Self::Message(Box::new(event))
    }
}
