//! One broker, and the latest values that its actors have published for each other and for the API.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::cluster::state::ClusterState;
use crate::actors::messages::TapRequest;
use crate::actors::supervisor::Address;
use crate::brokers::health::PartHealth;
use crate::brokers::{Broker, BrokerError, Consumer, NodeHealth};
use crate::clock;
use crate::cluster::Cluster;
use crate::config::BrokerConfig;
use crate::model::capture::offsets::Checkpoint;
use crate::model::capture::profile::{SourceProfile, Visibility};
use crate::model::capture::responders::ResponderLog;
use crate::model::capture::tap::{TapChange, TapSchedule, TapSpec};
use crate::model::capture::watch_list::WatchList;
use crate::model::capture::wire::audit::Listing;
use crate::model::explain::diagnostics::Note;
use crate::model::flow::Capture;
use crate::model::ids::hash;
use crate::model::stats::findings::Finding;
use crate::model::stats::trends::Assessment;
use crate::model::topology::Layout;
use crate::model::{Interval, NodeIndex, QueueSnapshot, TimeDelta, Timestamp};
use crate::wire::{PacketCapture, PacketSocket};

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

/// The outcome of the `TapController`'s last attempt to apply the tap schedule.
#[derive(Clone, Debug, Default)]
pub struct TapReport {
    pub began_at: Timestamp,
    /// The version of the schedule that the attempt went by.
    pub schedule_version: u64,
    pub error: Option<BrokerError>,
    /// Addresses that are not tapped because there are too many.
    pub left_out: usize,
    /// Addresses that have been tapped one by one.
    pub named: usize,
    /// When and why the last tap ended itself, if that was recent and no other has been started.
    pub self_ended: Option<(Timestamp, Note)>,
}

pub struct WatchedBroker {
    pub config: BrokerConfig,
    pub adapter: Arc<dyn Broker>,
    /// What the adapter can see without a tap.
    pub profile: SourceProfile,
    /// One for each node.
    pub nodes: Vec<NodeOutputs>,
    /// From the `TopologyRefresher`. Empty while the topology is not being read.
    pub streams: watch::Sender<Option<Arc<StreamView>>>,
    /// From the `LogReader`, or in a cluster from the `ShardOwner`: the last checkpoint.
    pub checkpoint: watch::Sender<Option<Arc<Checkpoint>>>,
    /// From the `Correlator`, or in a cluster from the `ClusterCoordinator`.
    pub watch_list: watch::Sender<Arc<WatchList>>,
    /// From the `TapScheduler`.
    pub tap_schedule: watch::Sender<TapSchedule>,
    pub(super) tap_scheduler: Address<TapRequest>,
    /// From the `TapController`.
    pub tap_report: watch::Sender<TapReport>,
    /// `None` unless the agent is in a cluster.
    pub cluster_state: Option<Arc<ClusterState>>,
}

#[derive(Default)]
pub struct NodeOutputs {
    /// From the `MetadataRefresher`. Empty while the node is not being read.
    pub view: watch::Sender<Option<Arc<NodeView>>>,
    /// From the `NotificationListener`.
    pub responders: watch::Sender<ResponderLog>,
    /// Set before the actors start, if the node's packets are to be read.
    pub capture: OnceLock<Arc<PacketCapture>>,
    /// From the `WireSurveyor`: the broker's last listing of its connections.
    pub listing: watch::Sender<Option<Arc<Listing>>>,
    /// From the `WireReader`: the last period in which all of the node's traffic was read.
    pub wire_unbroken: watch::Sender<Option<Interval>>,
}

impl WatchedBroker {
    pub fn new(
        config: BrokerConfig,
        adapter: Arc<dyn Broker>,
        cluster: Option<&Arc<Cluster>>,
    ) -> Self {
        let profile = adapter.profile();
        let needs_tap =
            config.capture == Capture::Tap && profile.visibility != Visibility::AllAddresses;
        let since = clock::now();
        let until = config.tap_for.map(|length| since + length);
        let configured =
            needs_tap.then_some(TapSpec { route: None, since, until, is_configured: true });
        Self {
            nodes: config.nodes.iter().map(|_| NodeOutputs::default()).collect(),
            streams: watch::Sender::default(),
            checkpoint: watch::Sender::default(),
            watch_list: watch::Sender::default(),
            tap_schedule: watch::Sender::new(TapSchedule::new(configured)),
            tap_scheduler: Address::default(),
            tap_report: watch::Sender::default(),
            cluster_state: cluster
                .map(|it| Arc::new(ClusterState::new(it.clone(), config.nodes.len()))),
            config,
            adapter,
            profile,
        }
    }

    /// Starts a capture for each node that has a wire, with one of `sockets` each.
    pub fn start_captures(
        &self,
        sockets: &mut impl Iterator<Item = PacketSocket>,
    ) -> std::io::Result<()> {
        let member = self.cluster_state.as_ref().map(|state| &state.cluster.own);
        let host =
            member.map_or(0, |own| (hash(0, own.address.to_string().as_bytes()) as u16).max(1));
        let wires = self
            .adapter
            .nodes()
            .into_iter()
            .zip(&self.nodes)
            .filter_map(|(node, it)| Some((node.wire?, it)));
        for ((wire, outputs), socket) in wires.zip(sockets) {
            let capture = PacketCapture::start(socket, move || wire.translator(host == 0), host)?;
            outputs.capture.get_or_init(|| capture.into());
        }
        Ok(())
    }

    /// Changes the taps, and waits for the first attempt to carry that out. Returns its error.
    pub async fn change_taps(&self, max_wait: Duration, change: TapChange) -> Option<BrokerError> {
        let mut reports = self.tap_report.subscribe();
        let attempted = async {
            let version = self.tap_scheduler.apply(change).await?;
            let report =
                reports.wait_for(|report| report.schedule_version >= version).await.ok()?;
            Some(report.error.clone())
        };
        let outcome = tokio::time::timeout(max_wait, attempted).await.ok().flatten();
        outcome
            .unwrap_or_else(|| Some(BrokerError::transient("the broker has not been changed yet")))
    }

    /// Only for when the actors are not running: before their start, and at a step of the clock.
    pub(super) fn change_taps_while_stopped(&self, change: TapChange) {
        self.tap_schedule.send_if_modified(|schedule| schedule.apply(change, clock::now()));
    }

    /// Adjusts to a step of the clock while the actors are stopped. Old snapshots are dropped.
    pub(super) fn shift_times(&self, step: TimeDelta) {
        self.change_taps_while_stopped(TapChange::ClockStepped(step));
        for node in &self.nodes {
            node.view.send_replace(None);
            node.listing.send_replace(None);
        }
        self.note_interruption();
    }

    /// Makes the `TapController` record a gap from now until the tap is in place again.
    pub(super) fn note_interruption(&self) {
        self.tap_report.send_modify(|report| report.began_at = clock::now());
    }

    /// The health of each of this agent's `urls`. A tap that is scheduled but not yet installed
    /// counts as starting.
    pub fn own_health(&self) -> Vec<NodeHealth> {
        let mut nodes = self.adapter.health();
        let is_scheduled = !self.taps_in_force().is_empty();
        for node in
            nodes.iter_mut().filter(|node| is_scheduled && node.connection == PartHealth::Working)
        {
            if node.parts.iter().all(|(name, _)| **name != *"tap") {
                node.parts.push(("tap".into(), PartHealth::Starting));
            }
        }
        nodes
    }

    pub fn taps_in_force(&self) -> Vec<TapSpec> {
        self.tap_schedule.borrow().in_force(clock::now())
    }

    /// How long removing the broker's tap may take at the permitted rate of management calls.
    pub fn tap_removal_time(&self) -> Duration {
        let seconds_each = 1.5 / f64::from(self.config.management_rate.get());
        Duration::from_secs_f64(self.tap_report.borrow().named as f64 * seconds_each)
    }

    /// Whether every request is seen with no tap.
    pub fn sees_all_untapped(&self) -> bool {
        self.profile.visibility == Visibility::AllAddresses
    }

    /// Whether a tap copies `route` now, or every route if `route` is `None`.
    pub fn is_tapped(&self, route: Option<&str>) -> bool {
        let copies_all = self.adapter.nodes().iter().any(|node| {
            node.tap
                .as_ref()
                .is_some_and(|tap| tap.capture.profile().visibility == Visibility::AllAddresses)
        });
        self.sees_all_untapped()
            || self.taps_in_force().iter().any(|spec| {
                copies_all || route.map_or(spec.route.is_none(), |route| spec.includes(route))
            })
    }

    pub fn view(&self, node: NodeIndex) -> &watch::Sender<Option<Arc<NodeView>>> {
        &self.nodes[node as usize].view
    }
}
