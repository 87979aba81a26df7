use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{bury, drain, mortal};
use crate::support::agent::{Agent, outcome};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::workload::{Workload, upto};
use crate::support::{assert_says, until};

fn graveyard(name: &str, kind: &str) -> (Vhost<'static>, Workload) {
    let vhost = Rabbit::shared().vhost(name);
    vhost.queue(
        "graves",
        if kind == "quorum" {
            json!({"x-queue-type": kind, "x-delivery-limit": -1})
        } else {
            json!({})
        },
    );
    mortal(&vhost, "work", json!({}));
    let workload = vhost.workload();
    (vhost, workload)
}

#[track_caller]
fn replay(agent: &Agent, select: Value) -> Value {
    agent.run_job(&agent.preview(json!({"action": "replay", "queue": "graves", "select": select})))
}

#[test]
fn a_replayed_message_is_whole_reaches_only_the_queue_that_failed_and_counts_its_replays() {
    let (vhost, mut workload) = graveyard("whole", "quorum");
    ["witness", "copied"].iter().for_each(|queue| vhost.queue(queue, json!({})));
    ["work", "witness"].iter().for_each(|queue| vhost.bind("events", "direct", "made", queue));
    vhost.bind("events", "direct", "copied", "copied");
    // Not the sender, and with only the rights that the manual names.
    vhost.user(
        "mender",
        "management",
        [r"^brokerscope\.", r"^brokerscope\.|^amq\.default$", r"^brokerscope\.|^graves$"],
    );
    let agent = Agent::with_config(&vhost.config("mender", "")).with_status("DEGRADED");
    workload.run("fill exchange=events queue=made typed=true cc=copied user-id=true ttl=600000 size=70000\ndrain queue=copied");
    let mut expected = workload.run("drain queue=witness")["messages"][0].take();
    for round in 1..=3 {
        workload.run("reject queue=work count=1");
        workload.wait_for_queue("graves", "ready", 1);
        assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 1/0/0 of 1");
        let headers = first_in_work(&vhost)["properties"]["headers"].take();
        assert_eq!(headers["x-brokerscope-replays"], round);
    }
    let mut replayed = workload.run("drain queue=work")["messages"][0].take();
    let headers = replayed["headers"].as_object_mut().unwrap();
    let ours: Vec<String> =
        headers.keys().filter(|name| name.starts_with("x-brokerscope-")).cloned().collect();
    assert_eq!(
        ours,
        ["replay-id", "replayed-at", "replays", "user-id"]
            .map(|name| format!("x-brokerscope-{name}"))
    );
    headers.retain(|name, _| !ours.contains(name));
    expected["headers"].as_object_mut().unwrap().remove("CC").unwrap();
    ["user_id", "expiration"].iter().for_each(|name| {
        drop(expected["properties"].as_object_mut().unwrap().remove(*name).unwrap())
    });
    assert_eq!(
        json!([replayed["body"], replayed["properties"], replayed["headers"]]),
        json!([expected["body"], expected["properties"], expected["headers"]])
    );
    assert_eq!(
        ["witness", "copied", "graves"].map(|queue| workload.counter(queue, "ready")),
        [0; 3]
    );
}

/// By the broker's own HTTP API, which leaves it there.
fn first_in_work(vhost: &Vhost) -> Value {
    let how =
        json!({"count": 1, "ackmode": "ack_requeue_true", "encoding": "base64", "truncate": 10});
    vhost.rabbit.call(1, reqwest::Method::POST, &format!("queues/{}/work/get", vhost.path), how)[0]
        .take()
}

#[test]
fn only_what_was_chosen_is_replayed_even_among_equal_messages() {
    for kind in ["classic", "quorum"] {
        let (vhost, mut workload) = graveyard(&format!("chosen-{kind}"), kind);
        ["other", "same"].iter().for_each(|queue| mortal(&vhost, queue, json!({})));
        let agent = vhost.agent("");
        for round in 0..6 {
            bury(
                &mut workload,
                ["work", "other"][round % 2],
                200,
                &format!("from={}", round / 2 * 200),
            );
        }
        bury(&mut workload, "same", 10, "identical=true");
        let second = agent.get("brokers/main/queues/graves/messages")["messages"][1]["id"].take();
        assert_eq!(outcome(&replay(&agent, json!({"ids": [second]}))), "DONE 1/0/0 of 1");
        assert_eq!(drain(&mut workload, "work"), [1]);
        assert_eq!(
            outcome(&replay(&agent, json!({"group": "same", "limit": 4}))),
            "DONE 4/0/0 of 4"
        );
        assert_eq!(outcome(&replay(&agent, json!({"group": "same"}))), "DONE 6/0/0 of 6");

        let job = agent
            .preview(json!({"action": "replay", "queue": "graves", "select": {"group": "other"}}));
        bury(&mut workload, "other", 1, "from=9000");
        assert_eq!(outcome(&agent.run_job(&job)), "DONE 600/0/0 of 600");
        assert_eq!(
            (drain(&mut workload, "other"), workload.counter("same", "ready")),
            (upto(600), 10)
        );
        let left: Vec<u64> =
            upto(600).into_iter().filter(|number| *number != 1).chain([9000]).collect();
        assert_eq!(drain(&mut workload, "graves"), left, "{kind}");
    }
}

#[test]
fn a_target_that_is_missing_full_or_forbidden_leaves_the_message_where_it_is() {
    let (vhost, mut workload) = graveyard("targets", "classic");
    let agent = vhost.agent("");
    bury(&mut workload, "work", 10, "size=100");
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    vhost.delete("queues", "work");
    let job = agent.run_job(&job);
    assert_eq!(outcome(&job), "DONE 0/10/0 of 10");
    assert_says(job, &["the queue work does not exist"]);

    let mut left = 10;
    for arguments in [
        json!({"x-max-length": 2, "x-overflow": "reject-publish"}),
        json!({"x-max-length": 2, "x-queue-type": "quorum"}),
        json!({"x-max-length-bytes": 250}),
    ] {
        vhost.queue("work", arguments);
        let job = replay(&agent, json!({}));
        assert_eq!(outcome(&job), format!("DONE 2/{}/0 of {left}", left - 2));
        assert_says(job, &["full or gone"]);
        assert_eq!(drain(&mut workload, "work"), [10 - left, 11 - left]);
        vhost.delete("queues", "work");
        left -= 2;
    }

    vhost.queue("work", json!({}));
    vhost.user("reader", "management", ["", "", ".*"]);
    let reader = Agent::with_config(&vhost.config("reader", "")).with_status("DEGRADED");
    assert_says(&replay(&reader, json!({}))["message"], &["amq.default", "set_permissions"]);
    assert_eq!(drain(&mut workload, "graves"), [6, 7, 8, 9]);
}

#[test]
fn a_replay_stops_when_its_messages_die_again() {
    let (vhost, mut workload) = graveyard("futile", "classic");
    let agent = vhost.agent("");
    bury(&mut workload, "work", 500, "");
    workload.run("responder name=broken queue=work mode=reject");
    let job = replay(&agent, json!({}));
    assert_says(&job["message"], &["have died again"]);
    assert_eq!(job["done"], 20);
    workload.wait_for_queue("graves", "ready", 500);
}

#[test]
fn a_kill_in_mid_replay_loses_nothing() {
    const COUNT: u64 = 4_000;
    for kind in ["classic", "quorum"] {
        let (vhost, mut workload) = graveyard(&format!("kill-{kind}"), kind);
        let mut agent = vhost.agent("");
        bury(&mut workload, "work", COUNT, "");
        let job = agent.preview(json!({"action": "replay", "queue": "graves", "rate": 1_000}));
        for arrived in [300, 1_100, 2_100] {
            agent.start_job(&job);
            until(|| workload.counter("work", "ready"), |ready| *ready > arrived);
            agent.process.end("KILL");
            agent.start_again();
        }
        let job =
            if agent.job(&job)["state"] == "DONE" { agent.job(&job) } else { agent.run_job(&job) };
        assert_eq!(job["state"], "DONE");
        let (arrived, left) = (drain(&mut workload, "work"), drain(&mut workload, "graves"));
        assert_eq!(
            BTreeSet::from_iter(arrived.into_iter().chain(left.clone())),
            BTreeSet::from_iter(upto(COUNT)),
            "{kind}"
        );
        assert!(left.len() as u64 <= job["inDoubt"].as_u64().unwrap(), "{job} {left:?}");
    }
}
