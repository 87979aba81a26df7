//! Starts and stops this member's reading of its share of a log's partitions.
//!
//! When the group of readers changes, partitions move between members. So each member stops
//! reading, sends the others its offsets and the new group, and resumes once all of them have sent
//! the same group. No record is then read twice or skipped. If the members have not agreed after
//! `LONGEST_DISAGREEMENT`, each resumes anyway.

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

/// Members whose views differ for longer than this resume reading, and may then read some records
/// twice.
const LONGEST_DISAGREEMENT: TimeDelta = TimeDelta::seconds(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReaderGroup {
    others: Vec<Member>,
    assignment: PartitionAssignment,
}

#[derive(Default)]
pub struct PartitionCoordinator {
    pub role: ReaderRole,
    /// The group that this member wants to read with, and since when.
    group: Option<(ReaderGroup, Timestamp)>,
    reader: Option<ActorRef<Restart>>,
}

impl PartitionCoordinator {
    /// Returns the members that share the log: the node's reader and the members linked with it.
    /// Returns `None` if this member is not one of them, or may not read now.
    pub fn group(
        candidates: &[(&PeerView, &BrokerMetadata)],
        readers: &BTreeMap<NodeIndex, Reader>,
        review: &Review,
    ) -> Option<ReaderGroup> {
        let own = &review.coordinator.cluster.own;
        let eligible = candidates.iter().filter(|(peer_view, broker_metadata)| {
            peer_view.is_connected
                && !peer_view.metadata.is_leaving
                && broker_metadata.nodes.iter().any(|node| node.is_reachable)
        });
        let members: Vec<&Member> = eligible.map(|(peer_view, _)| &peer_view.member).collect();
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

    /// Stops reading if the group has changed, and turns the role on once the members agree.
    /// Returns whether the others must be told of a new group.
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
            // Mark earlier offsets as possibly misrouted when the group changes or agreement times
            // out. Do not do it on agreement: the fastest peer has resumed by then, and its new
            // records would be marked too.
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
