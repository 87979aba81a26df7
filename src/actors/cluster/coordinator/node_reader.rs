//! Starts and stops this member's reading of one node, and reports the gap that a takeover leaves.
//!
//! The role goes from `Off` to `On` when this member is elected as the node's reader. When the
//! member loses the node, its sources stop and the role is `Ending` until the tap is removed, so
//! that what was already read is still passed on. After a stall, a contested role goes straight to
//! `Off`, because another member may already be reading the node.
//!
//! A new reader reports a gap from the previous reader's last snapshot, or from the end of this
//! agent's last run, until its own capture is in place. A log needs no such gap, as it is resumed.

use std::sync::Arc;
use std::time::Duration;

use ractor::ActorRef;

use super::Review;
use crate::actors::cluster::state::{ClusterState, ReaderRole, RoleState};
use crate::actors::sources::source::Source;
use crate::actors::supervisor::Restart;
use crate::actors::{ObservationSender, Outcome, WatchedBroker, sources};
use crate::brokers::Node;
use crate::brokers::health::Status;
use crate::model::{Gap, GapCause, Interval, NodeIndex, Observation, TimeDelta, Timestamp};

/// How long to wait for the tap's removal after giving up a node.
const REMOVAL_TIME: TimeDelta = TimeDelta::seconds(3);
/// The longest time for which a takeover is reported as a gap. If capture is still not in place,
/// the sources report the cause themselves.
const LONGEST_TAKEOVER: TimeDelta = TimeDelta::seconds(30);
/// The previous reader may have died before forwarding its last observations, so the gap starts
/// this long before its last snapshot.
const IN_FLIGHT: TimeDelta = TimeDelta::millis(250);
/// The pauses before each cleanup. A broker takes up to a minute to notice that a machine is gone,
/// and until then that machine's tap appears to be in use.
const SWEEP_PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_secs(90)];

pub struct NodeReader {
    pub role: ReaderRole,
    source: Source,
    sources: Option<ActorRef<Restart>>,
    /// When reading was given up. Cleared once the tap is removed or the wait for that has timed
    /// out.
    released_at: Option<Timestamp>,
    /// The gap that ends when capture is in place: its cause, its start, and when reading began.
    takeover: Option<(GapCause, Timestamp, Timestamp)>,
}

impl NodeReader {
    pub fn new(broker: &Arc<WatchedBroker>, node: Node, sender: &ObservationSender) -> Self {
        let source = Source::new(broker, node, sender);
        Self {
            role: ReaderRole::default(),
            source,
            sources: None,
            released_at: None,
            takeover: None,
        }
    }

    /// Updates the role, and stops the sources if the node must be given up. `wanted` is the node's
    /// key if this member is its elected reader.
    pub async fn plan(
        &mut self,
        wanted: Option<NodeIndex>,
        is_contested: bool,
        review: &Review<'_>,
    ) {
        let Source { broker, node, .. } = &self.source;
        let is_fenced = review.has_stalled && self.role.is_contested;
        if self.role.state == RoleState::On && (wanted != Some(self.role.key) || is_fenced) {
            if let Some(sources) = self.sources.take() {
                let _ = sources.stop_and_wait(None, None).await;
            }
            self.source.view().send_replace(None);
            broker.streams.send_replace(None);
            self.role.state = RoleState::Ending;
            self.released_at = Some(review.now);
            self.takeover = None;
            tracing::info!("broker {}: no longer reading {}", broker.config.name, node.name);
        } else if let Some(at) = self.released_at {
            let is_removed = node.tap.is_none() || broker.tap_report.borrow().began_at >= at;
            if is_removed || review.now - at > REMOVAL_TIME {
                self.role.state = RoleState::Off;
                self.released_at = None;
            }
        } else if let Some(key) =
            wanted.filter(|_| self.role.state == RoleState::Off && review.may_start_reading)
        {
            self.role.state = RoleState::On;
            self.role.key = key;
        }
        if is_fenced {
            self.role.state = RoleState::Off;
        }
        self.role.is_contested = is_contested;
    }

    /// Starts the sources if the role is newly `On`, and reports the gap of a takeover.
    pub async fn apply(&mut self, cluster_state: &ClusterState, review: &Review<'_>) -> Outcome {
        let Source { broker, node, sender } = &self.source;
        let now = review.now;
        if self.role.state == RoleState::On && self.sources.is_none() {
            tracing::info!("broker {}: reading {} for the cluster", broker.config.name, node.name);
            let last_snapshot_at =
                cluster_state.peer_reports.borrow().snapshot_times.get(&self.role.key).copied();
            let changed = last_snapshot_at.map(|at| (GapCause::ReaderChanged, at - IN_FLIGHT, now));
            let stopped = review.coordinator.alive_at.map(|at| (GapCause::AgentStopped, at, now));
            self.takeover = changed.or(stopped).filter(|_| !broker.profile.is_resumable());
            if changed.is_some() && node.tap.is_some() {
                tokio::spawn(sweep(broker.clone()));
            }
            self.sources = Some(
                review.start(sources::of_node(&self.source, &review.coordinator.database)).await?,
            );
        }

        if let Some((cause, from, began_at)) = self.takeover {
            sender
                .note(Some(Observation::Gap(Gap::everywhere(cause, Interval::new(from, now)))))
                .await;
            let status = broker.own_health().get(node.index as usize).map(|health| health.status());
            let is_in_place =
                status == Some(Status::Observing) && self.source.view().borrow().is_some();
            if is_in_place || status == Some(Status::Standby) || now - began_at > LONGEST_TAKEOVER {
                self.takeover = None;
            }
        }
        Ok(())
    }
}

/// Removes the previous reader's tap, in case that reader died.
async fn sweep(broker: Arc<WatchedBroker>) {
    for pause in SWEEP_PAUSES {
        tokio::time::sleep(pause).await;
        broker.adapter.clean_up().await;
    }
}
