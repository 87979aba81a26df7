//! RabbitMQ's own `x-death` header.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::FailureInfo;
use super::holders::is_named_for_waiting;
use super::names::{queue_name, routing_key};
use crate::model::conventions::{HeaderValue, Headers};
use crate::model::{Name, Timestamp};

/// `retry-count` is the counter that retry loops over a delay queue keep by hand.
pub const HEADERS: &[&str] = &["x-death", "x-first-death-*", "x-last-death-*", "retry-count"];

/// Entries are newest first. A delay queue's entry may come before or after the work queue's, so a
/// rejection by a consumer counts first. Among expiries, the newest outside a delay queue counts.
pub fn read(headers: &dyn Headers) -> Option<FailureInfo> {
    let entries = headers.items("x-death").into_iter().filter_map(|item| item.table());
    let entry = entries.min_by_key(|entry| match entry.text("reason") {
        Some("rejected" | "delivery_limit") => 0,
        Some("maxlen") => 1,
        _ if !is_named_for_waiting(entry.text("queue").unwrap_or_default()) => 2,
        _ => 3,
    })?;
    let reason = entry.text("reason").unwrap_or("unknown");
    Some(FailureInfo {
        failed_at: entry.get("time").and_then(|time| time.number()).map(Timestamp::from_seconds),
        routing_key: entry.items("routing-keys").first().copied().and_then(original_key),
        expiration: entry.text("original-expiration").and_then(|millis| millis.parse().ok()),
        ..FailureInfo::new(queue_name(entry.text("queue")), Some(reason))
    })
}

/// RabbitMQ 3.13 rewrites a key that is not UTF-8 when a dead letter is published, as in a move.
fn original_key(recorded: HeaderValue) -> Option<Name> {
    let encoded = recorded.text().and_then(|text| text.strip_prefix("Not UTF-8, base64 is: "));
    let decoded = encoded.and_then(|text| BASE64_STANDARD.decode(text.replace('\n', "")).ok());
    routing_key(Some(decoded.as_deref().map_or(recorded, HeaderValue::Bytes)))
}
