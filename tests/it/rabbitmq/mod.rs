//! RabbitMQ, with its own Java clients on the other side.

mod access;
mod calls;
mod cluster;
mod harm;
mod letters;
mod replays;
mod streams;

use serde_json::{Value, json};

use crate::support::agent::{Agent, brokerscope};
use crate::support::rabbitmq::Vhost;
use crate::support::workload::Workload;
use crate::support::{scratch_folder, until};

const TAP: &str = "capture = 'tap'\n";

/// A queue whose dead letters go to the queue `graves`.
fn mortal(vhost: &Vhost, name: &str, mut arguments: Value) {
    (arguments["x-dead-letter-exchange"], arguments["x-dead-letter-routing-key"]) =
        (json!(""), json!("graves"));
    vhost.queue(name, arguments);
}

/// `options` are those of `fill`.
#[track_caller]
fn bury(workload: &mut Workload, queue: &str, count: u64, options: &str) {
    let before = workload.counter("graves", "ready");
    workload.run(&format!(
        "fill queue={queue} count={count} {options}\nreject queue={queue} count={count}"
    ));
    workload.wait_for_queue("graves", "ready", before + count);
}

/// Takes a queue's messages, and returns their numbers in its order.
#[track_caller]
fn drain(workload: &mut Workload, queue: &str) -> Vec<u64> {
    serde_json::from_value(
        workload.run(&format!("drain queue={queue} bodies=false"))["numbers"].take(),
    )
    .unwrap()
}

/// Waits for a finding of this kind.
#[track_caller]
fn finding(agent: &Agent, kind: &str) -> Value {
    let find = |all: &Value| {
        all["findings"].as_array().unwrap().iter().find(|it| it["kind"] == kind).cloned()
    };
    find(&until(|| agent.get("findings"), |all| find(all).is_some())).unwrap()
}

/// Runs `doctor` or `cleanup`. Returns whether it succeeded, and all that it printed.
fn run_once(command: &str, config: &str) -> (bool, String) {
    let folder = scratch_folder();
    std::fs::write(folder.path().join("config.toml"), config).unwrap();
    let output = brokerscope()
        .args(command.split(' '))
        .args(["--config", "config.toml"])
        .current_dir(&folder)
        .output()
        .unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "{part} is not in {text}"));
}
