//! The capabilities with which a person reads, sends and moves one node's messages.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;

use super::Fault;
use crate::model::message::{Message, Transport};
use crate::model::repair::{Action, Item};
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::{Micros, Name, Observation, Survey};

pub trait Transports: Send + Sync {
    /// The transport for a read that starts this deep in a queue, by the connections as they are.
    fn choose(&self, queue: &QueueState, offset: usize)
    -> Result<Arc<dyn MessageTransport>, Fault>;

    /// What reading a queue that is not a stream does to it, if anything.
    fn read_cost(&self) -> Option<&'static str> {
        None
    }
}

#[derive(Clone, Debug)]
pub struct Page {
    pub filter: Option<String>,
    pub offset: usize,
    pub limit: usize,
}

/// A message, and what a job would make of it.
pub type Browsed = (Message, MessageSummary);

#[async_trait]
pub trait MessageTransport: Send + Sync {
    fn kind(&self) -> Transport;

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, Fault>;

    /// Where the page after a full one starts.
    fn next_offset(&self, page: &Page, _last: &MessageSummary) -> usize {
        page.offset + page.limit
    }

    /// Why this broker cannot take a message as it is, if it cannot.
    fn check(&self, message: &Message) -> Result<(), String>;

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, Fault>;

    /// Puts a message on this queue alone.
    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), Fault>;
}

#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    All,
    Filter(&'a str),
    /// Dead letters that may come from a replay which began at `since`, and whose newest message had
    /// the id `newest_id`.
    Replayed {
        since: Micros,
        newest_id: i64,
    },
}

impl<'a> Scope<'a> {
    pub fn filter(self) -> Option<&'a str> {
        if let Self::Filter(filter) = self { Some(filter) } else { None }
    }
}

pub type Visitor<'a, T> = &'a mut (dyn FnMut(T) -> ControlFlow<()> + Send);

/// What bears on a job, on one node.
#[derive(Debug, Default)]
pub struct Limits {
    pub warnings: Vec<String>,
    pub can_archive: bool,
}

/// What became of a batch.
#[derive(Clone, Debug)]
pub enum Acted {
    /// The broker says only how many it acted on.
    Count(u64),
    /// By id. A message that is not named had left the queue.
    Each(HashMap<i64, Fate>),
}

#[derive(Clone, Debug)]
pub enum Fate {
    Done,
    /// It is where it was, for this reason.
    Left(Name),
    /// Its copy was sent and not confirmed.
    Unconfirmed,
    /// The call ended before its turn.
    Untried,
}

#[async_trait]
pub trait DeadLetters: Send + Sync {
    /// Reads the settings of up to `most` addresses that are new or due, so that later surveys tell
    /// their dead-letter and expiry queues. Returns whether none is left.
    async fn learn(&self, survey: &Survey, most: usize) -> Result<bool, Fault>;

    /// Whether new dead letters should be looked for by reading a queue again and again.
    async fn may_watch(&self, _address: &str) -> bool {
        false
    }

    /// What people's reads have shown of requests that died, since the last call.
    fn take_noticed(&self) -> Vec<Observation> {
        Vec::new()
    }

    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault>;

    /// Goes through a queue's waiting messages in order, leaving them in it.
    async fn scan(
        &self,
        queue: &str,
        scope: Scope<'_>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<(), Fault>;

    /// `passed_over` messages are not acted on but may lie ahead of some that are. A job that could
    /// harm the broker is refused.
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault>;

    /// What an id shares with those of its twins: messages that differ only by their places, and
    /// whose ids therefore shift as earlier ones leave.
    fn duplicate_key(&self, id: i64) -> i64 {
        id
    }

    /// How many of these, from the first, one call can take. They have one target.
    fn batch_length(&self, items: &[Item]) -> usize;

    /// Goes through those of a batch that are there, with their whole bodies.
    async fn read_whole(
        &self,
        queue: &str,
        batch: &[Item],
        visit: Visitor<'_, (i64, Message)>,
    ) -> Result<(), Fault>;

    /// A message leaves the queue only once its target, if it has one, holds it.
    async fn act(&self, queue: &QueueState, action: Action, batch: &[Item])
    -> Result<Acted, Fault>;
}
