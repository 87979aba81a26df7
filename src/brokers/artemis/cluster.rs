//! Works out from the listed nodes which of them are passive, and which peers are not listed.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::join_all;

use super::connection::{Connection, Link};
use crate::config::Endpoint;
use crate::model::{Name, NodeIndex};

pub struct Cluster {
    nodes: Vec<Arc<Connection>>,
}

impl Cluster {
    pub fn new(nodes: Vec<Arc<Connection>>) -> Self {
        Self { nodes }
    }

    /// Waits for each node's first connection attempt. Until then, a backup cannot be told from a
    /// node that is down.
    pub async fn first_attempts(&self) {
        join_all(self.nodes.iter().map(|connection| connection.reconnector.link())).await;
    }

    fn live(&self) -> impl Iterator<Item = (usize, &Connection, Arc<Link>)> {
        let nodes = self.nodes.iter().enumerate();
        nodes
            .filter_map(|(index, connection)| Some((index, &**connection, connection.link().ok()?)))
    }

    /// Why a node has nothing to observe, or `None` if it is not known to be passive. A passive
    /// backup accepts no connection, so the other nodes and Jolokia are asked.
    pub async fn passivity(&self, node: NodeIndex) -> Option<String> {
        let connection = &self.nodes[node as usize];
        let is_up = connection.link().is_ok();
        let id = connection.last_node_id();

        // A primary and its backup share an id, and so do two names for one node.
        let twin = self.live().find(|(index, _, link)| {
            Some(&link.node_id) == id.as_ref() && (!is_up || *index < node as usize)
        });
        if let Some((_, other, _)) = twin {
            return Some(format!("{} is serving in its place", other.endpoint));
        }
        if is_up {
            return None;
        }

        let mut backups = Vec::new();
        for (_, primary, link) in self.live() {
            let own_entry = link.client.cluster().nodes.get(&link.node_id).cloned();
            if let Some(backup) = own_entry.and_then(|entry| entry.backup) {
                backups.push((backup, primary));
            }
        }
        for ((host, port), primary) in backups {
            if is_same_place(&connection.endpoint, &host, port).await {
                return Some(format!("it is the backup of {}", primary.endpoint));
            }
        }

        connection
            .jolokia
            .as_ref()?
            .is_passive()
            .await
            .then(|| "its console says that it is passive".to_owned())
    }

    pub fn unlisted_peers(&self, link: &Link) -> Vec<Name> {
        let listed: Vec<String> =
            self.nodes.iter().filter_map(|connection| connection.last_node_id()).collect();
        link.client
            .cluster()
            .nodes
            .values()
            .filter(|node| node.primary.is_some() && !listed.contains(&node.id))
            .map(|node| Name::from(&*node.id))
            .collect()
    }
}

async fn is_same_place(endpoint: &Endpoint, host: &str, port: u16) -> bool {
    let resolve = async |host: &str| -> Vec<SocketAddr> {
        tokio::net::lookup_host((host, port)).await.map(Iterator::collect).unwrap_or_default()
    };
    if endpoint.port != port || endpoint.host.eq_ignore_ascii_case(host) {
        return endpoint.port == port;
    }
    let listed = resolve(&endpoint.host).await;
    resolve(host).await.iter().any(|address| listed.contains(address))
}
