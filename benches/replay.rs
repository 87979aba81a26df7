//! Replays 40,000 durable dead letters on a real broker, against the broker's own `retryMessages()`.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::agent::Agent;
use support::artemis::Artemis;
use support::usage::{median, memory_megabytes};
use support::workload::Workload;

const ORIGINS: [&str; 4] = ["orders", "invoices", "refunds", "shipments"];
const EACH: u64 = 10_000;
const ALL: u64 = EACH * ORIGINS.len() as u64;
/// These die after the preview, and must stay.
const LATECOMERS: u64 = 100;
const ROUNDS: usize = 5;

fn main() {
    let broker = Artemis::start("--tuned");
    let agent = Agent::with_flags(&["--broker", &broker.url("observer")]).with_status("OBSERVING");
    let mut workload = Workload::on(&broker);
    let mut round = || {
        bury_all(&mut workload);
        let started = Instant::now();
        assert_eq!(workload.manage_on("queue.DLQ", "retryMessages", json!([])), ALL);
        workload.wait_for_queue("DLQ", "messageCount", 0);
        let own = started.elapsed().as_secs_f64();
        let (preview, all) = replay(&agent, &mut workload, json!({}), ALL);
        let (_, group) = replay(&agent, &mut workload, json!({"group": ORIGINS[2]}), EACH);
        [own, preview, all, group, all / own]
    };
    // Lets the broker's JVM compile its hot paths.
    round();
    let rounds: Vec<_> = (0..ROUNDS).map(|_| round()).collect();
    let [own, preview, all, group, ratio] =
        std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
    println!("{ALL} dead letters from {} queues, the median of {ROUNDS} rounds", ORIGINS.len());
    println!("the broker's retryMessages(): {own:.2} s");
    println!(
        "a replay of all: {all:.2} s, {ratio:.2} times that, after a preview of {preview:.2} s"
    );
    println!("a replay of one group of {EACH}: {group:.2} s");
    println!("the agent's peak: {:.1} MB", memory_megabytes(agent.process.0.id(), "VmHWM"));
}

/// The origins take turns, as they would in an incident.
fn bury_all(workload: &mut Workload) {
    for queue in ORIGINS.into_iter().chain(["DLQ"]) {
        workload.run(&format!("queue name={queue} create=true"));
        workload.manage_on(&format!("queue.{queue}"), "removeAllMessages", json!([]));
    }
    for queue in ORIGINS.repeat(10) {
        workload.run(&format!("fill queue={queue} count={} size=256", EACH / 10));
        workload.bury(queue);
    }
    workload.wait_for_queue("DLQ", "messageCount", ALL);
}

/// The seconds that the preview and the job took.
fn replay(agent: &Agent, workload: &mut Workload, select: Value, count: u64) -> (f64, f64) {
    bury_all(workload);
    let started = Instant::now();
    let job = agent.preview(json!({"action": "replay", "queue": "DLQ", "select": select}));
    let preview = started.elapsed().as_secs_f64();
    workload.run(&format!("fill queue={} count={LATECOMERS}", ORIGINS[2]));
    workload.bury(ORIGINS[2]);

    let started = Instant::now();
    agent.start_job(&job);
    let id = job["id"].as_str().unwrap();
    while agent.sql(&format!("SELECT state FROM rr_job WHERE id = '{id}'"))[0]["state"] == "RUNNING"
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(agent.job(&job)["done"], count);
    workload.wait_for_queue("DLQ", "messageCount", ALL - count + LATECOMERS);
    (preview, seconds)
}
