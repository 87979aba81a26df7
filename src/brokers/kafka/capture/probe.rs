//! Takes a probe: asks the cluster where the followed partitions begin and end.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::topic::Topic;
use crate::brokers::kafka::capture::watermarks::{Probe, offset};
use crate::brokers::kafka::client::Client;
use crate::brokers::kafka::native::{TopicPartition, Watermark};
use crate::clock;
use crate::model::Name;

/// The most partitions of all followed topics together. A topic that would exceed this is not read.
pub const MAX_PARTITION_READERS: usize = 5_000;

impl Probe {
    /// Reads the watermarks of `topics`, and gives each topic the partition readers that it lacks.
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
        let mut next_offsets = Vec::new();
        for topic in topics {
            let found = described.remove(&topic.topic_context.topic).unwrap_or(Err(Code::Partial));
            let shape = found.as_ref().map(|found| (found.incarnation, found.partitions.len()));
            topic.describe(shape.map_err(|code| *code), asked_at, &mut room);
            let partitions = found.map(|found| found.partitions).unwrap_or_default();
            for (number, (partition, reader)) in
                partitions.iter().zip(&topic.partition_readers).enumerate()
            {
                let place = (topic.topic_context.topic.clone(), number as i32);
                if partition.has_leader && !reader.is_foreign && topic.describe_error.is_none() {
                    if !topic.has_feed(number) {
                        unopened.push(place.clone());
                    }
                    if reader.next.is_none() {
                        unplaced.push((place.clone(), topic.since));
                    }
                    next_offsets.push(reader.next);
                    led.push(place);
                }
            }
        }

        let probe = client.ask(move |client| {
            // Ask for the high watermarks first. Then, if the lookup by time finds no record, any
            // record from that time on lies past `high`.
            let high = client.offsets(&led, Watermark::High)?;
            let behind = led
                .into_iter()
                .zip(next_offsets)
                .filter(|(place, next)| *next < offset(&high, place));
            let behind: Vec<TopicPartition> = behind.map(|(place, _)| place).collect();
            Ok(Self {
                asked_at,
                high,
                stable: client.offsets(&behind, Watermark::Stable)?,
                first: client.offsets_at(&unplaced)?,
                low: client.offsets(&unopened, Watermark::Low)?,
            })
        });
        probe.await
    }
}
