//! Members that find a Kafka cluster's past calls, and read them together.

use serde_json::json;

use crate::support::agent::route;
use crate::support::kafka::Kafka;
use crate::support::members::Members;
use crate::support::until;

#[test]
fn three_readers_catch_up_with_true_verdicts_on_topics_that_one_of_them_discovered() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run(
        "topic name=backlog.request partitions=6
        topic name=backlog.reply partitions=6
        flows request=backlog.request reply=backlog.reply count=20000 size=16 drop-every=25",
    );
    let members = Members::start(&vec![kafka.config(&route("backlog.req*", "5s")); 3], "");
    let agent = &members.agents[0];
    until(
        || agent.stats("backlog.request")["counts"].take(),
        |it| *it == json!({"COMPLETED": 19_200, "TIMED_OUT": 800}),
    );
    assert_eq!(
        agent.stats("backlog.request")["coverage"],
        json!({"ratio": 1.0, "seen": 20_000, "total": 20_000, "exact": true})
    );
    assert!(members.agents.iter().all(|it| !it.metrics().contains("flow_amendments_total{")));
}
