//! Catches up on a million calls that lie in a real Kafka node.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use support::agent::{Agent, route};
use support::kafka::Kafka;
use support::members::Members;
use support::usage::{cpu_seconds, median, memory_megabytes};

const CALLS: u64 = 1_000_000;
const ROUNDS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(180);

fn main() {
    let kafka = Kafka::start("bench", "--tuned");
    let mut workload = kafka.workload();
    for (name, unanswered) in [("healthy", 0), ("lossy", CALLS / 25)] {
        let dropping = CALLS.checked_div(unanswered).map(|every| format!("drop-every={every}"));
        workload.run(&format!(
            "topic name={name}.request partitions=6
            topic name={name}.reply partitions=6
            flows request={name}.request reply={name}.reply count={CALLS} size=256 {}",
            dropping.unwrap_or_default()
        ));
        for size in [1, 3].into_iter().filter(|size| *size == 1 || unanswered == 0) {
            let rounds: Vec<_> =
                (0..ROUNDS).map(|_| catch_up(&kafka, name, unanswered, size)).collect();
            let [cpu, wall] = [0, 1].map(|figure| median(rounds.iter().map(|round| round[figure])));
            println!(
                "{CALLS} calls, {unanswered} unanswered, {size} agent(s): {:.0} flows a CPU-second, {wall:.1} s in all, and at most {:.1} MB each",
                CALLS as f64 / cpu,
                rounds.iter().map(|round| round[2]).fold(0.0, f64::max)
            );
        }
    }
}

/// The agents' CPU seconds, the seconds in all, and the highest peak memory, until every verdict is stored.
fn catch_up(kafka: &Kafka, name: &str, unanswered: u64, size: usize) -> [f64; 3] {
    let routes = route(&format!("{name}.request"), "5s");
    let config = format!("[[broker]]\nurls = {:?}\nlookback = '1h'\n{routes}", kafka.urls());
    let began = Instant::now();
    let agents = match size {
        1 => vec![Agent::with_config(&config).with_status("OBSERVING")],
        _ => Members::start(&vec![config; size], "").agents,
    };
    loop {
        let totals: Vec<_> =
            agents.iter().flat_map(|it| it.sql("SELECT * FROM route_stats")).collect();
        let sum = |column| totals.iter().filter_map(|row| row[column].as_u64()).sum::<u64>();
        if ["flows", "completed", "timed_out", "requests_total"].map(sum)
            == [CALLS, CALLS - unanswered, unanswered, CALLS]
        {
            let processes = || agents.iter().map(|agent| agent.process.0.id());
            let peak = processes().map(|it| memory_megabytes(it, "VmHWM")).fold(0.0, f64::max);
            return [processes().map(cpu_seconds).sum(), began.elapsed().as_secs_f64(), peak];
        }
        assert!(began.elapsed() < TIMEOUT, "{totals:?}");
        std::thread::sleep(Duration::from_millis(200));
    }
}
