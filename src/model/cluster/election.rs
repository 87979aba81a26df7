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
        self.brokers.iter().find(|listing| *listing.broker == *broker)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerMetadata {
    pub broker: Name,
    /// A digest of its declared routes.
    pub routes: u64,
    /// Those that it has reached at some time.
    pub nodes: Vec<NodeMetadata>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeMetadata {
    /// Its place in that member's `urls`.
    pub index: NodeIndex,
    pub key: NodeIndex,
    pub is_reachable: bool,
    pub is_read: bool,
}

/// The number under which every member knows a node, whatever URL it has for it. None is a place in `urls`.
pub fn node_key(identity: &str) -> NodeIndex {
    hash(0, identity.as_bytes()) as NodeIndex | 1 << 31
}

/// Each node's reader, by key. A change of reader is a gap, so one that reaches its node keeps it.
pub fn elect_readers(members: &[(&Member, &BrokerMetadata)]) -> BTreeMap<NodeIndex, Member> {
    let mut best = BTreeMap::<NodeIndex, (_, &Member)>::new();
    for ((member, listing), rank) in members.iter().zip(ranks(members.iter().map(|it| it.0))) {
        for &NodeMetadata { key, is_reachable, .. } in &listing.nodes {
            // A primary and its backup share a key.
            let is_read = listing.nodes.iter().any(|node| node.key == key && node.is_read);
            let claim = ((is_reachable, is_read, score(rank, key.into())), *member);
            let node_status = best.entry(key).or_insert(claim);
            *node_status = claim.max(*node_status);
        }
    }
    best.into_iter().map(|(key, (_, member))| (key, member.clone())).collect()
}
