//! What members say of their brokers, and the choice of one reader for each node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Member;
use super::shards::ranks;
use crate::model::ids::{hash, score};
use crate::model::{Name, NodeIndex};

/// Gossiped as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberMetadata {
    pub forwards: bool,
    pub is_leaving: bool,
    pub brokers: Vec<BrokerMetadata>,
}

impl MemberMetadata {
    pub fn broker(&self, broker: &str) -> Option<&BrokerMetadata> {
        self.brokers.iter().find(|metadata| *metadata.broker == *broker)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerMetadata {
    pub broker: Name,
    /// A digest of the routes that the member declares for the broker.
    pub routes: u64,
    /// The nodes that the member has reached at some time.
    pub nodes: Vec<NodeMetadata>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeMetadata {
    /// The node's position in this member's `urls`.
    pub index: NodeIndex,
    pub key: NodeIndex,
    pub is_reachable: bool,
    pub is_read: bool,
}

/// The number under which every member knows a node, whatever URL it has for the node. The top bit
/// is set, so a key never equals a position in `urls`.
pub fn node_key(identity: &str) -> NodeIndex {
    hash(0, identity.as_bytes()) as NodeIndex | 1 << 31
}

/// Chooses each node's reader, by node key. A change of reader causes a gap, so a reader keeps its
/// node for as long as it can reach the node.
pub fn elect_readers(members: &[(&Member, &BrokerMetadata)]) -> BTreeMap<NodeIndex, Member> {
    let mut best = BTreeMap::<NodeIndex, (_, &Member)>::new();
    for ((member, metadata), rank) in members.iter().zip(ranks(members.iter().map(|it| it.0))) {
        for &NodeMetadata { key, is_reachable, .. } in &metadata.nodes {
            // A primary and its backup share a key.
            let is_read = metadata.nodes.iter().any(|node| node.key == key && node.is_read);
            let claim = ((is_reachable, is_read, score(rank, key.into())), *member);
            let best_claim = best.entry(key).or_insert(claim);
            *best_claim = claim.max(*best_claim);
        }
    }
    best.into_iter().map(|(key, (_, member))| (key, member.clone())).collect()
}
