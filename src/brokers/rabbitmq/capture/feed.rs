//! The agent's own queue, bound to the firehose or the event exchange.
//!
//! The queue must never refuse a publisher, and its reader must know how far it has read and
//! whether it has missed anything. So the agent publishes timestamped markers through the queue:
//! when a marker arrives, everything queued before that time has been read. When the queue is full,
//! it dead-letters its oldest messages into a second queue, the shed queue. The shed queue keeps
//! one message, whose presence shows that messages were lost.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicGetOptions, ExchangeDeclareOptions,
    QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Acker, Channel, Consumer, ExchangeKind};
use tokio::sync::mpsc;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::session::{Failure, Session, answer};
use crate::clock;
use crate::model::Timestamp;

const MAX_MESSAGES: i64 = 100_000;
const MAX_BYTES: i64 = 64 << 20;
/// The queue's length limits do not count prefetched messages, which come with their bodies.
const PREFETCH: u16 = 500;
const MAX_DECODED: usize = 8_192;
const MARKER_KEY: &str = "marker";
const SHED_KEY: &str = "shed";

pub enum Entry<T> {
    Item(T),
    /// Everything that reached the queue before this time has been read.
    Marker(Timestamp),
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The message reached the queue after this time, which is that of the last marker.
    pub after: Timestamp,
    pub at: Timestamp,
}

pub struct Source<'a> {
    pub purpose: &'a str,
    pub exchange: &'a str,
    pub keys: &'a [&'a str],
}

/// An open feed. Its queues are exclusive, so the broker deletes them with the connection.
pub struct Feed {
    pub session: Arc<Session>,
    /// The name of the feed's queue, and of the exchange that markers go through.
    pub name: ShortString,
    shed_queue: ShortString,
    channel: Channel,
    reader: tokio::task::JoinHandle<()>,
}

impl Feed {
    pub async fn open<T: Send + 'static>(
        session: Arc<Session>,
        source: &Source<'_>,
        decode: impl FnMut(&Delivery, Arrival, &mut Vec<T>) + Send + 'static,
    ) -> Result<(Self, mpsc::Receiver<Entry<T>>), Failure> {
        let name = format!("{OWN_PREFIX}{}.{}", source.purpose, uuid::Uuid::new_v4().simple());
        let shed_queue: ShortString = format!("{name}.{SHED_KEY}").into();
        let name: ShortString = name.into();
        let channel = answer(session.amqp.create_channel()).await?;
        let bind = async |queue: &ShortString, exchange: ShortString, key: &str| {
            answer(channel.queue_bind(
                queue.clone(),
                exchange,
                key.into(),
                Default::default(),
                FieldTable::default(),
            ))
            .await
        };

        let exclusive =
            QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        answer(channel.queue_declare(
            name.clone(),
            exclusive,
            arguments(MAX_MESSAGES, name.as_str()),
        ))
        .await?;
        answer(channel.queue_declare(
            shed_queue.clone(),
            exclusive,
            arguments(1, &format!("{OWN_PREFIX}nowhere")),
        ))
        .await?;

        let auto_delete = ExchangeDeclareOptions { auto_delete: true, ..Default::default() };
        answer(channel.exchange_declare(
            name.clone(),
            ExchangeKind::Direct,
            auto_delete,
            FieldTable::default(),
        ))
        .await?;
        bind(&name, name.clone(), MARKER_KEY).await?;
        bind(&shed_queue, name.clone(), SHED_KEY).await?;

        let opened_at = clock::now();
        for key in source.keys {
            bind(&name, source.exchange.into(), key).await?;
        }

        answer(channel.basic_qos(PREFETCH, Default::default())).await?;
        let consume = channel.basic_consume(
            name.clone(),
            name.clone(),
            BasicConsumeOptions::default(),
            FieldTable::default(),
        );
        let consumer = answer(consume).await?;
        let (sender, entries) = mpsc::channel(MAX_DECODED);
        let reader =
            tokio::spawn(read(consumer, name.clone(), opened_at, decode, sender).map(drop));
        Ok((Self { session, name, shed_queue, channel, reader }, entries))
    }

    pub fn is_alive(&self) -> bool {
        !self.reader.is_finished()
    }

    /// Whether the broker has stopped reading our markers, as it does at a memory or disk alarm.
    pub fn is_blocked(&self) -> bool {
        self.session.amqp.status().blocked()
    }

    /// Publishes a marker, and returns the time that the marker carries.
    pub async fn mark(&self) -> Result<Timestamp, BrokerError> {
        let now = clock::now();
        let body = now.0.to_be_bytes();
        let publish = self.channel.basic_publish(
            self.name.clone(),
            MARKER_KEY.into(),
            Default::default(),
            &body,
            Default::default(),
        );
        // Await the confirmation, which would otherwise be kept even though confirms are off.
        self.session
            .ask("write to its own queue", async { publish.await?.await })
            .await
            .map(|_| now)
    }

    /// Whether messages were lost between the previous call and the last marker that was read.
    pub async fn has_shed(&self) -> Result<bool, BrokerError> {
        let get = self.channel.basic_get(self.shed_queue.clone(), BasicGetOptions { no_ack: true });
        Ok(self.session.ask("read its own queue", get).await?.is_some())
    }

    /// Deletes the queue and closes the connection, or aborts the connection if it is blocked.
    pub async fn close(&self) {
        if self.is_blocked() {
            // The broker would read no request until its alarm clears, and would keep the queue
            // that long.
            return self.session.abort().await;
        }
        let delete = self.channel.queue_delete(self.name.clone(), Default::default());
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), delete).await;
        self.session.close().await;
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// The arguments of a feed's queue. Each is set explicitly, because a policy could otherwise make
/// the queue refuse publishers, or shed into an application's exchange.
fn arguments(most: i64, dead_letter_exchange: &str) -> FieldTable {
    let mut table = FieldTable::default();
    let texts = [
        ("x-queue-type", "classic"),
        ("x-overflow", "drop-head"),
        ("x-dead-letter-exchange", dead_letter_exchange),
        ("x-dead-letter-routing-key", SHED_KEY),
    ];
    for (key, text) in texts {
        table.insert(key.into(), AMQPValue::LongString(text.into()));
    }
    table.insert("x-max-length".into(), AMQPValue::LongLongInt(most));
    if most > 1 {
        table.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(MAX_BYTES));
    }
    table
}

/// Decodes deliveries into `entries`, until the connection ends or the receiver is dropped.
async fn read<T>(
    mut deliveries: Consumer,
    own_exchange: ShortString,
    mut after: Timestamp,
    mut decode: impl FnMut(&Delivery, Arrival, &mut Vec<T>),
    entries: mpsc::Sender<Entry<T>>,
) -> Option<()> {
    let mut items = Vec::new();
    let mut unacknowledged = 0;
    let mut due = None::<Acker>;
    loop {
        // Backpressure comes only from delaying acknowledgements, so bodies never pile up here.
        let delivery = tokio::select! {
            biased;
            room = entries.reserve_many(MAX_DECODED / 4), if due.is_some() => {
                room.ok()?;
                due.take()?.ack(BasicAckOptions { multiple: true }).await.ok()?;
                continue;
            }
            delivery = deliveries.next() => delivery?.ok()?,
        };
        let is_marker = delivery.exchange == own_exchange;
        if is_marker {
            after =
                after.max(Timestamp(i64::from_be_bytes(delivery.data.as_slice().try_into().ok()?)));
            entries.send(Entry::Marker(after)).await.ok()?;
        } else {
            decode(&delivery, Arrival { after, at: clock::now() }, &mut items);
        }
        for item in items.drain(..) {
            entries.send(Entry::Item(item)).await.ok()?;
        }
        unacknowledged += 1;
        if is_marker || unacknowledged >= PREFETCH / 5 {
            due = Some(delivery.acker);
            unacknowledged = 0;
        }
    }
}
