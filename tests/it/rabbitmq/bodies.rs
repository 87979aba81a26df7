//! Compressed bodies, and the search of a queue that cannot be read.

use serde_json::json;

use crate::support::agent::{Agent, brokerscope};
use crate::support::rabbitmq::Rabbit;
use crate::support::workload::encoded;
use crate::support::{Process, assert_says, until};

#[test]
fn a_gzip_body_is_readable_and_a_replay_keeps_its_bytes_and_an_edit_its_encoding() {
    let vhost = Rabbit::shared().vhost("bodies-gzip");
    vhost.queue("events.dlq", json!({}));
    vhost.queue(
        "events",
        json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "events.dlq"}),
    );
    let mut workload = vhost.workload();
    let body = encoded(r#"{"customer":"Ada {n}"}"#);
    workload.run(&format!(
        "fill queue=events count=2 gzip=true text={body}\nreject queue=events count=2"
    ));
    workload.wait_for_queue("events.dlq", "ready", 2);
    let agent = Agent::with_config(&vhost.section("guest")).with_status("OBSERVING");
    let read = |queue: &str| {
        agent.get(&format!("brokers/main/queues/{queue}/messages"))["messages"].take()
    };
    let before = read("events.dlq");
    let id = before[1]["id"].as_str().unwrap();
    assert_says(
        agent.command(&["messages", "show", "events.dlq", id]),
        &["\"customer\": \"Ada 1\"", "gzip"],
    );

    agent.command(&[
        "dlq",
        "edit",
        "events.dlq",
        id,
        "--body",
        r#"{"customer":"Eve"}"#,
        "--confirm",
        "events.dlq",
    ]);
    agent.command(&[
        "dlq",
        "replay",
        "events.dlq",
        "--field",
        "customer=Ada 0",
        "--confirm",
        "events.dlq",
    ]);
    let after = read("events");
    assert_eq!((&after[1]["body"], &after[2]), (&before[0]["body"], &json!(null)));
    assert_says(&after[0], &["Eve", "\"content_encoding\":\"gzip\"", "\"body\":\"H4sI"]);
}

#[test]
fn a_default_quorum_queue_is_searched_by_way_of_its_holding_queue() {
    let vhost = Rabbit::shared().vhost("bodies-quorum");
    vhost.queue("dead", json!({"x-queue-type": "quorum"}));
    vhost.queue("work", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}));
    let mut workload = vhost.workload();
    workload.run("fill queue=work count=30\nreject queue=work count=30");
    workload.wait_for_queue("dead", "ready", 30);
    let agent = Agent::with_config(&vhost.section("guest")).with_status("OBSERVING");
    let holding = agent.get("brokers/main/queues/dead")["holdingQueue"].take();
    let holding = holding.as_str().unwrap();
    assert_says(
        agent.refused(&["messages", "browse", "dead", "--contains", "message 17"]),
        &[holding],
    );

    agent.command(&["messages", "move", "dead", "--to", holding, "--confirm", "dead"]);
    agent.command(&["dlq", "replay", holding, "--contains", "message 17", "--confirm", holding]);
    assert_eq!(workload.run("drain queue=work bodies=false")["numbers"], json!([17]));
    workload.wait_for_queue(holding, "ready", 29);
}

#[test]
fn a_search_whose_caller_leaves_is_cancelled_and_gives_every_message_back() {
    const COUNT: u64 = 20_000;
    let vhost = Rabbit::shared().vhost("bodies-cancel");
    vhost.queue("deep", json!({}));
    let mut workload = vhost.workload();
    workload.run(&format!("fill queue=deep count={COUNT}"));
    let agent = Agent::with_config(&vhost.section("guest")).with_status("OBSERVING");
    let search = ["messages", "browse", "deep", "--contains", "nothing", "--agent", &agent.url];
    let caller = Process(brokerscope().args(search).spawn().unwrap());
    let scans = || agent.get("brokers/main/queues/deep/scans")["scans"].take();
    assert_eq!(until(scans, |it| it[0]["read"].as_u64() > Some(0))[0]["total"], COUNT);
    drop(caller);
    until(scans, |it| *it == json!([]));

    workload.wait_for_queue("deep", "ready", COUNT);
    let messages = workload.run("drain queue=deep")["messages"].take();
    let messages = messages.as_array().unwrap();
    assert!(messages.iter().enumerate().all(|(n, it)| it["body"] == format!("message {n}")));
    assert_eq!(messages[COUNT as usize - 1]["redelivered"], false);
}

#[test]
fn a_paced_replay_from_all_over_a_deep_queue_takes_only_its_own_and_keeps_the_order() {
    const COUNT: u64 = 9_000;
    let vhost = Rabbit::shared().vhost("bodies-scattered");
    vhost.queue("dead", json!({}));
    vhost.queue("work", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}));
    let mut workload = vhost.workload();
    workload.run(&format!(
        "fill queue=work count={COUNT} text={{n}}.\nreject queue=work count={COUNT}"
    ));
    workload.wait_for_queue("dead", "ready", COUNT);
    let agent = Agent::with_config(&vhost.section("guest")).with_status("OBSERVING");
    agent.command(&[
        "dlq",
        "replay",
        "dead",
        "--contains",
        "7.",
        "--rate",
        "400",
        "--confirm",
        "dead",
    ]);

    let (replayed, left): (Vec<u64>, Vec<u64>) = (0..COUNT).partition(|number| number % 10 == 7);
    workload.wait_for_queue("dead", "ready", left.len() as u64);
    for (queue, numbers) in [("work", replayed), ("dead", left)] {
        assert_eq!(
            workload.run(&format!("drain queue={queue} bodies=false"))["numbers"],
            json!(numbers)
        );
    }
}
