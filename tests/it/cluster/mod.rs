//! Several agents as one, as real processes beside real brokers.

mod backlog;
mod faults;
mod load;
mod sampling;
mod shared;
mod sidecars;

use crate::support::agent::{config, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;

/// Taps `orders` and its replies on one node, and exports every flow.
fn tapping(node: &Artemis, deadline: &str, collector: &Collector) -> String {
    let section = config(&[node.url("admin")], "capture = 'tap'\ntap_temporary_queues = true\n");
    format!("{}{section}{}reply = 'replies.*'\n", exporting(collector), route("orders", deadline))
}

fn exporting(collector: &Collector) -> String {
    format!("[otlp]\nendpoint = '{}'\nmax_successes_per_second = 0\n", collector.url)
}

/// How many flows have been exported. None may have been twice.
#[track_caller]
fn exported(collector: &Collector) -> usize {
    let mut seen = std::collections::BTreeMap::new();
    for span in collector.spans().into_iter().filter(|span| span.name.starts_with("request ")) {
        assert_eq!(
            seen.insert(span.span_id.clone(), span.clone()),
            None,
            "it came again as {span:?}"
        );
    }
    seen.len()
}
