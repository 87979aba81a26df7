//! Broker adapters, and the small capabilities through which the rest of the agent uses them.
//!
//! [`start`] returns a [`Broker`], which lists its [`Node`]s. A node offers each capability as a
//! trait object, and omits those that its kind of broker lacks. So callers check for a capability,
//! and need not know the kind of broker. The capabilities for capture are defined here, and those
//! for dead letters and jobs in [`repair`].
//!
//! An adapter must report observations in the order that [`crate::model::observation`] requires.

mod amqp10;
pub mod artemis;
pub mod checks;
mod error;
pub mod health;
#[cfg(any(test, feature = "internals"))]
pub mod idle;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod rabbitmq;
mod recent;
mod reconnect;
pub mod repair;
mod socket;
mod tokens;
pub mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use serde::{Deserialize, Serialize};

use self::checks::{CleanupReport, DoctorReport};
pub use self::error::{BrokerError, ErrorKind};
pub use self::health::NodeHealth;
use crate::config::{AgentConfig, BrokerConfig, BrokerKind};
use crate::model::capture::offsets::{Checkpoint, TopicOffsets};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::capture::profile::SourceProfile;
use crate::model::capture::sampler::{BrowseLimits, BrowseResult};
use crate::model::capture::tap::{InstalledTap, TapPlan, UnreadTap};
use crate::model::capture::watch_list::WatchList;
use crate::model::explain::diagnostics::Note;
use crate::model::repair::QueueSemantics;
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::QueueStats;
use crate::model::topology::Layout;
use crate::model::{Name, NodeIndex, Observation, QueueSnapshot, Timestamp};

#[cfg(not(feature = "kafka"))]
const WITHOUT_KAFKA: &str =
    "this program was built without Kafka; build it with the default features";

/// Starts an adapter, which connects in the background for as long as it lives, and signals
/// `health_changed` whenever its health changes.
pub fn start(
    config: &BrokerConfig,
    agent: &AgentConfig,
    health_changed: watch::Sender<()>,
) -> anyhow::Result<Arc<dyn Broker>> {
    match &config.kind {
        BrokerKind::Artemis => {
            Ok(Arc::new(artemis::Artemis::start(config, agent, health_changed)?))
        }
        BrokerKind::RabbitMq(cluster) => {
            Ok(Arc::new(rabbitmq::RabbitMq::start(config, cluster, health_changed)?))
        }
        #[cfg(feature = "kafka")]
        BrokerKind::Kafka(cluster) => {
            Ok(Arc::new(kafka::Kafka::start(config, cluster, health_changed)?))
        }
        #[cfg(not(feature = "kafka"))]
        BrokerKind::Kafka(_) => anyhow::bail!(WITHOUT_KAFKA),
    }
}

/// The permissions that a configuration needs, written as the broker's own configuration.
pub fn permissions(config: &BrokerConfig) -> String {
    match &config.kind {
        BrokerKind::Artemis => artemis::permissions::for_capture(config.capture),
        BrokerKind::RabbitMq(cluster) => {
            rabbitmq::permissions::for_capture(cluster, config.capture)
        }
        #[cfg(feature = "kafka")]
        BrokerKind::Kafka(cluster) => kafka::permissions::for_cluster(cluster),
        #[cfg(not(feature = "kafka"))]
        BrokerKind::Kafka(_) => WITHOUT_KAFKA.to_owned(),
    }
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// What the adapter sees and proves while no tap is running.
    fn profile(&self) -> SourceProfile;

    fn queue_semantics(&self) -> QueueSemantics;

    fn nodes(&self) -> Vec<Node>;
    fn health(&self) -> Vec<NodeHealth>;
    /// Tries on each node what the agent would do there, without touching any application's
    /// address.
    async fn run_checks(&self) -> Vec<DoctorReport>;

    /// Removes from each node what agents that are gone have left there.
    async fn clean_up(&self) -> Vec<CleanupReport>;

    /// Closes the adapter's connections, and removes this agent's tap.
    async fn close(&self);
}

/// One configured node, with the capabilities that its kind of broker has. A broker cluster whose
/// servers share their queues counts as a single node.
#[derive(Clone)]
pub struct Node {
    pub index: NodeIndex,
    /// Signalled each time the connection to the node is made or lost.
    pub connection_changed: watch::Receiver<()>,
    pub stats: Arc<dyn StatsSource>,
    pub browser: Option<Arc<dyn Browser>>,
    pub notifications: Option<Arc<dyn Notifications>>,
    pub tap: Option<Tap>,
    /// Present if the configuration asks for the wire.
    pub wire: Option<Arc<dyn wire::Wire>>,
    pub log: Option<Arc<dyn Log>>,
    pub topology: Option<Arc<dyn Topology>>,
    /// The node's host and port.
    pub name: Name,
    pub transports: Arc<dyn repair::Transports>,
    pub dlq_discovery: Arc<dyn repair::DlqDiscovery>,
    pub queue_reader: Arc<dyn repair::QueueReader>,
    pub queue_mutator: Arc<dyn repair::QueueMutator>,
}

#[async_trait]
pub trait StatsSource: Send + Sync {
    async fn snapshot(&self) -> Result<NodeStatus, BrokerError>;

    /// The node's own name for itself, or `None` unless it is connected and serving. The call puts
    /// no load on the node, and keeps the connection's health current when no snapshots are taken.
    async fn identify(&self) -> Option<Name>;
}

pub enum NodeStatus {
    Active {
        snapshot: QueueSnapshot,
        consumers: Arc<[Consumer]>,
        /// The self-reported names of the live nodes in this node's cluster that are not
        /// configured.
        unlisted_peers: Vec<Name>,
    },
    /// Another node is serving in its place.
    Passive,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    pub queue: Name,
    pub user: Option<String>,
    pub remote_address: String,
    pub protocol: String,
    pub client_id: Option<String>,
    /// How many messages the consumer had in delivery when it was listed, if the broker says.
    pub holds: Option<u64>,
}

#[async_trait]
pub trait Topology: Send + Sync {
    /// Where each stream's members and clients are now.
    async fn layout(&self) -> Result<Layout, BrokerError>;
}

/// A broker that keeps messages after they are consumed, so that the agent can read all of them at
/// its own pace.
pub trait Log: Send + Sync {
    /// Opens a cursor that resumes from `positions`, and adds further topics as they are found.
    /// With an `assignment`, the cursor reads only the assigned partitions.
    fn open(
        &self,
        positions: Vec<TopicOffsets>,
        assignment: Option<PartitionAssignment>,
    ) -> Box<dyn Cursor>;
}

#[async_trait]
pub trait Cursor: Send {
    /// Returns the next records, and the checkpoint after them. Errors are not returned: the call
    /// waits until they pass, and they show in the adapter's health.
    async fn advance(&mut self) -> (Vec<Observation>, Checkpoint);

    /// Starts to read the topics in `positions`, which other readers are reading.
    fn adopt(&mut self, positions: &[TopicOffsets]);
}

/// Browses queues without taking, requeuing or changing anything.
#[async_trait]
pub trait Browser: Send + Sync {
    async fn browse(
        &self,
        address: &Name,
        queue: &QueueStats,
        limits: BrowseLimits,
    ) -> Result<BrowseResult, BrokerError>;

    /// Why an address is not being browsed, if it is not.
    fn obstacle(&self, address: &str) -> Option<Note>;
}

#[async_trait]
pub trait Notifications: Send + Sync {
    /// Subscribes to consumers coming and going on every address that may be traced.
    async fn subscribe(&self, rules: &RouteRules) -> Result<Box<dyn Subscription>, BrokerError>;
}

/// A subscription to a node's notifications. After an error the subscription is unusable, and
/// notifications may have been missed.
#[async_trait]
pub trait Subscription: Send {
    /// Widens the subscription to the temporary queues and routes of `watch_list`.
    async fn follow(&mut self, watch_list: &WatchList) -> Result<(), BrokerError>;

    async fn collect(&mut self) -> Result<Collected, BrokerError>;
}

/// Something that a node has announced.
#[derive(Clone, Debug)]
pub enum Notification {
    /// A consumer came or went, leaving `count` of them on the queue.
    Consumers {
        address: Name,
        queue: Name,
        count: u64,
        arrived: bool,
        /// The consumer's user and host.
        client: Name,
        at: Timestamp,
    },
    Observed(Observation),
}

#[derive(Debug, Default)]
pub struct Collected {
    pub notifications: Vec<Notification>,
    /// Every consumer event before this time has now been returned. `None` if some were lost.
    pub caught_up_to: Option<Timestamp>,
}

/// A node's tap, which copies messages without ever making the applications wait.
#[derive(Clone)]
pub struct Tap {
    pub control: Arc<dyn TapControl>,
    pub capture: Arc<dyn CaptureSource>,
}

impl Tap {
    pub fn new(tap: Arc<impl TapControl + CaptureSource + 'static>) -> Self {
        Self { control: tap.clone(), capture: tap }
    }
}

/// Streams messages as they pass.
#[async_trait]
pub trait CaptureSource: Send + Sync {
    fn profile(&self) -> SourceProfile;

    /// Waits for the next stream of copies. Dropping a stream ends it, and [`TapControl::place`]
    /// starts another.
    async fn copies(&self) -> Box<dyn Copies>;

    /// Waits until the stream has returned every copy made so far, and its reader has asked for
    /// more.
    async fn catch_up(&self) -> Result<(), BrokerError>;

    /// The time from which no copy was lost, up to the last `catch_up`.
    async fn unbroken_since(&self) -> Result<Timestamp, BrokerError>;
}

/// Installs a tap on the broker, and removes it.
#[async_trait]
pub trait TapControl: Send + Sync {
    /// Makes the node copy what `plan` names and nothing else. The call is idempotent.
    async fn place(&self, plan: &TapPlan) -> Result<InstalledTap, BrokerError>;

    /// Removes everything that the tap put on the node. The call is idempotent.
    async fn remove(&self) -> Result<(), BrokerError>;

    /// Why the tap has ended itself to protect the broker, if it has. `place` then fails until
    /// `remove` has been called.
    fn end_reason(&self) -> Option<BrokerError> {
        None
    }

    /// The taps on the node, other than this one, that nothing reads just now.
    async fn unread_taps(&self) -> Result<Vec<UnreadTap>, BrokerError>;

    /// Why replies to temporary queues are not copied, if they are not.
    fn obstacle(&self) -> Option<Note> {
        None
    }

    /// What a person should know before starting the tap.
    fn cost(&self) -> Note;
}

#[async_trait]
pub trait Copies: Send {
    /// Returns the next batch, or `None` once the stream has ended.
    async fn next(&mut self) -> Option<Vec<Observation>>;
}
