//! Full capture: what a tap should copy, and how far its copies can be trusted to be complete.

mod abandoned;
mod plan;
mod reconciler;
mod schedule;
mod shortfall;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub use self::abandoned::{AbandonedTaps, UnreadTap};
pub use self::plan::{TapPlan, TapPlanner, TapSpec};
pub use self::reconciler::{CopyCounts, NodeRound, TapReconciler};
pub use self::schedule::{TapChange, TapSchedule};
use serde::{Deserialize, Serialize};

use crate::model::Name;
use crate::model::glob::Glob;
use crate::model::ids::is_generated_name;

/// What one node's tap copies now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InstalledTap {
    pub patterns: Vec<Glob>,
    pub addresses: BTreeSet<Name>,
    /// Queues with generated names are copied.
    pub temporary: bool,
    /// Addresses whose messages the broker may send elsewhere, neither copied nor counted.
    pub bypassed: Vec<Glob>,
}

impl InstalledTap {
    fn covers(&self, address: &str) -> bool {
        self.addresses.contains(address) || matches_any(&self.patterns, address)
    }

    fn covers_temporary(&self, address: &str) -> bool {
        self.temporary && is_generated_name(address)
    }
}

pub fn matches_any(patterns: &[Glob], address: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(address))
}
