//! Kafka Streams from 4.2, with `errors.dead.letter.queue.topic.name`.

use super::names::topic_name;
use super::{Convention, FailureInfo, Order, OriginKind, Place, stack_trace, values};
use crate::model::Name;
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &["__streams.errors.*"],
    holders: &[],
    origin: OriginKind::Topic {
        markers: &["__streams.errors.*"],
        order: Order::Appends,
        integers: &[],
        reset: |_| Vec::new(),
    },
};

/// A failure in a punctuation has no record behind it, and so no topic.
fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let outermost = stack_trace::class(headers.text("__streams.errors.exception")?);
    let trace = headers.text("__streams.errors.stacktrace");
    let root_cause = trace.and_then(stack_trace::root_cause);
    let text = trace.and_then(stack_trace::root_text).or(headers.text("__streams.errors.message"));
    let topic = headers.get("__streams.errors.topic").and_then(|it| topic_name(it.bytes()?));
    Some(FailureInfo {
        partition: headers.get("__streams.errors.partition").and_then(values::partition),
        offset: headers.get("__streams.errors.offset").and_then(values::number),
        ..FailureInfo::new(topic.map(Name::from), root_cause.or(Some(outermost))).with_text(text)
    })
}
