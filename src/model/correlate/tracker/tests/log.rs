//! Flows that are read from a log, long after they happened.

use super::*;
use crate::model::capture::offsets::{Checkpoint, Loss, Purpose};
use crate::model::correlate::verdict::LOG_READ_TIMEOUT;
use crate::model::testing::LOG;
use crate::model::testing::seeded;
use crate::model::time_bounds::Clock;
use crate::model::time_bounds::TimeBounds;
use proptest::prelude::*;

/// The wall-clock time at which the log is read.
const NOW: i64 = 86_400_000;

fn logged(mut event: MessageEvent) -> MessageEvent {
    event.sent =
        TimeBounds { earliest: Some(at(0)), latest: at(NOW), clock: Clock::Record, ..event.sent };
    event
}

/// The replies are read up to `through`, and the requests up to `clock`.
fn checkpoint(clock: i64, through: i64) -> Checkpoint {
    let position = |topic: &str, purpose, through| TopicOffsets {
        topic: topic.into(),
        purpose,
        incarnation: 1,
        offsets: vec![Some(through)],
        since: at(-60_000),
        through: at(through),
        reached: at(through),
        needed_at: at(NOW),
        is_unreadable: false,
    };
    let positions = vec![
        position("orders", Purpose::Requests, clock),
        position("replies", Purpose::Replies, through),
    ];
    Checkpoint { clock: at(clock), positions, ..Checkpoint::default() }
}

impl From<Checkpoint> for Observation {
    fn from(checkpoint: Checkpoint) -> Self {
        Self::Checkpoint(Box::new(checkpoint))
    }
}

impl Bench {
    fn on_log(saved: Saved) -> Self {
        Self::with(Settings { profile: LOG, ..settings(vec![orders()], 1) }, saved)
    }

    /// Restarts the tracker from only what it has reported to the store.
    fn restarted(self) -> Self {
        let open = self.rows.values().filter_map(|change| {
            let verdict = Verdict { state: change.flow.state, reason: change.flow.reason };
            Some((change.row, verdict, *change.open.clone()?))
        });
        let saved = Saved {
            routes: vec![("orders".into(), true)],
            open: open.collect(),
            positions: self.positions.values().cloned().collect(),
            kept_replies: self.kept.values().cloned().collect(),
            ..Saved::default()
        };
        Self { tracker: Self::on_log(saved).tracker, ..self }
    }
}

#[test]
fn a_deadline_passes_when_the_replies_are_read_past_it_whatever_the_time_is() {
    let mut bench = Bench::on_log(Saved::default());
    bench.see(logged(request("answered", 1_000))).see(logged(request("silent", 1_100)));
    assert_eq!(bench.see(checkpoint(60_000, 2_000)).states(NOW), [State::AwaitingReply; 2]);
    bench.see(logged(reply("answered", 2_500))).see(gap(GapCause::AgentStopped, 0, NOW));
    assert_eq!(
        bench.see(checkpoint(60_000, 6_100)).states(NOW),
        [State::Completed, State::TimedOut]
    );
    assert_eq!(bench.gaps, []);
}

#[test]
fn replies_that_are_deleted_or_never_read_prove_nothing() {
    let asked = || {
        let mut bench = Bench::on_log(Saved::default());
        bench.see(logged(request("m", 1_000)));
        bench
    };
    let mut cut = checkpoint(60_000, 60_000);
    cut.positions[1].since = at(3_000);
    cut.losses.push(Loss { topic: "replies".into(), period: during(0, 3_000), offsets: 1 });
    assert_eq!(asked().see(cut).verdict(NOW), (State::Unknown, Some(Reason::RecordsDeleted)));

    let held_up = checkpoint(60_000 + LOG_READ_TIMEOUT.0 / 1_000, 2_000);
    assert_eq!(asked().see(held_up).verdict(NOW), (State::Unknown, Some(Reason::ReplyTopicUnread)));
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_restart_at_any_checkpoint_changes_no_flow(
        // When each call is made, after how long it is answered, and how late each is read.
        calls in prop::collection::vec((0..20i64, prop::option::of(0..9i64), 0..3i64, 0..3i64), 1..12),
        restarts in prop::collection::vec(any::<bool>(), 45),
    ) {
        let read = |restarts: &[bool]| {
            let mut bench = Bench::on_log(Saved::default());
            for (second, restarts) in (0..).zip(restarts) {
                for (n, &(sent, latency, request_lag, reply_lag)) in calls.iter().enumerate() {
                    if second == sent + request_lag {
                        bench.see(logged(request(&n.to_string(), sent * 1_000 + 1)));
                    }
                    if let Some(latency) = latency.filter(|it| second == sent + it + reply_lag) {
                        bench.see(logged(reply(&n.to_string(), (sent + latency) * 1_000 + 2)));
                    }
                }
                let through = (second - 2) * 1_000;
                bench.see(checkpoint(through, through)).flows(NOW);
                if *restarts {
                    bench = bench.restarted();
                }
            }
            (bench.flows(NOW), bench.kept.len())
        };
        let (flows, kept) = read(&restarts);
        prop_assert_eq!((flows.len(), kept), (calls.len(), 0));
        prop_assert_eq!(flows, read(&[false; 45]).0);
    }
}
