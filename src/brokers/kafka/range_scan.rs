//! Reads given offset ranges of one topic, a partition at a time.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::{Client, Isolation, Settings};
use super::connection::{BROWSE_BYTES, BROWSE_WAIT, Connection, Link};
use super::native::{Feed, Fetched, Offsets, TopicPartition, Watermark};
use super::{errors, fetch_size};
use crate::brokers::BrokerError;
use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::text::printable;
use crate::model::{Name, Timestamp};
use crate::protocols::kafka_record::{Record, place};

const FETCH_TIMEOUT: Duration = Duration::from_secs(15);
const LARGEST_FETCH: usize = 512 << 10;
/// With more offsets than this left, larger fetches are worth a new client.
const LONG_READ: i64 = 500;
const POLL_PAUSE: Duration = Duration::from_millis(1);

/// What can be read of a topic just now.
#[derive(Clone, Debug)]
pub struct OffsetRanges {
    pub topic: Name,
    pub incarnation: u64,
    /// For each partition, the offsets from its low watermark up to its oldest open transaction.
    pub offsets: Vec<Range<i64>>,
    /// For each partition, the offset after its last record, committed or not.
    pub high: Vec<i64>,
}

impl OffsetRanges {
    /// Wraps offsets that were read elsewhere. The incarnation is then unknown.
    pub fn of(topic: Name, offsets: Vec<Range<i64>>) -> Self {
        let high = offsets.iter().map(|offsets| offsets.end).collect();
        Self { topic, incarnation: 0, offsets, high }
    }

    /// How many offsets open transactions hide.
    pub fn held_back(&self) -> u64 {
        total(self.offsets.iter().zip(&self.high).map(|(held, high)| high.saturating_sub(held.end)))
    }

    /// Returns `None` if there is no such topic.
    pub async fn read(link: &Link, topic: &str) -> Result<Option<Self>, BrokerError> {
        let Some(topic) = topic_name(topic.as_bytes()).map(Name::from) else { return Ok(None) };
        let name = topic.clone();
        match link.client.ask(move |client| Self::ask(client, name)).await {
            Err(code) if errors::is_missing(code) => Ok(None),
            Err(Code::LeaderNotAvailable) => {
                Err(BrokerError::transient(format!("a partition of {topic} has no leader"))
                    .with_remedy("start its brokers, which `brokerscope topology` names"))
            }
            read => read.map(Some).map_err(|code| errors::of_topic(&topic, "Describe", code)),
        }
    }

    pub async fn existing(link: &Link, topic: &str) -> Result<Self, BrokerError> {
        let missing = || errors::of_topic(topic, "Describe", Code::UnknownTopic);
        Self::read(link, topic).await?.ok_or_else(missing)
    }

    fn ask(client: &Client, topic: Name) -> Result<Self, Code> {
        let described = client.describe(std::slice::from_ref(&topic))?.remove(&topic);
        let described = described.unwrap_or(Err(Code::UnknownTopic))?;
        if described.partitions.iter().any(|partition| !partition.has_leader) {
            return Err(Code::LeaderNotAvailable);
        }
        let places: Vec<TopicPartition> =
            (0..described.partitions.len()).map(|n| (topic.clone(), n as i32)).collect();
        let ask = |request| in_order(client.offsets(&places, request)?, places.len());
        let low = ask(Watermark::Low)?;
        let stable = ask(Watermark::Stable)?;
        let high = ask(Watermark::High)?;
        let offsets = low.into_iter().zip(stable).map(|(low, stable)| low..stable).collect();
        Ok(Self { topic, incarnation: described.incarnation, offsets, high })
    }

    /// Leaves out what lies before the first record that is stamped `since` or later.
    pub async fn since(mut self, link: &Link, since: Timestamp) -> Result<Self, BrokerError> {
        let times: Vec<_> =
            (0..self.offsets.len()).map(|n| ((self.topic.clone(), n as i32), since)).collect();
        let found =
            link.client.ask(move |client| in_order(client.offsets_at(&times)?, times.len()));
        let found = found.await.map_err(|code| errors::of_topic(&self.topic, "Describe", code))?;
        for (offsets, first) in self.offsets.iter_mut().zip(found) {
            offsets.start = if first < 0 { offsets.end } else { first };
        }
        Ok(self)
    }

    /// Keeps the records whose ids lie from `first` through `last`.
    pub fn of_ids(self, first: i64, last: i64) -> Self {
        let (first, last) = (place(first), place(last));
        self.within(|partition| match partition {
            _ if !(first.0..=last.0).contains(&partition) => 0..0,
            _ => {
                let start = if partition == first.0 { first.1 } else { 0 };
                start..if partition == last.0 { last.1 + 1 } else { i64::MAX }
            }
        })
    }

    /// Narrows each partition's range to what lies within `wanted`.
    pub fn within(mut self, wanted: impl Fn(i32) -> Range<i64>) -> Self {
        for (partition, offsets) in (0..).zip(&mut self.offsets) {
            let wanted = wanted(partition);
            *offsets = offsets.start.max(wanted.start)..offsets.end.min(wanted.end);
        }
        self
    }
}

/// A sum of offsets, or of differences between them, in which negative ones count as none.
pub fn total(counts: impl IntoIterator<Item = i64>) -> u64 {
    counts.into_iter().map(|count| count.max(0).cast_unsigned()).fold(0, u64::saturating_add)
}

fn in_order(offsets: Offsets, count: usize) -> Result<Vec<i64>, Code> {
    if offsets.len() == count { offsets.into_values().collect() } else { Err(Code::Partial) }
}

pub struct RangeScan {
    link: Arc<Link>,
    settings: Settings,
    /// The link's spare client, which fetches little at a time, and is put back when the scan is
    /// dropped.
    first_client: Arc<Client>,
    client: Arc<Client>,
    fetch_bytes: usize,
    isolation: Isolation,
    topic: Name,
    /// The ranges that are left to read. `feed` reads the first of them.
    rest: VecDeque<(i32, Range<i64>)>,
    feed: Option<Feed>,
}

impl RangeScan {
    pub fn new(
        connection: &Connection,
        link: &Arc<Link>,
        ranges: OffsetRanges,
    ) -> Result<Self, BrokerError> {
        Self::with(Isolation::Committed, connection, link, ranges)
    }

    /// Like [`Self::new`], but the scan also shows the records of open and aborted transactions.
    pub fn uncommitted(
        connection: &Connection,
        link: &Arc<Link>,
        ranges: OffsetRanges,
    ) -> Result<Self, BrokerError> {
        Self::with(Isolation::Uncommitted, connection, link, ranges)
    }

    fn with(
        isolation: Isolation,
        connection: &Connection,
        link: &Arc<Link>,
        ranges: OffsetRanges,
    ) -> Result<Self, BrokerError> {
        let rest = (0..).zip(ranges.offsets).filter(|(_, offsets)| !offsets.is_empty()).collect();
        let client = connection.browser(link, isolation)?;
        Ok(Self {
            link: link.clone(),
            settings: connection.settings.clone(),
            first_client: client.clone(),
            client,
            fetch_bytes: BROWSE_BYTES,
            isolation,
            topic: ranges.topic,
            rest,
            feed: None,
        })
    }

    pub fn is_over(&self) -> bool {
        self.rest.is_empty()
    }

    /// Visits each remaining record. After a break, the next call goes on with the next record.
    pub async fn each(
        &mut self,
        mut visit: impl FnMut(&Record) -> ControlFlow<()> + Send,
    ) -> Result<(), BrokerError> {
        let error = |code| errors::of_topic(&self.topic, "Read", code);
        let mut silent_since = None;
        while let Some((partition, offsets)) = self.rest.front_mut() {
            if offsets.is_empty() {
                self.feed = None;
                self.rest.pop_front();
                continue;
            }
            let feed = match &mut self.feed {
                Some(feed) => feed,
                None => self.feed.insert(
                    Feed::open(&self.client, &self.topic, *partition, offsets.start)
                        .map_err(error)?,
                ),
            };
            let fetched = feed.poll(|record| {
                offsets.start = record.offset.saturating_add(1);
                if record.offset < offsets.end { visit(record) } else { ControlFlow::Continue(()) }
            });
            match fetched {
                Fetched::Record(ControlFlow::Break(())) => break,
                Fetched::Record(_) => {
                    silent_since = None;
                    tokio::task::consume_budget().await;
                }
                Fetched::End(end) => offsets.start = offsets.start.max(end),
                Fetched::Failed(Code::AutoOffsetReset) => {
                    let topic = printable(&self.topic);
                    return Err(BrokerError::transient(format!(
                        "records of {topic} were deleted during the read"
                    ))
                    .with_remedy("try again"));
                }
                Fetched::Failed(code) => return Err(error(code)),
                Fetched::Nothing
                    if silent_since.get_or_insert_with(Instant::now).elapsed() > FETCH_TIMEOUT =>
                {
                    return Err(error(Code::OperationTimedOut));
                }
                Fetched::Nothing => {
                    let is_long = offsets.end - offsets.start > LONG_READ;
                    let largest = if is_long { LARGEST_FETCH } else { self.fetch_bytes };
                    let size = fetch_size::adjusted(self.fetch_bytes, feed.most_held(), 1, largest);
                    if std::mem::replace(&mut self.fetch_bytes, size) != size {
                        self.feed = None;
                        self.client = self.settings.client(size, BROWSE_WAIT, self.isolation)?;
                    }
                    tokio::time::sleep(POLL_PAUSE).await;
                }
            }
        }
        Ok(())
    }
}

impl Drop for RangeScan {
    fn drop(&mut self) {
        self.feed = None;
        self.first_client.take_client_error();
        self.link.browser(self.isolation).put(self.first_client.clone());
    }
}
