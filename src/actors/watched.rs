//! What the actors of one broker share with each other and with the API.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::ObservationSender;
use super::cluster::state::ClusterState;
use super::observation_sender::Origin;
use crate::brokers::health::PartHealth;
use crate::brokers::{Broker, BrokerError, Consumer, Node, NodeHealth};
use crate::cluster::Cluster;
use crate::config::BrokerConfig;
use crate::model::capture::offsets::Checkpoint;
use crate::model::capture::responders::ResponderLog;
use crate::model::capture::sampler::WatchList;
use crate::model::capture::tap::TapSpec;
use crate::model::explain::diagnostics::Note;
use crate::model::flow::Capture;
use crate::model::stats::findings::{Assessment, Finding};
use crate::model::topology::Layout;
use crate::model::{NodeIndex, QueueSnapshot, TimeDelta, Timestamp};
use crate::{clock, lock};

/// A node as it was last read.
#[derive(Debug, Serialize, Deserialize)]
pub struct NodeView {
    pub snapshot: Arc<QueueSnapshot>,
    pub consumers: Arc<[Consumer]>,
    pub assessment: Assessment,
}

/// A broker's streams as they were last read.
#[derive(Debug, Serialize, Deserialize)]
pub struct StreamView {
    pub layout: Layout,
    pub read_at: Timestamp,
    pub findings: Vec<Finding>,
}

/// How the last attempt to carry out the tap orders went.
#[derive(Clone, Debug, Default)]
pub struct TapReport {
    pub began_at: Timestamp,
    pub error: Option<BrokerError>,
    /// Addresses that are not tapped because there are too many.
    pub left_out: usize,
    /// Addresses that have been tapped one by one.
    pub named: usize,
    /// When and why the last tap ended itself, if that was lately and no other has been started.
    pub self_ended: Option<(Timestamp, Note)>,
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
    pub watch_list: watch::Sender<Arc<WatchList>>,
    /// Those that have run out may still be among them.
    pub tap_specs: watch::Sender<Vec<TapSpec>>,
    taps_changed_at: Mutex<Timestamp>,
    is_stopping: AtomicBool,
    pub tap_report: watch::Sender<TapReport>,
    pub responders: Mutex<ResponderLog>,
    /// In a cluster.
    pub cluster_state: Option<Arc<ClusterState>>,
}

impl WatchedBroker {
    pub fn new(
        config: BrokerConfig,
        adapter: Arc<dyn Broker>,
        cluster: Option<&Arc<Cluster>>,
    ) -> Self {
        let views = config.nodes.iter().map(|_| watch::Sender::default()).collect();
        let since = clock::now();
        let node_status = TapSpec {
            route: None,
            since,
            until: config.tap_for.map(|length| since + length),
            is_configured: true,
        };
        let is_tapped = config.capture == Capture::Tap && !config.reads_log();
        let tap_specs = watch::Sender::new(Vec::from_iter(is_tapped.then_some(node_status)));
        let (streams, checkpoint, watch_list, tap_report, responders) = Default::default();
        Self {
            cluster_state: cluster
                .map(|it| Arc::new(ClusterState::new(it.clone(), config.nodes.len()))),
            taps_changed_at: Mutex::new(if is_tapped { since } else { Timestamp::MIN }),
            config,
            adapter,
            views,
            streams,
            checkpoint,
            watch_list,
            tap_specs,
            is_stopping: false.into(),
            tap_report,
            responders,
        }
    }

    /// Changes the tap orders, and waits for the first attempt to carry them out.
    pub async fn change_taps(
        &self,
        max_wait: Duration,
        edit: impl FnOnce(&mut Vec<TapSpec>),
    ) -> Option<BrokerError> {
        let (changed_at, mut reports) = (clock::now(), self.tap_report.subscribe());
        self.edit_taps(changed_at, edit);
        match tokio::time::timeout(
            max_wait,
            reports.wait_for(|report| report.began_at >= changed_at),
        )
        .await
        {
            Ok(Ok(report)) => report.error.clone(),
            _ => Some(BrokerError::outage("the broker has not been changed yet")),
        }
    }

    /// Removes the taps from the broker, and leaves their orders stored for the next start.
    pub async fn suspend_taps(&self, max_wait: Duration) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.change_taps(max_wait, Vec::clear).await;
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    /// They keep their old time, so that what other members have decided since then wins.
    pub(super) fn add_stored_taps(&self, stored: Vec<TapSpec>, changed_at: Timestamp) {
        self.tap_specs.send_modify(|specs| {
            specs.extend(stored);
            let mut known = lock(&self.taps_changed_at);
            *known = changed_at.max(*known);
        });
    }

    pub(super) fn edit_taps(&self, now: Timestamp, edit: impl FnOnce(&mut Vec<TapSpec>)) {
        self.tap_specs.send_modify(|specs| {
            specs.retain(|spec| spec.is_in_force(now));
            edit(specs);
            *lock(&self.taps_changed_at) = now;
        });
    }

    /// For a clock that has stepped: a timed tap keeps its length, and old readings are dropped.
    pub(super) fn shift_times(&self, step: TimeDelta) {
        self.tap_specs.send_modify(|specs| {
            for spec in specs {
                (spec.since, spec.until) = (spec.since + step, spec.until.map(|it| it + step));
            }
            let mut changed_at = lock(&self.taps_changed_at);
            *changed_at = (*changed_at).min(clock::now());
        });
        self.views.iter().for_each(|view| drop(view.send_replace(None)));
        self.note_interruption();
    }

    /// Has the time until its tap is in place again recorded as a gap.
    pub(super) fn note_interruption(&self) {
        self.tap_report.send_modify(|report| report.began_at = clock::now());
    }

    /// The orders, and when they were last changed.
    pub fn shared_taps(&self) -> (Vec<TapSpec>, Timestamp) {
        let specs = self.tap_specs.borrow();
        (specs.clone(), *lock(&self.taps_changed_at))
    }

    /// Takes another member's orders if they are newer, so that they outlast it. One from its
    /// configuration must not outlast a change of that.
    pub fn adopt_taps(&self, mut theirs: Vec<TapSpec>, changed_at: Timestamp) {
        theirs.retain(|spec| !spec.is_configured || self.config.capture == Capture::Tap);
        self.tap_specs.send_if_modified(|specs| {
            let mut known = lock(&self.taps_changed_at);
            let is_newer = changed_at > *known;
            if is_newer {
                (*specs, *known) = (theirs, changed_at);
            }
            is_newer
        });
    }

    /// The health of each of our `urls`. A tap that is ordered and not begun counts as starting.
    pub fn own_health(&self) -> Vec<NodeHealth> {
        let (mut nodes, is_ordered) = (self.adapter.health(), !self.taps_in_force().is_empty());
        for node in
            nodes.iter_mut().filter(|node| is_ordered && node.connection == PartHealth::Working)
        {
            if node.parts.iter().all(|(name, _)| **name != *"tap") {
                node.parts.push(("tap".into(), PartHealth::Starting));
            }
        }
        nodes
    }

    pub fn taps_in_force(&self) -> Vec<TapSpec> {
        let (specs, now) = (self.tap_specs.borrow(), clock::now());
        specs.iter().filter(|spec| spec.is_in_force(now)).cloned().collect()
    }

    /// What removing its tap may take at the permitted rate of management calls.
    pub fn tap_removal_time(&self) -> Duration {
        let seconds_each = 1.5 / f64::from(self.config.management_rate.get());
        Duration::from_secs_f64(self.tap_report.borrow().named as f64 * seconds_each)
    }

    /// Whether a tap copies this route now, or with none given every route.
    pub fn is_tapped(&self, route: Option<&str>) -> bool {
        let is_total = self
            .adapter
            .nodes()
            .iter()
            .any(|node| node.tap.as_ref().is_some_and(|tap| tap.is_total()));
        self.config.reads_log()
            || self.taps_in_force().iter().any(|spec| {
                is_total || route.map_or(spec.route.is_none(), |route| spec.includes(route))
            })
    }

    /// For feeding the pipeline by hand.
    #[cfg(any(test, feature = "internals"))]
    pub fn without_nodes(config: BrokerConfig, cluster: Option<&Arc<Cluster>>) -> Self {
        struct NoNodes;

        #[async_trait::async_trait]
        impl Broker for NoNodes {
            fn nodes(&self) -> Vec<Node> {
                Vec::new()
            }

            fn health(&self) -> Vec<NodeHealth> {
                Vec::new()
            }

            async fn run_checks(&self) -> Vec<crate::brokers::checks::DoctorReport> {
                Vec::new()
            }

            async fn clean_up(&self) -> Vec<crate::brokers::checks::CleanupReport> {
                Vec::new()
            }

            async fn close(&self) {}
        }
        Self::new(config, Arc::new(NoNodes), cluster)
    }

    pub fn view(&self, node: NodeIndex) -> &watch::Sender<Option<Arc<NodeView>>> {
        &self.views[node as usize]
    }
}

/// What every source actor of one node is given.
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

    pub fn view(&self) -> &watch::Sender<Option<Arc<NodeView>>> {
        self.broker.view(self.node.index)
    }
}

/// A source's only message. It sends itself the next when a round is done, so rounds never pile up.
pub struct Round;
