//! Everything seen of one request or one reply, merged over all its events.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::handling::{Handling, NO_HANDLING};
use crate::model::call::{Outcome, Peer, Reading, RequestDetails};
use crate::model::capture::profile::Visibility;
use crate::model::conventions::direct_reply;
use crate::model::event::{JoinKey, QueuedState, Stage};
use crate::model::flow::{Capture, Deadline, DeadlineSource, ReplyTo};
use crate::model::ids::{hash, mix};
use crate::model::time::least;
use crate::model::time_bounds::TimeBounds;
use crate::model::trace_context::TraceContext;
use crate::model::{BrokerMessageKey, FlowId, MessageEvent, Name, TimeDelta, Timestamp};

pub const DEFAULT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);
/// The most keys of one kind that a message keeps, in case its events keep bringing new ids.
const MAX_MERGED: usize = 16;
const WIRE_AND_SAMPLE: (Capture, Capture) = (Capture::Wire, Capture::Sample);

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
    #[serde(default)]
    pub details: Option<Box<RequestDetails>>,
    /// `None` for the many requests of which nothing but the publication is known.
    #[serde(default)]
    pub handling: Option<Box<Handling>>,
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
        let handling = Some(Handling::of(&event)).filter(|it| *it != NO_HANDLING).map(Box::new);
        let mut details = event.call.request;
        if let Some(details) = &mut details {
            details.fault_to.take_if(|fault_to| fault_to.address == reply_to.address);
        }

        let is_incomplete = direct_reply::is_incomplete(&reply_to.address);
        let mut keys = if is_incomplete { SmallVec::new() } else { event.call.answers_to };
        let fault_to = details.as_ref().and_then(|details| details.fault_to.as_ref());
        let fault_keys = fault_to.map(|fault_to| {
            let scope = hash(0, fault_to.address.as_bytes());
            Vec::from_iter(keys.iter().map(|key| JoinKey { hash: mix(scope, key.hash), ..*key }))
        });
        for key in &mut keys {
            key.hash = mix(scope, key.hash);
        }
        keys.extend(fault_keys.into_iter().flatten());
        Self {
            id,
            address: event.address,
            reply_to,
            message_id: event.call.message_id,
            correlation_id: event.call.correlation_id,
            keys,
            message_keys,
            has_hidden_id: event.call.has_hidden_id,
            reply_to_matches_wildcard: event.call.reply_to_matches_wildcard && !is_incomplete,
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
            details,
            handling,
        }
    }

    pub fn handling(&self) -> &Handling {
        self.handling.as_deref().unwrap_or(&NO_HANDLING)
    }

    pub fn consumer(&self) -> Option<&Peer> {
        self.handling().consumer.as_ref().map(|(.., peer)| peer)
    }

    pub fn fault_to(&self) -> Option<&ReplyTo> {
        self.details.as_ref()?.fault_to.as_ref()
    }

    fn attempt(&self) -> Option<u32> {
        self.details.as_ref()?.attempt
    }

    pub fn note_progress(&mut self, at: Timestamp) {
        let handling = self.handling.get_or_insert_default();
        handling.progress_at = handling.progress_at.max(Some(at));
    }

    /// Adds the stage that an [update](MessageEvent::is_update) reports.
    pub fn update(&mut self, event: &MessageEvent) {
        let seen_at = event.sent.noticed();
        self.handling.get_or_insert_default().merge(Handling::of(event));
        self.last_seen = self.last_seen.max(seen_at);
        if event.stage == Stage::Delivered {
            let delivery = Delivery { seen_at, consumer: event.client.clone() };
            self.delivery = least(self.delivery.take(), Some(delivery));
            self.transit.merge(Transit::of(event));
        }
    }

    /// Whether `other` has the reply address that the broker made of this one's.
    pub fn is_completed_by(&self, other: &Self) -> bool {
        direct_reply::is_incomplete(&self.reply_to.address) && self.reply_to != other.reply_to
    }

    pub fn merge(&mut self, mut other: Self) {
        // The event that knows more of the reply address decides.
        if self.is_completed_by(&other) {
            self.reply_to = other.reply_to.clone();
            self.reply_to_matches_wildcard = other.reply_to_matches_wildcard;
        } else if other.is_completed_by(self) || (self.capture, other.capture) == WIRE_AND_SAMPLE {
            other.reply_to_matches_wildcard = self.reply_to_matches_wildcard;
        } else if (other.capture, self.capture) == WIRE_AND_SAMPLE {
            self.reply_to_matches_wildcard = other.reply_to_matches_wildcard;
        }
        if let Some(handling) = other.handling.take() {
            self.handling.get_or_insert_default().merge(*handling);
        }
        // The first attempt says when the call began, and by whom. A retry adds only its keys.
        if let Some((own, others)) = self.attempt().zip(other.attempt())
            && own != others
        {
            if others < own {
                // The tracker has indexed the keys by position, so they must keep their order.
                std::mem::swap(self, &mut other);
                std::mem::swap(&mut self.keys, &mut other.keys);
                std::mem::swap(&mut self.message_keys, &mut other.message_keys);
                self.handling = other.handling;
            }
            unite(&mut self.keys, other.keys);
            unite(&mut self.message_keys, other.message_keys);
            self.last_seen = self.last_seen.max(other.last_seen);
            return;
        }

        self.details = self.details.take().max(other.details);
        self.reply_to.kind = self.reply_to.kind.max(other.reply_to.kind);
        keep_fuller(&mut self.message_id, other.message_id);
        keep_fuller(&mut self.correlation_id, other.correlation_id);
        unite(&mut self.keys, other.keys);
        unite(&mut self.message_keys, other.message_keys);
        // The wire shows the id that the responder was given.
        let is_id_shown = self.capture.max(other.capture) == Capture::Wire;
        self.has_hidden_id = (self.has_hidden_id || other.has_hidden_id) && !is_id_shown;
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
        let due = self.details.as_ref().and_then(|details| details.due);
        // A caller's own timeout runs on during retries. Ours is a guess, so it starts again.
        let active_at = self.handling().active_at().filter(|_| source == DeadlineSource::Default);
        let start = due.max(active_at).unwrap_or(Timestamp::MIN).max(self.sent.estimate());
        Deadline { at: start + timeout, source }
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
    #[serde(default)]
    pub readings: Vec<Reading>,
    #[serde(default)]
    pub partition: Option<i32>,
    #[serde(default)]
    pub sender: Option<Box<Peer>>,
}

impl Reply {
    pub fn id_of(broker: &str, event: &MessageEvent) -> FlowId {
        FlowId::new(broker, &event.address, !event.identity)
    }

    /// Adds the delivery that an [update](MessageEvent::is_update) reports.
    pub fn update(&mut self, event: &MessageEvent) {
        self.last_seen = self.last_seen.max(event.sent.noticed());
        self.transit.merge(Transit::of(event));
    }

    pub fn new(broker: &str, event: &MessageEvent) -> Self {
        let scope = hash(0, event.address.as_bytes());
        Self {
            id: Self::id_of(broker, event),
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
            readings: event.call.readings.clone(),
            partition: event.partition,
            sender: event.peer.clone().filter(|_| event.stage == Stage::Published).map(Box::new),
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
        self.partition = self.partition.max(other.partition);
        self.sender = self.sender.take().max(other.sender);
        for reading in other.readings {
            match self.readings.iter_mut().find(|own| own.convention == reading.convention) {
                Some(own) if *own < reading => *own = reading,
                Some(_) => {}
                None => self.readings.push(reading),
            }
        }
    }

    /// The reading by the convention of `request`. If that is not known, only an error that the
    /// reply itself marks counts.
    pub fn reading_for(&self, request: &Request) -> Option<&Reading> {
        self.readings.iter().find(|reading| match &request.details {
            Some(details) => reading.convention == details.convention,
            None => reading.is_marked && reading.outcome == Outcome::Error,
        })
    }

    pub fn outcome_for(&self, request: &Request) -> Outcome {
        let read = self.reading_for(request).map(|reading| reading.outcome);
        let Some(details) = &request.details else { return read.unwrap_or(Outcome::Success) };
        if details.fault_to.as_ref().is_some_and(|fault_to| fault_to.address == self.address) {
            Outcome::Error
        } else if details.reply_partition.zip(self.partition).is_some_and(|(a, b)| a != b) {
            Outcome::WrongPartition
        } else {
            read.unwrap_or(details.unmarked_outcome)
        }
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
