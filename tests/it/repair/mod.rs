//! Browsing, sending and jobs, checked with the broker's own clients.

mod crashes;
mod messages;
mod refusals;
mod replays;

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
