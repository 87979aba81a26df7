use fe2o3_amqp::types::messaging::message::__private::Serializable;
use fe2o3_amqp::types::messaging::{self, ApplicationProperties, MessageAnnotations, Properties};
use fe2o3_amqp::types::primitives::{OrderedMap, SimpleValue, Timestamp, Uuid, Value};
use proptest::prelude::*;
use serde_json::json;

use super::contents;
use crate::brokers::artemis::view::Fields;
use crate::model;
use crate::model::conventions::Interpreter;
use crate::model::message::{BodyType, Header, Message, Typed};
use crate::model::testing::seeded;
use crate::protocols::amqp10::message::{self, Field};

const NOW: model::Timestamp = model::Timestamp::from_seconds(1_000);
const TWO_DATA_SECTIONS: &[u8] = b"\x00\x53\x75\xa0\x03one\x00\x53\x75\xb0\x00\x00\x00\x03two";

fn map(key: &str, value: Value) -> Value {
    Value::Map(OrderedMap::from_iter([(Value::from(key), value)]))
}

/// Encodes a dead letter with the `fe2o3_amqp` library.
fn encoded(body: Value, property: SimpleValue) -> Vec<u8> {
    let message = messaging::Message::builder()
        .header(messaging::Header::builder().durable(true).build())
        .message_annotations(
            MessageAnnotations::builder().insert("x-opt-ORIG-QUEUE", "work").build(),
        )
        .properties(Properties::builder().message_id(7u64).reply_to("replies").build())
        .application_properties(ApplicationProperties::builder().insert("key", property).build())
        .value(body)
        .build();
    serde_amqp::to_vec(&Serializable(message)).unwrap()
}

/// Reads a message and round-trips it through JSON, as an archive does.
fn shown(bytes: &[u8]) -> Message {
    let message = contents::read(&message::Message::read(bytes));
    serde_json::from_str(&serde_json::to_string(&message).unwrap()).unwrap()
}

fn written(message: &Message) -> Result<Vec<u8>, String> {
    contents::write(message, NOW)
}

#[test]
fn a_nested_body_is_shown_as_json_and_cannot_be_edited() {
    let bytes = encoded(map("a", map("b", 1i32.into())), Uuid::from([0x11; 16]).into());
    let mut message = shown(&bytes);
    assert_eq!(message.body.as_deref(), Some(r#"{"a":{"b":1}}"#));
    assert_eq!(message.body_type, Some(BodyType::Map));
    assert_eq!(message.headers[0].value, "11111111-1111-1111-1111-111111111111");
    assert_eq!(
        json!(message.properties),
        json!({"reply_to": "replies", "x-opt-ORIG-QUEUE": "work"})
    );
    assert_eq!(written(&message).unwrap(), bytes);
    message.body = Some("{}".into());
    assert!(written(&message).unwrap_err().contains("cannot be edited"));
}

#[test]
fn every_section_of_a_body_is_shown_and_kept() {
    let message = shown(TWO_DATA_SECTIONS);
    assert_eq!(message.body.as_deref(), Some("onetwo"));
    assert_eq!(written(&message).unwrap(), TWO_DATA_SECTIONS);
}

#[test]
fn an_edit_changes_only_what_was_edited() {
    let mut message = shown(&encoded("old".into(), Timestamp::from(5).into()));
    message.body = Some("new".repeat(100));
    message.priority = Some(9);
    message.expires_at = Some(model::Timestamp::from_seconds(1).to_iso());
    message.properties.insert("subject".into(), "again".into());
    message.headers.push(Header::new("n", Typed::Int(2)));
    message.headers.push(Header::new("_AMQ_DUPL_ID", Typed::String("seen".into())));
    let bytes = written(&message).unwrap();
    let edited = shown(&bytes);
    message.headers.pop();
    assert_eq!(edited, Message { amqp: edited.amqp.clone(), expires_at: None, ..message });
    assert_eq!(
        message::Message::read(&bytes).field(Field::MESSAGE_ID).unwrap().unsigned(),
        Some(7)
    );
}

#[test]
fn only_flat_messages_are_said_to_convert() {
    let converts =
        |body, property| message::Message::read(&encoded(body, property)).converts_to_core();
    assert!(converts(map("a", 1i32.into()), "text".into()));
    assert!(!converts(map("a", map("b", Value::Null)), "text".into()));
    assert!(!converts(Value::List(vec![Value::List(vec![])]), "text".into()));
    assert!(!converts("text".into(), Uuid::from([0; 16]).into()));
    assert!(!converts("text".into(), Timestamp::from(5).into()));
}

#[test]
fn a_body_too_deep_or_too_long_to_show_is_still_kept() {
    let deep = (0..5_000).fold(vec![0x40], |inner, _| {
        crate::protocols::amqp10::value::encode_compound(0xd0, &[inner])
    });
    let nulls = b"\xf0\x00\x00\x00\x05\xff\xff\xff\xff\x40".to_vec();
    for body in [deep, nulls] {
        let bytes = [b"\x00\x53\x77", &body[..]].concat();
        let message = shown(&bytes);
        assert!(message.is_base64());
        assert_eq!(written(&message).unwrap(), bytes);
    }
}

proptest! {
    #![proptest_config(seeded(1_000))]

    #[test]
    fn a_damaged_message_is_read_without_a_panic(place: prop::sample::Index, byte: u8) {
        let mut bytes = encoded(map("a", Value::List(vec![1.5f64.into()])), Timestamp::from(5).into());
        *place.get_mut(&mut bytes) = byte;
        let source = message::Message::read(&bytes);
        Fields::from_amqp(&source, &Interpreter::default(), NOW);
        prop_assert!(written(&shown(&bytes)).is_ok() || !source.converts_to_core());
    }

    #[test]
    fn what_is_not_edited_is_sent_byte_for_byte(text: String, bytes: Vec<u8>, long: i64, unsigned: u64, double: f64) {
        let bodies = [text.clone().into(), Value::Binary(bytes.into()), long.into(), Value::Null, map(&text, double.into())];
        let properties = [text.into(), unsigned.into(), double.into(), Timestamp::from(long).into(), 'é'.into()];
        for (body, property) in bodies.into_iter().zip(properties) {
            let bytes = encoded(body, property);
            prop_assert_eq!(written(&shown(&bytes)).unwrap(), bytes);
        }
    }
}
