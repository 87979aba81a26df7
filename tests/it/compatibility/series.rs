//! The names of metrics and spans, which show only once there is something to count.

use std::collections::BTreeSet;

use super::{assert_kept, fixture};
use crate::support::agent::{config, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::members::Members;
use crate::support::workload::Workload;
use crate::support::{free_port, until};

/// `name{label,label}` for a sample, and the line itself for a type.
fn fact(line: &str) -> Option<String> {
    if line.starts_with('#') {
        return line.starts_with("# TYPE").then(|| line.to_owned());
    }
    let (name, labels) = line.rsplit_once(' ')?.0.split_once('{').unwrap_or((line, ""));
    // Other tests leave queues on this broker whose names hold quotes.
    let labels = labels.replace(r"\\", "").replace(r#"\""#, "");
    let labels: BTreeSet<&str> =
        labels.split('"').step_by(2).map(|it| it.trim_matches([',', '=', '}'])).collect();
    let labels = Vec::from_iter(labels.into_iter().filter(|label| !label.is_empty()));
    Some(format!("{}{{{}}}", name.split(' ').next()?, labels.join(",")))
}

#[test]
fn the_metrics_and_the_attributes_of_spans_only_grow() {
    let (broker, collector) = (Artemis::shared(), Collector::start(free_port(), true));
    let rest = format!("{}[otlp]\nendpoint = {:?}", route("promised.*", "1s"), collector.url);
    let members = Members::start(&vec![config(&[broker.url("observer")], &rest); 2], "");
    collector.fail_next(400, Vec::new());
    members.agents[0].inject("panic/span_exporter");
    // Each caller's flow fails and is then amended, and some callers belong to each member.
    let mut workload = Workload::on(broker);
    for caller in 0..16 {
        workload.run(&format!(
            "caller name=c{caller} reply=queue:promised-replies.{caller} consume=false
             send caller=c{caller} queue=promised.calls correlation=unique trace=sampled"
        ));
    }
    let failed = || members.sql("SELECT id FROM flows WHERE state <> 'AWAITING_REPLY'").len();
    until(failed, |count| *count == 16);
    workload.run("responder name=r queue=promised.calls");

    let read = || {
        let metrics = members.agents.iter().map(|agent| agent.metrics()).collect::<String>();
        let attributes = collector.spans().into_iter().flat_map(|span| span.attributes);
        let mut facts = BTreeSet::from_iter(metrics.lines().filter_map(fact));
        facts.extend(attributes.map(|it| format!("span {}", it.key)));
        facts
    };
    let promised = std::fs::read_to_string(fixture("series.txt")).unwrap();
    let missing = || {
        // A span tells its route's coverage only once the broker's counters have been read.
        workload.run("send caller=c0 queue=promised.calls correlation=unique trace=sampled");
        let facts = read();
        Vec::from_iter(promised.lines().filter(|line| !facts.contains(*line)))
    };
    until(missing, Vec::is_empty);
    until(|| members.sql("SELECT id FROM rr_outbox"), Vec::is_empty);
    assert_kept("series.txt", read());
}
