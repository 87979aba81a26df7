//! A message's kind and body, as conventions read them.
//!
//! A body is kept only if a convention may ask for it, and a Core body is decoded only once one
//! does. A body that is not kept, or cannot be decoded, is missing and never empty.

use bytes::Bytes;

use crate::model::Name;
use crate::model::conventions::body::MAX_BODY;
use crate::model::conventions::{HeaderValue, Interpreter};
use crate::protocols::amqp10::message::{DATA, Field, Message as AmqpMessage, SEQUENCE};
use crate::protocols::amqp10::value::{NULL, Value};
use crate::protocols::core::message::{self, Kind, Message};
use crate::protocols::core::wire::from_modified_utf8;
use crate::protocols::openwire;

const JAVA_OBJECT: &str = "application/x-java-serialized-object";

#[derive(Debug, Default)]
pub struct Content {
    pub kind: Option<Kind>,
    pub priority: Option<i64>,
    pub content_type: Option<Name>,
    pub content_encoding: Option<Name>,
    body: Option<Box<Body>>,
}

#[derive(Debug)]
enum Body {
    Core(Message),
    Plain(Bytes),
}

/// The built-in conventions read only the class of an object message.
fn is_wanted(kind: Option<Kind>, interpreter: &Interpreter) -> bool {
    kind == Some(Kind::Object) || interpreter.reads_bodies()
}

impl Content {
    pub fn of_core(
        message: &Message,
        headers: &message::Headers,
        interpreter: &Interpreter,
    ) -> Self {
        let kind = Kind::of(headers.kind.into());
        Self {
            kind,
            priority: Some(headers.priority.into()),
            body: is_wanted(kind, interpreter).then(|| Body::Core(message.clone()).into()),
            ..Self::default()
        }
    }

    pub fn of_amqp(message: &AmqpMessage, interpreter: &Interpreter) -> Self {
        let text = |field| message.field(field).and_then(Value::text);
        let content_type = text(Field::CONTENT_TYPE);
        let kind = match message.body().next() {
            _ if content_type == Some(JAVA_OBJECT) => Some(Kind::Object),
            Some(section) if section.kind == SEQUENCE || section.value.is_list() => {
                Some(Kind::Stream)
            }
            Some(section) if section.value.is_map() => Some(Kind::Map),
            Some(section) if section.value.is_string() => Some(Kind::Text),
            Some(section) if section.value.binary().is_some() => Some(Kind::Bytes),
            _ => None,
        };
        let payload = is_wanted(kind, interpreter).then(|| amqp_payload(message, kind)).flatten();
        Self {
            kind,
            priority: message.field(Field::PRIORITY).and_then(Value::integer),
            content_type: content_type.map(Name::from),
            content_encoding: text(Field::CONTENT_ENCODING).map(Name::from),
            body: payload.map(|payload| Body::Plain(payload.into()).into()),
        }
    }

    /// `body` is as much of the body as was kept. A compressed one is not read.
    pub fn of_openwire(
        fields: &openwire::message::Fields,
        body: &[u8],
        interpreter: &Interpreter,
    ) -> Self {
        let payload = match fields.kind {
            _ if fields.is_compressed || !is_wanted(fields.kind, interpreter) => None,
            Some(Kind::Text) => Some(from_modified_utf8(body.get(4..).unwrap_or_default()).into()),
            Some(Kind::Map | Kind::Stream) => None,
            _ => Some(Bytes::copy_from_slice(body)),
        };
        Self {
            kind: fields.kind,
            priority: Some(fields.priority.into()),
            body: payload.map(|payload| Body::Plain(payload).into()),
            ..Self::default()
        }
    }

    /// A listing has no body. It gives the `type` of a Core message, and the content type of an AMQP
    /// one.
    pub fn of_listing(core_type: Option<i64>, content_type: Option<&str>) -> Self {
        let object = (content_type == Some(JAVA_OBJECT)).then_some(Kind::Object);
        let kind = core_type.and_then(Kind::of).or(object);
        Self { kind, content_type: content_type.map(Name::from), ..Self::default() }
    }

    /// Notes that only the start of the message arrived.
    pub fn note_cut(&mut self) {
        self.body.take_if(|_| self.kind != Some(Kind::Object));
    }

    pub fn property(&self, name: &str) -> Option<HeaderValue<'_>> {
        let of_object = (self.kind == Some(Kind::Object)).then_some(JAVA_OBJECT);
        let text = match name {
            "type" => self.kind.map(<&str>::from),
            "content_type" => self.content_type.as_deref().or(of_object),
            "content_encoding" => self.content_encoding.as_deref(),
            "priority" => return self.priority.map(HeaderValue::Number),
            _ => None,
        };
        text.map(HeaderValue::Text)
    }

    /// Of an object message this may be only the start, which names the class.
    pub fn payload(&self) -> Option<Bytes> {
        match self.body.as_deref()? {
            Body::Core(message) => message.payload(MAX_BODY),
            Body::Plain(payload) => Some(payload.clone()),
        }
    }
}

fn amqp_payload(message: &AmqpMessage, kind: Option<Kind>) -> Option<Vec<u8>> {
    if kind == Some(Kind::Object) {
        let whole = message.body().next().and_then(|section| section.value.binary());
        let start = whole.or(message.start_of_cut_data())?;
        return Some(start[..start.len().min(message::OBJECT_START)].to_vec());
    }
    let mut payload = Vec::new();
    for section in message.body() {
        let is_opaque = section.kind == DATA || section.value.binary().is_some();
        if !is_opaque && !section.value.is_string() && section.value.code != NULL {
            return None;
        }
        payload.extend_from_slice(section.value.data);
    }
    (message.is_well_formed && payload.len() <= MAX_BODY).then_some(payload)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::write::ZlibEncoder;

    use super::*;
    use crate::protocols::core::wire::Writer;

    const STREAM: &[u8] = b"\xac\xed\x00\x05\x70";

    fn core(kind: i8, body: Option<&[u8]>, is_compressed: bool) -> Message {
        let headers = Writer::default().i64(1).absent(2).i8(kind).bool(false).i64(0).i64(0).i8(4);
        let properties = headers.optional(Some(1), Writer::length);
        let envelope = properties.text("_AMQ_LARGE_COMPRESSED").i8(2).bool(is_compressed);
        let body = body.map(Bytes::copy_from_slice);
        Message { envelope: envelope.0.into(), body, delivery_count: 1 }
    }

    fn deflated(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn a_core_body_loses_its_framing_and_one_that_cannot_be_read_is_missing() {
        let read =
            |kind, body: &[u8], is_compressed| core(kind, Some(body), is_compressed).payload(100);
        let text = Writer::default().optional(Some("{\"é\"}"), Writer::text).0;
        assert_eq!(read(3, &text, false).unwrap(), "{\"é\"}");
        assert_eq!(read(3, &deflated(&text), true).unwrap(), "{\"é\"}");
        assert_eq!(read(3, &[0], false).unwrap(), "");
        assert_eq!(read(4, b"{}", false).unwrap(), "{}");

        assert_eq!(read(3, &text[..8], false), None);
        assert_eq!(read(4, &[0; 101], false), None);
        assert_eq!(read(4, &deflated(&[0; 101]), true), None);
        assert_eq!(read(4, &deflated(&[0; 50])[..6], true), None);
        assert_eq!(read(5, &[0], false), None);
        assert_eq!(core(4, None, false).payload(100), None);
    }

    #[test]
    fn an_object_is_read_from_its_start_and_no_other_body_is_kept_by_default() {
        let kept = |message: Message| {
            Content::of_core(&message, &message.headers().unwrap(), &Interpreter::default())
                .payload()
        };
        let cut = Writer::default().length(1 << 30).raw(STREAM).0;
        assert_eq!(kept(core(2, Some(&cut), false)).unwrap(), STREAM);
        let compressed = deflated(&[&cut[..], &[0; 1 << 20]].concat());
        assert!(kept(core(2, Some(&compressed[..600]), true)).unwrap().starts_with(STREAM));
        assert_eq!(kept(core(4, Some(b"{}"), false)), None);
    }

    #[test]
    fn an_amqp_body_is_whole_or_missing_unless_it_is_an_object() {
        let read = |bytes: &[u8], kind| amqp_payload(&AmqpMessage::read(bytes), Some(kind));
        let two_sections = b"\x00\x53\x75\xa0\x01{\x00\x53\x75\xa0\x01}";
        assert_eq!(read(two_sections, Kind::Bytes).unwrap(), b"{}");
        assert_eq!(read(b"\x00\x53\x77\xa1\x02{}", Kind::Text).unwrap(), b"{}");
        assert_eq!(read(&two_sections[..11], Kind::Bytes), None);
        assert_eq!(read(b"\x00\x53\x77\xc1\x01\x00", Kind::Map), None);

        let cut = [b"\x00\x53\x75\xb0\x00\x10\x00\x00", STREAM].concat();
        assert_eq!(read(&cut, Kind::Object).unwrap(), STREAM);
        assert_eq!(read(&cut, Kind::Bytes), None);
    }
}
