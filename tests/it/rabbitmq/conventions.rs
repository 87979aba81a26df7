//! Calls whose frameworks mark operations and errors. The real frameworks run in `frameworks`.

use reqwest::Method;
use serde_json::{Value, json};

use super::TAP;
use crate::support::agent::{distinct, route};
use crate::support::rabbitmq::{QUICK_STATISTICS, Rabbit, Vhost};
use crate::support::stomp::Stomp;
use crate::support::{assert_says, until};

#[track_caller]
fn publish(vhost: &Vhost, exchange: &str, key: &str, properties: Value, body: impl ToString) {
    let path = format!("exchanges/{}/{exchange}/publish", vhost.path);
    let message = json!({"routing_key": key, "properties": properties, "payload": body.to_string(), "payload_encoding": "string"});
    vhost.rabbit.call(1, Method::POST, &path, message);
}

/// A virtual host whose queues `work` and `back` are consumed, and never answer.
fn with_consumers(name: &str) -> (Vhost<'static>, crate::support::workload::Workload) {
    let vhost = Rabbit::shared().vhost(name);
    let mut workload = vhost.workload();
    workload.run(
        "declare queue=work
        declare queue=back
        responder name=work queue=work mode=ignore
        responder name=back queue=back mode=ignore",
    );
    (vhost, workload)
}

#[test]
fn errors_and_operations_show_everywhere_and_one_way_tasks_nowhere() {
    let (vhost, _workload) = with_consumers("tasks");
    let agent = vhost.agent(TAP);
    let failure = json!({"result": {"exc_type": "NoStock", "exc_message": ["card 4111"]}, "status": "FAILURE"});
    let replies = [
        ("shop.mail", None),
        ("shop.pay", Some(failure)),
        ("shop.<b>", Some(json!({"status": "SUCCESS"}))),
    ];
    for (n, (task, reply)) in replies.iter().cycle().take(9).enumerate() {
        let id = n.to_string();
        let headers =
            json!({"task": task, "id": id, "origin": "gen1@web", "ignore_result": reply.is_none()});
        publish(
            &vhost,
            "amq.default",
            "work",
            json!({"correlation_id": id, "reply_to": "back", "headers": headers}),
            "[]",
        );
        for body in reply.iter().flat_map(|last| [json!({"status": "STARTED"}), last.clone()]) {
            publish(&vhost, "amq.default", "back", json!({"correlation_id": id}), body);
        }
    }

    let flows = agent.wait_for_flows("*", &[("COMPLETED", 3), ("ERROR_REPLY", 3)]);
    let shown = ["convention", "operation", "error_type", "requester"]
        .map(|column| distinct(&flows, column));
    assert_eq!(shown, ["celery", "shop.<b> shop.pay", "NULL NoStock", "web"]);
    let stats = until(|| agent.stats("work"), |stats| stats["coverage"]["total"] == 6);
    assert_eq!(stats["coverage"]["ratio"], 1.0);
    let pay = &stats["operations"][1];
    assert_eq!(
        (&pay["counts"], &pay["latency"]["samples"]),
        (&json!({"ERROR_REPLY": 3}), &json!(3))
    );

    assert_says(agent.command(&["stats", "--by", "operation"]), &["OPERATION", "shop.pay"]);
    assert_eq!(agent.command(&["flows", "--operation", "shop.pay"]).matches("NoStock").count(), 3);
    assert_says(
        agent.command(&["why", "work"]),
        &["3 ERROR_REPLY", "shop.pay (3 of 3)", "NoStock (3)", "deadline = "],
    );
    assert_says(
        agent.metrics(),
        &[
            r#"brokerscope_flows_total{broker="main",route="work",state="ERROR_REPLY"} 3"#,
            r#"brokerscope_error_replies_total{broker="main",route="work",error_type="NoStock"} 3"#,
            r#"brokerscope_operation_latency_seconds_count{broker="main",route="work",operation="shop.pay"} 3"#,
        ],
    );
    let page = agent.request("/route?broker=main&route=work").send().unwrap().text().unwrap();
    assert_says(&page, &["Operations", "shop.&lt;b&gt;", "NoStock"]);
    for file in ["brokerscope.db", "brokerscope.db-wal"] {
        let bytes = std::fs::read(agent.file(file)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("card 4111"));
    }
}

#[test]
fn a_users_convention_applies_beside_discovered_routes() {
    let (vhost, _workload) = with_consumers("own-convention");
    let settings = r#"discover = true
        [[broker.route]]
        request = "elsewhere"
        [[convention]]
        name = "acme"
        request = { when = "header:acme", id = "body:/ticket", reply_to = "body:/answerTo", operation = "body:/verb" }
        reply = { id = "body:/for", error = { field = "body:/ok", is = false }, error_type = "body:/code" }"#;
    let agent = vhost.agent(&format!("{TAP}{settings}"));
    for (ticket, is_ok) in [("t1", true), ("t2", false)] {
        let request = json!({"ticket": ticket, "answerTo": "back", "verb": "ship"});
        publish(&vhost, "amq.default", "work", json!({"headers": {"acme": 1}}), request);
        publish(
            &vhost,
            "amq.default",
            "back",
            json!({}),
            json!({"for": ticket, "ok": is_ok, "code": "E42"}),
        );
    }
    let flows = agent.wait_for_flows("work", &[("COMPLETED", 1), ("ERROR_REPLY", 1)]);
    let shown =
        ["correlation_id", "operation", "error_type"].map(|column| distinct(&flows, column));
    assert_eq!(shown, ["t1 t2", "ship", "E42 NULL"]);
}

#[test]
fn a_mass_transit_fault_is_found_on_its_own_exchange() {
    let (vhost, _workload) = with_consumers("envelopes");
    vhost.bind("Bank:Pay", "fanout", "", "work");
    vhost.bind("shop_bus", "fanout", "", "back");
    vhost.bind("shop_faults", "fanout", "", "back");
    let agent = vhost.agent(TAP);
    let properties = json!({"content_type": "application/vnd.masstransit+json"});
    for (id, exchange, kind) in
        [("r1", "shop_bus", "Bank:Paid"), ("r2", "shop_faults", "MassTransit:Fault[[Bank:Pay]]")]
    {
        let request = json!({
            "requestId": id, "responseAddress": "rabbitmq://host/envelopes/shop_bus?temporary=true",
            "faultAddress": "rabbitmq://host/envelopes/shop_faults", "messageType": ["urn:message:Bank:Pay"],
        });
        publish(&vhost, "Bank:Pay", "", properties.clone(), request);
        let reply = json!({"requestId": id, "messageType": [format!("urn:message:{kind}")], "host": {"assembly": "Bank"}});
        publish(&vhost, exchange, "", properties.clone(), reply);
    }
    let flows = agent.wait_for_flows("*", &[("COMPLETED", 1), ("ERROR_REPLY", 1)]);
    assert_eq!(
        [distinct(&flows, "operation"), distinct(&flows, "responder")],
        ["Bank:Pay", "Bank"]
    );
}

#[test]
fn each_form_of_a_stomp_reply_to_is_followed() {
    let rabbit = Rabbit::start(
        "stomp",
        &format!("--plugins management,event_exchange,stomp {QUICK_STATISTICS}"),
    );
    let vhost = rabbit.vhost("stomp");
    vhost.queue("existing", json!({}));
    let connect = |destination: Option<&str>| {
        let mut client = Stomp::connect_to(rabbit.stomp_port(1), "stomp", "guest");
        destination.into_iter().for_each(|destination| client.subscribe(destination));
        client
    };
    let mut responder = connect(Some("/queue/work"));
    let forms = ["/temp-queue/mine", "/queue/answers", "/amq/queue/existing", "/topic/answers"];
    let mut callers = forms.map(|form| connect(Some(form).filter(|it| !it.starts_with("/temp"))));
    let agent = vhost.agent(&(TAP.to_owned() + &route("work", "5s")));
    for (form, caller) in forms.iter().zip(&mut callers) {
        for id in ["answered", "dropped"] {
            caller.send("/queue/work", &format!("reply-to:{form}\ncorrelation-id:{id}"));
            let request = responder.receive();
            if id == "answered" {
                responder.send(&request["reply-to"], "correlation-id:answered");
                caller.receive();
            }
        }
    }
    let flows = agent.wait_for_flows("work", &[("COMPLETED", 4), ("TIMED_OUT", 4)]);
    assert!(
        flows
            .iter()
            .all(|flow| (flow["state"] == "COMPLETED") == (flow["correlation_id"] == "answered"))
    );
}
