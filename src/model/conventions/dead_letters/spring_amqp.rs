//! Spring AMQP's `RepublishMessageRecoverer`.

use super::names::queue_name;
use super::{Convention, FailureInfo, OriginKind, stack_trace};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention =
    Convention { read, adds: &["x-exception-*", "x-original-exchange"], origin: OriginKind::Queue };

fn read(headers: &dyn Headers, _: &str) -> Option<FailureInfo> {
    let trace = headers
        .text("x-exception-stacktrace")
        .or(headers.text("x-exception-message").map(|_| "failed"))?;
    // The outermost exception is always the listener container's own.
    let cause = Some(stack_trace::root_cause(trace).unwrap_or(stack_trace::class(trace)));
    Some(match (headers.text("x-original-exchange"), headers.text("x-original-routingKey")) {
        (Some(""), key) => FailureInfo::new(queue_name(key), cause),
        (Some(exchange), key) => FailureInfo {
            route: Some((exchange.into(), key.unwrap_or_default().into())),
            ..FailureInfo::new(None, cause)
        },
        (None, _) => FailureInfo::new(None, cause),
    })
}
