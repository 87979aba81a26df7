//! The connection to the cluster: reads the metadata periodically, and reconnects if that fails.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::select_ok;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::metadata::Metadata;
use tokio::net::TcpStream;

use super::client::{Client, GroupClient, Isolation, Settings, TIMEOUT};
use super::{errors, version};
use crate::brokers::BrokerError;
use crate::brokers::health::HealthSlot;
use crate::brokers::kafka::producer::ProducerClient;
use crate::brokers::reconnect::{Connect, Reconnector};
use crate::config::{BrokerConfig, Endpoint, KafkaConfig, Login};
use crate::lock;
use crate::model::Name;
use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::text::printable;

/// Metadata costs the broker time for every partition, so a large cluster is asked less often.
pub const PAUSE_PER_PARTITION: Duration = Duration::from_millis(1);
const BROKERS_TRIED: usize = 5;
const SPARE_LIFE: Duration = Duration::from_secs(30);
/// The pause between tries of a changed login. Each refused login is a line in the broker's log.
const NEW_LOGIN_PAUSE: Duration = Duration::from_secs(30);
/// The fetch size that a scan begins with, until it has seen how well the records are compressed.
pub const BROWSE_BYTES: usize = 16 << 10;
pub const BROWSE_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default)]
pub struct Replicas {
    pub leader: Option<i32>,
    pub all: Vec<i32>,
    pub in_sync: Vec<i32>,
}

#[derive(Debug, Default)]
pub struct ClusterMetadata {
    /// The live brokers, each with the address that it advertises.
    pub brokers: BTreeMap<i32, Endpoint>,
    /// The topics that the user may describe, each with its partitions in order.
    pub topics: BTreeMap<Name, Vec<Replicas>>,
}

impl ClusterMetadata {
    fn of(metadata: &Metadata) -> Self {
        let brokers = metadata.brokers().iter().map(|it| {
            (
                it.id(),
                Endpoint { host: printable(it.host()), port: it.port() as u16, uses_tls: false },
            )
        });
        let topics = metadata.topics().iter().filter_map(|topic| {
            let mut partitions = vec![Replicas::default(); topic.partitions().len()];
            for partition in topic.partitions() {
                *partitions.get_mut(partition.id() as usize)? = Replicas {
                    leader: Some(partition.leader()).filter(|id| *id >= 0),
                    all: partition.replicas().to_vec(),
                    in_sync: partition.isr().to_vec(),
                };
            }
            Some((topic_name(topic.name().as_bytes())?.into(), partitions))
        });
        Self { brokers: brokers.collect(), topics: topics.collect() }
    }

    pub fn partition_count(&self) -> usize {
        self.topics.values().map(Vec::len).sum()
    }
}

/// An idle client that is kept briefly for reuse, since work on a topic comes in bursts.
pub struct Spare<T>(Mutex<Option<(Instant, T)>>);

impl<T> Spare<T> {
    pub fn take(&self) -> Option<T> {
        lock(&self.0).take().map(|(_, client)| client)
    }

    pub fn put(&self, client: T) {
        *lock(&self.0) = Some((Instant::now(), client));
    }

    fn expire(&self) {
        lock(&self.0).take_if(|(since, _)| since.elapsed() > SPARE_LIFE);
    }
}

pub struct Link {
    /// The client for metadata and admin requests only, which would otherwise wait behind fetches.
    pub client: Arc<Client>,
    /// Rises with each new connection.
    pub number: u64,
    pub cluster_id: Name,
    login: Option<Arc<Login>>,
    /// A spare client for reading topics, for each [`Isolation`].
    browsers: [Spare<Arc<Client>>; 2],
    pub producer_client: Spare<ProducerClient>,
    groups: OnceLock<GroupClient>,
    metadata: Mutex<Arc<ClusterMetadata>>,
}

impl Link {
    pub fn metadata(&self) -> Arc<ClusterMetadata> {
        lock(&self.metadata).clone()
    }

    pub fn browser(&self, isolation: Isolation) -> &Spare<Arc<Client>> {
        &self.browsers[isolation as usize]
    }
}

pub struct Connection {
    pub cluster: Arc<KafkaConfig>,
    pub settings: Settings,
    pub health: HealthSlot,
    pub reconnector: Arc<Reconnector<Link>>,
    period: Duration,
}

impl Connection {
    pub fn new(
        config: &BrokerConfig,
        cluster: Arc<KafkaConfig>,
        health: HealthSlot,
    ) -> anyhow::Result<Self> {
        let settings = Settings::new(&cluster, &config.tls)?;
        let period = config.sample_interval.as_duration();
        Ok(Self { cluster, settings, health, reconnector: Reconnector::new(), period })
    }

    pub async fn link(&self) -> Result<Arc<Link>, BrokerError> {
        self.reconnector.link().await
    }

    /// Returns a client for reading a topic, for the caller's sole use. The caller may put it back
    /// in [`Link::browser`] afterwards.
    pub fn browser(&self, link: &Link, isolation: Isolation) -> Result<Arc<Client>, BrokerError> {
        let create = || self.settings.client(BROWSE_BYTES, BROWSE_WAIT, isolation);
        link.browser(isolation).take().map_or_else(create, Ok)
    }

    /// Reads the metadata now, for a caller that must not miss a new topic.
    pub async fn refresh(&self, link: &Link) -> Result<(), BrokerError> {
        let metadata = self.read_metadata(&link.client).await?;
        *lock(&link.metadata) = metadata;
        Ok(())
    }

    /// The link's one group client, which is made with the id of the first group that is asked
    /// about.
    pub fn group_client<'a>(&self, link: &'a Link, group: &str) -> Option<&'a GroupClient> {
        // An empty id counts as none.
        if link.groups.get().is_none() && !group.is_empty() {
            let _ = link.groups.set(self.settings.group_client(group).ok()?);
        }
        link.groups.get()
    }

    async fn read_metadata(
        &self,
        client: &Arc<Client>,
    ) -> Result<Arc<ClusterMetadata>, BrokerError> {
        let metadata =
            client.ask(|client| client.metadata().map(|it| ClusterMetadata::of(&it))).await;
        let client_error = client.take_client_error();
        if let (Err(_), Some(tokens)) = (&metadata, &self.settings.tokens) {
            // An expired token that could not be renewed is the cause behind a refusal.
            tokens.latest()?;
            if matches!(client_error, Some((Code::Authentication, _))) {
                tokens.report_refusal();
            }
        }
        metadata.map(Arc::new).map_err(|_| errors::of_connection(&self.cluster, client_error))
    }
}

/// Checks that a broker accepts TCP connections. A bootstrap server answers even if the addresses
/// that it advertises for the brokers are unreachable.
pub async fn reach(id: i32, address: &Endpoint) -> Result<(), BrokerError> {
    let connecting = TcpStream::connect((address.host.as_str(), address.port));
    let connected = tokio::time::timeout(TIMEOUT, connecting).await;
    connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map(drop).map_err(|error| {
        BrokerError::transient(format!("broker {id} advertises {address}, which cannot be reached from here ({error})")).with_remedy("if it runs, correct its advertised.listeners, or give a listener that is meant for this network")
    })
}

impl Connect for Connection {
    type Link = Link;

    /// Makes a new client each time, as an old client does not report the same error again.
    async fn connect(&self, number: u64) -> Result<Link, BrokerError> {
        if let Some(tokens) = &self.settings.tokens {
            tokens.current().await?;
        }
        let login = self.settings.login();
        let client = self.settings.client(BROWSE_BYTES, BROWSE_WAIT, Isolation::Committed)?;
        let metadata = self.read_metadata(&client).await?;
        if !metadata.brokers.is_empty() {
            let some = metadata.brokers.iter().take(BROKERS_TRIED);
            select_ok(some.map(|(id, address)| Box::pin(reach(*id, address)))).await?;
        }
        version::check(&self.settings, &self.cluster.bootstrap_servers()).await?;
        Ok(Link {
            cluster_id: client.cluster_id().into(),
            login,
            client,
            number,
            browsers: [Spare(Mutex::default()), Spare(Mutex::default())],
            producer_client: Spare(Mutex::default()),
            groups: OnceLock::new(),
            metadata: Mutex::new(metadata),
        })
    }

    async fn hold(&self, link: &Link) -> BrokerError {
        let mut next_try = Instant::now();
        loop {
            let pause = PAUSE_PER_PARTITION * link.metadata().partition_count() as u32;
            tokio::time::sleep(pause.max(self.period)).await;
            let refreshed = match self.refresh(link).await {
                // The client may have asked the one broker that is down.
                Err(_) if link.metadata().brokers.len() > 1 => self.refresh(link).await,
                refreshed => refreshed,
            };
            if let Err(error) = refreshed {
                return error;
            }
            // After a change of login, the link's clients would be refused the next time that they
            // connect to a broker. They are kept until the new login works, as the file may be
            // changed before the cluster is.
            if self.settings.login() != link.login && Instant::now() >= next_try {
                if self.connect(link.number).await.is_ok() {
                    return BrokerError::transient("the login has changed")
                        .with_remedy("connecting again");
                }
                next_try = Instant::now() + NEW_LOGIN_PAUSE;
            }
            if let Some(client) = link.groups.get() {
                client.take_client_error();
            }
            for spare in &link.browsers {
                spare.expire();
            }
            link.producer_client.expire();
        }
    }

    fn health(&self) -> Option<&HealthSlot> {
        Some(&self.health)
    }
}
