//! Connects the firehose's decoder to the adapter, and hands what it decodes to the pipeline.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{mpsc, watch};

use lapin::types::FieldTable;

use super::OwnReads;
use super::dead_letter_bindings::BoundExchanges;
use super::records::TapContext;
use crate::brokers::Copies;
use crate::brokers::rabbitmq::capture::decoder::QueueContext;
use crate::brokers::rabbitmq::capture::feed::Entry;
use crate::brokers::rabbitmq::stats::StatsReader;
use crate::lock;
use crate::model::conventions::dead_letters::Declared;
use crate::model::{Name, Observation, Timestamp};

const BATCH: usize = 1_000;

pub struct Records {
    entries: mpsc::Receiver<Entry<Observation>>,
    read: watch::Sender<Timestamp>,
    last_marker: Timestamp,
}

impl Records {
    /// `read` receives the time of the last marker that the pipeline has reached.
    pub fn new(
        entries: mpsc::Receiver<Entry<Observation>>,
        read: watch::Sender<Timestamp>,
    ) -> Self {
        Self { entries, read, last_marker: Timestamp::MIN }
    }
}

#[async_trait]
impl Copies for Records {
    async fn next(&mut self) -> Option<Vec<Observation>> {
        let mut entries = Vec::new();
        let mut observations = Vec::new();
        while observations.is_empty() {
            self.read.send_replace(self.last_marker);
            if self.entries.recv_many(&mut entries, BATCH).await == 0 {
                return None;
            }
            for entry in entries.drain(..) {
                match entry {
                    Entry::Item(observation) => observations.push(observation),
                    Entry::Marker(at) => self.last_marker = at,
                }
            }
        }
        Some(observations)
    }
}

/// What the decoder needs to know of the rest of the adapter.
pub struct Adapter {
    pub stats: Arc<StatsReader>,
    pub own_reads: Arc<OwnReads>,
    pub bound: Arc<BoundExchanges>,
}

impl TapContext for Adapter {
    fn may_be_own_read(&mut self, queue: &str, user: &str, after: Timestamp) -> bool {
        self.own_reads.may_explain(queue, user, after)
    }

    fn service(&mut self, connection: u64) -> Option<Name> {
        self.stats.services.of(connection)
    }

    fn dead_letter_queue(&self, exchange: &str, key: &str, headers: &FieldTable) -> Option<Name> {
        self.bound.destination(exchange, key, headers)
    }
}

impl QueueContext for Adapter {
    fn count_publish(&mut self, queue: &Name, at: Timestamp) {
        lock(&self.stats.monotonic_totals).add_traced(queue, at);
    }

    fn is_dead_letter_queue(&self, queue: &str) -> bool {
        self.stats.discovery.queues().contains(queue)
    }

    fn dead_letter_conventions(&self) -> &[Declared] {
        &self.stats.discovery.declared
    }

    fn is_stream(&self, queue: &str) -> bool {
        self.stats.listing().is_some_and(|listing| listing.streams.contains_key(queue))
    }

    fn hides_rejection(&self, queue: &str, key: &str) -> bool {
        let listing = self.stats.listing();
        listing.as_ref().and_then(|it| it.dead_letter_routes.get(queue)).is_some_and(|route| {
            !self.bound.copies(&route.exchange, route.routing_key.as_deref().unwrap_or(key))
        })
    }
}
