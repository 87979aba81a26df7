//! Finding, grouping and reading dead letters, none of which may cost one.

use serde_json::{Value, json};

use super::{bury, drain, headers, mortal};
use crate::support::agent::outcome;
use crate::support::rabbitmq::Rabbit;
use crate::support::workload::upto;
use crate::support::{assert_says, until};

#[test]
fn dead_letters_are_found_and_grouped_by_the_broker_and_by_each_framework() {
    let vhost = Rabbit::shared().vhost("groups");
    let plain = [
        "graves",
        "by-policy",
        "parked",
        "declared",
        "billing",
        "billing_error",
        "error",
        "events.audit",
        "events.audit.dlq",
        "sales",
    ];
    plain.iter().for_each(|queue| vhost.queue(queue, json!({})));
    mortal(&vhost, "short", json!({"x-max-length": 1}));
    mortal(&vhost, "wait", json!({"x-message-ttl": 1}));
    vhost.queue("work", json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "wait"}));
    vhost.bind("lost", "fanout", "", "parked");
    vhost.bind("shop", "topic", "sale.*", "sales");
    vhost.bind("shop", "topic", "bill.#", "billing");
    vhost.put(
        "policies",
        "p",
        json!({"pattern": "^by-policy$", "definition": {"dead-letter-exchange": "lost"}}),
    );
    let (agent, mut workload) =
        (vhost.agent("[[broker.dlq]]\nqueue = 'declared'"), vhost.workload());
    bury(&mut workload, "work", 4, "");
    workload.run("fill queue=short count=3\nfill queue=wait");
    workload.wait_for_queue("graves", "ready", 7);
    let trace = "org.springframework.amqp.rabbit.support.ListenerExecutionFailedException: x\nCaused by: shop.NoStock: none";
    for (queue, pairs) in [
        (
            "declared",
            &[
                ("x-exception-stacktrace", trace),
                ("x-original-exchange", "shop"),
                ("x-original-routingKey", "sale.eu"),
            ][..],
        ),
        (
            "billing_error",
            &[("MT-Reason", "fault"), ("MT-Fault-ExceptionType", "System.TimeoutException")],
        ),
        (
            "error",
            &[
                ("NServiceBus.FailedQ", "sales"),
                ("NServiceBus.ExceptionInfo.ExceptionType", "Oops"),
            ],
        ),
        (
            "events.audit.dlq",
            &[
                ("x-dlq-error-type", "KeyError"),
                ("x-dlq-reason", "'id'"),
                ("x-retry-count", "3"),
                ("retry-count", "3"),
            ],
        ),
    ] {
        workload.run(&format!("fill queue={queue} {}", headers(pairs)));
    }

    let listed = || {
        json!(
            agent.get("brokers/main/dlq")["queues"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| json!([it["name"], it["count"]]))
                .collect::<Value>()
        )
    };
    let expected = json!([
        ["billing_error", 1],
        ["declared", 1],
        ["error", 1],
        ["events.audit.dlq", 1],
        ["graves", 7],
        ["parked", 0],
        ["wait", 0]
    ]);
    until(listed, |listed| *listed == expected);
    let groups = |queue: &str| -> Value {
        let answer = agent.get(&format!("brokers/main/dlq/{queue}/groups"));
        assert_eq!(answer["exact"], true, "{answer}");
        answer["groups"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["originQueue"], it["cause"], it["count"]]))
            .collect()
    };
    assert_eq!(
        groups("graves"),
        json!([["work", "rejected", 4], ["short", "maxlen", 2], ["wait", "expired", 1]])
    );
    for (queue, origin, cause, kept) in [
        ("declared", "sales", "shop.NoStock", ""),
        ("billing_error", "billing", "System.TimeoutException", ""),
        ("error", "sales", "Oops", ""),
        ("events.audit.dlq", "events.audit", "KeyError", "x-retry-count=\"Integer 0\""),
    ] {
        assert_eq!(groups(queue), json!([[origin, cause, 1]]));
        assert_eq!(
            outcome(&agent.run_job(&agent.preview(json!({"action": "replay", "queue": queue})))),
            "DONE 1/0/0 of 1"
        );
        let arrived =
            workload.run(&format!("drain queue={origin}"))["messages"][0]["headers"].take();
        let others = arrived
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| *name != "n" && !name.starts_with("x-brokerscope-"));
        assert_eq!(others.map(|(name, value)| format!("{name}={value}")).collect::<String>(), kept);
    }
}

#[test]
fn reading_keeps_order_and_queues_and_a_purge_can_be_sent_back_from_its_archive() {
    let vhost = Rabbit::shared().vhost("reading");
    vhost.put("queues", "fleeting", json!({"durable": true, "auto_delete": true}));
    ["plain", "copy", "other"].iter().for_each(|queue| vhost.queue(queue, json!({})));
    let (agent, mut workload) = (vhost.agent(""), vhost.workload());
    for queue in ["plain", "fleeting"] {
        workload.run(&format!("fill queue={queue} count=150"));
        let page = agent.get(&format!("brokers/main/queues/{queue}/messages?offset=100&limit=20"));
        assert_eq!(
            json!([page["transport"], page["messages"][0]["body"], page["nextOffset"]]),
            json!(["AMQP", "message 100", 120])
        );
        assert_says(&page["warnings"], &["marked as redelivered"]);
        let found = agent.command(&[
            "messages",
            "browse",
            queue,
            "--filter",
            "n = 149 AND message_id = 'm-149'",
        ]);
        assert!(found.contains("message 149") && !found.contains("message 148"), "{found}");
        assert_eq!(drain(&mut workload, queue), upto(150));
    }
    assert_says(
        agent.refused(&["messages", "browse", "plain", "--filter", "n > 2"]),
        &["region = 'eu'"],
    );

    workload.run("fill queue=plain typed=true size=100000\nfill queue=copy typed=true size=100000");
    assert_eq!(
        agent.get("brokers/main/queues/plain/messages")["messages"][0]["bodyTruncated"],
        true
    );
    let job = agent.run_job(&agent.preview(json!({"action": "purge", "queue": "plain"})));
    assert_eq!(
        (outcome(&job), workload.counter("plain", "ready")),
        ("DONE 1/0/0 of 1".to_owned(), 0)
    );
    let mut archived: Value =
        serde_json::from_str(&std::fs::read_to_string(job["archive"].as_str().unwrap()).unwrap())
            .unwrap();
    archived["headers"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "CC", "type": "ARRAY", "value": [{"value": "other"}]}));
    assert_eq!(agent.post("brokers/main/queues/copy/messages", archived).0, 200);
    let both = workload.run("drain queue=copy")["messages"].take();
    assert_eq!((&both[0], workload.counter("other", "ready")), (&both[1], 0));
}
