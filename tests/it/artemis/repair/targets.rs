//! Where a replayed message goes, and what the broker would do with it there.

use serde_json::{Value, json};

use super::{archived, configure, dead_letters, declare, outcome, preview_replay, repairing, upto};
use crate::support::agent::Agent;
use crate::support::artemis::Artemis;
use crate::support::assert_says;

crate::on_each_version!(
    a_message_stays_where_its_target_would_discard_it,
    a_target_with_no_dead_letter_address_is_replayed_into_with_a_note,
    a_target_that_fills_interrupts_the_job_and_its_counts_are_true,
    a_parked_message_is_replayed_to_its_origin,
    the_cause_is_that_of_the_latest_death,
);

fn groups(agent: &Agent, queue: &str) -> Value {
    agent.get(&format!("brokers/main/dlq/{queue}/groups"))["groups"].take()
}

fn a_message_stays_where_its_target_would_discard_it(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    let mut cases = vec![
        (json!({"addressFullMessagePolicy": "DROP"}), "full policy is DROP"),
        (json!({"pageFullMessagePolicy": "DROP"}), "full policy is DROP"),
        (json!({"expiryDelay": 500, "expiryAddress": ""}), "it has no expiry address"),
        (json!({"maxExpiryDelay": 500, "expiryAddress": "nowhere"}), "nowhere has no queue"),
        (json!({"deadLetterAddress": "nowhere"}), "would discard it if it failed again"),
    ];
    if broker.is_2_57() {
        cases.push((json!({"diskFullMessagePolicy": "DROP"}), "full policy is DROP"));
    }
    for (number, (settings, reason)) in cases.into_iter().enumerate() {
        let name = &format!("lossy.{number}");
        declare(&mut workload, name, json!({}));
        dead_letters(&mut workload, name, "count=3");
        let planned_before = preview_replay(&agent, name);
        configure(&mut workload, name, settings);
        for job in [planned_before, preview_replay(&agent, name)] {
            let job = agent.run_job(&job);
            assert_eq!(outcome(&job), "FAILED 0/3/0 of 3", "{reason}");
            assert_says(&job["reasons"], &[reason]);
        }
        assert_eq!(workload.numbers(&format!("{name}.dead")), upto(3));
    }
}

fn a_target_with_no_dead_letter_address_is_replayed_into_with_a_note(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    declare(&mut workload, "unguarded", json!({}));
    dead_letters(&mut workload, "unguarded", "count=100");
    configure(
        &mut workload,
        "unguarded",
        json!({"deadLetterAddress": "", "maxDeliveryAttempts": 1}),
    );
    workload.run("responder name=r queue=unguarded mode=rollback");
    let job = preview_replay(&agent, "unguarded");
    assert_says(&job["warnings"], &["it has no dead-letter address"]);

    let job = agent.run_job(&job);
    assert_eq!(outcome(&job), "FAILED 20/0/0 of 100");
    assert_says(&job["message"], &["20 of the 20", "died again"]);
    assert_eq!(archived(&job).len(), 20);
    assert_eq!(workload.counter("unguarded.dead", "messageCount"), 80);
}

fn a_target_that_fills_interrupts_the_job_and_its_counts_are_true(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    declare(&mut workload, "narrow", json!({}));
    dead_letters(&mut workload, "narrow", "count=200 size=1000");
    let limit = json!({"addressFullMessagePolicy": "FAIL", "maxSizeBytes": 100_000, "pageSizeBytes": 10_000});
    configure(&mut workload, "narrow", limit);

    let job = agent.run_job(&preview_replay(&agent, "narrow"));
    let arrived = workload.counter("narrow", "messageCount");
    assert!((20..200).contains(&arrived), "{arrived}");
    assert_eq!(outcome(&job), format!("INTERRUPTED {arrived}/0/0 of 200"));
    assert_says(&job["message"], &["narrow has no room"]);
    assert_eq!(workload.counter("narrow.dead", "deliveringCount"), 0);
    // Live traffic still finds room.
    workload.run("fill queue=narrow from=200 count=1");

    configure(&mut workload, "narrow", json!({}));
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 200/0/0 of 200");
    assert_eq!(workload.numbers("narrow"), upto(201));
}

fn a_parked_message_is_replayed_to_its_origin(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    workload.run("queue name=parking create=true\nqueue name=parking.further create=true");
    workload.set_dead_letter_queue("parked.*", "parking.dead");
    dead_letters(&mut workload, "parked.core", "count=5");
    dead_letters(&mut workload, "parked.amqp", "count=5 protocol=amqp");
    dead_letters(&mut workload, "parked.core", "from=5 count=5 ids=false");
    dead_letters(&mut workload, "parked.amqp", "from=5 count=5 protocol=amqp ids=false");
    for (from, to) in [("parking.dead", "parking"), ("parking", "parking.further")] {
        let job =
            agent.run_job(&agent.preview(json!({"action": "move", "queue": from, "target": to})));
        assert_eq!(outcome(&job), "DONE 20/0/0 of 20");
        assert_eq!(archived(&job).len(), 20);
    }
    let job =
        agent.run_job(&agent.preview(json!({"action": "replay", "queue": "parking.further"})));
    assert_eq!(outcome(&job), "DONE 20/0/0 of 20", "{job}");
    assert_eq!(
        [workload.numbers("parked.core"), workload.numbers("parked.amqp")],
        [upto(10), upto(10)]
    );
}

fn the_cause_is_that_of_the_latest_death(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    workload.run("queue name=twice.expired create=true");
    declare(&mut workload, "twice", json!({"expiryAddress": "twice.expired"}));
    workload.run("fill queue=twice count=3");
    workload.manage_on("queue.twice", "expireMessages", json!([""]));
    assert_eq!(groups(&agent, "twice.expired")[0]["cause"], "EXPIRED");

    let job = agent.run_job(&agent.preview(json!({"action": "replay", "queue": "twice.expired"})));
    assert_eq!(outcome(&job), "DONE 3/0/0 of 3");
    workload.bury("twice");
    let group = groups(&agent, "twice.dead")[0].take();
    assert_eq!((&group["count"], &group["cause"]), (&json!(3), &Value::Null));
}
