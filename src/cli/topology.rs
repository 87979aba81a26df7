//! `brokerscope topology`

use super::repair::{arguments, connect};
use super::text;
use crate::api::views::{Findings, Stream, Topology};
use crate::model::explain::diagnostics::NoteKind;
use crate::model::explain::plural::counted;
use crate::model::topology::{LayoutKind, LayoutSource, Role};

const CHANGES_SHOWN: usize = 10;

pub async fn show(place: arguments::Place) -> anyhow::Result<()> {
    let (client, broker) = connect(place).await?;
    let topology: Topology = client.get(&["brokers", &broker, "topology"], &[]).await?;
    let Findings { mut findings, .. } = client.get(&["findings"], &[]).await?;
    findings.retain(|it| it.broker == broker && it.is_of_topology());
    client.print(&topology, |topology| {
        let changes = topology.changes.iter().take(CHANGES_SHOWN);
        let changes =
            changes.map(|it| vec![text::time(&it.at), it.stream.clone(), it.change.clone()]);
        text::paragraphs([
            table(topology),
            groups(topology),
            text::findings(&findings),
            text::table(&[], changes),
            text::notes("", &topology.notes),
        ])
    })?;
    let is_unread = topology.notes.iter().any(|note| note.kind == NoteKind::BrokerNotObserved);
    anyhow::ensure!(
        topology.source.is_some() || !is_unread,
        "the topology of broker {broker} is unknown, as it cannot be read; run `brokerscope doctor`"
    );
    Ok(())
}

/// A row for each stream, and a column for each node.
fn table(Topology { nodes, streams, source, kind, .. }: &Topology) -> String {
    let Some(kind) = kind else { return String::new() };
    let (subject, if_none, absent) = match kind {
        LayoutKind::Partitions => ("PARTITION", "This cluster has no topics.", "OUT OF SYNC"),
        LayoutKind::Streams => ("STREAM", "This virtual host has no streams.", "OFFLINE"),
    };
    if streams.is_empty() {
        return if_none.to_owned();
    }
    let mut names: Vec<&String> = nodes
        .iter()
        .map(|node| &node.name)
        .chain(streams.iter().flat_map(|it| &it.offline))
        .collect();
    names.sort();
    names.dedup();
    let heading =
        [subject].into_iter().chain(names.iter().map(|name| name.as_str())).map(str::to_owned);
    let rows = streams.iter().map(|stream| {
        [stream.name.clone()]
            .into_iter()
            .chain(names.iter().map(|node| cell(stream, node, absent)))
            .collect()
    });
    let table = text::table(&[], [heading.collect()].into_iter().chain(rows));
    if *source == Some(LayoutSource::Management) {
        return format!(
            "{table}\nThis is the management API's word, as the Stream protocol did not answer."
        );
    }
    table
}

fn groups(Topology { groups, .. }: &Topology) -> String {
    let rows = groups.iter().map(|group| {
        vec![
            group.name.clone(),
            group.topic.clone(),
            group.members.to_string(),
            text::or_none(group.lag),
        ]
    });
    if groups.is_empty() {
        String::new()
    } else {
        text::table(&["GROUP", "TOPIC", ">MEMBERS", ">LAG, AT MOST"], rows)
    }
}

fn cell(stream: &Stream, node: &String, absent: &str) -> String {
    let part = if stream.leader.as_ref() == Some(node) {
        "LEADER"
    } else if stream.replicas.contains(node) {
        "replica"
    } else if stream.offline.contains(node) {
        absent
    } else {
        text::NONE
    };
    let clients = [Role::Producer, Role::Consumer].into_iter().filter_map(|role| {
        let here =
            stream.clients.iter().filter(|client| client.role == role && client.node == *node);
        let count: u64 = here.map(|client| client.count).sum();
        (count > 0).then(|| format!(", {}", counted(count, &role.to_string().to_lowercase())))
    });
    clients.fold(part.to_owned(), |cell, clients| cell + &clients)
}
