//! Browsing, sending and jobs, checked with the broker's own clients.

mod bodies;
mod cluster;
mod crashes;
mod messages;
mod refusals;
mod replays;
mod targets;
mod trials;
mod twins;

use serde_json::{Value, json};

use crate::support::agent::{Agent, config, outcome};
use crate::support::artemis::Artemis;
use crate::support::workload::{Workload, upto};

/// As the user with the fewest rights that jobs need.
fn repairing(broker: &Artemis, rest: &str) -> (Agent, Workload) {
    let rest = format!("{rest}\n{}", crate::support::agent::route("nothing", "1s"));
    (Agent::observing(broker, &rest), Workload::on(broker))
}

fn as_admin(broker: &Artemis, rest: &str) -> Agent {
    Agent::with_config(&config(&[broker.url("admin")], rest)).with_status("OBSERVING")
}

/// Makes the queue `name` with these address settings, and its dead-letter queue `<name>.dead`.
fn declare(workload: &mut Workload, name: &str, settings: Value) {
    workload.run(&format!("queue name={name} create=true\nqueue name={name}.dead create=true"));
    configure(workload, name, settings);
}

/// Replaces the settings that `declare` gave.
fn configure(workload: &mut Workload, name: &str, mut settings: Value) {
    let own_queue = json!(format!("{name}.dead"));
    settings.as_object_mut().unwrap().entry("deadLetterAddress").or_insert(own_queue);
    workload.manage("addAddressSettings", json!([name, settings.to_string()]));
}

/// `options` are those of the workload's `fill`.
fn dead_letters(workload: &mut Workload, name: &str, options: &str) {
    workload.run(&format!("fill queue={name} {options}"));
    workload.bury(name);
}

fn preview_replay(agent: &Agent, name: &str) -> Value {
    agent.preview(json!({"action": "replay", "queue": format!("{name}.dead")}))
}

fn archived(job: &Value) -> Vec<Value> {
    let archive = std::fs::read_to_string(job["archive"].as_str().unwrap()).unwrap_or_default();
    archive.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
