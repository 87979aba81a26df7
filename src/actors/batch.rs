//! A batch of observations on its way through the pipeline.
//!
//! Each batch carries a [`BatchGuard`] from its source to the commit of its changes. A guard that is
//! dropped before that, as when an actor crashes, becomes a gap. So no loss goes unrecorded.

use std::sync::{Arc, Mutex};

use tokio::sync::OwnedSemaphorePermit;

use crate::cluster::Receipt;
use crate::model::time::least;
use crate::model::{NodeIndex, Observation, Timestamp};
use crate::{clock, lock};

/// Notes work that was dropped on its way through the pipeline, as when an actor crashes.
#[derive(Debug, Default)]
pub struct LossTracker(Mutex<Option<Timestamp>>);

impl LossTracker {
    /// When the oldest piece of work that was lost since the last call began.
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

/// Travels with a piece of work. Dropping it frees the work's room, and counts as a loss unless it
/// was settled.
pub struct BatchGuard {
    _room: Option<OwnedSemaphorePermit>,
    _receipt: Option<Receipt>,
    began_at: Timestamp,
    losses: Option<Arc<LossTracker>>,
}

impl BatchGuard {
    /// The member that sent the work is answered when the ticket is done with.
    pub fn for_delivery(losses: &Arc<LossTracker>, receipt: Receipt) -> Self {
        let mut guard = losses.guard();
        guard._receipt = Some(receipt);
        guard
    }

    /// For a batch that takes up `room`, and whose oldest message may have passed at `oldest`.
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

/// What a batch was read from. In a cluster, only the reader of that may pass it on.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Node(NodeIndex),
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
