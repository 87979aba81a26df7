//! Changes to a queue: what is asked, the frozen selection, and what became of each message.

mod selection;
mod summary;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::selection::{Criteria, Deadlines, Selector};
pub use self::summary::{Grave, Groups, MessageSummary, Origin, QueueState};
use super::{Micros, Name, words};

/// A larger selection is cut here, and says so.
pub const MAX_ITEMS: usize = 100_000;

pub const STALE: &str = "its caller's deadline has passed; includeStale replays it anyway";
pub const NO_ORIGIN: &str = "the broker recorded no queue that it came from; move it instead";
pub const GONE: &str = "it had left the queue already";
pub const NOT_MOVED: &str =
    "the broker left it where it is: it is in delivery, or paged out of this operation's reach";
pub const NOT_ARCHIVED: &str = "it could not be read whole for the archive";
pub const ANSWER_LOST: &str =
    "it left the queue during a call whose answer was lost, most likely by that call";
pub const REPLAYED: &str = "it has been replayed before; force (--force) sends it again";
pub const UNCONFIRMED: &str =
    "the broker did not confirm its copy, which may have arrived; a new replay sends it again";
pub const SHARED_BATCH: &str =
    "it left the queue, but something else took part of its batch at the same time";

words! {
    JobState { Planned, Running, Interrupted, Done, Failed, Cancelled }
    ItemState {
        Pending,
        /// The broker has been asked, and has not answered.
        Acting,
        Done,
        Skipped,
        InDoubt,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    #[serde(alias = "retry")]
    Replay,
    Move,
    Delete,
    Expire,
    Purge,
}

impl Action {
    /// An expiry discards the message too, unless the broker is set to keep it.
    pub fn may_destroy(self) -> bool {
        !matches!(self, Self::Replay | Self::Move)
    }

    /// Whether a message stays in `source` even when it is done.
    pub fn copies_from(self, source: &QueueState) -> bool {
        source.is_log && !self.may_destroy()
    }
}

/// Which messages. All that is given must hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Select {
    /// The broker's own ids, as text or as numbers.
    #[schema(value_type = Option<Vec<String>>)]
    pub ids: Option<Vec<serde_json::Value>>,
    /// In the broker's filter syntax.
    pub filter: Option<String>,
    /// A group's id, or the name of an origin queue or address.
    pub group: Option<String>,
    /// Sent from this RFC 3339 time on, or this long ago.
    pub since: Option<String>,
    pub limit: Option<usize>,
    pub node: Option<String>,
    pub include_stale: bool,
    /// Also send records of a log that have been replayed or moved before.
    pub force: bool,
}

/// All of a job that is fixed when it is planned.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub action: Action,
    pub broker: String,
    pub queue: String,
    pub target: Option<String>,
    pub select: Select,
    /// The messages selected, those that will be skipped included.
    pub count: u64,
    /// False if messages that match may have been left out.
    pub exact: bool,
    pub warnings: Vec<String>,
    /// The file, on the agent's machine, that takes each message before it is removed.
    pub archive: Option<String>,
    /// Messages a second.
    pub rate: Option<u32>,
}

/// One selected message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub position: i64,
    pub node: Name,
    pub id: i64,
    pub handle: Option<String>,
    pub identity: Option<u64>,
    /// The queue that it goes to.
    pub target: Option<Name>,
    /// After this it is stale.
    pub deadline: Option<Micros>,
    pub is_archived: bool,
    pub state: ItemState,
    pub reason: Option<Name>,
}

impl Item {
    pub fn settle(&mut self, state: ItemState, reason: Option<&str>) {
        (self.state, self.reason) = (state, reason.map(Name::from));
    }

    pub fn skip(&mut self, reason: &str) {
        self.settle(ItemState::Skipped, Some(reason));
    }

    pub fn mark(&self) -> u64 {
        mark(self.id, self.identity)
    }
}

/// What a replayed record is remembered by. A topic that is made again uses the same ids for others.
fn mark(id: i64, identity: Option<u64>) -> u64 {
    super::ids::mix(id.cast_unsigned(), identity.unwrap_or_default())
}

/// Settles a batch of which the broker acted on only `acted`, or on an unknown number. `is_present`
/// tells which of them the queue still holds.
pub fn settle_batch(items: &mut [Item], acted: Option<u64>, is_present: impl Fn(&Item) -> bool) {
    let absent = items.iter().filter(|item| !is_present(item)).count() as u64;
    for item in items {
        match (is_present(item), acted) {
            (true, Some(0)) => item.skip(NOT_MOVED),
            (true, _) => item.settle(ItemState::Pending, None),
            (false, Some(0)) => item.skip(GONE),
            (false, Some(acted)) if acted == absent => item.settle(ItemState::Done, None),
            (false, Some(_)) => item.settle(ItemState::InDoubt, Some(SHARED_BATCH)),
            (false, None) => item.settle(ItemState::InDoubt, Some(ANSWER_LOST)),
        }
    }
}

/// Whether so many replayed messages have died again that the cause cannot have been mended.
pub fn is_futile(died: u64, replayed: u64) -> bool {
    died >= 100 || (died >= 5 && died * 10 >= replayed)
}
