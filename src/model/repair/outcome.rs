//! What an adapter reports to a job.

use crate::model::Name;

const NOT_MOVED: &str =
    "the broker left it where it is: it is in delivery, or paged out of this operation's reach";
const SHARED_BATCH: &str =
    "it left the queue, but something else took part of its batch at the same time";

/// How a scan ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScanEnd {
    /// The visitor stopped the scan, or the queue is known to hold no other match, not even in
    /// delivery.
    Complete,
    /// Why messages that match may have been missed.
    Partial(String),
}

/// What would become of messages that are sent to one queue.
#[derive(Clone, Debug, Default)]
pub struct TargetCheck {
    /// Warnings for the preview, each a whole sentence.
    pub warnings: Vec<String>,
    /// The ids of the messages that must not be sent, each with the reason.
    pub skipped: Vec<(i64, Name)>,
    /// Whether a consumer on any node would get the messages.
    pub has_consumers: bool,
}

/// What became of one message of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ItemOutcome {
    /// The broker has confirmed every step: the target has the message, and the source has released
    /// it.
    Done,
    /// A scan that is known to be complete did not find the message.
    Gone,
    /// The message is still in the source, and trying again would not help.
    Skipped(Name),
    /// The message is still in the source and certainly was not sent. A later try may succeed: the
    /// target is full or missing, or another client may hold the message.
    Deferred(Name),
    /// The message has left the queue, either through this job or through something else.
    InDoubt(Name),
}

impl ItemOutcome {
    /// One message's outcome, when the broker reports only that it acted on `acted` messages of a
    /// call, and that is fewer than requested. A complete scan has found that `absent` of the
    /// call's messages have left the queue, and whether this message `is_present`.
    pub fn by_count(acted: u64, absent: u64, is_present: bool) -> Self {
        match (is_present, acted) {
            (true, 0) => Self::Skipped(NOT_MOVED.into()),
            (true, _) => Self::Deferred(NOT_MOVED.into()),
            (false, 0) => Self::Gone,
            (false, _) if acted == absent => Self::Done,
            (false, _) => Self::InDoubt(SHARED_BATCH.into()),
        }
    }
}

/// How far consumers are with the messages that a replay has sent to a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Consumption {
    /// Each message was acknowledged, or dead-lettered again.
    Consumed,
    /// Some messages are waiting, in delivery, or due for redelivery.
    Waiting,
    /// Why consumption cannot be observed, however long the job waits.
    Unknown(String),
}
