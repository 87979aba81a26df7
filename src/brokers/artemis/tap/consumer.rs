//! Reads a tap's copies, over a connection of their own. Its queues die with that connection.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use foldhash::HashSet;
use tokio::sync::watch;

use super::fixtures::{CLOCK_OFFSET, MAX_MESSAGES};
use super::marks::{LANES, Marks, Progress, Volume};
use crate::brokers::Copies;
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::core::consumer::{Arrival, Consumer, Received};
use crate::brokers::artemis::core::message::{self, Value};
use crate::brokers::artemis::core::packet::{Outgoing, TemporaryQueue};
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::core::{self, CoreError};
use crate::brokers::artemis::headers::{CorrelationHeaders, Fields};
use crate::model::ids::{hash, is_generated_name};
use crate::model::observation::Presence;
use crate::model::{Micros, NodeIndex, Observation, Sighting};
use crate::{clock, lock};

/// Reading and acknowledging in batches this far apart is what makes a tap cheap for both sides.
pub const BATCH_PAUSE: Duration = Duration::from_millis(10);
const MAX_BATCH: usize = 1_024;
const WINDOWS: [usize; LANES] = [4 << 20, 1 << 20];
/// The broker's byte limit ignores large bodies, so a ring bounds the disk that they take. Small
/// copies need none, as the address's own limits hold them.
const RING_SIZES: [i64; LANES] = [-1, 64];
/// A ring drops its oldest, so of a full one half may have been received and half still wait.
pub const HALF_RING: usize = RING_SIZES[1] as usize / 2;
pub const LARGE_SUFFIX: &str = "-large";
const MARK: &str = "brokerscope_mark";
/// A large AMQP message has no size property, and gives its own size as 0.
const IS_LARGE: &str = "(_AMQ_LARGE_SIZE IS NOT NULL OR AMQSize = 0)";
/// How many addresses a wildcard may have matched before it is renewed, where that leaks memory.
pub const MAX_MATCHED: usize = 5_000;

/// What a feed shares with the tap that opened it.
pub struct Shared {
    pub session: Session,
    pub progress: watch::Sender<Progress>,
    /// The time up to which someone waits for copies.
    pub wanted: watch::Sender<Micros>,
    /// Hashes of the addresses that copies came from.
    pub matched: Mutex<HashSet<u64>>,
}

/// What is needed to turn a copy into a sighting of its original.
#[derive(Clone)]
pub struct Decoding {
    pub node: NodeIndex,
    pub node_hash: u64,
    pub headers: CorrelationHeaders,
    pub settings: Arc<AddressSettings>,
}

pub struct Feed {
    pub shared: Arc<Shared>,
    address: String,
    lanes: [Consumer; LANES],
    marks: Marks,
    wanted: watch::Receiver<Micros>,
    decoding: Decoding,
}

impl Feed {
    pub async fn open(
        session: Session,
        address: String,
        byte_limit: usize,
        decoding: Decoding,
    ) -> core::Result<Self> {
        // Testing a property also keeps the broker from miscounting AMQP copies.
        let filters = [
            format!("{MARK} IS NOT NULL OR NOT {IS_LARGE}"),
            format!("{MARK} IS NOT NULL OR {IS_LARGE}"),
        ];
        let subscribe = async |lane: usize| {
            let name = &format!("{address}.{}{}", uuid::Uuid::new_v4(), ["", LARGE_SUFFIX][lane]);
            let (address, filter, ring_size) = (&address, Some(&*filters[lane]), RING_SIZES[lane]);
            let queue = TemporaryQueue { address, name, filter, is_multicast: true, ring_size };
            session.subscribe(queue, WINDOWS[lane]).await
        };
        let lanes = [subscribe(0).await?, subscribe(1).await?];
        // A send that is waited for, so that a missing permission shows now.
        session.ask(Outgoing::Send { message: &mark(&address, 0) }).await?;
        let limits =
            Volume { messages: [MAX_MESSAGES - 2 * HALF_RING, HALF_RING], bytes: byte_limit };
        let marks = Marks::new(limits, clock::now());
        let (progress, (wanted_sender, wanted)) =
            (watch::Sender::new(marks.progress()), watch::channel(Micros::MIN));
        let shared = Shared { session, progress, wanted: wanted_sender, matched: Mutex::default() };
        Ok(Self { shared: Arc::new(shared), address, lanes, marks, wanted, decoding })
    }

    async fn read(&mut self) -> core::Result<Vec<Sighting>> {
        // Only now has the last batch been dealt with.
        self.shared
            .progress
            .send_if_modified(|known| std::mem::replace(known, self.marks.progress()) != *known);
        if let Some(number) = self.marks.next_due(*self.wanted.borrow_and_update(), clock::now()) {
            drop(self.shared.session.ask(Outgoing::Send { message: &mark(&self.address, number) }));
        }
        let [small, large] = &mut self.lanes;
        let (lane, first) = tokio::select! {
            received = small.next_frame() => (0, received?),
            received = large.next_frame() => (1, received?),
            _ = self.wanted.changed() => (0, None),
        };
        let mut sightings = Vec::new();
        sightings.extend(first.and_then(|received| self.accept(lane, received)));
        for lane in (0..LANES).rev() {
            for _ in 0..MAX_BATCH {
                let Some(received) = self.lanes[lane].try_next()? else { break };
                sightings.extend(self.accept(lane, received));
            }
            self.lanes[lane].settle();
        }
        // A loss is told at once, as its backlog no longer shows on the broker.
        let unbroken_since = self.marks.progress().unbroken_since;
        self.shared.progress.send_if_modified(|known| {
            std::mem::replace(&mut known.unbroken_since, unbroken_since) != unbroken_since
        });
        let mut matched = lock(&self.shared.matched);
        let room = MAX_MATCHED.saturating_sub(matched.len());
        matched.extend(sightings.iter().take(room).map(|it| hash(0, it.address.as_bytes())));
        Ok(sightings)
    }

    fn accept(&mut self, lane: usize, received: Received) -> Option<Sighting> {
        let Received::Message(Arrival { message, at, size }) = received else { return None };
        let Ok(mut fields) = Fields::from_message(&message, &self.decoding.headers) else {
            self.marks.note_loss(clock::now());
            return None;
        };
        let Some(address) = fields.origin.address.take() else {
            self.marks
                .add_arrival(lane, message.property(MARK).and_then(Value::text)?.parse().ok()?);
            return None;
        };
        self.marks.add_copy(
            lane,
            broker_memory(if lane == 0 { size } else { message.envelope.len() }),
            at,
        );
        // What the broker moves to a dead-letter queue asks for no reply any more.
        if self.decoding.settings.graveyard(&address).is_some() {
            return None;
        }

        fields.broker_id = fields.origin.broker_id.unwrap_or(fields.broker_id);
        let stamped = (fields.expiration > CLOCK_OFFSET)
            .then(|| std::mem::take(&mut fields.expiration) - CLOCK_OFFSET);
        let routed_at = stamped
            .or(fields.ingress_at)
            .map(|millis| (self.decoding.node, Micros::millis(millis)));
        let mut sighting =
            fields.into_sighting(address, self.decoding.node_hash, at, Presence::Routed);
        sighting.address_is_temporary = is_generated_name(&sighting.address);
        sighting.sent.broker_clock = routed_at;
        sighting.sent.earliest = Some(self.marks.progress().caught_up_to.min(at));
        Some(sighting)
    }
}

fn mark(address: &str, number: u64) -> Vec<u8> {
    message::encode_text(address, "", &[(MARK, &number.to_string())])
}

/// No less than the broker charges for a copy: a buffer that may have doubled, its decoded
/// properties, and a fixed part.
fn broker_memory(size: usize) -> usize {
    size * 3 + 1_024
}

#[async_trait]
impl Copies for Feed {
    async fn next(&mut self) -> Option<Vec<Observation>> {
        let read =
            self.read().await.inspect_err(|error| self.shared.session.client().fail(error.clone()));
        Some(read.ok()?.into_iter().map(|it| Observation::Message(Box::new(it))).collect())
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.shared.session.client().fail(CoreError::Closed);
    }
}
