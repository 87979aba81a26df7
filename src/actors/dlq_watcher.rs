//! Finds one node's dead-letter queues, and links what arrives in them with its flow.

use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashMap;
use ractor::{Actor, ActorRef};
use tokio::sync::watch;
use tokio::time::Instant;

use super::watched::{Round, Source};
use super::{NodeView, Outcome};
use crate::brokers::Fault;
use crate::clock;
use crate::model::observation::Departure;
use crate::model::repair::MessageSummary;
use crate::model::survey::QueueReading;
use crate::model::{Micros, Name, Observation, Survey};

const SETTINGS_PER_ROUND: usize = 2;
/// New letters are at the end of a queue, so the pause is this many times what reading it all took.
const PAUSE_FACTOR: u32 = 20;
const MAX_LINKED_AT_ONCE: usize = 10_000;
/// A longer queue is read only when a person asks.
const DEEPEST_WATCHED: u64 = 200_000;

#[derive(Clone)]
pub struct DlqWatcher(pub Source);

pub struct State {
    views: watch::Receiver<Option<Arc<NodeView>>>,
    /// Requests that were sent earlier are linked only if they have a flow already.
    started_at: Micros,
    queues: HashMap<Name, Watched>,
}

#[derive(Clone, Copy)]
struct Watched {
    added: u64,
    newest_id: i64,
    next_look: Instant,
}

impl Actor for DlqWatcher {
    type Msg = Round;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<State> {
        myself.cast(Round)?;
        Ok(State {
            views: self.0.view().subscribe(),
            started_at: clock::now(),
            queues: HashMap::default(),
        })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        state.views.changed().await?;
        let view = state.views.borrow_and_update().clone();
        if let Some(view) = view {
            // The other sources report the same faults, and the next round starts afresh.
            let _ = self.look(&view.survey, state).await;
        }
        Ok(myself.cast(Round)?)
    }
}

impl DlqWatcher {
    async fn look(&self, survey: &Survey, state: &mut State) -> Result<(), Fault> {
        let discovery = &self.0.node.dlq_discovery;
        self.0.intake.send(discovery.take_noticed()).await;
        discovery.learn(survey, SETTINGS_PER_ROUND).await?;
        let known = std::mem::take(&mut state.queues);
        let has_unanswered = self.0.broker.interest.borrow().has_unanswered;
        for (address, queue) in survey.queues().filter(|(_, queue)| queue.kind.holds_remains()) {
            let (added, began) = (queue.counters.added, Instant::now());
            // What a queue holds when the agent starts matters only to flows that are open.
            let is_old =
                clock::now() - state.started_at < self.0.interval().saturating_mul(2).into();
            let fresh = Watched {
                added: if is_old && !has_unanswered { added } else { 0 },
                newest_id: 0,
                next_look: began,
            };
            let mut watched = known.get(&queue.name).copied().unwrap_or(fresh);
            let is_due = watched.added != added
                && watched.next_look <= began
                && queue.counters.depth <= DEEPEST_WATCHED;
            if is_due && !queue.is_unsafe_to_browse && discovery.may_watch(address).await {
                let pause = match self.link(queue, &mut watched, state.started_at).await {
                    Ok(()) => began.elapsed() * PAUSE_FACTOR,
                    // Each refusal is a line in the broker's log.
                    Err(_) => Micros::minutes(1).as_duration(),
                };
                watched.next_look = Instant::now() + pause;
            }
            state.queues.insert(queue.name.clone(), watched);
        }
        Ok(())
    }

    async fn link(
        &self,
        queue: &QueueReading,
        watched: &mut Watched,
        started_at: Micros,
    ) -> Result<(), Fault> {
        let (rules, after) = (&self.0.broker.config.routes, watched.newest_id);
        let (mut observations, mut newest_id) = (Vec::new(), after);
        let mut visit = |letter: MessageSummary| {
            newest_id = newest_id.max(letter.id);
            if let Some(request) = letter
                .request
                .filter(|request| letter.id > after && rules.may_trace(&request.address))
            {
                let at = request.sent.latest;
                let departure = match letter.expired_at {
                    Some(expired_at) => Departure::Expired { at: expired_at.min(at) },
                    None => Departure::DeadLettered {
                        at,
                        queue: queue.name.clone(),
                        message_id: Some(letter.id.to_string().into()),
                    },
                };
                observations.push(Observation::Departed(request.locator, departure));
                // It may have failed too fast to be sampled. An expired one no longer shows its deadline.
                if letter.sent_at >= Some(started_at) && letter.expired_at.is_none() {
                    observations.push(Observation::Message(request));
                }
            }
            if observations.len() < MAX_LINKED_AT_ONCE {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        self.0.node.queue_reader.scan(&queue.name, None, &mut visit).await?;
        watched.newest_id = newest_id;
        if observations.len() < MAX_LINKED_AT_ONCE {
            watched.added = queue.counters.added;
        }
        self.0.intake.send(observations).await;
        Ok(())
    }
}
