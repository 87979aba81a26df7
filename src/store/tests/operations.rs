//! Flows that have an operation or an error: their totals, and how long they are kept.

use super::*;
use crate::model::bounds::{MAX_OPERATIONS, OTHER};
use crate::model::call::{Outcome, RequestDetails};

/// A request whose replies all have `outcome`.
fn call(id: &str, sent: i64, operation: &str, outcome: Outcome) -> MessageEvent {
    let mut event = request(id, sent);
    event.call.request = Some(Box::new(RequestDetails {
        convention: "tasks".into(),
        operation: Some(operation.into()),
        requester: Some("shop".into()),
        responder: None,
        fault_to: None,
        reply_partition: None,
        due: None,
        attempt: None,
        reply_is: None,
        reply_may_wait: false,
        unmarked_outcome: outcome,
    }));
    event
}

impl Rig {
    fn operations(&self, minutes: i64, now: i64) -> Vec<(String, Vec<(State, u64)>)> {
        let routes = self
            .reader()
            .operations(Window::last(TimeDelta::minutes(minutes), at(now)), None)
            .unwrap();
        let operations = routes.values().flat_map(|operations| operations.busiest_first());
        operations
            .map(|(name, totals)| (name.to_string(), Vec::from_iter(totals.counts())))
            .collect()
    }
}

#[test]
fn an_operations_totals_follow_its_flows_and_are_summed_by_the_hour() {
    let mut rig = Rig::new(u64::MAX);
    let calls = [
        ("1", "pay", Outcome::Success),
        ("2", "pay", Outcome::Error),
        ("3", "it's", Outcome::Success),
    ];
    rig.see(calls.map(|(id, operation, outcome)| call(id, 0, operation, outcome)), 2_000);
    assert_eq!(rig.operations(15, 2_000)[0], ("pay".into(), vec![(State::AwaitingReply, 2)]));
    rig.see(["1", "2", "3"].map(|id| reply(id, 2_500)), 3_000);

    let totals = [
        ("pay".to_owned(), vec![(State::Completed, 1), (State::ErrorReply, 1)]),
        ("it's".to_owned(), vec![(State::Completed, 1)]),
    ];
    assert_eq!(rig.operations(15, 3_000), totals);
    rig.do_housekeeping(7_300_000);
    assert_eq!(rig.sql("SELECT count(*) AS x FROM rr_rollup_operation WHERE span = 3600"), "2");
    assert_eq!(rig.operations(300, 7_300_000), totals);
    assert_eq!(rig.sql("SELECT error_reply AS x FROM route_stats"), "1");
    assert_eq!(
        rig.sql("SELECT concat_ws('|', convention, operation, requester) AS x FROM flows WHERE state = 'ERROR_REPLY'"),
        "tasks|pay|shop"
    );
    let filter = FlowFilter { operation: Some("it's".into()), ..FlowFilter::default() };
    assert_eq!(rig.reader().flows(&filter, 9).unwrap().len(), 1);
}

#[test]
fn operations_beyond_the_limit_are_counted_together_and_keep_their_names_in_flows() {
    let mut rig = Rig::new(u64::MAX);
    let ids: Vec<String> = (0..500).map(|n| n.to_string()).collect();
    rig.see(ids.iter().map(|id| call(id, 0, id, Outcome::Success)), 2_000);
    rig.see(ids.iter().map(|id| reply(id, 2_500)), 3_000);
    let operations = rig.operations(15, 3_000);
    assert_eq!(operations.len(), MAX_OPERATIONS + 1);
    assert_eq!(operations[MAX_OPERATIONS], (OTHER.into(), vec![(State::Completed, 400)]));
    assert_eq!(rig.sql("SELECT count(DISTINCT operation) AS x FROM flows"), "500");
}

#[test]
fn a_flood_of_error_replies_pushes_out_no_timeout() {
    let mut rig = Rig::new(1 << 20);
    rig.time_out("old failure", 0);
    rig.see([], 1_000_000);
    for round in 0..20 {
        let sent = 1_000_000 + round * 1_000;
        let ids = (0..1_000).map(|n| format!("{round}-{n}"));
        rig.see(
            ids.flat_map(|id| [call(&id, sent, "pay", Outcome::Error), reply(&id, sent + 5)]),
            sent + 20,
        );
        rig.do_housekeeping(sent + 30);
    }
    assert_eq!(
        rig.sql("SELECT DISTINCT state AS x FROM flows ORDER BY requested_at"),
        "TIMED_OUT ERROR_REPLY"
    );
    let history = rig.reader().history(Timestamp::MIN).unwrap();
    assert_eq!((history.errors_cut_at.is_some(), history.failures_cut_at), (true, None));
    assert_eq!(rig.sql("SELECT error_reply AS x FROM route_stats"), "20000");
}

#[test]
fn a_name_or_a_pattern_selects_whose_totals_are_read() {
    let mut rig = Rig::new(u64::MAX);
    rig.see([call("1", 0, "pay", Outcome::Success)], 2_000);
    let window = Window::last(TimeDelta::minutes(15), at(3_000));
    for (route, count) in [("orders", 1), (" ord* ", 1), ("order", 0), ("') OR (1", 0)] {
        let totals = rig.reader().route_totals(window, Some(route)).unwrap();
        assert_eq!(totals.iter().map(|it| it.verdicts.len()).sum::<usize>(), count, "{route}");
        assert_eq!(rig.reader().operations(window, Some(route)).unwrap().len(), count, "{route}");
    }
}
