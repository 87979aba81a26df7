use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{bury, drain, mortal, on_each_rabbitmq, replay, work_and_graves};
use crate::support::agent::{Agent, outcome, run_once};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::workload::{Workload, upto};
use crate::support::{assert_says, until};

on_each_rabbitmq!(
    only_what_was_chosen_is_replayed_even_among_equal_messages,
    every_kind_of_length_limit_counts_and_a_target_that_drops_its_head_is_filled_to_half,
);

fn graveyard(name: &str, kind: &str) -> (Vhost<'static>, Workload) {
    let vhost = Rabbit::shared().vhost(name);
    let workload = work_and_graves(&vhost, kind);
    (vhost, workload)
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
        [r"^brokerscope\.", r"^brokerscope\.|^work$", r"^brokerscope\.|^graves$"],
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
    expected["properties"].as_object_mut().unwrap().remove("user_id").unwrap();
    assert_eq!(
        (&replayed["routingKey"], &replayed["properties"]["expiration"]),
        (&json!("made"), &json!("600000"))
    );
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

fn only_what_was_chosen_is_replayed_even_among_equal_messages(rabbit: &Rabbit) {
    for kind in ["classic", "quorum"] {
        let vhost = rabbit.vhost(&format!("chosen-{kind}"));
        let mut workload = work_and_graves(&vhost, kind);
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
fn a_target_that_is_away_interrupts_the_job_and_skips_nothing() {
    let (vhost, mut workload) = graveyard("away", "classic");
    let agent = vhost.agent("");
    bury(&mut workload, "work", 10, "");
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    vhost.delete("queues", "work");
    let stopped = agent.run_job(&job);
    assert_eq!(outcome(&stopped), "INTERRUPTED 0/0/0 of 10");
    assert_says(&stopped["message"], &["the queue work does not exist"]);

    vhost.queue("work", json!({}));
    let note = agent.preview(json!({"action": "replay", "queue": "graves"}));
    assert_says(&note["warnings"], &["work has no dead-letter exchange"]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 10/0/0 of 10");
    assert_eq!(drain(&mut workload, "work"), upto(10));
    vhost.delete("queues", "work");
    vhost.wait_until_clean();
}

fn every_kind_of_length_limit_counts_and_a_target_that_drops_its_head_is_filled_to_half(
    rabbit: &Rabbit,
) {
    let vhost = rabbit.vhost("lengths");
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    let policy = |pattern: &str, length: u64| json!({"pattern": pattern, "apply-to": "queues", "definition": {"max-length": length}});
    vhost.put("policies", "theirs", policy("^by-(policy|operator)", 8));
    vhost.put("operator-policies", "cap", policy("^(?=by-)by-operator", 6));
    let targets = [
        ("rejects", json!({"x-max-length": 5, "x-overflow": "reject-publish"}), 5),
        ("quorum", json!({"x-max-length": 5, "x-queue-type": "quorum"}), 2),
        ("bytes", json!({"x-max-length-bytes": 650}), 3),
        ("by-policy", json!({}), 4),
        ("by-operator", json!({}), 3),
    ];
    let jobs = targets.map(|(target, arguments, fitting)| {
        let source = format!("for-{target}");
        vhost.queue(target, arguments);
        workload.run(&format!("declare queue={source}\nfill queue={source} count=10 size=100"));
        let job = agent.preview(json!({"action": "move", "queue": source, "target": target}));
        agent.start_job(&job);
        (job, source, target, fitting)
    });
    for (job, source, target, fitting) in jobs {
        let job = until(|| agent.job(&job), |job| job["state"] != "RUNNING");
        assert_eq!(outcome(&job), format!("INTERRUPTED {fitting}/0/0 of 10"), "{target}");
        assert_says(&job["message"], &["no room"]);
        let all = [drain(&mut workload, target), drain(&mut workload, &source)];
        assert_eq!((all[0].len(), all.concat()), (fitting, upto(10)), "{target}");
    }
}

#[test]
fn without_the_rights_the_preview_refuses_and_those_that_doctor_prints_are_enough() {
    let (vhost, mut workload) = graveyard("forbidden", "classic");
    bury(&mut workload, "work", 3, "");
    for rights in [
        ["", ".*", ".*"],
        [".*", "^work$", ".*"],
        [".*", r"^brokerscope\.", ".*"],
        [".*", ".*", "^graves$"],
    ] {
        vhost.user("limited", "monitoring", rights);
        let agent = Agent::with_config(&vhost.config("limited", "")).with_status("DEGRADED");
        let refusal =
            agent.post("jobs?dryRun=true", json!({"action": "replay", "queue": "graves"})).1;
        assert_says(
            refusal,
            &["may not send messages from graves to work", "|^work$'", "|^graves$'"],
        );
    }

    let printed = run_once("doctor", &vhost.config("limited", "")).1;
    let repairs = printed.split_once("LIMITED  repairs").expect(&printed).1;
    super::make_user_as_printed(vhost.rabbit, repairs, "repairer");
    let agent = Agent::with_config(&vhost.config("repairer", "")).with_status("OBSERVING");
    assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 3/0/0 of 3");
    assert_eq!(vhost.rabbit.get("permissions/forbidden/limited")["read"], "^graves$");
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
