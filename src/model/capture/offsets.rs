//! How far a broker's log has been read. A log keeps its records, so a pause in reading loses none.

use serde::{Deserialize, Serialize};

use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::{Interval, Name, TimeDelta, Timestamp};

/// A responder's clock may be behind its caller's by this much.
pub const SKEW: TimeDelta = TimeDelta::seconds(10);

/// Why a topic is read. A later variant takes precedence over an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Purpose {
    DeadLetters,
    Requests,
    /// The topic may hold requests as well.
    Replies,
}

/// How far one topic has been read. Stored as JSON, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicOffsets {
    pub topic: Name,
    pub purpose: Purpose,
    /// Differs when a topic is deleted and made again under the same name.
    pub incarnation: u64,
    /// For each partition, the first offset that has not been reported.
    pub offsets: Vec<Option<i64>>,
    /// Every record written between these two times has been reported.
    pub since: Timestamp,
    pub through: Timestamp,
    /// No record that has been reported is later than this.
    pub reached: Timestamp,
    /// When a request last named the topic, or the topic was last seen to exist.
    pub needed_at: Timestamp,
    /// The topic is gone or access to it is refused, so waiting for it is pointless.
    pub is_unreadable: bool,
}

impl TopicOffsets {
    /// Caps every time at `now`. After the clock has stepped back, the offsets must not claim to
    /// cover records that are yet to be written.
    pub fn clamp_to(&mut self, now: Timestamp) {
        for time in [&mut self.since, &mut self.through, &mut self.reached, &mut self.needed_at] {
            *time = now.min(*time);
        }
    }

    /// Whether these offsets are worth storing: a restart from `stored` would do worse than a
    /// restart from these.
    pub fn outdates(&self, stored: &Self) -> bool {
        const REFRESH: TimeDelta = TimeDelta::seconds(30);
        (self.purpose, self.incarnation, &self.offsets, self.since)
            != (stored.purpose, stored.incarnation, &stored.offsets, stored.since)
            || self.through - stored.through > REFRESH
    }
}

/// Records that were deleted before they were read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub topic: Name,
    pub period: Interval,
    /// An upper bound on the number of lost records, or 0 if no bound is known.
    pub offsets: u64,
}

/// Ends each batch of records, and is stored in the same transaction as their flows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The record time that reading has reached. This goes back when a topic is added.
    pub clock: Timestamp,
    /// The offsets of every topic that is being read.
    pub positions: Vec<TopicOffsets>,
    pub losses: Vec<Loss>,
    /// The partitions that this checkpoint covers, or `None` for all.
    pub assignment: Option<PartitionAssignment>,
}
