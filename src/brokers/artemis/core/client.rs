//! Runs one Core socket to one node: sends pings, and routes each incoming packet to its waiter.
//!
//! Answers are matched to requests by their order on each channel, so a request keeps its place
//! even if its future is dropped. Deliveries go to their consumer's [`Inbox`]. Any failure ends the
//! whole connection, and every waiter then sees the first error.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use crate::model::Timestamp;
use crate::protocols::core::framing::{Decoder, Frame, wants_bodies};
use crate::protocols::core::packet::{
    CONNECTION_CHANNEL, ClusterNode, FIRST_SESSION_CHANNEL, HANDSHAKE, Incoming, LOGIN_CHANNEL,
    Outgoing, Part,
};
use crate::protocols::core::{CoreError, Result};
use crate::{clock, lock};

/// The connection's time to live. Short, so that the broker soon drops our queues if we freeze.
const TIME_TO_LIVE: Duration = Duration::from_secs(10);
const PING_PERIOD: Duration = Duration::from_secs(2);
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const READ_SIZE: usize = 64 << 10;
/// The most unread bytes per consumer. Credit keeps deliveries far below this, so the limit only
/// stops a peer that ignores credit.
const MAX_UNREAD: usize = 96 << 20;
const MAX_CLUSTER_NODES: usize = 1_024;

#[derive(Debug)]
pub struct Delivery {
    pub part: Part,
    pub cost: usize,
    pub arrived_at: Timestamp,
    /// The value of [`Client::received`] just before this frame.
    pub offset: u64,
}

/// A consumer's end of the connection.
#[derive(Debug)]
pub struct Inbox {
    pub deliveries: mpsc::UnboundedReceiver<Delivery>,
    unread: Arc<AtomicUsize>,
}

impl Inbox {
    pub fn mark_read(&self, delivery: &Delivery) {
        self.unread.fetch_sub(delivery.held_size(), Ordering::Relaxed);
    }
}

impl Delivery {
    fn held_size(&self) -> usize {
        match &self.part {
            Part::Whole(message) if message.body.is_none() => message.envelope.len(),
            _ => self.cost,
        }
    }
}

#[derive(Debug, Default)]
struct Waiters {
    /// The waiters for answers, by channel, in the order of their requests.
    answers: HashMap<i64, VecDeque<oneshot::Sender<Result<Bytes>>>>,
    consumers: HashMap<i64, (mpsc::UnboundedSender<Delivery>, Arc<AtomicUsize>)>,
    next_id: i64,
    received: u64,
}

#[derive(Debug, Default)]
pub struct Cluster {
    pub nodes: BTreeMap<String, ClusterNode>,
    is_listed: bool,
}

#[derive(Debug)]
struct Shared {
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    waiters: Mutex<Waiters>,
    cluster: watch::Sender<Cluster>,
    failure: watch::Sender<Option<CoreError>>,
}

#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

impl Client {
    /// Starts the protocol on a connected stream, until it fails or [`Self::fail`] is called. After
    /// a short read the client waits for `pause`, so that a busy stream is read in few large
    /// pieces.
    pub fn start(stream: impl AsyncRead + AsyncWrite + Send + 'static, pause: Duration) -> Self {
        let (outgoing, to_write) = mpsc::unbounded_channel();
        let (waiters, cluster, failure) = Default::default();
        let client = Self(Arc::new(Shared { outgoing, waiters, cluster, failure }));

        let driver = client.clone();
        tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            let error = tokio::select! {
                // Prefer the read error: what the peer said before it hung up explains more.
                biased;
                Err(error) = driver.read(reader, pause) => error,
                Err(error) = write(writer, to_write) => error,
                error = driver.failed() => error,
            };
            driver.fail(error);
        });
        client
    }

    /// Ends the connection. The first error given is the one that every waiter sees.
    pub fn fail(&self, error: CoreError) {
        self.0
            .failure
            .send_if_modified(|failure| failure.is_none() && failure.replace(error).is_none());
        let mut waiters = lock(&self.0.waiters);
        waiters.answers.clear();
        waiters.consumers.clear();
    }

    pub fn failure(&self) -> Option<CoreError> {
        self.0.failure.borrow().clone()
    }

    pub async fn failed(&self) -> CoreError {
        let _ = self.0.failure.subscribe().wait_for(Option::is_some).await;
        self.failure().unwrap_or(CoreError::Closed)
    }

    async fn read(&self, mut reader: impl AsyncRead + Unpin, pause: Duration) -> Result<()> {
        let mut decoder = Decoder::default();
        let mut buffer = BytesMut::new();
        loop {
            if buffer.capacity() - buffer.len() < READ_SIZE / 8 {
                buffer.reserve(READ_SIZE);
            }
            // The broker echoes every ping, so silence means that it is gone.
            let read = timeout(TIME_TO_LIVE, reader.read_buf(&mut buffer)).await;
            if read.map_err(|_| CoreError::Timeout)?? == 0 {
                return Err(CoreError::Closed);
            }
            let has_more = buffer.len() == buffer.capacity();
            if self.dispatch_all(&mut decoder, &mut buffer)? > READ_SIZE * 4 {
                // Release the capacity that one huge frame needed.
                buffer = BytesMut::from(&buffer[..]);
            }
            if !has_more && !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
    }

    /// Dispatches every complete frame in `buffer`, and returns the size of the largest.
    fn dispatch_all(&self, decoder: &mut Decoder, buffer: &mut BytesMut) -> Result<usize> {
        let arrived_at = clock::now();
        let mut largest = 0;
        let mut waiters = lock(&self.0.waiters);
        while let Some(frame) = decoder.decode(buffer)? {
            largest = frame.size.max(largest);
            self.dispatch(frame, arrived_at, &mut waiters)?;
        }
        Ok(largest)
    }

    fn dispatch(&self, frame: Frame, arrived_at: Timestamp, waiters: &mut Waiters) -> Result<()> {
        let offset = waiters.received;
        waiters.received += frame.size as u64;
        match frame.packet {
            Incoming::Disconnect => return Err(CoreError::ShuttingDown),
            Incoming::Answer(answer) => {
                if let Some(waiter) =
                    waiters.answers.get_mut(&frame.channel).and_then(VecDeque::pop_front)
                {
                    let _ = waiter.send(answer);
                }
                waiters.answers.retain(|_, waiting| !waiting.is_empty());
            }
            Incoming::Delivery { consumer, mut part } => {
                if let Part::Chunk { bytes, .. } = &mut part
                    && !wants_bodies(frame.channel)
                {
                    *bytes = Bytes::new();
                }
                let Some((inbox, unread)) = waiters.consumers.get(&consumer) else { return Ok(()) };
                let delivery = Delivery { part, cost: frame.size, arrived_at, offset };
                if unread.fetch_add(delivery.held_size(), Ordering::Relaxed) > MAX_UNREAD {
                    return Err(CoreError::Malformed("far more than it had credit for"));
                }
                let _ = inbox.send(delivery);
            }
            Incoming::NodeUp { node, is_last } => self.0.cluster.send_modify(|cluster| {
                cluster.is_listed |= is_last;
                if cluster.nodes.len() < MAX_CLUSTER_NODES {
                    cluster.nodes.insert(node.id.clone(), node);
                }
            }),
            Incoming::NodeDown { id } => {
                self.0.cluster.send_modify(|cluster| drop(cluster.nodes.remove(&id)))
            }
            Incoming::Other => {}
        }
        Ok(())
    }

    pub fn tell(&self, channel: i64, packet: Outgoing) {
        let _ = self.0.outgoing.send(packet.encode(channel));
    }

    /// Sends a request at once. Its answer is matched to it even if the future is dropped.
    pub fn ask(&self, channel: i64, packet: Outgoing) -> impl Future<Output = Result<()>> + use<> {
        let answer = self.query(channel, packet);
        async move { answer.await.map(drop) }
    }

    /// Like [`Self::ask`], but returns the answer's payload.
    pub fn query(
        &self,
        channel: i64,
        packet: Outgoing,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        let (waiter, answer) = oneshot::channel();
        let mut waiters = lock(&self.0.waiters);
        if self.failure().is_none() {
            waiters.answers.entry(channel).or_default().push_back(waiter);
            self.tell(channel, packet);
        }
        let client = self.clone();
        async move {
            match client.in_time(answer).await? {
                Ok(answer) => answer,
                Err(_) => Err(client.failed().await),
            }
        }
    }

    /// Awaits `work`, and fails the connection after `ANSWER_TIMEOUT`. A broker that pings but does
    /// not answer is treated as gone.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        timeout(ANSWER_TIMEOUT, work)
            .await
            .map_err(|_| CoreError::Timeout)
            .inspect_err(|error| self.fail(error.clone()))
    }

    /// Logs in, and returns the new session's channel.
    pub async fn create_session(
        &self,
        user: Option<&str>,
        password: Option<&str>,
        with_bodies: bool,
    ) -> Result<i64> {
        let mut channel = FIRST_SESSION_CHANNEL + 2 * self.next_id();
        channel += i64::from(wants_bodies(channel) != with_bodies);
        let name = format!("brokerscope-{}", uuid::Uuid::new_v4());
        self.ask(LOGIN_CHANNEL, Outgoing::CreateSession { name: &name, channel, user, password })
            .await?;
        Ok(channel)
    }

    pub fn next_id(&self) -> i64 {
        let mut waiters = lock(&self.0.waiters);
        waiters.next_id += 1;
        waiters.next_id
    }

    /// The total size of all frames received so far, in bytes.
    pub fn received(&self) -> u64 {
        lock(&self.0.waiters).received
    }

    pub fn open_inbox(&self, consumer: i64) -> Inbox {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let unread = Arc::new(AtomicUsize::new(0));
        let mut waiters = lock(&self.0.waiters);
        if self.failure().is_none() {
            waiters.consumers.insert(consumer, (sender, unread.clone()));
        }
        Inbox { deliveries, unread }
    }

    pub fn close_inbox(&self, consumer: i64) {
        lock(&self.0.waiters).consumers.remove(&consumer);
    }

    /// Subscribes to the cluster's topology. The broker allows this once, after a login.
    pub async fn follow_cluster(&self) {
        let mut cluster = self.0.cluster.subscribe();
        self.tell(CONNECTION_CHANNEL, Outgoing::SubscribeToTopology);
        // A node that has just started may not have listed even itself yet.
        let _ = timeout(PING_PERIOD, cluster.wait_for(|cluster| cluster.is_listed)).await;
    }

    pub fn cluster(&self) -> watch::Ref<'_, Cluster> {
        self.0.cluster.borrow()
    }
}

async fn write(
    mut writer: impl AsyncWrite + Unpin,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
) -> Result<()> {
    let ping = Outgoing::Ping { time_to_live_millis: TIME_TO_LIVE.as_millis() as i64 }
        .encode(CONNECTION_CHANNEL);
    let mut pings =
        tokio::time::interval_at(tokio::time::Instant::now() + PING_PERIOD, PING_PERIOD);
    pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut bytes = [HANDSHAKE, &ping].concat();
    loop {
        while let Ok(frame) = frames.try_recv() {
            bytes.extend(frame);
        }
        let written = async { writer.write_all(&bytes).await.and(writer.flush().await) };
        timeout(TIME_TO_LIVE, written).await.map_err(|_| CoreError::Timeout)??;
        bytes = tokio::select! {
            frame = frames.recv() => frame.ok_or(CoreError::Closed)?,
            _ = pings.tick() => ping.clone(),
        };
    }
}
