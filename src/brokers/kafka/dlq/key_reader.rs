//! Reads a compacted topic for the latest values of the keys that a job would write.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::candidate::Candidate;
use super::compaction::KeyIndex;
use super::partitioning::KeyHashes;
use crate::brokers::BrokerError;
use crate::brokers::kafka::connection::{Connection, Link};
use crate::brokers::kafka::dlq::candidate;
use crate::brokers::kafka::range_scan::{OffsetRanges, RangeScan};
use crate::lock;
use crate::model::Name;
use crate::protocols::kafka_record::Record;

/// How long an unused index is kept: long enough to last from a preview to its job.
const INDEX_LIFE: Duration = Duration::from_secs(15 * 60);
const MAX_INDEXES: usize = 8;

/// What earlier reads have found, so that each batch reads only what has arrived since.
#[derive(Default)]
pub struct KeyIndexes(Mutex<Vec<Kept>>);

struct Kept {
    topic: Name,
    incarnation: u64,
    since: Instant,
    index: KeyIndex,
}

impl KeyIndexes {
    pub fn take(&self, ranges: &OffsetRanges) -> KeyIndex {
        let mut all = lock(&self.0);
        let kept = all.extract_if(.., |kept| kept.topic == ranges.topic).last();
        let is_same = |kept: &Kept| kept.incarnation == ranges.incarnation;
        kept.filter(is_same).map(|kept| kept.index).unwrap_or_default()
    }

    pub fn put(&self, ranges: &OffsetRanges, index: KeyIndex) {
        let topic = ranges.topic.clone();
        let incarnation = ranges.incarnation;
        let mut all = lock(&self.0);
        all.insert(0, Kept { topic, incarnation, since: Instant::now(), index });
        all.truncate(MAX_INDEXES);
    }

    pub fn expire(&self) {
        lock(&self.0).retain(|kept| kept.since.elapsed() < INDEX_LIFE);
    }
}

pub struct KeyReader<'a> {
    pub connection: &'a Connection,
    pub link: &'a Arc<Link>,
    pub ranges: &'a OffsetRanges,
}

impl KeyReader<'_> {
    /// Brings `index` up to date for these records, each with the partition that its copy is for.
    pub async fn update(
        &self,
        index: &mut KeyIndex,
        copies: &[(&Candidate, i32)],
    ) -> Result<(), BrokerError> {
        index.follow(&copies.iter().map(|(candidate, _)| *candidate).collect::<Vec<_>>());
        let mut starts = BTreeMap::new();
        for (candidate, partition) in copies {
            if candidate.partition == Some(*partition) {
                let offset = candidate.offset.unwrap_or(0);
                let start = starts.entry(*partition).or_insert(offset);
                *start = offset.min(*start);
            } else {
                // The key may have been in any partition since.
                starts = (0..).zip(&self.ranges.offsets).map(|(number, _)| (number, 0)).collect();
                break;
            }
        }
        self.read(index, &starts).await?;
        // A missing original may mean that the topic was made again, so its offset bounds nothing.
        let missing = copies.iter().filter(|(candidate, _)| !index.has_key_of(candidate));
        let starts = missing.map(|(_, partition)| (*partition, 0)).collect();
        self.read(index, &starts).await
    }

    async fn read(
        &self,
        index: &mut KeyIndex,
        starts: &BTreeMap<i32, i64>,
    ) -> Result<(), BrokerError> {
        let unread = self.ranges.clone().within(|partition| match starts.get(&partition) {
            Some(start) => index.resume_at(partition, *start)..i64::MAX,
            None => 0..0,
        });
        let mut range_scan = RangeScan::new(self.connection, self.link, unread)?;
        let add = |record: &Record| {
            if let Some(key) = record.key {
                let place = (record.partition, record.offset);
                index.add(place, KeyHashes::of(key), || candidate::identity(record));
            }
            ControlFlow::Continue(())
        };
        range_scan.each(add).await?;
        for (partition, held) in (0..).zip(&self.ranges.offsets) {
            if let Some(start) = starts.get(&partition) {
                index.mark_read(partition, held.end.min(*start)..held.end);
            }
        }
        Ok(())
    }

    /// The keys of the records that an open transaction hides, which may be newer values.
    pub async fn hidden_keys(&self) -> Result<HashSet<KeyHashes>, BrokerError> {
        let mut keys = HashSet::default();
        let hidden =
            |partition: usize| self.ranges.offsets[partition].end..self.ranges.high[partition];
        self.read_uncommitted(hidden, |_, key| {
            keys.insert(key);
        })
        .await?;
        Ok(keys)
    }

    /// Finds a different value that was written between the last read and a copy of the same key,
    /// and returns its partition and offset. `written` has each copy with its own partition and
    /// offset.
    pub async fn overtaken(
        &self,
        written: &[(&Candidate, (i32, i64))],
    ) -> Result<Option<(i32, i64)>, BrokerError> {
        let mut ends = vec![0; self.ranges.high.len()];
        let mut copies = HashMap::default();
        for (candidate, (partition, offset)) in written {
            if let Some(end) = ends.get_mut(*partition as usize) {
                *end = (*end).max(*offset);
            }
            copies.insert((candidate.key, *partition), (candidate.identity, *offset));
        }
        let mut found = None;
        let between = |partition: usize| self.ranges.high[partition]..ends[partition];
        self.read_uncommitted(between, |record, key| {
            if let Some((identity, offset)) = copies.get(&(Some(key), record.partition))
                && record.offset < *offset
                && candidate::identity(record) != *identity
            {
                found = Some((record.partition, record.offset));
            }
        })
        .await?;
        Ok(found)
    }

    async fn read_uncommitted(
        &self,
        offsets: impl Fn(usize) -> Range<i64>,
        mut visit: impl FnMut(&Record, KeyHashes) + Send,
    ) -> Result<(), BrokerError> {
        let offsets: Vec<_> = (0..self.ranges.offsets.len()).map(offsets).collect();
        if offsets.iter().all(Range::is_empty) {
            return Ok(());
        }
        let ranges = OffsetRanges { offsets, ..self.ranges.clone() };
        let mut range_scan = RangeScan::uncommitted(self.connection, self.link, ranges)?;
        let each = |record: &Record| {
            if let Some(key) = record.key {
                visit(record, KeyHashes::of(key));
            }
            ControlFlow::Continue(())
        };
        range_scan.each(each).await
    }
}
