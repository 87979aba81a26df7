//! A replay answers for where a message goes next.

use serde_json::{Value, json};

use super::{bury, drain, headers, mortal, on_each_rabbitmq, replay, work_and_graves};
use crate::support::agent::{Agent, outcome};
use crate::support::assert_says;
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::workload::{Workload, upto};

on_each_rabbitmq!(
    a_message_that_fails_again_goes_where_it_first_did_through_each_type_of_exchange,
    a_replay_whose_consumer_still_fails_stops_and_loses_nothing,
    a_message_whose_second_death_would_reach_no_queue_is_skipped,
    the_origin_of_a_message_that_was_delayed_and_then_expired_is_the_work_queue,
    a_parked_or_restored_message_is_replayed_to_its_origin_with_its_key,
);

/// `binding` has the routing key and the arguments. `to` is `q/NAME` or `e/NAME`.
fn bind(vhost: &Vhost, exchange: &str, to: &str, binding: Value) {
    let path = format!("bindings/{}/e/{exchange}/{to}", vhost.path);
    vhost.rabbit.call(1, reqwest::Method::POST, &path, binding);
}

/// `work` gets `order.*` from `shop`, and dead-letters to `dlx` with the message's own key.
fn shop(vhost: &Vhost, kind: &str) -> Workload {
    vhost.queue("graves", json!({}));
    vhost.queue("work", json!({"x-dead-letter-exchange": "dlx", "x-queue-type": kind}));
    vhost.bind("shop", "topic", "order.*", "work");
    vhost.workload()
}

#[track_caller]
fn reject_into_graves(workload: &mut Workload, count: u64) {
    let before = workload.counter("graves", "ready");
    workload.run(&format!("reject queue=work count={count}"));
    workload.wait_for_queue("graves", "ready", before + count);
}

fn keys_in(workload: &mut Workload, queue: &str) -> Value {
    let messages = workload.run(&format!("drain queue={queue}"))["messages"].take();
    messages.as_array().unwrap().iter().map(|message| message["routingKey"].clone()).collect()
}

fn a_message_that_fails_again_goes_where_it_first_did_through_each_type_of_exchange(
    rabbit: &Rabbit,
) {
    for (name, exchange, binding, queue) in [
        ("direct", "direct", json!({"routing_key": "order.made"}), "classic"),
        ("cc", "direct", json!({"routing_key": "audit"}), "classic"),
        ("topic", "topic", json!({"routing_key": "order.#"}), "quorum"),
        ("headers", "headers", json!({"arguments": {"region": "eu"}}), "classic"),
    ] {
        let vhost = rabbit.vhost(&format!("again-{name}"));
        let (agent, mut workload) = (vhost.agent(""), shop(&vhost, queue));
        vhost.put("exchanges", "dlx", json!({"type": exchange}));
        bind(&vhost, "dlx", "q/graves", binding);
        // The default exchange would reach the first two, and the target's name as key the third.
        let bystanders = ["order.made", "audit", "by-name"];
        bystanders.iter().for_each(|queue| vhost.queue(queue, json!({})));
        bind(&vhost, "dlx", "q/by-name", json!({"routing_key": "work", "arguments": {"a": "b"}}));
        workload.run("fill exchange=shop queue=order.made count=2 cc=audit headers=region:eu");
        for _ in 0..3 {
            reject_into_graves(&mut workload, 2);
            assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 2/0/0 of 2", "{name}");
        }
        assert_eq!(keys_in(&mut workload, "work"), json!(["order.made", "order.made"]), "{name}");
        assert_eq!(bystanders.map(|queue| workload.counter(queue, "ready")), [0; 3], "{name}");
    }
}

fn a_replay_whose_consumer_still_fails_stops_and_loses_nothing(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("still-failing");
    let (agent, mut workload) = (vhost.agent(""), shop(&vhost, "classic"));
    vhost.bind("dlx", "topic", "order.*", "graves");
    workload.run("responder name=broken queue=work mode=reject\nfill exchange=shop queue=order.made count=200");
    workload.wait_for_queue("graves", "ready", 200);
    let job = replay(&agent, json!({}));
    assert_eq!((outcome(&job), &job["diedAgain"]), ("FAILED 20/0/0 of 200".to_owned(), &json!(20)));
    assert_says(&job["message"], &["have died again"]);
    let mut left = drain(&mut workload, "graves");
    left.sort_unstable();
    assert_eq!(left, upto(200));
}

fn a_message_whose_second_death_would_reach_no_queue_is_skipped(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("unroutable");
    let (agent, mut workload) = (vhost.agent(""), shop(&vhost, "classic"));
    vhost.bind("dlx", "fanout", "", "graves");
    for (number, key, region) in [(0, "made", "us"), (1, "paid", "eu"), (2, "paid", "us")] {
        workload.run(&format!(
            "fill exchange=shop queue=order.{key} from={number} headers=region:{region}"
        ));
    }
    reject_into_graves(&mut workload, 3);

    vhost.delete("exchanges", "dlx");
    vhost.put("exchanges", "dlx", json!({"type": "direct"}));
    vhost.bind("further", "topic", "#", "graves");
    bind(&vhost, "dlx", "e/further", json!({"routing_key": "order.made"}));
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    assert_eq!(outcome(&job), "PLANNED 0/2/0 of 3");
    assert_says(&job, &["would drop it if it failed in work", "order.paid"]);
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 1/2/0 of 3");

    vhost.put("exchanges", "rest", json!({"type": "headers"}));
    bind(&vhost, "rest", "q/graves", json!({"arguments": {"region": "eu"}}));
    let definition = json!({"alternate-exchange": "rest"});
    vhost.put("policies", "rest", json!({"pattern": "^dlx$", "definition": definition}));
    let job = replay(&agent, json!({}));
    assert_eq!(outcome(&job), "DONE 1/1/0 of 2");
    assert_says(job, &["routed by their headers"]);
    reject_into_graves(&mut workload, 2);
    assert_eq!(drain(&mut workload, "graves"), [2, 0, 1]);
}

fn the_origin_of_a_message_that_was_delayed_and_then_expired_is_the_work_queue(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("delayed");
    vhost.queue("graves", json!({}));
    vhost.queue("later", json!({"x-message-ttl": 10, "x-dead-letter-exchange": "jobs"}));
    mortal(&vhost, "mail", json!({}));
    vhost.put("policies", "brief", json!({"pattern": "^mail$", "definition": {"message-ttl": 10}}));
    vhost.bind("schedule", "fanout", "", "later");
    vhost.bind("jobs", "direct", "send-mail", "mail");
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    workload.run("fill exchange=schedule queue=send-mail count=2");
    workload.wait_for_queue("graves", "ready", 2);
    vhost.delete("policies", "brief");
    assert_eq!(agent.get("brokers/main/dlq/graves/groups")["groups"][0]["originQueue"], "mail");
    assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 2/0/0 of 2");
    assert_eq!(keys_in(&mut workload, "mail"), json!(["send-mail", "send-mail"]));
}

#[test]
fn a_target_that_discards_what_expires_gets_only_what_a_consumer_takes() {
    let vhost = Rabbit::shared().vhost("discarding");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "classic"));
    bury(&mut workload, "work", 6, "ttl=600000");
    vhost.delete("queues", "work");
    vhost.queue("work", json!({"x-message-ttl": 3_000}));
    let job = replay(&agent, json!({}));
    assert_eq!(outcome(&job), "FAILED 0/6/0 of 6");
    assert_says(job, &["message-ttl and no consumer"]);

    workload.run("responder name=stuck queue=work mode=hang prefetch=2");
    let job = replay(&agent, json!({}));
    assert_eq!(outcome(&job), "INTERRUPTED 2/0/1 of 6");
    assert_says(&job["message"], &["did not take a copy"]);
    assert_eq!(drain(&mut workload, "graves"), [2, 3, 4, 5]);
}

#[test]
fn a_time_to_live_is_restored_only_where_an_expiry_would_be_kept_and_was_not_the_cause() {
    let vhost = Rabbit::shared().vhost("expiration");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "classic"));
    let replayed_ttl = |workload: &mut Workload| {
        assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 1/0/0 of 1");
        workload.run("drain queue=work")["messages"][0]["properties"]["expiration"].take()
    };
    workload.run("fill queue=work ttl=5");
    workload.wait_for_queue("graves", "ready", 1);
    assert_eq!(replayed_ttl(&mut workload), Value::Null);
    bury(&mut workload, "work", 1, "ttl=600000");
    assert_eq!(replayed_ttl(&mut workload), "600000");
    bury(&mut workload, "work", 1, "ttl=600000");
    vhost.delete("queues", "work");
    vhost.queue("work", json!({}));
    assert_eq!(replayed_ttl(&mut workload), Value::Null);
}

#[test]
fn springs_recoverer_sees_the_same_key_each_time_and_its_letters_find_their_queue() {
    let vhost = Rabbit::shared().vhost("recoverer");
    ["graves", "work"].iter().for_each(|queue| vhost.queue(queue, json!({})));
    vhost.bind("shop", "direct", "order.made", "work");
    vhost.bind("errors", "direct", "error.order.made", "graves");
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    workload.run("fill exchange=shop queue=order.made");
    for _ in 0..3 {
        // What RepublishMessageRecoverer does with a delivery.
        let failed = workload.run("drain queue=work")["messages"][0].take();
        let [exchange, key] = ["exchange", "routingKey"].map(|it| failed[it].as_str().unwrap());
        let headers = headers(&[
            ("x-exception-message", "no stock"),
            ("x-original-exchange", exchange),
            ("x-original-routingKey", key),
        ]);
        workload.run(&format!("fill exchange=errors queue=error.{key} {headers}"));
        assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 1/0/0 of 1");
    }
    assert_eq!(keys_in(&mut workload, "work"), json!(["order.made"]));
}

#[track_caller]
fn run(agent: &Agent, job: Value) -> Value {
    let job = agent.run_job(&agent.preview(job));
    assert_eq!(job["state"], "DONE", "{job}");
    job
}

fn a_parked_or_restored_message_is_replayed_to_its_origin_with_its_key(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("parked");
    let (agent, mut workload) = (vhost.agent(""), shop(&vhost, "classic"));
    vhost.bind("dlx", "topic", "order.*", "graves");
    ["work_error", "other.dlq"].iter().for_each(|queue| vhost.queue(queue, json!({})));
    vhost.bind("faults", "fanout", "", "work_error");
    workload.run("fill exchange=shop queue=order.made");
    reject_into_graves(&mut workload, 1);
    // Only the queue's name tells its origin, and only its delivery tells its key.
    workload.run("fill exchange=faults queue=order.paid headers=MT-Reason:fault");

    for (queue, target) in [("work_error", "other.dlq"), ("other.dlq", "graves")] {
        run(&agent, json!({"action": "move", "queue": queue, "target": target}));
    }
    let purge = run(&agent, json!({"action": "purge", "queue": "graves"}));
    let archive = purge["archive"].as_str().unwrap();
    agent.command(&["messages", "send", "graves", "--file", archive, "--confirm", "graves"]);
    assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 2/0/0 of 2");
    assert_eq!(keys_in(&mut workload, "work"), json!(["order.made", "order.paid"]));
}
