//! Queued messages as jobs see them, and dead letters grouped by where they came from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::conventions::dead_letters::error_text;
use crate::model::event::Stage;
use crate::model::ids::hash;
use crate::model::stats::queue_snapshot::{Counters, QueueKind};
use crate::model::{FlowId, MessageEvent, Name, Timestamp};

/// The most groups that are kept apart. Any further groups are counted as one.
const MAX_GROUPS: usize = 1_000;

/// The current state of one queue on one node.
#[derive(Clone, Debug, Default)]
pub struct QueueState {
    pub name: Name,
    pub address: Name,
    pub kind: QueueKind,
    pub counters: Counters,
    /// Why a message put here now might be discarded.
    pub hazard: Option<&'static str>,
    /// Why a message put here now might be refused.
    pub caveat: Option<&'static str>,
    pub semantics: QueueSemantics,
    /// Set if the queue could discard a message that is requeued, so that it must not be scanned.
    /// Names the queue in which a job puts the messages that it has taken and does not send.
    pub holding_queue: Option<Name>,
}

/// How a queue behaves, as far as sending and jobs depend on it. Its adapter declares this.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSemantics {
    /// A message stays after it has been consumed or replayed, as in a log. The queue's counters
    /// are then upper bounds.
    pub retains_consumed: bool,
    /// The counters include what has passed through the queue, not only its depth and consumers.
    pub counts_throughput: bool,
    /// The broker itself moves a message, so that no crash leaves it in two queues. The broker
    /// overwrites the message's origin as it does so.
    pub moves_atomically: bool,
    /// A message can have a key, which chooses its partition.
    pub has_keys: bool,
    /// The broker applies a filter itself, as a JMS selector.
    pub has_selectors: bool,
    /// The broker can be told to expire a message.
    pub expires_on_request: bool,
}

/// Where the broker took a message from, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub address: Option<Name>,
    pub queue: Option<Name>,
    pub cause: Option<Name>,
    /// The error's text, with its numbers and ids left out.
    #[serde(default)]
    pub error: Option<Name>,
}

impl Origin {
    /// Sets the cause from an exception's class or a broker's reason, and the error's text. Where a
    /// framework records only a text, `cause` is that text.
    pub fn set_cause(&mut self, cause: Option<&Name>, text: Option<&Name>) {
        // A long text was cut to make the cause.
        let is_cause = |text: &&Name| {
            cause.is_some_and(|it| it == *text || (it.contains(' ') && text.starts_with(&**it)))
        };
        let as_text = text.filter(is_cause).or(cause.filter(|it| it.contains(' ')));
        self.cause = as_text.map(|text| error_text::pattern(text)).or(cause.cloned());
        self.error = text.filter(|it| !is_cause(it)).map(|text| error_text::pattern(text));
    }

    pub fn group_id(&self) -> String {
        let parts = [&self.address, &self.queue, &self.cause]
            .map(|part| part.as_deref().unwrap_or_default());
        let parts = parts.into_iter().chain(self.error.as_deref());
        format!("{:08x}", parts.fold(0, |scope, part| hash(scope, part.as_bytes())) as u32)
    }

    /// The group in words, such as `orders: KeyError: no price for #`.
    pub fn describe(&self) -> String {
        let place = self.queue.as_deref().or(self.address.as_deref()).unwrap_or("no origin");
        let parts = [Some(place), self.cause.as_deref(), self.error.as_deref()];
        parts.into_iter().flatten().collect::<Vec<_>>().join(": ")
    }

    /// Whether `name` is the id of this origin's group, or its queue or address.
    pub fn is_in_group(&self, name: &str) -> bool {
        [&self.queue, &self.address].iter().any(|part| part.as_deref() == Some(name))
            || self.group_id() == name
    }
}

/// A message's headers, as far as choosing and moving it needs them.
#[derive(Clone, Debug, Default)]
pub struct MessageSummary {
    pub id: i64,
    /// The id that the message had in the queue that the broker last moved it from.
    pub previous_id: Option<i64>,
    /// The adapter's own data for selecting or routing the message, which a job stores and hands
    /// back.
    pub handle: Option<String>,
    /// Stays the same when the message is moved, or is dead-lettered again.
    pub identity: Option<u64>,
    pub origin: Origin,
    /// Set if a replay does not simply go to the origin's queue: the queue that it goes to, or why
    /// the message cannot be replayed.
    pub replay_to: Option<Result<Name, Name>>,
    pub sent_at: Option<Timestamp>,
    pub expired_at: Option<Timestamp>,
    /// When the message was dead-lettered.
    pub died_at: Option<Timestamp>,
    /// The first line of the error's text.
    pub error_text: Option<Name>,
    /// `origin` is a dead-letter queue, out of which the message was moved.
    pub is_from_dlq: bool,
    /// The message as a request at its origin, if it was a request.
    pub request: Option<Box<MessageEvent>>,
}

impl MessageSummary {
    /// The event of this request expiring, or arriving in the dead-letter queue `queue`, at `at` or
    /// earlier. Returns `None` if the message was not a request.
    pub fn removal(&self, queue: Name, at: Timestamp) -> Option<MessageEvent> {
        let request = self.request.as_ref()?;
        Some(match self.expired_at {
            Some(expired_at) => request.removed(Stage::Expired, expired_at.min(at)),
            None => request.removed(Stage::dead_lettered(queue, Some(self.id)), at),
        })
    }

    pub fn flow_id(&self, broker: &str) -> Option<FlowId> {
        self.request.as_ref().map(|request| request.flow_id(broker))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub count: u64,
    pub requests: u64,
    /// When the oldest and the newest were sent.
    pub sent: Option<(Timestamp, Timestamp)>,
    /// When the first and the last were dead-lettered, of those for which that is known.
    pub died: Option<(Timestamp, Timestamp)>,
    /// How many have been replayed or moved, and are still in their log.
    pub replayed: u64,
    pub example_id: i64,
}

#[derive(Debug, Default)]
pub struct Groups(pub BTreeMap<Origin, Group>);

impl Groups {
    pub fn add(&mut self, summary: MessageSummary, was_replayed: bool) {
        let has_room = self.0.len() < MAX_GROUPS || self.0.contains_key(&summary.origin);
        let origin = if has_room {
            summary.origin
        } else {
            Origin { cause: Some("(other groups)".into()), ..Origin::default() }
        };
        let group =
            self.0.entry(origin).or_insert(Group { example_id: summary.id, ..Group::default() });
        group.count += 1;
        group.requests += u64::from(summary.request.is_some());
        group.replayed += u64::from(was_replayed);
        for (period, at) in [(&mut group.sent, summary.sent_at), (&mut group.died, summary.died_at)]
        {
            let Some(at) = at else { continue };
            *period = Some(period.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
        }
    }
}
