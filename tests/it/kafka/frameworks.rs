//! Dead letters as each framework writes them, built from its headers.

use serde_json::{Value, json};

use super::dead_letters::groups;
use super::{records, replay};
use crate::support::agent::{outcome, route};
use crate::support::kafka::Kafka;
use crate::support::until;

/// Puts two records in `holder` that failed in partition 1 of `origin` with `shop.NoStock`, and
/// replays them. The agent's one route matches neither topic, unless `config` adds one.
fn assert_found_and_replayed(config: &str, origin: &str, holder: &str, headers: &str) {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run(&format!(
        "topic name={origin} partitions=2\nproduce topic={holder} count=2 headers=tenant:north,{headers}"
    ));
    let agent = kafka.agent(&(route("nothing", "1s") + config));
    let is_listed =
        |list: &Value| list["queues"].as_array().unwrap().iter().any(|it| it["name"] == holder);
    until(|| agent.get("brokers/main/dlq"), is_listed);
    assert_eq!(groups(&agent, holder), [format!("{origin} shop.NoStock 2")]);

    assert_eq!(outcome(&replay(&agent, holder, json!({}))), "DONE 2/0/0 of 2");
    let told = |record: &Value| {
        let names = record["headers"].as_array().unwrap().iter().map(|it| it["name"].clone());
        json!([record["partition"], record["value"], Value::from_iter(names)])
    };
    let copy = |value| json!([1, value, ["tenant", "brokerscope-original-timestamp"]]);
    let copies = Vec::from_iter(records(&mut workload, origin).iter().map(told));
    assert_eq!(copies, ["message 0", "message 1"].map(copy));
}

#[test]
fn quarkus() {
    let headers = "dead-letter-exception-class-name:Wrapper,dead-letter-cause-class-name:shop.NoStock,\
        dead-letter-reason:none,dead-letter-topic:quarked,dead-letter-partition:1,dead-letter-offset:{n}";
    assert_found_and_replayed("", "quarked", "dead-letter-topic-in", headers);
}

#[test]
fn spring_cloud_stream() {
    let headers = "x-original-topic:clouded,x-original-partition:0x00000001,\
        x-original-offset:0x0000000000000007,x-original-timestamp-type:CreateTime,\
        x-exception-fqcn:shop.NoStock,x-exception-message:none";
    assert_found_and_replayed("", "clouded", "error.clouded.billing", headers);
}

#[test]
fn kafka_streams() {
    let headers = "__streams.errors.exception:shop.NoStock,__streams.errors.message:null,\
        __streams.errors.topic:streamed,__streams.errors.partition:1,__streams.errors.offset:{n}";
    assert_found_and_replayed(&route("streamed*", "1s"), "streamed", "streamed-rejects", headers);
}

#[test]
fn a_declared_convention() {
    let config = "[[convention]]\nname = 'acme'\n[convention.dead_letter]\nqueues = ['acme.*.failed']
        topic_header = 'acme-topic'\npartition_header = 'acme-partition'\noffset_header = 'acme-offset'
        error_text_header = 'acme-why'\ndrop_headers = ['acme-try']";
    let headers = "acme-topic:acme.orders,acme-partition:0x00000001,acme-offset:{n},acme-why:shop.NoStock,acme-try:3";
    assert_found_and_replayed(config, "acme.orders", "acme.orders.failed", headers);
}
