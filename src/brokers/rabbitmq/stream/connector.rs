//! Reaches a node's stream port by the configured addresses alone. The addresses that nodes
//! advertise may be unreachable, or lead to a host that the agent was not told to contact.

use std::collections::{BTreeSet, VecDeque};

use super::client::Client;
use crate::brokers::BrokerError;
use crate::brokers::error::most_actionable;
use crate::brokers::rabbitmq::connection::Connection;
use crate::brokers::rabbitmq::management::NodeInfo;
use crate::brokers::rabbitmq::permissions::enable_plugins;
use crate::config::{Endpoint, NodeConfig};
use crate::model::text::printable;
use crate::model::topology::Advertised;

/// With this many dials for each node, a balancer that picks at random misses a given node about
/// once in 15,000 times.
const DIALS_PER_NODE: usize = 8;
const MAX_DIALS: usize = 64;
const PORT: u16 = 5552;

pub struct Connector<'a> {
    connection: &'a Connection,
    addresses: VecDeque<NodeConfig>,
    most_dials: usize,
}

impl<'a> Connector<'a> {
    pub fn new(connection: &'a Connection, facts: &NodeInfo) -> Result<Self, BrokerError> {
        if !facts.listeners.is_empty()
            && facts.listeners.iter().all(|it| !it.protocol.starts_with("stream"))
        {
            return Err(BrokerError::config("the broker does not serve the Stream protocol")
                .with_remedy(enable_plugins("rabbitmq_stream rabbitmq_stream_management")));
        }
        let mut addresses = VecDeque::from(connection.cluster.streams.clone());
        for node in
            connection.cluster.nodes.iter().filter(|_| connection.cluster.streams.is_empty())
        {
            let protocol = if node.endpoint.uses_tls { "stream/ssl" } else { "stream" };
            let mut ports: BTreeSet<u16> = facts
                .listeners
                .iter()
                .filter(|it| it.protocol == protocol)
                .map(|it| it.port)
                .collect();
            if ports.is_empty() {
                ports.insert(PORT - u16::from(node.endpoint.uses_tls));
            }
            for port in ports {
                let endpoint = Endpoint { port, ..node.endpoint.clone() };
                if addresses.iter().all(|known| known.endpoint != endpoint) {
                    addresses.push_back(NodeConfig { endpoint, ..node.clone() });
                }
            }
        }
        let nodes = facts.listeners.iter().map(|it| &it.node).collect::<BTreeSet<_>>().len().max(3);
        Ok(Self { connection, addresses, most_dials: (nodes * DIALS_PER_NODE).min(MAX_DIALS) })
    }

    /// Connects to the next address in turn, and drops the addresses that fail.
    pub async fn any(&mut self) -> Result<Client, BrokerError> {
        let mut errors = Vec::new();
        while let Some(address) = self.addresses.pop_front() {
            match Client::open(
                &address.endpoint,
                self.connection.credentials(&address).await?,
                &self.connection.cluster.vhost,
                self.connection.tls.clone(),
            )
            .await
            {
                Ok(client) => {
                    self.addresses.push_back(address);
                    return Ok(client);
                }
                Err(error) => errors.push(error),
            }
        }
        Err(most_actionable(errors))
    }

    /// Reconnects until one of the `wanted` nodes answers, unless `client` is on one already.
    pub async fn reach(
        &mut self,
        mut client: Client,
        wanted: &[&Advertised],
        what: &str,
    ) -> Result<Client, BrokerError> {
        let mut reached = BTreeSet::new();
        for dials in 1.. {
            if client.node.as_ref().is_some_and(|node| wanted.contains(&node)) {
                return Ok(client);
            }
            reached.extend(client.node.clone());
            client.close().await;
            if dials == self.most_dials {
                break;
            }
            client = self.any().await?;
        }
        let listed = |all: Vec<String>| printable(&all.join(", "));
        Err(BrokerError::config(format!(
            "{} connections to {} led only to {}, and never to {what} ({})",
            self.most_dials,
            listed(self.addresses.iter().map(|it| it.endpoint.to_string()).collect()),
            listed(reached.iter().map(ToString::to_string).collect()),
            listed(wanted.iter().map(ToString::to_string).collect())
        ))
        .with_remedy(
            "make the balancer round-robin, not sticky, or list each node in `stream_urls`",
        ))
    }
}
