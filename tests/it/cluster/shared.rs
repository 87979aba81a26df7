//! Three agents that all list one broker.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use super::{exported, exporting};
use crate::support::agent::{Agent, brokerscope, config, outcome, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::members::Members;
use crate::support::truth::{is_true, wait_for_truth_in};
use crate::support::workload::{Workload, upto};
use crate::support::{Process, assert_says, free_port, until};

const CALLS: usize = 300;

#[test]
fn they_share_one_tap_and_any_of_them_answers_for_all() {
    let (broker, collector) = (Artemis::start(""), Collector::start(free_port(), true));
    let section = config(
        &[broker.url("admin")],
        &format!("tap_temporary_queues = true\n{}", route("orders", "4s")),
    );
    let mut members = Members::start(&vec![exporting(&collector) + &section; 3], "");
    let mut workload = Workload::on(&broker);
    workload
        .run("responder name=r queue=orders drop-every=25\ncaller name=c reply=temp-per-request");
    let reader = members.reader();
    let (asked, third) = ((reader + 1) % 3, (reader + 2) % 3);
    let agent = &members.agents[asked];

    assert_says(agent.command(&["tap", "orders", "--for", "10m"]), &["orders"]);
    assert_eq!(members.agents[third].get("taps")["taps"][0]["inPlace"], true);
    let [tap] = workload.tap_objects("addressNames").try_into().unwrap();
    assert_says(tap, &[&format!("tap.m{reader}-")]);
    let watch = brokerscope()
        .args(["watch", "--json", "--state", "TIMED_OUT", "--agent", &agent.url])
        .stdout(Stdio::piped())
        .spawn();
    let mut watch = Process(watch.unwrap());

    workload.run(&format!("send caller=c queue=orders count={CALLS} rate=100 timeout=4000"));
    wait_for_truth_in(|| members.flows("orders"), &mut workload, is_true);
    assert_eq!(members.sql("SELECT id FROM flows").len(), CALLS);
    assert!(members.agents.iter().all(|it| it.flows("orders").len() > CALLS / 5));
    until(|| exported(&collector), |count| *count == CALLS);
    let watched = BufReader::new(watch.0.stdout.take().unwrap()).lines().take(CALLS / 25);
    assert_eq!(watched.map(Result::unwrap).collect::<BTreeSet<_>>().len(), CALLS / 25);

    each_gives_the_same_answers(&members);
    assert_says(agent.command(&["cluster"]), &["m0", "m1", "m2", "(this one)", "main/127.0.0.1"]);
    assert_says(
        members.agents[reader].metrics(),
        &[
            "\nmemberlist_cluster_size 3",
            "\nmemberlist_events_total{event=\"joined\"} 2",
            "\nshard_distribution{broker=\"main\",node=\"m1\"} 2",
            &format!(
                "\nshard_forwarding_total{{from_node=\"m{reader}\",to_node=\"m{asked}\",result=\"ok\"}}"
            ),
        ],
    );
    one_queue_has_one_job(&members.agents[asked], &members.agents[third], &mut workload);

    // The tap was ordered through one member and placed by another, and outlasts both.
    members.agents[reader].process.end("KILL");
    let agent = &members.agents[asked];
    until(
        || workload.tap_objects("addressNames"),
        |taps| taps.len() == 1 && !taps[0].contains(&format!("tap.m{reader}-")),
    );
    for path in ["rr/stats", "rr/flows", "audit"] {
        let answer = agent.get(path);
        assert_eq!(
            json!([answer["partial"], answer["missingMembers"]]),
            json!([true, [format!("m{reader}")]])
        );
    }
    assert_eq!(agent.stats("orders")["coverage"]["ratio"], Value::Null);
    agent.wait_for_status("OBSERVING");
    agent.command(&["tap", "--stop"]);
    assert_eq!(workload.tap_objects("divertNames"), [""; 0]);
}

fn each_gives_the_same_answers(members: &Members) {
    let mut latencies: Vec<f64> =
        members.flows("orders").iter().filter_map(|it| it["latency_ms"].as_f64()).collect();
    latencies.sort_by(f64::total_cmp);
    let stored = members.flows("orders");
    let mut listings = BTreeSet::new();
    for agent in &members.agents {
        let stats = until(|| agent.stats("orders"), |it| it["coverage"]["total"] == CALLS);
        assert_eq!(stats["counts"], json!({"COMPLETED": 288, "TIMED_OUT": 12}));
        assert_eq!(stats["coverage"]["seen"], CALLS);
        let (p95, true_p95) = (stats["latency"]["p95Ms"].as_f64().unwrap(), latencies[273]);
        assert!((p95 - true_p95).abs() <= true_p95 / 100.0, "{p95} is not {true_p95}");

        let (mut listed, mut cursor) = (Vec::<Value>::new(), Some(String::new()));
        while let Some(after) = cursor {
            let page = agent.get(&format!("rr/flows?limit=37{after}"));
            assert_eq!(page["partial"], false);
            listed.extend(page["flows"].as_array().unwrap().clone());
            cursor = page["nextCursor"].as_str().map(|it| format!("&cursor={it}"));
        }
        assert!(listed.is_sorted_by_key(|flow| std::cmp::Reverse(flow["requestedAt"].to_string())));
        let ids: Vec<String> = listed.iter().map(|flow| flow["id"].to_string()).collect();
        assert_eq!((ids.len(), ids.iter().collect::<BTreeSet<_>>().len()), (CALLS, CALLS));
        listings.insert(ids);
        for flow in [&stored[0], &stored[CALLS - 1]] {
            assert_eq!(
                agent.get(&format!("rr/flows/{}", flow["id"].as_str().unwrap()))["timeline"][0]["kind"],
                "REQUESTED"
            );
        }
        assert_says(agent.command(&["why", "orders"]), &["12"]);
        assert_says(agent.command(&["queues"]), &["orders", "OBSERVING"]);
    }
    assert_eq!(listings.len(), 1);
}

fn one_queue_has_one_job(agent: &Agent, other: &Agent, workload: &mut Workload) {
    workload.set_dead_letter_queue("work", "work.dlq");
    workload.run("queue name=work create=true\nfill queue=work count=40");
    workload.bury("work");
    let replay = json!({"action": "replay", "queue": "work.dlq", "rate": 1});
    let (job, rival) = (agent.preview(replay.clone()), other.preview(replay));
    other.start_job(&job);
    let start = |job: &Value| format!("jobs/{}/start", job["id"].as_str().unwrap());
    let (status, refusal) = agent.post(&start(&rival), json!({"confirm": "work.dlq"}));
    assert_eq!(status, 409, "{refusal}");
    agent.command(&["jobs", "cancel", job["id"].as_str().unwrap()]);
    other.post(&start(&job), json!({"confirm": "work.dlq", "rate": 1_000}));
    assert_eq!(
        outcome(&until(|| agent.job(&job), |it| it["state"] != "RUNNING")),
        "DONE 40/0/0 of 40"
    );
    assert_eq!(workload.numbers("work"), upto(40));
    assert_eq!([agent, other].map(|it| it.sql("SELECT * FROM audit").len()), [0, 0]);
    assert_eq!(other.get("jobs")["jobs"].as_array().unwrap().len(), 2);
    for member in [agent, other] {
        let (archive, export) =
            (["jobs", "archive", job["id"].as_str().unwrap()], ["messages", "export", "work"]);
        assert_eq!(
            [archive, export].map(|it| member.command(&it).lines().count() as u64),
            [job["count"].as_u64().unwrap(); 2]
        );
    }
    assert_says(other.command(&["audit"]), &["TAP_START", "JOB_DONE", "local@127.0.0.1 via m"]);
}
