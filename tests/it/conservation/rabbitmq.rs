//! RabbitMQ's topologies, each in a virtual host of its own.

use std::ops::Range;

use fastrand::Rng;
use reqwest::Method;
use serde_json::{Value, json};

use super::broker::{
    Broker, Case, Rules, Sighting, Site, TargetRules, Topology, put_keys, variant,
};
use super::scenario::{
    Action, Consumer, FIRST_RESIDENT, Fault, Group, LATE, Names, PARKED, QUEUE_COUNT, Scenario,
    pick,
};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::relay::Relay;
use crate::support::workload::Workload;
use crate::support::{free_port, until};

const TTL_MS: u64 = 150;
const RESIDENTS: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum QueueType {
    Classic,
    /// With a delivery limit, as RabbitMQ 4 gives it by default.
    Quorum,
    UnlimitedQuorum,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exchange {
    Default,
    Direct,
    Topic,
    Fanout,
    Headers,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SetBy {
    Argument,
    Policy,
    OperatorPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Restriction {
    None,
    Length {
        most: u64,
        overflow: &'static str,
        by: SetBy,
    },
    Ttl(SetBy),
    /// After the failures, its dead-letter exchange no longer leads to any queue.
    Unbound,
}

#[derive(Clone, Copy, Debug)]
struct Queue {
    kind: QueueType,
    exchange: Exchange,
    dead_letter_exchange: Exchange,
    has_dead_letter_key: bool,
    dead_lettering_by: SetBy,
    restriction: Restriction,
    is_behind_delay_queue: bool,
    /// Its messages expire by a TTL of their own, and are not rejected.
    has_expiring_messages: bool,
}

#[derive(Debug)]
pub struct RabbitTopology {
    source: QueueType,
    queues: [Queue; QUEUE_COUNT],
}

impl Queue {
    const PLAIN: Self = Self {
        kind: QueueType::Classic,
        exchange: Exchange::Default,
        dead_letter_exchange: Exchange::Default,
        has_dead_letter_key: true,
        dead_lettering_by: SetBy::Argument,
        restriction: Restriction::None,
        is_behind_delay_queue: false,
        has_expiring_messages: false,
    };

    fn dead_letters_by_own_key(&self) -> bool {
        matches!(self.dead_letter_exchange, Exchange::Direct | Exchange::Topic)
            && !self.has_dead_letter_key
    }

    fn generate(rng: &mut Rng, index: usize, scenario: &Scenario) -> Self {
        use Exchange::{Default, Direct, Fanout, Headers, Topic};
        let kind = generate_queue_type(rng);
        let dead_letter_exchange =
            pick(rng, &[Default, Direct, Direct, Topic, Topic, Fanout, Headers]);
        let by = pick(rng, &[SetBy::Argument, SetBy::Policy, SetBy::OperatorPolicy]);
        let overflow = match kind {
            QueueType::Classic => pick(rng, &["drop-head", "reject-publish", "reject-publish-dlx"]),
            _ => pick(rng, &["drop-head", "reject-publish"]),
        };
        let can_expire = index != PARKED && !scenario.needs_still_queues();
        let restriction = match rng.u8(..10) {
            _ if scenario.fault == Some(Fault::TargetAway) => Restriction::None,
            0..3 => Restriction::Length { most: rng.u64(16..50), overflow, by },
            3 if can_expire => Restriction::Ttl(by),
            4 if index != PARKED && dead_letter_exchange != Default => Restriction::Unbound,
            _ => Restriction::None,
        };
        let is_behind_delay_queue = rng.u8(..4) == 0;
        Self {
            kind,
            exchange: pick(rng, &[Default, Direct, Direct, Topic, Fanout, Headers]),
            dead_letter_exchange,
            has_dead_letter_key: dead_letter_exchange == Default || rng.u8(..3) == 0,
            dead_lettering_by: pick(rng, &[SetBy::Argument, SetBy::Policy]),
            restriction,
            is_behind_delay_queue,
            has_expiring_messages: !is_behind_delay_queue && rng.u8(..6) == 0,
        }
    }
}

fn generate_queue_type(rng: &mut Rng) -> QueueType {
    use QueueType::{Classic, Quorum, UnlimitedQuorum};
    pick(rng, &[Classic, Classic, Quorum, UnlimitedQuorum])
}

impl RabbitTopology {
    /// A job from the head would take new dead letters in place of those that another reader has.
    fn prevent_new_dead_letters(&mut self, scenario: &mut Scenario) {
        scenario.has_latecomers = false;
        for (queue, consumer) in self.queues.iter_mut().zip(&mut scenario.consumers) {
            if matches!(queue.restriction, Restriction::Ttl(_)) {
                queue.restriction = Restriction::None;
            }
            if *consumer != Consumer::Absent {
                *consumer = Consumer::Succeeds;
            }
        }
    }
}

impl Topology for RabbitTopology {
    const BROKER: &str = "rabbitmq";
    const FAULTS: &[Fault] = &[
        Fault::AgentKilled,
        Fault::ConnectionCut,
        Fault::DiskFull,
        Fault::ReaderHolds,
        Fault::ReaderTakes,
        Fault::TargetAway,
        Fault::SourceRemade,
        Fault::BrokerKilled,
        Fault::Alarm,
    ];
    const BROKER_WIDE_FAULTS: &[Fault] = &[Fault::BrokerKilled, Fault::Alarm];

    fn generate(rng: &mut Rng, scenario: &mut Scenario) -> Self {
        let mut source = generate_queue_type(rng);
        // A job from the head is given a count, and cannot tell whose messages it finds there.
        if source == QueueType::Quorum && scenario.fault == Some(Fault::SourceRemade) {
            source = QueueType::UnlimitedQuorum;
        }
        if source == QueueType::Quorum {
            scenario.select_from_head();
        }
        // See `bury`.
        scenario.has_latecomers |= scenario.fault == Some(Fault::BrokerKilled);
        let queues = std::array::from_fn(|index| match index {
            LATE => Queue::PLAIN,
            _ => Queue::generate(rng, index, scenario),
        });
        let mut topology = Self { source, queues };
        let has_reader = matches!(scenario.fault, Some(Fault::ReaderTakes | Fault::ReaderHolds));
        if source == QueueType::Quorum && has_reader {
            topology.prevent_new_dead_letters(scenario);
        }
        topology
    }

    fn rules(&self, scenario: &Scenario) -> Rules {
        // A moved message keeps its key, which its new queue's dead-letter exchange may not route.
        let is_move = scenario.action == Action::Move;
        let targets = self.queues.map(|queue| TargetRules {
            is_unsafe: queue.restriction == Restriction::Unbound
                || (is_move && queue.dead_letters_by_own_key()),
            is_limited: matches!(queue.restriction, Restriction::Length { .. }),
            expires: matches!(queue.restriction, Restriction::Ttl(_)),
        });
        Rules { takes_from_head: self.source == QueueType::Quorum, targets, ..Rules::default() }
    }

    fn labels(&self, scenario: &Scenario) -> Vec<String> {
        let mut labels = vec![format!("source {:?}", self.source)];
        for queue in scenario.targets().into_iter().map(|index| self.queues[index]) {
            let key = if queue.has_dead_letter_key { "with" } else { "without" };
            labels.push(format!("target {:?}", queue.kind));
            labels.push(format!("exchange {:?}", queue.exchange));
            labels
                .push(format!("dead-letter exchange {:?} {key} a key", queue.dead_letter_exchange));
            labels.push(format!("restriction {}", variant(&queue.restriction)));
            if let Restriction::Length { overflow, by, .. } = queue.restriction {
                labels.push(format!("restriction Length with {overflow}"));
                labels.push(format!("restriction Length by {by:?}"));
            }
            if queue.is_behind_delay_queue {
                labels.push("target behind a delay queue".to_owned());
            }
        }
        labels
    }
}

pub struct RabbitBroker<'a>(pub &'a Rabbit);

impl RabbitBroker<'_> {
    fn set_memory_watermark(&self, fraction: &str) {
        self.0.nodes.control(&format!("ctl 1 rabbitmqctl set_vm_memory_high_watermark {fraction}"));
    }
}

impl Broker for RabbitBroker<'_> {
    type Topology = RabbitTopology;

    fn site<'a>(&'a self, case: &'a Case<RabbitTopology>, names: &'a Names) -> impl Site + 'a {
        let vhost = self.0.vhost(&names.0);
        let is_cut = case.scenario.fault == Some(Fault::ConnectionCut);
        let version = self.0.get("overview?columns=rabbitmq_version")["rabbitmq_version"].take();
        RabbitSite {
            scenario: &case.scenario,
            topology: &case.topology,
            names,
            workload: vhost.workload(),
            vhost,
            relay: is_cut.then(|| Relay::start(free_port(), self.0.amqp_port(1))),
            has_default_delivery_limit: !version.as_str().unwrap().starts_with("3."),
            is_finished: false,
            contents: Vec::new(),
        }
    }

    /// A quorum queue stores how far it has applied its log only every few seconds. After a crash it
    /// would dead-letter the set-up's rejections a second time, and the job would get the blame.
    fn prepare_for(&self, fault: Fault) {
        const STORE_APPLIED_INDEXES: &str = "[ok=ra_log_meta:store_sync(maps:get(log_meta,maps:get(names,ra_system:fetch(quorum_queues))),\
            Id,last_applied,maps:get(last_applied,ra:key_metrics({Queue,node()})))\
            ||{Queue,Id}<-ra_directory:list_registered(quorum_queues)].";
        if fault == Fault::BrokerKilled {
            self.0.nodes.control(&format!("ctl 1 rabbitmqctl eval {STORE_APPLIED_INDEXES}"));
        }
    }

    fn strike(&self, fault: Fault) {
        match fault {
            Fault::Alarm => self.set_memory_watermark("0.0000001"),
            _ => self.0.nodes.kill(1),
        }
    }

    fn heal(&self, fault: Fault) {
        match fault {
            Fault::Alarm => self.set_memory_watermark("0.6"),
            _ => drop(self.0.nodes.control("up 1")),
        }
    }
}

struct RabbitSite<'a> {
    scenario: &'a Scenario,
    topology: &'a RabbitTopology,
    names: &'a Names,
    vhost: Vhost<'a>,
    workload: Workload,
    relay: Option<Relay>,
    has_default_delivery_limit: bool,
    is_finished: bool,
    /// What has been put in the queues. Reading them would count against delivery limits.
    contents: Vec<Sighting>,
}

impl RabbitSite<'_> {
    /// The key with which messages for this queue are published.
    fn key(&self, index: usize) -> String {
        match self.topology.queues[index].exchange {
            Exchange::Default => self.names.queue(index),
            _ => format!("event.created.{index}"),
        }
    }

    fn exchange_name(kind: Exchange, role: &str, index: usize) -> String {
        if kind == Exchange::Default { String::new() } else { format!("{role}{index}") }
    }

    fn type_arguments(&self, kind: QueueType) -> Value {
        match (kind, self.has_default_delivery_limit) {
            (QueueType::Classic, _) => json!({}),
            (QueueType::Quorum, false) => json!({"x-queue-type": "quorum", "x-delivery-limit": 20}),
            (QueueType::UnlimitedQuorum, true) => {
                json!({"x-queue-type": "quorum", "x-delivery-limit": -1})
            }
            _ => json!({"x-queue-type": "quorum"}),
        }
    }

    /// Declares the exchange too. A topic binding matches the key by its first word.
    fn bind(&self, kind: Exchange, exchange: &str, key: &str, queue: &str) {
        let binding = match kind {
            Exchange::Default => return,
            Exchange::Direct | Exchange::Fanout => json!({"routing_key": key}),
            Exchange::Topic => {
                json!({"routing_key": format!("{}.#", key.split('.').next().unwrap())})
            }
            Exchange::Headers => json!({"arguments": {"x-match": "all", "kind": "order"}}),
        };
        self.declare_exchange(kind, exchange);
        let path = format!("bindings/{}/e/{exchange}/q/{queue}", self.vhost.path);
        self.vhost.rabbit.call(1, Method::POST, &path, binding);
    }

    fn declare_exchange(&self, kind: Exchange, name: &str) {
        let kind = format!("{kind:?}").to_lowercase();
        self.vhost.put("exchanges", name, json!({"type": kind, "durable": true}));
    }

    fn declare_queue(&self, index: usize) {
        let queue = self.topology.queues[index];
        let name = self.names.queue(index);
        let source = self.names.source();
        let dead_letter_exchange = Self::exchange_name(queue.dead_letter_exchange, "dlx", index);
        let mut settings =
            vec![(queue.dead_lettering_by, "dead-letter-exchange", json!(dead_letter_exchange))];
        if queue.has_dead_letter_key {
            settings.push((queue.dead_lettering_by, "dead-letter-routing-key", json!(source)));
        }
        match queue.restriction {
            Restriction::Length { most, overflow, by } => {
                settings.push((by, "max-length", json!(most)));
                settings.push((by, "overflow", json!(overflow)));
            }
            Restriction::Ttl(by) => settings.push((by, "message-ttl", json!(TTL_MS))),
            Restriction::None | Restriction::Unbound => {}
        }
        let set_by = |wanted| settings.iter().filter(move |(by, ..)| *by == wanted);
        for (by, kind) in
            [(SetBy::Policy, "policies"), (SetBy::OperatorPolicy, "operator-policies")]
        {
            let definition: Value =
                set_by(by).map(|(_, key, value)| (*key, value.clone())).collect();
            if set_by(by).next().is_some() {
                let pattern = format!("^{}$", name.replace('.', r"\."));
                let policy =
                    json!({"pattern": pattern, "apply-to": "queues", "definition": definition});
                self.vhost.put(kind, &name, policy);
            }
        }
        let mut arguments = self.type_arguments(queue.kind);
        for (_, key, value) in set_by(SetBy::Argument) {
            arguments[format!("x-{key}")] = value.clone();
        }
        self.vhost.queue(&name, arguments);

        let key = self.key(index);
        let exchange = Self::exchange_name(queue.exchange, "events", index);
        self.bind(queue.exchange, &exchange, &key, &name);
        if !(self.is_finished && queue.restriction == Restriction::Unbound) {
            let key = if queue.has_dead_letter_key { &source } else { &key };
            self.bind(queue.dead_letter_exchange, &dead_letter_exchange, key, &source);
        }
        if queue.is_behind_delay_queue {
            let delay = format!("delay{index}");
            self.vhost
                .queue(&delay, json!({"x-message-ttl": 10, "x-dead-letter-exchange": exchange}));
            self.bind(Exchange::Fanout, &delay, "", &delay);
        }
    }

    /// Queues that a copy would reach if it were sent, or died again, by the wrong exchange or key.
    fn add_bystanders(&self, index: usize) {
        let queue = self.topology.queues[index];
        if queue.exchange == Exchange::Default {
            return;
        }
        let namesake = self.key(index);
        self.vhost.queue(&namesake, json!({}));
        self.bind(queue.exchange, &format!("events{index}"), &namesake, &namesake);
        if queue.dead_letters_by_own_key() {
            let by_name = self.names.queue(index);
            self.bind(queue.dead_letter_exchange, &format!("dlx{index}"), &by_name, &namesake);
        }
    }

    fn note(&mut self, queue: &str, numbers: Range<u64>) {
        self.contents.extend(numbers.map(|number| Sighting {
            queue: queue.to_owned(),
            number: Some(number),
            mark: String::new(),
            flaw: None,
        }));
    }
}

impl Site for RabbitSite<'_> {
    fn workload(&mut self) -> &mut Workload {
        &mut self.workload
    }

    fn section(&self) -> String {
        let section = self.vhost.section("guest").replace("'500ms'", "'2s'");
        match &self.relay {
            Some(relay) => {
                section.replace(&format!(":{}/", relay.target), &format!(":{}/", relay.port))
            }
            None => section,
        }
    }

    fn relay(&self) -> Option<&Relay> {
        self.relay.as_ref()
    }

    fn declare(&mut self) {
        self.vhost.queue(&self.names.source(), self.type_arguments(self.topology.source));
        self.scenario.queues().into_iter().for_each(|index| self.declare_queue(index));
    }

    fn bury(&mut self, group: &Group) {
        let queue = self.topology.queues[group.origin];
        let name = self.names.queue(group.origin);
        let source = self.names.source();
        if group.origin == LATE && self.scenario.fault == Some(Fault::BrokerKilled) {
            // A classic queue writes dead letters to disk late, but all at once before it confirms a publish.
            self.workload.run(&format!("put key={source} {}", put_keys(&group.numbers, true, 0)));
            return self.note(&source, group.numbers.clone());
        }
        let exchange = match queue.is_behind_delay_queue {
            true => format!("delay{}", group.origin),
            false => Self::exchange_name(queue.exchange, "events", group.origin),
        };
        let mut route = format!("exchange={exchange} key={}", self.key(group.origin));
        if queue.has_expiring_messages {
            route += " ttl=1";
        }
        let expires =
            queue.has_expiring_messages || matches!(queue.restriction, Restriction::Ttl(_));
        if !expires {
            self.workload.run(&format!("worker queue={name} fail-every=1"));
        }
        let at_once = match queue.restriction {
            Restriction::Length { most, .. } => most,
            _ => group.count(),
        };
        for start in group.numbers.clone().step_by(at_once as usize) {
            let numbers = start..group.numbers.end.min(start + at_once);
            let keys = put_keys(&numbers, group.is_red, self.scenario.padding);
            self.workload.run(&format!("put {route} {keys}"));
            self.note(&source, numbers);
            let depth = self.contents.iter().filter(|it| it.queue == source).count();
            self.workload.wait_for_queue(&source, "ready", depth as u64);
        }
        if !expires {
            self.workload.run(&format!("finish queue={name}"));
        }
    }

    fn finish_topology(&mut self) {
        self.is_finished = true;
        for index in self.scenario.queues().into_iter().filter(|index| *index != LATE) {
            let queue = self.topology.queues[index];
            if queue.restriction == Restriction::Unbound {
                self.vhost.delete("exchanges", &format!("dlx{index}"));
                self.declare_exchange(queue.dead_letter_exchange, &format!("dlx{index}"));
            }
            self.add_bystanders(index);
            let expires = matches!(queue.restriction, Restriction::Ttl(_));
            if self.scenario.consumers[index] == Consumer::Absent && !expires {
                let name = self.names.queue(index);
                let first = FIRST_RESIDENT + index as u64 * RESIDENTS;
                let numbers = first..first + RESIDENTS;
                self.workload.run(&format!("put key={name} {}", put_keys(&numbers, true, 0)));
                self.note(&name, numbers);
            }
        }
    }

    fn delete_queue(&mut self, name: &str) {
        self.vhost.delete("queues", name);
        self.contents.retain(|sighting| sighting.queue != name);
    }

    fn snapshot(&mut self) -> Vec<Sighting> {
        self.contents.clone()
    }

    fn final_snapshot(&mut self) -> Vec<Sighting> {
        let path = format!("queues/{}?disable_stats=true", self.vhost.path);
        let listed = until(|| self.vhost.rabbit.get(&path), Value::is_array);
        let shared = listed.as_array().unwrap().iter().filter(|queue| queue["exclusive"] != true);
        let names: Vec<&str> = shared.map(|queue| queue["name"].as_str().unwrap()).collect();
        let answer = self.workload.run(&format!("list queues={}", names.join(",")));
        self.sightings(&answer)
    }

    fn flaw(&self, row: &Value) -> Option<String> {
        let origin = self.scenario.group_of(row["n"].as_u64()?)?.origin;
        if row["queue"] == *self.names.source() {
            let is_limited = self.topology.source == QueueType::Quorum;
            // A quorum queue counts the rejection, and the dead letter keeps that count.
            let inherited = u64::from(self.topology.queues[origin].kind != QueueType::Classic);
            let was_returned = is_limited
                && self.scenario.fault.is_none()
                && row["returns"].as_u64() > Some(inherited);
            return was_returned.then(|| "returned to a queue with a delivery limit".to_owned());
        }
        let is_replayed =
            self.scenario.action == Action::Replay && row["queue"] == *self.names.queue(origin);
        (is_replayed && row["key"] != *self.key(origin))
            .then(|| format!("replayed with the routing key {}", row["key"]))
    }

    fn clean_up(&mut self) {
        self.workload.run("reset");
        let path = format!("vhosts/{}", self.vhost.path);
        self.vhost.rabbit.call(1, Method::DELETE, &path, Value::Null);
    }
}

/// A change to the generator gives the fixed seeds other scenarios.
#[test]
fn a_fixed_seed_has_messages_die_again_with_no_dead_letter_key() {
    let has_second_deaths = |seed: &u64| {
        let Case { scenario, topology, .. } = Case::<RabbitTopology>::generate(*seed);
        let queue = topology.queues[0];
        scenario.consumers[0].fails_all()
            && queue.dead_letters_by_own_key()
            && queue.exchange != Exchange::Default
            && queue.restriction != Restriction::Unbound
    };
    assert!(super::RABBITMQ_SEEDS.iter().any(has_second_deaths));
}
