//! What the tap costs a broker whose one queue is saturated, and one at a tenth of that.

use crate::support::rabbitmq::Rabbit;
use crate::support::usage::{cpu_seconds, median, memory_megabytes};

const SECONDS: u32 = 6;
const ROUNDS: usize = 5;

pub fn run() {
    let rabbit = Rabbit::start("firehose", "");
    let (vhost, node) = (rabbit.vhost("firehose"), rabbit.nodes.control("pid 1").parse().unwrap());
    let (agent, mut workload) = (crate::agent_with_defaults(&vhost), vhost.workload());
    workload.run("declare queue=flood");
    // Messages a second, and the broker's CPU for each.
    let mut flood = |rate: &str| {
        let before = cpu_seconds(node);
        let answer = workload.run(&format!("flood queue=flood seconds={SECONDS} {rate}"));
        let received = answer["received"].as_f64().unwrap();
        (received / answer["seconds"].as_f64().unwrap(), (cpu_seconds(node) - before) / received)
    };
    flood("");
    let tenth = format!("rate={:.0}", flood("").0 / 10.0);
    for (load, rate) in [("at saturation", ""), ("at a tenth of it", &*tenth)] {
        let mut round = || {
            let (plain_rate, plain_cost) = flood(rate);
            agent.command(&["tap", "*", "--for", "1m"]);
            let (tapped_rate, tapped_cost) = flood(rate);
            agent.command(&["tap", "--stop"]);
            [plain_rate, tapped_rate / plain_rate, tapped_cost / plain_cost]
        };
        let gaps = || agent.sql("SELECT 1 FROM coverage_gaps").len();
        let (gaps_before, rounds) = (gaps(), (0..ROUNDS).map(|_| round()).collect::<Vec<_>>());
        let [plain_rate, kept, cost] =
            std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
        println!(
            "the tap {load} ({plain_rate:.0} messages a second), the median of {ROUNDS} rounds: {kept:.2} of the throughput is kept, \
             and the broker's CPU for each message is {cost:.1} times as much; {} gap(s)",
            gaps() - gaps_before
        );
    }
    println!("the agent's peak: {:.1} MB", memory_megabytes(agent.process.0.id(), "VmHWM"));
}
