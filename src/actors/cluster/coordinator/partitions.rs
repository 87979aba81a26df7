//! Takes up and gives up this member's part of a log.
//!
//! When its readers change, each stops, tells the others where it stands, and goes on once all of
//! them have done so. No record is then read twice or passed over.

use std::collections::BTreeMap;
use std::sync::Arc;

use ractor::ActorRef;

use super::{PeerView, Review};
use crate::actors::cluster::state::{ClusterState, Reader, ReaderRole, RoleState};
use crate::actors::messages::OwnerMessage;
use crate::actors::supervisor::Restart;
use crate::actors::{ObservationSender, Outcome, WatchedBroker, sources};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::cluster::{BrokerMetadata, Member, ranks};
use crate::model::explain::plural::counted;
use crate::model::{NodeIndex, TimeDelta, Timestamp};

/// Members whose views differ for longer than this read on, and may then read some records twice.
const LONGEST_DISAGREEMENT: TimeDelta = TimeDelta::seconds(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReaderGroup {
    others: Vec<Member>,
    assignment: PartitionAssignment,
}

#[derive(Default)]
pub struct PartitionCoordinator {
    pub role: ReaderRole,
    /// With since when it has been wanted.
    group: Option<(ReaderGroup, Timestamp)>,
    reader: Option<ActorRef<Restart>>,
}

impl PartitionCoordinator {
    /// The members that read the log, if this is one: the node's reader, and those linked with it.
    pub fn group(
        candidates_by_peer: &[(&PeerView, &BrokerMetadata)],
        readers: &BTreeMap<NodeIndex, Reader>,
        review: &Review,
    ) -> Option<ReaderGroup> {
        let own = &review.coordinator.cluster.own;
        let able = candidates_by_peer.iter().filter(|(peer_view, broker_metadata)| {
            peer_view.is_connected
                && !peer_view.metadata.is_leaving
                && broker_metadata.nodes.iter().any(|node| node.is_reachable)
        });
        let members: Vec<&Member> = able.map(|(peer_view, _)| &peer_view.member).collect();
        let group = ranks(members.iter().copied());
        let place = members.iter().position(|it| *it == own)?;
        let is_with_reader = readers.values().any(|reader| members.contains(&&reader.member));
        (is_with_reader && review.may_start_reading && !review.is_leaving).then(|| ReaderGroup {
            others: members.into_iter().filter(|it| *it != own).cloned().collect(),
            assignment: PartitionAssignment { own: group[place], group },
        })
    }

    pub fn ranks(&self) -> Vec<u64> {
        self.group.as_ref().map(|(group, _)| group.assignment.group.clone()).unwrap_or_default()
    }

    /// Returns whether the others must be told of a new pool.
    pub async fn plan(
        &mut self,
        broker: usize,
        wanted: Option<ReaderGroup>,
        is_contested: bool,
        cluster_state: &ClusterState,
        review: &Review<'_>,
    ) -> bool {
        let has_changed = wanted.as_ref() != self.group.as_ref().map(|(group, _)| group);
        if has_changed {
            if let Some(reader) = self.reader.take() {
                let _ = reader.stop_and_wait(None, None).await;
                review.coordinator.owner.flush().await;
            }
            self.role.state = RoleState::Off;
            self.group = wanted.map(|group| (group, review.now));
        }
        if let Some((ReaderGroup { others, assignment }, since)) =
            self.group.as_ref().filter(|_| self.role.state == RoleState::Off)
        {
            let is_agreed = others.iter().all(|it| {
                cluster_state.peer_reports.borrow().groups.get(it) == Some(&assignment.group)
            });
            let is_overdue = review.now - *since > LONGEST_DISAGREEMENT;
            // Not once all agree: by then the quickest is reading on, and that is not to be doubted.
            if has_changed || is_overdue {
                review.coordinator.owner.send(OwnerMessage::Resuming { broker }).await;
            }
            if is_agreed || is_overdue {
                self.role.state = RoleState::On;
            }
        }
        self.role.is_contested = is_contested;
        has_changed
    }

    pub async fn apply(
        &mut self,
        broker: &Arc<WatchedBroker>,
        sender: &ObservationSender,
        review: &Review<'_>,
    ) -> Outcome {
        if let (RoleState::On, Some((group, _)), None) =
            (self.role.state, &self.group, &self.reader)
        {
            tracing::info!(
                "broker {}: sharing its partitions among {}",
                broker.config.name,
                counted(group.assignment.group.len(), "member")
            );
            let readers = sources::of_log(
                broker,
                sender,
                &review.coordinator.database,
                Some(&group.assignment),
            );
            self.reader = Some(review.start(readers).await?);
        }
        Ok(())
    }
}
