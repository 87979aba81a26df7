//! What the test needs from each kind of broker.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::Range;

use fastrand::Rng;
use serde_json::Value;

use super::scenario::{Fault, Group, Names, QUEUE_COUNT, Scenario};
use crate::support::relay::Relay;
use crate::support::workload::Workload;

/// One copy of a numbered message, as a client of the broker saw it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub queue: String,
    /// Missing if the body is damaged.
    pub number: Option<u64>,
    /// It stays the same while the copy stays in its queue, and differs after a second death.
    pub mark: String,
    /// What is wrong with the copy, by the rules of its broker.
    pub flaw: Option<String>,
}

/// How a target treats the messages that are sent to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TargetRules {
    /// It could discard a message, so a job may skip those for it, or be refused.
    pub is_unsafe: bool,
    /// It can be full, so a job may stop with messages pending.
    pub is_limited: bool,
    /// Messages die in it without a consumer.
    pub expires: bool,
}

/// What a topology permits a job to do, and demands of it.
#[derive(Debug, Default)]
pub struct Rules {
    /// A replay or move leaves the original, and a consumer leaves what it has read.
    pub is_log: bool,
    /// The source cannot be browsed, so a job takes a number of messages from its head.
    pub takes_from_head: bool,
    pub targets: [TargetRules; QUEUE_COUNT],
    /// The messages whose replay would overwrite a newer value.
    pub superseded: BTreeSet<u64>,
}

pub trait Topology: Debug + Sync + Sized {
    const BROKER: &str;
    const FAULTS: &[Fault];
    /// The faults that strike every client of the broker.
    const BROKER_WIDE_FAULTS: &[Fault];

    /// It may narrow the scenario to what the topology supports.
    fn generate(rng: &mut Rng, scenario: &mut Scenario) -> Self;

    fn rules(&self, scenario: &Scenario) -> Rules;

    /// The features that it has, for the count of what was covered.
    fn labels(&self, scenario: &Scenario) -> Vec<String>;
}

/// All that a seed decides.
#[derive(Debug)]
pub struct Case<T> {
    pub seed: u64,
    pub scenario: Scenario,
    pub topology: T,
}

impl<T: Topology> Case<T> {
    pub fn generate(seed: u64) -> Self {
        // Each broker gets other scenarios from the same seeds.
        let salt: u64 = T::BROKER.bytes().map(u64::from).sum();
        let mut rng = Rng::with_seed(salt << 32 ^ seed);
        let mut scenario = Scenario::generate(&mut rng, T::FAULTS);
        let topology = T::generate(&mut rng, &mut scenario);
        Self { seed, scenario, topology }
    }

    pub fn broker_wide_fault(&self) -> Option<Fault> {
        self.scenario.fault.filter(|fault| T::BROKER_WIDE_FAULTS.contains(fault))
    }
}

pub trait Broker: Sync {
    type Topology: Topology;

    fn site<'a>(&'a self, case: &'a Case<Self::Topology>, names: &'a Names) -> impl Site + 'a;

    /// Called once the cases' queues are filled, before their jobs start.
    fn prepare_for(&self, _fault: Fault) {}

    /// Begins one of the broker-wide faults.
    fn strike(&self, fault: Fault);

    /// Ends it, and returns once the broker serves.
    fn heal(&self, fault: Fault);
}

/// One case's queues on a broker.
pub trait Site {
    fn workload(&mut self) -> &mut Workload;

    /// The agent's broker section.
    fn section(&self) -> String;

    /// Between the agent and the broker, if the case cuts only its own connections.
    fn relay(&self) -> Option<&Relay> {
        None
    }

    /// Declares whatever is missing.
    fn declare(&mut self);

    /// Has messages fail, and returns once they are in the dead-letter queue.
    fn bury(&mut self, group: &Group);

    /// Makes the changes that come after the failures: limits, live messages and bystanders.
    fn finish_topology(&mut self);

    /// The keys that a `worker` on this queue needs on this broker.
    fn worker_keys(&self, _queue: usize) -> String {
        String::new()
    }

    /// Removes messages from the head of the dead-letter queue, as another client.
    fn take(&mut self, source: &str, count: u64) -> Vec<Sighting> {
        let answer = self.workload().run(&format!("take queue={source} count={count}"));
        self.sightings(&answer)
    }

    fn delete_queue(&mut self, name: &str);

    /// Every message, without disturbing any.
    fn snapshot(&mut self) -> Vec<Sighting>;

    /// Every message, once the job is over.
    fn final_snapshot(&mut self) -> Vec<Sighting> {
        self.snapshot()
    }

    /// What is wrong with the message in a row of the workload's answer.
    fn flaw(&self, _row: &Value) -> Option<String> {
        None
    }

    fn sightings(&self, answer: &Value) -> Vec<Sighting> {
        let sighting = |row: &Value| Sighting {
            queue: row["queue"].as_str().unwrap().to_owned(),
            number: row["n"].as_u64(),
            mark: row["mark"].as_str().unwrap().to_owned(),
            flaw: self.flaw(row),
        };
        answer["messages"].as_array().unwrap().iter().map(sighting).collect()
    }

    fn clean_up(&mut self);
}

/// The keys of a `put` that are the same on every broker.
pub fn put_keys(numbers: &Range<u64>, is_red: bool, padding: u64) -> String {
    let colour = if is_red { "red" } else { "green" };
    let count = numbers.end - numbers.start;
    format!("from={} count={count} colour={colour} padding={padding}", numbers.start)
}

/// The name of a variant, without its fields.
pub fn variant(value: &impl Debug) -> String {
    format!("{value:?}").split(['(', ' ']).next().unwrap().to_owned()
}
