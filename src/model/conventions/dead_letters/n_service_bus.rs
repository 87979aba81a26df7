//! NServiceBus, which sends failed messages to one error queue.

use super::names::queue_name;
use super::{Convention, FailureInfo, OriginKind};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &[
        "NServiceBus.FailedQ",
        "NServiceBus.TimeOfFailure",
        "NServiceBus.Retries",
        "NServiceBus.Retries.Timestamp",
        "NServiceBus.FLRetries",
        "NServiceBus.ExceptionInfo.*",
    ],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, _: &str) -> Option<FailureInfo> {
    let queue = headers.text("NServiceBus.FailedQ")?;
    let cause = headers.text("NServiceBus.ExceptionInfo.ExceptionType").unwrap_or("failed");
    Some(FailureInfo::new(queue_name(Some(queue)), Some(cause)))
}
