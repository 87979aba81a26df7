//! Periods of time, and bounded sets of them.

use serde::{Deserialize, Serialize};

use super::{TimeDelta, Timestamp};

/// A period that includes both its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(Timestamp, Timestamp)", into = "(Timestamp, Timestamp)")]
pub struct Interval {
    pub from: Timestamp,
    pub through: Timestamp,
}

impl From<(Timestamp, Timestamp)> for Interval {
    fn from((from, through): (Timestamp, Timestamp)) -> Self {
        Self::new(from, through)
    }
}

impl From<Interval> for (Timestamp, Timestamp) {
    fn from(period: Interval) -> Self {
        (period.from, period.through)
    }
}

impl Interval {
    /// An end before the start gives the single instant `from`.
    pub fn new(from: Timestamp, through: Timestamp) -> Self {
        Self { from, through: through.max(from) }
    }

    pub fn instant(at: Timestamp) -> Self {
        Self::new(at, at)
    }

    pub fn contains(self, at: Timestamp) -> bool {
        (self.from..=self.through).contains(&at)
    }

    pub fn widen(&mut self, at: Timestamp) {
        *self = Self::new(self.from.min(at), self.through.max(at));
    }

    /// The period between two instants, unless they are the wrong way round.
    pub fn between(from: Timestamp, through: Timestamp) -> Option<Self> {
        (from <= through).then_some(Self { from, through })
    }
}

const MAX_INTERVALS: usize = 512;

/// A union of periods. A full set drops its oldest period, which [`Self::may_touch`] allows for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntervalSet {
    /// Sorted and disjoint.
    intervals: Vec<Interval>,
    dropped_through: Option<Timestamp>,
}

impl IntervalSet {
    pub fn insert(&mut self, new: Interval) {
        let first = self.intervals.partition_point(|old| old.through < new.from);
        let end = self.intervals.partition_point(|old| old.from <= new.through);
        let merged = self.intervals[first..end].iter().fold(new, |all, old| {
            Interval::new(all.from.min(old.from), all.through.max(old.through))
        });
        self.intervals.splice(first..end, [merged]);
        if self.intervals.len() > MAX_INTERVALS {
            let oldest = self.intervals.remove(0);
            self.dropped_through = self.dropped_through.max(Some(oldest.through));
        }
    }

    pub fn covers(&self, period: Interval) -> bool {
        self.last_touching(period)
            .is_some_and(|found| found.from <= period.from && found.through >= period.through)
    }

    /// The newest interval that shares an instant with `period`.
    pub fn last_touching(&self, period: Interval) -> Option<Interval> {
        let end = self.intervals.partition_point(|old| old.from <= period.through);
        self.intervals[..end].last().copied().filter(|found| found.through >= period.from)
    }

    /// False only if nothing that was ever inserted shares an instant with `period`.
    pub fn may_touch(&self, period: Interval) -> bool {
        self.last_touching(period).is_some() || self.dropped_through >= Some(period.from)
    }

    pub fn total_length(&self) -> TimeDelta {
        self.intervals
            .iter()
            .fold(TimeDelta::ZERO, |sum, interval| sum + (interval.through - interval.from))
    }

    pub fn end(&self) -> Option<Timestamp> {
        self.intervals.last().map(|last| last.through)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn period(from: i64, through: i64) -> Interval {
        Interval::new(Timestamp(from), Timestamp(through))
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn answers_like_a_plain_list(
            inserted in prop::collection::vec((0..60i64, 0..8i64), 0..12),
            (from, length) in (0..60i64, 0..12i64),
        ) {
            let mut set = IntervalSet::default();
            for (start, length) in &inserted {
                set.insert(period(start * 2, (start + length) * 2));
            }
            // Even ends, so that the odd instants between two neighbours show a hole.
            let holds = |at: i64| inserted.iter().any(|(s, l)| (s * 2..=(s + l) * 2).contains(&at));
            let mut asked = from * 2..=(from + length) * 2;
            let query = period(*asked.start(), *asked.end());
            prop_assert_eq!(set.covers(query), asked.clone().all(holds));
            prop_assert_eq!(set.may_touch(query), asked.any(holds));
        }
    }

    #[test]
    fn a_dropped_interval_proves_nothing_either_way() {
        let mut set = IntervalSet::default();
        for n in 0..=MAX_INTERVALS as i64 {
            set.insert(period(n * 10, n * 10 + 1));
        }
        assert!(!set.covers(period(0, 1)));
        assert!(set.may_touch(period(0, 1)));
        assert!(!set.may_touch(period(12, 15)));
    }
}
