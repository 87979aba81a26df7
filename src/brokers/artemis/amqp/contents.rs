//! Converts between encoded AMQP messages and the [`Message`] that users view and edit.
//!
//! The fields of a [`Message`] cannot express every AMQP type, so its `amqp` field also keeps the
//! encoded sections. A send starts from those sections and replaces only what has been edited, so
//! that unedited values keep their exact types.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::brokers::artemis::core::contents::{is_resent, millis, time};
use crate::brokers::artemis::ids::Id;
use crate::model::Timestamp;
use crate::model::message::{BodyType, Header, Message, Transport, Typed};
use crate::protocols::amqp10::message::{
    self, ANNOTATIONS, APPLICATION_PROPERTIES, DATA, Field, HEADER, PROPERTIES, SEQUENCE, Section,
};
use crate::protocols::amqp10::value::{self, LIST, MAP, NULL, STRING, SYMBOL, Value};

/// The AMQP fields that are shown among `properties`, each with the type code that an edited value
/// gets. A field with no type code can be removed but not edited.
const NAMED_FIELDS: [(&str, Field, Option<u8>); 9] = [
    ("user_id", Field(PROPERTIES, 1), None),
    ("to", Field(PROPERTIES, 2), Some(STRING)),
    ("subject", Field(PROPERTIES, 3), Some(STRING)),
    ("reply_to", Field::REPLY_TO, Some(STRING)),
    ("correlation_id", Field::CORRELATION_ID, Some(STRING)),
    ("content_encoding", Field(PROPERTIES, 7), Some(SYMBOL)),
    ("group_id", Field(PROPERTIES, 10), Some(STRING)),
    ("group_sequence", Field(PROPERTIES, 11), None),
    ("reply_to_group_id", Field(PROPERTIES, 12), Some(STRING)),
];
const DEFAULT_PRIORITY: u8 = 4;
const JAVA_OBJECT: &str = "application/x-java-serialized-object";

/// The body's only section, if `Message::body` can hold it exactly: one string or one binary.
fn plain_body<'a>(source: &message::Message<'a>) -> Option<Section<'a>> {
    let mut sections = source.body();
    let only = sections.next().filter(|_| sections.next().is_none())?;
    let is_text = only.value.is_string() && only.value.text().is_some();
    (is_text || only.value.binary().is_some()).then_some(*only)
}

/// Reads everything but the body, so `source` may be only the start of a message.
pub fn read_headers(source: &message::Message) -> Message {
    let number = |field| source.field(field).and_then(Value::integer);
    let headers = source.entries(APPLICATION_PROPERTIES);
    let mut headers: Vec<_> = headers.map(|(name, it)| Header::new(name, it.typed())).collect();
    headers.sort_by(|left, right| left.name.cmp(&right.name));
    let fields =
        NAMED_FIELDS.iter().filter_map(|(name, field, _)| Some((*name, source.field(*field)?)));
    let properties = source.entries(ANNOTATIONS).chain(fields);
    let message_id = source.field(Field::MESSAGE_ID).and_then(Id::from_amqp_message_id);
    Message {
        transport: Some(Transport::Amqp),
        message_id: message_id.map(|id| id.shown().to_string()),
        timestamp: number(Field::CREATION_TIME).and_then(time),
        expires_at: number(Field::EXPIRY_TIME).and_then(time),
        durable: Some(source.field(Field::DURABLE).and_then(Value::boolean).unwrap_or(false)),
        priority: Some(number(Field::PRIORITY).map_or(DEFAULT_PRIORITY, |number| number as u8)),
        content_type: source.field(Field::CONTENT_TYPE).map(Value::shown),
        headers,
        properties: properties.map(|(name, value)| (name.to_owned(), value.shown())).collect(),
        ..Message::default()
    }
}

/// Reads the headers and the body. `source` must be a complete message.
pub fn read(source: &message::Message) -> Message {
    let mut message = read_headers(source);
    set_body(&mut message, source);
    let has_plain_body = plain_body(source).is_some();
    let sections = source.sections.iter().map(|section| {
        let data = if has_plain_body && section.is_body() { &[] } else { section.value.data };
        Section { value: Value { data, ..section.value }, ..*section }.encode()
    });
    message.amqp = Some(BASE64_STANDARD.encode(sections.collect::<Vec<_>>().concat()));
    message
}

fn set_body(message: &mut Message, source: &message::Message) {
    let values: Vec<Value> = source.body().map(|section| section.value).collect();
    let plain = plain_body(source).map(|section| section.value);
    let is_binary = plain.is_some() || source.body().all(|section| section.kind == DATA);
    if let Some(text) = plain.and_then(Value::text) {
        message.body_type = Some(BodyType::Text);
        message.set_text(Some(text.to_owned()));
    } else if values.iter().all(|value| value.code == NULL) {
        message.body_type = Some(BodyType::Plain);
        message.set_text(None);
    } else if is_binary {
        let is_object = message.content_type.as_deref() == Some(JAVA_OBJECT);
        message.body_type = Some(if is_object { BodyType::Object } else { BodyType::Bytes });
        message.set_bytes(&values.iter().map(|value| value.data).collect::<Vec<_>>().concat());
    } else {
        message.body_type = Some(match values[0] {
            value if value.is_map() => BodyType::Map,
            value if value.is_list() || source.section(SEQUENCE).is_some() => BodyType::Stream,
            _ => BodyType::Plain,
        });
        match value::to_json(&values) {
            Some(json) => message.set_text(Some(json)),
            None => {
                message.set_bytes(&source.body().map(Section::encode).collect::<Vec<_>>().concat())
            }
        }
    }
    let implied = message.implied_content_type();
    message.content_type.get_or_insert_with(|| implied.to_owned());
}

/// Removes annotations that name the wrong routing type, for which the broker would discard the
/// message.
pub fn routable(message: &Message, is_multicast: bool) -> Cow<'_, Message> {
    let multicast_values: [(&str, &[&str]); 2] =
        [("x-opt-routing-type", &["0"]), ("x-opt-jms-dest", &["1", "3"])];
    let mut message = Cow::Borrowed(message);
    for (name, values) in multicast_values {
        let says_multicast = message.properties.get(name).map(|it| values.contains(&it.as_str()));
        if says_multicast == Some(!is_multicast) {
            message.to_mut().properties.remove(name);
        }
    }
    message
}

/// The bytes to send, for a message that has an `amqp` field.
pub fn write(message: &Message, now: Timestamp) -> Result<Vec<u8>, String> {
    const DAMAGED: &str = "its `amqp` field is damaged; fetch the message again";
    let encoded = message.amqp.as_deref().unwrap_or_default();
    let encoded = BASE64_STANDARD.decode(encoded).map_err(|_| DAMAGED)?;
    let source = message::Message::read(&encoded);
    if !source.is_well_formed {
        return Err(DAMAGED.to_owned());
    }
    let mut original = read_headers(&source);
    set_body(&mut original, &source);

    let fields = edited_fields(message, &original, now)?;
    let annotations = message
        .properties
        .iter()
        .filter(|(name, _)| NAMED_FIELDS.iter().all(|(field, ..)| field != name))
        .map(|(name, text)| Header::new(name, Typed::String(text.clone())));
    let headers = message.headers.iter().filter(|header| is_resent(&header.name)).cloned();
    let mut bytes = [
        write_fields(&source, HEADER, &fields),
        write_entries(&source, ANNOTATIONS, annotations.collect())?,
        write_fields(&source, PROPERTIES, &fields),
        write_entries(&source, APPLICATION_PROPERTIES, headers.collect())?,
    ]
    .concat();

    let rest = source.sections.iter().filter(|section| section.kind >= DATA);
    let new_body = plain_body(&source).map(|_| message.body_bytes()).transpose()?;
    if new_body.is_none() && message.body != original.body {
        return Err("its body is not one AMQP string or binary, and so cannot be edited; put the \
             body back, or send a new message without `amqp`, `properties` and `bodyType`"
            .to_owned());
    }
    for section in rest {
        let data = new_body.as_deref().filter(|_| section.is_body()).unwrap_or(section.value.data);
        if new_body.is_some() && section.value.is_string() && std::str::from_utf8(data).is_err() {
            return Err("its body is an AMQP string, and is not UTF-8; give text".to_owned());
        }
        bytes.extend(Section { value: Value { data, ..section.value }, ..*section }.encode());
    }
    Ok(bytes)
}

/// The fields that differ from the original's, each with its new encoding.
fn edited_fields(
    message: &Message,
    original: &Message,
    now: Timestamp,
) -> Result<Vec<(Field, Vec<u8>)>, String> {
    let mut edits = Vec::new();
    let mut set = |field, value: Option<Typed>| {
        edits.push((field, value.as_ref().and_then(value::encode_typed).unwrap_or(vec![NULL])));
    };
    let timestamp = |millis: i64| Typed::Timestamp(millis.cast_unsigned());

    if message.durable != original.durable {
        set(Field::DURABLE, Some(Typed::Boolean(message.durable.unwrap_or(true))));
    }
    if message.priority != original.priority {
        set(Field::PRIORITY, message.priority.map(Typed::UnsignedByte));
    }
    if message.message_id != original.message_id {
        set(Field::MESSAGE_ID, message.message_id.clone().map(Typed::String));
    }
    if message.timestamp != original.timestamp {
        set(Field::CREATION_TIME, millis(&message.timestamp)?.map(timestamp));
    }

    // An expiry that has passed would have the broker discard the message.
    let expiry = millis(&message.expires_at)?;
    let kept_expiry = expiry.filter(|at| Timestamp::from_millis(*at) > now);
    if message.expires_at != original.expires_at || kept_expiry != expiry {
        set(Field::EXPIRY_TIME, kept_expiry.map(timestamp));
        set(Field::TIME_TO_LIVE, None);
    }

    let text = |code, text: Option<&String>| {
        text.map_or(vec![NULL], |text| Value { code, data: text.as_bytes() }.encode())
    };
    if message.content_type != original.content_type {
        edits.push((Field::CONTENT_TYPE, text(SYMBOL, message.content_type.as_ref())));
    }

    for (name, field, code) in NAMED_FIELDS {
        let given = message.properties.get(name);
        if given == original.properties.get(name) {
            continue;
        }
        if given.is_some() && code.is_none() {
            return Err(format!(
                "its property {name:?} cannot be edited; put it back, or leave it out"
            ));
        }
        edits.push((field, text(code.unwrap_or(NULL), given)));
    }
    Ok(edits)
}

fn write_fields(source: &message::Message, kind: u8, edits: &[(Field, Vec<u8>)]) -> Vec<u8> {
    let mut items = encoded_items(source, kind);
    for (Field(_, place), encoded) in edits.iter().filter(|(field, _)| field.0 == kind) {
        items.resize(items.len().max(place + 1), vec![NULL]);
        items[*place].clone_from(encoded);
    }
    write_section(source, kind, LIST, &items)
}

/// Encodes a map section. An entry that was not edited keeps its position and its exact type.
fn write_entries(
    source: &message::Message,
    kind: u8,
    mut wanted: Vec<Header>,
) -> Result<Vec<u8>, String> {
    let is_annotation = kind == ANNOTATIONS;
    let mut items = Vec::new();
    for (key, value) in source.section(kind).iter().flat_map(|section| section.value.entries()) {
        let shown = if is_annotation { Typed::String(value.shown()) } else { value.typed() };
        let shown = key.text().map(|name| Header::new(name, shown));
        match wanted.iter().position(|header| Some(header) == shown.as_ref()) {
            Some(place) => drop(wanted.remove(place)),
            None if shown.is_some() => continue,
            // The key is a number, so the entry was never shown. Keep it.
            None => {}
        }
        items.extend([key.encode(), value.encode()]);
    }

    for header in wanted {
        let name = &header.name;
        if is_annotation && !name.starts_with("x-") {
            return Err(format!(
                "AMQP has no property {name:?}; leave it out, or make it a header"
            ));
        }
        let value = value::encode_typed(&header.typed()?).ok_or_else(|| {
            format!("AMQP has no headers of type {}; change the `type` of {name:?}", header.r#type)
        })?;
        let key =
            Value { code: if is_annotation { SYMBOL } else { STRING }, data: name.as_bytes() };
        items.extend([key.encode(), value]);
    }
    Ok(write_section(source, kind, MAP, &items))
}

fn encoded_items(source: &message::Message, kind: u8) -> Vec<Vec<u8>> {
    source.section(kind).iter().flat_map(|it| it.value.items()).map(Value::encode).collect()
}

fn write_section(source: &message::Message, kind: u8, code: u8, items: &[Vec<u8>]) -> Vec<u8> {
    if items == encoded_items(source, kind) {
        return source.section(kind).map(|section| section.encode()).unwrap_or_default();
    }
    [vec![0, 0x53, kind], value::encode_compound(code, items)].concat()
}
