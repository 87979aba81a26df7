//! Everything seen of one request or one reply, merged over all its events.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::capture::profile::Visibility;
use crate::model::event::{JoinKey, QueuedState, Stage};
use crate::model::flow::{Capture, Deadline, DeadlineSource, ReplyTo};
use crate::model::ids::{hash, mix};
use crate::model::time::least;
use crate::model::time_bounds::TimeBounds;
use crate::model::trace_context::TraceContext;
use crate::model::{BrokerMessageKey, FlowId, MessageEvent, Name, TimeDelta, Timestamp};

const DEFAULT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);
/// The most keys of one kind that a message keeps, in case its events keep bringing new ids.
const MAX_MERGED: usize = 16;

/// Stored as JSON while its flow is open, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: FlowId,
    pub address: Name,
    pub reply_to: ReplyTo,
    pub message_id: Option<Name>,
    pub correlation_id: Option<Name>,
    /// The ids that a reply could echo, hashed together with the reply address.
    pub keys: SmallVec<[JoinKey; 4]>,
    /// One for each node that stored the message. An expiry or a dead letter names one of them.
    pub message_keys: SmallVec<[BrokerMessageKey; 2]>,
    pub has_hidden_id: bool,
    pub reply_to_matches_wildcard: bool,
    pub sent: TimeBounds,
    pub time_to_live: Option<TimeDelta>,
    pub trace: Option<TraceContext>,
    pub capture: Capture,
    /// A browse found the request in a queue, and so may find it again after it has been evicted.
    pub was_browsed: bool,
    pub last_seen: Timestamp,
    pub first_undelivered: Option<Timestamp>,
    pub last_undelivered: Option<Timestamp>,
    /// The last time that the request was seen in a queue with no consumer.
    pub last_unattended: Option<Timestamp>,
    pub delivery: Option<Delivery>,
    pub transit: Transit,
}

/// What is known of a message's way from its publication to a consumer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transit {
    /// The publication was seen by a source that would also report the delivery.
    pub expects_delivery: bool,
    /// The lower bound of the first delivery that was seen as it happened.
    pub delivered_after: Option<Timestamp>,
    /// A consumer is known to have had the message, though not since when.
    pub has_untimed_delivery: bool,
}

impl Transit {
    fn of(event: &MessageEvent) -> Self {
        let delivered_after = event.not_before.filter(|_| event.stage == Stage::Delivered);
        let was_delivered = matches!(event.stage, Stage::Delivered | Stage::Acknowledged);
        Self {
            expects_delivery: event.stage == Stage::Published && event.source.sees_deliveries,
            delivered_after,
            has_untimed_delivery: was_delivered && delivered_after.is_none(),
        }
    }

    fn merge(&mut self, other: Self) {
        self.expects_delivery |= other.expects_delivery;
        self.delivered_after = least(self.delivered_after, other.delivered_after);
        self.has_untimed_delivery |= other.has_untimed_delivery;
    }

    /// Whether a delivery is expected, and none has been seen that can have happened by `time`.
    pub fn is_pending_at(self, time: Timestamp) -> bool {
        self.expects_delivery
            && self.delivered_after.map_or(!self.has_untimed_delivery, |after| after > time)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Delivery {
    pub seen_at: Timestamp,
    pub consumer: Option<Name>,
}

impl Request {
    pub fn new(id: FlowId, reply_to: ReplyTo, event: MessageEvent) -> Self {
        let scope = hash(0, reply_to.address.as_bytes());
        let seen_at = event.sent.noticed();
        let undelivered_at = match event.stage {
            Stage::Queued(QueuedState::Undelivered | QueuedState::NoConsumer) => event.not_before,
            _ => None,
        };
        let has_no_consumer = event.stage == Stage::Queued(QueuedState::NoConsumer);
        let was_delivered = matches!(event.stage, Stage::Delivered | Stage::Acknowledged);
        let transit = Transit::of(&event);
        let message_keys = smallvec::smallvec![event.key()];
        let mut keys = event.call.answers_to;
        for key in &mut keys {
            key.hash = mix(scope, key.hash);
        }
        Self {
            id,
            address: event.address,
            reply_to,
            message_id: event.call.message_id,
            correlation_id: event.call.correlation_id,
            keys,
            message_keys,
            has_hidden_id: event.call.has_hidden_id,
            reply_to_matches_wildcard: event.call.reply_to_matches_wildcard,
            sent: event.sent,
            time_to_live: event.call.time_to_live,
            trace: event.call.trace,
            capture: event.source.capture(),
            was_browsed: event.source.visibility == Visibility::Browsed,
            transit,
            last_seen: seen_at,
            first_undelivered: undelivered_at,
            last_undelivered: undelivered_at,
            last_unattended: undelivered_at.filter(|_| has_no_consumer),
            delivery: was_delivered.then_some(Delivery { seen_at, consumer: event.client }),
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.reply_to.kind = self.reply_to.kind.max(other.reply_to.kind);
        keep_fuller(&mut self.message_id, other.message_id);
        keep_fuller(&mut self.correlation_id, other.correlation_id);
        unite(&mut self.keys, other.keys);
        unite(&mut self.message_keys, other.message_keys);
        self.has_hidden_id |= other.has_hidden_id;
        self.reply_to_matches_wildcard &= other.reply_to_matches_wildcard;
        self.sent.merge(&other.sent);
        self.time_to_live = self.time_to_live.max(other.time_to_live);
        self.trace = self.trace.take().max(other.trace);
        self.capture = self.capture.max(other.capture);
        self.was_browsed |= other.was_browsed;
        self.last_seen = self.last_seen.max(other.last_seen);
        self.first_undelivered = least(self.first_undelivered, other.first_undelivered);
        self.last_undelivered = self.last_undelivered.max(other.last_undelivered);
        self.last_unattended = self.last_unattended.max(other.last_unattended);
        self.delivery = least(self.delivery.take(), other.delivery);
        self.transit.merge(other.transit);
    }

    pub fn deadline(&self, route_timeout: Option<TimeDelta>) -> Deadline {
        let (timeout, source) = match (route_timeout, self.time_to_live) {
            (Some(timeout), _) => (timeout, DeadlineSource::Route),
            (None, Some(timeout)) => (timeout, DeadlineSource::Expiration),
            (None, None) => (DEFAULT_TIMEOUT, DeadlineSource::Default),
        };
        Deadline { at: self.sent.estimate() + timeout, source }
    }
}

/// A reply from a log is stored as JSON, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// Also the id of the reply's own flow, if it turns out to be an orphan.
    pub id: FlowId,
    pub address: Name,
    pub correlation_id: Option<Name>,
    /// The ids that the reply echoes, hashed together with its address. Empty if it has no usable
    /// id.
    pub keys: SmallVec<[u64; 2]>,
    pub sent: TimeBounds,
    pub trace: Option<TraceContext>,
    pub capture: Capture,
    pub was_browsed: bool,
    pub last_seen: Timestamp,
    /// The message asks for a reply of its own, so it need not answer any request.
    pub is_also_request: bool,
    pub transit: Transit,
}

impl Reply {
    pub fn new(broker: &str, event: &MessageEvent) -> Self {
        let scope = hash(0, event.address.as_bytes());
        Self {
            id: FlowId::new(broker, &event.address, !event.identity),
            address: event.address.clone(),
            correlation_id: event.call.correlation_id.clone(),
            keys: event.call.echoes.iter().map(|echo| mix(scope, *echo)).collect(),
            sent: event.sent,
            trace: event.call.trace.clone(),
            capture: event.source.capture(),
            was_browsed: event.source.visibility == Visibility::Browsed,
            transit: Transit::of(event),
            last_seen: event.sent.noticed(),
            is_also_request: event.asks_for_reply().is_some(),
        }
    }

    pub fn merge(&mut self, other: Self) {
        keep_fuller(&mut self.correlation_id, other.correlation_id);
        unite(&mut self.keys, other.keys);
        self.sent.merge(&other.sent);
        self.trace = self.trace.take().max(other.trace);
        self.capture = self.capture.max(other.capture);
        self.was_browsed |= other.was_browsed;
        self.last_seen = self.last_seen.max(other.last_seen);
        self.is_also_request |= other.is_also_request;
        self.transit.merge(other.transit);
    }
}

/// Management listings shorten ids and drop their type prefixes, so keep the longer form.
fn keep_fuller(kept: &mut Option<Name>, other: Option<Name>) {
    let fullness = |name: &Option<Name>| name.clone().map(|name| (name.len(), name));
    if fullness(&other) > fullness(kept) {
        *kept = other;
    }
}

fn unite<A: smallvec::Array<Item: PartialEq>>(kept: &mut SmallVec<A>, other: SmallVec<A>) {
    for item in other {
        if !kept.contains(&item) && kept.len() < MAX_MERGED {
            kept.push(item);
        }
    }
}
