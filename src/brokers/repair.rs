//! The capabilities with which a person reads, sends and moves one node's messages.
//!
//! A job selects messages with a [`QueueReader`], and acts on them with a [`QueueMutator`]. So that
//! no message is lost, every adapter must keep these rules:
//!
//! - A read leaves the messages in their queue.
//! - A job acts only on messages whose id and identity both match a selected item.
//! - A message that is moved or replayed leaves its queue only once its target holds it.
//! - In [`QueueMutator::apply`], the broker is asked to act on a message only after
//!   [`Journal::begin`] has succeeded for that message.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::BrokerError;
use crate::model::body::Contents;
use crate::model::message::{Message, Transport};
use crate::model::repair::{
    Action, Changes, Consumption, Item, ItemOutcome, MessageSummary, QueueState, ScanEnd,
    TargetCheck,
};
use crate::model::{Name, Observation, QueueSnapshot};

pub trait Transports: Send + Sync {
    /// Chooses the transport for a read that starts at `offset` in a queue, given the current state
    /// of the connections.
    fn choose(
        &self,
        queue: &QueueState,
        offset: usize,
    ) -> Result<Arc<dyn MessageTransport>, BrokerError>;

    /// The side effect, if any, of reading a queue that is not a stream.
    fn read_cost(&self) -> Option<&'static str> {
        None
    }
}

#[derive(Clone, Debug)]
pub struct Page {
    /// Only for a broker that has selectors.
    pub filter: Option<String>,
    pub offset: usize,
    pub limit: usize,
}

/// A message, and the summary of it that a job would work from.
pub type Browsed = (Message, MessageSummary);

#[async_trait]
pub trait MessageTransport: Send + Sync {
    fn kind(&self) -> Transport;

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError>;

    /// The offset of the page that follows a full page.
    fn next_offset(&self, page: &Page, _last: &MessageSummary) -> usize {
        page.offset + page.limit
    }

    /// Why this broker cannot take a message as it is, if it cannot.
    fn check(&self, message: &Message) -> Result<(), String>;

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError>;

    /// Puts messages on this queue alone, in order. Returns an outcome for each that was tried.
    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome>;

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), BrokerError> {
        let outcomes = self.send_all(queue, std::slice::from_ref(message)).await;
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

/// A message that was sent to a log has the id of the new record.
pub type SendOutcome = Result<Option<i64>, BrokerError>;

/// Awaits each send before it starts the next, and stops at the first failure.
pub async fn send_in_turn<'a, Sent: Future<Output = Result<(), BrokerError>>>(
    messages: &'a [Message],
    send: impl Fn(&'a Message) -> Sent,
) -> Vec<SendOutcome> {
    let mut outcomes = Vec::new();
    for message in messages {
        outcomes.push(send(message).await.map(|()| None));
        if outcomes.last().is_some_and(Result::is_err) {
            break;
        }
    }
    outcomes
}

/// Returns how many messages a queue has gained since `before`, and waits a moment for that to
/// reach `expected`. A broker can take a message and put it on no queue, and its counter can trail
/// its answer a little.
pub async fn count_arrivals<Read: Future<Output = Result<Option<QueueState>, BrokerError>>>(
    before: &QueueState,
    expected: u64,
    read: impl Fn() -> Read,
) -> Result<u64, BrokerError> {
    const READS: usize = 10;
    const PAUSE: Duration = Duration::from_millis(100);
    let mut arrived = 0;
    for _ in 0..READS {
        let now = read().await?;
        arrived = now.map_or(0, |now| now.counters.added.saturating_sub(before.counters.added));
        if arrived >= expected {
            break;
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(arrived)
}

/// Finds the queues that take dead letters.
#[async_trait]
pub trait DlqDiscovery: Send + Sync {
    /// Reads the settings of up to `most` addresses that are new or due for a refresh, so that
    /// later snapshots identify their dead-letter and expiry queues. Returns `true` if no address
    /// is left to read.
    async fn learn(&self, snapshot: &QueueSnapshot, most: usize) -> Result<bool, BrokerError>;

    /// Whether the agent should poll this queue for new dead letters.
    async fn may_watch(&self, _address: &str) -> bool {
        false
    }

    /// The dead-lettered requests that users' reads have revealed since the last call.
    fn take_observations(&self) -> Vec<Observation> {
        Vec::new()
    }
}

pub type Visitor<'a, T> = &'a mut (dyn FnMut(T) -> ControlFlow<()> + Send);

pub type ScanVisitor<'a> =
    &'a mut (dyn FnMut(MessageSummary, &dyn Contents) -> ControlFlow<()> + Send);

#[derive(Clone, Copy, Debug, Default)]
pub struct Scan<'a> {
    pub queue: &'a str,
    /// Only for a broker that has selectors.
    pub selector: Option<&'a str>,
    /// In a log, the id to start from.
    pub from: i64,
    /// Without this, the visitor may be given empty contents.
    pub needs_contents: bool,
}

/// Reads queues, and leaves their messages in them.
#[async_trait]
pub trait QueueReader: Send + Sync {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError>;

    /// Goes through the waiting messages, in the queue's order.
    async fn scan(&self, scan: Scan<'_>, visit: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError>;

    async fn summaries(
        &self,
        queue: &str,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<ScanEnd, BrokerError> {
        self.scan(Scan { queue, ..Scan::default() }, &mut |summary, _| visit(summary)).await
    }

    /// Called when a selector has matched no message of a queue that is not empty. Fails if the
    /// selector names a property that no message has.
    async fn check_selector(&self, _queue: &str, _selector: &str) -> Result<(), BrokerError> {
        Ok(())
    }

    /// Gives browsed messages the origins and times that a scan would give them.
    async fn complete(&self, _queue: &str, _browsed: &mut [Browsed]) -> Result<(), BrokerError> {
        Ok(())
    }

    /// Hold the result while sending to a queue, so that an adapter that infers the time of death from
    /// a message's arrival does not take the send for a death.
    fn begin_own_write(&self) -> Option<Arc<()>> {
        None
    }

    /// The key that a message's id shares with the ids of its duplicates. Duplicates differ only by
    /// their position in the queue, so their ids shift as earlier duplicates leave.
    fn duplicate_key(&self, id: i64) -> i64 {
        id
    }
}

/// The warnings and restrictions that apply to a job on one node.
#[derive(Debug, Default)]
pub struct Limits {
    pub warnings: Vec<String>,
    pub can_archive: bool,
}

/// Messages of one node that a replay or a move is to send to one queue.
pub struct Transfer<'a> {
    pub action: Action,
    pub source: &'a QueueState,
    pub target: &'a QueueState,
    /// The consumers that a queue of the target's name has on the other listed nodes.
    pub consumers_elsewhere: u64,
    pub items: &'a [&'a Item],
}

/// Some of a job's messages: all of one node, in the queue's order, with any mix of targets.
pub struct Batch<'a> {
    pub action: Action,
    pub source: &'a QueueState,
    /// The selector and the headers that all of `items` matched at the preview.
    pub filter: Option<&'a str>,
    pub headers: &'a [(String, String)],
    /// What to change in the copy, in a replay of one message.
    pub changes: Option<&'a Changes>,
    /// False only if the preview said that nothing can be archived.
    pub is_archived: bool,
    pub items: &'a [Item],
}

/// Changes queues.
#[async_trait]
pub trait QueueMutator: Send + Sync {
    /// Returns the limits of a job, or an error if the job could harm the broker or the login may
    /// not carry it out. `passed_over` counts the messages that are not acted on, but may lie ahead
    /// of some that are.
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, BrokerError>;

    /// Returns the items of a preview that can be neither copied nor archived whole, each with the
    /// reason. Called after the scan that found the items.
    async fn check_source(
        &self,
        _source: &QueueState,
        _items: &[&Item],
    ) -> Result<Vec<(i64, Name)>, BrokerError> {
        Ok(Vec::new())
    }

    /// Works out where each message would go next, and changes no queue. Called for the preview,
    /// and again before each batch. An error refuses the job, or stops it.
    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError>;

    /// Acts on the messages of a batch, and on no other: a message counts as an item only if both
    /// its id and its identity match. A message leaves the queue only once its target holds it.
    ///
    /// The adapter splits the batch as suits its broker, and takes each part through the steps of
    /// the [`Journal`]. What is recorded there stands, even if the call then returns an error.
    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), BrokerError>;

    /// Called when a job on `source` stops, to release whatever was kept between its batches.
    async fn finish(&self, _source: &QueueState) {}

    /// Watches a replay from `source` on this node, which need not be the node that sends.
    fn monitor(&self, source: &QueueState) -> Box<dyn ReplayMonitor>;

    /// Opens a reader of the head of a `source` that has a `holding_queue`. `target` is the target
    /// of a move.
    async fn open_head(
        &self,
        source: &QueueState,
        _action: Action,
        _target: Option<&str>,
    ) -> Result<Box<dyn HeadReader>, BrokerError> {
        Err(BrokerError::input(format!("{} cannot be read from its head", source.name))
            .with_remedy("plan a new job"))
    }
}

/// A job's write-ahead record. Each message is archived, begun, acted on and recorded, in that
/// order.
///
/// A message that is not begun stays pending. A message that is begun and gets no outcome is in
/// doubt.
#[async_trait]
pub trait Journal: Send {
    /// Adds a whole message to the archive, unless the message is there already or the job has no
    /// archive.
    fn archive(&mut self, id: i64, message: &Message) -> Result<(), BrokerError>;

    /// Puts on disk the archive, the outcomes so far, and the intent to act on these messages. If
    /// this fails, the adapter must not ask the broker to act.
    async fn begin(&mut self, ids: &[i64]) -> Result<(), BrokerError>;

    /// Any outcome but `Done` and `InDoubt` may also be given to a message that was not begun.
    fn record(&mut self, id: i64, outcome: ItemOutcome);

    /// Whether to return before the next part is read, because the job is being stopped.
    fn should_stop(&self) -> bool;
}

/// Tells what becomes of one replay's messages, on one node.
#[async_trait]
pub trait ReplayMonitor: Send {
    /// Called before each batch is sent, with its messages, whichever node they are on.
    async fn expect(&mut self, items: &[Item]) -> Result<(), BrokerError>;

    /// Whether consumers have finished with the `sent` messages that the replay has put on `target`
    /// so far. Polled during a trial. A node that has no such queue returns `Consumed`.
    async fn consumption(&mut self, target: &str, sent: u64) -> Result<Consumption, BrokerError>;

    /// For each target, the running total of the replay's own messages that have been dead-lettered
    /// again on this node. The call is cheap while no message has been dead-lettered.
    async fn count_dead_lettered(&mut self) -> Result<Vec<(Name, u64)>, BrokerError>;
}

/// Where a message that was taken from the head of a queue goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Target(Name),
    /// The source's holding queue, where the message is still a dead letter of its origin.
    Holding,
    /// The message is deleted.
    Nowhere,
}

/// What became of a message that was taken from the head of a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Forwarded {
    /// The message has reached its destination.
    Sent,
    /// The target refused the message, for this reason, and the message is in the holding queue.
    Held(Name),
    /// The message cannot be copied whole, and goes back to its queue when the reader is dropped.
    Left(Name),
}

/// Takes messages from the head of a queue that could discard a message if it were requeued.
#[async_trait]
pub trait HeadReader: Send {
    /// The queues that are known to dead-letter into this one.
    fn origins(&self) -> Vec<Name>;

    /// Takes up to `most` whole messages, after checking that they can be forwarded. An empty
    /// result means that the queue is known to be empty, and that no other client holds any of its
    /// messages.
    async fn take(&mut self, most: usize) -> Result<Vec<Browsed>, BrokerError>;

    /// Sends each message of the last `take` to its destination, and then removes them from the
    /// queue. After an error, all of them are in doubt.
    async fn forward(
        &mut self,
        destinations: &[Destination],
    ) -> Result<Vec<Forwarded>, BrokerError>;
}
