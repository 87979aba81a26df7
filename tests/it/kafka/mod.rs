//! Kafka, with Spring Kafka and its own Java clients on the other side.

mod access;
mod calls;
mod cluster;
mod compaction;
mod conventions;
mod copies;
mod dead_letters;
mod frameworks;
mod interruptions;
mod oddities;
mod replays;
mod trials;

use serde_json::{Value, json};

use crate::support::agent::{Agent, count_by, distinct, route};
use crate::support::kafka::Kafka;
use crate::support::truth::{is_true, wait_for_full_coverage, wait_for_truth};
use crate::support::workload::Workload;

const CALLS: usize = 2_000;

/// Starts calls on `<name>.request` over several partitions, of which 4% are never answered.
fn start_calls(workload: &mut Workload, name: &str, rate: u32, deadline_ms: u32) {
    workload.run(&format!(
        "topic name={name}.request partitions=6
        topic name={name}.reply partitions=3
        responder name={name}.responder queue={name}.request drop-every=25
        caller name={name} reply={name}.reply
        send caller={name} queue={name}.request count={CALLS} rate={rate} timeout={deadline_ms} background=true"
    ));
}

/// Returns the flows, once each call of `start_calls` has just one, with the true verdict.
#[track_caller]
fn assert_all_true(agent: &Agent, workload: &mut Workload, name: &str) -> Vec<Value> {
    workload.run(&format!("await caller={name} within=120000"));
    wait_for_truth(agent, &format!("{name}.request"), workload, is_true);
    let flows = agent.sql("SELECT * FROM flows");
    assert_eq!((flows.len(), distinct(&flows, "state")), (CALLS, "COMPLETED TIMED_OUT".into()));
    assert!(count_by(&flows, "state")["TIMED_OUT"] <= CALLS / 25);
    wait_for_full_coverage(agent, CALLS);
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps"), [(); 0].map(|()| Value::Null));
    // A verdict that was wrong for a while would have been amended.
    assert!(!agent.metrics().contains("flow_amendments_total{"), "{}", agent.metrics());
    flows
}

/// What `topics` or `groups` lists.
fn names(workload: &mut Workload, kind: &str) -> Vec<String> {
    serde_json::from_value(workload.run(kind)[kind].take()).unwrap()
}

fn records(workload: &mut Workload, topic: &str) -> Vec<Value> {
    serde_json::from_value(workload.run(&format!("read topic={topic}"))["records"].take()).unwrap()
}

fn values(workload: &mut Workload, topic: &str) -> Vec<String> {
    let value = |record: &Value| record["value"].as_str().unwrap_or("null").to_owned();
    records(workload, topic).iter().map(value).collect()
}

fn end_offsets(workload: &mut Workload, topic: &str) -> u64 {
    let partitions = workload.run(&format!("offsets topic={topic}"))["partitions"].take();
    partitions.as_array().unwrap().iter().map(|it| it["high"].as_u64().unwrap()).sum()
}

/// An agent that traces nothing, on the shared broker.
fn repairing() -> (Agent, Workload) {
    let kafka = Kafka::shared();
    (kafka.agent(&route("nothing", "1s")), kafka.workload())
}

#[track_caller]
fn replay(agent: &Agent, topic: &str, select: Value) -> Value {
    agent.run_job(&agent.preview(json!({"action": "replay", "queue": topic, "select": select})))
}

/// The `headers` option of `produce` for a dead letter of Kafka Connect.
fn failed_at(topic: &str, partition: u32, offset: &str) -> String {
    let prefix = "__connect.errors";
    format!(
        "headers={prefix}.topic:{topic},{prefix}.partition:{partition},{prefix}.offset:{offset},{prefix}.exception.class.name:Boom"
    )
}

/// The `headers` option of `produce` for requests with the ids `<tag>-0` and so on.
fn asking(reply_topic: &str, tag: &str) -> String {
    format!("headers=kafka_replyTopic:{reply_topic},kafka_correlationId:{tag}-{{n}}")
}

fn answering(tag: &str) -> String {
    format!("headers=kafka_correlationId:{tag}-{{n}}")
}
