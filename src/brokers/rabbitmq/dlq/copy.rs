//! What changes in a message that is moved or replayed.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::summary::is_per_delivery;
use crate::brokers::rabbitmq::headers::{Envelope, REPLAYS};
use crate::model::Micros;
use crate::model::conventions::rabbitmq as conventions;

/// The same on the two copies that a crash can leave.
pub const REPLAY_ID: &str = "x-brokerscope-replay-id";
/// In milliseconds.
pub const REPLAYED_AT: &str = "x-brokerscope-replayed-at";
const USER_ID: &str = "x-brokerscope-user-id";
/// eventsource-py would give a message up again at its first failure.
const RETRY_COUNT: &str = "x-retry-count";

/// For a message that is to reach one queue, and be published by `user`.
pub fn for_one_queue(original: &BasicProperties, user: &str) -> BasicProperties {
    rebuilt(original, user, |_| true)
}

pub fn for_replay(original: &BasicProperties, user: &str, id: i64, now: Micros) -> BasicProperties {
    let copy = rebuilt(original, user, |name| !conventions::describes_failure(name));
    let mut headers = copy.headers().clone().unwrap_or_default();
    if headers.contains_key(RETRY_COUNT) {
        headers.insert(RETRY_COUNT.into(), AMQPValue::LongInt(0));
    }
    headers.insert(
        REPLAYS.into(),
        AMQPValue::LongLongInt(Envelope::of_message(original).replays().saturating_add(1)),
    );
    headers.insert(REPLAY_ID.into(), AMQPValue::LongString(id.to_string().into()));
    headers.insert(REPLAYED_AT.into(), AMQPValue::LongLongInt(now.0 / 1_000));
    copy.with_headers(headers)
}

fn rebuilt(
    original: &BasicProperties,
    user: &str,
    keeps: impl Fn(&str) -> bool,
) -> BasicProperties {
    // CC and BCC would route it to further queues.
    let is_kept =
        |name: &str| keeps(name) && !is_per_delivery(name) && !matches!(name, "CC" | "BCC");
    let kept = original.headers().iter().flatten().filter(|(name, _)| is_kept(name.as_str()));
    let mut headers = FieldTable::from(
        kept.map(|(name, value)| (name.clone(), value.clone()))
            .collect::<std::collections::BTreeMap<_, _>>(),
    );
    let mut copy = BasicProperties::default();
    match original.user_id() {
        Some(id) if id.as_str() == user => copy = copy.with_user_id(id.clone()),
        // The broker would close the channel.
        Some(id) => drop(headers.insert(USER_ID.into(), AMQPValue::LongString(id.as_str().into()))),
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
        expiration with_expiration, message_id with_message_id, timestamp with_timestamp, kind with_type,
        app_id with_app_id, cluster_id with_cluster_id
    );
    if headers.inner().is_empty() && original.headers().is_none() {
        copy
    } else {
        copy.with_headers(headers)
    }
}
