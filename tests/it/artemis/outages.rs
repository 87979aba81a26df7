//! Restarts of the broker and of the agent, and brokers of several nodes.

use crate::support::agent::{Agent, config, distinct, route};
use crate::support::artemis::{Artemis, CONSOLE_READY};
use crate::support::workload::Workload;
use crate::support::{free_port, until};

#[test]
fn a_broker_restart_is_survived_and_is_a_gap_that_counts_no_request_twice() {
    let mut broker = Artemis::start("");
    let (agent, mut workload) =
        (Agent::observing(&broker, &route("orders", "1s")), Workload::on(&broker));
    workload.run("caller name=c reply=queue:replies\nsend caller=c queue=orders count=5 persistent=true\nstop name=c");
    agent.wait_for_flows("orders", &[("ORPHANED", 5)]);
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps").len(), 0);

    broker.process.end("TERM");
    agent.wait_for_status("DOWN");
    broker.start_again();
    agent.wait_for_status("OBSERVING");
    workload.run("caller name=c reply=queue:replies\nsend caller=c queue=orders count=2");
    agent.wait_for_flows("orders", &[("ORPHANED", 7)]);
    let gaps = agent.sql("SELECT * FROM coverage_gaps");
    assert_eq!((gaps.len(), distinct(&gaps, "reason")), (1, "BROKER_UNREACHABLE".into()));
    assert_eq!(
        agent.stats("orders")["coverage"],
        serde_json::json!({"ratio": 1.0, "seen": 7, "total": 7, "exact": false})
    );
}

#[test]
fn open_flows_survive_a_kill_and_what_was_answered_meanwhile_is_unknown() {
    let broker = Artemis::shared();
    let (mut agent, mut workload) =
        (Agent::observing(broker, &route("resumed.*", "8s")), Workload::on(broker));
    for (name, consume) in [("kept", false), ("consumed", true)] {
        workload.run(&format!(
            "caller name={name} reply=queue:replies.{name} consume={consume}
            send caller={name} queue=resumed.{name} count=3"
        ));
    }
    agent.wait_for_flows("resumed.*", &[("AWAITING_REPLY", 6)]);
    agent.process.end("KILL");
    workload.run("responder name=a queue=resumed.kept\nresponder name=b queue=resumed.consumed\nawait caller=consumed\nawait caller=kept");
    workload.wait_for_queue("replies.consumed", "messageCount", 0);
    agent.start_again();
    agent.wait_for_flows("resumed.kept", &[("COMPLETED", 3)]);
    assert_eq!(
        distinct(&agent.wait_for_flows("resumed.consumed", &[("UNKNOWN", 3)]), "reason"),
        "AGENT_STOPPED"
    );
    assert_eq!(distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"), "AGENT_STOPPED");
}

#[test]
fn a_passive_backup_is_on_standby_and_is_watched_once_it_takes_over() {
    let console = free_port();
    let [mut primary, backup] = Artemis::pair(&format!("--web-port {console}"));
    let backup = backup.ready(CONSOLE_READY);
    let both = [primary.url("observer"), backup.url("observer").replace("127.0.0.1", "localhost")];
    let agent = Agent::with_config(&config(&both, &route("orders", "1s"))).with_status("OBSERVING");
    assert_eq!(agent.get("brokers")["brokers"][0]["nodes"][1]["status"], "STANDBY");
    assert!(!agent.log().contains("WARN"), "{}", agent.log());
    // Beside the backup alone, only its console can tell.
    let management = format!("management_urls = ['http://127.0.0.1:{console}/console/jolokia']");
    let sidecar =
        Agent::with_config(&config(&[backup.url("admin")], &management)).with_status("STANDBY");
    Workload::on(&primary)
        .run("caller name=c reply=queue:replies\nsend caller=c queue=orders persistent=true");
    agent.wait_for_flows("orders", &[("ORPHANED", 1)]);

    primary.process.end("KILL");
    sidecar.wait_for_status("OBSERVING");
    let statuses = || {
        agent.get("brokers")["brokers"][0]["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .map(|node| node["status"].clone())
            .collect::<Vec<_>>()
    };
    until(statuses, |statuses| statuses == &["STANDBY", "OBSERVING"]);
    Workload::on(&backup).run("caller name=c reply=queue:replies\nsend caller=c queue=orders");
    agent.wait_for_flows("orders", &[("ORPHANED", 2)]);
    assert_eq!(distinct(&agent.sql("SELECT * FROM coverage_gaps"), "reason"), "BROKER_UNREACHABLE");
}

#[test]
fn every_listed_node_is_watched_and_one_that_is_not_listed_is_a_blind_spot() {
    let [first, second] = Artemis::cluster();
    let routes = route("orders", "3s");
    let whole =
        Agent::with_config(&config(&[first.url("observer"), second.url("observer")], &routes))
            .with_status("OBSERVING");
    let partial = Agent::observing(&first, &routes);
    let mut workload = Workload::on(&first);
    for port in [first.port, second.port] {
        workload.run(&format!(
            "responder name=r{port} port={port} queue=orders mode=hang
            caller name=c{port} port={port} reply=queue:replies"
        ));
    }
    workload.run(&format!("send caller=c{} queue=orders count=10", first.port));
    whole.wait_for_flows("orders", &[("TIMED_OUT", 10)]);
    assert_eq!(whole.stats("orders")["coverage"]["total"], 10);
    let seen = partial.wait_for_verdicts("orders", 1);
    assert_eq!(
        (distinct(&seen, "state"), distinct(&seen, "reason")),
        ("UNKNOWN".into(), "UNWATCHED_NODE".into())
    );
}

#[test]
fn a_step_of_the_clock_is_a_gap_and_fails_no_request_that_was_open() {
    let broker = Artemis::shared();
    let routes = format!("{}reply = 'stepped-replies'", route("stepped.*", "1m"));
    let (agent, mut workload) = (Agent::tapping(&[broker], &routes), Workload::on(broker));
    workload.run("caller name=c reply=queue:stepped-replies");
    for (calls, error) in [(1, 120_000), (2, -120_000)] {
        workload.run("send caller=c queue=stepped.calls timeout=600000");
        until(|| agent.flows("stepped.calls").len(), |flows| *flows == calls);
        let logged = agent.log().len();
        agent.inject(&format!("clock/{error}"));
        until(|| agent.log().split_off(logged), |news| news.contains("clock stepped"));
        // Once a call of its own is seen whole, the tap is in place again.
        workload.run("responder name=probe queue=stepped.probe");
        let probes =
            || agent.flows("stepped.probe").iter().filter(|it| it["state"] == "COMPLETED").count();
        let before = probes();
        let probe = || {
            workload.run("send caller=c queue=stepped.probe");
            probes()
        };
        until(probe, |seen| *seen > before);
        workload.run(
            "stop name=probe\nresponder name=r queue=stepped.calls\nawait caller=c\nstop name=r",
        );
        let flows = agent.wait_for_flows("stepped.calls", &[("COMPLETED", calls)]);
        assert!(flows.iter().all(|flow| flow["latency_ms"].is_null()), "{flows:?}");
    }
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps WHERE reason = 'CLOCK_STEPPED'").len(), 2);
}
