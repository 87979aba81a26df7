//! What a log holds besides plain records.

use serde_json::json;

use super::{answering, asking, records};
use crate::support::agent::{distinct, route};
use crate::support::kafka::Kafka;
use crate::support::truth::wait_for_full_coverage;
use crate::support::{assert_says, until};

#[test]
fn aborted_records_are_no_flows_and_an_open_transaction_only_delays_verdicts() {
    let kafka = Kafka::shared();
    let (agent, mut workload) = (kafka.agent(&route("tx.request", "8s")), kafka.workload());
    let ask = |tag| format!("produce topic=tx.request count=2 {}", asking("tx.reply", tag));
    let answer = |tag| format!("produce topic=tx.reply count=2 {}", answering(tag));
    workload.run("topic name=tx.request\ntopic name=tx.reply");
    workload.run(&format!("{} transaction=tx1\nabort name=tx1", ask("aborted")));
    workload.run(&format!("{} transaction=tx2\ncommit name=tx2", ask("refused")));
    workload.run(&format!("{} transaction=tx3\nabort name=tx3", answer("refused")));
    agent.wait_for_flows("*", &[("TIMED_OUT", 2)]);

    workload.run(&format!(
        "{}\n{} transaction=tx4\n{}",
        ask("held"),
        answer("held"),
        ask("silent")
    ));
    // By then both deadlines have passed.
    until(|| agent.command(&["stats"]), |text| text.contains("open transaction"));
    agent.wait_for_flows("*", &[("AWAITING_REPLY", 4), ("TIMED_OUT", 2)]);
    workload.run("commit name=tx4");
    agent.wait_for_flows("*", &[("COMPLETED", 2), ("TIMED_OUT", 4)]);
    wait_for_full_coverage(&agent, 6);
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps").len(), 0);

    // A read ends although the last offset holds only a marker.
    let page = agent.get("brokers/main/queues/tx.reply/messages");
    assert_eq!(distinct(page["messages"].as_array().unwrap(), "id"), "3 4");
}

#[test]
fn compaction_tombstones_and_odd_keys_and_headers_do_not_lower_coverage() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run(&format!(
        "topic name=odd.request config=cleanup.policy:compact,segment.ms:100,delete.retention.ms:600000
        topic name=odd.reply
        produce topic=odd.request count=10 key=same {}",
        asking("odd.reply", "old")
    ));
    let is_old = |record: &&serde_json::Value| record["key"] == "same";
    let compact = || {
        // Only a segment that has been closed is compacted.
        workload.run("produce topic=odd.request key=filler value=null");
        records(&mut workload, "odd.request").iter().filter(is_old).count()
    };
    until(compact, |left| *left == 1);

    let agent = kafka.agent(&route("odd.request", "30s"));
    workload.run(&format!(
        "produce topic=odd.reply from=9 {}
        produce topic=odd.request key=tombstone value=null {}
        produce topic=odd.reply value=null {}
        produce topic=odd.request key=name {},0xff:v,empty:null
        produce topic=odd.reply key=null {},0xfffe:null",
        answering("old"),
        asking("odd.reply", "tombstone"),
        answering("tombstone"),
        asking("odd.reply", "name"),
        answering("name"),
    ));
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        workload.run(&format!(
            "produce topic=odd.request key={codec} size=5000 compression={codec} {}
            produce topic=odd.reply size=5000 compression={codec} {}",
            asking("odd.reply", codec),
            answering(codec)
        ));
    }
    agent.wait_for_flows("*", &[("COMPLETED", 7)]);
    wait_for_full_coverage(&agent, 7);
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps").len(), 0);
    assert_says(agent.command(&["messages", "show", "odd.reply", "2"]), &["\u{fffd}"]);
}

#[test]
fn records_that_were_deleted_unread_are_a_gap_and_prove_no_failure() {
    let kafka = Kafka::shared();
    let (mut agent, mut workload) = (kafka.agent(&route("cut.request", "5s")), kafka.workload());
    let call = |tag| {
        let (ask, answer) = (asking("cut.reply", tag), answering(tag));
        format!("produce topic=cut.request count=3 {ask}\nproduce topic=cut.reply count=3 {answer}")
    };
    workload.run(&format!("topic name=cut.request\ntopic name=cut.reply\n{}", call("before")));
    agent.wait_for_flows("*", &[("COMPLETED", 3)]);
    agent.process.end("TERM");
    workload.run(&format!("{}\ndelete-records topic=cut.reply before=6", call("lost")));
    agent.start_again();
    let flows = agent.wait_for_flows("*", &[("COMPLETED", 3), ("UNKNOWN", 3)]);
    assert_eq!(distinct(&flows, "reason"), "NULL RECORDS_DELETED");
    assert_eq!(
        agent.sql("SELECT address, reason FROM coverage_gaps"),
        [json!({"address": "cut.reply", "reason": "RECORDS_DELETED"})]
    );

    // A topic that is made again uses its offsets a second time.
    agent.process.end("TERM");
    workload
        .run(&format!("delete-topic topic=cut.request\ntopic name=cut.request\n{}", call("anew")));
    agent.start_again();
    agent.wait_for_flows("*", &[("COMPLETED", 6), ("UNKNOWN", 3)]);
    workload.run(&format!(
        "add-partitions topic=cut.request\nadd-partitions topic=cut.reply\n{}",
        call("wider")
    ));
    agent.wait_for_flows("*", &[("COMPLETED", 9), ("UNKNOWN", 3)]);
}

/// Held whole, the fetches of these records would take 1 GB, and `deploy/` allows 256 MiB.
#[cfg(target_os = "linux")]
#[test]
fn records_that_compress_a_thousandfold_are_read_in_little_memory() {
    let (kafka, headers) = (Kafka::shared(), asking("packed.reply", "packed"));
    let mut workload = kafka.workload();
    workload.run(&format!(
        "topic name=packed.reply\ntopic name=packed.request partitions=12
        produce topic=packed.request count=5000 size=200000 compression=zstd {headers}"
    ));
    let agent = kafka.agent(&route("packed.request", "10m"));
    agent.wait_for_flows("packed.request", &[("AWAITING_REPLY", 5_000)]);
    let peak = crate::support::usage::memory_megabytes(agent.process.0.id(), "VmHWM");
    assert!(peak < 256.0, "{peak} MB");
}
