//! The correlator's part in a cluster: handing open flows to the new owners of their shards.
//!
//! Flows that the new owner does not confirm in time are returned to the correlator, which imports
//! them again.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::state::ClusterState;
use crate::actors::messages::CorrelatorMessage;
use crate::actors::supervisor::Address;
use crate::cluster::Rpc;
use crate::model::cluster::ShardTable;
use crate::model::correlate::tracker::{PendingHandoff, ShardState};
use crate::model::{Name, TimeDelta, Timestamp, Tracker};

pub const HANDOFF_TIMEOUT: Duration = Duration::from_secs(4);
/// Readers adopt a new shard table at different times. Until all have, messages still reach the old
/// owner.
const CONVERGENCE_TIME: TimeDelta = TimeDelta::seconds(10);
/// The time between searches for flows of other members' shards: within `CONVERGENCE_TIME` of a
/// change of the table, and otherwise.
const PERIODS: (TimeDelta, TimeDelta) = (TimeDelta::millis(200), TimeDelta::seconds(2));

#[derive(Serialize, Deserialize)]
pub struct ImportShards {
    pub broker: Name,
    pub shard_state: ShardState,
}

impl Rpc for ImportShards {
    const NAME: &str = "import shards";
    /// Whether the member imported the shards.
    type Answer = bool;
}

/// Decides when to search one broker's flows for those that other members own.
#[derive(Default)]
pub struct Schedule {
    table: Option<Arc<ShardTable>>,
    changed_at: Timestamp,
    due_at: Timestamp,
}

impl Schedule {
    pub fn is_due(&mut self, cluster_state: &ClusterState, now: Timestamp) -> bool {
        let table = cluster_state.assignment().table.clone();
        if self.table.replace(table.clone()).is_none_or(|last| !Arc::ptr_eq(&last, &table)) {
            self.changed_at = now;
            self.due_at = now;
        }
        let is_due = now >= self.due_at && table.members.len() > 1;
        if is_due {
            self.due_at =
                now + if now - self.changed_at < CONVERGENCE_TIME { PERIODS.0 } else { PERIODS.1 };
        }
        is_due
    }
}

/// Starts a handoff to each linked owner, and returns how many were started. Each outcome comes
/// back as [`CorrelatorMessage::HandoffEnded`].
pub fn begin(
    (index, name): (usize, &Name),
    tracker: &mut Tracker,
    cluster_state: &ClusterState,
    correlator: &Address<CorrelatorMessage>,
) -> usize {
    let table = cluster_state.assignment().table.clone();
    let links: Vec<_> =
        table.members.iter().map(|member| cluster_state.cluster.link(member)).collect();
    let handoffs = tracker.export_shards(|key| {
        Some(table.owner(key)).filter(|new_owner| links[*new_owner].is_some())
    });
    let mut begun = 0;
    for (new_owner, PendingHandoff { shard_state, rows }) in handoffs {
        let Some(link) = links[new_owner].clone() else { continue };
        let rpc = ImportShards { broker: name.clone(), shard_state };
        let correlator = correlator.clone();
        begun += 1;
        tokio::spawn(async move {
            let is_taken = link.ask(&rpc, HANDOFF_TIMEOUT).await == Ok(true);
            let returned = (!is_taken).then_some(rpc.shard_state);
            correlator
                .send(CorrelatorMessage::HandoffEnded { broker: index, rows, returned })
                .await;
        });
    }
    begun
}
