//! Agents that form a cluster.

use serde_json::Value;

use super::agent::Agent;
use super::relay::Relay;
use super::{free_port, until};

pub const SECRET: &str = "a secret that is long enough";

pub struct Members {
    pub agents: Vec<Agent>,
    /// The way to each member.
    relays: Vec<Relay>,
}

/// The sections that make an agent a member.
pub fn sections(name: &str, port: u16, join: &[u16], rest: &str) -> String {
    let join: Vec<String> = join.iter().map(|port| format!("localhost:{port}")).collect();
    format!(
        "[agent]\nname = '{name}'\n[cluster]\nbind = '127.0.0.1:{port}'\njoin = {join:?}\n{rest}\n"
    )
}

impl Members {
    /// One member for each configuration. `rest` holds more keys of `[cluster]`.
    pub fn start(configs: &[String], rest: &str) -> Self {
        let mut ports: Vec<u16> = configs.iter().map(|_| free_port()).collect();
        ports.sort_unstable();
        let relays: Vec<Relay> =
            ports.iter().map(|port| Relay::start(*port, free_port())).collect();
        let agents = configs.iter().zip(&relays).enumerate().map(|(number, (config, relay))| {
            let keys =
                format!("advertise = '127.0.0.1:{}'\nsecret = '{SECRET}'\n{rest}", relay.port);
            Agent::with_config(
                &(sections(&format!("m{number}"), relay.target, &ports, &keys) + config),
            )
        });
        let members = Self { agents: agents.collect(), relays };
        members.wait_until_whole();
        members
    }

    /// Until each sees all, the shards are shared out, and capture is in place.
    #[track_caller]
    pub fn wait_until_whole(&self) {
        let is_ready = |member: &Value| {
            member["isLinked"] == true && (member["shards"] != 0 || member["forwarding"] == false)
        };
        let is_whole = |(cluster, brokers): &(Value, Value)| {
            cluster["members"]
                .as_array()
                .is_some_and(|all| all.len() == self.agents.len() && all.iter().all(is_ready))
                && brokers["brokers"]
                    .as_array()
                    .is_some_and(|all| all.iter().all(|it| it["status"] == "OBSERVING"))
        };
        let read = || {
            self.agents.iter().map(|it| (it.get("cluster"), it.get("brokers"))).collect::<Vec<_>>()
        };
        until(read, |all| all.iter().all(is_whole));
    }

    /// The member that reads the first node.
    pub fn reader(&self) -> usize {
        let node = &self.agents[0].get("brokers")["brokers"][0]["nodes"][0];
        node["reader"].as_str().unwrap()[1..].parse().unwrap()
    }

    /// Cuts the last member off from the others, or mends that. It has the highest address, so all
    /// its links come through its own relay.
    pub fn split(&self, is_split: bool) {
        let (last, others) = self.relays.split_last().unwrap();
        last.block(is_split.then_some(None));
        others.iter().for_each(|relay| relay.block(is_split.then_some(Some(last.target))));
    }

    /// From every member's database.
    pub fn sql(&self, query: &str) -> Vec<Value> {
        self.agents.iter().flat_map(|agent| agent.sql(query)).collect()
    }

    pub fn flows(&self, routes: &str) -> Vec<Value> {
        self.agents.iter().flat_map(|agent| agent.flows(routes)).collect()
    }
}
