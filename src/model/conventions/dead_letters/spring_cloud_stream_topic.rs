//! Spring Cloud Stream on Kafka, which sends a failed record to `error.<topic>.<group>`.

use super::names::topic_name;
use super::{
    Convention, FailureInfo, Holder, Integer, Order, OriginKind, Place, stack_trace, values,
};
use crate::model::Name;
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &[
        "x-original-topic",
        "x-original-partition",
        "x-original-offset",
        "x-original-timestamp",
        "x-original-timestamp-type",
        "x-exception-*",
    ],
    holders: &[Holder::LikelyPrefix("error.")],
    origin: OriginKind::Topic {
        markers: &["x-original-topic", "x-exception-*"],
        order: Order::Appends,
        integers: &[
            ("x-original-partition", Integer::Int),
            ("x-original-offset", Integer::Long),
            ("x-original-timestamp", Integer::Long),
        ],
        reset: |_| Vec::new(),
    },
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let topic = topic_name(headers.get("x-original-topic")?.bytes()?).map(Name::from);
    let trace = headers.text("x-exception-stacktrace");
    let class = trace.and_then(stack_trace::root_cause).or(headers.text("x-exception-fqcn"));
    let cause = class.or_else(|| values::first_line(headers.text("x-exception-message")?));
    // Applications also note the topic of a record that they only forward.
    let cause = cause.or(trace.map(stack_trace::class))?;
    let text = trace.and_then(stack_trace::root_text).or(headers.text("x-exception-message"));
    Some(FailureInfo {
        partition: headers.get("x-original-partition").and_then(values::partition),
        offset: headers.get("x-original-offset").and_then(values::number),
        sent_at: headers.get("x-original-timestamp").and_then(values::time),
        is_stamped_at_failure: true,
        ..FailureInfo::new(topic, Some(cause)).with_text(text)
    })
}
