//! Compares the messages that browses found on an address with the broker's counter, to prove that
//! none was missed.
//!
//! The counter and the browses are never read at one instant, so the number of unseen messages is
//! known only within bounds:
//!
//! - The lower bound, `floor`, is taken when no counted message can still turn up: the queue was
//!   empty, or a browse listed all of it.
//! - The upper bound is the messages counted less the messages seen. It is valid only if no new
//!   message was found after the counter was read.
//!
//! When the current upper bound is no higher than an earlier lower bound, nothing went unseen in
//! between. The same holds while the counter does not move, however deep the queue is. A period
//! that is reported as complete never holds an unseen message.

use foldhash::HashSet;

use crate::model::{BrokerMessageKey, Interval, Timestamp};

/// More remembered messages than this mean that the queue is too deep to account for.
const MAX_REMEMBERED: usize = 8_192;

/// An address's counters, read between two times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub read: Interval,
    pub added: u64,
    pub depth: u64,
}

#[derive(Debug)]
pub struct SampleReconciler {
    count: Count,
    /// When the counter first showed its present value.
    steady_since: Timestamp,
    /// The messages seen that may still be there, so that none is counted twice.
    remembered: HashSet<BrokerMessageKey>,
    /// How many distinct messages the browses have found.
    seen: u64,
    /// When the last browse that found a new message ended.
    last_new_event: Timestamp,
    /// At least this many of the messages sent before this time will never be seen.
    floor: Option<(i128, Timestamp)>,
    /// Every message that was queued at this time has been seen, or has left the queue.
    known_at: Option<Timestamp>,
}

impl SampleReconciler {
    /// `created_after` is a time when the address is known not to have existed yet.
    pub fn new(count: Count, created_after: Option<Timestamp>) -> Self {
        let mut reconciler = Self {
            count,
            steady_since: count.read.through,
            remembered: HashSet::default(),
            seen: 0,
            last_new_event: Timestamp::MIN,
            floor: created_after.map(|time| (0, time)),
            known_at: created_after.filter(|time| *time > Timestamp::MIN),
        };
        reconciler.add_count(count);
        reconciler
    }

    pub fn added(&self) -> u64 {
        self.count.added
    }

    fn unseen(&self) -> i128 {
        i128::from(self.count.added) - i128::from(self.seen)
    }

    pub fn add_count(&mut self, count: Count) {
        if count.added != self.count.added {
            self.steady_since = count.read.through;
        }
        self.count = count;
        if count.depth == 0 && self.last_new_event <= count.read.from {
            self.remembered = HashSet::default();
            self.account_for_everything();
        }
    }

    /// The period, ending at the latest count, in which no message went unseen.
    pub fn complete(&self) -> Option<Interval> {
        // A message first seen after the counter was read could be hiding one that was missed.
        let is_comparable = self.last_new_event <= self.count.read.from;
        let accounted = self.floor.filter(|(floor, _)| is_comparable && self.unseen() <= *floor);
        let from = accounted.map_or(self.steady_since, |(_, since)| since.min(self.steady_since));
        Interval::between(from, self.count.read.from)
    }

    /// A lower bound on the arrival time of a message that a browse has just found, if one is
    /// known.
    pub fn arrived_after(&self, key: BrokerMessageKey) -> Option<Timestamp> {
        self.known_at.filter(|_| !self.remembered.contains(&key))
    }

    /// Records a browse that began after the latest count and ended at `ended_at`.
    pub fn add_result(
        &mut self,
        found: &HashSet<BrokerMessageKey>,
        is_exhaustive: bool,
        ended_at: Timestamp,
    ) {
        let new = found.difference(&self.remembered).count() as u64;
        if new > 0 {
            self.seen += new;
            self.last_new_event = ended_at;
        }
        // Finding fewer than were counted means that some were consumed meanwhile, or are hidden
        // from a browse.
        if is_exhaustive && found.len() as u64 >= self.count.depth {
            self.remembered.clone_from(found);
            self.account_for_everything();
        } else if self.remembered.len() + found.len() <= MAX_REMEMBERED {
            self.remembered.extend(found);
        } else {
            self.remembered.clone_from(found);
            self.floor = None;
            self.known_at = None;
        }
    }

    /// Raises the lower bound. Call this when no unseen message that the latest count included can
    /// still turn up.
    fn account_for_everything(&mut self) {
        self.known_at = Some(self.count.read.from);
        if self.floor.is_none_or(|(floor, _)| self.unseen() > floor) {
            self.floor = Some((self.unseen(), self.count.read.through));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn count(time: i64, added: u64, depth: u64) -> Count {
        Count { read: Interval::instant(Timestamp(time)), added, depth }
    }

    fn period(from: i64, through: i64) -> Option<Interval> {
        Interval::between(Timestamp(from), Timestamp(through))
    }

    #[test]
    fn a_steady_counter_is_proof_even_for_a_deep_queue() {
        let mut reconciler = SampleReconciler::new(count(10, 900, 900), None);
        reconciler.add_count(count(20, 900, 900));
        assert_eq!(reconciler.complete(), period(10, 20));
    }

    #[test]
    fn a_message_that_was_seen_keeps_the_proof_and_one_that_was_not_ends_it() {
        let mut reconciler = SampleReconciler::new(count(10, 5, 0), None);
        reconciler.add_count(count(20, 6, 1));
        reconciler.add_result(&[BrokerMessageKey(1)].into_iter().collect(), true, Timestamp(21));
        reconciler.add_count(count(30, 6, 1));
        assert_eq!(reconciler.complete(), period(10, 30));

        reconciler.add_count(count(40, 7, 0));
        reconciler.add_count(count(50, 7, 0));
        assert_eq!(reconciler.complete(), period(40, 50));
    }

    #[derive(Clone, Debug)]
    enum Step {
        Send,
        Consume,
        Count,
        Browse,
    }

    proptest! {
        #![proptest_config(seeded(2048))]

        #[test]
        fn a_period_called_complete_holds_no_unseen_message(
            steps in prop::collection::vec(
                prop::sample::select(vec![Step::Send, Step::Consume, Step::Count, Step::Browse]),
                0..60,
            ),
            page in 1..4usize,
        ) {
            let mut reconciler = SampleReconciler::new(count(0, 0, 0), Some(Timestamp(0)));
            let mut queue = VecDeque::new();
            let mut sent = Vec::new();
            let mut seen = HashSet::default();
            for (time, step) in (1..).zip(steps) {
                match step {
                    Step::Send => {
                        queue.push_back(BrokerMessageKey(time as u64));
                        sent.push(time);
                    }
                    Step::Consume => drop(queue.pop_front()),
                    Step::Count => {
                        reconciler.add_count(count(time, sent.len() as u64, queue.len() as u64));
                        let Some(complete) = reconciler.complete() else { continue };
                        for time in &sent {
                            let is_claimed = (complete.from.0..=complete.through.0).contains(time);
                            prop_assert!(!is_claimed || seen.contains(&BrokerMessageKey(*time as u64)));
                        }
                    }
                    Step::Browse => {
                        let found: HashSet<_> = queue.iter().take(page).copied().collect();
                        for key in &found {
                            prop_assert!(reconciler.arrived_after(*key) < Some(Timestamp(key.0 as i64)));
                        }
                        reconciler.add_result(&found, queue.len() <= page, Timestamp(time));
                        seen.extend(found);
                    }
                }
            }
        }
    }
}
