//! Requests that were open when the agent's clock stepped.

use super::*;

/// Restores a tracker as the correlator does after a clock step from `before` to `after`.
fn resumed(bench: &Bench, before: i64, after: i64) -> Bench {
    let open = bench.rows.values().filter_map(|change| {
        let verdict = Verdict { state: change.flow.state, reason: change.flow.reason };
        Some((change.row, verdict, *change.open.clone()?))
    });
    let mut saved = Saved { open: open.collect(), ..Saved::default() };
    saved.clamp_to(at(after));
    let mut resumed = Bench::with(settings(vec![orders()], 1), saved);
    (resumed.rows, resumed.next_row) = (bench.rows.clone(), bench.next_row);
    resumed.see(gap(GapCause::ClockStepped, before.min(after), after));
    resumed
}

#[test]
fn a_wait_across_a_step_is_neither_failed_nor_timed_and_later_ones_are() {
    for after in [3_600_000, -3_600_000] {
        let mut bench = Bench::declared();
        bench.see(request("answered", 1_000)).see(request("dropped", 1_100)).flows(2_500);
        let mut bench = resumed(&bench, 2_500, after);
        bench.see(reply("answered", after + 100));
        bench.see(request("later", after + 1_000)).see(reply("later", after + 1_200));
        bench.see(request("lost", after + 2_000));
        bench.see(complete("replies", after.min(0), after + SETTLED));

        let flows = bench.flows(after + SETTLED);
        let of = |id: &str| {
            let flow =
                flows.iter().find(|it| it.request_message_id.as_deref() == Some(id)).unwrap();
            (flow.state, flow.reason, flow.latency.map(|latency| latency.value))
        };
        assert_eq!(of("answered"), (State::Completed, None, None));
        assert_eq!(of("dropped"), (State::Unknown, Some(Reason::ClockStepped), None));
        assert_eq!(of("later"), (State::Completed, None, Some(TimeDelta::millis(200))));
        assert_eq!(of("lost"), (State::TimedOut, Some(Reason::NoReplySent), None));
    }
}

#[test]
fn a_failure_from_before_a_step_back_is_not_turned_into_a_success() {
    let mut bench = Bench::declared();
    bench.see(request("m", 1_000)).see(complete("replies", 0, SETTLED));
    assert_eq!(bench.states(SETTLED), [State::TimedOut]);
    let mut bench = resumed(&bench, SETTLED, -60_000);
    assert_eq!(bench.see(reply("m", -59_000)).states(-58_000), [State::TimedOut]);
}
