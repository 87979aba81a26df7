use serde_json::{Value, json};

use super::{answering, asking, assert_all_true, names, start_calls};
use crate::support::agent::{Agent, route, run_once};
use crate::support::kafka::Kafka;
use crate::support::{assert_says, until};

fn partition(agent: &Agent, name: &str) -> Value {
    let all = agent.get("brokers/main/topology")["streams"].take();
    all.as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
}

#[test]
fn verdicts_stay_true_across_the_loss_of_a_leader() {
    let kafka = Kafka::start("cluster", "--nodes 3");
    let mut workload = kafka.workload();

    // A client with a group id would make a new cluster create `__consumer_offsets`.
    workload.run(&format!(
        "topic name=first partitions=3 replicas=1\ntopic name=second\nproduce topic=first {}\nproduce topic=second {}",
        asking("second", "a"),
        answering("a")
    ));
    let discovering = kafka.agent("");
    discovering.wait_for_flows("first", &[("COMPLETED", 1)]);
    assert_says(discovering.command(&["messages", "browse", "first"]), &["message 0"]);
    assert_says(run_once("doctor", &kafka.config("")).1, &["3 brokers", "holds requests: first"]);
    assert_eq!(names(&mut workload, "topics"), ["first", "second"]);
    assert_eq!(names(&mut workload, "groups"), [""; 0]);
    drop(discovering);

    let agent = kafka.agent(&route("moved.request", "30s"));
    start_calls(&mut workload, "moved", 150, 30_000);
    until(|| agent.flows("*").len(), |count| *count > 300);
    let before = partition(&agent, "moved.reply-0");
    let leader = workload.run("offsets topic=moved.reply")["partitions"][0]["leader"].to_string();
    assert_eq!(json!([before["leader"], before["offline"]]), json!([leader, []]));
    kafka.nodes.kill(leader.parse().unwrap());

    let after = until(|| partition(&agent, "moved.reply-0"), |it| it["offline"] == json!([leader]));
    assert!(before["replicas"].as_array().unwrap().contains(&after["leader"]));
    assert_says(agent.finding("UNDER_REPLICATED"), &[&format!("on broker {leader}")]);
    assert_eq!(agent.finding("PARTITION_OFFLINE")["subject"], "first");
    assert_says(agent.refused(&["messages", "browse", "first"]), &["has no leader"]);
    assert_all_true(&agent, &mut workload, "moved");
    assert_says(agent.command(&["topology"]), &["moved.reply-0", "moved.request.responders"]);

    kafka.nodes.control(&format!("up {leader}"));
    until(|| agent.get("findings")["findings"].take(), |all| *all == json!([]));
    assert_eq!(agent.get("brokers")["brokers"][0]["servers"], 3);

    // Two of the three controllers are now gone, so the cluster goes on listing the second.
    kafka.nodes.control("down 1");
    kafka.nodes.kill(2);
    let nodes = || agent.get("brokers/main/topology")["nodes"].take();
    until(nodes, |nodes| {
        nodes.as_array().is_some_and(|all| all.len() == 1 && all[0]["name"] == "3")
    });
    assert_says(agent.refused(&["messages", "browse", "moved.reply"]), &["moved.reply"]);
}
