//! Samples one node's queues: browses waiting messages, and lists those in delivery.
//!
//! Sampling must not harm the broker. An address with `max-size-messages` is not sampled, and a
//! queue with `purge-on-no-consumers` is not browsed. Each such reason is kept as an `Obstacle`, so
//! that it can be explained to the user.
//!
//! A result is exhaustive only if it covers every waiting and every in-delivery message, and the
//! queue has no scheduled ones. A message found in a dead-letter or expiry queue is reported as a
//! removal from its origin.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::queue_head::{FoundMessage, QueueHeads, Request};
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::core::code;
use crate::brokers::artemis::stats::StatsReader;
use crate::brokers::artemis::view::{self, EventContext, Fields};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{BrokerError, Browser};
use crate::model::capture::sampler::{BrowseLimits, BrowseResult};
use crate::model::capture::wildcards::is_wildcard;
use crate::model::conventions::Interpreter;
use crate::model::event::{QueuedState, Stage};
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::stats::queue_snapshot::{QueueKind, QueueStats};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, TimeDelta, Timestamp};
use crate::protocols::core::CoreError;
use crate::{clock, lock};

/// The delay before a refused browse is retried, because the broker logs each refusal.
const OBSTACLE_MEMORY: TimeDelta = TimeDelta::minutes(1);
const MAX_OBSTACLES: usize = 10_000;
/// The default of the address setting `management-browse-page-size`.
const DEFAULT_PAGE_SIZE: u64 = 200;

/// Why an address is not sampled, or only partly.
#[derive(Clone)]
enum Obstacle {
    MessageLimit,
    PurgedByBrowsing,
    Refused(BrokerError),
}

/// A consumer and the messages that it holds, as `listDeliveringMessagesAsJSON` lists them.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DeliveringConsumer {
    consumer_name: String,
    elements: Vec<Map<String, Json>>,
}

/// The messages found so far, by the broker's id.
type Found = HashMap<i64, FoundMessage>;

pub struct QueueSampler {
    connection: Arc<Connection>,
    settings: Arc<AddressSettings>,
    stats: Arc<StatsReader>,
    interpreter: Interpreter,
    heads: QueueHeads,
    obstacles: Mutex<HashMap<Name, (Timestamp, Obstacle)>>,
    health: HealthSlot,
}

impl QueueSampler {
    pub fn new(
        connection: Arc<Connection>,
        settings: Arc<AddressSettings>,
        stats: Arc<StatsReader>,
        interpreter: Interpreter,
        health: HealthSlot,
    ) -> Self {
        Self {
            heads: QueueHeads::new(connection.clone(), interpreter.clone()),
            connection,
            settings,
            stats,
            interpreter,
            obstacles: Mutex::default(),
            health,
        }
    }

    pub fn health(&self) -> PartHealth {
        let mut obstacles = lock(&self.obstacles);
        // Keep obstacles for twice the retry delay, so that health does not flap while a refusal
        // lasts.
        obstacles.retain(|_, (since, _)| clock::now() - *since < OBSTACLE_MEMORY * 2);
        let refusals = obstacles.iter().filter_map(|(address, (_, obstacle))| match obstacle {
            Obstacle::Refused(failure) => Some((address, failure)),
            _ => None,
        });
        refusals
            .min_by_key(|(address, _)| *address)
            .map_or(PartHealth::Working, |(_, failure)| PartHealth::Failing(failure.clone()))
    }

    fn set_obstacle(&self, address: &Name, obstacle: Option<Obstacle>) {
        let mut obstacles = lock(&self.obstacles);
        let before = obstacles.remove(address);
        let affects_health = matches!(obstacle, Some(Obstacle::Refused(_)))
            || matches!(before, Some((_, Obstacle::Refused(_))));
        if let Some(obstacle) = obstacle.filter(|_| obstacles.len() < MAX_OBSTACLES) {
            obstacles.insert(address.clone(), (clock::now(), obstacle));
        }
        drop(obstacles);
        if affects_health {
            self.health.set(self.health());
        }
    }

    /// Adds the waiting messages to `found`. Returns whether the browse reached the queue's end.
    async fn browse(
        &self,
        link: &Link,
        address: &Name,
        queue: &QueueStats,
        limit: usize,
        found: &mut Found,
    ) -> Result<bool, BrokerError> {
        let obstacle = lock(&self.obstacles).get(address).cloned();
        if matches!(obstacle, Some((since, Obstacle::Refused(_))) if clock::now() - since < OBSTACLE_MEMORY)
        {
            return Ok(false);
        }

        let page_size = self.settings.of(address).await?.management_browse_page_size;
        let page_size = page_size.map_or(DEFAULT_PAGE_SIZE, |size| size.max(0).cast_unsigned());
        let lease = self.connection.scan_pool.take(&self.connection, link).await?;
        let read = self.heads.read(&lease, &Request { address, queue, limit, page_size }).await;
        // The connection is reusable even after an error: its browser is closed or was never made.
        self.connection.scan_pool.give_back(lease);

        let head = match read {
            Ok(head) => head,
            // The queue may have been deleted since it was counted.
            Err(CoreError::ConsumerClosed | CoreError::Management(_)) => return Ok(false),
            Err(error) if error.has_code(code::NO_SUCH_QUEUE) => return Ok(false),
            Err(error) => {
                let failure = self.connection.error(
                    &error,
                    &format!("browse {:?}", queue.name),
                    "browse on that address",
                );
                if !failure.is_permanent() {
                    return Err(failure);
                }
                self.set_obstacle(address, Some(Obstacle::Refused(failure)));
                return Ok(false);
            }
        };

        self.set_obstacle(address, None);
        found.extend(head.messages.into_iter().map(|message| (message.fields.broker_id, message)));
        Ok(head.is_whole)
    }

    /// Adds the messages in delivery to `found`. Returns whether all of them could be read.
    async fn list_in_delivery(&self, link: &Link, queue: &QueueStats, found: &mut Found) -> bool {
        let listed = link
            .json::<Vec<DeliveringConsumer>>(
                &format!("queue.{}", queue.name),
                "listDeliveringMessagesAsJSON",
                &[],
            )
            .await;
        let seen_at = clock::now();
        // The queue may have been deleted since it was counted.
        let Ok(holders) = listed else { return false };
        let mut is_whole = true;
        for holder in holders {
            let consumer = session_of(&holder.consumer_name)
                .and_then(|session| self.stats.session_owner(session));
            for element in &holder.elements {
                let Some(fields) = Fields::from_listing(element, &self.interpreter) else {
                    is_whole = false;
                    continue;
                };
                let message =
                    found.entry(fields.broker_id).or_insert(FoundMessage::queued(fields, seen_at));
                message.stage = Stage::Delivered;
                message.not_before = None;
                message.consumer = consumer.clone();
            }
        }
        is_whole
    }

    /// Turns `found` into events: messages that were sent to this address, or removals from their
    /// origin if this is a dead-letter or expiry address.
    async fn describe(
        &self,
        link: &Link,
        address: &Name,
        queue: &QueueStats,
        found: Found,
        browse: &mut BrowseResult,
    ) -> Result<(), BrokerError> {
        let naming = self.connection.naming.get();
        for FoundMessage { mut fields, stage, not_before, seen_at, consumer } in found.into_values()
        {
            if let Some(origin) = &fields.origin.address {
                // Only the origin's settings can reveal that this address takes its dead letters.
                if !queue.kind.is_dlq() {
                    self.settings.of(origin).await?;
                }
                if self.settings.dlq_kind(origin).is_some() {
                    // A replay keeps the timestamp of its first attempt.
                    fields.timestamp = 0;
                    fields.is_replay = true;
                }
            }

            let Some(kind) =
                self.settings.dlq_kind(address).or(queue.kind.is_dlq().then_some(queue.kind))
            else {
                // A wildcard subscription holds messages that were sent to other addresses.
                let sent_to = fields.address.take().filter(|_| is_wildcard(address));
                let sent_to = sent_to.unwrap_or_else(|| address.clone());
                let context = EventContext {
                    stage,
                    ..EventContext::queued(sent_to, link.node_hash, seen_at)
                };
                fields.resolve_reply_to(&naming);
                let event = fields.into_event(context, &self.interpreter);
                let (client, service) = consumer.map(|it| (it.client, it.service)).unzip();
                let peer = service.flatten().map(view::peer);
                browse.messages.push(MessageEvent { not_before, client, peer, ..event });
                continue;
            };

            browse.is_exhaustive = false;
            let Some(original_id) = fields.origin.broker_id else { continue };
            let stage = match fields.origin.expired_at {
                Some(_) if kind == QueueKind::Expiry => Stage::Expired,
                _ => Stage::dead_lettered(queue.name.clone(), Some(fields.broker_id)),
            };
            browse.removals.push(MessageEvent::with_broker_id(
                view::SAMPLING,
                fields.origin.address.unwrap_or_default(),
                view::message_key(link.node_hash, original_id),
                stage,
                TimeBounds::seen_at(seen_at),
            ));
        }
        Ok(())
    }
}

/// Picks the session out of `ServerConsumer [id=connection:session:consumer, …`.
fn session_of(consumer_name: &str) -> Option<&str> {
    let ids = consumer_name.split_once("id=")?.1.split_once(", ")?.0;
    Some(ids.split_once(':')?.1.rsplit_once(':')?.0)
}

#[async_trait]
impl Browser for QueueSampler {
    async fn browse(
        &self,
        address: &Name,
        queue: &QueueStats,
        limits: BrowseLimits,
    ) -> Result<BrowseResult, BrokerError> {
        let link = self.connection.link()?;
        let counters = &queue.counters;
        if self.settings.of(address).await?.limits_message_count() {
            self.set_obstacle(address, Some(Obstacle::MessageLimit));
            return Ok(BrowseResult::default());
        }

        let mut found = Found::default();
        let mut saw_all_waiting = counters.waiting() == 0;
        if queue.is_unsafe_to_browse {
            self.set_obstacle(address, Some(Obstacle::PurgedByBrowsing));
        } else if limits.waiting > 0 {
            saw_all_waiting =
                self.browse(&link, address, queue, limits.waiting, &mut found).await?;
        }

        // List after the browse, so that a message that is delivered meanwhile is still found.
        let was_listed =
            limits.in_delivery && self.list_in_delivery(&link, queue, &mut found).await;
        if !was_listed && counters.consumers > 0 && !found.is_empty() {
            // A paged message looks undelivered to a browser even while a consumer has it.
            if link.attribute(&format!("address.{address}"), "paging").await != Ok(false) {
                for message in found.values_mut().filter(|it| it.stage != Stage::Delivered) {
                    message.stage = Stage::Queued(QueuedState::Unknown);
                }
            }
        }

        let is_exhaustive =
            saw_all_waiting && (was_listed || counters.in_delivery == 0) && counters.scheduled == 0;
        let mut browse = BrowseResult { is_exhaustive, ..BrowseResult::default() };
        self.describe(&link, address, queue, found, &mut browse).await?;
        Ok(browse)
    }

    fn obstacle(&self, address: &str) -> Option<Note> {
        let (_, obstacle) = lock(&self.obstacles).get(address).cloned()?;
        let (message, remedy) = match &obstacle {
            Obstacle::MessageLimit => (
                "this address is not sampled, because it has max-size-messages set and the broker counts \
                 an AMQP message twice towards that limit once it has been looked at",
                "limit the address with max-size-bytes instead",
            ),
            Obstacle::PurgedByBrowsing => (
                "waiting requests are not sampled, because the queue has purge-on-no-consumers set and \
                 closing a browser can trigger the purge",
                "none is needed to see the requests that consumers hold",
            ),
            Obstacle::Refused(failure) => {
                (&*failure.cause, failure.remedy.as_deref().unwrap_or_default())
            }
        };
        Some(Note::new(NoteKind::NotSampled, message, remedy))
    }
}
