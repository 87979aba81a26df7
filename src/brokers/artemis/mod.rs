//! The adapter for ActiveMQ Artemis: a facade over one set of parts for each listed node.

mod address_settings;
mod amqp;
pub mod capture;
mod cluster;
mod connection;
mod control;
mod conversion;
pub mod core;
mod death_times;
mod dlq;
mod doctor;
#[cfg(feature = "internals")]
pub mod fuzzing;
mod ids;
mod jolokia;
mod listing;
mod mirror;
mod naming;
pub mod permissions;
mod rows;
mod scan;
mod selector;
mod service_name;
mod stats;
mod transport;
pub mod view;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use self::address_settings::AddressSettings;
use self::capture::browse::QueueSampler;
use self::capture::notifications::Listener;
use self::capture::tap::{Owner, Tapper};
use self::capture::wire::ArtemisWire;
use self::cluster::Cluster;
use self::connection::Connection;
use self::dlq::{ArtemisDlq, NodeClient};
use self::stats::StatsReader;
use super::checks::{CleanupReport, DoctorReport};
use super::health::{HealthSlot, PartHealth};
use super::{Broker, Node, NodeHealth};
use super::{NodeStatus, StatsSource};
use crate::brokers::Tap;
use crate::config::AgentConfig;
use crate::config::BrokerConfig;
use crate::model::NodeIndex;
use crate::model::capture::profile::SourceProfile;
use crate::model::flow::Capture;
use crate::model::repair::QueueSemantics;
use futures_util::future::join_all;

/// Every queue, address and divert that we make has this in its name.
const OWN_PREFIX: &str = "brokerscope.";

pub struct Artemis {
    nodes: Vec<Parts>,
    /// One for each node, in the order of `nodes`.
    dlqs: Vec<ArtemisDlq>,
    cluster: Arc<Cluster>,
    config: BrokerConfig,
}

struct Parts {
    connection: Arc<Connection>,
    stats: Arc<StatsReader>,
    messages: Arc<QueueSampler>,
    notifications: Arc<Listener>,
    settings: Arc<AddressSettings>,
    tap: Arc<Tapper>,
    wire: Option<Arc<ArtemisWire>>,
}

impl Artemis {
    pub fn start(
        config: &BrokerConfig,
        agent: &AgentConfig,
        health_changed: watch::Sender<()>,
    ) -> anyhow::Result<Self> {
        let slot = || HealthSlot::new(health_changed.clone());
        let connections =
            config.nodes.iter().map(|node| Connection::new(config, node, slot()).map(Arc::new));
        let connections = connections.collect::<anyhow::Result<Vec<_>>>()?;
        let cluster = Arc::new(Cluster::new(connections.clone()));
        let nodes = (0..).zip(connections).map(|(index, connection): (NodeIndex, _)| {
            connection.reconnector.start(connection.clone());
            let settings =
                Arc::new(AddressSettings::new(connection.clone(), &config.dead_letter_queues));
            let stats = Arc::new(StatsReader::new(
                index,
                connection.clone(),
                cluster.clone(),
                settings.clone(),
                slot(),
            ));
            let messages = QueueSampler::new(
                connection.clone(),
                settings.clone(),
                stats.clone(),
                config.interpreter.clone(),
                slot(),
            );
            let notifications = Listener::new(index, connection.clone(), slot());
            let owner = Owner::of(agent, &config.name);
            let tap =
                Tapper::new(index, connection.clone(), settings.clone(), owner, config, slot());
            let wire = (config.capture == Capture::Wire).then(|| {
                Arc::new(ArtemisWire::new(config, connection.clone(), settings.clone(), slot()))
            });
            Parts {
                wire,
                connection,
                settings,
                tap: Arc::new(tap),
                stats,
                messages: Arc::new(messages),
                notifications: Arc::new(notifications),
            }
        });
        let nodes: Vec<Parts> = nodes.collect();
        let clients = nodes.iter().map(|it| {
            NodeClient::new(
                it.connection.clone(),
                it.settings.clone(),
                it.stats.death_times.clone(),
            )
        });
        Ok(Self { dlqs: ArtemisDlq::for_nodes(clients), nodes, cluster, config: config.clone() })
    }
}

#[async_trait]
impl Broker for Artemis {
    fn profile(&self) -> SourceProfile {
        if self.config.capture == Capture::Wire { SourceProfile::WIRE } else { view::SAMPLING }
    }

    fn queue_semantics(&self) -> QueueSemantics {
        view::QUEUE
    }

    fn nodes(&self) -> Vec<Node> {
        let nodes = (0..).zip(&self.nodes).zip(&self.dlqs).map(|((index, parts), dlq)| Node {
            index,
            connection_changed: parts.connection.reconnector.changes(),
            stats: parts.stats.clone(),
            browser: Some(parts.messages.clone()),
            notifications: Some(parts.notifications.clone()),
            tap: Some(Tap::new(parts.tap.clone())),
            wire: parts.wire.clone().map(|wire| wire as _),
            log: None,
            topology: None,
            name: parts.connection.endpoint.to_string().into(),
            transports: Arc::new(parts.connection.clone()),
            dlq_discovery: Arc::new(dlq.clone()),
            queue_reader: Arc::new(dlq.clone()),
            queue_mutator: Arc::new(dlq.clone()),
        });
        nodes.collect()
    }

    fn health(&self) -> Vec<NodeHealth> {
        let nodes = self.nodes.iter().map(|node| {
            let connection = node.connection.health.get();
            let mut parts = Vec::new();
            if connection == PartHealth::Working {
                parts.push(("topology".into(), node.stats.health.get()));
                parts.push(("notifications".into(), node.notifications.health()));
                parts.push(("messages".into(), node.messages.health()));
                parts.extend(node.tap.health().map(|health| ("tap".into(), health)));
                parts.extend(node.wire.as_ref().map(|wire| ("wire".into(), wire.health.get())));
            } else if matches!(connection, PartHealth::Failing(_))
                && node.connection.control().is_ok()
            {
                // Core is down, but counters still come over Jolokia.
                parts.push(("topology".into(), node.stats.health.get()));
            }
            let version = node.connection.control().ok().map(|control| control.version.clone());
            NodeHealth { name: node.connection.endpoint.to_string(), version, connection, parts }
        });
        nodes.collect()
    }

    async fn run_checks(&self) -> Vec<DoctorReport> {
        self.cluster.first_attempts().await;
        join_all(
            self.nodes.iter().map(|node| doctor::run_checks(node, &self.cluster, &self.config)),
        )
        .await
    }

    async fn clean_up(&self) -> Vec<CleanupReport> {
        self.cluster.first_attempts().await;
        let swept = self.nodes.iter().map(async |Parts { connection, stats, .. }| {
            let outcome = async {
                if let NodeStatus::Passive = stats.snapshot().await? {
                    return Ok(vec!["on standby".to_owned()]);
                }
                let swept = capture::tap::sweep(&*connection.link()?).await;
                swept.map_err(|error| connection.management_error(&error, "remove taps"))
            };
            CleanupReport { node: connection.endpoint.to_string(), outcome: outcome.await }
        });
        join_all(swept).await
    }

    async fn close(&self) {
        let closed = self.nodes.iter().map(async |node| {
            node.tap.close().await;
            node.connection.close().await;
        });
        join_all(closed).await;
    }
}
