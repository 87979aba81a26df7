//! eventsource-py on Kafka.

use super::names::topic_name;
use super::{Convention, FailureInfo, Order, OriginKind, Place};
use crate::model::Name;
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &["dlq_*", "retry_count", "retry_after"],
    holders: &[],
    origin: OriginKind::Topic {
        markers: &["dlq_original_topic", "dlq_error_*"],
        order: Order::Appends,
        integers: &[],
        reset,
    },
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let topic = topic_name(headers.get("dlq_original_topic")?.bytes()?).map(Name::from);
    Some(FailureInfo {
        partition: headers.text("dlq_original_partition").and_then(|it| it.parse().ok()),
        offset: headers.text("dlq_original_offset").and_then(|it| it.parse().ok()),
        is_stamped_at_failure: true,
        ..FailureInfo::new(topic, headers.text("dlq_error_type").or(headers.text("dlq_reason")))
            .with_text(headers.text("dlq_error_message"))
    })
}

/// The library's own replay starts the retries afresh, and counts the replay.
fn reset(headers: &dyn Headers) -> Vec<(&'static str, String)> {
    let replays: u32 = headers.text("dlq_replay_count").and_then(|it| it.parse().ok()).unwrap_or(0);
    vec![
        ("retry_count", "0".to_owned()),
        ("dlq_replay_count", replays.saturating_add(1).to_string()),
    ]
}
