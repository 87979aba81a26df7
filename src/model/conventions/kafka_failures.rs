//! Where a dead letter on Kafka came from and why, by the headers of the framework that wrote it.

use super::record_view::{RecordView, topic_name};
use super::stack_trace;
use crate::model::message::Typed;
use crate::model::{Micros, Name};

const LONGEST_CAUSE: usize = 200;
const SUFFIXES: [&str; 6] = ["-dlt", ".dlt", "_dlt", "-dlq", ".dlq", "_dlq"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    pub topic: Option<Name>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// The timestamp that it had there.
    pub sent_at: Option<Micros>,
    pub cause: Option<Name>,
}

pub fn read(record: RecordView) -> Option<FailureInfo> {
    spring(record).or_else(|| connect(record)).or_else(|| eventsource(record))
}

pub fn has_dead_letter_name(topic: &str) -> bool {
    let name = topic.to_ascii_lowercase();
    SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Spring Kafka still works on what is in these.
pub fn has_retry_name(topic: &str) -> bool {
    topic.trim_end_matches(|it: char| it.is_ascii_digit() || it == '-').ends_with("-retry")
}

/// Spring Kafka writes these as big-endian binary numbers, where others write text.
pub fn number(name: &str, value: &[u8]) -> Option<Typed> {
    let field = name.strip_prefix("kafka_dlt-").or(name.strip_prefix("kafka_")).unwrap_or(name);
    match field {
        _ if name == "retry_topic-attempts" => Some(Typed::Int(int(value)?)),
        _ if field == name => None,
        "original-partition" | "replyPartition" => Some(Typed::Int(int(value)?)),
        "original-offset" | "original-timestamp" => Some(Typed::Long(long(value)?)),
        _ => None,
    }
}

/// A record's headers for a fresh attempt: in order, without those that tell of its failure.
pub fn headers_for_replay(record: RecordView) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
    const PREFIXES: [&str; 6] = [
        "kafka_dlt-",
        "kafka_original-",
        "kafka_exception-",
        "kafka_key-exception-",
        "retry_topic-",
        "__connect.errors.",
    ];
    let is_eventsource = eventsource(record).is_some();
    let tells_of_failure = |name: &[u8]| {
        PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
            || is_eventsource
                && (name.starts_with(b"dlq_") || name == b"retry_count" || name == b"retry_after")
    };
    let kept = record.headers.iter().filter(|(name, _)| !tells_of_failure(name));
    let mut headers: Vec<_> =
        kept.map(|(name, value)| (name.to_vec(), value.map(<[u8]>::to_vec))).collect();
    if is_eventsource {
        let replays = parsed::<u32>(record, "dlq_replay_count").unwrap_or(0).saturating_add(1);
        headers.push(("retry_count".into(), Some("0".into())));
        headers.push(("dlq_replay_count".into(), Some(replays.to_string().into())));
    }
    headers
}

fn int(value: &[u8]) -> Option<i32> {
    Some(i32::from_be_bytes(value.try_into().ok()?))
}

fn long(value: &[u8]) -> Option<i64> {
    Some(i64::from_be_bytes(value.try_into().ok()?))
}

fn parsed<T: std::str::FromStr>(record: RecordView, name: &str) -> Option<T> {
    record.text(name)?.parse().ok()
}

fn cause(text: Option<&str>) -> Option<Name> {
    text.map(|text| text[..text.floor_char_boundary(LONGEST_CAUSE)].into())
}

/// The recoverer adds a set of headers at each failure, of which the last is this one's. Retry
/// topics lead back to the first, which is the topic that the application knows.
fn spring(record: RecordView) -> Option<FailureInfo> {
    let is_retried = record.header("kafka_original-topic").is_some();
    let prefix = if is_retried { "kafka_" } else { "kafka_dlt-" };
    let original = |field: &str| {
        let name = format!("{prefix}original-{field}");
        let mut values = record.values(&name);
        if is_retried { values.next() } else { values.next_back() }
    };
    let topic = topic_name(original("topic")?).map(Name::from);
    let exception = ["exception", "key-exception"].into_iter().find_map(|of| {
        let text = |field| record.text(&format!("{prefix}{of}-{field}"));
        let root = text("stacktrace").and_then(stack_trace::root_cause);
        root.or_else(|| text("cause-fqcn")).or_else(|| text("fqcn"))
    });
    Some(FailureInfo {
        topic,
        partition: original("partition").and_then(int),
        offset: original("offset").and_then(long),
        sent_at: original("timestamp").and_then(long).filter(|at| *at > 0).map(Micros::millis),
        cause: cause(exception),
    })
}

fn connect(record: RecordView) -> Option<FailureInfo> {
    let topic = topic_name(record.header("__connect.errors.topic")?).map(Name::from);
    let root =
        record.text("__connect.errors.exception.stacktrace").and_then(stack_trace::root_cause);
    Some(FailureInfo {
        topic,
        partition: parsed(record, "__connect.errors.partition"),
        offset: parsed(record, "__connect.errors.offset"),
        sent_at: record.timestamp,
        cause: cause(root.or(record.text("__connect.errors.exception.class.name"))),
    })
}

fn eventsource(record: RecordView) -> Option<FailureInfo> {
    Some(FailureInfo {
        topic: topic_name(record.header("dlq_original_topic")?).map(Name::from),
        partition: parsed(record, "dlq_original_partition"),
        offset: parsed(record, "dlq_original_offset"),
        sent_at: None,
        cause: cause(record.text("dlq_error_type").or(record.text("dlq_reason"))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::conventions::record_view::listed;

    fn told(headers: &[(&str, &[u8])]) -> String {
        let FailureInfo { topic, partition, offset, cause, .. } =
            read(RecordView::of(&listed(headers))).unwrap();
        format!("{topic:?} {partition:?} {offset:?} {cause:?}")
            .replace("Some", "")
            .replace(['(', ')', '"'], "")
    }

    #[test]
    fn four_bytes_are_a_number_for_spring_and_digits_for_the_others() {
        let spring: [(_, &[u8]); 5] = [
            ("kafka_dlt-original-topic", b"old"),
            ("kafka_dlt-original-topic", b"orders"),
            ("kafka_dlt-original-partition", b"1234"),
            ("kafka_dlt-exception-fqcn", b"Wrapper"),
            ("kafka_dlt-exception-cause-fqcn", b"Cause"),
        ];
        assert_eq!(told(&spring), "orders 825373492 None Cause");
        let connect: [(_, &[u8]); 4] = [
            ("__connect.errors.topic", b"orders"),
            ("__connect.errors.partition", b"1234"),
            ("__connect.errors.exception.class.name", b"DataException"),
            (
                "__connect.errors.exception.stacktrace",
                b"DataException\nCaused by: A: x\nCaused by: B: y",
            ),
        ];
        assert_eq!(told(&connect), "orders 1234 None B");
    }

    #[test]
    fn a_retried_record_leads_back_to_its_first_topic() {
        let headers: [(_, &[u8]); 3] = [
            ("kafka_original-topic", b"orders"),
            ("kafka_original-topic", b"orders-retry-0"),
            ("kafka_exception-fqcn", b"Boom"),
        ];
        assert_eq!(told(&headers), "orders None None Boom");
        assert!(has_retry_name("orders-retry-1000") && has_retry_name("orders-retry"));
        assert!(!has_retry_name("orders-retry-dlt") && has_dead_letter_name("orders.DLT"));
    }

    #[test]
    fn only_eventsource_letters_have_their_counters_touched() {
        let replayed = |headers: &[(&str, &[u8])]| {
            let headers = headers_for_replay(RecordView::of(&listed(headers)));
            let pairs = headers.into_iter().map(|(name, value)| [name, value.unwrap()].join(&b'='));
            String::from_utf8(pairs.collect::<Vec<_>>().join(&b' ')).unwrap()
        };
        let own: [(_, &[u8]); 2] = [("retry_count", b"3"), ("dlq_replay_count", b"1")];
        assert_eq!(replayed(&own), "retry_count=3 dlq_replay_count=1");
        let dead = [&own[..], &[("dlq_original_topic", b"t"), ("event_id", b"e")]].concat();
        assert_eq!(replayed(&dead), "event_id=e retry_count=0 dlq_replay_count=2");
    }
}
