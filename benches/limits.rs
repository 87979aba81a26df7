//! What the agent costs when idle, and how far a real Artemis can push its memory.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use support::agent::{Agent, route};
use support::artemis::Artemis;
use support::usage::{cpu_seconds, memory_megabytes};
use support::workload::Workload;
use support::{free_port, let_pass, until};

const WATCHED_SECONDS: i64 = 30;
const UNANSWERED: u64 = 1_000_000;
/// The workload remembers each request, and so is made to forget after this many.
const BURST: u64 = 100_000;

fn main() {
    println!(
        "{:<44}{:>14}{:>14}{:>10}{:>10}",
        "", "% of a core", "the broker's", "MB now", "peak MB"
    );
    let broker = Artemis::start("--tuned");
    let mut workload = Workload::on(&broker);
    watch("no queues", &broker, 0);
    workload.run("queues prefix=few count=1000");
    watch("1,000 queues", &broker, 1_000);
    unanswered(&broker, &mut workload);
    workload.run("queues prefix=many count=9000");
    watch("10,000 queues", &broker, 10_000);
    drop((workload, broker));

    let broker = Artemis::start("--roomy");
    let mut workload = Workload::on(&broker);
    workload.run("queues prefix=few count=10\nqueues prefix=passing count=100000 temporary=true");
    watch("100,000 temporary queues", &broker, 10);
}

/// With default settings, and a trace store that is down.
fn start(broker: &Artemis, user: &str, rest: &str) -> Agent {
    let (url, collector) = (broker.url(user), free_port());
    Agent::with_config(&format!(
        "[otlp]\nendpoint = 'http://127.0.0.1:{collector}'\n[[broker]]\nurls = {url:?}\n{rest}"
    ))
    .with_status("OBSERVING")
}

fn print(name: &str, [agent_share, broker_share]: [String; 2], agent: &Agent) {
    let [now, peak] = ["VmRSS", "VmHWM"].map(|field| memory_megabytes(agent.process.0.id(), field));
    println!("{name:<44}{agent_share:>14}{broker_share:>14}{now:>10.1}{peak:>10.1}");
}

fn watch(name: &str, broker: &Artemis, queues: usize) {
    let agent = start(broker, "observer", "");
    // The first rounds also read each address's settings.
    let_pass(10_000);
    let used = || [&agent.process, &broker.process].map(|process| cpu_seconds(process.0.id()));
    let before = used();
    let_pass(WATCHED_SECONDS * 1_000);
    let after = used();
    let shares = [0, 1].map(|it| (after[it] - before[it]) * 100.0 / WATCHED_SECONDS as f64);
    print(name, shares.map(|share| format!("{share:.2}")), &agent);
    // A figure counts only if the agent was doing its work.
    let listed = || agent.get("brokers/main/queues")["queues"].as_array().map_or(0, Vec::len);
    until(listed, |listed| *listed >= queues);
}

fn unanswered(broker: &Artemis, workload: &mut Workload) {
    workload.run("responder name=r queue=ignored mode=ignore\ncaller name=c reply=queue:replies");
    let rest = format!("capture = 'tap'\n{}reply = 'replies'", route("ignored", "30s"));
    let mut agent = start(broker, "tapper", &rest);
    for _ in 0..UNANSWERED / BURST {
        workload.run(&format!(
            "send caller=c queue=ignored count={BURST} rate=10000 timeout=1 correlation=unique trace=sampled\nforget"
        ));
    }
    let sums = "SELECT sum(flows) AS flows, sum(awaiting_reply) AS open, sum(requests_total) AS total FROM route_stats";
    let sums =
        until(|| agent.sql(sums).remove(0), |it| it["open"] == 0 && it["total"] == UNANSWERED);
    print("a million unanswered requests, tapped", Default::default(), &agent);
    let gaps = agent.sql("SELECT DISTINCT reason FROM coverage_gaps");
    let metrics = agent.metrics();
    let shed = metrics.lines().filter(|line| line.starts_with("brokerscope_dropped_total"));
    println!(
        "  {} became flows; gaps {}; {:?}",
        sums["flows"],
        serde_json::json!(gaps),
        Vec::from_iter(shed)
    );
    assert!(sums["flows"] == UNANSWERED || !gaps.is_empty());
    agent.process.end("TERM");
}
