//! Turns the broker's statistics into totals that start with the agent and never fall.
//!
//! Those statistics come seconds late and leave AMQP 1.0 clients out. So while the firehose or the
//! wire is read, its publishes are a second count of the same messages, and the higher count is used.

use foldhash::HashMap;

use super::catalog::Queue;
use crate::model::{Name, TimeDelta, Timestamp};

const MAX_QUEUES: usize = 100_000;
/// This long after the last traced message, the statistics have caught up with the firehose.
const CATCHING_UP: TimeDelta = TimeDelta::minutes(2);

#[derive(Debug, Default)]
struct QueueTotals {
    /// The last reading of what was published and taken.
    last: Option<[u64; 2]>,
    added: u64,
    taken: u64,
    /// The publishes since tracing began, by the statistics and by the firehose. Neither count is
    /// in `added` yet.
    counted: u64,
    traced: u64,
    traced_at: Option<Timestamp>,
    touched_at: Timestamp,
}

#[derive(Debug, Default)]
pub struct MonotonicTotals {
    by_queue: HashMap<Name, QueueTotals>,
    /// A queue that appears after the first listing is new, and so are its totals.
    has_listed: bool,
}

impl MonotonicTotals {
    pub fn add_traced(&mut self, queue: &Name, now: Timestamp) {
        if super::view::is_temporary(queue) {
            return;
        }
        if !self.by_queue.contains_key(queue) && self.by_queue.len() < MAX_QUEUES {
            self.by_queue.insert(queue.clone(), QueueTotals::default());
        }
        if let Some(entry) = self.by_queue.get_mut(queue) {
            entry.traced += 1;
            entry.traced_at = Some(now);
            entry.touched_at = now;
        }
    }

    /// Updates a queue's totals from a listing. Returns how many messages were added and taken in
    /// all.
    pub fn read(&mut self, queue: &Queue, now: Timestamp) -> (u64, u64) {
        let entry = self.by_queue.entry(queue.name.clone()).or_default();
        let totals = &queue.message_stats;
        let taken =
            totals.ack.saturating_add(totals.deliver_no_ack).saturating_add(totals.get_no_ack);
        let reading = [totals.publish, taken];
        let before =
            entry.last.replace(reading).unwrap_or(if self.has_listed { [0; 2] } else { reading });
        entry.touched_at = now;
        entry.taken = entry.taken.saturating_add(taken.saturating_sub(before[1]));
        entry.counted = entry.counted.saturating_add(totals.publish.saturating_sub(before[0]));
        let added = entry.added.saturating_add(entry.counted.max(entry.traced));
        if entry.traced_at.is_none_or(|at| now - at > CATCHING_UP) {
            entry.added = added;
            entry.counted = 0;
            entry.traced = 0;
            entry.traced_at = None;
        }
        (added, entry.taken)
    }

    pub fn end_listing(&mut self, now: Timestamp) {
        self.has_listed = true;
        self.by_queue.retain(|_, entry| now - entry.touched_at < CATCHING_UP);
    }
}

#[cfg(test)]
mod tests {
    use super::super::catalog::Totals;
    use super::*;

    fn read(
        monotonic_totals: &mut MonotonicTotals,
        second: i64,
        publish: u64,
        ack: u64,
    ) -> (u64, u64) {
        let queue = Queue {
            name: "q".into(),
            message_stats: Totals { publish, ack, ..Default::default() },
            ..Default::default()
        };
        let totals = monotonic_totals.read(&queue, Timestamp::from_seconds(second));
        monotonic_totals.end_listing(Timestamp::from_seconds(second));
        totals
    }

    #[test]
    fn a_message_that_is_both_traced_and_counted_is_added_once() {
        let mut monotonic_totals = MonotonicTotals::default();
        assert_eq!(read(&mut monotonic_totals, 0, 900, 0).0, 0);
        assert_eq!(read(&mut monotonic_totals, 1, 905, 0).0, 5);
        for _ in 0..10 {
            monotonic_totals.add_traced(&"q".into(), Timestamp::from_seconds(2));
        }
        assert_eq!(read(&mut monotonic_totals, 3, 905, 0).0, 15);
        assert_eq!(read(&mut monotonic_totals, 8, 915, 0).0, 15);
        assert_eq!(read(&mut monotonic_totals, 9, 918, 0).0, 18);
    }

    #[test]
    fn totals_do_not_fall_when_the_statistics_start_again() {
        let mut monotonic_totals = MonotonicTotals::default();
        read(&mut monotonic_totals, 0, 0, 0);
        assert_eq!(read(&mut monotonic_totals, 1, 50, 30), (50, 30));
        assert_eq!(read(&mut monotonic_totals, 2, 0, 0), (50, 30));
        assert_eq!(read(&mut monotonic_totals, 3, 4, 1), (54, 31));
    }
}
