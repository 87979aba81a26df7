//! Findings on consumer groups: stuck on a partition, left by their members, or falling behind.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::partitions::listed;
use crate::model::conventions::dead_letters::holders::is_delay_name;
use crate::model::explain::plural::{agreeing, counted, naming};
use crate::model::stats::backlog::{Backlog, Reading};
use crate::model::stats::findings::{Finding, FindingKind, Severity};
use crate::model::{Name, TimeDelta, Timestamp};

/// How long a group may go without a commit on a topic that is not traced. Kafka Streams commits
/// every 30 s.
const ONE_WAY_WAIT: TimeDelta = TimeDelta::seconds(35);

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

#[derive(Debug)]
struct Trend {
    /// For each partition with work: the committed offset, and since when it has not moved.
    commits: HashMap<i32, (i64, Timestamp)>,
    backlog: Backlog,
    has_had_member: bool,
}

/// By group and topic.
#[derive(Debug, Default)]
pub struct GroupTrends(HashMap<(Name, Name), Trend>);

impl GroupTrends {
    pub fn findings(&mut self, groups: &[GroupLag]) -> Vec<Finding> {
        let mut before = std::mem::take(&mut self.0);
        let served = groups.iter().filter(|it| !it.members.is_empty());
        let served: HashSet<&Name> = served.map(|it| &it.topic).collect();
        let mut findings = Vec::new();
        for group in groups {
            let key = (group.group.clone(), group.topic.clone());
            let mut trend = before.remove(&key).unwrap_or_else(|| Trend {
                commits: HashMap::default(),
                backlog: Backlog::new(reading(group)),
                has_had_member: false,
            });
            trend.advance(group);
            let stuck = trend.stuck(group, served.contains(&group.topic));
            // The callers of a traced topic cannot wait for a batch.
            let awaits_batch =
                group.max_wait.is_none() && trend.backlog.awaits_next_batch(group.read_at);
            let may_wait = || awaits_batch || is_delay_name(&group.topic);
            let found = stuck.or_else(|| trend.growing(group)).filter(|_| !may_wait());
            findings.extend(found.map(|it| Finding { client: Some(group.group.clone()), ..it }));
            self.0.insert(key, trend);
        }
        findings
    }
}

fn reading(group: &GroupLag) -> Reading {
    let commits = group.partitions.iter().map(|it| it.committed.max(0).cast_unsigned());
    Reading {
        at: group.read_at,
        depth: group.lag().unwrap_or(0),
        taken: commits.fold(0, u64::saturating_add),
        has_consumer: !group.members.is_empty(),
    }
}

impl Trend {
    fn advance(&mut self, group: &GroupLag) {
        let with_work = group.partitions.iter().filter(|it| it.has_work);
        let commits = with_work.map(|it| {
            let unmoved = self.commits.get(&it.partition).filter(|(old, _)| *old == it.committed);
            (it.partition, unmoved.copied().unwrap_or((it.committed, group.read_at)))
        });
        self.commits = commits.collect();
        self.backlog.add(reading(group));
        self.has_had_member |= !group.members.is_empty();
    }

    fn stuck(&self, group: &GroupLag, is_served: bool) -> Option<Finding> {
        let latest_allowed = group.read_at - group.max_wait.unwrap_or(ONE_WAY_WAIT);
        let stuck = group.partitions.iter().filter_map(|it| {
            let (_, since) = *self.commits.get(&it.partition)?;
            (since <= latest_allowed).then_some((it, since))
        });
        let stuck = Vec::from_iter(stuck);
        let since = stuck.iter().map(|(_, since)| *since).max()?;
        let lag = stuck.iter().map(|(it, _)| it.lag).fold(0, u64::saturating_add);
        let numbers = listed(stuck.iter().map(|(it, _)| it.partition.to_string()).collect());
        let GroupLag { group: name, topic, members, read_at, .. } = group;
        let facts = format!(
            "has committed nothing for {} on {} of {topic}, where up to {}",
            (*read_at - since).to_words(),
            naming("partition", &numbers),
            agreeing(lag, "record waits", "records wait")
        );
        if !members.is_empty() {
            let members = counted(members.len(), "member");
            let message = format!("group {name} has {members}, but {facts}");
            let remedy = "the consumer is hung or slow, or retries one record without end: read its log, take a thread dump";
            return Some(Finding::warning(FindingKind::Stalled, topic, since, message, remedy));
        }
        let message = format!("group {name} has no member there, and {facts}");
        let remedy = "start the service that uses this group, or delete the group if none does";
        // Groups that nobody uses any more are listed for days.
        let may_be_unused = is_served && !self.has_had_member;
        let severity = if may_be_unused { Severity::Note } else { Severity::Warning };
        let warning = Finding::warning(FindingKind::NoConsumer, topic, since, message, remedy);
        Some(Finding { severity, ..warning })
    }

    fn growing(&self, group: &GroupLag) -> Option<Finding> {
        // A group that commits nothing is stuck, and is about to be reported as that.
        let growth = self.backlog.growth().filter(|growth| growth.taken > 0.0)?;
        let message = format!(
            "the lag of group {} on {} {}, while it committed {:.1} offsets a second",
            group.group,
            group.topic,
            growth.describe(group.lag()?, group.read_at),
            growth.taken
        );
        let remedy = "add members, up to one for each partition, or find what has slowed them";
        Some(Finding::warning(
            FindingKind::BacklogGrowing,
            &group.topic,
            growth.since,
            message,
            remedy,
        ))
    }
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
        let mut trends = GroupTrends::default();
        assert_eq!(trends.findings(&[group(0, 1, [(5, true), (7, true)])]), []);
        assert_eq!(trends.findings(&[group(9, 1, [(6, true), (7, true)])]), []);
        let found = trends.findings(&[group(11, 1, [(8, true), (7, true)])]);
        assert_eq!(found[0].kind, FindingKind::Stalled);
        assert!(found[0].message.contains("11 s on partition 1 of orders, where up to 3"));
        let found = trends.findings(&[group(12, 0, [(8, true), (7, true)])]);
        assert_eq!(
            (found[0].kind, found[0].severity),
            (FindingKind::NoConsumer, Severity::Warning)
        );
    }

    #[test]
    fn the_time_without_work_is_not_a_stall() {
        let mut trends = GroupTrends::default();
        for (second, has_work) in [(0, false), (60, false), (61, true), (70, true)] {
            assert_eq!(trends.findings(&[group(second, 1, [(5, has_work); 2])]), []);
        }
    }
}
