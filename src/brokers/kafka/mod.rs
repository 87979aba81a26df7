//! The adapter for a Kafka cluster: a facade over its parts.
//!
//! Any broker leads to all the others, so the rest of the agent sees one node. The adapter joins no
//! group, commits no offset and creates no topic, so it leaves nothing to clean up.

mod capture;
mod client;
mod connection;
mod contents;
mod dlq;
mod doctor;
mod errors;
mod fetch_size;
#[cfg(feature = "internals")]
pub mod fuzzing;
mod groups;
mod native;
pub mod permissions;
pub mod producer;
mod publisher;
mod range_scan;
mod stats;
mod topic_discovery;
mod transport;
mod version;
mod view;

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use self::capture::Reader;
use self::connection::Connection;
use self::dlq::KafkaDlq;
use self::stats::StatsReader;
use self::topic_discovery::TopicDiscovery;
use self::transport::Messages;
use self::view::LiveConventions;
use super::checks::{CleanupReport, DoctorReport};
use super::health::{HealthSlot, PartHealth};
use super::{Broker, Node, NodeHealth};
use crate::config::{BrokerConfig, KafkaConfig};
use crate::model::Name;
use crate::model::capture::profile::SourceProfile;
use crate::model::repair::QueueSemantics;

pub struct Kafka {
    name: Name,
    config: BrokerConfig,
    connection: Arc<Connection>,
    discovery: Arc<TopicDiscovery>,
    stats: Arc<StatsReader>,
    consumer: Arc<Reader>,
    dlq: Arc<KafkaDlq>,
}

impl Kafka {
    pub fn start(
        config: &BrokerConfig,
        cluster: &Arc<KafkaConfig>,
        health_changed: watch::Sender<()>,
    ) -> anyhow::Result<Self> {
        let slot = || HealthSlot::new(health_changed.clone());
        let name: Name = cluster.nodes[0].endpoint.to_string().into();
        let connection = Arc::new(Connection::new(config, cluster.clone(), slot())?);
        let conventions = Arc::new(LiveConventions::new(config));
        let discovery = Arc::new(TopicDiscovery::new(
            connection.clone(),
            conventions.clone(),
            &config.dead_letter_queues,
        ));
        let consumer = Arc::new(Reader {
            connection: connection.clone(),
            conventions: conventions.clone(),
            discovery: discovery.clone(),
            health: Arc::new(slot()),
            traced: watch::Sender::default(),
            sample_interval: config.sample_interval.as_duration(),
        });
        let stats = Arc::new(StatsReader::new(
            connection.clone(),
            discovery.clone(),
            consumer.traced.subscribe(),
            config,
            slot(),
        ));
        let messages = Messages { node: name.clone(), connection: connection.clone(), conventions };
        let dlq = Arc::new(KafkaDlq::new(messages, stats.clone(), discovery.clone()));
        connection.reconnector.start(connection.clone());
        Ok(Self { name, config: config.clone(), connection, discovery, stats, consumer, dlq })
    }
}

#[async_trait]
impl Broker for Kafka {
    fn profile(&self) -> SourceProfile {
        view::LOG
    }

    fn queue_semantics(&self) -> QueueSemantics {
        view::TOPIC
    }

    fn nodes(&self) -> Vec<Node> {
        vec![Node {
            index: 0,
            connection_changed: self.connection.reconnector.changes(),
            stats: self.stats.clone(),
            browser: None,
            notifications: None,
            tap: None,
            wire: None,
            log: Some(self.consumer.clone()),
            topology: Some(self.stats.clone()),
            name: self.name.clone(),
            transports: Arc::new(self.dlq.messages.clone()),
            dlq_discovery: self.dlq.clone(),
            queue_reader: self.dlq.clone(),
            queue_mutator: self.dlq.clone(),
        }]
    }

    fn health(&self) -> Vec<NodeHealth> {
        let connection = self.connection.health.get();
        let mut parts = Vec::new();
        if connection == PartHealth::Working {
            parts = vec![
                ("topology".into(), self.stats.health.get()),
                ("consumer".into(), self.consumer.health.get()),
            ];
        }
        // The protocol does not say which release a broker is.
        vec![NodeHealth { name: self.name.to_string(), version: None, connection, parts }]
    }

    async fn run_checks(&self) -> Vec<DoctorReport> {
        vec![DoctorReport {
            node: self.name.to_string(),
            version: None,
            checks: doctor::run_checks(self).await,
        }]
    }

    async fn clean_up(&self) -> Vec<CleanupReport> {
        vec![CleanupReport {
            node: self.name.to_string(),
            outcome: self.connection.link().await.map(|_| Vec::new()),
        }]
    }

    async fn close(&self) {
        self.connection.reconnector.close();
    }
}
