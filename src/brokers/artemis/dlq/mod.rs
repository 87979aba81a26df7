//! Finds one node's dead-letter queues, reads queues for jobs, and carries jobs out.
//!
//! Before a job, `targets` checks each target queue, with `routes` and `next_hop`. Then `apply`
//! runs each batch: `part` recognises the messages in a scan, `calls` plans the management calls,
//! and `operations` makes them. After a replay, `monitor` follows the messages that were sent.

mod apply;
mod calls;
mod discard;
mod edit;
pub mod filters;
pub mod identity;
mod limits;
mod monitor;
mod next_hop;
mod node;
mod operations;
mod origins;
mod part;
mod room;
mod routes;
pub mod summary;
mod targets;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::HashMap;

use self::discard::DiscardQueues;
use self::monitor::Monitor;
pub use self::node::NodeClient;
use self::node::TtlCache;
use self::routes::TargetPath;
use self::targets::{CheckedTarget, TargetDecision};
use super::selector;
use crate::brokers::BrokerError;
use crate::brokers::repair::{
    Batch, Browsed, DlqDiscovery, Journal, Limits, QueueMutator, QueueReader, ReplayMonitor, Scan,
    ScanVisitor, Transfer,
};
use crate::clock;
use crate::model::repair::{Action, QueueState, ScanEnd, TargetCheck};
use crate::model::stats::queue_snapshot::{AddressStats, QueueKind};
use crate::model::{QueueSnapshot, TimeDelta};

/// How often discovery reads an address's settings again.
const SETTINGS_MAX_AGE: TimeDelta = TimeDelta::minutes(30);
const FEW_SETTINGS: usize = 2;

#[derive(Clone)]
pub struct ArtemisDlq(Arc<Shared>);

struct Shared {
    node: Arc<NodeClient>,
    /// All of the agent's nodes, this one included.
    listed: Vec<Arc<NodeClient>>,
    verdicts: TtlCache<(TargetPath, TargetDecision)>,
    /// The result of the last check of each target, by action and target name.
    checked: Mutex<HashMap<String, CheckedTarget>>,
    discard_queues: DiscardQueues,
    /// The sorted ids that a complete scan found, by queue and filter. Without this cache, each
    /// small batch of a job whose messages have left would read the whole queue again.
    scanned_ids: TtlCache<Arc<[i64]>>,
}

impl ArtemisDlq {
    /// Returns one instance for each node.
    pub fn for_nodes(nodes: impl Iterator<Item = NodeClient>) -> Vec<Self> {
        let listed: Vec<_> = nodes.map(Arc::new).collect();
        let shared = |node: &Arc<NodeClient>| Shared {
            node: node.clone(),
            listed: listed.clone(),
            verdicts: TtlCache::default(),
            checked: Mutex::default(),
            discard_queues: DiscardQueues::default(),
            scanned_ids: TtlCache::default(),
        };
        listed.iter().map(|node| Self(Arc::new(shared(node)))).collect()
    }

    fn node(&self) -> &NodeClient {
        &self.0.node
    }
}

#[async_trait]
impl DlqDiscovery for ArtemisDlq {
    async fn learn(&self, snapshot: &QueueSnapshot, most: usize) -> Result<bool, BrokerError> {
        let settings = &self.node().settings;
        let horizon = Some(clock::now() - SETTINGS_MAX_AGE);
        let lasting =
            snapshot.addresses.iter().filter(|(_, stats)| stats.kind() != QueueKind::Temporary);
        let mut due: Vec<_> =
            lasting.filter(|(address, _)| settings.read_at(address) < horizon).collect();
        let has_deaths = |stats: &AddressStats| {
            stats.copies(|it| it.dead_lettered.saturating_add(it.expired)) > 0
        };
        due.sort_by_key(|(_, stats)| !has_deaths(stats));
        // If some must stay unread anyway, a caller does not wait for those with no dead letters.
        let wanted = match due.len() <= most {
            true => most,
            false => due.partition_point(|(_, stats)| has_deaths(stats)).max(FEW_SETTINGS),
        };
        for (address, _) in due.iter().take(wanted.min(most)) {
            settings.of(address).await?;
        }
        Ok(due.len() <= most)
    }

    async fn may_watch(&self, address: &str) -> bool {
        let node = self.node();
        node.connection.link().is_ok()
            && node.settings.of(address).await.is_ok_and(|it| !it.limits_message_count())
    }
}

#[async_trait]
impl QueueReader for ArtemisDlq {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError> {
        self.node().queue(name).await
    }

    async fn scan(&self, scan: Scan<'_>, visit: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError> {
        origins::scan(self.node(), scan, visit).await
    }

    fn begin_own_write(&self) -> Option<Arc<()>> {
        Some(crate::lock(&self.node().death_times).begin_own_write())
    }

    async fn check_selector(&self, queue: &str, filter: &str) -> Result<(), BrokerError> {
        let properties = selector::properties(filter);
        let mut missing = Vec::new();
        for (name, is_set) in properties.probes() {
            let mut is_found = false;
            let mut visit = |_| {
                is_found = true;
                ControlFlow::Break(())
            };
            let end = self.node().scanner.summaries(queue, Some(&is_set), &mut visit).await?;
            if !is_found && end == ScanEnd::Complete {
                missing.push(name);
            }
        }
        properties.check(&missing)
    }

    async fn complete(&self, queue: &str, browsed: &mut [Browsed]) -> Result<(), BrokerError> {
        origins::complete(self.node(), queue, browsed).await
    }
}

#[async_trait]
impl QueueMutator for ArtemisDlq {
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, BrokerError> {
        let limits = limits::find(self.node(), queue, action, passed_over).await;
        // This call is the last of a preview. Clear the caches, so that the job and the next
        // preview see what has changed since.
        self.0.verdicts.clear();
        self.0.scanned_ids.clear();
        for node in &self.0.listed {
            node.forget_recent();
        }
        limits
    }

    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        self.check(transfer).await
    }

    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), BrokerError> {
        let _write = (batch.action == Action::Move).then(|| self.begin_own_write());
        match batch.changes {
            Some(changes) => edit::replay(self, batch, changes, journal).await,
            None => apply::apply(self, batch, journal).await,
        }
    }

    fn monitor(&self, source: &QueueState) -> Box<dyn ReplayMonitor> {
        Box::new(Monitor::new(self.clone(), source.name.clone()))
    }
}
