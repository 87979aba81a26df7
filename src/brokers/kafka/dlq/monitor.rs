//! Tells what becomes of a replay's copies: whether the groups on their topics have committed past
//! them, and how many have reached a dead-letter topic again.
//!
//! A dead letter is matched to a copy by the original partition and offset in its headers, or by
//! its key and value if it names no offset. A copy counts as consumed only once the groups have
//! also committed past any records that it became on retry topics.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};

use super::KafkaDlq;
use super::consumers::ActiveGroups;
use super::headers::FIRST_TIMESTAMP;
use crate::brokers::BrokerError;
use crate::brokers::kafka::connection::Link;
use crate::brokers::kafka::dlq::candidate;
use crate::brokers::kafka::range_scan::{OffsetRanges, RangeScan};
use crate::brokers::kafka::topic_discovery::Watermarks;
use crate::brokers::kafka::{errors, stats};
use crate::brokers::repair::ReplayMonitor;
use crate::model::conventions::dead_letters::{holders, topics};
use crate::model::repair::{Consumption, Item};
use crate::model::{Name, TimeDelta, Timestamp};
use crate::protocols::kafka_record::Record;
use crate::{clock, lock};

/// The shortest pause between two reads of the consumer groups.
const POLL_PAUSE: Duration = Duration::from_millis(250);
/// Of the dead-letter topics that are named after no target, this many are watched.
const OTHER_TOPICS: usize = 200;
/// The skew allowed between the agent's clock and the clocks that stamp dead letters.
const CLOCK_SKEW: TimeDelta = TimeDelta::minutes(5);

/// Partitions and offsets, for each topic.
type Places = BTreeMap<Name, BTreeSet<(i32, i64)>>;

/// Where the copies of each monitored replay were written, by the replay's source.
#[derive(Default)]
pub struct WrittenCopies(Mutex<HashMap<Name, Weak<Mutex<Places>>>>);

impl WrittenCopies {
    pub fn add(&self, source: &str, target: &Name, places: impl Iterator<Item = (i32, i64)>) {
        if let Some(copies) = lock(&self.0).get(source).and_then(Weak::upgrade) {
            lock(&copies).entry(target.clone()).or_default().extend(places);
        }
    }

    fn watch(&self, source: &Name) -> Arc<Mutex<Places>> {
        let copies = Arc::default();
        let mut all = lock(&self.0);
        all.retain(|_, copies| copies.strong_count() > 0);
        all.insert(source.clone(), Arc::downgrade(&copies));
        copies
    }
}

pub struct Monitor {
    dlq: KafkaDlq,
    source: Name,
    started_at: Timestamp,
    copies: Arc<Mutex<Places>>,
    /// The target of each identity, for dead letters that name no offset.
    expected: HashMap<u64, Name>,
    targets: BTreeSet<Name>,
    /// How far each partition of a dead-letter or retry topic has been read.
    positions: BTreeMap<Name, BTreeMap<i32, i64>>,
    /// Topics that the user may not read.
    unreadable: BTreeSet<Name>,
    /// For each target, where its copies lie on retry topics.
    retries: BTreeMap<Name, Places>,
    /// For each target, a key for each copy that has failed again. This is a set because two groups
    /// may fail on the same copy.
    deaths: BTreeMap<Name, HashSet<(i32, i64)>>,
    /// The groups that have had members on each topic. A group whose members crash is still waited
    /// for.
    groups: BTreeMap<Name, BTreeSet<Name>>,
    last_poll: Option<(Instant, ActiveGroups)>,
}

impl Monitor {
    pub fn new(dlq: KafkaDlq, source: Name) -> Self {
        Self {
            copies: dlq.copies.watch(&source),
            dlq,
            source,
            started_at: clock::now(),
            expected: HashMap::default(),
            targets: BTreeSet::new(),
            positions: BTreeMap::new(),
            unreadable: BTreeSet::new(),
            retries: BTreeMap::new(),
            deaths: BTreeMap::new(),
            groups: BTreeMap::new(),
            last_poll: None,
        }
    }

    fn is_named_after_target(&self, topic: &str) -> bool {
        self.targets.iter().any(|target| topic.starts_with(&**target))
    }

    fn is_retry_topic(&self, topic: &str) -> bool {
        holders::has_retry_name(topic)
            && self.is_named_after_target(topic)
            && !self.targets.contains(topic)
    }

    /// The offsets of the topics that a failed copy may reach. The source may be only a parking
    /// topic, so these are all of the dead-letter topics.
    async fn watermarks(&self, link: &Link) -> Result<Watermarks, BrokerError> {
        let metadata = link.metadata();
        let takes_failures = |topic: &&Name| {
            **topic == self.source
                || self.is_retry_topic(topic)
                || (self.dlq.discovery.is_dead_letter_topic(topic)
                    && !self.targets.contains(*topic))
        };
        let readable = metadata.topics.keys().filter(|topic| !self.unreadable.contains(*topic));
        let (mut topics, others): (Vec<Name>, Vec<Name>) = readable
            .filter(takes_failures)
            .cloned()
            .partition(|topic| *topic == self.source || self.is_named_after_target(topic));
        topics.extend(others.into_iter().take(OTHER_TOPICS));
        let read = link.client.ask(move |client| {
            stats::watermarks(client, topics.iter().map(|topic| (topic, &metadata.topics[topic])))
        });
        read.await.map_err(|code| errors::of_request("read the dead-letter topics' offsets", code))
    }

    /// Reads what has reached the dead-letter and retry topics since the last call.
    async fn catch_up(&mut self) -> Result<(), BrokerError> {
        let link = self.dlq.connection().link().await?;
        for (topic, partitions) in self.watermarks(&link).await? {
            let offsets = partitions.iter().map(|held| held.clone().unwrap_or(0..0)).collect();
            let ranges = OffsetRanges::of(topic.clone(), offsets);
            let unread = match self.positions.get(&topic) {
                Some(read) => Ok(ranges.within(|it| read.get(&it).copied().unwrap_or(0)..i64::MAX)),
                None if partitions.contains(&None) => continue,
                None => ranges.since(&link, self.started_at - CLOCK_SKEW).await,
            };
            let read = async { self.read(&link, unread?).await }.await;
            match read {
                Ok(()) => self.positions.entry(topic).or_default().extend(ends(&partitions)),
                Err(error) if error.is_permanent() && topic != self.source => {
                    self.unreadable.insert(topic);
                }
                Err(_) if self.is_unrelated_and_deleted(&link, &topic, &partitions).await? => {
                    self.positions.remove(&topic);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether a topic that is watched only as a precaution has been deleted or created again since
    /// it had these offsets. Another application's maintenance must not stop the job.
    async fn is_unrelated_and_deleted(
        &self,
        link: &Link,
        topic: &Name,
        partitions: &[Option<Range<i64>>],
    ) -> Result<bool, BrokerError> {
        if *topic == self.source || self.is_named_after_target(topic) {
            return Ok(false);
        }
        let Some(now) = OffsetRanges::read(link, topic).await? else { return Ok(true) };
        Ok(ends(partitions).any(|(partition, end)| now.high.get(partition as usize) < Some(&end)))
    }

    async fn read(&mut self, link: &Arc<Link>, ranges: OffsetRanges) -> Result<(), BrokerError> {
        if ranges.offsets.iter().all(|offsets| offsets.is_empty()) {
            return Ok(());
        }
        let topic = ranges.topic.clone();
        let is_retry = self.is_retry_topic(&ranges.topic);
        let mut range_scan = RangeScan::new(self.dlq.connection(), link, ranges)?;
        let note = |record: &Record| {
            match self.copy_behind(record) {
                Some((target, _)) if is_retry => {
                    let places = self.retries.entry(target).or_default().entry(topic.clone());
                    places.or_default().insert((record.partition, record.offset));
                }
                Some((target, key)) => drop(self.deaths.entry(target).or_default().insert(key)),
                None => {}
            }
            ControlFlow::Continue(())
        };
        range_scan.each(note).await
    }

    /// If `record` is a failed copy from this replay, returns the copy's target and a key that
    /// tells it from other copies.
    fn copy_behind(&self, record: &Record) -> Option<(Name, (i32, i64))> {
        let conventions = self.dlq.messages.conventions.get();
        let failure = topics::read(&conventions.dead_letters, record).unwrap_or_default();
        if let Some(place) = failure.partition.zip(failure.offset) {
            let target = failure.origin?;
            return lock(&self.copies).get(&target)?.contains(&place).then_some((target, place));
        }
        record.header(FIRST_TIMESTAMP)?;
        let target = self.expected.get(&candidate::identity(record))?;
        let is_from_target = failure.origin.is_none_or(|topic| topic == *target);
        is_from_target.then(|| (target.clone(), (-1, record.id())))
    }

    /// Whether `topic` has a group, and each has committed past all of `places`.
    fn is_passed(
        &mut self,
        active: &ActiveGroups,
        topic: &Name,
        places: &BTreeSet<(i32, i64)>,
    ) -> bool {
        let groups = self.groups.entry(topic.clone()).or_default();
        groups.extend(active.on(topic));
        let has_passed =
            |group: &Name| places.iter().all(|it| active.has_passed(group, topic, *it));
        !groups.is_empty() && groups.iter().all(has_passed)
    }

    async fn is_consumed(
        &mut self,
        active: &ActiveGroups,
        target: &Name,
    ) -> Result<bool, BrokerError> {
        let copies = lock(&self.copies).get(target).cloned().unwrap_or_default();
        if copies.is_empty() {
            return Ok(true);
        }
        if !self.is_passed(active, target, &copies) {
            return Ok(false);
        }
        // A consumer passes a failed record on before it commits, so whatever these commits have
        // passed is found by a later read. That may be on a topic which was created just now.
        let connection = self.dlq.connection();
        connection.refresh(&*connection.link().await?).await?;
        self.catch_up().await?;
        let retries = self.retries.get(target).cloned().unwrap_or_default();
        Ok(retries.iter().all(|(topic, places)| self.is_passed(active, topic, places)))
    }
}

fn ends(partitions: &[Option<Range<i64>>]) -> impl Iterator<Item = (i32, i64)> {
    (0..).zip(partitions).filter_map(|(partition, held)| Some((partition, held.as_ref()?.end)))
}

#[async_trait]
impl ReplayMonitor for Monitor {
    async fn expect(&mut self, items: &[Item]) -> Result<(), BrokerError> {
        let is_first = self.targets.is_empty();
        let mut has_new_target = false;
        for item in items {
            let Some(target) = &item.target else { continue };
            has_new_target |= self.targets.insert(target.clone());
            if let Some(identity) = item.identity {
                self.expected.insert(identity, target.clone());
            }
        }
        if is_first && has_new_target {
            let link = self.dlq.connection().link().await?;
            self.dlq.connection().refresh(&link).await?;
            for (topic, partitions) in self.watermarks(&link).await? {
                self.positions.insert(topic, ends(&partitions).collect());
            }
        }
        Ok(())
    }

    async fn consumption(&mut self, target: &str, _sent: u64) -> Result<Consumption, BrokerError> {
        let (read_at, active) = match self.last_poll.take() {
            Some(poll) if poll.0.elapsed() < POLL_PAUSE => poll,
            _ => {
                let active = ActiveGroups::read(&self.dlq, |it| self.is_named_after_target(it));
                let active = active.await?;
                (Instant::now(), active)
            }
        };
        let is_consumed = self.is_consumed(&active, &target.into()).await?;
        self.last_poll = Some((read_at, active));
        Ok(if is_consumed { Consumption::Consumed } else { Consumption::Waiting })
    }

    async fn count_dead_lettered(&mut self) -> Result<Vec<(Name, u64)>, BrokerError> {
        if !self.targets.is_empty() {
            self.catch_up().await?;
        }
        Ok(self.deaths.iter().map(|(target, dead)| (target.clone(), dead.len() as u64)).collect())
    }
}
