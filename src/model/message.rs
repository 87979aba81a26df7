//! A whole message, as it is shown, sent and archived.

use std::collections::BTreeMap;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use utoipa::ToSchema;

use super::text::as_plain_text;
use super::words;

words! {
    Transport { Core, Jolokia, Amqp, Stream, Kafka }
    BodyEncoding { Text, Base64 }
    /// The kinds of JMS message. The body of the last four is in the broker's own encoding.
    BodyType { Text, Bytes, Map, Stream, Object, Plain }
    /// What a decoded body is.
    BodyFormat { Json, Text, Binary }
    /// JMS has those up to `NULL`.
    HeaderType {
        String, Boolean, Byte, Short, Int, Long, Float, Double, Char, Bytes, Null,
        UnsignedByte, UnsignedShort, UnsignedInt, Timestamp, Decimal, Table, Array,
        /// A string that is not UTF-8.
        RawString,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Header {
    pub name: String,
    #[serde(default = "string")]
    pub r#type: HeaderType,
    /// Bytes are in base64. A number or a boolean may also be sent as text. A table or an array is a list of headers.
    #[serde(default)]
    pub value: Json,
}

fn string() -> HeaderType {
    HeaderType::String
}

/// To send one, only `body` is needed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Message {
    /// The broker's own id, on `node`.
    pub id: Option<String>,
    pub node: Option<String>,
    pub transport: Option<Transport>,
    /// The id as its sender knows it.
    pub message_id: Option<String>,
    /// The flow of the request that this dead letter was.
    pub flow_id: Option<String>,
    /// Where this dead letter came from.
    pub origin: Option<String>,
    pub timestamp: Option<String>,
    pub expires_at: Option<String>,
    /// True unless it says otherwise.
    pub durable: Option<bool>,
    pub priority: Option<u8>,
    pub body_type: Option<BodyType>,
    pub content_type: Option<String>,
    pub body_encoding: Option<BodyEncoding>,
    pub body: Option<String>,
    /// The body is cut short or left out, and `bodyNote` says how to get all of it.
    pub body_truncated: bool,
    pub body_note: Option<String>,
    pub headers: Vec<Header>,
    /// The protocol's own fields that have no place above, such as `reply_to`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub properties: BTreeMap<String, String>,
    /// On Artemis, an AMQP 1.0 message's encoded sections in base64, less a body that `body` holds
    /// exactly. With it, the message is sent over AMQP, and what was not edited keeps its bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amqp: Option<String>,
    /// The id of this dead letter's group. This field and those below are ignored in a send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// The exception's class, or the broker's reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The first line of the error's text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When the message was dead-lettered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub died_at: Option<String>,
    /// This record of a log has been replayed or moved before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replayed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decoded: Option<Decoded>,
    /// A map or a list in the broker's own encoding, as JSON.
    #[serde(skip)]
    pub values: Option<String>,
}

/// A body in readable form. In a list of messages, only its start, on one line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Decoded {
    pub format: BodyFormat,
    /// For people: what the body seems to be.
    pub description: String,
    /// The decompressed text, with JSON laid out. Of a binary body, its readable strings.
    pub text: String,
    /// The first bytes of a binary body, as a hex dump.
    pub hex: Option<String>,
    /// `text` is only the start.
    pub is_cut: bool,
}

/// A header's value, checked against its type.
#[derive(Clone, Debug, PartialEq)]
pub enum Typed {
    String(String),
    Boolean(bool),
    Byte(i8),
    Short(i16),
    Int(i32),
    Long(i64),
    Float(f32),
    Double(f64),
    Char(u16),
    Bytes(Vec<u8>),
    Null,
    UnsignedByte(u8),
    UnsignedShort(u16),
    UnsignedInt(u32),
    /// In the unit that the protocol uses.
    Timestamp(u64),
    Decimal {
        value: u32,
        scale: u8,
    },
    Table(Vec<(String, Typed)>),
    Array(Vec<Typed>),
    RawString(Vec<u8>),
}

impl Header {
    pub fn new(name: impl Into<String>, value: Typed) -> Self {
        // JSON has no NaN or infinity.
        let real = |text: String| {
            text.parse()
                .ok()
                .and_then(serde_json::Number::from_f64)
                .map_or(text.into(), Json::Number)
        };
        let (r#type, value) = match value {
            Typed::String(text) => (HeaderType::String, text.into()),
            Typed::Boolean(flag) => (HeaderType::Boolean, flag.into()),
            Typed::Byte(number) => (HeaderType::Byte, number.into()),
            Typed::Short(number) => (HeaderType::Short, number.into()),
            Typed::Int(number) => (HeaderType::Int, number.into()),
            Typed::Long(number) => (HeaderType::Long, number.into()),
            Typed::Float(number) => (HeaderType::Float, real(number.to_string())),
            Typed::Double(number) => (HeaderType::Double, real(number.to_string())),
            Typed::Char(unit) => (HeaderType::Char, String::from_utf16_lossy(&[unit]).into()),
            Typed::Bytes(bytes) => (HeaderType::Bytes, BASE64_STANDARD.encode(bytes).into()),
            Typed::Null => (HeaderType::Null, Json::Null),
            Typed::UnsignedByte(number) => (HeaderType::UnsignedByte, number.into()),
            Typed::UnsignedShort(number) => (HeaderType::UnsignedShort, number.into()),
            Typed::UnsignedInt(number) => (HeaderType::UnsignedInt, number.into()),
            Typed::Timestamp(number) => (HeaderType::Timestamp, number.into()),
            Typed::Decimal { value, scale } => {
                (HeaderType::Decimal, format!("{value}e-{scale}").into())
            }
            Typed::Table(entries) => (HeaderType::Table, nest(entries.into_iter())),
            Typed::Array(items) => {
                (HeaderType::Array, nest(items.into_iter().map(|item| (String::new(), item))))
            }
            Typed::RawString(bytes) => {
                (HeaderType::RawString, BASE64_STANDARD.encode(bytes).into())
            }
        };
        Self { name: name.into(), r#type, value }
    }

    pub fn text(&self) -> String {
        self.value.as_str().map_or_else(|| self.value.to_string(), str::to_owned)
    }

    /// The value for people. Kafka's headers have no types, so bytes that may be a number are also
    /// shown as one.
    pub fn shown(&self) -> String {
        let Ok(Typed::Bytes(bytes)) = self.typed() else { return self.text() };
        let int =
            <[u8; 4]>::try_from(&bytes[..]).map(|it| format!("int {}", i32::from_be_bytes(it)));
        let long =
            <[u8; 8]>::try_from(&bytes[..]).map(|it| format!("long {}", i64::from_be_bytes(it)));
        int.or(long).map_or(self.text(), |number| format!("{} (as {number})", self.text()))
    }

    pub fn typed(&self) -> Result<Typed, String> {
        let text = self.text();
        let is_scalar = !(self.value.is_null() || self.value.is_array() || self.value.is_object());
        let typed = match self.r#type {
            HeaderType::Null => Some(Typed::Null).filter(|_| self.value.is_null()),
            HeaderType::Table => unnest(&self.value).map(Typed::Table),
            HeaderType::Array => unnest(&self.value)
                .map(|items| Typed::Array(items.into_iter().map(|(_, item)| item).collect())),
            _ if !is_scalar => None,
            HeaderType::UnsignedByte => text.parse().ok().map(Typed::UnsignedByte),
            HeaderType::UnsignedShort => text.parse().ok().map(Typed::UnsignedShort),
            HeaderType::UnsignedInt => text.parse().ok().map(Typed::UnsignedInt),
            HeaderType::Timestamp => text.parse().ok().map(Typed::Timestamp),
            HeaderType::Decimal => text.split_once("e-").and_then(|(value, scale)| {
                Some(Typed::Decimal { value: value.parse().ok()?, scale: scale.parse().ok()? })
            }),
            HeaderType::RawString => BASE64_STANDARD.decode(text).ok().map(Typed::RawString),
            HeaderType::String => Some(Typed::String(text)),
            HeaderType::Boolean => text.parse().ok().map(Typed::Boolean),
            HeaderType::Byte => text.parse().ok().map(Typed::Byte),
            HeaderType::Short => text.parse().ok().map(Typed::Short),
            HeaderType::Int => text.parse().ok().map(Typed::Int),
            HeaderType::Long => text.parse().ok().map(Typed::Long),
            HeaderType::Float => text.parse().ok().map(Typed::Float),
            HeaderType::Double => text.parse().ok().map(Typed::Double),
            HeaderType::Char => <[u16; 1]>::try_from(text.encode_utf16().collect::<Vec<_>>())
                .ok()
                .map(|[unit]| Typed::Char(unit)),
            HeaderType::Bytes => BASE64_STANDARD.decode(text).ok().map(Typed::Bytes),
        };
        let problem = || {
            format!(
                "the value of header {:?} does not fit the type {}; change the value or its `type`",
                self.name, self.r#type
            )
        };
        typed.ok_or_else(problem)
    }
}

/// The types that can be written on one line.
const TYPED_BY_HAND: &str = "string, boolean, byte, short, int, long, float, double, char, bytes, null, \
    unsigned_byte, unsigned_short, unsigned_int, timestamp, decimal, raw_string";

impl FromStr for Header {
    type Err = String;

    /// Parses `name=value` or `name:int=3`. A line that looks mistyped is refused.
    fn from_str(text: &str) -> Result<Self, String> {
        let refusal = |cause: &str| {
            format!(
                "{text:?} {cause}; write name=text or name:type=value, with one of these types: {TYPED_BY_HAND}"
            )
        };
        let (key, value) = text.split_once('=').ok_or_else(|| refusal("has no value"))?;
        let (name, kind) = key.rsplit_once(':').unwrap_or((key, "string"));
        if name.is_empty() {
            return Err(refusal("has no name"));
        }
        if name.trim() != name || kind.trim() != kind {
            return Err(refusal("has a space around its name or type"));
        }
        let r#type =
            kind.parse().ok().filter(|it| !matches!(it, HeaderType::Table | HeaderType::Array));
        let r#type = r#type.ok_or_else(|| {
            refusal(&format!(
                "has the unknown type {kind:?} (if that is part of the name, add :string)"
            ))
        })?;
        let value = if r#type == HeaderType::Null { Json::Null } else { value.into() };
        Ok(Self { name: name.to_owned(), r#type, value })
    }
}

fn nest(entries: impl Iterator<Item = (String, Typed)>) -> Json {
    entries.map(|(name, value)| serde_json::json!(Header::new(name, value))).collect()
}

fn unnest(list: &Json) -> Option<Vec<(String, Typed)>> {
    let entry = |item: &Json| {
        let mut fields = item.as_object()?.clone();
        // An array's items need no name.
        fields.entry("name").or_insert("".into());
        let header = Header::deserialize(Json::Object(fields)).ok()?;
        header.typed().ok().map(|value| (header.name, value))
    };
    list.as_array()?.iter().map(entry).collect()
}

impl Message {
    /// Sets the body: as text if the bytes are plain text, or else in base64. The bytes of a `TEXT`
    /// message always go in base64.
    pub fn set_bytes(&mut self, bytes: &[u8]) {
        match as_plain_text(bytes).filter(|_| self.body_type != Some(BodyType::Text)) {
            Some(text) => self.set_text(Some(text.to_owned())),
            None => {
                self.body = Some(BASE64_STANDARD.encode(bytes));
                self.body_encoding = Some(BodyEncoding::Base64);
            }
        }
    }

    pub fn set_text(&mut self, text: Option<String>) {
        self.body = text;
        self.body_encoding = Some(BodyEncoding::Text);
    }

    pub fn note_truncation(&mut self, note: &str) {
        self.body_truncated = true;
        self.body_note = Some(note.to_owned());
        self.body_encoding.get_or_insert(BodyEncoding::Text);
    }

    pub fn is_base64(&self) -> bool {
        self.body_encoding == Some(BodyEncoding::Base64)
    }

    pub fn body_bytes(&self) -> Result<Vec<u8>, String> {
        let body = self.body.as_deref().unwrap_or_default();
        if self.is_base64() {
            BASE64_STANDARD.decode(body.trim()).map_err(|error| {
                format!("the body is not base64 ({error}); encode it, or set bodyEncoding to TEXT")
            })
        } else {
            Ok(body.as_bytes().to_vec())
        }
    }

    pub fn kind(&self) -> BodyType {
        self.body_type.unwrap_or(if self.is_base64() { BodyType::Bytes } else { BodyType::Text })
    }

    /// The content type to assume when no header gives one.
    pub fn implied_content_type(&self) -> &'static str {
        match self.kind() {
            BodyType::Text => "text/plain",
            BodyType::Object => "application/x-java-serialized-object",
            _ => "application/octet-stream",
        }
    }

    /// Checks that the message can be sent as it is. The error says why not.
    pub fn check(&self) -> Result<(), String> {
        if self.body_truncated {
            return Err("its body is truncated; fetch the whole message by its id, and send that"
                .to_owned());
        }
        self.headers.iter().try_for_each(|header| header.typed().map(drop))?;
        self.body_bytes().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn a_value_that_does_not_fit_its_type_is_refused() {
        let header = |r#type, value: Json| Header { name: "h".into(), r#type, value }.typed();
        assert_eq!(
            header(HeaderType::Long, "9007199254740993".into()),
            Ok(Typed::Long(9_007_199_254_740_993))
        );
        for (kind, value) in [
            (HeaderType::Byte, 128.into()),
            (HeaderType::Int, 1.5.into()),
            (HeaderType::Char, "ab".into()),
            (HeaderType::String, Json::Null),
        ] {
            assert!(header(kind, value).unwrap_err().contains("header \"h\""));
        }
    }

    #[test]
    fn a_mistyped_header_line_is_refused_with_the_list_of_types() {
        for line in
            ["ok:bool=true", "n:integer=3", "m: int=4", "retries = 3", "=x", ":int=1", "n:=1", "n"]
        {
            let refusal = line.parse::<Header>().unwrap_err();
            assert!(
                refusal.contains(line) && refusal.contains("string, boolean, byte"),
                "{refusal}"
            );
        }
        let read = |line: &str| line.parse().map(|it: Header| (it.typed().unwrap(), it.name));
        assert_eq!(read("n:INT=3"), Ok((Typed::Int(3), "n".into())));
        assert_eq!(
            read("urn:id:string= a=b:c"),
            Ok((Typed::String(" a=b:c".into()), "urn:id".into()))
        );
        for kind in TYPED_BY_HAND.split(", ") {
            assert!(format!("n:{kind}=1").parse::<Header>().is_ok(), "{kind}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn bodies_and_headers_come_back_from_json_as_they_were(bytes: Vec<u8>, long: i64, float in prop::num::f32::ANY, double in prop::num::f64::ANY) {
            let values = [Typed::Long(long), Typed::Float(float), Typed::Double(double), Typed::Bytes(bytes.clone()),
                Typed::Table(vec![("inner".into(), Typed::Array(vec![Typed::Decimal { value: long as u32, scale: 2 }, Typed::RawString(bytes.clone())]))])];
            let mut message = Message { headers: values.iter().map(|it| Header::new("h", it.clone())).collect(), ..Message::default() };
            message.set_bytes(&bytes);
            let read: Message = serde_json::from_str(&serde_json::to_string(&message).unwrap()).unwrap();
            prop_assert_eq!(read.body_bytes().unwrap(), bytes);
            let typed: Vec<_> = read.headers.iter().map(|header| header.typed().unwrap()).collect();
            prop_assert_eq!(format!("{typed:?}"), format!("{values:?}"));
        }
    }
}
