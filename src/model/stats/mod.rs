//! Queue counters, and the coverage, rates and findings that follow from them.

pub mod backlog;
pub mod coverage;
pub mod findings;
pub mod histogram;
pub mod non_requests;
pub mod queue_snapshot;
mod redelivery;
#[cfg(test)]
mod simulation;
pub mod trends;
