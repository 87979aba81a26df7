//! Reads topics for jobs, and carries jobs out: a replay or a move copies records, and a purge
//! deletes the start of each partition.

mod batch;
pub mod candidate;
mod compaction;
mod consumers;
mod copy;
pub mod headers;
mod key_reader;
mod limits;
mod monitor;
mod partitioning;
mod purge;
mod target;

use std::sync::Arc;

use async_trait::async_trait;

use self::candidate::Candidate;
use self::consumers::ConsumerCheck;
use self::key_reader::KeyIndexes;
use self::monitor::{Monitor, WrittenCopies};
use self::target::Target;
use super::connection::Connection;
use super::contents;
use super::range_scan::{OffsetRanges, RangeScan, total};
use super::stats::StatsReader;
use super::topic_discovery::TopicDiscovery;
use super::transport::Messages;
use crate::brokers::BrokerError;
use crate::brokers::repair::{
    Batch, DlqDiscovery, Journal, Limits, QueueMutator, QueueReader, ReplayMonitor, Scan,
    ScanVisitor, Transfer,
};
use crate::model::QueueSnapshot;
use crate::model::repair::{Action, ItemOutcome, QueueState, ScanEnd, TargetCheck};
use crate::model::stats::queue_snapshot::Counters;

#[derive(Clone)]
pub struct KafkaDlq {
    pub messages: Messages,
    stats: Arc<StatsReader>,
    discovery: Arc<TopicDiscovery>,
    key_indexes: Arc<KeyIndexes>,
    copies: Arc<WrittenCopies>,
    consumers: Arc<ConsumerCheck>,
}

impl KafkaDlq {
    pub fn new(
        messages: Messages,
        stats: Arc<StatsReader>,
        discovery: Arc<TopicDiscovery>,
    ) -> Self {
        Self {
            messages,
            stats,
            discovery,
            key_indexes: Arc::default(),
            copies: Arc::default(),
            consumers: Arc::default(),
        }
    }

    fn connection(&self) -> &Connection {
        &self.messages.connection
    }
}

fn impossible(action: Action) -> BrokerError {
    BrokerError::input(format!("Kafka cannot {action} single records"))
        .with_remedy("leave them, or purge the topic")
}

#[async_trait]
impl DlqDiscovery for KafkaDlq {
    async fn learn(&self, _: &QueueSnapshot, _: usize) -> Result<bool, BrokerError> {
        // Expire the indexes here, since no other method is called regularly.
        self.key_indexes.expire();
        let link = self.connection().link().await?;
        let Some(offset_snapshot) = self.stats.latest.borrow().clone() else { return Ok(false) };
        Ok(self.discovery.discover(&link, &offset_snapshot.watermarks).await)
    }
}

#[async_trait]
impl QueueReader for KafkaDlq {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError> {
        let link = self.connection().link().await?;
        let Some(ranges) = OffsetRanges::read(&link, name).await? else { return Ok(None) };
        let held_back = ranges.held_back();
        let OffsetRanges { topic, offsets, .. } = ranges;
        let offset_snapshot = self.stats.latest.borrow().clone();
        let groups =
            offset_snapshot.iter().flat_map(|offset_snapshot| offset_snapshot.groups.all());
        let groups = groups.filter(|group| group.topic == topic);
        let counters = Counters {
            added: total(offsets.iter().map(|held| held.end)),
            expired: total(offsets.iter().map(|held| held.start)),
            depth: total(offsets.iter().map(|held| held.end.saturating_sub(held.start)))
                .saturating_add(held_back),
            scheduled: held_back,
            consumers: groups.map(|group| group.members.len() as u64).sum(),
            ..Counters::default()
        };
        Ok(Some(QueueState {
            kind: self.stats.kind_of(&topic),
            address: topic.clone(),
            name: topic,
            counters,
            caveat: Some(
                "is a topic, so what is put on it reaches every consumer group there, not only one that failed",
            ),
            semantics: super::view::TOPIC,
            ..QueueState::default()
        }))
    }

    async fn scan(&self, scan: Scan<'_>, visit: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError> {
        let topic = scan.queue;
        let link = self.connection().link().await?;
        let ranges = OffsetRanges::existing(&link, topic).await?;
        let mut is_complete = ranges.held_back() == 0;
        let ranges = ranges.of_ids(scan.from, i64::MAX);
        let mut range_scan = RangeScan::new(self.connection(), &link, ranges)?;
        let (node, conventions) = (&self.messages.node, &self.messages.conventions.get());
        let read = range_scan.each(|record| {
            let summary = contents::summary(record, conventions);
            let flow = visit(summary, &contents::Scanned { record, node, conventions });
            is_complete |= flow.is_break();
            flow
        });
        read.await?;
        Ok(match is_complete {
            true => ScanEnd::Complete,
            false => {
                ScanEnd::Partial(format!("an open transaction hides the latest records of {topic}"))
            }
        })
    }
}

#[async_trait]
impl QueueMutator for KafkaDlq {
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, BrokerError> {
        let warning = match action {
            Action::Replay | Action::Move => format!("the records are copied, and stay in {}; a later replay or move skips them unless it is forced, but only if it runs on this agent or its cluster, with the same database", queue.name),
            Action::Purge if passed_over == 0 => "the records go for every consumer group, also those that have not read them; those that arrive after this preview stay".to_owned(),
            Action::Purge => return Err(BrokerError::input("Kafka deletes only from the start of a partition, which would take records that are not selected").with_remedy("purge with no selection, or with a limit")),
            Action::Delete | Action::Expire | Action::Restore => return Err(impossible(action)),
        };
        Ok(Limits { warnings: vec![warning], can_archive: true })
    }

    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        let topic = &transfer.target.name;
        let Some(mut target) = Target::read(self, topic).await? else {
            return Ok(TargetCheck::default());
        };
        let position = transfer.items.first().map_or(0, |item| item.position);
        let has_consumers = self.consumers.has_consumers(self, topic, position).await?;
        let mut check = TargetCheck { has_consumers, ..TargetCheck::default() };
        let limits = target.limits.clone().unwrap_or_default();
        if let Some(reason) = limits.expires_unread(topic).filter(|_| !has_consumers) {
            check.skipped = transfer.items.iter().map(|item| (item.id, reason.clone())).collect();
            return Ok(check);
        }

        let candidates = transfer.items.iter().filter_map(|item| Candidate::of_item(item));
        let candidates: Vec<_> = candidates.map(|it| it.relative_to(topic)).collect();
        let mut routed = Vec::new();
        for (candidate, route) in candidates.iter().zip(target.route(&candidates).await?) {
            match route {
                Ok(partition) => routed.push((candidate, partition)),
                Err(ItemOutcome::Skipped(reason)) => check.skipped.push((candidate.id, reason)),
                Err(_) => {}
            }
        }
        check.skipped.extend(limits.overflowing(topic, routed.iter().copied()));

        let largest = routed.iter().map(|(candidate, _)| candidate.size).max().unwrap_or(0);
        check.warnings = limits.warnings(topic, largest, has_consumers);
        if target.limits.is_none() {
            check.warnings.push(format!(
                "the limits of {topic} cannot be checked: {}",
                target.missing_acl_error()
            ));
        }
        if routed.iter().any(|(it, partition)| it.partition.is_some() && it.partition != *partition)
        {
            check.warnings.push(format!(
                "{topic} has more partitions than it had, so each copy goes to the partition that its key has now"
            ));
        }
        Ok(check)
    }

    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), BrokerError> {
        match batch.action {
            Action::Replay | Action::Move => copy::apply(self, batch, journal).await,
            Action::Purge => purge::apply(self, batch, journal).await,
            Action::Delete | Action::Expire | Action::Restore => Err(impossible(batch.action)),
        }
    }

    fn monitor(&self, source: &QueueState) -> Box<dyn ReplayMonitor> {
        Box::new(Monitor::new(self.clone(), source.name.clone()))
    }
}
