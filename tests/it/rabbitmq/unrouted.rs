//! What an alternate exchange collects.

use serde_json::{Value, json};

use super::{groups, listed, on_each_rabbitmq, publish, replay_all, take_all};
use crate::support::agent::outcome;
use crate::support::assert_says;
use crate::support::rabbitmq::{Rabbit, Vhost};

on_each_rabbitmq!(unrouted_messages_go_to_every_queue_that_their_key_now_reaches);

/// The exchange `shop` has no bindings, and its alternate exchange leads to `rest`.
fn shop(vhost: &Vhost, rest: Value) {
    vhost.queue("rest", rest);
    vhost.bind("others", "fanout", "", "rest");
    vhost.put("exchanges", "shop", json!({"type": "topic"}));
    let definition = json!({"alternate-exchange": "others"});
    vhost.put("policies", "p", json!({"pattern": "^shop$", "definition": definition}));
    for (key, body) in [("order.made", "1"), ("stock.low", "2"), ("order.made", "3")] {
        publish(vhost, "shop", key, json!({}), body);
    }
}

fn subscribe(vhost: &Vhost, queues: &[&str]) {
    for queue in queues {
        vhost.queue(queue, json!({}));
        vhost.bind("shop", "topic", "order.*", queue);
    }
}

fn arrived(vhost: &Vhost, queue: &str) -> Value {
    take_all(vhost, queue).iter().map(|it| json!([it["routing_key"], it["payload"]])).collect()
}

fn orders() -> Value {
    json!([["order.made", "1"], ["order.made", "3"]])
}

fn unrouted_messages_go_to_every_queue_that_their_key_now_reaches(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("unrouted");
    shop(&vhost, json!({}));
    let own = json!({"type": "direct", "arguments": {"alternate-exchange": "defaults"}});
    vhost.put("exchanges", "jobs", own);
    vhost.queue("catch-all", json!({"x-dead-letter-exchange": "nowhere"}));
    vhost.queue("strays", json!({}));
    ["catch-all", "strays"].iter().for_each(|queue| vhost.bind("defaults", "fanout", "", queue));
    let agent = vhost.agent("");
    assert_eq!(listed(&agent), ["rest", "strays"]);
    assert_eq!(
        groups(&agent, "rest"),
        ["shop unroutable key order.made 2", "shop unroutable key stock.low 1"]
    );
    assert_eq!(outcome(&replay_all(&agent, "rest")), "FAILED 0/3/0 of 3");

    subscribe(&vhost, &["billing", "shipping"]);
    let job = replay_all(&agent, "rest");
    assert_eq!(outcome(&job), "DONE 2/1/0 of 3");
    assert_says(&job, &["shipping also gets 2 messages", "still routes the key", "stock.low"]);
    assert_eq!([arrived(&vhost, "billing"), arrived(&vhost, "shipping")], [orders(), orders()]);
    assert_eq!(arrived(&vhost, "rest"), json!([["stock.low", "2"]]));

    let archive = agent.file(job["archive"].as_str().unwrap());
    agent.command(&["messages", "send", "rest", "--file", archive.to_str().unwrap()]);
    assert_eq!(groups(&agent, "rest"), ["shop unroutable key order.made 2"]);
}

#[test]
fn no_queue_gets_a_copy_while_another_has_no_room_for_it() {
    let vhost = Rabbit::shared().vhost("unrouted-full");
    shop(&vhost, json!({}));
    subscribe(&vhost, &["billing"]);
    vhost.queue("shipping", json!({"x-max-length": 1, "x-overflow": "reject-publish"}));
    vhost.bind("shop", "topic", "order.*", "shipping");
    let agent = vhost.agent("");
    let job = replay_all(&agent, "rest");
    assert_eq!(outcome(&job), "INTERRUPTED 1/1/0 of 3");
    assert_eq!(arrived(&vhost, "shipping"), json!([orders()[0]]));
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 2/1/0 of 3");
    assert_eq!(arrived(&vhost, "shipping"), json!([orders()[1]]));
    assert_eq!(arrived(&vhost, "billing"), orders());
}

#[test]
fn a_message_in_the_holding_queue_still_knows_its_exchange() {
    let vhost = Rabbit::shared().vhost("unrouted-quorum");
    shop(&vhost, json!({"x-queue-type": "quorum"}));
    subscribe(&vhost, &["billing", "shipping"]);
    let agent = vhost.agent("");
    assert_eq!(outcome(&replay_all(&agent, "rest")), "DONE 2/1/0 of 3");
    assert_eq!([arrived(&vhost, "billing"), arrived(&vhost, "shipping")], [orders(), orders()]);

    let holding = "brokerscope.holding.rest";
    assert_eq!(outcome(&replay_all(&agent, holding)), "FAILED 0/1/0 of 1");
    vhost.bind("shop", "topic", "stock.*", "shipping");
    assert_eq!(outcome(&replay_all(&agent, holding)), "DONE 1/0/0 of 1");
    let copy = &take_all(&vhost, "shipping")[0];
    assert_eq!(copy["routing_key"], "stock.low");
    assert!(!copy.to_string().contains("unrouted-by"), "{copy}");
}
