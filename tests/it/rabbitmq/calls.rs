use serde_json::json;

use super::{TAP, mortal};
use crate::support::agent::{Capture, count_by, distinct, route};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::truth::{is_true, wait_for_full_coverage, wait_for_truth};
use crate::support::{assert_says, until};

/// The caller's and the responder's options.
const PATTERNS: [(&str, &str, &str); 5] = [
    ("exclusive", "reply=exclusive", ""),
    ("direct", "reply=direct", ""),
    ("shared", "reply=queue:replies", "correlate=message-id"),
    ("routed", "reply=queue:inbox reply-to=shop", "reply-exchange=answers"),
    ("amqp10", "reply=exclusive protocol=amqp10", "protocol=amqp10"),
];
const CALLS: usize = 1_000;
/// The calls of each pattern that go out together. Two of them get no reply.
const ROUND: usize = 50;

pub fn every_verdict_is_true(
    vhost: &Vhost,
    capture: Capture,
    [caller_node, responder_node]: [u16; 2],
) {
    let mut workload = vhost.workload();
    workload.run("declare queue=replies\ndeclare queue=inbox");
    vhost.bind("answers", "direct", "shop", "inbox");
    for (name, caller, responder) in PATTERNS {
        let [near, far] = [caller_node, responder_node].map(|node| vhost.rabbit.amqp_port(node));
        workload.run(&format!(
            "declare queue=call.{name} type={}
            responder name=r.{name} queue=call.{name} drop-every=25 port={far} {responder}
            caller name={name} port={near} {caller}",
            if name == "shared" { "quorum" } else { "classic" }
        ));
    }
    vhost.bind("calls", "topic", "call.#", "call.routed");
    let mut agent = vhost.agent(&(capture.key().to_owned() + &route("call.*", "15s")));
    match capture {
        Capture::Tap => assert!(!vhost.tracing().contains(&false)),
        Capture::Wire => assert!(!vhost.tracing().contains(&true)),
    }
    for round in 1..=CALLS / ROUND {
        for (name, ..) in PATTERNS {
            let exchange = if name == "routed" { "exchange=calls" } else { "" };
            workload.run(&format!("send caller={name} queue=call.{name} count={ROUND} timeout=15000 background=true {exchange}"));
        }
        // At a fixed rate a slow machine would leave the tap behind, which is rightly a gap.
        agent.wait_for_replies(PATTERNS.len() * round * (ROUND - 2));
    }
    PATTERNS.iter().for_each(|(name, ..)| drop(workload.run(&format!("await caller={name}"))));

    let flows: Vec<_> = wait_for_truth(&agent, "call.*", &mut workload, is_true)
        .into_iter()
        .map(|(_, flow)| flow)
        .collect();
    let unanswered = PATTERNS.len() * CALLS / 25;
    assert_eq!(
        count_by(&flows, "state"),
        [("COMPLETED".into(), flows.len() - unanswered), ("TIMED_OUT".into(), unanswered)].into()
    );
    assert_eq!(distinct(&flows, "reason"), "NO_REPLY_SENT NULL");
    assert_eq!(agent.flows("*").len(), PATTERNS.len() * CALLS);
    wait_for_full_coverage(&agent, flows.len());
    assert!(agent.process.end("TERM").success());
    assert!(!vhost.tracing().contains(&true));
    vhost.wait_until_clean();
}

#[test]
fn a_thousand_calls_in_each_pattern_get_true_verdicts() {
    every_verdict_is_true(&Rabbit::shared().vhost("calls/é"), Capture::Tap, [1, 1]);
}

#[test]
fn each_way_to_fail_has_its_own_verdict() {
    fail_in_each_way(&Rabbit::shared().vhost("failures"), Capture::Tap);
}

pub fn fail_in_each_way(vhost: &Vhost, capture: Capture) {
    let mut workload = vhost.workload();
    for queue in ["nobody", "dropped", "unread", "busy", "late", "idless", "replies", "graves"] {
        vhost.queue(queue, json!({}));
    }
    mortal(vhost, "rejected", json!({}));
    let routes = ["nobody", "dropped", "unread", "busy", "late", "idless", "rejected"]
        .map(|name| route(name, "5s"))
        .concat();
    let agent = vhost.agent(&(capture.key().to_owned() + &routes));
    workload.run(
        "caller name=shop reply=exclusive
        caller name=deaf reply=queue:replies consume=false
        caller name=plain reply=direct
        responder name=dropped queue=dropped mode=hang
        responder name=unread queue=unread
        responder name=busy queue=busy mode=hang prefetch=1
        responder name=late queue=late late-every=1 late=7000
        responder name=idless queue=idless correlate=none delay=300
        responder name=rejected queue=rejected mode=reject
        send caller=shop queue=dropped",
    );
    agent.wait_for_flows("dropped", &[("AWAITING_REPLY", 1)]);
    workload.run(
        "stop name=dropped abruptly=true
        send caller=shop queue=nobody
        send caller=deaf queue=unread
        send caller=shop queue=busy count=2
        send caller=shop queue=late
        send caller=shop queue=rejected
        send caller=plain queue=idless correlation=none count=3 rate=1",
    );
    let reasons = |route, wanted| distinct(&agent.wait_for_flows(route, wanted), "reason");
    assert_eq!(reasons("nobody", &[("ORPHANED", 1)]), "NEVER_DELIVERED");
    assert_eq!(reasons("dropped", &[("RESPONDER_DROPPED", 1)]), "NO_REPLY_SENT");
    assert_eq!(reasons("unread", &[("LATE_REPLY", 1)]), "REPLY_NOT_RECEIVED");
    assert_eq!(reasons("busy", &[("TIMED_OUT", 2)]), "NEVER_DELIVERED NO_REPLY_SENT");
    assert_eq!(reasons("late", &[("LATE_REPLY", 1)]), "AFTER_DEADLINE");
    assert_eq!(
        distinct(&agent.wait_for_flows("idless", &[("COMPLETED", 3)]), "matched_by"),
        "DESTINATION"
    );

    // A tap cannot be bound to the default exchange, so it shows this once somebody reads the queue.
    let at_first = match capture {
        Capture::Tap => json!(["TIMED_OUT", "NO_REPLY_OR_REJECTED"]),
        Capture::Wire => json!(["DEAD_LETTERED", null]),
    };
    let flow = agent.wait_for_verdicts("rejected", 1).remove(0);
    assert_eq!(json!([flow["state"], flow["reason"]]), at_first);
    assert_eq!(
        agent.get("brokers/main/queues/graves/messages")["messages"][0]["flowId"],
        flow["id"]
    );
    agent.wait_for_flows("rejected", &[("DEAD_LETTERED", 1)]);
    // Our own read of a request is no delivery.
    assert_eq!(
        agent.get("brokers/main/queues/nobody/messages")["messages"].as_array().unwrap().len(),
        1
    );
    workload.run("send caller=shop queue=unread");
    agent.wait_for_flows("unread", &[("LATE_REPLY", 1), ("COMPLETED", 1)]);
    let id = agent.flows("nobody")[0]["id"].take();
    assert!(
        !agent
            .get(&format!("rr/flows/{}", id.as_str().unwrap()))
            .to_string()
            .contains("\"DELIVERED\"")
    );
}

#[test]
fn time_in_the_queue_is_told_from_time_in_the_responder() {
    let vhost = Rabbit::shared().vhost("split");
    let (agent, mut workload) = (vhost.agent(TAP), vhost.workload());
    workload.run(
        "declare queue=slow
        responder name=slow queue=slow delay=3000 prefetch=1
        caller name=shop reply=direct
        send caller=shop queue=slow count=2 trace=sampled",
    );
    let mut flows = agent.wait_for_flows("slow", &[("COMPLETED", 2)]);
    flows.sort_by_key(|flow| flow["latency_ms"].as_f64().unwrap() as u64);
    let seconds = flows.iter().map(|flow| {
        let shown = agent.get(&format!("rr/flows/{}", flow["id"].as_str().unwrap()));
        ["queuedMs", "responderMs"].map(|part| {
            (shown[part].as_f64().unwrap_or_else(|| panic!("{shown}")) / 3_000.0).round() as u64 * 3
        })
    });
    assert_eq!(Vec::from_iter(seconds), [[0, 3], [3, 3]]);
    assert!(
        workload
            .fates()
            .iter()
            .all(|fate| flows.iter().any(|flow| flow["trace_id"] == fate["traceId"]))
    );
}

#[test]
fn without_a_tap_no_queue_is_read_and_the_empty_screen_says_why() {
    let vhost = Rabbit::shared().vhost("counters");
    let (agent, mut workload) = (vhost.agent(&route("b*", "2s")), vhost.workload());
    workload.run(
        "declare queue=waiting type=quorum
        declare queue=busy
        declare queue=brisk
        responder name=busy queue=busy mode=hang
        responder name=brisk queue=brisk delay=200 protocol=amqp10
        caller name=shop reply=exclusive
        send caller=shop queue=brisk count=1000 window=2 background=true
        send caller=shop queue=waiting count=3
        send caller=shop queue=busy",
    );
    assert_eq!(
        [
            agent.finding("NO_CONSUMER")["subject"].take(),
            agent.finding("STALLED")["subject"].take()
        ],
        ["waiting", "busy"]
    );
    // The broker counts none of an AMQP 1.0 consumer's acknowledgements, which is no stall.
    assert!(!agent.get("findings").to_string().contains("brisk"));
    let busy = |queues: &serde_json::Value| {
        queues["queues"].as_array().unwrap().iter().find(|it| it["name"] == "busy").unwrap().clone()
    };
    let busy = busy(&until(
        || agent.get("brokers/main/queues"),
        |queues| busy(queues)["consumedBy"][0]["user"] == "guest",
    ));
    assert_eq!(
        json!([busy["added"], busy["inDelivery"], busy["consumers"], busy["expired"]]),
        json!([1, 1, 1, null])
    );
    assert_says(agent.command(&["stats"]), &["only while it is tapped", "brokerscope tap"]);
    assert_eq!((agent.flows("*").len(), vhost.tracing()), (0, vec![false]));
    let messages = workload.run("drain queue=waiting")["messages"].take();
    assert_eq!(
        Vec::from_iter(messages.as_array().unwrap().iter().map(|it| it["redelivered"].clone())),
        [false; 3]
    );
}

#[test]
fn the_last_responder_is_seen_to_leave_whenever_it_came_and_however_it_goes() {
    let vhost = Rabbit::shared().vhost("leavers");
    let mut workload = vhost.workload();
    let kinds = [
        ("classic", "amqp091"),
        ("quorum", "amqp091"),
        ("classic", "amqp10"),
        ("quorum", "amqp10"),
    ];
    let mut attach = |when: &str| {
        let queues = kinds.map(|(kind, protocol)| {
            let queue = format!("left.{when}.{kind}.{protocol}");
            workload.run(&format!("declare queue={queue} type={kind}\nresponder name={queue} queue={queue} mode=hang protocol={protocol}"));
            queue
        });
        workload.run(&format!("responder name=stayer.{when} queue={} mode=hang", queues[1]));
        queues
    };
    let early = attach("early");
    let agent = vhost.agent(&(TAP.to_owned() + &route("left.*", "6s")));
    let queues = [early, attach("late")].concat();
    let listed = |it: &serde_json::Value| it["consumedBy"].as_array().unwrap().len();
    until(
        || agent.get("brokers/main/queues"),
        |all| all["queues"].as_array().unwrap().iter().map(listed).sum::<usize>() == 10,
    );
    workload.run("caller name=shop reply=exclusive");
    queues.iter().for_each(|queue| drop(workload.run(&format!("send caller=shop queue={queue}"))));
    agent.wait_for_flows("left.*", &[("AWAITING_REPLY", 8)]);
    queues.iter().for_each(|queue| drop(workload.run(&format!("stop name={queue} abruptly=true"))));
    agent.wait_for_flows("left.*.classic.amqp091", &[("RESPONDER_DROPPED", 2)]);
    agent.wait_for_flows("left.*.quorum.amqp10", &[("RESPONDER_DROPPED", 2)]);
    // These two queues still have a consumer.
    agent.wait_for_flows("left.*.quorum.amqp091", &[("TIMED_OUT", 2)]);
    // The broker announces nothing of these, so they show only in its statistics.
    until(
        || agent.get("findings").to_string(),
        |all| all.contains("left.late.classic.amqp10 holds 1 message and has had no consumer"),
    );
}
