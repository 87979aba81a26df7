//! Quarkus and SmallRye on Kafka, with `failure-strategy=dead-letter-queue`.

use super::names::topic_name;
use super::{Convention, FailureInfo, Holder, Order, OriginKind, values};
use crate::model::Name;
use crate::model::conventions::HeaderValue;

pub const CONVENTION: Convention = Convention {
    // The latest failure's headers are the first.
    read: |headers, _| read(|field| values::first(headers, &format!("dead-letter-{field}"))),
    adds: ADDED,
    holders: &[Holder::Prefix("dead-letter-topic-")],
    origin: OriginKind::Topic {
        markers: &["dead-letter-topic"],
        order: Order::Prepends,
        integers: &[],
        reset: |_| Vec::new(),
    },
};

/// A copy that kept `deserialization-failure-dlq` would be dead-lettered without being tried.
pub const ADDED: &[&str] = &["dead-letter-*", "delayed-retry-*", "deserialization-failure-*"];

/// `field` gives the value of a header by the end of its name.
pub fn read<'a>(field: impl Fn(&str) -> Option<HeaderValue<'a>>) -> Option<FailureInfo> {
    let topic = topic_name(field("topic")?.bytes()?).map(Name::from);
    let causes = ["cause-class-name", "exception-class-name", "reason"];
    let cause = causes.into_iter().find_map(|name| values::first_line(field(name)?.text()?));
    let text = ["cause", "reason"].into_iter().find_map(|name| field(name)?.text());
    Some(FailureInfo {
        partition: field("partition").and_then(values::partition),
        offset: field("offset").and_then(values::number),
        sent_at: field("original-timestamp").and_then(values::time),
        is_stamped_at_failure: true,
        ..FailureInfo::new(topic, cause).with_text(text)
    })
}
