//! A broker's nodes, as repairs need them.

use std::sync::Arc;

use super::{Outcome, RepairError};
use crate::brokers::health::PartHealth;
use crate::brokers::repair::{QueueMutator, QueueReader};
use crate::brokers::{Broker, BrokerError, Node};
use crate::config::BrokerConfig;
use crate::model::Name;
use crate::model::repair::QueueState;

#[derive(Clone)]
pub struct BrokerHandle {
    pub config: BrokerConfig,
    pub adapter: Arc<dyn Broker>,
}

/// A queue on each node that has it.
pub struct Located {
    pub found: Vec<(Node, QueueState)>,
    /// The errors of the nodes that could not be asked.
    pub errors: Vec<BrokerError>,
}

impl Located {
    pub fn job_sources(&self) -> Vec<(JobNode, QueueState)> {
        self.found.iter().map(|(node, queue)| (node.clone().into(), queue.clone())).collect()
    }
}

/// All that planning and running a job need of a node.
#[derive(Clone)]
pub struct JobNode {
    pub name: Name,
    pub reader: Arc<dyn QueueReader>,
    pub mutator: Arc<dyn QueueMutator>,
}

impl From<Node> for JobNode {
    fn from(node: Node) -> Self {
        Self { name: node.name, reader: node.queue_reader, mutator: node.queue_mutator }
    }
}

/// The consumers that a queue has on the nodes other than `own` that answer.
pub async fn consumers_elsewhere(nodes: &[JobNode], own: &str, queue: &str) -> u64 {
    let mut consumers = 0;
    for node in nodes.iter().filter(|node| *node.name != *own) {
        if let Ok(Some(state)) = node.reader.queue(queue).await {
            consumers += state.counters.consumers;
        }
    }
    consumers
}

impl BrokerHandle {
    /// The nodes that are not on standby.
    pub fn serving(&self) -> Vec<Node> {
        let nodes = self.adapter.nodes().into_iter().zip(self.adapter.health());
        nodes
            .filter(|(_, health)| !matches!(health.connection, PartHealth::Standby(_)))
            .map(|(node, _)| node)
            .collect()
    }

    pub(super) fn job_nodes(&self) -> Vec<JobNode> {
        self.serving().into_iter().map(JobNode::from).collect()
    }

    pub async fn locate(&self, queue: &str, only: Option<&str>) -> Outcome<Located> {
        let mut found = Vec::new();
        let mut errors = Vec::new();
        let mut nodes = self.serving();
        // In a cluster of agents, a node's name may be followed by `@` and the name of its reader.
        nodes.retain(|node| only.is_none_or(|name| name.split('@').next() == Some(&node.name)));
        if let (Some(name), []) = (only, &nodes[..]) {
            return Err(RepairError::NotFound(format!(
                "no serving node is called {name:?}; `brokerscope queues --json` names them"
            )));
        }
        for node in nodes {
            match node.queue_reader.queue(queue).await {
                Ok(state) => found.extend(state.map(|state| (node, state))),
                Err(error) => errors.push(error),
            }
        }
        match errors.first() {
            _ if !found.is_empty() => Ok(Located { found, errors }),
            Some(error) => Err(error.clone().into()),
            None => Err(RepairError::NotFound(format!(
                "broker {} has no queue {queue:?}; `brokerscope queues` lists them",
                self.config.name
            ))),
        }
    }
}
