//! What the wire shows of a call, and what it must never show.

use std::net::Ipv4Addr;

use serde_json::json;

use super::{Place, gaps, own_rabbit};
use crate::support::agent::route;
use crate::support::collector::Collector;
use crate::support::truth::{is_true, wait_for_truth};
use crate::support::tunnel::Tunnel;
use crate::support::workload::Workload;
use crate::support::{assert_says, free_port, until};

super::on_each_broker!(
    time_in_the_queue_is_told_from_time_in_the_responder,
    bodies_of_any_size_are_passed_over,
    a_password_reaches_no_log_file_span_or_answer,
);

fn time_in_the_queue_is_told_from_time_in_the_responder(mut place: Place) {
    let collector = Collector::start(free_port(), true);
    let agent =
        place.agent(&format!("{}[otlp]\nendpoint = {:?}", route("slow.*", "20s"), collector.url));
    let (prefetch, user) = if place.vhost.is_some() { (1, "guest") } else { (0, "admin") };
    for protocol in place.protocols {
        place.attach(
            &format!("slow.{protocol}"),
            protocol,
            &format!("delay=3000 prefetch={prefetch}"),
            "",
        );
        place.send(&format!("slow.{protocol}"), "count=2");
    }
    for protocol in place.protocols {
        let mut flows = agent.wait_for_flows(&format!("slow.{protocol}"), &[("COMPLETED", 2)]);
        flows.sort_by_key(|flow| flow["latency_ms"].as_f64().unwrap() as u64);
        let seconds = flows.iter().map(|flow| {
            ["queued_ms", "responder_ms"]
                .map(|part| (flow[part].as_f64().unwrap() / 3_000.0).round() as u64 * 3)
        });
        assert_eq!(Vec::from_iter(seconds), [[0, 3], [3, 3]], "{flows:#?}");
        let clients = ["producer", "consumer"].map(|it| flows[0][it].as_str().unwrap());
        assert_ne!(clients[0], clients[1]);
        clients.iter().for_each(|client| assert_says(client, &[user, "127.0.0.1:"]));
        let events = format!(
            "SELECT group_concat(kind, ' ') AS kinds FROM (SELECT kind FROM flow_events WHERE flow_id = {} ORDER BY kind)",
            flows[0]["id"].to_string().replace('"', "'")
        );
        until(
            || agent.sql(&events).remove(0),
            |it| it["kinds"] == "ACKNOWLEDGED DELIVERED REPLIED REQUESTED",
        );
    }
    assert_says(
        agent.command(&["why", &format!("slow.{}", place.protocols[0])]),
        &["in the queue", "in the responder"],
    );
    let spans = until(|| collector.spans(), |spans| !spans.is_empty());
    assert_says(
        format!("{spans:?}"),
        &["brokerscope.queued_ms", "brokerscope.responder_ms", "brokerscope.consumer"],
    );
}

fn bodies_of_any_size_are_passed_over(mut place: Place) {
    let agent = place.agent(&route("large.*", "8s"));
    for protocol in place.protocols {
        let queue = &format!("large.{protocol}");
        place.attach(queue, protocol, "drop-every=5", "");
        for size in [0, 16_000, 70_000, 1_000_000, 200_000] {
            place.send(queue, &format!("size={size} timeout=8000"));
        }
    }
    wait_for_truth(&agent, "large.*", &mut place.workload, is_true);
    assert_eq!(gaps(&agent), "");
}

/// With `BROKERSCOPE_RECORD=1` this also writes the connections that the codecs' own tests read.
fn a_password_reaches_no_log_file_span_or_answer(mut place: Place) {
    const PASSWORD: &str = "p@ss:w/rd%$x";
    let tunnel = Tunnel::start((Ipv4Addr::LOCALHOST, place.port).into(), None);
    let mut login = vec![
        ("port", place.port.to_string()),
        ("user", "odd".into()),
        ("password", PASSWORD.into()),
    ];
    if let Some(vhost) = &place.vhost {
        own_rabbit().vhost(vhost).user("odd", "", [".*"; 3]);
        own_rabbit().put("users/odd", json!({"password": PASSWORD, "tags": ""}));
        login.push(("vhost", vhost.clone()));
    }
    let script = if place.vhost.is_some() { "rabbitmq-workload" } else { "workload" };
    place.workload = Workload::start(script, &["--tuned"], &login);
    let collector = Collector::start(free_port(), true);
    let mut agent =
        place.agent(&format!("{}[otlp]\nendpoint = {:?}", route("secret.*", "20s"), collector.url));
    // Core writes some texts in UTF-16.
    let holds_password =
        |bytes: &[u8]| String::from_utf8_lossy(bytes).replace('\0', "").contains(PASSWORD);

    for protocol in place.protocols {
        let (queue, port) = (&format!("secret.{protocol}"), format!("port={}", tunnel.port));
        place.attach(queue, protocol, &port, &port);
        place.send(queue, "count=3");
        place.send(queue, "size=140000");
        place
            .send(queue, if place.vhost.is_some() { "count=2" } else { "count=2 transacted=true" });
        let flows = agent.wait_for_flows(queue, &[("COMPLETED", 6)]);
        assert!(
            flows.iter().all(|flow| flow["producer"].as_str().unwrap().starts_with("odd")),
            "{flows:?}"
        );
        place.workload.run(&format!("stop name={queue}\nstop name=r.{queue}"));

        let recordings = tunnel.take_recordings();
        assert!(recordings.len() == 2 && recordings.iter().all(|it| holds_password(it)));
        if std::env::var_os("BROKERSCOPE_RECORD").is_some() {
            let codec = if *protocol == "amqp" { "amqp10" } else { protocol };
            let broker = if place.vhost.is_some() { "rabbitmq" } else { "artemis" };
            let folder = format!("{}/fuzz/inputs/wire-{codec}", env!("CARGO_MANIFEST_DIR"));
            std::fs::create_dir_all(&folder).unwrap();
            for (role, recording) in ["responder", "caller"].iter().zip(recordings) {
                std::fs::write(format!("{folder}/{broker}-{role}"), recording).unwrap();
            }
        }
    }

    let spans = until(|| collector.spans(), |spans| spans.len() >= 6 * place.protocols.len());
    let answers = ["rr/flows", "rr/diagnostics", "brokers", "findings"].map(|path| agent.get(path));
    let said = format!("{spans:?} {answers:?} {}", agent.metrics());
    assert!(said.contains("odd") && !holds_password(said.as_bytes()));
    assert!(agent.process.end("TERM").success());
    for file in std::fs::read_dir(agent.file("")).unwrap().map(|it| it.unwrap().path()) {
        assert!(file.is_dir() || !holds_password(&std::fs::read(&file).unwrap()), "{file:?}");
    }
}
