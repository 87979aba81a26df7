//! Finding, grouping, browsing and purging dead letters.

use serde_json::{Value, json};

use super::records;
use crate::support::agent::{Agent, outcome, route};
use crate::support::kafka::Kafka;
use crate::support::{assert_says, until};

pub fn groups(agent: &Agent, topic: &str) -> Vec<String> {
    let groups = agent.get(&format!("brokers/main/dlq/{topic}/groups"))["groups"].take();
    let told = |it: &Value| format!("{} {} {}", it["originQueue"], it["cause"], it["count"]);
    groups.as_array().into_iter().flatten().map(|it| told(it).replace('"', "")).collect()
}

#[test]
fn each_framework_is_found_and_grouped_by_origin_and_root_cause() {
    let kafka = Kafka::shared();
    let agent = kafka.agent(&(route("kinds.*", "30s") + "[[broker.dlq]]\nqueue = 'kinds.attic'"));
    let mut workload = kafka.workload();
    workload.run(
        "topic name=kinds.spring\ntopic name=kinds.spring-dlt\ntopic name=kinds.retried
        responder name=a queue=kinds.spring mode=fail exception=state
        responder name=b queue=kinds.retried mode=retry-topic exception=argument
        produce topic=kinds.spring count=3
        produce topic=kinds.retried count=2
        produce topic=kinds.rejects count=4 headers=__connect.errors.topic:kinds.sink,__connect.errors.partition:0,__connect.errors.exception.class.name:DataException
        produce topic=kinds.stream.dlq headers=dlq_original_topic:kinds.stream,dlq_error_type:KeyError
        produce topic=kinds.attic count=5",
    );
    let expected = [
        ("kinds.spring-dlt", "kinds.spring java.lang.IllegalStateException 3"),
        ("kinds.retried-dlt", "kinds.retried java.lang.IllegalArgumentException 2"),
        ("kinds.rejects", "kinds.sink DataException 4"),
        ("kinds.stream.dlq", "kinds.stream KeyError 1"),
        ("kinds.attic", "null null 5"),
    ];
    for (topic, group) in expected {
        until(|| groups(&agent, topic), |groups| groups == &[group]);
        let count: u64 = group.rsplit(' ').next().unwrap().parse().unwrap();
        let listed = json!({"name": topic, "address": topic, "kind": "DEAD_LETTER", "count": count, "exact": false, "upperBound": true});
        until(
            || agent.get("brokers/main/dlq")["queues"].take(),
            |all| all.as_array().unwrap().contains(&listed),
        );
    }
    assert_eq!(groups(&agent, "kinds.retried-retry"), [expected[1].1]);
    let printed = agent.command(&["dlq", "list"]);
    assert!(printed.contains("at most 5") && !printed.contains("kinds.retried-retry"), "{printed}");
}

#[test]
fn a_browse_keeps_headers_in_order_and_pages_over_partitions() {
    let kafka = Kafka::shared();
    let (agent, mut workload) = (kafka.agent(&route("nothing", "1s")), kafka.workload());
    workload.run("topic name=paged partitions=3\nproduce topic=paged count=7 key=k{n} headers=a:1,b:null,a:0xff00,n:{n},empty:");
    let (mut bodies, mut offset) = (Vec::new(), json!(0));
    while !offset.is_null() {
        let mut page =
            agent.get(&format!("brokers/main/queues/paged/messages?limit=2&offset={offset}"));
        bodies.extend(page["messages"].as_array().unwrap().iter().map(|it| it["body"].clone()));
        offset = page["nextOffset"].take();
    }
    assert_eq!(bodies, [0, 3, 6, 1, 4, 2, 5].map(|n| format!("message {n}")));

    let page = agent.get("brokers/main/queues/paged/messages?filter=n%3D%274%27");
    let message = &page["messages"][0];
    assert_eq!(
        json!([page["transport"], message["id"], message["properties"]]),
        json!(["KAFKA", "100000000000001", {"partition": "1", "offset": "1", "key": "k4"}])
    );
    let headers = message["headers"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(headers.map(|it| json!([it["name"], it["type"], it["value"]]))),
        json!([
            ["a", "STRING", "1"],
            ["b", "NULL", null],
            ["a", "BYTES", "/wA="],
            ["n", "STRING", "4"],
            ["empty", "STRING", ""]
        ])
    );

    agent.command(&["messages", "send", "paged", "--key", "sent", "--body", "hello", "-H", "h=v"]);
    let sent = records(&mut workload, "paged").into_iter().find(|it| it["key"] == "sent").unwrap();
    assert_eq!(json!([sent["value"], sent["headers"][0]["value"]]), json!(["hello", "v"]));
}

#[test]
fn a_purge_stops_at_the_previewed_offsets_and_can_be_undone_from_its_archive() {
    let kafka = Kafka::shared();
    let (agent, mut workload) = (kafka.agent(&route("nothing", "1s")), kafka.workload());
    workload.run(
        "topic name=purged-dlt partitions=2
        topic name=restored partitions=2
        produce topic=purged-dlt count=4 key=0xff00 headers=a:null,a:0x00,n:{n}
        produce topic=purged-dlt count=2 from=4 value=null transaction=purged
        commit name=purged",
    );
    let contents = |records: Vec<Value>| {
        let parts = records
            .into_iter()
            .map(|it| json!([it["partition"], it["keyHex"], it["valueHex"], it["headers"]]));
        Value::from_iter(parts)
    };
    let before = contents(records(&mut workload, "purged-dlt"));
    let refused =
        |arguments: &[&str]| agent.refused(&[&["messages"], arguments, &["--dry-run"]].concat());
    assert_says(refused(&["purge", "purged-dlt", "--ids", "1"]), &["only from the start"]);
    assert_says(
        refused(&["delete", "purged-dlt", "--ids", "1"]),
        &["cannot delete single records"],
    );

    let job = agent.preview(json!({"action": "purge", "queue": "purged-dlt"}));
    workload.run("produce topic=purged-dlt count=2 from=100");
    let job = agent.run_job(&job);
    assert_eq!(outcome(&job), "DONE 6/0/0 of 6");
    let left = records(&mut workload, "purged-dlt");
    assert_eq!(
        Value::from_iter(left.iter().map(|it| it["value"].clone())),
        json!(["message 100", "message 101"])
    );
    let archive = agent.file(job["archive"].as_str().unwrap());
    agent.command(&["messages", "send", "restored", "--file", archive.to_str().unwrap()]);
    assert_eq!(contents(records(&mut workload, "restored")), before);

    workload.run(
        "topic name=compact-dlt config=cleanup.policy:compact\nproduce topic=compact-dlt key=k",
    );
    let job = agent.run_job(&agent.preview(json!({"action": "purge", "queue": "compact-dlt"})));
    assert_eq!(outcome(&job), "FAILED 0/0/0 of 1");
    assert_says(&job["message"], &["compacted"]);
}
