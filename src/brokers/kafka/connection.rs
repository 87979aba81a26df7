//! Keeps in touch with the cluster, for ever, by reading its metadata.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use futures_util::future::select_ok;
use rdkafka::metadata::Metadata;
use tokio::net::TcpStream;

use super::client::{Client, GroupClient, Isolation, Settings, TIMEOUT};
use super::publisher::Outlet;
use super::{errors, record, version};
use crate::brokers::Fault;
use crate::brokers::health::HealthSlot;
use crate::brokers::reconnect::{Dial, Tether};
use crate::config::{BrokerConfig, Endpoint, KafkaConfig, Login};
use crate::lock;
use crate::model::Name;
use crate::model::text::printable;

/// Metadata costs the broker time for every partition, so a large cluster is asked less often.
pub const PAUSE_PER_PARTITION: Duration = Duration::from_millis(1);
const BROKERS_TRIED: usize = 5;
const SPARE_LIFE: Duration = Duration::from_secs(30);
/// Each refused login is a line in the broker's log.
const NEW_LOGIN_PAUSE: Duration = Duration::from_secs(30);
/// What a read begins with, until it has seen how well the records are compressed.
pub const BROWSE_BYTES: usize = 16 << 10;
pub const BROWSE_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default)]
pub struct Replicas {
    pub leader: Option<i32>,
    pub all: Vec<i32>,
    pub in_sync: Vec<i32>,
}

#[derive(Debug, Default)]
pub struct Atlas {
    /// The live ones, each with the address that it advertises.
    pub brokers: BTreeMap<i32, Endpoint>,
    /// Those that the user may describe, each with its partitions in order.
    pub topics: BTreeMap<Name, Vec<Replicas>>,
}

impl Atlas {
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
            Some((record::topic_name(topic.name().as_bytes())?.into(), partitions))
        });
        Self { brokers: brokers.collect(), topics: topics.collect() }
    }

    pub fn partition_count(&self) -> usize {
        self.topics.values().map(Vec::len).sum()
    }
}

/// A client that is kept for a little while, since work on a topic comes in runs.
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
    /// For questions alone, which would otherwise wait behind fetches.
    pub client: Arc<Client>,
    /// Rises with each new connection.
    pub number: u64,
    pub cluster_id: Name,
    login: Option<Arc<Login>>,
    /// One for each [`Isolation`].
    browsers: [Spare<Arc<Client>>; 2],
    pub outlet: Spare<Outlet>,
    groups: OnceLock<GroupClient>,
    atlas: Mutex<Arc<Atlas>>,
}

impl Link {
    pub fn atlas(&self) -> Arc<Atlas> {
        lock(&self.atlas).clone()
    }

    pub fn browser(&self, isolation: Isolation) -> &Spare<Arc<Client>> {
        &self.browsers[isolation as usize]
    }
}

pub struct Connection {
    pub cluster: Arc<KafkaConfig>,
    pub settings: Settings,
    pub health: HealthSlot,
    pub tether: Arc<Tether<Link>>,
    period: Duration,
}

impl Connection {
    pub fn new(
        config: &BrokerConfig,
        cluster: Arc<KafkaConfig>,
        health: HealthSlot,
    ) -> anyhow::Result<Self> {
        let (settings, period) =
            (Settings::new(&cluster, &config.tls)?, config.sample_interval.as_duration());
        Ok(Self { cluster, settings, health, tether: Tether::new(), period })
    }

    pub async fn link(&self) -> Result<Arc<Link>, Fault> {
        self.tether.link().await
    }

    /// A client of its own for reading a topic. It may be put back afterwards.
    pub fn browser(&self, link: &Link, isolation: Isolation) -> Result<Arc<Client>, Fault> {
        let create = || self.settings.client(BROWSE_BYTES, BROWSE_WAIT, isolation);
        link.browser(isolation).take().map_or_else(create, Ok)
    }

    /// Reads the metadata now, for a caller that must not miss a new topic.
    pub async fn refresh(&self, link: &Link) -> Result<(), Fault> {
        let atlas = self.read_atlas(&link.client).await?;
        *lock(&link.atlas) = atlas;
        Ok(())
    }

    /// Made with the id of the first group that is asked about.
    pub fn group_client<'a>(&self, link: &'a Link, group: &str) -> Option<&'a GroupClient> {
        // An empty id counts as none.
        if link.groups.get().is_none() && !group.is_empty() {
            let _ = link.groups.set(self.settings.group_client(group).ok()?);
        }
        link.groups.get()
    }

    async fn read_atlas(&self, client: &Arc<Client>) -> Result<Arc<Atlas>, Fault> {
        let atlas = client.ask(|client| client.metadata().map(|it| Atlas::of(&it))).await;
        let complaint = client.take_complaint();
        atlas.map(Arc::new).map_err(|_| errors::of_connection(&self.cluster, complaint))
    }
}

/// A bootstrap server answers even where the addresses that it gives for the brokers lead nowhere.
pub async fn reach(id: i32, address: &Endpoint) -> Result<(), Fault> {
    let connecting = TcpStream::connect((address.host.as_str(), address.port));
    let connected = tokio::time::timeout(TIMEOUT, connecting).await;
    connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map(drop).map_err(|error| {
        Fault::outage(format!(
            "broker {id} advertises {address}, which cannot be reached from here ({error}); if it runs, mend its advertised.listeners, or give a listener that is meant for this network"
        ))
    })
}

impl Dial for Connection {
    type Link = Link;

    /// A new client each time, as an old one does not repeat a complaint.
    async fn connect(&self, number: u64) -> Result<Link, Fault> {
        let login = self.settings.login();
        let client = self.settings.client(BROWSE_BYTES, BROWSE_WAIT, Isolation::Committed)?;
        let atlas = self.read_atlas(&client).await?;
        if !atlas.brokers.is_empty() {
            let some = atlas.brokers.iter().take(BROKERS_TRIED);
            select_ok(some.map(|(id, address)| Box::pin(reach(*id, address)))).await?;
        }
        version::check(&self.settings, &self.cluster.bootstrap_servers()).await?;
        Ok(Link {
            cluster_id: client.cluster_id().into(),
            login,
            client,
            number,
            browsers: [Spare(Mutex::default()), Spare(Mutex::default())],
            outlet: Spare(Mutex::default()),
            groups: OnceLock::new(),
            atlas: Mutex::new(atlas),
        })
    }

    async fn hold(&self, link: &Link) -> Fault {
        let mut next_try = Instant::now();
        loop {
            let pause = PAUSE_PER_PARTITION * link.atlas().partition_count() as u32;
            tokio::time::sleep(pause.max(self.period)).await;
            let refreshed = match self.refresh(link).await {
                // It may have asked the one broker that is down.
                Err(_) if link.atlas().brokers.len() > 1 => self.refresh(link).await,
                refreshed => refreshed,
            };
            if let Err(fault) = refreshed {
                return fault;
            }
            // The link's clients would be refused the next time that they connect to a broker. They
            // are kept until the new login works, as the file may be changed before the cluster is.
            if self.settings.login() != link.login && Instant::now() >= next_try {
                if self.connect(link.number).await.is_ok() {
                    return Fault::outage("the login has changed; connecting again");
                }
                next_try = Instant::now() + NEW_LOGIN_PAUSE;
            }
            link.groups.get().and_then(|client| client.take_complaint());
            link.browsers.iter().for_each(Spare::expire);
            link.outlet.expire();
        }
    }

    fn health(&self) -> Option<&HealthSlot> {
        Some(&self.health)
    }
}
