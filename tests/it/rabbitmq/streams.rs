use serde_json::{Value, json};

use crate::support::rabbitmq::Rabbit;
use crate::support::{assert_says, until};

#[test]
fn a_stream_is_read_by_offset_and_written_so_that_its_own_client_agrees() {
    let vhost = Rabbit::shared().vhost("streams");
    let (agent, mut workload, port) =
        (vhost.agent(""), vhost.workload(), vhost.rabbit.stream_port(1));
    let page = |query: &str| agent.get(&format!("brokers/main/queues/log/messages?{query}"));
    workload.run("declare queue=log type=stream");
    assert_eq!(page("")["messages"], json!([]));
    workload.run(&format!(
        "stream-fill stream=log port={port} count=100
        stream-fill stream=log port={port} count=100 from=100 sub-entry-size=10
        stream-fill stream=log port={port} count=100 from=200 sub-entry-size=10 compression=gzip
        fill queue=log from=300"
    ));
    until(|| page("offset=300"), |page| page["messages"][0]["id"] == "300");
    let (mut offset, mut read) = (json!(0), Vec::<Value>::new());
    while !offset.is_null() {
        let mut page = page(&format!("offset={offset}&limit=67"));
        read.extend(page["messages"].as_array().unwrap().clone());
        offset = page["nextOffset"].take();
    }
    let described =
        read.iter().map(|it| json!([it["id"], it["messageId"], it["body"], it["transport"]]));
    let expected = (0..=300)
        .map(|n| json!([n.to_string(), format!("m-{n}"), format!("message {n}"), "STREAM"]));
    assert_eq!(Vec::from_iter(described), Vec::from_iter(expected));
    assert!(
        read[300]["headers"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "n", "type": "INT", "value": 300}))
    );
    assert_eq!(
        (page("offset=5000")["messages"].take(), agent.get("brokers/main/queues/log/messages/205")),
        (json!([]), read[205].clone())
    );

    let headers =
        json!([{"name": "n", "type": "INT", "value": 7}, {"name": "region", "value": "é"}]);
    let message = json!({"body": "ours", "messageId": "id", "contentType": "text/plain", "headers": headers, "properties": {"correlation_id": "c"}});
    assert_eq!(
        agent.post("brokers/main/queues/log/messages", json!({"messages": [message, read[7]]})).1["sent"],
        2
    );
    let last =
        workload.run(&format!("stream-read stream=log port={port} count=303"))["messages"].take();
    let properties = json!({"n": "Integer 7", "region": "String é"});
    assert_eq!(
        last[301],
        json!({"offset": 301, "body": "ours", "messageId": "id", "correlationId": "c", "contentType": "text/plain", "properties": properties})
    );
    assert_eq!(last[302]["properties"], last[7]["properties"]);
    assert_says(
        agent.post("jobs?dryRun=true", json!({"action": "purge", "queue": "log"})).1,
        &["is a stream"],
    );
}
