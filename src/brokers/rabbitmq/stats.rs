//! Reads the counters of a virtual host's queues.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use serde::Deserialize;
use tokio::time::Instant;

use super::capture::notifications::is_followed;
use super::capture::services::Services;
use super::catalog::{self, Queue, or_default};
use super::connection::Connection;
use super::consumer_counts::{ConsumerCounts, LAG};
use super::dlq::{Discovery, Profile};
use super::management::Management;
use super::settings::DeadLetterRoute;
use super::totals::MonotonicTotals;
use super::{OWN_PREFIX, names};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::rabbitmq::consumer_counts::ConsumerRef;
use crate::brokers::{BrokerError, Consumer, NodeStatus, StatsSource};
use crate::model::ids::hash;
use crate::model::stats::queue_snapshot::{
    AddressStats, CounterSemantics, Counters, QueueKind, QueueStats,
};
use crate::model::topology::Members;
use crate::model::{Name, QueueSnapshot, TimeDelta, Timestamp};
use crate::{clock, lock};

/// A slow listing is not repeated until this many times its duration has passed.
const PAUSE_FACTOR: u32 = 10;
const LONGEST_PAUSE_PER_QUEUE: Duration = Duration::from_millis(10);
/// A new queue reports its counters within this time.
const FIRST_REPORT: TimeDelta = TimeDelta::seconds(10);
const STRATEGY: &str = "dead-letter-strategy";
const CONSUMERS_AGE: Duration = Duration::from_secs(5);
/// With more consumers than this they are not listed, as that listing has no pages.
const MAX_LISTED_CONSUMERS: u64 = 5_000;
const CONSUMER_COLUMNS: &str = "queue.name,consumer_tag,channel_details.user,channel_details.node,channel_details.connection_name";

/// A consumer, other than one of the Stream protocol.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Attached {
    pub queue: Named,
    consumer_tag: String,
    #[serde(deserialize_with = "or_default")]
    pub channel_details: ChannelDetails,
}

impl Attached {
    /// This consumer as a `ConsumerRef`, with the hash of its connection's name.
    fn reader(&self) -> Option<(u64, ConsumerRef)> {
        let ChannelDetails { user, connection_name, .. } = &self.channel_details;
        let reader = ConsumerRef {
            queue: self.queue.name.clone(),
            tag: (*self.consumer_tag).into(),
            user: user.as_deref().map(Name::from),
        };
        Some((hash(0, connection_name.as_ref()?.as_bytes()), reader))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: Name,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ChannelDetails {
    pub user: Option<String>,
    pub node: Option<Name>,
    pub connection_name: Option<String>,
}

/// What the last listing showed besides counters.
#[derive(Default)]
pub struct Listing {
    pub streams: BTreeMap<Name, Members>,
    pub consumers: Arc<[Attached]>,
    /// By queue.
    pub dead_letter_routes: HashMap<Name, DeadLetterRoute>,
    /// The dead-letter exchanges of quorum queues that keep a dead letter until some queue takes it.
    pub at_least_once: HashSet<Name>,
}

#[derive(Default)]
struct State {
    /// The last snapshot, with the time from which it may be replaced.
    last: Option<(Instant, QueueSnapshot)>,
    consumers: Option<(Instant, Arc<[Attached]>)>,
    /// Since when each queue has been listed with no counters.
    silent: HashMap<Name, Timestamp>,
}

pub struct StatsReader {
    pub management: Arc<Management>,
    pub discovery: Arc<Discovery>,
    pub consumer_counts: Arc<Mutex<ConsumerCounts>>,
    pub monotonic_totals: Mutex<MonotonicTotals>,
    pub services: Arc<Services>,
    pub health: HealthSlot,
    connection: Arc<Connection>,
    listing: Mutex<Option<Arc<Listing>>>,
    state: tokio::sync::Mutex<State>,
    /// The time from which `monotonic_totals` counts.
    started_at: Timestamp,
}

impl StatsReader {
    pub fn new(
        connection: Arc<Connection>,
        management: Arc<Management>,
        discovery: Arc<Discovery>,
        health: HealthSlot,
    ) -> Self {
        Self {
            management,
            discovery,
            consumer_counts: Arc::default(),
            monotonic_totals: Mutex::default(),
            services: Arc::default(),
            health,
            connection,
            listing: Mutex::default(),
            state: Default::default(),
            started_at: clock::now(),
        }
    }

    pub fn listing(&self) -> Option<Arc<Listing>> {
        lock(&self.listing).clone()
    }

    async fn read(&self, state: &mut State) -> Result<QueueSnapshot, BrokerError> {
        let connection = self.connection.link().await.map_or(0, |link| link.number);
        if state.last.as_ref().is_none_or(|(_, last)| last.connection != connection) {
            // On a new connection, read and check the broker's version.
            self.management.facts().await?;
        }

        let asked_at = clock::now();
        let mut queue_stats = Vec::new();
        let mut profiles = Vec::new();
        let mut streams = BTreeMap::new();
        let mut silent = HashMap::default();
        let mut dead_letter_routes = HashMap::default();
        let mut at_least_once = HashSet::default();
        let is_whole = catalog::visit_all(&self.management, |queues| {
            let mut monotonic_totals = lock(&self.monotonic_totals);
            for queue in queues.iter().filter(|queue| !names::is_internal(&queue.name)) {
                if queue.is_stream() {
                    streams.insert(queue.name.clone(), members(queue));
                } else if queue.consumers.is_none() && matches!(&*queue.state, "running" | "") {
                    silent.insert(
                        queue.name.clone(),
                        state.silent.get(&queue.name).copied().unwrap_or(asked_at),
                    );
                }
                queue_stats.push(reading(queue, monotonic_totals.read(queue, asked_at)));
                if let Some(exchange) = queue.text_setting("dead-letter-exchange").map(Name::from) {
                    let strategies =
                        [queue.argument(STRATEGY), queue.effective_policy_definition.get(STRATEGY)];
                    if strategies.into_iter().flatten().any(|it| it == "at-least-once") {
                        at_least_once.insert(exchange.clone());
                    }
                    let routing_key = queue.text_setting("dead-letter-routing-key").map(Name::from);
                    dead_letter_routes
                        .insert(queue.name.clone(), DeadLetterRoute { exchange, routing_key });
                }
                profiles.push(Profile::of(queue));
            }
        });
        let is_whole = is_whole.await?;
        lock(&self.monotonic_totals).end_listing(asked_at);
        lock(&self.consumer_counts).correct(
            queue_stats.iter_mut().map(|it| (&it.name, &mut it.counters.consumers)),
            asked_at,
        );
        self.discovery.add_listing(profiles);

        let mute = silent.values().filter(|since| asked_at - **since > FIRST_REPORT).count();
        state.silent = silent;
        if mute > 0 && mute + streams.len() == queue_stats.len() {
            return Err(BrokerError::config("the management API has no counters for the queues").with_remedy("set management_agent.disable_metrics_collector and management.disable_stats to false"));
        }

        let consumers = self
            .consumers(
                state,
                queue_stats.iter().map(|it| it.counters.consumers).fold(0, u64::saturating_add),
                !streams.is_empty(),
            )
            .await;
        // The statistics leave AMQP 1.0 out, and the listing shows no channel for such a consumer.
        let mut counted = HashMap::<&Name, bool>::default();
        for consumer in consumers.iter() {
            *counted.entry(&consumer.queue.name).or_insert(true) &=
                consumer.channel_details.connection_name.is_some();
        }
        for QueueStats { name, counters, hides_progress, .. } in &mut queue_stats {
            *hides_progress = counters.consumers > 0
                && !counted.get(name).copied().unwrap_or(counters.acknowledged > 0);
        }
        *lock(&self.listing) =
            Some(Arc::new(Listing { streams, consumers, dead_letter_routes, at_least_once }));

        let is_exhaustive = is_whole && mute == 0;
        Ok(QueueSnapshot {
            node: 0,
            connection,
            started_at: self.started_at,
            semantics: CounterSemantics {
                counts_removals: false,
                are_totals_shared: false,
                is_exact: true,
            },
            asked_at,
            answered_at: clock::now(),
            lag: LAG,

            is_exhaustive,
            has_all_temporary: is_exhaustive,
            left_out: 0,
            addresses: queue_stats
                .into_iter()
                .map(|queue| (queue.name.clone(), AddressStats { queues: vec![queue] }))
                .collect(),
        })
    }

    /// Lists the consumers, or reuses a recent listing. `count` leaves out the consumers of
    /// streams, hence `has_streams`.
    async fn consumers(&self, state: &mut State, count: u64, has_streams: bool) -> Arc<[Attached]> {
        if (count == 0 && !has_streams) || count > MAX_LISTED_CONSUMERS {
            lock(&self.consumer_counts).add_listed(Vec::new());
            state.consumers = None;
        } else if state
            .consumers
            .as_ref()
            .is_none_or(|(read_at, _)| read_at.elapsed() > CONSUMERS_AGE)
        {
            let mut listed: Vec<Attached> = self
                .management
                .list("consumers", &[("columns", CONSUMER_COLUMNS)])
                .await
                .unwrap_or_default();
            listed.retain(|it| {
                !it.consumer_tag.starts_with(OWN_PREFIX)
                    && !it.consumer_tag.starts_with("stream.subid-")
            });
            let followed = listed.iter().filter(|it| is_followed(&it.queue.name, &it.consumer_tag));
            lock(&self.consumer_counts).add_listed(followed.filter_map(Attached::reader).collect());
            state.consumers = Some((Instant::now(), listed.into()));
        }
        state.consumers.as_ref().map(|(_, listed)| listed.clone()).unwrap_or_default()
    }
}

#[async_trait]
impl StatsSource for StatsReader {
    async fn identify(&self) -> Option<Name> {
        let link = self.connection.link().await.ok()?;
        if link.identity.get().is_none() {
            let facts = self.management.facts().await;
            let cluster = facts.or_else(|error| self.health.record(Err(error))).ok()?.cluster_name;
            let _ = link.identity.set(format!("{cluster}/{}", self.management.vhost).into());
        }
        link.identity.get().cloned()
    }

    async fn snapshot(&self) -> Result<NodeStatus, BrokerError> {
        let mut state = self.state.lock().await;
        let began = Instant::now();
        let mut snapshot = match state.last.as_ref().filter(|(due, _)| began < *due) {
            Some((_, snapshot)) => snapshot.clone(),
            None => match self.read(&mut state).await {
                Ok(snapshot) => {
                    let pause = (began.elapsed() * PAUSE_FACTOR)
                        .min(LONGEST_PAUSE_PER_QUEUE * snapshot.addresses.len() as u32);
                    state.last.insert((began + pause, snapshot)).1.clone()
                }
                Err(error) => {
                    *lock(&self.listing) = None;
                    return self.health.record(Err(error));
                }
            },
        };
        self.health.set(PartHealth::Working);
        let dead_letter_queues = self.discovery.queues();
        let delay_queues = self.discovery.delay_queues();
        for queue in snapshot.addresses.values_mut().flat_map(|address| &mut address.queues) {
            if dead_letter_queues.contains(&queue.name) {
                queue.kind = QueueKind::DeadLetter;
            }
            queue.delays = delay_queues.contains(&queue.name);
        }
        let attached = self.listing().map(|listing| listing.consumers.clone()).unwrap_or_default();
        let consumers = attached.iter().map(|Attached { queue, channel_details, .. }| Consumer {
            queue: queue.name.clone(),
            user: channel_details.user.clone(),
            remote_address: peer_of(channel_details.connection_name.as_deref().unwrap_or_default())
                .to_owned(),
            protocol: "AMQP".to_owned(),
            client_id: None,
            holds: None,
        });
        Ok(NodeStatus::Active {
            snapshot,
            consumers: consumers.collect(),
            unlisted_peers: Vec::new(),
        })
    }
}

/// The broker names a connection "client -> node".
pub fn peer_of(connection: &str) -> &str {
    connection.split_once(" -> ").map_or(connection, |(peer, _)| peer)
}

pub fn kind_of(queue: &Queue) -> QueueKind {
    if queue.is_stream() {
        QueueKind::Stream
    } else if queue.exclusive || super::view::is_temporary(&queue.name) {
        QueueKind::Temporary
    } else {
        QueueKind::Regular
    }
}

fn reading(queue: &Queue, (added, acknowledged): (u64, u64)) -> QueueStats {
    QueueStats {
        name: queue.name.clone(),
        kind: kind_of(queue),
        is_unsafe_to_browse: true,
        counters: Counters {
            added,
            acknowledged,
            depth: queue.messages,
            in_delivery: queue.messages_unacknowledged,
            consumers: queue.consumers.unwrap_or(0),
            ..Counters::default()
        },
        redelivered: queue.message_stats.redeliver,
        limit: queue.limit("max-length"),
        ..QueueStats::default()
    }
}

pub fn members(stream: &Queue) -> Members {
    let leader = stream.leader.clone().filter(|leader| stream.online.contains(leader));
    let others = stream.members.iter().filter(|node| Some(*node) != leader.as_ref()).cloned();
    let (replicas, offline) = others.partition(|node| stream.online.contains(node));
    Members { leader, replicas, offline }
}
