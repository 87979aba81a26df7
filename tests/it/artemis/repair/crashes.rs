use serde_json::{Value, json};

use super::{archived, dead_letters, declare, outcome, repairing, upto};
use crate::support::agent::Agent;
use crate::support::artemis::Artemis;
use crate::support::until;
use crate::support::workload::Workload;

const COUNT: u64 = 60;

#[test]
fn a_crash_at_each_step_loses_nothing_doubles_nothing_and_lists_what_is_in_doubt() {
    let (mut agent, mut workload) = repairing(Artemis::shared(), "");
    for (action, step) in [
        ("replay", "archived"),
        ("replay", "marked"),
        ("replay", "acted"),
        ("replay", "recorded"),
        ("replay", "finished"),
        ("purge", "archived"),
        ("purge", "marked"),
        ("purge", "acted"),
        ("purge", "recorded"),
    ] {
        let (origin, graves) =
            (format!("crash.{action}.{step}"), format!("graves.{action}.{step}"));
        workload.set_dead_letter_queue(&origin, &graves);
        workload.run(&format!("fill queue={origin} count={COUNT}"));
        workload.bury(&origin);
        // The rate makes batches of 20, and of up to 80 on a slow machine.
        let job = agent.preview(json!({"action": action, "queue": graves, "rate": 80}));
        agent.process.end("KILL");
        agent.start_again_to_crash_at(step);
        agent.start_job(&job);
        assert_eq!(agent.process.wait().code(), Some(137), "{action} {step}");
        agent.start_again();
        assert_eq!(agent.job(&job)["state"], "INTERRUPTED");

        let job = agent.run_job(&job);
        let in_doubt = job["inDoubt"].as_u64().unwrap();
        let one_batch_at_most = if step == "acted" { 20..=80 } else { 0..=0 };
        assert!(one_batch_at_most.contains(&in_doubt), "{action} {step}: {job}");
        assert_eq!(
            outcome(&job),
            format!("DONE {}/0/{in_doubt} of {COUNT}", COUNT - in_doubt),
            "{action} {step}"
        );
        let listed =
            agent.get(&format!("jobs/{}/messages?state=in_doubt", job["id"].as_str().unwrap()));
        assert_eq!(listed["messages"].as_array().unwrap().len() as u64, in_doubt);
        assert_eq!(workload.counter(&graves, "messageCount"), 0);
        if action == "replay" {
            assert_eq!(workload.numbers(&origin), upto(COUNT), "{step}");
        }
        let bodies: Vec<Value> = archived(&job).iter().map(|it| it["body"].clone()).collect();
        let sent: Vec<Value> = (0..COUNT).map(|n| json!(format!("letter {n}"))).collect();
        assert_eq!(bodies, sent, "{action} {step}");
    }
}

#[test]
fn a_job_outlives_a_kill_of_the_agent_and_then_of_the_broker() {
    let mut broker = Artemis::start("");
    let (mut agent, mut workload) = repairing(&broker, "");
    workload.run("fill queue=orders count=1500");
    workload.bury("orders");
    let job = agent.preview(json!({"action": "replay", "queue": "DLQ", "rate": 200}));
    agent.start_job(&job);
    until(|| agent.job(&job), |job| job["done"].as_u64() > Some(100));
    agent.process.end("KILL");
    agent.start_again();
    let done = agent.job(&job)["done"].as_u64();
    agent.start_job(&job);
    until(|| agent.job(&job), |job| job["done"].as_u64() > done);
    broker.process.end("KILL");
    until(|| agent.job(&job), |job| job["state"] == "INTERRUPTED");
    broker.start_again();
    agent.wait_for_status("OBSERVING");
    assert_eq!(agent.run_job(&job)["state"], "DONE");
    let mut workload = Workload::on(&broker);
    assert!([workload.numbers("orders"), workload.numbers("DLQ")].concat().len() == 1_500);
    assert_eq!(
        workload
            .numbers("orders")
            .iter()
            .chain(&workload.numbers("DLQ"))
            .collect::<std::collections::BTreeSet<_>>()
            .len(),
        1_500
    );
}

#[test]
fn a_job_takes_no_message_that_has_its_ids_on_a_broker_that_lost_its_data() {
    let fill = |broker: &Artemis, from: u64| {
        let mut workload = Workload::on(broker);
        declare(&mut workload, "orders", json!({}));
        dead_letters(&mut workload, "orders", &format!("from={from} count=100"));
        dead_letters(&mut workload, "orders", &format!("from={} count=100 ids=false", from + 100));
        workload
    };
    let ids = |agent: &Agent| -> Vec<Value> {
        let page = agent.get("brokers/main/queues/orders.dead/messages?limit=200");
        page["messages"].as_array().unwrap().iter().map(|it| it["id"].clone()).collect()
    };
    let mut broker = Artemis::start("");
    fill(&broker, 1_000);
    let (mut agent, _) = repairing(&broker, "");
    let jobs = ["purge", "replay"]
        .map(|action| agent.preview(json!({"action": action, "queue": "orders.dead"})));
    let old_ids = ids(&agent);
    agent.process.end("TERM");
    broker.process.end("KILL");
    std::fs::remove_dir_all(broker.file("data")).unwrap();
    broker.start_again();
    let mut workload = fill(&broker, 0);
    agent.start_again();
    assert!(ids(&agent).iter().filter(|id| old_ids.contains(id)).count() > 150);

    for job in jobs {
        assert_eq!(outcome(&agent.run_job(&job)), "FAILED 0/200/0 of 200");
    }
    assert_eq!(workload.numbers("orders.dead"), upto(200));
}
