//! OpenWire's primitive values and ids, in both of its encodings.
//!
//! The loose encoding writes each flag as a byte. The tight one gathers a command's flags at its
//! start, and uses them to shorten numbers too.

use super::message::Destination;
use crate::model::Name;
use crate::model::ids::{hash, mix};
use crate::protocols::core::wire::from_modified_utf8;
use crate::protocols::traffic::action::TransactionId;
use crate::protocols::traffic::framer::{Fault, Fields, Parsed};

const QUEUE: u8 = 100;
const TOPIC: u8 = 101;
const TEMPORARY_QUEUE: u8 = 102;
const TEMPORARY_TOPIC: u8 = 103;
const MESSAGE_ID: u8 = 110;
const LOCAL_TRANSACTION: u8 = 111;
const XA_TRANSACTION: u8 = 112;
const CONNECTION_ID: u8 = 120;
pub const CONSUMER_ID: u8 = 122;
const PRODUCER_ID: u8 = 123;
/// From this version on, a message id may have a text of its own.
const HAS_TEXT_VIEW: u32 = 10;

/// What a connection's two ends have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub version: u32,
    pub is_tight: bool,
}

pub struct Reader<'a> {
    pub bytes: &'a [u8],
    encoding: Encoding,
    flags: &'a [u8],
    flags_read: usize,
}

/// A producer's or a consumer's id.
#[derive(Clone, Copy, Default)]
pub struct ClientId<'a> {
    connection: &'a [u8],
    pub session: i64,
    value: i64,
}

impl ClientId<'_> {
    pub fn hash(self) -> u64 {
        mix(hash(self.session as u64, self.connection), self.value as u64)
    }
}

#[derive(Clone, Copy)]
pub struct MessageId<'a> {
    text: Option<&'a [u8]>,
    producer: ClientId<'a>,
    sequence: i64,
}

impl MessageId<'_> {
    pub fn hash(self) -> u64 {
        mix(self.producer.hash(), self.sequence as u64)
    }

    /// The id as `getJMSMessageID` gives it.
    pub fn shown(self) -> Name {
        let Self { text, producer: ClientId { connection, session, value }, sequence } = self;
        match text {
            Some(text) if text.starts_with(b"ID:") => name(text),
            Some(text) => format!("ID:{}", name(text)).into(),
            None => format!("{}:{session}:{value}:{sequence}", String::from_utf8_lossy(connection))
                .into(),
        }
    }
}

pub fn name(text: &[u8]) -> Name {
    std::str::from_utf8(text).map_or_else(|_| from_modified_utf8(text).into(), Name::from)
}

/// A message id that was marshalled on its own, in whichever encoding its sender used.
pub fn marshalled_message_id(bytes: &[u8]) -> Option<Name> {
    let [_, _, _, _, MESSAGE_ID, fields @ ..] = bytes else { return None };
    let encodings = [HAS_TEXT_VIEW, 1]
        .into_iter()
        .flat_map(|version| [true, false].map(|is_tight| Encoding { version, is_tight }));
    let mut ids = encodings.filter_map(|encoding| {
        let mut reader = Reader::new(fields, encoding).ok()?;
        reader.message_id_fields().ok().filter(|_| reader.bytes.is_empty())
    });
    ids.next().map(MessageId::shown)
}

impl<'a> Reader<'a> {
    /// `bytes` start after a command's type.
    pub fn new(mut bytes: &'a [u8], encoding: Encoding) -> Parsed<Self> {
        let length = match encoding.is_tight.then(|| bytes.next_u8()).transpose()? {
            Some(0xc0) => bytes.next_u8()?.into(),
            Some(0x80) => bytes.next_u16()?,
            length => length.unwrap_or(0).into(),
        };
        Ok(Self { flags: bytes.next_bytes(length.into())?, bytes, encoding, flags_read: 0 })
    }

    pub fn flag(&mut self) -> Parsed<bool> {
        if !self.encoding.is_tight {
            let byte = self.bytes.next_u8()?;
            return if byte <= 1 { Ok(byte == 1) } else { Err(Fault::Invalid) };
        }
        let byte = self.flags.get(self.flags_read / 8).ok_or(Fault::Invalid)?;
        let is_set = byte >> (self.flags_read % 8) & 1 != 0;
        self.flags_read += 1;
        Ok(is_set)
    }

    /// A flag that only the tight encoding has.
    pub fn tight_flag(&mut self) -> Parsed<bool> {
        Ok(self.encoding.is_tight && self.flag()?)
    }

    pub fn long(&mut self) -> Parsed<i64> {
        let size = if self.encoding.is_tight { (self.flag()?, self.flag()?) } else { (true, true) };
        Ok(match size {
            (true, true) => self.bytes.next_u64()? as i64,
            (true, false) => self.bytes.next_u32()?.into(),
            (false, true) => self.bytes.next_u16()?.into(),
            (false, false) => 0,
        })
    }

    /// A string's bytes, which are not decoded.
    pub fn string(&mut self) -> Parsed<Option<&'a [u8]>> {
        if !self.flag()? {
            return Ok(None);
        }
        let _is_ascii = self.tight_flag()?;
        let length = self.bytes.next_u16()?;
        self.bytes.next_bytes(length.into()).map(Some)
    }

    pub fn sequence(&mut self) -> Parsed<&'a [u8]> {
        if self.flag()? { self.bytes.next_sized() } else { Ok(&[]) }
    }

    /// The type of a nested object, or `None` for a null.
    pub fn object(&mut self) -> Parsed<Option<u8>> {
        self.flag()?.then(|| self.bytes.next_u8()).transpose()
    }

    /// Whether there is a nested object, which must be of type `kind`.
    fn has(&mut self, kind: u8) -> Parsed<bool> {
        match self.object()? {
            Some(other) if other != kind => Err(Fault::Invalid),
            found => Ok(found.is_some()),
        }
    }

    pub fn destination(&mut self) -> Parsed<Option<Destination>> {
        let Some(kind) = self.object()? else { return Ok(None) };
        if !(QUEUE..=TEMPORARY_TOPIC).contains(&kind) {
            return Err(Fault::Invalid);
        }
        Ok(self.string()?.map(|text| Destination {
            name: name(text),
            is_topic: matches!(kind, TOPIC | TEMPORARY_TOPIC),
            is_temporary: kind >= TEMPORARY_QUEUE,
        }))
    }

    pub fn connection_id(&mut self) -> Parsed<()> {
        self.has(CONNECTION_ID)?.then(|| self.string()).transpose().map(drop)
    }

    pub fn consumer_id(&mut self) -> Parsed<ClientId<'a>> {
        if self.has(CONSUMER_ID)? { self.consumer_id_fields() } else { Ok(ClientId::default()) }
    }

    pub fn consumer_id_fields(&mut self) -> Parsed<ClientId<'a>> {
        let connection = self.string()?.unwrap_or_default();
        Ok(ClientId { connection, session: self.long()?, value: self.long()? })
    }

    pub fn producer_id(&mut self) -> Parsed<ClientId<'a>> {
        if !self.has(PRODUCER_ID)? {
            return Ok(ClientId::default());
        }
        let connection = self.string()?.unwrap_or_default();
        Ok(ClientId { connection, value: self.long()?, session: self.long()? })
    }

    pub fn message_id(&mut self) -> Parsed<Option<MessageId<'a>>> {
        self.has(MESSAGE_ID)?.then(|| self.message_id_fields()).transpose()
    }

    fn message_id_fields(&mut self) -> Parsed<MessageId<'a>> {
        let text = if self.encoding.version >= HAS_TEXT_VIEW { self.string()? } else { None };
        let id = MessageId { text, producer: self.producer_id()?, sequence: self.long()? };
        let _broker_sequence = self.long()?;
        Ok(id)
    }

    pub fn transaction_id(&mut self) -> Parsed<Option<TransactionId>> {
        Ok(Some(match self.object()? {
            None => return Ok(None),
            Some(LOCAL_TRANSACTION) => {
                let number = self.long()?;
                self.connection_id()?;
                TransactionId::Local(number as u64)
            }
            Some(XA_TRANSACTION) => {
                let _format = self.bytes.next_u32()?;
                TransactionId::Global(hash(hash(0, self.sequence()?), self.sequence()?))
            }
            Some(_) => return Err(Fault::Invalid),
        }))
    }
}
