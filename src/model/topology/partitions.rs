//! Findings on a partitioned log: partitions that lack replicas, and stalled consumer groups.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Layout, Members};
use crate::model::explain::plural::{agreeing, counted, naming};
use crate::model::stats::findings::{Finding, FindingKind, Severity};
use crate::model::{Name, TimeDelta, Timestamp};

const PARTITIONS_NAMED: usize = 10;

/// One consumer group on one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupLag {
    pub group: Name,
    pub topic: Name,
    /// The client id and host of each member that has a partition of the topic.
    pub members: Vec<(Name, Name)>,
    /// The partitions on which the group has committed an offset.
    pub partitions: Vec<PartitionLag>,
    pub read_at: Timestamp,
    /// How long the group may go without a commit. `None` unless the topic is traced.
    pub max_wait: Option<TimeDelta>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionLag {
    pub partition: i32,
    pub committed: i64,
    /// An upper bound: transaction markers and aborted records take offsets too.
    pub lag: u64,
    /// A record that a consumer would be given lies past the committed offset.
    pub has_work: bool,
}

impl GroupLag {
    /// The total lag. Returns `None` until the group has committed an offset.
    pub fn lag(&self) -> Option<u64> {
        self.partitions.iter().map(|it| it.lag).reduce(u64::saturating_add)
    }
}

pub fn partition_name(topic: &str, partition: usize) -> Name {
    format!("{topic}-{partition}").into()
}

/// For each group, topic and partition with work: the committed offset, and since when it has not
/// moved.
#[derive(Debug, Default)]
pub struct StalledGroups(BTreeMap<(Name, Name, i32), (i64, Timestamp)>);

impl StalledGroups {
    pub fn findings(&mut self, groups: &[GroupLag]) -> Vec<Finding> {
        let before = std::mem::take(&mut self.0);
        let mut findings = Vec::new();
        for group in groups {
            let Some(max_wait) = group.max_wait else { continue };
            let mut stuck = Vec::new();
            for partition in group.partitions.iter().filter(|it| it.has_work) {
                let key = (group.group.clone(), group.topic.clone(), partition.partition);
                let unmoved = before.get(&key).filter(|(commit, _)| *commit == partition.committed);
                let since = unmoved.map_or(group.read_at, |(_, since)| *since);
                self.0.insert(key, (partition.committed, since));
                if group.read_at - since >= max_wait {
                    stuck.push((partition, since));
                }
            }
            let Some(latest) = stuck.iter().map(|(_, since)| *since).max() else { continue };
            let lag = stuck.iter().map(|(it, _)| it.lag).fold(0, u64::saturating_add);
            let facts = format!(
                "has committed nothing for {} on {} of {}, where up to {lag}",
                (group.read_at - latest).to_words(),
                naming(
                    "partition",
                    &listed(stuck.iter().map(|(it, _)| it.partition.to_string()).collect())
                ),
                group.topic,
                lag = agreeing(lag, "record waits", "records wait")
            );
            let is_served =
                groups.iter().any(|it| it.topic == group.topic && !it.members.is_empty());
            findings.push(stalled_group_finding(group, &facts, is_served));
        }
        findings
    }
}

fn stalled_group_finding(group: &GroupLag, facts: &str, is_served: bool) -> Finding {
    let name = &group.group;
    let finding = match group.members.len() {
        0 => Finding {
            // Groups that nobody uses any more are listed for days.
            severity: if is_served { Severity::Note } else { Severity::Warning },
            ..warning(
                FindingKind::NoConsumer,
                &group.topic,
                format!("group {name} has no member there, and {facts}"),
                "start the service that uses this group, or delete the group if none does",
            )
        },
        members => warning(
            FindingKind::Stalled,
            &group.topic,
            format!(
                "group {name} has {members}, but {facts}",
                members = counted(members, "member")
            ),
            "the consumer is hung, or retries one record without end: read its log, take a thread dump",
        ),
    };
    Finding { client: Some(name.clone()), ..finding }
}

/// Findings on offline and under-replicated partitions, one for each topic and kind.
pub fn replication(layout: &Layout) -> Vec<Finding> {
    let mut troubled = BTreeMap::<(&str, bool), Vec<(&str, &Members)>>::new();
    for (name, members) in &layout.streams {
        let (topic, partition) = name.rsplit_once('-').unwrap_or((name, ""));
        if members.leader.is_none() || !members.offline.is_empty() {
            troubled
                .entry((topic, members.leader.is_none()))
                .or_default()
                .push((partition, members));
        }
    }
    let findings = troubled.into_iter().map(|((topic, is_offline), partitions)| {
        let numbers = listed(partitions.iter().map(|(number, _)| (*number).to_owned()).collect());
        let nodes = partitions.iter().flat_map(|(_, members)| &members.offline);
        let nodes: std::collections::BTreeSet<String> = nodes.map(ToString::to_string).collect();
        let nodes = listed(nodes.into_iter().collect());
        if is_offline {
            warning(
                FindingKind::PartitionOffline,
                &topic.into(),
                format!("{numbers} of {topic} can be neither read nor written, for want of a leader; the replicas are on {nodes}", numbers = naming("partition", &numbers), nodes = naming("broker", &nodes)),
                "start those brokers",
            )
        } else {
            warning(
                FindingKind::UnderReplicated,
                &topic.into(),
                format!("replicas of {numbers} of {topic} are not in sync, on {nodes}", numbers = naming("partition", &numbers), nodes = naming("broker", &nodes)),
                "start those brokers, or if they run, look at their disks and network",
            )
        }
    });
    findings.collect()
}

fn warning(kind: FindingKind, topic: &Name, message: String, remedy: &'static str) -> Finding {
    Finding {
        kind,
        severity: Severity::Warning,
        address: topic.clone(),
        queue: topic.clone(),
        node: None,
        client: None,
        since: Timestamp::EPOCH,
        message,
        remedy: remedy.into(),
    }
}

fn listed(mut names: Vec<String>) -> String {
    if names.len() > PARTITIONS_NAMED {
        names[PARTITIONS_NAMED] = format!("and {} more", names.len() - PARTITIONS_NAMED);
        names.truncate(PARTITIONS_NAMED + 1);
    }
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    fn group(second: i64, members: usize, commits: [(i64, bool); 2]) -> GroupLag {
        let partitions = (0..).zip(commits);
        GroupLag {
            group: "billing".into(),
            topic: "orders".into(),
            members: vec![("client".into(), "host".into()); members],
            partitions: partitions
                .map(|(partition, (committed, has_work))| PartitionLag {
                    partition,
                    committed,
                    lag: 3,
                    has_work,
                })
                .collect(),
            read_at: at(second * 1_000),
            max_wait: Some(TimeDelta::seconds(10)),
        }
    }

    #[test]
    fn one_stuck_partition_is_found_while_another_moves() {
        let mut stalled_groups = StalledGroups::default();
        assert_eq!(stalled_groups.findings(&[group(0, 1, [(5, true), (7, true)])]), []);
        assert_eq!(stalled_groups.findings(&[group(9, 1, [(6, true), (7, true)])]), []);
        let found = stalled_groups.findings(&[group(11, 1, [(8, true), (7, true)])]);
        assert_eq!(found[0].kind, FindingKind::Stalled);
        assert!(found[0].message.contains("11 s on partition 1 of orders, where up to 3"));
        let found = stalled_groups.findings(&[group(12, 0, [(8, true), (7, true)])]);
        assert_eq!(
            (found[0].kind, found[0].severity),
            (FindingKind::NoConsumer, Severity::Warning)
        );
    }

    #[test]
    fn the_time_without_work_is_not_a_stall() {
        let mut stalled_groups = StalledGroups::default();
        for (second, has_work) in [(0, false), (60, false), (61, true), (70, true)] {
            assert_eq!(stalled_groups.findings(&[group(second, 1, [(5, has_work); 2])]), []);
        }
    }
}
