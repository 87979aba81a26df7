//! Calls whose addresses the broker names differently than their clients do, or lists only as
//! subscriptions.

use std::sync::OnceLock;

use serde_json::{Value, json};

use super::mqtt_client::{Mqtt, Properties};
use super::route_with_replies;
use crate::support::agent::{Agent, config, distinct};
use crate::support::artemis::Artemis;
use crate::support::stomp::Stomp;
use crate::support::workload::Workload;
use crate::support::{free_port, now, until};

/// Discovery would find other tests' queues on a shared broker, and their diverts would be in the
/// way, so these tests take turns on a broker of their own.
macro_rules! on_own_broker {
    ($($test:ident),* $(,)?) => {
        mod on_2_40 {
            $(#[test] fn $test() { super::in_turn(&super::BROKERS[0], "2.40", super::$test) })*
        }
        mod on_2_57 {
            $(
                #[test]
                #[ignore = "slow to set up: make test-all"]
                fn $test() { super::in_turn(&super::BROKERS[1], "2.57", super::$test) }
            )*
        }
    };
}

on_own_broker!(
    mqtt_calls_are_discovered_and_get_their_verdicts,
    mqtt_clients_may_subscribe_to_wildcards,
    a_subscriber_of_everything_gets_none_of_the_agents_management_replies,
    responders_on_a_temporary_subscription_are_discovered,
    a_reply_address_loses_the_prefix_that_its_callers_acceptor_strips,
);

type Shared = OnceLock<std::sync::Mutex<(Artemis, u16)>>;
static BROKERS: [Shared; 2] = [const { OnceLock::new() }; 2];

/// Gives `test` a broker whose first acceptor strips prefixes, and the port of one that does not.
fn in_turn(shared: &Shared, version: &str, test: fn(&Artemis, u16)) {
    let shared = shared.get_or_init(|| {
        let port = free_port();
        let properties = [
            "artemis.extraParams.anycastPrefix=/queue/,jms.queue.",
            "plain.factoryClassName=org.apache.activemq.artemis.core.remoting.impl.netty.NettyAcceptorFactory",
            "plain.params.host=127.0.0.1",
            &format!("plain.params.port={port}"),
        ];
        let options = properties.map(|it| format!("--property acceptorConfigurations.{it}"));
        let options = format!("--version {version} {}", options.join(" "));
        (Artemis::lasting_with(&format!("names-{version}"), &options), port).into()
    });
    let turn = shared.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    test(&turn.0, turn.1);
}

/// An agent with a tap and no other setting, once that copies each of `sources`.
fn discovering(broker: &Artemis, sources: &[&str]) -> Agent {
    let agent = Agent::with_config(&config(&[broker.url("tapper")], "capture = 'tap'"));
    let agent = agent.with_status("OBSERVING");
    let mut workload = Workload::on(broker);
    until(|| diverted(&mut workload), |found| sources.iter().all(|it| found.contains(&json!(it))));
    agent
}

/// The sources of the taps' diverts.
fn diverted(workload: &mut Workload) -> Vec<Value> {
    let names = workload.tap_objects("divertNames");
    let source = |name: &String| {
        let answer = workload.try_run(&format!("manage resource=divert.{name} attribute=address"));
        Some(answer.ok()?["result"].take())
    };
    names.iter().filter_map(source).collect()
}

fn state_of(flows: &[Value], id: &str) -> Value {
    flows.iter().find(|flow| flow["correlation_id"] == id).unwrap()["state"].clone()
}

fn request(response_topic: &str, id: &[u8]) -> Properties {
    Properties {
        response_topic: Some(response_topic.to_owned()),
        correlation_data: Some(id.to_vec()),
        expiry_seconds: Some(3),
    }
}

fn mqtt_calls_are_discovered_and_get_their_verdicts(broker: &Artemis, _: u16) {
    let (topic, response_topic) = ("service/math/add", "replies/v1.2/caller");
    let (route, replies) = ("service.math.add", r"replies.v1\.2.caller");
    let mut responder = Mqtt::subscribed(broker, "adder", topic);
    let mut caller = Mqtt::subscribed(broker, "caller", response_topic);
    let mut agent = discovering(broker, &[route, replies]);

    for id in [&b"text"[..], &[0, 0xff, 0xfe]] {
        caller.publish(topic, &request(response_topic, id));
        let received = responder.receive();
        responder.answer(received);
        caller.receive();
    }
    agent.wait_for_flows(route, &[("COMPLETED", 2)]);
    caller.publish(topic, &request(response_topic, b"dropped"));
    caller.publish(topic, &request(response_topic, b"late"));
    caller.publish(topic, &Properties::default());
    let [_, late, _] = [(); 3].map(|()| responder.receive());
    agent.wait_for_flows(route, &[("COMPLETED", 2), ("TIMED_OUT", 2)]);
    responder.answer(late);

    let flows =
        agent.wait_for_flows(route, &[("COMPLETED", 2), ("LATE_REPLY", 1), ("TIMED_OUT", 1)]);
    assert_eq!(distinct(&flows, "correlation_id"), "00fffe dropped late text");
    assert_eq!(state_of(&flows, "late"), "LATE_REPLY");
    assert_eq!(distinct(&flows, "reply_address"), replies);
    assert_eq!(distinct(&flows, "deadline_source"), "EXPIRATION");
    assert_eq!(distinct(&flows, "convention"), "mqtt");
    assert_eq!(distinct(&flows, "requester"), "caller");
    assert!(distinct(&flows, "responder").contains("adder"), "{flows:?}");
    agent.process.end("TERM");
}

fn mqtt_clients_may_subscribe_to_wildcards(broker: &Artemis, _: u16) {
    let (topic, route) = ("fleet/7/reboot", "fleet.7.reboot");
    let mut responder = Mqtt::subscribed(broker, "device", "fleet/+/reboot");
    let mut caller = Mqtt::subscribed(broker, "console", "console/replies");
    let mut listener = Mqtt::subscribed(broker, "listener", "listener/#");
    let mut agent = discovering(broker, &["fleet.#", "console.replies", "listener.#"]);
    let mut call = |caller: &mut Mqtt, response_topic, id: &str| {
        caller.publish(topic, &request(response_topic, id.as_bytes()));
        let request = responder.receive();
        if id != "dropped" {
            responder.answer(request);
            assert_eq!(caller.receive().correlation_data.unwrap(), id.as_bytes());
        }
    };
    call(&mut caller, "console/replies", "first");
    call(&mut listener, "listener/a", "under a wildcard");
    agent.wait_for_flows(route, &[("COMPLETED", 2)]);

    // The probe of the wildcard ends after 100 messages, and the route is then tapped by itself.
    for n in 0..100 {
        call(&mut caller, "console/replies", &n.to_string());
    }
    let mut workload = Workload::on(broker);
    until(
        || diverted(&mut workload),
        |found| !found.contains(&json!("fleet.#")) && found.contains(&json!(route)),
    );
    call(&mut caller, "console/replies", "dropped");
    agent.wait_for_flows("fleet.*", &[("COMPLETED", 102), ("TIMED_OUT", 1)]);

    agent.process.end("TERM");
    call(&mut caller, "console/replies", "after the tap");
    call(&mut listener, "listener/a", "after the tap");
}

fn a_subscriber_of_everything_gets_none_of_the_agents_management_replies(broker: &Artemis, _: u16) {
    let mut subscriber = Mqtt::subscribed(broker, "everything", "#");
    let _agent = Agent::observing(broker, "");
    let correlation_data = Some(b"own".to_vec());
    subscriber.publish("own", &Properties { correlation_data, ..Properties::default() });
    assert_eq!(subscriber.receive().correlation_data.as_deref(), Some(&b"own"[..]));
}

fn responders_on_a_temporary_subscription_are_discovered(broker: &Artemis, _: u16) {
    let (route, replies) = ("examples", "examples.replies");
    let [mut responder, mut caller] = [route, replies].map(|topic| {
        let mut client = Stomp::connect(broker).on_topics();
        client.subscribe(topic);
        client
    });
    let mut agent = discovering(broker, &[route, replies]);
    let mut call = |id: &str, timeout: i64| {
        let expires = now() + timeout;
        caller.send(route, &format!("reply-to:{replies}\ncorrelation-id:{id}\nexpires:{expires}"));
    };
    call("answered", 60_000);
    responder.receive();
    responder.send(replies, "correlation-id:answered");
    agent.wait_for_flows(route, &[("COMPLETED", 1)]);
    call("dropped", 3_000);
    agent.wait_for_flows(route, &[("COMPLETED", 1), ("TIMED_OUT", 1)]);

    drop(responder);
    until(|| agent.command(&["why", route]), |why| why.contains("leaving none"));
    call("unheard", 3_000);
    let flows = agent.wait_for_flows(route, &[("COMPLETED", 1), ("ORPHANED", 1), ("TIMED_OUT", 1)]);
    assert_eq!(state_of(&flows, "unheard"), "ORPHANED");
    agent.process.end("TERM");
}

fn a_reply_address_loses_the_prefix_that_its_callers_acceptor_strips(broker: &Artemis, plain: u16) {
    let mut stripping = Workload::on(broker);
    let mut literal = Workload::start("workload", &[], &[("port", plain.to_string())]);
    let (mut caller, mut responder) = (Stomp::connect(broker), Stomp::connect(broker));
    caller.subscribe("/queue/stomp.replies");
    responder.subscribe("/queue/quote.stomp");
    stripping.run(
        "responder name=r queue=jms.queue.quote.stripped drop-every=2
         caller name=c reply=queue:jms.queue.stripped.replies",
    );
    // The queue without the prefix is there too, and nobody uses it.
    literal.run(
        "queue name=literal.replies create=true
         responder name=r queue=quote.literal drop-every=2
         caller name=c reply=queue:jms.queue.literal.replies",
    );

    let mut agent = Agent::tapping(&[broker], &route_with_replies("quote.*", "3s", "*.replies"));
    for id in ["answered", "dropped"] {
        let headers = format!("reply-to:/queue/stomp.replies\ncorrelation-id:{id}");
        caller.send("/queue/quote.stomp", &headers);
    }
    let request = responder.receive();
    responder.send(&request["reply-to"], "correlation-id:answered");
    caller.receive();
    stripping.run("send caller=c queue=jms.queue.quote.stripped count=2");
    literal.run("send caller=c queue=quote.literal count=2");

    for (route, replies) in [
        ("quote.stomp", "stomp.replies"),
        ("quote.stripped", "stripped.replies"),
        ("quote.literal", "jms.queue.literal.replies"),
    ] {
        let flows = agent.wait_for_flows(route, &[("COMPLETED", 1), ("TIMED_OUT", 1)]);
        assert_eq!(distinct(&flows, "reply_address"), replies);
    }
    agent.process.end("TERM");
}
