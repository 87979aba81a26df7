//! eventsource-py on RabbitMQ, which publishes a failed event to `<queue>.dlq`.

use super::names::queue_name;
use super::{Convention, FailureInfo, OriginKind};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention =
    Convention { read, adds: &["x-dlq-*", "x-last-retry-at"], origin: OriginKind::Queue };

fn read(headers: &dyn Headers, holder: &str) -> Option<FailureInfo> {
    let cause =
        headers.text("x-dlq-error-type").or(headers.text("x-dlq-reason").map(|_| "failed"))?;
    Some(FailureInfo::new(queue_name(holder.strip_suffix(".dlq")), Some(cause)))
}
