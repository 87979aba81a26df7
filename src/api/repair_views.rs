//! The JSON of messages, dead letters and jobs. Fields may be added, never renamed or removed.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::views::{PartialResult, json};
use crate::model::message::{Message, Transport};
use crate::model::repair::{ItemState, JobState, Plan};
use crate::model::stats::queue_snapshot::QueueKind;

json! {
    pub struct Messages {
        /// `JOLOKIA` if any of the messages was read over Jolokia.
        pub transport: Transport,
        pub messages: Vec<Message>,
        /// Pass it as `offset` for the next page. Null if no node filled this one.
        pub next_offset: Option<usize>,
        /// What the list leaves out.
        pub warnings: Vec<String>,
    }

    #[serde(deny_unknown_fields)]
    pub struct MessageBatch {
        pub messages: Vec<Message>,
    }

    pub struct QueueNow {
        pub name: String,
        /// Over all nodes that answer.
        pub depth: u64,
        /// Set if the queue cannot be read without risk. To search it, move its messages to this queue.
        pub holding_queue: Option<String>,
    }

    pub struct Scans {
        /// Oldest first.
        pub scans: Vec<Scan>,
    }

    pub struct Scan {
        /// How many messages have been read. Those that the broker's own filter rejects do not count.
        pub read: u64,
        /// The queue's depth when the scan began.
        pub total: u64,
    }

    pub struct Sent {
        pub transport: Transport,
        pub node: String,
        pub sent: usize,
    }

    pub struct DeadLetterQueues {
        pub queues: Vec<DeadLetterQueue>,
        /// False if some node or some address's settings could not be read yet.
        pub exact: bool,
    }

    pub struct DeadLetterQueue {
        pub name: String,
        pub address: String,
        pub kind: QueueKind,
        /// Over all nodes.
        pub count: u64,
        pub exact: bool,
        /// `count` is of offsets, of which some hold no record and others were replayed already.
        pub upper_bound: bool,
    }

    pub struct Groups {
        /// The largest first.
        pub groups: Vec<Group>,
        /// False if a node could not be read, or some messages are in delivery.
        pub exact: bool,
        /// What the groups leave out.
        #[serde(default)]
        pub warnings: Vec<String>,
    }

    pub struct Group {
        /// For a job's `select.group`.
        pub id: String,
        pub origin_address: Option<String>,
        pub origin_queue: Option<String>,
        /// Null where none was recorded, as when deliveries ran out.
        pub cause: Option<String>,
        /// The error's text, with `#` for each number and id.
        pub error: Option<String>,
        pub count: u64,
        /// How many of the messages have been replayed or moved, and are still in their topic.
        #[serde(default)]
        pub replayed: u64,
        /// When the first and the last were dead-lettered, of those for which that is known.
        pub first_died: Option<String>,
        pub last_died: Option<String>,
        /// How many of the messages have a reply-to.
        pub requests: u64,
        /// When the oldest and the newest were sent.
        pub oldest: Option<String>,
        pub newest: Option<String>,
        pub example_id: String,
    }

    pub struct Jobs {
        /// Newest first.
        pub jobs: Vec<Job>,
        /// Pass it as `cursor` for the next page. Null on the last.
        pub next_cursor: Option<String>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct Job {
        pub id: String,
        pub state: JobState,
        /// Why the job stopped.
        pub message: Option<String>,
        pub created_at: String,
        #[serde(flatten)]
        pub plan: Plan,
        pub done: u64,
        pub skipped: u64,
        pub in_doubt: u64,
        /// How many replayed messages the job saw dead-lettered again. `done` counts them too.
        #[serde(default)]
        pub died_again: u64,
        /// Why messages are skipped or in doubt.
        pub reasons: Vec<Reasons>,
        /// Whether the job can be undone now.
        #[serde(default)]
        pub undoable: bool,
        /// Whether the job's archive has messages to download.
        #[serde(default)]
        pub has_archive: bool,
        /// What an edit changes, as a unified diff. Not in a list of jobs.
        pub diff: Option<String>,
    }

    #[schema(as = JobReason)]
    pub struct Reasons {
        pub state: ItemState,
        pub reason: String,
        pub count: u64,
    }

    #[derive(Default)]
    #[serde(deny_unknown_fields)]
    pub struct Start {
        /// The queue's name.
        #[serde(default)]
        pub confirm: String,
        #[serde(default)]
        pub override_cap: bool,
        /// Messages a second. 0 lifts the limit that the job has.
        pub rate: Option<u32>,
    }

    pub struct JobMessages {
        pub messages: Vec<JobMessage>,
        pub next_cursor: Option<String>,
    }

    pub struct JobMessage {
        pub id: String,
        pub node: String,
        pub target: Option<String>,
        pub state: ItemState,
        pub reason: Option<String>,
    }
}
