//! Spring Kafka's `DeadLetterPublishingRecoverer`, which adds a set of headers at each failure.

use super::names::topic_name;
use super::{Convention, FailureInfo, Integer, Order, OriginKind, stack_trace};
use crate::model::conventions::Headers;
use crate::model::{Name, Timestamp};

pub const CONVENTION: Convention = Convention {
    read: |headers, _| read(headers, "kafka_dlt-", |name| headers.get(name)?.bytes()),
    adds: ADDED,
    holders: &[],
    origin: OriginKind::Topic {
        markers: &[
            "kafka_dlt-original-topic",
            "kafka_dlt-exception-*",
            "kafka_dlt-key-exception-*",
        ],
        order: Order::Appends,
        integers: &[
            ("kafka_dlt-original-partition", Integer::Int),
            ("kafka_dlt-original-offset", Integer::Long),
            ("kafka_dlt-original-timestamp", Integer::Long),
            ("kafka_replyPartition", Integer::Int),
        ],
        reset: |_| Vec::new(),
    },
};

/// Retry topics and the recoverer are often used together, so a replay removes the headers of both.
pub const ADDED: &[&str] = &[
    "kafka_dlt-*",
    "kafka_original-*",
    "kafka_exception-*",
    "kafka_key-exception-*",
    "retry_topic-*",
];

/// `pick` chooses among the values of a header that each failure has added to.
pub fn read<'a>(
    headers: &'a dyn Headers,
    prefix: &str,
    pick: impl Fn(&str) -> Option<&'a [u8]>,
) -> Option<FailureInfo> {
    let original = |field: &str| pick(&format!("{prefix}original-{field}"));
    let topic = topic_name(original("topic")?).map(Name::from);
    let exception = ["exception", "key-exception"].into_iter().find_map(|of| {
        let text = |field| headers.text(&format!("{prefix}{of}-{field}"));
        let root = text("stacktrace").and_then(stack_trace::root_cause);
        let class = root.or_else(|| text("cause-fqcn")).or_else(|| text("fqcn"))?;
        Some((class, text("stacktrace").and_then(stack_trace::root_text).or(text("message"))))
    });
    let (class, text) = exception.unzip();
    let long = |field| Some(i64::from_be_bytes(original(field)?.try_into().ok()?));
    Some(FailureInfo {
        partition: original("partition").and_then(|it| it.try_into().ok()).map(i32::from_be_bytes),
        offset: long("offset"),
        sent_at: long("timestamp").filter(|at| *at > 0).map(Timestamp::from_millis),
        is_stamped_at_failure: true,
        ..FailureInfo::new(topic, class).with_text(text.flatten())
    })
}
