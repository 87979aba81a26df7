use serde_json::{Value, json};

use super::{as_admin, outcome, upto};
use crate::support::agent::{Agent, config, distinct, route};
use crate::support::artemis::{Artemis, CONSOLE_READY};
use crate::support::workload::{Workload, encoded};
use crate::support::{free_port, until};

crate::on_each_version!(
    a_large_body_and_every_type_survive_browsing_sending_and_the_archive,
    messages_of_each_protocol_are_moved_expired_and_deleted_by_id_and_filter,
);

const ODD: &str = "it's \"a\"/b очередь";

fn path(queue: &str) -> String {
    format!("brokers/main/queues/{}/messages", encoded(queue))
}

fn a_large_body_and_every_type_survive_browsing_sending_and_the_archive(broker: &Artemis) {
    let (agent, mut workload) = (as_admin(broker, &route("nothing", "1s")), Workload::on(broker));
    workload.run(&format!(
        "fill queue=typed size=524288 typed=true\nqueue name={} create=true",
        encoded(ODD)
    ));
    let listed = agent.get(&path("typed"));
    let summary = &listed["messages"][0];
    assert_eq!(
        (&listed["transport"], &summary["bodyTruncated"], &summary["body"]),
        (&json!("CORE"), &json!(true), &Value::Null)
    );
    let mut whole = agent.get(&format!("{}/{}", path("typed"), summary["id"].as_str().unwrap()));
    assert_eq!(
        (&whole["bodyEncoding"], &whole["bodyTruncated"], &whole["contentType"]),
        (&json!("BASE64"), &json!(false), &json!("application/octet-stream"))
    );
    assert!(
        whole["headers"]
            .as_array()
            .unwrap()
            .contains(&json!({"name": "aLong", "type": "LONG", "value": i64::MAX}))
    );

    let beyond_jms = [
        json!({"name": "aChar", "type": "CHAR", "value": "é"}),
        json!({"name": "someBytes", "type": "BYTES", "value": "AP8="}),
    ];
    whole["headers"].as_array_mut().unwrap().extend(beyond_jms.clone());
    assert_eq!(agent.post(&path(ODD), whole).1["transport"], "CORE");
    let mut expected = workload.inspect("typed").remove(0);
    expected["properties"]["aChar"] = "Character é".into();
    expected["properties"]["someBytes"] = "byte[] 2 bytes, CRC 1826356594".into();
    let without_size = |mut message: Value| {
        message["properties"].as_object_mut().unwrap().remove("_AMQ_LARGE_SIZE");
        message
    };
    let expected = without_size(expected);
    assert_eq!(without_size(workload.inspect(ODD).remove(0)), expected);
    assert!(beyond_jms.iter().all(|header| {
        agent.get(&path(ODD))["messages"][0]["headers"].as_array().unwrap().contains(header)
    }));

    agent.command(&[
        "messages",
        "send",
        ODD,
        "--body",
        "\u{1b}[2J{}",
        "-H",
        "n:int=7",
        "--content-type",
        "application/json",
    ]);
    let printed = agent.command(&["messages", "browse", ODD, "--filter", "n = 7"]);
    assert!(printed.contains("\\u{1b}[2J{}") && printed.contains("over CORE"), "{printed}");
    let before = workload.inspect(ODD);
    let job: Value = serde_json::from_str(&agent.command(&[
        "messages",
        "purge",
        ODD,
        "--confirm",
        ODD,
        "--json",
    ]))
    .unwrap();
    assert_eq!(
        (outcome(&job), workload.counter(ODD, "messageCount")),
        ("DONE 2/0/0 of 2".to_owned(), 0)
    );
    agent.command(&["messages", "send", ODD, "--file", job["archive"].as_str().unwrap()]);
    assert_eq!(workload.inspect(ODD), before);
    assert_eq!(
        distinct(&agent.sql("SELECT * FROM audit"), "action"),
        "JOB_DONE JOB_PLANNED JOB_PREVIEW JOB_START SEND_DONE SEND_START"
    );
}

fn messages_of_each_protocol_are_moved_expired_and_deleted_by_id_and_filter(broker: &Artemis) {
    let (agent, mut workload) = (as_admin(broker, &route("nothing", "1s")), Workload::on(broker));
    for protocol in broker.protocols() {
        let (queue, target) = (&format!("sorted.{protocol}"), &format!("sorted.{protocol}.target"));
        workload.run(&format!(
            "fill queue={queue} count=10 protocol={protocol}\nqueue name={target} create=true"
        ));
        let ids: Vec<Value> = agent.get(&path(queue))["messages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["id"].clone())
            .collect();
        for (job, wanted) in [
            (
                json!({"action": "move", "queue": queue, "target": target, "select": {"filter": "n < 4"}}),
                "DONE 4/0/0 of 4",
            ),
            (
                json!({"action": "delete", "queue": queue, "select": {"ids": [ids[0], ids[5]]}}),
                "DONE 1/0/0 of 1",
            ),
            (
                json!({"action": "expire", "queue": queue, "select": {"ids": [ids[6], ids[7]]}}),
                "DONE 2/0/0 of 2",
            ),
            (
                json!({"action": "delete", "queue": target, "select": {"limit": 1}}),
                "DONE 1/0/0 of 1",
            ),
            (
                json!({"action": "replay", "queue": target, "select": {"filter": "n = 3"}}),
                "DONE 1/0/0 of 1",
            ),
        ] {
            assert_eq!(outcome(&agent.run_job(&agent.preview(job.clone()))), wanted, "{job}");
        }
        assert_eq!(
            (workload.numbers(queue), workload.numbers(target)),
            (vec![3, 4, 8, 9], vec![1, 2])
        );
    }
    let groups = agent.get("brokers/main/dlq/ExpiryQueue/groups");
    let own = groups["groups"]
        .as_array()
        .unwrap()
        .iter()
        .find(|group| group["originQueue"] == "sorted.amqp")
        .unwrap();
    assert_eq!((&own["cause"], &own["count"]), (&json!("EXPIRED"), &json!(2)));
}

/// STOMP gives a message no id that a filter could name.
#[test]
fn messages_with_no_id_go_one_at_a_time() {
    let broker = Artemis::shared();
    let (agent, mut workload) = super::repairing(broker, "");
    let mut stomp = crate::support::stomp::Stomp::connect(broker);
    (0..3).for_each(|n| stomp.send("sorted.stomp", &format!("number:{n}")));
    workload.wait_for_queue("sorted.stomp", "messageCount", 3);
    let job = agent.preview(
        json!({"action": "delete", "queue": "sorted.stomp", "select": {"filter": "number <> '1'"}}),
    );
    assert_eq!(outcome(&agent.run_job(&job)), "DONE 2/0/0 of 2");
    assert_eq!(workload.inspect("sorted.stomp")[0]["properties"]["number"], "String 1");
}

#[test]
fn jolokia_serves_deep_pages_and_everything_while_core_is_out_of_reach() {
    let port = free_port();
    let broker = Artemis::start(&format!("--web-port {port}")).ready(CONSOLE_READY);
    let console = format!("management_urls = ['http://127.0.0.1:{port}/console/jolokia']\n");
    let mut workload = Workload::on(&broker);
    workload.set_dead_letter_queue("origin.#", ODD);
    workload.run("fill queue=origin.core count=600\nfill queue=origin.amqp from=600 count=5 protocol=amqp\nfill queue=long size=300 typed=true");
    ["origin.core", "origin.amqp"].into_iter().for_each(|queue| workload.bury(queue));

    let both = as_admin(&broker, &console);
    for (offset, transport) in [(199, "CORE"), (200, "JOLOKIA"), (203, "JOLOKIA")] {
        let page = both.get(&format!("{}?offset={offset}&limit=7", path(ODD)));
        let (messages, bodies) = (
            page["messages"].as_array().unwrap(),
            [offset, offset + 6].map(|n| json!(format!("letter {n}"))),
        );
        assert_eq!(
            (&page["transport"], [&messages[0]["body"], &messages[6]["body"]], messages.len()),
            (&json!(transport), bodies.each_ref(), 7),
            "{page}"
        );
    }
    drop(both);

    let no_core = format!("tcp://admin:admin@127.0.0.1:{}", free_port());
    let agent = Agent::with_config(&config(&[no_core], &console)).with_status("DEGRADED");
    until(|| agent.command(&["queues"]), |printed| printed.contains("605"));
    let cut = agent.get(&path("long"))["messages"][0].take();
    assert!(
        cut["transport"] == "JOLOKIA"
            && cut["bodyTruncated"] == true
            && cut["bodyNote"].to_string().contains("management-message-attribute-size-limit"),
        "{cut}"
    );
    assert_eq!(agent.get(&format!("{}/{}", path("long"), cut["id"].as_str().unwrap())), cut);
    assert!(
        agent.post(&path("long"), cut).1["detail"].to_string().contains("its body is truncated")
    );
    assert!(
        agent
            .refused(&["messages", "browse", "long", "--filter", "n ="])
            .contains("cannot parse the filter")
    );
    assert!(
        agent
            .command(&["messages", "send", "long", "--body", "by console", "-H", "a=b"])
            .contains("over JOLOKIA")
    );
    assert_eq!(workload.inspect("long")[1]["body"], "by console");

    assert!(agent.command(&["dlq", "list"]).contains(ODD));
    assert_eq!(
        outcome(&agent.run_job(&agent.preview(json!({"action": "replay", "queue": ODD})))),
        "DONE 605/0/0 of 605"
    );
    assert_eq!(
        [workload.numbers("origin.core"), workload.numbers("origin.amqp")].concat(),
        upto(605)
    );
    workload.run("fill queue=long protocol=amqp");
    let purge = agent.preview(json!({"action": "purge", "queue": "long"}));
    assert!(
        purge["archive"].is_null() && purge["warnings"].to_string().contains("CANNOT BE ARCHIVED"),
        "{purge}"
    );
    assert_eq!(outcome(&agent.run_job(&purge)), "DONE 3/0/0 of 3");
}
