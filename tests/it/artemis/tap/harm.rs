use serde_json::json;

use super::{is_clean, is_true, route_with_replies, tap_address, wait_for_truth};
use crate::support::agent::{Agent, brokerscope, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

const AWKWARD: [&str; 4] = [
    "duplicate-id=true persistent=true",
    "ttl=20000",
    "transacted=true persistent=true",
    "size=1000000 body=bytes",
];

fn start_clients(broker: &Artemis, workload: &mut Workload) {
    workload.run("responder name=r queue=orders correlate=correlation-id");
    for protocol in broker.protocols() {
        workload.run(&format!(
            "caller name={protocol} protocol={protocol} reply=queue:replies.{protocol}"
        ));
    }
}

/// Every send must succeed, and be answered.
fn call_awkwardly(broker: &Artemis, workload: &mut Workload) {
    for protocol in broker.protocols() {
        for options in AWKWARD {
            workload.run(&format!(
                "send caller={protocol} queue=orders count=2 correlation=unique {options}"
            ));
        }
        workload.run(&format!("await caller={protocol}"));
    }
    assert_eq!(distinct(&workload.fates(), "fate"), "ANSWERED");
}

fn assert_nothing_was_buried(workload: &mut Workload) {
    for queue in ["DLQ", "ExpiryQueue"] {
        assert_eq!(workload.run(&format!("queue name={queue}"))["messagesAdded"], 0, "{queue}");
    }
}

fn large_files(broker: &Artemis) -> usize {
    std::fs::read_dir(broker.file("data/large-messages")).unwrap().count()
}

fn cleanup(broker: &Artemis) -> String {
    let output =
        brokerscope().args(["cleanup", "--broker", &broker.url("tapper")]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn survives_kills_and_restarts(mut broker: Artemis) {
    let mut agent = Agent::tapping(&[&broker], &route_with_replies("orders", "30s", "replies.*"));
    let mut workload = Workload::on(&broker);
    let address = tap_address(&mut workload);
    start_clients(&broker, &mut workload);
    call_awkwardly(&broker, &mut workload);
    let seen = wait_for_truth(&agent, "orders", &mut workload, is_true).len();
    assert!(cleanup(&broker).contains("which is running"));
    assert!(!broker.log().contains("WARN"), "{}", broker.log());

    agent.process.end("KILL");
    call_awkwardly(&broker, &mut workload);
    assert_nothing_was_buried(&mut workload);
    broker.process.end("KILL");
    broker.start_again();
    let mut workload = Workload::on(&broker);
    assert_eq!(workload.tap_objects("divertNames").len(), 3);
    start_clients(&broker, &mut workload);
    call_awkwardly(&broker, &mut workload);
    assert_nothing_was_buried(&mut workload);
    until(|| large_files(&broker), |count| *count == 0);

    agent.start_again();
    workload.run("send caller=core queue=orders correlation=unique");
    agent.wait_for_flows("orders", &[("COMPLETED", seen + 1)]);
    let warnings = broker.log().matches("WARN").count();
    assert!(agent.process.end("TERM").success());
    assert_eq!(broker.log().matches("WARN").count(), warnings, "{}", broker.log());
    assert!(is_clean(&mut workload, &address));

    agent.start_again();
    agent.process.end("KILL");
    assert!(!is_clean(&mut workload, &address));
    until(|| cleanup(&broker), |printed| printed.contains("removed the tap of agent"));
    assert!(is_clean(&mut workload, &address));
    assert!(cleanup(&broker).contains("nothing of ours is there"));
}

#[test]
fn applications_are_unharmed_by_kills_and_restarts_and_nothing_is_left() {
    survives_kills_and_restarts(Artemis::start(""));
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn the_same_holds_on_2_57() {
    survives_kills_and_restarts(Artemis::start("--version 2.57"));
}

#[test]
fn a_frozen_reader_costs_a_bounded_disk_and_a_gap_and_no_false_verdict() {
    // Otherwise a slow machine sees the broker drop the tap's queues before they are full.
    let broker = Artemis::start("--patient");
    let (agent, mut workload) = (
        Agent::tapping(&[&broker], &route_with_replies("orders", "5s", "replies.*")),
        Workload::on(&broker),
    );
    start_clients(&broker, &mut workload);
    workload.run("send caller=core queue=orders correlation=unique\nawait caller=core");
    agent.wait_for_flows("orders", &[("COMPLETED", 1)]);

    agent.process.signal("STOP");
    let mut most = 0;
    for protocol in ["core", "amqp"] {
        workload.run(&format!(
            "send caller={protocol} queue=orders count=100 window=5 size=300000 body=bytes correlation=unique
             await caller={protocol}
             send caller={protocol} queue=orders count=50 ttl=1000 window=1 correlation=unique timeout=2000
             await caller={protocol}"
        ));
        most = most.max(large_files(&broker));
    }
    // The two rings, the few that are on their way to us, and the last originals.
    assert!((64..=80).contains(&most), "{most}");
    agent.process.signal("CONT");

    until(
        || distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"),
        |causes| causes.contains("CAPTURE_INCOMPLETE"),
    );
    agent.wait_for_status("OBSERVING");
    assert_nothing_was_buried(&mut workload);
    until(|| large_files(&broker), |count| *count == 0);

    let answered: Vec<_> = workload.fates().iter().map(|fate| fate["messageId"].clone()).collect();
    workload.run("stop name=r\nresponder name=deaf queue=orders mode=ignore");
    let is_proven =
        |flows: &Vec<serde_json::Value>| flows.iter().any(|flow| flow["state"] == "TIMED_OUT");
    workload.run("send caller=core queue=orders count=1000 rate=2 background=true");
    until(|| agent.flows("orders"), is_proven);

    // All of these were answered. After a long freeze the agent has reconnected, and saw none.
    let mut earlier = agent.flows("orders");
    earlier.retain(|flow| answered.contains(&flow["request_message_id"]));
    let states = distinct(&earlier, "state");
    assert!(states.split(' ').all(|state| ["COMPLETED", "UNKNOWN"].contains(&state)), "{states}");
    assert!(!distinct(&agent.flows("orders"), "reason").contains("NO_SUCH_REQUEST"));
}

#[test]
fn settings_that_are_overridden_stop_the_tap_and_a_removed_divert_comes_back() {
    let broker = Artemis::start("");
    let (agent, mut workload) = (
        Agent::tapping(&[&broker], &route_with_replies("orders", "5s", "replies")),
        Workload::on(&broker),
    );
    let (address, diverts) = (tap_address(&mut workload), workload.tap_objects("divertNames"));
    workload.manage("destroyDivert", json!([diverts[0]]));
    until(|| workload.tap_objects("divertNames").len(), |count| *count == diverts.len());
    until(
        || distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"),
        |causes| causes == "CAPTURE_INCOMPLETE",
    );

    workload
        .manage("addAddressSettings", json!([address, r#"{"addressFullMessagePolicy":"FAIL"}"#]));
    let detail = agent.wait_for_status("DEGRADED")["parts"]["tap"]["detail"].take();
    assert!(
        detail.as_str().unwrap().contains(r#"addressFullMessagePolicy is "FAIL", not "DROP""#),
        "{detail}"
    );
    assert!(is_clean(&mut workload, &address));
}

#[test]
fn a_tap_that_a_killed_agent_left_is_a_finding_for_an_agent_that_may_not_tap() {
    let broker = Artemis::start("");
    let tapping = |name| {
        Agent::tapping(&[&broker], &format!("{}[agent]\nname = '{name}'", route(name, "30s")))
    };
    let [mut killed, _running] = ["killed", "running"].map(tapping);
    killed.process.end("KILL");
    let observer = Agent::observing(&broker, "");
    let finding = observer.finding("ABANDONED_TAP");
    assert_says(finding, &["agent killed-", "is gone", "brokerscope cleanup"]);
    assert_eq!(observer.get("findings")["findings"].as_array().unwrap().len(), 1);
    cleanup(&broker);
    until(|| observer.get("findings"), |all| all["findings"][0].is_null());
}

#[test]
fn agents_keep_apart_and_a_namesake_sweeps_up_after_one_that_was_killed() {
    let broker = Artemis::start("");
    let start = || Agent::tapping(&[&broker], &route_with_replies("orders", "30s", "replies.*"));
    let ([mut leaver, mut victim, stayer], mut workload) =
        ([start(), start(), start()], Workload::on(&broker));
    assert_eq!(workload.tap_objects("addressNames").len(), 3);
    leaver.process.end("TERM");
    victim.process.end("KILL");
    // A tap has two queues for Core and two for AMQP.
    until(|| workload.tap_objects("queueNames").len(), |count| *count == 4);
    let _sampler = Agent::observing(&broker, "");
    until(|| workload.tap_objects("addressNames").len(), |count| *count == 1);
    start_clients(&broker, &mut workload);
    call_awkwardly(&broker, &mut workload);
    wait_for_truth(&stayer, "orders", &mut workload, is_true);
}
