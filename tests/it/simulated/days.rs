//! Days of traffic: steady calls, routes that come and go, storms, outages of the trace store and restarts.
//!
//! Time moves in steps. Each brings the calls of its period at once, lets the actors work, and then
//! jumps to the next.

use std::ops::Range;
use std::time::Duration;

use brokerscope::internals::model::capture::profile::Proof;
use brokerscope::internals::model::observation::Scope;
use brokerscope::internals::model::stats::queue_snapshot::QueueStats;
use brokerscope::internals::model::{Interval, Name, QueueSnapshot, State, TimeDelta, Timestamp};
use brokerscope::internals::{self, Observation, Reader};
use tokio::sync::broadcast::error::TryRecvError;

use super::agent::{Call, REPLIES, SimulatedAgent};
use crate::support::usage::{cpu_seconds, memory_megabytes};

const DAY: u64 = 24 * 3_600;
/// Long enough for a commit.
const WORKING_TIME: Duration = Duration::from_millis(250);
/// A queue named after a pod is made this often, and lasts for three such periods.
const POD_PERIOD: u64 = 600;
const STORM_STEPS: u64 = 10;

pub struct Plan {
    pub seed: u64,
    pub days: u64,
    pub step_seconds: u64,
    pub calls_a_step: u64,
    /// Each day has one storm of so many dead letters, and one of timeouts.
    pub storm_calls: u64,
    pub days_with_a_restart: Range<u64>,
    pub max_database_size: u64,
}

#[derive(Debug, Default)]
pub struct Day {
    pub flows: u64,
    pub unknown: u64,
    pub cpu_seconds: f64,
    /// The most that was seen in the day.
    pub memory_megabytes: f64,
    pub file_bytes: u64,
}

/// When a day's troubles come, in steps. The last hours are calm, so that all is settled by its end.
struct Schedule {
    storms: [(Range<u64>, State); 2],
    outage: Range<u64>,
    restart: Option<u64>,
}

struct Traffic<'a> {
    plan: &'a Plan,
    random: fastrand::Rng,
    calls: u64,
    late: Vec<Call>,
}

impl Traffic<'_> {
    fn schedule(&mut self, day: u64) -> Schedule {
        let steps = DAY / self.plan.step_seconds;
        let mut within = |hours: Range<u64>, length| {
            let first = self.random.u64(steps * hours.start / 24..steps * hours.end / 24);
            first..first + length
        };
        // The storms are apart, so that every day has as many open flows at its peak.
        let storms = [(1..9, State::DeadLettered), (10..18, State::TimedOut)];
        Schedule {
            storms: storms.map(|(hours, fate)| (within(hours, STORM_STEPS), fate)),
            outage: within(1..18, steps / 24),
            restart: self.plan.days_with_a_restart.contains(&day).then(|| within(1..18, 1).start),
        }
    }

    /// What a tap and the counters show in one step.
    fn step(&mut self, second: u64, storms: impl Iterator<Item = State>) -> Vec<Observation> {
        let (now, pod) = (internals::now(), second / POD_PERIOD);
        let lasting = (0..5).map(|number| format!("orders.{number}"));
        let routes = Vec::from_iter(
            lasting.chain((pod..pod + 3).map(|it| format!("work.pod-{it}"))).map(Name::from),
        );
        let mut snapshot = QueueSnapshot {
            asked_at: now,
            answered_at: now,
            is_exhaustive: true,
            has_all_temporary: true,
            ..QueueSnapshot::default()
        };
        for route in &routes {
            snapshot
                .addresses
                .entry(route.clone())
                .or_default()
                .queues
                .push(QueueStats { name: route.clone(), ..QueueStats::default() });
        }
        let mut observations = vec![Observation::Counters(snapshot.into())];
        observations.extend(self.late.drain(..).map(|call| call.reply(now)));

        let steady =
            Vec::from_iter((0..self.plan.calls_a_step).map(|_| match self.random.u8(0..100) {
                0 => State::TimedOut,
                1 => State::LateReply,
                2 => State::DeadLettered,
                _ => State::Completed,
            }));
        let each = (self.plan.storm_calls / STORM_STEPS) as usize;
        for fate in
            steady.into_iter().chain(storms.flat_map(|fate| std::iter::repeat_n(fate, each)))
        {
            self.calls += 1;
            let call = Call::new(fate, self.calls, &routes[self.random.usize(..routes.len())]);
            observations.push(call.request(now - TimeDelta::millis(20)));
            match fate {
                State::Completed => observations.push(call.reply(now)),
                State::DeadLettered => observations.push(call.death(now)),
                State::LateReply => self.late.push(call),
                _ => {}
            }
        }
        // Nothing is sent between steps, so the claims can reach to the next.
        let period = Interval::new(
            now - TimeDelta::seconds(1),
            now + TimeDelta::seconds(self.plan.step_seconds as i64 - 1),
        );
        let attended = routes.into_iter().map(|route| (route, period)).collect();
        observations.push(Observation::ConsumerPresence { node: 0, period, attended });
        observations.push(Observation::complete(
            0,
            Scope::Address(REPLIES.into()),
            period,
            Proof::Counters,
        ));
        observations
    }
}

/// Panics at a false verdict, a lost flow or span, or a database past its size.
pub async fn simulate(plan: &Plan, mut report: impl FnMut(&Day)) -> Vec<Day> {
    let mut agent =
        SimulatedAgent::start(&format!("agent.max_database_size = {}", plan.max_database_size))
            .await;
    let mut traffic =
        Traffic { plan, random: fastrand::Rng::with_seed(plan.seed), calls: 0, late: Vec::new() };
    let (mut commits, process) = (agent.pipeline.live.subscribe(), std::process::id());
    let (mut days, mut failures, mut judged) = (Vec::new(), 0, 0);
    for number in 0..plan.days {
        let (schedule, mut day, began) =
            (traffic.schedule(number), Day::default(), cpu_seconds(process));
        for step in 0..DAY / plan.step_seconds {
            let next_step = tokio::time::Instant::now() + Duration::from_secs(plan.step_seconds);
            agent.tempo.0.lock().unwrap().is_down = schedule.outage.contains(&step);
            let storms = schedule.storms.iter().filter(|(steps, _)| steps.contains(&step));
            let observations =
                traffic.step(number * DAY + step * plan.step_seconds, storms.map(|it| it.1));
            agent.pipeline.senders[0].send(observations).await;
            tokio::time::sleep(WORKING_TIME).await;
            let is_restarting = schedule.restart == Some(step);
            if is_restarting {
                agent = agent.restart().await;
            }
            loop {
                let transitions = match commits.try_recv() {
                    Err(TryRecvError::Lagged(_)) => panic!("commits went unchecked"),
                    Err(_) => break,
                    Ok(transitions) => transitions,
                };
                for it in transitions.iter().filter(|it| it.flow.state != State::AwaitingReply) {
                    let (state, fate) = (
                        it.flow.state,
                        Call::fate_of(it.flow.request_message_id.as_ref().unwrap()),
                    );
                    let is_true =
                        state == fate || (state, fate) == (State::TimedOut, State::LateReply);
                    assert!(is_true || state == State::Unknown, "{:?}", it.flow);
                    day.flows += u64::from(!it.is_amendment);
                    day.unknown += u64::from(state == State::Unknown);
                    failures += u64::from(it.flow.is_failure());
                }
            }
            if is_restarting {
                commits = agent.pipeline.live.subscribe();
            }
            if step % 30 == 0 {
                day.memory_megabytes = day.memory_megabytes.max(memory_megabytes(process, "VmRSS"));
                day.file_bytes =
                    day.file_bytes.max(agent.database.path().metadata().unwrap().len());
            }
            tokio::time::advance(next_step - tokio::time::Instant::now()).await;
        }
        day.cpu_seconds = cpu_seconds(process) - began;
        judged += day.flows;
        assert!(
            traffic.calls - judged <= plan.calls_a_step,
            "{judged} of {} calls have a verdict",
            traffic.calls
        );
        check_day(&agent, plan, &day, failures);
        report(&day);
        days.push(day);
    }
    agent.pipeline.stop().await;
    days
}

fn check_day(agent: &SimulatedAgent, plan: &Plan, day: &Day, failures: u64) {
    assert!(day.unknown * 20 < day.flows, "{day:?}");
    assert!(day.file_bytes <= plan.max_database_size + plan.max_database_size / 20, "{day:?}");
    let history = Reader::open(&agent.database).unwrap().history(Timestamp::MIN).unwrap();
    let cut_at = history.successes_cut_at.expect("the first day fills the database");
    assert!(internals::now() - cut_at > TimeDelta::minutes(30), "{history:?}");

    let received = agent.tempo.0.lock().unwrap();
    assert!(received.live.most_at_once <= 8_000 && received.live.discarded_spans == 0);
    assert!(
        failures.abs_diff(received.failures) <= plan.calls_a_step,
        "{} of {failures}",
        received.failures
    );
    let metrics = agent.metrics();
    let dropped = metrics.lines().filter(|line| line.starts_with("brokerscope_dropped_total"));
    assert!(
        dropped.clone().all(|line| line.contains(r#"stage="store",reason="database_full""#)),
        "{:?}",
        Vec::from_iter(dropped)
    );
    let pods = metrics.lines().filter(|line| {
        line.starts_with("brokerscope_flow_latency_seconds_count") && line.contains("work.pod")
    });
    assert!(pods.count() < 20, "routes that have gone are still in the metrics");
}
