//! What a reader tells an owner of the messages that did not go to it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::shards::{ShardKey, ShardSet};
use crate::model::{Interval, NodeIndex, Reason, Timestamp};

const MAX_REMEMBERED: usize = 32;

/// Goes ahead of a reader's claims of completeness. It repeats all that still matters, so an owner
/// needs no earlier one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoutingReport {
    /// Messages of these shards that were sent up to these times may have gone to another member.
    pub elsewhere: Vec<(Arc<ShardSet>, Timestamp)>,
    /// The same for every shard.
    pub lost_through: Timestamp,
    /// The reader forwards no message at all.
    pub keeps_all: bool,
    /// The broker's nodes during `period`. A proof needs the word of each.
    pub nodes: Vec<NodeIndex>,
    pub period: Interval,
}

/// The sum of what the readers have said.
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
    pub fn add(&mut self, routing_report: &RoutingReport) {
        self.lost_through = self.lost_through.max(routing_report.lost_through);
        for (shards, through) in &routing_report.elsewhere {
            if routing_report.keeps_all {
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

    /// Every message of a shard that was sent after this has come here.
    pub fn held_after(&self, key: ShardKey) -> Timestamp {
        let periods = self.elsewhere.iter().filter(|(shards, _)| shards.contains(key));
        periods.fold(self.lost_through, |latest, (_, through)| latest.max(*through))
    }

    /// Why a message of a shard that was sent from `since` on may not have come here.
    pub fn since(&self, key: ShardKey, since: Timestamp) -> Option<Reason> {
        let reason =
            if self.kept_through > since { Reason::NotForwarded } else { Reason::ShardMoved };
        (self.held_after(key) > since).then_some(reason)
    }
}
