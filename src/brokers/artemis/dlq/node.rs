//! The management calls by which jobs read one node's queues and addresses.

use crate::brokers::artemis::death_times::DeathTimes;
use crate::model::ids::is_uuid;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use tokio::time::Instant;

use crate::brokers::BrokerError;
use crate::brokers::artemis::address_settings::{AddressSettings, Settings};
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::listing::{self, QueueRow};
use crate::brokers::artemis::scan::Scanner;
use crate::brokers::artemis::view::Fields;
use crate::lock;
use crate::model::Name;
use crate::model::conventions::Interpreter;
use crate::model::repair::QueueState;
use crate::protocols::core::CoreError;

/// The longest queue name that is looked up. A far longer name would make a frame so large that
/// newer brokers drop the connection.
const LONGEST_NAME: usize = 4_096;
/// The most scheduled messages, or messages in delivery, that are listed. The broker sends each of
/// these lists in a single answer.
pub const MAX_LISTED: u64 = 5_000;
const DROPS: &str = "is on an address whose full policy is DROP, and could discard it";
const FAILS: &str =
    "is on an address whose full policy is FAIL, so it is sent only what it has room for";

/// A short-lived cache of answers that a job needs for each batch, since management calls are
/// rate-limited.
pub struct TtlCache<T>(Mutex<HashMap<Name, (Instant, T)>>);

impl<T> Default for TtlCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> TtlCache<T> {
    const MAX_AGE: Duration = Duration::from_secs(2);

    pub fn get(&self, key: &str) -> Option<T> {
        let all = lock(&self.0);
        all.get(key).filter(|(read_at, _)| read_at.elapsed() < Self::MAX_AGE).map(|it| it.1.clone())
    }

    pub fn put(&self, key: &str, value: T) {
        let mut all = lock(&self.0);
        all.retain(|_, (read_at, _)| read_at.elapsed() < Self::MAX_AGE);
        all.insert(key.into(), (Instant::now(), value));
    }

    pub async fn get_or(
        &self,
        key: &str,
        read: impl Future<Output = Result<T, BrokerError>>,
    ) -> Result<T, BrokerError> {
        if let Some(known) = self.get(key) {
            return Ok(known);
        }
        read.await.inspect(|value| self.put(key, value.clone()))
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

pub struct NodeClient {
    pub connection: Arc<Connection>,
    pub settings: Arc<AddressSettings>,
    pub scanner: Scanner,
    pub death_times: Arc<Mutex<DeathTimes>>,
    recent_settings: TtlCache<Settings>,
    recent_rows: TtlCache<Arc<[QueueRow]>>,
}

impl NodeClient {
    pub fn new(
        connection: Arc<Connection>,
        settings: Arc<AddressSettings>,
        death_times: Arc<Mutex<DeathTimes>>,
    ) -> Self {
        let scanner = Scanner::new(connection.clone());
        Self {
            connection,
            settings,
            scanner,
            death_times,
            recent_settings: TtlCache::default(),
            recent_rows: TtlCache::default(),
        }
    }

    pub fn forget_recent(&self) {
        self.recent_settings.clear();
        self.recent_rows.clear();
    }

    pub fn error(&self, error: &CoreError, action: &str) -> BrokerError {
        self.connection.management_error(error, action)
    }

    pub async fn attribute<T: DeserializeOwned>(
        &self,
        resource: &str,
        name: &str,
    ) -> Result<T, BrokerError> {
        let read = self.connection.control()?.attribute(resource, name).await;
        read.map_err(|error| self.error(&error, &format!("read {name} of {resource:?}")))
    }

    pub async fn is_paging(&self, address: &str) -> Result<bool, BrokerError> {
        self.attribute(&format!("address.{address}"), "paging").await
    }

    /// False for a node that is known to have no cluster connection.
    pub fn may_be_clustered(&self) -> bool {
        self.connection.link().ok().is_none_or(|link| {
            link.client.cluster().nodes.values().any(|node| node.primary.is_some())
        })
    }

    pub async fn settings_of(&self, address: &str) -> Result<Settings, BrokerError> {
        self.recent_settings.get_or(address, self.settings.read(address)).await
    }

    pub async fn row(&self, name: &str) -> Result<Option<QueueRow>, BrokerError> {
        if name.len() > LONGEST_NAME {
            return Ok(None);
        }
        let row = listing::row_named(&*self.connection.control()?, name).await;
        row.map_err(|error| self.error(&error, "list queues"))
    }

    /// The queues in which messages wait for the cluster's bridges.
    pub async fn bridges(&self) -> Result<Vec<QueueRow>, BrokerError> {
        let rows = listing::queues_containing(&*self.connection.control()?, ".sf.").await;
        let rows = rows.map_err(|error| self.error(&error, "list queues"))?;
        Ok(rows.into_iter().filter(|row| bridged_node(&row.name).is_some()).collect())
    }

    pub async fn rows_on(&self, address: &str) -> Result<Vec<QueueRow>, BrokerError> {
        let rows = listing::queues_where(&*self.connection.control()?, "address", address).await;
        rows.map_err(|error| self.error(&error, "list queues"))
    }

    /// The queues of an address. Their counters may be two seconds old.
    pub async fn recent_rows_on(&self, address: &str) -> Result<Arc<[QueueRow]>, BrokerError> {
        let read = async { Ok(self.rows_on(address).await?.into()) };
        self.recent_rows.get_or(address, read).await
    }

    /// Whether reading a queue again and again does it no harm.
    pub async fn may_read_often(&self, queue: &QueueRow) -> Result<bool, BrokerError> {
        Ok(queue.purge_on_no_consumers.0 == 0
            && !self.settings_of(&queue.address).await?.limits_message_count())
    }

    /// The queue, with the hazards that its address's settings add to its own.
    pub async fn state_of(&self, row: &QueueRow) -> Result<QueueState, BrokerError> {
        let mut queue = row.state();
        let settings = self.settings_of(&queue.address).await?;
        queue.hazard = queue.hazard.or(settings.has_full_policy("DROP").then_some(DROPS));
        queue.caveat = settings.has_full_policy("FAIL").then_some(FAILS);
        let kind = self.settings.dlq_kind(&queue.address).or(self.settings.dlq_kind(&queue.name));
        queue.kind = kind.unwrap_or(queue.kind);
        Ok(queue)
    }

    pub async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError> {
        match self.row(name).await? {
            Some(row) => self.state_of(&row).await.map(Some),
            None => Ok(None),
        }
    }

    /// Lists the queue's scheduled messages. An element is `None` if the listing has truncated it.
    pub async fn scheduled(&self, queue: &str) -> Result<Vec<Option<Fields>>, BrokerError> {
        let elements: Vec<Element> = self.list(queue, "listScheduledMessagesAsJSON").await?;
        Ok(elements.iter().map(read_element).collect())
    }

    /// Lists the messages that consumers hold. An element is `None` if the listing has truncated
    /// it.
    pub async fn in_delivery(&self, queue: &str) -> Result<Vec<Option<Fields>>, BrokerError> {
        #[derive(serde::Deserialize)]
        struct Consumer {
            elements: Vec<Element>,
        }
        let consumers: Vec<Consumer> = self.list(queue, "listDeliveringMessagesAsJSON").await?;
        Ok(consumers.iter().flat_map(|consumer| &consumer.elements).map(read_element).collect())
    }

    async fn list<T: DeserializeOwned>(
        &self,
        queue: &str,
        operation: &str,
    ) -> Result<T, BrokerError> {
        let listed =
            self.connection.control()?.json(&format!("queue.{queue}"), operation, &[]).await;
        listed.map_err(|error| self.error(&error, &format!("list the messages of {queue:?}")))
    }
}

/// Whether `queue` takes messages from the address `origin`. False for a dead-letter or expiry
/// queue that the broker has created for another address.
pub fn takes(queue: &QueueRow, origin: &str) -> bool {
    let quoted =
        queue.filter.strip_prefix("_AMQ_ORIG_ADDRESS = '").and_then(|it| it.strip_suffix('\''));
    quoted.is_none_or(|address| address == origin || address.contains('\''))
}

type Element = Map<String, Json>;

fn read_element(element: &Element) -> Option<Fields> {
    Fields::from_listing(element, &Interpreter::default())
}

/// The cluster connection's name and the other node's id, if this is a store-and-forward queue.
pub fn bridged_node(queue: &str) -> Option<(&str, &str)> {
    let (_, rest) = queue.split_once(".sf.")?;
    rest.rsplit_once('.').filter(|(_, node_id)| is_uuid(node_id))
}
