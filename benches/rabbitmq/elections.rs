//! How long after its election a stream's new leader is shown, when the old one stops or is killed.

use std::time::Instant;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::rabbitmq::Rabbit;
use crate::support::until;

const ROUNDS: usize = 3;

pub fn run() {
    let rabbit = Rabbit::start("elections", "--nodes 3 --unreachable-names");
    let vhost = rabbit.vhost("elections");
    vhost.queue("log", json!({"x-queue-type": "stream"}));
    let agent = crate::agent_with_defaults(&vhost);
    let shown = || agent.get("brokers/main/topology")["streams"][0].clone();
    for is_killed in [false, true] {
        let seconds = (0..ROUNDS).map(|_| {
            let old = until(shown, |stream| {
                stream["replicas"].as_array().is_some_and(|all| all.len() == 2)
            })["leader"]
                .take();
            let node: u16 = old
                .as_str()
                .unwrap()
                .trim_matches(|it: char| !it.is_ascii_digit())
                .parse()
                .unwrap();
            let elected = || {
                rabbit.call(
                    node % 3 + 1,
                    Method::GET,
                    "queues/elections/log?columns=leader",
                    Value::Null,
                )["leader"]
                    .take()
            };
            let end = || match is_killed {
                true => rabbit.nodes.signal(node, "KILL"),
                false => drop(rabbit.nodes.control(&format!("down {node}"))),
            };
            let seconds = std::thread::scope(|scope| {
                scope.spawn(end);
                let (leader, elected_at) =
                    (until(elected, |leader| leader.is_string() && *leader != old), Instant::now());
                until(shown, |stream| stream["leader"] == leader);
                elected_at.elapsed().as_secs_f64()
            });
            rabbit.nodes.control(&format!("up {node}"));
            seconds
        });
        let seconds: Vec<f64> = seconds.collect();
        println!(
            "a new leader is shown {seconds:.1?} s after another node names it, when the old one is {}",
            if is_killed { "killed" } else { "stopped" }
        );
    }
}
