//! A job's record stays the truth when the broker blocks it, or somebody else holds its messages.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{bury, drain, on_each_rabbitmq, work_and_graves};
use crate::support::agent::{Agent, outcome};
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit};
use crate::support::relay::{Passage, Relay};
use crate::support::workload::{Workload, upto};
use crate::support::{assert_says, free_port, until};

on_each_rabbitmq!(messages_that_another_client_holds_stay_pending_until_they_are_back);

fn number(job: &Value, field: &str) -> u64 {
    job[field].as_u64().unwrap()
}

/// Each message has arrived, and no more of them twice than the job has in doubt.
#[track_caller]
fn assert_all_replayed(workload: &mut Workload, job: &Value, count: u64) {
    let arrived = drain(workload, "work");
    assert_eq!((&job["state"], number(job, "skipped")), (&json!("DONE"), 0), "{job}");
    assert!(arrived.len() as u64 <= count + number(job, "inDoubt"), "{} {job}", arrived.len());
    assert_eq!(BTreeSet::from_iter(arrived), BTreeSet::from_iter(upto(count)));
    assert_eq!(workload.counter("graves", "ready"), 0);
}

fn messages_that_another_client_holds_stay_pending_until_they_are_back(rabbit: &Rabbit) {
    for kind in ["classic", "quorum"] {
        let vhost = rabbit.vhost(&format!("held-{kind}"));
        let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, kind));
        bury(&mut workload, "work", 12, "");
        let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
        workload.run("responder name=reader queue=graves mode=hang prefetch=5");
        workload.wait_for_queue("graves", "ready", 7);
        assert_eq!(agent.get("brokers/main/dlq/graves/groups")["exact"], false, "{kind}");
        let stopped = agent.run_job(&job);
        assert_eq!(outcome(&stopped), "INTERRUPTED 7/0/0 of 12", "{kind}");
        assert_says(&stopped["message"], &["held by another client"]);

        workload.run("stop name=reader abruptly=true");
        workload.wait_for_queue("graves", "ready", 5);
        workload.run("reject queue=graves count=1");
        assert_eq!(outcome(&agent.run_job(&job)), "DONE 11/1/0 of 12", "{kind}");
    }
}

#[test]
fn a_job_that_is_resumed_before_the_broker_has_noticed_a_cut_leaves_no_message_behind() {
    let vhost = Rabbit::shared().vhost("cut");
    let mut workload = work_and_graves(&vhost, "classic");
    let port = vhost.rabbit.amqp_port(1);
    let relay = Relay::start(free_port(), port);
    let config =
        vhost.config("guest", "").replace(&format!(":{port}/"), &format!(":{}/", relay.port));
    let agent = Agent::with_config(&config).with_status("OBSERVING");
    bury(&mut workload, "work", 60, "");
    // The job has its messages in hand for as long as it waits for room.
    vhost.put("policies", "small", json!({"pattern": "^work$", "definition": {"max-length": 20}}));
    workload.run("responder name=stuck queue=work mode=hang prefetch=1");
    let job = agent.preview(json!({"action": "move", "queue": "graves", "target": "work"}));
    agent.start_job(&job);
    until(|| ["work", "graves"].map(|queue| workload.counter(queue, "ready")), |it| *it == [10, 0]);
    relay.cut_unnoticed();
    until(|| agent.job(&job), |job| job["state"] == "INTERRUPTED");
    vhost.delete("policies", "small");
    workload.run("stop name=stuck abruptly=true");

    let is_waiting = |job: &Value| job["message"].to_string().contains("lost connection");
    let stopped = until(|| agent.run_job(&job), is_waiting);
    assert_eq!((&stopped["state"], number(&stopped, "skipped")), (&json!("INTERRUPTED"), 0));
    relay.set(Passage::Open);
    until(|| workload.counter("graves", "ready"), |ready| *ready > 0);
    assert_all_replayed(&mut workload, &agent.run_job(&job), 60);
}

#[test]
fn after_an_alarm_in_mid_replay_nothing_arrives_that_is_neither_done_nor_in_doubt() {
    const COUNT: u64 = 3_000;
    let rabbit = Rabbit::start("alarm-in-replay", QUICK_STATISTICS);
    let vhost = rabbit.vhost("alarm");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "classic"));
    workload.run(&format!("fill queue=work count={COUNT} ttl=0"));
    workload.wait_for_queue("graves", "ready", COUNT);
    let job = agent.preview(json!({"action": "replay", "queue": "graves", "rate": 40}));
    agent.start_job(&job);
    until(|| workload.counter("work", "ready"), |ready| *ready > 20);
    rabbit.nodes.control("ctl 1 rabbitmqctl set_vm_memory_high_watermark 0");
    let stopped = until(|| agent.job(&job), |job| job["state"] != "RUNNING");
    assert_says(&stopped["message"], &["alarm"]);
    let again = agent.run_job(&job);
    assert_eq!(outcome(&again), outcome(&stopped));

    rabbit.nodes.control("ctl 1 rabbitmqctl set_vm_memory_high_watermark 0.6");
    let is_blocked =
        |all: &Value| all.as_array().unwrap().iter().any(|it| it["state"] == "blocked");
    until(|| rabbit.get("connections"), |all| !is_blocked(all));
    let (done, in_doubt) = (number(&stopped, "done"), number(&stopped, "inDoubt"));
    assert!((done..=done + in_doubt).contains(&workload.counter("work", "ready")), "{stopped}");
    assert_eq!(workload.counter("graves", "ready"), COUNT - done);
    let path = format!("jobs/{}/start", job["id"].as_str().unwrap());
    agent.post(&path, json!({"confirm": "graves", "overrideCap": true, "rate": 100_000}));
    let ended = until(|| agent.job(&job), |job| job["state"] != "RUNNING");
    assert_all_replayed(&mut workload, &ended, COUNT);
}
