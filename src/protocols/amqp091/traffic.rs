//! Follows another client's AMQP 0-9-1 connection.
//!
//! Methods are read field by field, because the parser of `amq-protocol` would decode a login's
//! password, and refuses a routing key that is not UTF-8.

use std::collections::VecDeque;

use foldhash::HashMap;
use lapin::types::parsing::parse_field_table;

use super::fields;
use crate::model::Name;
use crate::protocols::traffic::action::{
    Action, Delivery, Format, LinkId, ListedLink, Login, Message, Numbers, Outcome, Publish,
    Settlement, Side, Tag, Transaction, TransactionId,
};
use crate::protocols::traffic::assembly::{Assemblies, Assembly};
use crate::protocols::traffic::framer::{
    BodyLimit, Codec, Fault, Fields, Frame, Layout, Parsed, Sink, plain_user,
};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const HEARTBEAT: u8 = 8;
const FRAME_END: u8 = 0xce;
/// A frame's type, channel and size.
const PREAMBLE: usize = 7;
const PROTOCOL_HEADER: usize = 8;
/// For one connection. Deliveries to further consumers have no known queue.
const MAX_CONSUMERS: usize = 10_000;

/// A class and a method.
type Method = (u16, u16);

const START_OK: Method = (10, 11);
const OPEN: Method = (10, 40);
const CHANNEL_OPEN: Method = (20, 10);
const CHANNEL_CLOSE_OK: Method = (20, 41);
const EXCHANGE_DELETE: Method = (40, 20);
const EXCHANGE_BIND: Method = (40, 30);
const EXCHANGE_UNBIND: Method = (40, 40);
const QUEUE_DECLARE_OK: Method = (50, 11);
const QUEUE_BIND: Method = (50, 20);
const QUEUE_UNBIND: Method = (50, 50);
const CONSUME: Method = (60, 20);
const CONSUME_OK: Method = (60, 21);
const CANCEL: Method = (60, 30);
const CANCEL_OK: Method = (60, 31);
const PUBLISH: Method = (60, 40);
const RETURN: Method = (60, 50);
const DELIVER: Method = (60, 60);
const GET: Method = (60, 70);
const GET_OK: Method = (60, 71);
const ACK: Method = (60, 80);
const REJECT: Method = (60, 90);
const NACK: Method = (60, 120);
const CONFIRM_SELECT: Method = (85, 10);
const TX_SELECT: Method = (90, 10);
const TX_COMMIT: Method = (90, 20);
const TX_ROLLBACK: Method = (90, 30);

/// `connection.secure-ok` and `connection.update-secret`, which have nothing but a secret.
const SECRETS: [Method; 2] = [(10, 21), (10, 70)];

#[derive(Clone)]
struct Consumer {
    queue: Option<Name>,
    is_settled: bool,
}

#[derive(Default)]
struct Channel {
    /// `None` if the channel was opened before the capture, and has not shown it since.
    is_transacted: Option<bool>,
    /// The number of the last publish, if the broker confirms publishes and the count is known.
    confirmed: Option<u64>,
    /// The consumers that wait for the broker to give them a tag.
    untagged: VecDeque<Consumer>,
    getter: Option<Consumer>,
    /// The queue that an empty name stands for.
    last_declared: Option<Name>,
}

/// What a message's method frame says.
struct Start {
    format: Format,
    purpose: Purpose,
    /// From the header frame.
    body_length: Option<u64>,
}

enum Purpose {
    Publish { transaction: Transaction, tag: Option<Tag> },
    Deliver { source: Option<Name>, tag: Option<Tag>, is_redelivery: bool },
    Return,
}

#[derive(Default)]
pub struct Traffic {
    channels: HashMap<u16, Channel>,
    /// By [`consumer_key`].
    consumers: HashMap<(u16, u64), Consumer>,
    unfinished: Assemblies<(Side, u16), Start>,
    /// The last exchange and key of each side, which the next message mostly has too.
    last_route: [Option<(Name, Name)>; 2],
    lacks_links: bool,
}

fn consumer_key(channel: u16, tag: &[u8]) -> (u16, u64) {
    (channel, crate::model::ids::hash(0, tag))
}

fn short<'a>(input: &mut &'a [u8]) -> Parsed<&'a [u8]> {
    let length = input.next_u8()?;
    input.next_bytes(length.into())
}

fn name(input: &mut &[u8]) -> Parsed<Name> {
    Ok(String::from_utf8_lossy(short(input)?).into())
}

/// A frame's type, channel and whole length.
fn preamble(mut bytes: &[u8]) -> Parsed<(u8, u16, usize)> {
    let kind = bytes.next_u8()?;
    if !matches!(kind, METHOD | HEADER | BODY | HEARTBEAT) {
        return Err(Fault::Invalid);
    }
    Ok((kind, bytes.next_u16()?, (bytes.next_u32()? as usize).saturating_add(PREAMBLE + 1)))
}

fn method(frame: &[u8]) -> Parsed<Method> {
    let mut payload = frame.get(PREAMBLE..).ok_or(Fault::Short)?;
    Ok((payload.next_u16()?, payload.next_u16()?))
}

impl Codec for Traffic {
    fn layout(&self, side: Side, bytes: &[u8], limit: BodyLimit) -> Parsed<Layout> {
        if bytes.starts_with(b"A") {
            return Ok(Layout::skipping(1, PROTOCOL_HEADER));
        }
        let (kind, channel, length) = preamble(bytes)?;
        let payload = PREAMBLE..length - 1;
        Ok(match kind {
            BODY => {
                let start = &bytes[PREAMBLE..];
                let unfinished = self.unfinished.get(&(side, channel));
                let wanted =
                    unfinished.map_or(Ok(0), |it| it.wanted(start, payload.len(), limit))?;
                Layout { length, body: payload, wanted }
            }
            METHOD if payload.len() < 4 => return Err(Fault::Invalid),
            METHOD if SECRETS.contains(&method(bytes)?) => {
                Layout { length, body: PREAMBLE + 4..payload.end, wanted: 0 }
            }
            _ => Layout { length, body: payload.end..payload.end, wanted: 0 },
        })
    }

    fn read(&mut self, side: Side, frame: Frame, sink: &mut Sink) -> Parsed<()> {
        if frame.head == b"A" {
            return Ok(());
        } else if frame.tail != [FRAME_END] {
            return Err(Fault::Invalid);
        }
        let (kind, channel, _) = preamble(frame.head)?;
        match kind {
            METHOD => {
                let fields = &frame.head[PREAMBLE + 4..];
                self.read_method(side, channel, method(frame.head)?, fields, sink)
            }
            HEARTBEAT => Ok(()),
            _ => self.read_content(side, channel, kind, frame, sink),
        }
    }

    fn plausible_length(&self, _: Side, bytes: &[u8]) -> Parsed<usize> {
        let (kind, channel, length) = preamble(bytes)?;
        let is_plausible = match kind {
            HEARTBEAT => channel == 0 && length == PREAMBLE + 1,
            METHOD => matches!(method(bytes)?, (10 | 20 | 40 | 50 | 60 | 85 | 90, 10..=121)),
            HEADER => channel != 0 && method(bytes)? == (60, 0),
            _ => channel != 0,
        };
        is_plausible.then_some(length).ok_or(Fault::Invalid)
    }

    fn joining(&self) -> Box<dyn Codec> {
        Box::new(Self { lacks_links: true, ..Self::default() })
    }

    fn buffered(&self) -> usize {
        self.unfinished.size()
    }

    fn lacks_links(&self) -> bool {
        self.lacks_links
    }

    fn add_links(&mut self, links: &[ListedLink]) {
        self.lacks_links = false;
        for ListedLink { id, address, is_settled, .. } in links.iter().take(MAX_CONSUMERS) {
            if let LinkId::ConsumerTag { channel, tag } = id {
                let consumer = Consumer { queue: Some(address.clone()), is_settled: *is_settled };
                self.consumers.entry(consumer_key(*channel, tag.as_bytes())).or_insert(consumer);
            }
        }
    }
}

impl Traffic {
    fn read_content(
        &mut self,
        side: Side,
        channel: u16,
        kind: u8,
        frame: Frame,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let Some(mut message) = self.unfinished.take(&(side, channel)) else {
            (sink.act)(Action::Missed);
            return Ok(());
        };
        match (kind, message.start.body_length) {
            (HEADER, None) => {
                let mut payload = &frame.head[PREAMBLE..];
                let _class_and_weight = payload.next_u32()?;
                message.start.body_length = Some(payload.next_u64()?);
                message.headers = payload.to_vec();
            }
            // A body in one frame needs no copy.
            (BODY, Some(length)) if message.length == 0 && length == frame.body_length as u64 => {
                let body = sink.limit.cut(frame.body, frame.body_length);
                let omitted = frame.body_length - body.len();
                let whole = message.message(message.start.format.clone());
                message.start.act(Message { body: body.into(), omitted, ..whole }, channel, sink);
                return Ok(());
            }
            (BODY, Some(_)) => message.add(&frame, sink.limit),
            _ => return Err(Fault::Invalid),
        }
        if Some(message.length as u64) >= message.start.body_length {
            message.start.act(message.message(message.start.format.clone()), channel, sink);
        } else {
            self.unfinished.put((side, channel), message);
        }
        Ok(())
    }

    /// Reads an exchange and a routing key, which end the method of every message.
    fn begin(
        &mut self,
        side: Side,
        channel: u16,
        mut fields: &[u8],
        purpose: Purpose,
    ) -> Parsed<()> {
        let route = [short(&mut fields)?, short(&mut fields)?];
        let last = &mut self.last_route[side as usize];
        last.take_if(|(exchange, key)| [exchange.as_bytes(), key.as_bytes()] != route);
        let (exchange, key) = last
            .get_or_insert_with(|| route.map(|name| String::from_utf8_lossy(name).into()).into())
            .clone();
        let start = Start { format: Format::Amqp091 { exchange, key }, purpose, body_length: None };
        self.unfinished.put((side, channel), Assembly::new(start, &[]));
        Ok(())
    }

    fn read_method(
        &mut self,
        side: Side,
        number: u16,
        method: Method,
        mut fields: &[u8],
        sink: &mut Sink,
    ) -> Parsed<()> {
        let channel = self.channels.entry(number).or_default();
        let scope = u64::from(number);
        let id = TransactionId::Local(scope);
        let transaction = match (side, channel.is_transacted) {
            (Side::Client, Some(true)) => Transaction::Open(id),
            (Side::Client, None) => Transaction::Possible(id),
            _ => Transaction::None,
        };
        match (method, side) {
            (PUBLISH, Side::Client) => {
                let _ticket = fields.next_u16()?;
                channel.confirmed = channel.confirmed.map(|count| count + 1);
                let tag = channel.confirmed.map(|number| Tag { scope, number });
                self.begin(side, number, fields, Purpose::Publish { transaction, tag })?;
            }
            (DELIVER | GET_OK, Side::Broker) => {
                let consumer = match method {
                    DELIVER => self.consumers.get(&consumer_key(number, short(&mut fields)?)),
                    _ => channel.getter.as_ref(),
                };
                self.lacks_links |= consumer.is_none() && method == DELIVER;
                let tag = Tag { scope, number: fields.next_u64()? };
                let purpose = Purpose::Deliver {
                    source: consumer.and_then(|it| it.queue.clone()),
                    tag: consumer.is_none_or(|it| !it.is_settled).then_some(tag),
                    is_redelivery: fields.next_u8()? & 1 != 0,
                };
                self.begin(side, number, fields, purpose)?;
            }
            (RETURN, Side::Broker) => {
                let _code_and_text = (fields.next_u16()?, short(&mut fields)?);
                self.begin(side, number, fields, Purpose::Return)?;
            }
            (ACK | REJECT | NACK, _) => {
                let (numbers, outcome) = settlement(method, side, fields)?;
                let settlement = Settlement { by: side, scope, numbers, outcome, transaction };
                (sink.act)(Action::Settle(settlement));
            }
            (CONSUME | GET, Side::Client) => {
                let _ticket = fields.next_u16()?;
                let queue = Some(name(&mut fields)?).filter(|name| !name.is_empty());
                let queue = queue.or_else(|| channel.last_declared.clone());
                if method == GET {
                    channel.getter =
                        Some(Consumer { queue, is_settled: fields.next_u8()? & 1 != 0 });
                    return Ok(());
                }
                let tag = short(&mut fields)?;
                let [_, no_ack, _, no_wait] = flags(fields.next_u8()?);
                let consumer = Consumer { queue, is_settled: no_ack };
                if no_wait {
                    self.add_consumer(number, tag, consumer);
                } else if channel.untagged.len() < MAX_CONSUMERS {
                    channel.untagged.push_back(consumer);
                }
            }
            (CONSUME_OK, Side::Broker) => {
                if let Some(consumer) = channel.untagged.pop_front() {
                    self.add_consumer(number, short(&mut fields)?, consumer);
                }
            }
            // Deliveries can follow the client's own `cancel`, but not these.
            (CANCEL | CANCEL_OK, Side::Broker) => {
                self.consumers.remove(&consumer_key(number, short(&mut fields)?));
            }
            (QUEUE_DECLARE_OK, Side::Broker) => channel.last_declared = Some(name(&mut fields)?),
            (QUEUE_BIND | QUEUE_UNBIND | EXCHANGE_BIND | EXCHANGE_UNBIND | EXCHANGE_DELETE, _) => {
                let _ticket = fields.next_u16()?;
                if method != EXCHANGE_DELETE {
                    let _destination = short(&mut fields)?;
                }
                (sink.act)(Action::Rebind(name(&mut fields)?));
            }
            (CHANNEL_OPEN, Side::Client) => {
                *channel = Channel { is_transacted: Some(false), ..Channel::default() };
            }
            (CHANNEL_CLOSE_OK, _) => {
                if channel.is_transacted == Some(true) {
                    (sink.act)(Action::EndTransaction { id, is_committed: false });
                }
                self.channels.remove(&number);
                self.consumers.retain(|(channel, _), _| *channel != number);
                for by in [Side::Client, Side::Broker] {
                    (sink.act)(Action::Settle(Settlement::none(by, scope)));
                }
            }
            // On an older channel this may be a repeat, which does not restart the count.
            (CONFIRM_SELECT, Side::Client) if channel.is_transacted.is_some() => {
                channel.confirmed.get_or_insert(0);
            }
            (TX_SELECT, Side::Client) => channel.is_transacted = Some(true),
            (TX_COMMIT | TX_ROLLBACK, Side::Client) => {
                channel.is_transacted = Some(true);
                let is_committed = method == TX_COMMIT;
                (sink.act)(Action::EndTransaction { id, is_committed });
            }
            (START_OK, Side::Client) => (sink.act)(Action::Login(login(fields)?)),
            (OPEN, Side::Client) => {
                let virtual_host = Some(name(&mut fields)?);
                (sink.act)(Action::Login(Login { virtual_host, ..Login::default() }));
            }
            _ => {}
        }
        Ok(())
    }

    fn add_consumer(&mut self, channel: u16, tag: &[u8], consumer: Consumer) {
        if self.consumers.len() < MAX_CONSUMERS {
            self.consumers.insert(consumer_key(channel, tag), consumer);
        }
    }
}

impl Start {
    fn act(&self, message: Message, channel: u16, sink: &mut Sink) {
        let channel = channel.into();
        (sink.act)(match self.purpose {
            Purpose::Publish { transaction, tag } => {
                Action::Publish(Publish { message, target: None, channel, transaction, tag })
            }
            Purpose::Deliver { ref source, tag, is_redelivery } => {
                let source = source.clone();
                let redeliveries = is_redelivery.into();
                Action::Deliver(Delivery { message, source, channel, tag, redeliveries })
            }
            Purpose::Return => return,
        });
    }
}

fn flags<const N: usize>(bits: u8) -> [bool; N] {
    std::array::from_fn(|bit| bits & (1 << bit) != 0)
}

fn settlement(method: Method, side: Side, mut fields: &[u8]) -> Parsed<(Numbers, Outcome)> {
    let number = fields.next_u64()?;
    let (is_multiple, requeues) = match (method, flags(fields.next_u8()?)) {
        (REJECT, [requeues, _]) => (false, requeues),
        (_, [is_multiple, requeues]) => (is_multiple, requeues),
    };
    let range = match (is_multiple, number) {
        (true, 0) => 0..=u64::MAX,
        (true, _) => 0..=number,
        (false, _) => number..=number,
    };
    let outcome = match method {
        ACK => Outcome::Accepted,
        _ if requeues && side == Side::Client => Outcome::Released,
        _ => Outcome::Rejected,
    };
    Ok((Numbers::Range(range), outcome))
}

fn login(mut fields: &[u8]) -> Parsed<Login> {
    let properties = parse_field_table(fields).map(|(_, table)| table).unwrap_or_default();
    fields.next_sized()?;
    let is_plain = short(&mut fields)? == b"PLAIN";
    Ok(Login {
        user: if is_plain { plain_user(fields.next_sized()?) } else { None },
        name: fields::text(&properties, "connection_name").map(Name::from),
        ..Login::default()
    })
}
