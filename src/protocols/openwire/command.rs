//! The OpenWire commands that bear on a message's way.

use std::ops::RangeInclusive;

use super::message::{self, Fields as MessageFields, Value};
use super::reader::{CONSUMER_ID, ClientId, Encoding, Reader, name};
use crate::protocols::core::message::Kind;
use crate::protocols::traffic::action::{Login, TransactionId};
use crate::protocols::traffic::framer::{Fault, Fields, Parsed};

pub const WIRE_FORMAT_INFO: u8 = 1;
pub const CONNECTION_INFO: u8 = 3;
pub const CONSUMER_INFO: u8 = 5;
pub const TRANSACTION_INFO: u8 = 7;
pub const REMOVE_INFO: u8 = 12;
pub const DISPATCH: u8 = 21;
pub const ACKNOWLEDGE: u8 = 22;
pub const MESSAGES: RangeInclusive<u8> = 23..=29;
pub const RESPONSE: u8 = 30;
pub const EXCEPTION_RESPONSE: u8 = 31;

pub enum Command<'a> {
    Login(Login),
    Consumer { id: u64, is_browser: bool },
    ConsumerClosed(u64),
    Message(Box<MessageStart<'a>>),
    Acknowledge { consumer: u64, kind: u8, last: u64, transaction: Option<TransactionId> },
    Transaction { id: TransactionId, step: u8 },
    Response { command: u32 },
    Other,
}

/// A send or a dispatch, up to the message's body.
pub struct MessageStart<'a> {
    pub fields: MessageFields,
    /// The producer of a send, or the consumer of a dispatch.
    pub client: ClientId<'a>,
    /// The hash of the message's id, by which it is acknowledged.
    pub id: u64,
    pub transaction: Option<TransactionId>,
    /// The command's id, if the sender wants a response.
    pub awaited: Option<u32>,
    pub body_length: usize,
    /// Stands at the start of the body.
    pub reader: Reader<'a>,
}

/// `bytes` start after the command's type.
pub fn read(kind: u8, bytes: &[u8], encoding: Encoding) -> Parsed<Command<'_>> {
    let mut reader = Reader::new(bytes, encoding)?;
    let awaited = base(&mut reader)?;
    Ok(match kind {
        CONNECTION_INFO => {
            reader.connection_id()?;
            let client_id = reader.string()?;
            let _password = reader.string()?;
            let user = reader.string()?.map(name);
            Command::Login(Login { user, name: client_id.map(name), ..Login::default() })
        }
        CONSUMER_INFO => {
            Command::Consumer { id: reader.consumer_id()?.hash(), is_browser: reader.flag()? }
        }
        REMOVE_INFO if reader.object()? == Some(CONSUMER_ID) => {
            Command::ConsumerClosed(reader.consumer_id_fields()?.hash())
        }
        TRANSACTION_INFO => {
            reader.connection_id()?;
            match reader.transaction_id()? {
                Some(id) => Command::Transaction { id, step: reader.bytes.next_u8()? },
                None => Command::Other,
            }
        }
        ACKNOWLEDGE => {
            reader.destination()?;
            let transaction = reader.transaction_id()?;
            let consumer = reader.consumer_id()?.hash();
            let kind = reader.bytes.next_u8()?;
            let _first = reader.message_id()?;
            let last = reader.message_id()?.map_or(0, |id| id.hash());
            Command::Acknowledge { consumer, kind, last, transaction }
        }
        DISPATCH => {
            let consumer = reader.consumer_id()?;
            reader.destination()?;
            // A dispatch with no message ends a browse or a pull.
            let Some(kind) = reader.object()? else { return Ok(Command::Other) };
            let is_marshalled_apart = reader.tight_flag()?;
            if is_marshalled_apart || !MESSAGES.contains(&kind) {
                return Err(Fault::Invalid);
            }
            base(&mut reader)?;
            let start = message_start(kind, reader, None)?;
            Command::Message(Box::new(MessageStart { client: consumer, ..start }))
        }
        RESPONSE | EXCEPTION_RESPONSE => Command::Response { command: reader.bytes.next_u32()? },
        _ if MESSAGES.contains(&kind) => {
            Command::Message(message_start(kind, reader, awaited)?.into())
        }
        _ => Command::Other,
    })
}

/// Returns the command's id if its sender wants a response.
fn base(reader: &mut Reader) -> Parsed<Option<u32>> {
    let id = reader.bytes.next_u32()?;
    Ok(reader.flag()?.then_some(id))
}

fn message_start(kind: u8, mut reader: Reader, awaited: Option<u32>) -> Parsed<MessageStart> {
    const KINDS_FROM_24: [Kind; 5] =
        [Kind::Bytes, Kind::Map, Kind::Object, Kind::Stream, Kind::Text];
    let client = reader.producer_id()?;
    let destination = reader.destination()?;
    let transaction = reader.transaction_id()?;
    let _original_destination = reader.destination()?;
    let id = reader.message_id()?.ok_or(Fault::Invalid)?;
    let _original_transaction = reader.transaction_id()?;
    let _group = (reader.string()?, reader.bytes.next_u32()?);
    let correlation_id = reader.string()?.map(name);
    let _is_persistent = reader.flag()?;
    let fields = MessageFields {
        kind: KINDS_FROM_24.get(usize::from(kind).wrapping_sub(24)).copied(),
        destination,
        message_id: Some(id.shown()),
        correlation_id,
        expiration: reader.long()?,
        priority: reader.bytes.next_u8()?,
        reply_to: reader.destination()?,
        timestamp: reader.long()?,
        is_compressed: false,
    };
    let _type = reader.string()?;
    let body_length = if reader.flag()? { reader.bytes.next_u32()? as usize } else { 0 };
    Ok(MessageStart { fields, client, id: id.hash(), transaction, awaited, body_length, reader })
}

impl<'a> MessageStart<'a> {
    /// Reads on from the end of the body, and returns the marshalled properties. Returns `None` for
    /// an advisory, which has a command in place of a body.
    pub fn read_rest(&mut self, after_body: &'a [u8]) -> Parsed<Option<&'a [u8]>> {
        self.reader.bytes = after_body;
        let properties = self.reader.sequence()?;
        if self.reader.object()?.is_some() {
            return Ok(None);
        }
        let _target_consumer = self.reader.consumer_id()?;
        self.fields.is_compressed = self.reader.flag()?;
        Ok(Some(properties))
    }
}

/// What one end proposes. The command is always in the loose encoding.
pub fn proposed_encoding(mut bytes: &[u8]) -> Parsed<Encoding> {
    let _magic = bytes.next_bytes(8)?;
    let version = bytes.next_u32()?;
    let options = if bytes.next_u8()? != 0 { bytes.next_sized()? } else { &[] };
    let tight = (&b"TightEncodingEnabled"[..], Value::Boolean(true));
    Ok(Encoding { version, is_tight: message::properties(options).any(|option| option == tight) })
}
