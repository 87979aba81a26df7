//! Brokers of several nodes, each of which needs an agent of its own.

use serde_json::Value;

use super::{WIRE, is_true_or_unknown};
use crate::support::agent::{Agent, config, count_by, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::members::Members;
use crate::support::rabbitmq::Rabbit;
use crate::support::truth::{is_true, wait_for_truth, wait_for_truth_in};
use crate::support::until;
use crate::support::workload::Workload;

/// Calls `orders` from each of `callers`, first under one sidecar and then under all.
fn check(sections: &[String], mut workload: Workload, callers: &[&str]) {
    let configs =
        Vec::from_iter(sections.iter().map(|section| section.clone() + &route("orders", "5s")));
    let call = |workload: &mut Workload| {
        workload.run("forget");
        for caller in callers {
            workload.run(&format!(
                "send caller={caller} queue=orders count=10 timeout=5000 correlation=unique"
            ));
        }
    };

    let lone = Agent::with_config(&configs[0]);
    until(
        || lone.get("brokers")["brokers"][0].clone(),
        |it| it["parts"]["wire"]["status"] == "OBSERVING",
    );
    call(&mut workload);
    let pairs = wait_for_truth(&lone, "orders", &mut workload, is_true_or_unknown);
    let unanswered = pairs.into_iter().filter(|(fate, _)| fate["fate"] == "UNANSWERED");
    let reasons = distinct(&Vec::from_iter(unanswered.map(|(_, flow)| flow)), "reason");
    assert!(["UNCAPTURED_NODE", "UNWATCHED_NODE"].contains(&&*reasons), "{reasons}");
    drop(lone);

    let members = Members::start(&configs, "");
    // Silence proves nothing until the members have heard of each other's nodes.
    let proves_silence = || {
        call(&mut workload);
        let pairs =
            wait_for_truth_in(|| members.flows("orders"), &mut workload, is_true_or_unknown);
        Vec::from_iter(pairs.into_iter().filter(|(fate, flow)| !is_true(fate, flow)).map(|it| it.1))
    };
    until(proves_silence, Vec::<Value>::is_empty);
    let flows = members.sql("SELECT * FROM flows");
    assert_eq!(distinct(&flows, "request_address"), "orders");
    assert!(count_by(&flows, "request_message_id").values().all(|count| *count == 1));
    let mut completed = flows.iter().filter(|flow| flow["state"] == "COMPLETED");
    assert!(
        completed.all(|flow| flow["consumer"].is_string() && flow["producer"].is_string()),
        "{flows:?}"
    );
}

#[test]
fn a_bridged_message_counts_once_and_an_artemis_node_with_no_sidecar_is_a_gap() {
    let nodes = Artemis::cluster();
    let [mut workload, mut other] = nodes.each_ref().map(Workload::on);
    let callers = ["core", "amqp", "openwire"];
    workload.run(&format!(
        "responder name=r port={} queue=orders correlate=correlation-id drop-every=5",
        nodes[1].port
    ));
    // Each node must know of the other's consumers, or it would queue the message itself.
    let wait_for_remote = |node: &mut Workload, address: &str| {
        node.run(&format!("queue name={address} create=true"));
        let question = format!("manage resource=address.{address} attribute=remoteQueueNames");
        until(|| node.run(&question)["result"].to_string(), |names| names.contains(address));
    };
    wait_for_remote(&mut workload, "orders");
    for caller in callers {
        workload
            .run(&format!("caller name={caller} protocol={caller} reply=queue:replies.{caller}"));
        wait_for_remote(&mut other, &format!("replies.{caller}"));
        // A cold bridge holds messages for seconds.
        workload.run(&format!("send caller={caller} queue=orders count=5 correlation=unique\nawait caller={caller} replies=4"));
    }
    check(&nodes.each_ref().map(|node| config(&[node.url("observer")], WIRE)), workload, &callers);
}

#[test]
fn a_call_across_rabbitmq_nodes_is_one_flow_and_a_node_with_no_sidecar_is_a_gap() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("wire");
    let mut workload = vhost.workload();
    workload.run(&format!(
        "declare queue=orders
        responder name=r queue=orders drop-every=5 port={}
        caller name=exclusive reply=exclusive
        caller name=direct reply=direct",
        rabbit.amqp_port(2)
    ));
    let sections = [1, 2, 3].map(|node| {
        let [balancer, own] = [0, node].map(|it| format!(":{}/wire", rabbit.amqp_port(it)));
        vhost.section("guest").replace(&balancer, &own) + WIRE
    });
    check(&sections, workload, &["exclusive", "direct"]);
}
