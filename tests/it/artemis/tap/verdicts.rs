use brokerscope::internals::core_codec::message::encode_text;
use brokerscope::internals::core_codec::packet::{Outgoing, TemporaryQueue};

use super::{is_true, route_with_replies, wait_for_full_coverage, wait_for_truth};
use crate::artemis::core_client::with_session;
use crate::artemis::full_capture;
use crate::support::agent::{Agent, Capture};
use crate::support::artemis::Artemis;
use crate::support::stomp::Stomp;
use crate::support::workload::Workload;
use crate::support::{let_pass, until};

macro_rules! under_a_tap {
    ($($test:ident),*) => {
        $(fn $test(broker: &Artemis) { full_capture::$test(broker, Capture::Tap) })*
        crate::on_each_version!($($test,)* a_reply_just_after_its_queue_was_deleted_is_late);
    };
}
crate::on_each_full_capture_scenario!(under_a_tap);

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
