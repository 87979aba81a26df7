//! A copy never overwrites a newer value of its key.

use serde_json::json;

use super::{end_offsets, failed_at, records, repairing, replay, values};
use crate::support::agent::outcome;
use crate::support::{assert_says, until};

#[test]
fn a_replay_skips_each_key_that_has_a_newer_value_also_since_the_preview() {
    let (agent, mut workload) = repairing();
    workload.run(
        "topic name=table config=cleanup.policy:compact
        topic name=table-dlt
        responder name=broken queue=table mode=fail
        produce topic=table count=5 key=k{n} value=old{n}
        produce topic=table key=k4 value=second4",
    );
    until(|| end_offsets(&mut workload, "table-dlt"), |count| *count == 6);
    workload.run("stop name=broken\nproduce topic=table key=k0 value=new0\nproduce topic=table key=k1 value=null");
    let job = agent.preview(json!({"action": "replay", "queue": "table-dlt"}));
    assert_eq!(outcome(&job), "PLANNED 0/3/0 of 6");
    assert_says(&job["reasons"], &["table is compacted and has a newer value of its key"]);

    workload.run("produce topic=table key=k2 value=new2");
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 2/4/0 of 6");
    assert_eq!(values(&mut workload, "table")[6..], ["new0", "null", "new2", "old3", "second4"]);
}

#[test]
fn a_move_overwrites_no_value_and_sends_only_the_newest_of_a_key() {
    let (agent, mut workload) = repairing();
    workload.run(
        "topic name=lot config=cleanup.policy:compact
        topic name=lot-source
        produce topic=lot key=taken value=theirs
        produce topic=lot-source key=taken value=ours
        produce topic=lot-source key=twice value=newer timestamp=2000
        produce topic=lot-source key=twice value=older timestamp=1000
        produce topic=lot-source value=keyless",
    );
    let job = agent.preview(json!({"action": "move", "queue": "lot-source", "target": "lot"}));
    assert_says(&job["reasons"], &["a newer value", "a newer dead letter", "it has no key"]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/3/0 of 4");
    assert_eq!(values(&mut workload, "lot"), ["theirs", "newer"]);
}

#[test]
fn a_value_in_an_open_transaction_is_waited_for() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=pending config=cleanup.policy:compact
        topic name=pending-dlt
        produce topic=pending count=2 key=k{{n}} value=old{{n}}
        produce topic=pending-dlt count=2 key=k{{n}} value=old{{n}} {}
        produce topic=pending key=k0 value=new0 transaction=pending",
        failed_at("pending", 0, "{n}")
    ));
    let job = replay(&agent, "pending-dlt", json!({}));
    assert_eq!(outcome(&job), "INTERRUPTED 1/0/0 of 2", "{job}");
    assert_says(&job["message"], &["open transaction"]);
    workload.run("commit name=pending");
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/1/0 of 2");
    assert_eq!(values(&mut workload, "pending"), ["old0", "old1", "new0", "old1"]);
}

#[test]
fn a_deleted_key_stays_deleted_after_its_tombstone_is_cleaned_up() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=erased config=cleanup.policy:compact,segment.ms:100,delete.retention.ms:1
        topic name=erased-dlt
        produce topic=erased key=first
        produce topic=erased key=k value=secret
        produce topic=erased-dlt key=k value=secret {}
        produce topic=erased key=k value=null",
        failed_at("erased", 0, "1")
    ));
    let compact = || {
        // Only a segment that has been closed is compacted.
        workload.run("produce topic=erased key=filler");
        records(&mut workload, "erased").iter().filter(|it| it["key"] == "k").count()
    };
    until(compact, |left| *left == 0);
    let job = agent.preview(json!({"action": "replay", "queue": "erased-dlt"}));
    assert_eq!(outcome(&job), "PLANNED 0/1/0 of 1");
    assert_says(&job["reasons"], &["was deleted"]);
}
