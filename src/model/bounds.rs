//! The tables and queues that have a limit, and the record of what did not fit in them.
//!
//! Code that drops an entry first makes sure that no verdict can rest on the entry's absence.
//! `docs/limits.md` lists the limits.

use std::collections::BTreeMap;

use super::{Gap, GapCause, Interval, Name, TimeDelta, Timestamp};

/// Overflows less than this apart are one gap.
const GAP_JOIN: TimeDelta = TimeDelta::seconds(5);
/// With more addresses than this overflowing at once, one gap stands for them all.
const MAX_GAP_ADDRESSES: usize = 100;

/// The most operations of one route that are counted or named apart. The same limit applies to its
/// error types in metrics, and to its services in spans.
pub const MAX_OPERATIONS: usize = 100;
/// Stands for the operations or error types beyond [`MAX_OPERATIONS`].
pub const OTHER: &str = "(other)";

/// How much one broker's tracker holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub routes: usize,
    /// Past this, requests with a verdict are evicted, and then new requests are shed.
    pub requests: usize,
    /// Answered requests are kept only to count a second reply, and to recognise a repeated event.
    pub answered: usize,
    pub orphan_replies: usize,
    /// Dead letters and expiries whose request has not been seen.
    pub removals: usize,
    /// The size of each table of evidence by address.
    pub addresses: usize,
    pub nodes: usize,
    pub shared_reply_addresses: usize,
    /// Temporary reply addresses go into a filter that the broker evaluates for every notification.
    pub temporary_reply_addresses: usize,
    /// Messages whose flows another member has finished.
    pub finished_elsewhere: usize,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        routes: 2_000,
        requests: 100_000,
        answered: 8_192,
        orphan_replies: 20_000,
        removals: 50_000,
        addresses: 50_000,
        nodes: 4_096,
        shared_reply_addresses: 5_000,
        temporary_reply_addresses: 500,
        finished_elsewhere: 50_000,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::EnumIter)]
pub enum Bound {
    Routes,
    OpenFlows,
    OrphanReplies,
    DeadLetters,
    Addresses,
    Nodes,
    ReplyAddresses,
    FinishedElsewhere,
    ListedQueues,
    TappedAddresses,
    PendingChanges,
    StoredSuccesses,
    StoredErrors,
    StoredFailures,
    StoredSpans,
}

impl Bound {
    /// The `stage` and `reason` under which `dropped_total` counts it. A database that is at its
    /// size deletes old successes all day, and that is no cause for an alert.
    pub fn labels(self) -> Option<(&'static str, &'static str)> {
        Some(match self {
            Self::Routes => ("correlator", "too_many_routes"),
            Self::OpenFlows => ("correlator", "too_many_open_flows"),
            Self::OrphanReplies => ("correlator", "too_many_stray_replies"),
            Self::DeadLetters => ("correlator", "too_many_dead_letters"),
            Self::Addresses => ("correlator", "too_many_addresses"),
            Self::Nodes => ("correlator", "too_many_nodes"),
            Self::ReplyAddresses => ("correlator", "too_many_reply_addresses"),
            Self::FinishedElsewhere => ("cluster", "too_many_handed_over"),
            Self::ListedQueues => ("listing", "too_many_queues"),
            Self::TappedAddresses => ("tap", "too_many_addresses"),
            Self::PendingChanges => ("store", "cannot_write"),
            Self::StoredSuccesses | Self::StoredErrors => return None,
            Self::StoredFailures => ("store", "database_full"),
            Self::StoredSpans => ("export", "database_full"),
        })
    }

    /// What is lost, and the remedy.
    pub fn explain(self) -> &'static str {
        match self {
            Self::Routes => {
                "there are too many busy request addresses, so further ones are not traced; declare the routes that matter"
            }
            Self::OpenFlows => {
                "too many requests await a reply, so further ones are not followed; give routes a shorter `deadline`, or add cluster members"
            }
            Self::OrphanReplies => {
                "too many replies match no request, so the oldest are forgotten and their requests may be UNKNOWN; check the routes' `correlation_header`"
            }
            Self::DeadLetters => {
                "there are too many dead letters to match with their requests, so some of those are UNKNOWN; empty the dead-letter queue, or declare the routes that matter"
            }
            Self::Addresses => {
                "there are too many addresses to keep track of, so some requests are UNKNOWN; declare the routes that matter"
            }
            Self::Nodes => {
                "too many nodes have come and gone, so unanswered requests are UNKNOWN; check that the members' `urls` name the same broker"
            }
            Self::ReplyAddresses => {
                "requests wait on too many reply queues to watch them all, so some are UNKNOWN; `brokerscope tap` sees every reply"
            }
            Self::FinishedElsewhere => {
                "too many flows were handed over at once, so some requests are UNKNOWN; restart one member at a time"
            }
            Self::ListedQueues => {
                "a node has too many queues to list, so some are not watched; delete the unused ones"
            }
            Self::TappedAddresses => {
                "there are too many addresses to tap, so some are only sampled; tap the routes that matter"
            }
            Self::PendingChanges => {
                "the database has not been writable for so long that new flows are dropped; see the error before this line"
            }
            Self::StoredSuccesses => {
                "the database has reached its size, so old successes are deleted before `retention` is over; raise `max_database_size` to keep more"
            }
            Self::StoredErrors => {
                "the database has reached its size, so old error replies are deleted before `retention` is over; raise `max_database_size` to keep more"
            }
            Self::StoredFailures => {
                "the database has reached its size, so old failures are deleted before `retention` is over; raise `max_database_size` to keep more"
            }
            Self::StoredSpans => {
                "the database has no room for more unsent spans, so the oldest are dropped; repair the trace store, or raise `max_successes_per_second` or `max_database_size`"
            }
        }
    }
}

#[derive(Debug)]
struct OpenGap {
    period: Interval,
    is_reported: bool,
}

/// The overflows that have not been taken yet: counts by bound, and the gaps.
#[derive(Debug, Default)]
pub struct Overflows {
    counts: BTreeMap<Bound, u64>,
    gaps: BTreeMap<(Bound, Option<Name>), OpenGap>,
}

impl Overflows {
    /// Counts one overflow, and records a gap on `address` during `period`. `None` means every
    /// address.
    pub fn record(&mut self, bound: Bound, address: Option<&Name>, period: Interval) {
        self.count(bound, 1);
        let mut key = (bound, address.cloned());
        if !self.gaps.contains_key(&key)
            && (self.gaps.len() >= MAX_GAP_ADDRESSES || self.gaps.contains_key(&(bound, None)))
        {
            key.1 = None;
        }
        let gap = self.gaps.entry(key).or_insert(OpenGap { period, is_reported: false });
        gap.period.widen(period.from);
        gap.period.widen(period.through);
        gap.is_reported = false;
    }

    /// Counts overflows without a gap, for what the agent never promised to see.
    pub fn count(&mut self, bound: Bound, count: u64) {
        if count > 0 {
            *self.counts.entry(bound).or_default() += count;
        }
    }

    /// The gaps that are new or have grown.
    pub fn take_gaps(&mut self, now: Timestamp) -> Vec<Gap> {
        let mut changed = Vec::new();
        self.gaps.retain(|(_, address), gap| {
            let was_reported = std::mem::replace(&mut gap.is_reported, true);
            if !was_reported {
                let everywhere = Gap::everywhere(GapCause::ObservationsShed, gap.period);
                changed.push(Gap { address: address.clone(), ..everywhere });
            }
            !was_reported || now - gap.period.through < GAP_JOIN
        });
        changed
    }

    pub fn take_counts(&mut self) -> BTreeMap<Bound, u64> {
        std::mem::take(&mut self.counts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{at, during};

    #[test]
    fn overflows_in_a_row_are_one_gap_and_a_flood_of_addresses_is_one_too() {
        let mut overflows = Overflows::default();
        let orders = Name::from("orders");
        let mut overflow_at = |time| {
            overflows.take_gaps(at(time));
            overflows.record(Bound::Routes, Some(&orders), during(time, time));
            overflows.take_gaps(at(time)).remove(0).period
        };
        let periods = [0, 3_000, 60_000].map(&mut overflow_at);
        assert_eq!(periods, [during(0, 0), during(0, 3_000), during(60_000, 60_000)]);

        for number in 0..5_000 {
            overflows.record(
                Bound::Routes,
                Some(&number.to_string().into()),
                during(61_000, 61_000),
            );
        }
        let gaps = overflows.take_gaps(at(61_000));
        assert_eq!((gaps.len(), &gaps[0].address), (MAX_GAP_ADDRESSES, &None));
        assert_eq!(overflows.take_counts(), [(Bound::Routes, 5_003)].into());
    }
}
