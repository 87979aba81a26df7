//! Requests that are rejected, routed nowhere, or ignored by one branch of a fan-out.

use serde_json::{Value, json};

use super::TAP;
use crate::support::agent::{distinct, route};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::{assert_says, until};

/// The routing keys by which the tap's queue is bound to an exchange.
fn tapped_keys(vhost: &Vhost, exchange: &str) -> Vec<Value> {
    let bindings =
        vhost.rabbit.get(&format!("exchanges/{}/{exchange}/bindings/source", vhost.path));
    let is_ours = |it: &&Value| it["destination"].as_str().unwrap().starts_with("brokerscope.");
    bindings
        .as_array()
        .unwrap()
        .iter()
        .filter(is_ours)
        .map(|it| it["routing_key"].clone())
        .collect()
}

#[test]
fn a_rejection_is_seen_through_the_dead_letter_exchange_where_binding_to_that_is_safe() {
    let vhost = Rabbit::shared().vhost("rejections");
    let mut workload = vhost.workload();
    let exchanges = [
        ("plain", json!({"type": "direct"})),
        ("fleeting", json!({"type": "direct", "auto_delete": true})),
        ("backed", json!({"type": "direct", "arguments": {"alternate-exchange": "amq.fanout"}})),
    ];
    for (name, settings) in exchanges {
        vhost.put("exchanges", name, settings);
        vhost.queue(&format!("{name}.dlq"), json!({}));
        vhost.queue(&format!("work.{name}"), json!({"x-dead-letter-exchange": name}));
        let path = format!("bindings/{}/e/{name}/q/{name}.dlq", vhost.path);
        vhost.rabbit.call(
            1,
            reqwest::Method::POST,
            &path,
            json!({"routing_key": format!("work.{name}")}),
        );
        workload.run(&format!("responder name={name} queue=work.{name} mode=reject"));
    }
    let mut agent = vhost.agent(&(TAP.to_owned() + &route("work.*", "5s")));
    until(|| tapped_keys(&vhost, "plain"), |keys| *keys == ["work.plain"]);
    workload.run(
        "caller name=shop reply=exclusive
        send caller=shop queue=work.plain
        send caller=shop queue=work.fleeting
        send caller=shop queue=work.backed",
    );

    let flows = agent.wait_for_flows("*", &[("DEAD_LETTERED", 1), ("TIMED_OUT", 2)]);
    assert_eq!(distinct(&flows, "reason"), "NO_REPLY_OR_REJECTED NULL");
    assert_says(agent.command(&["flow", flows[0]["id"].as_str().unwrap()]), &["in plain.dlq"]);
    assert_says(
        agent.command(&["flow", flows[1]["id"].as_str().unwrap()]),
        &["timed out or rejected"],
    );
    assert!(!agent.metrics().contains("brokerscope_flow_amendments_total{"));
    assert_eq!(workload.counter("plain.dlq", "ready"), 1);
    assert_eq!(["fleeting", "backed"].map(|exchange| tapped_keys(&vhost, exchange).len()), [0, 0]);

    // With its original gone, the copy would keep a mandatory message from being returned.
    vhost.delete("queues", "plain.dlq");
    until(|| tapped_keys(&vhost, "plain"), Vec::is_empty);
    assert!(agent.process.end("TERM").success());
    vhost.wait_until_clean();
}

#[test]
fn a_request_that_is_routed_nowhere_says_so() {
    let vhost = Rabbit::shared().vhost("nowhere");
    let agent = vhost.agent(TAP);
    let mut workload = vhost.workload();
    workload.run(
        "caller name=shop reply=direct
        send caller=shop exchange=amq.direct queue=prices.get ttl=2000
        send caller=shop queue=misspelt ttl=2000",
    );
    let flows = agent.wait_for_flows("*", &[("ORPHANED", 2)]);
    assert_eq!(distinct(&flows, "request_address"), "misspelt prices.get");
    assert_eq!(distinct(&flows, "reason"), "NOT_ROUTED");
    assert_says(
        agent.command(&["why", "prices.get"]),
        &["routed the request to no queue", "routing key"],
    );
    assert!(!agent.metrics().contains("brokerscope_flow_amendments_total{"));
}

#[test]
fn a_reply_ends_only_its_own_branch_of_a_fan_out() {
    let vhost = Rabbit::shared().vhost("branches");
    let mut workload = vhost.workload();
    for (queue, mode) in [("bid.a", "ignore"), ("bid.b", "answer"), ("bid.c", "ignore")] {
        workload.run(&format!(
            "declare queue={queue}\nresponder name={queue} queue={queue} mode={mode}"
        ));
        vhost.bind("bids", "fanout", "", queue);
    }
    let agent = vhost.agent(&(TAP.to_owned() + &route("bid.*", "5s")));
    workload
        .run("caller name=shop reply=exclusive\nsend caller=shop exchange=bids queue=any count=5");
    agent.wait_for_flows("bid.[ac]", &[("TIMED_OUT", 10)]);
    agent.wait_for_flows("bid.b", &[("COMPLETED", 5)]);
}
