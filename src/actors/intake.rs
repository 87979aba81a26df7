//! The way into the pipeline: batches of observations, bounded in number and never lost unnoticed.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::supervisor::Address;
use crate::model::time::least;
use crate::model::{Micros, Observation};
use crate::{clock, lock};

/// Observations between the sources and a commit. A source that finds no room waits.
const CAPACITY: u32 = 16_384;

/// Notes work that was dropped on its way through the pipeline, as when an actor crashes.
#[derive(Debug, Default)]
pub struct Losses(Mutex<Option<Micros>>);

impl Losses {
    /// When the oldest piece of work that was lost since the last call began.
    pub fn take(&self) -> Option<Micros> {
        lock(&self.0).take()
    }

    pub fn ticket(self: &Arc<Self>) -> Ticket {
        Ticket { _room: None, issued_at: clock::now(), losses: Some(self.clone()) }
    }
}

/// Travels with a piece of work. Dropping it frees the work's room, and counts as a loss unless it
/// was settled.
#[derive(Debug)]
pub struct Ticket {
    _room: Option<OwnedSemaphorePermit>,
    issued_at: Micros,
    losses: Option<Arc<Losses>>,
}

impl Ticket {
    pub fn settle(mut self) {
        self.losses = None;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(losses) = &self.losses {
            let mut since = lock(&losses.0);
            *since = least(*since, Some(self.issued_at));
        }
    }
}

#[derive(Debug)]
pub struct Batch {
    /// The broker's position in the configuration.
    pub broker: usize,
    pub observations: Vec<Observation>,
    pub ticket: Ticket,
}

/// Where the sources of one broker put what they see.
#[derive(Clone)]
pub struct Intake {
    broker: usize,
    room: Arc<Semaphore>,
    losses: Arc<Losses>,
    owner: Address<Batch>,
}

impl Intake {
    pub(super) fn new(broker: usize, losses: Arc<Losses>, owner: Address<Batch>) -> Self {
        Self { broker, room: Arc::new(Semaphore::new(CAPACITY as usize)), losses, owner }
    }

    pub async fn send(&self, observations: Vec<Observation>) {
        if observations.is_empty() {
            return;
        }
        let weight = observations.iter().map(weight).sum::<usize>().min(CAPACITY as usize);
        let room = self.room.clone().acquire_many_owned(weight as u32).await.ok();
        let mut ticket = self.losses.ticket();
        ticket._room = room;
        self.owner.send(Batch { broker: self.broker, observations, ticket }).await;
    }
}

/// The room that an observation takes: roughly its memory, in messages.
fn weight(observation: &Observation) -> usize {
    match observation {
        Observation::Counters(survey) => 1 + survey.addresses.len() / 2,
        // A log loses nothing by waiting, so a few of its batches at a time are enough.
        Observation::Checkpoint(_) => CAPACITY as usize / 8,
        Observation::Attendance { attended, .. } => 1 + attended.len() / 8,
        _ => 1,
    }
}
