//! RabbitMQ, with its own Java clients on the other side.

mod access;
mod amqp10;
mod bodies;
pub mod calls;
mod cluster;
mod conventions;
mod dead_letters;
mod discovery;
mod frameworks;
mod harm;
mod interruptions;
mod lost_requests;
mod odd_bytes;
mod quorum;
mod raw_client;
mod replays;
mod second_deaths;
mod streams;
mod tap_safety;
mod trials;
mod unrouted;

use serde_json::{Value, json};

use crate::support::agent::Agent;
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::until;
use crate::support::workload::{Workload, encoded};

/// Declares tests that take a broker, once for each supported version.
macro_rules! on_each_rabbitmq {
    ($($test:ident),* $(,)?) => {
        mod on_4_2 {
            $(#[test] fn $test() { super::$test(super::Rabbit::shared()) })*
        }
        mod on_4_1 {
            $(
                #[test]
                #[ignore = "slow to set up: make test-all"]
                fn $test() { super::$test(super::Rabbit::shared_4_1()) }
            )*
        }
        mod on_3_13 {
            $(
                #[test]
                #[ignore = "slow to set up: make test-all"]
                fn $test() { super::$test(super::Rabbit::shared_3_13()) }
            )*
        }
    };
}
use on_each_rabbitmq;

const TAP: &str = "capture = 'tap'\n";

/// A queue whose dead letters go to the queue `graves`.
fn mortal(vhost: &Vhost, name: &str, mut arguments: Value) {
    (arguments["x-dead-letter-exchange"], arguments["x-dead-letter-routing-key"]) =
        (json!(""), json!("graves"));
    vhost.queue(name, arguments);
}

/// The option of `fill` that sets these headers.
fn headers(pairs: &[(&str, &str)]) -> String {
    let pairs: Vec<_> = pairs
        .iter()
        .map(|(name, text)| encoded(&format!("{}:{}", encoded(name), encoded(text))))
        .collect();
    format!("headers={}", pairs.join(","))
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

/// A classic `work` whose dead letters go to `graves`, which is classic, or quorum with no delivery limit.
fn work_and_graves(vhost: &Vhost, kind: &str) -> Workload {
    let unlimited = match vhost.rabbit.get("overview")["rabbitmq_version"].as_str() {
        Some(version) if version.starts_with("3.") => json!({"x-queue-type": kind}),
        _ => json!({"x-queue-type": kind, "x-delivery-limit": -1}),
    };
    vhost.queue("graves", if kind == "quorum" { unlimited } else { json!({}) });
    mortal(vhost, "work", json!({}));
    vhost.workload()
}

/// Previews a replay of `graves`, and runs it until it ends.
#[track_caller]
fn replay(agent: &Agent, select: Value) -> Value {
    agent.run_job(&agent.preview(json!({"action": "replay", "queue": "graves", "select": select})))
}

/// Previews a replay of a whole queue, and runs it until it ends.
#[track_caller]
fn replay_all(agent: &Agent, queue: &str) -> Value {
    agent.run_job(&agent.preview(json!({"action": "replay", "queue": queue})))
}

/// Publishes through the management API. An empty `exchange` is the default exchange.
#[track_caller]
fn publish(vhost: &Vhost, exchange: &str, key: &str, properties: Value, body: &str) {
    let exchange = if exchange.is_empty() { "amq.default" } else { exchange };
    let path = format!("exchanges/{}/{}/publish", vhost.path, encoded(exchange));
    let message = json!({"routing_key": key, "properties": properties, "payload": body, "payload_encoding": "string"});
    assert_eq!(vhost.rabbit.call(1, reqwest::Method::POST, &path, message)["routed"], true);
}

/// Takes a queue's messages, each with its `routing_key`, `properties` and `payload`.
#[track_caller]
fn take_all(vhost: &Vhost, queue: &str) -> Vec<Value> {
    let path = format!("queues/{}/{}/get", vhost.path, encoded(queue));
    let all = json!({"count": 100, "ackmode": "ack_requeue_false", "encoding": "auto"});
    serde_json::from_value(vhost.rabbit.call(1, reqwest::Method::POST, &path, all)).unwrap()
}

/// Each group of a queue as its origin, cause and count, in order.
#[track_caller]
fn groups(agent: &Agent, queue: &str) -> Vec<String> {
    let groups = agent.get(&format!("brokers/main/dlq/{queue}/groups"))["groups"].take();
    let told = |it: &Value| format!("{} {} {}", it["originAddress"], it["cause"], it["count"]);
    let groups = groups.as_array().unwrap().iter();
    let mut groups = Vec::from_iter(groups.map(|it| told(it).replace(['"', '\\'], "")));
    groups.sort();
    groups
}

/// The names that `dlq list` gives, once the agent has read every setting.
#[track_caller]
fn listed(agent: &Agent) -> Vec<String> {
    let list = until(|| agent.get("brokers/main/dlq"), |list| list["exact"] == true);
    let queues = list["queues"].as_array().unwrap().iter();
    queues.map(|queue| queue["name"].as_str().unwrap().to_owned()).collect()
}

/// Runs printed `rabbitmqctl` commands in a shell, as a person who pastes them does.
#[track_caller]
fn paste(rabbit: &Rabbit, commands: &str) {
    let script = format!(
        "rabbitmqctl() {{ {}/testbed/rabbitmq \"$0\" ctl 1 rabbitmqctl \"$@\"; }}\n{commands}",
        env!("CARGO_MANIFEST_DIR"),
    );
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-c", &script]).arg(&rabbit.nodes.folder).output().unwrap();
    assert!(output.status.success(), "{commands}: {output:?}");
}

/// Runs the first commands that `doctor` has printed, for a new user whose password is its name.
#[track_caller]
fn make_user_as_printed(rabbit: &Rabbit, printed: &str, user: &str) {
    let lines = printed.lines().map(str::trim).skip_while(|line| !line.starts_with("rabbitmqctl "));
    let commands: Vec<_> = lines.take_while(|line| line.starts_with("rabbitmqctl ")).collect();
    let commands = commands
        .join("\n")
        .replace("add_user brokerscope ", &format!("add_user {user} {user} "))
        .replace(" brokerscope ", &format!(" {user} "));
    paste(rabbit, &commands);
}

/// Takes a queue's messages, and returns their numbers in its order.
#[track_caller]
fn drain(workload: &mut Workload, queue: &str) -> Vec<u64> {
    serde_json::from_value(
        workload.run(&format!("drain queue={queue} bodies=false"))["numbers"].take(),
    )
    .unwrap()
}
