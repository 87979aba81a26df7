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
use crate::brokers::repair::{Browsed, MessageTransport, Page, SendOutcome, Transports};
use crate::model::Name;
use crate::model::message::{Message, Transport};
use crate::model::repair::{MessageSummary, QueueState};
use crate::protocols::kafka_record::Record;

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

    async fn range_scan(
        &self,
        topic: &str,
        first: i64,
        last: i64,
    ) -> Result<RangeScan, BrokerError> {
        let link = self.connection.link().await?;
        let ranges = OffsetRanges::existing(&link, topic).await?.of_ids(first, last);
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
        let mut browsed = Vec::new();
        let mut range_scan = self
            .range_scan(topic, i64::try_from(page.offset).unwrap_or(i64::MAX), i64::MAX)
            .await?;
        let read = range_scan.each(|record| {
            let summary = contents::summary(record, &self.conventions.get());
            browsed.push((self.describe(record, LARGEST_BODY), summary));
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

    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome> {
        let published = async {
            let link = self.connection.link().await?;
            let declared = &self.conventions.get().dead_letters;
            let records =
                messages.iter().map(|it| contents::to_send(declared, it)).collect::<Result<_, _>>();
            let records = records.map_err(BrokerError::input)?;
            publisher::publish(&self.connection, &link, &queue.name, records).await
        };
        let outcome = |receipt: super::producer::Receipt| match receipt {
            Ok((partition, offset)) => {
                Ok(Some(Record { partition, offset, ..Record::default() }.id()))
            }
            Err(code) => Err(send_error(&queue.name, code)),
        };
        published
            .await
            .map_or_else(|error| vec![Err(error)], |all| all.into_iter().map(outcome).collect())
    }
}

fn send_error(topic: &str, code: Code) -> BrokerError {
    let no_partition = (code == Code::UnknownPartition).then_some(publisher::NO_PARTITION);
    match publisher::error_of_record(code).or(no_partition) {
        Some(why) => BrokerError::input(format!("the message was not sent to {topic}, as {why}")),
        None if publisher::is_refusal(code) => errors::of_topic(topic, "Write", code),
        None => BrokerError::transient(format!(
            "the broker did not confirm the message ({code}), and it may have arrived"
        ))
        .with_remedy(format!("browse {topic} before you send it again")),
    }
}
