//! Verdicts on calls that follow a convention, and on fan-outs.

use proptest::prelude::*;

use super::deliveries::{delivered, published};
use super::*;
use crate::model::call::{Outcome, Peer, Reading, ReplyIs, RequestDetails, Role};
use crate::model::flow::{EventKind, ReplyTo};
use crate::model::testing::seeded;

const LONG_AFTER: i64 = 200_000;

fn call(id: &str, sent: i64, edit: impl FnOnce(&mut RequestDetails)) -> MessageEvent {
    let mut details = RequestDetails {
        convention: "tasks".into(),
        operation: Some("pay".into()),
        requester: None,
        responder: None,
        fault_to: None,
        reply_partition: None,
        due: None,
        attempt: None,
        reply_is: None,
        reply_may_wait: false,
        unmarked_outcome: Outcome::Unreadable,
    };
    edit(&mut details);
    let mut event = request(&format!("{id} at {sent}"), sent).correlated(id);
    event.call.request = Some(details.into());
    event
}

fn saying(outcome: Outcome, id: &str, sent: i64) -> MessageEvent {
    let mut event = reply(id, sent);
    let error_type = (outcome == Outcome::Error).then(|| "Broke".into());
    let reading = Reading {
        convention: "tasks".into(),
        is_marked: false,
        outcome,
        error_type,
        responder: None,
    };
    event.call.readings.push(reading);
    event
}

fn by(connection: u64, mut event: MessageEvent) -> MessageEvent {
    event.peer =
        Some(Peer { connection, channel: 1, service: Some(format!("app{connection}").into()) });
    event
}

fn watching(rules: Vec<RouteRule>) -> Bench {
    let mut bench = Bench::with(settings(rules, 1), Saved::default());
    bench
        .see(claim(0, Scope::Everything, during(0, LONG_AFTER)))
        .see(complete("replies", 0, LONG_AFTER));
    bench
}

#[test]
fn a_reply_is_judged_by_what_it_says_and_then_by_when_it_came() {
    for (reply, verdict) in [
        (saying(Outcome::Success, "c", 1_040), (State::Completed, None)),
        (saying(Outcome::Error, "c", 1_040), (State::ErrorReply, None)),
        (saying(Outcome::Error, "c", 9_000), (State::LateReply, Some(Reason::AfterDeadline))),
        (saying(Outcome::Progress, "c", 1_040), (State::TimedOut, Some(Reason::NoFinalReply))),
        (reply("c", 1_040), (State::Unknown, Some(Reason::ReplyUnreadable))),
    ] {
        let mut bench = watching(vec![orders()]);
        assert_eq!(bench.see(reply).see(call("c", 1_000, |_| ())).verdict(SETTLED), verdict);
    }

    let mut bench = watching(vec![orders()]);
    let flow = bench
        .see(call("c", 1_000, |_| ()))
        .see(saying(Outcome::Error, "c", 1_040))
        .flows(2_000)
        .remove(0);
    assert_eq!(flow.latency.unwrap().value, TimeDelta::millis(40));
    assert_eq!(
        [flow.labels.operation, flow.labels.error_type],
        [Some("pay".into()), Some("Broke".into())]
    );
}

#[test]
fn a_long_stream_of_progress_replies_ends_with_its_last() {
    let mut bench = watching(vec![orders()]);
    bench.see(call("c", 1_000, |_| ()));
    for sent in 1_100..2_100 {
        bench.see(saying(Outcome::Progress, "c", sent));
    }
    assert_eq!(bench.states(3_000), [State::AwaitingReply]);
    let flows = bench.see(saying(Outcome::Success, "c", 3_500)).flows(SETTLED);
    assert_eq!((flows.len(), flows[0].state, flows[0].reply_count), (1, State::Completed, 1));
    assert_eq!(flows[0].event(EventKind::Progress).unwrap().at, at(2_099));
}

#[test]
fn the_default_deadline_makes_no_reply_late_and_starts_again_at_each_sign_of_life() {
    let mut bench = watching(vec![RouteRule::new("orders")]);
    bench
        .see(call("slow", 0, |_| ()))
        .see(call("due", 1, |it| it.due = Some(at(40_000))))
        .see(call("busy", 2, |_| ()));
    bench.see(saying(Outcome::Progress, "busy", 25_000));
    assert_eq!(bench.states(45_000), [State::TimedOut, State::AwaitingReply, State::AwaitingReply]);
    assert_eq!(
        bench.see(saying(Outcome::Progress, "slow", 46_000)).states(47_000)[0],
        State::TimedOut
    );
    for id in ["slow", "due", "busy"] {
        bench.see(saying(Outcome::Success, id, 50_000));
    }
    assert_eq!(bench.states(51_000), [State::Completed; 3]);
}

#[test]
fn a_reply_that_its_caller_cannot_receive_is_explained() {
    let mut bench = watching(vec![orders()]);
    let on_partition = |partition, id| MessageEvent {
        partition: Some(partition),
        ..saying(Outcome::Success, id, 1_100)
    };
    bench.see(call("a", 1_000, |it| it.reply_partition = Some(1))).see(on_partition(1, "a"));
    bench.see(call("b", 1_001, |it| it.reply_partition = Some(1))).see(on_partition(0, "b"));
    bench.see(call("c-c", 1_002, |_| ())).see(reply("CC", 1_100));
    bench.see(request("m", 1_003).correlated("d-d")).see(reply("DD", 1_100));
    let verdicts: Vec<_> =
        bench.flows(SETTLED).iter().map(|flow| (flow.state, flow.reason)).collect();
    assert_eq!(
        verdicts[..4],
        [
            (State::Completed, None),
            (State::TimedOut, Some(Reason::ReplyOnWrongPartition)),
            (State::TimedOut, Some(Reason::ReplyIdInOtherForm)),
            (State::Unknown, Some(Reason::ReplyIdInOtherForm)),
        ]
    );
}

#[test]
fn a_fault_goes_to_its_own_address_which_must_be_watched_too() {
    let with_faults = |id| {
        call(id, 1_000, |it| {
            it.fault_to = Some(ReplyTo { kind: ReplyKind::Queue, address: "faults".into() })
        })
    };
    let mut bench = Bench::declared();
    bench.see(with_faults("a")).see(MessageEvent { address: "faults".into(), ..reply("a", 1_100) });
    assert_eq!(bench.verdict(SETTLED), (State::ErrorReply, None));

    let mut bench = Bench::declared();
    bench.see(with_faults("b")).see(complete("replies", 0, SETTLED));
    assert_eq!(bench.verdict(SETTLED).0, State::Unknown);
    assert_eq!(bench.see(complete("faults", 0, SETTLED)).verdict(2 * SETTLED).0, State::TimedOut);
}

#[test]
fn where_commands_look_like_requests_silence_fails_only_an_operation_that_was_seen_answered() {
    let send = |id, sent, operation: &str| {
        call(id, sent, |it| {
            (it.reply_is, it.operation) = (Some(ReplyIs::Optional), Some(operation.into()))
        })
    };
    let mut bench = watching(vec![orders()]);
    bench.see(send("a", 1_000, "ask")).see(saying(Outcome::Success, "a", 1_100));
    bench.see(send("b", 1_001, "ask")).see(send("c", 1_002, "tell"));
    assert_eq!(bench.states(SETTLED), [State::Completed, State::TimedOut, State::Unknown]);
}

#[test]
fn one_way_messages_and_retries_start_no_flow_and_are_taken_off_the_count() {
    let mut one_way = request("told", 900);
    one_way.call = crate::model::event::CallFields { role: Role::OneWay, ..Default::default() };
    let mut bench = watching(vec![]);
    bench.see(one_way).see(call("c", 1_000, |it| it.attempt = Some(0))).see(call(
        "c",
        2_000,
        |it| it.attempt = Some(1),
    ));
    let changes = bench.tracker.poll(at(4_000), &mut bench.next_row);
    let flows = changes.iter().filter(|change| matches!(change, Change::Flow(_))).count();
    let uncounted = changes
        .iter()
        .map(|it| if let Change::NotRequests { count, .. } = it { *count } else { 0 });
    assert_eq!((flows, uncounted.sum::<u64>()), (1, 2));
}

#[test]
fn what_a_tap_saw_in_place_of_a_reply_is_the_reason() {
    let asked = || by(1, published(request("m", 1_000)));
    let taken = |redeliveries| MessageEvent {
        redeliveries,
        ..by(2, delivered(request("m", 1_000), 1_200))
    };
    for (events, verdict) in [
        (
            vec![MessageEvent { stage: Stage::Unroutable, ..asked() }],
            (State::Orphaned, Reason::NotRouted),
        ),
        (vec![asked(), taken(0), taken(1)], (State::TimedOut, Reason::NoReplySent)),
        (vec![asked(), taken(0), taken(190)], (State::TimedOut, Reason::RequeueLoop)),
        (
            vec![MessageEvent { hides_rejection: true, ..asked() }, taken(0)],
            (State::TimedOut, Reason::NoReplyOrRejected),
        ),
    ] {
        let mut bench = watching(vec![orders()]);
        for event in events {
            bench.see(event);
        }
        assert_eq!(bench.verdict(SETTLED), (verdict.0, Some(verdict.1)));
    }
}

/// The publication by client `from`, and the delivery to client `to`, of a request with the id `c`.
fn hop(address: &str, sent: i64, from: u64, to: u64) -> [MessageEvent; 2] {
    let event = MessageEvent { address: address.into(), ..request(address, sent).correlated("c") };
    [by(from, published(event.clone())), by(to, delivered(event, sent + 20))]
}

fn states_by_route(events: Vec<MessageEvent>) -> Vec<State> {
    let mut bench = watching(vec![orders()]);
    for event in events {
        bench.see(event);
    }
    let mut flows = bench.flows(SETTLED);
    flows.sort_by_key(|flow| flow.request_address.clone());
    flows.iter().map(|flow| flow.state).collect()
}

fn fan_out(repliers: &[u64]) -> Vec<MessageEvent> {
    let replies = (1_200..).zip(repliers).map(|(sent, replier)| by(*replier, reply("c", sent)));
    [hop("orders.a", 1_000, 1, 2), hop("orders.b", 1_000, 1, 3)]
        .into_iter()
        .flatten()
        .chain(replies)
        .collect()
}

#[test]
fn a_reply_ends_its_own_branch_or_every_hop_of_a_forwarded_request() {
    use State::{Completed, TimedOut, Unknown};
    assert_eq!(states_by_route(fan_out(&[3])), [TimedOut, Completed]);
    assert_eq!(states_by_route(fan_out(&[3, 3])), [TimedOut, Completed]);
    assert_eq!(states_by_route(fan_out(&[3, 2])), [Completed, Completed]);
    // These responders reply on other connections than they consume on.
    assert_eq!(states_by_route(fan_out(&[8])), [Unknown, Unknown]);
    assert_eq!(states_by_route(fan_out(&[8, 9])), [Completed, Completed]);

    let mut forwarded = [hop("orders.a", 1_000, 1, 2), hop("orders.b", 1_100, 2, 3)].concat();
    forwarded.push(by(3, reply("c", 1_200)));
    assert_eq!(states_by_route(forwarded), [Completed, Completed]);
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn the_branch_that_a_reply_ends_does_not_depend_on_the_order(events in Just(fan_out(&[3])).prop_shuffle()) {
        prop_assert_eq!(states_by_route(events), [State::TimedOut, State::Completed]);
    }

    #[test]
    fn a_retried_call_is_one_flow_from_its_first_attempt_in_any_order(
        events in Just(vec![
            by(1, call("c", 1_000, |it| it.attempt = Some(0))),
            saying(Outcome::Progress, "c", 1_100),
            by(2, call("c", 1_101, |it| (it.attempt, it.due) = (Some(1), Some(at(3_000))))),
            saying(Outcome::Success, "c", 3_050),
        ]).prop_shuffle()
    ) {
        let mut bench = watching(vec![orders()]);
        for event in events {
            bench.see(event);
        }
        let flows = bench.flows(SETTLED);
        let summary = flows.iter().map(|it| (it.state, it.started_at, it.replied_at, it.labels.requester.as_deref()));
        prop_assert_eq!(Vec::from_iter(summary), [(State::Completed, at(1_000), Some(at(3_050)), Some("app1"))]);
    }
}
