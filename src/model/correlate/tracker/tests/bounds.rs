//! What happens at the limits.

use super::*;
use crate::model::event::Stage;
use crate::model::testing::seeded;
use crate::model::testing::snapshot;
use proptest::prelude::*;

fn dead(request: &MessageEvent, time: i64) -> Observation {
    request.removed(Stage::dead_lettered("DLQ".into(), None), at(time)).into()
}

fn bench_with(limits: Limits) -> Bench {
    Bench::with(Settings { limits, ..settings(vec![orders()], 1) }, Saved::default())
}

#[test]
fn any_number_of_dead_letters_find_their_requests() {
    let mut bench = bench_with(Limits { removals: 5, ..Limits::DEFAULT });
    let requests = Vec::from_iter((0..100).map(|n| request(&n.to_string(), 1_000 + n)));
    for request in &requests {
        bench.see(request.clone()).see(dead(request, 1_200));
    }
    bench.see(complete("replies", 0, SETTLED));
    assert_eq!(bench.states(SETTLED), [State::DeadLettered; 100]);
    assert!(bench.gaps.is_empty() && bench.tracker.take_overflows().is_empty());
}

#[test]
fn a_request_whose_dead_letter_came_first_and_was_forgotten_is_unknown_with_a_gap() {
    let mut bench = bench_with(Limits { removals: 1, ..Limits::DEFAULT });
    let (first, second) = (request("a", 1_000), request("b", 1_001));
    bench.see(dead(&first, 1_100)).see(dead(&second, 1_101)).see(first).see(second);
    bench.see(request("later", 3_000)).see(complete("replies", 0, SETTLED));
    assert_eq!(bench.states(SETTLED), [State::Unknown, State::DeadLettered, State::TimedOut]);
    assert_eq!(
        (bench.gaps[0].address.as_deref(), bench.gaps[0].period),
        (Some("orders"), during(1_000, 1_000))
    );
    assert_eq!(bench.tracker.take_overflows(), [(Bound::DeadLetters, 1)].into());
}

#[test]
fn a_dead_letter_has_only_its_own_request_reviewed() {
    let mut bench = Bench::declared();
    for n in 0..50 {
        bench.see(request(&n.to_string(), 1_000));
    }
    bench.flows(2_500);
    bench.tracker.take_watch_list();
    bench.see(dead(&request("7", 1_000), 2_600));
    assert_eq!((bench.tracker.marked.len(), bench.tracker.review_all), (1, false));
    bench.see(request("new", 2_600)).flows(4_000);
    assert_eq!(bench.tracker.take_watch_list(), None);
}

#[test]
fn a_timeout_waits_for_the_dead_letters_of_its_route_to_be_read() {
    let unread = |periods: &[Interval], is_final| {
        let periods = periods.iter().map(|period| ("orders".into(), *period)).collect();
        Observation::DeadLettersUnread { node: 0, periods, is_final }
    };
    let storm = |is_final| {
        let mut bench = Bench::declared();
        bench.see(request("dead", 1_000)).see(request("hung", 1_001)).see(request("later", 4_000));
        bench.see(complete("replies", 0, SETTLED)).see(unread(&[during(1_500, 2_500)], is_final));
        bench
    };
    let mut read = storm(false);
    assert_eq!(read.states(SETTLED), [State::AwaitingReply, State::AwaitingReply, State::TimedOut]);
    read.see(dead(&request("dead", 1_000), 2_000)).see(unread(&[], false));
    assert_eq!(read.states(60_000), [State::DeadLettered, State::TimedOut, State::TimedOut]);
    read.see(unread(&[during(1_500, 9_000)], false));
    assert_eq!(read.states(80_000), [State::DeadLettered, State::TimedOut, State::TimedOut]);

    let undecided = [State::Unknown, State::Unknown, State::TimedOut];
    let mut never_read = storm(false);
    never_read.flows(310_000);
    assert_eq!((never_read.states(350_000), never_read.gaps.len()), (undecided.to_vec(), 1));
    let mut too_deep = storm(true);
    assert_eq!((too_deep.states(SETTLED), too_deep.gaps.len()), (undecided.to_vec(), 1));
}

#[test]
fn a_request_with_no_consumer_waits_for_dead_letters_unless_it_is_seen_past_its_deadline() {
    let mut bench = Bench::declared();
    bench.see(request("gone", 1_000).waiting(1_200)).see(request("stays", 1_001).waiting(7_000));
    let periods = vec![("orders".into(), during(1_500, 2_500))];
    bench.see(consumer_presence(0, &[])).see(Observation::DeadLettersUnread {
        node: 0,
        periods,
        is_final: false,
    });
    assert_eq!(bench.states(SETTLED), [State::AwaitingReply, State::Orphaned]);
}

#[test]
fn a_leak_still_counts_when_there_is_no_room_for_its_address() {
    let mut bench = bench_with(Limits { addresses: 1, ..Limits::DEFAULT });
    bench.see(request("m", 1_000)).see(complete("replies", 0, SETTLED));
    for address in ["other", "replies"] {
        let leak = Gap::everywhere(GapCause::CaptureIncomplete, during(2_000, 3_000));
        bench.see(Observation::Gap(Gap { address: Some(address.into()), ..leak }));
    }
    assert_eq!(bench.states(SETTLED), [State::Unknown]);
}

#[test]
fn routes_that_come_and_go_leave_nothing_behind() {
    let limits = Limits { routes: 10, ..Limits::DEFAULT };
    let mut bench = Bench::with(Settings { limits, ..settings(vec![], 1) }, Saved::default());
    for round in 0..200 {
        let now = round * 10_000;
        let address = format!("work.pod-{round}");
        bench.see(Observation::Counters(snapshot(now, &[(&address, Default::default())]).into()));
        bench.see(MessageEvent { address: address.into(), ..request("m", now) }.waiting(now + 20));
        assert_eq!(bench.flows(now + 100).len() as i64, round + 1);
    }
    assert!(bench.tracker.take_overflows().is_empty());
    for hour in 1..30 {
        bench
            .see(Observation::Counters(snapshot(hour * 3_600_000, &[]).into()))
            .flows(hour * 3_600_000);
    }
    assert_eq!(
        (bench.tracker.routes.all().count(), bench.tracker.reply_addresses.shared().count()),
        (0, 0)
    );
}

#[test]
fn a_reply_address_from_an_earlier_run_is_forgotten_when_no_request_names_it() {
    let reply_to = request("m", 0).call.reply_to.unwrap();
    let saved = Saved {
        reply_addresses: vec![("orders".into(), reply_to)],
        routes: vec![("orders".into(), true)],
        ..Saved::default()
    };
    let mut bench = Bench::with(settings(vec![orders()], 1), saved);
    let watched = [0, 23, 25].map(|hour| {
        bench.flows(hour * 3_600_000);
        bench.tracker.reply_addresses.shared().count()
    });
    assert_eq!(watched, [1, 1, 0]);
}

#[test]
fn new_rules_apply_to_new_requests_and_open_flows_keep_their_timeout() {
    let mut bench = Bench::declared();
    bench.see(request("old", 1_000)).flows(2_500);
    let longer = RouteRule { deadline: Some(TimeDelta::minutes(1)), ..orders() };
    bench.tracker.set_rules(RouteRules::new(vec![longer]), at(3_000));
    bench.see(request("new", 3_000)).see(complete("replies", 0, SETTLED));
    assert_eq!(bench.states(SETTLED), [State::TimedOut, State::AwaitingReply]);
}

/// A call, its true outcome, and the delay of each of its two observations.
#[derive(Clone, Debug)]
struct Call {
    route: usize,
    reply_address: usize,
    fate: State,
    delays: [i64; 2],
}

fn any_call() -> impl Strategy<Value = Call> {
    let fates = vec![State::Completed, State::LateReply, State::DeadLettered, State::TimedOut];
    let fields = (0..4usize, 0..4usize, prop::sample::select(fates), [0..2_500i64, 0..2_500i64]);
    fields.prop_map(|(route, reply_address, fate, delays)| Call {
        route,
        reply_address,
        fate,
        delays,
    })
}

fn tiny_limits() -> impl Strategy<Value = Limits> {
    prop::array::uniform9(1..6usize).prop_map(|sizes| Limits {
        routes: sizes[0],
        requests: sizes[1] * 3,
        answered: sizes[2],
        orphan_replies: sizes[3],
        removals: sizes[4],
        addresses: sizes[5],
        nodes: sizes[6],
        shared_reply_addresses: sizes[7],
        temporary_reply_addresses: sizes[8],
        finished_elsewhere: 1,
    })
}

const CALL_PERIOD: i64 = 400;

/// What a tap reports of the calls, and when. Each second it claims completeness up to 3 s ago.
fn observations_of(calls: &[Call], end: i64) -> Vec<(i64, Observation)> {
    let mut all = Vec::new();
    for (number, call) in (0..).zip(calls) {
        let id = format!("m{number}");
        let sent = number * CALL_PERIOD;
        let mut request =
            MessageEvent { address: format!("orders{}", call.route).into(), ..request(&id, sent) };
        let address = Name::from(format!("replies{}", call.reply_address));
        request.call.reply_to.as_mut().unwrap().address = address.clone();
        let answer = |time| (time, MessageEvent { address, ..reply(&id, time) }.into());
        let outcome = match call.fate {
            State::Completed => Some(answer(sent + 50)),
            State::LateReply => Some(answer(sent + DEADLINE + 500)),
            State::DeadLettered => Some((sent + 50, dead(&request, sent + 50))),
            _ => None,
        };
        if let Some((time, observation)) = outcome {
            all.push((time + call.delays[1], observation));
        }
        all.push((sent + call.delays[0], request.into()));
    }
    for time in (0..end).step_by(1_000) {
        all.extend((0..4).map(|n| (time, complete(&format!("replies{n}"), -5_000, time - 3_000))));
        let period = during(-5_000, time);
        let attended = (0..4).map(|n| (format!("orders{n}").into(), period)).collect();
        all.push((time, Observation::ConsumerPresence { node: 0, period, attended }));
    }
    all.sort_by_key(|(time, _)| *time);
    all
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn with_tiny_limits_each_verdict_is_true_or_unknown_and_each_loss_has_a_gap(
        calls in prop::collection::vec(any_call(), 1..40),
        limits in prop_oneof![9 => tiny_limits(), 1 => Just(Limits::DEFAULT)],
    ) {
        let end = calls.len() as i64 * CALL_PERIOD + SETTLED;
        let mut bench = bench_with(limits);
        let mut last = BTreeMap::new();
        for (time, observation) in observations_of(&calls, end) {
            bench.see(observation).tracker.take_watch_list();
            for flow in bench.flows(time) {
                let Some(id) = flow.request_message_id else { continue };
                let number: usize = id[1..].parse().unwrap();
                let (state, fate) = (flow.state, calls[number].fate);
                // The caller did time out, before the late reply.
                let is_true = state == fate || (state, fate) == (State::TimedOut, State::LateReply);
                prop_assert!(is_true || matches!(state, State::AwaitingReply | State::Unknown), "{id} is {state}");
                last.insert(number, is_true);
            }
        }
        for (number, call) in calls.iter().enumerate() {
            let sent = number as i64 * CALL_PERIOD;
            let life = during(sent - 1_000, sent + DEADLINE + 8_000);
            let route = format!("orders{}", call.route);
            let has_gap = bench.gaps.iter().any(|gap| {
                // A loss on another route can make a flow unknown, as a reply there looks like an
                // orphan.
                (last.contains_key(&number) || gap.address.as_deref().is_none_or(|it| it == route))
                    && gap.period.from <= life.through && life.from <= gap.period.through
            });
            prop_assert!(last.get(&number) == Some(&true) || has_gap, "m{number} is lost with no gap");
        }
        prop_assert_eq!(bench.tracker.take_overflows().is_empty(), bench.gaps.is_empty());
        prop_assert!(limits != Limits::DEFAULT || bench.gaps.is_empty());
    }
}
