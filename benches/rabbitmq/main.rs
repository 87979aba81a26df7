//! Measures the agent against real RabbitMQ nodes. An argument picks one part by its name.

mod elections;
mod firehose;
mod listing;
mod replay;
#[allow(dead_code)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use support::agent::{Agent, program};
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

fn agent_with_defaults(vhost: &Vhost) -> Agent {
    program_with_defaults(&program(), vhost)
}

/// Without the quick polling that tests have.
fn program_with_defaults(program: &str, vhost: &Vhost) -> Agent {
    let config = vhost.config("guest", "");
    let lines = config.lines().filter(|line| {
        !line.starts_with("sample_interval") && !line.starts_with("management_rate")
    });
    let config = lines.collect::<Vec<_>>().join("\n");
    Agent::of_program(program, &["--config", "config.toml"], &config).with_status("OBSERVING")
}
