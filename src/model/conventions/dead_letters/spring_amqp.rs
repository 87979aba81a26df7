//! Spring AMQP's `RepublishMessageRecoverer`, which records the exchange and key but no queue.

use super::names::routing_key;
use super::{Convention, FAILED, FailureInfo, OriginKind, stack_trace, values};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read: |headers, _| read(headers),
    adds: ADDED,
    holders: &[],
    origin: OriginKind::Queue,
};

pub const ADDED: &[&str] = &["x-exception-*", "x-original-exchange"];

/// From 4.0.5 there is no stack trace by default, and an exception with no text leaves no cause.
pub fn read(headers: &dyn Headers) -> Option<FailureInfo> {
    let key = headers.get("x-original-routingKey");
    let trace = headers.text("x-exception-stacktrace");
    let text = headers.text("x-exception-message");
    if key.is_none() && trace.or(text).is_none() {
        return None;
    }
    // The outermost exception is always the listener container's own.
    let class = trace.map(|it| stack_trace::root_cause(it).unwrap_or(stack_trace::class(it)));
    let cause = class.or_else(|| values::first_line(text?)).unwrap_or(FAILED);
    let exchange = headers.text("x-original-exchange");
    let text = trace.and_then(stack_trace::root_text).or(text);
    Some(FailureInfo::of_route(exchange, routing_key(key), Some(cause)).with_text(text))
}
