//! RabbitMQ, with its own Java clients on the other side.

mod access;
mod calls;
mod cluster;
mod harm;
mod letters;
mod replays;
mod streams;
mod tap_safety;

use serde_json::{Value, json};

use crate::support::rabbitmq::Vhost;
use crate::support::workload::Workload;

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
