//! Publishes to one queue, no more than it has room for, and reports which messages it has stored.
//!
//! The caller removes an original once its copy is [`Confirm::Stored`], so that answer must be
//! certain. Messages are published as mandatory and with confirms, and any doubt gives
//! [`Confirm::Unknown`]. A connection that a resource alarm blocks is aborted, so that its copies
//! cannot arrive later. If a short time to live would discard a copy, the copy counts as stored
//! only once a consumer has it.

use std::borrow::Cow;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use lapin::options::{
    BasicPublishOptions, ExchangeDeclareOptions, ExchangeDeleteOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, ExchangeKind};
use tokio::time::{Instant, sleep};

use super::capacity::{self, Capacity};
use super::catalog::{self, Queue};
use super::connection::{Connection, OnDemand};
use super::consumer_counts::LAG;
use super::counter::Counter;
use super::lookup::{Lookup, alarm};
use super::session::{Failure, NOT_FOUND, PUBLISHER, Session, answer, short};
use super::{OWN_PREFIX, names};
use crate::brokers::BrokerError;
use crate::lock;
use crate::model::Name;
use crate::model::text::printable;

/// How long a full queue's consumers are given to make room.
const ROOM_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
const STATISTICS_POLL: Duration = Duration::from_millis(500);
/// How long to wait for confirms on a blocked connection. The broker still confirms what it had
/// read before it blocked.
const BLOCKED_CONFIRM_TIMEOUT: Duration = Duration::from_secs(1);
/// Up to this time to live, in milliseconds, a copy counts only once a consumer has it.
const SHORT_TTL: u64 = 60_000;

/// Publishing has its own connection, because a resource alarm blocks everything on a connection
/// that publishes.
pub struct Publisher {
    connection: OnDemand,
    lookup: Arc<Lookup>,
    counter: Arc<Counter>,
    /// For each queue with a limit in bytes, what was sent too recently for the statistics to show.
    recent: Mutex<HashMap<Name, Recent>>,
}

#[derive(Clone, Copy)]
struct Recent {
    at: Instant,
    count: u64,
    largest: u64,
}

pub struct Outgoing<'a> {
    pub routing_key: ShortString,
    pub properties: BasicProperties,
    pub body: Cow<'a, [u8]>,
    /// The queue would discard the message when its time to live ends.
    pub is_lost_if_expired: bool,
}

pub enum Room {
    /// There is room for this many messages, and at least one.
    For(usize),
    /// The reason why no message can be sent now.
    None(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    Stored,
    /// The queue is full, and certainly does not have the message.
    Refused,
    Unknown,
}

pub struct Published {
    pub confirms: Vec<Confirm>,
    /// Set if any of `confirms` is `Unknown`.
    pub error: Option<BrokerError>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    /// The routing key must be the queue's name.
    DefaultExchange,
    /// A fanout exchange that leads to the queue alone, so that a message keeps its routing key.
    ReplayExchange,
}

/// Publishes to one queue.
pub struct ConfirmedPublisher {
    publisher: Arc<Publisher>,
    session: Arc<Session>,
    channel: Channel,
    pub queue: Arc<Queue>,
    /// Empty for the default exchange.
    exchange: ShortString,
    action: String,
}

impl Publisher {
    pub fn new(connection: Arc<Connection>, lookup: Arc<Lookup>, counter: Arc<Counter>) -> Self {
        let connection = OnDemand::new(connection, PUBLISHER);
        Self { connection, lookup, counter, recent: Mutex::default() }
    }

    pub async fn session(&self) -> Result<Arc<Session>, BrokerError> {
        let session = self.connection.session().await?;
        if !session.amqp.status().blocked() {
            return Ok(session);
        }
        session.abort().await;
        self.connection.session().await
    }

    pub async fn open(
        self: &Arc<Self>,
        queue: Arc<Queue>,
        via: Via,
    ) -> Result<ConfirmedPublisher, BrokerError> {
        self.lookup.check_no_alarm().await?;
        let session = self.session().await?;
        let exchange = match via {
            Via::DefaultExchange => ShortString::default(),
            Via::ReplayExchange => short(&names::replay_exchange(&queue.name))?,
        };
        Ok(ConfirmedPublisher {
            publisher: self.clone(),
            channel: confirming_channel(&session).await?,
            session,
            action: format!("publish to {}", queue.name),
            queue,
            exchange,
        })
    }

    pub async fn declare_classic_queue(&self, name: &str) -> Result<(), BrokerError> {
        let session = self.session().await?;
        let channel = session.channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("classic".into()));
        let durable = QueueDeclareOptions { durable: true, ..Default::default() };
        let declare = channel.queue_declare(short(name)?, durable, arguments);
        session.ask(&format!("declare {name}"), declare).await.map(drop)
    }

    fn recent(&self, queue: &str) -> Option<Recent> {
        let mut recent = lock(&self.recent);
        recent.retain(|_, recent| recent.at.elapsed() < statistics_lag());
        recent.get(queue).copied()
    }
}

pub fn statistics_lag() -> Duration {
    Duration::from_micros(LAG.0.unsigned_abs())
}

async fn confirming_channel(session: &Session) -> Result<Channel, BrokerError> {
    let channel = session.channel().await?;
    session.ask("ask for confirms", channel.confirm_select(Default::default())).await?;
    Ok(channel)
}

pub fn full(queue: &str) -> Name {
    format!("the queue {queue} has no room for more").into()
}

pub fn missing(queue: &str) -> Name {
    format!("the queue {queue} does not exist, or its node is down").into()
}

impl ConfirmedPublisher {
    pub fn user(&self) -> &str {
        &self.session.user
    }

    /// How many of these messages can be sent now. Call this just before each `publish`.
    pub async fn room(&mut self, messages: &[Outgoing<'_>]) -> Result<Room, BrokerError> {
        let is_lossy = messages.iter().any(|message| message.is_lost_if_expired);
        let sizes: Vec<u64> = messages.iter().map(|message| self.size(message)).collect();
        self.room_for(&sizes, is_lossy).await
    }

    /// Like `room`, but up to the queue's whole limit. A message that a person sends may fill a
    /// queue, as when a full dead-letter queue is restored.
    pub async fn room_to_the_limit(
        &mut self,
        messages: &[Outgoing<'_>],
    ) -> Result<Room, BrokerError> {
        let settings = &self.queue.settings;
        let capacity = Capacity { messages: settings.max_length, bytes: settings.max_bytes };
        let sizes: Vec<u64> = messages.iter().map(|message| self.size(message)).collect();
        self.room_within(capacity, &sizes, false).await
    }

    pub fn size(&self, message: &Outgoing<'_>) -> u64 {
        capacity::size(&self.queue, &message.properties, &message.body)
    }

    pub async fn room_for(&mut self, sizes: &[u64], is_lossy: bool) -> Result<Room, BrokerError> {
        self.room_within(Capacity::of(&self.queue.settings, is_lossy), sizes, is_lossy).await
    }

    async fn room_within(
        &mut self,
        capacity: Capacity,
        sizes: &[u64],
        is_lossy: bool,
    ) -> Result<Room, BrokerError> {
        if self.session.amqp.status().blocked() {
            self.session.abort().await;
            return Err(alarm());
        }
        let room = match capacity.is_unlimited() {
            true => Room::For(sizes.len()),
            false => self.wait_for_room(capacity, sizes, is_lossy).await?,
        };
        if matches!(room, Room::For(_)) && !self.bind().await? {
            return Ok(Room::None(missing(&self.queue.name)));
        }
        Ok(room)
    }

    async fn wait_for_room(
        &self,
        capacity: Capacity,
        sizes: &[u64],
        is_lossy: bool,
    ) -> Result<Room, BrokerError> {
        let name = &self.queue.name;
        let started_at = Instant::now();
        loop {
            let Some(count) = self.publisher.counter.current(&self.queue).await? else {
                return Ok(Room::None(missing(name)));
            };
            if is_lossy && count.is_live && count.consumers == 0 {
                let reason = format!("the queue {name} has no consumer, and discards what expires");
                return Ok(Room::None(reason.into()));
            }
            let ready_bytes = match capacity.bytes {
                Some(_) if count.ready > 0 => self.estimate_bytes(count.ready).await?,
                _ => Some(0),
            };
            let room = ready_bytes.map_or(0, |bytes| capacity.fitting(count.ready, bytes, sizes));
            let timeout = match ready_bytes {
                None => statistics_lag(),
                Some(_) if count.consumers > 0 => ROOM_TIMEOUT,
                Some(_) => Duration::ZERO,
            };
            if room > 0 {
                return Ok(Room::For(room));
            } else if started_at.elapsed() >= timeout {
                return Ok(Room::None(full(name)));
            }
            sleep(if capacity.bytes.is_some() { STATISTICS_POLL } else { POLL }).await;
        }
    }

    /// Estimates the bytes of `ready` messages from the statistics, the only source of a queue's
    /// size. Returns `None` if the statistics show none of the queue's messages yet.
    async fn estimate_bytes(&self, ready: u64) -> Result<Option<u64>, BrokerError> {
        let reported =
            catalog::reported(&self.publisher.lookup.management, &self.queue.name).await?;
        let recent = self.publisher.recent(&self.queue.name);
        if reported.ready() == 0 && ready > recent.map_or(0, |recent| recent.count) {
            return Ok(None);
        }
        let mean = reported.message_bytes_ready.div_ceil(reported.ready().max(1));
        Ok(Some(ready.saturating_mul(mean.max(recent.map_or(0, |recent| recent.largest)))))
    }

    /// Declares and binds the replay exchange, and returns whether the queue exists. The exchange
    /// is deleted with the queue, so it is declared each time.
    async fn bind(&mut self) -> Result<bool, BrokerError> {
        if self.exchange.as_str().is_empty() {
            return Ok(true);
        }
        // An alternate exchange from a policy would confirm a message for a queue that is gone.
        let mut arguments = FieldTable::default();
        let nowhere = AMQPValue::LongString(format!("{OWN_PREFIX}nowhere").into());
        arguments.insert("alternate-exchange".into(), nowhere);
        let options =
            ExchangeDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
        let Self { session, channel, exchange, action, .. } = &*self;
        let declare =
            channel.exchange_declare(exchange.clone(), ExchangeKind::Fanout, options, arguments);
        session.ask(action, declare).await?;

        let bind = channel.queue_bind(
            short(&self.queue.name)?,
            exchange.clone(),
            ShortString::default(),
            Default::default(),
            FieldTable::default(),
        );
        match answer(bind).await {
            Ok(()) => Ok(true),
            Err(Failure::Refused { code: NOT_FOUND, .. }) => {
                // An exchange that was never bound does not delete itself.
                let if_unused = ExchangeDeleteOptions { if_unused: true, ..Default::default() };
                let spare = session.channel().await?;
                let _ = answer(spare.exchange_delete(exchange.clone(), if_unused)).await;
                self.channel = confirming_channel(session).await?;
                Ok(false)
            }
            Err(failure) => Err(session.error(failure, action)),
        }
    }

    pub async fn publish(&self, messages: Vec<Outgoing<'_>>) -> Published {
        let started_at = Instant::now();
        let is_lossy = messages.iter().any(|message| message.is_lost_if_expired);
        self.note_sizes(&messages);
        let mut confirms = vec![Confirm::Unknown; messages.len()];
        let mut error = tokio::select! {
            sent = self.send(messages, &mut confirms) => sent.err(),
            () = self.stay_blocked() => Some(alarm()),
        };
        if error.is_some() && self.session.amqp.status().blocked() {
            // Abort, or the unsent copies would arrive when the alarm ends, however much later that
            // is.
            self.session.abort().await;
            error = Some(alarm());
        }

        if let Some(ttl) =
            self.queue.settings.message_ttl.filter(|ttl| is_lossy && *ttl <= SHORT_TTL)
            && let Err(late) = self.await_delivery(started_at + Duration::from_millis(ttl)).await
        {
            confirms.fill(Confirm::Unknown);
            error = error.or(Some(late));
        }
        Published { confirms, error }
    }

    fn note_sizes(&self, messages: &[Outgoing<'_>]) {
        if self.queue.settings.max_bytes.is_none() {
            return;
        }
        let before = self.publisher.recent(&self.queue.name);
        let sizes = messages.iter().map(|message| self.size(message));
        let recent = Recent {
            at: Instant::now(),
            count: messages.len() as u64 + before.map_or(0, |before| before.count),
            largest: sizes.fold(before.map_or(0, |before| before.largest), u64::max),
        };
        lock(&self.publisher.recent).insert(self.queue.name.clone(), recent);
    }

    async fn stay_blocked(&self) {
        while !self.session.amqp.status().blocked() {
            sleep(POLL).await;
        }
        sleep(BLOCKED_CONFIRM_TIMEOUT).await;
        if !self.session.amqp.status().blocked() {
            std::future::pending().await
        }
    }

    async fn send(
        &self,
        messages: Vec<Outgoing<'_>>,
        confirms: &mut [Confirm],
    ) -> Result<(), BrokerError> {
        // Without `mandatory` the broker would confirm a message for a queue that is gone.
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let mut pending = Vec::new();
        for Outgoing { routing_key, properties, body, .. } in messages {
            let exchange = self.exchange.clone();
            let publish =
                self.channel.basic_publish(exchange, routing_key, mandatory, &body, properties);
            pending.push(answer(publish).await);
            if pending.last().is_some_and(Result::is_err) {
                break;
            }
        }

        let name = printable(&self.queue.name);
        let mut outcome = Ok(());
        // Go in order: the earliest failure has the broker's reason, and the later ones only say
        // that the channel is closed.
        for (index, confirm) in pending.into_iter().enumerate() {
            let confirm = confirm.map_err(|failure| self.session.error(failure, &self.action))?;
            match self.session.ask(&self.action, confirm).await? {
                Confirmation::Ack(None) => confirms[index] = Confirm::Stored,
                Confirmation::Nack(None) if self.queue.settings.rejects_publish => {
                    confirms[index] = Confirm::Refused;
                }
                Confirmation::Nack(None) | Confirmation::NotRequested => {
                    outcome =
                        Err(BrokerError::transient(format!("{name} did not accept a message"))
                            .with_remedy("check that it is running and not full"));
                }
                // The library cannot tell which message a return is for.
                Confirmation::Ack(Some(_)) | Confirmation::Nack(Some(_)) => {
                    confirms.fill(Confirm::Unknown);
                    return Err(BrokerError::transient(format!(
                        "{name} was deleted while messages were sent to it"
                    ))
                    .with_remedy("declare it again"));
                }
            }
        }
        outcome
    }

    /// Waits until the queue is empty. If that is before any copy can have expired, all copies have
    /// been delivered.
    async fn await_delivery(&self, expires_at: Instant) -> Result<(), BrokerError> {
        loop {
            let count = self.publisher.counter.current(&self.queue).await?;
            if Instant::now() >= expires_at {
                return Err(BrokerError::transient(format!("the consumers of {} did not take a copy within its message-ttl, so the original is kept", printable(&self.queue.name))).with_remedy("check them, or give the queue a dead-letter exchange"));
            } else if count.is_some_and(|count| count.ready == 0) {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }
}
