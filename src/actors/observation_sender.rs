//! The way into the pipeline: batches of observations, bounded in number and never lost unnoticed.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::shard_owner::OwnerMessage;
use super::supervisor::Address;
use crate::cluster::Receipt;
use crate::model::time::least;
use crate::model::{NodeIndex, Observation, Timestamp};
use crate::{clock, lock};

/// Observations between the sources and a commit. A source that finds no room waits.
const CAPACITY: u32 = 16_384;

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

/// Where the sources of one broker put what they see.
#[derive(Clone)]
pub struct ObservationSender {
    broker: usize,
    origin: Origin,
    room: Arc<Semaphore>,
    losses: Arc<LossTracker>,
    owner: Address<OwnerMessage>,
}

impl ObservationSender {
    pub(super) fn new(
        broker: usize,
        losses: Arc<LossTracker>,
        owner: Address<OwnerMessage>,
    ) -> Self {
        Self {
            broker,
            origin: Origin::Agent,
            room: Arc::new(Semaphore::new(CAPACITY as usize)),
            losses,
            owner,
        }
    }

    pub(super) fn from(&self, origin: Origin) -> Self {
        Self { origin, ..self.clone() }
    }

    /// For an actor that must not wait for room, and has little to say.
    pub(super) async fn note(&self, observation: Option<Observation>) {
        if let Some(observation) = observation {
            self.pass_on(vec![observation], self.losses.guard()).await;
        }
    }

    async fn pass_on(&self, observations: Vec<Observation>, guard: BatchGuard) {
        let (broker, origin) = (self.broker, self.origin);
        self.owner.send(OwnerMessage::Seen(Batch { broker, origin, observations, guard })).await;
    }

    pub async fn send(&self, observations: Vec<Observation>) {
        if observations.is_empty() {
            return;
        }
        let weight = observations.iter().map(weight).sum::<usize>().min(CAPACITY as usize);
        let room = self.room.clone().acquire_many_owned(weight as u32).await.ok();
        let mut guard = self.losses.guard();
        guard._room = room;
        guard.began_at =
            observations.iter().filter_map(passed_at).fold(guard.began_at, Timestamp::min);
        self.pass_on(observations, guard).await;
    }
}

/// When a message that shows only once may have passed. If it is lost, the gap must reach back to then.
fn passed_at(observation: &Observation) -> Option<Timestamp> {
    match observation {
        Observation::Message(it) if it.presence.is_tapped() => {
            let sent = it.sent.estimate();
            Some(it.sent.earliest.filter(|_| !it.sent.is_from_log).map_or(sent, |at| at.min(sent)))
        }
        _ => None,
    }
}

/// The room that an observation takes: roughly its memory, in messages.
fn weight(observation: &Observation) -> usize {
    match observation {
        Observation::Counters(snapshot) => 1 + snapshot.addresses.len() / 2,
        // A log loses nothing by waiting, so a few of its batches at a time are enough.
        Observation::Checkpoint(_) => CAPACITY as usize / 8,
        Observation::ConsumerPresence { attended, .. } => 1 + attended.len() / 8,
        _ => 1,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::model::TimeDelta;
    use crate::model::testing::request;
    use crate::model::time_bounds::TimeBounds;

    #[tokio::test]
    async fn a_lost_batch_is_a_gap_from_when_its_copies_were_made() {
        let losses = Arc::<LossTracker>::default();
        let (made_at, mut copy) = (clock::now() - TimeDelta::seconds(9), request("m", 0));
        copy.sent = TimeBounds { earliest: Some(made_at), ..TimeBounds::seen_at(clock::now()) };
        // With no actor at the address, the batch is dropped with the wait for one.
        let sender = ObservationSender::new(0, losses.clone(), Address::default());
        assert!(sender.send(vec![Observation::Message(copy.into())]).now_or_never().is_none());
        assert_eq!(losses.take(), Some(made_at));
    }
}
