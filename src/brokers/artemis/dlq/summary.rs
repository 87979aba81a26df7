//! A message's headers as a letter, and filters that select exactly some letters.
//!
//! No filter can name the broker's own id. What the broker has moved carries the id that it had
//! before, which together with its former queue is as good; the rest go by their sender's id.

use crate::brokers::artemis::headers::Fields;
use crate::brokers::artemis::selector;
use crate::clock;
use crate::model::observation::Presence;
use crate::model::repair::{MessageSummary, Origin};
use crate::model::{Micros, Name};

pub const ORIGINAL_ID: &str = "_AMQ_ORIG_MESSAGE_ID";
const LONGEST_CAUSE: usize = 120;
/// A filter's characters take two bytes each, and newer brokers refuse a frame of over 128 KiB.
const MAX_FILTER_CHARACTERS: usize = 56_000;
/// Ids are tested in a tree of ranges with this many branches, so that each message meets only a few.
const BRANCHES: usize = 12;

pub fn of(mut fields: Fields, node_hash: u64) -> MessageSummary {
    let (id, source) = (fields.broker_id, std::mem::take(&mut fields.origin));
    let handle = match (source.broker_id, &source.queue) {
        (Some(original), queue) => {
            Some(format!("{original} {}", queue.as_deref().unwrap_or_default()))
        }
        (None, _) => fields.filter_id().map(|id| id.to_string()),
    };
    let failure = source.failure.as_deref().and_then(|text| text.lines().next());
    let cause: Option<Name> = match (source.expired_at, failure) {
        (Some(_), _) if source.address.is_some() => Some("EXPIRED".into()),
        (_, Some(text)) => Some(text[..text.floor_char_boundary(LONGEST_CAUSE)].into()),
        _ if source.address.is_some() && source.queue.is_none() => Some("NO_ROUTE".into()),
        _ => None,
    };
    let (identity, sent_at) = (
        fields.own_id().and_then(|id| id.identity()),
        (fields.timestamp > 0).then(|| Micros::millis(fields.timestamp)),
    );
    fields.broker_id = source.broker_id.unwrap_or(id);
    let request = source.address.clone().filter(|_| fields.is_request());
    let request = request.map(|address| {
        Box::new(fields.into_sighting(address, node_hash, clock::now(), Presence::Queued))
    });
    let origin = Origin { address: source.address, queue: source.queue, cause };
    MessageSummary {
        id,
        previous_id: source.broker_id,
        handle,
        identity,
        origin,
        sent_at,
        expired_at: source.expired_at.map(Micros::millis),
        request,
    }
}

/// The original id and queue that a handle stands for, unless it is a sender's id.
fn original(handle: &str) -> Option<(i64, &str)> {
    let (id, queue) = handle.split_once(' ')?;
    Some((id.parse().ok()?, queue))
}

/// How many of these handles, from the first, fit in one filter.
pub fn fitting<'a>(handles: impl Iterator<Item = &'a str>) -> usize {
    let (mut length, mut queues) = (0, Vec::new());
    let mut fits = |handle: &&'a str| {
        length += match original(handle) {
            Some((id, queue)) => {
                let term = ORIGINAL_ID.len() + id.to_string().len() + 5;
                let is_new = !queues.contains(&queue);
                queues.extend(is_new.then_some(queue));
                term + term / 5 + if is_new { 2 * queue.len() + 200 } else { 0 }
            }
            None => 2 * handle.len(),
        };
        length <= MAX_FILTER_CHARACTERS
    };
    handles.take_while(|handle| fits(handle)).count()
}

pub fn filter<'a>(handles: impl Iterator<Item = &'a str>) -> String {
    let (mut by_queue, mut by_sender) =
        (std::collections::BTreeMap::<&str, Vec<i64>>::new(), Vec::new());
    for handle in handles {
        match original(handle) {
            Some((id, queue)) => by_queue.entry(queue).or_default().push(id),
            None => by_sender.push(handle),
        }
    }
    let moved = by_queue.into_iter().map(|(queue, mut ids)| {
        ids.sort_unstable();
        let queue = if queue.is_empty() {
            "IS NULL".to_owned()
        } else {
            format!("= {}", selector::literal(queue))
        };
        format!("_AMQ_ORIG_QUEUE {queue} AND {}", any_id(&ids))
    });
    let unmoved = selector::is_one_of("AMQUserID", by_sender)
        .map(|ids| format!("{ORIGINAL_ID} IS NULL AND {ids}"));
    selector::any(moved.chain(unmoved))
}

/// `ids` are sorted. `IN` takes only text.
fn any_id(ids: &[i64]) -> String {
    if ids.len() <= BRANCHES {
        return selector::any(ids.iter().map(|id| format!("{ORIGINAL_ID}={id}")));
    }
    let width = BRANCHES.pow((ids.len() - 1).ilog(BRANCHES));
    selector::any(
        ids.chunks(width)
            .map(|part| format!("{ORIGINAL_ID}<={} AND {}", part[part.len() - 1], any_id(part))),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn a_filter_names_each_message_and_keeps_names_as_text() {
        assert_eq!(
            filter(["7 it's", "5 it's", "9 ", "ID:a'b"].into_iter()),
            "(_AMQ_ORIG_QUEUE IS NULL AND (_AMQ_ORIG_MESSAGE_ID=9) \
             OR _AMQ_ORIG_QUEUE = 'it''s' AND (_AMQ_ORIG_MESSAGE_ID=5 OR _AMQ_ORIG_MESSAGE_ID=7) \
             OR _AMQ_ORIG_MESSAGE_ID IS NULL AND (AMQUserID IN ('ID:a''b')))"
        );
    }

    proptest! {
        #![proptest_config(seeded(40))]

        #[test]
        fn what_is_said_to_fit_does_and_names_each_id_once(first in 0..i64::MAX / 2, shift in 0..60, queues in 1..300i64) {
            let handles: Vec<String> = (0..3_000).map(|n| format!("{} queue's {}", (first >> shift) + n, n % queues)).collect();
            let count = fitting(handles.iter().map(String::as_str));
            let filter = filter(handles[..count].iter().map(String::as_str));
            prop_assert!(count > 100 && filter.len() <= MAX_FILTER_CHARACTERS);
            prop_assert_eq!(filter.matches("_ID=").count(), count);
        }
    }
}
