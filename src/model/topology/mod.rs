//! Where streams and their clients are, and where they belong.

mod groups;
mod node_names;
mod partitions;
mod placement;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

#[cfg(test)]
pub use self::groups::GroupTrends;
pub use self::groups::{GroupLag, PartitionLag};
pub use self::node_names::{Advertised, NodeNames};
pub use self::partitions::partition_name;
pub use self::placement::{Change, PlacementChecker};
use serde::{Deserialize, Serialize};

use super::{Name, words};

words! {
    Role { Producer, Consumer }
    /// What the rows of a layout are.
    LayoutKind { Streams, Partitions }
    /// What told us of leaders and replicas. The management API is asked only if the other fails.
    LayoutSource { StreamProtocol, Management, Kafka }
}

/// The nodes of one stream, known by a name or by an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound(deserialize = "Node: Ord + Deserialize<'de>"))]
pub struct Members<Node = Name> {
    /// `None` during an election.
    pub leader: Option<Node>,
    /// The replicas that are running and in sync, without the leader.
    pub replicas: BTreeSet<Node>,
    pub offline: BTreeSet<Node>,
}

impl<Node> Members<Node> {
    pub fn running(&self) -> impl Iterator<Item = &Node> {
        self.leader.iter().chain(&self.replicas)
    }
}

/// The producers or the consumers that one connection has on one stream.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Client {
    pub stream: Name,
    pub role: Role,
    pub name: Name,
    pub node: Name,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The running nodes, each with the address that it gives to clients if that is known.
    pub nodes: BTreeMap<Name, Option<Name>>,
    pub streams: BTreeMap<Name, Members>,
    pub clients: Vec<Client>,
    pub groups: Vec<GroupLag>,
    pub kind: LayoutKind,
    pub source: LayoutSource,
    /// Where clients belong. `None` for partitions, whose clients choose their nodes themselves.
    pub policy: Option<Policy>,
}

impl Layout {
    /// The running nodes, and those that are known only as an offline member of a stream.
    pub fn server_count(&self) -> usize {
        let offline = self.streams.values().flat_map(|members| &members.offline);
        BTreeSet::from_iter(self.nodes.keys().chain(offline)).len()
    }
}

/// Sorts the partitions of a topic by their numbers, so that 2 comes before 10.
pub fn natural_order(name: &str) -> (&str, Option<u64>) {
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
    (stem, name[stem.len()..].parse().ok())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub force_leader_for_producers: bool,
    pub force_replica_for_consumers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unplaceable {
    #[error("has no leader just now; try again when its election has ended")]
    NoLeader,
    #[error(
        "has no running replica, and force_replica_for_consumers is set; add or start a replica, or unset that"
    )]
    NoReplica,
}

impl Policy {
    /// The nodes on which a client belongs. Returns `Ok(None)` if any node will do.
    pub fn place<Node>(
        self,
        role: Role,
        members: &Members<Node>,
    ) -> Result<Option<Vec<&Node>>, Unplaceable> {
        let leader = || members.leader.as_ref().ok_or(Unplaceable::NoLeader);
        match role {
            Role::Producer => {
                leader().map(|leader| self.force_leader_for_producers.then(|| vec![leader]))
            }
            Role::Consumer if !members.replicas.is_empty() => {
                Ok(Some(members.replicas.iter().collect()))
            }
            Role::Consumer if self.force_replica_for_consumers => Err(Unplaceable::NoReplica),
            Role::Consumer => leader().map(|leader| Some(vec![leader])),
        }
    }
}
