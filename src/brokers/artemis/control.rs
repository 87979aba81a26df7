//! A node's management operations, over whichever channel carries them, at a limited rate.

use std::sync::Arc;

use governor::DefaultDirectRateLimiter;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::core::management::{self, Management};
use super::jolokia::JolokiaEndpoint;
use crate::clock;
use crate::model::ids::hash;
use crate::model::text::printable;
use crate::model::version::Version;
use crate::model::{TimeDelta, Timestamp};
use crate::protocols::core;

pub enum Channel {
    Core(Box<Management>),
    Jolokia(JolokiaEndpoint),
}

/// One unbroken contact with a node over Core or Jolokia, and the node's details at its start.
pub struct Control {
    /// Identifies the contact. A reconnect gets a new number.
    pub number: u64,
    pub node_id: String,
    /// The scope in which the node's own message ids are unique.
    pub node_hash: u64,
    pub version: String,
    pub started_at: Timestamp,
    pub notification_address: String,
    channel: Channel,
    limiter: Arc<DefaultDirectRateLimiter>,
}

impl Control {
    pub async fn open(
        number: u64,
        channel: Channel,
        limiter: Arc<DefaultDirectRateLimiter>,
    ) -> core::Result<Self> {
        let (node_id, node_hash, version, started_at, notification_address) = Default::default();
        let blank = Self {
            number,
            node_id,
            node_hash,
            version,
            started_at,
            notification_address,
            channel,
            limiter,
        };
        let node_id: String = blank.attribute("broker", "nodeID").await?;
        Ok(Self {
            node_hash: hash(0, node_id.as_bytes()),
            node_id,
            started_at: blank.read_start().await?,
            version: printable(&blank.attribute::<String>("broker", "version").await?),
            notification_address: blank
                .attribute("broker", "managementNotificationAddress")
                .await?,
            ..blank
        })
    }

    pub async fn read_start(&self) -> core::Result<Timestamp> {
        let uptime = self.attribute("broker", "uptimeMillis").await?;
        Ok(clock::now() - TimeDelta::millis(uptime))
    }

    /// Every message that the node accepts after the last management call has a higher id than
    /// this. Always 0 over Jolokia.
    pub fn newest_message_id(&self) -> i64 {
        match &self.channel {
            Channel::Core(management) => management.last_reply_id(),
            Channel::Jolokia(_) => 0,
        }
    }

    /// Whether the broker's major and minor version are at least `version`.
    pub fn is_at_least(&self, version: [u32; 2]) -> bool {
        Version::parse(&self.version).is_some_and(|own| own.is_at_least(version))
    }

    /// Whether listings show AMQP messages properly. Before 2.20, the operation `browse` converts
    /// each AMQP message to Core, and `listMessages` shows neither its reply address nor its
    /// origin.
    pub fn lists_amqp(&self) -> bool {
        self.is_at_least([2, 20])
    }

    pub fn is_over_core(&self) -> bool {
        matches!(self.channel, Channel::Core(_))
    }

    /// `resource` is `broker`, or `queue.`, `address.` or `divert.` and a name. An overloaded
    /// `operation` needs its Java signature.
    pub async fn operation<T: DeserializeOwned>(
        &self,
        resource: &str,
        operation: &str,
        arguments: &[Json],
    ) -> core::Result<T> {
        self.limiter.until_ready().await;
        match &self.channel {
            Channel::Core(management) => {
                let name = operation.split('(').next().unwrap_or(operation);
                management.operation(resource, name, arguments).await
            }
            Channel::Jolokia(jolokia_endpoint) => {
                jolokia_endpoint.operation(resource, operation, arguments).await
            }
        }
    }

    /// Calls an operation whose result is JSON in a string.
    pub async fn json<T: DeserializeOwned>(
        &self,
        resource: &str,
        operation: &str,
        arguments: &[Json],
    ) -> core::Result<T> {
        management::parse(&self.operation::<String>(resource, operation, arguments).await?)
    }

    pub async fn attribute<T: DeserializeOwned>(
        &self,
        resource: &str,
        name: &str,
    ) -> core::Result<T> {
        self.limiter.until_ready().await;
        match &self.channel {
            Channel::Core(management) => management.attribute(resource, name).await,
            Channel::Jolokia(jolokia_endpoint) => jolokia_endpoint.attribute(resource, name).await,
        }
    }
}
