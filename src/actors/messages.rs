//! The messages that actors take, so that no actor needs to import another.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::{broadcast, oneshot};

use super::batch::{Batch, BatchGuard};
use super::supervisor::Address;
use crate::cluster::Delivery;
use crate::model::capture::tap::TapChange;
use crate::model::cluster::Routed;
use crate::model::correlate::tracker::ShardState;
use crate::model::{Change, FlowId, Name};
use crate::store::{self, Transition};

/// Each commit's new flows and new states.
pub type LiveFeed = broadcast::Sender<Arc<[Transition]>>;

#[derive(Clone, Default)]
pub struct Stages {
    pub owner: Address<OwnerMessage>,
    pub coordinator: Address<CoordinatorMessage>,
    pub correlator: Address<CorrelatorMessage>,
    pub writer: Address<WriterMessage>,
}

pub enum OwnerMessage {
    Seen(Batch),
    Delivered(Box<Delivery>),
    /// This agent is about to resume a log from the offsets that all readers have reached so far.
    Resuming {
        broker: usize,
    },
    /// Drops the reports of members that are gone, and of nodes that nobody reads.
    PrunePeerReports {
        broker: usize,
    },
    /// Answered once every earlier message has been passed on.
    Flush(oneshot::Sender<()>),
}

impl Address<OwnerMessage> {
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.send(OwnerMessage::Flush(done)).await;
        let _ = flushed.await;
    }
}

pub enum CorrelatorMessage {
    Observe {
        broker: usize,
        inputs: Vec<Routed>,
        guard: BatchGuard,
    },
    Tick,
    ImportShards {
        broker: usize,
        shard_state: ShardState,
        done: oneshot::Sender<()>,
    },
    /// A handoff has ended. `returned` holds the shards if the other member did not import them.
    HandoffEnded {
        broker: usize,
        rows: Vec<(FlowId, u64)>,
        returned: Option<ShardState>,
    },
    /// Hands off the shards of other members now, and is answered once no handoff is under way.
    HandOff(oneshot::Sender<()>),
}

pub enum WriterMessage {
    Changes {
        broker: usize,
        changes: Vec<Change>,
        guard: BatchGuard,
    },
    Restore(oneshot::Sender<store::Result<store::Resumption>>),
    /// In a cluster: for each broker, each route's coverage over all members.
    ClusterCoverage(Vec<HashMap<Name, f64>>),
    Commit,
    Housekeeping,
}

pub enum CoordinatorMessage {
    Tick,
    /// Answered once the view has been reviewed.
    Review(oneshot::Sender<()>),
    /// Answered once this member reads nothing and owns no shard that another member could own.
    Leave(oneshot::Sender<()>),
}

pub struct TapRequest {
    pub change: TapChange,
    /// Answered with the version of the schedule that has the change.
    pub applied: oneshot::Sender<u64>,
}

impl Address<TapRequest> {
    /// Returns `None` if the scheduler crashed before it answered.
    pub async fn apply(&self, change: TapChange) -> Option<u64> {
        let (applied, version) = oneshot::channel();
        self.send(TapRequest { change, applied }).await;
        version.await.ok()
    }
}
