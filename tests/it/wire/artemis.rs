use std::net::Ipv6Addr;

use super::{Place, gaps, own_artemis};
use crate::artemis::full_capture;
use crate::support::agent::{Agent, Capture, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::stomp::Stomp;
use crate::support::truth::{is_true, wait_for_truth};
use crate::support::tunnel::Tunnel;
use crate::support::until;
use crate::support::workload::Workload;

macro_rules! on_the_wire {
    ($($test:ident),*) => {
        $(#[test] fn $test() { full_capture::$test(&own_artemis().broker, Capture::Wire) })*
    };
}
crate::on_each_full_capture_scenario!(on_the_wire);

#[test]
#[ignore = "slow to set up: make test-all"]
fn the_oldest_and_the_newest_version_are_read() {
    for version in ["2.18", "2.57"] {
        let broker = Artemis::start(&format!("--version {version}"));
        full_capture::every_request_gets_its_true_verdict_in_every_pairing(&broker, Capture::Wire);
    }
}

#[test]
fn a_send_counts_at_its_commit_and_never_if_it_is_rolled_back() {
    let mut place = Place::on_artemis();
    let agent = place.agent(&route("tx.*", "3s"));
    for protocol in place.protocols {
        let queue = &format!("tx.{protocol}");
        place.attach(queue, protocol, "", "");
        place.send(queue, "count=3 rollback=true timeout=1");
        place.send(queue, "count=2 transacted=true persistent=true");
    }
    agent.wait_for_flows("tx.*", &[("COMPLETED", 6)]);
    for counter in ["divertNames", "addressNames", "queueNames"] {
        assert_eq!(place.workload.tap_objects(counter), [""; 0]);
    }
    assert_eq!(gaps(&agent), "");
}

#[test]
fn redeliveries_are_counted_until_the_request_is_dead_lettered() {
    let mut place = Place::on_artemis();
    let agent = place.agent(&route("poison.*", "20s"));
    for protocol in place.protocols {
        let queue = &format!("poison.{protocol}");
        place.attach(queue, protocol, "mode=rollback", "");
        place.send(queue, "");
    }
    let flows = agent.wait_for_flows("poison.*", &[("DEAD_LETTERED", 3)]);
    assert!(
        flows.iter().all(|flow| flow["redeliveries"] == 1 && flow["capture"] == "WIRE"),
        "{flows:#?}"
    );
    place.workload.run("drain queue=DLQ");
}

#[test]
fn an_older_sessions_acknowledgement_counts_unless_it_is_rolled_back() {
    let mut place = Place::on_artemis();
    let queues = [("poison.older", "mode=rollback"), ("plain.older", "")];
    queues.iter().for_each(|(queue, mode)| place.attach(queue, "core", mode, ""));
    let agent = place.agent(&route("*.older", "20s"));
    place.send("poison.older", "");
    agent.wait_for_flows("poison.older", &[("DEAD_LETTERED", 1)]);
    place.send("plain.older", "");
    let acknowledged = "SELECT request_address FROM flows JOIN flow_events ON flow_id = id
        WHERE request_address GLOB '*.older' AND kind = 'ACKNOWLEDGED'";
    let flows = until(|| agent.sql(acknowledged), |flows| !flows.is_empty());
    assert_eq!(distinct(&flows, "request_address"), "plain.older");
    place.workload.run("drain queue=DLQ");
}

#[test]
fn a_further_acceptor_is_read_over_ipv6() {
    let own = own_artemis();
    let tunnel = Tunnel::start((Ipv6Addr::LOCALHOST, own.ipv6_port).into(), None);
    let agent = Agent::capturing(Capture::Wire, &own.broker, &route("six", "3s"));
    let mut workload = Workload::on(&own.broker);
    workload.run(&format!(
        "responder name=r queue=six protocol=amqp drop-every=3 port={}
        caller name=c reply=temp
        send caller=c queue=six count=6 timeout=3000",
        tunnel.port
    ));
    let pairs = wait_for_truth(&agent, "six", &mut workload, is_true);
    assert!(
        pairs.iter().all(|(_, flow)| flow["consumer"].as_str().unwrap().contains("[::1]:")),
        "{pairs:?}"
    );
}

#[test]
fn a_reply_by_stomp_is_not_called_missing() {
    let own = own_artemis();
    let agent = Agent::capturing(Capture::Wire, &own.broker, &route("by-stomp", "3s"));
    let (mut responder, mut workload) = (Stomp::connect(&own.broker), Workload::on(&own.broker));
    responder.subscribe("by-stomp");
    workload.run("caller name=c reply=queue:from-stomp\nsend caller=c queue=by-stomp count=2 correlation=unique");
    let id = responder.receive().remove("correlation-id").unwrap();
    responder.send("from-stomp", &format!("correlation-id:{id}"));
    let flows = agent.wait_for_flows("by-stomp", &[("UNKNOWN", 2)]);
    assert_eq!(distinct(&flows, "reason"), "UNDECODED_PROTOCOL");
}
