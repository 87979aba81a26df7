//! What an adapter offers for reading its broker's packets, and what `doctor` says of that.

use std::net::SocketAddr;

use async_trait::async_trait;

use super::checks::Check;
use super::error::BrokerError;
use super::health::HealthSlot;
use crate::model::GapCause;
use crate::model::explain::plural::agreeing;
use crate::wire::{PacketSocket, Survey, Translator};

#[async_trait]
pub trait Wire: Send + Sync {
    /// Lists the node's ports and connections, with the links of the clients in `lacking_links`.
    /// Returns `None` if the node is on another host.
    async fn survey(&self, lacking_links: &[SocketAddr]) -> Result<Option<Survey>, BrokerError>;

    /// Reads what else the translator has asked for. Called several times a second.
    async fn refresh(&self) {}

    /// `is_alone` says that no other agent reports the messages of this broker.
    fn translator(&self, is_alone: bool) -> Box<dyn Translator>;

    fn health(&self) -> &HealthSlot;
}

/// Opens a packet socket for each of `count` nodes. See [`crate::wire::open_sockets`] for when.
pub fn open_sockets(count: usize) -> Result<Vec<PacketSocket>, BrokerError> {
    crate::wire::open_sockets(count).map_err(|error| match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            let program = std::env::current_exe().unwrap_or_else(|_| "brokerscope".into());
            BrokerError::config("capture = \"wire\" needs the capability CAP_NET_RAW").with_remedy(format!(
                "run `sudo setcap cap_net_raw+p {}`; under systemd set AmbientCapabilities=CAP_NET_RAW; \
                 in a container use the image's target `wire`, and add the capability NET_RAW",
                program.display()
            ))
        }
        _ => BrokerError::config(format!("capture = \"wire\" cannot open a packet socket: {error}"))
            .with_remedy("run the agent on Linux, in a runtime that has packet sockets, or set capture = \"tap\""),
    })
}

pub fn not_on_this_host() -> BrokerError {
    BrokerError::config("no node in `urls` is on this host, so there are no packets to read").with_remedy(
        "run the agent in the broker's network namespace and list that node first, or set capture = \"tap\"",
    )
}

/// Says which of a node's listeners and connections can be read.
pub async fn checks(wire: &dyn Wire) -> Vec<Check> {
    const NAME: &str = "wire";
    const USE_TAP: &str = "move those clients to a port that is read, or set capture = \"tap\"";
    let survey = match wire.survey(&[]).await {
        Ok(Some(survey)) => survey,
        Ok(None) => {
            let message =
                "this node is on another host, so it is a gap unless it has an agent of its own";
            return vec![Check::limited(
                NAME,
                message,
                "run an agent beside it, in the same [cluster]",
            )];
        }
        Err(error) => return vec![Check::failed(NAME, &error)],
    };

    let mut checks = Vec::new();
    for (&port, unreadable) in &survey.ports {
        let relevant = survey.connections.iter().filter(|it| !it.is_irrelevant);
        let on_port =
            Vec::from_iter(relevant.filter(|it| it.ends.is_some_and(|ends| ends.1 == port)));
        let undecoded =
            on_port.iter().filter(|it| it.is_described && it.protocol.is_none()).count();
        let clients = |count| agreeing(count, "client is", "clients are");
        let problem = match unreadable {
            Some(GapCause::TlsTraffic) => Some(format!(
                "port {port} uses TLS and cannot be read; {} on it",
                clients(on_port.len())
            )),
            Some(_) => Some(format!(
                "port {port} has a protocol that is not decoded; {} on it",
                clients(on_port.len())
            )),
            None if undecoded > 0 => Some(format!(
                "port {port} is read, but {} on it with a protocol that is not decoded",
                clients(undecoded)
            )),
            None => None,
        };
        checks.push(match problem {
            Some(problem) => {
                Check::limited(NAME, format!("{problem}, and their traffic is a gap"), USE_TAP)
            }
            None => {
                Check::ok(NAME, format!("port {port} is read; {} on it", clients(on_port.len())))
            }
        });
    }
    let is_here = |server| survey.servers.len() == 1 || survey.local_servers.contains(server);
    let bypassing = survey.bypassing().filter(|it| is_here(&it.server)).count();
    if bypassing > 0 {
        let message = format!(
            "{} on no listener, as one within the broker is, so silence proves nothing",
            agreeing(bypassing, "connection is", "connections are")
        );
        checks.push(Check::limited(NAME, message, USE_TAP));
    }
    if survey.servers.len() > survey.local_servers.len().max(1) {
        let message = format!(
            "the cluster has {} nodes, and each without an agent is a gap",
            survey.servers.len()
        );
        checks.push(Check::limited(NAME, message, "run an agent beside each, in one [cluster]"));
    }
    checks
}
