//! Findings on a partitioned log: partitions that lack a leader or replicas.

use std::collections::BTreeMap;

use super::{Layout, Members};
use crate::model::explain::plural::naming;
use crate::model::stats::findings::{Finding, FindingKind};
use crate::model::{Name, Timestamp};

const PARTITIONS_NAMED: usize = 10;

pub fn partition_name(topic: &str, partition: usize) -> Name {
    format!("{topic}-{partition}").into()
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
    Finding::warning(kind, topic, Timestamp::EPOCH, message, remedy)
}

pub(super) fn listed(mut names: Vec<String>) -> String {
    if names.len() > PARTITIONS_NAMED {
        names[PARTITIONS_NAMED] = format!("and {} more", names.len() - PARTITIONS_NAMED);
        names.truncate(PARTITIONS_NAMED + 1);
    }
    names.join(", ")
}
