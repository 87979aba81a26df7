//! Reads afresh which consumer groups are on some topics, and how far they have committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::KafkaDlq;
use crate::brokers::BrokerError;
use crate::brokers::kafka::errors;
use crate::brokers::kafka::native::{Group, Offsets};
use crate::lock;
use crate::model::Name;

/// The most groups that are read among those last seen on other topics, as each takes two calls.
const OTHER_GROUPS: usize = 50;
const CHECK_LIFE: Duration = Duration::from_secs(2);

/// The groups that have members, by name.
#[derive(Debug, Default)]
pub struct ActiveGroups(BTreeMap<Name, Group>);

impl ActiveGroups {
    /// Reads the active groups. The result includes every new group, and every group that was last
    /// seen on a topic for which `is_wanted` holds.
    pub async fn read(
        dlq: &KafkaDlq,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Self, BrokerError> {
        let offset_snapshot = dlq.stats.latest.borrow().clone();
        let mut was_elsewhere = BTreeMap::<Name, bool>::new();
        for lag in offset_snapshot.iter().flat_map(|offset_snapshot| offset_snapshot.groups.all()) {
            *was_elsewhere.entry(lag.group.clone()).or_insert(true) &= !is_wanted(&lag.topic);
        }
        let connection = dlq.messages.connection.clone();
        let link = dlq.connection().link().await?;
        let client = link.client.clone();
        let groups = client.ask(move |client| {
            let mut groups = BTreeMap::new();
            let mut others = 0;
            for &coordinator in link.metadata().brokers.keys() {
                for name in client.active_group_names(coordinator)? {
                    if was_elsewhere.get(&name) == Some(&true) {
                        others += 1;
                        if others > OTHER_GROUPS {
                            continue;
                        }
                    }
                    let Some(client) = connection.group_client(&link, &name) else { continue };
                    match client.group(&name, coordinator) {
                        Ok(group) => drop(groups.insert(name, group)),
                        // The group is not a consumer group, has just ended, or may not be
                        // described.
                        Err(Code::GroupIdNotFound | Code::GroupAuthorizationFailed) => {}
                        Err(code) => return Err(code),
                    }
                }
            }
            Ok(Self(groups))
        });
        groups.await.map_err(|code| errors::of_request("read the consumer groups", code))
    }

    /// The names of the groups that have members on `topic`.
    pub fn on(&self, topic: &str) -> BTreeSet<Name> {
        let includes = |places: &Offsets| places.keys().any(|(name, _)| **name == *topic);
        let is_on = |group: &Group| {
            let mut assignments = group.members.iter().map(|(_, _, assigned)| assigned);
            let is_rebalancing =
                !group.members.is_empty() && assignments.clone().any(Offsets::is_empty);
            assignments.any(includes) || (is_rebalancing && includes(&group.commits))
        };
        self.0.iter().filter(|(_, group)| is_on(group)).map(|(name, _)| name.clone()).collect()
    }

    /// Whether `group` has members, and has committed past this offset.
    pub fn has_passed(&self, group: &str, topic: &Name, (partition, offset): (i32, i64)) -> bool {
        let commit = self.0.get(group).and_then(|it| it.commits.get(&(topic.clone(), partition)));
        commit.is_some_and(|commit| commit.is_ok_and(|next| next > offset))
    }
}

/// Caches whether a topic has consumers, so that a slow job does not read the groups for each small
/// batch.
#[derive(Default)]
pub struct ConsumerCheck(Mutex<HashMap<Name, LastCheck>>);

struct LastCheck {
    at: Instant,
    position: i64,
    has_consumers: bool,
}

impl ConsumerCheck {
    /// Whether `topic` has consumers. `position` is that of the first item to be sent. It tells a
    /// job's next batch, which may use the cache, from a new job, which may not.
    pub async fn has_consumers(
        &self,
        dlq: &KafkaDlq,
        topic: &Name,
        position: i64,
    ) -> Result<bool, BrokerError> {
        {
            let mut checks = lock(&self.0);
            checks.retain(|_, check| check.at.elapsed() < CHECK_LIFE);
            if let Some(check) = checks.get_mut(topic).filter(|check| check.position < position) {
                check.position = position;
                return Ok(check.has_consumers);
            }
        }
        let has_consumers =
            !ActiveGroups::read(dlq, |it| *it == **topic).await?.on(topic).is_empty();
        lock(&self.0)
            .insert(topic.clone(), LastCheck { at: Instant::now(), position, has_consumers });
        Ok(has_consumers)
    }
}
