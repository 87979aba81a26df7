//! The conventions, on messages that are written as JSON.

use std::io::Write;
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::Convention;
use crate::model::call::{Outcome, Role};
use crate::model::conventions::body::MAX_BODY;
use crate::model::conventions::{Broker, HeaderValue, Headers, Interpreter, MessageView, ViewedId};
use crate::model::correlate::request::{Reply, Request};
use crate::model::event::Stage;
use crate::model::flow::ReplyTo;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::testing::{TAP, at, seeded};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, TimeDelta};

const AMQP: usize = Broker::RabbitMq as usize;
const KAFKA: usize = Broker::Kafka as usize;
const JMS: usize = Broker::Artemis as usize;

/// `fields` has the properties, with the headers under `headers`.
struct Message<const BROKER: usize> {
    fields: Json,
    body: Vec<u8>,
}

impl<const BROKER: usize> MessageView for Message<BROKER> {
    const BROKER: Broker = [Broker::Artemis, Broker::RabbitMq, Broker::Kafka][BROKER];

    fn headers(&self) -> &dyn Headers {
        &self.fields["headers"]
    }

    fn message_id(&self, _: bool) -> ViewedId {
        self.fields
            .text("message_id")
            .map(|id| Self::id_of_bytes(id.as_bytes()))
            .unwrap_or_default()
    }

    fn correlation_id(&self) -> ViewedId {
        let id = self.fields.text("correlation_id");
        id.map(|id| Self::id_of_bytes(id.as_bytes())).unwrap_or_default()
    }

    fn reply_to(&self) -> Option<ReplyTo> {
        self.reply_address(self.fields.text("reply_to")?.as_bytes())
    }

    fn property(&self, name: &str) -> Option<HeaderValue<'_>> {
        Headers::get(&self.fields, name)
    }

    fn routing_key(&self) -> Option<&str> {
        self.fields.text("key")
    }

    fn body(&self) -> Option<&[u8]> {
        Some(&self.body)
    }

    fn time_to_live(&self) -> Option<TimeDelta> {
        self.fields["expiration"].as_i64().map(TimeDelta::millis)
    }
}

#[derive(Default)]
struct Calls<const BROKER: usize>(Interpreter);

impl<const BROKER: usize> Calls<BROKER> {
    fn event(&self, address: &str, fields: Json, body: impl AsRef<[u8]>) -> MessageEvent {
        let message = Message::<BROKER> { fields, body: body.as_ref().to_vec() };
        let event =
            MessageEvent::new(TAP, address.into(), 1, Stage::Published, TimeBounds::seen_at(at(0)));
        MessageEvent { call: self.0.read(&message, address), ..event }
    }

    fn request(&self, fields: Json, body: impl AsRef<[u8]>) -> Request {
        let event = self.event("work", fields, body);
        Request::new(event.flow_id("main"), event.asks_for_reply().unwrap().clone(), event)
    }

    /// The outcome and the error's type of a message to `back`, or `None` if it does not answer.
    fn answer(
        &self,
        request: &Request,
        fields: Json,
        body: impl AsRef<[u8]>,
    ) -> Option<(Outcome, String)> {
        let event = self.event("back", fields, body);
        let reply = Reply::new("main", &event);
        let joins = request.keys.iter().any(|key| reply.keys.contains(&key.hash));
        let error_type = reply.reading_for(request).and_then(|it| it.error_type.as_deref());
        (joins && event.call.role == Role::Any)
            .then(|| (reply.outcome_for(request), error_type.unwrap_or_default().to_owned()))
    }
}

/// The convention, the operation and the requester.
fn names(request: &Request) -> [&str; 3] {
    let details = request.details.as_ref().unwrap();
    [Some(&details.convention), details.operation.as_ref(), details.requester.as_ref()]
        .map(|name| name.map_or("", |name| name))
}

fn is(outcome: Outcome) -> Option<(Outcome, String)> {
    Some((outcome, String::new()))
}

fn error(error_type: &str) -> Option<(Outcome, String)> {
    Some((Outcome::Error, error_type.to_owned()))
}

fn call(more: Json) -> Json {
    let mut fields = json!({"correlation_id": "7", "reply_to": "back"});
    fields.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    fields
}

fn echo() -> Json {
    json!({"correlation_id": "7"})
}

fn celery(headers: Json) -> Json {
    let mut fields = call(json!({"expiration": 5, "headers": headers}));
    fields["headers"]["task"] = "shop.pay".into();
    fields["headers"]["lang"] = "py".into();
    fields
}

fn zlib(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

/// A serialised object of the first class, which extends the next. Each has one field.
fn java_object(classes: &[&str]) -> Vec<u8> {
    let mut bytes = b"\x73".to_vec();
    for class in classes {
        bytes.extend([0x72, 0, class.len() as u8]);
        bytes.extend(class.bytes());
        bytes.extend(b"uidAbcde\x02\x00\x01L\x00\x01ft\x00\x03Lx;\x78");
    }
    bytes.push(0x70);
    bytes
}

fn java_stream(objects: &[&[&str]]) -> Vec<u8> {
    b"\xac\xed\x00\x05"
        .iter()
        .copied()
        .chain(objects.iter().flat_map(|it| java_object(it)))
        .collect()
}

#[test]
fn a_plain_call_has_no_convention_and_its_body_says_nothing() {
    let calls = Calls::<AMQP>::default();
    calls.request(celery(json!({})), "");
    let request = calls.request(call(json!({})), r#"{"pattern": "*.txt", "id": 3}"#);
    assert_eq!(request.details, None);
    assert_eq!(
        calls.answer(&request, echo(), r#"{"status": "FAILURE", "error": 1}"#),
        is(Outcome::Success)
    );
}

#[test]
fn celery_reports_states_and_retries_under_one_id() {
    let calls = Calls::<AMQP>::default();
    let first = calls.request(celery(json!({"origin": "gen12@web", "retries": 0})), "");
    assert_eq!((names(&first), first.time_to_live), (["celery", "shop.pay", "web"], None));
    let retry =
        calls.request(celery(json!({"retries": 1, "eta": "2027-01-15T09:00:01.5+01:00"})), "");
    assert_eq!((retry.id, retry.details.unwrap().due), (first.id, Some(at(1_500))));
    assert_eq!(
        calls.event("work", celery(json!({"ignore_result": true})), "").call.role,
        Role::OneWay
    );

    for (body, outcome) in [
        (r#"{"status": "SUCCESS", "result": {"exc_type": "Data"}}"#, is(Outcome::Success)),
        (r#"{"status": "STARTED"}"#, is(Outcome::Progress)),
        (r#"{"result": {"exc_type": "KeyError"}, "status": "FAILURE"}"#, error("KeyError")),
        (r#"{"status": "REVOKED", "result": {"exc_type": "the key is 1234"}}"#, error("")),
        (r#"{"state": "SUCCESS"}"#, is(Outcome::Unreadable)),
    ] {
        assert_eq!(calls.answer(&first, echo(), body), outcome, "{body}");
    }
}

#[test]
fn a_body_is_read_to_its_end_and_within_its_bound_or_not_at_all() {
    let calls = Calls::<AMQP>::default();
    let request = calls.request(celery(json!({})), "");
    let padded = |length| format!(r#"{{"result": "{}", "status": "FAILURE"}}"#, "x".repeat(length));
    let nested = format!(
        r#"{{"result": {}{}, "status": "FAILURE"}}"#,
        "[".repeat(100_000),
        "]".repeat(100_000)
    );
    let large = padded(300_000).into_bytes();
    for body in [zlib(&large), zstd::bulk::compress(&large, 1).unwrap(), large, nested.into_bytes()]
    {
        assert_eq!(calls.answer(&request, echo(), body), error(""));
    }

    let huge = padded(MAX_BODY).into_bytes();
    let whole = br#"{"status": "SUCCESS", "result": 42}"#;
    let cut = whole[..whole.len() - 2].to_vec();
    for body in
        [zlib(&huge), huge, cut, zlib(whole)[..20].to_vec(), b"\x80\x04K*.".to_vec(), vec![]]
    {
        assert_eq!(calls.answer(&request, echo(), body), is(Outcome::Unreadable));
    }
}

#[test]
fn oslo_messaging_has_the_whole_call_in_a_nested_string() {
    let calls = Calls::<AMQP>::default();
    let wrap =
        |inner: Json| json!({"oslo.version": "2.0", "oslo.message": inner.to_string()}).to_string();
    let body = wrap(json!({"method": "boot", "_msg_id": "a1", "_reply_q": "back"}));
    let request = calls.request(json!({"expiration": 2_000}), &body);
    assert_eq!(names(&request), ["oslo-messaging", "boot", ""]);
    assert_eq!(
        (request.correlation_id.as_deref(), request.time_to_live),
        (Some("a1"), Some(TimeDelta::seconds(2)))
    );
    let compressed = calls
        .request(json!({"headers": {"compression": "application/x-gzip"}}), zlib(body.as_bytes()));
    assert_eq!(compressed.keys, request.keys);
    assert_eq!(
        calls.event("work", json!({}), wrap(json!({"method": "boot"}))).asks_for_reply(),
        None
    );

    let failure = json!({"message": "secret", "class": "NotFound"}).to_string();
    for (inner, outcome) in [
        (json!({"_msg_id": "a1", "failure": null, "ending": true}), is(Outcome::Success)),
        (json!({"_msg_id": "a1", "failure": null, "ending": false}), is(Outcome::Progress)),
        (json!({"_msg_id": "a1", "failure": failure, "ending": true}), error("NotFound")),
        (json!({"_msg_id": "b2", "ending": true}), None),
    ] {
        assert_eq!(calls.answer(&request, json!({}), wrap(inner)), outcome);
    }
}

#[test]
fn a_nestjs_stream_ends_with_its_last_reply_or_its_error() {
    let calls = Calls::<AMQP>::default();
    let request =
        calls.request(call(json!({})), r#"{"pattern":{"cmd":"sum"},"data":[1],"id":"7"}"#);
    assert_eq!(names(&request), ["nestjs", r#"{"cmd":"sum"}"#, ""]);
    assert_eq!(calls.answer(&request, echo(), r#"{"response":1}"#), is(Outcome::Progress));
    assert_eq!(
        calls.answer(&request, echo(), r#"{"err":null,"isDisposed":true}"#),
        is(Outcome::Success)
    );
    assert_eq!(calls.answer(&request, echo(), r#"{"err":{"statusCode":404}}"#), error("404"));

    let calls = Calls::<KAFKA>::default();
    let asking = |partition| json!({"headers": {"kafka_correlationId": "7", "kafka_replyTopic": "back", "kafka_replyPartition": partition}});
    let [nest, spring] = ["2", "\0\0\0\x02"].map(|partition| calls.request(asking(partition), ""));
    assert_eq!([names(&nest), names(&spring)], [["nestjs", "work", ""], ["spring-kafka", "", ""]]);
    assert_eq!(
        [&nest, &spring].map(|it| it.details.as_ref().unwrap().reply_partition),
        [Some(2); 2]
    );
    let with = |header: &str| json!({"headers": {"kafka_correlationId": "7", header: "\0"}});
    assert_eq!(calls.answer(&nest, with("other"), ""), is(Outcome::Progress));
    assert_eq!(calls.answer(&spring, with("other"), ""), is(Outcome::Success));
    assert_eq!(calls.answer(&nest, with("kafka_nest-is-disposed"), ""), is(Outcome::Success));
    assert_eq!(calls.answer(&nest, with("kafka_nest-err"), ""), error(""));
}

#[test]
fn one_topic_for_both_ways_is_told_from_a_reply_that_copies_the_reply_topic() {
    let calls = Calls::<KAFKA>::default();
    let asks =
        |headers| calls.event("back", json!({"headers": headers}), "").asks_for_reply().is_some();
    assert!(asks(json!({"REPLY_CORRELATION_ID": "7", "REPLY_TOPIC": "back"})));
    assert!(!asks(json!({"REPLY_CORRELATION_ID": "7"})));
    assert!(!asks(json!({"kafka_correlationId": "7", "kafka_replyTopic": "back"})));
}

#[test]
fn an_exception_is_named_from_a_serialised_object_without_building_it() {
    let thrown = ["shop.NoStock", "java.lang.Exception", "java.lang.Throwable"];
    let wrapper = ["org.springframework.amqp.support.converter.RemoteInvocationResult"];
    let serialised =
        json!({"correlation_id": "7", "content_type": "application/x-java-serialized-object"});
    let calls = Calls::<AMQP>::default();
    let spring = json!({"priority": 0, "content_type": "text/plain", "content_encoding": "UTF-8", "key": "pay"});
    let [known, unknown] = [spring, json!({})].map(|fields| calls.request(call(fields), ""));
    assert_eq!(names(&known), ["spring-amqp", "pay", ""]);
    for request in [&known, &unknown] {
        let answer = |body| calls.answer(request, serialised.clone(), body);
        assert_eq!(answer(java_stream(&[&wrapper, &thrown])), error("shop.NoStock"));
        assert_eq!(answer(java_stream(&[&wrapper])[..80].to_vec()), error(""));
        assert_eq!(answer(java_stream(&[&["shop.ExceptionReport"]])), is(Outcome::Success));
    }

    let aio = calls.request(call(json!({"type": "call", "headers": {"From": "back"}})), "");
    let pickle = b"\x80\x04\x95\x20\0\0\0\0\0\0\0\x8c\x04shop\x94\x8c\x07NoStock\x94\x93\x94";
    assert_eq!(
        calls.answer(&aio, json!({"correlation_id": "7", "type": "error"}), pickle),
        error("NoStock")
    );

    let calls = Calls::<JMS>::default();
    let camel = calls.request(json!({"correlation_id": "Camel-1", "reply_to": "back"}), "");
    let object = json!({"correlation_id": "Camel-1", "type": "object", "reply_to": "back"});
    let exchange = java_stream(&[&["org.apache.camel.support.DefaultExchangeHolder"]]);
    assert_eq!(calls.answer(&camel, object.clone(), exchange), is(Outcome::Unreadable));
    assert_eq!(
        calls.answer(&camel, object.clone(), java_stream(&[&thrown])),
        error("shop.NoStock")
    );
    assert_eq!(
        calls.answer(&camel, object, &java_stream(&[&thrown])[..30]),
        is(Outcome::Unreadable)
    );
}

#[test]
fn nameko_names_both_services() {
    let calls = Calls::<AMQP>::default();
    let stack = json!({"nameko.call_id_stack": ["web.get.1", "shop.buy.2"]});
    let request = calls.request(call(json!({"key": "bank.pay", "headers": stack})), "");
    assert_eq!(names(&request), ["nameko", "bank.pay", "shop"]);
    assert_eq!(request.details.as_ref().unwrap().responder.as_deref(), Some("bank"));
    assert_eq!(
        calls.answer(&request, echo(), r#"{"result": 1, "error": null}"#),
        is(Outcome::Success)
    );
    assert_eq!(
        calls.answer(&request, echo(), r#"{"error": {"exc_type": "Broke"}}"#),
        error("Broke")
    );
}

#[test]
fn in_a_conversation_only_the_reply_that_quotes_the_message_id_answers() {
    let calls = Calls::<AMQP>::default();
    let n_service_bus = |intent: &str, id: &str, related: &str| {
        json!({"message_id": id, "correlation_id": "1", "reply_to": if id == "1" { "back" } else { "work" }, "headers": {
            "NServiceBus.MessageIntent": intent, "NServiceBus.RelatedTo": related, "NServiceBus.OriginatingEndpoint": "Shop",
            "NServiceBus.EnclosedMessageTypes": "Bank.Pay, Bank, Version=1.0;Bank.IPay, Bank"}})
    };
    let request = calls.request(n_service_bus("Send", "1", ""), "");
    assert_eq!(names(&request), ["nservicebus", "Bank.Pay", "Shop"]);
    assert_eq!(calls.answer(&request, n_service_bus("Reply", "2", "1"), ""), is(Outcome::Success));
    for (intent, related) in [("Reply", "9"), ("Send", "1"), ("Publish", "1")] {
        assert_eq!(
            calls.answer(&request, n_service_bus(intent, "2", related), ""),
            None,
            "{intent}"
        );
    }
    assert_eq!(calls.event("back", n_service_bus("Reply", "2", "1"), "").asks_for_reply(), None);

    let rebus = json!({"rbs2-msg-id": "1", "rbs2-return-address": "back", "rbs2-msg-type": "Bank.Pay, Bank", "rbs2-corr-id": "c"});
    let request = calls.request(json!({"headers": rebus}), "");
    assert_eq!(
        (names(&request), request.correlation_id.as_deref()),
        (["rebus", "Bank.Pay", ""], Some("c"))
    );
    let reply = json!({"rbs2-msg-id": "2", "rbs2-return-address": "work", "rbs2-in-reply-to": "1"});
    assert_eq!(calls.answer(&request, json!({"headers": reply}), ""), is(Outcome::Success));
}

#[test]
fn mass_transit_has_its_addresses_and_faults_in_the_envelope() {
    let calls = Calls::<AMQP>::default();
    let fields = json!({"content_type": "application/vnd.masstransit+json"});
    let envelope = json!({
        "requestId": "r1", "responseAddress": "rabbitmq://host/shop/back?temporary=true&queue=a/b", "faultAddress": "queue:faults",
        "messageType": ["urn:message:Bank:Pay"], "host": {"assembly": "Shop"},
    });
    let request = calls.request(fields.clone(), envelope.to_string());
    assert_eq!(names(&request), ["masstransit", "Bank:Pay", "Shop"]);
    assert_eq!(
        [&request.reply_to, request.fault_to().unwrap()].map(|it| &*it.address),
        ["back", "faults"]
    );
    let reply = |kind: &str| {
        let message = json!({"exceptions": [{"exceptionType": "System.TimeoutException"}]});
        json!({"requestId": "r1", "responseAddress": null, "messageType": [kind], "message": message}).to_string()
    };
    assert_eq!(
        calls.answer(&request, fields.clone(), reply("urn:message:Bank:Paid")),
        is(Outcome::Success)
    );
    let fault = reply("urn:message:MassTransit:Fault[[Bank:Pay]]");
    assert_eq!(calls.answer(&request, fields, fault), error("System.TimeoutException"));
}

#[test]
fn a_route_can_name_a_users_convention_that_pairs_two_fields() {
    let definition = r#"
        name = "acme"
        request = { id = "body:/ticket", operation = "header:verb", timeout = "header:wait" }
        reply = { id = "header:for", error = { field = "header:status", is_not = [200, 204] }, error_type = "header:status" }"#;
    let convention = Convention::new(toml::from_str(definition).unwrap()).unwrap();
    let rule = RouteRule { convention: Some("acme".into()), ..RouteRule::new("work") };
    let rules =
        RouteRules { conventions: vec![Arc::new(convention)], ..RouteRules::new(vec![rule]) };
    let calls = Calls::<AMQP>(Interpreter::new(&rules));

    let asking = json!({"reply_to": "back", "headers": {"verb": "pay", "wait": "250"}});
    let request = calls.request(asking.clone(), r#"{"ticket": 41}"#);
    assert_eq!(
        (names(&request), request.time_to_live),
        (["acme", "pay", ""], Some(TimeDelta::millis(250)))
    );
    assert_eq!(calls.event("other", asking, r#"{"ticket": 41}"#).call.request, None);
    let reply = |status: i64| json!({"headers": {"for": "41", "status": status}});
    assert_eq!(calls.answer(&request, reply(204), ""), is(Outcome::Success));
    assert_eq!(calls.answer(&request, reply(503), ""), error("503"));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_part_of_an_error_is_a_success(cut in 0.0..1.0, is_compressed: bool, padding in "[ -~]{0,40}") {
        let calls = Calls::<AMQP>::default();
        let request = calls.request(call(json!({"headers": {"nameko.call_id_stack": ["a.b.c"]}})), "");
        let body = format!(r#"{{"result": {}, "error": {{"exc_type": "Broke"}}}}"#, json!(padding)).into_bytes();
        let body = if is_compressed { zlib(&body) } else { body };
        let part = &body[..(body.len() as f64 * cut) as usize];
        prop_assert_ne!(calls.answer(&request, echo(), part), is(Outcome::Success));
    }
}
