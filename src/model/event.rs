//! The one event that every source reports about a message.
//!
//! An event says that a message was at a [`Stage`]. The adapter supplies where and when, and the
//! [`Interpreter`](super::conventions::Interpreter) supplies the [`CallFields`] from the headers.
//! The tracker merges all events with the same address and identity, and decides whether the message
//! is a request, a reply or both.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::call::{Peer, Reading, RequestDetails, Role};
use super::capture::profile::SourceProfile;
use super::flow::{MatchedBy, ReplyTo};
use super::ids::{hash, is_generated_name};
use super::time_bounds::TimeBounds;
use super::trace_context::TraceContext;
use super::{BrokerMessageKey, FlowId, Name, TimeDelta, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageEvent {
    /// The address that the message was sent to, also after it has expired or been dead-lettered.
    pub address: Name,
    pub address_is_temporary: bool,
    /// A hash of the message's id and attempt, the same at every stage and on every node.
    pub identity: u64,
    /// Missing if the broker gives messages no id, or has not given this one its id yet.
    pub broker_id: Option<BrokerMessageKey>,
    pub stage: Stage,
    /// When the message was sent. `sent.latest` is also the upper bound of the stage's time.
    pub sent: TimeBounds,
    /// The lower bound of the stage's time, for a stage after [`Stage::Published`].
    pub not_before: Option<Timestamp>,
    /// The client that published, received or acknowledged the message, as people would name it.
    pub client: Option<Name>,
    pub source: SourceProfile,
    pub call: CallFields,
    /// The client that published or received the message.
    pub peer: Option<Peer>,
    /// The partition of a record in a log.
    pub partition: Option<i32>,
    /// How many times the message has been delivered again, if the source counts that.
    pub redeliveries: u32,
    /// A rejection would dead-letter the message out of the source's sight.
    pub hides_rejection: bool,
    /// The event only adds a stage to a message that has been reported, and starts no flow.
    pub is_update: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Published,
    Queued(QueuedState),
    /// A consumer has the message, or has had it.
    Delivered,
    Acknowledged,
    Expired,
    DeadLettered {
        queue: Name,
        /// The message's id in that queue, if known.
        message_id: Option<Name>,
    },
    /// Published, and routed to no queue.
    Unroutable,
    /// Published, and refused by the broker.
    Refused,
    /// Rejected by its consumer, and not requeued.
    Rejected,
}

/// What a source can tell about a message that it finds in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueuedState {
    /// The message may or may not have been delivered.
    Unknown,
    Undelivered,
    /// Undelivered, in a queue with no consumer.
    NoConsumer,
}

/// What a message's headers say about the call that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallFields {
    pub message_id: Option<Name>,
    pub correlation_id: Option<Name>,
    pub reply_to: Option<ReplyTo>,
    /// The ids that a reply to this message could echo.
    pub answers_to: SmallVec<[JoinKey; 4]>,
    /// The ids that this message echoes, if it is a reply.
    pub echoes: SmallVec<[u64; 2]>,
    /// Some responders see this message under an id that the agent cannot know.
    pub has_hidden_id: bool,
    /// A tap's wildcard matches the reply address, so a claim of
    /// [`Scope::Wildcard`](super::observation::Scope::Wildcard) covers the reply.
    pub reply_to_matches_wildcard: bool,
    pub time_to_live: Option<TimeDelta>,
    pub trace: Option<TraceContext>,
    pub role: Role,
    /// Set for a request whose convention is known.
    pub request: Option<Box<RequestDetails>>,
    /// What the message says if it is a reply, by each convention that finds anything in it.
    pub readings: Vec<Reading>,
}

/// A hashed, normalised id under which a request can be answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JoinKey {
    pub hash: u64,
    pub kind: MatchedBy,
}

impl MessageEvent {
    /// An event of a message whose headers have not been read.
    pub fn new(
        source: SourceProfile,
        address: Name,
        identity: u64,
        stage: Stage,
        sent: TimeBounds,
    ) -> Self {
        Self {
            address,
            address_is_temporary: false,
            identity,
            broker_id: None,
            stage,
            sent: TimeBounds { clock: source.clock, ..sent },
            not_before: None,
            client: None,
            source,
            call: CallFields::default(),
            peer: None,
            partition: None,
            redeliveries: 0,
            hides_rejection: false,
            is_update: false,
        }
    }

    /// The same, for a message that is known only by its broker's id.
    pub fn with_broker_id(
        source: SourceProfile,
        address: Name,
        broker_id: BrokerMessageKey,
        stage: Stage,
        sent: TimeBounds,
    ) -> Self {
        Self { broker_id: Some(broker_id), ..Self::new(source, address, broker_id.0, stage, sent) }
    }

    /// The event of this same message expiring or being dead-lettered, at `at` or earlier.
    pub fn removed(&self, stage: Stage, at: Timestamp) -> Self {
        let sent = TimeBounds::seen_at(at);
        let event = Self::new(self.source, self.address.clone(), self.identity, stage, sent);
        Self { broker_id: self.broker_id, ..event }
    }

    /// A notification of a delivery from a temporary queue gives only the broker's id, so there that
    /// id must be the identity. A queue with a generated name may be temporary.
    pub fn identify_as_announced(&mut self) {
        if self.address_is_temporary || is_generated_name(&self.address) {
            self.identity = self.key().0;
        }
    }

    /// The key by which an expiry or a dead letter finds its request.
    pub fn key(&self) -> BrokerMessageKey {
        self.broker_id
            .unwrap_or_else(|| BrokerMessageKey(hash(self.identity, self.address.as_bytes())))
    }

    /// Where a reply is wanted. Some responders copy the reply-to onto the reply, which asks nothing.
    pub fn asks_for_reply(&self) -> Option<&ReplyTo> {
        let reply_to = self.call.reply_to.as_ref()?;
        let is_elsewhere = reply_to.address != self.address && !self.address_is_temporary;
        (is_elsewhere || self.call.role == Role::Request).then_some(reply_to)
    }

    /// The number of retries before this attempt, if the convention keeps the id over retries.
    pub fn attempt(&self) -> Option<u32> {
        self.call.request.as_ref()?.attempt
    }

    /// The id of the flow that this request starts. All attempts of one call share it.
    pub fn flow_id(&self, broker: &str) -> FlowId {
        FlowId::new(broker, &self.address, self.call_identity())
    }

    fn call_identity(&self) -> u64 {
        let key = self.attempt().and_then(|_| self.call.answers_to.iter().max_by_key(|it| it.kind));
        key.map_or(self.identity, |key| key.hash)
    }

    pub fn reference(&self) -> MessageRef {
        MessageRef {
            address: self.address.clone(),
            identity: self.call_identity(),
            key: self.key(),
            reply_to: self.asks_for_reply().cloned(),
            role: self.call.role,
        }
    }
}

/// As much of a reported message as the events of its later stages need.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MessageRef {
    pub address: Name,
    identity: u64,
    key: BrokerMessageKey,
    /// Set for a request.
    pub reply_to: Option<ReplyTo>,
    role: Role,
}

impl MessageRef {
    /// The event of the message reaching `stage` at exactly `at`.
    pub fn update(self, source: SourceProfile, stage: Stage, at: Timestamp) -> MessageEvent {
        let Self { address, identity, key, reply_to, role } = self;
        MessageEvent {
            broker_id: Some(key),
            not_before: Some(at),
            call: CallFields { reply_to, role, ..CallFields::default() },
            is_update: true,
            ..MessageEvent::new(source, address, identity, stage, TimeBounds::seen_at(at))
        }
    }
}

impl Stage {
    pub fn dead_lettered(queue: Name, message_id: Option<i64>) -> Self {
        Self::DeadLettered { queue, message_id: message_id.map(|id| id.to_string().into()) }
    }

    /// Whether the message left its queue without being consumed.
    pub fn is_removal(&self) -> bool {
        matches!(self, Self::Expired | Self::DeadLettered { .. })
    }
}
