//! Keeps the counters of 5,000 queues fresh.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use crate::support::rabbitmq::Rabbit;
use crate::support::until;
use crate::support::usage::{cpu_seconds, memory_megabytes};

const QUEUES: usize = 5_000;
const SECONDS: u64 = 60;

pub fn run() {
    let rabbit = Rabbit::start("listing", "");
    let (vhost, node) = (rabbit.vhost("listing"), rabbit.nodes.control("pid 1").parse().unwrap());
    vhost.put("policies", "all", json!({"pattern": ".*", "definition": {"dead-letter-exchange": "lost", "max-length": 100_000}}));
    (0..QUEUES).for_each(|number| vhost.queue(&format!("service-{number}.requests"), json!({})));
    let share_of_a_core =
        |process: u32, before: f64| (cpu_seconds(process) - before) / SECONDS as f64 * 100.0;
    // The new queues report once, and then fall silent.
    std::thread::sleep(Duration::from_secs(20));
    let before = cpu_seconds(node);
    std::thread::sleep(Duration::from_secs(SECONDS));
    let unobserved = share_of_a_core(node, before);

    let agent = crate::agent_with_defaults(&vhost);
    let queues = || agent.get("brokers/main/queues");
    until(queues, |all| all["exact"] == true && all["queues"].as_array().unwrap().len() == QUEUES);
    let (before, mut readings) = (cpu_seconds(node), BTreeSet::new());
    for _ in 0..SECONDS / 4 {
        std::thread::sleep(Duration::from_secs(4));
        readings.insert(queues()["queues"][0]["readAt"].to_string());
    }
    println!(
        "{QUEUES} queues: {} listings in {SECONDS} s take the broker from {unobserved:.1}% of a core to {:.1}%; the agent's peak is {:.1} MB",
        readings.len() - 1,
        share_of_a_core(node, before),
        memory_megabytes(agent.process.0.id(), "VmHWM")
    );
}
