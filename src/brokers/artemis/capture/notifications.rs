//! Subscribes to one node's management notifications.
//!
//! The broker applies our filters, so unrelated traffic costs the agent nothing. A subscription has
//! up to two feeds: one for consumers that open and close, and one for deliveries, expiries and
//! deleted reply queues on watched addresses. The second is replaced as the watch list changes, and
//! the new feed opens before the old one is drained.
//!
//! Each feed is a ring queue, which silently drops its oldest notifications. So a collection has no
//! `caught_up_to` watermark if the consumer feed may have overflowed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;

use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::core::consumer::{Arrival, Consumer, Received};
use crate::brokers::artemis::core::session::FIRST_CONSUMER_ID;
use crate::brokers::artemis::{OWN_PREFIX, selector, view};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{BrokerError, Collected, Notification, Notifications, Subscription};
use crate::clock;
use crate::model::capture::responders::consumer_name;
use crate::model::capture::watch_list::WatchList;
use crate::model::event::Stage;
use crate::model::flow::ReplyKind;
use crate::model::route::RouteRules;
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, NodeIndex, Observation, Timestamp};
use crate::protocols::core::message::Value;
use crate::protocols::core::packet::TemporaryQueue;
use crate::protocols::core::{self, CoreError};

const WINDOW: usize = 1 << 20;
/// The most notifications that a feed holds on the broker, which silently drops the oldest.
const RING_SIZE: usize = 10_000;
/// A delivery pass with fewer messages than this was not cut short by credit or by the socket.
const QUIET_PASS: usize = 200;
/// After this many passes that other traffic may have cut short, reading stops until next round.
const MAX_CROWDED_PASSES: usize = 16;
/// Keeps a filter well within the 128 KiB that newer brokers allow a frame.
const MAX_FILTER_CHARACTERS: usize = 24_000;
const ADDRESS: &str = "_AMQ_Address";

struct Shared {
    node: NodeIndex,
    connection: Arc<Connection>,
    health: HealthSlot,
    /// The number of the connection that `health` describes.
    subscribed_over: AtomicU64,
}

pub struct Listener {
    shared: Arc<Shared>,
}

fn consumer_filter(rules: &RouteRules) -> String {
    let declared =
        selector::any(rules.declared.iter().map(|rule| selector::matches(ADDRESS, &rule.request)));
    // Any non-temporary address may turn out to be a route, whose consumer history is then needed.
    let scope = if rules.discovers() || declared.len() > MAX_FILTER_CHARACTERS {
        format!("NOT {} AND {ADDRESS} NOT LIKE 'activemq.%'", selector::is_temporary(ADDRESS))
    } else {
        // A responder may subscribe to a wildcard that matches a route.
        format!("({declared} OR {ADDRESS} LIKE '%*%' OR {ADDRESS} LIKE '%#%')")
    };
    // Leave out callers that select their reply by correlation id: they make a consumer per
    // request.
    format!(
        "_AMQ_NotifType IN ('CONSUMER_CREATED','CONSUMER_CLOSED') AND _AMQ_Distance = 0 AND {scope} \
             AND (_AMQ_FilterString IS NULL OR _AMQ_FilterString NOT LIKE 'JMSCorrelationID%=%')"
    )
}

impl Listener {
    pub fn new(node: NodeIndex, connection: Arc<Connection>, health: HealthSlot) -> Self {
        Self {
            shared: Arc::new(Shared {
                node,
                connection,
                health,
                subscribed_over: AtomicU64::new(0),
            }),
        }
    }

    pub fn health(&self) -> PartHealth {
        let Shared { connection, health, subscribed_over, .. } = &*self.shared;
        let is_current = connection
            .link()
            .is_ok_and(|link| link.number == subscribed_over.load(Ordering::Relaxed));
        if is_current { health.get() } else { PartHealth::Starting }
    }
}

impl Shared {
    async fn open(&self, filter: &str) -> Result<Feed, BrokerError> {
        let link = self.connection.link()?;
        let address = &link.notification_address;
        let name = &format!("{OWN_PREFIX}notifications.{}", uuid::Uuid::new_v4());
        let queue = TemporaryQueue {
            address,
            name,
            filter: Some(filter),
            is_multicast: true,
            ring_size: RING_SIZE as i64,
        };
        let asked_at = clock::now();
        let subscribed =
            link.browsing.subscribe(queue, WINDOW).await.map_err(|error| self.error(&error));

        if self.subscribed_over.swap(link.number, Ordering::Relaxed) != link.number {
            self.health.set(PartHealth::Starting);
        }
        let consumer = self.health.record(subscribed)?;
        Ok(Feed {
            consumer,
            node: self.node,
            node_hash: link.node_hash,
            node_id: link.node_id.clone(),
            caught_up_to: asked_at,
        })
    }

    fn error(&self, error: &CoreError) -> BrokerError {
        let address = self
            .connection
            .link()
            .map_or("activemq.notifications".into(), |link| link.notification_address.clone());
        let permissions =
            format!("createNonDurableQueue, deleteNonDurableQueue and consume on {address}");
        self.connection.error(error, "read notifications", &permissions)
    }
}

#[async_trait]
impl Notifications for Listener {
    async fn subscribe(&self, rules: &RouteRules) -> Result<Box<dyn Subscription>, BrokerError> {
        let consumers = self.shared.open(&consumer_filter(rules)).await?;
        Ok(Box::new(Feeds {
            shared: self.shared.clone(),
            consumers,
            messages: None,
            followed: BTreeSet::new(),
            follows_all_temporary: false,
            early: Vec::new(),
        }))
    }
}

/// One filtered queue of notifications.
struct Feed {
    consumer: Consumer,
    node: NodeIndex,
    node_hash: u64,
    node_id: String,
    caught_up_to: Timestamp,
}

impl Feed {
    /// Reads until the feed is drained. Returns false if the ring may have dropped notifications.
    async fn catch_up(&mut self, notifications: &mut Vec<Notification>) -> core::Result<bool> {
        let mut total = 0;
        let mut crowded_passes = 0;
        while total < RING_SIZE && crowded_passes < MAX_CROWDED_PASSES {
            let asked_at = clock::now();
            let mut in_pass = 0;
            self.consumer.request_marker();
            let was_crowded = loop {
                match self.consumer.next_in_time().await? {
                    Received::Message(arrival) => notifications.extend(self.decode(&arrival)),
                    Received::Marker { was_crowded } => break was_crowded,
                }
                in_pass += 1;
            };
            self.consumer.settle();
            if in_pass < QUIET_PASS && !was_crowded {
                self.caught_up_to = asked_at;
                return Ok(true);
            }
            total += in_pass;
            crowded_passes += usize::from(was_crowded);
        }
        Ok(total < RING_SIZE)
    }

    fn decode(&self, arrival: &Arrival) -> Option<Notification> {
        let message = &arrival.message;
        let at = arrival.at;
        let text = |name| message.property(name).and_then(Value::text);
        let number = |name| message.property(name).and_then(Value::integer);
        let address: Name = text(ADDRESS)?.into();
        let notified_at = number("_AMQ_NotifTimestamp").map(Timestamp::from_millis);
        let event = |address, stage, sent| {
            let key = view::message_key(self.node_hash, number("_AMQ_Message_ID")?);
            let event =
                MessageEvent::with_broker_id(view::NOTIFICATIONS, address, key, stage, sent);
            Some(Notification::Observed(event.into()))
        };
        Some(match text("_AMQ_NotifType")?.as_str() {
            kind @ ("CONSUMER_CREATED" | "CONSUMER_CLOSED") => Notification::Consumers {
                address,
                queue: text("_AMQ_ClusterName")?.trim_end_matches(&self.node_id).into(),
                count: number("_AMQ_ConsumerCount")?.try_into().unwrap_or(0),
                arrived: kind == "CONSUMER_CREATED",
                client: consumer_name(
                    text("_AMQ_User").as_deref(),
                    text("_AMQ_RemoteAddress").unwrap_or_default().trim_start_matches('/'),
                )
                .into(),
                at,
            },
            "BINDING_REMOVED" => {
                let broker_clock = notified_at.map(|at| (self.node, at));
                Notification::Observed(Observation::ReplyQueueDeleted { address, at, broker_clock })
            }
            "MESSAGE_DELIVERED" => {
                let at = TimeBounds {
                    earliest: Some(self.caught_up_to.min(at)),
                    sender_clock: notified_at,
                    ..TimeBounds::seen_at(at)
                };
                event(address, Stage::Delivered, at)?
            }
            "MESSAGE_EXPIRED" => event(address, Stage::Expired, TimeBounds::seen_at(at))?,
            _ => return None,
        })
    }
}

struct Feeds {
    shared: Arc<Shared>,
    consumers: Feed,
    /// The feed for watched addresses. Replaced when its filter no longer fits the watch list.
    messages: Option<Feed>,
    followed: BTreeSet<Name>,
    follows_all_temporary: bool,
    /// Notifications drained from a replaced feed, kept for the next `collect`.
    early: Vec<Notification>,
}

/// As many of `names` as fit in half a filter.
fn fitting<'a>(names: impl Iterator<Item = &'a Name>) -> Vec<&'a Name> {
    let mut room = MAX_FILTER_CHARACTERS;
    names
        .take_while(|name| room.checked_sub(name.len() + 3).inspect(|left| room = *left).is_some())
        .collect()
}

#[async_trait]
impl Subscription for Feeds {
    async fn follow(&mut self, watch_list: &WatchList) -> Result<(), BrokerError> {
        let temporary = fitting(
            watch_list
                .replies
                .iter()
                .filter(|(_, kind)| **kind == ReplyKind::Temporary)
                .map(|(name, _)| name),
        );
        let routes = fitting(watch_list.routes.iter());
        let wanted: BTreeSet<Name> =
            temporary.iter().chain(&routes).map(|name| (*name).clone()).collect();

        // A filter with a few names too many is cheaper to keep than to replace.
        if watch_list.all_temporary == self.follows_all_temporary
            && wanted.is_subset(&self.followed)
            && (!temporary.is_empty() || wanted == self.followed)
        {
            return Ok(());
        }

        let on_temporary = selector::is_one_of(ADDRESS, temporary.iter().map(|name| &***name)).map(|names| {
            format!(
                "({names} AND (_AMQ_NotifType = 'BINDING_REMOVED' AND _AMQ_Distance = 0 \
                 OR _AMQ_NotifType = 'MESSAGE_DELIVERED' AND _AMQ_ConsumerName < {FIRST_CONSUMER_ID}))"
            )
        });
        let on_routes = selector::is_one_of(ADDRESS, routes.iter().map(|name| &***name))
            .map(|names| format!("(_AMQ_NotifType = 'MESSAGE_EXPIRED' AND {names})"));
        let on_all_temporary = watch_list.all_temporary.then(|| {
            format!(
                "(_AMQ_NotifType = 'BINDING_REMOVED' AND _AMQ_Distance = 0 AND {})",
                selector::is_temporary(ADDRESS)
            )
        });
        let conditions: Vec<String> =
            [on_temporary, on_routes, on_all_temporary].into_iter().flatten().collect();

        // The new feed starts before the old one ends, so nothing falls between them.
        let new = if conditions.is_empty() {
            None
        } else {
            Some(self.shared.open(&selector::any(conditions)).await?)
        };
        if let Some(mut old) = std::mem::replace(&mut self.messages, new) {
            old.catch_up(&mut self.early).await.map_err(|error| self.shared.error(&error))?;
        }

        self.followed = wanted;
        self.follows_all_temporary = watch_list.all_temporary;
        Ok(())
    }

    async fn collect(&mut self) -> Result<Collected, BrokerError> {
        let mut notifications = std::mem::take(&mut self.early);
        let caught_up = async {
            if let Some(feed) = &mut self.messages {
                feed.catch_up(&mut notifications).await?;
            }
            self.consumers.catch_up(&mut notifications).await
        };
        let is_unbroken = self
            .shared
            .health
            .record(caught_up.await.map_err(|error| self.shared.error(&error)))?;
        Ok(Collected {
            notifications,
            caught_up_to: is_unbroken.then_some(self.consumers.caught_up_to),
        })
    }
}
