//! The event exchange: consumers that come and go, and reply queues that are deleted.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use lapin::message::Delivery;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::feed::{Arrival, Entry, Feed, Source};
use super::services::Services;
use crate::brokers::health::HealthSlot;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::connection::Connection;
use crate::brokers::rabbitmq::consumer_counts::{ConsumerCounts, ConsumerRef};
use crate::brokers::rabbitmq::permissions::enable_plugins;
use crate::brokers::rabbitmq::session::{Failure, NOT_FOUND};
use crate::brokers::rabbitmq::view::{self, GENERATED_PREFIX};
use crate::brokers::{BrokerError, Collected, Notification, Notifications, Subscription};
use crate::lock;
use crate::model::capture::watch_list::WatchList;
use crate::model::ids::hash;
use crate::model::route::RouteRules;
use crate::model::{Name, Observation, Timestamp};
use crate::protocols::amqp091::fields;

const EVENTS: Source = Source {
    purpose: "events",
    exchange: "amq.rabbitmq.event",
    keys: &[
        "consumer.created",
        "consumer.deleted",
        "channel.closed",
        "connection.created",
        "connection.closed",
        "queue.deleted",
    ],
};
/// Where the plugin puts its exchange, unless `event_exchange.vhost` says otherwise.
const USUAL_VHOST: &str = "/";
const MARKER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Listener {
    pub health: Arc<HealthSlot>,
    connection: Arc<Connection>,
    consumer_counts: Arc<Mutex<ConsumerCounts>>,
    services: Arc<Services>,
}

impl Listener {
    pub fn new(
        connection: Arc<Connection>,
        consumer_counts: Arc<Mutex<ConsumerCounts>>,
        services: Arc<Services>,
        health: HealthSlot,
    ) -> Self {
        Self { health: Arc::new(health), connection, consumer_counts, services }
    }

    /// Returns `None` if the event exchange is not in the virtual host `place`.
    async fn listen_in(&self, place: &str) -> Result<Option<Events>, BrokerError> {
        let session = self.connection.open(EVENTS.purpose, place).await?;
        let vhost = self.connection.cluster.vhost.clone();
        let consumer_counts = self.consumer_counts.clone();
        let services = self.services.clone();
        let decode = move |event: &Delivery, arrival: Arrival, found: &mut Vec<_>| {
            if event.routing_key.as_str() == "connection.created" {
                let text = |key| fields::text(event.properties.headers().as_ref()?, key);
                if let Some(name) = text("name").filter(|_| text("vhost") == Some(&vhost)) {
                    services.add(name, text("user_provided_name"));
                }
                return;
            }
            found.extend(
                notifications(event, arrival.at, &vhost, &consumer_counts).into_iter().flatten(),
            )
        };
        lock(&self.consumer_counts).forget_events();
        match Feed::open(session.clone(), &EVENTS, decode).await {
            Ok((feed, entries)) => Ok(Some(Events {
                feed,
                entries,
                consumer_counts: self.consumer_counts.clone(),
                health: self.health.clone(),
            })),
            Err(Failure::Refused { code: NOT_FOUND, .. }) => Ok(None),
            Err(failure) => Err(session.error(failure, "follow the broker's events")),
        }
    }

    async fn listen(&self) -> Result<Events, BrokerError> {
        let vhost = &self.connection.cluster.vhost;
        let mut found = self.listen_in(USUAL_VHOST).await;
        if vhost != USUAL_VHOST
            && found.as_ref().map_or_else(|error| error.is_permanent(), Option::is_none)
            && let Ok(Some(events)) = self.listen_in(vhost).await
        {
            found = Ok(Some(events));
        }
        let missing = || {
            BrokerError::config("the broker has no event exchange")
                .with_remedy(enable_plugins("rabbitmq_event_exchange"))
        };
        found.and_then(|events| events.ok_or_else(missing)).map_err(|error| {
            match error.is_permanent() {
                true => BrokerError {
                    cause: format!("responders are not seen to come and go, as {}", error.cause),
                    ..error
                },
                false => error,
            }
        })
    }
}

#[async_trait]
impl Notifications for Listener {
    async fn subscribe(&self, _: &RouteRules) -> Result<Box<dyn Subscription>, BrokerError> {
        Ok(Box::new(self.health.record(self.listen().await)?))
    }
}

struct Events {
    feed: Feed,
    entries: mpsc::Receiver<Entry<Notification>>,
    consumer_counts: Arc<Mutex<ConsumerCounts>>,
    health: Arc<HealthSlot>,
}

impl Events {
    async fn catch_up(&mut self) -> Result<Collected, BrokerError> {
        let mut collected = Collected::default();
        let give_up_at = Instant::now() + MARKER_TIMEOUT;
        // During a resource alarm markers would only pile up, as would new connections.
        let marked_at = match self.feed.is_blocked() {
            true => None,
            false => Some(self.feed.mark().await?),
        };
        while let Ok(entry) = timeout_at(give_up_at, self.entries.recv()).await {
            match entry.ok_or_else(|| {
                BrokerError::transient("the broker's events were cut off")
                    .with_remedy("subscribing again")
            })? {
                Entry::Item(notification) => collected.notifications.push(notification),
                Entry::Marker(at) if Some(at) == marked_at => {
                    collected.caught_up_to = (!self.feed.has_shed().await?).then_some(at);
                    break;
                }
                Entry::Marker(_) => {}
            }
        }
        if collected.caught_up_to.is_none() {
            lock(&self.consumer_counts).forget_events();
        }
        Ok(collected)
    }
}

#[async_trait]
impl Subscription for Events {
    /// Does nothing: the event exchange cannot filter by queue, so all queues are followed already.
    async fn follow(&mut self, _: &WatchList) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn collect(&mut self) -> Result<Collected, BrokerError> {
        let collected = self.catch_up().await;
        self.health.record(collected)
    }
}

fn notifications(
    event: &Delivery,
    at: Timestamp,
    vhost: &str,
    consumer_counts: &Mutex<ConsumerCounts>,
) -> Option<Vec<Notification>> {
    let table = event.properties.headers().as_ref()?;
    let text = |key| fields::text(table, key);
    let id = |key| text(key).map(|name| hash(0, name.as_bytes()));
    let reader = || {
        let queue = text("queue")?;
        let tag = text("consumer_tag").unwrap_or_default();
        let user = text("user_who_performed_action")
            .filter(|user| *user != "rmq-internal")
            .map(Name::from);
        is_followed(queue, tag).then(|| ConsumerRef { queue: queue.into(), tag: tag.into(), user })
    };
    let key = event.routing_key.as_str();
    let moves = match key {
        "channel.closed" => lock(consumer_counts).end_channel(id("pid")?, at),
        "connection.closed" => lock(consumer_counts).end_connection(id("name")?, at),
        _ if text("vhost")? != vhost => return None,
        "consumer.created" => vec![lock(consumer_counts).arrive(reader()?, id("channel")?, at)],
        "consumer.deleted" => vec![lock(consumer_counts).leave(reader()?, id("channel")?, at)?],
        _ => {
            // A name that a client chose may come back, so its deletion does not end a wait.
            let address = text("name").filter(|name| name.starts_with(GENERATED_PREFIX))?.into();
            return Some(vec![Notification::Observed(Observation::ReplyQueueDeleted {
                address,
                at,
                broker_clock: None,
            })]);
        }
    };
    let notifications = moves.into_iter().map(|(ConsumerRef { queue, tag, user }, count)| {
        let client = user.map_or(tag.clone(), |user| format!("{user} ({tag})").into());
        Notification::Consumers {
            address: queue.clone(),
            queue,
            count,
            arrived: key == "consumer.created",
            client,
            at,
        }
    });
    Some(notifications.collect())
}

/// Whether a consumer could be a responder.
pub fn is_followed(queue: &str, tag: &str) -> bool {
    !tag.starts_with(OWN_PREFIX) && !view::is_temporary(queue)
}
