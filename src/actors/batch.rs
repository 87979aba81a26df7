//! A batch of observations on its way through the pipeline.
//!
//! Each batch carries a [`BatchGuard`] from its source to the commit of its changes. A guard that
//! is dropped before that, as when an actor crashes, becomes a gap. So no loss goes unrecorded.

use std::sync::{Arc, Mutex};

use tokio::sync::OwnedSemaphorePermit;

use crate::cluster::Receipt;
use crate::model::time::least;
use crate::model::{NodeIndex, Observation, Timestamp};
use crate::{clock, lock};

/// Records batches that were dropped on their way through the pipeline, as when an actor crashes.
#[derive(Debug, Default)]
pub struct LossTracker(Mutex<Option<Timestamp>>);

impl LossTracker {
    /// Returns the earliest start time of the batches that were lost since the last call.
    pub fn take(&self) -> Option<Timestamp> {
        lock(&self.0).take()
    }

    pub fn guard(self: &Arc<Self>) -> BatchGuard {
        BatchGuard {
            _room: None,
            _receipt: None,
            began_at: clock::now(),
            losses: Some(self.clone()),
        }
    }
}

/// Travels with a batch. Dropping the guard frees the batch's share of the pipeline's capacity, and
/// records a loss unless [`Self::settle`] was called.
pub struct BatchGuard {
    _room: Option<OwnedSemaphorePermit>,
    _receipt: Option<Receipt>,
    began_at: Timestamp,
    losses: Option<Arc<LossTracker>>,
}

impl BatchGuard {
    /// A guard for a batch from another member. Dropping the guard acknowledges the batch.
    pub fn for_delivery(losses: &Arc<LossTracker>, receipt: Receipt) -> Self {
        let mut guard = losses.guard();
        guard._receipt = Some(receipt);
        guard
    }

    /// A guard for a batch that holds the capacity `room`, and whose oldest message may have passed
    /// through the broker at `oldest`.
    pub fn for_source(
        losses: &Arc<LossTracker>,
        room: Option<OwnedSemaphorePermit>,
        oldest: Option<Timestamp>,
    ) -> Self {
        let mut guard = losses.guard();
        guard._room = room;
        guard.began_at = oldest.map_or(guard.began_at, |oldest| oldest.min(guard.began_at));
        guard
    }

    pub fn settle(mut self) {
        self.losses = None;
    }
}

impl Drop for BatchGuard {
    fn drop(&mut self) {
        if let Some(losses) = &self.losses {
            let mut since = lock(&losses.0);
            *since = least(*since, Some(self.began_at));
        }
    }
}

/// Where a batch was read. In a cluster, only the current reader of that node or log may pass the
/// batch on.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Node(NodeIndex),
    /// The packets of a node. Only its own host has them, so no other member can take over.
    Wire(NodeIndex),
    Log,
    Agent,
}

pub struct Batch {
    /// The broker's position in the configuration.
    pub broker: usize,
    pub origin: Origin,
    pub observations: Vec<Observation>,
    pub guard: BatchGuard,
}
