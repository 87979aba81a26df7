//! The headers of a dead letter's copy.

use crate::model::Timestamp;
use crate::model::conventions::Headers;
use crate::model::conventions::dead_letters::topics::{self, ReplayEdit};
use crate::model::conventions::dead_letters::{Declared, FailureInfo};
use crate::protocols::kafka_record::Record;

/// Our own header on a copy: the timestamp that the record first had, in milliseconds, as text.
pub const FIRST_TIMESTAMP: &str = "brokerscope-original-timestamp";

/// Our own last header on a copy that is still a dead letter: when it failed, in the same form.
const FAILED_AT: &str = "brokerscope-failed-at";

pub type OwnedHeaders = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// The earliest timestamp that a record is known to have had.
pub fn first_timestamp(record: &Record, failure: &FailureInfo) -> Option<Timestamp> {
    noted(record, FIRST_TIMESTAMP).or(failure.sent_at).or(failure.failed_at).or(record.timestamp)
}

/// When a record was dead-lettered. A later failure adds its headers after ours, which is then stale.
pub fn died_at(record: &Record, failure: &FailureInfo) -> Option<Timestamp> {
    let is_copy = record.headers.last().is_some_and(|(name, _)| *name == FAILED_AT.as_bytes());
    let stamped = if is_copy { noted(record, FAILED_AT) } else { record.timestamp };
    failure.failed_at.or(stamped.filter(|_| failure.is_stamped_at_failure))
}

fn noted(record: &Record, header: &str) -> Option<Timestamp> {
    record.text(header)?.parse().ok().filter(|millis| *millis > 0).map(Timestamp::from_millis)
}

/// A record's headers for a fresh attempt: in order, without those that its latest failure added.
pub fn for_replay(declared: &[Declared], record: &Record) -> OwnedHeaders {
    let edit = ReplayEdit::of(declared, record);
    let mut headers = for_move(declared, record);
    headers.retain(|(name, _)| !edit.removes(name) && name != FAILED_AT.as_bytes());
    headers.extend(edit.added.into_iter().map(|(name, value)| (name.into(), Some(value.into()))));
    headers
}

/// All of a record's headers, so that its copy is still a dead letter of the same origin. A copy
/// gets a new timestamp, or retention could delete it at once, so the original times go into
/// headers.
pub fn for_move(declared: &[Declared], record: &Record) -> OwnedHeaders {
    let all = record.headers.iter().filter(|(name, _)| *name != FAILED_AT.as_bytes());
    let mut headers: OwnedHeaders =
        all.map(|(name, value)| (name.to_vec(), value.map(<[u8]>::to_vec))).collect();
    let failure = topics::read(declared, record).unwrap_or_default();
    let first =
        first_timestamp(record, &failure).filter(|_| record.header(FIRST_TIMESTAMP).is_none());
    let died = died_at(record, &failure).filter(|_| failure.failed_at.is_none());
    for (name, time) in [(FIRST_TIMESTAMP, first), (FAILED_AT, died)] {
        headers.extend(time.map(|at| (name.into(), Some((at.0 / 1_000).to_string().into()))));
    }
    headers
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(headers: &[(&str, &[u8])]) -> String {
        let FailureInfo { origin, partition, offset, cause, .. } =
            topics::read(&[], &Record::with_headers(headers)).unwrap();
        format!("{origin:?} {partition:?} {offset:?} {cause:?}")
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
    }

    fn shown(headers: OwnedHeaders) -> String {
        let pairs = headers.into_iter().map(|(name, value)| [name, value.unwrap()].join(&b'='));
        String::from_utf8(pairs.collect::<Vec<_>>().join(&b' ')).unwrap()
    }

    fn replayed(headers: &[(&str, &[u8])]) -> String {
        shown(for_replay(&[], &Record::with_headers(headers)))
    }

    #[test]
    fn only_eventsource_dead_letters_have_their_counters_touched() {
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
    fn a_framework_that_prepends_is_ordered_by_the_topic_that_it_failed_in() {
        let both = |quarkus: &str, spring: &str| {
            told(&[
                ("dead-letter-topic", quarkus.as_bytes()),
                ("dead-letter-topic", b"older"),
                ("kafka_dlt-original-topic", spring.as_bytes()),
            ])
        };
        assert_eq!(both("orders-dlt", "orders"), "orders-dlt None None None");
        assert_eq!(both("orders", "dead-letter-topic-a"), "dead-letter-topic-a None None None");
        assert_eq!(both("orders", "invoices"), "None None None None");
    }

    #[test]
    fn a_record_from_quarkus_retry_topics_starts_afresh_in_its_first_topic() {
        let headers: [(_, &[u8]); 6] = [
            ("delayed-retry-topic", b"orders_retry_2000"),
            ("delayed-retry-exception-class-name", b"Boom"),
            ("delayed-retry-topic", b"orders"),
            ("delayed-retry-partition", b"2"),
            ("delayed-retry-count", b"3"),
            ("tenant", b"north"),
        ];
        assert_eq!(told(&headers), "orders 2 None Boom");
        assert_eq!(replayed(&headers), "tenant=north");
    }

    #[test]
    fn the_first_timestamp_outlasts_each_copy() {
        let sent_at = 7i64.to_be_bytes();
        let dead: [(_, &[u8]); 2] =
            [("kafka_dlt-original-topic", b"t"), ("kafka_dlt-original-timestamp", &sent_at)];
        assert_eq!(replayed(&dead), "brokerscope-original-timestamp=7");
        let dead_again = [&[(FIRST_TIMESTAMP, &b"5"[..])], &dead[..]].concat();
        assert_eq!(replayed(&dead_again), "brokerscope-original-timestamp=5");
        let record = Record::with_headers(&[("__connect.errors.topic", b"t")]);
        let moved = for_move(&[], &Record { timestamp: Some(Timestamp::from_millis(9)), ..record });
        assert_eq!(shown(moved), "__connect.errors.topic=t brokerscope-original-timestamp=9");
    }
}
