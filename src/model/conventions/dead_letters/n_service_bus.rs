//! NServiceBus, which sends failed messages to one error queue.

use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, Holder, OriginKind, Place};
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
    holders: &[Holder::Named("error")],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let queue = headers.text("NServiceBus.FailedQ")?;
    let cause = headers.text("NServiceBus.ExceptionInfo.ExceptionType").unwrap_or(FAILED);
    Some(FailureInfo::new(queue_name(Some(queue)), Some(cause)))
}
