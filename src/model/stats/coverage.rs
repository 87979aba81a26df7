//! Turns a node's counters into the number of requests that each route received, which is the
//! denominator of coverage.
//!
//! The broker's counters are running totals. They start again when a node restarts or a queue is
//! recreated, and another member may have been reading them. [`RequestCounter`] keeps the last
//! [`CounterSample`] of each route on each node, and reports the arrivals since that sample.
//!
//! - Nodes are counted separately, and a second count from the same snapshot adds nothing.
//! - History from before the first snapshot is not counted. The backlog is, as it can still be
//!   seen.
//! - Messages that survive a restart of the broker are not counted twice.
//! - After a pause longer than `LONGEST_PAUSE`, no more than the backlog is counted.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::queue_snapshot::AddressStats;
use crate::model::{Name, NodeIndex, QueueSnapshot, TimeDelta, Timestamp};

/// After a longer pause there is no telling when the counted requests came.
const LONGEST_PAUSE: TimeDelta = TimeDelta::minutes(5);
/// A node's start time is computed from its uptime, so it wavers a little.
const START_TOLERANCE: TimeDelta = TimeDelta::seconds(3);

/// A route's counter on one node, at one time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CounterSample {
    pub at: Timestamp,
    pub node_started_at: Timestamp,
    pub epoch: u64,
    pub added: u64,
    pub depth: u64,
}

impl CounterSample {
    pub fn of(snapshot: &QueueSnapshot, address: &AddressStats) -> Self {
        Self {
            at: snapshot.answered_at,
            node_started_at: snapshot.started_at,
            epoch: address.epoch(),
            added: address.messages(|counters| counters.added),
            depth: address.messages(|counters| counters.depth),
        }
    }

    /// The requests that arrived after `earlier` was read.
    fn arrivals_since(&self, earlier: &Self) -> u64 {
        let restarted =
            (self.node_started_at - earlier.node_started_at).0.abs() > START_TOLERANCE.0;
        let arrivals = if self.epoch != earlier.epoch && !restarted {
            // The address has different queues now, whose totals include an unknown part of what
            // was counted already.
            self.added.checked_sub(earlier.added).unwrap_or(self.added)
        } else if restarted || self.added < earlier.added {
            // After a restart, the broker counts the surviving messages as added again.
            self.added.saturating_sub(earlier.depth)
        } else {
            self.added - earlier.added
        };
        if self.at - earlier.at > LONGEST_PAUSE { arrivals.min(self.depth) } else { arrivals }
    }
}

/// Requests that the broker counted on a route, and the sample that showed them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counted {
    pub address: Name,
    pub node: NodeIndex,
    pub requests: u64,
    pub reading: CounterSample,
}

#[derive(Debug, Default)]
pub struct RequestCounter {
    last: HashMap<(Name, NodeIndex), CounterSample>,
    /// Each node's latest snapshot and the one before, for routes that are discovered after them.
    snapshots: HashMap<NodeIndex, (Arc<QueueSnapshot>, Option<Arc<QueueSnapshot>>)>,
    /// The nodes whose latest samples came from another member.
    followed: HashSet<NodeIndex>,
}

impl RequestCounter {
    pub fn restore(&mut self, address: Name, node: NodeIndex, reading: CounterSample) {
        self.last.insert((address, node), reading);
    }

    pub fn retain(&mut self, is_route: impl Fn(&Name) -> bool) {
        self.last.retain(|(address, _), _| is_route(address));
    }

    /// Notes how far another member has counted, so that counting here could go on from there.
    pub fn follow(
        &mut self,
        node: NodeIndex,
        readings: impl Iterator<Item = (Name, CounterSample)>,
    ) {
        self.snapshots.remove(&node);
        self.followed.insert(node);
        for (address, sample) in readings {
            self.restore(address, node, sample);
        }
    }

    /// Returns `false` for a snapshot that is no newer than the node's latest.
    pub fn add_snapshot(&mut self, snapshot: &Arc<QueueSnapshot>) -> bool {
        let latest = self.snapshots.get(&snapshot.node).map(|(latest, _)| latest.clone());
        let is_newer = latest.as_ref().is_none_or(|latest| latest.asked_at < snapshot.asked_at);
        if self.followed.remove(&snapshot.node) && !snapshot.semantics.are_totals_shared {
            // This agent's own totals include what another member has counted meanwhile, so
            // counting starts again from this snapshot.
            for ((address, _), last) in
                self.last.iter_mut().filter(|((_, node), _)| *node == snapshot.node)
            {
                *last = snapshot
                    .addresses
                    .get(address)
                    .map_or(*last, |it| CounterSample::of(snapshot, it));
            }
        }
        if is_newer {
            self.snapshots.insert(snapshot.node, (snapshot.clone(), latest));
        }
        is_newer
    }

    /// Reports the requests to `address` that the latest snapshots show and that earlier calls have
    /// not counted.
    pub fn count(&mut self, address: &Name, mut report: impl FnMut(Counted)) {
        for (&node, (snapshot, previous)) in &self.snapshots {
            let Some(queues) = snapshot.addresses.get(address) else { continue };
            let reading = CounterSample::of(snapshot, queues);
            let last = self.last.insert((address.clone(), node), reading);
            let requests = match last {
                Some(last) => reading.arrivals_since(&last),
                // The backlog can still be seen, so it counts as having just arrived.
                None => previous
                    .as_deref()
                    .map_or(0, |previous| match previous.addresses.get(address) {
                        Some(before) => {
                            reading.arrivals_since(&CounterSample::of(previous, before))
                        }
                        None if previous.is_exhaustive => reading.added,
                        None => 0,
                    })
                    .max(reading.depth),
            };
            let is_unchanged =
                last.is_some_and(|last| CounterSample { at: reading.at, ..last } == reading);
            let is_new_minute = last.is_some_and(|last| minute(last.at) != minute(reading.at));
            // An idle route is reported once a minute, to show that its reading is still fresh.
            if !is_unchanged || is_new_minute {
                report(Counted { address: address.clone(), node, requests, reading });
            }
        }
    }
}

fn minute(at: Timestamp) -> i64 {
    at.whole_seconds() / 60
}

/// Requests seen divided by requests counted. Returns `None` if the broker counted none.
pub fn ratio(seen: u64, total: u64) -> Option<f64> {
    // The two numbers are read a moment apart, so a request at the edge of a window may be in only
    // one of them.
    (total > 0).then(|| (seen as f64 / total as f64).min(1.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::stats::queue_snapshot::CounterSemantics;
    use crate::model::stats::queue_snapshot::Counters;
    use crate::model::testing::{at, snapshot};

    fn count(counter: &mut RequestCounter, snapshot: QueueSnapshot) -> u64 {
        counter.add_snapshot(&Arc::new(snapshot));
        let mut total = 0;
        counter.count(&"q".into(), |counted| total += counted.requests);
        total
    }

    fn reading(second: i64, added: u64, depth: u64) -> QueueSnapshot {
        snapshot(second * 1_000, &[("q", Counters { added, depth, ..Counters::default() })])
    }

    #[test]
    fn history_before_the_first_reading_is_not_counted_but_the_backlog_is() {
        let mut counter = RequestCounter::default();
        assert_eq!(count(&mut counter, reading(1, 9_000, 15)), 15);
        assert_eq!(count(&mut counter, reading(2, 9_040, 15)), 40);
        assert_eq!(count(&mut counter, reading(2, 9_040, 15)), 0);
    }

    #[test]
    fn a_restart_does_not_count_surviving_requests_twice() {
        for added_before in [15, 9_000] {
            let mut counter = RequestCounter::default();
            count(&mut counter, reading(1, added_before, 15));
            let restarted = QueueSnapshot { started_at: at(20_000), ..reading(30, 17, 17) };
            assert_eq!(count(&mut counter, restarted), 2);
        }
    }

    #[test]
    fn a_new_reader_counts_on_from_the_last_one_unless_its_totals_are_its_own() {
        for (are_totals_shared, counted) in [(true, 30), (false, 0)] {
            let semantics = CounterSemantics { are_totals_shared, ..CounterSemantics::default() };
            let mut counter = RequestCounter::default();
            let theirs = reading(1, 500, 0);
            counter.follow(
                0,
                [("q".into(), CounterSample::of(&theirs, &theirs.addresses["q"]))].into_iter(),
            );
            assert_eq!(
                count(&mut counter, QueueSnapshot { semantics, ..reading(2, 530, 0) }),
                counted
            );
            assert_eq!(count(&mut counter, QueueSnapshot { semantics, ..reading(3, 535, 0) }), 5);
        }
    }

    #[test]
    fn nodes_are_counted_apart_and_summed() {
        let mut counter = RequestCounter::default();
        count(&mut counter, reading(1, 500, 0));
        assert_eq!(count(&mut counter, QueueSnapshot { node: 1, ..reading(1, 20, 0) }), 0);
        assert_eq!(count(&mut counter, reading(2, 510, 0)), 10);
        assert_eq!(count(&mut counter, QueueSnapshot { node: 1, ..reading(2, 23, 0) }), 3);
    }

    #[test]
    fn a_long_absence_is_not_lumped_into_the_present() {
        let mut counter = RequestCounter::default();
        count(&mut counter, reading(1, 0, 0));
        assert_eq!(count(&mut counter, reading(3_600, 1_000_000, 4)), 4);
    }

    #[test]
    fn coverage_of_nothing_is_unknown() {
        assert_eq!((ratio(0, 0), ratio(3, 0), ratio(1, 4)), (None, None, Some(0.25)));
    }
}
