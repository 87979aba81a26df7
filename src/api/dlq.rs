//! Dead-letter and expiry queues, and what is in them.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;

use super::problem::Path;
use super::repair_views::{DeadLetterQueue, DeadLetterQueues, Group, Groups};
use super::selection::Selection;
use super::{Answer, Problem, Shared};
use crate::brokers::{BrokerError, Node, NodeStatus};
use crate::model::body::Contents;
use crate::model::repair::{self, MessageSummary};
use crate::model::stats::queue_snapshot::QueueStats;
use crate::model::{Name, QueueSnapshot, TimeDelta};
use crate::query::snapshot::Depth;
use crate::repair::Collector;

/// The most address settings that one request reads. Each costs a management call, and the agent
/// reads the rest over time.
const SETTINGS_AT_ONCE: usize = 100;
/// A node with more addresses takes seconds to list, so a request does not list it again.
const MOST_LISTED_AGAIN: usize = 2_000;
/// The most queues on each node for which one request fetches a current count.
const COUNTED_AT_ONCE: usize = 100;

/// The queues that the broker's settings, conventions or the configuration name as taking dead or expired messages.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/dlq", operation_id = "deadLetterQueues", params(("broker" = String, Path)),
    responses((status = 200, body = DeadLetterQueues), (status = 404, body = Problem))
)]
pub async fn list(agent: Shared, Path(broker): Path<String>) -> Answer<DeadLetterQueues> {
    let mut snapshots = Vec::new();
    let mut errors = Vec::new();
    let mut is_known = true;
    let nodes = agent.jobs.broker_handle(Some(&broker))?.serving();
    let cluster_snapshot = agent.queries.cluster_snapshot(Depth::Queues).await;
    let watched = cluster_snapshot.broker(&broker).ok_or_else(|| agent.no_such_broker(&broker))?;
    let views = watched.current_views();
    for node in nodes {
        let last = views.iter().find(|(name, _)| **name == *node.name).map(|it| &it.1.snapshot);
        match snapshot(&node, last, &mut is_known).await {
            Ok(snapshot) => snapshots.extend(snapshot.map(|snapshot| (Some(node), snapshot))),
            Err(error) => errors.push(error),
        }
    }
    if let (Some(error), []) = (errors.first(), &snapshots[..]) {
        return Err(error.clone().into());
    }

    let mut exact = errors.is_empty();
    let mut queues = BTreeMap::new();
    if agent.cluster.is_some() {
        for remote in watched.out_of_reach() {
            exact &= remote.view.is_some();
            snapshots.extend(remote.view.iter().map(|view| (None, view.snapshot.clone())));
        }
    }

    for (node, snapshot) in &snapshots {
        let listed = snapshot.queues().filter(|(_, queue)| queue.kind.is_dlq());
        for (index, (address, queue)) in listed.enumerate() {
            let fresh = DeadLetterQueue {
                name: queue.name.to_string(),
                address: address.to_string(),
                kind: queue.kind,
                count: 0,
                exact: exact && snapshot.semantics.is_exact,
                upper_bound: !snapshot.semantics.is_exact,
            };
            let (count, is_current) = match (snapshot.lag, node) {
                (TimeDelta::ZERO, _) if !is_large(snapshot) => (queue.counters.depth, true),
                (_, Some(node)) if index < COUNTED_AT_ONCE => count_now(node, queue).await,
                _ => (queue.counters.depth, false),
            };
            let entry = queues.entry(&queue.name).or_insert(fresh);
            entry.count = entry.count.saturating_add(count);
            entry.exact &= is_current;
        }
    }
    Ok(Json(DeadLetterQueues { queues: queues.into_values().collect(), exact: exact && is_known }))
}

/// Fetches a queue's depth, for a snapshot whose counters lag behind the broker. Also returns
/// whether the depth is current: only the lagging counters tell how many messages consumers hold.
async fn count_now(node: &Node, listed: &QueueStats) -> (u64, bool) {
    match node.queue_reader.queue(&listed.name).await {
        Ok(Some(queue)) => (queue.counters.depth, queue.counters.consumers == 0),
        _ => (listed.counters.depth, false),
    }
}

fn is_large(snapshot: &QueueSnapshot) -> bool {
    snapshot.addresses.len() > MOST_LISTED_AGAIN
}

/// Takes two snapshots, because a snapshot marks a dead-letter queue only after the settings that
/// name the queue have been read. A large node's `last` snapshot is used instead. Clears `is_known`
/// if some settings are still unread.
async fn snapshot(
    node: &Node,
    last: Option<&Arc<QueueSnapshot>>,
    is_known: &mut bool,
) -> Result<Option<Arc<QueueSnapshot>>, BrokerError> {
    if let Some(last) = last.filter(|last| is_large(last)) {
        *is_known &= node.dlq_discovery.learn(last, 0).await?;
        return Ok(Some(last.clone()));
    }
    if let NodeStatus::Active { snapshot, .. } = node.stats.snapshot().await? {
        *is_known &= node.dlq_discovery.learn(&snapshot, SETTINGS_AT_ONCE).await?;
    }
    Ok(match node.stats.snapshot().await? {
        NodeStatus::Active { snapshot, .. } => Some(Arc::new(snapshot)),
        NodeStatus::Passive => None,
    })
}

impl Collector for repair::Groups {
    const NEEDS_CONTENTS: bool = false;

    fn add(
        &mut self,
        summary: MessageSummary,
        _: &dyn Contents,
        was_replayed: bool,
    ) -> ControlFlow<()> {
        self.add(summary, was_replayed);
        ControlFlow::Continue(())
    }
}

/// The selected messages of a queue, by origin and cause. It reads the whole queue.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/dlq/{queue}/groups", params(("broker" = String, Path), ("queue" = String, Path), Selection),
    responses((status = 200, body = Groups), (status = 404, body = Problem))
)]
pub async fn groups(
    agent: Shared,
    Path((broker, queue)): Path<(String, String)>,
    selection: Selection,
) -> Answer<Groups> {
    let select = selection.without_offset()?;
    if select.limit.is_some() {
        return Err(Problem::bad_parameter(
            "limit",
            "groups are of all that matches; leave it out",
        ));
    }
    let source = agent.source(&broker, &queue, &select).await?;
    let (groups, source) =
        agent.jobs.search(&broker, &queue, source, 0, repair::Groups::default()).await?;

    let text = |name: &Option<Name>| name.as_deref().map(str::to_owned);
    let groups = groups.0.iter().map(|(origin, group)| Group {
        id: origin.group_id(),
        origin_address: text(&origin.address),
        origin_queue: text(&origin.queue),
        cause: text(&origin.cause),
        error: text(&origin.error),
        count: group.count,
        replayed: group.replayed,
        first_died: group.died.map(|(first, _)| first.to_iso()),
        last_died: group.died.map(|(_, last)| last.to_iso()),
        requests: group.requests,
        oldest: group.sent.map(|(oldest, _)| oldest.to_iso()),
        newest: group.sent.map(|(_, newest)| newest.to_iso()),
        example_id: group.example_id.to_string(),
    });
    let mut groups: Vec<Group> = groups.collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    Ok(Json(Groups { groups, exact: source.omissions.is_empty(), warnings: source.omissions }))
}
