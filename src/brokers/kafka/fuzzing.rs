//! Dead letters' headers, from any bytes.

use super::record::{Record, topic_name};
use super::view::{Conventions, moment};
use crate::fuzzing::{NOW, headers, track_alone};
use crate::model::Observation;
use crate::model::conventions::kafka_failures;

const NAMES: [&str; 24] = [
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
];

pub fn dead_letter(bytes: &[u8]) {
    let mut record = Record::default();
    for (name, kind, value) in headers(bytes, &NAMES) {
        kafka_failures::number(name, value);
        record.headers.push((name.as_bytes(), (kind > 0).then_some(value)));
    }
    kafka_failures::headers_for_replay(record.view());
    let Some(failure) = kafka_failures::read(record.view()) else { return };
    let Some(origin) = failure.topic else { return };
    assert!(topic_name(origin.as_bytes()).is_some(), "a replay could go to {origin:?}");
    record.timestamp = failure.sent_at;
    let (conventions, place) = (Conventions::default(), failure.partition.zip(failure.offset));
    let (topic_context, sent) = (conventions.topic_context(&origin), moment(&record, None, NOW));
    let request = conventions.event(&topic_context, place.unwrap_or_default(), &record, sent);
    track_alone(request.map(|it| Observation::Message(it.into())));
}
