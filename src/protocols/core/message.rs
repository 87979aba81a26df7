//! Core messages, read in place: nothing is copied or decoded until it is asked for.

use std::io::Read;

use bytes::Bytes;

use super::wire::{Reader, Text, Writer};
use super::{CoreError, Result};

/// The most that a body may take in memory, after it is joined and inflated.
pub const MAX_BODY: usize = 32 << 20;
/// A message's first field is its body's length plus this.
pub const BODY_OFFSET: usize = 13;

/// So much of an object message's body holds the names of its class and superclasses.
pub const OBJECT_START: usize = 64 << 10;

const TEXT_MESSAGE: i8 = 3;
pub(super) const FLOAT_TAG: i8 = 8;
pub(super) const STRING_TAG: i8 = 10;
pub(super) const CHAR_TAG: i8 = 11;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The headers and properties, still encoded.
    pub envelope: Bytes,
    /// The body as it was on the wire, so perhaps compressed. `None` if it was discarded, or has
    /// not arrived yet.
    pub body: Option<Bytes>,
    /// 1 at the message's first delivery; 0 when a browser sees the message before that.
    pub delivery_count: i32,
}

/// The kinds of JMS message that have a body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Object,
    Text,
    Bytes,
    Map,
    Stream,
}

impl Kind {
    /// `code` is a message's [`Headers::kind`].
    pub fn of(code: i64) -> Option<Self> {
        const FROM_CODE_2: [Kind; 5] =
            [Kind::Object, Kind::Text, Kind::Bytes, Kind::Map, Kind::Stream];
        FROM_CODE_2.get(usize::try_from(code.checked_sub(2)?).ok()?).copied()
    }
}

#[derive(Clone, Debug)]
pub struct Headers<'a> {
    /// The broker's own id, which changes with every copy.
    pub message_id: i64,
    pub address: Option<Text<'a>>,
    pub user_id: Option<[u8; 16]>,
    pub kind: i8,
    pub is_durable: bool,
    pub priority: i8,
    pub expiration: i64,
    pub timestamp: i64,
    pub properties: Properties<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    /// Any of the whole-number types.
    Integer(i64),
    Float(f64),
    Bytes(&'a [u8]),
    Text(Text<'a>),
}

#[derive(Clone, Debug)]
pub struct Properties<'a> {
    reader: Reader<'a>,
    remaining: usize,
    /// The type of the value that was read last.
    pub tag: i8,
}

impl<'a> Headers<'a> {
    pub fn read(envelope: &'a [u8]) -> Result<Self> {
        let mut reader = Reader(envelope);
        let message_id = reader.i64()?;
        let address = reader.optional(Reader::text)?;
        let user_id = reader.optional(Reader::array)?;
        let kind = reader.i8()?;
        let is_durable = reader.bool()?;
        let expiration = reader.i64()?;
        let timestamp = reader.i64()?;
        let priority = reader.i8()?;
        let remaining = reader.optional(Reader::length)?.unwrap_or(0);
        let properties = Properties { reader, remaining, tag: 0 };
        Ok(Self {
            message_id,
            address,
            user_id,
            kind,
            is_durable,
            priority,
            expiration,
            timestamp,
            properties,
        })
    }
}

impl Message {
    pub fn headers(&self) -> Result<Headers<'_>> {
        Headers::read(&self.envelope)
    }

    pub fn property(&self, name: &str) -> Option<Value<'_>> {
        let mut properties = self.headers().ok()?.properties.map_while(Result::ok);
        properties.find(|(key, _)| key.is(name)).map(|(_, value)| value)
    }

    pub fn kind(&self) -> Option<Kind> {
        Kind::of(self.headers().ok()?.kind.into())
    }

    fn is_compressed(&self) -> bool {
        self.property("_AMQ_LARGE_COMPRESSED") == Some(Value::Boolean(true))
    }

    /// What the application put in the body: text as UTF-8, bytes, or the start of a serialised
    /// object. Returns `None` for a map or a stream, and for a body that is missing, malformed or
    /// over `limit` bytes.
    pub fn payload(&self, limit: usize) -> Option<Bytes> {
        let kind = self.kind();
        let is_object = kind == Some(Kind::Object);
        let mut body = self.body.clone()?;
        if self.is_compressed() {
            let mut inflated = Vec::new();
            let wanted = if is_object { OBJECT_START } else { limit + 1 };
            let mut stream = flate2::read::ZlibDecoder::new(&body[..]).take(wanted as u64);
            // An object's stream may have been cut short on arrival.
            if stream.read_to_end(&mut inflated).is_err() && !is_object {
                return None;
            }
            body = inflated.into();
        }
        match kind {
            // A length comes first, unless no object was set.
            Some(Kind::Object) => Some(body.slice(body.len().min(4)..body.len().min(OBJECT_START))),
            Some(Kind::Map | Kind::Stream) => None,
            _ if body.len() > limit => None,
            Some(Kind::Text) => Some(text_in(&body).ok()?.unwrap_or_default().into()),
            Some(Kind::Bytes) | None => Some(body),
        }
    }

    /// The body as its sender wrote it.
    pub fn plain_body(&self) -> Result<Bytes> {
        const TOO_LARGE: CoreError = CoreError::Malformed("a body of over 32 MiB");
        let body = self.body.as_ref().ok_or(TOO_LARGE)?;
        if !self.is_compressed() {
            return Ok(body.clone());
        }
        let mut inflated = Vec::new();
        let mut stream = flate2::read::ZlibDecoder::new(&body[..]).take(MAX_BODY as u64 + 1);
        match stream.read_to_end(&mut inflated) {
            Ok(..=MAX_BODY) => Ok(inflated.into()),
            Ok(_) => Err(TOO_LARGE),
            Err(_) => Err(CoreError::Malformed("a compressed body that is not a zlib stream")),
        }
    }

    /// The body of a text message, which may be null.
    pub fn text(&self) -> Result<Option<String>> {
        text_in(&self.plain_body()?)
    }
}

fn text_in(body: &[u8]) -> Result<Option<String>> {
    let text = if body.is_empty() { None } else { Reader(body).optional(Reader::text)? };
    Ok(text.map(Text::decode))
}

impl<'a> Properties<'a> {
    /// The bytes after the last property.
    pub fn rest(mut self) -> Result<&'a [u8]> {
        self.by_ref().try_for_each(|property| property.map(drop))?;
        Ok(self.reader.0)
    }

    fn read(&mut self) -> Result<(Text<'a>, Value<'a>)> {
        let reader = &mut self.reader;
        let key = reader.text()?;
        self.tag = reader.i8()?;
        Ok((key, Value::read(self.tag, reader)?))
    }
}

impl<'a> Iterator for Properties<'a> {
    type Item = Result<(Text<'a>, Value<'a>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(self.read().inspect_err(|_| self.remaining = 0))
    }
}

impl<'a> Value<'a> {
    pub(super) fn read(tag: i8, reader: &mut Reader<'a>) -> Result<Self> {
        Ok(match tag {
            0 => Self::Null,
            2 => Self::Boolean(reader.bool()?),
            3 => Self::Integer(reader.i8()?.into()),
            4 => Self::Bytes(reader.bytes()?),
            5 => Self::Integer(i16::from_be_bytes(reader.array()?).into()),
            6 => Self::Integer(reader.i32()?.into()),
            7 => Self::Integer(reader.i64()?),
            FLOAT_TAG => Self::Float(f32::from_be_bytes(reader.array()?).into()),
            9 => Self::Float(f64::from_be_bytes(reader.array()?)),
            STRING_TAG => Self::Text(reader.text()?),
            CHAR_TAG => Self::Integer(u16::from_be_bytes(reader.array()?).into()),
            _ => return Err(CoreError::Malformed("a property of an unknown type")),
        })
    }

    pub fn text(self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.decode()),
            _ => None,
        }
    }

    pub fn integer(self) -> Option<i64> {
        match self {
            Self::Integer(number) => Some(number),
            _ => None,
        }
    }
}

/// Encodes a non-durable text message with text properties, at the lowest priority.
pub fn encode_text(address: &str, body: &str, properties: &[(&str, &str)]) -> Vec<u8> {
    let body = Writer::default().optional(Some(body), Writer::text).0;
    let mut writer = Writer::default().length(body.len() + BODY_OFFSET).raw(&body);
    writer = writer.i64(0).optional(Some(address), Writer::text).absent(1);
    writer = writer.i8(TEXT_MESSAGE).bool(false).i64(0).i64(0).i8(0);
    writer = writer.optional(Some(properties.len()), Writer::length);
    properties
        .iter()
        .fold(writer, |writer, (key, value)| writer.text(key).i8(STRING_TAG).text(value))
        .0
}
