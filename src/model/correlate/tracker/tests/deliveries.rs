//! Verdicts under a tap that reports deliveries too.

use super::*;
use crate::model::event::Stage;
use crate::model::observation::Scope;

pub fn published(mut message: MessageEvent) -> MessageEvent {
    message.source.sees_deliveries = true;
    message.call.reply_to_matches_wildcard = true;
    message
}

pub fn delivered(message: MessageEvent, time: i64) -> MessageEvent {
    let mut event = published(message);
    event.sent.latest = at(time);
    let not_before = Some(at(time - 100));
    MessageEvent { stage: Stage::Delivered, not_before, client: Some("worker".into()), ..event }
}

pub fn acknowledged(message: MessageEvent, time: i64) -> MessageEvent {
    MessageEvent { stage: Stage::Acknowledged, ..delivered(message, time) }
}

fn watched_through(through: i64) -> Bench {
    let mut bench = Bench::declared();
    bench.see(claim(0, Scope::Everything, during(0, through))).see(published(request("m", 1_000)));
    bench
}

#[test]
fn a_reply_fails_for_want_of_a_receiver_only_if_every_delivery_was_seen() {
    let unreceived = (State::LateReply, Some(Reason::ReplyNotReceived));
    for (through, received_at, verdict) in [
        (SETTLED, Some(1_300), (State::Completed, None)),
        (SETTLED, Some(9_000), unreceived),
        (SETTLED, None, unreceived),
        (3_000, None, (State::Completed, None)),
    ] {
        let mut bench = watched_through(through);
        bench.see(published(reply("m", 1_200)));
        if let Some(time) = received_at {
            bench.see(delivered(reply("m", 1_200), time));
        }
        assert_eq!(bench.verdict(SETTLED), verdict, "{through} {received_at:?}");
    }
}

#[test]
fn a_request_was_never_delivered_only_if_every_delivery_was_seen() {
    assert_eq!(
        watched_through(SETTLED).verdict(SETTLED),
        (State::TimedOut, Some(Reason::NeverDelivered))
    );
    assert_eq!(watched_through(3_000).verdict(SETTLED).0, State::Unknown);
    let mut bench = watched_through(SETTLED);
    bench.see(delivered(request("m", 1_000), 1_500));
    assert_eq!(bench.verdict(SETTLED), (State::TimedOut, Some(Reason::NoReplySent)));
}

#[test]
fn the_four_records_of_a_call_give_one_flow_in_any_order() {
    let (asked, answered) = (request("m", 1_000), reply("m", 1_900));
    let records = [
        published(asked.clone()),
        delivered(asked, 1_600),
        published(answered.clone()),
        delivered(answered, 1_950),
    ];
    let orders = (0..256).map(|number| [0, 2, 4, 6].map(|shift| number >> shift & 3));
    for order in orders.filter(|order| (0..4).all(|index| order.contains(&index))) {
        let mut bench = Bench::declared();
        for index in order {
            bench.see(records[index].clone()).flows(1_960);
        }
        let found: Vec<_> =
            bench.flows(SETTLED).iter().map(|flow| (flow.state, flow.queued_for())).collect();
        assert_eq!(found, [(State::Completed, Some(TimeDelta::millis(600)))], "{order:?}");
    }
}

#[test]
fn an_acknowledgement_shows_a_delivery_that_was_missed() {
    let mut bench = watched_through(SETTLED);
    bench.see(acknowledged(request("m", 1_000), 1_500));
    assert_eq!(bench.verdict(SETTLED), (State::TimedOut, Some(Reason::NoReplySent)));
}

#[test]
fn a_dead_letter_finds_a_request_that_gained_its_broker_id_at_delivery() {
    let with_id = request("m", 1_000);
    let mut bench = Bench::declared();
    bench.see(published(MessageEvent { broker_id: None, ..with_id.clone() }));
    bench.see(with_id.removed(Stage::dead_lettered("DLQ".into(), None), at(1_900)));
    assert_eq!(bench.states(3_000), [State::AwaitingReply]);
    assert_eq!(bench.see(delivered(with_id, 1_500)).states(3_100), [State::DeadLettered]);
}
