//! Tells when the messages that were in a queue at a given time have all been consumed, that is,
//! are neither ready nor unacknowledged.
//!
//! The broker reports nothing about single messages, so either of two signs is accepted. The queue
//! is seen empty once. Or, under traffic that never lets the queue empty, consumers have
//! acknowledged more messages than the queue held at that time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::RabbitDlq;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::{self, Queue};
use crate::brokers::rabbitmq::publisher::statistics_lag;

/// A quorum queue writes its totals every 5 s, on its leader's node.
const QUORUM_TOTALS_LAG: Duration = Duration::from_secs(6);

pub struct TrialWatch {
    pub queue: Arc<Queue>,
    /// The time by which all of the trial's messages had been confirmed.
    since: Instant,
    first_totals: Option<(u64, u64)>,
    are_totals_fresh: bool,
    /// The queue's greatest depth between `since` and the reading of `first_acks`.
    deepest: u64,
    /// The queue's total of acknowledgements, read once the statistics are sure to be from after
    /// `since`.
    first_acks: Option<u64>,
    /// Stays set, as live traffic may not let the queue be seen empty twice.
    pub is_consumed: bool,
}

impl TrialWatch {
    pub fn new(queue: Arc<Queue>, since: Instant) -> Self {
        Self {
            are_totals_fresh: queue.is_classic(),
            queue,
            since,
            first_totals: None,
            deepest: 0,
            first_acks: None,
            is_consumed: false,
        }
    }

    pub async fn poll(&mut self, dlq: &RabbitDlq, sent: u64) -> Result<bool, BrokerError> {
        if !self.is_consumed {
            self.is_consumed = self.is_empty(dlq).await? || self.has_turned_over(dlq, sent).await?;
        }
        Ok(self.is_consumed)
    }

    async fn is_empty(&mut self, dlq: &RabbitDlq) -> Result<bool, BrokerError> {
        let management = &dlq.lookup.management;
        let name = &self.queue.name;
        let waited = self.since.elapsed();
        // A node other than the leader's answers with zeros for a quorum queue's totals, but does
        // have the queue's statistics.
        let has_totals = self.queue.is_classic() || management.facts().await?.is_single_node();
        let found = match has_totals {
            true => catalog::describe(management, name).await?.unwrap_or_default(),
            false => catalog::reported(management, name).await?,
        };
        let totals = (found.messages, found.messages_unacknowledged);
        let has_changed = *self.first_totals.get_or_insert(totals) != totals;
        self.are_totals_fresh |= match has_totals {
            true => has_changed || waited > QUORUM_TOTALS_LAG,
            false => waited > statistics_lag(),
        };
        let ready = match self.queue.is_classic() {
            true => found.ready(),
            false => dlq.counter.observe(&self.queue).await?.unwrap_or_default().ready,
        };
        if self.first_acks.is_none() {
            self.deepest = self.deepest.max(ready + found.messages_unacknowledged);
        }
        Ok(self.are_totals_fresh && found.messages == 0)
    }

    /// Whether consumers have acknowledged all that the queue held, which suffices as a queue
    /// delivers in order. The margin of `sent` is for consumers that work in parallel.
    async fn has_turned_over(&mut self, dlq: &RabbitDlq, sent: u64) -> Result<bool, BrokerError> {
        if self.since.elapsed() < statistics_lag() {
            return Ok(false);
        }
        let totals =
            catalog::reported(&dlq.lookup.management, &self.queue.name).await?.message_stats;
        let acks = totals.ack + totals.deliver_no_ack + totals.get_no_ack;
        let since_first = acks.saturating_sub(*self.first_acks.get_or_insert(acks));
        Ok(since_first >= self.deepest + sent)
    }
}
