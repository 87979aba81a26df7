//! Which queues are listed as dead-letter queues, and so are offered for a purge.

use reqwest::Method;
use serde_json::json;

use super::listed;
use crate::support::rabbitmq::Rabbit;

#[test]
fn a_stopped_n_service_bus_endpoint_is_not_listed() {
    let vhost = Rabbit::shared().vhost("stopped-endpoint");
    let delivery =
        json!({"x-message-ttl": 1_000, "x-dead-letter-exchange": "nsb.v2.delay-delivery"});
    vhost.queue("nsb.v2.delay-level-00", delivery);
    vhost.queue("error", json!({}));
    for endpoint in ["Sales", "Parking", "Expiry"] {
        vhost.queue(endpoint, json!({}));
        vhost.bind("nsb.v2.delay-delivery", "topic", &format!("#.{endpoint}"), endpoint);
    }
    assert_eq!(listed(&vhost.agent("")), ["error"]);
}

#[test]
fn a_reply_queue_that_gets_its_callers_expired_requests_is_not_listed() {
    let vhost = Rabbit::shared().vhost("reply-queues");
    vhost.queue("multiply", json!({"x-dead-letter-exchange": "rpc.dlx"}));
    vhost.put("queues", "amq_passing", json!({"durable": true, "auto_delete": true}));
    vhost.queue("amq_lasting", json!({}));
    vhost.queue("graves", json!({}));
    vhost.bind("rpc.dlx", "headers", "", "graves");
    for (queue, arguments) in [
        ("amq_passing", json!({})),
        ("amq_lasting", json!({"From": "amq_lasting", "x-match": "any"})),
    ] {
        let path = format!("bindings/{}/e/rpc.dlx/q/{queue}", vhost.path);
        vhost.rabbit.call(1, Method::POST, &path, json!({"arguments": arguments}));
    }
    assert_eq!(listed(&vhost.agent("")), ["graves"]);
}
