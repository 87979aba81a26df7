use serde_json::json;

use super::{CALLS, answering, asking, assert_all_true, names, start_calls};
use crate::support::agent::{count_by, distinct, route};
use crate::support::kafka::Kafka;
use crate::support::truth::{is_true, wait_for_full_coverage, wait_for_truth};
use crate::support::{assert_says, until};

#[test]
fn two_thousand_calls_get_true_verdicts_and_leave_nothing_of_ours() {
    let kafka = Kafka::shared();
    let routes = route("plain.request", "15s") + &route("plain.misspelt", "15s");
    let (agent, mut workload) = (kafka.agent(&routes), kafka.workload());
    start_calls(&mut workload, "plain", 400, 15_000);
    let flows = assert_all_true(&agent, &mut workload, "plain");
    assert_eq!(count_by(&flows, "reason")["NO_REPLY_SENT"], CALLS / 25);
    assert_eq!(distinct(&flows, "latency_source"), "MESSAGE NULL");

    let fate = workload.fates().remove(0);
    let id = fate["correlationId"].as_str().unwrap();
    let found = agent.get(&format!("rr/flows?correlationId={id}"))["flows"].take();
    assert_eq!((id.len(), &found[0]["correlationId"], found.get(1)), (36, &json!(id), None));

    let listed = [names(&mut workload, "topics"), names(&mut workload, "groups")].concat();
    assert!(listed.contains(&"plain.request.responders".to_owned()));
    assert!(!listed.iter().any(|it| it.contains("brokerscope") || it == "plain.misspelt"));
}

#[test]
fn a_kill_misses_and_doubles_nothing_and_catching_up_invents_no_timeout() {
    let kafka = Kafka::shared();
    let (mut agent, mut workload) =
        (kafka.agent(&route("killed.request", "15s")), kafka.workload());
    start_calls(&mut workload, "killed", 150, 15_000);
    for stored in [100, 600, 1_200] {
        until(|| agent.flows("*").len(), |count| *count > stored);
        agent.process.end("KILL");
        if stored == 1_200 {
            // It stays away until every deadline has passed.
            workload.run("await caller=killed");
        }
        agent.start_again();
    }
    assert_all_true(&agent, &mut workload, "killed");
}

#[test]
fn routes_are_discovered_and_each_way_to_fail_has_its_verdict() {
    let kafka = Kafka::shared();
    let (agent, mut workload) = (kafka.agent(&route("ways.*", "6s")), kafka.workload());
    workload.run(
        "topic name=ways.reply
        topic name=ways.late
        topic name=ways.nobody
        topic name=ways.hung
        topic name=ways.dying
        topic name=ways.dying-dlt
        topic name=ways.oneway
        produce topic=ways.oneway count=3
        responder name=late queue=ways.late late-every=2 late=8000
        responder name=dying queue=ways.dying mode=fail group-protocol=consumer
        caller name=shop reply=ways.reply binary=false
        send caller=shop queue=ways.late count=2 trace=sampled
        send caller=shop queue=ways.nobody
        send caller=shop queue=ways.dying",
    );
    let late = agent.wait_for_flows("ways.late", &[("COMPLETED", 1), ("LATE_REPLY", 1)]);
    assert!(late.iter().any(|flow| flow["latency_ms"].as_f64().unwrap() >= 8_000.0));
    assert!(
        late.iter().all(|flow| workload.fates().iter().any(|it| it["traceId"] == flow["trace_id"]))
    );
    // A responder need not be in a group, so nothing proves that there was none.
    agent.wait_for_flows("ways.nobody", &[("TIMED_OUT", 1)]);
    let dead = agent.wait_for_flows("ways.dying", &[("DEAD_LETTERED", 1)]).remove(0);
    let letters = agent.get("brokers/main/queues/ways.dying-dlt/messages");
    assert_eq!(letters["messages"][0]["flowId"], dead["id"]);
    assert_eq!(distinct(&agent.flows("*"), "request_address"), "ways.dying ways.late ways.nobody");

    workload.run(&format!("produce topic=ways.reply {}", answering("nobody-asked")));
    until(|| agent.sql("SELECT * FROM flows WHERE state = 'ORPHANED_REPLY'"), |it| it.len() == 1);
}

#[test]
fn other_header_names_are_configured() {
    let kafka = Kafka::shared();
    let headers = "correlation_header = 'x-id'\nreply_header = 'x-reply'\n";
    let (agent, mut workload) =
        (kafka.agent(&(route("own.request", "8s") + headers)), kafka.workload());
    workload.run(
        "topic name=own.request config=message.timestamp.type:LogAppendTime
        topic name=own.reply config=message.timestamp.type:LogAppendTime
        responder name=r queue=own.request drop-every=5 correlation-header=x-id reply-header=x-reply
        caller name=shop reply=own.reply correlation-header=x-id reply-header=x-reply
        send caller=shop queue=own.request count=20 timeout=8000",
    );
    wait_for_truth(&agent, "own.request", &mut workload, is_true);
    let flows = agent.wait_for_flows("*", &[("COMPLETED", 16), ("TIMED_OUT", 4)]);
    assert_eq!(distinct(&flows, "matched_by"), "HEADER NULL");
    assert_eq!(distinct(&flows, "latency_source"), "BROKER NULL");
    wait_for_full_coverage(&agent, 20);
}

#[test]
fn a_group_that_stands_still_is_found_with_its_lag() {
    let kafka = Kafka::shared();
    let (agent, mut workload) = (kafka.agent(&route("stuck.*", "5s")), kafka.workload());
    for (name, protocol) in [("hung", "consumer"), ("left", "classic")] {
        workload.run(&format!(
            "topic name=stuck.{name}
            responder name={name} queue=stuck.{name} group={name} group-protocol={protocol} mode=ignore
            produce topic=stuck.{name} {}",
            asking("stuck.reply", name)
        ));
        until(
            || workload.run(&format!("group name={name}")),
            |it| it["committed"][format!("stuck.{name}-0")] == 1,
        );
        workload.run(&format!(
            "stop name={name}\nproduce topic=stuck.{name} count=3 from=1 {}",
            asking("stuck.reply", name)
        ));
    }
    workload
        .run("responder name=again queue=stuck.hung group=hung group-protocol=consumer mode=hang");
    let of_hung = || {
        let all = agent.get("findings")["findings"].take();
        all.as_array()
            .unwrap()
            .iter()
            .find(|it| it["client"] == "hung" && it["kind"] == "STALLED")
            .cloned()
    };
    assert_says(
        until(of_hung, Option::is_some).unwrap(),
        &["group hung has 1 member,", "up to 3 records"],
    );
    until(|| agent.get("findings").to_string(), |all| all.contains("group left has no member"));
    let groups = agent.get("brokers/main/topology")["groups"].take();
    let hung = groups.as_array().unwrap().iter().find(|it| it["name"] == "hung").unwrap();
    assert_eq!(json!([hung["topic"], hung["members"], hung["lag"]]), json!(["stuck.hung", 1, 3]));
}
