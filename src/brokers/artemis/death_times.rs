//! Tells when a message was dead-lettered, which the broker does not record.
//!
//! A dead letter gets a new id, and a node's ids rise with time. So each snapshot in which the node
//! has dead-lettered anything gives a range of ids, and a time that is right to within one sample
//! interval. Only the ranges that this run of the agent has seen are known.

use std::collections::VecDeque;
use std::ops::Range;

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
}

impl DeathTimes {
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
        let Some(last) = self.last.replace(now.clone()) else { return };
        let is_continuous = last.connection == now.connection && now.at - last.at <= LONGEST_PERIOD;
        if is_continuous && last.dead_lettered != now.dead_lettered {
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
}
