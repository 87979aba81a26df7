//! What the actors of one broker share with each other and with the API.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use crate::brokers::{Broker, Consumer, Fault};
use crate::clock;
use crate::config::BrokerConfig;
use crate::model::findings::{Assessment, Finding};
use crate::model::flow::Capture;
use crate::model::log::Checkpoint;
use crate::model::responders::ResponderLog;
use crate::model::sampling::Interest;
use crate::model::streams::Layout;
use crate::model::tapping::TapOrder;
use crate::model::{Micros, NodeIndex, Survey};

/// A node as it was last read.
#[derive(Debug)]
pub struct NodeView {
    pub survey: Arc<Survey>,
    pub consumers: Arc<[Consumer]>,
    pub assessment: Assessment,
}

/// A broker's streams as they were last read.
#[derive(Debug)]
pub struct StreamView {
    pub layout: Layout,
    pub read_at: Micros,
    pub findings: Vec<Finding>,
}

/// How the last attempt to carry out the tap orders went.
#[derive(Clone, Debug, Default)]
pub struct TapReport {
    pub began_at: Micros,
    pub fault: Option<Fault>,
    /// Addresses that are not tapped because there are too many.
    pub left_out: usize,
}

pub struct WatchedBroker {
    pub config: BrokerConfig,
    pub adapter: Arc<dyn Broker>,
    /// One for each node; empty while that node is not being read.
    views: Vec<watch::Sender<Option<Arc<NodeView>>>>,
    /// Empty while they are not being read.
    pub streams: watch::Sender<Option<Arc<StreamView>>>,
    /// The last one that was sent, if a log is read.
    pub checkpoint: watch::Sender<Option<Arc<Checkpoint>>>,
    pub interest: watch::Sender<Arc<Interest>>,
    /// Those that have run out may still be among them.
    pub tap_orders: watch::Sender<Vec<TapOrder>>,
    pub tap_report: watch::Sender<TapReport>,
    pub responders: Mutex<ResponderLog>,
}

impl WatchedBroker {
    pub fn new(config: BrokerConfig, adapter: Arc<dyn Broker>) -> Self {
        let views = config.nodes.iter().map(|_| watch::Sender::default()).collect();
        let since = clock::now();
        let standing =
            TapOrder { route: None, since, until: config.tap_for.map(|length| since + length) };
        let tap_orders = watch::Sender::new(Vec::from_iter(
            (config.capture == Capture::Tap && !config.reads_log()).then_some(standing),
        ));
        let (streams, checkpoint, interest, tap_report, responders) = Default::default();
        Self {
            config,
            adapter,
            views,
            streams,
            checkpoint,
            interest,
            tap_orders,
            tap_report,
            responders,
        }
    }

    /// Changes the tap orders, and waits for the first attempt to carry them out.
    pub async fn change_taps(
        &self,
        patience: Duration,
        edit: impl FnOnce(&mut Vec<TapOrder>),
    ) -> Option<Fault> {
        let (changed_at, mut reports) = (clock::now(), self.tap_report.subscribe());
        self.tap_orders.send_modify(|orders| {
            orders.retain(|order| order.is_in_force(changed_at));
            edit(orders);
        });
        match tokio::time::timeout(
            patience,
            reports.wait_for(|report| report.began_at >= changed_at),
        )
        .await
        {
            Ok(Ok(report)) => report.fault.clone(),
            _ => Some(Fault::outage("the broker has not been changed yet")),
        }
    }

    pub fn taps_in_force(&self) -> Vec<TapOrder> {
        let (orders, now) = (self.tap_orders.borrow(), clock::now());
        orders.iter().filter(|order| order.is_in_force(now)).cloned().collect()
    }

    /// Whether a tap copies this route now, or with none given every route.
    pub fn is_tapped(&self, route: Option<&str>) -> bool {
        let is_total = self
            .adapter
            .nodes()
            .iter()
            .any(|node| node.tap.as_ref().is_some_and(|tap| tap.is_total()));
        self.config.reads_log()
            || self.taps_in_force().iter().any(|order| {
                is_total || route.map_or(order.route.is_none(), |route| order.includes(route))
            })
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

            async fn examine(&self) -> Vec<crate::brokers::checks::Examination> {
                Vec::new()
            }

            async fn clean_up(&self) -> Vec<crate::brokers::checks::Swept> {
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
    pub fn interval(&self) -> Duration {
        self.broker.config.sample_interval.as_duration()
    }

    pub fn view(&self) -> &watch::Sender<Option<Arc<NodeView>>> {
        self.broker.view(self.node.index)
    }
}

/// A source's only message. It sends itself the next when a round is done, so rounds never pile up.
pub struct Round;
