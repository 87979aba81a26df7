//! Where a broker's streams and their clients are.

use std::collections::BTreeMap;

use axum::Json;

use super::problem::Path;
use super::{Answer, Problem, Shared, stats, views};
use crate::model::Name;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::topology::{Change, Layout, natural_order};
use crate::query::snapshot::Depth;

const CHANGES_SHOWN: u32 = 50;

/// Each stream's leader, replicas and clients, and the latest changes.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/topology", operation_id = "topology", params(("broker" = String, Path)),
    responses((status = 200, body = views::Topology), (status = 404, body = Problem))
)]
pub async fn show(agent: Shared, Path(name): Path<String>) -> Answer<views::Topology> {
    let cluster_snapshot = agent.queries.cluster_snapshot(Depth::Queues).await;
    let broker = cluster_snapshot.broker(&name).ok_or_else(|| agent.no_such_broker(&name))?;
    let mut topology = views::Topology::default();
    let nodes = broker.adapter.nodes();
    if nodes.iter().all(|node| node.topology.is_none()) {
        let describe = |name: &String| views::StreamNode {
            name: name.to_string(),
            address: None,
            leaders: 0,
            replicas: 0,
        };
        topology.nodes = broker.nodes.iter().map(|node| describe(&node.health.name)).collect();
        let message = format!("broker {name} is of a kind that has no streams");
        topology.notes.push(Note::new(
            NoteKind::NoSuchAddress,
            message,
            "`brokerscope queues` shows its queues",
        ));
        return Ok(Json(topology));
    }

    topology.notes = stats::problem_notes(broker);
    let view = broker.layout.clone();
    if let Some(view) = view {
        topology.nodes = describe_nodes(&view.layout);
        topology.streams = describe_streams(&view.layout);
        let groups = view.layout.groups.iter().map(|group| views::ConsumerGroup {
            name: group.group.to_string(),
            topic: group.topic.to_string(),
            members: group.members.len(),
            lag: group.lag(),
            read_at: group.read_at.to_iso(),
        });
        topology.groups = groups.collect();
        topology.source = Some(view.layout.source);
        topology.kind = Some(view.layout.kind);
        topology.read_at = Some(view.read_at.to_iso());
    }

    let changes =
        agent.queries.read(move |reader| reader.stream_changes(&name, CHANGES_SHOWN)).await?;
    topology.changes = changes
        .into_iter()
        .map(|Change { at, stream, what }| views::StreamChange {
            at: at.to_iso(),
            stream: stream.to_string(),
            change: what,
        })
        .collect();
    Ok(Json(topology))
}

fn describe_nodes(layout: &Layout) -> Vec<views::StreamNode> {
    let nodes = layout.nodes.iter().map(|(name, address)| views::StreamNode {
        name: name.to_string(),
        address: address.as_deref().map(str::to_owned),
        leaders: layout.streams.values().filter(|it| it.leader.as_ref() == Some(name)).count(),
        replicas: layout.streams.values().filter(|it| it.replicas.contains(name)).count(),
    });
    nodes.collect()
}

fn describe_streams(layout: &Layout) -> Vec<views::Stream> {
    let mut clients = BTreeMap::<&Name, Vec<views::StreamClient>>::new();
    for client in &layout.clients {
        clients.entry(&client.stream).or_default().push(views::StreamClient {
            name: client.name.to_string(),
            role: client.role,
            node: client.node.to_string(),
            count: client.count,
        });
    }
    let streams = layout.streams.iter().map(|(name, members)| views::Stream {
        name: name.to_string(),
        leader: members.leader.as_deref().map(str::to_owned),
        replicas: members.replicas.iter().map(ToString::to_string).collect(),
        offline: members.offline.iter().map(ToString::to_string).collect(),
        clients: clients.remove(name).unwrap_or_default(),
    });
    let mut streams: Vec<_> = streams.collect();
    streams.sort_by(|left, right| natural_order(&left.name).cmp(&natural_order(&right.name)));
    streams
}
