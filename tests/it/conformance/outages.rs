//! One agent on all three kinds of broker, each of which fails in turn.

use serde_json::{Value, json};

use crate::support::agent::{Agent, count_by, distinct};
use crate::support::artemis::Artemis;
use crate::support::kafka::Kafka;
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit};
use crate::support::site::Site;
use crate::support::until;

#[track_caller]
fn wait_for_statuses(agent: &Agent, down: Option<usize>) -> Value {
    let wanted = [0, 1, 2].map(|index| if down == Some(index) { "DOWN" } else { "OBSERVING" });
    let is_as_wanted = |all: &Value| (0..3).all(|index| all[index]["status"] == wanted[index]);
    until(|| agent.get("brokers")["brokers"].take(), is_as_wanted)
}

#[test]
fn each_broker_is_reconnected_and_its_outage_touches_no_other() {
    let (mut artemis, rabbit, kafka) = std::thread::scope(|scope| {
        let rabbit = scope.spawn(|| Rabbit::start("outages", QUICK_STATISTICS));
        let kafka = scope.spawn(|| Kafka::start("outages", ""));
        (Artemis::start(""), rabbit.join().unwrap(), kafka.join().unwrap())
    });
    let mut sites = [
        Site::artemis(&artemis, "all"),
        Site::rabbitmq(&rabbit, "all"),
        Site::kafka(&kafka, "all"),
    ];
    sites.iter_mut().for_each(|site| site.attach(""));
    let agent = Agent::with_config(&sites.each_ref().map(|it| it.config(it.kind())).concat());
    wait_for_statuses(&agent, None);
    let mut calls = [0; 3];
    let mut call_all = |sites: &mut [Site; 3], down: Option<usize>| {
        for index in (0..3).filter(|index| down != Some(*index)) {
            sites[index].call(10);
            calls[index] += 10;
        }
        let wanted = sites.iter().map(|site| site.kind().to_owned()).zip(calls).collect();
        let answered = || agent.sql("SELECT broker FROM flows WHERE state = 'COMPLETED'");
        until(|| count_by(&answered(), "broker"), |counts| *counts == wanted);
    };
    call_all(&mut sites, None);

    for down in 0..3 {
        let kind = sites[down].kind();
        let nodes = [None, Some(&rabbit.nodes), Some(&kafka.nodes)][down];
        sites[down].stop_clients();
        match nodes {
            Some(nodes) => nodes.kill(1),
            None => drop(artemis.process.end("KILL")),
        }
        let connection = wait_for_statuses(&agent, Some(down))[down]["parts"]["connection"].take();
        assert!(connection["status"] == "DOWN" && connection["detail"].is_string(), "{connection}");
        assert_eq!(
            agent.post(&format!("brokers/{kind}/queues/all.calls/messages"), json!({})).0,
            503
        );
        call_all(&mut sites, Some(down));

        match nodes {
            Some(nodes) => drop(nodes.control("up 1")),
            None => artemis.start_again(),
        }
        wait_for_statuses(&agent, None);
        sites[down].start_clients("");
        call_all(&mut sites, None);
        let gaps = agent.sql("SELECT broker FROM coverage_gaps");
        // Kafka keeps its records, so its outage hides nothing.
        assert_eq!(distinct(&gaps, "broker"), ["artemis", "artemis rabbitmq"][down.min(1)]);
    }
    assert_eq!(distinct(&agent.flows("*"), "state"), "COMPLETED");
    assert!(!agent.metrics().contains("actor_restarts_total{"));
}
