//! Three nodes behind a balancer, whose advertised names lead nowhere.

use reqwest::Method;
use serde_json::{Value, json};

use super::TAP;
use crate::support::agent::{Agent, run_once};
use crate::support::rabbitmq::Rabbit;
use crate::support::{assert_says, until};

const STICKY: u16 = 9;

fn name(node: u16) -> String {
    format!("rabbit{node}@localhost")
}

fn shown(agent: &Agent, stream: &str) -> Value {
    let topology = agent.get("brokers/main/topology");
    topology["streams"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == stream)
        .cloned()
        .unwrap_or_default()
}

fn count(stream: &Value, role: &str) -> u64 {
    stream["clients"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["role"] == role)
        .map(|it| it["count"].as_u64().unwrap())
        .sum()
}

#[test]
fn verdicts_are_true_with_caller_and_responder_on_different_nodes() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("apart");
    super::calls::every_verdict_is_true(&vhost, crate::support::agent::Capture::Tap, [2, 3]);

    let one_node = vhost
        .config("guest", TAP)
        .replace(&format!(":{}", rabbit.http_port(3)), &format!(":{}", rabbit.http_port(1)));
    let agent = Agent::with_config(&one_node);
    until(
        || agent.log(),
        |log| log.contains("none of `management_urls` leads to rabbit3@localhost"),
    );
    assert_eq!(vhost.tracing(), [false; 3]);
}

#[test]
fn clients_are_audited_and_our_own_reach_the_right_nodes() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("placement");
    vhost.stream_on("orders", 2, 3);
    let (agent, mut workload, balancer) =
        (vhost.agent(""), vhost.workload(), rabbit.stream_port(0));
    workload.run(&format!("stream-clients name=usual stream=orders port={balancer} balancer=true producers=2 consumers=10"));
    let stream = until(
        || shown(&agent, "orders"),
        |it| (count(it, "PRODUCER"), count(it, "CONSUMER")) == (2, 10),
    );
    assert_eq!(json!([stream["leader"], stream["replicas"]]), json!([name(2), [name(1), name(3)]]));
    let topology = agent.get("brokers/main/topology");
    assert_eq!(topology["source"], "STREAM_PROTOCOL");
    assert_eq!(topology["nodes"][1]["address"], format!("node2.invalid:{}", rabbit.stream_port(2)));
    assert!(!agent.get("findings").to_string().contains("WARNING"));
    assert_says(
        agent.command(&["topology"]),
        &["orders", "LEADER, 2 producers", "replica", &name(3)],
    );

    workload.run(&format!(
        "stop name=usual
        stream-clients name=stray stream=orders port={} balancer=true producers=1 force-leader=false
        stream-clients name=greedy stream=orders port={} balancer=true consumers=1",
        rabbit.stream_port(3),
        rabbit.stream_port(2)
    ));
    let stray = agent.finding("PRODUCER_OFF_LEADER");
    assert_eq!(
        json!([stray["severity"], stray["subject"], stray["node"]]),
        json!(["WARNING", "orders", name(3)])
    );
    assert_says(stray, &["guest at 127.0.0.1", "forceLeaderForProducers"]);
    assert_eq!(agent.finding("CONSUMER_ON_LEADER")["severity"], "NOTE");

    vhost.stream_on("lonely", 3, 1);
    let forced = vhost.agent("force_replica_for_consumers = true");
    assert_eq!(forced.finding("CONSUMER_ON_LEADER")["severity"], "WARNING");
    assert_eq!(forced.finding("NO_REPLICA")["subject"], "lonely");
    for stream in ["orders", "lonely"] {
        let path = format!("brokers/main/queues/{stream}/messages");
        assert_eq!(agent.post(&path, json!({"body": "hello"})).1["transport"], "STREAM");
        until(|| agent.get(&path), |page| page["messages"][0]["body"] == "hello");
    }
    assert_says(
        forced.refused(&["messages", "browse", "lonely"]),
        &["no running replica", "force_replica_for_consumers"],
    );

    // This port always leads to node 1, which has a replica of the one stream and nothing of the other.
    let sticky = vhost
        .config("guest", "")
        .replace(&format!(":{balancer}"), &format!(":{}", rabbit.stream_port(STICKY)));
    let stuck = Agent::with_config(&sticky).with_status("OBSERVING");
    assert_eq!(until(|| shown(&stuck, "orders"), Value::is_object)["leader"], name(2));
    assert_eq!(stuck.get("brokers/main/queues/orders/messages")["messages"][0]["body"], "hello");
    let refusal = stuck.post("brokers/main/queues/orders/messages", json!({"body": "lost"})).1;
    assert_says(
        refusal,
        &[
            "24 connections",
            "only to node1.invalid",
            "the leader of stream orders (node2.invalid",
            "not sticky",
        ],
    );
    assert_says(run_once("doctor", &sticky).1, &["LIMITED  streams", "not sticky"]);
    rabbit.call(1, Method::DELETE, "vhosts/placement", Value::Null);
}

#[test]
fn a_new_leader_is_seen_and_the_tap_follows_a_node_that_restarts() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("election");
    ["a", "b", "c", "d"].iter().for_each(|stream| vhost.stream_on(stream, 1, 3));
    let mut agent = vhost.agent(TAP);
    assert_eq!(agent.finding("LEADER_SKEW")["node"], name(1));

    let elected = || rabbit.call(2, Method::GET, "queues/election/a", Value::Null)["leader"].take();
    rabbit.nodes.control("down 1");
    until(
        || (elected(), shown(&agent, "a")["leader"].take()),
        |(real, shown)| real == shown && real.is_string() && *real != name(1),
    );
    assert_eq!(agent.finding("MEMBER_OFFLINE")["node"], name(1));
    let changes = || {
        agent
            .sql("SELECT * FROM stream_changes WHERE stream = 'a'")
            .iter()
            .map(Value::to_string)
            .collect::<String>()
    };
    until(changes, |changes| changes.contains("its leader moved from rabbit1@localhost"));
    agent.wait_for_status("OBSERVING");

    rabbit.nodes.control("up 1");
    until(|| vhost.tracing(), |tracing| *tracing == [true; 3]);
    until(
        || shown(&agent, "a"),
        |it| {
            it["replicas"].as_array().is_some_and(|all| all.len() == 2)
                && it["offline"] == json!([])
        },
    );
    agent.process.end("TERM");
    vhost.wait_until_clean();
}

#[test]
fn a_resource_alarm_is_named_and_stops_neither_counters_nor_the_end_of_a_tap() {
    let rabbit = Rabbit::cluster();
    let vhost = rabbit.vhost("alarm");
    let (agent, mut workload) = (vhost.agent(TAP), vhost.workload());
    workload.run("declare queue=graves\ndeclare queue=work dead-letter=graves");
    super::bury(&mut workload, "work", 5, "");
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));

    rabbit.nodes.control("ctl 2 rabbitmqctl set_vm_memory_high_watermark 0");
    until(|| agent.log(), |log| log.contains("memory or disk alarm"));
    agent.command(&["tap", "--stop"]);
    let (tracing, stopped) = (vhost.tracing(), agent.run_job(&job));
    let (listed, status) =
        (agent.get("brokers/main/dlq"), agent.get("brokers")["brokers"][0]["status"].clone());
    rabbit.nodes.control("ctl 2 rabbitmqctl set_vm_memory_high_watermark 0.6");
    assert_eq!(
        json!([tracing, stopped["state"], listed["queues"][0]["count"], status]),
        json!([[false, false, false], "INTERRUPTED", 5, "OBSERVING"])
    );
    assert_says(&stopped["message"], &["alarm"]);

    until(|| agent.run_job(&job), |job| job["state"] == "DONE");
    let mut arrived = super::drain(&mut workload, "work");
    arrived.sort_unstable();
    arrived.dedup();
    assert_eq!(arrived, [0, 1, 2, 3, 4]);
}
