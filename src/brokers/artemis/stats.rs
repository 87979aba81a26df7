//! Reads one node's queues, counters and consumers.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;

use super::address_settings::AddressSettings;
use super::cluster::Cluster;
use super::connection::Connection;
use super::control::Control;
use super::death_times::{DeathTimes, Reading};
use super::listing::{self, QueueRow};
use super::naming::{self, Acceptor, Naming};
use super::service_name::service_name;
use crate::brokers::amqp10::CLIENT_ID_PREFIX;
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{BrokerError, Consumer, NodeStatus, StatsSource};
use crate::model::capture::responders::consumer_name;
use crate::model::ids::mix;
use crate::model::stats::queue_snapshot::{MAX_QUEUES, QueueKind, QueueStats};
use crate::model::{Name, NodeIndex, QueueSnapshot, TimeDelta, Timestamp};
use crate::protocols::core::{self, CoreError};
use crate::{clock, lock};

/// How long temporary queues are left out of listings after their churn has spoilt one.
const PAUSE_AFTER_CHURN: TimeDelta = TimeDelta::seconds(3);
/// How long temporary queues are left out after a listing had more than `MAX_QUEUES` queues.
const PAUSE_AFTER_EXCESS: TimeDelta = TimeDelta::minutes(1);
const LISTING_RETRIES: usize = 3;
/// A reload of the broker's configuration can change its acceptors.
const ACCEPTORS_MAX_AGE: TimeDelta = TimeDelta::minutes(10);
/// The first version whose management shows its acceptors.
const SHOWS_ACCEPTORS: [u32; 2] = [2, 20];
/// The address prefixes of the broker's own queues, and of ours.
pub const INTERNAL_PREFIXES: [&str; 5] = [
    "activemq.management",
    "$.artemis.internal.",
    "$sys.",
    "ActiveMQ.Advisory.",
    super::OWN_PREFIX,
];

#[derive(Default)]
struct Consumers {
    listed_at: Option<Timestamp>,
    /// A hash of the queues' consumer counts at `listed_at`.
    digest: u64,
    all: Arc<[Consumer]>,
    by_session: HashMap<String, SessionOwner>,
}

/// The client behind a session that consumes.
#[derive(Clone)]
pub struct SessionOwner {
    /// The user and the host.
    pub client: Name,
    pub service: Option<Name>,
}

#[derive(Default)]
struct Acceptors {
    /// The number of the contact over which they were read, and when.
    read: Option<(u64, Timestamp)>,
    all: Vec<Acceptor>,
}

pub struct StatsReader {
    node: NodeIndex,
    connection: Arc<Connection>,
    cluster: Arc<Cluster>,
    settings: Arc<AddressSettings>,
    consumers: Mutex<Consumers>,
    acceptors: Mutex<Acceptors>,
    lasting_only_until: Mutex<Timestamp>,
    /// The number of queues, temporary ones included, when those were last listed.
    queue_count: Mutex<usize>,
    pub death_times: Arc<Mutex<DeathTimes>>,
    pub health: HealthSlot,
}

impl StatsReader {
    pub fn new(
        node: NodeIndex,
        connection: Arc<Connection>,
        cluster: Arc<Cluster>,
        settings: Arc<AddressSettings>,
        health: HealthSlot,
    ) -> Self {
        Self {
            node,
            connection,
            cluster,
            settings,
            consumers: Mutex::default(),
            acceptors: Mutex::default(),
            lasting_only_until: Mutex::default(),
            queue_count: Mutex::default(),
            death_times: Arc::default(),
            health,
        }
    }

    pub fn session_owner(&self, session: &str) -> Option<SessionOwner> {
        lock(&self.consumers).by_session.get(session).cloned()
    }

    async fn read(&self, link: &Control) -> Result<NodeStatus, BrokerError> {
        self.settings.read_defaults().await?;
        let listed = async {
            self.read_acceptors(link).await?;
            let snapshot = self.read_queues(link).await?;
            let escapes_topics = link.is_at_least(naming::ESCAPES_TOPICS);
            let naming = Naming::new(&lock(&self.acceptors).all, &snapshot, escapes_topics);
            self.connection.naming.set(naming.into());
            let consumers = self.read_consumers(link, &snapshot).await?;
            Ok(NodeStatus::Active {
                snapshot,
                consumers,
                unlisted_peers: self
                    .connection
                    .link()
                    .map_or(Vec::new(), |link| self.cluster.unlisted_peers(&link)),
            })
        };
        listed.await.map_err(|error| self.connection.management_error(&error, "list queues"))
    }

    async fn read_acceptors(&self, link: &Control) -> core::Result<()> {
        let is_fresh = lock(&self.acceptors).read.is_some_and(|(number, at)| {
            number == link.number && clock::now() - at < ACCEPTORS_MAX_AGE
        });
        if is_fresh || !link.is_at_least(SHOWS_ACCEPTORS) {
            return Ok(());
        }
        let all = match link.attribute::<String>("broker", "acceptorsAsJSON").await {
            Ok(json) => serde_json::from_str(&json).unwrap_or_default(),
            // A role may be denied this attribute alone. Prefixed reply addresses then prove nothing.
            Err(CoreError::Management(_) | CoreError::JolokiaRefused(_)) => Vec::new(),
            Err(error) => return Err(error),
        };
        *lock(&self.acceptors) = Acceptors { read: Some((link.number, clock::now())), all };
        Ok(())
    }

    /// Returns the rows, whether all non-temporary queues are listed, and whether all temporary
    /// ones are.
    ///
    /// The broker fails a whole listing if a queue is deleted while it is written. Where temporary
    /// queues come and go that fast, they are left out for a while so that the others still show.
    async fn list_queues(
        &self,
        link: &Control,
        now: Timestamp,
    ) -> core::Result<(Vec<QueueRow>, bool, bool)> {
        if now >= *lock(&self.lasting_only_until) {
            let all = listing::all_queues(link).await;
            if let Ok(all) = &all {
                *lock(&self.queue_count) = all.count;
            }
            let pause = match all {
                Ok(all) if all.is_exhaustive => return Ok((all.rows, true, true)),
                Ok(all) if all.count > MAX_QUEUES => PAUSE_AFTER_EXCESS,
                Ok(_) | Err(CoreError::Management(_)) => PAUSE_AFTER_CHURN,
                Err(error) => return Err(error),
            };
            *lock(&self.lasting_only_until) = now + pause;
        }
        let mut lasting = listing::non_temporary_queues(link).await;
        // Other queues are deleted too, if less often.
        for _ in 0..LISTING_RETRIES {
            if matches!(lasting, Err(CoreError::Management(_))) {
                lasting = listing::non_temporary_queues(link).await;
            }
        }
        let lasting = lasting?;
        Ok((lasting.rows, lasting.is_exhaustive, false))
    }

    async fn read_queues(&self, link: &Control) -> core::Result<QueueSnapshot> {
        let asked_at = clock::now();
        let id_before = link.newest_message_id();
        let (rows, is_exhaustive, has_all_temporary) = self.list_queues(link, asked_at).await?;
        let node = self.node;
        let connection = link.number;
        let started_at = link.started_at;
        let answered_at = clock::now();
        let mut snapshot = QueueSnapshot {
            node,
            connection,
            started_at,
            asked_at,
            answered_at,
            is_exhaustive,
            has_all_temporary,
            left_out: lock(&self.queue_count).saturating_sub(rows.len()) as u32,
            ..QueueSnapshot::default()
        };

        for row in rows {
            let is_internal = row.internal_queue.0 != 0
                || *row.address == link.notification_address
                || INTERNAL_PREFIXES.iter().any(|prefix| row.address.starts_with(prefix));
            if is_internal {
                continue;
            }
            let queues = &mut snapshot.addresses.entry(row.address.clone()).or_default().queues;
            // A queue can move from one page to the next between two calls.
            if queues.iter().all(|queue| queue.name != row.name) {
                queues.reserve_exact(1);
                queues.push(self.reading(row));
            }
        }
        let removals = snapshot
            .queues()
            .map(|(_, it)| it.counters.dead_lettered.wrapping_add(it.counters.expired));
        let arrivals =
            snapshot.queues().filter(|(_, it)| it.kind.is_dlq()).map(|(_, it)| it.counters.added);
        lock(&self.death_times).add(Reading {
            connection,
            ids: id_before..link.newest_message_id(),
            dead_lettered: removals.chain(arrivals).fold(0, u64::wrapping_add),
            at: answered_at,
        });
        Ok(snapshot)
    }

    fn reading(&self, row: QueueRow) -> QueueStats {
        let dlq_kind =
            self.settings.dlq_kind(&row.address).or_else(|| self.settings.dlq_kind(&row.name));
        let counters = row.counters();
        QueueStats {
            name: row.name,
            incarnation: row.id.0,
            kind: if row.temporary.0 != 0 {
                QueueKind::Temporary
            } else {
                dlq_kind.unwrap_or_default()
            },
            is_subscription: row.routing_type.eq_ignore_ascii_case("multicast"),
            is_unsafe_to_browse: row.purge_on_no_consumers.0 != 0,
            counters,
            limit: Some(row.ring_size.0).filter(|size| *size > 0),
            ..QueueStats::default()
        }
    }

    /// Lists the consumers, or reuses the last list. The list is reused for longer while consumer
    /// counts are unchanged, and longer still while no message is in delivery.
    async fn read_consumers(
        &self,
        link: &Control,
        snapshot: &QueueSnapshot,
    ) -> core::Result<Arc<[Consumer]>> {
        let lasting = snapshot.queues().filter(|(_, queue)| queue.kind != QueueKind::Temporary);
        let digest =
            lasting.fold(link.number, |digest, (_, queue)| mix(digest, queue.counters.consumers));
        {
            let known = lock(&self.consumers);
            let is_holding = snapshot.queues().any(|(_, queue)| queue.counters.in_delivery > 0);
            let max_age = match (digest == known.digest, is_holding) {
                (false, _) => TimeDelta::seconds(2),
                (true, true) => TimeDelta::seconds(10),
                (true, false) => TimeDelta::minutes(1),
            };
            if known.listed_at.is_some_and(|at| snapshot.asked_at - at < max_age) {
                return Ok(known.all.clone());
            }
        }

        let rows = match listing::consumers(link).await {
            // A consumer that closes meanwhile can fail this listing too. No verdict rests on it.
            Err(CoreError::Management(_)) => return Ok(lock(&self.consumers).all.clone()),
            listed => listed?,
        };

        let mut all = Vec::new();
        let mut by_session = HashMap::default();
        let is_ours = |row: &listing::ConsumerRow| {
            row.session.starts_with(CLIENT_ID_PREFIX) || row.client_id.starts_with(CLIENT_ID_PREFIX)
        };
        for row in rows.into_iter().filter(|row| !is_ours(row)) {
            let given = |text: String| (!text.is_empty()).then_some(text);
            let user = given(row.validated_user).or(given(row.user));
            let remote_address = row.remote_address.trim_start_matches('/').to_owned();
            let client = consumer_name(user.as_deref(), &remote_address).into();
            let service = service_name(Some(&row.client_id), user.as_deref());
            by_session.insert(row.session, SessionOwner { client, service });
            all.push(Consumer {
                queue: row.queue,
                user,
                remote_address,
                protocol: row.protocol,
                client_id: given(row.client_id),
                holds: row.messages_in_transit.map(|count| count.0),
            });
        }

        let all: Arc<[Consumer]> = all.into();
        *lock(&self.consumers) =
            Consumers { listed_at: Some(snapshot.asked_at), digest, all: all.clone(), by_session };
        Ok(all)
    }
}

impl StatsReader {
    /// The node's management channel. Returns `None` if the node is passive.
    async fn reach(&self) -> Result<Option<Arc<Control>>, BrokerError> {
        if self.connection.reconnector.link().await.is_err() {
            self.cluster.first_attempts().await;
        }
        if let Some(why) = self.cluster.passivity(self.node).await {
            self.connection.health.set(PartHealth::Standby(why));
            return Ok(None);
        }
        match self.connection.health.record(self.connection.link()) {
            Ok(link) => Ok(Some(link.control.clone())),
            Err(error) => self.connection.reach_jolokia().await.map(Some).map_err(|_| error),
        }
    }
}

#[async_trait]
impl StatsSource for StatsReader {
    async fn identify(&self) -> Option<Name> {
        Some(self.reach().await.ok()??.node_id.as_str().into())
    }

    async fn snapshot(&self) -> Result<NodeStatus, BrokerError> {
        let Some(link) = self.reach().await? else { return Ok(NodeStatus::Passive) };
        let mut node_status = self.read(&link).await;
        if node_status.is_err()
            && self.connection.control().is_ok_and(|now| now.number == link.number)
        {
            // Retry once: a non-temporary queue may have been deleted during the listing.
            node_status = self.read(&link).await;
        }
        self.health.record(node_status)
    }
}
