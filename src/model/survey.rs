//! One reading of a node's queue counters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::ids::mix;
use super::{Micros, Name, NodeIndex};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum QueueKind {
    #[default]
    Regular,
    Temporary,
    DeadLetter,
    Expiry,
    /// A log: reading it takes nothing out.
    Stream,
    /// A partitioned log. Its depth is the lag of its slowest group, or with none, all that it holds.
    Topic,
}

impl QueueKind {
    /// The broker puts messages here that nobody consumed, so their reply-to asks nothing any more.
    pub fn holds_remains(self) -> bool {
        matches!(self, Self::DeadLetter | Self::Expiry)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub added: u64,
    pub acknowledged: u64,
    pub expired: u64,
    pub dead_lettered: u64,
    /// Includes those in delivery and those scheduled.
    pub depth: u64,
    pub in_delivery: u64,
    pub scheduled: u64,
    pub consumers: u64,
}

impl Counters {
    pub fn waiting(&self) -> u64 {
        self.depth.saturating_sub(self.in_delivery).saturating_sub(self.scheduled)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueReading {
    pub name: Name,
    /// Differs when a queue is deleted and made again under the same name.
    pub incarnation: u64,
    pub kind: QueueKind,
    /// It gets its own copy of each message, rather than a share of them.
    pub is_subscription: bool,
    /// Closing a browser on it can make the broker discard its messages.
    pub is_unsafe_to_browse: bool,
    /// It has consumers whose acknowledgements the broker does not count.
    pub hides_progress: bool,
    pub counters: Counters,
}

/// The queues of one address on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressReading {
    pub queues: Vec<QueueReading>,
}

impl AddressReading {
    pub fn kind(&self) -> QueueKind {
        let first = self.queues.first().map(|queue| queue.kind).unwrap_or_default();
        // A topic with one temporary subscriber among others is not a temporary address.
        if self.queues.iter().all(|queue| queue.kind == first) { first } else { QueueKind::Regular }
    }

    /// Counters can be compared only between readings with the same epoch.
    pub fn epoch(&self) -> u64 {
        self.queues.iter().fold(0, |epoch, queue| epoch ^ mix(0, queue.incarnation))
    }

    /// A counter summed over the queues, each copy of a message counting once.
    pub fn copies(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        self.queues.iter().fold(0, |sum, queue| sum.saturating_add(counter(&queue.counters)))
    }

    /// A counter in messages: subscriptions hold copies of the same ones.
    pub fn messages(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        let (mut shared, mut copied) = (0u64, 0);
        for queue in &self.queues {
            if queue.is_subscription {
                copied = counter(&queue.counters).max(copied);
            } else {
                shared = shared.saturating_add(counter(&queue.counters));
            }
        }
        shared.saturating_add(copied)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    pub node: NodeIndex,
    /// Changes with every new connection, across which anything may have happened.
    pub connection: u64,
    /// When the node started, by our clock, within a second or so.
    pub started_at: Micros,
    /// The counters were read between these two times.
    pub asked_at: Micros,
    pub answered_at: Micros,
    /// They may be this much older than that, where the broker gathers them only now and then.
    pub lag: Micros,
    /// The broker does not count what expires or is dead-lettered.
    pub lacks_deaths: bool,
    /// The totals are this agent's own sums, and cannot be compared with another's.
    pub has_own_totals: bool,
    /// Counters are offsets, some of which hold no message.
    pub has_upper_bounds: bool,
    /// A lasting address that is not listed does not exist.
    pub is_exhaustive: bool,
    /// The same for temporary ones.
    pub has_all_temporary: bool,
    pub addresses: BTreeMap<Name, AddressReading>,
}

impl Survey {
    pub fn queues(&self) -> impl Iterator<Item = (&Name, &QueueReading)> {
        self.addresses
            .iter()
            .flat_map(|(address, reading)| reading.queues.iter().map(move |queue| (address, queue)))
    }
}
