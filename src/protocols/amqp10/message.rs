//! The sections of an AMQP message, read in place.

use smallvec::SmallVec;

use super::value::{BINARY, NULL, Value, read_size};

pub const HEADER: u8 = 0x70;
pub const ANNOTATIONS: u8 = 0x72;
pub const PROPERTIES: u8 = 0x73;
pub const APPLICATION_PROPERTIES: u8 = 0x74;
pub const DATA: u8 = 0x75;
pub const SEQUENCE: u8 = 0x76;
pub const VALUE: u8 = 0x77;
pub const FOOTER: u8 = 0x78;
/// The symbolic form of each section's descriptor, in the order of the codes from [`HEADER`] on.
const SECTION_NAMES: [&str; 9] = [
    "amqp:header:list",
    "amqp:delivery-annotations:map",
    "amqp:message-annotations:map",
    "amqp:properties:list",
    "amqp:application-properties:map",
    "amqp:data:binary",
    "amqp:amqp-sequence:list",
    "amqp:amqp-value:*",
    "amqp:footer:map",
];
const MAX_SECTIONS: usize = 100_000;

/// A field of the header or of the properties: its section, and its index in that section's list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field(pub u8, pub usize);

impl Field {
    pub const DURABLE: Self = Self(HEADER, 0);
    pub const PRIORITY: Self = Self(HEADER, 1);
    pub const TIME_TO_LIVE: Self = Self(HEADER, 2);
    pub const DELIVERY_COUNT: Self = Self(HEADER, 4);
    pub const MESSAGE_ID: Self = Self(PROPERTIES, 0);
    pub const USER_ID: Self = Self(PROPERTIES, 1);
    pub const TO: Self = Self(PROPERTIES, 2);
    pub const SUBJECT: Self = Self(PROPERTIES, 3);
    pub const REPLY_TO: Self = Self(PROPERTIES, 4);
    pub const CORRELATION_ID: Self = Self(PROPERTIES, 5);
    pub const CONTENT_TYPE: Self = Self(PROPERTIES, 6);
    pub const CONTENT_ENCODING: Self = Self(PROPERTIES, 7);
    pub const EXPIRY_TIME: Self = Self(PROPERTIES, 8);
    pub const CREATION_TIME: Self = Self(PROPERTIES, 9);
    pub const GROUP_ID: Self = Self(PROPERTIES, 10);
}

#[derive(Clone, Copy, Debug)]
pub struct Section<'a> {
    pub kind: u8,
    pub descriptor: Value<'a>,
    pub value: Value<'a>,
}

impl Section<'_> {
    pub fn encode(&self) -> Vec<u8> {
        [vec![0], self.descriptor.encode(), self.value.encode()].concat()
    }

    pub fn is_body(&self) -> bool {
        (DATA..=VALUE).contains(&self.kind)
    }
}

#[derive(Clone, Debug)]
pub struct Message<'a> {
    pub sections: SmallVec<[Section<'a>; 6]>,
    /// Every byte belongs to one of `sections`.
    pub is_well_formed: bool,
    /// The bytes from the first section that could not be read.
    rest: &'a [u8],
}

impl<'a> Message<'a> {
    /// Reads every complete section, so a truncated message still gives its headers.
    pub fn read(mut bytes: &'a [u8]) -> Self {
        let mut sections = SmallVec::new();
        while !bytes.is_empty() {
            let rest = bytes;
            match read_section(&mut bytes).filter(|_| sections.len() < MAX_SECTIONS) {
                Some(section) => sections.push(section),
                None => return Self { sections, is_well_formed: false, rest },
            }
        }
        Self { sections, is_well_formed: true, rest: &[] }
    }

    pub fn section(&self, kind: u8) -> Option<Section<'a>> {
        self.sections.iter().find(|section| section.kind == kind).copied()
    }

    pub fn field(&self, Field(section, place): Field) -> Option<Value<'a>> {
        self.section(section)?.value.items().nth(place).filter(|value| value.code != NULL)
    }

    /// The named values of the annotations or of the application properties.
    pub fn entries(&self, kind: u8) -> impl Iterator<Item = (&'a str, Value<'a>)> + use<'a> {
        let entries = self.section(kind).into_iter().flat_map(|section| section.value.entries());
        entries.filter_map(|(key, value)| Some((key.text()?, value)))
    }

    pub fn entry(&self, kind: u8, name: &str) -> Option<Value<'a>> {
        self.entries(kind).find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub fn body(&self) -> impl Iterator<Item = &Section<'a>> {
        self.sections.iter().filter(|section| section.is_body())
    }

    /// What there is of a data section in which the message was cut short.
    pub fn start_of_cut_data(&self) -> Option<&'a [u8]> {
        let mut rest = self.rest.strip_prefix(&[0])?;
        let is_data = kind_of(Value::read(&mut rest)?) == Some(DATA);
        // Only a section with a size of four bytes is long enough to be cut.
        rest.strip_prefix(&[BINARY]).filter(|_| is_data)?.get(4..)
    }

    /// Whether Artemis is sure to convert this message for a Core consumer. Core has only flat maps
    /// and lists, and no uuid or timestamp.
    pub fn converts_to_core(&self) -> bool {
        // In a body the broker also refuses unsigned numbers, decimals and symbols.
        let fits_body = |item: Value| {
            item.is_core_primitive()
                && item.unsigned().is_none()
                && !matches!(item.code, 0x74 | 0x84 | 0x94 | 0xa3 | 0xb3)
        };
        let body_converts = self.body().all(|Section { value, .. }| {
            if value.is_map() {
                value.entries().all(|(key, item)| key.is_string() && fits_body(item))
            } else {
                !value.is_list() || value.items().all(|it| fits_body(it) && it.binary().is_none())
            }
        });
        self.is_well_formed
            && body_converts
            && self.entries(APPLICATION_PROPERTIES).all(|(_, value)| value.is_core_primitive())
    }
}

/// A message's bytes from its first body section on. Returns `None` unless they reach that far.
pub fn encoded_body(mut message: &[u8]) -> Option<&[u8]> {
    loop {
        let mut rest = message.strip_prefix(&[0])?;
        if (DATA..=VALUE).contains(&kind_of(Value::read(&mut rest)?)?) {
            return Some(message);
        }
        Value::read(&mut rest)?;
        message = rest;
    }
}

/// Where the content of a message's first body section starts, and its length if it has a size.
pub fn body_start(message: &[u8]) -> Option<(usize, Option<usize>)> {
    let mut rest = &encoded_body(message)?[1..];
    let _descriptor = Value::read(&mut rest)?;
    let code = *rest.split_off_first()?;
    let length = if code >= 0xa0 { Some(read_size(&mut rest, code)?) } else { None };
    Some((message.len() - rest.len(), length))
}

fn read_section<'a>(bytes: &mut &'a [u8]) -> Option<Section<'a>> {
    let (descriptor, value) = Value::read(bytes)?.described()?;
    Some(Section { kind: kind_of(descriptor)?, descriptor, value })
}

fn kind_of(descriptor: Value) -> Option<u8> {
    let kind = match descriptor.text() {
        Some(name) => HEADER + SECTION_NAMES.iter().position(|known| *known == name)? as u8,
        None => descriptor.unsigned()?.try_into().ok()?,
    };
    (HEADER..=FOOTER).contains(&kind).then_some(kind)
}
