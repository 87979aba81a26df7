//! The cluster's topics as counters, and their partitions as a layout.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::watch;

use super::capture::LastRecords;
use super::client::Client;
use super::connection::{Connection, Link, PAUSE_PER_PARTITION, Replicas};
use super::errors;
use super::groups::Groups;
use super::native::{TopicPartition, Watermark};
use super::range_scan::total;
use super::topic_discovery::{TopicDiscovery, Watermarks};
use crate::brokers::health::HealthSlot;
use crate::brokers::{BrokerError, Consumer, NodeStatus, StatsSource, Topology};
use crate::config::{BrokerConfig, Live};
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::{
    AddressStats, CounterSemantics, Counters, QueueKind, QueueStats,
};
use crate::model::topology::{GroupLag, Layout, LayoutKind, LayoutSource, Members, partition_name};
use crate::model::{Interval, Name, QueueSnapshot, TimeDelta, Timestamp};
use crate::{clock, lock};

/// A new topic or a change of leader also fails a request, but not for this long.
const SILENCE: TimeDelta = TimeDelta::seconds(3);
/// In a cluster with more partitions than this, only the traced topics are laid out.
const MAX_LAID_OUT: usize = 5_000;
/// A snapshot of more partitions than this is reused for a while.
const FEW_PARTITIONS: usize = 500;

/// A snapshot of the offsets of all topics and groups.
#[derive(Debug)]
pub struct OffsetSnapshot {
    /// Each partition's offsets, up to its oldest open transaction.
    pub watermarks: Watermarks,
    pub groups: Groups,
    read: Interval,
    link: u64,
}

pub struct StatsReader {
    pub health: HealthSlot,
    pub latest: watch::Sender<Option<Arc<OffsetSnapshot>>>,
    connection: Arc<Connection>,
    discovery: Arc<TopicDiscovery>,
    traced: watch::Receiver<Arc<LastRecords>>,
    rules: Live<RouteRules>,
    /// How many groups a snapshot reads. Each group takes two calls.
    groups_per_round: usize,
    /// Locked while a snapshot is taken. Holds the time until which the latest snapshot is fresh.
    turn: tokio::sync::Mutex<Instant>,
    /// Since when each broker has answered for none of its partitions.
    silent_since: std::sync::Mutex<BTreeMap<i32, Timestamp>>,
}

impl StatsReader {
    pub fn new(
        connection: Arc<Connection>,
        discovery: Arc<TopicDiscovery>,
        traced: watch::Receiver<Arc<LastRecords>>,
        config: &BrokerConfig,
        health: HealthSlot,
    ) -> Self {
        let calls =
            f64::from(config.management_rate.get()) * config.sample_interval.as_seconds_f64();
        Self {
            health,
            latest: watch::Sender::default(),
            connection,
            discovery,
            traced,
            rules: config.routes.clone(),
            groups_per_round: (calls as usize / 2).max(1),
            turn: Instant::now().into(),
            silent_since: Default::default(),
        }
    }

    pub async fn offset_snapshot(
        &self,
        link: &Arc<Link>,
    ) -> Result<Arc<OffsetSnapshot>, BrokerError> {
        let mut fresh_until = self.turn.lock().await;
        let latest = self.latest.borrow().clone().filter(|latest| latest.link == link.number);
        if let Some(latest) = latest.clone().filter(|_| Instant::now() < *fresh_until) {
            return Ok(latest);
        }

        let metadata = link.metadata();
        let traced = self.traced.borrow().clone();
        let most = self.groups_per_round;
        let rules = self.rules.get();
        let partitions = metadata.partition_count();
        let number = link.number;
        let mut groups = latest.map(|latest| latest.groups.clone()).unwrap_or_default();
        let connection = self.connection.clone();
        let shared_link = link.clone();
        let offset_snapshot = link.client.ask(move |client| {
            let read = groups.read_due((&connection, &shared_link), &traced, most, clock::now());
            let asked_at = clock::now();
            let watermarks = watermarks(client, metadata.topics.iter())?;
            groups.update(read, &watermarks, &traced, &rules, asked_at);
            Ok(Arc::new(OffsetSnapshot {
                watermarks,
                groups,
                read: Interval::new(asked_at, clock::now()),
                link: number,
            }))
        });
        let offset_snapshot = offset_snapshot
            .await
            .map_err(|code| errors::of_request("read the topics' offsets", code));
        let offset_snapshot = self.health.record(offset_snapshot)?;

        *fresh_until =
            Instant::now() + PAUSE_PER_PARTITION * partitions.saturating_sub(FEW_PARTITIONS) as u32;
        self.latest.send_replace(Some(offset_snapshot.clone()));
        Ok(offset_snapshot)
    }

    /// The brokers that have answered for none of their partitions for a while. A cluster that has
    /// lost its controllers' quorum elects no new leaders, and goes on listing a dead broker.
    fn unreachable<'a>(
        &self,
        topics: impl IntoIterator<Item = (&'a Name, &'a Vec<Replicas>)>,
    ) -> Vec<i32> {
        let Some(latest) = self.latest.borrow().clone() else { return Vec::new() };
        let mut has_answered = BTreeMap::<i32, bool>::new();
        for (topic, partitions) in topics {
            let offsets = latest.watermarks.get(topic).into_iter().flatten();
            for (leader, offsets) in partitions.iter().map(|it| it.leader).zip(offsets) {
                if let Some(leader) = leader {
                    *has_answered.entry(leader).or_default() |= offsets.is_some();
                }
            }
        }
        let read_at = latest.read.through;
        let mut silent_since = lock(&self.silent_since);
        silent_since.retain(|id, _| has_answered.get(id) == Some(&false));
        let silent = has_answered.into_iter().filter(|(_, has_answered)| !has_answered);
        let is_lasting =
            |id: &i32| read_at - *silent_since.entry(*id).or_insert(read_at) >= SILENCE;
        silent.map(|(id, _)| id).filter(is_lasting).collect()
    }

    pub fn kind_of(&self, topic: &str) -> QueueKind {
        if self.discovery.is_dead_letter_topic(topic) {
            QueueKind::DeadLetter
        } else {
            QueueKind::Topic
        }
    }

    fn reading(
        &self,
        topic: &Name,
        partitions: &[Option<std::ops::Range<i64>>],
        groups: &[&GroupLag],
    ) -> QueueStats {
        let kind = self.kind_of(topic);
        let known = || partitions.iter().flatten();
        let added = total(known().map(|it| it.end));
        let held = total(known().map(|it| it.end.saturating_sub(it.start)));
        let lag = groups.iter().filter_map(|group| group.lag()).max();
        let commits =
            groups.iter().map(|group| total(group.partitions.iter().map(|it| it.committed)));
        let counters = Counters {
            added,
            acknowledged: commits.filter(|commits| *commits > 0).min().unwrap_or(0),
            depth: lag.filter(|_| kind == QueueKind::Topic).unwrap_or(held),
            consumers: groups.iter().map(|group| group.members.len() as u64).sum(),
            ..Counters::default()
        };
        // Sums compare only while they are over the same partitions and groups.
        let incarnation = (known().count() as u64) << 32 | groups.len() as u64;
        QueueStats {
            name: topic.clone(),
            incarnation,
            kind,
            hides_progress: lag.is_none(),
            counters,
            ..QueueStats::default()
        }
    }
}

pub fn watermarks<'a>(
    client: &Client,
    topics: impl Iterator<Item = (&'a Name, &'a Vec<Replicas>)> + Clone,
) -> Result<Watermarks, Code> {
    let led = topics.clone().flat_map(|(topic, partitions)| {
        let led = (0..).zip(partitions).filter(|(_, replicas)| replicas.leader.is_some());
        led.map(|(partition, _)| (topic.clone(), partition))
    });
    let places: Vec<TopicPartition> = led.collect();
    let low = client.offsets(&places, Watermark::Low)?;
    let stable = client.offsets(&places, Watermark::Stable)?;
    let topics = topics.map(|(topic, partitions)| {
        let held = |partition| {
            let place = (topic.clone(), partition as i32);
            Some(low.get(&place)?.ok()?..stable.get(&place)?.ok()?)
        };
        (topic.clone(), (0..partitions.len()).map(held).collect())
    });
    Ok(topics.collect())
}

#[async_trait]
impl StatsSource for StatsReader {
    async fn identify(&self) -> Option<Name> {
        Some(self.connection.link().await.ok()?.cluster_id.clone())
    }

    async fn snapshot(&self) -> Result<NodeStatus, BrokerError> {
        let offset_snapshot = self.offset_snapshot(&self.connection.link().await?).await?;
        let mut by_topic = BTreeMap::<&Name, Vec<&GroupLag>>::new();
        let mut consumers = Vec::new();
        for group in offset_snapshot.groups.all() {
            by_topic.entry(&group.topic).or_default().push(group);
            consumers.extend(group.members.iter().map(|(client_id, host)| Consumer {
                queue: group.topic.clone(),
                user: Some(group.group.to_string()),
                remote_address: host.to_string(),
                protocol: "KAFKA".to_owned(),
                client_id: Some(client_id.to_string()),
                holds: None,
            }));
        }

        let addresses = offset_snapshot.watermarks.iter().map(|(topic, partitions)| {
            let groups = by_topic.remove(topic).unwrap_or_default();
            (topic.clone(), AddressStats { queues: vec![self.reading(topic, partitions, &groups)] })
        });
        let snapshot = QueueSnapshot {
            connection: offset_snapshot.link,
            asked_at: offset_snapshot.read.from,
            answered_at: offset_snapshot.read.through,
            semantics: CounterSemantics {
                counts_removals: false,
                are_totals_shared: true,
                is_exact: false,
            },

            is_exhaustive: true,
            has_all_temporary: true,
            addresses: addresses.collect(),
            ..QueueSnapshot::default()
        };
        Ok(NodeStatus::Active { snapshot, consumers: consumers.into(), unlisted_peers: Vec::new() })
    }
}

#[async_trait]
impl Topology for StatsReader {
    async fn layout(&self) -> Result<Layout, BrokerError> {
        let metadata = self.connection.link().await?.metadata();
        let traced = self.traced.borrow().clone();
        let unreachable = self.unreachable(&metadata.topics);
        let is_small = metadata.partition_count() <= MAX_LAID_OUT;
        let is_shown = |topic: &Name| is_small || traced.contains_key(topic);
        let members = |replicas| members(replicas, &unreachable);
        let streams = metadata.topics.iter().filter(|(topic, _)| is_shown(topic)).flat_map(
            |(topic, partitions)| {
                partitions
                    .iter()
                    .enumerate()
                    .map(|(number, replicas)| (partition_name(topic, number), members(replicas)))
            },
        );
        let offset_snapshot = self.latest.borrow().clone();
        let groups =
            offset_snapshot.iter().flat_map(|offset_snapshot| offset_snapshot.groups.all());
        Ok(Layout {
            nodes: metadata
                .brokers
                .iter()
                .filter(|(id, _)| !unreachable.contains(id))
                .map(|(id, address)| (node_name(id), Some(address.to_string().into())))
                .collect(),
            streams: streams.collect(),
            clients: Vec::new(),
            groups: groups.filter(|group| is_shown(&group.topic)).cloned().collect(),
            kind: LayoutKind::Partitions,
            source: LayoutSource::Kafka,
            policy: None,
        })
    }
}

fn node_name(id: &i32) -> Name {
    id.to_string().into()
}

fn members(Replicas { leader, all, in_sync }: &Replicas, unreachable: &[i32]) -> Members {
    let leader = &leader.filter(|id| !unreachable.contains(id));
    // The last replica to stop is still listed as in sync.
    let is_in_sync =
        |id: &&i32| leader.is_some() && in_sync.contains(id) && !unreachable.contains(id);
    let followers = || all.iter().filter(|id| Some(**id) != *leader);
    Members {
        leader: leader.as_ref().map(node_name),
        replicas: followers().filter(is_in_sync).map(node_name).collect(),
        offline: followers().filter(|id| !is_in_sync(id)).map(node_name).collect(),
    }
}
