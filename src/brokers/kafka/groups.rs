//! The consumer groups of a cluster: their members, and how far behind they are.

use std::collections::BTreeMap;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::capture::LastRecords;
use super::connection::{Connection, Link};
use super::native::Group;
use super::topic_discovery::Watermarks;
use crate::model::route::RouteRules;
use crate::model::topology::{GroupLag, PartitionLag};
use crate::model::{Name, TimeDelta, Timestamp};

const MAX_GROUPS: usize = 5_000;
const TRACED_PERIOD: TimeDelta = TimeDelta::seconds(2);
const PAUSE_PER_BROKER: TimeDelta = TimeDelta::millis(200);
const OTHER_PERIOD: TimeDelta = TimeDelta::seconds(15);
/// The least time that a group is given to commit. Consumers commit every five seconds by default.
const SHORTEST_TIMEOUT: TimeDelta = TimeDelta::seconds(10);
const DEFAULT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);

#[derive(Clone, Debug, Default)]
struct Known {
    coordinator: i32,
    read_at: Timestamp,
    lags: Vec<GroupLag>,
}

#[derive(Clone, Debug, Default)]
pub struct Groups {
    listed_at: Timestamp,
    known: BTreeMap<Name, Known>,
}

impl Groups {
    pub fn all(&self) -> impl Iterator<Item = &GroupLag> {
        self.known.values().flat_map(|known| &known.lags)
    }

    fn list(&mut self, link: &Link, now: Timestamp) {
        let metadata = link.metadata();
        if now - self.listed_at
            < TRACED_PERIOD.max(PAUSE_PER_BROKER * metadata.brokers.len() as i64)
        {
            return;
        }
        let before = std::mem::take(&mut self.known);
        for &coordinator in metadata.brokers.keys() {
            let names = link.client.group_names(coordinator).unwrap_or_else(|_| {
                let own = before.iter().filter(|(_, known)| known.coordinator == coordinator);
                own.map(|(name, _)| name.clone()).collect()
            });
            for name in names.into_iter().take(MAX_GROUPS - self.known.len()) {
                let known = before.get(&name).cloned().unwrap_or_default();
                self.known.insert(name, Known { coordinator, ..known });
            }
        }
        self.listed_at = now;
    }

    /// Reads up to `most` of the groups that are due. This call blocks.
    pub fn read_due(
        &mut self,
        (connection, link): (&Connection, &Link),
        traced: &LastRecords,
        most: usize,
        now: Timestamp,
    ) -> Vec<(Name, Group)> {
        self.list(link, now);
        let due_at = |Known { read_at, lags, .. }: &Known| {
            // A group that is just forming has no topic yet.
            let may_be_traced =
                lags.is_empty() || lags.iter().any(|lag| traced.contains_key(&lag.topic));
            *read_at + if may_be_traced { TRACED_PERIOD } else { OTHER_PERIOD }
        };
        let mut due: Vec<_> =
            self.known.iter_mut().filter(|(_, known)| due_at(known) <= now).collect();
        due.sort_by_cached_key(|(_, known)| due_at(known));
        let mut read = Vec::new();
        for (name, known) in due.into_iter().take(most) {
            known.read_at = now;
            let Some(client) = connection.group_client(link, name) else { continue };
            match client.group(name, known.coordinator) {
                Ok(group) => read.push((name.clone(), group)),
                // Other groups may have the same coordinator, and each would time out too.
                Err(Code::OperationTimedOut) => break,
                Err(_) => {}
            }
        }
        read
    }

    /// Computes the lag of the groups in `read`. `watermarks` were read after the groups, at `now`.
    pub fn update(
        &mut self,
        read: Vec<(Name, Group)>,
        watermarks: &Watermarks,
        traced: &LastRecords,
        rules: &RouteRules,
        now: Timestamp,
    ) {
        for (name, group) in read {
            let mut lags = lags(&group, watermarks, traced);
            for (topic, lag) in &mut lags {
                let deadline = rules.rule_for(topic).and_then(|rule| rule.deadline);
                let max_wait = deadline.unwrap_or(DEFAULT_TIMEOUT).max(SHORTEST_TIMEOUT);
                lag.group = name.clone();
                lag.topic = topic.clone();
                lag.read_at = now;
                lag.max_wait = traced.contains_key(topic).then_some(max_wait);
            }
            let known = self.known.entry(name).or_default();
            known.read_at = now;
            known.lags = lags.into_values().collect();
        }
    }
}

fn lags(group: &Group, watermarks: &Watermarks, traced: &LastRecords) -> BTreeMap<Name, GroupLag> {
    let mut lags = BTreeMap::<Name, GroupLag>::new();
    for (client_id, host, assigned) in &group.members {
        let mut topics: Vec<&Name> = assigned.keys().map(|(topic, _)| topic).collect();
        topics.dedup();
        for topic in topics {
            let member = (client_id.clone(), host.trim_start_matches('/').into());
            lags.entry(topic.clone()).or_default().members.push(member);
        }
    }
    for ((topic, partition), committed) in &group.commits {
        let index = *partition as usize;
        let held = watermarks.get(topic).and_then(|partitions| partitions.get(index)?.clone());
        let (Some(held), Ok(committed @ 0..)) = (held, *committed) else { continue };
        let first = committed.max(held.start);
        let lag = held.end.saturating_sub(first).max(0).cast_unsigned();
        let last_record = traced.get(topic).and_then(|last_records| *last_records.get(index)?);
        // One offset may be just the marker that ends a transaction.
        let has_work = last_record.map_or(lag > 1, |offset| lag > 0 && offset >= first);
        let partition = PartitionLag { partition: *partition, committed, lag, has_work };
        lags.entry(topic.clone()).or_default().partitions.push(partition);
    }
    lags
}
