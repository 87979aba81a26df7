//! The brokers as they are now, put together from what each node's reader sees.

use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{PartialResult, QUERY_TIMEOUT, Queries};
use crate::actors::{NodeView, RoleState, StreamView, WatchedBroker};
use crate::brokers::health::{PartHealth, Status};
use crate::brokers::{BrokerError, NodeHealth};
use crate::cluster::Rpc;
use crate::model::capture::responders::{ResponderEvent, ResponderLog};
use crate::model::cluster::Member;
use crate::model::{Name, NodeIndex};

const LOG_PART: &str = "consumer";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Depth {
    Health,
    Queues,
    Responders,
}

#[derive(Serialize, Deserialize)]
pub struct Describe(Depth);

impl Rpc for Describe {
    const NAME: &str = "describe";
    type Answer = Vec<MemberReport>;
}

/// What one member reads of one broker.
#[derive(Serialize, Deserialize)]
pub struct MemberReport {
    broker: Name,
    nodes: Vec<NodeSnapshot>,
    /// The health of the member's reading of its share of a log.
    log: Option<PartHealth>,
    streams: Option<Arc<StreamView>>,
    responders: Vec<ResponderLog>,
    /// How many servers `streams` has, at any depth.
    #[serde(default)]
    servers: usize,
}

#[derive(Serialize, Deserialize)]
pub struct NodeSnapshot {
    pub health: NodeHealth,
    pub view: Option<Arc<NodeView>>,
    /// In a cluster: the member that reads the node, and the node's key.
    pub reader: Option<(Member, NodeIndex)>,
}

pub async fn describe(
    queries: Arc<Queries>,
    _: Member,
    Describe(depth): Describe,
) -> Vec<MemberReport> {
    queries.brokers.iter().map(|broker| report(broker, depth)).collect()
}

fn report(broker: &WatchedBroker, depth: Depth) -> MemberReport {
    let health = broker.own_health();
    let has_queues = depth >= Depth::Queues;
    let assignment =
        broker.cluster_state.as_ref().map(|it| (it.cluster.own.clone(), it.assignment()));
    let log = assignment.as_ref().filter(|_| broker.profile.is_resumable()).and_then(
        |(_, assignment)| {
            let (_, part) = health.first()?.all_parts().find(|(name, _)| *name == LOG_PART)?;
            Some(if assignment.roles.log.state == RoleState::On {
                part.clone()
            } else {
                PartHealth::Starting
            })
        },
    );
    let nodes = (0..).zip(health).filter_map(|(index, health): (NodeIndex, _)| {
        let role = assignment
            .as_ref()
            .map(|(own, assignment)| (own.clone(), assignment.roles.node_roles[index as usize]));
        let view = broker.view(index).borrow().clone().filter(|_| has_queues);
        let is_read = role.as_ref().is_none_or(|(_, role)| role.state == RoleState::On);
        is_read.then(|| NodeSnapshot {
            health,
            view,
            reader: role.map(|(own, role)| (own, role.key)),
        })
    });
    MemberReport {
        broker: broker.config.name.clone(),
        nodes: nodes.collect(),
        log,
        streams: broker.streams.borrow().clone().filter(|_| has_queues),
        responders: if depth == Depth::Responders {
            broker.nodes.iter().map(|node| node.responders.borrow().clone()).collect()
        } else {
            Vec::new()
        },
        servers: broker.streams.borrow().as_ref().map_or(0, |view| view.layout.server_count()),
    }
}

pub struct BrokerSnapshot<'a> {
    watched: &'a WatchedBroker,
    pub nodes: Vec<NodeSnapshot>,
    pub layout: Option<Arc<StreamView>>,
    pub servers: usize,
    histories: Vec<ResponderLog>,
}

impl Deref for BrokerSnapshot<'_> {
    type Target = WatchedBroker;

    fn deref(&self) -> &WatchedBroker {
        self.watched
    }
}

impl<'a> BrokerSnapshot<'a> {
    /// Only the nodes that this agent reads itself.
    pub fn here(watched: &'a WatchedBroker, depth: Depth) -> Self {
        let MemberReport { nodes, streams, responders, servers, .. } = report(watched, depth);
        Self { watched, nodes, layout: streams, servers, histories: responders }
    }

    fn whole(watched: &'a WatchedBroker, reports: Vec<MemberReport>) -> Self {
        let mut merged =
            Self { watched, nodes: Vec::new(), layout: None, servers: 0, histories: Vec::new() };
        let worst_log =
            reports.iter().filter_map(|report| report.log.clone()).max_by_key(PartHealth::status);
        for MemberReport { nodes, streams, responders, servers, .. } in reports {
            merged.servers = merged.servers.max(servers);
            merged.nodes.extend(nodes);
            merged.layout = merged.layout.or(streams);
            merged.histories.extend(responders);
        }
        let parts = merged.nodes.iter_mut().flat_map(|node| &mut node.health.parts);
        for (_, part) in parts.filter(|(name, _)| **name == *LOG_PART) {
            *part = worst_log.clone().unwrap_or(part.clone());
        }
        merged.keep_one_reader_each();
        merged.add_unread();
        merged.disambiguate_names();
        merged
    }

    /// Keeps one reader for each node, since two members briefly read the same node when they meet.
    fn keep_one_reader_each(&mut self) {
        self.nodes.sort_by(|left, right| {
            left.health.name.cmp(&right.health.name).then(left.reader.cmp(&right.reader))
        });
        let readers: Vec<_> = self.nodes.iter().filter_map(|node| node.reader.clone()).collect();
        self.nodes.retain(|node| {
            node.reader.as_ref().is_none_or(|(member, key)| {
                readers.iter().find(|it| it.1 == *key).is_some_and(|first| first.0 == *member)
            })
        });
    }

    /// Adds the nodes that no member has described: those whose reader did not answer, and those in
    /// this member's `urls` that it has never reached.
    fn add_unread(&mut self) {
        let Some(cluster_state) = &self.watched.cluster_state else { return };
        let own = self.watched.own_health();
        let identities = cluster_state.known_identities();
        for (key, reader) in &cluster_state.assignment().roles.readers {
            if self
                .nodes
                .iter()
                .all(|node| node.reader.as_ref().is_none_or(|(_, read)| read != key))
            {
                let listed = identities.iter().find(|(_, identity)| identity.key == *key);
                let name = listed.map_or_else(
                    || format!("the node of {}", reader.member.name),
                    |(index, _)| own[*index as usize].name.clone(),
                );
                let silent = BrokerError::transient(format!(
                    "member {}, which reads {name}, does not answer",
                    reader.member.name
                ))
                .with_remedy("see `brokerscope cluster`");
                let is_starting =
                    reader.indexes.is_empty() || reader.member == cluster_state.cluster.own;
                let connection =
                    if is_starting { PartHealth::Starting } else { PartHealth::Failing(silent) };
                let health = NodeHealth { name, version: None, connection, parts: Vec::new() };
                self.nodes.push(NodeSnapshot {
                    health,
                    view: None,
                    reader: Some((reader.member.clone(), *key)),
                });
            }
        }

        let is_blind = self.nodes.is_empty();
        for (index, mut health) in (0..).zip(own) {
            if identities.contains_key(&index) {
                health.connection = PartHealth::Starting;
                health.parts = Vec::new();
            }
            if is_blind || !identities.contains_key(&index) {
                self.nodes.push(NodeSnapshot { health, view: None, reader: None });
            }
        }
    }

    /// Appends the reader's name to duplicate node names: each sidecar may call its node
    /// `localhost`.
    fn disambiguate_names(&mut self) {
        let names: Vec<String> = self.nodes.iter().map(|node| node.health.name.clone()).collect();
        for NodeSnapshot { health, reader, .. } in &mut self.nodes {
            if let Some((member, _)) = reader
                .as_ref()
                .filter(|_| names.iter().filter(|it| **it == health.name).count() > 1)
            {
                health.name = format!("{}@{}", health.name, member.name);
            }
        }
    }

    pub fn status(&self) -> Status {
        Status::of_all(self.nodes.iter().map(|node| node.health.status()))
    }

    /// The nodes that are being read, each with its name.
    pub fn current_views(&self) -> Vec<(String, Arc<NodeView>)> {
        self.nodes
            .iter()
            .filter_map(|node| Some((node.health.name.clone(), node.view.clone()?)))
            .collect()
    }

    /// The responder events of an address on all nodes, oldest first.
    pub fn responder_events(&self, address: &str) -> Vec<ResponderEvent> {
        let mut events: Vec<_> = self.histories.iter().flat_map(|log| log.of(address)).collect();
        events.sort_by_key(|event| event.at);
        events
    }

    /// The nodes that another member reads and none of our `urls` leads to.
    pub fn out_of_reach(&self) -> Vec<&NodeSnapshot> {
        let Some(cluster_state) = &self.cluster_state else { return Vec::new() };
        let identities = cluster_state.known_identities();
        let is_foreign =
            |(_, key): &(Member, NodeIndex)| identities.values().all(|it| it.key != *key);
        self.nodes.iter().filter(|node| node.reader.as_ref().is_some_and(is_foreign)).collect()
    }
}

impl NodeSnapshot {
    /// Whether the node's queues are being read, or the node has none because it is on standby.
    pub fn is_known(&self) -> bool {
        let is_listed =
            self.health.all_parts().any(|part| part == ("topology", &PartHealth::Working));
        self.view.is_some() || is_listed || self.health.status() == Status::Standby
    }

    /// Returns `None` if the node has no such queue, or is not being read.
    pub fn depth_of(&self, queue: &str) -> Option<u64> {
        let (_, found) =
            self.view.as_ref()?.snapshot.queues().find(|(_, it)| *it.name == *queue)?;
        Some(found.counters.depth)
    }
}

pub struct ClusterSnapshot<'a> {
    pub brokers: Vec<BrokerSnapshot<'a>>,
    pub partial_result: PartialResult,
}

impl<'a> ClusterSnapshot<'a> {
    pub fn broker(&self, name: &str) -> Option<&BrokerSnapshot<'a>> {
        self.brokers.iter().find(|broker| *broker.config.name == *name)
    }
}

impl Queries {
    pub async fn cluster_snapshot(&self, depth: Depth) -> ClusterSnapshot<'_> {
        let Some(cluster) = &self.cluster else {
            let brokers =
                self.brokers.iter().map(|broker| BrokerSnapshot::here(broker, depth)).collect();
            return ClusterSnapshot { brokers, partial_result: PartialResult::default() };
        };
        let answers = cluster.ask_all(&Describe(depth), QUERY_TIMEOUT).await;
        let mut reports: Vec<MemberReport> =
            answers.given.into_iter().flat_map(|(_, reports)| reports).collect();
        let brokers = self.brokers.iter().map(|broker| {
            let theirs = reports.extract_if(.., |report| report.broker == broker.config.name);
            BrokerSnapshot::whole(broker, theirs.chain([report(broker, depth)]).collect())
        });
        ClusterSnapshot {
            brokers: brokers.collect(),
            partial_result: PartialResult::without(answers.missing),
        }
    }
}
