//! Spring Kafka's non-blocking retries, which pass a record through retry topics.

use super::{Convention, Integer, OriginKind, spring_kafka};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    // The first of each header names the topic that the application knows.
    read: |headers, _| spring_kafka::read(headers, "kafka_", |name| first_value(headers, name)),
    adds: spring_kafka::ADDED,
    origin: OriginKind::Topic {
        markers: &["kafka_original-topic", "kafka_exception-*", "kafka_key-exception-*"],
        integers: &[
            ("kafka_original-partition", Integer::Int),
            ("kafka_original-offset", Integer::Long),
            ("kafka_original-timestamp", Integer::Long),
            ("retry_topic-attempts", Integer::Int),
        ],
        reset: |_| Vec::new(),
    },
};

fn first_value<'a>(headers: &'a dyn Headers, wanted: &str) -> Option<&'a [u8]> {
    let mut first = None;
    headers.visit(&mut |name, value| {
        if first.is_none() && name == wanted {
            first = value.bytes();
        }
    });
    first
}
