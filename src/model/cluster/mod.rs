//! How the members of a cluster share the work, and why that cannot give a false verdict.
//!
//! Members need not agree on who owns what. Each reader says, with every claim of completeness,
//! which messages it sent elsewhere or lost, and no silence on those counts as proof.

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
use super::{Name, TimeDelta};

/// Members whose clocks differ by more than this do not work together.
pub const CLOCK_TOLERANCE: TimeDelta = TimeDelta::millis(500);

/// One run of one agent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Member {
    pub name: Name,
    pub address: SocketAddr,
    /// Higher in each later run.
    pub generation: u64,
}
