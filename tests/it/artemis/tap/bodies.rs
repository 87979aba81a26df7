//! What conventions read from the bodies and properties of copies, in each size and protocol.

use std::collections::BTreeMap;
use std::io::Write;

use brokerscope::internals::core_codec::wire::Writer;
use fe2o3_amqp::types::messaging::{
    AmqpValue, ApplicationProperties, Body, Data, Message, Properties,
};
use fe2o3_amqp::types::primitives::{Binary, Symbol, Value};

use super::route_with_replies;
use crate::artemis::core_client::with_session;
use crate::support::agent::{Agent, distinct};
use crate::support::amqp::{Amqp, AmqpMessage};
use crate::support::artemis::Artemis;
use crate::support::until;
use crate::support::workload::Workload;

crate::on_each_version!(
    an_exception_in_an_object_message_is_an_error_reply_at_any_size,
    a_users_convention_reads_bodies_up_to_the_bound_and_flags,
);

const OBJECT: i8 = 2;
const TEXT: i8 = 3;
const BYTES: i8 = 4;
/// Small, too long for a session that wants only headers, large, and over the bound on bodies.
const SIZES: [usize; 4] = [0, 40_000, 300_000, 9 << 20];

/// The requests and replies of one route. The correlation id of each call describes it.
struct Calls<'a> {
    broker: &'a Artemis,
    route: &'static str,
    replies: String,
    amqp: Amqp,
    /// No reply can answer a request that still waits in its queue.
    _responder: Workload,
    /// By correlation id, the state and the error's type that the flow should get.
    expected: BTreeMap<String, String>,
}

impl<'a> Calls<'a> {
    fn new(broker: &'a Artemis, route: &'static str, conventions: &str) -> (Self, Agent) {
        let replies = format!("{route}.replies");
        let mut responder = Workload::on(broker);
        responder.run(&format!(
            "responder name=r queue={route} mode=ignore
             queue name={replies} create=true"
        ));
        let settings = route_with_replies(route, "2m", &replies) + conventions;
        let amqp = Amqp::connect(broker);
        let calls =
            Self { broker, route, replies, amqp, _responder: responder, expected: BTreeMap::new() };
        (calls, Agent::tapping(&[broker], &settings))
    }

    fn request(&mut self, id: &str, expected: &str) {
        let reply_to = format!("queue://{}", self.replies);
        let properties =
            [("JMSCorrelationID", id), ("JMSReplyTo", &reply_to), ("__AMQ_CID", "shop-7")];
        self.send_core(self.route, TEXT, &text(r#"{"method":"quote"}"#), &properties, None);
        self.expected.insert(id.to_owned(), expected.to_owned());
    }

    fn over_core(&mut self, id: &str, kind: i8, body: &[u8], flag: Option<&str>, expected: &str) {
        self.request(id, expected);
        let properties = [("JMSCorrelationID", id), ("__AMQ_CID", "billing-1")];
        self.send_core(&self.replies, kind, body, &properties, flag);
    }

    fn over_amqp(&mut self, id: &str, mut reply: AmqpMessage, expected: &str) {
        self.request(id, expected);
        reply.properties.get_or_insert_default().correlation_id = Some(id.to_owned().into());
        self.amqp.send(&self.replies, [reply]);
    }

    /// `flag` names a boolean property that is set.
    fn send_core(
        &self,
        to: &str,
        kind: i8,
        body: &[u8],
        texts: &[(&str, &str)],
        flag: Option<&str>,
    ) {
        let mut envelope = Writer::default().i64(0).optional(Some(to), Writer::text).absent(1);
        envelope = envelope.i8(kind).bool(false).i64(0).i64(0).i8(4);
        envelope = envelope.optional(Some(texts.len() + flag.iter().len()), Writer::length);
        envelope = texts.iter().fold(envelope, |it, (name, text)| it.text(name).i8(10).text(text));
        envelope = flag.iter().fold(envelope, |it, name| it.text(name).i8(2).bool(true));
        with_session(self.broker, "admin", true, async |session| {
            session.send(&envelope.0, body).await.unwrap()
        });
    }

    #[track_caller]
    fn wait_for_outcomes(&self, agent: &Agent) -> Vec<serde_json::Value> {
        let outcome = |flow: &serde_json::Value| {
            let text = |column: &str| flow[column].as_str().unwrap_or_default();
            let outcome = format!("{} {}", text("state"), text("error_type"));
            (text("correlation_id").to_owned(), outcome.trim_end().to_owned())
        };
        let read = || BTreeMap::from_iter(agent.flows(self.route).iter().map(outcome));
        until(read, |found| *found == self.expected);
        agent.flows(self.route)
    }
}

fn text(text: &str) -> Vec<u8> {
    Writer::default().optional(Some(text), Writer::text).0
}

fn deflated(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn data(bytes: Vec<u8>) -> AmqpMessage {
    Message::builder().body(Body::Data(vec![Data(Binary::from(bytes))].into())).build()
}

/// The start of a serialised object of the first class, followed by `size` bytes for its fields.
fn java_object(classes: &[&str], size: usize) -> Vec<u8> {
    let mut stream = b"\xac\xed\x00\x05\x73".to_vec();
    for class in classes {
        stream
            .extend([&[0x72, 0, class.len() as u8], class.as_bytes(), &[0; 11], &[0x78]].concat());
    }
    [stream, vec![0x70; size + 1]].concat()
}

fn an_exception_in_an_object_message_is_an_error_reply_at_any_size(broker: &Artemis) {
    let (mut calls, agent) = Calls::new(broker, "objects", "");
    let kinds: [(&[&str], _); 2] = [
        (&["shop.NoStock", "java.lang.Throwable"], "ERROR_REPLY shop.NoStock"),
        (&["shop.Quote"], "COMPLETED"),
    ];
    for (size, (classes, expected)) in SIZES.into_iter().flat_map(|it| kinds.map(|kind| (it, kind)))
    {
        let id = |form| format!("Camel-{form}-{size}-{}", classes[0]);
        let stream = java_object(classes, size);
        let body = Writer::default().length(stream.len()).raw(&stream).0;
        calls.over_core(&id("core"), OBJECT, &body, None, expected);
        let compressed = Some("_AMQ_LARGE_COMPRESSED");
        calls.over_core(&id("compressed"), OBJECT, &deflated(&body), compressed, expected);
        let java = Symbol::from("application/x-java-serialized-object");
        let properties = Some(Properties::builder().content_type(java).build());
        calls.over_amqp(&id("amqp"), Message { properties, ..data(stream) }, expected);
    }
    calls.over_core("Camel-not-java", OBJECT, b"\0\0\0\x02{}", None, "UNKNOWN");

    let flows = calls.wait_for_outcomes(&agent);
    assert_eq!(distinct(&flows, "requester"), "shop");
    assert!(distinct(&flows, "responder").contains("billing"), "{flows:?}");
}

fn a_users_convention_reads_bodies_up_to_the_bound_and_flags(broker: &Artemis) {
    let convention = "
        [[convention]]
        name = 'json-calls'
        request = { when = 'body:/method', operation = 'body:/method' }
        reply.error = { any = [{ field = 'header:failed', is = 'true' }, 'body:/error'] }
        reply.error_type = 'body:/error'";
    let (mut calls, agent) = Calls::new(broker, "json", convention);
    for size in SIZES {
        let id = |form| format!("{form}-{size}");
        // The telling field comes last.
        let json = format!(r#"{{"detail":"{}","error":"NoStock"}}"#, "x".repeat(size));
        let expected = if size > 8 << 20 { "UNKNOWN" } else { "ERROR_REPLY NoStock" };
        calls.over_core(&id("text"), TEXT, &text(&json), None, expected);
        calls.over_core(&id("bytes"), BYTES, json.as_bytes(), None, expected);
        let compressed = Some("_AMQ_LARGE_COMPRESSED");
        calls.over_core(&id("compressed"), BYTES, &deflated(json.as_bytes()), compressed, expected);
        calls.over_amqp(&id("data"), data(json.clone().into_bytes()), expected);
        let string = Message::builder().body(Body::Value(AmqpValue(Value::from(json)))).build();
        calls.over_amqp(&id("string"), string, expected);
    }
    calls.over_core("success", TEXT, &text("{}"), None, "COMPLETED");
    calls.over_core("core-flag", TEXT, &text("{}"), Some("failed"), "ERROR_REPLY");
    let application_properties =
        Some(ApplicationProperties::builder().insert("failed", true).build());
    let flagged = Message { application_properties, ..data(b"{}".to_vec()) };
    calls.over_amqp("amqp-flag", flagged, "ERROR_REPLY");

    assert_eq!(distinct(&calls.wait_for_outcomes(&agent), "operation"), "quote");
}
