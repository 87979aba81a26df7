//! Flows whose shard passes from one member to another.

use super::*;

fn pair() -> [Bench; 2] {
    [(); 2].map(|()| {
        Bench::with(Settings { is_member: true, ..settings(vec![orders()], 1) }, Saved::default())
    })
}

fn hand_off(from: &mut Bench, to: &mut Bench, time: i64) {
    let PendingHandoff { shard_state, rows } =
        from.tracker.export_shards(|_| Some(0)).remove(&0).unwrap();
    to.tracker.import_shards(shard_state, at(time));
    from.tracker.drop_rows(rows);
    from.flows(time);
    to.flows(time);
}

fn states(bench: &Bench) -> Vec<(State, Option<State>)> {
    bench.rows.values().map(|row| (row.flow.state, row.imported)).collect()
}

#[test]
fn an_open_flow_moves_and_meets_the_reply_that_came_first() {
    let [mut old, mut new] = pair();
    old.tracker.handle(request("a", 0).into());
    old.flows(1_500);
    new.tracker.handle(reply("a", 1_600).into());
    hand_off(&mut old, &mut new, 1_700);
    assert_eq!((states(&old), states(&new)), (vec![], vec![(State::Completed, None)]));
}

#[test]
fn a_verdict_moves_with_its_flow_and_a_late_reply_amends_it() {
    let [mut old, mut new] = pair();
    old.tracker.handle(request("a", 0).waiting(6_000).into());
    old.flows(SETTLED);
    hand_off(&mut old, &mut new, SETTLED);
    assert_eq!(states(&new), [(State::TimedOut, Some(State::TimedOut))]);
    new.tracker.handle(reply("a", SETTLED).into());
    new.flows(SETTLED + 100);
    assert_eq!(states(&new), [(State::LateReply, Some(State::TimedOut))]);
}

#[test]
fn an_answered_flow_stays_and_a_second_event_at_the_new_owner_adds_none() {
    let [mut old, mut new] = pair();
    old.tracker.handle(request("a", 0).into());
    old.tracker.handle(reply("a", 50).into());
    old.flows(100);
    new.tracker.handle(request("a", 0).held(200).into());
    new.flows(200);
    hand_off(&mut old, &mut new, 300);
    new.tracker.handle(request("a", 0).held(400).into());
    new.flows(SETTLED);
    assert_eq!((states(&old), states(&new)), (vec![(State::Completed, None)], vec![]));
}
