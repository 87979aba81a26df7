//! What every source actor of one node is given.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::actors::batch::Origin;
use crate::actors::observation_sender::ObservationSender;
use crate::actors::watched::{NodeOutputs, NodeView, WatchedBroker};
use crate::brokers::Node;

#[derive(Clone)]
pub struct Source {
    pub broker: Arc<WatchedBroker>,
    pub node: Node,
    pub sender: ObservationSender,
}

impl Source {
    pub fn new(broker: &Arc<WatchedBroker>, node: Node, sender: &ObservationSender) -> Self {
        Self { broker: broker.clone(), sender: sender.from(Origin::Node(node.index)), node }
    }

    pub fn interval(&self) -> Duration {
        self.broker.config.sample_interval.as_duration()
    }

    pub fn outputs(&self) -> &NodeOutputs {
        &self.broker.nodes[self.node.index as usize]
    }

    pub fn view(&self) -> &watch::Sender<Option<Arc<NodeView>>> {
        self.broker.view(self.node.index)
    }
}
