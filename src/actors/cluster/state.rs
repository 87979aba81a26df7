//! One broker's place in a cluster, as its actors and the API see it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use tokio::sync::{RwLock, watch};

use crate::cluster::Cluster;
use crate::model::capture::sampler::WatchList;
use crate::model::cluster::{Member, ShardTable};
use crate::model::{Name, NodeIndex, TimeDelta, Timestamp};
use crate::{clock, lock};

/// After standing still this long, a member may have been taken for dead, and replaced as a reader.
const LONGEST_STALL: TimeDelta = TimeDelta::seconds(4);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RoleState {
    #[default]
    Off,
    On,
    /// Reading has stopped, and what was read is still passed on.
    Ending,
}

/// This member's duty towards one node, or towards its part of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReaderRole {
    pub state: RoleState,
    pub key: NodeIndex,
    /// Another member could take it over.
    pub is_contested: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reader {
    pub member: Member,
    /// The places in its `urls` at which it has begun to read the node.
    pub indexes: Vec<NodeIndex>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roles {
    /// One for each of our `urls`.
    pub node_roles: Vec<ReaderRole>,
    pub log: ReaderRole,
    /// By key, for every node that any member has reached.
    pub readers: BTreeMap<NodeIndex, Reader>,
    /// Those that declare other routes than we do.
    pub route_mismatch: Vec<Member>,
    /// Those that have another log under the same name.
    pub cluster_id_mismatch: Vec<Member>,
}

#[derive(Debug)]
pub struct Assignment {
    pub table: Arc<ShardTable>,
    pub roles: Roles,
}

impl Assignment {
    /// The readers that we are linked with, or are.
    pub fn connected_readers(&self) -> impl Iterator<Item = (NodeIndex, &Reader)> {
        let readers = self.roles.readers.iter().map(|(key, reader)| (*key, reader));
        readers.filter(|(_, reader)| self.table.members.contains(&reader.member))
    }

    /// The one member that directs the taps of all nodes, since their copies are audited together.
    pub fn tap_leader(&self) -> Option<&Member> {
        self.connected_readers().next().map(|(_, reader)| &reader.member)
    }

    pub fn nodes(&self) -> BTreeSet<NodeIndex> {
        self.roles.readers.keys().copied().collect()
    }
}

/// What a listed node has said of itself.
#[derive(Clone, Copy, Debug)]
pub struct NodeIdentity {
    pub key: NodeIndex,
    pub lost_at: Option<Timestamp>,
}

/// What has been learnt from the broker and from the other members.
#[derive(Debug, Default)]
pub struct PeerState {
    /// By place in our `urls`.
    pub identities: BTreeMap<NodeIndex, NodeIdentity>,
    /// By key, when any member last read a node's counters.
    pub snapshot_times: HashMap<NodeIndex, Timestamp>,
    pub watch_lists: HashMap<Member, Arc<WatchList>>,
    pub has_new_watch_list: bool,
    /// The readers with which each member is ready to share the log.
    pub groups: HashMap<Member, Vec<u64>>,
}

pub struct ClusterState {
    pub cluster: Arc<Cluster>,
    pub assignment: watch::Sender<Arc<Assignment>>,
    /// What this member's own flows need watched.
    pub own_watch_list: watch::Sender<Arc<WatchList>>,
    pub peer_state: Mutex<PeerState>,
    /// Each route's coverage over the whole cluster, where it is known.
    pub coverage: Mutex<HashMap<Name, f64>>,
    /// Each handover that is under way holds it for reading.
    pub handoffs: Arc<RwLock<()>>,
    /// When the share was last found to hold.
    pub reviewed_at: Mutex<Timestamp>,
}

impl ClusterState {
    pub fn new(cluster: Arc<Cluster>, node_count: usize) -> Self {
        let table = ShardTable::new(cluster.config.shards as usize, &[(cluster.own.clone(), true)]);
        let roles =
            Roles { node_roles: vec![ReaderRole::default(); node_count], ..Roles::default() };
        let assignment = watch::Sender::new(Arc::new(Assignment { table: Arc::new(table), roles }));
        let (own_watch_list, peer_state, coverage, handoffs) = Default::default();
        Self {
            cluster,
            assignment,
            own_watch_list,
            peer_state,
            coverage,
            handoffs,
            reviewed_at: clock::now().into(),
        }
    }

    pub fn assignment(&self) -> Arc<Assignment> {
        self.assignment.borrow().clone()
    }

    pub fn has_stalled(&self, now: Timestamp) -> bool {
        now - *lock(&self.reviewed_at) > LONGEST_STALL
    }

    /// The member that directs the taps, if that is another.
    pub fn remote_tap_leader(&self) -> Option<Member> {
        self.assignment()
            .tap_leader()
            .filter(|tap_leader| **tap_leader != self.cluster.own)
            .cloned()
    }
}
