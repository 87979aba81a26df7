//! Names, ids and keys that are not UTF-8, and headers that are nested very deeply.

use serde_json::{Value, json};

use super::raw_client::{RawClient, long, short};
use super::{TAP, groups, on_each_rabbitmq, replay};
use crate::support::agent::{outcome, route};
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::{assert_says, until};

on_each_rabbitmq!(a_replay_and_a_restore_keep_every_byte);

const KEY: &[u8] = b"order.caf\xe9";
const BINARY_ID: &[u8] = b"\xff\0\x1a41\x80";

/// A header whose name is Latin-1, and whose value is a table with another such name.
fn odd_header() -> Vec<u8> {
    [short(b"r\xe9gion"), b"F".to_vec(), long(&[short(b"\xfe"), b"V".to_vec()].concat())].concat()
}

fn deep_header() -> Vec<u8> {
    let nested = (0..80).fold(b"V".to_vec(), |inner, _| [b"A", &long(&inner)[..]].concat());
    [short(b"deep"), nested].concat()
}

/// Headers, a correlation id, a reply address, a message id and a type. The last four are `ids`.
fn properties(headers: &[u8], ids: [&[u8]; 4]) -> Vec<u8> {
    [vec![0x26, 0xa0], long(headers), ids.map(short).concat()].concat()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

fn shop(vhost: &Vhost) -> RawClient {
    vhost.queue("graves", json!({}));
    vhost.queue(
        "work",
        json!({"x-dead-letter-exchange": "dlx", "x-dead-letter-routing-key": "dead"}),
    );
    vhost.bind("dlx", "direct", "dead", "graves");
    vhost.bind("shop", "topic", "order.*", "work");
    RawClient::connect(vhost)
}

fn a_replay_and_a_restore_keep_every_byte(rabbit: &Rabbit) {
    let vhost = rabbit.vhost("odd-bytes");
    let mut client = shop(&vhost);
    let plain: [&[u8]; 4] = [b"c", b"back", b"m", b"t"];
    let whole = [
        (odd_header(), plain),
        (Vec::new(), [BINARY_ID, b"back", b"m", b"t"]),
        (Vec::new(), [b"nul\0", b"back", BINARY_ID, b"\xc3"]),
    ];
    let too_odd = [(Vec::new(), [&[0xff; 200][..], b"back", b"m", b"t"]), (deep_header(), plain)];
    for (headers, ids) in too_odd.iter().chain(&whole) {
        client.publish("shop", KEY, &properties(headers, *ids));
        client.reject("work");
    }
    let assert_arrived_whole = |client: &mut RawClient| {
        for (headers, ids) in &whole {
            let copy = client.take("work").unwrap();
            assert_eq!(copy.key, KEY);
            assert!(copy.properties.ends_with(&ids.map(short).concat()), "{:?}", copy.properties);
            assert!(headers.is_empty() || contains(&copy.properties, headers));
        }
        assert!(client.take("work").is_none());
    };

    let agent = vhost.agent("");
    until(|| groups(&agent, "graves"), |groups| groups == &["work rejected 5"]);
    let job = replay(&agent, json!({}));
    assert_eq!(outcome(&job), "DONE 3/2/0 of 5", "{job}");
    assert_says(&job, &["not UTF-8", "shovel"]);
    assert_arrived_whole(&mut client);

    let purge = agent.run_job(&agent.preview(json!({"action": "purge", "queue": "graves"})));
    assert_eq!(outcome(&purge), "FAILED 0/2/0 of 2");
    assert!(contains(&client.take("graves").unwrap().properties, &[0xff; 200]));
    assert!(contains(&client.take("graves").unwrap().properties, &deep_header()));

    let archive = agent.file(job["archive"].as_str().unwrap());
    agent.command(&["messages", "send", "graves", "--file", archive.to_str().unwrap()]);
    assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 3/0/0 of 3");
    assert_arrived_whole(&mut client);

    // The broker would log a crash, with this address in it, if a preview read it over AMQP 1.0.
    client.publish("shop", KEY, &properties(&[], [b"c", b"b\xe4ck", b"m", b"t"]));
    client.reject("work");
    until(|| groups(&agent, "graves"), |groups| groups == &["work rejected 1"]);
    assert_eq!(outcome(&replay(&agent, json!({}))), "DONE 1/0/0 of 1");
    assert!(contains(&client.take("work").unwrap().properties, &short(b"b\xe4ck")));
    let log = std::fs::read(rabbit.nodes.folder.join("node1/log/rabbit1@localhost.log")).unwrap();
    assert!(!contains(&log, b"98,228,99,107"));
}

#[test]
fn a_tap_goes_on_and_links_a_dead_letter_by_its_binary_id() {
    let vhost = Rabbit::shared().vhost("odd-tap");
    let mut client = shop(&vhost);
    vhost.queue("back", json!({}));
    let agent = vhost.agent(&(TAP.to_owned() + &route("work", "10m")));
    let own_queues = || {
        let all = vhost.rabbit.get(&format!("queues/{}?columns=name", vhost.path));
        Vec::from_iter(all.as_array().unwrap().iter().map(Value::to_string))
    };
    let before = until(own_queues, |names| names.iter().any(|it| it.contains("brokerscope.tap.")));

    for (headers, id) in [(odd_header(), &b"1"[..]), (deep_header(), b"2"), (Vec::new(), BINARY_ID)]
    {
        client.publish("shop", KEY, &properties(&headers, [id, b"back", id, b"\xff"]));
        client.take("work").unwrap();
        client.publish("", b"back", &[vec![0x24, 0], long(&headers), short(id)].concat());
        client.take("back").unwrap();
    }
    client.publish("shop", KEY, &properties(&odd_header(), [b"\xfe\0", b"back", b"m", b"t"]));
    client.reject("work");
    until(|| agent.flows("work"), |flows| flows.len() == 4);
    let browse = || agent.get("brokers/main/queues/graves/messages")["messages"][0].take();
    let dead_letter = until(browse, |message| !message.is_null());
    let flows = agent.wait_for_flows("work", &[("COMPLETED", 3), ("DEAD_LETTERED", 1)]);
    assert_says(json!(flows), &[dead_letter["flowId"].as_str().unwrap()]);
    assert_eq!(own_queues(), before, "the tap has connected again");
}
