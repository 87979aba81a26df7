//! Reaches each node's management API through a load balancer, by keeping a connection to each.
//!
//! A TCP balancer picks a node for each connection. An HTTP balancer may pick one for each request,
//! so a connection is kept only if several requests in a row are answered by the same node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use reqwest::Method;
use tokio::time::Instant;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::management::{Management, ManagementApi, NodeInfo};
use crate::model::Name;

/// With this many dials for each node, a balancer that picks at random misses a given node less
/// than once in 3,000 times.
const DIALS_PER_NODE: usize = 8;
const MAX_DIALS: usize = 64;
/// A balancer that picks one of three nodes at random for each request passes this check less than
/// once in 6,000 times, and each later use checks again.
const CONFIRMATIONS: usize = 8;
/// The pause after a search that missed a node, as each search costs many calls.
const SEARCH_PAUSE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Balanced(tokio::sync::Mutex<State>);

#[derive(Default)]
struct State {
    connections: BTreeMap<Name, Arc<ManagementApi>>,
    failed_at: Option<Instant>,
}

impl Balanced {
    /// Returns a connection to each node that can be found, searching for those of `running` that
    /// have none.
    pub async fn connections(
        &self,
        management: &Management,
        running: &BTreeSet<Name>,
    ) -> Result<Vec<Arc<ManagementApi>>, BrokerError> {
        let mut state = self.0.lock().await;
        for (name, connection) in state.connections.clone() {
            if !leads_to(&connection, &name, 1).await {
                state.connections.remove(&name);
            }
        }
        if !state.has_all(running) && state.failed_at.is_none_or(|at| at.elapsed() > SEARCH_PAUSE) {
            state.search(management, running).await?;
            state.failed_at = (!state.has_all(running)).then(Instant::now);
        }
        Ok(state.connections.values().cloned().collect())
    }
}

impl State {
    fn has_all(&self, nodes: &BTreeSet<Name>) -> bool {
        nodes.iter().all(|name| self.connections.contains_key(name))
    }

    async fn search(
        &mut self,
        management: &Management,
        wanted: &BTreeSet<Name>,
    ) -> Result<(), BrokerError> {
        let tls = management.tls()?;
        let dials = (wanted.len() * DIALS_PER_NODE).min(MAX_DIALS);
        for listed in management.management_apis.iter().cycle().take(dials) {
            if self.has_all(wanted) {
                break;
            }
            // A balancer may still lead to a node that is down, which must not hide the others.
            let Ok(connection) = listed.on_new_connection(tls.clone()).await else { continue };
            if let Some(name) = node_of(&connection).await
                && !self.connections.contains_key(&name)
                && leads_to(&connection, &name, CONFIRMATIONS).await
            {
                self.connections.insert(name, connection.into());
            }
        }
        Ok(())
    }
}

async fn node_of(connection: &ManagementApi) -> Option<Name> {
    let query = [("columns", "node"), ("disable_stats", "true")];
    connection.call::<NodeInfo>(Method::GET, &["overview"], &query, None).await.ok()??.node
}

async fn leads_to(connection: &ManagementApi, node: &Name, times: usize) -> bool {
    for _ in 0..times {
        if node_of(connection).await.as_ref() != Some(node) {
            return false;
        }
    }
    true
}
