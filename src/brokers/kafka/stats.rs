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
use super::native::{Place, Question};
use super::range_scan::total;
use super::topic_discovery::{Scout, Watermarks};
use crate::brokers::health::HealthSlot;
use crate::brokers::{Consumer, Fault, Standing, Streams, Topology};
use crate::clock;
use crate::config::{BrokerConfig, Live};
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::{AddressReading, Counters, QueueKind, QueueReading};
use crate::model::topology::{GroupLag, Layout, LayoutSource, Members, partition_name};
use crate::model::{Interval, Name, Survey};

/// In a larger cluster only the traced topics are laid out.
const MAX_LAID_OUT: usize = 5_000;
/// A reading of more partitions than this is used again for a while.
const FEW_PARTITIONS: usize = 500;

/// One reading of all topics and groups.
#[derive(Debug)]
pub struct Census {
    /// Up to each partition's oldest open transaction.
    pub watermarks: Watermarks,
    pub groups: Groups,
    read: Interval,
    link: u64,
}

pub struct Surveyor {
    pub health: HealthSlot,
    pub latest: watch::Sender<Option<Arc<Census>>>,
    connection: Arc<Connection>,
    scout: Arc<Scout>,
    traced: watch::Receiver<Arc<LastRecords>>,
    rules: Live<RouteRules>,
    /// Each group takes two calls.
    groups_per_round: usize,
    /// Held while a census is taken, and says until when it is fresh.
    turn: tokio::sync::Mutex<Instant>,
}

impl Surveyor {
    pub fn new(
        connection: Arc<Connection>,
        scout: Arc<Scout>,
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
            scout,
            traced,
            rules: config.routes.clone(),
            groups_per_round: (calls as usize / 2).max(1),
            turn: Instant::now().into(),
        }
    }

    pub async fn census(&self, link: &Arc<Link>) -> Result<Arc<Census>, Fault> {
        let mut fresh_until = self.turn.lock().await;
        let latest = self.latest.borrow().clone().filter(|latest| latest.link == link.number);
        if let Some(latest) = latest.clone().filter(|_| Instant::now() < *fresh_until) {
            return Ok(latest);
        }
        let (atlas, traced, most) =
            (link.atlas(), self.traced.borrow().clone(), self.groups_per_round);
        let (rules, partitions, number) = (self.rules.get(), atlas.partition_count(), link.number);
        let mut groups = latest.map(|latest| latest.groups.clone()).unwrap_or_default();
        let (connection, shared_link) = (self.connection.clone(), link.clone());
        let census = link.client.ask(move |client| {
            let read = groups.read_due((&connection, &shared_link), &traced, most, clock::now());
            let (asked_at, watermarks) = (clock::now(), watermarks(client, atlas.topics.iter())?);
            groups.update(read, &watermarks, &traced, &rules, asked_at);
            Ok(Arc::new(Census {
                watermarks,
                groups,
                read: Interval::new(asked_at, clock::now()),
                link: number,
            }))
        });
        let census =
            census.await.map_err(|code| errors::of_request("read the topics' offsets", code));
        let census = self.health.record(census)?;
        *fresh_until =
            Instant::now() + PAUSE_PER_PARTITION * partitions.saturating_sub(FEW_PARTITIONS) as u32;
        self.latest.send_replace(Some(census.clone()));
        Ok(census)
    }

    pub fn kind_of(&self, topic: &str) -> QueueKind {
        if self.scout.is_dead_letter_topic(topic) {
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
    ) -> QueueReading {
        let (kind, known) = (self.kind_of(topic), || partitions.iter().flatten());
        let (added, held) = (
            total(known().map(|it| it.end)),
            total(known().map(|it| it.end.saturating_sub(it.start))),
        );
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
        QueueReading {
            name: topic.clone(),
            incarnation,
            kind,
            hides_progress: lag.is_none(),
            counters,
            ..QueueReading::default()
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
    let places: Vec<Place> = led.collect();
    let (low, stable) =
        (client.offsets(&places, Question::Low)?, client.offsets(&places, Question::Stable)?);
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
impl Topology for Surveyor {
    async fn identify(&self) -> Option<Name> {
        Some(self.connection.link().await.ok()?.cluster_id.clone())
    }

    async fn survey(&self) -> Result<Standing, Fault> {
        let census = self.census(&self.connection.link().await?).await?;
        let (mut by_topic, mut consumers) = (BTreeMap::<&Name, Vec<&GroupLag>>::new(), Vec::new());
        for group in census.groups.all() {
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
        let addresses = census.watermarks.iter().map(|(topic, partitions)| {
            let groups = by_topic.remove(topic).unwrap_or_default();
            (
                topic.clone(),
                AddressReading { queues: vec![self.reading(topic, partitions, &groups)] },
            )
        });
        let survey = Survey {
            connection: census.link,
            asked_at: census.read.from,
            answered_at: census.read.through,
            lacks_deaths: true,
            has_upper_bounds: true,
            is_exhaustive: true,
            has_all_temporary: true,
            addresses: addresses.collect(),
            ..Survey::default()
        };
        Ok(Standing::Active { survey, consumers: consumers.into(), unlisted_peers: Vec::new() })
    }
}

#[async_trait]
impl Streams for Surveyor {
    async fn layout(&self) -> Result<Layout, Fault> {
        let (atlas, traced) = (self.connection.link().await?.atlas(), self.traced.borrow().clone());
        let is_small = atlas.partition_count() <= MAX_LAID_OUT;
        let is_shown = |topic: &Name| is_small || traced.contains_key(topic);
        let streams = atlas.topics.iter().filter(|(topic, _)| is_shown(topic)).flat_map(
            |(topic, partitions)| {
                partitions
                    .iter()
                    .enumerate()
                    .map(|(number, replicas)| (partition_name(topic, number), members(replicas)))
            },
        );
        let census = self.latest.borrow().clone();
        let groups = census.iter().flat_map(|census| census.groups.all());
        Ok(Layout {
            nodes: atlas
                .brokers
                .iter()
                .map(|(id, address)| (node_name(id), Some(address.to_string().into())))
                .collect(),
            streams: streams.collect(),
            clients: Vec::new(),
            groups: groups.filter(|group| is_shown(&group.topic)).cloned().collect(),
            source: LayoutSource::Kafka,
            policy: None,
        })
    }
}

fn node_name(id: &i32) -> Name {
    id.to_string().into()
}

fn members(Replicas { leader, all, in_sync }: &Replicas) -> Members {
    // The last replica to stop is still listed as in sync.
    let is_in_sync = |id: &&i32| leader.is_some() && in_sync.contains(id);
    let followers = || all.iter().filter(|id| Some(**id) != *leader);
    Members {
        leader: leader.as_ref().map(node_name),
        replicas: followers().filter(is_in_sync).map(node_name).collect(),
        offline: followers().filter(|id| !is_in_sync(id)).map(node_name).collect(),
    }
}
