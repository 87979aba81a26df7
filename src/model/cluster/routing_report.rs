//! What a reader tells an owner about the messages that were not routed to that owner.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::shards::{ShardKey, ShardSet};
use crate::model::{Interval, NodeIndex, Reason, Timestamp};

const MAX_REMEMBERED: usize = 32;

/// Sent ahead of a reader's completeness claims. Each report repeats all that still matters, so an
/// owner needs no earlier report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoutingReport {
    /// Messages of these shards that were sent up to these times may have gone to another member.
    pub elsewhere: Vec<(Arc<ShardSet>, Timestamp)>,
    /// Messages of any shard that were sent up to this time may have been lost or routed elsewhere.
    pub lost_through: Timestamp,
    /// The reader forwards no message at all.
    pub keeps_all: bool,
    /// The broker's nodes during `period`. A proof needs a claim from each node.
    pub nodes: Vec<NodeIndex>,
    pub period: Interval,
}

/// The union of the routing reports that an owner has received.
#[derive(Debug)]
pub struct RoutingGaps {
    elsewhere: Vec<(Arc<ShardSet>, Timestamp)>,
    lost_through: Timestamp,
    kept_through: Timestamp,
}

impl Default for RoutingGaps {
    fn default() -> Self {
        Self { elsewhere: Vec::new(), lost_through: Timestamp::MIN, kept_through: Timestamp::MIN }
    }
}

impl RoutingGaps {
    pub fn add(&mut self, report: &RoutingReport) {
        self.lost_through = self.lost_through.max(report.lost_through);
        for (shards, through) in &report.elsewhere {
            if report.keeps_all {
                self.kept_through = self.kept_through.max(*through);
            }
            match self.elsewhere.iter_mut().find(|(known, _)| known == shards) {
                Some((_, known)) => *known = (*known).max(*through),
                None => self.elsewhere.push((shards.clone(), *through)),
            }
            if self.elsewhere.len() > MAX_REMEMBERED {
                self.elsewhere.sort_by_key(|(_, through)| *through);
                self.lost_through = self.lost_through.max(self.elsewhere.remove(0).1);
            }
        }
    }

    /// The send time after which every message of the shard has been routed to this member.
    pub fn held_after(&self, key: ShardKey) -> Timestamp {
        let periods = self.elsewhere.iter().filter(|(shards, _)| shards.contains(key));
        periods.fold(self.lost_through, |latest, (_, through)| latest.max(*through))
    }

    /// Why a message of the shard that was sent after `since` may not have reached this member.
    /// Returns `None` if all did.
    pub fn since(&self, key: ShardKey, since: Timestamp) -> Option<Reason> {
        let reason =
            if self.kept_through > since { Reason::NotForwarded } else { Reason::ShardMoved };
        (self.held_after(key) > since).then_some(reason)
    }
}
