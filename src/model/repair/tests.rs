//! The planner, and the rule for a batch of which the broker gives only a count.

use proptest::prelude::*;

use super::*;
use crate::model::TimeDelta;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::testing::{at, request, seeded};

pub(super) fn plan(action: Action) -> Plan {
    Plan {
        target: (action == Action::Move).then(|| "parked".into()),
        archive: Some("file".into()),
        ..Plan::new(action, "main", "DLQ")
    }
}

fn dead_letter(id: i64, queue: Option<&str>) -> MessageSummary {
    let origin = Origin {
        address: queue.map(Name::from),
        queue: queue.map(Name::from),
        ..Origin::default()
    };
    MessageSummary { id, origin, sent_at: Some(at(id)), ..MessageSummary::default() }
}

fn scanned(
    action: Action,
    criteria: Criteria,
    summaries: impl IntoIterator<Item = MessageSummary>,
) -> Planner {
    let mut planner = Planner::new(plan(action), criteria, at(60_000));
    planner.start_node(
        &"node".into(),
        &QueueState {
            semantics: QueueSemantics { moves_atomically: true, ..QueueSemantics::default() },
            ..QueueState::default()
        },
    );
    let _ = summaries
        .into_iter()
        .try_for_each(|summary| planner.add(summary, &crate::model::message::Message::default()));
    planner
}

fn reasons(planner: Planner) -> Vec<String> {
    let items = planner.finish().unwrap().1;
    items.into_iter().map(|item| item.reason.unwrap_or_default().to_string()).collect()
}

#[test]
fn every_criterion_must_hold_and_a_group_goes_by_id_or_by_origin() {
    let all = || (1..=9).map(|id| dead_letter(id, Some(["even", "odd"][id as usize % 2])));
    let mut groups = Groups::default();
    for summary in all() {
        groups.add(summary, false);
    }
    let (odd, group) = groups.0.last_key_value().unwrap();
    assert_eq!((group.count, group.sent), (5, Some((at(1), at(9)))));
    for group in [odd.group_id(), "odd".to_owned()] {
        let select =
            Select { group: Some(group), since: Some(at(2).to_iso()), ..Select::default() };
        let criteria = Criteria {
            search: Search::new(&select, QueueSemantics::default(), at(9)).unwrap(),
            limit: Some(2),
            ids: Some([1, 4, 5, 7, 9].into()),
            ..Criteria::default()
        };
        let items = scanned(Action::Delete, criteria, all()).finish().unwrap().1;
        assert_eq!(Vec::from_iter(items.iter().map(|item| item.id)), [5, 7]);
    }
}

#[test]
fn only_a_stated_deadline_makes_a_request_stale() {
    let asking = |id, address: &str| {
        let request =
            crate::model::MessageEvent { address: address.into(), ..request(&format!("m{id}"), 0) };
        MessageSummary { request: Some(Box::new(request)), ..dead_letter(id, Some(address)) }
    };
    let all = vec![
        asking(1, "declared"),
        asking(2, "recorded"),
        MessageSummary { expired_at: Some(at(5)), ..asking(3, "expired") },
        asking(4, "by-default"),
        MessageSummary { expired_at: Some(at(5)), ..dead_letter(5, Some("declared")) },
        dead_letter(6, None),
    ];
    let rules = RouteRules::new(vec![RouteRule {
        deadline: Some(TimeDelta::seconds(5)),
        ..RouteRule::new("declared")
    }]);
    let recorded = [(all[1].flow_id("main").unwrap(), at(9))].into_iter().collect();
    let with = |deadlines| {
        reasons(scanned(Action::Replay, Criteria { deadlines, ..Criteria::default() }, all.clone()))
    };
    assert_eq!(
        with(Some(Deadlines { broker: "main".into(), rules, recorded })),
        [STALE, STALE, STALE, "", "", NO_ORIGIN]
    );
    assert_eq!(with(None), ["", "", "", "", "", NO_ORIGIN]);
}

#[test]
fn a_replay_skips_what_its_target_cannot_take_and_what_the_adapter_rules_out() {
    let origins = ["gone", "ring", "DLQ", "work", "work"];
    let all = (1..).zip(origins).map(|(id, queue)| dead_letter(id, Some(queue)));
    let mut planner = scanned(Action::Replay, Criteria::default(), all);
    for name in planner.targets() {
        let hazard = (&*name == "ring").then_some("is a ring");
        let state = QueueState { address: name.clone(), hazard, ..QueueState::default() };
        if planner.admit_target(&name, Some(&state).filter(|_| &*name != "gone")).is_ok() {
            assert_eq!(planner.items_for(&name).len(), 2);
            let skipped = vec![(4, "no route".into())];
            planner.add_check(&name, TargetCheck { skipped, ..TargetCheck::default() });
        }
    }
    assert_eq!(planner.passed_over(), 4);
    assert!(planner.plan().warnings.iter().any(|it| it.starts_with("work has no consumer")));
    let expected = [
        "the queue gone does not exist",
        "the queue ring is a ring",
        "it came from this very queue",
        "no route",
        "",
    ];
    assert_eq!(reasons(planner), expected);
}

#[test]
fn a_scan_that_is_not_known_to_be_complete_makes_the_preview_inexact() {
    let mut planner = scanned(Action::Purge, Criteria::default(), [dead_letter(1, None)]);
    planner.end_scan(ScanEnd::Partial("another client holds some".into()));
    let plan = planner.finish().unwrap().0;
    assert_eq!((plan.exact, plan.warnings), (false, vec!["another client holds some".to_owned()]));
}

#[test]
fn each_parked_copy_of_one_message_is_replayed_to_the_subscription_that_it_failed_in() {
    let copy = |id, queue| MessageSummary { identity: Some(7), ..dead_letter(id, Some(queue)) };
    let moved = scanned(Action::Move, Criteria::default(), [copy(1, "billing"), copy(2, "mail")]);
    let mut parked = ParkedOrigins::default();
    for item in moved.finish().unwrap().1 {
        let origin = serde_json::from_str(&item.origin.unwrap()).unwrap();
        parked.add("DLQ", item.id, item.identity, origin);
    }
    let after =
        |id, previous_id| MessageSummary { previous_id: Some(previous_id), ..copy(id, "DLQ") };
    let criteria = Criteria { parked, ..Criteria::default() };
    let replay = scanned(Action::Replay, criteria, [after(11, 2), after(12, 1), after(13, 3)]);
    let targets =
        replay.finish().unwrap().1.into_iter().map(|item| item.target.unwrap().to_string());
    assert_eq!(Vec::from_iter(targets), ["mail", "billing", "DLQ"]);
}

#[test]
fn a_job_holds_its_rate_though_each_batch_costs_the_broker_most_of_a_second() {
    for (cost_millis, largest_batch) in [(10, 25), (900, 100)] {
        let items = (0..3_000).map(|position| Item::new(position, &"a".into(), position as i64));
        let plan = Plan { rate: Some(100), ..plan(Action::Delete) };
        let mut run =
            Run::new(&plan, &QueueState::default(), items.collect(), Progress::default(), at(0));
        let (mut now, mut largest) = (at(0), 0);
        loop {
            match run.next_step(now) {
                Step::WaitUntil(due) => now = due,
                Step::Apply(batch) => {
                    now = now + TimeDelta::millis(cost_millis);
                    largest = largest.max(batch.len());
                    batch.iter().for_each(|position| run.record(*position, ItemOutcome::Done));
                    run.end_batch(&batch, now);
                }
                _ => break,
            }
        }
        assert!((at(29_000)..at(32_000)).contains(&now), "{now:?}");
        assert_eq!(largest, largest_batch);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    /// Each message was moved by us (0), taken by someone else (1) or left (2).
    #[test]
    fn an_outcome_by_count_claims_only_what_is_certain(truth in prop::collection::vec(0..3u8, 1..8)) {
        let count = |wanted: &[u8]| truth.iter().filter(|it| wanted.contains(it)).count() as u64;
        for what in &truth {
            let is_right = match ItemOutcome::by_count(count(&[0]), count(&[0, 1]), *what == 2) {
                ItemOutcome::Done => *what == 0,
                ItemOutcome::Gone => *what == 1,
                ItemOutcome::InDoubt(_) => *what != 2 && truth.contains(&0) && truth.contains(&1),
                ItemOutcome::Skipped(_) | ItemOutcome::Deferred(_) => *what == 2,
            };
            prop_assert!(is_right);
        }
    }
}
