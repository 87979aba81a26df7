//! RabbitMQ, with its own Java clients on the other side.

mod access;
mod amqp10;
mod calls;
mod cluster;
mod conventions;
mod dead_letters;
mod harm;
mod interruptions;
mod lost_requests;
mod quorum;
mod replays;
mod second_deaths;
mod streams;
mod tap_safety;
mod trials;

use serde_json::{Value, json};

use crate::support::agent::Agent;
use crate::support::rabbitmq::{Rabbit, Vhost};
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
