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
    }

    pub struct Group {
        /// For a job's `select.group`.
        pub id: String,
        pub origin_address: Option<String>,
        pub origin_queue: Option<String>,
        /// Null where none was recorded, as when deliveries ran out.
        pub cause: Option<String>,
        pub count: u64,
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
    }

    #[schema(as = JobReason)]
    pub struct Reasons {
        pub state: ItemState,
        pub reason: String,
        pub count: u64,
    }

    #[serde(deny_unknown_fields)]
    pub struct Start {
        /// The queue's name.
        #[serde(default)]
        pub confirm: String,
        #[serde(default)]
        pub override_cap: bool,
        /// Messages a second.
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
