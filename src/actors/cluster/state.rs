//! One broker's cluster state, as published for its actors and the API.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::watch;

use crate::clock;
use crate::cluster::Cluster;
use crate::model::capture::watch_list::WatchList;
use crate::model::cluster::{Member, ShardTable};
use crate::model::{NodeIndex, TimeDelta, Timestamp};

/// After a stall this long, a member may have been declared dead and replaced as a reader.
const LONGEST_STALL: TimeDelta = TimeDelta::seconds(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RoleState {
    #[default]
    Off,
    On,
    /// Reading has stopped, and what was read is still passed on.
    Ending,
}

/// Whether this member reads one node, or its share of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReaderRole {
    pub state: RoleState,
    pub key: NodeIndex,
    /// Another member could take over the reading.
    pub is_contested: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reader {
    pub member: Member,
    /// The positions in that member's `urls` through which it has begun to read the node.
    pub indexes: Vec<NodeIndex>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// One role for each of this member's `urls`.
    pub node_roles: Vec<ReaderRole>,
    pub log: ReaderRole,
    /// The reader of every node that any member has reached, by node key.
    pub readers: BTreeMap<NodeIndex, Reader>,
    /// The members that declare different routes than this member.
    pub route_mismatch: Vec<Member>,
    /// The members that have a different log under the same broker name.
    pub cluster_id_mismatch: Vec<Member>,
}

#[derive(Debug)]
pub struct Assignment {
    pub table: Arc<ShardTable>,
    pub roles: Roles,
}

impl Assignment {
    /// The readers that are this member or are linked with it.
    pub fn connected_readers(&self) -> impl Iterator<Item = (NodeIndex, &Reader)> {
        let readers = self.roles.readers.iter().map(|(key, reader)| (*key, reader));
        readers.filter(|(_, reader)| self.table.members.contains(&reader.member))
    }

    /// The one member that controls the taps of all nodes, since their copies are reconciled with
    /// the counters together.
    pub fn tap_leader(&self) -> Option<&Member> {
        self.connected_readers().next().map(|(_, reader)| &reader.member)
    }

    pub fn nodes(&self) -> BTreeSet<NodeIndex> {
        self.roles.readers.keys().copied().collect()
    }
}

/// The identity that a node in `urls` has reported, and since when the node has been unreachable.
#[derive(Clone, Copy, Debug)]
pub struct NodeIdentity {
    pub key: NodeIndex,
    pub lost_at: Option<Timestamp>,
}

/// What the readers, this member among them, have last reported.
#[derive(Debug, Default)]
pub struct PeerReports {
    /// When any member last read each node's counters, by node key.
    pub snapshot_times: HashMap<NodeIndex, Timestamp>,
    pub watch_lists: HashMap<Member, Arc<WatchList>>,
    /// The group of readers with which each member is ready to share the log.
    pub groups: HashMap<Member, Vec<u64>>,
}

pub struct ClusterState {
    pub cluster: Arc<Cluster>,
    /// From the `ClusterCoordinator`.
    pub assignment: watch::Sender<Arc<Assignment>>,
    /// From the `ClusterCoordinator`: when it last confirmed the assignment.
    pub reviewed_at: watch::Sender<Timestamp>,
    /// From the `Correlator`: what this member's own flows need watched.
    pub own_watch_list: watch::Sender<Arc<WatchList>>,
    /// From the `ShardOwner`.
    pub peer_reports: watch::Sender<PeerReports>,
    /// From the `NodeIdentifier` of each of our `urls`.
    pub identities: Vec<watch::Sender<Option<NodeIdentity>>>,
}

impl ClusterState {
    pub fn new(cluster: Arc<Cluster>, node_count: usize) -> Self {
        let table = ShardTable::new(cluster.config.shards as usize, &[(cluster.own.clone(), true)]);
        let roles =
            Roles { node_roles: vec![ReaderRole::default(); node_count], ..Roles::default() };
        Self {
            cluster,
            assignment: watch::Sender::new(Arc::new(Assignment { table: Arc::new(table), roles })),
            reviewed_at: watch::Sender::new(clock::now()),
            own_watch_list: watch::Sender::default(),
            peer_reports: watch::Sender::default(),
            identities: (0..node_count).map(|_| watch::Sender::default()).collect(),
        }
    }

    /// The nodes that have been reached, by their position in our `urls`.
    pub fn known_identities(&self) -> BTreeMap<NodeIndex, NodeIdentity> {
        let indexed = (0..).zip(&self.identities);
        indexed.filter_map(|(index, identity)| Some((index, (*identity.borrow())?))).collect()
    }

    /// Whether a member owns shards or is linked with this one, so that its reports still count.
    pub fn is_current(&self, member: &Member) -> bool {
        self.assignment().table.members.contains(member)
            || self.cluster.links().iter().any(|link| link.peer == *member)
    }

    pub fn assignment(&self) -> Arc<Assignment> {
        self.assignment.borrow().clone()
    }

    pub fn has_stalled(&self, now: Timestamp) -> bool {
        now - *self.reviewed_at.borrow() > LONGEST_STALL
    }

    /// Returns the tap leader, or `None` if there is none or it is this member.
    pub fn remote_tap_leader(&self) -> Option<Member> {
        self.assignment()
            .tap_leader()
            .filter(|tap_leader| **tap_leader != self.cluster.own)
            .cloned()
    }
}
