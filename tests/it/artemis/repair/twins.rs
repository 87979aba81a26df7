//! Messages that a filter cannot tell apart, as restoring an archive makes them.

use serde_json::{Value, json};

use super::{archived, as_admin, dead_letters, declare, outcome, upto};
use crate::support::agent::Agent;
use crate::support::artemis::Artemis;
use crate::support::now;
use crate::support::workload::Workload;

crate::on_each_version!(
    a_job_takes_no_twin_that_is_outside_its_selection_scheduled_or_new,
    a_purge_of_a_paged_queue_leaves_a_scheduled_twin,
    twins_that_are_all_selected_are_all_replayed,
);

fn header(name: &str, kind: &str, value: Value) -> Value {
    json!({"name": name, "type": kind, "value": value})
}

/// A copy of a listed message with another `n`.
fn twin(original: &Value, n: u64, is_scheduled: bool) -> Value {
    let mut copy = original.clone();
    let headers = copy["headers"].as_array_mut().unwrap();
    headers.retain(|header| header["name"] != "n");
    headers.push(header("n", "INT", json!(n)));
    if is_scheduled {
        headers.push(header("_AMQ_SCHED_DELIVERY", "LONG", json!(now() + 3_600_000)));
    }
    copy
}

fn send(agent: &Agent, queue: &str, messages: &[Value]) {
    let lines: Vec<String> = messages.iter().map(Value::to_string).collect();
    let file = agent.file("twins.jsonl");
    std::fs::write(&file, lines.join("\n") + "\n").unwrap();
    agent.command(&["messages", "send", queue, "--file", file.to_str().unwrap()]);
}

fn page(agent: &Agent, queue: &str, offset: u64) -> Vec<Value> {
    let page = agent.get(&format!("brokers/main/queues/{queue}/messages?offset={offset}"));
    page["messages"].as_array().unwrap().clone()
}

fn a_job_takes_no_twin_that_is_outside_its_selection_scheduled_or_new(broker: &Artemis) {
    let (agent, mut workload) = (as_admin(broker, ""), Workload::on(broker));
    for action in ["delete", "expire", "move", "replay"] {
        for case in ["filtered", "by-id", "scheduled", "new"] {
            let (name, dead) =
                (format!("twin.{action}.{case}"), format!("twin.{action}.{case}.dead"));
            declare(&mut workload, &name, json!({}));
            let expiry = json!({"expiryAddress": name}).to_string();
            workload.manage("addAddressSettings", json!([dead, expiry]));
            dead_letters(&mut workload, &name, "count=1");
            let first = page(&agent, &dead, 0).remove(0);
            let (select, taken, left) = match case {
                "filtered" => {
                    send(&agent, &dead, &[twin(&first, 1, false)]);
                    (json!({"filter": "n = 1 OR n = 7"}), 1, vec![0])
                }
                "by-id" => {
                    send(&agent, &dead, &[twin(&first, 1, false), twin(&first, 2, false)]);
                    (json!({"ids": [page(&agent, &dead, 1)[0]["id"]]}), 1, vec![0, 2])
                }
                "scheduled" => {
                    send(&agent, &dead, &[twin(&first, 1, true)]);
                    (json!({"limit": 9}), 0, vec![])
                }
                _ => (json!({"limit": 9}), 0, vec![1]),
            };
            let target = (action == "move").then_some(&name);
            let job = agent.preview(
                json!({"action": action, "queue": dead, "target": target, "select": select}),
            );
            if case == "new" {
                send(&agent, &dead, &[twin(&first, 1, false)]);
            }

            let job = agent.run_job(&job);
            assert_eq!(outcome(&job), "DONE 1/0/0 of 1", "{name}: {job}");
            assert_eq!(archived(&job).len(), 1, "{name}");
            assert_eq!(workload.numbers(&dead), left, "{name}");
            let scheduled = u64::from(case == "scheduled");
            assert_eq!(
                workload.counter(&dead, "messageCount"),
                left.len() as u64 + scheduled,
                "{name}"
            );
            let arrived = if action == "delete" { vec![] } else { vec![taken] };
            assert_eq!(workload.numbers(&name), arrived, "{name}");
        }
    }
}

fn a_purge_of_a_paged_queue_leaves_a_scheduled_twin(broker: &Artemis) {
    const DLQ: &str = "paged.twins";
    let (agent, mut workload) = (as_admin(broker, ""), Workload::on(broker));
    declare(&mut workload, "lot-of-twins", json!({}));
    dead_letters(&mut workload, "lot-of-twins", "count=100");
    let originals: Vec<Value> = (0..2)
        .flat_map(|n| page(&agent, "lot-of-twins.dead", 50 * n).into_iter().take(50))
        .collect();
    workload.run(&format!("queue name={DLQ} create=true"));
    send(&agent, DLQ, &[twin(&originals[90], 1_000, true)]);
    send(&agent, DLQ, &originals);
    assert_eq!(workload.run(&format!("queue name={DLQ}"))["paging"], true);

    let job = agent.run_job(&agent.preview(json!({"action": "purge", "queue": DLQ})));
    assert!(job["done"].as_u64() >= Some(99), "{job}");
    let scheduled =
        workload.manage_on(&format!("queue.{DLQ}"), "listScheduledMessagesAsJSON", json!([]));
    assert!(scheduled.as_str().unwrap().contains(r#""n":1000"#), "{scheduled}");
}

fn twins_that_are_all_selected_are_all_replayed(broker: &Artemis) {
    let (agent, mut workload) = (as_admin(broker, ""), Workload::on(broker));
    declare(&mut workload, "doubled", json!({}));
    dead_letters(&mut workload, "doubled", "count=30");
    let originals = page(&agent, "doubled.dead", 0);
    let twins: Vec<Value> = (30..).zip(&originals).map(|(n, it)| twin(it, n, false)).collect();
    send(&agent, "doubled.dead", &twins);
    let job = agent.run_job(&super::preview_replay(&agent, "doubled"));
    assert_eq!(outcome(&job), "DONE 60/0/0 of 60");
    assert_eq!(workload.numbers("doubled"), upto(60));
}
