//! One look at where the followed partitions begin and end.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::topic::Topic;
use crate::brokers::kafka::capture::watermarks::{Probe, offset};
use crate::brokers::kafka::client::Client;
use crate::brokers::kafka::native::{AdminRequest, Place};
use crate::clock;
use crate::model::Name;

/// A topic with more partitions than are left of this is not read.
pub const MAX_PARTITION_READERS: usize = 5_000;

impl Probe {
    /// Also gives each topic the lanes that it lacks.
    pub async fn take(client: &Arc<Client>, topics: &mut [Topic]) -> Result<Self, Code> {
        let names: Vec<Name> =
            topics.iter().map(|topic| topic.topic_context.topic.clone()).collect();
        let asked_at = clock::now();
        let mut described = client.ask(move |client| client.describe(&names)).await?;
        let mut room = MAX_PARTITION_READERS
            .saturating_sub(topics.iter().map(|topic| topic.partition_readers.len()).sum());
        let mut led = Vec::new();
        let mut unopened = Vec::new();
        let mut unplaced = Vec::new();
        let mut reached = Vec::new();
        for topic in topics {
            let found = described.remove(&topic.topic_context.topic).unwrap_or(Err(Code::Partial));
            let shape = found.as_ref().map(|found| (found.incarnation, found.partitions.len()));
            topic.describe(shape.map_err(|code| *code), asked_at, &mut room);
            let partitions = found.map(|found| found.partitions).unwrap_or_default();
            for (number, (partition, partition_reader)) in
                partitions.iter().zip(&topic.partition_readers).enumerate()
            {
                let place = (topic.topic_context.topic.clone(), number as i32);
                if partition.has_leader
                    && !partition_reader.is_foreign
                    && topic.undescribed.is_none()
                {
                    unopened.extend((!topic.has_feed(number)).then(|| place.clone()));
                    unplaced.extend(
                        partition_reader.next.is_none().then(|| (place.clone(), topic.since)),
                    );
                    reached.push(partition_reader.next);
                    led.push(place);
                }
            }
        }
        let probe = client.ask(move |client| {
            // In this order, so that a record with no later one before it lies past `high`.
            let high = client.offsets(&led, AdminRequest::High)?;
            let behind =
                led.into_iter().zip(reached).filter(|(place, next)| *next < offset(&high, place));
            let behind: Vec<Place> = behind.map(|(place, _)| place).collect();
            Ok(Self {
                asked_at,
                high,
                stable: client.offsets(&behind, AdminRequest::Stable)?,
                first: client.offsets_at(&unplaced)?,
                low: client.offsets(&unopened, AdminRequest::Low)?,
            })
        });
        probe.await
    }
}
