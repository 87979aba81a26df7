//! What a frame does, in terms that are the same for every protocol.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use crate::model::Name;
use crate::protocols::openwire;

/// Who sends a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Client,
    Broker,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Broker,
            Self::Broker => Self::Client,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action<'a> {
    Login(Login),
    Publish(Publish<'a>),
    Deliver(Delivery<'a>),
    Settle(Settlement),
    EndTransaction {
        id: TransactionId,
        is_committed: bool,
    },
    /// The bindings of this exchange have changed.
    Rebind(Name),
    /// Bytes have passed that may have been a message, and could not be read.
    Missed,
}

/// What a client says of itself. One frame may give only a part.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Login {
    pub user: Option<Name>,
    /// The connection name, client id or container id.
    pub name: Option<Name>,
    pub session: Option<Name>,
    pub virtual_host: Option<Name>,
}

impl Login {
    /// Takes from `other` the fields that are still missing.
    pub fn complete(&mut self, other: &Self) {
        let fill = |own: &mut Option<Name>, other: &Option<Name>| {
            *own = own.take().or_else(|| other.clone().filter(|name| !name.is_empty()));
        };
        fill(&mut self.user, &other.user);
        fill(&mut self.name, &other.name);
        fill(&mut self.session, &other.session);
        fill(&mut self.virtual_host, &other.virtual_host);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub format: Format,
    /// The headers, still encoded. AMQP 1.0 has its body here too, as further sections.
    pub headers: Cow<'a, [u8]>,
    /// As much of the body's start as was asked for.
    pub body: Cow<'a, [u8]>,
    /// How many further bytes the body has.
    pub omitted: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Format {
    Amqp091 { exchange: Name, key: Name },
    Amqp10,
    Core,
    OpenWire(Box<openwire::message::Fields>),
}

impl Message<'_> {
    pub fn to_static(&self) -> Message<'static> {
        Message {
            format: self.format.clone(),
            headers: self.headers.to_vec().into(),
            body: self.body.to_vec().into(),
            omitted: self.omitted,
        }
    }

    /// Roughly the memory that [`Self::to_static`] takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() * 2 + self.headers.len() + self.body.len()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    pub message: Message<'a>,
    /// The link's target, for a protocol whose messages need not name one.
    pub target: Option<Name>,
    pub channel: u32,
    pub transaction: Transaction,
    /// Set if the broker will confirm or refuse the message.
    pub tag: Option<Tag>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery<'a> {
    pub message: Message<'a>,
    /// The queue or address that the consumer reads, if the connection has shown it.
    pub source: Option<Name>,
    pub channel: u32,
    /// Set if the consumer may acknowledge the message.
    pub tag: Option<Tag>,
    pub redeliveries: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    None,
    Open(TransactionId),
    /// The session began before the capture, and only its start said whether it is transacted.
    Possible(TransactionId),
}

impl From<Option<TransactionId>> for Transaction {
    fn from(id: Option<TransactionId>) -> Self {
        id.map_or(Self::None, Self::Open)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TransactionId {
    /// Unique within its connection.
    Local(u64),
    /// An XA transaction, which another connection may end.
    Global(u64),
}

/// How a settlement names a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// The channel, session or consumer within which messages are numbered.
    pub scope: u64,
    pub number: u64,
}

/// An acknowledgement or a rejection, of deliveries by a client or of publishes by the broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settlement {
    pub by: Side,
    pub scope: u64,
    pub numbers: Numbers,
    pub outcome: Outcome,
    pub transaction: Transaction,
}

impl Settlement {
    /// For a scope that ends, and leaves its messages unsettled.
    pub fn none(by: Side, scope: u64) -> Self {
        let numbers = Numbers::Range(0..=u64::MAX);
        Self { by, scope, numbers, outcome: Outcome::Abandoned, transaction: Transaction::None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Numbers {
    /// For a protocol whose numbers rise.
    Range(RangeInclusive<u64>),
    /// This message, and all that were sent before it.
    Through(u64),
    Only(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Accepted,
    Rejected,
    /// Given back by a consumer, or routed to no queue by the broker.
    Released,
    Abandoned,
}

/// A link or a consumer that was set up before the capture, as the broker lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedLink {
    /// Who sends the messages.
    pub sender: Side,
    pub id: LinkId,
    pub address: Name,
    pub is_settled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkId {
    Handle {
        channel: u16,
        handle: u32,
    },
    ConsumerTag {
        channel: u16,
        tag: Name,
    },
    /// Every link of the connection in this direction has the same address.
    Any,
}
