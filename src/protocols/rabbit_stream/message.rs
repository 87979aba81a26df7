//! The AMQP 1.0 message format, in which streams keep their messages.

use bytes::{Buf, BufMut, Bytes};

use super::wire::{Malformed, Result, put_bytes, take};
use crate::model::Timestamp;
use crate::model::message::{Header, Message, Typed};
use crate::model::text::show_binary;

const MAX_DEPTH: usize = 16;
/// The most values in one message. A value can take no bytes at all, so the message's size does not
/// bound their number.
const MAX_VALUES: usize = 10_000;

const HEADER: u8 = 0x70;
const ANNOTATIONS: u8 = 0x72;
const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;
const SEQUENCE: u8 = 0x76;
const VALUE: u8 = 0x77;

const DESCRIBED: u8 = 0x00;
const SMALL_UNSIGNED_LONG: u8 = 0x53;
const LIST: u8 = 0xd0;
const MAP: u8 = 0xd1;
const SYMBOL: u8 = 0xb3;

/// The fields of the properties section, in order.
const FIELDS: [&str; 13] = [
    "message_id",
    "user_id",
    "to",
    "subject",
    "reply_to",
    "correlation_id",
    "content_type",
    "content_encoding",
    "absolute_expiry_time",
    "creation_time",
    "group_id",
    "group_sequence",
    "reply_to_group_id",
];

struct Reader {
    values_left: usize,
}

impl Reader {
    fn value(&mut self, bytes: &mut Bytes, depth: usize) -> Result<Typed> {
        let code = bytes.try_get_u8()?;
        self.value_of(code, bytes, depth)
    }

    fn value_of(&mut self, code: u8, bytes: &mut Bytes, depth: usize) -> Result<Typed> {
        self.values_left =
            self.values_left.checked_sub(1).filter(|_| depth < MAX_DEPTH).ok_or(Malformed)?;
        // From 0xa0 on, a code whose first hex digit is odd has a four-byte size.
        let size = |bytes: &mut Bytes| {
            Result::Ok(if code & 0x10 == 0 {
                bytes.try_get_u8()?.into()
            } else {
                bytes.try_get_u32()? as usize
            })
        };
        let sized = |bytes: &mut Bytes| size(bytes).and_then(|length| take(bytes, length));
        let unsigned = |number: u64| {
            number.try_into().map_or_else(|_| Typed::String(number.to_string()), Typed::Long)
        };
        Ok(match code {
            DESCRIBED => self.value(bytes, depth + 1).and_then(|_| self.value(bytes, depth + 1))?,
            0x40 => Typed::Null,
            0x41 | 0x42 => Typed::Boolean(code == 0x41),
            0x43 => Typed::UnsignedInt(0),
            0x44 => Typed::Long(0),
            0x45 => Typed::Array(Vec::new()),
            0x50 => Typed::UnsignedByte(bytes.try_get_u8()?),
            0x51 => Typed::Byte(bytes.try_get_i8()?),
            0x52 => Typed::UnsignedInt(bytes.try_get_u8()?.into()),
            SMALL_UNSIGNED_LONG => Typed::Long(bytes.try_get_u8()?.into()),
            0x54 => Typed::Int(bytes.try_get_i8()?.into()),
            0x55 => Typed::Long(bytes.try_get_i8()?.into()),
            0x56 => Typed::Boolean(bytes.try_get_u8()? != 0),
            0x60 => Typed::UnsignedShort(bytes.try_get_u16()?),
            0x61 => Typed::Short(bytes.try_get_i16()?),
            0x70 => Typed::UnsignedInt(bytes.try_get_u32()?),
            0x71 => Typed::Int(bytes.try_get_i32()?),
            0x72 => Typed::Float(bytes.try_get_f32()?),
            0x73 => Typed::String(char::from_u32(bytes.try_get_u32()?).ok_or(Malformed)?.into()),
            0x74 | 0x84 | 0x94 => Typed::Bytes(take(bytes, 4 << ((code >> 4) - 7))?.to_vec()),
            0x80 => unsigned(bytes.try_get_u64()?),
            0x81 => Typed::Long(bytes.try_get_i64()?),
            0x82 => Typed::Double(bytes.try_get_f64()?),
            0x83 => Typed::Timestamp(bytes.try_get_u64()?),
            0x98 => Typed::String(uuid::Uuid::from_u128(bytes.try_get_u128()?).to_string()),
            0xa0 | 0xb0 => Typed::Bytes(sized(bytes)?.to_vec()),
            0xa1 | 0xb1 | 0xa3 | SYMBOL => String::from_utf8(sized(bytes)?.to_vec())
                .map_or_else(|error| Typed::RawString(error.into_bytes()), Typed::String),
            0xc0 | LIST | 0xc1 | MAP | 0xe0 | 0xf0 => {
                let mut inner = sized(bytes)?;
                let count = size(&mut inner)?;
                let mut shared = None;
                while code >= 0xe0 && shared.is_none_or(|code| code == DESCRIBED) {
                    if shared.is_some() {
                        // Skip the descriptor of the array's items.
                        self.value(&mut inner, depth + 1)?;
                    }
                    shared = Some(inner.try_get_u8()?);
                }
                let items = (0..count).map(|_| match shared {
                    Some(code) => self.value_of(code, &mut inner, depth + 1),
                    None => self.value(&mut inner, depth + 1),
                });
                let items = items.collect::<Result<Vec<Typed>>>()?;
                match code & 1 {
                    0 => Typed::Array(items),
                    _ => Typed::Table(
                        items
                            .as_chunks()
                            .0
                            .iter()
                            .map(|[key, value]| (as_text(key.clone()), value.clone()))
                            .collect(),
                    ),
                }
            }
            _ => return Err(Malformed),
        })
    }
}

fn as_text(value: Typed) -> String {
    match value {
        Typed::Bytes(bytes) => show_binary(&bytes),
        other => Header::new("", other).text(),
    }
}

/// Returns the message without its body, and the body. A body that is a list or a map is returned
/// as JSON.
pub fn decode(mut bytes: Bytes) -> Result<(Message, Vec<u8>)> {
    let mut message = Message::default();
    let mut body = Vec::new();
    let mut reader = Reader { values_left: MAX_VALUES };
    while !bytes.is_empty() {
        let (DESCRIBED, Typed::Long(section)) = (bytes.try_get_u8()?, reader.value(&mut bytes, 0)?)
        else {
            return Err(Malformed);
        };
        match (u8::try_from(section).map_err(|_| Malformed)?, reader.value(&mut bytes, 0)?) {
            (HEADER, Typed::Array(fields)) => {
                message.priority = if let Some(Typed::UnsignedByte(priority)) = fields.get(1) {
                    Some(*priority)
                } else {
                    None
                };
            }
            (ANNOTATIONS | APPLICATION_PROPERTIES, Typed::Table(entries)) => {
                message
                    .headers
                    .extend(entries.into_iter().map(|(name, value)| Header::new(name, value)));
            }
            (PROPERTIES, Typed::Array(fields)) => {
                let given = FIELDS.iter().zip(fields).filter(|(_, value)| *value != Typed::Null);
                message.properties =
                    given.map(|(name, value)| ((*name).to_owned(), as_text(value))).collect();
            }
            (DATA | VALUE, Typed::Bytes(data) | Typed::RawString(data)) => body.extend(data),
            (DATA | SEQUENCE | VALUE, other) => body.extend(as_text(other).bytes()),
            _ => {}
        }
    }

    message.message_id = message.properties.remove("message_id");
    message.content_type = message.properties.remove("content_type");
    let created = message.properties.get("creation_time").and_then(|millis| millis.parse().ok());
    message.timestamp = created.map(|millis| Timestamp::from_millis(millis).to_iso());
    Ok((message, body))
}

type Problem<T> = std::result::Result<T, String>;

fn variable(code: u8, content: &[u8]) -> Vec<u8> {
    let mut bytes = vec![code];
    put_bytes(&mut bytes, content);
    bytes
}

fn compound(code: u8, items: &[Vec<u8>]) -> Vec<u8> {
    variable(code, &[&(items.len() as u32).to_be_bytes()[..], &items.concat()].concat())
}

fn simple(value: Typed) -> Option<Vec<u8>> {
    let fixed = |code: u8, content: &[u8]| [&[code], content].concat();
    Some(match value {
        Typed::Null => vec![0x40],
        Typed::Boolean(flag) => vec![0x56, flag.into()],
        Typed::UnsignedByte(number) => vec![0x50, number],
        Typed::Byte(number) => fixed(0x51, &number.to_be_bytes()),
        Typed::UnsignedShort(number) => fixed(0x60, &number.to_be_bytes()),
        Typed::Short(number) => fixed(0x61, &number.to_be_bytes()),
        Typed::UnsignedInt(number) => fixed(0x70, &number.to_be_bytes()),
        Typed::Int(number) => fixed(0x71, &number.to_be_bytes()),
        Typed::Float(number) => fixed(0x72, &number.to_be_bytes()),
        Typed::Char(unit) => fixed(0x73, &u32::from(unit).to_be_bytes()),
        Typed::Long(number) => fixed(0x81, &number.to_be_bytes()),
        Typed::Double(number) => fixed(0x82, &number.to_be_bytes()),
        Typed::Timestamp(millis) => fixed(0x83, &millis.to_be_bytes()),
        Typed::Bytes(bytes) => variable(0xb0, &bytes),
        Typed::String(text) => variable(0xb1, text.as_bytes()),
        Typed::Decimal { .. } | Typed::Table(_) | Typed::Array(_) | Typed::RawString(_) => {
            return None;
        }
    })
}

fn field(name: &str, text: Option<&String>) -> Option<Vec<u8>> {
    let Some(text) = text else { return simple(Typed::Null) };
    match name {
        "user_id" => simple(Typed::Bytes(text.clone().into_bytes())),
        "content_type" | "content_encoding" => Some(variable(SYMBOL, text.as_bytes())),
        "absolute_expiry_time" | "creation_time" => simple(Typed::Timestamp(text.parse().ok()?)),
        "group_sequence" => simple(Typed::UnsignedInt(text.parse().ok()?)),
        _ => simple(Typed::String(text.clone())),
    }
}

pub fn encode(message: &Message) -> Problem<Vec<u8>> {
    if let Some(name) = message.properties.keys().find(|name| !FIELDS.contains(&name.as_str())) {
        return Err(format!(
            "a stream's messages have no property {name:?}; leave it out, or make it a header"
        ));
    }

    let fields = FIELDS.iter().map(|name| {
        let own = match *name {
            "message_id" => message.message_id.as_ref(),
            "content_type" => message.content_type.as_ref(),
            _ => None,
        };
        field(name, own.or(message.properties.get(*name)))
            .ok_or_else(|| format!("its {name} is not a whole number; give one"))
    });

    let mut entries = Vec::new();
    for header in &message.headers {
        let unfit = || {
            format!(
                "a stream cannot hold the {} header {:?}; make it a STRING",
                header.r#type, header.name
            )
        };
        entries.extend([
            variable(0xb1, header.name.as_bytes()),
            simple(header.typed()?).ok_or_else(unfit)?,
        ]);
    }

    let sections = [
        (PROPERTIES, compound(LIST, &fields.collect::<Problem<Vec<_>>>()?)),
        (APPLICATION_PROPERTIES, compound(MAP, &entries)),
        (DATA, variable(0xb0, &message.body_bytes()?)),
    ];
    let mut bytes = Vec::new();
    for (section, value) in sections {
        bytes.put_slice(&[DESCRIBED, SMALL_UNSIGNED_LONG, section]);
        bytes.extend(value);
    }
    Ok(bytes)
}
