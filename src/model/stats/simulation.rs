//! Seeded sick and healthy workloads, as each broker's counters show them, run through the rules.

use fastrand::Rng;

use super::findings::{Finding, FindingKind};
use super::queue_snapshot::Counters;
use super::trends::Trends;
use crate::model::TimeDelta;
use crate::model::route::RouteRules;
use crate::model::testing::{at, snapshot};
use crate::model::topology::{GroupLag, GroupTrends, PartitionLag};

const SECONDS: i64 = 420;
const FOUND_WITHIN: i64 = 45;
const PARTITIONS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Broker {
    Artemis,
    RabbitMq,
    Kafka,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Workload {
    Steady,
    /// For `seconds` of each 200, `factor` times as much arrives.
    Bursts {
        seconds: i64,
        factor: f64,
    },
    /// The consumer works at the end of each period, and in between it may be away.
    Batches {
        period: i64,
        stays: bool,
    },
    /// Each message waits for this long, with or without a consumer that holds it.
    Delays {
        seconds: i64,
        is_held: bool,
    },
    /// This share of the messages fails once.
    Retries {
        share: f64,
    },
    Slow {
        share: f64,
    },
    Gone,
    Hung,
    /// One message is given back this many times for each that arrives.
    Loop {
        factor: f64,
    },
    StuckPartition,
}

#[derive(Debug)]
struct Scenario {
    broker: Broker,
    workload: Workload,
    name: String,
    rate: f64,
    /// The second at which a sick workload stops being steady.
    onset: i64,
    /// How often the broker updates its counters, or the group commits, and at which second.
    updates: (i64, i64),
}

/// Totals, in messages and parts of one.
#[derive(Clone, Copy, Default)]
struct State {
    added: f64,
    taken: [f64; PARTITIONS],
    redelivered: f64,
    has_consumer: bool,
}

fn between(rng: &mut Rng, least: f64, most: f64) -> f64 {
    least + rng.f64() * (most - least)
}

impl Workload {
    fn expected(self) -> Option<FindingKind> {
        match self {
            Self::Slow { .. } => Some(FindingKind::BacklogGrowing),
            Self::Gone => Some(FindingKind::NoConsumer),
            Self::Hung | Self::StuckPartition => Some(FindingKind::Stalled),
            Self::Loop { .. } => Some(FindingKind::RedeliveryLoop),
            _ => None,
        }
    }
}

impl Scenario {
    fn new(rng: &mut Rng) -> Self {
        let broker = [Broker::Artemis, Broker::RabbitMq, Broker::Kafka][rng.usize(..3)];
        let workload = match (rng.u8(..9), broker) {
            (0, _) => Workload::Steady,
            (1, _) => {
                Workload::Bursts { seconds: rng.i64(1..=15), factor: between(rng, 3.0, 12.0) }
            }
            (2, _) => Workload::Batches { period: rng.i64(60..=120), stays: rng.bool() },
            (3, _) => Workload::Delays { seconds: rng.i64(30..=600), is_held: rng.bool() },
            (4, _) => Workload::Retries { share: rng.f64() },
            (6, _) => Workload::Gone,
            (7, _) => Workload::Hung,
            (8, Broker::RabbitMq) => Workload::Loop { factor: between(rng, 2.0, 500.0) },
            (8, Broker::Kafka) => Workload::StuckPartition,
            _ => Workload::Slow { share: between(rng, 0.1, 0.6) },
        };
        let stem = ["orders", "flight-delay-events", "waitlist", "a.b_c"][rng.usize(..4)];
        let suffix = match workload {
            Workload::Delays { .. } => {
                [".DQ", ".retry.30s", "-retry-1000", ".wait"][rng.usize(..4)]
            }
            _ => ["", ".v2", "-7"][rng.usize(..3)],
        };
        let period = match (broker, workload) {
            (Broker::Artemis, _) => 1,
            (Broker::Kafka, Workload::Steady) if rng.bool() => 30,
            _ => 5,
        };
        Self {
            broker,
            workload,
            name: format!("{stem}{suffix}"),
            rate: 10f64.powf(between(rng, 0.4, 4.0)),
            onset: rng.i64(30..200),
            updates: (period, rng.i64(0..period)),
        }
    }

    fn advance(&self, state: &mut State, second: i64, rng: &mut Rng) {
        let is_due = self.workload.expected().is_none() || second >= self.onset;
        let workload = if is_due { self.workload } else { Workload::Steady };
        let mut arriving = self.rate * between(rng, 0.7, 1.3);
        let mut capacity = [self.rate * 2.0; PARTITIONS];
        let mut waiting = self.rate * between(rng, 0.0, 0.5);
        let mut failing = 0.0;
        state.has_consumer = true;
        match workload {
            Workload::Steady => {}
            Workload::Bursts { seconds, factor } if (second + 150) % 200 < seconds => {
                arriving *= factor
            }
            Workload::Bursts { .. } => {}
            Workload::Batches { period, stays } => {
                let is_working = second % period >= period - 8;
                capacity = [if is_working { self.rate * 30.0 } else { 0.0 }; PARTITIONS];
                state.has_consumer = is_working || stays;
            }
            Workload::Delays { seconds, is_held } => {
                waiting = self.rate * seconds as f64;
                state.has_consumer = is_held;
            }
            Workload::Retries { share } => failing = share,
            Workload::Slow { share } => capacity = [self.rate * share; PARTITIONS],
            Workload::Gone => (capacity, state.has_consumer) = ([0.0; PARTITIONS], false),
            Workload::Hung => capacity = [0.0; PARTITIONS],
            Workload::Loop { factor } => state.redelivered += self.rate * factor,
            Workload::StuckPartition => capacity[0] = 0.0,
        }
        state.added += arriving;
        for (taken, capacity) in state.taken.iter_mut().zip(capacity) {
            let due = (state.added - waiting) / PARTITIONS as f64 - *taken;
            let took = due.clamp(0.0, capacity / PARTITIONS as f64);
            *taken += took;
            state.redelivered += took * failing;
        }
    }

    /// The findings at each reading, with its second, and the second of the counters that it shows.
    fn run(&self, rng: &mut Rng) -> Vec<(i64, i64, Vec<Finding>)> {
        let (mut trends, mut groups) = (Trends::default(), GroupTrends::default());
        let (mut state, mut shown) = (State::default(), (0, State::default()));
        let mut readings = Vec::new();
        for second in 0..SECONDS {
            self.advance(&mut state, second, rng);
            if second == 0 || second % self.updates.0 == self.updates.1 {
                shown = (second, state);
            }
            let findings = match self.broker {
                Broker::Kafka if second % 15 != 0 => continue,
                Broker::Kafka => groups.findings(&[self.group(second, &state, &shown.1)]),
                _ => self.assess(&mut trends, second, &shown.1),
            };
            readings.push((second, shown.0, findings));
        }
        readings
    }

    fn assess(&self, trends: &mut Trends, second: i64, state: &State) -> Vec<Finding> {
        let (added, acknowledged) =
            (state.added as u64, state.taken.iter().sum::<f64>().ceil() as u64);
        let counters = Counters {
            added,
            acknowledged,
            depth: added.saturating_sub(acknowledged),
            consumers: state.has_consumer.into(),
            ..Counters::default()
        };
        let mut snapshot = snapshot(second * 1_000, &[(&self.name, counters)]);
        if self.broker == Broker::RabbitMq {
            snapshot.lag = TimeDelta::seconds(self.updates.0);
            let queue = &mut snapshot.addresses.get_mut(&*self.name).unwrap().queues[0];
            queue.redelivered = state.redelivered as u64;
        }
        trends.assess(&snapshot, &RouteRules::default()).findings
    }

    fn group(&self, second: i64, now: &State, committed: &State) -> GroupLag {
        let partitions = (0..).zip(committed.taken).map(|(partition, taken)| {
            let lag = ((now.added / PARTITIONS as f64) as u64).saturating_sub(taken as u64);
            PartitionLag { partition, committed: taken as i64, lag, has_work: lag > 1 }
        });
        GroupLag {
            group: "readers".into(),
            topic: self.name.as_str().into(),
            members: Vec::from_iter(now.has_consumer.then(|| ("client".into(), "host".into()))),
            partitions: partitions.collect(),
            read_at: at(second * 1_000),
            max_wait: None,
        }
    }
}

#[test]
fn every_sick_workload_is_found_in_time_and_stays_found_and_no_healthy_one_is() {
    let mut faults = Vec::new();
    for seed in 0..1_000 {
        let rng = &mut Rng::with_seed(seed);
        let scenario = Scenario::new(rng);
        let readings = scenario.run(rng);
        let first_showing =
            readings.iter().find(|(_, shown, _)| *shown >= scenario.onset).unwrap().0;
        let wrong = readings.iter().find(|(second, _, findings)| {
            let kinds = Vec::from_iter(findings.iter().map(|it| it.kind));
            match (scenario.workload.expected(), scenario.workload) {
                (Some(kind), _) if *second >= first_showing + FOUND_WITHIN => kinds != [kind],
                (Some(_), _) if *second >= first_showing => false,
                // Until it has caught up once, a batch consumer cannot be told from one that is gone.
                (None, Workload::Batches { period, .. }) if *second < period + 15 => false,
                _ => !kinds.is_empty(),
            }
        });
        faults.extend(wrong.map(|(second, _, found)| {
            format!(
                "seed {seed}, at {second} s: {scenario:?}: {:?}",
                found.first().map(|it| &it.message)
            )
        }));
    }
    assert!(faults.is_empty(), "{} runs:\n{}", faults.len(), faults.join("\n"));
}
