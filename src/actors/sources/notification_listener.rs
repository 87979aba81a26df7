//! Subscribes to one node's notifications, and derives the history of its consumers from them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::actors::polling::Poller;
use crate::actors::sources::source::Source;
use crate::actors::{NodeView, Outcome};
use crate::brokers::{BrokerError, Notification, Notifications, Subscription};
use crate::clock;
use crate::model::capture::consumers::ConsumerTracker;
use crate::model::capture::responders::ResponderEvent;
use crate::model::capture::watch_list::WatchList;
use crate::model::route::RouteRules;
use crate::model::{Observation, TimeDelta, Timestamp};

/// Limits how often the subscription's filter changes, since each change creates a queue on the
/// broker.
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
/// Long, because each refusal adds a line to the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// After a stall longer than this, arrival times no longer say when things happened.
const LONGEST_STALL: TimeDelta = TimeDelta::seconds(3);

#[derive(Clone)]
pub struct NotificationListener(pub Source, pub Arc<dyn Notifications>);

pub struct State {
    connection_changed: watch::Receiver<()>,
    views: watch::Receiver<Option<Arc<NodeView>>>,
    watch_list: watch::Receiver<Arc<WatchList>>,
    listening: Option<Listening>,
}

struct Listening {
    subscription: Box<dyn Subscription>,
    /// The rules that the subscription was made for.
    rules: Arc<RouteRules>,
    consumer_tracker: ConsumerTracker,
    caught_up_to: Timestamp,
}

impl Poller for NotificationListener {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        let Source { broker, node, .. } = &self.0;
        let connection_changed = node.connection_changed.clone();
        Ok(State {
            connection_changed,
            views: self.0.view().subscribe(),
            watch_list: broker.watch_list.subscribe(),
            listening: None,
        })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        state.connection_changed.mark_unchanged();
        match self.listen(state).await {
            Ok(()) => {
                tokio::time::sleep(SHORTEST_ROUND).await;
                let changed = async {
                    tokio::select! { _ = state.views.changed() => {}, _ = state.watch_list.changed() => {} }
                };
                let _ = tokio::time::timeout(self.0.interval(), changed).await;
            }
            Err(error) => {
                state.listening = None;
                let pause =
                    if error.is_permanent() { PAUSE_AFTER_REFUSAL } else { self.0.interval() };
                let _ = tokio::time::timeout(pause, state.connection_changed.changed()).await;
            }
        }
        Ok(())
    }
}

impl NotificationListener {
    async fn listen(&self, state: &mut State) -> Result<(), BrokerError> {
        let rules = self.0.broker.config.routes.get();
        // Keep the old subscription until the new one is in place, so that no notification is
        // missed.
        let mut outdated = state.listening.take_if(|it| it.rules.digest() != rules.digest());
        let listening = match &mut state.listening {
            Some(listening) => listening,
            None => {
                let subscription = self.1.subscribe(&rules).await?;
                let now = clock::now();
                state.listening.insert(Listening {
                    subscription,
                    rules: rules.clone(),
                    consumer_tracker: ConsumerTracker::new(now),
                    caught_up_to: now,
                })
            }
        };

        let watch_list = state.watch_list.borrow_and_update().clone();
        let view = state.views.borrow_and_update().clone();
        listening.subscription.follow(&watch_list).await?;
        let collected = listening.subscription.collect().await?;
        let mut observations = Vec::new();
        if let Some(Listening { subscription, consumer_tracker, .. }) = &mut outdated {
            let last = subscription.collect().await.unwrap_or_default().notifications.into_iter();
            observations.extend(last.filter_map(|it| observation(it, consumer_tracker, &self.0)));
        }
        for notification in collected.notifications {
            observations.extend(observation(
                notification,
                &mut listening.consumer_tracker,
                &self.0,
            ));
        }

        let config = &self.0.broker.config;
        let latest_expected = listening.caught_up_to + config.sample_interval + LONGEST_STALL;
        match collected.caught_up_to.filter(|_| clock::now() <= latest_expected) {
            Some(through) => {
                listening.caught_up_to = through;
                observations.extend(view.and_then(|view| {
                    listening.consumer_tracker.report(
                        &view.snapshot,
                        &rules,
                        &watch_list.routes,
                        through,
                    )
                }));
            }
            None => {
                listening.caught_up_to = clock::now();
                listening.consumer_tracker = ConsumerTracker::new(listening.caught_up_to);
            }
        }
        self.0.sender.send(observations).await;
        Ok(())
    }
}

fn observation(
    notification: Notification,
    consumer_tracker: &mut ConsumerTracker,
    source: &Source,
) -> Option<Observation> {
    Some(match notification {
        Notification::Consumers { address, queue, count, arrived, client, at } => {
            let event = ResponderEvent { at, arrived, client, remaining: count };
            let responders = &source.broker.nodes[source.node.index as usize].responders;
            responders.send_modify(|log| log.add(address.clone(), event));
            consumer_tracker.add_event(address, queue, count, arrived, at);
            return None;
        }
        Notification::Observed(observation) => observation,
    })
}
