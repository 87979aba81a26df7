//! Plans the management calls that act on some messages and on no other.
//!
//! A call with a filter and a count takes the first matches in the queue's order. It is exact if
//! the scan that found its messages met no other message with one of their handles. A message that
//! has such a twin, or no handle, gets a call of its own by its id.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::filters;
use crate::brokers::artemis::selector;
use crate::model::Name;

const HIGHEST_PRIORITY: u8 = 9;
/// The characters reserved in a filter for parentheses, operators and the priority condition.
const FILTER_OVERHEAD: usize = 64;

/// A message of the job, as the scan has just found it.
#[derive(Clone, Debug)]
pub struct Found<'a> {
    pub id: i64,
    /// `None` if the message must be selected by its id.
    pub handle: Option<&'a str>,
    pub target: Option<&'a Name>,
    pub priority: Option<u8>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Call<'a> {
    pub target: Option<&'a Name>,
    pub ids: Vec<i64>,
    /// `None` if the call names its single message by id.
    pub filter: Option<String>,
}

/// `found` is in the queue's order. `twins` are the handles of the other messages that were met.
/// `selection` is the filter under which they were looked for.
pub fn plan<'a>(
    found: &[Found<'a>],
    twins: &HashSet<&str>,
    selection: Option<&str>,
) -> Vec<Call<'a>> {
    let mut sharing = HashMap::<&str, Vec<&Found>>::default();
    for message in found {
        if let Some(handle) = message.handle {
            sharing.entry(handle).or_default().push(message);
        }
    }

    let mut by_target = BTreeMap::<Option<&Name>, Vec<&[&Found]>>::new();
    let mut by_id = Vec::new();
    for message in found {
        let set = message.handle.filter(|it| !twins.contains(it)).map(|it| &sharing[it][..]);
        match set.filter(|set| set.iter().all(|other| other.target == message.target)) {
            Some(set) if set[0].id == message.id => {
                by_target.entry(message.target).or_default().push(set)
            }
            Some(_) => {}
            None => {
                by_id.push(Call { target: message.target, ids: vec![message.id], filter: None })
            }
        }
    }

    let mut calls = Vec::new();
    for sets in by_target.values() {
        add_filtered(sets, selection, &mut calls);
    }
    calls.extend(by_id);
    calls
}

/// Adds filtered calls for `sets`, splitting them until each filter is short enough. Each set holds
/// the messages that share one handle, and so must stay within one call.
fn add_filtered<'a>(sets: &[&[&Found<'a>]], selection: Option<&str>, calls: &mut Vec<Call<'a>>) {
    let exact = filters::exact(sets.iter().filter_map(|set| set[0].handle));
    let room =
        filters::MAX_CHARACTERS.saturating_sub(selection.map_or(0, str::len) + FILTER_OVERHEAD);
    if exact.len() > room && sets.len() > 1 {
        let parts = exact.len().div_ceil(room.max(1));
        for part in sets.chunks(sets.len().div_ceil(parts)) {
            add_filtered(part, selection, calls);
        }
        return;
    }

    let messages = || sets.iter().flat_map(|set| set.iter());
    // A twin that arrives after the scan lies behind these, unless its priority is higher.
    let priority = messages().map(|it| it.priority.unwrap_or(HIGHEST_PRIORITY)).max();
    let own = format!("{exact} AND AMQPriority <= {}", priority.unwrap_or(HIGHEST_PRIORITY));
    calls.push(Call {
        target: sets[0][0].target,
        ids: messages().map(|message| message.id).collect(),
        filter: selector::narrowed(selection, Some(own)),
    });
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn found<'a>(id: i64, handle: &'a str, target: &'a Name) -> Found<'a> {
        Found { id, handle: Some(handle), target: Some(target), priority: Some(4) }
    }

    #[test]
    fn a_call_keeps_to_the_selection_and_to_its_messages_priority() {
        let target = Name::from("orders");
        let calls = plan(&[found(8, "1 orders", &target)], &HashSet::default(), Some("a = 1 OR b"));
        assert_eq!(
            calls[0].filter.as_deref().unwrap(),
            "(_AMQ_ORIG_QUEUE = 'orders' AND (_AMQ_ORIG_MESSAGE_ID=1)) AND AMQPriority <= 4 AND (a = 1 OR b\n)"
        );
    }

    proptest! {
        #![proptest_config(seeded(200))]

        /// Each message has one of a few handles. A selected message has one of two targets.
        #[test]
        fn a_broker_that_takes_the_first_matches_takes_just_the_selected_messages(
            queue in prop::collection::vec((0..25u8, prop::option::weighted(0.8, 0..2usize)), 1..40),
        ) {
            let targets = [Name::from("a"), Name::from("b")];
            let handles: Vec<String> = queue.iter().map(|(handle, _)| format!("ID:{handle}")).collect();
            let mut waiting: Vec<usize> = (0..queue.len()).collect();
            let last = queue.iter().rposition(|(_, target)| target.is_some()).unwrap_or(0);
            let selected: Vec<Found> = (0..=last)
                .filter_map(|n| Some(found(n as i64, &handles[n], &targets[queue[n].1?])))
                .collect();
            let twins = (0..=last).filter(|n| queue[*n].1.is_none()).map(|n| &*handles[n]).collect();

            for call in plan(&selected, &twins, None) {
                let matches = |n: &usize| match &call.filter {
                    Some(filter) => filter.contains(&format!("'{}'", handles[*n])),
                    None => call.ids == [*n as i64],
                };
                let taken: Vec<usize> = waiting.iter().copied().filter(matches).take(call.ids.len()).collect();
                prop_assert_eq!(taken.len(), call.ids.len());
                for n in &taken {
                    prop_assert!(call.ids.contains(&(*n as i64)));
                    prop_assert_eq!(queue[*n].1.map(|target| &targets[target]), call.target);
                }
                waiting.retain(|n| !taken.contains(n));
            }
            prop_assert!(waiting.iter().all(|n| queue[*n].1.is_none()));
        }
    }

    proptest! {
        #![proptest_config(seeded(20))]

        #[test]
        fn each_filter_fits_in_a_frame_and_names_each_id_once(
            first in 0..i64::MAX / 2, shift in 0..60, queues in 1..300i64, selection in 1..20_000usize,
        ) {
            let target = Name::from("a");
            let handles: Vec<String> =
                (0..3_000).map(|n| format!("{} queue's {}", (first >> shift) + 2 * n, n % queues)).collect();
            let messages: Vec<Found> = (0..).zip(&handles).map(|(id, it)| found(id, it, &target)).collect();
            let calls = plan(&messages, &HashSet::default(), Some(&"x".repeat(selection)));
            prop_assert!(calls.len() <= 12);
            prop_assert_eq!(calls.iter().map(|call| call.ids.len()).sum::<usize>(), 3_000);
            for Call { ids, filter, .. } in calls {
                let filter = filter.unwrap();
                prop_assert!(filter.len() <= filters::MAX_CHARACTERS);
                prop_assert_eq!(filter.matches("_ID=").count(), ids.len());
            }
        }
    }
}
