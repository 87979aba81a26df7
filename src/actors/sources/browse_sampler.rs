//! After each reading of a node's counters, looks into the queues in which something lingers.

use std::sync::Arc;

use ractor::{Actor, ActorRef};
use tokio::sync::watch;

use crate::actors::watched::{Round, Source};
use crate::actors::{NodeView, Outcome};
use crate::brokers::{Browser, Fault};
use crate::clock;
use crate::model::capture::sampler::{Interest, Look, Sampler};
use crate::model::route::RouteRules;
use crate::model::{Name, Survey};

/// An address with more queues holding messages than this is a topic with many subscribers.
const MAX_QUEUES_PER_ADDRESS: usize = 8;

#[derive(Clone)]
pub struct BrowseSampler(pub Source, pub Arc<dyn Browser>);

pub struct State {
    views: watch::Receiver<Option<Arc<NodeView>>>,
    rules: watch::Receiver<Arc<RouteRules>>,
    sampler: Sampler,
}

impl Actor for BrowseSampler {
    type Msg = Round;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<State> {
        myself.cast(Round)?;
        let mut views = self.0.view().subscribe();
        views.mark_changed();
        let mut rules = self.0.broker.config.routes.subscribe();
        let sampler = Sampler::new(RouteRules::clone(&rules.borrow_and_update()));
        Ok(State { views, rules, sampler })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        state.views.changed().await?;
        let view = state.views.borrow_and_update().clone();
        if state.rules.has_changed()? {
            state.sampler.rules = RouteRules::clone(&state.rules.borrow_and_update());
        }
        if let Some(view) = view {
            // The adapter reports its own faults, and the next round starts afresh.
            let _ = self.sample(&view.survey, state).await;
        }
        Ok(myself.cast(Round)?)
    }
}

impl BrowseSampler {
    async fn sample(&self, survey: &Survey, state: &mut State) -> Result<(), Fault> {
        let Source { broker, intake, .. } = &self.0;
        let interest = broker.interest.borrow().clone();
        intake.send(state.sampler.add_survey(survey, &interest)).await;
        for address in state.sampler.due(survey, &interest) {
            let looks = self.look_into(&address, survey, &state.sampler, &interest).await?;
            intake
                .send(state.sampler.add_looks(survey, &address, looks, &interest, clock::now()))
                .await;
            // What is left will be the most overdue in the next round.
            if state.views.has_changed().unwrap_or(true) {
                break;
            }
        }
        Ok(())
    }

    async fn look_into(
        &self,
        address: &Name,
        survey: &Survey,
        sampler: &Sampler,
        interest: &Interest,
    ) -> Result<Vec<(u64, Look)>, Fault> {
        let queues = survey
            .addresses
            .get(address)
            .iter()
            .flat_map(|reading| &reading.queues)
            .collect::<Vec<_>>();
        let mut looks = Vec::new();
        for queue in queues.into_iter().filter(|queue| queue.counters.depth > 0) {
            let look = if looks.len() < MAX_QUEUES_PER_ADDRESS {
                self.1.look(address, queue, sampler.reach(address, queue, interest)).await?
            } else {
                Look::default()
            };
            looks.push((queue.incarnation, look));
        }
        Ok(looks)
    }
}
