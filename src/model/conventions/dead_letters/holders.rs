//! What the name of a queue or topic says about the messages in it.

use super::{CONVENTIONS, Declared, Holder, OriginKind};

const TOPIC_SUFFIXES: [&str; 6] = ["-dlt", ".dlt", "_dlt", "-dlq", ".dlq", "_dlq"];
const SEPARATORS: [char; 3] = ['.', '-', '_'];
/// After the name of the queue that failed, these name the queue in which a retry loop leaves what
/// it has given up. They are in lower case, and without separators.
const PARKING_WORDS: [&str; 9] = [
    "error",
    "errors",
    "parking",
    "parkinglot",
    "parked",
    "poison",
    "dead",
    "deadletter",
    "dlqparkinglot",
];
/// One of these in a name confirms other signs that a queue holds failed messages.
const FAILURE_WORDS: [&str; 10] =
    ["dlq", "dlx", "dead", "error", "fail", "park", "poison", "expir", "unrout", "alternate"];
/// A queue with one of these in its name keeps messages for later, and does no work on them.
const WAITING_WORDS: [&str; 6] = ["delay", "wait", "retry", "dlq", "dead", "park"];
const DELAY_WORDS: [&str; 6] = ["delay", "delayed", "retry", "retries", "wait", "backoff"];
/// The queues with which NServiceBus and Celery delay messages. They lead to every work queue.
const SHARED_DELAY_PREFIXES: [&str; 3] = ["nsb.v2.delay-", "nsb.delay-", "celery_delayed_"];

fn holders(of_topics: bool) -> impl Iterator<Item = &'static Holder> {
    let is_wanted = move |origin| matches!(origin, &OriginKind::Topic { .. }) == of_topics;
    CONVENTIONS.iter().filter(move |it| is_wanted(&it.origin)).flat_map(|it| it.holders)
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.to_ascii_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// Whether a queue of this name takes dead letters, whatever other queues there are.
pub fn is_error_queue(declared: &[Declared], queue: &str) -> bool {
    holders(false).any(|holder| matches!(holder, Holder::Named(name) if *name == queue))
        || declared.iter().any(|it| !it.is_for_topics() && it.is_holder(queue))
}

/// The queue that a dead-letter queue is named after, if its name ends in `dlq`.
pub fn dlq_stem(queue: &str) -> Option<&str> {
    queue.strip_suffix("dlq")?.strip_suffix(SEPARATORS)
}

/// The queue whose failures a framework would put in a queue of this name.
pub fn error_stem(queue: &str) -> Option<&str> {
    holders(false).find_map(|holder| match holder {
        Holder::AfterOrigin(suffix) => queue.strip_suffix(suffix),
        _ => None,
    })
}

/// The queues whose retry loop might park its failures in a queue of this name.
pub fn parking_stems(queue: &str) -> impl Iterator<Item = &str> {
    queue.rmatch_indices(SEPARATORS).take(3).filter_map(|(index, _)| {
        let (stem, rest) = queue.split_at(index);
        let letters = rest.chars().filter(|it| !SEPARATORS.contains(it));
        let letters = letters.map(|it| it.to_ascii_lowercase());
        PARKING_WORDS.iter().any(|word| letters.clone().eq(word.chars())).then_some(stem)
    })
}

/// Whether `holder` is named as a queue for the failures of `queue` alone.
pub fn is_named_after(holder: &str, queue: &str) -> bool {
    let stems = dlq_stem(holder).into_iter().chain(error_stem(holder));
    stems.chain(parking_stems(holder)).any(|stem| stem == queue)
}

pub fn is_named_for_failures(queue: &str) -> bool {
    has_word(queue, &FAILURE_WORDS)
}

pub fn is_named_for_waiting(queue: &str) -> bool {
    has_word(queue, &WAITING_WORDS)
}

pub fn is_shared_delay_queue(queue: &str) -> bool {
    SHARED_DELAY_PREFIXES.iter().any(|prefix| queue.starts_with(prefix))
}

/// Whether a queue or topic is named as one in which messages wait until they are due, such as
/// `orders.retry.30s` or Dramatiq's `default.DQ`. `flight-delay-events` is not.
pub fn is_delay_name(name: &str) -> bool {
    let is_duration =
        |word: &&str| word.is_empty() || word.starts_with(|it: char| it.is_ascii_digit());
    let is_one_of = |word: Option<&str>, words: &[&str]| {
        word.is_some_and(|word| words.iter().any(|it| it.eq_ignore_ascii_case(word)))
    };
    let is_filler = |word: &&str| is_duration(word) || is_one_of(Some(word), &["queue", "q"]);
    let mut words = name.split(SEPARATORS).filter(|word| !is_filler(word));
    name.ends_with(".DQ")
        || is_shared_delay_queue(name)
        || is_one_of(words.next_back(), &DELAY_WORDS)
        || name.split_once('.').is_some_and(|(first, _)| is_one_of(Some(first), &DELAY_WORDS))
}

/// Whether a topic's name ends as that of one topic's dead-letter topic does.
pub fn has_dead_letter_suffix(topic: &str) -> bool {
    let name = topic.to_ascii_lowercase();
    TOPIC_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether a framework or the user keeps dead letters in a topic of this name.
pub fn is_error_topic(declared: &[Declared], topic: &str) -> bool {
    holders(true).any(|it| matches!(it, Holder::Prefix(prefix) if topic.starts_with(prefix)))
        || declared.iter().any(|it| it.is_for_topics() && it.is_holder(topic))
}

/// Whether a topic's name is reason enough to sample its records for dead letters.
pub fn is_likely_dead_letter_topic(topic: &str) -> bool {
    holders(true).any(|it| matches!(it, Holder::LikelyPrefix(prefix) if topic.starts_with(prefix)))
}

/// Spring Kafka and Quarkus still work on the records in a retry topic, so they are not dead
/// letters.
pub fn has_retry_name(topic: &str) -> bool {
    let stem = topic.trim_end_matches(|it: char| it.is_ascii_digit() || it == '-');
    stem.ends_with("-retry") || stem.ends_with("_retry_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parking_queue_is_named_after_its_work_queue() {
        for holder in
            ["a.b-error", "a.b.parkingLot", "a.b.dlq.parking-lot", "a.b_skipped", "a.b.dlq"]
        {
            assert!(is_named_after(holder, "a.b"), "{holder}");
        }
        for holder in ["a.b-retry", "a.b.failed", "a.berror", "a.b.error.reports", "a.bc.dlq"] {
            assert!(!is_named_after(holder, "a.b"), "{holder}");
        }
    }

    #[test]
    fn a_delay_queue_is_known_by_the_end_or_the_start_of_its_name() {
        for name in [
            "default.DQ",
            "a.retry.30s",
            "a-retry-1000",
            "a_retry_2000",
            "delay.a",
            "a.Wait.queue",
            "celery_delayed_7",
        ] {
            assert!(is_delay_name(name), "{name}");
        }
        for name in [
            "flight-delay-events",
            "waitlist",
            "a-retry-dlt",
            "retry-policy-changes",
            "a.dq",
            "7",
            "",
        ] {
            assert!(!is_delay_name(name), "{name}");
        }
    }

    #[test]
    fn a_retry_topic_is_no_dead_letter_topic() {
        for topic in ["orders-retry-1000", "orders-retry", "orders_retry_2000"] {
            assert!(has_retry_name(topic) && !has_dead_letter_suffix(topic), "{topic}");
        }
        for topic in ["orders-retry-dlt", "orders.DLT"] {
            assert!(!has_retry_name(topic) && has_dead_letter_suffix(topic), "{topic}");
        }
    }
}
