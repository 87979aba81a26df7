//! Keeps a subscription to one node's notifications, and from it the history of its consumers.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::watch;

use crate::actors::watched::{Round, Source};
use crate::actors::{NodeView, Outcome, WatchedBroker};
use crate::brokers::{BrokerError, Notifications, Subscription};
use crate::model::capture::consumers::ConsumerTracker;
use crate::model::capture::responders::ResponderEvent;
use crate::model::capture::sampler::WatchList;
use crate::model::observation::{Departure, Notification, Presence};
use crate::model::route::RouteRules;
use crate::model::{MessageEvent, Observation, TimeDelta, Timestamp};
use crate::{clock, lock};

/// Each change of filter makes a queue on the broker.
const SHORTEST_ROUND: Duration = Duration::from_millis(50);
/// Each refusal is a line in the broker's log.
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
    /// Those that the subscription was made for.
    rules: Arc<RouteRules>,
    consumer_tracker: ConsumerTracker,
    caught_up_to: Timestamp,
}

impl Actor for NotificationListener {
    type Msg = Round;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Round>, (): ()) -> Outcome<State> {
        myself.cast(Round)?;
        let Source { broker, node, .. } = &self.0;
        let connection_changed = node.connection_changed.clone();
        Ok(State {
            connection_changed,
            views: self.0.view().subscribe(),
            watch_list: broker.watch_list.subscribe(),
            listening: None,
        })
    }

    async fn handle(&self, myself: ActorRef<Round>, Round: Round, state: &mut State) -> Outcome {
        state.connection_changed.mark_unchanged();
        match self.listen(state).await {
            Ok(()) => {
                tokio::time::sleep(SHORTEST_ROUND).await;
                let news = async {
                    tokio::select! { _ = state.views.changed() => {}, _ = state.watch_list.changed() => {} }
                };
                let _ = tokio::time::timeout(self.0.interval(), news).await;
            }
            Err(error) => {
                state.listening = None;
                let pause =
                    if error.needs_a_person { PAUSE_AFTER_REFUSAL } else { self.0.interval() };
                let _ = tokio::time::timeout(pause, state.connection_changed.changed()).await;
            }
        }
        Ok(myself.cast(Round)?)
    }
}

impl NotificationListener {
    async fn listen(&self, state: &mut State) -> Result<(), BrokerError> {
        let rules = self.0.broker.config.routes.get();
        // The old subscription goes on until the new one is in place, so that nothing falls between them.
        let mut outdated = state.listening.take_if(|it| it.rules.digest() != rules.digest());
        let listening = match &mut state.listening {
            Some(listening) => listening,
            None => {
                let (subscription, now) = (self.1.subscribe(&rules).await?, clock::now());
                state.listening.insert(Listening {
                    subscription,
                    rules: rules.clone(),
                    consumer_tracker: ConsumerTracker::new(now),
                    caught_up_to: now,
                })
            }
        };
        let (watch_list, view) =
            (state.watch_list.borrow_and_update().clone(), state.views.borrow_and_update().clone());
        listening.subscription.follow(&watch_list).await?;
        let collected = listening.subscription.collect().await?;
        let mut observations = Vec::new();
        if let Some(Listening { subscription, consumer_tracker, .. }) = &mut outdated {
            let last = subscription.collect().await.unwrap_or_default().notifications.into_iter();
            observations
                .extend(last.filter_map(|it| observation(it, consumer_tracker, &self.0.broker)));
        }
        for notification in collected.notifications {
            observations.extend(observation(
                notification,
                &mut listening.consumer_tracker,
                &self.0.broker,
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
    broker: &WatchedBroker,
) -> Option<Observation> {
    Some(match notification {
        Notification::Consumers { address, queue, count, arrived, who, at } => {
            lock(&broker.responders)
                .add(address.clone(), ResponderEvent { at, arrived, who, remaining: count });
            consumer_tracker.add_event(address, queue, count, arrived, at);
            return None;
        }
        Notification::QueueDeleted { address, at } => {
            Observation::ReplyQueueDeleted { address, at }
        }
        Notification::Delivered { address, locator, at } => Observation::Message(Box::new(
            MessageEvent::bare(address, locator, at, Presence::Announced),
        )),
        Notification::Expired { locator, at } => {
            Observation::Departed(locator, Departure::Expired { at })
        }
    })
}
