//! Kafka Connect, with `errors.deadletterqueue.context.headers.enable`.

use super::names::topic_name;
use super::{Convention, FailureInfo, Order, OriginKind, Place, stack_trace};
use crate::model::Name;
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &["__connect.errors.*"],
    holders: &[],
    origin: OriginKind::Topic {
        markers: &["__connect.errors.topic", "__connect.errors.exception.*"],
        order: Order::Appends,
        integers: &[],
        reset: |_| Vec::new(),
    },
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let topic = topic_name(headers.get("__connect.errors.topic")?.bytes()?).map(Name::from);
    let trace = headers.text("__connect.errors.exception.stacktrace");
    let root_cause = trace.and_then(stack_trace::root_cause);
    let text = trace.and_then(stack_trace::root_text);
    let text = text.or(headers.text("__connect.errors.exception.message"));
    let cause = root_cause.or(headers.text("__connect.errors.exception.class.name"));
    Some(FailureInfo {
        partition: headers.text("__connect.errors.partition").and_then(|it| it.parse().ok()),
        offset: headers.text("__connect.errors.offset").and_then(|it| it.parse().ok()),
        ..FailureInfo::new(topic, cause).with_text(text)
    })
}
