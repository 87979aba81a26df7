//! Jobs: what is asked, the frozen selection, and each decision on the way to a job's end.
//!
//! A [`Planner`] makes the preview and a [`Run`] carries it out. Both are state machines that
//! `crate::repair` drives against a broker.

mod edit;
mod filter;
mod outcome;
mod parked;
mod planner;
mod run;
mod search;
mod select;
mod selection;
mod summary;
#[cfg(test)]
mod tests;
mod trial;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::edit::{Changes, Edit};
pub use self::outcome::{Consumption, ItemOutcome, ScanEnd, TargetCheck};
pub use self::parked::ParkedOrigins;
pub use self::planner::{Planner, listed, obstacle};
pub use self::run::{Ending, Progress, Run, Step};
pub use self::search::{Mismatch, Search};
pub use self::select::Select;
pub use self::selection::{Criteria, Deadlines, Replays};
pub use self::summary::{Groups, MessageSummary, Origin, QueueSemantics, QueueState};
pub use self::trial::has_failed_trial;
use super::{Name, Timestamp, words};

/// A larger selection is cut here, and says so.
pub const MAX_ITEMS: usize = 100_000;

pub const STALE: &str = "its caller's deadline has passed";
pub const NO_ORIGIN: &str = "the broker recorded no queue that it came from; move it instead";
pub const GONE: &str = "it had left the queue already";
pub const NOT_ARCHIVED: &str = "it could not be read whole for the archive";
pub const ANSWER_LOST: &str =
    "it left the queue during a call whose answer was lost, most likely by that call";
pub const REPLAYED: &str = "it has been replayed before";
pub const EDITED: &str = "an edited copy has been replayed in its place";
pub const UNCONFIRMED: &str =
    "the broker did not confirm its copy, which may have arrived; a new replay sends it again";
pub const SENT_AGAIN: &str =
    "it was sent again after a try whose outcome is not known, so its target may have it twice";
pub const CAME_BACK: &str = "the queue has it, or an identical message, again: the broker may have crashed before it stored the removal";
pub const TAKEN_UNCONFIRMED: &str = "the job stopped while it had this message, which has been passed on, is still in the queue, or both";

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
    Replay,
    Move,
    Delete,
    Expire,
    Purge,
    /// Undoes a delete or a purge, from its archive.
    Restore,
}

impl Action {
    /// An expiry discards the message too, unless the broker is set to keep it.
    pub fn may_destroy(self) -> bool {
        matches!(self, Self::Delete | Self::Expire | Self::Purge)
    }

    /// Whether a message stays in `source` even when it is done.
    pub fn copies_from(self, source: &QueueState) -> bool {
        source.semantics.retains_consumed && matches!(self, Self::Replay | Self::Move)
    }

    /// Whether a broker whose queues behave so can do this.
    pub fn is_possible(self, semantics: QueueSemantics) -> bool {
        match self {
            Self::Delete => !semantics.retains_consumed,
            Self::Expire => semantics.expires_on_request,
            _ => true,
        }
    }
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
    /// The file, on the agent's machine, that takes each message before the job acts on it.
    pub archive: Option<String>,
    /// Set if the queue cannot be read without risk. The job then takes `count` messages from its
    /// head, and puts those that it skips in this queue.
    pub holding_queue: Option<String>,
    /// Messages a second.
    pub rate: Option<u32>,
    /// The group that `select.group` gives by its id, in words.
    #[serde(default)]
    pub group_description: Option<String>,
    /// The replay sends an edited copy.
    #[serde(default)]
    pub edited: bool,
    /// The id of the job that this restore undoes.
    #[serde(default)]
    pub undoes: Option<String>,
    /// The id of the restore that has been started to undo this job.
    #[serde(default)]
    pub undone_by: Option<String>,
}

impl Plan {
    /// The plan of a job that has selected nothing yet, and has no archive.
    pub fn new(action: Action, broker: &str, queue: &str) -> Self {
        Self {
            action,
            broker: broker.to_owned(),
            queue: queue.to_owned(),
            target: None,
            select: Select::default(),
            count: 0,
            exact: true,
            warnings: Vec::new(),
            archive: None,
            holding_queue: None,
            rate: None,
            group_description: None,
            edited: false,
            undoes: None,
            undone_by: None,
        }
    }

    /// Whether the archive is the only place that has the messages as they were, and so is kept.
    pub fn keeps_archive(&self) -> bool {
        self.action.may_destroy() || self.edited
    }
}

/// One selected message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub position: i64,
    pub node: Name,
    pub id: i64,
    pub handle: Option<String>,
    pub identity: Option<u64>,
    /// The queue that the message is sent to.
    pub target: Option<Name>,
    /// The message's [`Origin`] as JSON, if the move will overwrite the origin.
    pub origin: Option<Name>,
    /// The caller's deadline, after which the request is stale.
    pub deadline: Option<Timestamp>,
    pub is_archived: bool,
    pub state: ItemState,
    pub reason: Option<Name>,
}

impl Item {
    /// A pending item that holds only its message's id.
    pub fn new(position: usize, node: &Name, id: i64) -> Self {
        Self {
            position: position as i64,
            node: node.clone(),
            id,
            handle: None,
            identity: None,
            target: None,
            origin: None,
            deadline: None,
            is_archived: false,
            state: ItemState::Pending,
            reason: None,
        }
    }

    /// Whether the job has still to act on the message, or to find out what an earlier try did.
    pub fn is_open(&self) -> bool {
        matches!(self.state, ItemState::Pending | ItemState::Acting)
    }

    pub fn settle(&mut self, state: ItemState, reason: Option<&str>) {
        self.state = state;
        self.reason = reason.map(Name::from);
    }

    pub fn skip(&mut self, reason: &str) {
        self.settle(ItemState::Skipped, Some(reason));
    }

    pub fn mark(&self) -> u64 {
        selection::mark(self.id, self.identity)
    }
}
