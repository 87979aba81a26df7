//! Spans across outages of the trace store and of the agent.

use std::collections::BTreeSet;

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use prost::Message;

use crate::support::agent::{Agent, route};
use crate::support::artemis::Artemis;
use crate::support::collector::Collector;
use crate::support::workload::Workload;
use crate::support::{free_port, until};

#[test]
fn an_outage_and_a_kill_lose_no_span_and_a_rejected_one_is_counted_and_not_sent_again() {
    let (broker, port) = (Artemis::shared(), free_port());
    let mut agent = Agent::observing(
        broker,
        &format!(
            "{}[otlp]\nendpoint = 'http://me:hunter2@127.0.0.1:{port}'",
            route("exported", "1s")
        ),
    );
    let mut workload = Workload::on(broker);
    workload.run("caller name=c reply=temp\nsend caller=c queue=exported count=10");
    agent.wait_for_flows("exported", &[("ORPHANED", 10)]);
    until(|| agent.log(), |log| log.contains("cannot export spans"));
    agent.process.end("KILL");

    let collector = Collector::start(port, true);
    collector.fail_next(503, Vec::new());
    collector.fail_next(429, Vec::new());
    agent.start_again();
    until(|| agent.metrics(), |metrics| metrics.contains("brokerscope_spans_waiting 0"));

    let partial_success =
        Some(ExportTracePartialSuccess { rejected_spans: 1, error_message: "too old".into() });
    collector.fail_next(200, ExportTraceServiceResponse { partial_success }.encode_to_vec());
    workload.run("send caller=c queue=exported");
    until(
        || agent.metrics(),
        |metrics| {
            metrics.contains("brokerscope_dropped_total{stage=\"export\",reason=\"rejected\"} 1")
        },
    );
    assert!(agent.process.end("TERM").success());

    let spans = collector.spans();
    assert_eq!(
        (spans.len(), spans.iter().map(|span| &span.span_id).collect::<BTreeSet<_>>().len()),
        (10, 10)
    );
    assert_eq!(
        (agent.flows("exported").len(), agent.sql("SELECT id FROM rr_outbox").len()),
        (11, 0)
    );
    assert!(!agent.log().contains("hunter2"));
}
