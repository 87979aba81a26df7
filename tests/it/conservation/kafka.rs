//! Kafka's topologies, each under a prefix of its own.

use std::ops::Range;

use fastrand::Rng;
use serde_json::Value;

use super::broker::{Broker, Case, Rules, Sighting, Site, Topology, put_keys};
use super::scenario::{
    Action, FIRST_RESIDENT, Fault, Group, LATE, Names, PARKED, QUEUE_COUNT, Scenario, pick,
};
use crate::support::kafka::Kafka;
use crate::support::relay::{Passage, Relay};
use crate::support::workload::Workload;

#[derive(Clone, Copy, Debug)]
struct Topic {
    partitions: u32,
    /// How many it gains after the failures.
    added_partitions: u32,
    /// Some of the failed records' keys then get a newer value, and some a tombstone.
    is_compacted: bool,
    framework: &'static str,
    /// Its records carry the headers of an earlier failure on another topic.
    has_stale_headers: bool,
}

#[derive(Debug)]
pub struct KafkaTopology {
    source_partitions: u32,
    topics: [Topic; QUEUE_COUNT],
}

impl KafkaTopology {
    /// The groups whose keys get newer values.
    fn compacted<'a>(&self, scenario: &'a Scenario) -> Vec<&'a Group> {
        let is_compacted = |group: &&Group| self.topics[group.origin].is_compacted;
        let is_replay = scenario.action == Action::Replay;
        scenario.groups.iter().filter(|group| is_replay && is_compacted(group)).collect()
    }
}

/// The keys that get a newer value, and those that get a tombstone.
fn overwritten(group: &Group) -> [Range<u64>; 2] {
    let Range { start, end } = group.numbers;
    [start..start + group.count() / 4, end - group.count() / 8..end]
}

impl Topology for KafkaTopology {
    const BROKER: &str = "kafka";
    const FAULTS: &[Fault] = &[
        Fault::AgentKilled,
        Fault::ConnectionCut,
        Fault::DiskFull,
        Fault::ReaderTakes,
        Fault::TargetAway,
        Fault::SourceRemade,
        Fault::BrokerKilled,
    ];
    // A client connects to the port that the broker advertises, so all agents share one relay.
    const BROKER_WIDE_FAULTS: &[Fault] = &[Fault::ConnectionCut, Fault::BrokerKilled];

    fn generate(rng: &mut Rng, scenario: &mut Scenario) -> Self {
        if matches!(scenario.action, Action::Purge | Action::Delete) {
            scenario.select_from_head();
        }
        let topics = std::array::from_fn(|index| {
            let can_change = index < PARKED && scenario.fault != Some(Fault::TargetAway);
            let own = scenario.groups.iter().filter(|group| group.origin == index);
            // A few keys do not show by which hash their producer placed them.
            let shows_hash = own.map(Group::count).sum::<u64>() >= 25;
            Topic {
                partitions: if index == LATE { 1 } else { rng.u32(1..=3) },
                added_partitions: if can_change {
                    pick(rng, &[0, 0, 1, 2]) * u32::from(shows_hash)
                } else {
                    0
                },
                is_compacted: can_change && rng.u8(..3) == 0,
                framework: pick(rng, &["spring", "connect", "eventsource"]),
                has_stale_headers: index < PARKED && rng.u8(..4) == 0,
            }
        });
        Self { source_partitions: rng.u32(1..=3), topics }
    }

    fn rules(&self, scenario: &Scenario) -> Rules {
        let superseded = self.compacted(scenario).into_iter().flat_map(overwritten).flatten();
        Rules { is_log: true, superseded: superseded.collect(), ..Rules::default() }
    }

    fn labels(&self, scenario: &Scenario) -> Vec<String> {
        let mut labels = vec![format!("source partitions: {}", self.source_partitions)];
        for topic in scenario.targets().into_iter().map(|index| self.topics[index]) {
            labels.push(format!("framework {}", topic.framework));
            labels.push(format!("target is compacted: {}", topic.is_compacted));
            labels.push(format!("target gains partitions: {}", topic.added_partitions > 0));
            labels.push(format!("stale headers: {}", topic.has_stale_headers));
        }
        labels
    }
}

pub struct KafkaBroker<'a> {
    kafka: &'a Kafka,
    /// From the port that a lone node's second listener advertises, to that listener.
    relay: Option<Relay>,
}

impl<'a> KafkaBroker<'a> {
    pub fn shared(kafka: &'a Kafka) -> Self {
        Self { kafka, relay: None }
    }

    pub fn own(kafka: &'a Kafka) -> Self {
        Self { kafka, relay: Some(Relay::start(kafka.port(3), kafka.port(2))) }
    }
}

impl Broker for KafkaBroker<'_> {
    type Topology = KafkaTopology;

    fn site<'a>(&'a self, case: &'a Case<KafkaTopology>, names: &'a Names) -> impl Site + 'a {
        let is_cut = case.scenario.fault == Some(Fault::ConnectionCut);
        KafkaSite {
            scenario: &case.scenario,
            topology: &case.topology,
            names,
            port: if is_cut { self.relay.as_ref().unwrap().port } else { self.kafka.port(1) },
            workload: self.kafka.workload(),
        }
    }

    fn strike(&self, fault: Fault) {
        match fault {
            Fault::ConnectionCut => self.relay.as_ref().unwrap().set(Passage::Cut),
            _ => self.kafka.nodes.kill(1),
        }
    }

    fn heal(&self, fault: Fault) {
        match fault {
            Fault::ConnectionCut => self.relay.as_ref().unwrap().set(Passage::Open),
            _ => drop(self.kafka.nodes.control("up 1")),
        }
    }
}

struct KafkaSite<'a> {
    scenario: &'a Scenario,
    topology: &'a KafkaTopology,
    names: &'a Names,
    port: u16,
    workload: Workload,
}

impl KafkaSite<'_> {
    /// Each topic's name, with the keys that declare it.
    fn topics(&self) -> Vec<(String, String)> {
        let source = format!("partitions={}", self.topology.source_partitions);
        let mut topics = vec![(self.names.source(), source)];
        for index in self.scenario.queues() {
            let topic = self.topology.topics[index];
            let policy = if topic.is_compacted { "compact" } else { "delete" };
            let keys = format!("partitions={} config=cleanup.policy:{policy}", topic.partitions);
            topics.push((self.names.queue(index), keys));
        }
        if self.scenario.groups.iter().any(|it| self.topology.topics[it.origin].has_stale_headers) {
            topics.push((self.names.of("bystander"), String::new()));
        }
        topics
    }
}

impl Site for KafkaSite<'_> {
    fn workload(&mut self) -> &mut Workload {
        &mut self.workload
    }

    fn section(&self) -> String {
        format!("[[broker]]\nurls = ['kafka://127.0.0.1:{}']\nsample_interval = '2s'\n", self.port)
    }

    fn declare(&mut self) {
        let existing = self.workload.run("topics")["topics"].take();
        for (name, keys) in self.topics() {
            if !existing.as_array().unwrap().contains(&name.as_str().into()) {
                self.workload.run(&format!("topic name={name} {keys}"));
            }
        }
    }

    fn bury(&mut self, group: &Group) {
        let name = self.names.queue(group.origin);
        let mut keys = put_keys(&group.numbers, group.is_red, self.scenario.padding);
        if self.topology.topics[group.origin].has_stale_headers {
            keys += &format!(" failed-on={}", self.names.of("bystander"));
        }
        let worker_keys = self.worker_keys(group.origin);
        self.workload.run(&format!(
            "worker queue={name} fail-every=1 {worker_keys}\nput topic={name} {keys}\nfinish queue={name}"
        ));
    }

    fn finish_topology(&mut self) {
        for index in self.scenario.targets() {
            let count = self.topology.topics[index].added_partitions;
            if count > 0 {
                let name = self.names.queue(index);
                self.workload.run(&format!("add-partitions topic={name} count={count}"));
            }
        }
        for group in self.topology.compacted(self.scenario) {
            let name = self.names.queue(group.origin);
            for (keys, is_deleted) in overwritten(group).into_iter().zip([false, true]) {
                let numbers = FIRST_RESIDENT + keys.start..FIRST_RESIDENT + keys.end;
                self.workload.run(&format!(
                    "put topic={name} keys-from={} tombstones={is_deleted} {}",
                    keys.start,
                    put_keys(&numbers, true, 0)
                ));
            }
        }
    }

    fn worker_keys(&self, queue: usize) -> String {
        let framework = self.topology.topics[queue].framework;
        format!("dead-letter={} framework={framework}", self.names.source())
    }

    /// A reader removes nothing from a log, so this does what retention would.
    fn take(&mut self, source: &str, count: u64) -> Vec<Sighting> {
        let mut taken = self.snapshot();
        taken.retain(|sighting| sighting.queue == source && sighting.mark.starts_with("0:"));
        taken.truncate(count as usize);
        self.workload.run(&format!("delete-records topic={source} before={}", taken.len()));
        taken
    }

    fn delete_queue(&mut self, name: &str) {
        self.workload.run(&format!("delete-topic topic={name}"));
    }

    fn snapshot(&mut self) -> Vec<Sighting> {
        let names: Vec<String> = self.topics().into_iter().map(|(name, _)| name).collect();
        let answer = self.workload.run(&format!("list queues={}", names.join(",")));
        self.sightings(&answer)
    }

    fn flaw(&self, row: &Value) -> Option<String> {
        (row["placedByKey"] == false).then(|| "not in its key's partition".to_owned())
    }

    fn clean_up(&mut self) {
        self.topics().iter().for_each(|(name, _)| self.delete_queue(name));
    }
}
