//! Passes a broker's log into the pipeline, from where the last run or the other readers left off.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::actors::cluster::state::ClusterState;
use crate::actors::polling::Poller;
use crate::actors::{ObservationSender, Outcome, WatchedBroker};
use crate::brokers::{Cursor, Log};
use crate::clock;
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::route::RouteRules;
use crate::model::{Observation, Timestamp};
use crate::store::{Database, Reader};

/// A reader stays within this many batches of the slowest reader, so that requests stay close to
/// their replies.
const LEAD: usize = 4;
const LONGEST_WAIT_FOR_OTHERS: Duration = Duration::from_secs(1);
const BUSY_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct LogReader {
    pub broker: Arc<WatchedBroker>,
    pub sender: ObservationSender,
    pub log: Arc<dyn Log>,
    pub database: Database,
    pub assignment: Option<PartitionAssignment>,
}

pub struct State {
    cursor: Box<dyn Cursor>,
    rules: watch::Receiver<Arc<RouteRules>>,
    /// The checkpoint clocks of the last `LEAD` batches, newest first.
    clocks: VecDeque<Timestamp>,
}

impl Poller for LogReader {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        // After a crash of this actor, what it sent last may not have been committed yet.
        let sent = self.broker.checkpoint.borrow().clone();
        let mut positions = match sent {
            Some(sent) => sent.positions.clone(),
            None => {
                let database = self.database.clone();
                let name = self.broker.config.name.clone();
                tokio::task::spawn_blocking(move || Reader::open(&database)?.positions(&name))
                    .await??
            }
        };
        for position in &mut positions {
            position.clamp_to(clock::now());
        }
        Ok(State {
            rules: self.broker.config.routes.subscribe(),
            cursor: self.log.open(positions, self.assignment.clone()),
            clocks: VecDeque::new(),
        })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        let (mut observations, checkpoint) = state.cursor.advance().await;
        observations.push(Observation::Checkpoint(Box::new(checkpoint.clone())));
        if state.rules.has_changed()? {
            state.rules.mark_unchanged();
            state.cursor = self.log.open(checkpoint.positions.clone(), self.assignment.clone());
        }
        if let Some(cluster_state) = &self.broker.cluster_state {
            wait_for_owners(cluster_state).await;
            self.sender.send(observations).await;
            self.keep_in_step(checkpoint.clock, state).await;
        } else {
            self.sender.send(observations).await;
            self.broker.checkpoint.send_replace(Some(Arc::new(checkpoint)));
        }
        Ok(())
    }
}

impl LogReader {
    /// Waits briefly for the slowest reader to catch up, then gives the cursor the merged offsets.
    async fn keep_in_step(&self, clock: Timestamp, state: &mut State) {
        state.clocks.push_front(clock);
        state.clocks.truncate(LEAD);
        let behind = state.clocks.iter().copied().min();
        let mut checkpoints = self.broker.checkpoint.subscribe();
        let caught_up = checkpoints.wait_for(|merged| merged.as_ref().map(|it| it.clock) >= behind);
        let _ =
            tokio::time::timeout(LONGEST_WAIT_FOR_OTHERS, async { caught_up.await.is_ok() }).await;
        let merged = checkpoints.borrow().clone();
        if let Some(merged) = merged {
            state.cursor.adopt(&merged.positions);
        }
    }
}

/// Waits until every other owner has a link that is not busy. A log loses nothing by waiting, and
/// an owner that stays busy or unlinked soon loses its shards.
async fn wait_for_owners(cluster_state: &ClusterState) {
    let cluster = &cluster_state.cluster;
    loop {
        let table = cluster_state.assignment().table.clone();
        let mut others = table.members.iter().filter(|member| **member != cluster.own);
        if others.all(|member| cluster.link(member).is_some_and(|link| !link.is_busy())) {
            return;
        }
        tokio::time::sleep(BUSY_PAUSE).await;
    }
}
