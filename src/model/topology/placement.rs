//! Checks each layout against the placement policy, and reports changes from the previous layout.

use std::collections::BTreeMap;

use super::groups::GroupTrends;
use super::partitions;
use super::{Client, Layout, Members, Policy, Role};
use crate::model::explain::plural::counted;
use crate::model::stats::findings::{Finding, FindingKind, Severity};
use crate::model::topology::LayoutKind;
use crate::model::{Name, TimeDelta, Timestamp};

/// Clients take a while to follow a new leader, and the broker's list of them takes a while too.
const SETTLING_TIME: TimeDelta = TimeDelta::seconds(15);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub at: Timestamp,
    pub stream: Name,
    pub what: String,
}

type FindingKey = (String, Name, Option<Name>, Option<Name>);

#[derive(Debug, Default)]
pub struct PlacementChecker {
    /// Each stream as it last was with a leader, and when that leader replaced another.
    streams: Option<BTreeMap<Name, (Members, Timestamp)>>,
    since: BTreeMap<FindingKey, Timestamp>,
    group_trends: GroupTrends,
}

impl PlacementChecker {
    /// What has changed since the last layout. The first layout yields no changes.
    pub fn changes(&mut self, layout: &Layout, now: Timestamp) -> Vec<Change> {
        let is_first = self.streams.is_none();
        let mut changes = Vec::new();
        let known = self.streams.get_or_insert_default();
        let mut note =
            |stream: &Name, what| changes.push(Change { at: now, stream: stream.clone(), what });
        for (stream, _) in known.extract_if(.., |stream, _| !layout.streams.contains_key(stream)) {
            note(&stream, "it was deleted".to_owned());
        }
        let (left, joined) = match layout.kind {
            LayoutKind::Streams => ("stopped", "started"),
            LayoutKind::Partitions => ("fell out of sync", "came into sync"),
        };
        for (stream, members) in &layout.streams {
            let Some(leader) = &members.leader else { continue };
            let Some((before, elected_at)) = known.get_mut(stream) else {
                known.insert(stream.clone(), (members.clone(), Timestamp::MIN));
                if !is_first {
                    note(stream, format!("it appeared, led by {leader}"));
                }
                continue;
            };
            if let Some(former) = before.leader.as_ref().filter(|former| *former != leader) {
                note(stream, format!("its leader moved from {former} to {leader}"));
                *elected_at = now;
            }
            for node in
                before.running().filter(|node| members.running().all(|other| other != *node))
            {
                note(stream, format!("its member on {node} {left}"));
            }
            for node in
                members.running().filter(|node| before.running().all(|other| other != *node))
            {
                note(stream, format!("a member {joined} on {node}"));
            }
            before.clone_from(members);
        }
        changes
    }

    /// The findings for `layout`, which must be the last one passed to [`Self::changes`].
    pub fn findings(&mut self, layout: &Layout, now: Timestamp) -> Vec<Finding> {
        let mut findings = match layout.policy {
            Some(policy) => self.placement(layout, policy, now),
            None => partitions::replication(layout),
        };
        findings.extend(self.group_trends.findings(&layout.groups));
        let before = std::mem::take(&mut self.since);
        for finding in &mut findings {
            let key = (
                finding.kind.to_string(),
                finding.queue.clone(),
                finding.node.clone(),
                finding.client.clone(),
            );
            // Only a finding on a group knows when its problem began.
            let began = Some(finding.since).filter(|since| *since != Timestamp::EPOCH);
            finding.since = before.get(&key).copied().or(began).unwrap_or(now);
            self.since.insert(key, finding.since);
        }
        findings
    }

    fn placement(&self, layout: &Layout, policy: Policy, now: Timestamp) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (stream, members) in &layout.streams {
            findings.extend(members.offline.iter().map(|node| offline(stream, node)));
            findings.extend(lone_leader(stream, members, layout.nodes.len(), policy));
        }
        for client in &layout.clients {
            let known = self.streams.as_ref().and_then(|streams| streams.get(&client.stream));
            if known.is_some_and(|(_, elected_at)| now - *elected_at >= SETTLING_TIME) {
                findings.extend(
                    layout.streams.get(&client.stream).and_then(|it| misplaced(client, it, policy)),
                );
            }
        }
        findings.extend(skew(layout));
        findings
    }
}

fn finding(
    kind: FindingKind,
    is_warning: bool,
    subject: &Name,
    node: &Name,
    message: String,
    remedy: &'static str,
) -> Finding {
    Finding {
        kind,
        severity: if is_warning { Severity::Warning } else { Severity::Note },
        address: subject.clone(),
        queue: subject.clone(),
        node: Some(node.clone()),
        client: None,
        since: Timestamp::EPOCH,
        message,
        remedy: remedy.into(),
    }
}

fn offline(stream: &Name, node: &Name) -> Finding {
    let message = format!("the member of stream {stream} on {node} is not running");
    let remedy = "start that node, or if it is gone for good run `rabbitmq-streams delete_replica`";
    finding(FindingKind::MemberOffline, true, stream, node, message, remedy)
}

fn lone_leader(
    stream: &Name,
    members: &Members,
    node_count: usize,
    policy: Policy,
) -> Option<Finding> {
    let leader = members.leader.as_ref().filter(|_| members.replicas.is_empty())?;
    let could_have_one = node_count > 1 || !members.offline.is_empty();
    let message = format!(
        "stream {stream} runs on {leader} alone, so its consumers load the leader and it stops with that node"
    );
    let remedy = if could_have_one {
        "start its other members, or add one with `rabbitmq-streams add_replica`"
    } else {
        "none is possible on a single node; in a cluster, run `rabbitmq-streams add_replica`"
    };
    let is_warning = could_have_one || policy.force_replica_for_consumers;
    Some(finding(FindingKind::NoReplica, is_warning, stream, leader, message, remedy))
}

fn misplaced(client: &Client, members: &Members, policy: Policy) -> Option<Finding> {
    let Client { stream, role, name, node, count } = client;
    let leader = members.leader.as_ref()?;
    let found = match role {
        Role::Producer if node != leader => finding(
            FindingKind::ProducerOffLeader,
            policy.force_leader_for_producers,
            stream,
            node,
            format!(
                "{name} has {count} of stream {stream} on {node}, but its leader is {leader}, so each message takes an extra hop",
                count = counted(count, "producer")
            ),
            "have the client look the leader up: keep forceLeaderForProducers on, and behind a balancer give it an address resolver",
        ),
        Role::Consumer
            if node == leader && policy.place(*role, members) != Ok(Some(vec![leader])) =>
        {
            finding(
                FindingKind::ConsumerOnLeader,
                policy.force_replica_for_consumers,
                stream,
                node,
                format!(
                    "{name} has {count} of stream {stream} on its leader {node}, and not on a replica",
                    count = counted(count, "consumer")
                ),
                "if the leader is short of capacity, turn on forceReplicaForConsumers in the client, or connect it to a replica",
            )
        }
        _ => return None,
    };
    Some(Finding { client: Some(name.clone()), ..found })
}

/// Finds the nodes that lead far more streams than their fair share. Each stream is shared equally
/// among its running members.
fn skew(layout: &Layout) -> Vec<Finding> {
    let mut shares = BTreeMap::<&Name, (f64, Vec<&Name>)>::new();
    for (stream, members) in &layout.streams {
        let Some(leader) = &members.leader else { continue };
        for node in members.running() {
            shares.entry(node).or_default().0 += 1.0 / (members.replicas.len() + 1) as f64;
        }
        shares.entry(leader).or_default().1.push(stream);
    }
    let skewed = shares
        .into_iter()
        .filter(|(_, (fair, led))| led.len() as f64 >= (fair * 1.5).max(fair + 1.9));
    let findings = skewed.map(|(node, (fair, led))| {
        let message = format!(
            "{node} leads {} of {} streams, such as {}, where its share is about {fair:.0}",
            led.len(), layout.streams.len(), led[0]
        );
        let remedy = "move some with `rabbitmq-streams restart_stream --preferred-leader-node`, and set queue_leader_locator = balanced";
        finding(FindingKind::LeaderSkew, false, node, node, message, remedy)
    });
    findings.collect()
}
