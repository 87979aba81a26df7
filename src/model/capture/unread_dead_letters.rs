//! Tracks the routes whose dead letters a node has counted but the agent has not read yet. A
//! request may be among those dead letters, so it must not be called a timeout meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::model::{Interval, Name, NodeIndex, Observation, QueueSnapshot, TimeDelta, Timestamp};

/// A counter may have been read this long before its snapshot was answered.
const SNAPSHOT_TIME: TimeDelta = TimeDelta::seconds(1);

#[derive(Debug, Default)]
pub struct UnreadDeadLetters {
    /// Each address's dead-letter count in the last snapshot, where it is not 0.
    counts: HashMap<Name, u64>,
    /// When the last snapshot was requested, and answered.
    snapshot_at: Option<Interval>,
    unread: BTreeMap<Name, Interval>,
    reported: BTreeMap<Name, Interval>,
}

impl UnreadDeadLetters {
    /// Returns when the previous snapshot was answered, or for the first snapshot, when it was
    /// requested.
    pub fn add_snapshot(&mut self, snapshot: &QueueSnapshot, routes: &BTreeSet<Name>) -> Timestamp {
        let this = Interval::new(snapshot.asked_at, snapshot.answered_at);
        let last = self.snapshot_at.replace(this);
        let counts = snapshot
            .addresses
            .iter()
            .map(|(address, it)| (address, it.copies(|it| it.dead_lettered)));
        let counts =
            counts.filter(|(_, count)| *count > 0).map(|(address, count)| (address.clone(), count));
        let earlier = std::mem::replace(&mut self.counts, counts.collect());
        let Some(last) = last else { return snapshot.asked_at };
        for (address, count) in &self.counts {
            if earlier.get(address) != Some(count) && routes.contains(address) {
                self.unread.entry(address.clone()).or_insert(last).widen(this.through);
            }
        }
        last.through
    }

    /// Records that every dead letter counted by the snapshot answered at `through` has been read.
    pub fn note_read(&mut self, through: Timestamp) {
        self.unread.retain(|_, period| {
            period.from = period.from.max(through - SNAPSHOT_TIME);
            period.through > through
        });
    }

    /// The final report for the dead letters of this snapshot, when they will never be read.
    pub fn give_up(&self, snapshot: &QueueSnapshot) -> Option<Observation> {
        let latest =
            self.unread.iter().filter(|(_, period)| period.through == snapshot.answered_at);
        let periods: Vec<_> = latest.map(|(address, period)| (address.clone(), *period)).collect();
        (!periods.is_empty()).then_some(Observation::DeadLettersUnread {
            node: snapshot.node,
            periods,
            is_final: true,
        })
    }

    pub fn take_update(&mut self, node: NodeIndex) -> Option<Observation> {
        (self.reported != self.unread).then(|| {
            self.reported = self.unread.clone();
            let periods = self.unread.clone().into_iter().collect();
            Observation::DeadLettersUnread { node, periods, is_final: false }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::stats::queue_snapshot::Counters;
    use crate::model::testing::{at, during, snapshot};

    #[test]
    fn a_route_is_in_doubt_from_the_last_read_until_its_count_stopped_rising() {
        let mut unread = UnreadDeadLetters::default();
        let routes = BTreeSet::from(["orders".into()]);
        let mut round = |time, dead_lettered, read_through: i64| {
            let counters = Counters { dead_lettered, ..Counters::default() };
            unread.add_snapshot(
                &snapshot(time, &[("orders", counters), ("other", counters)]),
                &routes,
            );
            unread.note_read(at(read_through + 5));
            unread.take_update(0).map(|update| match update {
                Observation::DeadLettersUnread { periods, .. } => periods,
                other => panic!("{other:?}"),
            })
        };
        assert_eq!(round(0, 7, 0), None);
        assert_eq!(round(10_000, 8, 10_000), None);
        assert_eq!(round(20_000, 9, 10_000), Some(vec![("orders".into(), during(10_000, 20_005))]));
        assert_eq!(round(30_000, 9, 10_000), None);
        assert_eq!(
            round(40_000, 12, 30_000),
            Some(vec![("orders".into(), during(29_005, 40_005))])
        );
        assert_eq!(round(50_000, 12, 50_000), Some(vec![]));
    }
}
