use std::time::Duration;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use prost::Message;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use super::otlp::{Outcome, grpc_failure};
use super::pace::Pace;
use super::spans::SpanEncoder;
use crate::config::Config;
use crate::model::flow::{
    Capture, Deadline, DeadlineSource, Labels, Latency, LatencySource, ReplyKind, ReplyTo,
};
use crate::model::testing::at;
use crate::model::trace_context::TraceContext;
use crate::model::{Flow, FlowId, Reason, State, TimeDelta};
use crate::store::SpanSink;

fn encoder(max_successes: u32) -> SpanEncoder {
    let config = Config::from_text(&format!(
        "otlp = {{ endpoint = 'tempo:4318', max_successes_per_second = {max_successes} }}
        [[broker]]
        urls = 'tcp://host'
        route = [{{ request = 'orders', requester = 'shop', responder = 'billing' }}]"
    ));
    SpanEncoder::new(&config, config.otlp.as_ref().unwrap(), Pace::new(max_successes, || 1).into())
}

fn flow(id: u64, state: State) -> Flow {
    let latency = Latency {
        value: TimeDelta::millis(40),
        error: TimeDelta::millis(1),
        source: LatencySource::Broker,
    };
    Flow {
        producer: None,
        redeliveries: 0,
        id: FlowId(id),
        request_address: Some("orders".into()),
        reply_to: ReplyTo { kind: ReplyKind::Queue, address: "replies".into() },
        state,
        reason: (state == State::Orphaned).then_some(Reason::NeverDelivered),
        correlation_id: Some("é".repeat(100).into()),
        request_message_id: Some("ID:1".into()),
        started_at: at(0),
        deadline: Some(Deadline { at: at(5_000), source: DeadlineSource::Route }),
        replied_at: state.is_answered().then(|| at(40)),
        latency: state.is_answered().then_some(latency),
        matched_by: None,
        reply_count: state.is_answered().into(),
        capture: Capture::Tap,
        trace: None,
        events: Vec::new(),
        labels: Default::default(),
    }
}

fn attribute(attributes: &[KeyValue], key: &str) -> Option<String> {
    Some(match attributes.iter().find(|pair| pair.key == key)?.value.clone()?.value? {
        any_value::Value::StringValue(text) => text,
        any_value::Value::IntValue(number) => number.to_string(),
        any_value::Value::DoubleValue(number) => number.to_string(),
        other => format!("{other:?}"),
    })
}

/// Every span with its service, decoded from the concatenated batches.
fn spans(encoder: &mut SpanEncoder) -> Vec<(String, Span)> {
    let span_batches = encoder.take();
    let bytes: Vec<u8> =
        span_batches.iter().flat_map(|span_batch| span_batch.request.clone()).collect();
    let mut all = Vec::new();
    for resource in ExportTraceServiceRequest::decode(&bytes[..]).unwrap().resource_spans {
        let service = attribute(&resource.resource.unwrap().attributes, "service.name").unwrap();
        all.extend(
            resource
                .scope_spans
                .into_iter()
                .flat_map(|scope| scope.spans)
                .map(|span| (service.clone(), span)),
        );
    }
    assert_eq!(
        all.len() as u32,
        span_batches.iter().map(|span_batch| span_batch.spans).sum::<u32>()
    );
    all.sort_by_key(|(_, span)| std::cmp::Reverse(span.kind));
    all
}

fn export(flow: &Flow, is_amendment: bool) -> Vec<(String, Span)> {
    let mut encoder = encoder(0);
    assert!(encoder.add(0, flow, is_amendment, Some(0.5), at(9_000)));
    spans(&mut encoder)
}

#[test]
fn a_success_is_a_client_span_and_its_server_child() {
    let [(requester, request), (responder, process)] =
        &export(&flow(7, State::Completed), false)[..]
    else {
        panic!()
    };
    assert_eq!(
        (&**requester, &*request.name, request.kind()),
        ("shop", "request orders", SpanKind::Client)
    );
    assert_eq!(
        (&**responder, &*process.name, process.kind()),
        ("billing", "process orders", SpanKind::Server)
    );
    assert_eq!((&process.trace_id, &process.parent_span_id), (&request.trace_id, &request.span_id));
    assert_eq!(
        (request.start_time_unix_nano, request.end_time_unix_nano),
        (at(0).0 as u64 * 1_000, at(40).0 as u64 * 1_000)
    );
    assert_eq!((&request.status, request.parent_span_id.len()), (&None, 0));
    for (key, value) in [
        ("messaging.system", "activemq"),
        ("messaging.destination.name", "orders"),
        ("messaging.message.conversation_id", &"é".repeat(100)),
        ("server.port", "61616"),
        ("brokerscope.flow.id", "0000000000000007"),
        ("brokerscope.flow.state", "COMPLETED"),
        ("brokerscope.latency.source", "BROKER"),
        ("brokerscope.coverage.ratio", "0.5"),
    ] {
        assert_eq!(attribute(&request.attributes, key).as_deref(), Some(value), "{key}");
    }
}

#[test]
fn a_failure_is_an_error_and_an_unknown_is_not() {
    let [(_, failed)] = &export(&flow(7, State::Orphaned), false)[..] else { panic!() };
    assert_eq!(failed.status.as_ref().unwrap().code, 2);
    assert_eq!(attribute(&failed.attributes, "error.type").as_deref(), Some("orphaned"));
    assert_eq!(attribute(&failed.attributes, "peer.service").as_deref(), Some("billing"));
    assert_eq!(failed.end_time_unix_nano - failed.start_time_unix_nano, 5_000_000_000);
    let [(_, unknown)] = &export(&flow(7, State::Unknown), false)[..] else { panic!() };
    assert_eq!((&unknown.status, attribute(&unknown.attributes, "error.type")), (&None, None));
}

#[test]
fn a_sampled_caller_is_the_parent_and_an_unsampled_one_a_link() {
    let traced = |sampled| {
        let trace =
            TraceContext { trace_id: [1; 16], span_id: [2; 8], sampled, state: Some("a=b".into()) };
        export(&Flow { trace: Some(trace), ..flow(7, State::Orphaned) }, false).remove(0).1
    };
    let child = traced(true);
    assert_eq!(
        (child.trace_id, child.parent_span_id, child.flags, &*child.trace_state),
        (vec![1; 16], vec![2; 8], 0x301, "a=b")
    );
    let linked = traced(false);
    assert_eq!((linked.trace_id, linked.parent_span_id), (FlowId(7).trace_id().to_vec(), vec![]));
    assert_eq!((&linked.links[0].trace_id, &linked.links[0].span_id), (&vec![1; 16], &vec![2; 8]));
}

#[test]
fn an_amendment_is_a_child_of_the_first_span() {
    let first = export(&flow(7, State::TimedOut), false).remove(0).1;
    let [(_, late)] = &export(&flow(7, State::LateReply), true)[..] else { panic!() };
    assert_eq!(
        (&*late.name, &late.trace_id, &late.parent_span_id),
        ("late_reply orders", &first.trace_id, &first.span_id)
    );
    assert_ne!(late.span_id, first.span_id);
}

#[test]
fn successes_get_what_failures_leave_of_the_rate_and_say_so_but_failures_are_never_sampled() {
    let mut encoder = encoder(1_120);
    let mut last_second = Vec::new();
    for second in 0..3 {
        for n in 0..2_000 {
            let state = if n % 2 == 0 { State::Completed } else { State::Orphaned };
            encoder.add(
                0,
                &flow(second * 2_000 + n, state),
                false,
                None,
                at(second as i64 * 1_000),
            );
        }
        last_second = spans(&mut encoder);
    }
    let requests = last_second
        .into_iter()
        .map(|(_, span)| span)
        .filter(|span| span.kind() == SpanKind::Client);
    let (failures, successes): (Vec<_>, Vec<_>) = requests.partition(|span| span.status.is_some());
    assert_eq!(failures.len(), 1_000);
    assert!((95..145).contains(&successes.len()), "{}", successes.len());
    assert_eq!(
        attribute(&successes[0].attributes, "brokerscope.sampling.ratio").as_deref(),
        Some("0.12")
    );
}

#[test]
fn spans_take_their_names_from_the_flow_up_to_a_limit() {
    let labelled = |id: u64, operation: String| {
        let [error_type, requester, responder] =
            ["KeyError", "web", "worker"].map(|it| Some(it.into()));
        let operation = Some(operation.into());
        let labels = Labels { operation, error_type, requester, responder, convention: None };
        Flow { labels, ..flow(id, State::ErrorReply) }
    };
    let [(requester, request), (responder, process)] =
        &export(&labelled(7, "pay".into()), false)[..]
    else {
        panic!()
    };
    assert_eq!(
        [requester, &request.name, responder, &process.name],
        ["web", "request orders pay", "worker", "process orders pay"]
    );
    assert_eq!(request.status.as_ref().unwrap().code, 2);
    assert_eq!(attribute(&request.attributes, "error.type").as_deref(), Some("KeyError"));

    let mut encoder = encoder(0);
    for id in 0..300 {
        encoder.add(0, &labelled(id, format!("get/{id}")), false, None, at(0));
    }
    let names = spans(&mut encoder).into_iter().map(|(_, span)| span.name);
    assert_eq!(std::collections::BTreeSet::from_iter(names).len(), 2 * 101);
}

#[test]
fn error_replies_are_sampled_before_any_other_failure_is_held_up() {
    let mut encoder = encoder(400);
    let mut kept = std::collections::BTreeMap::new();
    for id in 0..9_000 {
        let state =
            [State::TimedOut, State::Completed].get(id % 30).copied().unwrap_or(State::ErrorReply);
        let is_kept = encoder.add(0, &flow(id as u64, state), false, None, at(id as i64 / 3));
        *kept.entry(state).or_insert(0) += u32::from(is_kept && id >= 6_000);
    }
    assert_eq!(kept[&State::TimedOut], 100);
    assert!(
        (220..300).contains(&kept[&State::ErrorReply]) && kept[&State::Completed] > 20,
        "{kept:?}"
    );
}

#[test]
fn grpc_exhaustion_is_retried_only_when_it_is_a_rate_limit() {
    let limited =
        "RATE_LIMITED: ingestion rate limit (local: 100000 bytes, global: 0 bytes) exceeded";
    assert!(matches!(grpc_failure(&Status::resource_exhausted(limited)), Outcome::TryAgain { .. }));
    let delay = Some(Duration::from_secs(7));
    let told = Status::with_error_details(
        Code::ResourceExhausted,
        "slow down",
        ErrorDetails::with_retry_info(delay),
    );
    assert!(matches!(grpc_failure(&told), Outcome::TryAgain { after, .. } if after == delay));
    assert!(matches!(
        grpc_failure(&Status::resource_exhausted("too large")),
        Outcome::Refused { .. }
    ));
    assert!(matches!(
        grpc_failure(&Status::unavailable("")),
        Outcome::TryAgain { after: None, .. }
    ));
}
