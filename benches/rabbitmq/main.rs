//! Measures the agent against real RabbitMQ nodes. An argument picks one part by its name.

mod elections;
mod firehose;
mod listing;
mod replay;
#[allow(dead_code)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use support::agent::Agent;
use support::rabbitmq::Vhost;

fn main() {
    let parts: [(&str, fn()); 4] = [
        ("replay", replay::run),
        ("firehose", firehose::run),
        ("listing", listing::run),
        ("elections", elections::run),
    ];
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for (name, run) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            run();
        }
    }
}

/// Without the quick polling that tests have.
fn agent_with_defaults(vhost: &Vhost) -> Agent {
    let config = vhost.config("guest", "");
    let lines = config.lines().filter(|line| {
        !line.starts_with("sample_interval") && !line.starts_with("management_rate")
    });
    Agent::with_config(&lines.collect::<Vec<_>>().join("\n")).with_status("OBSERVING")
}
