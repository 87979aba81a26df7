//! Runs each broker's tracker: feeds it observations and time, and passes on what changes.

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
    /// When it, or its predecessor, was last at work.
    pub last_tick: Arc<Mutex<Option<Timestamp>>>,
    /// The time that the clock has skipped since this last ran: an instant, if it went back.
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

    /// The supervisor waits for `pre_start`, and may have to restart the writer that this waits for.
    async fn post_start(&self, myself: ActorRef<CorrelatorMessage>, state: &mut State) -> Outcome {
        // Asked of the writer, so that the answer includes what our predecessor sent it.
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
            step.iter().for_each(|step| saved.bring_back_to(step.through));
            let settings =
                broker.config.tracker_settings(broker.profile, broker.cluster_state.is_some());
            let mut tracker = Tracker::new(settings, saved);
            let gap = step.map(|step| Gap::everywhere(GapCause::ClockStepped, step));
            gap.into_iter().for_each(|gap| tracker.handle(Observation::Gap(gap)));
            tracker
        });
        state.trackers = trackers.collect();
        state.next_row = next_row;
        state.handoffs = self.brokers.iter().map(|_| Schedule::default()).collect();
        // In a cluster the others may have read on, so the steward decides whether there is a gap.
        let is_alone = self.brokers.iter().all(|broker| broker.cluster_state.is_none());
        let last_tick = lock(&self.last_tick).replace(now);
        if let Some(last_tick) = last_tick {
            // A step leaves nothing unstored, and what it skipped is a gap already.
            let last_tick = if step.is_some() { now } else { last_tick };
            // The sources carry on, and may vouch for replies that died with the old state.
            state
                .trackers
                .iter_mut()
                .for_each(|tracker| tracker.mark_unobserved_before(now, last_tick));
        } else if let Some(since) = alive_at.filter(|since| is_alone && *since <= now) {
            state.add_gap(GapCause::AgentStopped, since - UNSTORED_TIME);
        }
        Ok(myself.cast(CorrelatorMessage::Tick)?)
    }

    async fn handle(
        &self,
        myself: ActorRef<CorrelatorMessage>,
        work: CorrelatorMessage,
        state: &mut State,
    ) -> Outcome {
        if let Some(since) = self.losses.take() {
            self.metrics.count_dropped("pipeline", "lost_batches", 1);
            state.add_gap(GapCause::ObservationsShed, since);
            state.trackers.iter_mut().for_each(Tracker::report_again);
        }
        for (tracker, rules) in state.trackers.iter_mut().zip(&mut state.rules) {
            if rules.has_changed()? {
                tracker.set_rules(RouteRules::clone(&rules.borrow_and_update()), clock::now());
            }
        }
        match work {
            CorrelatorMessage::Observe { broker, inputs, guard } => {
                for input in inputs {
                    state.trackers[broker].handle_routed(input);
                }
                self.report(broker, guard, state).await;
                // Tokio would let a backlog run for over a hundred batches, with pings left waiting.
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
        self.trackers.iter_mut().for_each(|tracker| tracker.handle(Observation::Gap(gap.clone())));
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
