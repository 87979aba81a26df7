//! Finds one node's dead-letter queues, and links each new dead letter to its flow.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::actors::polling::Poller;
use crate::actors::sources::source::Source;
use crate::actors::{NodeView, Outcome};
use crate::brokers::BrokerError;
use crate::clock;
use crate::model::capture::unread_dead_letters::UnreadDeadLetters;
use crate::model::repair::MessageSummary;
use crate::model::stats::queue_snapshot::QueueStats;
use crate::model::{Name, Observation, QueueSnapshot, TimeDelta, Timestamp};

const SETTINGS_PER_ROUND: usize = 2;
/// New dead letters are at the end of a queue, so each read scans the whole queue. The pause after
/// a read is this many times as long as the read.
const PAUSE_FACTOR: u32 = 20;
/// Replaces `PAUSE_FACTOR` when a read had to leave dead letters for the next read.
const BACKLOG_PAUSE_FACTOR: u32 = 2;
/// A dead letter gives up to two observations.
const MAX_OBSERVATIONS_AT_ONCE: usize = 40_000;
/// Reading a queue of this length takes less than a round, so no verdict needs to wait for it.
const QUICKLY_READ: u64 = 1_000;
/// A longer queue is read only when a user asks for it.
const DEEPEST_WATCHED: u64 = 200_000;

#[derive(Clone)]
pub struct DlqWatcher(pub Source);

pub struct State {
    views: watch::Receiver<Option<Arc<NodeView>>>,
    /// Requests that were sent earlier are linked only if they have a flow already.
    started_at: Timestamp,
    queues: HashMap<Name, WatchedQueue>,
    unread: UnreadDeadLetters,
}

#[derive(Clone, Copy)]
struct WatchedQueue {
    added: u64,
    newest_id: i64,
    next_read: Instant,
    /// The time of the last snapshot whose dead letters have all been read.
    read_through: Timestamp,
}

impl Poller for DlqWatcher {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        Ok(State {
            views: self.0.view().subscribe(),
            started_at: clock::now(),
            queues: HashMap::default(),
            unread: UnreadDeadLetters::default(),
        })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        state.views.changed().await?;
        let view = state.views.borrow_and_update().clone();
        if let Some(view) = view {
            // The other sources report the same errors, and the next round starts afresh.
            let _ = self.browse(&view.snapshot, state).await;
        }
        Ok(())
    }
}

impl DlqWatcher {
    async fn browse(&self, snapshot: &QueueSnapshot, state: &mut State) -> Result<(), BrokerError> {
        let discovery = &self.0.node.dlq_discovery;
        self.0.sender.send(discovery.take_observations()).await;
        discovery.learn(snapshot, SETTINGS_PER_ROUND).await?;

        let known = std::mem::take(&mut state.queues);
        let watch_list = self.0.broker.watch_list.borrow().clone();
        let last_snapshot = state.unread.add_snapshot(snapshot, &watch_list.routes);
        for (address, queue) in snapshot.queues().filter(|(_, queue)| queue.kind.is_dlq()) {
            let added = queue.counters.added;
            let began = Instant::now();
            // What a queue holds when the agent starts matters only to flows that are open.
            let is_old =
                clock::now() - state.started_at < self.0.interval().saturating_mul(2).into();
            let fresh = WatchedQueue {
                added: if is_old && !watch_list.has_unanswered { added } else { 0 },
                newest_id: 0,
                next_read: began,
                read_through: last_snapshot,
            };
            let mut watched = known.get(&queue.name).copied().unwrap_or(fresh);

            let mut is_behind = watched.added != added
                && !queue.is_unsafe_to_browse
                && discovery.may_watch(address).await;
            if is_behind && queue.counters.depth > DEEPEST_WATCHED {
                self.0.sender.send(Vec::from_iter(state.unread.give_up(snapshot))).await;
                watched.added = added;
                is_behind = false;
            } else if is_behind && watched.next_read <= began {
                if queue.counters.depth > QUICKLY_READ {
                    self.0
                        .sender
                        .send(Vec::from_iter(state.unread.take_update(snapshot.node)))
                        .await;
                }
                let linked = self.link(queue, &mut watched, state.started_at).await;
                is_behind = watched.added != added;
                let pause = match linked {
                    Ok(took) => took * if is_behind { BACKLOG_PAUSE_FACTOR } else { PAUSE_FACTOR },
                    // Retry slowly, since each refusal adds a line to the broker's log.
                    Err(_) => TimeDelta::minutes(1).as_duration(),
                };
                watched.next_read = Instant::now() + pause;
            }
            if !is_behind {
                watched.read_through = snapshot.answered_at;
            }
            state.queues.insert(queue.name.clone(), watched);
        }

        let read_through = state.queues.values().map(|watched| watched.read_through).min();
        state.unread.note_read(read_through.unwrap_or(snapshot.answered_at));
        self.0.sender.send(Vec::from_iter(state.unread.take_update(snapshot.node))).await;
        Ok(())
    }

    /// Scans a queue, and sends the observations of its new dead letters. Returns how long the scan
    /// took.
    async fn link(
        &self,
        queue: &QueueStats,
        watched: &mut WatchedQueue,
        started_at: Timestamp,
    ) -> Result<Duration, BrokerError> {
        let began = Instant::now();
        let rules = self.0.broker.config.routes.get();
        let after = watched.newest_id;
        let mut observations = Vec::new();
        let mut newest_id = after;

        let mut visit = |dead_letter: MessageSummary| {
            newest_id = newest_id.max(dead_letter.id);
            if let Some(request) = dead_letter
                .request
                .as_ref()
                .filter(|request| dead_letter.id > after && rules.may_trace(&request.address))
            {
                observations.extend(
                    dead_letter
                        .removal(queue.name.clone(), request.sent.latest)
                        .map(Observation::from),
                );
                // Report the request too, as it may have failed too fast to be sampled. An expired
                // request is left out, because it no longer shows its deadline.
                if dead_letter.sent_at >= Some(started_at) && dead_letter.expired_at.is_none() {
                    observations.push(Observation::Message(request.clone()));
                }
            }
            if observations.len() < MAX_OBSERVATIONS_AT_ONCE {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        self.0.node.queue_reader.summaries(&queue.name, &mut visit).await?;

        watched.newest_id = newest_id;
        if observations.len() < MAX_OBSERVATIONS_AT_ONCE {
            watched.added = queue.counters.added;
        }
        let took = began.elapsed();
        self.0.sender.send(observations).await;
        Ok(took)
    }
}
