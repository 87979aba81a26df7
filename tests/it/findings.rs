//! Sick and healthy one-way traffic on each real broker, with no route declared.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::agent::Agent;
use crate::support::artemis::Artemis;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::Rabbit;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

const IGNORE: &str = "ignore = ['oneway.archive*']";

/// Keeps filling the queues, until they have the `expected` findings, and fails if they had any other.
/// Returns the findings as text.
fn await_findings(agent: &Agent, mut fill: impl FnMut(), expected: &[&str]) -> String {
    let mut seen = BTreeSet::new();
    let read = || {
        fill();
        let mut all = agent.get("findings")["findings"].as_array().unwrap().clone();
        all.retain(|it| it["subject"].as_str().unwrap().starts_with("oneway."));
        let named =
            all.iter().map(|it| format!("{} {}", it["kind"], it["subject"]).replace('"', ""));
        let named = BTreeSet::from_iter(named);
        seen.extend(named.clone());
        (named, json!(all).to_string())
    };
    let (_, messages) = until(read, |(named, _)| expected.iter().all(|it| named.contains(*it)));
    assert_eq!(Vec::from_iter(seen), expected);
    messages
}

/// Adds ten messages to each queue, and paces the traffic.
fn fill(workload: &mut Workload, verb: &str, queues: &[&str]) {
    for queue in queues {
        workload.run(&format!("{verb}=oneway.{queue} count=10"));
    }
    workload.run("pause ms=300");
}

#[test]
fn on_rabbitmq_a_growing_backlog_and_a_loop_are_found_and_delay_queues_are_not() {
    let vhost = Rabbit::shared().vhost("oneway");
    let mut workload = vhost.workload();
    let declare = |name, arguments| {
        vhost.put("queues", name, json!({"durable": true, "arguments": arguments}))
    };
    declare("oneway.slow", json!({"x-max-length": 100_000}));
    declare(
        "oneway.in-an-hour",
        json!({"x-message-ttl": 3_600_000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "oneway.healthy"}),
    );
    workload.run(
        "declare queue=oneway.healthy\ndeclare queue=oneway.loop\ndeclare queue=oneway.DQ\ndeclare queue=oneway.archive
        responder name=slow queue=oneway.slow delay=1000 prefetch=1
        responder name=healthy queue=oneway.healthy
        responder name=loop queue=oneway.loop mode=requeue delay=100
        responder name=due queue=oneway.DQ mode=hang
        fill queue=oneway.loop",
    );
    until(
        || vhost.rabbit.get(&format!("queues/{}/oneway.healthy", vhost.path)),
        |it| it["consumers"] == 1,
    );
    let agent = vhost.agent(IGNORE);
    let queues = ["slow", "healthy", "in-an-hour", "DQ", "archive"];
    let expected = ["BACKLOG_GROWING oneway.slow", "REDELIVERY_LOOP oneway.loop"];
    let found = await_findings(&agent, || fill(&mut workload, "fill queue", &queues), &expected);
    assert_says(found, &["will reach its limit of 100000", "had 0 acknowledgements"]);
}

#[test]
fn on_artemis_a_growing_backlog_is_found_and_a_retry_queue_is_not() {
    let broker = Artemis::shared();
    let (agent, mut workload) = (Agent::observing(broker, IGNORE), Workload::on(broker));
    workload.run(
        "responder name=slow queue=oneway.slow delay=1000\nresponder name=healthy queue=oneway.healthy",
    );
    let queues = ["slow", "healthy", "retry.30s", "archive"];
    let fill = || fill(&mut workload, "fill queue", &queues);
    assert_says(
        await_findings(&agent, fill, &["BACKLOG_GROWING oneway.slow"]),
        &["its consumers took"],
    );
}

#[test]
fn on_kafka_groups_that_are_stuck_gone_or_slow_are_found_on_any_topic() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    let topics = ["stuck", "gone", "slow", "healthy", "a-retry-1000", "archive"];
    for name in topics {
        let delay = if name == "slow" { 20 } else { 0 };
        workload.run(&format!(
            "topic name=oneway.{name}
            responder name={name} queue=oneway.{name} group=oneway.{name} mode=ignore delay={delay}
            produce topic=oneway.{name}"
        ));
        let group = || workload.run(&format!("group name=oneway.{name}"));
        until(group, |it| it["committed"][format!("oneway.{name}-0")] == 1);
    }
    workload.run(
        "stop name=stuck\nstop name=gone\nstop name=a-retry-1000\nstop name=archive
        responder name=hung queue=oneway.stuck group=oneway.stuck mode=hang",
    );
    let agent = kafka.agent(IGNORE);
    let expected =
        ["BACKLOG_GROWING oneway.slow", "NO_CONSUMER oneway.gone", "STALLED oneway.stuck"];
    let fill = || {
        workload.run("produce topic=oneway.slow count=400");
        fill(&mut workload, "produce topic", &topics);
    };
    let found = await_findings(&agent, fill, &expected);
    assert_says(found, &["on partition 0 of oneway.stuck", "the lag of group oneway.slow"]);
}
