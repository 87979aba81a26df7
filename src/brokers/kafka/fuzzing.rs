//! A fuzz target that reads arbitrary bytes as a dead letter's headers.

use super::dlq::headers;
use super::view::{Conventions, time_bounds};
use crate::fuzzing::{NOW, headers, track_alone};
use crate::model::Observation;
use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::conventions::dead_letters::topics;
use crate::protocols::kafka_record::Record;

const NAMES: [&str; 37] = [
    "kafka_dlt-original-topic",
    "kafka_dlt-original-partition",
    "kafka_dlt-original-offset",
    "kafka_dlt-original-timestamp",
    "kafka_dlt-exception-stacktrace",
    "kafka_dlt-key-exception-fqcn",
    "kafka_original-topic",
    "kafka_original-offset",
    "kafka_exception-cause-fqcn",
    "retry_topic-attempts",
    "__connect.errors.topic",
    "__connect.errors.partition",
    "__connect.errors.offset",
    "__connect.errors.exception.stacktrace",
    "dlq_original_topic",
    "dlq_original_partition",
    "dlq_original_offset",
    "dlq_error_type",
    "dlq_reason",
    "dlq_replay_count",
    "retry_count",
    "kafka_correlationId",
    "kafka_replyTopic",
    "traceparent",
    "dead-letter-topic",
    "dead-letter-partition",
    "dead-letter-offset",
    "dead-letter-reason",
    "delayed-retry-topic",
    "delayed-retry-original-timestamp",
    "x-original-topic",
    "x-original-partition",
    "x-original-offset",
    "x-original-timestamp",
    "x-exception-message",
    "__streams.errors.topic",
    "__streams.errors.exception",
];

pub fn dead_letter(bytes: &[u8]) {
    let mut record = Record::default();
    for (name, kind, value) in headers(bytes, &NAMES) {
        topics::integer(name, value);
        record.headers.push((name.as_bytes(), (kind > 0).then_some(value)));
    }
    headers::for_replay(&[], &record);
    let Some(failure) = topics::read(&[], &record) else { return };
    let Some(origin) = failure.origin else { return };
    assert!(topic_name(origin.as_bytes()).is_some(), "a replay could go to {origin:?}");
    record.timestamp = failure.sent_at;
    let conventions = Conventions::default();
    let place = failure.partition.zip(failure.offset);
    let topic_context = conventions.topic_context(&origin);
    let sent = time_bounds(&record, None, NOW);
    let request = conventions.event(&topic_context, place.unwrap_or_default(), &record, sent);
    track_alone(request.map(|it| Observation::Message(it.into())));
}
