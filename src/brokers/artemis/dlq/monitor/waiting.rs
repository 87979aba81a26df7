//! Whether a queue still holds certain messages: waiting, in delivery or scheduled.

use std::ops::ControlFlow;

use serde_json::json;

use crate::brokers::BrokerError;
use crate::brokers::artemis::dlq::filters;
use crate::brokers::artemis::dlq::node::{MAX_LISTED, NodeClient};
use crate::brokers::artemis::listing::QueueRow;
use crate::brokers::artemis::view::Fields;

/// How many passes in a row must find nothing. A message that a consumer gives back can change its
/// state between two reads, and so escape one pass.
const ROUNDS: usize = 2;

/// The copies that a replay has made of some messages. Each copy names the queue and the id that
/// its original had.
pub struct Copies<'a> {
    source: &'a str,
    ids: Vec<i64>,
    filter: String,
}

impl<'a> Copies<'a> {
    pub fn new(source: &'a str, ids: &[i64]) -> Self {
        let mut ids = ids.to_vec();
        ids.sort_unstable();
        Self { source, filter: filters::copies_of(source, &ids), ids }
    }

    /// Whether `queue` holds any of the copies. A queue that must not be read is assumed to hold
    /// them until it is empty.
    pub async fn are_in(&self, node: &NodeClient, queue: &QueueRow) -> Result<bool, BrokerError> {
        if !node.may_read_often(queue).await? || queue.counters().scheduled > MAX_LISTED {
            return Ok(true);
        }
        for _ in 0..ROUNDS {
            if self.are_in_delivery(node, &queue.name).await?
                || node.scheduled(&queue.name).await?.iter().any(|it| self.may_include(it.as_ref()))
                || self.are_ready(node, &queue.name).await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn may_include(&self, message: Option<&Fields>) -> bool {
        message.is_none_or(|Fields { origin, .. }| {
            origin.queue.as_deref() == Some(self.source)
                && origin.broker_id.is_some_and(|id| self.ids.binary_search(&id).is_ok())
        })
    }

    async fn are_in_delivery(&self, node: &NodeClient, queue: &str) -> Result<bool, BrokerError> {
        const COUNT: &str = "countDeliveringMessages(java.lang.String)";
        let control = node.connection.control()?;
        let count =
            control.operation(&format!("queue.{queue}"), COUNT, &[json!(self.filter)]).await;
        let count: u64 = count.map_err(|error| node.error(&error, "count messages in delivery"))?;
        Ok(count > 0)
    }

    async fn are_ready(&self, node: &NodeClient, queue: &str) -> Result<bool, BrokerError> {
        let mut is_found = false;
        let mut visit = |_| {
            is_found = true;
            ControlFlow::Break(())
        };
        match node.scanner.summaries(queue, Some(&self.filter), &mut visit).await {
            Err(error) if error.is_permanent() => Ok(true),
            scanned => scanned.map(|_| is_found),
        }
    }
}
