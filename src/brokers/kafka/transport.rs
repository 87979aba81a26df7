//! Browses and sends whole records.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::connection::Connection;
use super::contents::{self, LARGEST_BODY};
use super::range_scan::{OffsetRanges, RangeScan};
use super::view::LiveConventions;
use super::{errors, publisher};
use crate::brokers::BrokerError;
use crate::brokers::filter::Filter;
use crate::brokers::repair::{Browsed, MessageTransport, Page, Transports};
use crate::model::Name;
use crate::model::message::{Message, Transport};
use crate::model::repair::{MessageSummary, QueueState};
use crate::protocols::kafka_record::{Record, place};

#[derive(Clone)]
pub struct Messages {
    pub node: Name,
    pub connection: Arc<Connection>,
    pub conventions: Arc<LiveConventions>,
}

impl Messages {
    pub fn describe(&self, record: &Record, largest_body: usize) -> Message {
        contents::describe(record, &self.node, largest_body, &self.conventions.get())
    }

    pub fn matches(&self, filter: &Filter, record: &Record) -> bool {
        filter.matches(|name| contents::value_of(record, name, &self.conventions.get()))
    }

    /// A scan of the records whose ids lie from `first` through `last`.
    async fn range_scan(
        &self,
        topic: &str,
        first: i64,
        last: i64,
    ) -> Result<RangeScan, BrokerError> {
        let link = self.connection.link().await?;
        let first = place(first);
        let last = place(last);
        let ranges =
            OffsetRanges::existing(&link, topic).await?.within(|partition| match partition {
                _ if !(first.0..=last.0).contains(&partition) => 0..0,
                _ => {
                    let start = if partition == first.0 { first.1 } else { 0 };
                    start..if partition == last.0 { last.1 + 1 } else { i64::MAX }
                }
            });
        RangeScan::new(&self.connection, &link, ranges)
    }
}

impl Transports for Messages {
    fn choose(&self, _: &QueueState, _: usize) -> Result<Arc<dyn MessageTransport>, BrokerError> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl MessageTransport for Messages {
    fn kind(&self) -> Transport {
        Transport::Kafka
    }

    async fn browse(&self, topic: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        let filter = Filter::parse(page.filter.as_deref())?;
        let mut browsed = Vec::new();
        let mut range_scan = self
            .range_scan(topic, i64::try_from(page.offset).unwrap_or(i64::MAX), i64::MAX)
            .await?;
        let read = range_scan.each(|record| {
            if self.matches(&filter, record) {
                browsed.push((
                    self.describe(record, LARGEST_BODY),
                    contents::summary(record, &self.conventions.get()),
                ));
            }
            if browsed.len() < page.limit {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        read.await.map(|()| browsed)
    }

    fn next_offset(&self, _: &Page, last: &MessageSummary) -> usize {
        usize::try_from(last.id).unwrap_or(usize::MAX).saturating_add(1)
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        contents::outgoing(message).map(drop)
    }

    async fn detail(&self, topic: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        let mut range_scan = self.range_scan(topic, id, id).await?;
        let mut found = None;
        let read = range_scan.each(|record| {
            found = Some((
                self.describe(record, usize::MAX),
                contents::summary(record, &self.conventions.get()),
            ));
            ControlFlow::Break(())
        });
        read.await.map(|()| found)
    }

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), BrokerError> {
        let link = self.connection.link().await?;
        let record = contents::outgoing(message).map_err(BrokerError::input)?;
        let topic = &queue.name;
        let outcomes =
            publisher::publish(&self.connection, &link, &queue.name, vec![record]).await?;
        outcomes.into_iter().try_for_each(|it| it.map(drop)).map_err(|code| {
            match publisher::error_of_record(code) {
                Some(why) => {
                    BrokerError::input(format!("the message was not sent to {topic}, as {why}"))
                }
                None if code == Code::UnknownPartition => BrokerError::input(format!(
                    "the message was not sent to {topic}, as {}",
                    publisher::NO_PARTITION
                )),
                None if publisher::is_refusal(code) => errors::of_topic(topic, "Write", code),
                None => BrokerError::transient(format!(
                    "the broker did not confirm the message ({code}), and it may have arrived"
                ))
                .with_remedy(format!("browse {topic} before you send it again")),
            }
        })
    }
}
