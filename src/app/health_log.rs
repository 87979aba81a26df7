//! Logs changes in the brokers' health.

use std::sync::Arc;

use anyhow::anyhow;
use foldhash::HashMap;
use tokio::sync::watch;

use crate::actors::WatchedBroker;
use crate::brokers::health::{PartHealth, Status};

/// Logs each change of health once. Returns only if every node refuses the agent before any
/// connection has worked.
pub async fn keep(
    brokers: &[Arc<WatchedBroker>],
    greeting: &str,
    changed: &mut watch::Receiver<()>,
) -> anyhow::Error {
    let mut reported = HashMap::<(usize, String, String), String>::default();
    let mut greeting = Some(greeting);
    let mut has_connected = false;
    loop {
        let nodes: Vec<_> = brokers
            .iter()
            .enumerate()
            .flat_map(|(index, broker)| {
                broker.adapter.health().into_iter().map(move |node| (index, node))
            })
            .collect();
        has_connected |= nodes.iter().any(|(_, node)| node.connection == PartHealth::Working);
        let refusals = nodes.iter().map(|(_, node)| match &node.connection {
            PartHealth::Failing(error) if error.is_permanent() => Some(error),
            _ => None,
        });
        if let Some(refusals) = refusals.collect::<Option<Vec<_>>>().filter(|_| !has_connected) {
            return anyhow!(refusals[0].clone());
        }

        // Held back until the first attempts end, so that a refusal is the only line printed.
        if nodes.iter().all(|(_, node)| node.connection != PartHealth::Starting)
            && let Some(greeting) = greeting.take()
        {
            tracing::info!("{greeting}");
        }

        for (index, node) in nodes.iter().filter(|_| greeting.is_none()) {
            let mut is_changed = |part: &str, line: &String| {
                reported.insert((*index, node.name.clone(), part.to_owned()), line.clone()).as_ref()
                    != Some(line)
            };
            let broker = &brokers[*index].config.name;
            let mut is_troubled = false;
            for (part, health) in node.all_parts() {
                let PartHealth::Failing(error) = health else {
                    is_changed(part, &String::new());
                    continue;
                };
                is_troubled = true;
                if is_changed(part, &error.to_string()) {
                    tracing::warn!("broker {broker}: {error}");
                }
            }

            let line = match (node.status(), &node.connection) {
                (Status::Observing, _) => format!(
                    "observing {}{}",
                    node.name,
                    node.version.as_ref().map(|it| format!(", version {it}")).unwrap_or_default()
                ),
                (_, PartHealth::Standby(why)) => format!("{} is on standby: {why}", node.name),
                _ if is_troubled => String::new(),
                _ => continue,
            };
            if is_changed("node", &line) && !line.is_empty() {
                tracing::info!("broker {broker}: {line}");
            }
        }
        if changed.changed().await.is_err() {
            std::future::pending().await
        }
    }
}
