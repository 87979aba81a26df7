//! The facts that sources report. None names the channel that saw it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::capture::offsets::Checkpoint;
use super::cluster::RoutingReport;
pub use super::flow::GapCause;
use super::flow::{MatchedBy, ReplyTo};
use super::stats::coverage::CounterSample;
use super::time_bounds::TimeBounds;
use super::trace_context::TraceContext;
use super::{BrokerMessageKey, Interval, Name, NodeIndex, QueueSnapshot, TimeDelta, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Observation {
    Message(Box<MessageEvent>),
    /// A message left its queue without being consumed.
    Departed(BrokerMessageKey, Departure),
    /// A temporary reply queue was deleted, at this time or shortly before.
    ReplyQueueDeleted {
        address: Name,
        at: Timestamp,
    },
    /// Throughout `period` on `node`, consumers were attached at the listed times and no others.
    ConsumerPresence {
        node: NodeIndex,
        period: Interval,
        attended: Vec<(Name, Interval)>,
    },
    /// Every message sent to `address` on `node` during `period` has been reported.
    Complete {
        node: NodeIndex,
        address: Name,
        period: Interval,
        basis: Basis,
    },
    /// The same for every temporary queue whose name a tap can match.
    TemporaryComplete {
        node: NodeIndex,
        period: Interval,
    },
    /// The same for every address, and for every delivery as well.
    AllComplete {
        node: NodeIndex,
        period: Interval,
    },
    /// Nothing at all happened on `node`: another one was serving in its place.
    Passive {
        node: NodeIndex,
        period: Interval,
    },
    Counters(Arc<QueueSnapshot>),
    Gap(Gap),
    Checkpoint(Box<Checkpoint>),
    /// A message that both asks and may answer, where those roles fall to different members.
    AsRequest(Box<MessageEvent>),
    AsReply(Box<MessageEvent>),
    RoutingReport(Box<RoutingReport>),
    /// Routes that are traced by other members, with whether a pair has been seen on each.
    Routes(Vec<(Name, bool)>),
    /// The counters of a node's routes, up to which another member has counted their requests.
    Readings {
        node: NodeIndex,
        at: Timestamp,
        readings: Vec<(Name, CounterSample)>,
    },
    /// During these periods `node` counted dead letters from these addresses that have not been
    /// read. It replaces the node's last such statement, unless they will never be read.
    DeadLettersUnread {
        node: NodeIndex,
        periods: Vec<(Name, Interval)>,
        is_final: bool,
    },
}

impl Observation {
    pub fn is_message(&self) -> bool {
        matches!(self, Self::Message(_) | Self::AsRequest(_) | Self::AsReply(_))
    }

    /// The node whose messages it says are complete.
    pub fn claimant(&self) -> Option<NodeIndex> {
        match self {
            Self::Complete { node, .. }
            | Self::TemporaryComplete { node, .. }
            | Self::AllComplete { node, .. } => Some(*node),
            _ => None,
        }
    }

    /// Gives the node that it speaks of another number.
    pub fn renumber(&mut self, number: NodeIndex) {
        match self {
            Self::Message(event) => {
                event.sent.broker_clock.iter_mut().for_each(|(node, _)| *node = number);
            }
            Self::ConsumerPresence { node, .. }
            | Self::Complete { node, .. }
            | Self::TemporaryComplete { node, .. }
            | Self::AllComplete { node, .. }
            | Self::Passive { node, .. }
            | Self::DeadLettersUnread { node, .. }
            | Self::Gap(Gap { node: Some(node), .. }) => *node = number,
            Self::Counters(snapshot) => Arc::make_mut(snapshot).node = number,
            _ => {}
        }
    }
}

/// What a claim of completeness rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Basis {
    /// The address exists on the node, and its messages are accounted for.
    Counted,
    /// The node has no such address.
    Absent,
}

/// A period of blindness. While it lasts it is reported again, with the same start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    pub cause: GapCause,
    /// The node and the address that it is limited to, if any.
    pub node: Option<NodeIndex>,
    pub address: Option<Name>,
    pub period: Interval,
}

impl Gap {
    pub fn everywhere(cause: GapCause, period: Interval) -> Self {
        Self { cause, node: None, address: None, period }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Departure {
    /// First, so that it wins when merged: expired messages are often sent on to a dead-letter queue.
    Expired { at: Timestamp },
    DeadLettered {
        at: Timestamp,
        queue: Name,
        /// Its id there, if that is known.
        message_id: Option<Name>,
    },
}

impl Departure {
    pub fn at(&self) -> Timestamp {
        let (Self::Expired { at } | Self::DeadLettered { at, .. }) = self;
        *at
    }
}

/// A hashed, normalised id under which a request can be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JoinKey {
    pub hash: u64,
    pub kind: MatchedBy,
}

/// Where a message was when it was seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    /// Passing through the broker: a copy made by a tap, or a record of a log.
    Routed,
    /// The same, by a tap that would also report its delivery.
    Published,
    /// That report. The delivery was no earlier than `not_before`.
    HandedOver { consumer: Name, not_before: Timestamp },
    /// In the queue at `at` or later, and never delivered.
    Undelivered { at: Timestamp, has_consumer: bool },
    /// A consumer has it or has had it.
    Delivered { consumer: Option<Name> },
    /// In the queue, with no telling whether it has been delivered.
    Queued,
    /// Known only by the broker's word that it handed the message over.
    Announced,
}

impl Presence {
    pub fn is_tapped(&self) -> bool {
        matches!(self, Self::Routed | Self::Published | Self::HandedOver { .. })
    }

    pub fn handed_over_after(&self) -> Option<Timestamp> {
        match self {
            Self::HandedOver { not_before, .. } => Some(*not_before),
            _ => None,
        }
    }
}

/// One look at one message. The model decides whether it is a request, a reply or both.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageEvent {
    pub address: Name,
    pub address_is_temporary: bool,
    pub locator: BrokerMessageKey,
    /// A hash of the message's id and attempt, the same in every sighting on every node.
    pub identity: u64,
    pub message_id: Option<Name>,
    pub correlation_id: Option<Name>,
    pub reply_to: Option<ReplyTo>,
    /// The ids that a reply to this message could echo.
    pub answers_to: SmallVec<[JoinKey; 4]>,
    /// The ids that this message echoes, if it is a reply.
    pub echoes: SmallVec<[u64; 2]>,
    /// Some responders see this message under an id that we cannot know.
    pub has_hidden_id: bool,
    /// A tap that copies temporary queues copies its reply address too, without being told to.
    pub reply_has_generated_name: bool,
    pub sent: TimeBounds,
    pub time_to_live: Option<TimeDelta>,
    pub trace: Option<TraceContext>,
    pub presence: Presence,
}

impl MessageEvent {
    /// A message of which nothing is known but where and when it was.
    pub fn bare(
        address: Name,
        locator: BrokerMessageKey,
        sent: TimeBounds,
        presence: Presence,
    ) -> Self {
        Self {
            address,
            address_is_temporary: false,
            locator,
            identity: locator.0,
            message_id: None,
            correlation_id: None,
            reply_to: None,
            answers_to: SmallVec::new(),
            echoes: SmallVec::new(),
            has_hidden_id: false,
            reply_has_generated_name: false,
            sent,
            time_to_live: None,
            trace: None,
            presence,
        }
    }

    /// Where a reply is wanted. Some responders copy the reply-to onto the reply: that asks nothing.
    pub fn asks_for_reply(&self) -> Option<&ReplyTo> {
        let is_elsewhere = |reply_to: &&ReplyTo| reply_to.address != self.address;
        self.reply_to.as_ref().filter(is_elsewhere).filter(|_| !self.address_is_temporary)
    }
}

/// Something that a node announced by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notification {
    /// A consumer came or went, leaving `count` of them on the queue.
    Consumers {
        address: Name,
        queue: Name,
        count: u64,
        arrived: bool,
        /// Its user and host.
        who: Name,
        at: Timestamp,
    },
    QueueDeleted {
        address: Name,
        at: Timestamp,
    },
    /// A message on a temporary queue was handed to a consumer.
    Delivered {
        address: Name,
        locator: BrokerMessageKey,
        at: TimeBounds,
    },
    Expired {
        locator: BrokerMessageKey,
        at: Timestamp,
    },
}
