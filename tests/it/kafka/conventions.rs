//! Replies that are hard to tell from requests, or that their callers cannot receive.

use crate::support::agent::{distinct, route};
use crate::support::kafka::Kafka;

#[test]
fn requests_and_replies_may_share_one_topic() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run("topic name=both.known\ntopic name=both.own");
    let own = route("both.own", "5s") + "correlation_header = 'id'\nreply_header = 'back'\n";
    let agent = kafka.agent(&(route("both.known", "5s") + &own));
    for (topic, id, back) in
        [("both.known", "REPLY_CORRELATION_ID", "REPLY_TOPIC"), ("both.own", "id", "back")]
    {
        workload.run(&format!(
            "produce topic={topic} count=10 headers={id}:call-{{n}},{back}:{topic}
            produce topic={topic} count=8 headers={id}:call-{{n}}"
        ));
    }
    for topic in ["both.known", "both.own"] {
        agent.wait_for_flows(topic, &[("COMPLETED", 8), ("TIMED_OUT", 2)]);
    }
}

#[test]
fn a_reply_on_another_partition_or_with_the_id_in_another_form_is_explained() {
    let kafka = Kafka::shared();
    let mut workload = kafka.workload();
    workload.run("topic name=astray.request\ntopic name=astray.reply partitions=2");
    let agent = kafka.agent(&route("astray.request", "5s"));
    let binary = |byte: &str| format!("0x{}", byte.repeat(16));
    let text = "a3a3a3a3-a3a3-a3a3-a3a3-a3a3a3a3a3a3";
    for (asked, answered, partition) in [
        (binary("a1"), binary("a1"), 1),
        (binary("a2"), binary("a2"), 0),
        (binary("a3"), text.into(), 1),
    ] {
        workload.run(&format!(
            "produce topic=astray.request headers=kafka_correlationId:{asked},kafka_replyTopic:astray.reply,kafka_replyPartition:0x00000001
            produce topic=astray.reply partition={partition} headers=kafka_correlationId:{answered}"
        ));
    }
    let is_judged =
        |flows: &Vec<_>| distinct(flows, "state") == "COMPLETED TIMED_OUT" && flows.len() == 3;
    let requests = "SELECT * FROM flows WHERE convention = 'spring-kafka' ORDER BY requested_at";
    let flows = crate::support::until(|| agent.sql(requests), is_judged);
    assert_eq!(
        [&flows[1]["reason"], &flows[2]["reason"]],
        ["REPLY_ON_WRONG_PARTITION", "REPLY_ID_IN_OTHER_FORM"]
    );
    assert_eq!(flows[2]["correlation_id"], text);
}
