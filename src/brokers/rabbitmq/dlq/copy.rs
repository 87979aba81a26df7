//! What changes in a message that is moved or replayed.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde::{Deserialize, Serialize};

use crate::brokers::rabbitmq::contents::PERSISTENT;
use crate::brokers::rabbitmq::view::{REPLAYS, is_per_delivery, replay_count};
use crate::model::conventions::dead_letters::FailureInfo;
use crate::model::conventions::dead_letters::queues::{self, ORIGIN, PARKED_IN};
use crate::model::{Name, Timestamp};
use crate::protocols::amqp091::Properties;
use crate::protocols::amqp091::fields::{list, text_of};

/// Has the same value on both copies if a crash makes a replay send a message twice.
pub const REPLAY_ID: &str = "x-brokerscope-replay-id";
/// The time of the replay, in milliseconds since the epoch.
pub const REPLAYED_AT: &str = "x-brokerscope-replayed-at";
const USER_ID: &str = "x-brokerscope-user-id";
const EXPIRATION: &str = "x-brokerscope-expiration";
/// Reset in a replay, or eventsource-py would give the message up again at its first failure.
const RETRY_COUNT: &str = "x-retry-count";

/// The routing keys that a preview needs in order to follow a message's copy. Stored as JSON in a
/// summary's `handle`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Routing {
    /// `None` if all that is known is that the message was sent straight to a queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Name>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cc: Vec<Name>,
}

impl Routing {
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
        }
    }

    /// The copy's routing key, then its `CC` keys.
    pub fn keys(&self, target: &Name) -> Vec<Name> {
        [self.key.as_ref().unwrap_or(target)].into_iter().chain(&self.cc).cloned().collect()
    }
}

pub fn failure(properties: &BasicProperties, holder: &str) -> Option<FailureInfo> {
    queues::read(properties.headers().as_ref()?, holder)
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
        id: i64,
        now: Timestamp,
    ) -> Self {
        let mut draft = Self::keeping(original, user, |name| !queues::describes_failure(name));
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

    /// Records the origin in headers if the target's name would imply another origin, or none.
    pub fn for_move(
        original: &'a BasicProperties,
        user: &'a str,
        origin: Option<&Name>,
        target: &str,
    ) -> Self {
        let mut draft = Self::keeping(original, user, |name| name != PARKED_IN && name != ORIGIN);
        let in_target = queues::read(&draft.headers, target).and_then(|failure| failure.origin);
        if let Some(origin) = origin.filter(|origin| Some(*origin) != in_target.as_ref()) {
            draft.set_text(PARKED_IN, target);
            draft.set_text(ORIGIN, origin);
        }
        draft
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
