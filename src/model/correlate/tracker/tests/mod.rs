mod bounds;
mod calls;
mod clock;
mod deliveries;
mod handoff;
mod log;
mod ordering;

use std::collections::BTreeMap;

use super::*;
use crate::model::capture::offsets::TopicOffsets;
use crate::model::capture::profile::{SourceProfile, Visibility};
use crate::model::event::Stage;
use crate::model::flow::{DeadlineSource, MatchedBy, ReplyKind};
use crate::model::glob::Glob;
use crate::model::observation::Scope;
use crate::model::route::RouteRule;
use crate::model::testing::{SAMPLING, at, claim, during, reply, request};
use crate::model::{Flow, MessageEvent, NodeIndex, Reason, State};

const DEADLINE: i64 = 5_000;
/// Past the deadline and the grace, for a request sent in the first seconds.
const SETTLED: i64 = 25_000;

/// A tracker and the rows that it has reported.
struct Bench {
    tracker: Tracker,
    rows: BTreeMap<u64, FlowChange>,
    gaps: Vec<Gap>,
    positions: BTreeMap<Name, TopicOffsets>,
    kept: BTreeMap<FlowId, KeptReply>,
    next_row: u64,
}

fn settings(rules: Vec<RouteRule>, node_count: usize) -> Settings {
    let broker = "main".into();
    let rules = RouteRules::new(rules);
    Settings {
        broker,
        node_count,
        rules,
        sample_interval: TimeDelta::seconds(1),
        profile: SAMPLING,
        is_member: false,
        limits: Limits::DEFAULT,
    }
}

fn orders() -> RouteRule {
    let deadline = Some(TimeDelta::millis(DEADLINE));
    let replies = vec![Glob::new("replies")];
    RouteRule { deadline, replies, ..RouteRule::new("orders*") }
}

fn complete(address: &str, from: i64, through: i64) -> Observation {
    claim(0, Scope::Address(address.into()), during(from, through))
}

fn consumer_presence(node: NodeIndex, attended: &[(i64, i64)]) -> Observation {
    let attended =
        attended.iter().map(|(from, to)| ("orders".into(), during(*from, *to))).collect();
    Observation::ConsumerPresence { node, period: during(0, SETTLED), attended }
}

fn gap(cause: GapCause, from: i64, through: i64) -> Observation {
    Observation::Gap(Gap::everywhere(cause, during(from, through)))
}

fn deleted(time: i64) -> Observation {
    Observation::ReplyQueueDeleted { address: "replies".into(), at: at(time), broker_clock: None }
}

fn temporary(mut request: MessageEvent) -> MessageEvent {
    request.call.reply_to.as_mut().unwrap().kind = ReplyKind::Temporary;
    request
}

fn announced(time: i64) -> MessageEvent {
    let reply = reply("", time);
    let source = SourceProfile::new(Visibility::Announced);
    MessageEvent::with_broker_id(
        source,
        reply.address.clone(),
        reply.key(),
        Stage::Delivered,
        reply.sent,
    )
}

impl Bench {
    fn with(settings: Settings, saved: Saved) -> Self {
        let tracker = Tracker::new(settings, saved);
        let (rows, gaps, positions, kept) = Default::default();
        Self { tracker, rows, gaps, positions, kept, next_row: 1 }
    }

    fn declared() -> Self {
        Self::with(settings(vec![orders()], 1), Saved::default())
    }

    fn see(&mut self, observation: impl Into<Observation>) -> &mut Self {
        self.tracker.handle(observation.into());
        self
    }

    fn flows(&mut self, now: i64) -> Vec<Flow> {
        for change in self.tracker.poll(at(now), &mut self.next_row) {
            match change {
                Change::Flow(change) => drop(self.rows.insert(change.row, *change)),
                Change::Withdrawn { row } | Change::HandedOff { row, .. } => {
                    drop(self.rows.remove(&row))
                }
                Change::Gap(gap) => self.gaps.push(gap),
                Change::TopicOffsets(topic, Some(it)) => drop(self.positions.insert(topic, *it)),
                Change::Kept(id, Some(kept)) => drop(self.kept.insert(id, *kept)),
                Change::Kept(id, None) => drop(self.kept.remove(&id)),
                _ => {}
            }
        }
        let mut flows: Vec<Flow> = self.rows.values().map(|row| row.flow.clone()).collect();
        flows.sort_by_key(|flow| (flow.started_at, flow.id));
        flows
    }

    fn states(&mut self, now: i64) -> Vec<State> {
        self.flows(now).iter().map(|flow| flow.state).collect()
    }

    /// The verdict on the oldest flow.
    fn verdict(&mut self, now: i64) -> (State, Option<Reason>) {
        let flow = self.flows(now).remove(0);
        (flow.state, flow.reason)
    }
}

#[test]
fn both_conventions_complete_a_flow_even_when_the_reply_is_seen_first() {
    let mut bench = Bench::declared();
    bench.see(reply("m1", 1_040)).see(request("m1", 1_000));
    bench.see(request("m2", 2_000).correlated("c2")).see(reply("c2", 2_300));
    let found: Vec<_> = bench
        .flows(SETTLED)
        .iter()
        .map(|f| (f.state, f.matched_by, f.latency.unwrap().value))
        .collect();
    assert_eq!(
        found,
        [
            (State::Completed, Some(MatchedBy::MessageId), TimeDelta::millis(40)),
            (State::Completed, Some(MatchedBy::CorrelationId), TimeDelta::millis(300)),
        ]
    );
}

#[test]
fn the_join_is_scoped_to_the_reply_address() {
    let mut bench = Bench::declared();
    bench
        .see(request("m", 1_000))
        .see(MessageEvent { address: "other".into(), ..reply("m", 1_100) });
    assert_eq!(bench.states(SETTLED), [State::Unknown]);
}

#[test]
fn silence_is_a_failure_only_with_proof() {
    let mut bench = Bench::declared();
    bench.see(request("m", 1_000).held(1_500)).see(consumer_presence(0, &[(0, SETTLED)]));
    assert_eq!(bench.verdict(6_500), (State::AwaitingReply, None));
    bench.see(complete("replies", 0, 5_900));
    assert_eq!(bench.verdict(SETTLED), (State::Unknown, Some(Reason::ReplyNotVisible)));
    bench.see(complete("replies", 0, 6_000));
    assert_eq!(bench.verdict(SETTLED + 10_000), (State::TimedOut, Some(Reason::NoReplySent)));
}

#[test]
fn the_responders_history_names_the_failure() {
    let cases: [(&[(i64, i64)], State); 5] = [
        (&[], State::Orphaned),
        (&[(0, 500), (7_000, 9_000)], State::Orphaned),
        (&[(0, 2_000)], State::ResponderDropped),
        (&[(0, 2_000), (4_000, 9_000)], State::TimedOut),
        (&[(0, SETTLED)], State::TimedOut),
    ];
    for (attended, state) in cases {
        let mut bench = Bench::declared();
        bench.see(request("m", 1_000).waiting(1_500)).see(request("m", 1_000).waiting(6_100));
        bench.see(consumer_presence(0, attended));
        assert_eq!(bench.verdict(6_200), (state, Some(Reason::NeverDelivered)), "{attended:?}");
    }
}

#[test]
fn a_history_with_a_hole_or_a_missing_node_is_never_orphaned() {
    let mut before_start = Bench::declared();
    before_start.see(request("m", -9_000).waiting(500)).see(consumer_presence(0, &[]));
    assert_eq!(before_start.states(600), [State::TimedOut]);

    let mut two_nodes = Bench::with(settings(vec![orders()], 2), Saved::default());
    two_nodes.see(request("m", 1_000).waiting(6_100)).see(consumer_presence(0, &[]));
    assert_eq!(two_nodes.states(SETTLED), [State::TimedOut]);
    two_nodes.see(Observation::Passive { node: 1, period: during(0, SETTLED) });
    assert_eq!(two_nodes.states(SETTLED + 10_000), [State::Orphaned]);
}

#[test]
fn a_shared_reply_address_must_be_complete_on_every_node() {
    let mut bench = Bench::with(settings(vec![orders()], 2), Saved::default());
    bench.see(request("m", 1_000).held(1_500)).see(complete("replies", 0, 9_000));
    assert_eq!(bench.states(SETTLED), [State::Unknown]);
    bench.see(claim(1, Scope::AbsentAddress("replies".into()), during(0, 9_000)));
    assert_eq!(bench.states(SETTLED + 10_000), [State::TimedOut]);
    bench.see(gap(GapCause::UnwatchedNode, 0, 9_000));
    assert_eq!(bench.verdict(SETTLED + 20_000), (State::Unknown, Some(Reason::UnwatchedNode)));
}

#[test]
fn a_request_that_a_restart_made_look_new_is_no_proof() {
    let mut bench = Bench::declared();
    bench.see(request("m", 1_000).held(1_500)).see(gap(GapCause::BrokerUnreachable, 2_000, 4_000));
    bench.see(request("m", 1_000).waiting(6_100));
    assert_eq!(bench.verdict(SETTLED), (State::Unknown, Some(Reason::BrokerUnreachable)));
}

#[test]
fn shed_observations_void_a_claim_of_completeness() {
    let mut bench = Bench::declared();
    bench.see(request("m", 1_000).held(1_500)).see(complete("replies", 0, 9_000));
    bench.see(gap(GapCause::ObservationsShed, 6_500, 6_600));
    assert_eq!(bench.verdict(SETTLED), (State::Unknown, Some(Reason::ObservationsShed)));
}

#[test]
fn a_deleted_temporary_queue_is_no_proof_but_ends_the_wait_when_there_is_one() {
    let mut bench = Bench::declared();
    bench.see(temporary(request("m", 1_000)).held(1_500)).see(deleted(2_000));
    assert_eq!(bench.states(3_000), [State::AwaitingReply]);
    assert_eq!(bench.verdict(SETTLED), (State::Unknown, Some(Reason::ReplyQueueDeleted)));

    let mut proven = Bench::declared();
    proven.see(temporary(request("m", 1_000)).waiting(2_500)).see(deleted(2_000));
    proven.see(consumer_presence(0, &[]));
    assert_eq!(proven.states(3_000), [State::Orphaned]);
    proven.see(reply("m", 4_000));
    assert_eq!(proven.verdict(4_100), (State::LateReply, Some(Reason::AfterCallerLeft)));
}

#[test]
fn a_late_reply_amends_a_failure_and_keeps_its_true_latency() {
    let mut bench = Bench::declared();
    bench.see(request("m", 1_000)).see(complete("replies", 0, 9_000));
    assert_eq!(bench.states(SETTLED), [State::TimedOut]);
    let flow = bench.see(reply("m", 200_000)).flows(200_100).remove(0);
    assert_eq!(
        (flow.state, flow.latency.unwrap().value),
        (State::LateReply, TimeDelta::seconds(199))
    );
}

#[test]
fn expiry_is_proof_and_a_dead_letter_is_its_own_state() {
    let (expired, dead) = (request("a", 1_000), request("b", 2_000));
    let mut bench = Bench::declared();
    bench.see(expired.removed(Stage::Expired, at(3_000)));
    bench.see(expired).see(dead.clone());
    assert_eq!(bench.states(3_500), [State::AwaitingReply; 2]);
    bench.see(dead.removed(Stage::dead_lettered("DLQ".into(), Some(9)), at(3_600)));
    assert_eq!(bench.states(3_700), [State::AwaitingReply, State::DeadLettered]);
    assert_eq!(bench.verdict(SETTLED), (State::TimedOut, Some(Reason::Expired)));
}

#[test]
fn a_discovered_route_gives_no_failure_until_it_has_a_pair_or_no_consumer() {
    let short_lived = |id, sent| {
        let mut request = request(id, sent);
        request.call.time_to_live = Some(TimeDelta::seconds(2));
        request
    };
    let mut bench = Bench::with(settings(vec![], 1), Saved::default());
    bench.see(short_lived("m", 1_000)).see(complete("replies", 0, SETTLED));
    bench.see(consumer_presence(0, &[(0, SETTLED)]));
    assert_eq!(bench.verdict(SETTLED), (State::Unknown, Some(Reason::RouteUnconfirmed)));
    bench.see(request("n", 20_000)).see(reply("n", 20_100));
    let flows = bench.flows(SETTLED + 10_000);
    assert_eq!(flows[0].state, State::TimedOut);
    let sources: Vec<_> = flows.iter().map(|flow| flow.deadline.unwrap().source).collect();
    assert_eq!(sources, [DeadlineSource::Expiration, DeadlineSource::Default]);

    let mut unattended = Bench::with(settings(vec![], 1), Saved::default());
    unattended.see(short_lived("m", 1_000).waiting(1_200)).see(consumer_presence(0, &[]));
    assert_eq!(unattended.states(3_100), [State::Orphaned]);
}

#[test]
fn a_reused_correlation_id_goes_to_the_oldest_request_in_flight() {
    let mut bench = Bench::declared();
    for (id, sent) in [("abandoned", 0), ("first", 6_000), ("second", 6_100)] {
        bench.see(request(id, sent).correlated("same"));
    }
    bench.see(reply("same", 6_400)).see(reply("same", 6_200));
    let latencies: Vec<_> =
        bench.flows(SETTLED).iter().map(|f| f.latency.map(|l| l.value.0)).collect();
    assert_eq!(latencies, [None, Some(200_000), Some(300_000)]);
}

#[test]
fn one_id_serves_endless_calls_in_turn_but_not_many_at_once() {
    let mut in_turn = Bench::declared();
    for n in 0..500 {
        in_turn.see(request(&format!("m{n}"), n * 20).correlated("same"));
        in_turn.see(reply("same", n * 20 + 5)).flows(n * 20 + 16);
    }
    assert_eq!(in_turn.states(SETTLED), [State::Completed; 500]);

    let mut at_once = Bench::declared();
    for n in 0..500 {
        at_once.see(request(&format!("m{n}"), n).correlated("same"));
    }
    at_once.see(complete("replies", 0, SETTLED));
    assert_eq!(at_once.verdict(SETTLED), (State::Unknown, Some(Reason::UnjoinableIds)));
}

#[test]
fn a_second_reply_is_counted_and_several_can_be_required() {
    let mut bench = Bench::declared();
    bench
        .see(request("m", 1_000))
        .see(reply("m", 1_100))
        .see(reply("m", 1_100))
        .see(reply("m", 1_900));
    let flows = bench.flows(SETTLED);
    assert_eq!((flows.len(), flows[0].reply_count, flows[0].replied_at), (1, 2, Some(at(1_100))));

    let rule = RouteRule { expect_replies: 2, ..orders() };
    let mut two = Bench::with(settings(vec![rule], 1), Saved::default());
    two.see(request("m", 1_000)).see(reply("m", 1_100));
    assert_eq!(two.states(3_000), [State::AwaitingReply]);
    assert_eq!(two.see(reply("m", 3_100)).flows(3_200)[0].replied_at, Some(at(3_100)));
}

#[test]
fn one_reply_ends_a_request_and_its_copy_on_a_second_queue() {
    let mut bench = Bench::declared();
    let passed_on =
        MessageEvent { address: "orders.eu".into(), ..request("n", 1_050).correlated("c") };
    bench.see(request("m", 1_000).correlated("c")).see(passed_on).see(reply("c", 1_100));
    assert_eq!(bench.states(SETTLED), [State::Completed; 2]);
}

#[test]
fn a_delivery_pairs_by_destination_only_when_no_other_request_can_be_waiting() {
    let lone = || {
        let mut bench = Bench::declared();
        bench.see(temporary(request("m", 1_000)).held(1_500)).see(announced(2_000));
        bench
    };
    assert_eq!(lone().verdict(SETTLED), (State::Unknown, Some(Reason::AmbiguousReply)));

    let flow = lone().see(complete("orders", 0, 3_000)).flows(3_000).remove(0);
    assert_eq!((flow.state, flow.matched_by), (State::Completed, Some(MatchedBy::Destination)));

    let mut rival = lone();
    rival.see(complete("orders", 0, 3_000)).see(temporary(request("n", 1_100)).held(1_500));
    assert_eq!(rival.states(SETTLED), [State::Unknown; 2]);

    let mut surplus = lone();
    surplus.see(complete("orders", 0, 3_000)).see(announced(2_500));
    assert_eq!(surplus.states(SETTLED), [State::Unknown]);
}

#[test]
fn an_orphan_reply_casts_doubt_only_on_a_request_whose_id_may_have_changed() {
    let mut hidden = request("amqp", 1_100);
    hidden.call.has_hidden_id = true;
    let mut bench = Bench::declared();
    bench.see(request("plain", 1_000)).see(hidden);
    bench.see(reply("random", 1_200)).see(complete("replies", 0, SETTLED));
    bench.see(request("pair", 1_300)).see(reply("pair", 1_400));
    let found: Vec<_> = bench.flows(SETTLED).iter().map(|flow| (flow.state, flow.reason)).collect();
    assert_eq!(
        found[..3],
        [
            (State::TimedOut, Some(Reason::NoReplySent)),
            (State::Unknown, Some(Reason::UnjoinableIds)),
            (State::OrphanedReply, Some(Reason::UnjoinableIds)),
        ]
    );
}

#[test]
fn an_orphan_reply_says_whether_its_request_could_have_been_missed_and_goes_when_that_turns_up() {
    let rule = RouteRule { request: Glob::new("orders"), ..orders() };
    let mut bench = Bench::with(settings(vec![rule], 1), Saved::default());
    bench.see(reply("m", 6_000).waiting(6_500));
    assert_eq!(bench.states(15_000), [], "seen only in passing");
    bench.see(reply("m", 6_000).waiting(15_000));
    assert_eq!(bench.verdict(15_000), (State::OrphanedReply, Some(Reason::RequestNotCaptured)));
    bench.see(complete("orders", 0, 9_000));
    assert_eq!(bench.verdict(SETTLED), (State::OrphanedReply, Some(Reason::NoSuchRequest)));
    bench.see(request("m", 5_900));
    assert_eq!(bench.states(SETTLED + 1), [State::Completed]);
}

#[test]
fn a_restored_failure_stands_until_a_reply_comes() {
    let mut first = Bench::declared();
    first.see(request("m", 1_000).waiting(6_100)).see(consumer_presence(0, &[]));
    assert_eq!(first.states(6_200), [State::Orphaned]);
    let stored = serde_json::to_string(first.rows[&1].open.as_ref().unwrap()).unwrap();
    let verdict = Verdict { state: State::Orphaned, reason: Some(Reason::NeverDelivered) };
    let saved = Saved {
        open: vec![(1, verdict, serde_json::from_str(&stored).unwrap())],
        ..Saved::default()
    };

    let mut second = Bench::with(settings(vec![orders()], 1), saved);
    assert_eq!(second.see(request("m", 1_000).waiting(30_000)).states(60_000), [State::Orphaned]);
    assert_eq!(second.see(reply("m", 61_000)).states(61_100), [State::LateReply]);
    assert!(!second.rows[&1].is_new && second.rows.len() == 1);
}

#[test]
fn requests_past_the_limit_are_shed_counted_and_a_gap_and_all_is_forgotten_in_time() {
    let mut bench = Bench::declared();
    for n in 0..Limits::DEFAULT.requests + 7 {
        bench.see(request(&n.to_string(), 1_000));
    }
    bench.flows(1_100);
    assert_eq!(bench.tracker.take_overflows(), [(Bound::OpenFlows, 7)].into());
    assert_eq!(bench.gaps[0].address.as_deref(), Some("orders"));

    bench.see(reply("1", 1_200)).see(reply("stray", 1_200));
    for now in [3_600_000, 7_200_000] {
        bench.tracker.poll(at(now), &mut bench.next_row);
    }
    let Tracker { index, timers, reply_addresses, .. } = &bench.tracker;
    let held =
        (index.requests.len(), index.replies.len(), timers.len(), reply_addresses.orphan_count());
    assert_eq!(held, (0, 0, 0, 0));
}
