use brokerscope::internals::core_codec::message::encode_text;
use brokerscope::internals::core_codec::packet::{Outgoing, TemporaryQueue};

use super::{is_true, route_with_replies, wait_for_full_coverage, wait_for_truth};
use crate::artemis::core_client::with_session;
use crate::support::agent::{Agent, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::stomp::Stomp;
use crate::support::workload::Workload;
use crate::support::{let_pass, until};

crate::on_each_version!(
    every_request_gets_its_true_verdict_in_every_pairing,
    several_replies_a_header_and_a_request_that_is_passed_on,
    a_time_to_live_is_the_deadline_and_a_caller_that_leaves_ends_the_wait,
    a_reply_just_after_its_queue_was_deleted_is_late,
);

fn every_request_gets_its_true_verdict_in_every_pairing(broker: &Artemis) {
    let agent = Agent::tapping(&[broker], &route_with_replies("matrix.*", "6s", "*.matrix-reply"));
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
        workload.fates().iter().filter(|fate| super::true_state(fate) == "LATE_REPLY").count()
    };
    until(|| late(&mut workload), |late| *late >= 2 * sends.len());

    // A Core responder is shown a random id in place of Qpid's.
    let is_unjoinable = |flow: &serde_json::Value| {
        flow["request_address"].as_str().unwrap().starts_with("matrix.amqp.core.message-id")
    };
    let pairs = wait_for_truth(&agent, "matrix.*", &mut workload, |fate, flow| {
        is_true(fate, flow)
            || (is_unjoinable(flow)
                && flow["state"] == "UNKNOWN"
                && flow["reason"] == "UNJOINABLE_IDS")
    });
    wait_for_full_coverage(&agent, 7 * sends.len());
    for (fate, flow) in pairs.iter().filter(|(_, flow)| !flow["latency_ms"].is_null()) {
        assert_eq!(
            (&flow["latency_source"], &flow["capture"]),
            (&"BROKER".into(), &"TAP".into()),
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

fn several_replies_a_header_and_a_request_that_is_passed_on(broker: &Artemis) {
    let routes = format!(
        "{}expect_replies = 2\n{}correlation_header = 'rid'\n{}",
        route("kinds.two.*", "4s"),
        route("kinds.header", "4s"),
        route("kinds.hop.*", "4s"),
    );
    let (agent, mut workload) = (Agent::tapping(&[broker], &routes), Workload::on(broker));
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

fn a_time_to_live_is_the_deadline_and_a_caller_that_leaves_ends_the_wait(broker: &Artemis) {
    let routes = format!("[[broker.route]]\nrequest = 'ends.ttl'\n{}", route("ends.left.*", "10m"));
    let (agent, mut workload) = (Agent::tapping(&[broker], &routes), Workload::on(broker));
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

fn a_reply_just_after_its_queue_was_deleted_is_late(broker: &Artemis) {
    let agent = Agent::tapping(&[broker], "[[broker.route]]\nrequest = 'close-call'");
    with_session(broker, "admin", true, async |session| {
        let send = async |to: &str, properties: &[(&str, &str)]| {
            let message = encode_text(to, "", properties);
            session.ask(Outgoing::Send { message: &message }).await.unwrap();
        };
        for id in ["in time", "late"] {
            let name = &uuid::Uuid::new_v4().to_string();
            let queue = TemporaryQueue {
                address: name,
                name,
                filter: None,
                is_multicast: false,
                ring_size: -1,
            };
            session.ask(Outgoing::CreateQueue(queue)).await.unwrap();
            let reply_to = format!("temp-queue://{name}");
            send("close-call", &[("JMSCorrelationID", id), ("JMSReplyTo", &reply_to)]).await;
            until(
                || agent.flows("close-call"),
                |flows| flows.iter().any(|it| it["correlation_id"] == id),
            );
            if id == "in time" {
                send(name, &[("JMSCorrelationID", id)]).await;
            }
            session.ask(Outgoing::DeleteQueue { name }).await.unwrap();
            if id == "late" {
                // The broker's clock counts whole milliseconds.
                let_pass(2);
                send(name, &[("JMSCorrelationID", id)]).await;
            }
        }
    });
    let flows = agent.wait_for_flows("close-call", &[("COMPLETED", 1), ("LATE_REPLY", 1)]);
    assert_eq!(flows[1]["reason"], "AFTER_CALLER_LEFT");
}

#[test]
fn stomp_callers_and_responders_are_joined_by_either_convention() {
    let broker = Artemis::shared();
    let agent = Agent::tapping(&[broker], &route_with_replies("stomp.*", "4s", "stomp-replies"));
    let (mut caller, mut workload) = (Stomp::connect(broker), Workload::on(broker));
    caller.subscribe("stomp-replies");
    workload.run("caller name=jms reply=temp");
    for (queue, convention) in
        [("stomp.by-message", "message-id"), ("stomp.by-correlation", "correlation-id")]
    {
        let mut responder = Stomp::connect(broker);
        responder.subscribe(queue);
        let mut answer = || {
            let request = responder.receive();
            let reply_to = request["reply-to"].replace("\\c", ":");
            responder.send(
                reply_to.trim_start_matches("temp-queue://"),
                &format!("correlation-id:{}", request[convention]),
            );
        };
        caller.send(queue, "reply-to:stomp-replies\ncorrelation-id:first");
        answer();
        caller.receive();
        workload.run(&format!("send caller=jms queue={queue} correlation=unique"));
        answer();
        caller.send(queue, "reply-to:stomp-replies\ncorrelation-id:dropped");
        let flows = agent.wait_for_flows(queue, &[("COMPLETED", 2), ("TIMED_OUT", 1)]);
        assert!(flows.iter().all(|flow| (flow["state"] == "TIMED_OUT") == (flow["correlation_id"] == "dropped")));
    }
    wait_for_full_coverage(&agent, 6);
}

#[test]
fn healthy_traffic_is_discovered_and_a_one_way_address_is_let_go() {
    let broker = Artemis::start("");
    let mut workload = Workload::on(&broker);
    workload.run(
        "responder name=r queue=orders drop-every=50
         caller name=c reply=queue:orders.replies
         responder name=sink queue=events mode=ignore",
    );
    let agent = Agent::tapping(&[&broker], "");
    assert_eq!(workload.tap_objects("divertNames").len(), 4);
    workload.run("reply queue=events count=150\nsend caller=c queue=orders count=200 rate=100 timeout=3000 ttl=3000");
    wait_for_truth(&agent, "orders", &mut workload, is_true);
    wait_for_full_coverage(&agent, 200);
    until(|| workload.tap_objects("divertNames"), |names| names.len() == 3);

    workload.run("responder name=late queue=appeared\ncaller name=t reply=temp\nsend caller=t queue=appeared count=100000 rate=20 background=true");
    until(|| agent.stats("appeared"), |stats| stats["counts"]["COMPLETED"].as_u64() > Some(20));
    assert!(agent.flows("events").is_empty());
}
