//! Where a copy goes, and what it carries.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{end_offsets, failed_at, records, repairing, replay, values};
use crate::support::agent::{Agent, outcome};
use crate::support::workload::Workload;
use crate::support::{assert_says, now, until};

fn headers(record: &Value) -> String {
    let shown = |it: &Value| format!("{}={}", it["name"], it["value"]).replace('"', "");
    Vec::from_iter(record["headers"].as_array().unwrap().iter().map(shown)).join(" ")
}

/// Has Spring Kafka fail on each record of `topic`.
fn fail_all(workload: &mut Workload, topic: &str) {
    let count = end_offsets(workload, topic);
    workload.run(&format!("responder name=broken queue={topic} mode=fail"));
    until(|| end_offsets(workload, &format!("{topic}-dlt")), |dead| *dead == count);
    workload.run("stop name=broken");
}

#[test]
fn a_parked_record_is_replayed_to_its_origin_with_its_first_timestamp() {
    let (agent, mut workload) = repairing();
    workload.run(
        "topic name=timed\ntopic name=timed-dlt\ntopic name=timed.parked
        produce topic=timed timestamp=1700000000000 headers=a:1",
    );
    fail_all(&mut workload, "timed");
    let park = json!({"action": "move", "queue": "timed-dlt", "target": "timed.parked"});
    assert_eq!(outcome(&agent.run_job(&agent.preview(park))), "DONE 1/0/0 of 1");
    let group = agent.get("brokers/main/dlq/timed.parked/groups")["groups"][0].take();
    assert_eq!(
        json!([group["originQueue"], group["cause"]]),
        json!(["timed", "java.lang.IllegalStateException"])
    );

    let job = replay(&agent, "timed.parked", json!({}));
    assert_eq!(outcome(&job), "DONE 1/0/0 of 1");
    let copy = &records(&mut workload, "timed")[1];
    assert_eq!(headers(copy), "a=1 brokerscope-original-timestamp=1700000000000");
    assert!(copy["timestamp"].as_i64() > Some(now() - 3_600_000), "{copy}");
    let archive = std::fs::read_to_string(agent.file(job["archive"].as_str().unwrap())).unwrap();
    assert_says(archive, &["message 0", "kafka_dlt-original-topic"]);
}

#[test]
fn a_sinks_dead_letter_goes_back_to_the_sinks_topic_whatever_headers_it_inherited() {
    let (agent, mut workload) = repairing();
    let inherited = "kafka_dlt-original-topic:shop,kafka_dlt-exception-fqcn:Old";
    let own = failed_at("shop-dlt", 0, "0").replace('=', &format!("={inherited},"));
    workload.run(&format!(
        "topic name=shop\ntopic name=shop-dlt\ntopic name=sink-dlq\nproduce topic=sink-dlq timestamp=5 {own}"
    ));
    assert_eq!(outcome(&replay(&agent, "sink-dlq", json!({}))), "DONE 1/0/0 of 1");
    assert_eq!(end_offsets(&mut workload, "shop"), 0);
    assert_eq!(
        headers(&records(&mut workload, "shop-dlt")[0]),
        "kafka_dlt-original-topic=shop kafka_dlt-exception-fqcn=Old brokerscope-original-timestamp=5"
    );
}

/// librdkafka places these, as the Java client would.
fn send_keys(agent: &Agent, topic: &str, body: &str) {
    for number in 0..12 {
        let message = json!({"body": body, "properties": {"key": format!("key-{number}")}});
        assert_eq!(agent.post(&format!("brokers/main/queues/{topic}/messages"), message).0, 200);
    }
}

/// For each key, the partitions of its records with this value, in order.
fn partitions(workload: &mut Workload, topic: &str, value: &str) -> BTreeMap<String, Vec<u64>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for record in records(workload, topic).iter().filter(|it| it["value"] == value) {
        let partitions = found.entry(record["key"].to_string()).or_default();
        partitions.push(record["partition"].as_u64().unwrap());
    }
    found
}

#[test]
fn after_partitions_were_added_a_copy_follows_its_key_unless_no_hash_placed_it() {
    let (agent, mut workload) = repairing();
    for topic in ["grown", "grown-dlt", "by-hand", "by-hand-dlt"] {
        workload.run(&format!("topic name={topic} partitions=2"));
    }
    send_keys(&agent, "grown", "old");
    workload.run("produce topic=by-hand count=12 key=key-{n} value=old");
    for topic in ["grown", "by-hand"] {
        fail_all(&mut workload, topic);
        workload.run(&format!("add-partitions topic={topic}"));
    }

    let before = partitions(&mut workload, "grown", "old");
    let job = replay(&agent, "grown-dlt", json!({}));
    assert_eq!(outcome(&job), "DONE 12/0/0 of 12");
    assert_says(&job["warnings"], &["the partition that its key has now"]);
    workload.run("topic name=as-wide partitions=3");
    send_keys(&agent, "as-wide", "new");
    let mut expected = partitions(&mut workload, "as-wide", "new");
    assert_ne!(expected, before);
    for (key, partitions) in &mut expected {
        partitions.extend(&before[key]);
        partitions.sort();
    }
    assert_eq!(partitions(&mut workload, "grown", "old"), expected);

    assert_eq!(outcome(&replay(&agent, "by-hand-dlt", json!({}))), "DONE 12/0/0 of 12");
    let placed = partitions(&mut workload, "by-hand", "old");
    assert!(placed.values().all(|both| both[0] == both[1]), "{placed:?}");
}

#[test]
fn a_record_that_fits_only_compressed_is_replayed() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=tight config=max.message.bytes:5000\ntopic name=tight-dlt
        produce topic=tight-dlt size=100000 compression=zstd {}",
        failed_at("tight", 0, "0")
    ));
    assert_eq!(outcome(&replay(&agent, "tight-dlt", json!({}))), "DONE 1/0/0 of 1");
    assert_eq!(values(&mut workload, "tight"), ["x".repeat(100_000)]);
}

#[test]
fn a_copy_that_retention_would_delete_unread_is_skipped() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=brief config=retention.ms:5000\ntopic name=small config=retention.bytes:10000
        topic name=limited-dlt
        produce topic=limited-dlt {}
        produce topic=limited-dlt count=10 size=1000 {}",
        failed_at("brief", 0, "0"),
        failed_at("small", 0, "{n}")
    ));
    let job = replay(&agent, "limited-dlt", json!({}));
    assert_eq!(outcome(&job), "DONE 4/7/0 of 11");
    assert_says(&job["reasons"], &["raise retention.ms", "raise retention.bytes"]);
    assert_eq!(["brief", "small"].map(|topic| end_offsets(&mut workload, topic)), [0, 4]);
}
