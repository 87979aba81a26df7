use std::sync::Arc;

use super::*;
use crate::model::capture::offsets::{Checkpoint, Purpose, TopicOffsets};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::capture::watch_list::WatchList;
use crate::model::observation::Scope;
use crate::model::testing::{at, claim, during, request};
use crate::model::{Reason, Timestamp};

/// A member whose port is its number.
pub fn member(number: usize) -> Member {
    Member {
        name: format!("agent-{number}").into(),
        address: ([127, 0, 0, 1], number as u16).into(),
        generation: 1,
    }
}

fn table(numbers: impl IntoIterator<Item = usize>) -> ShardTable {
    ShardTable::new(
        8_192,
        &numbers.into_iter().map(|number| (member(number), true)).collect::<Vec<_>>(),
    )
}

fn keys() -> impl Iterator<Item = ShardKey> {
    (0..20_000).map(|number| ShardKey::new("main", &format!("replies.{number}")))
}

#[test]
fn shards_are_within_15_percent_of_even_at_up_to_ten_members() {
    for (size, first) in (2..=10).flat_map(|size| (0..5).map(move |set| (size, set * 100))) {
        let table = table(first..first + size);
        for member in &table.members {
            let share = (table.shards_of(member) * size) as f64 / 8_192.0;
            assert!((0.85..=1.15).contains(&share), "{} of {size} has {share}", member.name);
        }
    }
}

#[test]
fn a_join_moves_only_the_newcomers_share() {
    for size in [2, 3, 9, 99] {
        let (before, after) = (table(0..size), table(0..=size));
        let moved = before.moved_in(&after);
        for key in keys() {
            let is_newcomers = after.owner(key) == size;
            assert!(is_newcomers || after.owner(key) == before.owner(key));
            assert_eq!(moved.contains(key), is_newcomers);
        }
    }
}

/// Members of different releases must agree on these.
#[test]
fn owners_never_change_between_releases() {
    let table = table(0..3);
    assert_eq!([0, 1, 2].map(|number| table.shards_of(&member(number))), [2_730, 2_696, 2_766]);
    let owners: Vec<usize> = keys().take(8).map(|key| table.owner(key)).collect();
    assert_eq!((owners, node_key("a")), (vec![2, 2, 2, 2, 0, 0, 2, 0], 2_660_650_527));
}

#[test]
fn namesakes_share_the_shards_and_one_that_takes_none_has_none() {
    let twin = Member { name: member(0).name, ..member(1) };
    let table =
        ShardTable::new(8_192, &[(member(0), true), (twin.clone(), true), (member(2), false)]);
    assert!((3_700..4_500).contains(&table.shards_of(&twin)));
    assert_eq!(table.shards_of(&member(2)), 0);
}

#[test]
fn a_view_settles_once_it_is_stable_or_has_flapped_for_long() {
    let settles_at = |value: fn(i64) -> i64| {
        let mut view = Debounce::default();
        (0..20_000).step_by(100).find(|now| view.observe(value(*now), at(*now)))
    };
    assert_eq!(settles_at(|_| 1), Some(1_500));
    assert_eq!(settles_at(|now| now.min(1_000)), Some(2_500));
    assert_eq!(settles_at(|now| now / 1_000), Some(8_000));
}

#[test]
fn a_reader_keeps_its_node_for_as_long_as_it_reaches_it() {
    let reader = |claims: [(bool, bool); 3]| {
        let metadata = claims.map(|(is_reachable, is_read)| BrokerMetadata {
            nodes: vec![NodeMetadata { index: 0, key: 7, is_reachable, is_read }],
            ..BrokerMetadata::default()
        });
        let members = [0, 1, 2].map(member);
        elect_readers(&members.iter().zip(&metadata).collect::<Vec<_>>())[&7].address.port()
    };
    for number in 0..3 {
        let with = |own, others| {
            std::array::from_fn(|it| if it == usize::from(number) { own } else { others })
        };
        assert_eq!(reader(with((true, true), (true, false))), number);
        assert_eq!(reader(with((false, true), (false, false))), number);
        assert_ne!(reader(with((false, true), (true, false))), number);
    }
}

#[test]
fn an_owner_doubts_what_went_elsewhere_or_was_lost_and_nothing_later() {
    let both = Arc::new(table(0..2));
    let key = ShardKey::new("main", "replies");
    let (owner, other) = (both.owner(key), 1 - both.owner(key));
    let mut router = Router::new("main".into(), member(other), true, Arc::new(table([other])));
    let mut routing_gaps = RoutingGaps::default();
    let mut step = |router: &mut Router, now, epoch| {
        let claim = claim(0, Scope::Wildcard, during(0, now));
        let context = RoutingContext {
            epochs: &[epoch; 2],
            watch_list: &WatchList::default(),
            nodes: &[0].into(),
            now: at(now),
        };
        let batches = router.route(vec![request("a", now).into(), claim], &context);
        if let Some([Routed::Report(routing_report), ..]) =
            batches.get(owner).filter(|_| batches.len() == 2).map(|it| &it[..])
        {
            routing_gaps.add(routing_report);
        }
        routing_gaps.held_after(key)
    };
    step(&mut router, 1_000, 0);
    router.follow(&both);
    assert_eq!(step(&mut router, 5_000, 0), at(1_500));
    assert_eq!(step(&mut router, 6_000, 0), at(1_500));
    assert_eq!(step(&mut router, 9_000, 1), at(6_500));
    assert_eq!(
        [6_000, 6_500].map(|since| routing_gaps.since(key, at(since))),
        [Some(Reason::ShardMoved), None]
    );
}

#[test]
fn a_message_that_asks_and_answers_goes_to_the_owners_of_both_its_shards() {
    let table = Arc::new(table(0..50));
    let mut router = Router::new("main".into(), member(0), true, table.clone());
    let mut roles = |watch_list: &WatchList| {
        let context =
            RoutingContext { epochs: &[0; 50], watch_list, nodes: &[0].into(), now: at(0) };
        let batches = router.route(vec![request("a", 0).into()], &context);
        ["replies", "orders"].map(|address| {
            batches[table.owner(ShardKey::new("main", address))].iter().any(Routed::is_message)
        })
    };
    let mut watch_list = WatchList { routes: ["orders".into()].into(), ..WatchList::default() };
    assert_eq!(roles(&watch_list), [true, false]);
    watch_list.replies.insert("orders".into(), crate::model::flow::ReplyKind::Queue);
    assert_eq!(roles(&watch_list), [true, true]);
}

/// The checkpoint of one of two readers of a topic with eight partitions.
fn part(own: u64, purpose: Purpose, through: i64) -> Checkpoint {
    let position = TopicOffsets {
        topic: "replies".into(),
        purpose,
        incarnation: 1,
        offsets: vec![Some(through); 8],
        since: at(0),
        through: at(through),
        reached: at(through),
        needed_at: at(0),
        is_unreadable: false,
    };
    Checkpoint {
        clock: at(through),
        positions: vec![position],
        losses: Vec::new(),
        assignment: Some(PartitionAssignment { group: vec![1, 2], own }),
    }
}

fn add(
    merged_offsets: &mut MergedOffsets,
    mut checkpoint: Checkpoint,
) -> (Timestamp, TopicOffsets) {
    merged_offsets.add(&mut checkpoint, at(0));
    (checkpoint.clock, checkpoint.positions.remove(0))
}

#[test]
fn a_log_is_read_as_far_as_its_slowest_reader_has_got() {
    let mut merged_offsets = MergedOffsets::default();
    let (clock, whole) = add(&mut merged_offsets, part(1, Purpose::Replies, 9_000));
    assert_eq!((clock, whole.through), (at(0), at(0)));
    let (clock, whole) = add(&mut merged_offsets, part(2, Purpose::Replies, 4_000));
    assert_eq!((clock, whole.through, whole.reached), (at(4_000), at(4_000), at(9_000)));
    let is_first = |partition| {
        PartitionAssignment { group: vec![1, 2], own: 1 }.includes("replies", partition)
    };
    assert_eq!(
        whole.offsets,
        (0..8).map(|it| Some(if is_first(it) { 9_000 } else { 4_000 })).collect::<Vec<_>>()
    );

    // A member that comes back with old offsets must not set the others back.
    merged_offsets.learn(&part(1, Purpose::Replies, 1_000).positions, at(0));
    assert_eq!(merged_offsets.positions(), [whole]);
}

#[test]
fn a_reader_that_skips_replies_claims_no_completeness() {
    let mut merged_offsets = MergedOffsets::default();
    add(&mut merged_offsets, part(1, Purpose::Replies, 9_000));
    let (_, whole) = add(&mut merged_offsets, part(2, Purpose::Requests, 4_000));
    assert_eq!(
        (whole.purpose, whole.since, whole.through),
        (Purpose::Replies, at(4_000), at(4_000))
    );
}

#[test]
fn a_slow_reader_does_not_bring_a_deleted_topics_offsets_back() {
    let mut merged_offsets = MergedOffsets::default();
    merged_offsets.learn(&part(1, Purpose::Replies, 4_000).positions, at(0));
    let mut remade = part(1, Purpose::Replies, 5_000);
    (remade.positions[0].incarnation, remade.positions[0].offsets) = (2, vec![Some(3); 8]);
    add(&mut merged_offsets, remade);
    let (_, whole) = add(&mut merged_offsets, part(2, Purpose::Replies, 6_000));
    assert_eq!((whole.incarnation, whole.offsets.into_iter().max()), (2, Some(Some(3))));
}
