//! The brokers as they are now, put together from what each node's reader sees.

use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{PATIENCE, Queries, Wholeness};
use crate::actors::{Duty, NodeView, StreamView, WatchedBroker};
use crate::brokers::health::{PartHealth, Status};
use crate::brokers::{Fault, NodeHealth};
use crate::cluster::Question;
use crate::lock;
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

impl Question for Describe {
    const NAME: &str = "describe";
    type Answer = Vec<Brief>;
}

/// What one member reads of one broker.
#[derive(Serialize, Deserialize)]
pub struct Brief {
    broker: Name,
    nodes: Vec<SeenNode>,
    /// How the reading of its part of a log goes.
    log: Option<PartHealth>,
    streams: Option<Arc<StreamView>>,
    responders: ResponderLog,
}

#[derive(Serialize, Deserialize)]
pub struct SeenNode {
    pub health: NodeHealth,
    pub view: Option<Arc<NodeView>>,
    /// In a cluster, with the node's key.
    pub reader: Option<(Member, NodeIndex)>,
}

pub async fn describe(queries: Arc<Queries>, _: Member, Describe(depth): Describe) -> Vec<Brief> {
    queries.brokers.iter().map(|broker| brief(broker, depth)).collect()
}

fn brief(broker: &WatchedBroker, depth: Depth) -> Brief {
    let (health, has_queues) = (broker.own_health(), depth >= Depth::Queues);
    let share = broker.sharing.as_ref().map(|it| (it.cluster.own.clone(), it.share()));
    let log = share.as_ref().filter(|_| broker.config.reads_log()).and_then(|(_, share)| {
        let (_, part) = health.first()?.all_parts().find(|(name, _)| *name == LOG_PART)?;
        Some(if share.roles.log.duty == Duty::On { part.clone() } else { PartHealth::Starting })
    });
    let nodes = (0..).zip(health).filter_map(|(index, health): (NodeIndex, _)| {
        let post =
            share.as_ref().map(|(own, share)| (own.clone(), share.roles.posts[index as usize]));
        let view = broker.view(index).borrow().clone().filter(|_| has_queues);
        let is_read = post.as_ref().is_none_or(|(_, post)| post.duty == Duty::On);
        is_read.then(|| SeenNode { health, view, reader: post.map(|(own, post)| (own, post.key)) })
    });
    Brief {
        broker: broker.config.name.clone(),
        nodes: nodes.collect(),
        log,
        streams: broker.streams.borrow().clone().filter(|_| has_queues),
        responders: if depth == Depth::Responders {
            lock(&broker.responders).clone()
        } else {
            ResponderLog::default()
        },
    }
}

pub struct Seen<'a> {
    watched: &'a WatchedBroker,
    pub nodes: Vec<SeenNode>,
    pub layout: Option<Arc<StreamView>>,
    histories: Vec<ResponderLog>,
}

impl Deref for Seen<'_> {
    type Target = WatchedBroker;

    fn deref(&self) -> &WatchedBroker {
        self.watched
    }
}

impl<'a> Seen<'a> {
    /// Only the nodes that this agent reads itself.
    pub fn here(watched: &'a WatchedBroker, depth: Depth) -> Self {
        let Brief { nodes, streams, responders, .. } = brief(watched, depth);
        Self { watched, nodes, layout: streams, histories: vec![responders] }
    }

    fn whole(watched: &'a WatchedBroker, briefs: Vec<Brief>) -> Self {
        let mut seen = Self { watched, nodes: Vec::new(), layout: None, histories: Vec::new() };
        let worst_log =
            briefs.iter().filter_map(|brief| brief.log.clone()).max_by_key(PartHealth::status);
        for Brief { nodes, streams, responders, .. } in briefs {
            seen.nodes.extend(nodes);
            seen.layout = seen.layout.or(streams);
            seen.histories.push(responders);
        }
        let parts = seen.nodes.iter_mut().flat_map(|node| &mut node.health.parts);
        for (_, part) in parts.filter(|(name, _)| **name == *LOG_PART) {
            *part = worst_log.clone().unwrap_or(part.clone());
        }
        seen.keep_one_reader_each();
        seen.add_unread();
        seen.tell_namesakes_apart();
        seen
    }

    /// Two members read a node for a moment when they meet.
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

    /// Adds the nodes that nobody has described: those whose reader is silent, and ours that were never reached.
    fn add_unread(&mut self) {
        let Some(sharing) = &self.watched.sharing else { return };
        let (own, identities) =
            (self.watched.own_health(), lock(&sharing.learnt).identities.clone());
        for (key, reader) in &sharing.share().roles.readers {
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
                let silent = format!(
                    "member {}, which reads {name}, does not answer; see `brokerscope cluster`",
                    reader.member.name
                );
                let is_starting = reader.indexes.is_empty() || reader.member == sharing.cluster.own;
                let connection = if is_starting {
                    PartHealth::Starting
                } else {
                    PartHealth::Failing(Fault::outage(silent))
                };
                let health = NodeHealth { name, version: None, connection, parts: Vec::new() };
                self.nodes.push(SeenNode {
                    health,
                    view: None,
                    reader: Some((reader.member.clone(), *key)),
                });
            }
        }
        let is_blind = self.nodes.is_empty();
        for (index, mut health) in (0..).zip(own) {
            if identities.contains_key(&index) {
                (health.connection, health.parts) = (PartHealth::Starting, Vec::new());
            }
            if is_blind || !identities.contains_key(&index) {
                self.nodes.push(SeenNode { health, view: None, reader: None });
            }
        }
    }

    /// Every sidecar may call its own node `localhost`.
    fn tell_namesakes_apart(&mut self) {
        let names: Vec<String> = self.nodes.iter().map(|node| node.health.name.clone()).collect();
        for SeenNode { health, reader, .. } in &mut self.nodes {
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

    /// Oldest first.
    pub fn responder_events(&self, address: &str) -> Vec<ResponderEvent> {
        let mut events: Vec<_> = self.histories.iter().flat_map(|log| log.of(address)).collect();
        events.sort_by_key(|event| event.at);
        events
    }

    /// The nodes that another member reads and none of our `urls` leads to.
    pub fn out_of_reach(&self) -> Vec<&SeenNode> {
        let Some(sharing) = &self.sharing else { return Vec::new() };
        let identities = lock(&sharing.learnt).identities.clone();
        let is_foreign =
            |(_, key): &(Member, NodeIndex)| identities.values().all(|it| it.key != *key);
        self.nodes.iter().filter(|node| node.reader.as_ref().is_some_and(is_foreign)).collect()
    }
}

impl SeenNode {
    /// Whether its queues are being read, or it has none because it is on standby.
    pub fn is_known(&self) -> bool {
        let is_listed =
            self.health.all_parts().any(|part| part == ("topology", &PartHealth::Working));
        self.view.is_some() || is_listed || self.health.status() == Status::Standby
    }

    /// Nothing if it has no such queue, or is not being read.
    pub fn depth_of(&self, queue: &str) -> Option<u64> {
        let (_, found) = self.view.as_ref()?.survey.queues().find(|(_, it)| *it.name == *queue)?;
        Some(found.counters.depth)
    }
}

pub struct Sight<'a> {
    pub brokers: Vec<Seen<'a>>,
    pub wholeness: Wholeness,
}

impl<'a> Sight<'a> {
    pub fn broker(&self, name: &str) -> Option<&Seen<'a>> {
        self.brokers.iter().find(|broker| *broker.config.name == *name)
    }
}

impl Queries {
    pub async fn sight(&self, depth: Depth) -> Sight<'_> {
        let Some(cluster) = &self.cluster else {
            let brokers = self.brokers.iter().map(|broker| Seen::here(broker, depth)).collect();
            return Sight { brokers, wholeness: Wholeness::default() };
        };
        let answers = cluster.ask_all(&Describe(depth), PATIENCE).await;
        let mut briefs: Vec<Brief> =
            answers.given.into_iter().flat_map(|(_, briefs)| briefs).collect();
        let brokers = self.brokers.iter().map(|broker| {
            let theirs = briefs.extract_if(.., |brief| brief.broker == broker.config.name);
            Seen::whole(broker, theirs.chain([brief(broker, depth)]).collect())
        });
        Sight { brokers: brokers.collect(), wholeness: Wholeness::without(answers.missing) }
    }
}
