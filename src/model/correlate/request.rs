//! Everything seen of one request or one reply, merged over all its sightings.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::flow::{Capture, Deadline, DeadlineSource, ReplyTo};
use crate::model::ids::{hash, mix};
use crate::model::observation::{JoinKey, Presence};
use crate::model::time::least;
use crate::model::time_bounds::TimeBounds;
use crate::model::trace_context::TraceContext;
use crate::model::{BrokerMessageKey, FlowId, MessageEvent, Name, TimeDelta, Timestamp};

const DEFAULT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);
/// Bounds what repeated sightings with ever new ids can add to one message.
const MAX_MERGED: usize = 16;

/// Stored as JSON while its flow is open, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: FlowId,
    pub address: Name,
    pub reply_to: ReplyTo,
    pub message_id: Option<Name>,
    pub correlation_id: Option<Name>,
    /// Scoped to the reply address.
    pub keys: SmallVec<[JoinKey; 4]>,
    pub locators: SmallVec<[BrokerMessageKey; 2]>,
    pub has_hidden_id: bool,
    pub reply_has_generated_name: bool,
    pub sent: TimeBounds,
    pub time_to_live: Option<TimeDelta>,
    pub trace: Option<TraceContext>,
    pub capture: Capture,
    /// It was found lying in a queue, and so may be found again after we have forgotten it.
    pub lingered: bool,
    pub last_seen: Timestamp,
    pub first_undelivered: Option<Timestamp>,
    pub last_undelivered: Option<Timestamp>,
    /// The last time that it lay in a queue with no consumer.
    pub last_unattended: Option<Timestamp>,
    pub delivery: Option<Delivery>,
    #[serde(default)]
    pub passage: Passage,
}

/// What a tap that reports deliveries has shown of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Passage {
    pub was_published: bool,
    /// Its first delivery was no earlier than this.
    pub handed_over_after: Option<Timestamp>,
}

impl Passage {
    fn of(presence: &Presence) -> Self {
        Self {
            was_published: *presence == Presence::Published,
            handed_over_after: presence.handed_over_after(),
        }
    }

    fn merge(&mut self, other: Self) {
        self.was_published |= other.was_published;
        self.handed_over_after = least(self.handed_over_after, other.handed_over_after);
    }

    /// Whether it was seen to enter the broker, and no delivery has been seen that can be by `time`.
    pub fn is_pending_at(self, time: Timestamp) -> bool {
        self.was_published && self.handed_over_after.is_none_or(|after| after > time)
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
        let mut keys = event.answers_to;
        keys.iter_mut().for_each(|key| key.hash = mix(scope, key.hash));
        let seen_at = event.sent.noticed();
        let (undelivered, unattended) = match event.presence {
            Presence::Undelivered { at, has_consumer } => (Some(at), (!has_consumer).then_some(at)),
            _ => (None, None),
        };
        Self {
            id,
            address: event.address,
            reply_to,
            message_id: event.message_id,
            correlation_id: event.correlation_id,
            keys,
            locators: smallvec::smallvec![event.locator],
            has_hidden_id: event.has_hidden_id,
            reply_has_generated_name: event.reply_has_generated_name,
            sent: event.sent,
            time_to_live: event.time_to_live,
            trace: event.trace,
            capture: capture_of(&event.presence),
            lingered: !event.presence.is_tapped(),
            passage: Passage::of(&event.presence),
            last_seen: seen_at,
            first_undelivered: undelivered,
            last_undelivered: undelivered,
            last_unattended: unattended,
            delivery: match event.presence {
                Presence::Delivered { consumer } => Some(Delivery { seen_at, consumer }),
                Presence::HandedOver { consumer, .. } => {
                    Some(Delivery { seen_at, consumer: Some(consumer) })
                }
                _ => None,
            },
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.reply_to.kind = self.reply_to.kind.max(other.reply_to.kind);
        keep_fuller(&mut self.message_id, other.message_id);
        keep_fuller(&mut self.correlation_id, other.correlation_id);
        unite(&mut self.keys, other.keys);
        unite(&mut self.locators, other.locators);
        self.has_hidden_id |= other.has_hidden_id;
        self.sent.merge(&other.sent);
        self.time_to_live = self.time_to_live.max(other.time_to_live);
        self.trace = self.trace.take().max(other.trace);
        self.capture = self.capture.max(other.capture);
        self.lingered |= other.lingered;
        self.last_seen = self.last_seen.max(other.last_seen);
        self.first_undelivered = least(self.first_undelivered, other.first_undelivered);
        self.last_undelivered = self.last_undelivered.max(other.last_undelivered);
        self.last_unattended = self.last_unattended.max(other.last_unattended);
        self.delivery = least(self.delivery.take(), other.delivery);
        self.passage.merge(other.passage);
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

/// Stored as JSON too, if it comes from a log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reply {
    /// Also the id of its flow, should it turn out to answer nothing.
    pub id: FlowId,
    pub address: Name,
    pub correlation_id: Option<Name>,
    /// Scoped to the address. Empty if the reply has no usable id.
    pub keys: SmallVec<[u64; 2]>,
    pub sent: TimeBounds,
    pub trace: Option<TraceContext>,
    pub capture: Capture,
    pub lingered: bool,
    pub last_seen: Timestamp,
    /// It asks for a reply of its own, so it need not answer anything.
    pub is_also_request: bool,
    pub passage: Passage,
}

impl Reply {
    pub fn new(broker: &str, event: &MessageEvent) -> Self {
        let scope = hash(0, event.address.as_bytes());
        // On a temporary queue a notification may give only the locator, so that has to serve there.
        let identity = if event.address_is_temporary { event.locator.0 } else { event.identity };
        Self {
            id: FlowId::new(broker, &event.address, !identity),
            address: event.address.clone(),
            correlation_id: event.correlation_id.clone(),
            keys: event.echoes.iter().map(|echo| mix(scope, *echo)).collect(),
            sent: event.sent,
            trace: event.trace.clone(),
            capture: capture_of(&event.presence),
            lingered: !event.presence.is_tapped() && event.presence != Presence::Announced,
            passage: Passage::of(&event.presence),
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
        self.lingered |= other.lingered;
        self.last_seen = self.last_seen.max(other.last_seen);
        self.is_also_request |= other.is_also_request;
        self.passage.merge(other.passage);
    }
}

fn capture_of(presence: &Presence) -> Capture {
    if presence.is_tapped() { Capture::Tap } else { Capture::Sample }
}

/// Management listings shorten ids and drop their type prefixes, so the longer form is the true one.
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
