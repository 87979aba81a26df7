//! Spring Kafka's non-blocking retries, which pass a record through retry topics.

use super::{Convention, Integer, Order, OriginKind, spring_kafka, values};

pub const CONVENTION: Convention = Convention {
    // The first of each header names the topic that the application knows.
    read: |headers, _| {
        spring_kafka::read(headers, "kafka_", |name| values::first(headers, name)?.bytes())
    },
    adds: spring_kafka::ADDED,
    holders: &[],
    origin: OriginKind::Topic {
        markers: &["kafka_original-topic", "kafka_exception-*", "kafka_key-exception-*"],
        order: Order::Appends,
        integers: &[
            ("kafka_original-partition", Integer::Int),
            ("kafka_original-offset", Integer::Long),
            ("kafka_original-timestamp", Integer::Long),
            ("retry_topic-attempts", Integer::Int),
        ],
        reset: |_| Vec::new(),
    },
};
