//! Jobs whose target, broker or agent is away for a while.

use std::collections::BTreeSet;

use serde_json::json;

use super::{end_offsets, failed_at, repairing, values};
use crate::support::agent::{outcome, route};
use crate::support::kafka::Kafka;
use crate::support::members::Members;
use crate::support::until;

#[test]
fn a_target_that_is_away_interrupts_the_job_and_costs_no_record() {
    let (agent, mut workload) = repairing();
    workload.run(&format!(
        "topic name=away\ntopic name=away-dlt\nproduce topic=away-dlt count=30 {}",
        failed_at("away", 0, "{n}")
    ));
    let job = agent.preview(json!({"action": "replay", "queue": "away-dlt"}));
    workload.run("delete-topic topic=away");
    assert_eq!(outcome(&agent.run_job(&job)), "INTERRUPTED 0/0/0 of 30");
    workload.run("topic name=away");
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 30/0/0 of 30");
    assert_eq!(
        values(&mut workload, "away"),
        Vec::from_iter((0..30).map(|n| format!("message {n}")))
    );
}

#[test]
fn a_purge_takes_nothing_of_a_topic_that_was_made_again_with_the_same_values() {
    let (agent, mut workload) = repairing();
    workload.run("topic name=remade\nproduce topic=remade count=3 timestamp=1000");
    let job = agent.preview(json!({"action": "purge", "queue": "remade"}));
    workload.run("delete-topic topic=remade\ntopic name=remade\nproduce topic=remade count=3");
    assert_eq!(agent.run_job(&job)["done"], 0);
    assert_eq!(values(&mut workload, "remade").len(), 3);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_purge_is_resumed_after_a_killed_broker_forgot_what_it_had_deleted() {
    const COUNT: usize = 600;
    let kafka = Kafka::start("forgetful", "");
    let (agent, mut workload) = (kafka.agent(&route("nothing", "1s")), kafka.workload());
    workload.run(&format!("topic name=cut-dlt\nproduce topic=cut-dlt count={COUNT}"));
    let job = agent.preview(json!({"action": "purge", "queue": "cut-dlt", "rate": 50}));
    agent.start_job(&job);
    until(|| agent.job(&job), |it| it["done"].as_u64() >= Some(100));
    kafka.nodes.kill(1);
    until(|| agent.job(&job), |it| it["state"] != "RUNNING");
    // The broker writes this file once a minute, and may just have done so.
    let _ = std::fs::remove_file(kafka.nodes.folder.join("node1/data/log-start-offset-checkpoint"));
    kafka.nodes.control("up 1");
    until(
        || agent.get("brokers/main/queues/cut-dlt/messages"),
        |it| it["messages"][0]["id"] == "0",
    );

    let job = agent.run_job(&job);
    assert_eq!(outcome(&job), format!("DONE {COUNT}/0/0 of {COUNT}"), "{job}");
    assert_eq!(values(&mut workload, "cut-dlt"), [""; 0]);
    let archive = std::fs::read_to_string(agent.file(job["archive"].as_str().unwrap())).unwrap();
    assert_eq!(archive.lines().count(), COUNT);
}

#[test]
fn a_member_that_wakes_does_not_send_what_another_has_replayed_meanwhile() {
    const COUNT: usize = 2_000;
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run(&format!(
        "topic name=frozen\ntopic name=frozen-dlt\nproduce topic=frozen-dlt count={COUNT} {}",
        failed_at("frozen", 0, "{n}")
    ));
    let config = kafka.config(&route("nothing", "1s"));
    let members = Members::start(&[config.clone(), config], "");
    let replay = json!({"action": "replay", "queue": "frozen-dlt"});
    let job =
        members.agents[0].preview(json!({"action": "replay", "queue": "frozen-dlt", "rate": 100}));
    let owner = usize::from(members.agents[0].sql("SELECT * FROM job_messages LIMIT 1").is_empty());
    let (first, second) = (&members.agents[owner], &members.agents[1 - owner]);
    first.start_job(&job);
    until(|| end_offsets(&mut workload, "frozen"), |count| *count > 100);
    first.process.signal("STOP");

    let is_alone = |cluster: &serde_json::Value| {
        let members = cluster["members"].as_array();
        members.is_some_and(|all| all.iter().filter(|it| it["isLinked"] == true).count() == 1)
    };
    until(|| second.get("cluster"), is_alone);
    let (_, rival) = until(|| second.post("jobs?dryRun=true", replay.clone()), |it| it.0 == 200);
    let start = format!("jobs/{}/start", rival["id"].as_str().unwrap());
    let (status, refusal) =
        second.post(&start, json!({"confirm": "frozen-dlt", "overrideCap": true}));
    assert_eq!(status, 409, "{refusal}");
    let forced = second
        .preview(json!({"action": "replay", "queue": "frozen-dlt", "select": {"force": true}}));
    assert_eq!(outcome(&second.run_job(&forced)), format!("DONE {COUNT}/0/0 of {COUNT}"));
    let before = end_offsets(&mut workload, "frozen") as usize;
    first.process.signal("CONT");
    until(|| first.job(&job), |it| it["state"].is_string() && it["state"] != "RUNNING");

    let arrived = values(&mut workload, "frozen");
    assert!(arrived.len() - before <= 500, "{} more after {before}", arrived.len() - before);
    assert_eq!(BTreeSet::from_iter(arrived).len(), COUNT);
}
