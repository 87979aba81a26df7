//! eventsource-py on RabbitMQ, which publishes a failed event to `<queue>.dlq`.

use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, OriginKind, Place};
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
    Some(FailureInfo::new(queue_name(place.queue.strip_suffix(".dlq")), Some(cause)))
}
