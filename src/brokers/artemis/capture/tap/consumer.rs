//! Reads a tap's copies over dedicated connections, and turns them into message events.
//!
//! Copies wait in four temporary queues on the tap's address: small and large, for Core and for
//! AMQP. AMQP copies are read over AMQP, so that the broker need not convert them. If the acceptor
//! takes no AMQP, those that cannot be converted are only counted. The Core connection owns all the
//! queues, so they are deleted when it closes.
//!
//! The `caught_up_to` watermark is published only when the next batch is requested, so that a
//! completeness claim never overtakes the copies that it covers. A loss is published at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::HashSet;
use tokio::sync::watch;

use super::broker_objects::{CLOCK_OFFSET, MAX_MESSAGES};
use super::markers::{COPY_QUEUES, Markers, Progress, Volume};
use crate::brokers::Copies;
use crate::brokers::amqp10::{Client as AmqpClient, Delivery, Receiver};
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::conversion::{Conversion, IS_LARGE_AMQP};
use crate::brokers::artemis::core::consumer::{Arrival, Consumer, Received};
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::naming::Naming;
use crate::brokers::artemis::view::{EventContext, Fields};
use crate::config::Live;
use crate::model::conventions::Interpreter;
use crate::model::conventions::body::MAX_BODY;
use crate::model::ids::{hash, is_generated_name};
use crate::model::{MessageEvent, NodeIndex, Observation, Timestamp};
use crate::protocols::amqp10::message::{APPLICATION_PROPERTIES, Message as AmqpMessage};
use crate::protocols::core::message::{self, Value};
use crate::protocols::core::packet::{Outgoing, TemporaryQueue};
use crate::protocols::core::{self, CoreError};
use crate::{clock, lock};

/// Reading and acknowledging in batches this far apart is what makes a tap cheap for both sides.
pub const BATCH_PAUSE: Duration = Duration::from_millis(10);
const MAX_BATCH: usize = 1_024;
/// The copy queues are indexed in this order: Core small, Core large, AMQP small, AMQP large.
const FIRST_AMQP_COPY_QUEUE: usize = 2;
/// The credit windows for small and for large Core copies, in bytes.
const CORE_WINDOWS: [usize; 2] = [4 << 20, 1 << 20];
/// The credit windows for small and for large AMQP copies, in messages.
const AMQP_WINDOWS: [u32; 2] = [2_000, 4];
/// The ring sizes for small and for large copies. The broker's byte limit ignores large bodies, so
/// a ring bounds their disk use. Small copies need no ring: the address's own limits bound them.
const RING_SIZES: [i64; 2] = [-1, 32];
/// The backlog of large copies that counts as a loss. A ring drops its oldest message when full,
/// and half of a full ring may have been received while the other half still waits.
pub const HALF_RING: usize = RING_SIZES[1] as usize / 2;
pub const LARGE_SUFFIX: &str = "-large";
/// The name suffix of the queue that only counts AMQP copies, if the acceptor speaks no AMQP.
pub const UNREAD_SUFFIX: &str = "-unread";
const MARKER: &str = "brokerscope_mark";
/// How many addresses wildcard diverts may match before they are recreated, on brokers that leak
/// memory for each.
pub const MAX_MATCHED: usize = 5_000;

/// What a feed shares with the tap that opened it.
pub struct Shared {
    pub session: Session,
    pub progress: watch::Sender<Progress>,
    /// The time up to which a caller of `catch_up` is waiting for copies.
    pub wanted: watch::Sender<Timestamp>,
    /// Hashes of the addresses that copies came from.
    pub matched: Mutex<HashSet<u64>>,
    /// The broker closed a Core consumer, as it does when a conversion fails.
    pub was_closed: AtomicBool,
}

/// What is needed to turn a copy into an event about the original message.
#[derive(Clone)]
pub struct Decoding {
    pub node: NodeIndex,
    pub node_hash: u64,
    pub interpreter: Interpreter,
    pub settings: Arc<AddressSettings>,
    pub naming: Live<Naming>,
}

enum AmqpCopyQueues {
    Read(Box<[Receiver; 2]>),
    /// A queue receives nothing without a consumer, so the counting queue has one with no credit.
    Counted {
        _consumer: Box<Consumer>,
    },
}

pub struct Feed {
    pub shared: Arc<Shared>,
    address: String,
    core_copy_queues: [Consumer; 2],
    amqp_copy_queues: AmqpCopyQueues,
    markers: Markers,
    wanted: watch::Receiver<Timestamp>,
    decoding: Decoding,
    /// The value of `decoding.naming` for the current batch.
    naming: Arc<Naming>,
}

impl Feed {
    /// `amqp` holds a connection for each AMQP copy queue, if the acceptor speaks AMQP.
    pub async fn open(
        session: Session,
        amqp: Option<[AmqpClient; 2]>,
        conversion: Conversion,
        address: String,
        byte_limit: usize,
        decoding: Decoding,
    ) -> core::Result<Self> {
        let name = |suffix: &str| format!("{address}.{}{suffix}", uuid::Uuid::new_v4());
        let names = || [name(""), name(LARGE_SUFFIX)];

        // Testing a property first also keeps the broker from miscounting AMQP copies.
        let or_marker = |condition: String| format!("{MARKER} IS NOT NULL OR {condition}");
        let filters = ["IS NULL", "IS NOT NULL"].map(|test| {
            or_marker(format!("_AMQ_LARGE_SIZE {test} AND {}", conversion.over_core()))
        });
        let core_names = names();
        let subscribe = |size: usize| {
            let queue = queue(&address, &core_names[size], &filters[size], RING_SIZES[size]);
            session.subscribe(queue, CORE_WINDOWS[size])
        };
        let core_copy_queues = [subscribe(0).await?, subscribe(1).await?];

        let rest = conversion.not_over_core();
        let amqp_copy_queues = if let Some([small, large]) = amqp {
            let amqp_names = names();
            let filters =
                [format!("{rest} AND AMQSize > 0"), IS_LARGE_AMQP.to_owned()].map(or_marker);
            let consume = async |client: AmqpClient, size: usize| {
                let queue = queue(&address, &amqp_names[size], &filters[size], RING_SIZES[size]);
                session.ask(Outgoing::CreateQueue(queue)).await?;
                let mut receiver = client.consume(&format!("{address}::{}", queue.name), 0).await?;
                receiver.set_credit(AMQP_WINDOWS[size]);
                core::Result::Ok(receiver)
            };
            AmqpCopyQueues::Read(Box::new([consume(small, 0).await?, consume(large, 1).await?]))
        } else {
            let name = name(UNREAD_SUFFIX);
            let filter = format!("{MARKER} IS NULL AND {rest}");
            let consumer = session.subscribe(queue(&address, &name, &filter, 1), 0).await?;
            AmqpCopyQueues::Counted { _consumer: Box::new(consumer) }
        };

        // Wait for this send's answer, so that a missing permission shows now.
        session.ask(Outgoing::Send { message: &marker(&address, 0) }).await?;

        let small = (MAX_MESSAGES - 4 * HALF_RING) / 2;
        let limits = Volume { messages: [small, HALF_RING, small, HALF_RING], bytes: byte_limit };
        let markers = Markers::new(limits, clock::now());
        let progress = watch::Sender::new(markers.progress());
        let (wanted_sender, wanted) = watch::channel(Timestamp::MIN);
        let shared = Arc::new(Shared {
            session,
            progress,
            wanted: wanted_sender,
            matched: Mutex::default(),
            was_closed: AtomicBool::new(false),
        });
        let naming = decoding.naming.get();
        Ok(Self {
            shared,
            address,
            core_copy_queues,
            amqp_copy_queues,
            markers,
            wanted,
            decoding,
            naming,
        })
    }

    async fn read(&mut self) -> core::Result<Vec<MessageEvent>> {
        // Publish progress only now, when the caller has handled the previous batch.
        self.shared
            .progress
            .send_if_modified(|known| std::mem::replace(known, self.markers.progress()) != *known);

        if let Some(number) = self.markers.next_due(*self.wanted.borrow_and_update(), clock::now())
        {
            drop(
                self.shared.session.ask(Outgoing::Send { message: &marker(&self.address, number) }),
            );
        }

        let body_limit = if self.decoding.interpreter.reads_bodies() { MAX_BODY } else { 0 };
        self.amqp_copy_queues.limit_bodies(body_limit);
        for copy_queue in &mut self.core_copy_queues {
            copy_queue.limit_large_bodies(body_limit);
        }

        let [small, large] = &mut self.core_copy_queues;
        let first = tokio::select! {
            received = small.next_frame() => received?.map(|it| Copied::Core(0, it)),
            received = large.next_frame() => received?.map(|it| Copied::Core(1, it)),
            copy = self.amqp_copy_queues.next_frame() => copy?,
            _ = self.wanted.changed() => None,
        };

        let mut copies = Vec::from_iter(first);
        for size in [1, 0] {
            let copy_queue = &mut self.core_copy_queues[size];
            for received in std::iter::from_fn(|| copy_queue.try_next().transpose()).take(MAX_BATCH)
            {
                copies.push(Copied::Core(size, received?));
            }
            copy_queue.settle();
        }
        self.amqp_copy_queues.take_batch(&mut copies)?;

        self.naming = self.decoding.naming.get();
        let events: Vec<_> = copies.into_iter().filter_map(|copy| self.accept(copy)).collect();
        // Publish a loss at once, because its backlog no longer shows on the broker.
        let unbroken_since = self.markers.progress().unbroken_since;
        self.shared.progress.send_if_modified(|known| {
            std::mem::replace(&mut known.unbroken_since, unbroken_since) != unbroken_since
        });

        let mut matched = lock(&self.shared.matched);
        let room = MAX_MATCHED.saturating_sub(matched.len());
        matched.extend(events.iter().take(room).map(|it| hash(0, it.address.as_bytes())));
        Ok(events)
    }

    fn accept(&mut self, copy: Copied) -> Option<MessageEvent> {
        match copy {
            Copied::Core(_, Received::Marker { .. }) => None,
            Copied::Core(copy_queue, Received::Message(Arrival { message, at, size })) => {
                let Ok(fields) = Fields::from_message(&message, &self.decoding.interpreter) else {
                    self.markers.note_loss(clock::now());
                    return None;
                };
                if fields.origin.address.is_none() {
                    self.accept_marker(
                        copy_queue,
                        &message.property(MARKER).and_then(Value::text)?,
                    );
                    return None;
                }
                self.accept_copy(
                    copy_queue,
                    fields,
                    if copy_queue == 0 { size } else { message.envelope.len() },
                    at,
                )
            }
            Copied::Amqp(size, delivery) => {
                let message = AmqpMessage::read(&delivery.bytes);
                let mut fields =
                    Fields::from_amqp(&message, &self.decoding.interpreter, delivery.at);
                if !delivery.is_whole() {
                    fields.content.note_cut();
                }
                let copy_queue = FIRST_AMQP_COPY_QUEUE + size;
                if fields.origin.address.is_none() {
                    match message.entry(APPLICATION_PROPERTIES, MARKER).and_then(|it| it.text()) {
                        Some(number) => self.accept_marker(copy_queue, number),
                        None => self.markers.note_loss(clock::now()),
                    }
                    return None;
                }
                // The broker keeps a large copy's body on disk, so only its headers use memory.
                let headers = message.sections.iter().filter(|section| !section.is_body());
                let header_bytes = headers.map(|section| section.value.data.len()).sum();
                let bytes = if size == 0 { delivery.size } else { header_bytes };
                self.accept_copy(copy_queue, fields, bytes, delivery.at)
            }
        }
    }

    fn accept_marker(&mut self, copy_queue: usize, number: &str) {
        let Ok(number) = number.parse() else { return };
        self.markers.add_arrival(copy_queue, number);
        if matches!(self.amqp_copy_queues, AmqpCopyQueues::Counted { .. }) {
            for amqp_queue in FIRST_AMQP_COPY_QUEUE..COPY_QUEUES {
                self.markers.add_arrival(amqp_queue, number);
            }
        }
    }

    fn accept_copy(
        &mut self,
        copy_queue: usize,
        mut fields: Fields,
        bytes: usize,
        at: Timestamp,
    ) -> Option<MessageEvent> {
        let address = fields.origin.address.take()?;
        self.markers.add_copy(copy_queue, broker_memory(bytes), at);
        // A message that the broker moves to a dead-letter queue no longer asks for a reply.
        if self.decoding.settings.dlq_kind(&address).is_some() {
            return None;
        }

        fields.broker_id = fields.origin.broker_id.unwrap_or(fields.broker_id);
        fields.resolve_reply_to(&self.naming);
        let stamped = (fields.expiration > CLOCK_OFFSET)
            .then(|| std::mem::take(&mut fields.expiration) - CLOCK_OFFSET);
        let routed_at = stamped
            .or(fields.ingress_at)
            .map(|millis| (self.decoding.node, Timestamp::from_millis(millis)));
        let context = EventContext::published(address, self.decoding.node_hash, at);
        let mut event = fields.into_event(context, &self.decoding.interpreter);
        event.address_is_temporary = is_generated_name(&event.address);
        event.identify_as_announced();
        event.sent.broker_clock = routed_at;
        event.sent.earliest = Some(self.markers.progress().caught_up_to.min(at));
        Some(event)
    }
}

/// A delivery from a copy queue, with its size class: 0 for small copies, and 1 for large ones.
enum Copied {
    Core(usize, Received),
    Amqp(usize, Delivery),
}

impl AmqpCopyQueues {
    fn limit_bodies(&mut self, limit: usize) {
        let Self::Read(copy_queues) = self else { return };
        for copy_queue in copy_queues.iter_mut() {
            copy_queue.set_largest(limit);
        }
    }

    async fn next_frame(&mut self) -> core::Result<Option<Copied>> {
        let Self::Read(copy_queues) = self else { return std::future::pending().await };
        let [small, large] = &mut **copy_queues;
        Ok(tokio::select! {
            delivery = small.next_frame() => delivery?.map(|it| Copied::Amqp(0, it)),
            delivery = large.next_frame() => delivery?.map(|it| Copied::Amqp(1, it)),
        })
    }

    /// Adds the copies that have already arrived, and renews the credit that they used.
    fn take_batch(&mut self, copies: &mut Vec<Copied>) -> core::Result<()> {
        let Self::Read(copy_queues) = self else { return Ok(()) };
        for (size, copy_queue) in copy_queues.iter_mut().enumerate() {
            for delivery in std::iter::from_fn(|| copy_queue.try_next().transpose()).take(MAX_BATCH)
            {
                copies.push(Copied::Amqp(size, delivery?));
            }
            copy_queue.top_up_credit(AMQP_WINDOWS[size]);
        }
        Ok(())
    }
}

fn queue<'a>(
    address: &'a str,
    name: &'a str,
    filter: &'a str,
    ring_size: i64,
) -> TemporaryQueue<'a> {
    TemporaryQueue { address, name, filter: Some(filter), is_multicast: true, ring_size }
}

fn marker(address: &str, number: u64) -> Vec<u8> {
    message::encode_text(address, "", &[(MARKER, &number.to_string())])
}

/// An upper bound on the memory that the broker charges for a copy: a buffer that may have doubled,
/// the decoded properties, and a fixed overhead.
fn broker_memory(size: usize) -> usize {
    size * 3 + 1_024
}

#[async_trait]
impl Copies for Feed {
    async fn next(&mut self) -> Option<Vec<Observation>> {
        let read = self.read().await.inspect_err(|error| {
            self.shared.was_closed.store(*error == CoreError::ConsumerClosed, Ordering::Relaxed);
            self.shared.session.client().fail(error.clone());
        });
        Some(read.ok()?.into_iter().map(|it| Observation::Message(Box::new(it))).collect())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.shared.session.client().fail(CoreError::Closed);
    }
}
