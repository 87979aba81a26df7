//! AMQP 1.0 values, read in place, so that a value can be written again byte for byte.
//!
//! Any producer can choose these bytes, so nothing here recurses or allocates without a bound.

use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value as Json;

use crate::model::Timestamp;
use crate::model::message::{Header, Typed};

const DESCRIBED: u8 = 0x00;
pub const NULL: u8 = 0x40;
pub const STRING: u8 = 0xb1;
pub const SYMBOL: u8 = 0xb3;
pub const LIST: u8 = 0xd0;
pub const MAP: u8 = 0xd1;
pub const BINARY: u8 = 0xb0;
const TIMESTAMP: u8 = 0x83;
/// This bit is set in the code of a string, list and so on whose size takes four bytes, not one.
const WIDE: u8 = 0x10;
const MAX_DEPTH: usize = 32;
const LONGEST_JSON: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub code: u8,
    /// What follows the code and the size.
    pub data: &'a [u8],
}

pub(super) fn read_size(bytes: &mut &[u8], code: u8) -> Option<usize> {
    let size = bytes.split_off(..if code & WIDE == 0 { 1 } else { 4 })?;
    Some(size.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}

fn read_data<'a>(bytes: &mut &'a [u8], code: u8) -> Option<&'a [u8]> {
    let length = match code >> 4 {
        0x4 => 0,
        width @ 0x5..=0x9 => 1 << (width - 0x5),
        0xa..=0xf => read_size(bytes, code)?,
        _ => return None,
    };
    bytes.split_off(..length)
}

impl<'a> Value<'a> {
    /// Takes the next value off `bytes`, unless it is malformed or cut short.
    pub fn read(bytes: &mut &'a [u8]) -> Option<Self> {
        let code = *bytes.split_off_first()?;
        if code != DESCRIBED {
            return Some(Self { code, data: read_data(bytes, code)? });
        }
        let start = *bytes;
        let mut values_left = 2usize;
        while values_left > 0 {
            match *bytes.split_off_first()? {
                DESCRIBED => values_left += 1,
                code => {
                    read_data(bytes, code)?;
                    values_left -= 1;
                }
            }
        }
        Some(Self { code, data: &start[..start.len() - bytes.len()] })
    }

    /// Encodes the value with the code that it was read with, or with the wide code if its data no
    /// longer fits a one-byte size.
    pub fn encode(self) -> Vec<u8> {
        let mut bytes = vec![self.code];
        match u8::try_from(self.data.len()) {
            _ if self.code < 0xa0 => {}
            Ok(size) if self.code & WIDE == 0 => bytes.push(size),
            _ => {
                bytes[0] |= WIDE;
                bytes.extend((self.data.len() as u32).to_be_bytes());
            }
        }
        bytes.extend(self.data);
        bytes
    }

    /// The descriptor, and the value that it describes.
    pub fn described(self) -> Option<(Self, Self)> {
        let mut data = Some(self.data).filter(|_| self.code == DESCRIBED)?;
        Some((Self::read(&mut data)?, Self::read(&mut data)?))
    }

    pub fn is_string(self) -> bool {
        self.code | WIDE == STRING
    }

    /// The text of a string or a symbol.
    pub fn text(self) -> Option<&'a str> {
        let is_text = matches!(self.code | WIDE, STRING | SYMBOL);
        is_text.then(|| std::str::from_utf8(self.data).ok())?
    }

    pub fn binary(self) -> Option<&'a [u8]> {
        (self.code | WIDE == BINARY).then_some(self.data)
    }

    pub fn uuid(self) -> Option<uuid::Uuid> {
        uuid::Uuid::from_slice(self.data).ok().filter(|_| self.code == 0x98)
    }

    pub fn boolean(self) -> Option<bool> {
        matches!(self.code, 0x41 | 0x42 | 0x56).then(|| self.code == 0x41 || self.data == [1])
    }

    pub fn unsigned(self) -> Option<u64> {
        matches!(self.code, 0x43 | 0x44 | 0x50 | 0x52 | 0x53 | 0x60 | 0x70 | 0x80)
            .then(|| self.bits())
    }

    /// The value of any integer type that fits an `i64`, or of a timestamp.
    pub fn integer(self) -> Option<i64> {
        match self.code {
            0x51 | 0x54 | 0x55 | 0x61 | 0x71 | 0x81 | TIMESTAMP => {
                let unused = 64 - 8 * self.data.len();
                Some((self.bits() << unused).cast_signed() >> unused)
            }
            _ => self.unsigned()?.try_into().ok(),
        }
    }

    pub fn float(self) -> Option<f64> {
        match self.code {
            0x72 => Some(f32::from_bits(self.bits() as u32).into()),
            0x82 => Some(f64::from_bits(self.bits())),
            _ => None,
        }
    }

    fn bits(self) -> u64 {
        self.data.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    pub fn is_map(self) -> bool {
        self.code | WIDE == MAP
    }

    pub fn is_list(self) -> bool {
        self.code == 0x45 || self.code | WIDE == LIST
    }

    fn is_array(self) -> bool {
        self.code | WIDE == 0xf0
    }

    /// The items of a list or an array, or a map's keys and values in turn.
    pub fn items(self) -> impl Iterator<Item = Self> {
        let mut data = if self.code >= 0xc0 { self.data } else { &[] };
        let count = read_size(&mut data, self.code).unwrap_or(0);
        while self.is_array() && data.first() == Some(&DESCRIBED) {
            data = &data[1..];
            Self::read(&mut data);
        }
        let shared_code = if self.is_array() { data.split_off_first().copied() } else { None };
        let items = std::iter::from_fn(move || match shared_code {
            Some(code) => Some(Self { code, data: read_data(&mut data, code)? }),
            None => Self::read(&mut data),
        });
        // An array of nulls takes no bytes whatever its count, so the count needs its own limit.
        items.take(count.min(LONGEST_JSON))
    }

    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let mut items = self.items();
        std::iter::from_fn(move || Some((items.next()?, items.next()?)))
    }

    /// Whether Artemis's Core protocol has a primitive type for this value.
    pub fn is_core_primitive(self) -> bool {
        self.code != DESCRIBED && self.code < 0xc0 && !matches!(self.code, 0x45 | TIMESTAMP | 0x98)
    }

    /// Converts the value to a header's value. A type that headers lack becomes a string.
    pub fn typed(self) -> Typed {
        self.scalar().unwrap_or_else(|| {
            Typed::String(to_json(&[self]).unwrap_or_else(|| BASE64_STANDARD.encode(self.data)))
        })
    }

    fn scalar(self) -> Option<Typed> {
        let number = self.integer();
        Some(match self.code {
            NULL => Typed::Null,
            0x41 | 0x42 | 0x56 => Typed::Boolean(self.boolean()?),
            0x50 => Typed::UnsignedByte(number? as u8),
            0x60 => Typed::UnsignedShort(number? as u16),
            0x43 | 0x52 | 0x70 => Typed::UnsignedInt(number? as u32),
            0x51 => Typed::Byte(number? as i8),
            0x61 => Typed::Short(number? as i16),
            0x54 | 0x71 => Typed::Int(number? as i32),
            TIMESTAMP if number? >= 0 => Typed::Timestamp(self.bits()),
            0x44 | 0x53 | 0x55 | 0x80 | 0x81 | TIMESTAMP => {
                number.map_or_else(|| Typed::String(self.bits().to_string()), Typed::Long)
            }
            0x72 => Typed::Float(f32::from_bits(self.bits() as u32)),
            0x82 => Typed::Double(f64::from_bits(self.bits())),
            0x73 => Typed::String(char::from_u32(self.bits() as u32)?.into()),
            0x98 => Typed::String(self.uuid()?.to_string()),
            0x74 | 0x84 | 0x94 | 0xa0 | BINARY => Typed::Bytes(self.data.to_vec()),
            _ => Typed::String(self.text()?.to_owned()),
        })
    }

    /// The value as text for display, with no quotes around a string.
    pub fn shown(self) -> String {
        Header::new("", self.typed()).text()
    }

    fn write_json(self, json: &mut String, depth: usize) -> Option<()> {
        if depth > MAX_DEPTH || json.len() > LONGEST_JSON {
            return None;
        }
        if let Some((_, value)) = self.described() {
            return value.write_json(json, depth + 1);
        }
        if self.is_map() {
            json.push('{');
            for (index, (key, value)) in self.entries().enumerate() {
                let key = Header::new("", key.scalar()?).text();
                write!(json, "{}{}:", if index > 0 { "," } else { "" }, Json::from(key)).ok()?;
                value.write_json(json, depth + 1)?;
            }
            json.push('}');
        } else if self.is_list() || self.is_array() {
            write_list(self.items(), json, depth)?;
        } else if let Some(millis) = self.integer().filter(|_| self.code == TIMESTAMP) {
            write!(json, "\"{}\"", Timestamp::from_millis(millis).to_iso()).ok()?;
        } else {
            write!(json, "{}", Header::new("", self.scalar()?).value).ok()?;
        }
        Some(())
    }
}

fn write_list<'a>(
    items: impl Iterator<Item = Value<'a>>,
    json: &mut String,
    depth: usize,
) -> Option<()> {
    json.push('[');
    for (index, item) in items.enumerate() {
        json.push_str(if index > 0 { "," } else { "" });
        item.write_json(json, depth + 1)?;
    }
    json.push(']');
    Some(())
}

/// One value as JSON, or several as a list. Returns `None` if that would be too deep or too long.
pub fn to_json(values: &[Value]) -> Option<String> {
    let mut json = String::new();
    match values {
        [value] => value.write_json(&mut json, 0)?,
        _ => write_list(values.iter().copied(), &mut json, 0)?,
    }
    Some(json)
}

/// Encodes a list or a map from its encoded items. `code` is [`LIST`] or [`MAP`].
pub fn encode_compound(code: u8, items: &[Vec<u8>]) -> Vec<u8> {
    let data = [&(items.len() as u32).to_be_bytes()[..], &items.concat()].concat();
    Value { code, data: &data }.encode()
}

/// Encodes a header's value. Returns `None` for the types that only other brokers have.
pub fn encode_typed(value: &Typed) -> Option<Vec<u8>> {
    let encode = |code, data: &[u8]| Some(Value { code, data }.encode());
    match value {
        Typed::Null => encode(NULL, &[]),
        Typed::Boolean(flag) => encode(if *flag { 0x41 } else { 0x42 }, &[]),
        Typed::UnsignedByte(number) => encode(0x50, &number.to_be_bytes()),
        Typed::UnsignedShort(number) => encode(0x60, &number.to_be_bytes()),
        Typed::UnsignedInt(number) => encode(0x70, &number.to_be_bytes()),
        Typed::Byte(number) => encode(0x51, &number.to_be_bytes()),
        Typed::Short(number) => encode(0x61, &number.to_be_bytes()),
        Typed::Int(number) => encode(0x71, &number.to_be_bytes()),
        Typed::Long(number) => encode(0x81, &number.to_be_bytes()),
        Typed::Float(number) => encode(0x72, &number.to_be_bytes()),
        Typed::Double(number) => encode(0x82, &number.to_be_bytes()),
        Typed::Char(unit) => encode(0x73, &u32::from(*unit).to_be_bytes()),
        Typed::Timestamp(millis) => encode(TIMESTAMP, &millis.to_be_bytes()),
        Typed::Bytes(bytes) => encode(BINARY, bytes),
        Typed::String(text) => encode(STRING, text.as_bytes()),
        Typed::Decimal { .. } | Typed::Table(_) | Typed::Array(_) | Typed::RawString(_) => None,
    }
}
