//! What changes in a message that is moved or replayed.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde::{Deserialize, Serialize};

use super::letter::Letter;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::contents::PERSISTENT;
use crate::brokers::rabbitmq::view::{REPLAYS, is_per_delivery, replay_count};
use crate::model::conventions::dead_letters::queues::{self, ORIGIN, PARKED_IN};
use crate::model::conventions::dead_letters::{Declared, FailureInfo, Place};
use crate::model::{Name, Timestamp};
use crate::protocols::amqp091::Properties;
use crate::protocols::amqp091::fields::{list, text, text_of};

/// Has the same value on both copies if a crash makes a replay send a message twice.
pub const REPLAY_ID: &str = "x-brokerscope-replay-id";
/// The time of the replay, in milliseconds since the epoch.
pub const REPLAYED_AT: &str = "x-brokerscope-replayed-at";
const USER_ID: &str = "x-brokerscope-user-id";
const EXPIRATION: &str = "x-brokerscope-expiration";
/// A copy comes by our own exchange, so these two keep what an [`Unrouted`] says.
const UNROUTED_BY: &str = "x-brokerscope-unrouted-by";
const COLLECTED_IN: &str = "x-brokerscope-collected-in";
/// Reset in a replay, or eventsource-py would give the message up again at its first failure.
const RETRY_COUNT: &str = "x-retry-count";

/// Where a message was published that an alternate exchange has collected.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unrouted {
    pub exchange: Name,
    /// The queue that the alternate exchange put the message in.
    pub collector: Name,
}

impl Unrouted {
    /// Returns `None` for an exchange that cannot have an application's alternate exchange.
    pub fn of(exchange: &str, collector: &str) -> Option<Self> {
        (!exchange.is_empty() && !exchange.starts_with(OWN_PREFIX))
            .then(|| Self { exchange: exchange.into(), collector: collector.into() })
    }

    pub fn from_headers(headers: &FieldTable) -> Option<Self> {
        Self::of(text(headers, UNROUTED_BY)?, text(headers, COLLECTED_IN)?)
    }
}

/// What a preview has found out about a message's route. Stored as JSON in a summary's `handle`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Routing {
    /// `None` if all that is known is that the message was sent straight to a queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Name>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cc: Vec<Name>,
    /// The queue that failed, if it was found from the bindings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unrouted: Option<Unrouted>,
    /// The queues besides its target that a replay sends an unrouted message to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_targets: Vec<Name>,
}

impl Routing {
    /// Returns `None` if the handle is missing or unreadable, as in a job that an older version
    /// planned.
    pub fn from_handle(handle: Option<&str>) -> Option<Self> {
        serde_json::from_str(handle?).ok()
    }

    /// `delivered_key` is the key with which the message reached the queue `holder`. That key may
    /// be a dead-letter routing key.
    pub fn of(
        properties: &BasicProperties,
        failure: Option<&FailureInfo>,
        delivered_key: &str,
        holder: &str,
    ) -> Self {
        let recorded = failure.and_then(|failure| failure.routing_key.clone());
        let cc = properties.headers().iter().flat_map(|headers| list(headers, "CC"));
        Self {
            key: recorded.or_else(|| (delivered_key != holder).then(|| delivered_key.into())),
            cc: cc.filter_map(text_of).map(Name::from).collect(),
            ..Self::default()
        }
    }

    /// The copy's routing key, then its `CC` keys.
    pub fn keys(&self, target: &Name) -> Vec<Name> {
        [self.key.as_ref().unwrap_or(target)].into_iter().chain(&self.cc).cloned().collect()
    }
}

/// A copy under construction, that `user` is to publish.
pub struct Draft<'a> {
    original: &'a BasicProperties,
    user: &'a str,
    pub headers: FieldTable,
    pub expiration: Option<String>,
    pub is_made_persistent: bool,
}

impl<'a> Draft<'a> {
    pub fn unchanged(original: &'a BasicProperties, user: &'a str) -> Self {
        Self::keeping(original, user, |_| true)
    }

    fn keeping(original: &'a BasicProperties, user: &'a str, keeps: impl Fn(&str) -> bool) -> Self {
        // The broker closes the channel for a CC that is no array. BCC is never delivered.
        let is_kept = |name: &str, value: &AMQPValue| match name {
            "CC" => value.as_array().is_some(),
            _ => keeps(name) && !is_per_delivery(name) && name != "BCC",
        };
        let kept = original.headers().iter().flatten();
        let kept = kept.filter(|(name, value)| is_kept(name.as_str(), value));
        let kept: BTreeMap<_, _> =
            kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        Self {
            original,
            user,
            headers: kept.into(),
            expiration: original.expiration().as_ref().map(ToString::to_string),
            is_made_persistent: false,
        }
    }

    pub fn for_replay(
        original: &'a BasicProperties,
        user: &'a str,
        declared: &[Declared],
        id: i64,
        now: Timestamp,
    ) -> Self {
        let mut draft = Self::keeping(original, user, |name| {
            !queues::describes_failure(declared, name)
                && name != UNROUTED_BY
                && name != COLLECTED_IN
        });
        let headers = &mut draft.headers;
        if headers.contains_key(RETRY_COUNT) {
            headers.insert(RETRY_COUNT.into(), AMQPValue::LongInt(0));
        }
        let replays = replay_count(&Properties::of_message(original)).saturating_add(1);
        headers.insert(REPLAYS.into(), AMQPValue::LongLongInt(replays));
        headers.insert(REPLAYED_AT.into(), AMQPValue::LongLongInt(now.0 / 1_000));
        draft.set_text(REPLAY_ID, &id.to_string());
        draft
    }

    pub fn for_move(original: &'a BasicProperties, user: &'a str) -> Self {
        Self::keeping(original, user, |name| name != PARKED_IN && name != ORIGIN)
    }

    /// Records the origin in headers if, in `target`, the copy would imply another origin or none.
    pub fn keep_origin(&mut self, declared: &[Declared], body: &[u8], origin: &Name, target: &str) {
        let copy = self.original.clone().with_headers(self.headers.clone());
        let implied = Letter::read(declared, &copy, body, Place::in_queue(target)).failure;
        if implied.and_then(|failure| failure.origin).as_ref() != Some(origin) {
            self.set_text(PARKED_IN, target);
            self.set_text(ORIGIN, origin);
        }
    }

    pub fn note_unrouted(&mut self, unrouted: &Unrouted) {
        self.set_text(UNROUTED_BY, &unrouted.exchange);
        self.set_text(COLLECTED_IN, &unrouted.collector);
    }

    fn set_text(&mut self, header: &str, text: &str) {
        self.headers.insert(header.into(), AMQPValue::LongString(text.into()));
    }

    /// Removes `CC`, as the default exchange would send a copy to each queue that the header names.
    pub fn without_cc(self) -> Self {
        let mut headers = self.headers.inner().clone();
        headers.remove("CC");
        Self { headers: headers.into(), ..self }
    }

    /// Keeps the time to live in a header, where the broker does not act on it.
    pub fn suspend_expiration(&mut self) {
        if let Some(expiration) = self.expiration.take() {
            self.set_text(EXPIRATION, &expiration);
        }
    }

    pub fn finish(mut self) -> BasicProperties {
        let original = self.original;
        let mut copy = BasicProperties::default();
        match original.user_id() {
            Some(id) if id.as_str() == self.user => copy = copy.with_user_id(id.clone()),
            // The broker closes the channel if `user_id` is not the publishing user.
            Some(id) => self.set_text(USER_ID, id.as_str()),
            None => {}
        }
        macro_rules! carry_over {
            ($($read:ident $write:ident),*) => {$(
                if let Some(value) = original.$read() {
                    copy = copy.$write(value.to_owned());
                }
            )*};
        }
        carry_over!(
            content_type with_content_type, content_encoding with_content_encoding, delivery_mode with_delivery_mode,
            priority with_priority, correlation_id with_correlation_id, reply_to with_reply_to,
            message_id with_message_id, timestamp with_timestamp, kind with_type, app_id with_app_id,
            cluster_id with_cluster_id
        );
        if let Some(expiration) = self.expiration {
            copy = copy.with_expiration(expiration.into());
        }
        if self.is_made_persistent {
            copy = copy.with_delivery_mode(PERSISTENT);
        }
        if self.headers.inner().is_empty() && original.headers().is_none() {
            copy
        } else {
            copy.with_headers(self.headers)
        }
    }
}
