//! Where a dead letter on Kafka came from and why, by the headers of the framework that wrote it.

use super::record_view::{RecordView, topic_name};
use super::stack_trace;
use crate::model::message::Typed;
use crate::model::{Name, Timestamp};

/// Our own header on a copy: the timestamp that the record first had, in milliseconds, as text.
pub const FIRST_TIMESTAMP: &str = "brokerscope-original-timestamp";

const LONGEST_CAUSE: usize = 200;
const SUFFIXES: [&str; 6] = ["-dlt", ".dlt", "_dlt", "-dlq", ".dlq", "_dlq"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    pub topic: Option<Name>,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    /// The timestamp that it had there.
    pub sent_at: Option<Timestamp>,
    pub cause: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Framework {
    SpringRecoverer,
    SpringRetryTopics,
    Connect,
    Eventsource,
}

impl Framework {
    const ALL: [Self; 4] =
        [Self::SpringRecoverer, Self::SpringRetryTopics, Self::Connect, Self::Eventsource];

    /// Each framework keeps a record's headers and appends its own, so the one whose headers come
    /// last wrote this dead letter.
    fn newest(record: RecordView) -> Option<Self> {
        let has_origin = |framework: &Self| record.header(framework.markers()[0]).is_some();
        record.headers.iter().rev().find_map(|(name, _)| {
            let is_named =
                |it: &Self| it.markers().iter().any(|it| name.starts_with(it.as_bytes()));
            Self::ALL.into_iter().filter(is_named).find(has_origin)
        })
    }

    /// The header that names the original topic, and how those that tell of the exception begin.
    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::SpringRecoverer => {
                &["kafka_dlt-original-topic", "kafka_dlt-exception-", "kafka_dlt-key-exception-"]
            }
            Self::SpringRetryTopics => {
                &["kafka_original-topic", "kafka_exception-", "kafka_key-exception-"]
            }
            Self::Connect => &["__connect.errors.topic", "__connect.errors.exception."],
            Self::Eventsource => &["dlq_original_topic", "dlq_error_"],
        }
    }

    /// Whether a failure adds this header.
    fn adds(self, name: &[u8]) -> bool {
        let prefixes: &[&str] = match self {
            Self::SpringRecoverer | Self::SpringRetryTopics => &[
                "kafka_dlt-",
                "kafka_original-",
                "kafka_exception-",
                "kafka_key-exception-",
                "retry_topic-",
            ],
            Self::Connect => &["__connect.errors."],
            Self::Eventsource if name == b"retry_count" || name == b"retry_after" => return true,
            Self::Eventsource => &["dlq_"],
        };
        prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
    }
}

/// The record's latest failure.
pub fn read(record: RecordView) -> Option<FailureInfo> {
    match Framework::newest(record)? {
        Framework::SpringRecoverer => spring(record, false),
        Framework::SpringRetryTopics => spring(record, true),
        Framework::Connect => connect(record),
        Framework::Eventsource => eventsource(record),
    }
}

/// The earliest timestamp that a record is known to have had.
pub fn first_timestamp(record: RecordView, failure: &FailureInfo) -> Option<Timestamp> {
    let noted = parsed(record, FIRST_TIMESTAMP).filter(|at| *at > 0).map(Timestamp::from_millis);
    noted.or(failure.sent_at).or(record.timestamp)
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

pub type OwnedHeaders = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// A record's headers for a fresh attempt: in order, without those that its latest failure added.
pub fn headers_for_replay(record: RecordView) -> OwnedHeaders {
    let framework = Framework::newest(record);
    let mut headers = headers_for_move(record);
    headers.retain(|(name, _)| !framework.is_some_and(|framework| framework.adds(name)));
    if framework == Some(Framework::Eventsource) {
        let replays = parsed::<u32>(record, "dlq_replay_count").unwrap_or(0).saturating_add(1);
        headers.push(("retry_count".into(), Some("0".into())));
        headers.push(("dlq_replay_count".into(), Some(replays.to_string().into())));
    }
    headers
}

/// All of a record's headers, so that its copy is still a dead letter of the same origin. A copy
/// gets a new timestamp, or retention could delete it at once, so the first goes into a header.
pub fn headers_for_move(record: RecordView) -> OwnedHeaders {
    let all = record.headers.iter();
    let mut headers: OwnedHeaders =
        all.map(|(name, value)| (name.to_vec(), value.map(<[u8]>::to_vec))).collect();
    if record.header(FIRST_TIMESTAMP).is_none()
        && let Some(at) = first_timestamp(record, &read(record).unwrap_or_default())
    {
        headers.push((FIRST_TIMESTAMP.into(), Some((at.0 / 1_000).to_string().into())));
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
fn spring(record: RecordView, is_retried: bool) -> Option<FailureInfo> {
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
        sent_at: original("timestamp")
            .and_then(long)
            .filter(|at| *at > 0)
            .map(Timestamp::from_millis),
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

    fn shown(headers: OwnedHeaders) -> String {
        let pairs = headers.into_iter().map(|(name, value)| [name, value.unwrap()].join(&b'='));
        String::from_utf8(pairs.collect::<Vec<_>>().join(&b' ')).unwrap()
    }

    fn replayed(headers: &[(&str, &[u8])]) -> String {
        shown(headers_for_replay(RecordView::of(&listed(headers))))
    }

    #[test]
    fn only_eventsource_letters_have_their_counters_touched() {
        let own: [(_, &[u8]); 2] = [("retry_count", b"3"), ("dlq_replay_count", b"1")];
        assert_eq!(replayed(&own), "retry_count=3 dlq_replay_count=1");
        let dead = [&own[..], &[("dlq_original_topic", b"t"), ("event_id", b"e")]].concat();
        assert_eq!(replayed(&dead), "event_id=e retry_count=0 dlq_replay_count=2");
    }

    #[test]
    fn the_framework_that_failed_last_names_the_origin() {
        let sets: [[(_, &[u8]); 2]; 4] = [
            [("kafka_dlt-original-topic", b"0"), ("kafka_dlt-exception-fqcn", b"E0")],
            [("kafka_original-topic", b"1"), ("kafka_exception-fqcn", b"E1")],
            [("__connect.errors.topic", b"2"), ("__connect.errors.exception.class.name", b"E2")],
            [("dlq_original_topic", b"3"), ("dlq_error_type", b"E3")],
        ];
        for older in &sets {
            for (number, newer) in sets.iter().enumerate() {
                assert_eq!(
                    told(&[*older, *newer].concat()),
                    format!("{number} None None E{number}")
                );
            }
        }
        let retried = [&sets[1][..], &[("kafka_dlt-original-consumer-group", b"g")]].concat();
        assert_eq!(told(&[&sets[0][..], &retried].concat()), "1 None None E1");
        assert_eq!(
            replayed(&[sets[0], sets[2]].concat()),
            "kafka_dlt-original-topic=0 kafka_dlt-exception-fqcn=E0"
        );
    }

    #[test]
    fn the_first_timestamp_outlasts_each_copy() {
        let sent_at = 7i64.to_be_bytes();
        let dead: [(_, &[u8]); 2] =
            [("kafka_dlt-original-topic", b"t"), ("kafka_dlt-original-timestamp", &sent_at)];
        assert_eq!(replayed(&dead), "brokerscope-original-timestamp=7");
        let dead_again = [&[(FIRST_TIMESTAMP, &b"5"[..])], &dead[..]].concat();
        assert_eq!(replayed(&dead_again), "brokerscope-original-timestamp=5");
        let headers = listed(&[("__connect.errors.topic", b"t")]);
        let moved = headers_for_move(RecordView {
            headers: &headers,
            timestamp: Some(Timestamp::from_millis(9)),
        });
        assert_eq!(shown(moved), "__connect.errors.topic=t brokerscope-original-timestamp=9");
    }
}
