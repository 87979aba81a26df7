//! Reads the traced topics whole, and merges their partitions by record time.
//!
//! The merge keeps each request close to its reply however far behind reading is, so that few
//! flows are open at once.
//!
//! Reading alternates between two steps. A *probe* asks the cluster for each partition's
//! watermarks. A *merge* then emits the records below those watermarks, oldest first.
//!
//! - The merge pauses while a partition is *starved*: it has records that are not yet fetched, and
//!   too few in its buffer. The wait has a timeout, so one partition cannot stop the others.
//! - A request that names a new reply topic ends the batch, so that the topic is opened first.
//! - A checkpoint's clock is never later than the last probe, or than the next record that is due.

mod following;
mod partition;
mod probe;
mod topic;
pub mod watermarks;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::watch;
use tokio::time::Instant;

use self::following::{Following, MAX_TOPICS};
use self::probe::MAX_PARTITION_READERS;
use self::topic::Topic;
use super::client::{Client, Isolation};
use super::connection::{Connection, PAUSE_PER_PARTITION};
use super::topic_discovery::TopicDiscovery;
use super::view::{Conventions, LiveConventions};
use super::{errors, fetch_size};
use crate::brokers::health::HealthSlot;
use crate::brokers::kafka::capture::watermarks::Probe;
use crate::brokers::{BrokerError, Cursor, Log};
use crate::clock;
use crate::model::capture::offsets::{Checkpoint, Loss, Purpose, TopicOffsets};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::event::Stage;
use crate::model::{Name, Observation, Timestamp};

/// The most records in a batch. Each batch visits every partition reader, so the limit rises to
/// their number if that is larger.
const BATCH: usize = 1_024;
const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(500);
const STARVED_PAUSE: Duration = Duration::from_millis(2);
const FETCH_WAIT: Duration = Duration::from_millis(100);
/// Fetches grow only if reading has waited this long for them between two probes.
const NOTABLE_WAIT: Duration = Duration::from_millis(20);
/// The total size, as stored, of one fetch from every partition. Each partition's share is clamped
/// to `FETCH_BYTES`.
const FETCH_BUDGET: usize = 1 << 20;
const FETCH_BYTES: (usize, usize) = (8 << 10, 256 << 10);

/// For each traced topic and partition, the offset of the last record that was read.
pub type LastRecords = BTreeMap<Name, Vec<Option<i64>>>;

#[derive(Clone)]
pub struct Reader {
    pub connection: Arc<Connection>,
    pub conventions: Arc<LiveConventions>,
    pub discovery: Arc<TopicDiscovery>,
    pub health: Arc<HealthSlot>,
    pub traced: watch::Sender<Arc<LastRecords>>,
    pub sample_interval: Duration,
}

impl Log for Reader {
    fn open(
        &self,
        positions: Vec<TopicOffsets>,
        assignment: Option<PartitionAssignment>,
    ) -> Box<dyn Cursor> {
        let conventions = self.conventions.get();
        Box::new(LogCursor {
            following: Following::resume(positions, assignment, &conventions),
            conventions,
            fetch_bytes: fetch_size::SMALLEST,
            measured_topics: 0,
            waited: Duration::ZERO,
            reader: self.clone(),
            fetcher: None,
            next_probe: Instant::now(),
            probed_at: Timestamp::MIN,
            losses: Vec::new(),
            told_missing: BTreeSet::new(),
        })
    }
}

struct LogCursor {
    reader: Reader,
    /// Fixed for this cursor: a change of routes opens a new cursor.
    conventions: Arc<Conventions>,
    following: Following,
    fetch_bytes: usize,
    /// How many topics were followed when `fetch_bytes` was last adjusted.
    measured_topics: usize,
    /// The time spent waiting for records since the last probe.
    waited: Duration,
    /// The client that fetches records, with the link number and fetch size that it was made for.
    fetcher: Option<((u64, usize), Arc<Client>)>,
    next_probe: Instant,
    probed_at: Timestamp,
    losses: Vec<Loss>,
    told_missing: BTreeSet<Name>,
}

/// Why a merge ended.
#[derive(PartialEq, Eq)]
enum Halt {
    /// The batch is full, or a topic must be opened before it goes on.
    Interrupted,
    Starved,
    CaughtUp,
}

#[async_trait]
impl Cursor for LogCursor {
    async fn advance(&mut self) -> (Vec<Observation>, Checkpoint) {
        if self.partition_readers().all(|reader| reader.due().is_none() && !reader.is_starved()) {
            tokio::time::sleep_until(self.next_probe).await;
        }
        while Instant::now() >= self.next_probe
            && let Err(error) = self.probe().await
        {
            // The connection reports its own errors.
            if self.reader.connection.link().await.is_ok() {
                let _ = self.reader.health.record::<()>(Err(error));
            }
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
        }

        let mut batch = Vec::new();
        let mut room = BATCH.max(self.partition_readers().count());
        while self.merge(&mut batch, &mut room) == Halt::Starved && Instant::now() < self.next_probe
        {
            tokio::time::sleep(STARVED_PAUSE).await;
            self.waited += STARVED_PAUSE;
            let partition_readers =
                self.following.topics.iter_mut().flat_map(|topic| &mut topic.partition_readers);
            for reader in partition_readers.filter(|reader| reader.is_starved()) {
                reader.wait(STARVED_PAUSE);
            }
        }

        let _ = self.reader.health.record(self.check_health());
        let behind = self
            .partition_readers()
            .filter_map(|reader| reader.due().or(reader.is_starved().then_some(reader.through)));
        let checkpoint = Checkpoint {
            clock: behind.fold(self.probed_at, Timestamp::min),
            positions: self.following.topics.iter().map(Topic::position).collect(),
            losses: std::mem::take(&mut self.losses),
            assignment: self.following.assignment.clone(),
        };
        (batch, checkpoint)
    }

    fn adopt(&mut self, positions: &[TopicOffsets]) {
        if self.following.adopt(positions, clock::now(), &self.conventions) {
            self.next_probe = Instant::now();
        }
    }
}

impl LogCursor {
    fn partition_readers(&self) -> impl Iterator<Item = &partition::PartitionReader> {
        self.following.topics.iter().flat_map(|topic| &topic.partition_readers)
    }

    async fn probe(&mut self) -> Result<(), BrokerError> {
        let Reader { connection, discovery, traced, sample_interval, .. } = &self.reader.clone();
        let link = connection.link().await?;
        let now = clock::now();
        self.following.review(
            discovery,
            &link.metadata(),
            now - connection.cluster.lookback,
            now,
            &self.conventions,
        );
        self.adjust_fetch_size();

        let topics = &mut self.following.topics;
        let probe = Probe::take(&link.client, topics).await;
        let probe =
            probe.map_err(|code| errors::of_request("read the traced topics' offsets", code))?;

        let partition_count: usize =
            topics.iter().map(|topic| topic.own_partition_readers().count()).sum();
        let wanted = (link.number, self.fetch_bytes);
        let fetcher = match self.fetcher.take() {
            Some((made_for, fetcher)) if made_for == wanted => fetcher,
            old => {
                for topic in topics.iter_mut() {
                    topic.close_feeds();
                }
                let fetcher =
                    connection.settings.client(wanted.1, FETCH_WAIT, Isolation::Committed)?;
                if old.is_some() {
                    // The probe did not ask for the low watermarks of partitions that had a feed.
                    // Those feeds are now closed, so probe again.
                    self.fetcher = Some((wanted, fetcher));
                    return Box::pin(self.probe()).await;
                }
                fetcher
            }
        };
        fetcher.take_client_error();
        for topic in topics.iter_mut() {
            topic.add_probe(&probe, &fetcher);
        }
        self.fetcher = Some((wanted, fetcher));

        self.probed_at = probe.asked_at;
        let period = SHORTEST_PERIOD
            .max(*sample_interval / 4)
            .max(PAUSE_PER_PARTITION * partition_count as u32);
        self.next_probe = Instant::now() + period;

        let calls = topics.iter().filter(|topic| topic.purpose != Purpose::DeadLetters);
        let last_records = |topic: &Topic| {
            topic.partition_readers.iter().map(|reader| reader.last_record).collect()
        };
        traced.send_replace(Arc::new(
            calls.map(|it| (it.topic_context.topic.clone(), last_records(it))).collect(),
        ));
        self.tell_of_missing_topics();
        Ok(())
    }

    fn adjust_fetch_size(&mut self) {
        let topics = &self.following.topics;
        // A new topic's records may be compressed far better than any so far.
        if std::mem::replace(&mut self.measured_topics, topics.len()) < topics.len() {
            self.fetch_bytes = fetch_size::SMALLEST;
            return;
        }
        let loads: Vec<_> = topics.iter().flat_map(Topic::feed_loads).collect();
        let is_measured = loads.iter().all(|(held, is_awaited)| *held > 0 || !is_awaited);
        let largest = match std::mem::take(&mut self.waited) >= NOTABLE_WAIT && is_measured {
            true => {
                (FETCH_BUDGET / loads.len().next_power_of_two()).clamp(FETCH_BYTES.0, FETCH_BYTES.1)
            }
            false => self.fetch_bytes,
        };
        let held = loads.iter().map(|(held, _)| *held).max().unwrap_or(0);
        self.fetch_bytes = fetch_size::adjusted(self.fetch_bytes, held, loads.len(), largest);
    }

    fn tell_of_missing_topics(&mut self) {
        let missing = self
            .following
            .topics
            .iter()
            .filter(|it| it.describe_error.is_some_and(errors::is_missing));
        let missing: BTreeSet<Name> =
            missing.map(|topic| topic.topic_context.topic.clone()).collect();
        for topic in missing.difference(&self.told_missing) {
            tracing::warn!(
                "topic {topic} does not exist, and is read once it does; check its spelling"
            );
        }
        self.told_missing = missing;
    }

    fn check_health(&self) -> Result<(), BrokerError> {
        let topics = &self.following.topics;
        let too_wide = topics.iter().find(|topic| topic.describe_error == Some(Code::QueueFull));
        if let Some(name) =
            self.following.left_out.as_ref().or(too_wide.map(|topic| &topic.topic_context.topic))
        {
            return Err(BrokerError::config(format!("topic {name} is not read, as an agent reads at most {MAX_TOPICS} topics with {MAX_PARTITION_READERS} partitions")).with_remedy("declare fewer routes"));
        }
        topics.iter().find_map(Topic::error).map_or(Ok(()), Err)
    }

    /// Moves up to `room` records that are due into `batch`, oldest first.
    fn merge(&mut self, batch: &mut Vec<Observation>, room: &mut usize) -> Halt {
        let conventions = &*self.conventions;
        let now = clock::now();
        let mut heads = BinaryHeap::new();
        for (index, topic) in self.following.topics.iter_mut().enumerate() {
            for partition in 0..topic.partition_readers.len() {
                topic.fill(partition, conventions, &mut self.losses, now);
                if let Some(time) = topic.partition_readers[partition].due() {
                    heads.push(Reverse((time, index, partition)));
                }
            }
        }
        if self.partition_readers().any(partition::PartitionReader::is_starved) {
            return Halt::Starved;
        }

        while let Some(Reverse((_, index, partition))) = heads.pop() {
            let mut names_new_topic = false;
            match self.following.topics[index].partition_readers[partition].pop() {
                Some(Observation::Message(mut event)) if event.stage == Stage::Published => {
                    if event.call.reply_to.is_some() && conventions.rules.may_trace(&event.address)
                    {
                        names_new_topic =
                            self.following.add_request(index, &mut event, now, conventions);
                    }
                    if event.asks_for_reply().is_some()
                        || self.following.topics[index].purpose == Purpose::Replies
                    {
                        batch.push(Observation::Message(event));
                    }
                }
                other => batch.extend(other),
            }

            let topic = &mut self.following.topics[index];
            topic.fill(partition, conventions, &mut self.losses, now);
            *room -= 1;
            if names_new_topic {
                self.next_probe = Instant::now();
            }
            if names_new_topic || *room == 0 {
                return Halt::Interrupted;
            }
            if topic.partition_readers[partition].is_starved() {
                return Halt::Starved;
            }
            if let Some(time) = topic.partition_readers[partition].due() {
                heads.push(Reverse((time, index, partition)));
            }
        }
        Halt::CaughtUp
    }
}
