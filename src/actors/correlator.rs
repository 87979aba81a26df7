//! Runs each broker's [`Tracker`]: feeds it observations and time, and sends its changes to the
//! `StoreWriter`.
//!
//! The trackers live in memory, so this actor must keep a crash or a lost batch from turning into a
//! false verdict:
//!
//! - At each start it restores the trackers through the writer, so that they include every change
//!   that its previous instance sent.
//! - After a crash, a restart of the agent or a step of the clock, it tells the trackers which time
//!   was not observed.
//! - A batch's guard goes on to the writer with the batch's changes. If a guard is dropped on the
//!   way, the trackers get a gap and report their state again.
//!
//! In a cluster it also hands off the flows of shards that other members own: see [`handoff`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::{oneshot, watch};

use super::cluster::handoff::{self, Schedule};
use super::supervisor::Address;
use super::{Outcome, WatchedBroker};
use crate::actors::batch::{BatchGuard, LossTracker};
use crate::actors::messages::{CorrelatorMessage, WriterMessage};
use crate::export::metrics::Metrics;
use crate::model::correlate::tracker::UNSTORED_TIME;
use crate::model::route::RouteRules;
use crate::model::{Gap, GapCause, Interval, Observation, Timestamp, Tracker};
use crate::store::Resumption;
use crate::{clock, lock};

const TICK: Duration = Duration::from_millis(100);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Correlator {
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub address: Address<CorrelatorMessage>,
    pub writer: Address<WriterMessage>,
    pub losses: Arc<LossTracker>,
    pub metrics: Arc<Metrics>,
    /// When this actor, or its instance before a restart, last ticked.
    pub last_tick: Arc<Mutex<Option<Timestamp>>>,
    /// The time that the clock has skipped since this actor last ran: an instant, if the clock went
    /// back.
    pub clock_step: Arc<Mutex<Option<Interval>>>,
}

pub struct State {
    trackers: Vec<Tracker>,
    rules: Vec<watch::Receiver<Arc<RouteRules>>>,
    handoffs: Vec<Schedule>,
    handoffs_under_way: usize,
    /// Answered once no handoff is under way.
    handoff_waiter: Option<oneshot::Sender<()>>,
    next_row: u64,
}

impl Actor for Correlator {
    type Msg = CorrelatorMessage;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<CorrelatorMessage>, (): ()) -> Outcome<State> {
        let rules = self.brokers.iter().map(|broker| broker.config.routes.subscribe()).collect();
        Ok(State {
            trackers: Vec::new(),
            rules,
            handoffs: Vec::new(),
            handoffs_under_way: 0,
            handoff_waiter: None,
            next_row: 0,
        })
    }

    /// Restores the trackers. This cannot be done in `pre_start`: the supervisor waits for that,
    /// and may first have to restart the writer, whose answer is needed here.
    async fn post_start(&self, myself: ActorRef<CorrelatorMessage>, state: &mut State) -> Outcome {
        // Ask the writer, so that the answer includes what this actor sent before its restart.
        let (reply, answer) = oneshot::channel();
        let asked = async {
            self.writer.send(WriterMessage::Restore(reply)).await;
            answer.await
        };
        let Resumption { trackers: saved, next_row, alive_at } =
            tokio::time::timeout(RESTORE_TIMEOUT, asked).await???;

        let now = clock::now();
        let went_back = alive_at.is_some_and(|at| at > now).then_some(Interval::instant(now));
        let step = lock(&self.clock_step).take().or(went_back);
        let trackers = self.brokers.iter().zip(saved).map(|(broker, mut saved)| {
            if let Some(step) = step {
                saved.clamp_to(step.through);
            }
            let settings =
                broker.config.tracker_settings(broker.profile, broker.cluster_state.is_some());
            let mut tracker = Tracker::new(settings, saved);
            if let Some(step) = step {
                tracker.handle(Observation::Gap(Gap::everywhere(GapCause::ClockStepped, step)));
            }
            tracker
        });
        state.trackers = trackers.collect();
        state.next_row = next_row;
        state.handoffs = self.brokers.iter().map(|_| Schedule::default()).collect();

        // In a cluster other members may have kept reading, so the coordinator decides whether
        // there is a gap.
        let is_alone = self.brokers.iter().all(|broker| broker.cluster_state.is_none());
        let last_tick = lock(&self.last_tick).replace(now);
        if let Some(last_tick) = last_tick {
            // A clock step leaves nothing unstored, and the skipped time is already a gap.
            let last_tick = if step.is_some() { now } else { last_tick };
            // The sources kept running, and their completeness claims may cover replies that were
            // lost with the old state.
            for tracker in &mut state.trackers {
                tracker.mark_unobserved_before(now, last_tick);
            }
        } else if let Some(since) = alive_at.filter(|since| is_alone && *since <= now) {
            state.add_gap(GapCause::AgentStopped, since - UNSTORED_TIME);
        }
        Ok(myself.cast(CorrelatorMessage::Tick)?)
    }

    async fn handle(
        &self,
        myself: ActorRef<CorrelatorMessage>,
        message: CorrelatorMessage,
        state: &mut State,
    ) -> Outcome {
        if let Some(since) = self.losses.take() {
            self.metrics.count_dropped("pipeline", "lost_batches", 1);
            state.add_gap(GapCause::ObservationsShed, since);
            for tracker in &mut state.trackers {
                tracker.report_again();
            }
        }
        for (tracker, rules) in state.trackers.iter_mut().zip(&mut state.rules) {
            if rules.has_changed()? {
                tracker.set_rules(RouteRules::clone(&rules.borrow_and_update()), clock::now());
            }
        }

        match message {
            CorrelatorMessage::Observe { broker, inputs, guard } => {
                for input in inputs {
                    state.trackers[broker].handle_routed(input);
                }
                self.report(broker, guard, state).await;
                // Without a yield, tokio would run over a hundred batches of a backlog in a row,
                // and delay the links' pings.
                tokio::task::yield_now().await;
            }
            CorrelatorMessage::Tick => {
                for broker in 0..self.brokers.len() {
                    self.report(broker, self.losses.guard(), state).await;
                    if self.brokers[broker]
                        .cluster_state
                        .as_ref()
                        .is_some_and(|it| state.handoffs[broker].is_due(it, clock::now()))
                    {
                        self.hand_off(broker, state);
                    }
                    self.publish(broker, &mut state.trackers[broker]);
                }
                *lock(&self.last_tick) = Some(clock::now());
                myself.send_after(TICK, || CorrelatorMessage::Tick);
            }
            CorrelatorMessage::ImportShards { broker, shard_state, done } => {
                state.trackers[broker].import_shards(shard_state, clock::now());
                self.report(broker, self.losses.guard(), state).await;
                let _ = done.send(());
            }
            CorrelatorMessage::HandoffEnded { broker, rows, returned } => {
                // The handoff may have been begun before a restart of this actor.
                state.handoffs_under_way = state.handoffs_under_way.saturating_sub(1);
                state.trackers[broker].drop_rows(rows);
                state.trackers[broker].import_shards(returned.unwrap_or_default(), clock::now());
                self.report(broker, self.losses.guard(), state).await;
            }
            CorrelatorMessage::HandOff(done) => {
                for broker in 0..self.brokers.len() {
                    self.report(broker, self.losses.guard(), state).await;
                    self.hand_off(broker, state);
                }
                state.handoff_waiter = Some(done);
            }
        }

        if let Some(done) = state.handoff_waiter.take_if(|_| state.handoffs_under_way == 0) {
            let _ = done.send(());
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<CorrelatorMessage>, state: &mut State) -> Outcome {
        for broker in 0..self.brokers.len() {
            state.trackers[broker].close();
            self.report(broker, self.losses.guard(), state).await;
        }
        Ok(())
    }
}

impl State {
    fn add_gap(&mut self, cause: GapCause, since: Timestamp) {
        let gap = Gap::everywhere(cause, Interval::new(since, clock::now()));
        for tracker in &mut self.trackers {
            tracker.handle(Observation::Gap(gap.clone()));
        }
    }
}

impl Correlator {
    async fn report(&self, broker: usize, guard: BatchGuard, state: &mut State) {
        let changes = state.trackers[broker].poll(clock::now(), &mut state.next_row);
        if changes.is_empty() {
            guard.settle();
        } else {
            self.writer.send(WriterMessage::Changes { broker, changes, guard }).await;
        }
    }

    fn hand_off(&self, index: usize, state: &mut State) {
        let WatchedBroker { config, cluster_state, .. } = &*self.brokers[index];
        if let Some(cluster_state) = cluster_state {
            state.handoffs_under_way += handoff::begin(
                (index, &config.name),
                &mut state.trackers[index],
                cluster_state,
                &self.address,
            );
        }
    }

    fn publish(&self, broker: usize, tracker: &mut Tracker) {
        let WatchedBroker { cluster_state, watch_list, .. } = &*self.brokers[broker];
        let published = cluster_state
            .as_ref()
            .map_or(watch_list, |cluster_state| &cluster_state.own_watch_list);
        if let Some(watch_list) =
            tracker.take_watch_list().filter(|watch_list| *watch_list != **published.borrow())
        {
            published.send_replace(Arc::new(watch_list));
        }
        for (bound, count) in tracker.take_overflows() {
            self.metrics.count_overflow(bound, count);
        }
    }
}
