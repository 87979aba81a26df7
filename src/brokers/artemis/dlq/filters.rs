//! Filters that select messages by their handles.
//!
//! No filter can name the broker's own message id, so a job selects a message by a *handle*. For a
//! message that the broker has copied, the handle is the id and the queue that the message had
//! before. For any other message, the handle is the id that its sender gave it. Neither kind is
//! unique: two messages with one handle are called *twins*.

use std::collections::BTreeMap;

use crate::brokers::artemis::selector;
use crate::brokers::artemis::view::Fields;

pub const ORIGINAL_ID: &str = "_AMQ_ORIG_MESSAGE_ID";
const ORIGINAL_QUEUE: &str = "_AMQ_ORIG_QUEUE";
/// The longest filter. Each character takes two bytes, and newer brokers refuse a frame of over 128
/// KiB.
pub const MAX_CHARACTERS: usize = 56_000;
/// Ids are tested in a tree of ranges with this many branches, so that the broker evaluates only a
/// few terms for each message.
const BRANCHES: usize = 12;
/// A scan's filter with more terms than this would cost the broker more than it saves.
const MAX_SCAN_TERMS: usize = 100;

/// Stored jobs hold handles, so their form must not change.
pub fn handle_of(fields: &Fields) -> Option<String> {
    match fields.origin.broker_id {
        Some(id) => Some(format!("{id} {}", fields.origin.queue.as_deref().unwrap_or_default())),
        None => fields.filter_id().map(|id| id.to_string()),
    }
}

/// Some handles, by their kind.
#[derive(Default)]
struct Handles<'a> {
    /// The sorted original ids for each original queue. The empty name stands for messages that
    /// were routed to no queue.
    copied: BTreeMap<&'a str, Vec<i64>>,
    sender_ids: Vec<&'a str>,
}

impl<'a> FromIterator<&'a str> for Handles<'a> {
    fn from_iter<T: IntoIterator<Item = &'a str>>(handles: T) -> Self {
        let mut sorted = Self::default();
        for handle in handles {
            let original =
                handle.split_once(' ').and_then(|(id, queue)| Some((id.parse().ok()?, queue)));
            match original {
                Some((id, queue)) => sorted.copied.entry(queue).or_default().push(id),
                None => sorted.sender_ids.push(handle),
            }
        }
        for ids in sorted.copied.values_mut() {
            ids.sort_unstable();
        }
        sorted
    }
}

/// Matches the messages that have one of these handles, and no other.
pub fn exact<'a>(handles: impl IntoIterator<Item = &'a str>) -> String {
    let handles: Handles = handles.into_iter().collect();
    let mut terms: Vec<String> =
        handles.copied.iter().map(|(queue, ids)| copies_of(queue, ids)).collect();
    if let Some(ids) = selector::is_one_of("AMQUserID", handles.sender_ids) {
        terms.push(format!("{ORIGINAL_ID} IS NULL AND {ids}"));
    }
    selector::any(terms)
}

/// A short filter that matches at least what [`exact`] does. Returns `None` if no such filter is
/// short enough to be worth using.
pub fn covering<'a>(handles: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let handles: Handles = handles.into_iter().collect();
    let range = |(queue, ids): (&&str, &Vec<i64>)| {
        format!("{} AND {}", is_in_range(ids[0], ids[ids.len() - 1]), came_from(queue))
    };
    let mut terms: Vec<String> = handles.copied.iter().map(range).collect();
    if handles.sender_ids.len() > MAX_SCAN_TERMS {
        terms.push(format!("{ORIGINAL_ID} IS NULL"));
    } else if let Some(ids) = selector::is_one_of("AMQUserID", handles.sender_ids) {
        terms.push(ids);
    }
    let is_useful = (1..=MAX_SCAN_TERMS).contains(&terms.len());
    Some(selector::any(terms)).filter(|filter| is_useful && filter.len() <= MAX_CHARACTERS / 2)
}

/// Matches the copies that the broker has made of these messages of `queue`. `ids` are sorted.
pub fn copies_of(queue: &str, ids: &[i64]) -> String {
    let runs = ids.chunk_by(|id, next| next.abs_diff(*id) <= 1);
    let runs: Vec<(i64, i64)> = runs.map(|run| (run[0], run[run.len() - 1])).collect();
    format!("{} AND {}", came_from(queue), is_in_any_range(&runs))
}

fn came_from(queue: &str) -> String {
    if queue.is_empty() {
        format!("{ORIGINAL_QUEUE} IS NULL")
    } else {
        format!("{ORIGINAL_QUEUE} = {}", selector::literal(queue))
    }
}

fn is_in_range(first: i64, last: i64) -> String {
    if first == last {
        format!("{ORIGINAL_ID}={first}")
    } else {
        format!("({ORIGINAL_ID} BETWEEN {first} AND {last})")
    }
}

/// `ranges` are sorted. The broker's `IN` takes only text.
fn is_in_any_range(ranges: &[(i64, i64)]) -> String {
    if ranges.len() <= BRANCHES {
        return selector::any(ranges.iter().map(|(first, last)| is_in_range(*first, *last)));
    }
    let width = BRANCHES.pow((ranges.len() - 1).ilog(BRANCHES));
    selector::any(ranges.chunks(width).map(|part| {
        // Without the lower bound, a message ahead of the batch would be tested against every branch.
        format!("{} AND {}", is_in_range(part[0].0, part[part.len() - 1].1), is_in_any_range(part))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HANDLES: [&str; 6] = ["7 it's", "3 it's", "5 it's", "6 it's", "9 ", "ID:a'b"];

    #[test]
    fn an_exact_filter_names_each_message_and_keeps_names_as_text() {
        assert_eq!(
            exact(HANDLES),
            "(_AMQ_ORIG_QUEUE IS NULL AND (_AMQ_ORIG_MESSAGE_ID=9) \
             OR _AMQ_ORIG_QUEUE = 'it''s' AND (_AMQ_ORIG_MESSAGE_ID=3 OR (_AMQ_ORIG_MESSAGE_ID BETWEEN 5 AND 7)) \
             OR _AMQ_ORIG_MESSAGE_ID IS NULL AND (AMQUserID IN ('ID:a''b')))"
        );
    }

    #[test]
    fn each_branch_of_many_ids_has_both_its_bounds() {
        let filter = copies_of("q", &Vec::from_iter((0..14).map(|n| n * 10)));
        let branches =
            Vec::from_iter(filter.split("BETWEEN ").skip(1).map(|it| it.split(')').next()));
        assert_eq!(branches, [Some("0 AND 110"), Some("120 AND 130")]);
    }

    #[test]
    fn a_covering_filter_has_one_range_for_each_queue_or_is_left_out() {
        assert_eq!(
            covering(HANDLES).unwrap(),
            "(_AMQ_ORIG_MESSAGE_ID=9 AND _AMQ_ORIG_QUEUE IS NULL \
             OR (_AMQ_ORIG_MESSAGE_ID BETWEEN 3 AND 7) AND _AMQ_ORIG_QUEUE = 'it''s' \
             OR (AMQUserID IN ('ID:a''b')))"
        );
        let of_many_queues: Vec<String> = (0..101).map(|n| format!("{n} q{n}")).collect();
        assert_eq!(covering(of_many_queues.iter().map(String::as_str)), None);
        assert_eq!(covering([]), None);
    }
}
