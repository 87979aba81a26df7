use fe2o3_amqp::types::messaging::{AmqpSequence, Body, Message, MessageAnnotations, Properties};
use fe2o3_amqp::types::primitives::{Timestamp, Uuid, Value};
use serde_json::json;

use super::{
    as_admin, as_reply, as_request, bodies, data, failed_conversions, message, nested, page, path,
    value, with_property,
};
use crate::support::agent::{Agent, distinct, outcome, route};
use crate::support::amqp::{Amqp, AmqpMessage};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{assert_says, until};

crate::on_each_version!(
    every_amqp_message_is_listed_grouped_archived_and_restored_as_it_was,
    amqp_messages_with_no_id_each_get_their_own_body_on_every_page,
    sampling_sees_requests_that_core_cannot_show_and_those_behind_them,
    a_tap_joins_calls_that_core_cannot_show_and_has_no_gap,
);

/// What the broker cannot convert to Core, or converts with a loss.
fn awkward_messages() -> Vec<AmqpMessage> {
    let sequences = [1, 2].map(|number| AmqpSequence(vec![Value::Int(number)]));
    let binary_id = Properties::builder()
        .message_id(fe2o3_amqp::types::primitives::Binary::from(*b"\0\\id"))
        .build();
    vec![
        nested(1),
        with_property(value("uuid"), "order", Uuid::from([7; 16])),
        with_property(value("timestamp"), "due", Timestamp::from(1_700_000_000_000)),
        data([b"one".to_vec(), b"two".to_vec()]),
        message(Body::Sequence(sequences.to_vec().into())),
        Message { properties: Some(binary_id), ..value(42u64) },
        nested("x".repeat(300_000)),
    ]
}

fn every_amqp_message_is_listed_grouped_archived_and_restored_as_it_was(broker: &Artemis) {
    let (work, dlq) = ("native.work", "native.dlq");
    let agent = as_admin(broker, &route(work, "1s"));
    let (mut workload, mut amqp) = (Workload::on(broker), Amqp::connect(broker));
    workload.set_dead_letter_queue(work, dlq);
    workload.run(&format!("fill queue={work} size=200000"));
    amqp.send(work, awkward_messages());
    workload.run(&format!("fill queue={work} from=1\nfill queue={work} from=2 protocol=amqp"));
    workload.bury(work);

    let listed = page(&agent, dlq, "");
    let shown = [r#"{"a":{"b":1}}"#, "uuid", "timestamp", "onetwo", "[[1],[2]]", "42"];
    assert_eq!(
        bodies(&listed),
        [&["(none)"], &shown[..], &["(none)", "letter 1", "letter 2"]].concat()
    );
    let large = agent.get(&format!("{}/{}", path(dlq), listed[7]["id"].as_str().unwrap()));
    assert_eq!(large["body"], json!({"a": {"b": "x".repeat(300_000)}}).to_string());
    assert_eq!(bodies(&page(&agent, dlq, "filter=due IS NOT NULL")), ["timestamp"]);
    let groups = || agent.get(&format!("brokers/main/dlq/{dlq}/groups"))["groups"].take();
    assert_eq!([&groups()[0]["originQueue"], &groups()[0]["count"]], [&json!(work), &json!(10)]);

    let purge = agent.run_job(&agent.preview(json!({"action": "purge", "queue": dlq})));
    assert_eq!(outcome(&purge), "DONE 10/0/0 of 10");
    agent.command(&["messages", "send", dlq, "--file", purge["archive"].as_str().unwrap()]);
    let replay = agent.run_job(&agent.preview(json!({"action": "replay", "queue": dlq})));
    assert_eq!(outcome(&replay), "DONE 10/0/0 of 10");
    let received = amqp.receive(work, 10);
    for sent in awkward_messages() {
        let id = |it: &AmqpMessage| it.properties.as_ref().and_then(|it| it.message_id.clone());
        let is_same = |it: &&AmqpMessage| {
            (&it.body, &it.application_properties, id(it))
                == (&sent.body, &sent.application_properties, id(&sent))
        };
        assert_eq!(received.iter().filter(is_same).count(), 1, "{:.300}", format!("{sent:?}"));
    }
    assert_eq!(failed_conversions(broker, "native."), 0);
}

fn amqp_messages_with_no_id_each_get_their_own_body_on_every_page(broker: &Artemis) {
    const COUNT: i32 = 2_300;
    let queue = "paged.native";
    let agent = Agent::observing(broker, &route("nothing", "1s"));
    Amqp::connect(broker).send(queue, (0..COUNT).map(nested));
    Workload::on(broker).run(&format!("fill queue={queue}"));
    let body = |number| format!(r#"{{"a":{{"b":{number}}}}}"#);
    for offset in [0, 195, COUNT - 10] {
        let listed = page(&agent, queue, &format!("offset={offset}&limit=10"));
        assert_eq!(bodies(&listed), Vec::from_iter((offset..offset + 10).map(body)));
        let by_id = agent.get(&format!("{}/{}", path(queue), listed[9]["id"].as_str().unwrap()));
        let fields =
            |it: &serde_json::Value| json!([it["id"], it["body"], it["headers"], it["amqp"]]);
        assert_eq!(fields(&by_id), fields(&listed[9]));
    }
    assert_eq!(bodies(&page(&agent, queue, &format!("offset={COUNT}"))), ["letter 0"]);
    let preview = agent.preview(json!({"action": "purge", "queue": queue}));
    assert_eq!([&preview["count"], &preview["exact"]], [&json!(COUNT + 1), &json!(true)]);
    assert_eq!(failed_conversions(broker, queue), 0);
}

fn sampling_sees_requests_that_core_cannot_show_and_those_behind_them(broker: &Artemis) {
    let agent = Agent::observing(broker, &route("sampled.native.*", "2s"));
    let (mut workload, mut amqp) = (Workload::on(broker), Amqp::connect(broker));
    let replies = "sampled.native-replies";
    workload.run(&format!("caller name=c reply=queue:{replies}"));
    let requests = (0..3).map(|n| as_request(nested(n), &format!("nested-{n}"), replies));
    amqp.send("sampled.native.mixed", requests);
    workload.run("send caller=c queue=sampled.native.mixed count=2");
    amqp.send("sampled.native.flat", [as_request(value("text"), "flat", replies)]);

    let flows = agent.wait_for_verdicts("sampled.native.mixed", 5);
    assert!(distinct(&flows, "correlation_id").contains("nested-0 nested-1 nested-2"), "{flows:?}");
    // Only the conversion shows that a request was never delivered, so what converts is still browsed.
    let flat = agent.wait_for_flows("sampled.native.flat", &[("ORPHANED", 1)]);
    assert_eq!(flat[0]["reason"], "NEVER_DELIVERED");
    assert_eq!(failed_conversions(broker, "sampled.native."), 0);
}

fn a_tap_joins_calls_that_core_cannot_show_and_has_no_gap(broker: &Artemis) {
    let (requests, replies) = ("tapped.native", "tapped.native-replies");
    let agent = Agent::tapping(&[broker], &format!("{}reply = '{replies}'", route(requests, "8s")));
    let mut amqp = Amqp::connect(broker);
    let awkward = || (0..).zip(awkward_messages());
    amqp.send(requests, awkward().map(|(n, it)| as_request(it, &format!("call-{n}"), replies)));
    amqp.receive(requests, 7);
    amqp.send(replies, awkward().skip(1).map(|(n, it)| as_reply(it, &format!("call-{n}"))));
    amqp.receive(replies, 6);

    let flows = agent.wait_for_flows(requests, &[("COMPLETED", 6), ("RESPONDER_DROPPED", 1)]);
    assert_eq!(distinct(&flows, "capture"), "TAP");
    assert_eq!(agent.sql("SELECT * FROM coverage_gaps"), [serde_json::Value::Null; 0]);
    assert_eq!(failed_conversions(broker, "brokerscope.tap."), 0);
}

/// A JMS client that passes a message on adds its annotation, and keeps the properties.
#[test]
fn a_message_that_only_looks_convertible_hides_no_other_and_is_tried_only_briefly() {
    let broker = Artemis::shared();
    let annotations = MessageAnnotations::builder().insert("x-opt-jms-msg-type", 5i8).build();
    let disguised = Message {
        message_annotations: Some(annotations),
        ..with_property(value("text"), "order", Uuid::from([7; 16]))
    };
    let (mut workload, mut amqp) = (Workload::on(broker), Amqp::connect(broker));
    workload.run("caller name=c reply=queue:disguised-replies");
    let agent = Agent::observing(broker, &route("disguised.sampled", "1s"));
    for queue in ["disguised.scanned", "disguised.sampled"] {
        amqp.send(queue, vec![disguised.clone(); 8]);
        workload.run(&format!("send caller=c queue={queue} count=3"));
    }
    let select = json!({"filter": "AMQPriority = 4"});
    let purge = json!({"action": "delete", "queue": "disguised.scanned", "select": select});
    let preview = agent.preview(purge.clone());
    assert_eq!([&preview["count"], &preview["exact"]], [&json!(11), &json!(true)]);
    until(|| agent.flows("disguised.sampled").len(), |count| *count == 3);

    let failures = failed_conversions(broker, "disguised.");
    agent.preview(purge);
    workload.run("send caller=c queue=disguised.sampled");
    agent.wait_for_verdicts("disguised.sampled", 4);
    assert_eq!(failed_conversions(broker, "disguised."), failures);
}

#[test]
#[ignore = "slow to set up: make test-all"]
fn the_oldest_broker_shows_every_message_and_converts_no_large_one() {
    let (broker, queue) = (Artemis::shared_oldest(), "old.native");
    let (agent, mut workload) = (as_admin(broker, &route("nothing", "1s")), Workload::on(broker));
    let large = data([vec![7; 300_000]]);
    Amqp::connect(broker).send(queue, [nested(1), large]);
    workload.run(&format!("fill queue={queue}\nfill queue={queue} from=1 protocol=amqp"));
    let listed = page(&agent, queue, "");
    assert_eq!(bodies(&listed), ["(none)", "(none)", "letter 0", "letter 1"]);
    assert_says(&listed[1]["bodyNote"], &["before 2.20"]);
    let purge = agent.run_job(&agent.preview(json!({"action": "purge", "queue": queue})));
    assert!(outcome(&purge).ends_with("2/2/0 of 4"), "{purge}");
    assert_eq!(workload.counter(queue, "messageCount"), 2);
}

/// Auto-created dead-letter queues are of this kind.
#[test]
fn a_multicast_queue_with_a_filter_is_read_and_restored_to() {
    let broker = Artemis::shared();
    let (agent, mut workload) = (as_admin(broker, &route("nothing", "1s")), Workload::on(broker));
    let queue = "subscribed.queue";
    for (name, filter) in [(queue, "n >= 0"), ("subscribed.bystander", "n < 5")] {
        let settings = json!({"name": name, "address": "subscribed", "routing-type": "MULTICAST", "filter-string": filter});
        workload.manage("createQueue", json!([settings.to_string()]));
    }
    workload.run("fill queue=subscribed.source protocol=amqp");
    let original = page(&agent, "subscribed.source", "").remove(0);
    assert_eq!(agent.post(&path(queue), original.clone()).1["transport"], "AMQP");
    let copy = page(&agent, queue, "").remove(0);
    assert_eq!([&copy["body"], &copy["messageId"]], [&json!("letter 0"), &original["messageId"]]);
    assert_eq!(workload.counter("subscribed.bystander", "messageCount"), 0);
}

#[test]
fn scans_that_run_at_once_each_read_the_whole_queue() {
    let broker = Artemis::shared();
    let agent = Agent::observing(broker, &route("nothing", "1s"));
    Workload::on(broker).run("fill queue=crowded count=300 size=20000");
    let job = json!({"action": "delete", "queue": "crowded", "select": {"filter": "n >= 0"}});
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(agent.preview(job.clone())["count"], 300));
        }
    });
}
