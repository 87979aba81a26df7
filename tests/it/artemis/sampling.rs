//! Verdicts from sampling, checked against what the broker's own clients say really happened.

use serde_json::Value;

use crate::support::agent::{Agent, count_by, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::collector::{Collector, hex};
use crate::support::workload::Workload;
use crate::support::{free_port, until};

crate::on_each_version!(
    a_hung_responder_times_out,
    a_responder_that_dies_drops_its_requests,
    replies_are_joined_by_either_convention_in_every_protocol,
    a_delivery_on_a_temporary_queue_completes_its_only_request,
    a_reply_to_nothing_is_a_flow_of_its_own,
    a_backlog_that_is_answered_in_time_gives_no_failure,
    healthy_traffic_shows_rates_low_coverage_and_why,
    a_request_that_is_answered_but_never_acknowledged_is_no_failure,
    late_expired_and_dead_lettered_requests_are_told_apart,
    a_queue_that_looking_could_harm_is_left_alone_and_says_why,
    a_wrong_client_clock_invents_no_timeout,
);

fn sorted<'a>(rows: &'a [Value], column: &str) -> Vec<&'a str> {
    let mut values: Vec<&str> =
        rows.iter().map(|row| row[column].as_str().unwrap_or_default()).collect();
    values.sort_unstable();
    values
}

/// On a broker as it comes, and with no configuration file.
#[test]
fn requests_with_no_consumer_are_orphaned_in_their_callers_traces_and_left_as_they_were() {
    let (broker, collector) = (Artemis::start(""), Collector::start(free_port(), true));
    let agent = Agent::with_flags(&["--broker", &broker.url("admin"), "--otlp", &collector.url])
        .with_status("OBSERVING");
    let mut workload = Workload::on(&broker);
    for protocol in broker.protocols() {
        workload.run(&format!(
            "caller name={protocol} protocol={protocol} reply=temp
            send caller={protocol} queue=orders count=5 trace=sampled"
        ));
    }
    let state_of_queue = |workload: &mut Workload| {
        (workload.run("queue name=orders"), workload.run("browse queue=orders"))
    };
    let before = state_of_queue(&mut workload);

    let (flows, fates) = (agent.wait_for_flows("orders", &[("ORPHANED", 15)]), workload.fates());
    assert_eq!(
        (distinct(&flows, "reason"), distinct(&flows, "deadline_source")),
        ("NEVER_DELIVERED".into(), "DEFAULT".into())
    );
    assert_eq!(sorted(&flows, "request_message_id"), sorted(&fates, "messageId"));
    assert_eq!(sorted(&flows, "trace_id"), sorted(&fates, "traceId"));
    let spans = until(|| collector.spans(), |spans| spans.len() == 15);
    for fate in &fates {
        let span = spans.iter().find(|span| fate["traceId"] == hex(&span.trace_id)).unwrap();
        assert_eq!((&*span.name, span.status.as_ref().unwrap().code), ("request orders", 2));
        assert_eq!(fate["parentSpanId"], hex(&span.parent_span_id));
    }
    assert_eq!(agent.printed().matches("ORPHANED").count(), 15);
    assert_eq!(agent.stats("orders")["coverage"]["ratio"], 1.0);
    assert_eq!(agent.get("findings")["findings"][0]["kind"], "NO_CONSUMER");

    assert_eq!(state_of_queue(&mut workload), before);
    let consumed = workload.run("drain queue=orders")["messages"].as_array().unwrap().clone();
    assert!(
        consumed.len() == 15
            && consumed
                .iter()
                .all(|message| message["deliveryCount"] == 1 && message["redelivered"] == false)
    );
    assert!(!broker.log().contains("WARN"), "{}", broker.log());
}

fn a_hung_responder_times_out(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("hung", "3s")), Workload::on(broker));
    workload.run("responder name=r queue=hung mode=hang");
    for protocol in broker.protocols() {
        workload.run(&format!(
            "caller name={protocol} protocol={protocol} reply=temp
            send caller={protocol} queue=hung count=4 correlation=unique trace=sampled"
        ));
    }
    let (flows, fates) = (
        agent.wait_for_flows("hung", &[("TIMED_OUT", 4 * broker.protocols().len())]),
        workload.fates(),
    );
    assert_eq!(
        (distinct(&flows, "reason"), distinct(&flows, "reply_kind")),
        ("NO_REPLY_SENT".into(), "TEMPORARY".into())
    );
    for (column, truth) in [
        ("request_message_id", "messageId"),
        ("correlation_id", "correlationId"),
        ("trace_id", "traceId"),
        ("reply_address", "replyTo"),
    ] {
        assert_eq!(sorted(&flows, column), sorted(&fates, truth));
    }
    let diagnosis = until(
        || agent.get("rr/diagnostics")["routes"][0].clone(),
        |route| route["findings"][0]["kind"] == "STALLED",
    );
    assert_eq!(diagnosis["notes"][0]["kind"], "FAILURES");
}

fn a_responder_that_dies_drops_its_requests(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("dropped", "15s")), Workload::on(broker));
    workload.run("responder name=r queue=dropped mode=hang");
    // Connecting can take seconds, which must not count against the first request's deadline.
    for protocol in broker.protocols() {
        workload.run(&format!(
            "caller name={protocol} protocol={protocol} reply=queue:dropped.replies"
        ));
    }
    for protocol in broker.protocols() {
        workload.run(&format!("send caller={protocol} queue=dropped"));
    }
    // Seen first in a listing and then by a browser, and still one flow each.
    let count = broker.protocols().len();
    agent.wait_for_flows("dropped", &[("AWAITING_REPLY", count)]);
    workload.run("stop name=r abruptly=true");
    agent.wait_for_flows("dropped", &[("RESPONDER_DROPPED", count)]);
}

fn replies_are_joined_by_either_convention_in_every_protocol(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("join.*", "60s")), Workload::on(broker));
    let mut routes = Vec::new();
    for caller in broker.protocols() {
        for responder in broker.protocols() {
            for (convention, correlation) in
                [("message-id", "none"), ("correlation-id", "unique"), ("correlation-id", "binary")]
            {
                // A Core responder cannot echo an AMQP id, and OpenWire has no binary one.
                let is_joinable =
                    (*caller, *responder, convention) != ("amqp", "core", "message-id");
                if is_joinable
                    && (correlation != "binary" || ![caller, responder].contains(&&"openwire"))
                {
                    let name = format!("{caller}.{responder}.{correlation}");
                    workload.run(&format!(
                        "caller name=c.{name} protocol={caller} reply=queue:joined consume=false
                        send caller=c.{name} queue=join.{name} correlation={correlation}"
                    ));
                    routes.push((name, responder, convention));
                }
            }
        }
    }
    agent.wait_for_flows("join.*", &[("AWAITING_REPLY", routes.len())]);
    for (name, responder, convention) in &routes {
        workload.run(&format!(
            "responder name=r.{name} protocol={responder} queue=join.{name} correlate={convention}"
        ));
    }
    let (flows, fates) =
        (agent.wait_for_flows("join.*", &[("COMPLETED", routes.len())]), workload.fates());
    for flow in &flows {
        let fate = fates.iter().find(|fate| fate["queue"] == flow["request_address"]).unwrap();
        assert_eq!(
            flow["matched_by"],
            if fate["correlationId"].is_null() { "MESSAGE_ID" } else { "CORRELATION_ID" }
        );
        let true_latency = fate["repliedAt"].as_f64().unwrap() - fate["sentAt"].as_f64().unwrap();
        let off_by = (flow["latency_ms"].as_f64().unwrap() - true_latency).abs();
        assert!(off_by <= flow["latency_error_ms"].as_f64().unwrap(), "{flow} {fate}");
    }
}

fn a_delivery_on_a_temporary_queue_completes_its_only_request(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("delivered.*", "60s")), Workload::on(broker));
    workload.run(
        "caller name=lone reply=temp-per-request
        send caller=lone queue=delivered.lone
        caller name=rivals reply=temp
        send caller=rivals queue=delivered.rivals count=2",
    );
    agent.wait_for_flows("delivered.*", &[("AWAITING_REPLY", 3)]);
    workload.run(
        "responder name=r2 queue=delivered.rivals delay=1000 drop-every=2
        await caller=rivals replies=1
        responder name=r1 queue=delivered.lone delay=1000",
    );
    let flows = agent.wait_for_flows("delivered.lone", &[("COMPLETED", 1)]);
    // Rarely, a look catches the reply itself in the instant before it is acknowledged.
    assert!(["DESTINATION", "MESSAGE_ID"].contains(&flows[0]["matched_by"].as_str().unwrap()));
    assert!(agent.flows("delivered.rivals").iter().all(|flow| flow["matched_by"] != "DESTINATION"));
}

fn a_reply_to_nothing_is_a_flow_of_its_own(broker: &Artemis) {
    let agent =
        Agent::observing(broker, &format!("{}reply = ['stray.reply.*']", route("stray", "5s")));
    Workload::on(broker).run("reply queue=stray.reply.1 correlation=nobody-asked");
    let flows = agent.wait_for_flows("stray", &[("ORPHANED_REPLY", 1)]);
    assert_eq!(
        (&flows[0]["correlation_id"], &flows[0]["reason"]),
        (&"nobody-asked".into(), &"REQUEST_NOT_CAPTURED".into())
    );
}

fn a_backlog_that_is_answered_in_time_gives_no_failure(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("backlog.*", "20s")), Workload::on(broker));
    for (name, reply) in [("shared", "queue:backlog-replies"), ("temporary", "temp-per-request")] {
        workload.run(&format!(
            "caller name={name} reply={reply}
            send caller={name} queue=backlog.{name} count=100 timeout=20000"
        ));
        until(|| agent.flows(&format!("backlog.{name}")).len(), |seen| *seen == 100);
        workload.run(&format!(
            "responder name=r.{name} queue=backlog.{name} prefetch=0 delay=30\nawait caller={name}"
        ));
    }
    assert_eq!(workload.run("fates summary=true")["ANSWERED"], 200);
    agent.wait_for_verdicts("backlog.*", 200);
    for flows in [agent.flows("backlog.shared"), agent.flows("backlog.temporary")] {
        let states = count_by(&flows, "state");
        assert!(
            !states.is_empty()
                && states.keys().all(|state| state == "COMPLETED" || state == "UNKNOWN"),
            "{states:?}"
        );
    }
}

fn healthy_traffic_shows_rates_low_coverage_and_why(broker: &Artemis) {
    let (declared, mut workload) =
        (Agent::observing(broker, &route("healthy", "2s")), Workload::on(broker));
    let discovering = Agent::observing(broker, "");
    workload.run(
        "responder name=r queue=healthy
        caller name=c reply=queue:healthy.replies
        send caller=c queue=healthy count=1000 rate=250 window=1
        await caller=c",
    );
    let stats = until(|| declared.stats("healthy"), |stats| stats["coverage"]["total"] == 1_000);
    assert!(stats["coverage"]["ratio"].as_f64().unwrap() < 0.1, "{stats}");
    assert!(
        stats["queue"]["inPerSecond"].as_f64().unwrap() > 0.0
            && stats["queue"]["outPerSecond"].as_f64().unwrap() > 0.0
    );
    for agent in [&declared, &discovering] {
        let printed = agent.command(&["stats"]);
        assert!(
            printed.contains("\nhealthy ")
                && printed.contains("sampling sees only requests that linger"),
            "{printed}"
        );
    }
}

fn a_request_that_is_answered_but_never_acknowledged_is_no_failure(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("*.unacknowledged", "4s")), Workload::on(broker));
    // Paged messages look undelivered to a browser, even while a consumer has them.
    for queue in ["paged.unacknowledged", "plain.unacknowledged"] {
        workload.run(&format!(
            "responder name=r.{queue} queue={queue} ack=never
            caller name={queue} reply=queue:{queue}.replies
            send caller={queue} queue={queue} count=40 size=1000
            await caller={queue}"
        ));
    }
    assert_eq!(workload.run("queue name=paged.unacknowledged")["paging"], true);
    let states = count_by(&agent.wait_for_verdicts("*.unacknowledged", 80), "state");
    assert!(states.keys().all(|state| state == "COMPLETED" || state == "UNKNOWN"), "{states:?}");
}

fn late_expired_and_dead_lettered_requests_are_told_apart(broker: &Artemis) {
    let routes = format!(
        "{}{}[[broker.route]]\nrequest = 'fate.expired'",
        route("fate.late", "1s"),
        route("poison.fate", "60s")
    );
    let (agent, mut workload) = (Agent::observing(broker, &routes), Workload::on(broker));
    workload.run(
        "caller name=c reply=queue:fate.replies consume=false
        send caller=c queue=fate.late
        send caller=c queue=fate.expired ttl=2000
        send caller=c queue=poison.fate",
    );
    agent.wait_for_flows("fate.late", &[("ORPHANED", 1)]);
    agent.wait_for_flows("poison.fate", &[("AWAITING_REPLY", 1)]);
    workload.run("responder name=late queue=fate.late\nresponder name=poisoned queue=poison.fate mode=rollback");
    assert!(
        agent.wait_for_flows("fate.late", &[("LATE_REPLY", 1)])[0]["latency_ms"].as_f64().unwrap()
            > 1_000.0
    );
    agent.wait_for_flows("poison.fate", &[("DEAD_LETTERED", 1)]);
    assert_eq!(
        agent.wait_for_flows("fate.expired", &[("ORPHANED", 1)])[0]["deadline_source"],
        "EXPIRATION"
    );
    assert!(agent.metrics().contains("brokerscope_flow_amendments_total{broker=\"main\",route=\"fate.late\",state=\"LATE_REPLY\"} 1"));
}

fn a_queue_that_looking_could_harm_is_left_alone_and_says_why(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("*.fragile", "1s")), Workload::on(broker));
    workload.run(
        "caller name=c protocol=amqp reply=temp
        send caller=c queue=limited.fragile count=3
        queue name=purging.fragile create=true purge-on-no-consumers=true
        responder name=r queue=purging.fragile mode=hang
        send caller=c queue=purging.fragile count=3",
    );
    for (queue, setting) in
        [("limited.fragile", "max-size-messages"), ("purging.fragile", "purge-on-no-consumers")]
    {
        until(
            || agent.stats(queue)["notes"].to_string(),
            |notes| notes.contains("NOT_SAMPLED") && notes.contains(setting),
        );
        assert_eq!(workload.run(&format!("queue name={queue}"))["messageCount"], 3);
    }
    assert_eq!(agent.flows("limited.fragile").len(), 0);
}

fn a_wrong_client_clock_invents_no_timeout(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::observing(broker, &route("skewed", "60s")), Workload::on(broker));
    workload.run(
        "caller name=c reply=queue:skewed.replies consume=false
        send caller=c queue=skewed skew=-3600000
        send caller=c queue=skewed skew=3600000",
    );
    agent.wait_for_flows("skewed", &[("AWAITING_REPLY", 2)]);
    workload.run("responder name=r queue=skewed");
    let flows = agent.wait_for_flows("skewed", &[("COMPLETED", 2)]);
    assert!(
        flows.iter().all(|flow| (0.0..60_000.0).contains(&flow["latency_ms"].as_f64().unwrap())),
        "{flows:?}"
    );
}
