//! A snapshot of one node's queue counters.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::ids::{is_uuid, mix};
use crate::model::{Name, NodeIndex, TimeDelta, Timestamp};

/// A node with more queues than this is listed only in part.
pub const MAX_QUEUES: usize = 20_000;
const PERIOD_PER_ADDRESS: TimeDelta = TimeDelta::millis(1);
const FEW_QUEUES: i64 = 2_000;
/// The period of a large node is up to this many times as long as its listing took.
const REST_FACTOR: i64 = 4;
const LONGEST_PERIOD: TimeDelta = TimeDelta::minutes(1);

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
    /// Whether the broker puts unconsumed messages here. Their reply-to no longer asks for a reply.
    pub fn is_dlq(self) -> bool {
        matches!(self, Self::DeadLetter | Self::Expiry)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub added: u64,
    pub acknowledged: u64,
    pub expired: u64,
    pub dead_lettered: u64,
    /// Includes the messages in delivery and the scheduled ones.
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
pub struct QueueStats {
    pub name: Name,
    /// Differs when a queue is deleted and made again under the same name.
    pub incarnation: u64,
    pub kind: QueueKind,
    /// The queue gets its own copy of each message to the address, rather than a share of them.
    pub is_subscription: bool,
    /// Closing a browser on the queue can make the broker discard its messages.
    pub is_unsafe_to_browse: bool,
    /// The queue has consumers whose acknowledgements the broker does not count.
    pub hides_progress: bool,
    pub counters: Counters,
    /// A total of deliveries that were not a message's first. 0 if the broker does not count them.
    #[serde(default)]
    pub redelivered: u64,
    /// The most messages that the queue may hold.
    #[serde(default)]
    pub limit: Option<u64>,
    /// The queue's settings pass its messages on after a time, as those of a delay queue do.
    #[serde(default)]
    pub delays: bool,
}

/// The queues of one address on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressStats {
    pub queues: Vec<QueueStats>,
}

impl AddressStats {
    /// The kind that all the queues have, or else `Regular`.
    pub fn kind(&self) -> QueueKind {
        let first = self.queues.first().map(|queue| queue.kind).unwrap_or_default();
        // A topic with one temporary subscriber among others is not a temporary address.
        if self.queues.iter().all(|queue| queue.kind == first) { first } else { QueueKind::Regular }
    }

    /// The kind of the address itself. Clients agree on a topic's name beforehand, so the topic is
    /// regular even if all its subscriptions are temporary. A temporary topic has a name that its
    /// client made up, or a queue of that same name.
    pub fn kind_at(&self, address: &str) -> QueueKind {
        let is_named_topic = || {
            self.queues.iter().all(|queue| queue.is_subscription && *queue.name != *address)
                && !is_uuid(address)
                && !address.starts_with("ID:")
        };
        match self.kind() {
            QueueKind::Temporary if is_named_topic() => QueueKind::Regular,
            kind => kind,
        }
    }

    /// Identifies the address's set of queues. Counters can be compared only within one epoch.
    pub fn epoch(&self) -> u64 {
        self.queues.iter().fold(0, |epoch, queue| epoch ^ mix(0, queue.incarnation))
    }

    /// A counter summed over the queues, each copy of a message counting once.
    pub fn copies(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        self.queues.iter().fold(0, |sum, queue| sum.saturating_add(counter(&queue.counters)))
    }

    /// A counter over the queues, each message counting once. Subscriptions hold copies of the same
    /// messages, so only the largest is added.
    pub fn messages(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        let mut shared = 0u64;
        let mut copied = 0;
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

/// What a broker's counters can be relied on for. Its adapter declares this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CounterSemantics {
    /// The broker counts the messages that expire or are dead-lettered.
    pub counts_removals: bool,
    /// Totals come from the broker, so that two agents read the same ones. Otherwise each agent
    /// sums its own.
    pub are_totals_shared: bool,
    /// The counters are exact. Otherwise they are upper bounds, such as offsets of which some hold
    /// no message.
    pub is_exact: bool,
}

impl Default for CounterSemantics {
    fn default() -> Self {
        Self { counts_removals: true, are_totals_shared: true, is_exact: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueSnapshot {
    pub node: NodeIndex,
    /// Changes with every new connection, across which anything may have happened.
    pub connection: u64,
    /// When the node started, by the agent's clock, within a second or so.
    pub started_at: Timestamp,
    /// The counters were read between these two times.
    pub asked_at: Timestamp,
    pub answered_at: Timestamp,
    /// The counters may be this much older than `asked_at`, if the broker gathers them
    /// periodically.
    pub lag: TimeDelta,
    pub semantics: CounterSemantics,
    /// Every non-temporary address is listed, so one that is missing does not exist.
    pub is_exhaustive: bool,
    /// Every temporary address is listed too.
    pub has_all_temporary: bool,
    pub addresses: BTreeMap<Name, AddressStats>,
    /// Roughly how many of the node's queues are not listed.
    pub left_out: u32,
}

impl QueueSnapshot {
    /// The least time from the start of this snapshot to the start of the next. A listing costs the
    /// broker time for every queue, listed or not, and must not keep it busy.
    pub fn period(&self) -> TimeDelta {
        let listed = self.addresses.len() as i64;
        let all = listed + i64::from(self.left_out);
        let least = PERIOD_PER_ADDRESS * listed;
        // A small node is not slow because of its listing, so slowness earns it no longer period.
        let most = if all > FEW_QUEUES { PERIOD_PER_ADDRESS * all * REST_FACTOR } else { least };
        ((self.answered_at - self.asked_at) * REST_FACTOR).min(most).min(LONGEST_PERIOD).max(least)
    }

    pub fn queues(&self) -> impl Iterator<Item = (&Name, &QueueStats)> {
        self.addresses
            .iter()
            .flat_map(|(address, stats)| stats.queues.iter().map(move |queue| (address, queue)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_with_temporary_subscriptions_is_temporary_only_if_a_client_made_it_up() {
        let kind = |address, name: &str, is_subscription| {
            let kind = QueueKind::Temporary;
            let queue =
                QueueStats { name: name.into(), kind, is_subscription, ..Default::default() };
            AddressStats { queues: vec![queue] }.kind_at(address)
        };
        assert_eq!(kind("examples", "a", true), QueueKind::Regular);
        assert_eq!(kind("examples", "a", false), QueueKind::Temporary);
        for address in ["a", "ID:web.example-1:1:1", "5f0c9d2e-7b1a-4c3d-9e8f-0a1b2c3d4e5f"] {
            assert_eq!(kind(address, "a", true), QueueKind::Temporary, "{address}");
        }
    }

    #[test]
    fn a_large_node_rests_for_longer_than_its_listing_took() {
        let period = |listed: u32, left_out, took| {
            let addresses = (0..listed).map(|it| (it.to_string().into(), Default::default()));
            let addresses = addresses.collect();
            let answered_at = Timestamp::from_millis(took);
            QueueSnapshot { addresses, left_out, answered_at, ..QueueSnapshot::default() }.period()
        };
        assert_eq!(period(1_000, 0, 20_000), TimeDelta::seconds(1));
        assert_eq!(period(10_000, 0, 500), TimeDelta::seconds(10));
        assert_eq!(period(10_000, 0, 6_000), TimeDelta::seconds(24));
        assert_eq!(period(3_000, 0, 20_000), TimeDelta::seconds(12));
        assert_eq!(period(10, 100_000, 1_500), TimeDelta::seconds(6));
        assert_eq!(period(10, 100_000, 20_000), TimeDelta::minutes(1));
    }
}
