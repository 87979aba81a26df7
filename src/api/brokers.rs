//! The brokers as they are now: health, queues and findings.

use std::collections::BTreeMap;

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;

use super::problem::{Path, Query};
use super::relay::IsRelayed;
use super::{Answer, Problem, Shared, taps, views};
use crate::actors::NodeView;
use crate::brokers::health::{PartHealth, Status};
use crate::model::flow::Capture;
use crate::model::repair::Action;
use crate::model::stats::findings;
use crate::model::stats::queue_snapshot::QueueStats;
use crate::query::snapshot::{BrokerSnapshot, ClusterSnapshot, Depth, NodeSnapshot};

/// Each broker, and how each part of its adapter is doing.
#[utoipa::path(get, path = "/api/v1/brokers", operation_id = "brokers", responses((status = 200, body = views::Brokers)))]
pub async fn list(agent: Shared, relayed: IsRelayed) -> Json<views::Brokers> {
    let ClusterSnapshot { brokers, partial_result, .. } =
        agent.queries.cluster_snapshot(Depth::Health).await;
    let mut brokers: Vec<_> = brokers.iter().map(describe).collect();
    for (name, theirs) in agent.call_listers::<views::Brokers>("brokers", relayed).await {
        brokers.extend(theirs.brokers.into_iter().filter(|it| *it.name == *name));
    }
    Json(views::Brokers { brokers, partial_result })
}

pub fn describe(broker: &BrokerSnapshot) -> views::Broker {
    let mut by_part = BTreeMap::<&str, Vec<&PartHealth>>::new();
    for (name, part) in broker.nodes.iter().flat_map(|node| node.health.all_parts()) {
        by_part.entry(name).or_default().push(part);
    }
    let nodes = broker.nodes.iter().map(|NodeSnapshot { health: node, reader, .. }| views::Node {
        reader: reader.as_ref().map(|(member, _)| member.name.to_string()),
        name: node.name.clone(),
        status: node.status(),
        version: node.version.clone(),
        parts: node.all_parts().map(|(name, health)| (name.to_owned(), part(&[health]))).collect(),
    });
    views::Broker {
        name: broker.config.name.to_string(),
        kind: broker.config.kind.to_string(),
        status: broker.status(),
        capture: match broker.taps_in_force()[..] {
            _ if broker.sees_all_untapped() => broker.config.capture,
            [] => Capture::Sample,
            _ => Capture::Tap,
        },
        tap_cost: taps::cost(broker).map(|cost| cost.message),
        read_cost: (broker.adapter.nodes().iter())
            .find_map(|node| Some(node.transports.read_cost()?.to_owned())),
        retains_consumed: broker.adapter.queue_semantics().retains_consumed,
        has_keys: broker.adapter.queue_semantics().has_keys,
        actions: [Action::Replay, Action::Move, Action::Delete, Action::Expire, Action::Purge]
            .into_iter()
            .filter(|action| action.is_possible(broker.adapter.queue_semantics()))
            .collect(),
        servers: broker.servers.max(broker.nodes.len()),
        parts: by_part.into_iter().map(|(name, all)| (name.to_owned(), part(&all))).collect(),
        nodes: nodes.collect(),
    }
}

/// Combines the health of one part over several nodes, and reports the worst node's problem.
fn part(on_each_node: &[&PartHealth]) -> views::Part {
    let worst = on_each_node.iter().max_by_key(|health| health.status());
    let status = Status::of_all(on_each_node.iter().map(|health| health.status()));
    let problem = worst.and_then(|health| health.problem());
    views::Part { status, detail: problem.as_ref().map(ToString::to_string), problem }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct QueueName {
    /// Only the queue of this name, and the queues of the address of this name.
    name: Option<String>,
}

/// A broker's queues on every node, with their counters and consumers.
#[utoipa::path(
    get,
    path = "/api/v1/brokers/{broker}/queues",
    params(("broker" = String, Path), QueueName),
    responses((status = 200, body = views::Queues), (status = 404, body = Problem))
)]
pub async fn queues(
    agent: Shared,
    Path(name): Path<String>,
    Query(wanted): Query<QueueName>,
) -> Answer<views::Queues> {
    let cluster_snapshot = agent.queries.cluster_snapshot(Depth::Queues).await;
    let broker = cluster_snapshot.broker(&name).ok_or_else(|| agent.no_such_broker(&name))?;
    let views = broker.current_views();
    let serving =
        broker.nodes.iter().filter(|node| node.health.status() != Status::Standby).count();
    let exact = views.len() == serving
        && views.iter().all(|(_, view)| {
            view.snapshot.is_exhaustive
                && view.snapshot.has_all_temporary
                && view.snapshot.semantics.is_exact
        });
    let mut queues = Vec::new();
    for (node, view) in &views {
        let mut consumers = BTreeMap::<&str, Vec<views::Consumer>>::new();
        for consumer in view.consumers.iter() {
            let crate::brokers::Consumer { user, remote_address, protocol, client_id, .. } =
                consumer.clone();
            consumers.entry(&consumer.queue).or_default().push(views::Consumer {
                user,
                remote_address,
                protocol,
                client_id,
            });
        }
        let listed = view.snapshot.queues().filter(|(address, queue)| {
            wanted.name.as_deref().is_none_or(|name| *name == *queue.name || *name == ***address)
        });
        queues.extend(listed.map(|(address, queue)| {
            views::Queue {
                name: queue.name.to_string(),
                address: address.to_string(),
                broker: name.clone(),
                node: node.clone(),
                kind: queue.kind,
                load: load([(&**view, queue)]),
                scheduled: queue.counters.scheduled,
                added: queue.counters.added,
                acknowledged: queue.counters.acknowledged,
                expired: view.snapshot.semantics.counts_removals.then_some(queue.counters.expired),
                dead_lettered: view
                    .snapshot
                    .semantics
                    .counts_removals
                    .then_some(queue.counters.dead_lettered),
                // The list of consumers is refreshed less often than their count.
                consumed_by: consumers
                    .remove(&*queue.name)
                    .filter(|_| queue.counters.consumers > 0)
                    .unwrap_or_default(),
                read_at: view.snapshot.answered_at.to_iso(),
            }
        }));
    }
    queues.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(Json(views::Queues { queues, exact, partial_result: cluster_snapshot.partial_result }))
}

/// Sums the counters and rates of `queues`.
pub fn load<'a>(queues: impl IntoIterator<Item = (&'a NodeView, &'a QueueStats)>) -> views::Load {
    let mut load = views::Load::default();
    for (view, queue) in queues {
        if let Some(rates) = view.assessment.rates.get(&queue.name) {
            *load.in_per_second.get_or_insert(0.0) += rates.incoming;
            if let Some(outgoing) = rates.outgoing {
                *load.out_per_second.get_or_insert(0.0) += outgoing;
            }
        }
        load.depth = load.depth.saturating_add(queue.counters.depth);
        load.in_delivery = load.in_delivery.saturating_add(queue.counters.in_delivery);
        load.consumers = load.consumers.saturating_add(queue.counters.consumers);
    }
    load
}

/// What is wrong now, judging by the brokers' counters and the placement of their streams.
#[utoipa::path(get, path = "/api/v1/findings", responses((status = 200, body = views::Findings)))]
pub async fn findings(agent: Shared, relayed: IsRelayed) -> Json<views::Findings> {
    let ClusterSnapshot { brokers, partial_result, .. } =
        agent.queries.cluster_snapshot(Depth::Queues).await;
    let mut findings: Vec<_> =
        brokers.iter().flat_map(|broker| findings_of(broker, |_| true)).collect();
    for (name, theirs) in agent.call_listers::<views::Findings>("findings", relayed).await {
        findings.extend(theirs.findings.into_iter().filter(|it| *it.broker == *name));
    }
    Json(views::Findings { findings, partial_result })
}

pub fn findings_of(
    broker: &BrokerSnapshot,
    is_wanted: impl Fn(&findings::Finding) -> bool,
) -> Vec<views::Finding> {
    let views = broker.current_views();
    let layout = broker.layout.clone();
    let of_queues = views.iter().map(|(node, view)| (node.as_str(), &view.assessment.findings));
    let rules = broker.config.routes.get();
    let is_wanted = |it: &findings::Finding| is_wanted(it) && !it.is_ignored(&rules.ignored);
    let mut all = Vec::new();
    for (node, findings) in of_queues.chain(layout.iter().map(|view| ("", &view.findings))) {
        all.extend(findings.iter().filter(|finding| is_wanted(finding)).map(|finding| {
            views::Finding {
                kind: finding.kind,
                severity: finding.severity,
                broker: broker.config.name.to_string(),
                node: finding.node.as_deref().unwrap_or(node).to_owned(),
                subject: finding.queue.to_string(),
                client: finding.client.as_deref().map(str::to_owned),
                since: finding.since.to_iso(),
                message: finding.message.clone(),
                remedy: finding.remedy.to_string(),
            }
        }));
    }
    all
}
