//! Capture from the packets, checked against what the brokers' own clients say really happened.

mod artemis;
mod blind_spots;
mod clusters;
mod details;
mod rabbitmq;
mod set_up;

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::support::agent::{Agent, Capture, config};
use crate::support::artemis::Artemis;
use crate::support::free_port;
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit};
use crate::support::truth::is_true;
use crate::support::workload::Workload;

const WIRE: &str = Capture::Wire.key();

/// Declares tests that take a [`Place`], once for each kind of broker.
macro_rules! on_each_broker {
    ($($test:ident),* $(,)?) => {
        mod on_artemis {
            $(#[test] fn $test() { super::$test(super::Place::on_artemis()) })*
        }
        mod on_rabbitmq {
            $(#[test] fn $test() { super::$test(super::Place::on_rabbitmq(stringify!($test))) })*
        }
    };
}
use on_each_broker;

pub struct Acceptors {
    pub broker: Artemis,
    tls_port: u16,
    ipv6_port: u16,
}

/// One test has it at a time, since any connection that cannot be read is a gap for the whole broker.
pub fn own_artemis() -> MutexGuard<'static, Acceptors> {
    static BROKER: LazyLock<Mutex<Acceptors>> = LazyLock::new(|| {
        let (tls_port, ipv6_port) = (free_port(), free_port());
        let ipv6 = [
            "factoryClassName=org.apache.activemq.artemis.core.remoting.impl.netty.NettyAcceptorFactory",
            "params.host=::1",
            &format!("params.port={ipv6_port}"),
        ];
        let ipv6 = ipv6.map(|it| format!("--property acceptorConfigurations.six.{it}")).join(" ");
        let broker = Artemis::lasting_with("wire", &format!("--tls-port {tls_port} {ipv6}"));
        Acceptors { broker, tls_port, ipv6_port }.into()
    });
    BROKER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tests keep apart on it by their virtual hosts.
pub fn own_rabbit() -> &'static Rabbit {
    static BROKER: LazyLock<Rabbit> =
        LazyLock::new(|| Rabbit::start("wire", &format!("--tls {QUICK_STATISTICS}")));
    &BROKER
}

/// A test's part of a broker of either kind.
struct Place {
    workload: Workload,
    protocols: &'static [&'static str],
    /// A broker section that reads the wire.
    section: String,
    port: u16,
    tls_port: u16,
    ca: PathBuf,
    /// Only RabbitMQ has one.
    vhost: Option<String>,
    _turn: Option<MutexGuard<'static, Acceptors>>,
}

impl Place {
    fn on_artemis() -> Self {
        let turn = own_artemis();
        let broker = &turn.broker;
        Self {
            workload: Workload::on(broker),
            protocols: broker.protocols(),
            section: config(&[broker.url("observer")], WIRE),
            port: broker.port,
            tls_port: turn.tls_port,
            ca: broker.file("ca.pem"),
            vhost: None,
            _turn: Some(turn),
        }
    }

    fn on_rabbitmq(name: &str) -> Self {
        let (rabbit, vhost) = (own_rabbit(), own_rabbit().vhost(name));
        Self {
            workload: vhost.workload(),
            protocols: &["amqp091", "amqp10"],
            section: vhost.section("guest") + WIRE,
            port: rabbit.amqp_port(1),
            tls_port: rabbit.amqp_port(1) + 4,
            ca: rabbit.nodes.ca(),
            vhost: Some(vhost.name),
            _turn: None,
        }
    }

    fn agent(&self, rest: &str) -> Agent {
        Agent::with_config(&format!("{}{rest}", self.section)).with_status("OBSERVING")
    }

    /// Attaches a responder to `queue`, and a caller of that name with a reply queue of its own.
    fn attach(&mut self, queue: &str, protocol: &str, responder: &str, caller: &str) {
        let reply = if self.vhost.is_some() { "exclusive" } else { "temp" };
        if self.vhost.is_some() {
            self.workload.run(&format!("declare queue={queue}"));
        }
        self.workload.run(&format!(
            "responder name=r.{queue} queue={queue} protocol={protocol} correlate=correlation-id {responder}
            caller name={queue} reply={reply} protocol={protocol} {caller}"
        ));
    }

    /// Sends from the caller that [`Self::attach`] has made.
    fn send(&mut self, queue: &str, options: &str) {
        self.workload
            .run(&format!("send caller={queue} queue={queue} correlation=unique {options}"));
    }
}

fn is_true_or_unknown(fate: &Value, flow: &Value) -> bool {
    is_true(fate, flow) || flow["state"] == "UNKNOWN"
}

/// The causes of the gaps, sorted, with spaces between.
fn gaps(agent: &Agent) -> String {
    crate::support::agent::distinct(&agent.sql("SELECT reason FROM coverage_gaps"), "reason")
}
