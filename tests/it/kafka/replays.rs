use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{end_offsets, records, repairing, replay};
use crate::support::agent::outcome;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

#[test]
fn a_replayed_record_is_as_it_first_was_and_is_not_replayed_twice_unless_forced() {
    let (mut agent, mut workload) = repairing();
    workload.run(
        "topic name=again partitions=3
        topic name=again-dlt partitions=3
        responder name=broken queue=again mode=fail
        produce topic=again count=3 key=0xff00 value=0x00ff headers=a:1,b:null,a:0xff00,empty:
        produce topic=again partition=2 key=null value=
        produce topic=again partition=1 key= size=100000",
    );
    until(|| end_offsets(&mut workload, "again-dlt"), |count| *count == 5);
    workload.run("stop name=broken");
    let contents = |records: &[Value]| -> Vec<String> {
        let parts =
            |it: &Value| json!([it["partition"], it["keyHex"], it["valueHex"], it["headers"]]);
        let mut all: Vec<_> = records.iter().map(|it| parts(it).to_string()).collect();
        all.sort();
        all
    };
    let originals = records(&mut workload, "again");

    let job = agent.preview(json!({"action": "replay", "queue": "again-dlt"}));
    assert_says(&job["warnings"], &["every consumer group", "only if it runs on this agent"]);
    let rival = agent.preview(json!({"action": "replay", "queue": "again-dlt"}));
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 5/0/0 of 5");
    let mut copies = records(&mut workload, "again");
    copies.retain(|record| !originals.contains(record));
    for copy in &mut copies {
        let added = copy["headers"].as_array_mut().unwrap().pop().unwrap();
        assert_eq!(added["name"], "brokerscope-original-timestamp");
    }
    assert_eq!(contents(&copies), contents(&originals));

    assert_eq!(outcome(&agent.run_job(&rival)), "FAILED 0/5/0 of 5");
    agent.process.end("KILL");
    agent.start_again();
    let second = replay(&agent, "again-dlt", json!({}));
    assert_eq!(outcome(&second), "FAILED 0/5/0 of 5");
    assert_says(second, &["replayed before"]);
    agent.command(&[
        "dlq",
        "replay",
        "again-dlt",
        "--ids",
        "0",
        "--force",
        "--confirm",
        "again-dlt",
    ]);
    assert_eq!(["again", "again-dlt"].map(|topic| end_offsets(&mut workload, topic)), [11, 5]);
}

#[test]
fn what_cannot_go_back_is_skipped_with_its_reason_and_creates_no_topic() {
    let (agent, mut workload) = repairing();
    let from = "headers=dlq_original_topic";
    let mut random = fastrand::Rng::with_seed(1);
    let incompressible: String = (0..5_000).map(|_| random.alphabetic()).collect();
    workload.run(&format!(
        "topic name=picky config=max.message.bytes:2000
        topic name=picky.dlq
        produce topic=picky.dlq {from}:picky.gone
        produce topic=picky.dlq {from}:picky value={incompressible}
        produce topic=picky.dlq {from}:picky,dlq_original_partition:7
        produce topic=picky.dlq {from}:picky,0xff:v
        produce topic=picky.dlq
        produce topic=picky.dlq value=fine timestamp=7 {from}:picky,retry_count:3,event_id:e"
    ));
    let job = replay(&agent, "picky.dlq", json!({}));
    assert_eq!(outcome(&job), "DONE 1/5/0 of 6", "{job}");
    assert_says(
        &job["reasons"],
        &["picky.gone", "too large", "no such partition", "not UTF-8", "move it"],
    );
    let arrived = records(&mut workload, "picky");
    let headers =
        arrived[0]["headers"].as_array().unwrap().iter().map(|it| json!([it["name"], it["value"]]));
    assert_eq!(
        (arrived.len(), Value::from_iter(headers)),
        (
            1,
            json!([
                ["event_id", "e"],
                ["brokerscope-original-timestamp", "7"],
                ["retry_count", "0"],
                ["dlq_replay_count", "1"]
            ])
        )
    );
    assert!(!super::names(&mut workload, "topics").contains(&"picky.gone".to_owned()));

    // What names no origin can be sent to a topic by name, also only once.
    let select = json!({"ids": ["4", "5"]});
    let job = agent.preview(
        json!({"action": "move", "queue": "picky.dlq", "target": "picky", "select": select}),
    );
    assert_says(&job["warnings"], &["are copied"]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/1/0 of 2");
    assert_eq!(records(&mut workload, "picky")[1]["value"], "message 0");
}

#[test]
fn a_kill_in_mid_replay_doubles_nothing_and_what_is_in_doubt_can_be_sent() {
    const COUNT: u64 = 3_000;
    let (mut agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=cutoff\ntopic name=cutoff.dlq partitions=2
        produce topic=cutoff.dlq count={COUNT} headers=dlq_original_topic:cutoff"
    ));
    let job = agent.preview(json!({"action": "replay", "queue": "cutoff.dlq", "rate": 1_000}));
    for arrived in [300, 1_100] {
        agent.start_job(&job);
        until(|| end_offsets(&mut workload, "cutoff"), |count| *count > arrived);
        agent.process.end("KILL");
        agent.start_again();
    }
    let job =
        if agent.job(&job)["state"] == "DONE" { agent.job(&job) } else { agent.run_job(&job) };
    let values = |workload: &mut Workload| {
        let all = records(workload, "cutoff");
        (
            all.len() as u64,
            BTreeSet::from_iter(all.iter().map(|it| it["value"].to_string())).len() as u64,
        )
    };
    let ((arrived, distinct), in_doubt) = (values(&mut workload), job["inDoubt"].as_u64().unwrap());
    assert!(arrived == distinct && arrived + in_doubt >= COUNT, "{arrived} {distinct} {job}");
    assert_eq!(replay(&agent, "cutoff.dlq", json!({}))["done"], in_doubt);
    assert_eq!(values(&mut workload).1, COUNT);
}
