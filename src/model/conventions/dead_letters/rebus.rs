//! Rebus, which sends failed messages to one error queue.

use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, Holder, OriginKind, Place, stack_trace};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    // A copy that kept either count would be given up without being tried.
    adds: &["rbs2-source-queue", "rbs2-error-details", "rbs2-delivery-count", "rbs2-defer-count"],
    holders: &[Holder::Named("error")],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let queue = headers.text("rbs2-source-queue")?;
    let details = headers.text("rbs2-error-details");
    let cause = details.and_then(stack_trace::dotnet_root_cause).or(Some(FAILED));
    let text = details.and_then(stack_trace::dotnet_root_text);
    Some(FailureInfo::new(queue_name(Some(queue)), cause).with_text(text))
}
