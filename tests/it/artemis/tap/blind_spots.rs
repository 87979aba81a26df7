use brokerscope::internals::core_codec::message::encode_text;
use brokerscope::internals::core_codec::packet::Outgoing;
use serde_json::json;

use super::{is_true, route_with_replies, wait_for_truth};
use crate::support::agent::{Agent, config, distinct, route};
use crate::support::artemis::Artemis;
use crate::support::until;
use crate::support::workload::Workload;

crate::on_each_version!(
    replies_that_escape_the_tap_give_unknown_and_a_gap,
    a_reply_address_is_learnt_and_the_time_before_that_is_no_failure,
    temporary_queues_are_tapped_by_default_only_where_that_does_not_leak,
);

fn replies_that_escape_the_tap_give_unknown_and_a_gap(broker: &Artemis) {
    let mut workload = Workload::on(broker);
    workload.run(
        "responder name=r1 queue=escape.qualified
         responder name=r2 queue=escape.diverted
         queue name=escaped.elsewhere create=true
         queue name=escaped.qualified create=true
         caller name=qualified reply=queue:escaped.qualified::escaped.qualified
         caller name=diverted reply=queue:escaped.diverted",
    );
    workload.manage(
        "createDivert",
        json!([
            "theirs",
            "theirs",
            "escaped.diverted",
            "escaped.elsewhere",
            true,
            null,
            null,
            "PASS"
        ]),
    );
    let agent = Agent::tapping(&[broker], &route_with_replies("escape.*", "2s", "escaped.*d"));
    let gaps =
        || distinct(&agent.sql("SELECT * FROM coverage_gaps WHERE address NOT NULL"), "address");
    // This one needs no traffic, and shows that the counters are being compared.
    until(gaps, |addresses| addresses == "escaped.diverted");
    workload.run("send caller=qualified queue=escape.qualified count=5\nsend caller=diverted queue=escape.diverted count=5");
    let flows = agent.wait_for_verdicts("escape.*", 10);
    // A sample may catch a reply in passing.
    let unanswered: Vec<_> =
        flows.into_iter().filter(|flow| flow["state"] != "COMPLETED").collect();
    assert_eq!(
        (distinct(&unanswered, "state"), distinct(&unanswered, "reason")),
        ("UNKNOWN".into(), "CAPTURE_INCOMPLETE".into())
    );
    if broker.is_2_57() {
        // Here diverts also copy what is sent to a fully qualified name.
        assert_eq!(gaps(), "escaped.diverted");
        assert_eq!(distinct(&agent.flows("escape.qualified"), "state"), "COMPLETED");
    } else {
        assert_eq!(gaps(), "escaped.diverted escaped.qualified");
        let missed = "brokerscope_dropped_total{stage=\"tap\",reason=\"not_copied\"} 5";
        assert!(agent.metrics().contains(missed));
    }
}

fn a_reply_address_is_learnt_and_the_time_before_that_is_no_failure(broker: &Artemis) {
    let (agent, mut workload) =
        (Agent::tapping(&[broker], &route("learning", "2s")), Workload::on(broker));
    workload.run(
        "responder name=r queue=learning drop-every=40
         caller name=c reply=queue:learnt
         send caller=c queue=learning count=300 rate=50 timeout=2000",
    );
    let pairs = wait_for_truth(&agent, "learning", &mut workload, |fate, flow| {
        is_true(fate, flow) || flow["state"] == "UNKNOWN"
    });
    assert!(
        pairs[200..].iter().all(|(fate, flow)| is_true(fate, flow)),
        "{:?}",
        agent.sql("SELECT * FROM coverage_gaps")
    );
}

fn temporary_queues_are_tapped_by_default_only_where_that_does_not_leak(broker: &Artemis) {
    let settings = format!("capture = 'tap'\n{}", route("by-default", "2s"));
    let agent =
        Agent::with_config(&config(&[broker.url("tapper")], &settings)).with_status("OBSERVING");
    Workload::on(broker).run("responder name=r queue=by-default\ncaller name=c reply=temp-per-request\nsend caller=c queue=by-default count=10\nawait caller=c");
    let states = distinct(&agent.wait_for_verdicts("by-default", 10), "state");
    let is_explained = agent.command(&["stats"]).contains("tap_temporary_queues = true");
    if broker.is_2_57() {
        assert_eq!((&*states, is_explained), ("COMPLETED", false));
    } else {
        assert_eq!((states.trim_start_matches("COMPLETED "), is_explained), ("UNKNOWN", true));
    }
}

#[test]
fn the_wildcard_is_renewed_after_many_temporary_queues_and_that_is_a_gap() {
    let broker = Artemis::start("");
    let (agent, mut workload) =
        (Agent::tapping(&[&broker], &route("churn", "20s")), Workload::on(&broker));
    // Sent to addresses that do not exist, which is far quicker than making as many queues.
    crate::artemis::core_client::with_session(&broker, "admin", true, async |session| {
        for _ in 0..5_000 {
            let message = encode_text(&uuid::Uuid::new_v4().to_string(), "", &[]);
            session.ask(Outgoing::Send { message: &message }).await.unwrap();
        }
    });
    until(
        || distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"),
        |causes| causes == "CAPTURE_INCOMPLETE",
    );
    assert_eq!(workload.tap_objects("divertNames").len(), 2);
    workload.run(
        "responder name=r queue=churn drop-every=5
         caller name=c reply=temp-per-request
         send caller=c queue=churn count=10 timeout=3000",
    );
    wait_for_truth(&agent, "churn", &mut workload, is_true);
}
