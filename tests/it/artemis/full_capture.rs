//! The verdicts that must be true under the tap and on the wire alike.

use super::tap::route_with_replies;
use crate::support::agent::{Agent, Capture, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::truth::{is_true, true_state, wait_for_full_coverage, wait_for_truth};
use crate::support::until;
use crate::support::workload::Workload;

/// Gives the names of the scenarios to a macro that declares their tests.
#[macro_export]
macro_rules! on_each_full_capture_scenario {
    ($declare:ident) => {
        $declare!(
            every_request_gets_its_true_verdict_in_every_pairing,
            several_replies_a_header_and_a_request_that_is_passed_on,
            a_time_to_live_is_the_deadline_and_a_caller_that_leaves_ends_the_wait
        );
    };
}

pub fn every_request_gets_its_true_verdict_in_every_pairing(broker: &Artemis, capture: Capture) {
    let agent =
        Agent::capturing(capture, broker, &route_with_replies("matrix.*", "6s", "*.matrix-reply"));
    let (mut workload, mut sends) = (Workload::on(broker), Vec::new());
    for caller in broker.protocols() {
        for responder in broker.protocols() {
            for kind in ["queue", "temp", "temp-per-request"] {
                for (convention, correlation) in
                    [("message-id", "none"), ("correlation-id", "unique")]
                {
                    let name = format!("{caller}.{responder}.{convention}.{kind}");
                    let reply = if kind == "queue" {
                        format!("queue:{name}.matrix-reply")
                    } else {
                        kind.to_owned()
                    };
                    workload.run(&format!(
                        "responder name=r.{name} protocol={responder} queue=matrix.{name} correlate={convention} drop-every=4 late-every=3 late=8000
                         caller name={name} protocol={caller} reply={reply}"
                    ));
                    sends.push(format!("send caller={name} queue=matrix.{name} count=7 timeout=6000 correlation={correlation}"));
                }
            }
        }
    }
    workload.run(&sends.join("\n"));
    let late = |workload: &mut Workload| {
        workload.fates().iter().filter(|fate| true_state(fate) == "LATE_REPLY").count()
    };
    until(|| late(&mut workload), |late| *late >= 2 * sends.len());

    // A Core responder is shown a random id in place of Qpid's, which only the wire sees.
    let is_unjoinable = |flow: &serde_json::Value| {
        capture == Capture::Tap
            && flow["request_address"].as_str().unwrap().starts_with("matrix.amqp.core.message-id")
    };
    let pairs = wait_for_truth(&agent, "matrix.*", &mut workload, |fate, flow| {
        is_true(fate, flow)
            || (is_unjoinable(flow)
                && flow["state"] == "UNKNOWN"
                && flow["reason"] == "UNJOINABLE_IDS")
    });
    wait_for_full_coverage(&agent, 7 * sends.len());
    let [source, mode] = if capture == Capture::Tap { ["BROKER", "TAP"] } else { ["WIRE"; 2] };
    for (fate, flow) in pairs.iter().filter(|(_, flow)| !flow["latency_ms"].is_null()) {
        assert_eq!(
            (&flow["latency_source"], &flow["capture"]),
            (&source.into(), &mode.into()),
            "{flow}"
        );
        let latency = flow["latency_ms"].as_f64().unwrap();
        assert!(
            fate["latencyMs"]
                .as_f64()
                .is_none_or(|as_the_caller_saw_it| latency <= as_the_caller_saw_it + 2.0),
            "{fate} {flow}"
        );
        assert_eq!(latency > 6_000.0, flow["state"] == "LATE_REPLY", "{flow}");
    }
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps"), [serde_json::Value::Null; 0]);
    let strays = agent
        .sql("SELECT * FROM flows WHERE state = 'ORPHANED_REPLY' AND reason <> 'UNJOINABLE_IDS'");
    assert!(strays.is_empty(), "{strays:?}");
}

pub fn several_replies_a_header_and_a_request_that_is_passed_on(
    broker: &Artemis,
    capture: Capture,
) {
    let routes = format!(
        "{}expect_replies = 2\n{}correlation_header = 'rid'\n{}",
        route("kinds.two.*", "4s"),
        route("kinds.header", "4s"),
        route("kinds.hop.*", "4s"),
    );
    let (agent, mut workload) = (Agent::capturing(capture, broker, &routes), Workload::on(broker));
    workload.run(
        "responder name=both queue=kinds.two.both replies=2
         responder name=half queue=kinds.two.half
         responder name=header queue=kinds.header correlate=header:rid
         responder name=front queue=kinds.hop.front mode=forward:kinds.hop.back
         responder name=back queue=kinds.hop.back correlate=correlation-id
         caller name=c reply=temp
         send caller=c queue=kinds.two.both count=3
         send caller=c queue=kinds.two.half count=3
         send caller=c queue=kinds.header count=3 header=rid
         send caller=c queue=kinds.hop.front count=3 correlation=unique",
    );
    assert!(
        agent
            .wait_for_flows("kinds.two.both", &[("COMPLETED", 3)])
            .iter()
            .all(|flow| flow["reply_count"] == 2)
    );
    assert!(
        agent
            .wait_for_flows("kinds.two.half", &[("TIMED_OUT", 3)])
            .iter()
            .all(|flow| flow["reply_count"] == 1)
    );
    assert_eq!(
        distinct(&agent.wait_for_flows("kinds.header", &[("COMPLETED", 3)]), "matched_by"),
        "HEADER"
    );
    assert_eq!(
        distinct(&agent.wait_for_flows("kinds.hop.*", &[("COMPLETED", 6)]), "request_address"),
        "kinds.hop.back kinds.hop.front"
    );
}

pub fn a_time_to_live_is_the_deadline_and_a_caller_that_leaves_ends_the_wait(
    broker: &Artemis,
    capture: Capture,
) {
    let routes = format!("[[broker.route]]\nrequest = 'ends.ttl'\n{}", route("ends.left.*", "10m"));
    let (agent, mut workload) = (Agent::capturing(capture, broker, &routes), Workload::on(broker));
    workload.run("responder name=r queue=ends.ttl mode=ignore");
    for protocol in broker.protocols() {
        workload.run(&format!("caller name={protocol} protocol={protocol} reply=temp\nsend caller={protocol} queue=ends.ttl ttl=3000"));
    }
    let flows = agent.wait_for_flows("ends.ttl", &[("TIMED_OUT", broker.protocols().len())]);
    assert_eq!(distinct(&flows, "deadline_source"), "EXPIRATION");
    workload.run(
        "responder name=deaf queue=ends.left.deaf mode=ignore
         responder name=slow queue=ends.left.slow late-every=1 late=3000
         caller name=hasty reply=temp-per-request
         send caller=hasty queue=ends.left.deaf timeout=300
         send caller=hasty queue=ends.left.slow timeout=300",
    );
    agent.wait_for_flows("ends.left.deaf", &[("TIMED_OUT", 1)]);
    assert_eq!(
        agent.wait_for_flows("ends.left.slow", &[("LATE_REPLY", 1)])[0]["reason"],
        "AFTER_CALLER_LEFT"
    );
}
