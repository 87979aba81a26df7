//! Replays 40,000 durable dead letters on a real broker, against the broker's own `retryMessages()`.
//!
//! `BROKERSCOPE_BASELINE` names a second binary, such as an older release, to time in the same run.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::agent::{Agent, program};
use support::artemis::Artemis;
use support::usage::{TRIAL_WAIT_SECONDS, median, memory_megabytes};
use support::workload::Workload;

const ORIGINS: [&str; 4] = ["orders", "invoices", "refunds", "shipments"];
const EACH: u64 = 10_000;
const ALL: u64 = EACH * ORIGINS.len() as u64;
/// These die after the preview, and must stay.
const LATECOMERS: u64 = 100;
const ROUNDS: usize = 5;

/// One round of one program.
struct Timing {
    preview: f64,
    all: f64,
    group: f64,
    peak_megabytes: f64,
}

struct Round {
    /// The broker's `retryMessages()`.
    own: f64,
    ours: Timing,
    baseline: Option<Timing>,
}

fn main() {
    let broker = Artemis::start("--tuned");
    let mut workload = Workload::on(&broker);
    let baseline = std::env::var("BROKERSCOPE_BASELINE").ok();
    let mut round = || Round {
        own: retry_all(&mut workload),
        ours: time(&program(), &broker, &mut workload),
        baseline: baseline.as_deref().map(|program| time(program, &broker, &mut workload)),
    };
    // Lets the broker's JVM compile its hot paths.
    round();
    let rounds: Vec<Round> = (0..ROUNDS).map(|_| round()).collect();
    let middle = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure));
    let working = |round: &Round| round.ours.all - TRIAL_WAIT_SECONDS;

    println!("{ALL} dead letters from {} queues, the median of {ROUNDS} rounds", ORIGINS.len());
    println!("the broker's retryMessages(): {:.2} s", middle(&|it| it.own));
    println!("a preview of all: {:.2} s", middle(&|it| it.ours.preview));
    println!("a replay of all, with its archive: {:.2} s", middle(&|it| it.ours.all));
    println!(
        "the same less the trial's wait: {:.2} s, {:.2} times retryMessages()",
        middle(&working),
        middle(&|it| working(it) / it.own)
    );
    println!("a replay of one group of {EACH}: {:.2} s", middle(&|it| it.ours.group));
    let peak = rounds.iter().map(|it| it.ours.peak_megabytes).fold(0.0, f64::max);
    println!("the agent's peak: {peak:.1} MB");
    if let Some(baseline) = baseline {
        let theirs = |round: &Round| round.baseline.as_ref().unwrap().all;
        println!(
            "a replay of all by {baseline}: {:.2} s; ours less the trial's wait takes {:.2} times that",
            middle(&theirs),
            middle(&|it| working(it) / theirs(it))
        );
    }
}

fn retry_all(workload: &mut Workload) -> f64 {
    bury_all(workload);
    let started = Instant::now();
    assert_eq!(workload.manage_on("queue.DLQ", "retryMessages", json!([])), ALL);
    workload.wait_for_queue("DLQ", "messageCount", 0);
    started.elapsed().as_secs_f64()
}

/// Each agent runs alone, so that no other reads the dead-letter queue meanwhile.
fn time(program: &str, broker: &Artemis, workload: &mut Workload) -> Timing {
    let agent = Agent::of_program(program, &["--broker", &broker.url("observer")], "")
        .with_status("OBSERVING");
    let (preview, all) = replay(&agent, workload, json!({}), ALL);
    let (_, group) = replay(&agent, workload, json!({"group": ORIGINS[2]}), EACH);
    Timing { preview, all, group, peak_megabytes: memory_megabytes(agent.process.0.id(), "VmHWM") }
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
