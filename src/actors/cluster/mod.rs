//! The actors that run only in a cluster of agents.

pub mod coordinator;
pub mod coverage_refresher;
pub mod handoff;
pub mod membership;
pub mod node_identifier;
pub mod state;
