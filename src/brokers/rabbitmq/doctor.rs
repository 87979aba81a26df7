//! Tries what the agent would do, short of turning tracing on or reading any application's queue.

use super::RabbitMq;
use super::permissions::{self, RepairQueues};
use crate::brokers::checks::Check;
use crate::brokers::health::PartHealth;
use crate::brokers::{BrokerError, NodeStatus, Notifications, StatsSource, Topology};
use crate::model::Name;
use crate::model::explain::plural::{agreeing, counted};
use crate::model::flow::Capture;

/// Limits on the checks, as each exchange, queue or target costs a few management calls.
const EXCHANGES_READ: usize = 100;
const DEAD_LETTER_QUEUES_TRIED: usize = 20;
const TARGETS_TRIED: usize = 50;
const MAKE_USER: &str = "make a login for the agent with these";

pub async fn run_checks(adapter: &RabbitMq) -> Vec<Check> {
    let mut checks = Vec::new();
    if let Err(check) = run(adapter, &mut checks).await {
        checks.push(*check);
    }
    let mut refused =
        checks.iter_mut().filter(|check| check.remedy.as_deref() == Some(permissions::REMEDY));
    if let Some(check) = refused.next() {
        let capture = if check.name == "tap" { Capture::Tap } else { adapter.config.capture };
        check.remedy = Some(MAKE_USER.to_owned());
        check.lines = Some(permissions::for_capture(&adapter.connection.cluster, capture));
    }
    checks
}

/// Runs the checks in order, and stops at a failure that makes the rest pointless.
async fn run(adapter: &RabbitMq, checks: &mut Vec<Check>) -> Result<(), Box<Check>> {
    let link =
        adapter.connection.link().await.map_err(|error| Check::failed("connection", &error))?;
    let session = &link.session;
    let vhost = &adapter.management.vhost;
    checks.push(Check::ok(
        "connection",
        format!("logged in to virtual host {vhost:?} at {} as {}", session.endpoint, session.who),
    ));

    let events =
        async { adapter.notifications.subscribe(&Default::default()).await?.collect().await };
    checks.push(events.await.map_or_else(
        |error| Check::lacking("notifications", &error),
        |_| Check::ok("notifications", "responders are seen to come and go"),
    ));

    let node_status =
        adapter.stats.snapshot().await.map_err(|error| Check::failed("counters", &error))?;
    if let NodeStatus::Active { snapshot, .. } = node_status {
        checks.push(Check::ok(
            "counters",
            format!("{} listed", agreeing(snapshot.addresses.len(), "queue is", "queues are")),
        ));
    }
    checks.push(streams(adapter).await.unwrap_or_else(|error| Check::lacking("streams", &error)));
    match adapter.config.capture {
        Capture::Tap => {
            checks.push(tap(adapter).await.unwrap_or_else(|it| Check::failed("tap", &it)))
        }
        Capture::Sample => {
            checks.push(tap(adapter).await.unwrap_or_else(|it| Check::lacking("tap", &it)))
        }
        Capture::Wire => {}
    }
    dead_letters(adapter, checks)
        .await
        .map_err(|error| Check::lacking("dead letters", &error).into())
}

async fn streams(adapter: &RabbitMq) -> Result<Check, BrokerError> {
    let layout = adapter.streams.layout().await?;
    let Some(first) = layout.streams.keys().next() else {
        return Ok(Check::ok("streams", "this virtual host has none"));
    };
    if let Some(PartHealth::Failing(error)) = adapter.streams.health() {
        return Err(error);
    }
    adapter.streams.try_placement(first).await?;
    let streams = layout.streams.len();
    let nodes = layout.nodes.len();
    Ok(Check::ok(
        "streams",
        format!(
            "{streams} on {nodes}; the right nodes of {first} can be reached",
            nodes = counted(nodes, "node")
        ),
    ))
}

async fn tap(adapter: &RabbitMq) -> Result<Check, BrokerError> {
    let nodes = adapter.tap.switch.look().await?;
    adapter.tap.open_feed().await?.0.close().await;
    Ok(match nodes.iter().filter(|node| node.is_tracing()).count() {
        0 => Check::ok(
            "tap",
            format!(
                "the firehose can be turned on, on {}; requests are seen only while it is",
                counted(nodes.len(), "node")
            ),
        ),
        count => Check::limited(
            "tap",
            format!(
                "tracing is on now on {count} of {}, which costs the broker even when nobody reads it",
                counted(nodes.len(), "node")
            ),
            "if no tap is running, run `brokerscope cleanup`, and where the tracing was not ours, run `rabbitmqctl trace_off` or restart the node",
        ),
    })
}

async fn dead_letters(adapter: &RabbitMq, checks: &mut Vec<Check>) -> Result<(), BrokerError> {
    adapter.stats.discovery.learn(EXCHANGES_READ).await?;
    let mut queues = Vec::from_iter(adapter.stats.discovery.queues().iter().cloned());
    queues.sort();
    checks.push(Check::ok(
        "dead letters",
        format!(
            "{} found",
            agreeing(queues.len(), "dead-letter queue was", "dead-letter queues were")
        ),
    ));
    for queue in queues.iter().take(DEAD_LETTER_QUEUES_TRIED) {
        if let Err(error) = adapter.dead_letters.admit(queue).await {
            checks.push(Check::lacking("dead letters", &error));
        }
    }
    checks.extend(repairs(adapter, &queues).await?);
    Ok(())
}

/// Tries the permissions for a replay from each dead-letter queue to the queues that feed it.
async fn repairs(adapter: &RabbitMq, sources: &[Name]) -> Result<Option<Check>, BrokerError> {
    let mut queues =
        RepairQueues { sources: sources.iter().cloned().collect(), ..Default::default() };
    let mut refusal = None;
    for source in sources {
        for target in adapter.stats.discovery.feeders(source) {
            let is_new = queues.targets.insert(target.name.clone());
            if is_new && refusal.is_none() && queues.targets.len() <= TARGETS_TRIED {
                match adapter.dead_letters.check_permissions(source, &target.name).await {
                    Err(error) if error.is_permanent() => refusal = Some(error),
                    checked => checked?,
                }
            }
        }
    }
    Ok(refusal.map(|error| {
        let lines =
            permissions::for_repairs(&adapter.connection.cluster, adapter.config.capture, &queues);
        Check { remedy: Some(MAKE_USER.to_owned()), ..Check::lacking("repairs", &error) }
            .with_lines(lines)
    }))
}
