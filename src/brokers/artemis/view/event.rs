//! The [`MessageView`] of [`Fields`], and the event that they give.

use std::cell::OnceCell;

use bytes::Bytes;

use super::reply_to::{of_mqtt_topic, reply_to};
use super::{Fields, SAMPLING, TAP, message_key, peer};
use crate::brokers::artemis::ids::{self, Id};
use crate::brokers::artemis::naming::Naming;
use crate::model::capture::profile::SourceProfile;
use crate::model::conventions::{
    self, HeaderValue, Headers, IdHashes, Interpreter, MessageView, ViewedId,
};
use crate::model::event::{QueuedState, Stage};
use crate::model::flow::ReplyTo;
use crate::model::ids::{is_generated_name, mix};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, TimeDelta, Timestamp};

/// Where and when a message was seen.
pub struct EventContext {
    pub source: SourceProfile,
    pub address: Name,
    pub node_hash: u64,
    pub stage: Stage,
    pub seen_at: Timestamp,
}

impl EventContext {
    /// The context of a tap's copy.
    pub fn published(address: Name, node_hash: u64, seen_at: Timestamp) -> Self {
        Self { source: TAP, address, node_hash, stage: Stage::Published, seen_at }
    }

    /// The context of a message that a browse has found.
    pub fn queued(address: Name, node_hash: u64, seen_at: Timestamp) -> Self {
        let stage = Stage::Queued(QueuedState::Unknown);
        Self { source: SAMPLING, address, node_hash, stage, seen_at }
    }
}

impl Fields {
    pub fn into_event(self, context: EventContext, interpreter: &Interpreter) -> MessageEvent {
        let EventContext { source, address, node_hash, stage, seen_at } = context;
        let key = message_key(node_hash, self.broker_id);
        // A scheduled request's life starts when it becomes deliverable.
        let sender_clock = instant(self.timestamp.max(self.scheduled_for));
        let sent = TimeBounds { sender_clock, ..TimeBounds::seen_at(seen_at) };
        // The broker invents a new user id for an AMQP message each time it converts one.
        let user_id =
            if self.is_amqp { self.native_id.as_ref().and_then(Id::uuid) } else { self.user_id };
        let jms_id = user_id.map(ids::jms_message_id);
        let sent_at = sender_clock.unwrap_or(seen_at);
        let view = View { fields: &self, jms_id, sent_at, payload: OnceCell::new() };

        let mut event = MessageEvent::with_broker_id(source, address, key, stage, sent);
        if let Some(identity) = view.own_id().and_then(Id::identity) {
            event.identity = mix(if self.is_replay { key.0 } else { 0 }, identity);
        }
        event.call = interpreter.read(&view, &event.address);
        event.call.reply_to_matches_wildcard =
            event.call.reply_to.as_ref().is_some_and(|it| is_generated_name(&it.address));
        // At any other stage the peer is the consumer.
        if event.stage == Stage::Published {
            event.peer = self.service.or(self.user).map(peer);
        }
        event
    }
}

/// Artemis writes 0 for a time that is not set.
fn instant(millis: i64) -> Option<Timestamp> {
    (millis > 0).then(|| Timestamp::from_millis(millis))
}

struct View<'a> {
    fields: &'a Fields,
    /// The id that a Core consumer sees, where that is known.
    jms_id: Option<Id>,
    sent_at: Timestamp,
    payload: OnceCell<Option<Bytes>>,
}

impl View<'_> {
    fn own_id(&self) -> Option<&Id> {
        self.fields.native_id.as_ref().or(self.jms_id.as_ref())
    }

    fn copied(&self, name: &str) -> Option<&Id> {
        self.fields.properties.iter().find(|(own, _)| **own == *name).map(|(_, value)| value)
    }
}

impl MessageView for View<'_> {
    const BROKER: conventions::Broker = conventions::Broker::Artemis;

    fn headers(&self) -> &dyn Headers {
        self
    }

    /// A responder sees the id in the form of its own protocol, so each form is a key.
    fn message_id(&self, has_correlation_id: bool) -> ViewedId {
        let broker_id = self.fields.broker_id;
        let forms = self.fields.native_id.iter().chain(&self.jms_id);
        let mut hashes: IdHashes = forms.flat_map(Id::hashes).collect();
        // On the wire, a message that is being sent has no id from the broker yet.
        hashes.extend((broker_id != 0).then(|| ids::broker_id_hash(broker_id)));
        if broker_id != 0 && self.own_id().is_none() && !has_correlation_id {
            // Before 2.33 a STOMP consumer is shown the bare number, which any other id could
            // equal.
            hashes.extend(Id::from_text(&broker_id.to_string()).hashes());
        }
        ViewedId { shown: self.own_id().map(Id::shown), hashes }
    }

    fn correlation_id(&self) -> ViewedId {
        let Some(id) = &self.fields.correlation_id else { return ViewedId::default() };
        ViewedId { shown: Some(id.shown()), hashes: id.hashes() }
    }

    fn echoed_broker_id(&self) -> Option<u64> {
        self.fields.correlation_id.as_ref()?.broker_id_hash()
    }

    fn id_of_bytes(id: &[u8]) -> ViewedId {
        let id = std::str::from_utf8(id).map_or_else(|_| Id::Binary(id.to_vec()), Id::from_text);
        ViewedId { shown: Some(id.shown()), hashes: id.hashes() }
    }

    fn id_in_header(&self, name: &str, scope: u64) -> Option<ViewedId> {
        let id = self.copied(name).filter(|id| !id.is_empty())?;
        // In scope 0 a header must join with the protocol's own ids.
        let scoped = |hash| if scope == 0 { hash } else { mix(scope, hash) };
        let hashes = id.hashes().into_iter().map(scoped).collect();
        Some(ViewedId { shown: Some(id.shown()), hashes })
    }

    fn has_hidden_id(&self) -> bool {
        let Fields { native_id, is_amqp, has_cut_id, .. } = self.fields;
        let is_surely_uuid = matches!(native_id, Some(Id::Text(_))) && self.jms_id.is_some();
        *has_cut_id || (*is_amqp && !is_surely_uuid)
    }

    fn reply_to(&self) -> Option<ReplyTo> {
        self.fields.reply_to.clone()
    }

    /// A name in a header or a body is written as the sender would write a destination.
    fn reply_address(&self, name: &[u8]) -> Option<ReplyTo> {
        let name = std::str::from_utf8(name).ok()?;
        if self.fields.is_mqtt {
            return of_mqtt_topic(name);
        }
        let own_prefix = self.fields.stripped_prefix.as_deref();
        reply_to(Naming::default().stripped(name, own_prefix).unwrap_or(name))
    }

    fn property(&self, name: &str) -> Option<HeaderValue<'_>> {
        self.fields.content.property(name)
    }

    fn body(&self) -> Option<&[u8]> {
        self.payload.get_or_init(|| self.fields.content.payload()).as_deref()
    }

    fn time_to_live(&self) -> Option<TimeDelta> {
        Some(instant(self.fields.expiration)? - self.sent_at)
    }
}

impl Headers for View<'_> {
    fn get(&self, name: &str) -> Option<HeaderValue<'_>> {
        self.copied(name).map(header_value)
    }

    fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a str, HeaderValue<'a>)) {
        for (name, value) in &self.fields.properties {
            visit(name, header_value(value));
        }
    }
}

fn header_value(value: &Id) -> HeaderValue<'_> {
    match value {
        Id::Text(text) | Id::Untyped(text) => HeaderValue::Text(text),
        Id::Binary(bytes) => HeaderValue::Bytes(bytes),
    }
}
