//! A job's records in memory, of which a crash keeps only what was saved.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::adapter::outcome_of;
use super::world::{Incident, World};
use crate::lock;
use crate::model::Timestamp;
use crate::model::message::Message;
use crate::model::repair::{Ending, Item, JobState, Progress};
use crate::repair::Outcome;
use crate::repair::runner::JobContext;

pub struct Records {
    pub world: Arc<Mutex<World>>,
    pub items: Vec<Item>,
    pub progress: Progress,
    /// The numbers of the archived messages.
    pub archive: Vec<u64>,
    pub unsynced: Vec<u64>,
}

impl Records {
    pub fn store(&mut self, items: Vec<Item>, progress: Progress) {
        self.progress = progress;
        for item in items {
            let position = item.position as usize;
            self.items[position] = item;
        }
    }
}

#[async_trait]
impl JobContext for Records {
    fn now(&self) -> Timestamp {
        lock(&self.world).now
    }

    async fn wait_until(&mut self, time: Timestamp) {
        lock(&self.world).advance_to(time);
    }

    fn stop_request(&self) -> Option<Ending> {
        let is_cancelled = lock(&self.world).in_force == Some(Incident::Cancel);
        is_cancelled.then_some(Ending { state: JobState::Cancelled, message: None })
    }

    fn archive(&mut self, line: &[u8]) -> Outcome {
        let message: Message = serde_json::from_slice(line).unwrap();
        self.unsynced.push(message.body.unwrap().parse().unwrap());
        Ok(())
    }

    async fn save(&mut self, items: Vec<Item>, progress: Progress, _: bool) -> Outcome {
        let call = lock(&self.world).call_disk();
        outcome_of(call).await?;
        self.archive.append(&mut self.unsynced);
        self.store(items, progress);
        Ok(())
    }

    async fn remember_replayed(&mut self, _: Vec<u64>) -> Outcome {
        unreachable!("only an undo does this")
    }

    async fn check_peers(&mut self) -> Outcome {
        Ok(())
    }
}
