//! The coordinator's work for one broker: its shard table, its readers, and the state that members
//! exchange (watch lists, taps and log offsets).
//!
//! Each review has three steps, whose order matters:
//!
//! - Plan: elect the readers, and stop the sources that this member may no longer run.
//! - Publish the new [`Assignment`].
//! - Apply: start the new sources. The `ShardOwner` drops batches from a source that the published
//!   assignment does not allow, so no source may start earlier.
//!
//! Members that have different logs under one broker name are left out of each other's assignments,
//! so that their offsets never mix.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::node_reader::NodeReader;
use super::partitions::PartitionCoordinator;
use super::{PeerView, Review};
use crate::actors::cluster::state::{Assignment, ClusterState, Reader, RoleState, Roles};
use crate::actors::messages::OwnerMessage;
use crate::actors::{ObservationSender, Outcome, WatchedBroker};
use crate::cluster::{Dispatch, Link, PeerMessage};
use crate::model::capture::tap::TapSchedule;
use crate::model::capture::watch_list::WatchList;
use crate::model::cluster::{BrokerMetadata, Member, NodeMetadata, ShardTable, elect_readers};
use crate::model::{Gap, GapCause, Interval, NodeIndex, Observation, TimeDelta, Timestamp};

/// A node whose connection is back within this time keeps its reader.
const RECONNECTING_TIME: TimeDelta = TimeDelta::seconds(3);

pub struct BrokerCoordinator {
    pub index: usize,
    pub broker: Arc<WatchedBroker>,
    pub cluster_state: Arc<ClusterState>,
    pub sender: ObservationSender,
    node_roles: Vec<NodeReader>,
    log: PartitionCoordinator,
    /// The input of the current shard table: each connected member, and whether it can own shards.
    owners: Vec<(Member, bool)>,
    /// The links over which the current watch list, taps and offsets have been sent.
    informed: HashMap<Member, Arc<Link>>,
    sent_watch_list: Arc<WatchList>,
    /// The lists from which the broker's watch list was last merged.
    merged_watch_lists: Vec<Arc<WatchList>>,
    sent_taps: Timestamp,
    /// While no member has reached any node: the time from the start of that to its last report.
    unreached: Option<Interval>,
}

impl BrokerCoordinator {
    pub fn new(
        index: usize,
        broker: &Arc<WatchedBroker>,
        sender: &ObservationSender,
    ) -> Option<Self> {
        Some(Self {
            index,
            broker: broker.clone(),
            cluster_state: broker.cluster_state.clone()?,
            sender: sender.clone(),
            node_roles: broker
                .adapter
                .nodes()
                .into_iter()
                .map(|node| NodeReader::new(broker, node, sender))
                .collect(),
            log: PartitionCoordinator::default(),
            owners: Vec::new(),
            informed: HashMap::default(),
            sent_watch_list: Arc::default(),
            merged_watch_lists: Vec::new(),
            sent_taps: Timestamp::MIN,
            unreached: None,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.node_roles
            .iter()
            .map(|it| it.role)
            .chain([self.log.role])
            .all(|it| it.state == RoleState::Off)
    }

    pub fn broker_metadata(&self, now: Timestamp) -> BrokerMetadata {
        let nodes = self.cluster_state.known_identities().into_iter().map(|(index, identity)| {
            let role = self.node_roles[index as usize].role;
            NodeMetadata {
                index,
                key: identity.key,
                is_reachable: identity.lost_at.is_none_or(|at| now - at < RECONNECTING_TIME),
                is_read: role.state != RoleState::Off && role.key == identity.key,
            }
        });
        let config = &self.broker.config;
        BrokerMetadata {
            broker: config.name.clone(),
            routes: config.routes.get().digest(),
            nodes: nodes.collect(),
        }
    }

    pub async fn review(&mut self, review: &Review<'_>) -> Outcome {
        let last = self.cluster_state.assignment();
        let own = &review.coordinator.cluster.own;
        let (candidates, cluster_id_mismatch) = self.peer_brokers(review);
        let readers = readers(&candidates);
        let table = self.table(&candidates, review).unwrap_or_else(|| last.table.clone());

        let contested = |key| {
            candidates.iter().any(|(peer_view, it)| {
                peer_view.member != *own && it.nodes.iter().any(|node| node.key == key)
            })
        };
        let own_metadata =
            candidates.iter().find(|(peer_view, _)| peer_view.member == *own).map(|it| it.1);
        let own_nodes = own_metadata.map_or(&[][..], |broker_metadata| &broker_metadata.nodes);
        for (index, node_reader) in (0..).zip(&mut self.node_roles) {
            let key = own_nodes.iter().find(|node| node.index == index).map(|node| node.key);
            let is_ours = |key: &NodeIndex| readers.get(key).is_some_and(|it| it.member == *own);
            let wanted = key.filter(|key| is_ours(key) && !review.is_leaving);
            node_reader.plan(wanted, key.is_some_and(contested), review).await;
        }

        let group = self
            .broker
            .profile
            .is_resumable()
            .then(|| PartitionCoordinator::group(&candidates, &readers, review));
        let is_log_contested = own_nodes.iter().any(|node| contested(node.key));
        let has_new_group = self
            .log
            .plan(self.index, group.flatten(), is_log_contested, &self.cluster_state, review)
            .await;

        let route_mismatch = candidates
            .iter()
            .filter(|(_, it)| Some(it.routes) != own_metadata.map(|own| own.routes));
        let roles = Roles {
            node_roles: self.node_roles.iter().map(|it| it.role).collect(),
            log: self.log.role,
            route_mismatch: route_mismatch.map(|(peer_view, _)| peer_view.member.clone()).collect(),
            cluster_id_mismatch,
            readers,
        };
        if roles != last.roles || !Arc::ptr_eq(&table, &last.table) {
            self.cluster_state.assignment.send_replace(Arc::new(Assignment { table, roles }));
        }
        self.cluster_state.reviewed_at.send_replace(review.now);

        // Start sources only after the assignment is published. Otherwise the `ShardOwner` would
        // drop their first batches, as coming from a member that is not the reader.
        for node_reader in &mut self.node_roles {
            node_reader.apply(&self.cluster_state, review).await?;
        }
        self.log.apply(&self.broker, &self.sender, review).await?;

        self.exchange_state(has_new_group);
        self.merge_watch_lists();
        if self.has_outdated_reports() {
            review
                .coordinator
                .owner
                .send(OwnerMessage::PrunePeerReports { broker: self.index })
                .await;
        }
        self.report_unreached(review.now).await;
        Ok(())
    }

    /// Returns the members that have this broker, each with its metadata for the broker, and
    /// separately the members that have a different log under the same name.
    fn peer_brokers<'a>(
        &self,
        review: &'a Review,
    ) -> (Vec<(&'a PeerView, &'a BrokerMetadata)>, Vec<Member>) {
        let config = &self.broker.config;
        let own = &review.coordinator.cluster.own;
        let candidates = review
            .peer_views
            .iter()
            .filter_map(|peer_view| Some((peer_view, peer_view.metadata.broker(&config.name)?)));
        let mut candidates: Vec<_> = candidates.collect();

        // Offsets of two different logs that were given one name must not mix.
        let log_of = |broker_metadata: &BrokerMetadata| {
            broker_metadata
                .nodes
                .first()
                .map(|it| it.key)
                .filter(|_| self.broker.profile.is_resumable())
        };
        let ours = candidates
            .iter()
            .find(|(peer_view, _)| peer_view.member == *own)
            .and_then(|it| log_of(it.1));
        let cluster_id_mismatch = candidates.extract_if(.., |(_, it)| {
            ours.zip(log_of(it)).is_some_and(|(ours, theirs)| ours != theirs)
        });
        let cluster_id_mismatch =
            cluster_id_mismatch.map(|(peer_view, _)| peer_view.member.clone()).collect();
        (candidates, cluster_id_mismatch)
    }

    /// Returns a new shard table, or `None` if the owners have not changed.
    fn table(
        &mut self,
        candidates: &[(&PeerView, &BrokerMetadata)],
        review: &Review,
    ) -> Option<Arc<ShardTable>> {
        let cluster = &review.coordinator.cluster;
        let connected = candidates
            .iter()
            .map(|(peer_view, _)| peer_view)
            .filter(|peer_view| peer_view.is_connected);
        let can_own = |peer_view: &PeerView| {
            cluster.config.forwarding
                && peer_view.metadata.forwards
                && !peer_view.metadata.is_leaving
        };
        let mut owners: Vec<_> =
            connected.map(|peer_view| (peer_view.member.clone(), can_own(peer_view))).collect();
        if owners.iter().all(|(_, can_own)| !can_own) {
            for (member, can_own) in &mut owners {
                *can_own = *member == cluster.own;
            }
        }
        (owners != self.owners).then(|| {
            self.owners = owners;
            Arc::new(ShardTable::new(cluster.config.shards as usize, &self.owners))
        })
    }

    /// Sends the watch list, taps and offsets to each linked member: all three over a new link, and
    /// otherwise only what has changed.
    fn exchange_state(&mut self, has_new_group: bool) {
        let Self { broker, cluster_state, .. } = self;
        let assignment = cluster_state.assignment();
        let watch_list = cluster_state.own_watch_list.borrow().clone();
        let TapSchedule { specs, changed_at, .. } = broker.tap_schedule.borrow().clone();
        let has_new_watch_list = !Arc::ptr_eq(
            &std::mem::replace(&mut self.sent_watch_list, watch_list.clone()),
            &watch_list,
        );
        let has_new_taps = std::mem::replace(&mut self.sent_taps, changed_at) != changed_at;

        let mut informed = std::mem::take(&mut self.informed);
        for link in
            assignment.table.members.iter().filter_map(|member| cluster_state.cluster.link(member))
        {
            let is_new =
                informed.remove(&link.peer).is_none_or(|known| !Arc::ptr_eq(&known, &link));
            let messages = [
                (is_new || has_new_watch_list).then(|| PeerMessage::WatchList(watch_list.clone())),
                (is_new || has_new_taps)
                    .then(|| PeerMessage::Taps { specs: specs.clone(), changed_at }),
                broker.checkpoint.borrow().as_ref().filter(|_| is_new || has_new_group).map(
                    |checkpoint| PeerMessage::Offsets {
                        positions: checkpoint.positions.clone(),
                        group: self.log.ranks(),
                    },
                ),
            ];
            for message in messages.into_iter().flatten() {
                link.tell(&Dispatch { broker: broker.config.name.clone(), message });
            }
            self.informed.insert(link.peer.clone(), link);
        }
    }

    /// Merges all members' watch lists, so that this member's sources watch what any flow needs.
    fn merge_watch_lists(&mut self) {
        let mut lists: Vec<_> =
            self.cluster_state.peer_reports.borrow().watch_lists.values().cloned().collect();
        lists.push(self.sent_watch_list.clone());
        if lists.iter().map(Arc::as_ptr).eq(self.merged_watch_lists.iter().map(Arc::as_ptr)) {
            return;
        }
        let merged = WatchList::of_all(&Vec::from_iter(lists.iter().map(Arc::as_ref)));
        if merged != **self.broker.watch_list.borrow() {
            self.broker.watch_list.send_replace(Arc::new(merged));
        }
        self.merged_watch_lists = lists;
    }

    fn has_outdated_reports(&self) -> bool {
        let readers = self.cluster_state.assignment().nodes();
        let reports = self.cluster_state.peer_reports.borrow();
        let mut members = reports.watch_lists.keys().chain(reports.groups.keys());
        members.any(|member| !self.cluster_state.is_current(member))
            || reports.snapshot_times.keys().any(|key| !readers.contains(key))
    }

    /// Reports a gap while no member has reached any node. Once a node has been reached, it has a
    /// reader, which reports its outages.
    async fn report_unreached(&mut self, now: Timestamp) {
        let is_unreached = self.cluster_state.assignment().roles.readers.is_empty();
        self.unreached = is_unreached.then(|| self.unreached.unwrap_or(Interval::instant(now)));
        if let Some(period) =
            self.unreached.as_mut().filter(|it| now - it.through > RECONNECTING_TIME)
        {
            period.widen(now);
            self.sender
                .note(Some(Observation::Gap(Gap::everywhere(GapCause::BrokerUnreachable, *period))))
                .await;
        }
    }
}

fn readers(candidates: &[(&PeerView, &BrokerMetadata)]) -> BTreeMap<NodeIndex, Reader> {
    let staying = candidates.iter().filter(|(peer_view, _)| !peer_view.metadata.is_leaving);
    let candidates: Vec<_> =
        staying.map(|(peer_view, broker_metadata)| (&peer_view.member, *broker_metadata)).collect();
    let elected = elect_readers(&candidates).into_iter().map(|(key, member)| {
        let nodes = candidates
            .iter()
            .filter(|(it, _)| **it == member)
            .flat_map(|(_, broker_metadata)| &broker_metadata.nodes);
        let indexes =
            nodes.filter(|node| node.key == key && node.is_read).map(|node| node.index).collect();
        (key, Reader { member, indexes })
    });
    elected.collect()
}
