//! Follows another client's Core connection.

use foldhash::{HashMap, HashSet};

use super::message::{BODY_OFFSET, Headers};
use super::packet::{CONNECTION_CHANNEL, FIRST_SESSION_CHANNEL, LOGIN_CHANNEL, RECEIVE};
use super::wire::Reader;
use crate::model::ids::{hash, mix};
use crate::protocols::core::CoreError;
use crate::protocols::traffic::action::{
    Action, Delivery, Format, Login, Message, Numbers, Outcome, Publish, Settlement, Side, Tag,
    Transaction, TransactionId,
};
use crate::protocols::traffic::assembly::{Assemblies, Assembly};
use crate::protocols::traffic::framer::{
    BodyLimit, Codec, Fault, Fields, Frame, Layout, Parsed, Sink,
};

/// A frame's length, type and channel.
const HEADER: usize = 13;
/// For one connection. Further ones are treated as if they were older than the capture.
const MAX_SESSIONS: usize = 10_000;
/// Channels are numbered upwards, and a connection that opens a session for each call gets far.
const HIGHEST_CHANNEL: i64 = 1 << 32;
/// No frame without a message is longer, but for a replica's.
const LONGEST_COMMAND: usize = 64 << 10;

const EXCEPTION: i8 = 20;
const NULL_RESPONSE: i8 = 21;
const CREATE_SESSION: i8 = 30;
const CREATE_SESSION_V2: i8 = -18;
const CREATE_CONSUMER: i8 = 40;
const ACKNOWLEDGE: i8 = 41;
const EXPIRED: i8 = 42;
const COMMIT: i8 = 43;
const ROLLBACK: i8 = 44;
const XA_START: i8 = 51;
const XA_END: i8 = 52;
const XA_COMMIT: i8 = 53;
const XA_ROLLBACK: i8 = 56;
const XA_JOIN: i8 = 57;
const XA_SUSPEND: i8 = 58;
const XA_RESUME: i8 = 59;
const CLOSE_SESSION: i8 = 69;
const SEND: i8 = 71;
const SEND_LARGE: i8 = 72;
const SEND_CHUNK: i8 = 73;
const CLOSE_CONSUMER: i8 = 74;
const RECEIVE_LARGE: i8 = 76;
const RECEIVE_CHUNK: i8 = 77;
const ACKNOWLEDGE_ONE: i8 = 81;
const ADD_METADATA: i8 = 105;
const ADD_UNIQUE_METADATA: i8 = 106;

impl From<CoreError> for Fault {
    fn from(_: CoreError) -> Self {
        Self::Invalid
    }
}

#[derive(Clone, Copy, Default)]
struct Session {
    /// The transaction that sends are part of.
    sends: Option<TransactionId>,
    acknowledgements: Option<TransactionId>,
    /// The broker acknowledges each message itself as it delivers it.
    is_pre_acknowledged: bool,
}

#[derive(Default)]
pub struct Traffic {
    sessions: HashMap<i64, Session>,
    /// The [`consumer_scope`] of each consumer that only browses.
    browsers: HashSet<u64>,
    large_sends: Assemblies<i64, ()>,
    /// How many bytes follow the message in a send, which depends on the client's version.
    send_tail: Option<usize>,
}

fn consumer_scope(channel: i64, consumer: i64) -> u64 {
    mix(channel as u64, consumer as u64)
}

/// A frame's whole length, type and channel.
fn header(mut bytes: &[u8]) -> Parsed<(usize, i8, i64)> {
    let length = (bytes.next_u32()? as usize).saturating_add(4);
    if length < HEADER {
        return Err(Fault::Invalid);
    }
    Ok((length, bytes.next_u8()? as i8, bytes.next_u64()? as i64))
}

impl Codec for Traffic {
    fn layout(&self, side: Side, bytes: &[u8], limit: BodyLimit) -> Parsed<Layout> {
        let (length, kind, channel) = header(bytes)?;
        let mut payload = &bytes[HEADER..];
        let (size, wanted) = match (kind, side) {
            (SEND, Side::Client) | (RECEIVE, Side::Broker) => {
                let end = payload.next_u32()? as usize;
                let size = end.checked_sub(BODY_OFFSET).ok_or(Fault::Invalid)?;
                (size, limit.of(payload, size)?)
            }
            (SEND_CHUNK, Side::Client) => {
                let size = payload.next_u32()? as usize;
                let send = self.large_sends.get(&channel);
                (size, send.map_or(Ok(0), |it| it.wanted(payload, size, limit))?)
            }
            (
                EXCEPTION
                | NULL_RESPONSE
                | CREATE_SESSION
                | CREATE_SESSION_V2
                | CREATE_CONSUMER..=ROLLBACK
                | XA_START..=XA_RESUME
                | SEND_LARGE
                | CLOSE_CONSUMER
                | RECEIVE_LARGE
                | ACKNOWLEDGE_ONE
                | ADD_METADATA
                | ADD_UNIQUE_METADATA,
                _,
            ) => return Ok(Layout::whole(length)),
            _ => return Ok(Layout::skipping(HEADER, length)),
        };
        Ok(Layout { length, body: HEADER + 4..size.saturating_add(HEADER + 4), wanted })
    }

    fn read(&mut self, side: Side, frame: Frame, sink: &mut Sink) -> Parsed<()> {
        let (_, kind, channel) = header(frame.head)?;
        let payload = Reader(&frame.head[HEADER..]);
        match side {
            Side::Client => self.read_client(kind, channel, payload, frame, sink),
            Side::Broker => self.read_broker(kind, channel, payload, frame, sink),
        }
    }

    fn plausible_length(&self, side: Side, bytes: &[u8]) -> Parsed<usize> {
        let (length, kind, channel) = header(bytes)?;
        let has_message = matches!(
            (side, kind),
            (Side::Client, SEND..=SEND_CHUNK) | (Side::Broker, RECEIVE..=RECEIVE_CHUNK)
        );
        let is_plausible = match channel {
            // Pings, logins, topology, and the traffic between the nodes of a cluster.
            CONNECTION_CHANNEL..=4 => !matches!(kind, 0..=9 | 34..=82),
            FIRST_SESSION_CHANNEL..HIGHEST_CHANNEL => {
                has_message || (length <= LONGEST_COMMAND && matches!(kind, -22..=-7 | 12..=106))
            }
            _ => false,
        };
        is_plausible.then_some(length).ok_or(Fault::Invalid)
    }

    fn joining(&self) -> Box<dyn Codec> {
        Box::<Self>::default()
    }

    fn buffered(&self) -> usize {
        self.large_sends.size()
    }
}

impl Traffic {
    fn read_client(
        &mut self,
        kind: i8,
        channel: i64,
        mut payload: Reader,
        frame: Frame,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let local = TransactionId::Local(channel as u64);
        match kind {
            SEND => {
                let tail = match self.send_tail {
                    Some(tail) => tail,
                    None => *self.send_tail.insert(send_tail(frame.tail)?),
                };
                let split = frame.tail.len().checked_sub(tail).ok_or(Fault::Invalid)?;
                let (envelope, tail) = frame.tail.split_at(split);
                self.publish(message(envelope, frame, sink.limit), channel, Reader(tail), sink)?;
            }
            SEND_LARGE => self.large_sends.put(channel, Assembly::new((), payload.0)),
            SEND_CHUNK => {
                let Some(mut send) = self.large_sends.take(&channel) else {
                    (sink.act)(Action::Missed);
                    return Ok(());
                };
                send.add(&frame, sink.limit);
                let mut tail = Reader(frame.tail);
                if tail.bool()? {
                    self.large_sends.put(channel, send);
                } else {
                    let _size = tail.i64()?;
                    self.publish(send.message(Format::Core), channel, tail, sink)?;
                }
            }
            ACKNOWLEDGE | ACKNOWLEDGE_ONE | EXPIRED => {
                let scope = consumer_scope(channel, payload.i64()?);
                let id = payload.i64()? as u64;
                let numbers =
                    if kind == ACKNOWLEDGE { Numbers::Through(id) } else { Numbers::Only(id) };
                let outcome = if kind == EXPIRED { Outcome::Abandoned } else { Outcome::Accepted };
                let transaction = self.transaction(channel, |session| session.acknowledgements);
                let settlement =
                    Settlement { by: Side::Client, scope, numbers, outcome, transaction };
                (sink.act)(Action::Settle(settlement));
            }
            COMMIT | ROLLBACK => {
                (sink.act)(Action::EndTransaction { id: local, is_committed: kind == COMMIT });
            }
            XA_COMMIT | XA_ROLLBACK => {
                let is_committed = kind == XA_COMMIT;
                (sink.act)(Action::EndTransaction { id: xid(&mut payload)?, is_committed });
            }
            XA_START | XA_JOIN | XA_RESUME => {
                let id = Some(xid(&mut payload)?);
                self.add_session(
                    channel,
                    Session { sends: id, acknowledgements: id, ..Session::default() },
                );
            }
            XA_END | XA_SUSPEND => self.add_session(channel, Session::default()),
            CREATE_CONSUMER => {
                let scope = consumer_scope(channel, payload.i64()?);
                let _queue_and_filter = (payload.text()?, payload.optional(Reader::text)?);
                if payload.bool()? && self.browsers.len() < MAX_SESSIONS {
                    self.browsers.insert(scope);
                } else {
                    self.browsers.remove(&scope);
                }
            }
            CLOSE_CONSUMER => {
                let scope = consumer_scope(channel, payload.i64()?);
                self.browsers.remove(&scope);
                (sink.act)(Action::Settle(Settlement::none(Side::Client, scope)));
            }
            CLOSE_SESSION => {
                if self.sessions.remove(&channel).is_some() {
                    (sink.act)(Action::EndTransaction { id: local, is_committed: false });
                }
                (sink.act)(Action::Settle(Settlement::none(Side::Broker, channel as u64)));
            }
            CREATE_SESSION | CREATE_SESSION_V2 if channel == LOGIN_CHANNEL => {
                (sink.act)(Action::Login(self.create_session(payload)?));
            }
            ADD_METADATA | ADD_UNIQUE_METADATA if payload.string()? == "jms-client-id" => {
                let name = Some(payload.string()?.into());
                (sink.act)(Action::Login(Login { name, ..Login::default() }));
            }
            _ => {}
        }
        Ok(())
    }

    fn transaction(&self, channel: i64, of: fn(&Session) -> Option<TransactionId>) -> Transaction {
        match self.sessions.get(&channel) {
            Some(session) => of(session).into(),
            None => Transaction::Possible(TransactionId::Local(channel as u64)),
        }
    }

    fn read_broker(
        &mut self,
        kind: i8,
        channel: i64,
        mut payload: Reader,
        frame: Frame,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let (message, consumer, count) = match kind {
            RECEIVE => {
                let (envelope, tail) = frame.tail.split_last_chunk::<12>().ok_or(Fault::Invalid)?;
                let mut tail = Reader(tail);
                (message(envelope, frame, sink.limit), tail.i64()?, tail.i32()?)
            }
            // The chunks that follow are skipped: the body was seen when it was sent.
            RECEIVE_LARGE => {
                let (consumer, count, size) = (payload.i64()?, payload.i32()?, payload.i64()?);
                let frame = Frame { body_length: size as usize, ..frame };
                (message(payload.0, frame, sink.limit), consumer, count)
            }
            EXCEPTION | NULL_RESPONSE => {
                // Newer brokers end a response with the number of the request.
                let last = payload.0.last_chunk().filter(|_| self.send_tail != Some(1));
                (sink.act)(Action::Settle(Settlement {
                    by: Side::Broker,
                    scope: channel as u64,
                    numbers: Numbers::Only(last.map_or(0, |bytes| u64::from_be_bytes(*bytes))),
                    outcome: if kind == EXCEPTION { Outcome::Rejected } else { Outcome::Accepted },
                    transaction: Transaction::None,
                }));
                return Ok(());
            }
            _ => return Ok(()),
        };

        let scope = consumer_scope(channel, consumer);
        let number = Headers::read(&message.headers)?.message_id as u64;
        // Only a browser, or the marker of a forced delivery, has a count of 0.
        if count > 0 && !self.browsers.contains(&scope) {
            let is_settled = self.sessions.get(&channel).is_some_and(|it| it.is_pre_acknowledged);
            (sink.act)(Action::Deliver(Delivery {
                message,
                source: None,
                channel: channel as u32,
                tag: (!is_settled).then_some(Tag { scope, number }),
                redeliveries: count as u32 - 1,
            }));
        }
        Ok(())
    }

    /// `tail` starts with whether the sender wants a response.
    fn publish(
        &self,
        message: Message,
        channel: i64,
        mut tail: Reader,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let scope = channel as u64;
        let tag = tail.bool()?.then(|| Tag { scope, number: tail.i64().unwrap_or(0) as u64 });
        let transaction = self.transaction(channel, |session| session.sends);
        let channel = channel as u32;
        (sink.act)(Action::Publish(Publish { message, target: None, channel, transaction, tag }));
        Ok(())
    }

    fn create_session(&mut self, mut payload: Reader) -> Parsed<Login> {
        let session = Some(payload.string()?.into());
        let channel = payload.i64()?;
        let _version = payload.i32()?;
        let user = payload.optional(Reader::string)?.map(Into::into);
        let _password = payload.optional(Reader::skip_string)?;
        let _large_message_size = payload.i32()?;
        let is_xa = payload.bool()?;
        let mut transaction = || {
            let is_automatic = payload.bool()? || is_xa;
            Ok::<_, Fault>((!is_automatic).then_some(TransactionId::Local(channel as u64)))
        };
        let (sends, acknowledgements) = (transaction()?, transaction()?);
        let _window = payload.i32()?;
        let is_pre_acknowledged = payload.bool()?;
        self.add_session(channel, Session { sends, acknowledgements, is_pre_acknowledged });
        let _default_address = payload.optional(Reader::skip_string)?;
        let name = payload.optional(Reader::string).unwrap_or_default().map(Into::into);
        Ok(Login { user, name, session, virtual_host: None })
    }

    fn add_session(&mut self, channel: i64, session: Session) {
        if self.sessions.len() < MAX_SESSIONS || self.sessions.contains_key(&channel) {
            self.sessions.insert(channel, session);
        }
    }
}

fn message<'a>(envelope: &'a [u8], frame: Frame<'a>, limit: BodyLimit) -> Message<'a> {
    let body = limit.cut(frame.body, frame.body_length);
    let omitted = frame.body_length - body.len();
    Message { format: Format::Core, headers: envelope.into(), body: body.into(), omitted }
}

/// How many bytes follow the properties.
fn send_tail(after_body: &[u8]) -> Parsed<usize> {
    let rest = Headers::read(after_body)?.properties.rest()?.len();
    matches!(rest, 1 | 9 | 13).then_some(rest).ok_or(Fault::Invalid)
}

fn xid(payload: &mut Reader) -> Parsed<TransactionId> {
    let _format = payload.i32()?;
    Ok(TransactionId::Global(hash(hash(0, payload.bytes()?), payload.bytes()?)))
}
