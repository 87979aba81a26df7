//! The bodies of JMS map and stream messages, as JSON.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value as Json;

use super::message::{CHAR_TAG, FLOAT_TAG, Kind, STRING_TAG, Value};
use super::wire::Reader;
use super::{CoreError, Result};

/// JSON takes several times the memory of the encoded values.
const LARGEST_BODY: usize = 8 << 20;

/// Returns `None` for a body of another kind, and for one that is malformed or too large.
pub fn to_json(kind: Kind, body: &[u8]) -> Option<String> {
    let mut reader = Reader(body);
    match kind {
        _ if body.len() > LARGEST_BODY => None,
        Kind::Map => map(&mut reader).ok(),
        Kind::Stream => list(&mut reader).ok(),
        _ => None,
    }
}

/// A map is encoded as a message's properties are.
fn map(reader: &mut Reader) -> Result<String> {
    let count = if reader.0.is_empty() { None } else { reader.optional(Reader::length)? };
    let mut json = "{".to_owned();
    for index in 0..count.unwrap_or(0) {
        let key = Json::from(reader.text()?.decode());
        let tag = reader.i8()?;
        let value = shown(tag, Value::read(tag, reader)?);
        json += &format!("{}{key}:{value}", if index > 0 { "," } else { "" });
    }
    Ok(json + "}")
}

/// A stream has the same tags as a map, but its strings are nullable Java strings.
fn list(reader: &mut Reader) -> Result<String> {
    let mut json = "[".to_owned();
    while !reader.0.is_empty() {
        let value = match reader.i8()? {
            STRING_TAG => reader.optional(Reader::string)?.into(),
            0 => return Err(CoreError::Malformed("a stream's value with no type")),
            tag => shown(tag, Value::read(tag, reader)?),
        };
        json += &format!("{}{value}", if json.len() > 1 { "," } else { "" });
    }
    Ok(json + "]")
}

fn shown(tag: i8, value: Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Boolean(flag) => flag.into(),
        Value::Integer(unit) if tag == CHAR_TAG => String::from_utf16_lossy(&[unit as u16]).into(),
        Value::Integer(number) => number.into(),
        Value::Float(number) => {
            // A float keeps its own digits, and JSON has no NaN or infinity.
            let text =
                if tag == FLOAT_TAG { (number as f32).to_string() } else { number.to_string() };
            text.parse().map_or_else(|_| text.into(), Json::Number)
        }
        Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
        Value::Text(text) => text.decode().into(),
    }
}
