//! After each snapshot of a node's counters, browses the queues in which messages are waiting.

use std::sync::Arc;

use tokio::sync::watch;

use crate::actors::polling::Poller;
use crate::actors::sources::source::Source;
use crate::actors::{NodeView, Outcome};
use crate::brokers::{BrokerError, Browser};
use crate::clock;
use crate::model::capture::sampler::{BrowseResult, Sampler};
use crate::model::capture::watch_list::WatchList;
use crate::model::flow::Capture;
use crate::model::route::RouteRules;
use crate::model::{Name, QueueSnapshot, TimeDelta};

/// An address with more queues holding messages than this is a topic with many subscribers.
const MAX_QUEUES_PER_ADDRESS: usize = 8;
/// Browsing stops once the wire has missed nothing for this long, which is time enough to find the
/// requests that are older than the capture.
const WIRE_PERIOD: TimeDelta = TimeDelta::seconds(5);

#[derive(Clone)]
pub struct BrowseSampler(pub Source, pub Arc<dyn Browser>);

pub struct State {
    views: watch::Receiver<Option<Arc<NodeView>>>,
    rules: watch::Receiver<Arc<RouteRules>>,
    sampler: Sampler,
}

impl Poller for BrowseSampler {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        let mut views = self.0.view().subscribe();
        views.mark_changed();
        let mut rules = self.0.broker.config.routes.subscribe();
        let mut sampler = Sampler::new(RouteRules::clone(&rules.borrow_and_update()));
        sampler.is_beside_wire = self.0.broker.config.capture == Capture::Wire;
        Ok(State { views, rules, sampler })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        state.views.changed().await?;
        let view = state.views.borrow_and_update().clone();
        if state.rules.has_changed()? {
            state.sampler.rules = RouteRules::clone(&state.rules.borrow_and_update());
        }
        if let Some(view) = view {
            // The adapter reports its own errors, and the next round starts afresh.
            let _ = self.sample(&view.snapshot, state).await;
        }
        Ok(())
    }
}

impl BrowseSampler {
    async fn sample(&self, snapshot: &QueueSnapshot, state: &mut State) -> Result<(), BrokerError> {
        let Source { broker, sender, .. } = &self.0;
        let watch_list = broker.watch_list.borrow().clone();
        sender.send(state.sampler.add_snapshot(snapshot, &watch_list)).await;
        let unbroken = *self.0.outputs().wire_unbroken.borrow();
        let is_wire_enough = unbroken.is_some_and(|period| {
            period.through - period.from > WIRE_PERIOD
                && snapshot.asked_at - period.through < WIRE_PERIOD
        });
        for address in state.sampler.due(snapshot, &watch_list) {
            // The wire does not show what the broker moves to a dead-letter or expiry queue.
            if is_wire_enough && !snapshot.addresses[&address].kind().is_dlq() {
                continue;
            }
            let results =
                self.browse_address(&address, snapshot, &state.sampler, &watch_list).await?;
            sender
                .send(state.sampler.add_results(
                    snapshot,
                    &address,
                    results,
                    &watch_list,
                    clock::now(),
                ))
                .await;
            // A newer snapshot is waiting. The remaining addresses will be the most overdue in the
            // next round.
            if state.views.has_changed().unwrap_or(true) {
                break;
            }
        }
        Ok(())
    }

    async fn browse_address(
        &self,
        address: &Name,
        snapshot: &QueueSnapshot,
        sampler: &Sampler,
        watch_list: &WatchList,
    ) -> Result<Vec<(u64, BrowseResult)>, BrokerError> {
        let queues = snapshot
            .addresses
            .get(address)
            .iter()
            .flat_map(|stats| &stats.queues)
            .collect::<Vec<_>>();
        let mut results = Vec::new();
        for queue in queues.into_iter().filter(|queue| queue.counters.depth > 0) {
            let browse = if results.len() < MAX_QUEUES_PER_ADDRESS {
                self.1.browse(address, queue, sampler.limits(address, queue, watch_list)).await?
            } else {
                BrowseResult::default()
            };
            results.push((queue.incarnation, browse));
        }
        Ok(results)
    }
}
