//! Counts the replayed messages that are dead-lettered again, or expire, on one node.
//!
//! A target's counters show that messages have failed, but not which ones. So when the counters
//! change, the target's dead-letter and expiry queues are scanned for the replay's identities.
//! Failures that no such queue can show are *untraced*. They count against the replay only as far
//! as the target has had too few other messages to explain them.

use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Sent;
use crate::brokers::BrokerError;
use crate::brokers::artemis::dlq::filters::ORIGINAL_ID;
use crate::brokers::artemis::dlq::node::{self, NodeClient, bridged_node};
use crate::brokers::artemis::listing::{self, QueueRow};
use crate::model::Name;
use crate::model::explain::plural::counted;
use crate::model::repair::{MessageSummary, has_failed_trial};
use crate::model::stats::queue_snapshot::Counters;

/// A node with at most this many queues is asked for all of them in one call.
const FEW_QUEUES: usize = 100;

/// One target, or one store-and-forward queue, on this node.
#[derive(Default)]
struct Watched {
    /// The queue's counters before the replay sent anything to it.
    baseline: Option<Counters>,
    /// How many messages the replay has sent to this node's queue.
    sent: u64,
    /// The ids that the replay's dead messages had in the queue, by their identities.
    dead: HashMap<u64, HashSet<i64>>,
    /// Failures that left no dead letter to read, and so may be of any sender's messages.
    untraced: u64,
    /// How many untraced failures must be the replay's, as the queue had too few other messages.
    deduced: u64,
}

pub struct NodeFailures {
    pub node: Arc<NodeClient>,
    queues: HashMap<Name, Watched>,
    /// Every message that the replay puts on this node gets a higher id.
    newest_id_before: Option<i64>,
    has_few_queues: bool,
    /// How many messages each dead-letter or expiry queue had been given when it was last read.
    read_at_added: HashMap<Name, u64>,
}

fn since(now: Counters, baseline: Counters, counter: fn(&Counters) -> u64) -> u64 {
    counter(&now).saturating_sub(counter(&baseline))
}

impl NodeFailures {
    pub fn new(node: Arc<NodeClient>) -> Self {
        Self {
            node,
            queues: HashMap::default(),
            newest_id_before: None,
            has_few_queues: true,
            read_at_added: HashMap::default(),
        }
    }

    pub fn has_id(&self, node_id: &str) -> bool {
        self.node.connection.control().is_ok_and(|control| control.node_id == node_id)
    }

    /// Whether the replay has sent messages to this node. If not, only the broker can have moved
    /// some here.
    pub fn is_in_use(&self) -> bool {
        self.queues.values().any(|queue| queue.sent > 0)
    }

    pub fn add_sent(&mut self, queue: &Name, count: u64) {
        self.queues.entry(queue.clone()).or_default().sent += count;
    }

    /// Whether fewer messages have left a queue than the replay has sent to it, counting at most
    /// `sent`.
    pub fn is_too_early(&self, row: &QueueRow, sent: u64) -> bool {
        let Some(watched) = self.queues.get(&row.name) else { return false };
        let left = |it: &Counters| it.acknowledged + it.dead_lettered + it.expired;
        watched.baseline.is_some_and(|it| since(row.counters(), it, left) < watched.sent.min(sent))
    }

    /// Reads the counters of the queues that are new to the replay.
    pub async fn start(&mut self, targets: &HashMap<Name, Sent>) -> Result<(), BrokerError> {
        for name in targets.keys() {
            self.queues.entry(name.clone()).or_default();
        }
        let new = self.queues.iter().filter(|(_, queue)| queue.baseline.is_none());
        let new: Vec<Name> = new.map(|(name, _)| name.clone()).collect();
        let rows = self.rows(&new).await?;
        for name in new {
            let counters = rows.iter().find(|row| row.name == name).map(QueueRow::counters);
            self.queues.entry(name).or_default().baseline = Some(counters.unwrap_or_default());
        }
        if self.newest_id_before.is_none() {
            self.newest_id_before = Some(self.node.connection.control()?.newest_message_id());
        }
        Ok(())
    }

    async fn rows(&mut self, names: &[Name]) -> Result<Vec<QueueRow>, BrokerError> {
        if names.len() > 1 && self.has_few_queues {
            let listed = listing::few_queues(&*self.node.connection.control()?, FEW_QUEUES).await;
            let listed = listed.map_err(|error| self.node.error(&error, "list queues"))?;
            self.has_few_queues = listed.is_some();
            if let Some(all) = listed {
                return Ok(all.into_iter().filter(|it| names.contains(&it.name)).collect());
            }
        }
        let mut rows = Vec::new();
        for name in names {
            rows.extend(self.node.row(name).await?);
        }
        Ok(rows)
    }

    pub async fn update(
        &mut self,
        source: &str,
        targets: &HashMap<Name, Sent>,
    ) -> Result<(), BrokerError> {
        let names: Vec<Name> = self.queues.keys().cloned().collect();
        // What each dead-letter or expiry address holds, read once.
        let mut listed = HashMap::<String, Vec<QueueRow>>::default();
        for row in self.rows(&names).await? {
            let Some(baseline) = self.queues[&row.name].baseline else { continue };
            let now = row.counters();
            let mut untraced = 0;
            // A message that waits for the bridge expires by the settings of its own address.
            let origins = targets
                .iter()
                .filter(|(name, _)| **name == row.name || bridged_node(&row.name).is_some());
            for (name, Sent { address: origin, .. }) in origins {
                let dead_lettered = since(now, baseline, |it| it.dead_lettered);
                let expired = since(now, baseline, |it| it.expired);
                if dead_lettered + expired == 0 {
                    continue;
                }
                let settings = self.node.settings_of(origin).await?;
                for (deaths, address) in
                    [(dead_lettered, settings.dead_letters_to()), (expired, settings.expires_to())]
                {
                    let mut is_traced = false;
                    if let Some(address) = address.filter(|_| deaths > 0) {
                        if !listed.contains_key(address) {
                            let rows = self.node.rows_on(address).await?;
                            listed.insert(address.to_owned(), rows);
                        }
                        for queue in listed[address].iter().filter(|it| node::takes(it, origin)) {
                            is_traced |= self.read(queue, source, targets).await?;
                        }
                    }
                    if !is_traced && *name == row.name {
                        untraced += deaths;
                    }
                }
            }

            let watched = self.queues.entry(row.name.clone()).or_default();
            let others =
                (baseline.depth + since(now, baseline, |it| it.added)).saturating_sub(watched.sent);
            watched.untraced = untraced;
            watched.deduced = untraced.saturating_sub(others);
        }
        Ok(())
    }

    /// Scans a dead-letter or expiry queue for the replay's messages. Returns whether every message
    /// that went to that queue can be seen there.
    async fn read(
        &mut self,
        queue: &QueueRow,
        source: &str,
        targets: &HashMap<Name, Sent>,
    ) -> Result<bool, BrokerError> {
        if *queue.name != *source && !self.node.may_read_often(queue).await? {
            return Ok(false);
        }
        let counters = queue.counters();
        if self.read_at_added.get(&queue.name) != Some(&counters.added) {
            let filter = format!("{ORIGINAL_ID} > {}", self.newest_id_before.unwrap_or(0));
            let mut visit = |summary: MessageSummary| {
                if let Some((target, identity)) = replayed_to(&summary, targets) {
                    let dead = &mut self.queues.entry(target.clone()).or_default().dead;
                    dead.entry(identity).or_default().extend(summary.previous_id);
                }
                ControlFlow::Continue(())
            };
            match self.node.scanner.summaries(&queue.name, Some(&filter), &mut visit).await {
                Err(error) if error.is_permanent() => return Ok(false),
                scanned => scanned?,
            };
            self.read_at_added.insert(queue.name.clone(), counters.added);
        }
        Ok(counters.consumers == 0)
    }
}

/// If the replay sent this dead letter, returns the target in which it failed and its identity.
fn replayed_to<'a>(
    summary: &MessageSummary,
    targets: &'a HashMap<Name, Sent>,
) -> Option<(&'a Name, u64)> {
    let queue = summary.origin.queue.as_ref()?;
    let identity = summary.identity?;
    let is_own = |(_, sent): &(&Name, &Sent)| sent.identities.contains_key(&identity);
    let target = match bridged_node(queue) {
        Some(_) => targets.iter().find(is_own),
        None => targets.get_key_value(queue).filter(is_own),
    };
    target.map(|(name, _)| (name, identity))
}

/// Returns how many of the replay's messages have failed in each target. Returns an error if so
/// many failures are untraced that the replay would stop if they were its own.
pub fn total(
    nodes: &[NodeFailures],
    targets: &HashMap<Name, Sent>,
) -> Result<Vec<(Name, u64)>, BrokerError> {
    let mut totals = Vec::new();
    for (name, sent) in targets {
        let watched = || nodes.iter().filter_map(|node| node.queues.get(name));
        let mut by_identity = HashMap::<u64, u64>::default();
        for (identity, ids) in watched().flat_map(|queue| &queue.dead) {
            *by_identity.entry(*identity).or_default() += ids.len() as u64;
        }
        let seen: u64 = by_identity.iter().map(|(it, dead)| sent.identities[it].min(*dead)).sum();
        let died = seen.max(watched().map(|queue| queue.deduced).sum());
        let untraced: u64 = watched().filter(|queue| queue.sent > 0).map(|it| it.untraced).sum();
        let count = sent.ids.len() as u64;
        if has_failed_trial(untraced.min(count), count) && !has_failed_trial(died, count) {
            return Err(BrokerError::transient(format!("{} of {name} died during the replay, and no dead-letter queue shows whether they are the replay's", counted(untraced, "message"))).with_remedy("check the consumer, then resume the job"));
        }
        totals.push((name.clone(), died));
    }
    Ok(totals)
}
