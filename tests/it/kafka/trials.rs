//! A replay's first records go alone, and the rest only if those do not die again.

use serde_json::json;

use super::{end_offsets, failed_at, repairing, replay};
use crate::support::agent::outcome;
use crate::support::{assert_says, until};

#[test]
fn a_slow_consumer_that_still_fails_stops_a_replay_from_a_parking_topic() {
    let (agent, mut workload) = repairing();
    // The dead-letter topic does not exist until the first copy fails.
    workload.run(&format!(
        "topic name=futile\ntopic name=futile.parked
        produce topic=futile.parked count=200 {}
        responder name=broken queue=futile mode=fail delay=300",
        failed_at("futile", 0, "{n}")
    ));
    let job = replay(&agent, "futile.parked", json!({}));
    assert_eq!(outcome(&job), "FAILED 20/0/0 of 200", "{job}");
    assert_says(&job["message"], &["died again"]);
    assert_eq!(end_offsets(&mut workload, "futile"), 20);
}

#[test]
fn a_copy_on_a_retry_topic_is_still_waiting() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=twice\ntopic name=twice-retry\ntopic name=twice-dlt
        produce topic=twice-dlt count=50 {}
        responder name=broken queue=twice mode=retry-topic delay=100",
        failed_at("twice", 0, "{n}")
    ));
    let job = replay(&agent, "twice-dlt", json!({}));
    assert_eq!(outcome(&job), "FAILED 20/0/0 of 50", "{job}");
    assert_says(&job["message"], &["died again"]);
}

#[test]
fn the_rest_waits_for_every_group_and_other_records_deaths_do_not_count() {
    let (agent, mut workload) = repairing();
    let dead_letters = |from| {
        let origin = failed_at("healthy", 0, "{n}");
        format!("produce topic=healthy-dlt count=30 from={from} value=same {origin}")
    };
    workload.run(&format!(
        "topic name=healthy\ntopic name=healthy-dlt\n{}
        responder name=quick queue=healthy group=healthy.quick
        responder name=stuck queue=healthy group=healthy.slow mode=hang",
        dead_letters(1_000)
    ));
    let job = agent.preview(json!({"action": "replay", "queue": "healthy-dlt"}));
    agent.start_job(&job);
    until(|| workload.run("group name=healthy.quick"), |it| it["committed"]["healthy-0"] == 20);
    // These have the copies' key and value, but were at other offsets.
    workload.run(&dead_letters(2_000));
    workload.run("stop name=stuck");
    assert_eq!(end_offsets(&mut workload, "healthy"), 20);

    workload.run("responder name=mended queue=healthy group=healthy.slow");
    let job = until(|| agent.job(&job), |it| it["state"] != "RUNNING");
    assert_eq!(
        (outcome(&job), &job["diedAgain"]),
        ("DONE 30/0/0 of 30".into(), &json!(0)),
        "{job}"
    );
}
