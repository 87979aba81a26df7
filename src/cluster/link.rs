//! One live connection to another member, carrying dispatches and RPCs in both directions.
//!
//! A slow or dead peer must not block this member, exhaust its memory, or lose observations
//! unnoticed:
//!
//! - Sending never waits. Messages go through one queue, and so arrive in the order of sending.
//! - The receiver acknowledges a dispatch by dropping its [`Receipt`], after storing the results.
//! - With `WINDOW` bytes unacknowledged, further observations are dropped and counted.
//!   [`Link::epoch`] then changes, which is how callers learn of the loss.
//! - The link ends if the peer is silent for `LONGEST_SILENCE`, or acknowledges nothing for
//!   `LONGEST_STALL`.
//! - The link is usable only once a ping has shown that the two members' clocks agree.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Cluster;
use super::channel::{LinkError, MAX_MESSAGE, Receiver, Sender};
use super::protocol::{Dispatch, Head, Rpc, decode, encode_message, split_message};
use super::refusals::Refusal;
use crate::export::metrics::Metrics;
use crate::model::cluster::{CLOCK_TOLERANCE, Member};
use crate::model::{Name, Timestamp};
use crate::{clock, lock};

const PING_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_SILENCE: Duration = Duration::from_millis(3_500);
/// Observations are dropped while this many bytes are unacknowledged.
const WINDOW: usize = 8 << 20;
/// Above this many unacknowledged bytes a log reader waits, since it loses nothing by waiting.
const BUSY: usize = 1 << 20;
/// A member that acknowledges nothing for this long, as with a full disk, loses its link.
const LONGEST_STALL: Duration = Duration::from_secs(10);
/// With more than this many unsent bytes, of any kind of message, the link is closed.
const MAX_QUEUED: usize = 2 * MAX_MESSAGE;
const MAX_RPCS: usize = 64;
/// The most bytes received from all members and not yet stored. Beyond this, no link is read.
pub const RECEIVE_BUFFER: usize = 16 << 20;

#[derive(Default)]
struct LinkState {
    queued: usize,
    /// The bytes of the unacknowledged dispatches. `messages` counts the message events in them.
    bytes: usize,
    messages: u64,
    pings_since_receipt: u32,
    epoch: u64,
    asked: u64,
    answers: HashMap<u64, oneshot::Sender<Result<Vec<u8>, String>>>,
    heard_at: Timestamp,
    /// The peer's clock has been found to agree with this member's.
    clocks_agree: bool,
}

pub struct Link {
    pub peer: Member,
    pub ended: CancellationToken,
    own_name: Name,
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    state: Mutex<LinkState>,
    metrics: Arc<Metrics>,
}

/// A dispatch from another member.
pub struct Delivery {
    pub from: Member,
    pub dispatch: Dispatch,
    pub receipt: Receipt,
}

/// Dropping a receipt acknowledges its dispatch to the sender.
pub struct Receipt {
    link: Arc<Link>,
    head: Head,
    _room: Option<OwnedSemaphorePermit>,
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.link.push(encode_message(&self.head, &()));
    }
}

impl Link {
    pub(super) fn new(
        peer: Member,
        cluster: &Cluster,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Vec<u8>>) {
        let (outbox, unsent) = mpsc::unbounded_channel();
        let state =
            LinkState { epoch: uuid::Uuid::new_v4().as_u64_pair().1, ..LinkState::default() }
                .into();
        let own_name = cluster.own.name.clone();
        let metrics = cluster.metrics.clone();
        (
            Arc::new(Self {
                peer,
                ended: CancellationToken::new(),
                own_name,
                outbox,
                state,
                metrics,
            }),
            unsent,
        )
    }

    pub fn is_usable(&self) -> bool {
        lock(&self.state).clocks_agree && !self.ended.is_cancelled()
    }

    pub fn is_busy(&self) -> bool {
        lock(&self.state).bytes > BUSY
    }

    /// Identifies an unbroken run of dispatches: the value differs from link to link, and changes
    /// with each dropped dispatch.
    pub fn epoch(&self) -> u64 {
        lock(&self.state).epoch
    }

    pub fn heard_at(&self) -> Timestamp {
        lock(&self.state).heard_at
    }

    fn push(&self, message: Vec<u8>) {
        let mut state = lock(&self.state);
        state.queued += message.len();
        if state.queued > MAX_QUEUED || self.outbox.send(message).is_err() {
            self.ended.cancel();
        }
    }

    fn count(&self, result: &str, messages: u64) {
        self.metrics.count_forwarded(&self.own_name, &self.peer.name, result, messages);
    }

    /// Sends observations, of which `messages` are message events, or drops them if the peer is too
    /// far behind.
    pub fn forward(&self, dispatch: &Dispatch, messages: u64) {
        let mut state = lock(&self.state);
        if state.bytes < WINDOW && !self.ended.is_cancelled() {
            drop(state);
            return self.send(dispatch, messages);
        }
        state.epoch = state.epoch.wrapping_add(1);
        self.count("dropped", messages);
    }

    /// Sends a dispatch regardless of `WINDOW`, so that it is lost only if the link is.
    pub fn tell(&self, dispatch: &Dispatch) {
        self.send(dispatch, 0);
    }

    fn send(&self, dispatch: &Dispatch, messages: u64) {
        let message = encode_message(&Head::Dispatch { messages }, dispatch);
        {
            let mut state = lock(&self.state);
            state.bytes += message.len();
            state.messages += messages;
        }
        self.push(message);
    }

    /// Sends an RPC and waits for the answer. The error says why there is no answer.
    pub async fn ask<Q: Rpc>(&self, rpc: &Q, max_wait: Duration) -> Result<Q::Answer, String> {
        let (sender, answer) = oneshot::channel();
        let number = {
            let mut state = lock(&self.state);
            state.asked += 1;
            let number = state.asked;
            state.answers.retain(|_, sender| !sender.is_closed());
            state.answers.insert(number, sender);
            number
        };
        let message = encode_message(&Head::Rpc { number, name: Q::NAME.to_owned() }, rpc);
        if message.len() > MAX_MESSAGE {
            return Err("the request is too long".to_owned());
        }
        self.push(message);
        let answer = tokio::select! {
            biased;
            Ok(answer) = answer => answer?,
            () = self.ended.cancelled() => return Err("the link to it was lost".to_owned()),
            () = tokio::time::sleep(max_wait) => return Err("it did not answer in time".to_owned()),
        };
        decode(&answer).ok_or_else(|| "its answer is malformed".to_owned())
    }

    /// Serves the link until it breaks.
    pub(super) async fn run(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
        channel: (Sender, Receiver),
        unsent: mpsc::UnboundedReceiver<Vec<u8>>,
    ) -> LinkError {
        let outcome = tokio::select! {
            outcome = self.write(channel.0, unsent) => outcome,
            outcome = self.read(channel.1, cluster) => outcome,
            outcome = self.watch() => outcome,
            () = self.ended.cancelled() => Ok(()),
        };
        self.ended.cancel();
        let unacknowledged = std::mem::take(&mut lock(&self.state).messages);
        self.count("unacknowledged", unacknowledged);
        outcome.err().unwrap_or(LinkError::Lost("this agent gave it up".to_owned()))
    }

    async fn write(
        &self,
        mut sender: Sender,
        mut unsent: mpsc::UnboundedReceiver<Vec<u8>>,
    ) -> Result<(), LinkError> {
        while let Some(message) = unsent.recv().await {
            lock(&self.state).queued -= message.len();
            sender.feed(&message).await?;
            if unsent.is_empty() {
                sender.flush().await?;
            }
        }
        Ok(())
    }

    /// Pings the peer, and fails if the peer stops acknowledging. The stall is measured in pings
    /// and not in time, so that a pause of this process is not blamed on the peer.
    async fn watch(&self) -> Result<(), LinkError> {
        loop {
            let unanswered = {
                let mut state = lock(&self.state);
                state.pings_since_receipt += u32::from(state.bytes > 0);
                state.pings_since_receipt
            };
            if PING_PERIOD * unanswered > LONGEST_STALL {
                return Err(LinkError::Stall);
            }
            self.push(encode_message(&Head::Ping { sent_at: clock::now() }, &()));
            tokio::time::sleep(PING_PERIOD).await;
        }
    }

    async fn read(
        self: &Arc<Self>,
        mut receiver: Receiver,
        cluster: &Arc<Cluster>,
    ) -> Result<(), LinkError> {
        let permits = Arc::new(Semaphore::new(MAX_RPCS));
        loop {
            let message = timeout(LONGEST_SILENCE, receiver.next()).await;
            let message =
                message.map_err(|_| LinkError::Lost("it has gone silent".to_owned()))??;
            lock(&self.state).heard_at = clock::now();
            let (head, body) =
                split_message(&message).ok_or_else(|| LinkError::malformed("of no known kind"))?;
            match head {
                Head::Dispatch { messages } => {
                    let bytes = message.len();
                    let _room = cluster
                        .receive_buffer
                        .clone()
                        .acquire_many_owned(bytes.min(RECEIVE_BUFFER) as u32)
                        .await
                        .ok();
                    let dispatch = decode(body)
                        .ok_or_else(|| LinkError::malformed("its contents cannot be read"))?;
                    let receipt = Receipt {
                        link: self.clone(),
                        head: Head::Receipt { messages, bytes },
                        _room,
                    };
                    cluster.deliver(Delivery { from: self.peer.clone(), dispatch, receipt }).await;
                    // Pings are written by this task too, and must not wait for a backlog.
                    tokio::task::yield_now().await;
                }
                Head::Receipt { messages, bytes } => self.take_receipt(messages, bytes),
                Head::Rpc { number, name } => {
                    let permit = permits.clone().try_acquire_owned();
                    let link = self.clone();
                    let answer = cluster.answer(&self.peer, &name, body);
                    tokio::spawn(async move {
                        let answer = if permit.is_ok() {
                            answer.await
                        } else {
                            Err("it has too many requests open")
                        };
                        link.send_answer(number, answer);
                    });
                }
                Head::Answer { number, failure } => {
                    if let Some(asker) = lock(&self.state).answers.remove(&number) {
                        let _ = asker.send(failure.map_or_else(|| Ok(body.to_vec()), Err));
                    }
                }
                Head::Ping { sent_at } => self
                    .push(encode_message(&Head::Pong { sent_at, answered_at: clock::now() }, &())),
                Head::Pong { sent_at, answered_at } => self.compare_clocks(sent_at, answered_at)?,
            }
        }
    }

    fn take_receipt(&self, messages: u64, bytes: usize) {
        let mut state = lock(&self.state);
        let messages = messages.min(state.messages);
        state.bytes = state.bytes.saturating_sub(bytes);
        state.messages -= messages;
        state.pings_since_receipt = 0;
        self.count("ok", messages);
    }

    fn send_answer(&self, number: u64, answer: Result<Vec<u8>, &str>) {
        let answer = answer.and_then(|body| {
            if body.len() < MAX_MESSAGE - 32 { Ok(body) } else { Err("its answer is too long") }
        });
        let mut message = encode_message(
            &Head::Answer { number, failure: answer.as_ref().err().map(ToString::to_string) },
            &(),
        );
        message.extend(answer.unwrap_or_default());
        self.push(message);
    }

    /// Refuses a peer whose clock is too far off, because deadlines from one member's clock are
    /// compared with claims from another's.
    fn compare_clocks(&self, sent_at: Timestamp, answered_at: Timestamp) -> Result<(), LinkError> {
        let least_offset = (sent_at - answered_at).max(answered_at - clock::now());
        if least_offset > CLOCK_TOLERANCE {
            return Err(LinkError::Refused(Refusal {
                cause: format!(
                    "its clock and this agent's differ by over {}",
                    CLOCK_TOLERANCE.to_words()
                ),
                remedy: "keep every member's in step with NTP",
            }));
        }
        lock(&self.state).clocks_agree = true;
        Ok(())
    }
}
