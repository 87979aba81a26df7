//! eventsource-py on RabbitMQ, which publishes a failed event to `<queue>.dlq`.

use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, OriginKind, Place, values};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &["x-dlq-*", "x-last-retry-at"],
    holders: &[],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, place: Place) -> Option<FailureInfo> {
    let cause =
        headers.text("x-dlq-error-type").or(headers.text("x-dlq-reason").map(|_| FAILED))?;
    let origin = queue_name(place.queue.strip_suffix(".dlq"));
    Some(FailureInfo {
        failed_at: headers.get("x-dlq-timestamp").and_then(values::time),
        ..FailureInfo::new(origin, Some(cause)).with_text(headers.text("x-dlq-reason"))
    })
}
