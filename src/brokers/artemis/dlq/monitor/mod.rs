//! Follows a replay's messages: whether they still wait, and whether they have failed again.
//!
//! The monitor of the node that sends a message follows it to whichever listed node it reaches.
//! Monitors that each read one node could all miss a message that moves between their reads.

mod failures;
mod waiting;

use std::time::Duration;

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use self::failures::NodeFailures;
use self::waiting::Copies;
use super::ArtemisDlq;
use super::routes::TargetPath;
use crate::brokers::BrokerError;
use crate::brokers::repair::ReplayMonitor;
use crate::model::Name;
use crate::model::repair::{Action, Consumption, Item};

/// A filter names at most this many of the messages last sent to a target. A trial has fewer.
const MAX_FOLLOWED: usize = 500;
/// A read that takes longer than this is followed by a pause of `PAUSE_FACTOR` times its length.
const SLOW_READ: Duration = Duration::from_millis(500);
const PAUSE_FACTOR: u32 = 4;

/// The replay's messages for one queue.
#[derive(Default)]
struct Sent {
    address: Name,
    /// The messages' ids in the source queue, in the order of sending.
    ids: Vec<i64>,
    identities: HashMap<u64, u64>,
    /// The id of a node that has received some of the messages, and that the agent does not reach.
    unlisted_node: Option<String>,
    next_poll: Option<Instant>,
}

pub struct Monitor {
    dlq: ArtemisDlq,
    source: Name,
    expected: HashSet<i64>,
    targets: HashMap<Name, Sent>,
    /// The sending node is the first.
    nodes: Vec<NodeFailures>,
}

impl Monitor {
    pub fn new(dlq: ArtemisDlq, source: Name) -> Self {
        let nodes = vec![NodeFailures::new(dlq.0.node.clone())];
        Self { dlq, source, expected: HashSet::default(), targets: HashMap::default(), nodes }
    }

    /// Adds the cluster's other nodes that are up. A backup shares its primary's id.
    fn add_nodes(&mut self) {
        if !self.dlq.node().may_be_clustered() {
            return;
        }
        for node in &self.dlq.0.listed {
            let Ok(control) = node.connection.control() else { continue };
            if !self.nodes.iter().any(|known| known.has_id(&control.node_id)) {
                self.nodes.push(NodeFailures::new(node.clone()));
            }
        }
    }

    /// Whether any queue on the way to the consumers holds one of these messages.
    /// The queues are read in the order in which a message passes them.
    async fn is_any_waiting(
        &self,
        target: &str,
        copies: &Copies<'_>,
        sent: u64,
    ) -> Result<bool, BrokerError> {
        for (index, watched) in self.nodes.iter().enumerate() {
            let node = &watched.node;
            let is_left = async {
                let mut rows = Vec::from_iter(node.row(target).await?);
                if index == 0 && self.nodes.len() > 1 {
                    rows.extend(node.bridges().await?);
                }
                for row in rows.iter().filter(|row| row.counters().depth > 0) {
                    if watched.is_too_early(row, sent) || copies.are_in(node, row).await? {
                        return Ok(true);
                    }
                }
                Ok(false)
            };
            match is_left.await {
                Ok(false) => {}
                Err(_) if !watched.is_in_use() => {}
                other => return other,
            }
        }
        Ok(false)
    }
}

#[async_trait]
impl ReplayMonitor for Monitor {
    async fn expect(&mut self, items: &[Item]) -> Result<(), BrokerError> {
        let own_name = self.dlq.node().connection.endpoint.to_string();
        let mut by_target = HashMap::<&Name, Vec<&Item>>::default();
        for item in items.iter().filter(|item| *item.node == own_name) {
            if let Some(target) = item.target.as_ref().filter(|_| self.expected.insert(item.id)) {
                by_target.entry(target).or_default().push(item);
            }
        }
        if by_target.is_empty() {
            return Ok(());
        }

        self.add_nodes();
        for (target, items) in by_target {
            let Some(checked) = self.dlq.checked(Action::Replay, target) else { continue };
            let sent = self.targets.entry(target.clone()).or_default();
            sent.address = checked.address;
            sent.ids.extend(items.iter().map(|item| item.id));
            for identity in items.iter().filter_map(|item| item.identity) {
                *sent.identities.entry(identity).or_default() += 1;
            }
            let count = items.len() as u64;
            let TargetPath::Remote(remote) = checked.route else {
                self.nodes[0].add_sent(target, count);
                continue;
            };
            self.nodes[0].add_sent(&remote.bridge.name, count);
            match self.nodes.iter_mut().find(|node| node.has_id(&remote.node_id)) {
                Some(node) => node.add_sent(target, count),
                None => sent.unlisted_node = Some(remote.node_id),
            }
        }

        for node in &mut self.nodes {
            if let Err(error) = node.start(&self.targets).await
                && node.is_in_use()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn consumption(&mut self, target: &str, sent: u64) -> Result<Consumption, BrokerError> {
        let Some(known) = self.targets.get(target) else { return Ok(Consumption::Consumed) };
        if let Some(node_id) = &known.unlisted_node {
            return Ok(Consumption::Unknown(format!(
                "the consumer of {target} is on the node {node_id}, which this agent does not list or reach"
            )));
        }
        let began = Instant::now();
        if known.next_poll > Some(began) {
            return Ok(Consumption::Waiting);
        }
        let copies =
            Copies::new(&self.source, &known.ids[known.ids.len().saturating_sub(MAX_FOLLOWED)..]);
        if !self.is_any_waiting(target, &copies, sent).await? {
            return Ok(Consumption::Consumed);
        }
        if let Some(known) = self.targets.get_mut(target).filter(|_| began.elapsed() > SLOW_READ) {
            known.next_poll = Some(Instant::now() + began.elapsed() * PAUSE_FACTOR);
        }
        Ok(Consumption::Waiting)
    }

    async fn count_dead_lettered(&mut self) -> Result<Vec<(Name, u64)>, BrokerError> {
        for node in &mut self.nodes {
            if let Err(error) = node.update(&self.source, &self.targets).await
                && node.is_in_use()
            {
                return Err(error);
            }
        }
        failures::total(&self.nodes, &self.targets)
    }
}
