//! Reads one node's queues, counters and consumers.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::address_settings::AddressSettings;
use super::cluster::Cluster;
use super::connection::Connection;
use super::control::Control;
use super::core::{self, CoreError};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{Consumer, Fault, Standing, Topology};
use crate::model::ids::mix;
use crate::model::letter::QueueState;
use crate::model::survey::{Counters, QueueKind, QueueReading};
use crate::model::{Micros, Name, NodeIndex, Survey};
use crate::{clock, lock};

const PAGE_SIZE: usize = 1_000;
const EVERYTHING: &str = r#"{"field":"","operation":"","value":""}"#;
const LASTING: &str = r#"{"field":"temporary","operation":"EQUALS","value":"false"}"#;
const LASTING_ONLY_FOR: Micros = Micros::seconds(3);
const MAX_QUEUES: usize = 20_000;
const MAX_CONSUMERS: usize = 2_000;
/// The broker's own queues, and ours.
const INTERNAL_PREFIXES: [&str; 5] = [
    "activemq.management",
    "$.artemis.internal.",
    "$sys.",
    "ActiveMQ.Advisory.",
    super::OWN_PREFIX,
];

#[derive(Deserialize)]
struct Page<T> {
    data: Vec<T>,
    count: usize,
}

/// A number or a flag. Listings give each as a string.
#[derive(Default)]
struct Cell(u64);

impl<'de> Deserialize<'de> for Cell {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Form<'a> {
            Text(#[serde(borrow)] Cow<'a, str>),
            Number(i64),
            Flag(bool),
        }
        Ok(Self(match Form::deserialize(deserializer)? {
            Form::Text(text) => text.parse().unwrap_or(u64::from(text == "true")),
            Form::Number(number) => number.try_into().unwrap_or(0),
            Form::Flag(flag) => flag.into(),
        }))
    }
}

/// The counters that proofs rest on have no default: a broker that lacks one must not read as idle.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueueRow {
    id: Cell,
    name: Name,
    address: Name,
    routing_type: String,
    temporary: Cell,
    purge_on_no_consumers: Cell,
    messages_added: Cell,
    messages_acked: Cell,
    message_count: Cell,
    delivering_count: Cell,
    consumer_count: Cell,
    #[serde(default)]
    scheduled_count: Cell,
    #[serde(default)]
    messages_expired: Cell,
    #[serde(default)]
    messages_killed: Cell,
    #[serde(default)]
    internal_queue: Cell,
    enabled: Option<Cell>,
    #[serde(default)]
    ring_size: Cell,
    #[serde(default)]
    last_value: Cell,
}

impl QueueRow {
    fn counters(&self) -> Counters {
        Counters {
            added: self.messages_added.0,
            acknowledged: self.messages_acked.0,
            expired: self.messages_expired.0,
            dead_lettered: self.messages_killed.0,
            depth: self.message_count.0,
            in_delivery: self.delivering_count.0,
            scheduled: self.scheduled_count.0,
            consumers: self.consumer_count.0,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConsumerRow {
    session: String,
    queue: Name,
    user: String,
    validated_user: String,
    remote_address: String,
    protocol: String,
    #[serde(rename = "clientID")]
    client_id: String,
    messages_in_transit: Option<Cell>,
}

#[derive(Default)]
struct Consumers {
    listed_at: Option<Micros>,
    /// Of the consumer counts at the time.
    digest: u64,
    all: Arc<[Consumer]>,
    by_session: HashMap<String, Name>,
}

pub struct Surveyor {
    node: NodeIndex,
    connection: Arc<Connection>,
    cluster: Arc<Cluster>,
    settings: Arc<AddressSettings>,
    consumers: Mutex<Consumers>,
    lasting_only_until: Mutex<Micros>,
    pub health: HealthSlot,
}

impl Surveyor {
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
            lasting_only_until: Mutex::default(),
            health,
        }
    }

    /// The user and host behind a session that consumes.
    pub fn session_owner(&self, session: &str) -> Option<Name> {
        lock(&self.consumers).by_session.get(session).cloned()
    }

    async fn read(&self, link: &Control) -> Result<Standing, Fault> {
        self.settings.read_defaults().await?;
        let listed = async {
            let survey = self.read_queues(link).await?;
            let consumers = self.read_consumers(link, &survey).await?;
            Ok(Standing::Active {
                survey,
                consumers,
                unlisted_peers: self
                    .connection
                    .link()
                    .map_or(Vec::new(), |link| self.cluster.unlisted_peers(&link)),
            })
        };
        listed.await.map_err(|error| self.connection.management_fault(&error, "list queues"))
    }

    /// Also returns whether all lasting queues are listed, and whether all temporary ones are.
    ///
    /// The broker fails a whole listing if a queue is deleted while it is written. Where temporary
    /// queues come and go that fast, they are left out for a while so that the others still show.
    async fn list_queues(
        &self,
        link: &Control,
        now: Micros,
    ) -> core::Result<(Vec<QueueRow>, bool, bool)> {
        if now >= *lock(&self.lasting_only_until) {
            match list(link, "listQueues", EVERYTHING, MAX_QUEUES).await {
                Ok((rows, true)) => return Ok((rows, true, true)),
                Ok(_) | Err(CoreError::Management(_)) => {
                    *lock(&self.lasting_only_until) = now + LASTING_ONLY_FOR
                }
                Err(error) => return Err(error),
            }
        }
        let (rows, is_exhaustive) = list(link, "listQueues", LASTING, MAX_QUEUES).await?;
        Ok((rows, is_exhaustive, false))
    }

    async fn read_queues(&self, link: &Control) -> core::Result<Survey> {
        let asked_at = clock::now();
        let (rows, is_exhaustive, has_all_temporary) = self.list_queues(link, asked_at).await?;
        let (node, connection, started_at, answered_at) =
            (self.node, link.number, link.started_at, clock::now());
        let mut survey = Survey {
            node,
            connection,
            started_at,
            asked_at,
            answered_at,
            is_exhaustive,
            has_all_temporary,
            ..Survey::default()
        };
        for row in rows {
            let is_internal = row.internal_queue.0 != 0
                || *row.address == link.notification_address
                || INTERNAL_PREFIXES.iter().any(|prefix| row.address.starts_with(prefix));
            if is_internal {
                continue;
            }
            let queues = &mut survey.addresses.entry(row.address.clone()).or_default().queues;
            // A queue can move from one page to the next between two calls.
            if queues.iter().all(|queue| queue.name != row.name) {
                queues.reserve_exact(1);
                queues.push(self.reading(row));
            }
        }
        Ok(survey)
    }

    fn reading(&self, row: QueueRow) -> QueueReading {
        let graveyard =
            self.settings.graveyard(&row.address).or_else(|| self.settings.graveyard(&row.name));
        let counters = row.counters();
        QueueReading {
            name: row.name,
            incarnation: row.id.0,
            kind: if row.temporary.0 != 0 {
                QueueKind::Temporary
            } else {
                graveyard.unwrap_or_default()
            },
            is_subscription: row.routing_type.eq_ignore_ascii_case("multicast"),
            is_unsafe_to_browse: row.purge_on_no_consumers.0 != 0,
            hides_progress: false,
            counters,
        }
    }

    /// A list is reused for longer while no consumer comes or goes, and longer still while none holds anything.
    async fn read_consumers(
        &self,
        link: &Control,
        survey: &Survey,
    ) -> core::Result<Arc<[Consumer]>> {
        let lasting = survey.queues().filter(|(_, queue)| queue.kind != QueueKind::Temporary);
        let digest =
            lasting.fold(link.number, |digest, (_, queue)| mix(digest, queue.counters.consumers));
        {
            let known = lock(&self.consumers);
            let is_holding = survey.queues().any(|(_, queue)| queue.counters.in_delivery > 0);
            let most = match (digest == known.digest, is_holding) {
                (false, _) => Micros::seconds(2),
                (true, true) => Micros::seconds(10),
                (true, false) => Micros::minutes(1),
            };
            if known.listed_at.is_some_and(|at| survey.asked_at - at < most) {
                return Ok(known.all.clone());
            }
        }
        let (rows, _) =
            match list::<ConsumerRow>(link, "listConsumers", EVERYTHING, MAX_CONSUMERS).await {
                // A consumer that closes meanwhile can fail this listing too. No verdict rests on it.
                Err(CoreError::Management(_)) => return Ok(lock(&self.consumers).all.clone()),
                listed => listed?,
            };
        let (mut all, mut by_session) = (Vec::new(), HashMap::default());
        for row in rows.into_iter().filter(|row| !row.session.starts_with("brokerscope-")) {
            let given = |text: String| (!text.is_empty()).then_some(text);
            let user = given(row.validated_user).or(given(row.user));
            let remote_address = row.remote_address.trim_start_matches('/').to_owned();
            let owner = format!("{}@{remote_address}", user.as_deref().unwrap_or("anonymous"));
            by_session.insert(row.session, owner.into());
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
            Consumers { listed_at: Some(survey.asked_at), digest, all: all.clone(), by_session };
        Ok(all)
    }
}

/// The counters of the queues on one address, ours included.
pub async fn queues_on(link: &Control, address: &str) -> core::Result<Vec<(Name, Counters)>> {
    let condition = json!({"field": "address", "operation": "EQUALS", "value": address});
    let (rows, _) = list::<QueueRow>(link, "listQueues", &condition.to_string(), PAGE_SIZE).await?;
    Ok(rows.iter().map(|row| (row.name.clone(), row.counters())).collect())
}

/// One queue, with the hazards that its own attributes pose.
pub async fn queue_named(link: &Control, name: &str) -> core::Result<Option<QueueState>> {
    let condition = json!({"field": "name", "operation": "EQUALS", "value": name});
    let (rows, _) = list::<QueueRow>(link, "listQueues", &condition.to_string(), PAGE_SIZE).await?;
    Ok(rows.into_iter().find(|row| *row.name == *name).map(|row| {
        let hazards = [
            (row.enabled.as_ref().is_some_and(|it| it.0 == 0), "is disabled, and would discard it"),
            (
                row.purge_on_no_consumers.0 != 0 && row.consumer_count.0 == 0,
                "has no consumer, and is set to discard messages then",
            ),
            (
                row.ring_size.0 != 0,
                "is a ring, which discards its oldest message for each new one when full",
            ),
            (row.last_value.0 != 0, "keeps only last values, so it could replace a newer one"),
        ];
        QueueState {
            is_log: false,
            lacks_totals: false,
            reach: None,
            counters: row.counters(),
            epoch: mix(link.started_at.0.cast_unsigned(), row.id.0),
            hazard: hazards.into_iter().find_map(|(holds, hazard)| holds.then_some(hazard)),
            kind: if row.temporary.0 != 0 { QueueKind::Temporary } else { QueueKind::Regular },
            caveat: None,
            name: row.name,
            address: row.address,
        }
    }))
}

/// Pages through a listing. Also returns whether it is known to have missed nothing.
async fn list<T: DeserializeOwned>(
    link: &Control,
    operation: &str,
    condition: &str,
    most: usize,
) -> core::Result<(Vec<T>, bool)> {
    let (mut rows, mut counts) = (Vec::new(), Vec::new());
    for number in 1..=most / PAGE_SIZE {
        let page: Page<T> = link
            .json("broker", operation, &[json!(condition), json!(number), json!(PAGE_SIZE)])
            .await?;
        rows.extend(page.data);
        counts.push(page.count);
        if number * PAGE_SIZE >= page.count {
            break;
        }
    }
    let is_exhaustive = counts.iter().all(|count| *count == rows.len());
    Ok((rows, is_exhaustive))
}

impl Surveyor {
    /// Nothing for a node that is passive.
    async fn reach(&self) -> Result<Option<Arc<Control>>, Fault> {
        if self.connection.tether.link().await.is_err() {
            self.cluster.first_attempts().await;
        }
        if let Some(why) = self.cluster.passivity(self.node).await {
            self.connection.health.set(PartHealth::Standby(why));
            return Ok(None);
        }
        match self.connection.health.record(self.connection.link()) {
            Ok(link) => Ok(Some(link.control.clone())),
            Err(fault) => self.connection.reach_console().await.map(Some).map_err(|_| fault),
        }
    }
}

#[async_trait]
impl Topology for Surveyor {
    async fn identify(&self) -> Option<Name> {
        Some(self.reach().await.ok()??.node_id.as_str().into())
    }

    async fn survey(&self) -> Result<Standing, Fault> {
        let Some(link) = self.reach().await? else { return Ok(Standing::Passive) };
        let mut standing = self.read(&link).await;
        if standing.is_err() && self.connection.control().is_ok_and(|now| now.number == link.number)
        {
            // A lasting queue may have been deleted in the middle of the listing.
            standing = self.read(&link).await;
        }
        self.health.record(standing)
    }
}
