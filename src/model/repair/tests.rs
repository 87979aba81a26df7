use proptest::prelude::*;

use super::*;
use crate::model::repair::{Groups, MessageSummary, Origin};
use crate::model::route::{RouteRule, RouteRules};
use crate::model::testing::{at, request, seeded};

fn letter(id: i64, queue: Option<&str>) -> MessageSummary {
    let origin =
        Origin { address: Some("orders".into()), queue: queue.map(Name::from), cause: None };
    MessageSummary {
        id,
        handle: Some(id.to_string()),
        origin,
        sent_at: Some(at(id)),
        ..MessageSummary::default()
    }
}

fn select(
    action: Action,
    criteria: Criteria,
    letters: impl IntoIterator<Item = MessageSummary>,
) -> Vec<Item> {
    let mut selector = Selector::new(action, criteria, None, at(60_000));
    let _ = letters.into_iter().try_for_each(|letter| selector.add(&"node".into(), letter));
    selector.finish()
}

#[test]
fn every_criterion_must_hold_and_a_group_goes_by_id_or_by_origin() {
    let letters = || (1..=9).map(|id| letter(id, Some(["even", "odd"][id as usize % 2])));
    let mut groups = Groups::default();
    letters().for_each(|letter| groups.add(letter));
    let (odd, group) = groups.0.last_key_value().unwrap();
    assert_eq!((group.count, group.sent), (5, Some((at(1), at(9)))));
    for group in [odd.group_id(), "odd".to_owned()] {
        let criteria = Criteria {
            replayed: Default::default(),
            group: Some(group),
            since: Some(at(2)),
            limit: Some(2),
            ids: Some([1, 4, 5, 7, 9].into()),
            deadlines: None,
        };
        assert_eq!(
            select(Action::Delete, criteria, letters())
                .iter()
                .map(|item| item.id)
                .collect::<Vec<_>>(),
            [5, 7]
        );
    }
}

#[test]
fn only_a_stated_deadline_makes_a_request_stale() {
    let asking = |id, address: &str| {
        let request =
            crate::model::Sighting { address: address.into(), ..request(&format!("m{id}"), 0) };
        MessageSummary { request: Some(Box::new(request)), ..letter(id, Some(address)) }
    };
    let letters = vec![
        asking(1, "declared"),
        asking(2, "recorded"),
        MessageSummary { expired_at: Some(at(5)), ..asking(3, "expired") },
        asking(4, "by-default"),
        MessageSummary { expired_at: Some(at(5)), ..letter(5, Some("declared")) },
        letter(6, None),
    ];
    let rules = RouteRules(vec![RouteRule {
        deadline: Some(Micros::seconds(5)),
        ..RouteRule::new("declared")
    }]);
    let recorded = [(letters[1].flow_id("main").unwrap(), at(9))].into_iter().collect();
    let reasons = |deadlines| {
        let items =
            select(Action::Replay, Criteria { deadlines, ..Criteria::default() }, letters.clone());
        items
            .into_iter()
            .map(|item| item.reason.unwrap_or_default().to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        reasons(Some(Deadlines { broker: "main".into(), rules, recorded })),
        [STALE, STALE, STALE, "", "", NO_ORIGIN]
    );
    assert_eq!(reasons(None), ["", "", "", "", "", NO_ORIGIN]);
}

#[test]
fn a_handle_that_an_unselected_message_shares_is_not_used() {
    let letters = [letter(1, None), letter(2, None), MessageSummary { id: 3, ..letter(1, None) }];
    let items = select(Action::Delete, Criteria { limit: Some(2), ..Criteria::default() }, letters);
    assert_eq!(
        items.iter().map(|item| item.handle.as_deref()).collect::<Vec<_>>(),
        [None, Some("2")]
    );
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Each message was moved by us (0), taken by someone else (1) or left (2).
    #[test]
    fn a_settled_batch_claims_only_what_is_certain(fates in prop::collection::vec(0..3u8, 1..8), is_answered: bool) {
        let mut items = select(Action::Delete, Criteria::default(), (0..fates.len() as i64).map(|id| letter(id, None)));
        let acted = fates.iter().filter(|fate| **fate == 0).count() as u64;
        settle_batch(&mut items, is_answered.then_some(acted), |item| fates[item.id as usize] == 2);
        for (item, fate) in items.iter().zip(&fates) {
            let allowed: &[ItemState] = match fate {
                0 => &[ItemState::Done, ItemState::InDoubt],
                1 => &[ItemState::Skipped, ItemState::InDoubt],
                _ => &[ItemState::Pending, ItemState::Skipped],
            };
            prop_assert!(allowed.contains(&item.state));
            prop_assert!(item.state != ItemState::InDoubt || !is_answered || fates.contains(&1));
        }
    }
}
