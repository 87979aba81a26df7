//! The consumer groups of a cluster: their members, and how far behind they are.

use std::collections::BTreeMap;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::Client;
use super::consumer::LastRecords;
use super::native::Group;
use super::scout::Watermarks;
use crate::model::route::RouteRules;
use crate::model::streams::{GroupLag, PartitionLag};
use crate::model::{Micros, Name};

const MAX_GROUPS: usize = 5_000;
const TRACED_PERIOD: Micros = Micros::seconds(2);
const OTHER_PERIOD: Micros = Micros::seconds(15);
/// Consumers commit every five seconds by default.
const SHORTEST_PATIENCE: Micros = Micros::seconds(10);
const DEFAULT_PATIENCE: Micros = Micros::seconds(30);

#[derive(Clone, Debug, Default)]
pub struct Groups {
    listed_at: Micros,
    /// With when each was last read.
    known: BTreeMap<Name, (Micros, Vec<GroupLag>)>,
}

impl Groups {
    pub fn all(&self) -> impl Iterator<Item = &GroupLag> {
        self.known.values().flat_map(|(_, lags)| lags)
    }

    /// Reads up to `most` of the groups that are due. It blocks.
    pub fn read_due(
        &mut self,
        client: &Client,
        traced: &LastRecords,
        most: usize,
        now: Micros,
    ) -> Vec<(Name, Group)> {
        if now - self.listed_at >= TRACED_PERIOD
            && let Ok(names) = client.group_names()
        {
            let mut before = std::mem::take(&mut self.known);
            let listed = names.into_iter().take(MAX_GROUPS);
            self.known = listed
                .map(|name| (name.clone(), before.remove(&name).unwrap_or_default()))
                .collect();
            self.listed_at = now;
        }
        let due_at = |(read_at, lags): &(Micros, Vec<GroupLag>)| {
            // One that is just forming has no topic yet.
            let may_be_traced =
                lags.is_empty() || lags.iter().any(|lag| traced.contains_key(&lag.topic));
            *read_at + if may_be_traced { TRACED_PERIOD } else { OTHER_PERIOD }
        };
        let mut due: Vec<_> =
            self.known.iter().map(|(name, known)| (due_at(known), name.clone())).collect();
        due.sort();
        let mut read = Vec::new();
        for (_, name) in due.into_iter().take_while(|(due_at, _)| *due_at <= now).take(most) {
            self.known.entry(name.clone()).or_default().0 = now;
            match client.group(&name) {
                Ok(group) => read.push((name, group)),
                // Others may have the same coordinator, and each would take as long.
                Err(Code::OperationTimedOut) => break,
                Err(_) => {}
            }
        }
        read
    }

    /// `watermarks` were read after the groups, at `now`.
    pub fn update(
        &mut self,
        read: Vec<(Name, Group)>,
        watermarks: &Watermarks,
        traced: &LastRecords,
        rules: &RouteRules,
        now: Micros,
    ) {
        for (name, group) in read {
            let mut lags = lags(&group, watermarks, traced);
            for (topic, lag) in &mut lags {
                let deadline = rules.rule_for(topic).and_then(|rule| rule.deadline);
                let patience = deadline.unwrap_or(DEFAULT_PATIENCE).max(SHORTEST_PATIENCE);
                (lag.group, lag.topic, lag.read_at) = (name.clone(), topic.clone(), now);
                lag.patience = traced.contains_key(topic).then_some(patience);
            }
            self.known.insert(name, (now, lags.into_values().collect()));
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
        let last_record = traced.get(topic).and_then(|lanes| *lanes.get(index)?);
        // One offset may be just the marker that ends a transaction.
        let has_work = last_record.map_or(lag > 1, |offset| lag > 0 && offset >= first);
        let partition = PartitionLag { partition: *partition, committed, lag, has_work };
        lags.entry(topic.clone()).or_default().partitions.push(partition);
    }
    lags
}
