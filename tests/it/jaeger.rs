//! Spans as a real OTLP receiver gives them back.

use std::process::Stdio;

use base64::Engine;
use serde_json::Value;

use crate::support::agent::{Agent, route};
use crate::support::artemis::Artemis;
use crate::support::workload::Workload;
use crate::support::{Process, free_port, testbed, until};

#[test]
#[ignore = "slow to set up: make test-all"]
fn spans_are_read_back_over_both_protocols() {
    let [grpc, http, query_grpc, query] = [(); 4].map(|()| free_port());
    let broker = Artemis::shared();
    let mut workload = Workload::on(broker);
    let mut agents = Vec::new();
    for (name, protocol, port) in [("grpc", "grpc", grpc), ("http", "http/protobuf", http)] {
        let services = format!(
            "requester = 'shop'\nresponder = 'billing'\n[otlp]\nendpoint = 'http://127.0.0.1:{port}'\nprotocol = '{protocol}'"
        );
        let agent = Agent::observing(broker, &(route(&format!("jaeger.{name}"), "1s") + &services));
        workload.run(&format!(
            "responder name=r.{name} queue=jaeger.{name} delay=5000
            caller name={name} reply=queue:jaeger.{name}.replies consume=false
            send caller={name} queue=jaeger.{name} trace=sampled correlation=unique"
        ));
        agents.push(agent);
    }
    // Started late, so that both exporters have to try again.
    agents
        .iter()
        .for_each(|agent| drop(until(|| agent.log(), |log| log.contains("cannot export spans"))));
    let ports = format!(
        "--otlp-grpc {grpc} --otlp-http {http} --query-grpc {query_grpc} --query-http {query} --until-eof"
    );
    let _jaeger = Process(
        testbed("jaeger")
            .args(ports.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );

    for fate in workload.fates() {
        let url =
            format!("http://127.0.0.1:{query}/api/v3/traces/{}", fate["traceId"].as_str().unwrap());
        let spans = until(|| spans_at(&url), |spans| spans.len() == 3);
        let named = |name: &str| {
            spans
                .iter()
                .find(|span| span["name"] == format!("{name} {}", fate["queue"].as_str().unwrap()))
                .unwrap()
        };
        let (request, process, late) = (named("request"), named("process"), named("late_reply"));
        assert_eq!(
            (&request["service"], &request["kind"], &request["parentSpanId"]),
            (&"shop".into(), &"SPAN_KIND_CLIENT".into(), &in_base64(&fate["parentSpanId"]))
        );
        assert_eq!(
            (&process["service"], &process["kind"], &process["parentSpanId"]),
            (&"billing".into(), &"SPAN_KIND_SERVER".into(), &request["spanId"])
        );
        assert_eq!(
            (&late["parentSpanId"], &request["status"]["code"]),
            (&request["spanId"], &"STATUS_CODE_ERROR".into())
        );
        assert_eq!(attribute(request, "error.type"), "timed_out");
        assert_eq!(attribute(request, "messaging.message.conversation_id"), fate["correlationId"]);
        assert_eq!(attribute(request, "messaging.message.id"), fate["messageId"]);
    }
}

/// The spans of one trace, each with its service's name added.
fn spans_at(url: &str) -> Vec<Value> {
    let trace: Value =
        reqwest::blocking::get(url).and_then(|answer| answer.json()).unwrap_or_default();
    let mut spans = Vec::new();
    for resource in trace["result"]["resourceSpans"].as_array().into_iter().flatten() {
        for mut span in
            resource["instrumentationLibrarySpans"][0]["spans"].as_array().unwrap().clone()
        {
            span["service"] = attribute(&resource["resource"], "service.name");
            spans.push(span);
        }
    }
    spans
}

fn in_base64(span_id: &Value) -> Value {
    let id = u64::from_str_radix(span_id.as_str().unwrap(), 16).unwrap();
    base64::prelude::BASE64_STANDARD.encode(id.to_be_bytes()).into()
}

fn attribute(owner: &Value, key: &str) -> Value {
    owner["attributes"].as_array().unwrap().iter().find(|pair| pair["key"] == key).unwrap()["value"]
        ["stringValue"]
        .clone()
}
