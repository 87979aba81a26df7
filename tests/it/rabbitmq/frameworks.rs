//! Dead letters as each framework writes them, built from its headers or its envelope.

use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{groups, listed, publish, replay_all, take_all};
use crate::support::agent::{Agent, outcome, run_once};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::{assert_says, until};

const EASY_NET_Q_ERRORS: &str = "EasyNetQ_Default_Error_Queue";

fn queues(vhost: &Vhost, names: &[&str]) {
    names.iter().for_each(|name| vhost.queue(name, json!({})));
}

/// A queue's messages as their keys, properties and bodies, without the agent's own headers.
fn copies(vhost: &Vhost, queue: &str) -> Vec<Value> {
    let told = |mut message: Value| {
        let headers = message["properties"]["headers"].as_object_mut().unwrap();
        headers.retain(|name, _| !name.starts_with("x-brokerscope-replay"));
        json!([message["routing_key"], message["properties"], message["payload"]])
    };
    take_all(vhost, queue).into_iter().map(told).collect()
}

#[track_caller]
fn move_all(agent: &Agent, queue: &str, target: &str) {
    let job = agent.preview(json!({"action": "move", "queue": queue, "target": target}));
    assert_eq!(agent.run_job(&job)["state"], "DONE");
}

fn fail_in_easy_net_q(vhost: &Vhost, body: &str, properties: &Value) {
    let error = json!({
        "RoutingKey": "eu", "Exchange": "Shop.Ordered", "Queue": "billing", "Message": body,
        "Exception": "System.AggregateException: One or more\n ---> Shop.NoPrice: none\n   at Shop.Handle()",
        "DateTime": "2020-01-02T03:04:05.6789012Z", "BasicProperties": properties,
    });
    let kind = json!({"type": "EasyNetQ.SystemMessages.Error, EasyNetQ"});
    publish(vhost, "", EASY_NET_Q_ERRORS, kind, &error.to_string());
}

#[test]
fn easy_net_q_errors_are_replayed_unwrapped_to_the_one_queue_that_failed() {
    let vhost = Rabbit::shared().vhost("easynetq");
    queues(&vhost, &[EASY_NET_Q_ERRORS, "billing", "reporting", "attic"]);
    ["billing", "reporting"].iter().for_each(|it| vhost.bind("Shop.Ordered", "topic", "#", it));
    let properties = json!({
        "Type": "Shop.Ordered, Shop", "CorrelationId": "c-1", "DeliveryMode": 2,
        "Headers": {"tenant": {"Type": 14, "Value": "bm9ydGg="}},
    });
    for body in [r#"{"Order":1}"#, "\u{8}\u{fffd}"] {
        fail_in_easy_net_q(&vhost, body, &properties);
    }
    let agent = vhost.agent("");
    assert_eq!(listed(&agent), [EASY_NET_Q_ERRORS]);
    assert_eq!(groups(&agent, EASY_NET_Q_ERRORS), ["billing Shop.NoPrice 2"]);

    move_all(&agent, EASY_NET_Q_ERRORS, "attic");
    let job = replay_all(&agent, "attic");
    assert_eq!(outcome(&job), "DONE 1/1/0 of 2");
    assert_says(&job, &["binary body"]);
    let original = json!({"type": "Shop.Ordered, Shop", "correlation_id": "c-1", "delivery_mode": 2, "headers": {"tenant": "north"}});
    assert_eq!(copies(&vhost, "billing"), [json!(["eu", original, r#"{"Order":1}"#])]);
    assert_eq!(["reporting", "attic"].map(|queue| take_all(&vhost, queue).len()), [0, 1]);
}

/// Replays 25 messages from `holder` to `billing`, whose stand-in for a consumer gives each to
/// `fail`.
fn assert_the_trial_stops(vhost: &Vhost, holder: &str, fail: impl Fn(&str, &Value) + Sync) {
    vhost.queue("billing", json!({}));
    vhost.queue(holder, json!({}));
    (0..25).for_each(|number| fail(&format!(r#"{{"n":{number}}}"#), &json!({})));
    // The job waits for a trial only if its target has a consumer. This one holds one message.
    let mut workload = vhost.workload();
    workload.run("responder name=r queue=billing mode=hang prefetch=1");
    let agent = vhost.agent("");
    let job = agent.preview(json!({"action": "replay", "queue": holder}));
    let has_ended = AtomicBool::new(false);
    let job = std::thread::scope(|scope| {
        scope.spawn(|| {
            workload.wait_for_queue("billing", "ready", 19);
            for copy in take_all(vhost, "billing") {
                fail(copy["payload"].as_str().unwrap(), &copy["properties"]["headers"]);
            }
            workload.run("stop name=r");
            let drain = || (take_all(vhost, "billing"), has_ended.load(Ordering::Relaxed));
            until(drain, |(_, has_ended)| *has_ended);
        });
        let job = agent.run_job(&job);
        has_ended.store(true, Ordering::Relaxed);
        job
    });
    assert_eq!((outcome(&job), &job["diedAgain"]), ("FAILED 20/0/0 of 25".into(), &json!(19)));
}

#[test]
fn a_trial_knows_its_copies_inside_new_envelopes() {
    let vhost = Rabbit::shared().vhost("easynetq-trial");
    assert_the_trial_stops(&vhost, EASY_NET_Q_ERRORS, |body, headers| {
        fail_in_easy_net_q(&vhost, body, &json!({"Headers": headers}));
    });
}

#[test]
fn a_trial_counts_new_envelopes_that_keep_no_headers() {
    let vhost = Rabbit::shared().vhost("sneakers-trial");
    assert_the_trial_stops(&vhost, "billing-error", |body, _| {
        let payload = BASE64_STANDARD.encode(body);
        let error = json!({"error": "reject", "num_attempts": 6, "payload": payload});
        publish(&vhost, "", "billing-error", json!({}), &error.to_string());
    });
}

#[test]
fn a_retry_loops_parking_queue_is_listed_and_replayed_with_each_form_of_sneakers() {
    let vhost = Rabbit::shared().vhost("parking");
    vhost.queue("thumbs", json!({"x-dead-letter-exchange": "retry"}));
    vhost.queue("thumbs-retry", json!({"x-dead-letter-exchange": "requeue", "x-message-ttl": 300}));
    vhost.queue("thumbs-error", json!({}));
    for (exchange, queue) in
        [("requeue", "thumbs"), ("retry", "thumbs-retry"), ("error", "thumbs-error")]
    {
        vhost.bind(exchange, "topic", "#", queue);
    }
    let deaths = json!([
        {"queue": "thumbs-retry", "reason": "expired", "count": 2},
        {"queue": "thumbs", "reason": "rejected", "count": 2, "routing-keys": ["picture.added"]},
    ]);
    let kept =
        json!({"headers": {"x-death": deaths, "size": 7}, "message_id": "m", "delivery_mode": 2});
    let info =
        json!({"error": "full", "error_class": "IOError", "num_attempts": 3, "properties": kept});
    let old = r#"{"error":"reject","num_attempts":3,"payload":"Mw==\n"}"#;
    publish(&vhost, "error", "picture.added", kept, "1");
    publish(
        &vhost,
        "error",
        "picture.added",
        json!({"headers": {"retry_info": info.to_string()}}),
        "2",
    );
    publish(&vhost, "error", "picture.added", json!({}), old);

    let agent = vhost.agent("");
    assert_eq!(listed(&agent), ["thumbs-error", "thumbs-retry"]);
    let expected = ["thumbs IOError 1", "thumbs reject 1", "thumbs rejected 1"];
    assert_eq!(groups(&agent, "thumbs-error"), expected);
    assert_eq!(outcome(&replay_all(&agent, "thumbs-error")), "DONE 3/0/0 of 3");
    let fresh = json!({"headers": {"size": 7}, "message_id": "m", "delivery_mode": 2});
    let bare = json!({"headers": {}, "delivery_mode": 2});
    let expected = [(&fresh, "1"), (&fresh, "2"), (&bare, "3")];
    assert_eq!(
        copies(&vhost, "thumbs"),
        expected.map(|(it, body)| json!(["picture.added", it, body]))
    );
}

#[test]
fn spring_letters_with_no_stack_trace_go_back_only_to_the_group_that_failed() {
    let vhost = Rabbit::shared().vhost("spring");
    queues(
        &vhost,
        &["shop.billing", "shop.billing.dlq", "shop.gone.dlq", "mail", "mail.dlq", "attic"],
    );
    vhost.bind("shop", "topic", "#", "shop.billing");
    let spring = |text: Value| json!({"headers": {"x-original-exchange": "shop", "x-original-routingKey": "made", "x-exception-message": text, "retry-count": 3}});
    for group in ["shop.billing", "shop.gone"] {
        vhost.bind("DLX", "direct", group, &format!("{group}.dlq"));
        publish(&vhost, "DLX", group, spring(json!("no price")), group);
    }
    let agent = vhost.agent("");
    let job = replay_all(&agent, "shop.gone.dlq");
    assert_eq!(outcome(&job), "FAILED 0/1/0 of 1");
    assert_says(&job, &["shop.gone does not exist"]);

    vhost.bind("shop", "topic", "#", "mail");
    publish(&vhost, "", "mail.dlq", spring(json!("")), "mail");
    assert_eq!(groups(&agent, "shop.billing.dlq"), ["shop.billing no price 1"]);
    assert_eq!(groups(&agent, "mail.dlq"), ["mail failed 1"]);
    ["shop.billing.dlq", "mail.dlq"].iter().for_each(|queue| move_all(&agent, queue, "attic"));
    assert_eq!(outcome(&replay_all(&agent, "attic")), "DONE 2/0/0 of 2");
    for queue in ["shop.billing", "mail"] {
        assert_eq!(copies(&vhost, queue), [json!(["made", {"headers": {}}, queue])]);
    }
}

#[test]
fn a_rebus_error_starts_afresh_in_its_source_queue() {
    let vhost = Rabbit::shared().vhost("rebus");
    queues(&vhost, &["error", "sales"]);
    let headers = json!({
        "rbs2-msg-id": "7", "rbs2-source-queue": "sales", "rbs2-delivery-count": "6",
        "rbs2-error-details": "1/2/2020 3:04:05 PM +00:00: Shop.NoStock: none\n   at Shop.Handle()",
    });
    publish(&vhost, "", "error", json!({"headers": headers}), "order");
    let agent = vhost.agent("");
    assert_eq!(groups(&agent, "error"), ["sales Shop.NoStock 1"]);
    assert_eq!(outcome(&replay_all(&agent, "error")), "DONE 1/0/0 of 1");
    assert_eq!(
        copies(&vhost, "sales"),
        [json!(["sales", {"headers": {"rbs2-msg-id": "7"}}, "order"])]
    );
}

#[test]
fn a_declared_convention_lists_groups_and_replays() {
    let vhost = Rabbit::shared().vhost("declared");
    queues(&vhost, &["orders", "acme.failed"]);
    let headers = json!({
        "acme-queue": "orders", "acme-key": "order.made", "acme-error": "NoStock",
        "acme-failed-at": "2020-01-02T03:04:05Z", "acme-try-count": 3, "tenant": "north",
    });
    publish(&vhost, "", "acme.failed", json!({"headers": headers}), "order");
    let convention = "[[convention]]\nname = 'acme'\n[convention.dead_letter]\nqueues = ['*.failed']
        queue_header = 'acme-queue'\nrouting_key_header = 'acme-key'\nerror_type_header = 'acme-error'
        time_header = 'acme-failed-at'\ndrop_headers = ['acme-try-*']";
    let (_, printed) = run_once("doctor", &vhost.config("guest", convention));
    assert_says(printed, &["acme reads dead letters, and lists *.failed"]);
    let agent = vhost.agent(convention);
    assert_eq!(listed(&agent), ["acme.failed"]);
    assert_eq!(groups(&agent, "acme.failed"), ["orders NoStock 1"]);
    assert_says(agent.get("brokers/main/dlq/acme.failed/groups"), &["2020-01-02T03:04:05"]);
    assert_eq!(outcome(&replay_all(&agent, "acme.failed")), "DONE 1/0/0 of 1");
    assert_eq!(
        copies(&vhost, "orders"),
        [json!(["order.made", {"headers": {"tenant": "north"}}, "order"])]
    );
}
