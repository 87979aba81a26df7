//! One agent, on a small disk, that reaches three brokers and a collector through relays.

use std::collections::HashMap;
use std::path::PathBuf;

use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use rusqlite::Connection;

use super::record::{Books, DEADLINE_MS, Flow, Record, Usage};
use super::traffic::responder_options;
use crate::support::agent::{Agent, rows_of};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;
use crate::support::relay::Relay;
use crate::support::site::Site;
use crate::support::truth::id_of_flow;
use crate::support::usage::{count_of, memory_megabytes};
use crate::support::{free_port, until};

pub const BROKERS: [&str; 3] = ["artemis", "rabbitmq", "kafka"];

pub struct World<'a> {
    pub agent: Agent,
    pub collector: Collector,
    pub to_collector: Relay,
    pub to_brokers: Vec<Relay>,
    pub disk: PathBuf,
    artemis: Artemis,
    rabbit: &'a Rabbit,
    kafka: Kafka,
}

impl<'a> World<'a> {
    pub fn start(
        disk: PathBuf,
        (artemis, rabbit, kafka): (Artemis, &'a Rabbit, Kafka),
    ) -> (Self, [Site<'a>; 3]) {
        let mut sites = [
            Site::artemis(&artemis, "soak"),
            Site::rabbitmq(rabbit, "soak"),
            Site::kafka(&kafka, "soak"),
        ];
        sites.iter_mut().for_each(|site| site.attach(&responder_options()));
        let ports = [
            (0, artemis.port),
            (1, rabbit.amqp_port(1)),
            (1, rabbit.http_port(1)),
            (1, rabbit.stream_port(1)),
        ];
        let mut to_brokers = Vec::from(ports.map(|(site, port)| {
            let relay = Relay::start(free_port(), port);
            sites[site].redirect(port, relay.port);
            relay
        }));
        // Kafka's second listener advertises the port after its own.
        let port = kafka.port(1);
        to_brokers.push(Relay::start(port + 2, port + 1));
        sites[2].redirect(port, port + 2);

        let collector_port = free_port();
        let (collector, to_collector) =
            (Collector::start(collector_port, true), Relay::start(free_port(), collector_port));
        let sections = sites.each_ref().map(|site| {
            let keys = if site.kind() == "rabbitmq" { "tap_for = '1d'" } else { "" };
            site.config_with(site.kind(), keys, &format!("{DEADLINE_MS}ms"))
        });
        let agent = Agent::with_config(&format!(
            "[agent]\ndatabase = {:?}\n[otlp]\nendpoint = 'http://127.0.0.1:{}'\nmax_successes_per_second = 0\n{}",
            disk.join("soak.db"),
            to_collector.port,
            sections.concat()
        ));
        (Self { agent, collector, to_collector, to_brokers, disk, artemis, rabbit, kafka }, sites)
    }

    pub fn wait_until_observing(&self) {
        let is_observing =
            |all: &serde_json::Value| (0..3).all(|it| all[it]["status"] == "OBSERVING");
        until(|| self.agent.get("brokers")["brokers"].take(), is_observing);
    }

    pub fn signal_broker(&self, index: usize, signal: &str) {
        match [None, Some(&self.rabbit.nodes), Some(&self.kafka.nodes)][index] {
            Some(nodes) => nodes.signal(1, signal),
            None => self.artemis.process.signal(signal),
        }
    }

    pub fn kill_and_restart(&mut self, index: usize) {
        if let Some(nodes) = [None, Some(&self.rabbit.nodes), Some(&self.kafka.nodes)][index] {
            nodes.kill(1);
            nodes.control("up 1");
        } else {
            self.artemis.process.end("KILL");
            self.artemis.start_again();
        }
    }

    pub fn database(&self) -> Connection {
        Connection::open(self.disk.join("soak.db")).unwrap()
    }

    pub fn count(&self, rows: &str) -> i64 {
        let query = format!("SELECT count(*) FROM {rows}");
        self.database().query_row(&query, [], |row| row.get(0)).unwrap()
    }

    /// Replaces the flows in `books` with those that were requested from `since` on.
    pub fn read_flows(&self, books: &mut Books, since: i64) {
        let rows = rows_of(&self.disk.join("soak.db"), &format!(
            "SELECT id, state, reason, reply_kind, correlation_id, request_message_id FROM flows
             WHERE broker = '{}' AND coalesce(requested_at, replied_at) >= strftime('%FT%T', {since} / 1000, 'unixepoch')",
            books.broker
        ));
        (books.flows, books.strays) = (HashMap::new(), Vec::new());
        for row in rows {
            let [id, state, reason] =
                ["id", "state", "reason"].map(|it| row[it].as_str().unwrap_or_default().to_owned());
            let flow = Flow { id, state, reason };
            match flow.state.as_str() {
                "ORPHANED_REPLY" => books.strays.push(flow),
                _ => books.flows.entry(id_of_flow(&row)).or_default().push(flow),
            }
        }
    }

    pub fn read_gaps(&self, books: &mut Books) {
        let database = self.database();
        let query = "SELECT unixepoch(started_at, 'subsec'), unixepoch(ended_at, 'subsec') FROM coverage_gaps
            WHERE broker = ? AND reason <> 'CLOCK_STEPPED'";
        let mut select = database.prepare(query).unwrap();
        let millis = |seconds: f64| (seconds * 1e3) as i64;
        let gaps =
            select.query_map([books.broker], |row| Ok(millis(row.get(0)?)..millis(row.get(1)?)));
        books.gaps = gaps.unwrap().map(Result::unwrap).collect();
    }

    pub fn take_spans(&self, record: &mut Record) {
        for span in self.collector.take_answered() {
            let text = |key: &str| match span
                .attributes
                .iter()
                .find(|it| it.key == key)?
                .value
                .clone()?
                .value?
            {
                StringValue(text) => Some(text),
                _ => None,
            };
            if let Some((id, state)) =
                text("brokerscope.flow.id").zip(text("brokerscope.flow.state"))
            {
                record.exported.entry(id).or_default().insert(state);
            }
        }
    }

    pub fn usage(&self) -> Usage {
        let process = self.agent.process.0.id();
        Usage {
            megabytes: memory_megabytes(process, "RssAnon"),
            files: count_of(process, "fd") as f64,
            threads: count_of(process, "task") as f64,
            tasks: self.agent.get("/faults/tasks").as_f64().unwrap(),
        }
    }
}
