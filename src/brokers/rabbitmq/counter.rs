//! Counts a queue's ready messages and its consumers, as they are now.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;
use tokio::time::Instant;

use super::catalog::{self, Queue};
use super::connection::Connection;
use super::management::Management;
use super::session::{ACCESS_REFUSED, Failure, NOT_FOUND, answer, short};
use crate::brokers::BrokerError;
use crate::lock;
use crate::model::Name;
use crate::model::text::printable;

/// The broker counts 0 for a quorum queue that has not answered it within 250 ms.
const TRUSTED_ANSWER_TIME: Duration = Duration::from_millis(240);
const MOST_TRIES: usize = 20;
/// How long to use the management API after a refusal, as each refusal is a line in the broker's
/// log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub ready: u64,
    /// A quorum queue also counts each cancelled consumer and each `basic.get` that holds a
    /// message.
    pub consumers: u64,
    /// False if the count is from the management API, where all but a classic queue's `ready` is
    /// seconds old.
    pub is_live: bool,
}

pub struct Counter {
    connection: Arc<Connection>,
    management: Arc<Management>,
    idle_channel: Mutex<Option<Channel>>,
    /// When counting each queue was last refused. From RabbitMQ 4.2.6 a passive declare needs a
    /// permission on the queue.
    refused_at: Mutex<HashMap<Name, Instant>>,
}

impl Counter {
    pub fn new(connection: Arc<Connection>, management: Arc<Management>) -> Self {
        Self {
            connection,
            management,
            idle_channel: Mutex::default(),
            refused_at: Mutex::default(),
        }
    }

    /// Counts without affecting the queue, even if that gives an older figure. Returns `None` if
    /// the queue is gone.
    pub async fn observe(&self, queue: &Queue) -> Result<Option<Count>, BrokerError> {
        // A passive declare is refused for an exclusive queue, and would keep an expiring queue
        // alive.
        if queue.exclusive || queue.is_stream() || queue.settings.expires.is_some() {
            return self.by_management(queue).await;
        }
        self.count(queue).await
    }

    /// Counts a queue that is being read or filled, whose `ready` must be current. Returns `None`
    /// if the queue is gone.
    pub async fn current(&self, queue: &Queue) -> Result<Option<Count>, BrokerError> {
        let count = self.count(queue).await?;
        if count.is_some_and(|count| !count.is_live) && !queue.is_classic() {
            lock(&self.refused_at).remove(&queue.name);
            return Err(BrokerError::config(format!("the broker does not let this user count the quorum queue {}", printable(&queue.name))).with_remedy("RabbitMQ 4.2.6 and 4.3.0 ask for `configure` on the queue, and later versions for any permission on it"));
        }
        Ok(count)
    }

    async fn count(&self, queue: &Queue) -> Result<Option<Count>, BrokerError> {
        let was_refused = {
            let mut refused_at = lock(&self.refused_at);
            refused_at.retain(|_, at| at.elapsed() < PAUSE_AFTER_REFUSAL);
            refused_at.contains_key(&queue.name)
        };
        if was_refused {
            return self.by_management(queue).await;
        }

        let session = self.connection.link().await?.session.clone();
        let idle = lock(&self.idle_channel).take().filter(|channel| channel.status().connected());
        let channel = match idle {
            Some(channel) => channel,
            None => session.channel().await?,
        };

        let action = format!("count the messages of {}", queue.name);
        let passively = QueueDeclareOptions { passive: true, ..Default::default() };
        for _ in 0..MOST_TRIES {
            let asked_at = Instant::now();
            let declare =
                channel.queue_declare(short(&queue.name)?, passively, FieldTable::default());
            let found = match answer(declare).await {
                Ok(found) => found,
                Err(Failure::Refused { code: NOT_FOUND, .. }) => return Ok(None),
                Err(Failure::Refused { code: ACCESS_REFUSED, .. }) => {
                    lock(&self.refused_at).insert(queue.name.clone(), Instant::now());
                    return self.by_management(queue).await;
                }
                Err(failure) => return Err(session.error(failure, &action)),
            };
            let count = Count {
                ready: found.message_count().into(),
                consumers: found.consumer_count().into(),
                is_live: true,
            };
            let is_zero = count.ready == 0 && count.consumers == 0;
            if !is_zero || queue.is_classic() || asked_at.elapsed() < TRUSTED_ANSWER_TIME {
                *lock(&self.idle_channel) = Some(channel);
                return Ok(Some(count));
            }
        }
        // A distant broker never answers quickly, and this many timeouts in a row are unlikely.
        Ok(Some(Count { is_live: true, ..Count::default() }))
    }

    async fn by_management(&self, queue: &Queue) -> Result<Option<Count>, BrokerError> {
        let reported = catalog::reported(&self.management, &queue.name).await?;
        let consumers = reported.consumers.unwrap_or(0);
        let totals = match queue.is_classic() {
            true => catalog::describe(&self.management, &queue.name).await?,
            false => Some(reported),
        };
        Ok(totals.map(|totals| Count { ready: totals.ready(), consumers, is_live: false }))
    }
}
