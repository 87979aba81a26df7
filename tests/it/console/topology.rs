use serde_json::json;

use super::MARKUP;
use crate::support::agent::route;
use crate::support::browser::Browser;
use crate::support::kafka::Kafka;
use crate::support::members::Members;
use crate::support::rabbitmq::Rabbit;
use crate::support::workload::encoded;

#[test]
#[ignore = "slow to set up: make test-all"]
fn a_misplaced_client_is_marked_and_no_link_alone_reads_a_rabbitmq_queue() {
    let rabbit = Rabbit::cluster();
    let (vhost, browser) = (rabbit.vhost("console"), Browser::start());
    vhost.stream_on("orders", 2, 3);
    vhost.stream_on(&encoded(MARKUP), 3, 1);
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    workload.run(&format!(
        "stream-clients name=usual stream=orders port={} balancer=true producers=2 consumers=3
        stream-clients name=stray stream=orders port={} balancer=true producers=1 force-leader=false",
        rabbit.stream_port(0),
        rabbit.stream_port(3)
    ));
    browser.visit(&agent, "/topology");
    browser.sees(
        ".picture",
        &["leader on rabbit2@localhost", "replica on rabbit1@localhost", "2 producers", MARKUP],
    );
    browser.sees(".picture .misplaced", &["1 producer misplaced"]);
    assert_eq!(browser.text(".picture .misplaced").matches("misplaced").count(), 1);
    browser.review("rabbitmq-topology");

    vhost.queue("notes", json!({}));
    workload.run("fill queue=notes count=2");
    browser.visit(&agent, "/queue?queue=notes&read=1");
    browser.sees("#gate", &["Nothing has been read yet", "redelivered"]);
    browser.review("rabbitmq-gate");
    browser.press("Read the messages");
    browser.sees("#messages", &["via AMQP", "message 0", "message 1"]);
    browser.click("tbody a");
    browser.sees("#body", &["message 0"]);
    browser.review("rabbitmq-message");
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn partitions_and_members_are_shown_and_so_is_a_member_that_is_missing() {
    let (kafka, browser) = (Kafka::shared(), Browser::start());
    let mut workload = kafka.workload();
    workload.run(
        "topic name=console.request partitions=3
        topic name=console.reply
        responder name=console queue=console.request
        caller name=c reply=console.reply",
    );
    let mut members = Members::start(&vec![kafka.config(&route("console.request", "30s")); 2], "");
    workload.run("send caller=c queue=console.request count=20\nawait caller=c");
    browser.visit(&members.agents[0], "/route?route=console.request");
    browser.sees("#states", &["Completed 20 100%"]);
    assert_eq!(browser.text(".tap"), "");
    browser.visit(&members.agents[0], "/topology?name=console");
    browser.sees(".picture", &["console.request-2", "leader"]);
    browser.sees("#members", &["m0 this one", "m1 Linked"]);
    let shards = browser.text("#members td.n");
    assert_eq!(shards.split(' ').map(|it| it.parse::<u64>().unwrap()).sum::<u64>(), 8_192);
    browser.review("kafka-topology");
    browser.visit(&members.agents[0], "/queue?queue=console.request");
    browser.click("#messages tbody a");
    browser.sees("#headers", &["kafka_replyTopic"]);
    browser.review("kafka-record");

    members.agents[1].process.end("KILL");
    browser.visit(&members.agents[0], "/");
    browser.sees("main", &["not the whole picture", "m1"]);
    browser.review("missing-member");
}
