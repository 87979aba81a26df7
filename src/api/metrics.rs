//! The Prometheus scrape.

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use strum::IntoEnumIterator;

use super::{Agent, Problem, Shared, brokers};
use crate::brokers::health::{PartHealth, Status};
use crate::clock;
use crate::cluster::Cluster;
use crate::export::metrics::{CONTENT_TYPE, GaugeFamily, Gauges};
use crate::model::Timestamp;
use crate::model::stats::coverage::ratio;
use crate::model::stats::findings::FindingKind;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::query::snapshot::{BrokerSnapshot, Depth, NodeSnapshot};
use crate::store::{Backlog, History, Window};

/// The most queues that are reported for each broker. The deepest queues are chosen.
const MAX_QUEUE_SERIES: usize = 1_000;

/// Metrics in the OpenMetrics text format.
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", responses((status = 200, body = String)))]
pub async fn scrape(agent: Shared) -> Result<impl IntoResponse, Problem> {
    let window = Window::recent(clock::now());
    let (totals, cluster_snapshot) = tokio::join!(
        agent.queries.totals(window, None),
        agent.queries.cluster_snapshot(Depth::Health)
    );
    let (routes, _, partial_result) = totals?;
    let retained_since = clock::now() - agent.config.agent.retention;
    let (backlog, history) = agent
        .queries
        .read(move |reader| Ok((reader.backlog()?, reader.history(retained_since)?)))
        .await?;

    let mut gauges = Gauges::default();
    add_stored(backlog, history, &mut gauges);
    let coverage = gauges.family(
        "coverage_ratio",
        "Requests seen over requests counted, in about the last five minutes",
    );
    for route in routes.iter().filter(|_| !partial_result.partial) {
        if let Some((address, ratio)) =
            route.address.as_ref().zip(ratio(route.seen, route.counted()))
        {
            coverage.add(&[("broker", &route.broker), ("route", address)], ratio);
        }
    }

    let up = gauges.family(
        "broker_up",
        "1 while the queues of a node of the broker can be read, or a node is on standby",
    );
    let parts = gauges
        .family("part_up", "1 while a part of the reading of a node works, and 0 while it fails");
    let findings = gauges.family("findings", "Findings that hold now");
    let messages = gauges.family("queue_messages", "Messages in a lasting queue, over all nodes");
    let dead_letters =
        gauges.family("dead_letters", "Messages in a dead-letter or expiry queue, over all nodes");
    for broker in &cluster_snapshot.brokers {
        let name = ("broker", &*broker.config.name);
        // Each member reports only the nodes that it reads, so that sums over members are correct.
        let cluster_wide = broker;
        let broker = &BrokerSnapshot::here(broker, Depth::Queues);
        let is_up = cluster_wide.nodes.iter().chain(&broker.nodes).any(NodeSnapshot::is_known);
        up.add(&[name], f64::from(is_up));
        add_parts(broker, &parts);
        add_findings(broker, &findings);
        add_depths(broker, &messages, &dead_letters);
    }

    if let Some(cluster) = &agent.cluster {
        add_cluster(&agent, cluster, &mut gauges);
    }

    let text = agent
        .metrics
        .render(&gauges)
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
}

fn add_stored(backlog: Backlog, history: History, gauges: &mut Gauges) {
    let now = clock::now();
    let age = |since: Timestamp| (now - since).as_seconds_f64().max(0.0);
    gauges
        .family("spans_waiting", "Spans that the trace store has not accepted yet")
        .add(&[], backlog.spans as f64);
    gauges
        .family("spans_waiting_age_seconds", "How long the oldest of those spans has waited")
        .add(&[], backlog.since.map_or(0.0, age));
    let reach = gauges.family("history_seconds", "How far back single flows can be looked up");
    for (kind, since) in
        [("successes", history.successes_since()), ("failures", history.failures_since())]
    {
        if let Some(since) = since {
            reach.add(&[("kind", kind)], age(since));
        }
    }
}

fn add_parts(broker: &BrokerSnapshot, parts: &GaugeFamily) {
    for NodeSnapshot { health: node, .. } in &broker.nodes {
        for (part, health) in
            node.all_parts().filter(|(_, health)| **health != PartHealth::Starting)
        {
            let labels = [("broker", &*broker.config.name), ("node", &node.name), ("part", part)];
            parts.add(&labels, f64::from(health.status() != Status::Down));
        }
    }
}

/// Reports 0 for a kind of finding only if every queue and stream that could show it has been read.
fn add_findings(broker: &BrokerSnapshot, findings: &GaugeFamily) {
    let is_read =
        |node: &NodeSnapshot| node.view.is_some() || node.health.status() == Status::Standby;
    let knows_queues = broker.nodes.iter().all(is_read);
    let has_streams = broker.adapter.nodes().iter().any(|node| node.topology.is_some());
    let knows_streams = broker.layout.is_some() || !has_streams || broker.nodes.is_empty();
    let current = brokers::findings_of(broker, |_| true);
    for kind in FindingKind::iter() {
        let count = current.iter().filter(|finding| finding.kind == kind).count();
        if count > 0 || (knows_queues && knows_streams) {
            findings
                .add(&[("broker", &broker.config.name), ("kind", &kind.to_string())], count as f64);
        }
    }
}

fn add_cluster(agent: &Agent, cluster: &Cluster, gauges: &mut Gauges) {
    let size =
        gauges.unprefixed("memberlist_cluster_size", "Members that are alive, with this one");
    size.add(&[], (cluster.peers().len() + 1) as f64);
    let shards = gauges
        .unprefixed("shard_distribution", "The shards that each member owns, as this one sees it");
    for broker in agent.brokers.iter() {
        let Some(assignment) =
            broker.cluster_state.as_ref().map(|cluster_state| cluster_state.assignment())
        else {
            continue;
        };
        for member in &assignment.table.members {
            shards.add(
                &[("broker", &broker.config.name), ("node", &member.name)],
                assignment.table.shards_of(member) as f64,
            );
        }
    }
}

fn add_depths(broker: &BrokerSnapshot, messages: &GaugeFamily, dead_letters: &GaugeFamily) {
    let views = broker.current_views();
    let queues = views.iter().flat_map(|(_, view)| view.snapshot.queues()).map(|(_, queue)| queue);
    let mut lasting: Vec<_> = queues.filter(|queue| queue.kind != QueueKind::Temporary).collect();
    lasting.sort_by_key(|queue| std::cmp::Reverse(queue.counters.depth));
    for queue in lasting.into_iter().take(MAX_QUEUE_SERIES) {
        let labels = [("broker", &*broker.config.name), ("queue", &*queue.name)];
        messages.add(&labels, queue.counters.depth as f64);
        if queue.kind.is_dlq() {
            dead_letters.add(&labels, queue.counters.depth as f64);
        }
    }
}
