//! What a broker's management says of its ports and connections.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use crate::model::capture::wire::audit::Listing;
use crate::model::{GapCause, Timestamp};
use crate::protocols::connection::Protocol;
use crate::protocols::traffic::action::{ListedLink, Login};

/// The most ports that the kernel's filter takes.
pub const MAX_PORTS: usize = 48;

/// Each port to read, with the cause if its traffic can only be noticed and not decoded.
pub type Ports = BTreeMap<u16, Option<GapCause>>;

#[derive(Debug, Default)]
pub struct Survey {
    pub asked_at: Timestamp,
    pub ports: Ports,
    /// All servers of the node, sorted.
    pub servers: Vec<u64>,
    /// The servers that are known to listen on this host. Any other is known to only once a packet
    /// of one of its connections has been seen.
    pub local_servers: Vec<u64>,
    pub connections: Vec<ListedConnection>,
}

#[derive(Clone, Debug)]
pub struct ListedConnection {
    pub server: u64,
    /// The client's address and the broker's port. `None` for a connection within the broker.
    pub ends: Option<(SocketAddr, u16)>,
    /// False while the broker has yet to list its protocol and its name.
    pub is_described: bool,
    /// `None` for a protocol that is not decoded.
    pub protocol: Option<Protocol>,
    /// The connection is an agent's, or can carry no message of the observed virtual host.
    pub is_irrelevant: bool,
    pub login: Login,
    /// `None` if the broker was not asked.
    pub links: Option<Vec<ListedLink>>,
}

impl Survey {
    /// The connections that can carry messages, and are on no port that is read.
    pub fn bypassing(&self) -> impl Iterator<Item = &ListedConnection> {
        self.connections.iter().filter(|it| {
            !it.is_irrelevant && it.ends.is_none_or(|(_, port)| !self.ports.contains_key(&port))
        })
    }

    pub fn listing(&self) -> Listing {
        let irrelevant = self.connections.iter().filter(|it| it.is_irrelevant);
        Listing {
            asked_at: self.asked_at,
            is_whole: self.connections.iter().all(|it| it.is_described || it.is_irrelevant),
            servers: self.servers.clone(),
            bypassed: self.bypassing().map(|it| it.server).collect(),
            irrelevant: irrelevant.filter_map(|it| Some(it.ends?.0)).collect(),
        }
    }
}

/// A socket address from a listing, in the form that its packets have.
pub fn socket_address(host: &str, port: u16) -> Option<SocketAddr> {
    let host = host.trim_matches(['/', '[', ']']);
    let address: IpAddr = host.split('%').next()?.parse().ok()?;
    Some(SocketAddr::new(address.to_canonical(), port))
}

/// Whether `host` names an address of this network namespace. Only such an address can be bound.
pub async fn is_local(host: &str) -> bool {
    let addresses = tokio::net::lookup_host((host, 0)).await;
    addresses.is_ok_and(|mut all| all.any(|address| UdpSocket::bind(address).is_ok()))
}
