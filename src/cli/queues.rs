//! `brokerscope queues`

use anyhow::bail;

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{Broker, Brokers, Findings, Queue, Queues};
use crate::brokers::health::Status;
use crate::model::capture::responders::consumer_name;
use crate::model::explain::plural::counted;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::text::printable;

const CONSUMERS_NAMED: usize = 2;

pub async fn show(options: arguments::Queues) -> anyhow::Result<()> {
    let client = Client::new(options.agent)?;
    let Brokers { brokers, partial_result } = client.get(&["brokers"], &[]).await?;
    let names = options.broker.map_or_else(
        || brokers.iter().map(|broker| broker.name.clone()).collect(),
        |name| vec![name],
    );
    let mut all = Queues { queues: Vec::new(), exact: true, partial_result };
    for name in &names {
        let Queues { queues, exact, .. } = client.get(&["brokers", name, "queues"], &[]).await?;
        all.queues.extend(queues);
        all.exact &= exact;
    }
    let Findings { mut findings, .. } = client.get(&["findings"], &[]).await?;
    findings.retain(|finding| names.contains(&finding.broker));

    client.print(&all, |all| {
        let mut parts = Vec::new();
        for broker in brokers.iter().filter(|broker| names.contains(&broker.name)) {
            parts.push(heading(broker));
            parts.push(table(
                broker,
                all.queues.iter().filter(|queue| queue.broker == broker.name),
                options.all,
            ));
        }
        parts.push(text::findings(&findings));
        text::paragraphs(parts)
    })?;

    let is_listed = |broker: &Broker| {
        all.queues.iter().any(|queue| queue.broker == broker.name)
            || broker.status == Status::Standby
            || broker.parts.get("topology").is_some_and(|part| part.status != Status::Down)
    };
    match brokers.iter().find(|broker| names.contains(&broker.name) && !is_listed(broker)) {
        Some(Broker { name, .. }) => {
            bail!(
                "the queues of broker {name} are unknown, as it cannot be read; run `brokerscope doctor`"
            )
        }
        None => Ok(()),
    }
}

fn heading(broker: &Broker) -> String {
    let mut lines = vec![format!("{} ({}): {}", broker.name, broker.kind, broker.status)];
    for node in &broker.nodes {
        let details = node.parts.values().filter_map(|part| part.detail.as_ref());
        lines.extend(details.map(|detail| format!("  {} is {}: {detail}", node.name, node.status)));
    }
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn table<'a>(
    broker: &Broker,
    queues: impl Iterator<Item = &'a Queue>,
    with_temporary: bool,
) -> String {
    let (shown, hidden): (Vec<_>, Vec<_>) =
        queues.partition(|queue| with_temporary || queue.kind != QueueKind::Temporary);
    let mut headings =
        vec!["QUEUE", ">DEPTH", ">IN DELIVERY", ">IN/S", ">OUT/S", ">CONSUMERS", "CONSUMED BY"];
    let has_several_nodes = broker.nodes.len() > 1;
    if has_several_nodes {
        headings.push("NODE");
    }
    let rows = shown.iter().map(|queue| {
        let load = &queue.load;
        let mut row =
            vec![queue.name.clone(), load.depth.to_string(), load.in_delivery.to_string()];
        row.extend([
            text::rate(load.in_per_second),
            text::rate(load.out_per_second),
            load.consumers.to_string(),
            consumers(queue),
        ]);
        if has_several_nodes {
            row.push(queue.node.clone());
        }
        row
    });
    let table = if shown.is_empty() { String::new() } else { text::table(&headings, rows) };
    if hidden.is_empty() {
        table
    } else {
        format!("{table}\nand {}; --all shows them", counted(hidden.len(), "temporary queue"))
    }
}

fn consumers(queue: &Queue) -> String {
    let named = queue.consumed_by.iter().take(CONSUMERS_NAMED);
    let mut names: Vec<String> =
        named.map(|it| consumer_name(it.user.as_deref(), &it.remote_address)).collect();
    if queue.consumed_by.len() > CONSUMERS_NAMED {
        names.push("…".to_owned());
    }
    names.join(", ")
}
