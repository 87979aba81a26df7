//! Tries what the agent would do: it reads a few records, and writes nothing.

use std::sync::Arc;

use futures_util::future::join_all;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::client::Isolation;
use super::connection::{Link, reach};
use super::native::{Feed, Fetched};
use super::range_scan::OffsetRanges;
use super::{Kafka, errors, permissions};
use crate::brokers::checks::Check;
use crate::brokers::{BrokerError, Topology};
use crate::clock;
use crate::model::explain::plural::{agreeing, counted};
use crate::model::topology::PlacementChecker;

/// The most rounds of topic discovery. Each round samples only some of the topics.
const ROUNDS: usize = 10;
const TOPICS_NAMED: usize = 10;

pub async fn run_checks(adapter: &Kafka) -> Vec<Check> {
    let mut checks = Vec::new();
    if let Err(check) = run(adapter, &mut checks).await {
        checks.push(*check);
    }
    checks
}

/// Runs the checks, and stops at a failure that makes the rest pointless.
async fn run(adapter: &Kafka, checks: &mut Vec<Check>) -> Result<(), Box<Check>> {
    let cluster = &adapter.connection.cluster;
    let link =
        adapter.connection.link().await.map_err(|error| Check::failed("connection", &error))?;
    let login = cluster.sasl.as_ref().map(|sasl| format!(" {}", sasl.describe()));
    let brokers = link.metadata().brokers.len();
    checks.push(Check::ok(
        "connection",
        format!(
            "reached a cluster of {brokers}{}",
            login.unwrap_or_default(),
            brokers = counted(brokers, "broker")
        ),
    ));
    let reached =
        join_all(link.metadata().brokers.iter().map(|(id, address)| reach(*id, address))).await;
    checks.extend(
        reached.iter().filter_map(|it| Some(Check::failed("connection", it.as_ref().err()?))),
    );

    let offset_snapshot = adapter
        .stats
        .offset_snapshot(&link)
        .await
        .map_err(|error| Check::failed("topics", &error))?;
    let grant = |name, message, right| {
        Check::limited(name, message, "if there should be some, grant this")
            .with_lines(permissions::grant(cluster, right))
    };
    checks.push(match offset_snapshot.watermarks.len() {
        0 => grant(
            "topics",
            "no topic is listed: there is none, or the user's ACLs allow none",
            permissions::READ_TOPICS,
        ),
        count => Check::ok(
            "topics",
            format!("{count} listed", count = agreeing(count, "topic is", "topics are")),
        ),
    });
    if let Ok(layout) = adapter.stats.layout().await {
        let findings = PlacementChecker::default().findings(&layout, clock::now());
        checks.extend(
            findings
                .into_iter()
                .take(TOPICS_NAMED)
                .map(|it| Check::limited("partitions", it.message, it.remedy)),
        );
    }

    let metadata = link.metadata();
    let groups = link.client.ask(move |client| {
        metadata
            .brokers
            .keys()
            .map(|broker| Ok(client.group_names(*broker)?.len()))
            .sum::<Result<usize, _>>()
    });
    checks.push(match groups.await {
        Ok(0) => grant("groups", "no consumer group is listed, so no lag is shown: there is none, or the user's ACLs allow none", permissions::DESCRIBE_GROUPS),
        Ok(groups) => Check::ok("groups", format!("{groups} listed", groups = agreeing(groups, "consumer group is", "consumer groups are"))),
        Err(code) => Check::lacking("groups", &errors::of_request("list the groups", code)),
    });

    let rules = &adapter.config.routes.get();
    let traced = rules.declared.iter().filter(|rule| rule.expect_replies > 0);
    let globs = traced.flat_map(|rule| [&rule.request].into_iter().chain(&rule.replies));
    let declared: Vec<&str> = globs.filter_map(|glob| glob.literal()).collect();
    for topic in declared {
        checks.push(match try_reading(adapter, &link, topic).await {
            Ok(()) => Check::ok("routes", format!("topic {topic} can be read")),
            Err(error) => Check::failed("routes", &error),
        });
    }

    for _ in 0..ROUNDS {
        if adapter.discovery.discover(&link, &offset_snapshot.watermarks).await {
            break;
        }
    }
    let discovered = adapter.discovery.discovered();
    checks.extend(
        discovered.refused.values().take(TOPICS_NAMED).map(|error| Check::lacking("routes", error)),
    );
    let found: Vec<&str> =
        discovered.requests.iter().take(TOPICS_NAMED).map(|name| &**name).collect();
    if !found.is_empty() {
        checks.push(Check::ok(
            "routes",
            format!(
                "{} requests: {}",
                agreeing(discovered.requests.len(), "topic holds", "topics hold"),
                found.join(", ")
            ),
        ));
    } else if rules.discovers() {
        let remedy = "if the callers' framework is not a built-in one, declare a [[broker.route]] with `reply_header` and `correlation_header`";
        checks.push(Check::limited(
            "routes",
            "no topic's latest records name a reply topic",
            remedy,
        ));
    }

    for topic in &adapter.config.dead_letter_queues {
        if topic.contains(['*', '?', '#']) {
            continue;
        }
        if let Err(error) = try_reading(adapter, &link, topic.trim()).await {
            checks.push(Check::lacking("dead letters", &error));
        }
    }
    let dead = offset_snapshot
        .watermarks
        .keys()
        .filter(|topic| adapter.discovery.is_dead_letter_topic(topic));
    checks.push(Check::ok(
        "dead letters",
        format!(
            "{} found",
            agreeing(dead.count(), "dead-letter topic was", "dead-letter topics were")
        ),
    ));
    Ok(())
}

/// Fetches from the end of a partition, which takes the right to read even where it is empty.
async fn try_reading(adapter: &Kafka, link: &Arc<Link>, topic: &str) -> Result<(), BrokerError> {
    let ranges = OffsetRanges::existing(link, topic).await?;
    let client = adapter.connection.browser(link, Isolation::Committed)?;
    let end = ranges.offsets.first().map_or(0, |held| held.end);
    let error = |code| errors::of_topic(topic, "Read", code);
    let mut feed = Feed::open(&client, topic, 0, end).map_err(error)?;
    let answer = async {
        loop {
            match feed.poll(|_| ()) {
                Fetched::Record(()) | Fetched::End(_) => return Ok(()),
                Fetched::Failed(code) => return Err(code),
                Fetched::Nothing => tokio::time::sleep(std::time::Duration::from_millis(5)).await,
            }
        }
    };
    let answer = tokio::time::timeout(super::client::TIMEOUT * 2, answer).await;
    answer.unwrap_or(Err(Code::OperationTimedOut)).map_err(error)
}
