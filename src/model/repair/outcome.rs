//! What an adapter reports to a job.

use crate::model::Name;

const NOT_MOVED: &str =
    "the broker left it where it is: it is in delivery, or paged out of this operation's reach";
const SHARED_BATCH: &str =
    "it left the queue, but something else took part of its batch at the same time";

/// How a scan ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScanEnd {
    /// The visitor stopped it, or it is known that the queue holds no other match, not even with a
    /// consumer.
    Complete,
    /// Why messages that match may have been missed.
    Partial(String),
}

/// What would become of messages that are sent to one queue.
#[derive(Clone, Debug, Default)]
pub struct TargetCheck {
    /// For the preview, each a whole sentence.
    pub warnings: Vec<String>,
    /// The ids of the messages that must not be sent, each with the reason.
    pub skipped: Vec<(i64, Name)>,
    /// Whether a consumer on any node would get them.
    pub has_consumers: bool,
}

/// What became of one message of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ItemOutcome {
    /// The broker has confirmed all of it: the target has the message, and the source has let it go.
    Done,
    /// A scan that is known to be complete did not find it.
    Gone,
    /// It is where it was, and trying again would not help.
    Skipped(Name),
    /// It is where it was and certainly was not sent, and a later try may succeed: its target is
    /// full or away, or another client may hold it.
    Deferred(Name),
    /// It has left the queue, and there is no telling by whose doing.
    InDoubt(Name),
}

impl ItemOutcome {
    /// For a broker that says only on how many messages of a call it acted, when those are fewer
    /// than it was asked to. A complete scan has found that `absent` of them have left the queue.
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
    /// Each was acknowledged or has died.
    Consumed,
    /// Some are waiting, in delivery, or due to be tried again.
    Waiting,
    /// Why this cannot be seen, however long one waits.
    Unknown(String),
}
