//! How the members of a cluster share the work, and why that cannot give a false verdict.
//!
//! A request and its reply may be read by different members. Both map to one shard by their reply
//! address, and each reader's [`Router`] sends them to that shard's owner.
//!
//! Members need not agree on who owns what. Ahead of its completeness claims, each reader sends a
//! [`RoutingReport`] of the messages that it routed elsewhere or lost. The owner does not take the
//! lack of such a message as proof.

mod debounce;
mod election;
mod offsets;
mod routed;
mod router;
mod routing_report;
mod shards;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use self::debounce::Debounce;
pub use self::election::{BrokerMetadata, MemberMetadata, NodeMetadata, elect_readers, node_key};
pub use self::offsets::MergedOffsets;
pub use self::routed::Routed;
pub use self::router::{Router, RoutingContext};
pub use self::routing_report::{RoutingGaps, RoutingReport};
pub use self::shards::{ShardKey, ShardTable, ranks};
use super::Name;

pub use crate::model::time_bounds::CLOCK_TOLERANCE;

/// One run of one agent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    pub name: Name,
    pub address: SocketAddr,
    /// Higher in each later run of the same agent.
    pub generation: u64,
}
