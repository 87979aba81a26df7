//! Runs each broker's tracker: feeds it observations and time, and passes on what changes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::{oneshot, watch};

use super::cluster::handoff::{self, Schedule};
use super::observation_sender::{Batch, Losses, Ticket};
use super::store_writer::Write;
use super::supervisor::Address;
use super::{Outcome, WatchedBroker};
use crate::export::metrics::Metrics;
use crate::model::correlate::tracker::{Estate, UNSTORED_TIME};
use crate::model::route::RouteRules;
use crate::model::{FlowId, Gap, GapCause, Interval, Micros, Observation, Tracker};
use crate::store::Resumption;
use crate::{clock, lock};

const TICK: Duration = Duration::from_millis(100);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);

pub enum Work {
    Observe(Batch),
    Tick,
    Inherit {
        broker: usize,
        estate: Estate,
        done: oneshot::Sender<()>,
    },
    /// A handover has ended. What the other member did not take has come back.
    Bequeathed {
        broker: usize,
        rows: Vec<(FlowId, u64)>,
        returned: Option<Estate>,
    },
    /// Answered once the handovers have begun.
    HandOver(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Correlator {
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub address: Address<Work>,
    pub writer: Address<Write>,
    pub losses: Arc<Losses>,
    pub metrics: Arc<Metrics>,
    /// When it, or its predecessor, was last at work.
    pub last_tick: Arc<Mutex<Option<Micros>>>,
    /// The time that the clock has skipped since this last ran: an instant, if it went back.
    pub clock_step: Arc<Mutex<Option<Interval>>>,
}

pub struct State {
    trackers: Vec<Tracker>,
    rules: Vec<watch::Receiver<Arc<RouteRules>>>,
    handovers: Vec<Schedule>,
    next_row: u64,
}

impl Actor for Correlator {
    type Msg = Work;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Work>, (): ()) -> Outcome<State> {
        let rules = self.brokers.iter().map(|broker| broker.config.routes.subscribe()).collect();
        Ok(State { trackers: Vec::new(), rules, handovers: Vec::new(), next_row: 0 })
    }

    /// The supervisor waits for `pre_start`, and may have to restart the writer that this waits for.
    async fn post_start(&self, myself: ActorRef<Work>, state: &mut State) -> Outcome {
        // Asked of the writer, so that the answer includes what our predecessor sent it.
        let (reply, answer) = oneshot::channel();
        let asked = async {
            self.writer.send(Write::Restore(reply)).await;
            answer.await
        };
        let Resumption { trackers: saved, next_row, alive_at } =
            tokio::time::timeout(RESTORE_TIMEOUT, asked).await???;
        let now = clock::now();
        let went_back = alive_at.is_some_and(|at| at > now).then_some(Interval::instant(now));
        let step = lock(&self.clock_step).take().or(went_back);
        let trackers = self.brokers.iter().zip(saved).map(|(broker, mut saved)| {
            step.iter().for_each(|step| saved.bring_back_to(step.through));
            let settings = broker.config.tracker_settings(broker.sharing.is_some());
            let mut tracker = Tracker::new(settings, saved);
            let gap = step.map(|step| Gap::everywhere(GapCause::ClockStepped, step));
            gap.into_iter().for_each(|gap| tracker.handle(Observation::Gap(gap)));
            tracker
        });
        (state.trackers, state.next_row) = (trackers.collect(), next_row);
        state.handovers = self.brokers.iter().map(|_| Schedule::default()).collect();
        // In a cluster the others may have read on, so the steward decides whether there is a gap.
        let is_alone = self.brokers.iter().all(|broker| broker.sharing.is_none());
        let last_tick = lock(&self.last_tick).replace(now);
        if let Some(last_tick) = last_tick {
            // A step leaves nothing unstored, and what it skipped is a gap already.
            let last_tick = if step.is_some() { now } else { last_tick };
            // The sources carry on, and may vouch for replies that died with the old state.
            state
                .trackers
                .iter_mut()
                .for_each(|tracker| tracker.distrust_silence_before(now, last_tick));
        } else if let Some(since) = alive_at.filter(|since| is_alone && *since <= now) {
            state.add_gap(GapCause::AgentStopped, since - UNSTORED_TIME);
        }
        Ok(myself.cast(Work::Tick)?)
    }

    async fn handle(&self, myself: ActorRef<Work>, work: Work, state: &mut State) -> Outcome {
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
            Work::Observe(Batch { broker, observations, ticket, .. }) => {
                observations
                    .into_iter()
                    .for_each(|observation| state.trackers[broker].handle(observation));
                self.report(broker, ticket, state).await;
                // Tokio would let a backlog run for over a hundred batches, with pings left waiting.
                tokio::task::yield_now().await;
            }
            Work::Tick => {
                for broker in 0..self.brokers.len() {
                    self.report(broker, self.losses.ticket(), state).await;
                    if self.brokers[broker]
                        .sharing
                        .as_ref()
                        .is_some_and(|it| state.handovers[broker].is_due(it, clock::now()))
                    {
                        self.hand_over(broker, state);
                    }
                    self.publish(broker, &mut state.trackers[broker]);
                }
                *lock(&self.last_tick) = Some(clock::now());
                myself.send_after(TICK, || Work::Tick);
            }
            Work::Inherit { broker, estate, done } => {
                state.trackers[broker].inherit(estate, clock::now());
                self.report(broker, self.losses.ticket(), state).await;
                let _ = done.send(());
            }
            Work::Bequeathed { broker, rows, returned } => {
                state.trackers[broker].drop_rows(rows);
                state.trackers[broker].inherit(returned.unwrap_or_default(), clock::now());
                self.report(broker, self.losses.ticket(), state).await;
            }
            Work::HandOver(begun) => {
                for broker in 0..self.brokers.len() {
                    self.report(broker, self.losses.ticket(), state).await;
                    self.hand_over(broker, state);
                }
                let _ = begun.send(());
            }
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Work>, state: &mut State) -> Outcome {
        for broker in 0..self.brokers.len() {
            state.trackers[broker].close();
            self.report(broker, self.losses.ticket(), state).await;
        }
        Ok(())
    }
}

impl State {
    fn add_gap(&mut self, cause: GapCause, since: Micros) {
        let gap = Gap::everywhere(cause, Interval::new(since, clock::now()));
        self.trackers.iter_mut().for_each(|tracker| tracker.handle(Observation::Gap(gap.clone())));
    }
}

impl Correlator {
    async fn report(&self, broker: usize, ticket: Ticket, state: &mut State) {
        let changes = state.trackers[broker].poll(clock::now(), &mut state.next_row);
        if changes.is_empty() {
            ticket.settle();
        } else {
            self.writer.send(Write::Changes { broker, changes, ticket }).await;
        }
    }

    fn hand_over(&self, index: usize, state: &mut State) {
        let WatchedBroker { config, sharing, .. } = &*self.brokers[index];
        if let Some(sharing) = sharing {
            handoff::begin(
                (index, &config.name),
                &mut state.trackers[index],
                sharing,
                &self.address,
            );
        }
    }

    fn publish(&self, broker: usize, tracker: &mut Tracker) {
        let WatchedBroker { sharing, interest, .. } = &*self.brokers[broker];
        let published = sharing.as_ref().map_or(interest, |sharing| &sharing.own_interest);
        if let Some(interest) =
            tracker.take_interest().filter(|interest| *interest != **published.borrow())
        {
            published.send_replace(Arc::new(interest));
        }
        for (bound, count) in tracker.take_overflows() {
            self.metrics.count_overflow(bound, count);
        }
    }
}
