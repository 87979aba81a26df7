//! What the wire has not seen, it must not claim.

use std::net::Ipv4Addr;

use serde_json::Value;

use super::{Place, gaps, is_true_or_unknown};
use crate::support::agent::{Agent, distinct, route, run_once};
use crate::support::truth::{id_of_call, id_of_flow, is_true, wait_for_truth};
use crate::support::tunnel::Tunnel;
use crate::support::{assert_says, now, until};

super::on_each_broker!(
    a_start_under_traffic_gives_no_false_verdict_and_true_ones_within_ten_seconds,
    a_reply_over_tls_is_not_called_missing,
    a_frozen_agent_has_a_gap_and_then_true_verdicts_again,
);

/// Waits until the requests that `must_be_true` picks have true verdicts, and no flow has a false one.
#[track_caller]
fn wait_for_no_false_verdict(
    agent: &Agent,
    place: &mut Place,
    must_be_true: impl Fn(&Value) -> bool,
) {
    let faults = || {
        let fates = place.workload.fates();
        let mut flows = agent.sql("SELECT * FROM flows");
        let mut faults = Vec::new();
        for fate in fates {
            let own =
                Vec::from_iter(flows.extract_if(.., |flow| id_of_flow(flow) == id_of_call(&fate)));
            let is_right = match &own[..] {
                _ if fate["fate"] == "PENDING" => false,
                [flow] if must_be_true(&fate) => is_true(&fate, flow),
                [flow] => is_true_or_unknown(&fate, flow),
                others => others.is_empty() && !must_be_true(&fate),
            };
            faults.extend((!is_right).then(|| format!("{fate} has {}", Value::from(own))));
        }
        let is_denied = |flow: &&Value| flow["reason"] == "NO_SUCH_REQUEST";
        faults.extend(flows.iter().filter(is_denied).map(Value::to_string));
        faults
    };
    until(faults, Vec::is_empty);
}

fn a_start_under_traffic_gives_no_false_verdict_and_true_ones_within_ten_seconds(mut place: Place) {
    let queues =
        Vec::from_iter(place.protocols.iter().map(|protocol| format!("running.{protocol}")));
    for (queue, protocol) in queues.iter().zip(place.protocols) {
        place.attach(queue, protocol, "drop-every=5 delay=20", "");
        place.send(queue, "count=1 timeout=3000");
        place.workload.run(&format!("await caller={queue}"));
    }
    for queue in &queues {
        place.send(queue, "count=120 rate=10 size=20000 timeout=3000 background=true");
    }
    let started_at = now();
    let agent = place.agent(&route("running.*", "3s"));
    let is_due = |fate: &Value| fate["sentAt"].as_i64() > Some(started_at + 10_000);
    queues.iter().for_each(|queue| drop(place.workload.run(&format!("await caller={queue}"))));
    wait_for_no_false_verdict(&agent, &mut place, is_due);
    assert!(place.workload.fates().iter().any(|fate| is_due(fate) && fate["fate"] == "UNANSWERED"));
}

fn a_reply_over_tls_is_not_called_missing(mut place: Place) {
    let tunnel = Tunnel::start((Ipv4Addr::LOCALHOST, place.tls_port).into(), Some(&place.ca));
    let agent = place.agent(&route("hidden", "3s"));
    place.attach("hidden", place.protocols[0], &format!("drop-every=2 port={}", tunnel.port), "");
    place.send("hidden", "count=6 timeout=3000");
    let pairs = wait_for_truth(&agent, "hidden", &mut place.workload, is_true_or_unknown);
    let flows = Vec::from_iter(pairs.into_iter().map(|(_, flow)| flow));
    assert_eq!(distinct(&flows, "state"), "COMPLETED UNKNOWN");
    assert_eq!(distinct(&flows, "reason"), "NULL TLS_TRAFFIC");
    assert_says(agent.command(&["why", "hidden"]), &["TLS"]);
    let says = [
        &*format!("port {} is read", place.port),
        &format!("port {} uses TLS and cannot be read; 1 client is", place.tls_port),
    ];
    assert_says(run_once("doctor", &place.section).1, &says);
}

fn a_frozen_agent_has_a_gap_and_then_true_verdicts_again(mut place: Place) {
    let agent = place.agent(&route("frozen.*", "5s"));
    let queues =
        Vec::from_iter(place.protocols.iter().map(|protocol| format!("frozen.{protocol}")));
    for (queue, protocol) in queues.iter().zip(place.protocols) {
        place.attach(queue, protocol, "drop-every=10", "");
    }
    agent.process.signal("STOP");
    // These are several times what the ring holds.
    queues
        .iter()
        .for_each(|queue| place.send(queue, "count=100 size=200000 timeout=5000 background=true"));
    queues.iter().for_each(|queue| drop(place.workload.run(&format!("await caller={queue}"))));
    agent.process.signal("CONT");
    until(|| gaps(&agent), |gaps| gaps.contains("RING_OVERFLOW"));

    // The connections have lost their frame boundaries, which the next messages show again.
    queues
        .iter()
        .for_each(|queue| place.send(queue, "count=15 rate=5 timeout=5000 background=true"));
    queues.iter().for_each(|queue| drop(place.workload.run(&format!("await caller={queue}"))));
    let recovered_at = now();
    queues.iter().for_each(|queue| place.send(queue, "count=10 timeout=5000"));
    wait_for_no_false_verdict(&agent, &mut place, |fate| {
        fate["sentAt"].as_i64() >= Some(recovered_at)
    });
}
