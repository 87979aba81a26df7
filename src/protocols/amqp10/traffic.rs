//! Follows another client's AMQP 1.0 connection.

use foldhash::{HashMap, HashSet};

use super::message::{self, Field, VALUE};
use super::value::{NULL, Value};
use crate::model::Name;
use crate::model::ids::hash;
use crate::protocols::traffic::action::{
    Action, Delivery, Format, LinkId, ListedLink, Login, Message, Numbers, Outcome, Publish,
    Settlement, Side, Tag, TransactionId,
};
use crate::protocols::traffic::assembly::{Assemblies, Assembly};
use crate::protocols::traffic::framer::{
    BODY_PREFIX, BodyLimit, Codec, Fault, Fields, Frame, Layout, MAX_HEADERS, Parsed, Sink,
    plain_user,
};

/// The length of a frame's header, and of the protocol's header too.
const HEADER: usize = 8;
const AMQP_FRAME: u8 = 0;
const SASL_FRAME: u8 = 1;
/// For one connection. Further links have no known address.
const MAX_LINKS: usize = 10_000;
/// Enough for the body of a message to the transaction coordinator.
const COMMAND_LENGTH: usize = 256;

const OPEN: u64 = 0x10;
const BEGIN: u64 = 0x11;
const ATTACH: u64 = 0x12;
const TRANSFER: u64 = 0x14;
const DISPOSITION: u64 = 0x15;
const DETACH: u64 = 0x16;
const END: u64 = 0x17;
const CLOSE: u64 = 0x18;
const ACCEPTED: u64 = 0x24;
const REJECTED: u64 = 0x25;
const RELEASED: u64 = 0x26;
const MODIFIED: u64 = 0x27;
const DECLARE: u64 = 0x31;
const DISCHARGE: u64 = 0x32;
const TRANSACTIONAL_STATE: u64 = 0x34;
const SASL_INIT: u64 = 0x41;

/// Who sends on a link, and the channel and handle that this side uses for it.
type LinkKey = (Side, u16, u32);

struct Link {
    /// `None` for an anonymous link, whose messages name their own address.
    address: Option<Name>,
    is_browser: bool,
}

/// What a message's first transfer says.
#[derive(Clone, Copy)]
struct Start {
    /// `None` if the message is sent settled.
    delivery_id: Option<u64>,
    transaction: Option<TransactionId>,
}

#[derive(Default)]
pub struct Traffic {
    links: HashMap<LinkKey, Link>,
    /// By sender, the address of every link that is older than the capture, if there is only one.
    sole_address: [Option<Name>; 2],
    /// The hashed names of the links that the client has asked to browse with.
    browsers: HashSet<u64>,
    /// By the broker's channel, the client's channel of the same session.
    client_channels: HashMap<u16, u16>,
    unfinished: Assemblies<LinkKey, Start>,
    lacks_links: bool,
}

/// A described list, such as a performative, with its first fields.
struct Composite<'a> {
    code: u64,
    fields: [Option<Value<'a>>; 10],
}

impl<'a> Composite<'a> {
    fn of(value: Value<'a>) -> Option<Self> {
        let (descriptor, list) = value.described()?;
        let mut items = list.items();
        let fields = std::array::from_fn(|_| items.next().filter(|item| item.code != NULL));
        Some(Self { code: descriptor.unsigned().filter(|_| list.is_list())?, fields })
    }

    fn number(&self, index: usize) -> Option<u64> {
        self.fields[index]?.unsigned()
    }

    fn is_set(&self, index: usize) -> bool {
        self.fields[index].and_then(Value::boolean) == Some(true)
    }

    fn text(&self, index: usize) -> Option<&'a str> {
        self.fields[index]?.text()
    }

    fn composite(&self, index: usize) -> Option<Self> {
        Self::of(self.fields[index]?)
    }

    /// The transaction that this delivery state or discharge names.
    fn transaction(&self) -> Option<TransactionId> {
        let id = self.fields[0].filter(|_| matches!(self.code, TRANSACTIONAL_STATE | DISCHARGE))?;
        Some(TransactionId::Local(hash(0, id.data)))
    }
}

struct Header {
    length: usize,
    /// Where the performative starts.
    offset: usize,
    kind: u8,
    channel: u16,
}

impl Header {
    fn read(mut bytes: &[u8]) -> Parsed<Self> {
        let length = bytes.next_u32()? as usize;
        let offset = usize::from(bytes.next_u8()?) * 4;
        let kind = bytes.next_u8()?;
        let is_valid = (HEADER..=length).contains(&offset) && kind <= SASL_FRAME;
        let header = Self { length, offset, kind, channel: bytes.next_u16()? };
        is_valid.then_some(header).ok_or(Fault::Invalid)
    }

    /// Reads a value at `start`, and returns it with the position after it.
    fn value_at<'a>(&self, frame: &'a [u8], start: usize) -> Parsed<(Value<'a>, usize)> {
        let end = frame.len().min(self.length);
        let fault = if end == self.length { Fault::Invalid } else { Fault::Short };
        let mut rest = frame.get(start..end).ok_or(fault)?;
        Ok((Value::read(&mut rest).ok_or(fault)?, end - rest.len()))
    }

    /// The performative's code, which is all that is read of a SASL frame that may be secret.
    fn code(&self, frame: &[u8]) -> Parsed<u64> {
        if *frame.get(self.offset).ok_or(Fault::Short)? != 0 {
            return Err(Fault::Invalid);
        }
        self.value_at(frame, self.offset + 1)?.0.unsigned().ok_or(Fault::Invalid)
    }
}

/// How much is wanted of a message that starts with `bytes`, once they reach into its body.
fn wanted_of(bytes: &[u8], limit: BodyLimit) -> Option<usize> {
    let (start, length) = message::body_start(bytes)?;
    let wanted = match length {
        // What is kept must be enough to give the same answer again.
        Some(length) => limit.of(&bytes[start..], length).ok()?.max(BODY_PREFIX),
        None => limit.of(&[], 0).ok()?.max(COMMAND_LENGTH),
    };
    Some(start.saturating_add(wanted))
}

impl Codec for Traffic {
    fn layout(&self, side: Side, bytes: &[u8], limit: BodyLimit) -> Parsed<Layout> {
        if bytes.starts_with(b"AMQP") {
            return Ok(Layout::skipping(0, HEADER));
        }
        let header = Header::read(bytes)?;
        let length = header.length;
        if header.offset == length {
            return Ok(Layout::skipping(0, length));
        }
        match (header.kind, header.code(bytes)?) {
            (AMQP_FRAME, TRANSFER) => {}
            (AMQP_FRAME, _) | (_, SASL_INIT) => return Ok(Layout::whole(length)),
            _ => return Ok(Layout::skipping(0, length)),
        }

        let (performative, start) = header.value_at(bytes, header.offset)?;
        let wanted = if bytes.len() >= length {
            length
        } else {
            let transfer = Composite::of(performative).ok_or(Fault::Invalid)?;
            let key = (side, header.channel, transfer.number(0).unwrap_or(0) as u32);
            match self.unfinished.get(&key) {
                Some(message) => message.limit.unwrap_or(usize::MAX).saturating_sub(message.length),
                // These bytes are the end of a message that began before the capture.
                None if bytes.get(start).is_some_and(|byte| *byte != 0) => 1,
                None => wanted_of(&bytes[start..], limit).ok_or(Fault::Short)?,
            }
        };
        Ok(Layout { length, body: start..length, wanted })
    }

    fn read(&mut self, side: Side, frame: Frame, sink: &mut Sink) -> Parsed<()> {
        if frame.head.is_empty() {
            return Ok(());
        }
        let header = Header::read(frame.head)?;
        let channel = header.channel;
        let performative = header.value_at(frame.head, header.offset)?.0;
        let fields = Composite::of(performative).ok_or(Fault::Invalid)?;
        let handle = |index| fields.number(index).map(|it| it as u32).ok_or(Fault::Invalid);
        match (fields.code, side) {
            (TRANSFER, _) => self.transfer((side, channel, handle(0)?), &fields, frame, sink),
            (DISPOSITION, _) => self.disposition(side, channel, &fields, sink)?,
            (ATTACH, _) => self.attach((side, channel, handle(1)?), &fields),
            (DETACH, _) => {
                let key = (side, channel, handle(0)?);
                self.links.remove(&key);
                self.unfinished.take(&key);
            }
            (BEGIN, Side::Broker) => {
                self.client_channels
                    .insert(channel, fields.number(0).map_or(channel, |it| it as u16));
            }
            (END, _) => {
                self.links.retain(|key, _| (key.0, key.1) != (side, channel));
                let scope = self.session(side, channel).into();
                (sink.act)(Action::Settle(Settlement::none(side, scope)));
            }
            (OPEN, Side::Client) => (sink.act)(Action::Login(open(&fields))),
            (SASL_INIT, Side::Client) if fields.text(0) == Some("PLAIN") => {
                let user = fields.fields[1].and_then(|response| plain_user(response.data));
                (sink.act)(Action::Login(Login { user, ..Login::default() }));
            }
            _ => {}
        }
        Ok(())
    }

    fn plausible_length(&self, _: Side, bytes: &[u8]) -> Parsed<usize> {
        let header = Header::read(bytes)?;
        let is_plausible = (header.offset, header.kind) == (HEADER, AMQP_FRAME)
            && (header.length == HEADER || matches!(header.code(bytes)?, OPEN..=CLOSE));
        is_plausible.then_some(header.length).ok_or(Fault::Invalid)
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
        for ListedLink { sender, id, address, .. } in links.iter().take(MAX_LINKS) {
            let address = Some(address.clone());
            match *id {
                LinkId::Handle { channel, handle } => {
                    let link = Link { address, is_browser: false };
                    self.links.entry((*sender, channel, handle)).or_insert(link);
                }
                LinkId::Any => self.sole_address[*sender as usize] = address,
                LinkId::ConsumerTag { .. } => {}
            }
        }
    }
}

impl Traffic {
    /// The client's channel. Of a session that is older than the capture, both sides are taken to
    /// use the same number, as both brokers do.
    fn session(&self, side: Side, channel: u16) -> u16 {
        let paired = self.client_channels.get(&channel).filter(|_| side == Side::Broker);
        paired.copied().unwrap_or(channel)
    }

    fn attach(&mut self, key: LinkKey, fields: &Composite) {
        let name = hash(0, fields.text(0).unwrap_or_default().as_bytes());
        let is_receiver = fields.is_set(2);
        let source = fields.composite(5);
        match (key.0, is_receiver) {
            (Side::Client, true) => {
                let is_browser = source.is_some_and(|it| it.text(6) == Some("copy"));
                if is_browser && self.browsers.len() < MAX_LINKS {
                    self.browsers.insert(name);
                }
            }
            // The broker's own source has the name of a dynamic queue.
            (side, false) if self.links.len() < MAX_LINKS => {
                let terminus = if side == Side::Broker { source } else { fields.composite(6) };
                let address = terminus.and_then(|it| it.text(0)).filter(|it| !it.is_empty());
                let is_browser = side == Side::Broker && self.browsers.remove(&name);
                self.links.insert(key, Link { address: address.map(Name::from), is_browser });
            }
            _ => {}
        }
    }

    fn disposition(
        &self,
        by: Side,
        channel: u16,
        fields: &Composite,
        sink: &mut Sink,
    ) -> Parsed<()> {
        let first = fields.number(1).ok_or(Fault::Invalid)?;
        let state = fields.composite(4);
        let transaction = state.as_ref().and_then(Composite::transaction);
        let state =
            if transaction.is_some() { state.and_then(|it| it.composite(1)) } else { state };
        let outcome = match state.map(|it| it.code) {
            Some(ACCEPTED) => Outcome::Accepted,
            Some(REJECTED) => Outcome::Rejected,
            Some(RELEASED | MODIFIED) => Outcome::Released,
            _ => Outcome::Abandoned,
        };
        let is_final = outcome != Outcome::Abandoned || fields.is_set(3);
        if fields.is_set(0) && is_final {
            let scope = self.session(by, channel).into();
            let numbers = Numbers::Range(first..=fields.number(2).unwrap_or(first));
            let transaction = transaction.into();
            (sink.act)(Action::Settle(Settlement { by, scope, numbers, outcome, transaction }));
        }
        Ok(())
    }

    fn transfer(&mut self, key: LinkKey, fields: &Composite, frame: Frame, sink: &mut Sink) {
        let unfinished = self.unfinished.take(&key);
        let [is_settled, has_more, is_aborted] = [4, 5, 9].map(|index| fields.is_set(index));
        let start = || Start {
            delivery_id: fields.number(1).filter(|_| !is_settled),
            transaction: fields.composite(7).and_then(|state| state.transaction()),
        };
        if is_aborted {
            return;
        } else if unfinished.is_none() && !has_more {
            return self.finish(key, start(), frame.body, frame.body_length, sink);
        }

        let mut message = unfinished.unwrap_or_else(|| Assembly::new(start(), &[]));
        let room = message.limit.unwrap_or(usize::MAX).saturating_sub(message.length);
        // A message's first frame shows how much is wanted, unless the headers span frames.
        let room = match message.length {
            0 => wanted_of(frame.body, sink.limit).unwrap_or(room),
            _ => room,
        };
        message.body.extend_from_slice(&frame.body[..room.min(frame.body.len())]);
        message.length += frame.body_length;
        if message.limit.is_none() {
            let is_hopeless =
                message.body.first().is_some_and(|it| *it != 0) || message.length > MAX_HEADERS;
            message.limit = wanted_of(&message.body, sink.limit).or(is_hopeless.then_some(0));
        }
        if has_more {
            self.unfinished.put(key, message);
        } else {
            self.finish(key, message.start, &message.body, message.length, sink);
        }
    }

    /// `bytes` are the start of a message of `length` bytes.
    fn finish(&mut self, key: LinkKey, start: Start, bytes: &[u8], length: usize, sink: &mut Sink) {
        let wanted = wanted_of(bytes, sink.limit);
        let bytes = &bytes[..wanted.unwrap_or(length).min(bytes.len())];
        let sections = message::Message::read(bytes);
        if wanted.is_none() && !sections.is_well_formed {
            return (sink.act)(Action::Missed);
        }
        let command = sections.section(VALUE).and_then(|section| Composite::of(section.value));
        if let Some(command) = command.filter(|it| matches!(it.code, DECLARE | DISCHARGE)) {
            if let Some(id) = command.transaction() {
                (sink.act)(Action::EndTransaction { id, is_committed: !command.is_set(1) });
            }
            return;
        }

        let (side, channel, _) = key;
        let address = match self.links.get(&key) {
            Some(link) if link.is_browser => return,
            Some(link) => link.address.clone(),
            None => self.sole_address[side as usize].clone(),
        };
        let channel = self.session(side, channel).into();
        let tag = start.delivery_id.map(|number| Tag { scope: u64::from(channel), number });
        let omitted = length - bytes.len();
        let message =
            Message { format: Format::Amqp10, headers: bytes.into(), body: (&[]).into(), omitted };
        (sink.act)(match side {
            Side::Client => {
                let transaction = start.transaction.into();
                Action::Publish(Publish { message, target: address, channel, transaction, tag })
            }
            Side::Broker => {
                let count = sections.field(Field::DELIVERY_COUNT).and_then(Value::unsigned);
                let redeliveries = count.unwrap_or(0) as u32;
                Action::Deliver(Delivery { message, source: address, channel, tag, redeliveries })
            }
        });
    }
}

fn open(fields: &Composite) -> Login {
    let mut properties = fields.fields[9].into_iter().flat_map(Value::entries);
    let given = properties.find(|(key, _)| key.text() == Some("connection_name"));
    let virtual_host = fields.text(1).and_then(|host| host.strip_prefix("vhost:"));
    Login {
        name: given.and_then(|(_, name)| name.text()).or(fields.text(0)).map(Name::from),
        // RabbitMQ's default, for a client that names none.
        virtual_host: Some(virtual_host.unwrap_or("/").into()),
        ..Login::default()
    }
}
