//! Artemis's topologies, each under a prefix of its own.

use std::sync::Mutex;

use fastrand::Rng;
use serde_json::{Value, json};

use super::broker::{
    Broker, Case, Rules, Sighting, Site, TargetRules, Topology, put_keys, variant,
};
use super::scenario::{
    Consumer, FIRST_RESIDENT, Fault, Group, LATE, Names, PARKED, QUEUE_COUNT, Scenario, pick,
};
use crate::support::artemis::Artemis;
use crate::support::free_port;
use crate::support::relay::Relay;
use crate::support::workload::Workload;

const RESIDENTS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Restriction {
    None,
    Full { room: u64, policy: &'static str },
    Ring(u64),
    LastValue,
    Expiry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sender {
    Core,
    Amqp,
    OpenWire,
    CoreWithoutIds,
    /// Different messages share a message id.
    CoreWithTwins,
}

#[derive(Clone, Copy, Debug)]
struct Queue {
    /// It is one of two subscriptions to a multicast address.
    is_subscription: bool,
    restriction: Restriction,
    sender: Sender,
    /// Its dead letters expired, and did not run out of deliveries.
    has_expired_messages: bool,
    delivery_attempts: u32,
    redelivery_delay_ms: u64,
}

#[derive(Debug)]
pub struct ArtemisTopology {
    is_source_paged: bool,
    queues: [Queue; QUEUE_COUNT],
}

impl Queue {
    fn generate(rng: &mut Rng, index: usize, scenario: &Scenario) -> Self {
        use Sender::{Amqp, Core, CoreWithTwins, CoreWithoutIds, OpenWire};
        let policy = pick(rng, &["PAGE", "FAIL", "BLOCK", "DROP"]);
        let restriction = match rng.u8(..12) {
            _ if index == LATE || scenario.fault == Some(Fault::TargetAway) => Restriction::None,
            0..4 => Restriction::Full { room: rng.u64(16..50), policy },
            4 => Restriction::Ring(rng.u64(8..30)),
            5 => Restriction::LastValue,
            6 if index != PARKED && !scenario.needs_still_queues() => Restriction::Expiry,
            _ => Restriction::None,
        };
        let is_slow = scenario.consumers[index] == Consumer::FailsSlowly;
        Self {
            is_subscription: index != LATE && rng.u8(..3) == 0,
            restriction,
            sender: pick(rng, &[Core, Core, Amqp, Amqp, OpenWire, CoreWithoutIds, CoreWithTwins]),
            has_expired_messages: rng.u8(..4) == 0,
            delivery_attempts: if is_slow { 1 } else { rng.u32(1..=2) },
            redelivery_delay_ms: pick(rng, &[0, 300, 2_000]),
        }
    }
}

impl Topology for ArtemisTopology {
    const BROKER: &str = "artemis";
    const FAULTS: &[Fault] = &[
        Fault::AgentKilled,
        Fault::ConnectionCut,
        Fault::DiskFull,
        Fault::ReaderHolds,
        Fault::ReaderTakes,
        Fault::TargetAway,
        Fault::SourceRemade,
        Fault::BrokerKilled,
        Fault::NewVolume,
    ];
    const BROKER_WIDE_FAULTS: &[Fault] = &[Fault::BrokerKilled, Fault::NewVolume];

    fn generate(rng: &mut Rng, scenario: &mut Scenario) -> Self {
        Self {
            is_source_paged: rng.u8(..5) == 0,
            queues: std::array::from_fn(|index| Queue::generate(rng, index, scenario)),
        }
    }

    fn rules(&self, _: &Scenario) -> Rules {
        use Restriction::{Expiry, Full, LastValue, Ring};
        let targets = self.queues.map(|Queue { restriction, .. }| TargetRules {
            is_unsafe: matches!(restriction, Ring(_) | LastValue | Full { policy: "DROP", .. }),
            is_limited: matches!(restriction, Full { policy: "FAIL" | "BLOCK", .. }),
            expires: restriction == Expiry,
        });
        Rules { targets, ..Rules::default() }
    }

    fn labels(&self, scenario: &Scenario) -> Vec<String> {
        let mut labels = vec![format!("source paged: {}", self.is_source_paged)];
        for group in &scenario.groups {
            labels.push(format!("sender {:?}", self.queues[group.origin].sender));
        }
        for queue in scenario.targets().into_iter().map(|index| self.queues[index]) {
            labels.push(format!("target is a subscription: {}", queue.is_subscription));
            labels.push(match queue.restriction {
                Restriction::Full { policy, .. } => format!("restriction Full with {policy}"),
                other => format!("restriction {}", variant(&other)),
            });
        }
        labels
    }
}

pub struct ArtemisBroker {
    port: u16,
    is_oldest: bool,
    /// Present if it may be killed.
    own: Option<Mutex<Artemis>>,
}

impl ArtemisBroker {
    pub fn shared(artemis: &Artemis) -> Self {
        Self { port: artemis.port, is_oldest: artemis.is_oldest(), own: None }
    }

    pub fn own(artemis: Artemis) -> Self {
        Self { port: artemis.port, is_oldest: artemis.is_oldest(), own: Some(Mutex::new(artemis)) }
    }
}

impl Broker for ArtemisBroker {
    type Topology = ArtemisTopology;

    fn site<'a>(&'a self, case: &'a Case<ArtemisTopology>, names: &'a Names) -> impl Site + 'a {
        let is_cut = case.scenario.fault == Some(Fault::ConnectionCut);
        let options = self.is_oldest.then_some("--clients-2.18");
        let workload =
            Workload::start("workload", options.as_slice(), &[("port", self.port.to_string())]);
        ArtemisSite {
            scenario: &case.scenario,
            topology: &case.topology,
            names,
            port: self.port,
            is_oldest: self.is_oldest,
            workload,
            relay: is_cut.then(|| Relay::start(free_port(), self.port)),
            is_finished: false,
        }
    }

    fn strike(&self, _: Fault) {
        self.own.as_ref().unwrap().lock().unwrap().process.end("KILL");
    }

    fn heal(&self, fault: Fault) {
        let mut artemis = self.own.as_ref().unwrap().lock().unwrap();
        if fault == Fault::NewVolume {
            std::fs::remove_dir_all(artemis.file("data")).unwrap();
        }
        artemis.start_again();
    }
}

struct ArtemisSite<'a> {
    scenario: &'a Scenario,
    topology: &'a ArtemisTopology,
    names: &'a Names,
    port: u16,
    is_oldest: bool,
    workload: Workload,
    relay: Option<Relay>,
    /// Restrictions apply only from then on, since they would discard messages before these fail.
    is_finished: bool,
}

impl ArtemisSite<'_> {
    fn address(&self, index: usize) -> String {
        match self.topology.queues[index].is_subscription {
            true => self.names.of(&format!("topic{index}")),
            false => self.names.queue(index),
        }
    }

    fn sibling(&self, index: usize) -> Option<String> {
        self.topology.queues[index]
            .is_subscription
            .then(|| self.names.of(&format!("sibling{index}")))
    }

    fn create_queue(&mut self, name: &str, address: &str, mut queue: Value) {
        queue["name"] = json!(name);
        queue["address"] = json!(address);
        queue["routing-type"] = json!(if name == address { "ANYCAST" } else { "MULTICAST" });
        queue["durable"] = json!(true);
        queue["auto-create-address"] = json!(true);
        self.workload.manage("createQueue", json!([queue.to_string(), true]));
    }

    fn set_address_settings(&mut self, address: &str, mut settings: Value) {
        if !self.is_oldest {
            self.workload.manage("addAddressSettings", json!([address, settings.to_string()]));
            return;
        }
        // The oldest version takes the settings one by one, and has no limit on the number of messages.
        if let Some(most) = settings["maxSizeMessages"].as_u64() {
            settings["maxSizeBytes"] = json!(most * (1_000 + 2 * self.scenario.padding));
        }
        let get = |key: &str, default: Value| settings.get(key).cloned().unwrap_or(default);
        let arguments = json!([
            address,
            get("deadLetterAddress", json!("DLQ")),
            get("expiryAddress", json!("ExpiryQueue")),
            get("expiryDelay", json!(-1)),
            false,
            get("maxDeliveryAttempts", json!(10)),
            get("maxSizeBytes", json!(-1)),
            10_000,
            5,
            get("redeliveryDelay", json!(0)),
            1.0,
            60_000,
            -1,
            false,
            get("addressFullMessagePolicy", json!("PAGE")),
            -1,
            5,
            "NOTIFY",
            true,
            false,
            true,
            false,
        ]);
        self.workload.manage("addAddressSettings", arguments);
    }

    fn declare_queue(&mut self, index: usize) {
        let queue = self.topology.queues[index];
        let address = self.address(index);
        let mut settings = json!({
            "deadLetterAddress": self.names.source(),
            "expiryAddress": self.names.source(),
            "maxDeliveryAttempts": queue.delivery_attempts,
            "redeliveryDelay": queue.redelivery_delay_ms,
        });
        let mut attributes = json!({});
        match queue.restriction {
            _ if !self.is_finished => {}
            Restriction::None => {}
            Restriction::Full { room, policy } => {
                // The other subscription still holds the messages that failed on this one.
                let own = self.scenario.groups.iter().filter(|group| group.origin == index);
                let held: u64 = own.filter(|_| queue.is_subscription).map(Group::count).sum();
                settings["maxSizeMessages"] = json!(held + room);
                settings["addressFullMessagePolicy"] = json!(policy);
            }
            Restriction::Ring(size) => attributes["ring-size"] = json!(size),
            Restriction::LastValue => attributes["last-value-key"] = json!("colour"),
            Restriction::Expiry => settings["expiryDelay"] = json!(150),
        }
        self.set_address_settings(&address, settings);
        self.create_queue(&self.names.queue(index), &address, attributes);
        if let Some(sibling) = self.sibling(index) {
            self.create_queue(&sibling, &address, json!({}));
        }
    }

    fn put(&mut self, index: usize, keys: &str) {
        let is_topic = self.topology.queues[index].is_subscription;
        self.workload.run(&format!("put address={} topic={is_topic} {keys}", self.address(index)));
    }

    fn queue_names(&self) -> Vec<String> {
        let own = |index| [Some(self.names.queue(index)), self.sibling(index)];
        let queues = self.scenario.queues().into_iter().flat_map(own).flatten();
        queues.chain([self.names.source()]).collect()
    }
}

impl Site for ArtemisSite<'_> {
    fn workload(&mut self) -> &mut Workload {
        &mut self.workload
    }

    fn section(&self) -> String {
        let port = self.relay.as_ref().map_or(self.port, |relay| relay.port);
        format!(
            "[[broker]]\nurls = ['tcp://admin:admin@127.0.0.1:{port}']\nsample_interval = '2s'\n"
        )
    }

    fn relay(&self) -> Option<&Relay> {
        self.relay.as_ref()
    }

    fn declare(&mut self) {
        let source = self.names.source();
        if self.topology.is_source_paged {
            self.set_address_settings(
                &source,
                json!({"maxSizeBytes": 20_000, "pageSizeBytes": 10_000}),
            );
        }
        self.create_queue(&source, &source, json!({}));
        self.scenario.queues().into_iter().for_each(|index| self.declare_queue(index));
    }

    fn bury(&mut self, group: &Group) {
        let queue = self.topology.queues[group.origin];
        let sender = match queue.sender {
            Sender::Core => "",
            Sender::Amqp => "protocol=amqp",
            Sender::OpenWire => "protocol=openwire",
            Sender::CoreWithoutIds => "ids=none",
            Sender::CoreWithTwins => "ids=shared",
        };
        let keys = put_keys(&group.numbers, group.is_red, self.scenario.padding);
        self.put(group.origin, &format!("{keys} {sender}"));
        let operation = match queue.has_expired_messages {
            true => "expireMessages",
            false => "sendMessagesToDeadLetterAddress",
        };
        let resource = format!("queue.{}", self.names.queue(group.origin));
        assert_eq!(self.workload.manage_on(&resource, operation, json!([""])), group.count());
    }

    fn finish_topology(&mut self) {
        self.is_finished = true;
        for index in self.scenario.targets() {
            let restriction = self.topology.queues[index].restriction;
            if matches!(restriction, Restriction::Ring(_) | Restriction::LastValue) {
                self.delete_queue(&self.names.queue(index));
                self.declare_queue(index);
            }

            if self.scenario.consumers[index] == Consumer::Absent
                && restriction != Restriction::Expiry
            {
                let count = if restriction == Restriction::LastValue { 1 } else { RESIDENTS };
                let first = FIRST_RESIDENT + index as u64 * RESIDENTS;
                self.put(index, &put_keys(&(first..first + count), true, 0));
            }
            if matches!(restriction, Restriction::Full { .. } | Restriction::Expiry) {
                self.declare_queue(index);
            }
        }
    }

    fn delete_queue(&mut self, name: &str) {
        self.workload.manage("destroyQueue", json!([name, true, false]));
    }

    fn snapshot(&mut self) -> Vec<Sighting> {
        let answer = self.workload.run(&format!("list queues={}", self.queue_names().join(",")));
        self.sightings(&answer)
    }

    fn clean_up(&mut self) {
        let addresses = self.scenario.queues().into_iter().map(|index| self.address(index));
        for address in addresses.chain([self.names.source()]).collect::<Vec<_>>() {
            self.workload.manage("deleteAddress", json!([address, true]));
        }
    }
}
