//! Two Artemis nodes, each with an agent that lists no other.

use serde_json::{Value, json};

use super::{exported, tapping};
use crate::support::agent::{count_by, distinct, outcome};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::members::Members;
use crate::support::truth::{is_true, wait_for_truth_in};
use crate::support::workload::Workload;
use crate::support::{assert_says, free_port, until};

const CALLERS: [&str; 4] = ["queue:replies.a", "queue:replies.b", "queue:replies.c", "temp"];

fn start(configs: &[String], rest: &str) -> Members {
    let members = Members::start(configs, rest);
    for agent in &members.agents {
        until(
            || agent.get("brokers")["brokers"][0].take(),
            |it| it["status"] == "OBSERVING" && it["nodes"][1].is_object(),
        );
    }
    members
}

#[test]
fn a_request_and_its_reply_meet_though_different_agents_saw_them() {
    let (nodes, collector) = (Artemis::cluster(), Collector::start(free_port(), true));
    let [mut workload, mut other] = nodes.each_ref().map(Workload::on);
    workload.run(&format!("responder name=r port={} queue=orders drop-every=5", nodes[1].port));
    for (number, reply) in CALLERS.iter().enumerate() {
        workload.run(&format!("caller name=c{number} reply={reply}"));
    }
    // Each node must know of the other's consumers, or it would queue the message itself.
    for address in ["orders", "replies.a", "replies.b", "replies.c"] {
        let node = if address == "orders" { &mut workload } else { &mut other };
        node.run(&format!("queue name={address} create=true"));
        let question = format!("manage resource=address.{address} attribute=remoteQueueNames");
        until(|| node.run(&question)["result"].to_string(), |names| names.contains(address));
    }
    // A cold bridge holds replies for seconds, which looks to a tap like a miss.
    for number in 0..CALLERS.len() {
        workload.run(&format!("send caller=c{number} queue=orders count=25 timeout=60000"));
        workload.run(&format!("await caller=c{number} replies=20"));
    }
    workload.run("forget");
    let configs = nodes.each_ref().map(|node| tapping(node, "5s", &collector));

    let mut members = start(&configs, "");
    for number in 0..CALLERS.len() {
        workload.run(&format!("send caller=c{number} queue=orders count=25 timeout=5000"));
    }
    let is_true_or_doubted = |fate: &Value, flow: &Value| {
        is_true(fate, flow)
            || (fate["fate"] == "UNANSWERED" && flow["reason"] == "CAPTURE_INCOMPLETE")
    };
    wait_for_truth_in(|| members.flows("orders"), &mut workload, is_true_or_doubted);
    let states = count_by(&members.sql("SELECT * FROM flows"), "state");
    assert_eq!((states["COMPLETED"], states.values().sum()), (80, 100));
    assert!(states.contains_key("TIMED_OUT"), "{states:?}");
    until(|| exported(&collector), |count| *count == 100);
    for agent in &members.agents {
        until(
            || agent.stats("orders")["coverage"].take(),
            |it| it["seen"] == 100 && it["total"] == 100,
        );
        assert_eq!(agent.stats("orders")["queue"]["consumers"], 1);
        assert!(!agent.metrics().contains("flow_amendments_total{"), "{}", agent.metrics());
    }
    dead_letters_are_reached_on_either_node(&members, [&mut workload, &mut other]);
    members.agents.iter_mut().for_each(|agent| assert!(agent.process.end("TERM").success()));
    assert_eq!([&mut workload, &mut other].map(|it| it.tap_objects("divertNames").len()), [0, 0]);

    let members = start(&configs, "forwarding = false");
    workload.run("send caller=c0 queue=orders count=25 timeout=5000");
    // On a busy machine the caller's sidecar finds some replies waiting in its own node's queue.
    let mut unknown = members.agents[0].wait_for_verdicts("orders", 25);
    unknown.retain(|flow| flow["state"] != "COMPLETED");
    assert!(unknown.len() >= 5, "five calls got no reply: {unknown:?}");
    assert_eq!(distinct(&unknown, "reason"), "NOT_FORWARDED");
    assert!(!distinct(&members.sql("SELECT * FROM flows"), "reason").contains("NO_SUCH_REQUEST"));
    assert_says(
        members.agents[1].get("rr/diagnostics"),
        &["UNKNOWN: another member may have seen the reply", "cluster.forwarding = true"],
    );
    assert!(!members.agents[0].metrics().contains("shard_forwarding_total{"));
}

fn dead_letters_are_reached_on_either_node(members: &Members, mut nodes: [&mut Workload; 2]) {
    for (node, count) in nodes.iter_mut().zip([2, 5]) {
        node.run(&format!("queue name=DLQ\nfill queue=DLQ count={count}"));
    }
    let (agent, purge) = (&members.agents[0], json!({"action": "purge", "queue": "DLQ"}));
    let depth = |listed: &Value| {
        listed["queues"].as_array().unwrap().iter().find(|it| it["name"] == "DLQ").unwrap()["count"]
            .clone()
    };
    let total = depth(&until(|| agent.get("brokers/main/dlq"), |listed| depth(listed) == 7));
    let first = until(
        || agent.preview(purge.clone()),
        |job| job["warnings"].to_string().contains("reads node"),
    );
    assert_says(&first["warnings"], &["left out, as another member reads node"]);
    let count = first["count"].as_u64().unwrap();
    assert_eq!(
        (outcome(&agent.run_job(&first)), &first["exact"]),
        (format!("DONE {count}/0/0 of {count}"), &json!(false))
    );
    let second = until(|| agent.preview(purge.clone()), |job| job["exact"] == true);
    assert_eq!(count + agent.run_job(&second)["done"].as_u64().unwrap(), total);
    assert_eq!(nodes.map(|node| node.inspect("DLQ").len()), [0, 0]);
}
