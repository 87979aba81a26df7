//! The members, their shards and what they read.

use axum::Json;

use super::relay::IsRelayed;
use super::{Agent, Shared, views};
use crate::cluster::{Cluster, Refusal};
use crate::config::DEFAULT_SHARDS;
use crate::model::cluster::Member;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::query::snapshot::Depth;

/// The members as this agent sees them. An agent that is alone is the only one.
#[utoipa::path(get, path = "/api/v1/cluster", operation_id = "cluster", responses((status = 200, body = views::Cluster)))]
pub async fn show(agent: Shared, relayed: IsRelayed) -> Json<views::Cluster> {
    let cluster_snapshot = agent.queries.cluster_snapshot(Depth::Health).await;
    let reads = |member: Option<&Member>| {
        let of_brokers = cluster_snapshot.brokers.iter().flat_map(|broker| {
            let own = broker
                .nodes
                .iter()
                .filter(move |node| node.reader.as_ref().map(|it| &it.0) == member);
            own.map(|node| views::Reading {
                broker: broker.config.name.to_string(),
                node: node.health.name.clone(),
            })
        });
        of_brokers.collect()
    };
    let alone = views::Member {
        name: agent.config.agent.name.clone(),
        address: None,
        shards: DEFAULT_SHARDS as usize,
        is_self: true,
        is_linked: true,
        forwarding: false,
        reads: reads(None),
    };
    let Some(cluster) = &agent.cluster else {
        return Json(views::Cluster { members: vec![alone], notes: Vec::new() });
    };

    let peers = cluster.peers().into_iter().map(|(peer, metadata)| (peer, metadata.forwards));
    let mut members: Vec<_> =
        peers.chain([(cluster.own.clone(), cluster.config.forwarding)]).collect();
    members.sort();
    let members = members.iter().map(|(member, forwarding)| {
        let shards = agent
            .brokers
            .iter()
            .filter_map(|it| Some(it.cluster_state.as_ref()?.assignment().table.shards_of(member)));
        views::Member {
            name: member.name.to_string(),
            address: Some(member.address.to_string()),
            shards: shards.max().unwrap_or(0),
            is_self: *member == cluster.own,
            is_linked: *member == cluster.own || cluster.link(member).is_some(),
            forwarding: *forwarding,
            reads: reads(Some(member)),
        }
    });
    let mut members: Vec<_> = members.collect();

    for (broker, theirs) in agent.call_listers::<views::Cluster>("cluster", relayed).await {
        for seen in theirs.members {
            let Some(member) = members.iter_mut().find(|it| it.address == seen.address) else {
                continue;
            };
            member.shards = member.shards.max(seen.shards);
            member.reads.extend(seen.reads.into_iter().filter(|it| *it.broker == *broker));
        }
    }

    let refusals = cluster
        .recent_refusals()
        .into_iter()
        .map(|Refusal { cause, remedy }| Note::new(NoteKind::Cluster, cause, remedy));
    Json(views::Cluster { members, notes: notes(&agent).into_iter().chain(refusals).collect() })
}

/// Notes on the problems that keep the members from working together.
pub fn notes(agent: &Agent) -> Vec<Note> {
    agent.cluster.iter().flat_map(|cluster| problem_notes(agent, cluster)).collect()
}

fn problem_notes(agent: &Agent, cluster: &Cluster) -> Vec<Note> {
    let peers = cluster.peers();
    let mut notes = Vec::new();
    let mut note =
        |message: String, remedy: &str| notes.push(Note::new(NoteKind::Cluster, message, remedy));
    for (peer, _) in peers.iter().filter(|(peer, _)| cluster.link(peer).is_none()) {
        let message = format!(
            "member {} gossips, but has no link with this one, and so gets no flows from it",
            peer.name
        );
        note(
            message,
            "none is needed if it is just starting or stopping; otherwise see both logs, and check that TCP gets through",
        );
    }

    let mut not_forwarding: Vec<&str> = peers
        .iter()
        .filter(|(_, metadata)| !metadata.forwards)
        .map(|(peer, _)| &*peer.name)
        .collect();
    if !cluster.config.forwarding {
        not_forwarding.push(&cluster.own.name);
    }
    not_forwarding.sort_unstable();
    if !not_forwarding.is_empty() && !peers.is_empty() {
        let message = format!(
            "forwarding is off on {}, so a request and a reply that different members see stay apart",
            not_forwarding.join(", ")
        );
        note(message, "set cluster.forwarding = true on every member");
    }

    for (broker, cluster_state) in
        agent.brokers.iter().filter_map(|it| Some((&it.config.name, it.cluster_state.as_ref()?)))
    {
        let assignment = cluster_state.assignment();
        for member in &assignment.roles.route_mismatch {
            let message = format!(
                "member {} declares other routes on broker {broker}, and only those that both declare are traced in full",
                member.name
            );
            note(message, "give every member the same [[broker.route]] sections");
        }
        for member in &assignment.roles.cluster_id_mismatch {
            note(
                format!("member {} has another cluster under the name {broker}", member.name),
                "give different brokers different names",
            );
        }
    }
    notes
}
