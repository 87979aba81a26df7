//! Keeps in touch with the cluster, for ever, by reading its metadata.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rdkafka::metadata::Metadata;
use tokio::sync::watch;

use super::client::{Client, Settings};
use super::publisher::Outlet;
use super::{faults, record};
use crate::backoff::Backoff;
use crate::brokers::Fault;
use crate::brokers::health::HealthSlot;
use crate::config::{BrokerConfig, KafkaConfig};
use crate::lock;
use crate::model::Name;

/// Every refused login is a line in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);
/// Metadata costs the broker time for every partition, so a large cluster is asked less often.
pub const PAUSE_PER_PARTITION: Duration = Duration::from_millis(1);
const SPARE_LIFE: Duration = Duration::from_secs(30);
const BROWSE_BYTES: usize = 512 * 1_024;
const BROWSE_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, Default)]
pub struct Replicas {
    pub leader: Option<i32>,
    pub all: Vec<i32>,
    pub in_sync: Vec<i32>,
}

#[derive(Debug, Default)]
pub struct Atlas {
    /// The live ones, each with the address that it advertises.
    pub brokers: BTreeMap<i32, Name>,
    /// Those that the user may describe, each with its partitions in order.
    pub topics: BTreeMap<Name, Vec<Replicas>>,
}

impl Atlas {
    fn of(metadata: &Metadata) -> Self {
        let brokers = metadata.brokers().iter();
        let brokers = brokers.map(|it| (it.id(), format!("{}:{}", it.host(), it.port()).into()));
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
    pub browser: Spare<Arc<Client>>,
    pub outlet: Spare<Outlet>,
    atlas: Mutex<Arc<Atlas>>,
}

impl Link {
    pub fn atlas(&self) -> Arc<Atlas> {
        lock(&self.atlas).clone()
    }
}

pub struct Connection {
    pub cluster: Arc<KafkaConfig>,
    pub settings: Settings,
    pub health: HealthSlot,
    period: Duration,
    /// Empty until the first attempt has ended.
    state: watch::Sender<Option<Result<Arc<Link>, Fault>>>,
    changed: watch::Sender<()>,
}

impl Connection {
    pub fn new(
        config: &BrokerConfig,
        cluster: Arc<KafkaConfig>,
        health: HealthSlot,
    ) -> anyhow::Result<Self> {
        let (settings, period) =
            (Settings::new(&cluster, &config.tls)?, config.sample_interval.as_duration());
        let (state, changed) = Default::default();
        Ok(Self { cluster, settings, health, period, state, changed })
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub async fn link(&self) -> Result<Arc<Link>, Fault> {
        let state = self.state.subscribe().wait_for(Option::is_some).await.map(|it| it.clone());
        state.ok().flatten().unwrap_or_else(|| Err(stopping()))
    }

    /// A client of its own for reading a topic. It may be put back afterwards.
    pub fn browser(&self, link: &Link) -> Result<Arc<Client>, Fault> {
        link.browser.take().map_or_else(|| self.settings.client(BROWSE_BYTES, BROWSE_WAIT), Ok)
    }

    pub async fn run(&self) {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        for number in 0.. {
            let Err(fault) = self.keep(number, &mut backoff).await;
            let pause =
                if fault.needs_a_person { PAUSE_AFTER_REFUSAL } else { backoff.next_pause() };
            self.announce(Err(fault));
            tokio::time::sleep(pause).await;
        }
    }

    pub fn close(&self) {
        self.state.send_replace(Some(Err(stopping())));
    }

    /// A new client each time, as an old one does not repeat a complaint.
    async fn keep(
        &self,
        number: u64,
        backoff: &mut Backoff,
    ) -> Result<std::convert::Infallible, Fault> {
        let client = self.settings.client(BROWSE_BYTES, BROWSE_WAIT)?;
        let read = async || {
            let atlas = client.ask(|client| client.metadata().map(|it| Atlas::of(&it))).await;
            let complaint = client.take_complaint();
            atlas.map(Arc::new).map_err(|_| faults::of_connection(&self.cluster, complaint))
        };
        let link = Arc::new(Link {
            atlas: Mutex::new(read().await?),
            client: client.clone(),
            number,
            browser: Spare(Mutex::default()),
            outlet: Spare(Mutex::default()),
        });
        backoff.reset();
        self.announce(Ok(link.clone()));
        loop {
            let pause = PAUSE_PER_PARTITION * link.atlas().partition_count() as u32;
            tokio::time::sleep(pause.max(self.period)).await;
            let atlas = match read().await {
                // It may have asked the one broker that is down.
                Err(_) if link.atlas().brokers.len() > 1 => read().await?,
                atlas => atlas?,
            };
            *lock(&link.atlas) = atlas;
            link.browser.expire();
            link.outlet.expire();
        }
    }

    fn announce(&self, state: Result<Arc<Link>, Fault>) {
        self.state.send_replace(Some(self.health.record(state)));
        self.changed.send_replace(());
    }
}

fn stopping() -> Fault {
    Fault::outage("the agent is stopping")
}
