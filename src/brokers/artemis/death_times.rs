//! Tells when a message was dead-lettered, which the broker does not record.
//!
//! A dead letter gets a new id, and a node's ids rise with time. So each snapshot in which the node
//! has dead-lettered anything gives a range of ids, and a time that is right to within one sample
//! interval. Only the ranges that this run of the agent has seen are known.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::model::{TimeDelta, Timestamp};

const MAX_RANGES: usize = 50_000;
/// Snapshots that lie further apart, as around an outage, tell too little of the time between.
const LONGEST_PERIOD: TimeDelta = TimeDelta::seconds(90);

/// One snapshot of a node's queues.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The number of the connection. A node that has restarted may use its ids again.
    pub connection: u64,
    /// The node's newest id before the counters were read, and after that.
    pub ids: Range<i64>,
    /// A sum of counters that changes with each message that is dead-lettered.
    pub dead_lettered: u64,
    pub at: Timestamp,
}

#[derive(Debug, Default)]
pub struct DeathTimes {
    last: Option<Reading>,
    /// In the order of the ids.
    ranges: VecDeque<(Range<i64>, Timestamp)>,
    /// Each write of our own that is under way holds a clone.
    own_writes: Arc<()>,
    /// How many more snapshots give a range that may have an id of such a write.
    ranges_to_omit: u8,
}

impl DeathTimes {
    /// A dead letter that the agent moves or sends gets a new id too, long after its death. So no
    /// range is kept for the time in which the result is held. Each range overlaps the next.
    pub fn begin_own_write(&mut self) -> Arc<()> {
        self.ranges_to_omit = 2;
        self.own_writes.clone()
    }

    pub fn add(&mut self, now: Reading) {
        let is_outdated =
            |last: &Reading| last.connection == now.connection && last.ids.end > now.ids.end;
        // Jolokia shows no ids, and two snapshots that overlap may end in either order.
        if now.ids.start <= 0 || self.last.as_ref().is_some_and(is_outdated) {
            return;
        }
        if self.ranges.back().is_some_and(|(ids, _)| ids.end > now.ids.end) {
            self.ranges.clear();
        }
        let has_own_write = self.ranges_to_omit > 0;
        let is_writing = Arc::strong_count(&self.own_writes) > 1;
        self.ranges_to_omit = if is_writing { 2 } else { self.ranges_to_omit.saturating_sub(1) };
        let Some(last) = self.last.replace(now.clone()) else { return };
        let is_continuous = last.connection == now.connection && now.at - last.at <= LONGEST_PERIOD;
        if is_continuous && !has_own_write && last.dead_lettered != now.dead_lettered {
            self.ranges.push_back((last.ids.start..now.ids.end, now.at));
        }
        if self.ranges.len() > MAX_RANGES {
            self.ranges.pop_front();
        }
    }

    /// When the node was first seen to have the dead letter `id`.
    pub fn of(&self, id: i64) -> Option<Timestamp> {
        let (ids, at) = self.ranges.get(self.ranges.partition_point(|(ids, _)| ids.end <= id))?;
        ids.contains(&id).then_some(*at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    #[test]
    fn only_a_death_between_two_close_snapshots_of_one_connection_has_a_time() {
        let mut times = DeathTimes::default();
        for (connection, first_id, dead_lettered, millis) in [
            (1, 100, 5, 0),
            (1, 200, 5, 1_000),
            (1, 300, 7, 2_000),
            (1, 400, 9, 100_000),
            (2, 500, 1, 101_000),
        ] {
            times.add(Reading {
                connection,
                ids: first_id..first_id + 2,
                dead_lettered,
                at: at(millis),
            });
        }
        assert_eq!(
            [50, 150, 250, 350, 450].map(|id| times.of(id)),
            [None, None, Some(at(2_000)), None, None]
        );
        times.add(Reading { connection: 3, ids: 10..12, dead_lettered: 0, at: at(102_000) });
        assert_eq!(times.of(250), None);
    }

    #[test]
    fn a_dead_letter_that_the_agent_has_put_there_has_no_time() {
        let mut times = DeathTimes::default();
        let mut write = None;
        for step in 1..=8 {
            write =
                write.filter(|_| step < 5).or_else(|| (step == 3).then(|| times.begin_own_write()));
            let ids = step * 100..step * 100 + 2;
            times.add(Reading { connection: 1, ids, dead_lettered: step as u64, at: at(step) });
        }
        let known = Vec::from_iter((1..8).filter(|step| times.of(step * 100 + 50).is_some()));
        assert_eq!(known, [1, 6, 7]);
    }
}
