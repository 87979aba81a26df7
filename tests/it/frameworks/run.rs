//! One run of a program, watched by two agents: one with no routes, and one that has the deadline.

use std::sync::MutexGuard;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::program::{Call, Fate, Program};
use super::verdicts::{Judge, Routes, is_flow_of};
use super::{Broker, Framework};
use crate::support::agent::{Agent, Capture, config, route};
use crate::support::artemis::Artemis;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;
use crate::support::{let_pass, until};
use crate::wire;

/// Several times the grace period, after which a wrong verdict will not right itself.
const PATIENCE: Duration = Duration::from_secs(45);

/// A test's own corner of a broker.
struct Place {
    /// Of its virtual host, and at the start of its queues' names.
    name: String,
    port: u16,
    /// A broker section that sees every message, and has no other settings.
    section: String,
    _turn: Option<MutexGuard<'static, wire::Acceptors>>,
}

impl Place {
    fn on(broker: Broker) -> Self {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        let name = format!("framework{:02}", TAKEN.fetch_add(1, Ordering::Relaxed));
        let [tap, wire] = [Capture::Tap, Capture::Wire].map(Capture::key);
        let mut turn = None;
        let artemis = |it: &Artemis, keys: &str| (it.port, config(&[it.url("tapper")], keys));
        let (port, section) = match broker {
            Broker::Artemis => artemis(Artemis::shared_2_57(), tap),
            Broker::Artemis2_40 => {
                artemis(Artemis::shared(), &format!("{tap}tap_temporary_queues = true\n"))
            }
            Broker::RabbitMq => {
                let vhost = Rabbit::shared().vhost(&name);
                (vhost.rabbit.amqp_port(1), vhost.section("guest") + tap)
            }
            Broker::ArtemisWire => {
                let port = turn.insert(wire::own_artemis()).broker.port;
                (port, config(&[format!("tcp://observer:observer@127.0.0.1:{port}")], wire))
            }
            Broker::RabbitMqWire => {
                let vhost = wire::own_rabbit().vhost(&name);
                (vhost.rabbit.amqp_port(1), vhost.section("guest") + wire)
            }
            Broker::Kafka => (Kafka::shared().port(1), Kafka::shared().config("")),
        };
        Self { name, port, section, _turn: turn }
    }

    /// Agents with one name would take each other's taps for their own.
    fn agent(&self, role: &str, routes: &str) -> Agent {
        let Self { name, section, .. } = self;
        let config = format!("[agent]\nname = '{name}-{role}'\n{section}{routes}");
        Agent::with_config(&config).with_status("OBSERVING")
    }
}

pub fn check(framework: &Framework, broker: Broker) {
    let place = Place::on(broker);
    let prefix = format!("{}.", place.name);
    let program = Program::start(framework.command, place.port, &prefix, &place.name);
    let queues = Vec::from_iter(framework.queues.iter().map(|it| it.replace("{}", &prefix)));
    let routes: String = queues.iter().map(|queue| route(queue, framework.timeout)).collect();
    let mut agents = [place.agent("plain", ""), place.agent("told", &routes)];

    let probes = match broker {
        Broker::Artemis | Broker::Artemis2_40 => probe_until_tapped(&program, &agents),
        _ => Vec::new(),
    };
    let calls = program.run();
    assert!(calls.iter().any(|call| call.fate == Fate::Answer), "nothing worked: {calls:#?}");
    assert!(calls.iter().all(|call| queues.contains(&call.queue)), "{queues:?}: {calls:#?}");

    let [plain, told] = &agents;
    let faults = || {
        let judge = |routes| Judge { framework, routes, place: &place.name };
        [
            judge(Routes::Discovered).faults(&calls, &probes, &flows(plain)),
            judge(Routes::Declared).faults(&calls, &probes, &flows(told)),
            coverage_faults(told, &queues, &calls),
        ]
        .concat()
    };
    let started = Instant::now();
    let faults = until(faults, |faults| faults.is_empty() || started.elapsed() > PATIENCE);
    // Only a clean stop takes a tap off the broker, which other tests go on using.
    agents.iter_mut().for_each(|agent| assert!(agent.process.end("TERM").success()));
    assert!(faults.is_empty(), "{} faults:\n\n{}\n", faults.len(), faults.join("\n\n"));
}

fn flows(agent: &Agent) -> Vec<Value> {
    let mut answer = agent.get("rr/flows?limit=1000");
    serde_json::from_value(answer["flows"].take()).unwrap_or_else(|_| panic!("{answer}"))
}

/// Artemis's tap reaches an undeclared address only once that has traffic. If it never does, the
/// calls that follow show what is missed.
fn probe_until_tapped(program: &Program, agents: &[Agent]) -> Vec<Call> {
    let (started, mut probes) = (Instant::now(), Vec::new());
    let sees_one = |agent: &Agent, probes: &[Call]| {
        let mut completed = flows(agent).into_iter().filter(|flow| flow["state"] == "COMPLETED");
        completed.any(|flow| probes.iter().any(|probe| is_flow_of(probe, &flow)))
    };
    while !agents.iter().all(|agent| sees_one(agent, &probes)) && started.elapsed() < PATIENCE {
        probes.push(program.probe());
        // At this pace all their flows fit in one answer of the API.
        let_pass(250);
    }
    probes
}

/// Coverage is also 1 while the broker's counter lags, so that must have reached the calls.
fn coverage_faults(agent: &Agent, queues: &[String], calls: &[Call]) -> Vec<String> {
    let fault = |queue: &String| {
        // A queue that does not exist has no counter.
        let is_counted = |call: &&Call| call.fate != Fate::OneWay && call.kind != "missing";
        let count = calls.iter().filter(is_counted).filter(|call| call.queue == *queue).count();
        let rows = agent.sql(&format!(
            "SELECT requests_seen, requests_total, coverage FROM route_stats
            WHERE request_address = '{queue}'"
        ));
        let row = rows.into_iter().next().unwrap_or_default();
        let is_full =
            row["coverage"] == 1.0 && row["requests_total"].as_u64() >= Some(count as u64);
        (count > 0 && !is_full).then(|| format!("coverage: {queue} had {count} calls, but {row}"))
    };
    queues.iter().filter_map(fault).collect()
}
