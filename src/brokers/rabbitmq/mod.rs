//! The adapter for one virtual host of a RabbitMQ cluster: a facade over its parts.
//!
//! Every node of a cluster serves every queue, so the rest of the agent sees one node.

mod capacity;
pub mod capture;
mod catalog;
mod connection;
mod consumer_counts;
mod contents;
mod counter;
mod dlq;
mod doctor;
#[cfg(feature = "internals")]
pub mod fuzzing;
mod login;
mod lookup;
mod management;
mod names;
pub mod permissions;
mod policies;
mod publisher;
mod routing;
mod session;
pub mod settings;
mod socket;
mod stats;
mod stream;
mod totals;
mod transport;
mod view;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use self::capture::notifications::Listener;
use self::capture::tap::Firehose;
use self::capture::wire::RabbitWire;
use self::connection::Connection;
use self::dlq::{Discovery, RabbitDlq};
use self::login::Logins;
use self::management::Management;
use self::stats::StatsReader;
use self::stream::StreamTopology;
use self::transport::Messages;
use super::checks::{CleanupReport, DoctorReport};
use super::health::{HealthSlot, PartHealth};
use super::{Broker, Node, NodeHealth};
use crate::brokers::Tap;
use crate::config::{BrokerConfig, RabbitConfig};
use crate::model::Name;
use crate::model::capture::profile::SourceProfile;
use crate::model::flow::Capture;
use crate::model::repair::QueueSemantics;

/// Every queue, exchange, consumer and parameter that we make has a name that starts with this.
const OWN_PREFIX: &str = "brokerscope.";

pub struct RabbitMq {
    name: Name,
    config: BrokerConfig,
    connection: Arc<Connection>,
    management: Arc<Management>,
    stats: Arc<StatsReader>,
    notifications: Arc<Listener>,
    tap: Arc<Firehose>,
    wire: Option<Arc<RabbitWire>>,
    streams: Arc<StreamTopology>,
    messages: Arc<Messages>,
    dead_letters: Arc<RabbitDlq>,
}

impl RabbitMq {
    pub fn start(
        config: &BrokerConfig,
        cluster: &Arc<RabbitConfig>,
        health_changed: watch::Sender<()>,
    ) -> anyhow::Result<Self> {
        let slot = || HealthSlot::new(health_changed.clone());
        let management = Arc::new(Management::new(cluster, config, Logins::start(cluster))?);
        let connection =
            Arc::new(Connection::new(cluster.clone(), &config.tls, management.clone(), slot())?);
        let discovery = Arc::new(Discovery::new(management.clone(), config));
        let stats = Arc::new(StatsReader::new(
            connection.clone(),
            management.clone(),
            discovery.clone(),
            slot(),
        ));
        let notifications = Arc::new(Listener::new(
            connection.clone(),
            stats.consumer_counts.clone(),
            stats.services.clone(),
            slot(),
        ));
        let tap = Arc::new(Firehose::new(connection.clone(), stats.clone(), config, slot()));
        let wire = (config.capture == Capture::Wire)
            .then(|| Arc::new(RabbitWire::new(config, cluster.clone(), stats.clone(), slot())));
        let streams = Arc::new(StreamTopology::new(connection.clone(), stats.clone(), slot()));
        let own_reads = tap.own_reads.clone();
        let dead_letters = Arc::new(RabbitDlq::new(connection.clone(), &stats, own_reads, config));
        let name: Name = cluster.nodes[0].endpoint.to_string().into();
        let messages = Arc::new(Messages {
            node: name.clone(),
            queues: dead_letters.clone(),
            streams: streams.clone(),
        });
        connection.reconnector.start(connection.clone());
        let config = config.clone();
        Ok(Self {
            name,
            config,
            connection,
            management,
            stats,
            notifications,
            tap,
            wire,
            streams,
            messages,
            dead_letters,
        })
    }
}

#[async_trait]
impl Broker for RabbitMq {
    fn profile(&self) -> SourceProfile {
        if self.wire.is_some() { SourceProfile::WIRE } else { view::UNTAPPED }
    }

    fn queue_semantics(&self) -> QueueSemantics {
        QueueSemantics::default()
    }

    fn nodes(&self) -> Vec<Node> {
        vec![Node {
            index: 0,
            connection_changed: self.connection.reconnector.changes(),
            stats: self.stats.clone(),
            // No sampling, as browsing a queue requeues its messages.
            browser: None,
            notifications: Some(self.notifications.clone()),
            tap: Some(Tap::new(self.tap.clone())),
            wire: self.wire.clone().map(|wire| wire as _),
            log: None,
            topology: Some(self.streams.clone()),
            name: self.name.clone(),
            transports: self.messages.clone(),
            dlq_discovery: self.dead_letters.clone(),
            queue_reader: self.dead_letters.clone(),
            queue_mutator: self.dead_letters.clone(),
        }]
    }

    fn health(&self) -> Vec<NodeHealth> {
        let connection = self.connection.health.get();
        let mut parts = Vec::new();
        let stats = self.stats.health.get();
        if connection == PartHealth::Working {
            parts.push(("topology".into(), stats));
            parts.push(("notifications".into(), self.notifications.health.get()));
            parts.extend(self.streams.health().map(|health| ("streams".into(), health)));
            parts.extend(self.tap.health().map(|health| ("tap".into(), health)));
            parts.extend(self.wire.as_ref().map(|wire| ("wire".into(), wire.health.get())));
        } else if stats == PartHealth::Working {
            parts.push(("topology".into(), stats));
        }
        vec![NodeHealth {
            name: self.name.to_string(),
            version: self.management.version(),
            connection,
            parts,
        }]
    }

    async fn run_checks(&self) -> Vec<DoctorReport> {
        let checks = doctor::run_checks(self).await;
        vec![DoctorReport {
            node: self.name.to_string(),
            version: self.management.version(),
            checks,
        }]
    }

    async fn clean_up(&self) -> Vec<CleanupReport> {
        vec![CleanupReport { node: self.name.to_string(), outcome: self.tap.switch.sweep().await }]
    }

    async fn close(&self) {
        self.tap.close().await;
        tokio::join!(self.streams.close(), self.connection.close());
    }
}
