//! What the actors of one broker share with each other and with the API.

use std::sync::Arc;

use tokio::sync::watch;

use crate::brokers::{Broker, Consumer};
use crate::config::BrokerConfig;
use crate::model::findings::Assessment;
use crate::model::sampling::Interest;
use crate::model::{NodeIndex, Survey};

/// A node as it was last read.
#[derive(Debug)]
pub struct NodeView {
    pub survey: Arc<Survey>,
    pub consumers: Arc<[Consumer]>,
    pub assessment: Assessment,
}

pub struct WatchedBroker {
    pub config: BrokerConfig,
    pub adapter: Arc<dyn Broker>,
    /// One for each node; empty while that node is not being read.
    views: Vec<watch::Sender<Option<Arc<NodeView>>>>,
    pub interest: watch::Sender<Arc<Interest>>,
}

impl WatchedBroker {
    pub fn new(config: BrokerConfig, adapter: Arc<dyn Broker>) -> Self {
        let views = config.nodes.iter().map(|_| watch::Sender::default()).collect();
        Self { config, adapter, views, interest: watch::Sender::default() }
    }

    /// For feeding the pipeline by hand.
    #[cfg(any(test, feature = "internals"))]
    pub fn without_nodes(config: BrokerConfig) -> Self {
        struct NoNodes;

        #[async_trait::async_trait]
        impl Broker for NoNodes {
            fn nodes(&self) -> Vec<crate::brokers::Node> {
                Vec::new()
            }

            fn health(&self) -> Vec<crate::brokers::NodeHealth> {
                Vec::new()
            }

            async fn close(&self) {}
        }
        Self::new(config, Arc::new(NoNodes))
    }

    pub fn view(&self, node: NodeIndex) -> &watch::Sender<Option<Arc<NodeView>>> {
        &self.views[usize::from(node)]
    }

    /// The nodes that are being read, each with its name.
    pub fn current_views(&self) -> Vec<(String, Arc<NodeView>)> {
        let nodes = self.config.nodes.iter().zip(&self.views);
        nodes
            .filter_map(|(node, view)| Some((node.endpoint.to_string(), view.borrow().clone()?)))
            .collect()
    }
}

/// What every source actor of one node is given.
#[derive(Clone)]
pub struct Source {
    pub broker: Arc<WatchedBroker>,
    pub node: crate::brokers::Node,
    pub intake: super::Intake,
}

impl Source {
    pub fn interval(&self) -> std::time::Duration {
        self.broker.config.sample_interval.as_duration()
    }

    pub fn view(&self) -> &watch::Sender<Option<Arc<NodeView>>> {
        self.broker.view(self.node.index)
    }
}

/// A source's only message. It sends itself the next when a round is done, so rounds never pile up.
pub struct Round;
