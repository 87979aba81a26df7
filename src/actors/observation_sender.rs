//! The entrance to the pipeline. It applies backpressure to the sources, and gives each batch a
//! guard, so that no batch is lost unnoticed.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::supervisor::Address;
use crate::actors::batch::{Batch, BatchGuard, LossTracker, Origin};
use crate::actors::messages::OwnerMessage;
use crate::model::{Observation, Timestamp};

/// The most observations in flight between the sources and a commit. Beyond this, a source waits.
const CAPACITY: u32 = 16_384;

/// Sends the observations of one broker's sources into the pipeline.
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

    /// Sends an observation without backpressure, for an actor that sends few and must not wait.
    pub(super) async fn note(&self, observation: Option<Observation>) {
        if let Some(observation) = observation {
            self.pass_on(vec![observation], self.losses.guard()).await;
        }
    }

    async fn pass_on(&self, observations: Vec<Observation>, guard: BatchGuard) {
        let broker = self.broker;
        let origin = self.origin;
        self.owner.send(OwnerMessage::Seen(Batch { broker, origin, observations, guard })).await;
    }

    pub async fn send(&self, observations: Vec<Observation>) {
        if observations.is_empty() {
            return;
        }
        let weight = observations.iter().map(weight).sum::<usize>().min(CAPACITY as usize);
        let room = self.room.clone().acquire_many_owned(weight as u32).await.ok();
        let oldest = observations.iter().filter_map(passed_at).min();
        let guard = BatchGuard::for_source(&self.losses, room, oldest);
        self.pass_on(observations, guard).await;
    }
}

/// For a message that is reported only once, returns when it may have passed through the broker. If
/// its batch is lost, the gap must reach back to that time.
fn passed_at(observation: &Observation) -> Option<Timestamp> {
    match observation {
        Observation::Message(it) if it.source.sees_every_message() && !it.stage.is_removal() => {
            let sent = it.sent.estimate();
            Some(
                it.sent
                    .earliest
                    .filter(|_| !it.source.is_resumable())
                    .map_or(sent, |at| at.min(sent)),
            )
        }
        _ => None,
    }
}

/// The capacity that an observation takes: roughly its memory, in units of one message event.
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
    use crate::clock;
    use futures_util::FutureExt;

    use super::*;
    use crate::model::TimeDelta;
    use crate::model::testing::request;
    use crate::model::time_bounds::TimeBounds;

    #[tokio::test]
    async fn a_lost_batch_is_a_gap_from_when_its_copies_were_made() {
        let losses = Arc::<LossTracker>::default();
        let made_at = clock::now() - TimeDelta::seconds(9);
        let mut copy = request("m", 0);
        copy.sent = TimeBounds { earliest: Some(made_at), ..TimeBounds::seen_at(clock::now()) };
        // With no actor at the address, the batch is dropped with the wait for one.
        let sender = ObservationSender::new(0, losses.clone(), Address::default());
        assert!(sender.send(vec![Observation::Message(copy.into())]).now_or_never().is_none());
        assert_eq!(losses.take(), Some(made_at));
    }
}
