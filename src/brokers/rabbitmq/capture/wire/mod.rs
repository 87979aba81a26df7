//! RabbitMQ's side of reading the wire: its listeners, connections, bindings and messages.

mod bindings;
pub mod content;
mod survey;
mod translator;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::bindings::Bindings;
use self::translator::RabbitTranslator;
use crate::brokers::health::HealthSlot;
use crate::brokers::rabbitmq::stats::StatsReader;
use crate::brokers::wire::Wire;
use crate::brokers::{BrokerError, StatsSource};
use crate::config::{BrokerConfig, RabbitConfig};
use crate::lock;
use crate::wire::{Survey, Translator};

/// In a cluster of agents only one lists the queues for their counters. The others need them too,
/// to know streams and dead-letter queues.
const QUEUES_AGE: Duration = Duration::from_secs(15);
const EXCHANGES_LEARNT: usize = 4;

pub struct RabbitWire {
    pub health: HealthSlot,
    config: BrokerConfig,
    cluster: Arc<RabbitConfig>,
    stats: Arc<StatsReader>,
    bindings: Arc<Bindings>,
    queues_listed_at: Mutex<Option<Instant>>,
    /// The connections that the statistics have shown, by name.
    described: tokio::sync::Mutex<foldhash::HashMap<String, survey::Connection>>,
}

impl RabbitWire {
    pub fn new(
        config: &BrokerConfig,
        cluster: Arc<RabbitConfig>,
        stats: Arc<StatsReader>,
        health: HealthSlot,
    ) -> Self {
        let (bindings, queues_listed_at, described) = Default::default();
        Self {
            health,
            config: config.clone(),
            cluster,
            stats,
            bindings,
            queues_listed_at,
            described,
        }
    }
}

#[async_trait]
impl Wire for RabbitWire {
    async fn survey(&self, lacking_links: &[SocketAddr]) -> Result<Option<Survey>, BrokerError> {
        let described = &mut *self.described.lock().await;
        survey::take(&self.stats.management, &self.cluster, lacking_links, described)
            .await
            .map(Some)
    }

    /// What cannot be read here is tried again, and shows in the health of the other parts.
    async fn refresh(&self) {
        if lock(&self.queues_listed_at).is_none_or(|at| at.elapsed() > QUEUES_AGE) {
            *lock(&self.queues_listed_at) = Some(Instant::now());
            if self.stats.snapshot().await.is_ok() {
                let _ = self.stats.discovery.learn(EXCHANGES_LEARNT).await;
            }
        }
        let listing = self.stats.listing().unwrap_or_default();
        self.bindings.keep_read(listing.dead_letter_routes.values().map(|route| &route.exchange));
        let _ = self.bindings.read_wanted(&self.stats.management).await;
    }

    fn translator(&self, is_alone: bool) -> Box<dyn Translator> {
        Box::new(RabbitTranslator::new(
            &self.config,
            self.stats.clone(),
            self.bindings.clone(),
            is_alone,
        ))
    }

    fn health(&self) -> &HealthSlot {
        &self.health
    }
}
