//! Encodes the Core packets that the agent sends, and decodes the ones that it understands.

use bytes::Bytes;

use super::message::{BODY_OFFSET, Message};
use super::wire::{Reader, Writer};
use super::{CoreError, Result};

pub const HANDSHAKE: &[u8] = b"ARTEMIS";
pub const CONNECTION_CHANNEL: i64 = 0;
pub const LOGIN_CHANNEL: i64 = 1;
pub const FIRST_SESSION_CHANNEL: i64 = 10;
pub const RECEIVE: i8 = 75;

const VERSION: i32 = 131;
/// The large-message threshold, and the size of the chunks in which large messages are delivered.
const LARGE_MESSAGE_SIZE: i32 = 100 * 1024;
const MULTICAST: i8 = 0;
const ANYCAST: i8 = 1;

/// A queue that lives no longer than our connection, and takes nothing while we do not read it.
#[derive(Clone, Copy, Debug)]
pub struct TemporaryQueue<'a> {
    pub address: &'a str,
    pub name: &'a str,
    pub filter: Option<&'a str>,
    pub is_multicast: bool,
    /// Past this many waiting messages the broker discards the oldest.
    pub ring_size: i64,
}

#[derive(Clone, Copy, Debug)]
pub enum Outgoing<'a> {
    Ping {
        time_to_live_millis: i64,
    },
    SubscribeToTopology,
    CreateSession {
        name: &'a str,
        channel: i64,
        user: Option<&'a str>,
        password: Option<&'a str>,
    },
    Start,
    CloseSession,
    CreateQueue(TemporaryQueue<'a>),
    DeleteQueue {
        name: &'a str,
    },
    QueryQueue {
        name: &'a str,
    },
    CreateConsumer {
        id: i64,
        queue: &'a str,
        filter: Option<&'a str>,
        browse_only: bool,
    },
    CloseConsumer {
        id: i64,
    },
    Credit {
        consumer: i64,
        bytes: i32,
    },
    ForceDelivery {
        consumer: i64,
        sequence: i64,
    },
    /// Acknowledges everything delivered to the consumer, up to and including `message`.
    Acknowledge {
        consumer: i64,
        message: i64,
    },
    Send {
        message: &'a [u8],
    },
    /// Starts a message whose body follows in chunks.
    SendLarge {
        envelope: &'a [u8],
    },
    /// A chunk of a large message. Only the last chunk has `total`, the body's length, and only
    /// that chunk gets an answer.
    SendChunk {
        bytes: &'a [u8],
        total: Option<usize>,
    },
}

impl Outgoing<'_> {
    pub fn encode(&self, channel: i64) -> Vec<u8> {
        let writer = Writer::default();
        let (kind, payload) = match *self {
            Self::Ping { time_to_live_millis } => (10, writer.i64(time_to_live_millis)),
            Self::SubscribeToTopology => (113, writer.bool(false).i32(VERSION)),
            Self::CreateSession { name, channel, user, password } => {
                let writer = writer.string(name).i64(channel).i32(VERSION);
                let writer =
                    writer.optional(user, Writer::string).optional(password, Writer::string);
                let xa = false;
                let auto_commit = true;
                let no_confirmations = -1;
                let pre_acknowledge = false;
                let writer =
                    writer.i32(LARGE_MESSAGE_SIZE).bool(xa).bool(auto_commit).bool(auto_commit);
                (30, writer.i32(no_confirmations).bool(pre_acknowledge).absent(1))
            }
            Self::Start => (67, writer),
            Self::CloseSession => (69, writer),
            Self::CreateQueue(queue) => (-12, queue.encode(writer)),
            Self::DeleteQueue { name } => (35, writer.text(name)),
            Self::QueryQueue { name } => (45, writer.text(name)),
            Self::CreateConsumer { id, queue, filter, browse_only } => (
                40,
                writer
                    .i64(id)
                    .text(queue)
                    .optional(filter, Writer::text)
                    .bool(browse_only)
                    .bool(true)
                    .i32(0),
            ),
            Self::CloseConsumer { id } => (74, writer.i64(id)),
            Self::Credit { consumer, bytes } => (70, writer.i64(consumer).i32(bytes)),
            Self::ForceDelivery { consumer, sequence } => (78, writer.i64(consumer).i64(sequence)),
            Self::Acknowledge { consumer, message } => {
                (41, writer.i64(consumer).i64(message).bool(false))
            }
            Self::SendLarge { envelope } => (72, writer.raw(envelope)),
            Self::SendChunk { bytes, total } => {
                let writer = writer.length(bytes.len()).raw(bytes).bool(total.is_none());
                let writer = match total {
                    Some(total) => writer.i64(total as i64),
                    None => writer,
                };
                (73, writer.bool(total.is_some()).i64(0))
            }
            Self::Send { message } => (71, writer.raw(message).bool(true).i64(0)),
        };
        Writer::default().length(payload.0.len() + 9).i8(kind).i64(channel).raw(&payload.0).0
    }
}

impl TemporaryQueue<'_> {
    /// Sets explicitly every option for which an address setting could supply a harmful default.
    fn encode(&self, writer: Writer) -> Writer {
        let durable = false;
        let temporary = true;
        let wants_answer = true;
        let auto_created = false;
        let any_number_of_consumers = -1;
        let purge_on_no_consumers = true;
        let exclusive = Some(false);
        let last_value = Some(false);
        let non_destructive = Some(false);
        let consumers_before_dispatch = Some(0);
        let no_groups = Some(0);
        let enabled = Some(true);
        (writer.text(self.address).text(self.name).optional(self.filter, Writer::text))
            .bool(durable)
            .bool(temporary)
            .bool(wants_answer)
            .bool(auto_created)
            .i8(if self.is_multicast { MULTICAST } else { ANYCAST })
            .i32(any_number_of_consumers)
            .bool(purge_on_no_consumers)
            .optional(exclusive, Writer::bool)
            .optional(last_value, Writer::bool)
            .absent(1)
            .optional(non_destructive, Writer::bool)
            .optional(consumers_before_dispatch, Writer::i32)
            .absent(2)
            .optional(no_groups, Writer::i32)
            .absent(4)
            .optional(Some(self.ring_size), Writer::i64)
            .optional(enabled, Writer::bool)
            .absent(1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Incoming {
    Disconnect,
    /// The answer to the oldest pending request on its channel. The bytes are empty, except in the
    /// answer to a queue query.
    Answer(Result<Bytes>),
    NodeUp {
        node: ClusterNode,
        is_last: bool,
    },
    NodeDown {
        id: String,
    },
    Delivery {
        consumer: i64,
        part: Part,
    },
    /// A ping, or a packet that we have no use for.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    Whole(Message),
    /// A message whose body follows in chunks.
    LargeStart(Message),
    Chunk {
        bytes: Bytes,
        is_last: bool,
    },
    ConsumerClosed,
}

/// A primary and its backup, which share an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterNode {
    pub id: String,
    pub primary: Option<(String, u16)>,
    pub backup: Option<(String, u16)>,
}

impl Incoming {
    pub fn decode(kind: i8, payload: Bytes) -> Result<Self> {
        let mut reader = Reader(&payload);
        Ok(match kind {
            11 | 13 | 124 | -19 => Self::Disconnect,
            12 => Self::Delivery { consumer: reader.i64()?, part: Part::ConsumerClosed },
            20 => {
                let code = reader.i32()?;
                let text = reader.optional(Reader::string)?.unwrap_or_default();
                Self::Answer(Err(CoreError::Refused { code, text }))
            }
            21 | 31 => Self::Answer(Ok(Bytes::new())),
            -14 => Self::Answer(Ok(payload)),
            114 | 122 | -17 => topology_change(&mut reader)?,
            RECEIVE => {
                let length = body_length(&mut reader)?;
                let body = payload.slice_ref(reader.take(length)?);
                Self::message_after_body(Some(body), payload.slice_ref(reader.0))?
            }
            76 => {
                let consumer = reader.i64()?;
                let delivery_count = reader.i32()?;
                let _size = reader.i64()?;
                let message =
                    Message { envelope: payload.slice_ref(reader.0), body: None, delivery_count };
                Self::Delivery { consumer, part: Part::LargeStart(message) }
            }
            77 => {
                let bytes = payload.slice_ref(reader.bytes()?);
                let has_more = reader.bool()?;
                Self::Delivery {
                    consumer: reader.i64()?,
                    part: Part::Chunk { bytes, is_last: !has_more },
                }
            }
            _ => Self::Other,
        })
    }

    /// Decodes what follows the body in a delivery: the envelope, then the consumer id and the
    /// delivery count, which are the last 12 bytes.
    pub fn message_after_body(body: Option<Bytes>, mut envelope: Bytes) -> Result<Self> {
        let ending = envelope.split_off(envelope.len().saturating_sub(12));
        let mut reader = Reader(&ending);
        let consumer = reader.i64()?;
        let delivery_count = reader.i32()?;
        Ok(Self::Delivery {
            consumer,
            part: Part::Whole(Message { envelope, body, delivery_count }),
        })
    }
}

/// The name that the broker looked up, from its answer to [`Outgoing::QueryQueue`].
pub fn queried_name(answer: &[u8]) -> Result<Option<String>> {
    let mut reader = Reader(answer);
    let _flags_and_counts = reader.take(3 + 4 + 8)?;
    let _filter = reader.optional(Reader::text)?;
    let _address = reader.optional(Reader::text)?;
    Ok(reader.optional(Reader::text)?.map(|name| name.decode()))
}

pub fn body_length(reader: &mut Reader) -> Result<usize> {
    reader.length()?.checked_sub(BODY_OFFSET).ok_or(CoreError::Malformed("a negative length"))
}

fn topology_change(reader: &mut Reader) -> Result<Incoming> {
    let has_left = reader.bool()?;
    let id = reader.string()?;
    let _event = reader.i64()?;
    if has_left {
        return Ok(Incoming::NodeDown { id });
    }
    let primary = reader.optional(connector)?;
    let backup = reader.optional(connector)?;
    Ok(Incoming::NodeUp { node: ClusterNode { id, primary, backup }, is_last: reader.bool()? })
}

fn connector(reader: &mut Reader) -> Result<(String, u16)> {
    let _name = reader.string()?;
    let _factory = reader.string()?;
    let mut host = "localhost".to_owned();
    let mut port = 61616;
    for _ in 0..reader.length()? {
        let key = reader.string()?;
        let value = match reader.i8()? {
            0 => reader.bool()?.to_string(),
            1 => reader.i32()?.to_string(),
            2 => reader.i64()?.to_string(),
            3 => reader.string()?,
            _ => return Err(CoreError::Malformed("a connector setting of an unknown type")),
        };
        match key.as_str() {
            "host" => host = value,
            "port" => port = value.parse().unwrap_or(0),
            _ => {}
        }
    }
    Ok((host, port))
}
