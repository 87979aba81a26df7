//! A topic that a job copies records to: which records may be sent there, and to which partitions.
//!
//! A keyed copy goes to the partition that its key has now (see [`partitioning`]). On a compacted
//! topic, a copy must not overwrite a newer value (see [`compaction`]). Kafka has no conditional
//! write, so that is checked before the write and once more after it. If the topic's settings
//! cannot be read, keyed records are skipped.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashMap;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::KafkaDlq;
use super::candidate::Candidate;
use super::compaction::{self, Conflict};
use super::key_reader::KeyReader;
use super::limits::TopicLimits;
use super::partitioning::{self, KeyHashes, Partitioner, Placed};
use crate::brokers::BrokerError;
use crate::brokers::kafka::connection::Link;
use crate::brokers::kafka::range_scan::{OffsetRanges, RangeScan};
use crate::brokers::kafka::{errors, publisher};
use crate::model::Name;
use crate::model::repair::ItemOutcome;
use crate::protocols::kafka_record::Record;

const PARTITIONS_SAMPLED: i32 = 8;
const OFFSETS_SAMPLED: i64 = 10;
/// With fewer keys than this, a hash may match all of their original partitions by chance, although
/// partitions were added.
const KEYS_BEYOND_CHANCE: usize = 32;

/// The partition for a copy, or what becomes of its record instead. With no partition, any will do.
pub type Route = Result<Option<i32>, ItemOutcome>;

pub struct Target<'a> {
    dlq: &'a KafkaDlq,
    link: Arc<Link>,
    ranges: OffsetRanges,
    /// `None` if the user may not read the topic's settings.
    pub limits: Option<TopicLimits>,
    /// The keys of the topic's latest records, sampled when first needed.
    latest_keys: Option<BTreeSet<Placed>>,
}

impl<'a> Target<'a> {
    /// Returns `None` if there is no such topic.
    pub async fn read(dlq: &'a KafkaDlq, topic: &str) -> Result<Option<Self>, BrokerError> {
        let link = dlq.connection().link().await?;
        let Some(ranges) = OffsetRanges::read(&link, topic).await? else { return Ok(None) };
        let name = ranges.topic.clone();
        let limits = match link.client.ask(move |client| client.topic_config(&name)).await {
            Ok(config) => Some(TopicLimits::of(&config)),
            Err(Code::TopicAuthorizationFailed) => None,
            Err(code) if errors::is_missing(code) => return Ok(None),
            Err(code) => return Err(errors::of_topic(topic, "DescribeConfigs", code)),
        };
        Ok(Some(Self { dlq, link, ranges, limits, latest_keys: None }))
    }

    pub fn name(&self) -> &Name {
        &self.ranges.topic
    }

    fn partition_count(&self) -> i32 {
        self.ranges.offsets.len() as i32
    }

    fn is_compacted(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.is_compacted)
    }

    /// The error that names the ACL needed to read the topic's settings.
    pub fn missing_acl_error(&self) -> BrokerError {
        errors::of_topic(self.name(), "DescribeConfigs", Code::TopicAuthorizationFailed)
    }

    /// Whether the broker would refuse copies until they time out, and so leave them in doubt.
    pub fn lacks_replicas(&self) -> bool {
        let needed = self.limits.as_ref().map_or(1, |limits| limits.min_in_sync);
        let metadata = self.link.metadata();
        let mut partitions = metadata.topics.get(self.name()).into_iter().flatten();
        partitions.any(|replicas| replicas.in_sync.len() < needed.min(replicas.all.len()))
    }

    /// Returns one route for each of `candidates`, which must be [relative](Candidate::relative_to)
    /// to this topic.
    pub async fn route(&mut self, candidates: &[Candidate]) -> Result<Vec<Route>, BrokerError> {
        let partitioner = self.partitioner(candidates).await?;
        let topic = self.name();
        let count = self.partition_count();
        let skipped = |reason: String| Err(ItemOutcome::Skipped(reason.into()));
        let unknown_policy = skipped(format!(
            "it has a key, and its copy could overwrite a newer value if {topic} is compacted, which cannot be seen: {}",
            self.missing_acl_error()
        ));
        let keyless = skipped(format!(
            "it has no key, and {topic} is compacted, so it takes only records with a key"
        ));
        let route = |candidate: &Candidate| match partitioning::choose(
            candidate.key,
            candidate.partition,
            partitioner,
            count,
        ) {
            Some(partition) if partition >= count => skipped(publisher::NO_PARTITION.into()),
            _ if candidate.key.is_some() && self.limits.is_none() => unknown_policy.clone(),
            _ if candidate.key.is_none() && self.is_compacted() => keyless.clone(),
            partition => Ok(partition),
        };
        let mut routes: Vec<Route> = candidates.iter().map(route).collect();
        self.protect_newer_values(candidates, &mut routes).await?;
        Ok(routes)
    }

    async fn partitioner(
        &mut self,
        candidates: &[Candidate],
    ) -> Result<Option<Partitioner>, BrokerError> {
        let count = self.partition_count();
        let originals = candidates.iter().filter_map(|it| it.key.zip(it.partition)).collect();
        let has_new_keys = candidates.iter().any(|it| it.key.is_some() && it.partition.is_none());
        let unchanged = partitioning::explaining(&originals, count);
        let is_certain =
            !has_new_keys && (originals.is_empty() || originals.len() >= KEYS_BEYOND_CHANCE);
        if unchanged.is_some() && (is_certain || count == 1) {
            return Ok(unchanged);
        }
        let latest = match self.latest_keys.take() {
            Some(keys) => keys,
            None => self.sample_keys().await?,
        };
        Ok(partitioning::infer(self.latest_keys.insert(latest), &originals, count))
    }

    /// Samples the keys at the ends of some partitions. The set is empty if the user may only write
    /// to the topic.
    async fn sample_keys(&self) -> Result<BTreeSet<Placed>, BrokerError> {
        // Spread out, since the last partitions are the ones that were added.
        let step = (self.partition_count() - 1) / PARTITIONS_SAMPLED + 1;
        let tails = self.ranges.clone().within(|partition| match partition % step {
            0 => self.ranges.offsets[partition as usize].end - OFFSETS_SAMPLED..i64::MAX,
            _ => 0..0,
        });
        let mut keys = BTreeSet::new();
        let add = |record: &Record| {
            // librdkafka places an empty key at random.
            if let Some(key) = record.key.filter(|key| !key.is_empty()) {
                keys.insert((KeyHashes::of(key), record.partition));
            }
            ControlFlow::Continue(())
        };
        match RangeScan::new(self.dlq.connection(), &self.link, tails)?.each(add).await {
            Err(error) if !error.is_permanent() => Err(error),
            _ => Ok(keys),
        }
    }

    /// On a compacted topic, reads the new records, and replaces the route of each copy that would
    /// overwrite a newer value with an outcome.
    pub async fn protect_newer_values(
        &mut self,
        candidates: &[Candidate],
        routes: &mut [Route],
    ) -> Result<(), BrokerError> {
        let routed = candidates.iter().zip(&*routes);
        let copies: Vec<(&Candidate, i32)> =
            routed.filter_map(|(it, route)| Some((it, (*route.as_ref().ok()?)?))).collect();
        if !self.is_compacted() || copies.is_empty() {
            return Ok(());
        }
        let mut index = self.dlq.key_indexes.take(&self.ranges);
        self.key_reader().update(&mut index, &copies).await?;
        // That read may have been long, so catch up once more.
        let ranges = OffsetRanges::existing(&self.link, self.name()).await?;
        if (ranges.incarnation, ranges.offsets.len())
            != (self.ranges.incarnation, self.ranges.offsets.len())
        {
            return Err(BrokerError::transient(format!(
                "the partitions of {} have just changed",
                self.name()
            ))
            .with_remedy("try again"));
        }
        self.ranges = ranges;
        self.key_reader().update(&mut index, &copies).await?;
        let hidden = self.key_reader().hidden_keys().await?;

        let superseded = compaction::superseded(&copies.iter().map(|it| it.0).collect::<Vec<_>>());
        let mut reasons = HashMap::default();
        let topic = self.name();
        let undecided: Name =
            format!("an open transaction on {topic} hides a record of its key").into();
        for (candidate, route) in candidates.iter().zip(routes).filter(|(_, route)| route.is_ok()) {
            let conflict = index.conflict(candidate, &self.ranges.offsets);
            let in_job = superseded.contains(&candidate.id).then_some(Conflict::NewerDeadLetter);
            if let Some(conflict) = conflict.or(in_job) {
                let reason =
                    reasons.entry(conflict as u8).or_insert_with(|| explain(conflict, topic));
                *route = Err(ItemOutcome::Skipped(reason.clone()));
            } else if candidate.key.is_some_and(|key| hidden.contains(&key)) {
                *route = Err(ItemOutcome::Deferred(undecided.clone()));
            }
        }
        self.dlq.key_indexes.put(&self.ranges, index);
        Ok(())
    }

    /// Returns an error if a newer value arrived between the last read and a copy, which Kafka
    /// cannot prevent as it has no conditional write. `written` has each copy with its partition
    /// and offset.
    pub async fn check_written(
        &self,
        written: &[(&Candidate, (i32, i64))],
    ) -> Result<(), BrokerError> {
        if !self.is_compacted() {
            return Ok(());
        }
        match self.key_reader().overtaken(written).await? {
            None => Ok(()),
            Some((partition, offset)) => Err(BrokerError::config(format!("a new value reached the compacted topic {} at offset {offset} of partition {partition} just as a copy of the same key was written, and the copy now follows it", self.name())).with_remedy("send that record again, then resume")),
        }
    }

    fn key_reader(&self) -> KeyReader<'_> {
        KeyReader { connection: self.dlq.connection(), link: &self.link, ranges: &self.ranges }
    }
}

fn explain(conflict: Conflict, topic: &str) -> Name {
    let cause = match conflict {
        Conflict::NewerValue => "has a newer value of its key, which the copy would overwrite",
        Conflict::Deleted => {
            "no longer has its key, which was deleted and which the copy would bring back"
        }
        Conflict::NewerDeadLetter => {
            "keeps one value for each key, and this job has a newer dead letter of its key"
        }
    };
    format!("{topic} is compacted and {cause}").into()
}
