//! Tells a redelivery loop from retries that succeed, by a queue's counters.

use super::backlog::STEP;
use crate::model::Timestamp;

/// A consumer that restarts is sent its messages again, but only once.
const FEWEST_STEPS: u32 = 3;
const FEWEST_IN_A_STEP: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub at: Timestamp,
    pub redelivered: u64,
    pub acknowledged: u64,
}

#[derive(Debug)]
pub struct Redeliveries {
    /// The step after which each had too many redeliveries, and how many such steps there are.
    start: Totals,
    steps: u32,
    last: Totals,
}

impl Totals {
    fn since(self, earlier: Self) -> Self {
        Self {
            at: earlier.at,
            redelivered: self.redelivered.saturating_sub(earlier.redelivered),
            acknowledged: self.acknowledged.saturating_sub(earlier.acknowledged),
        }
    }
}

impl Redeliveries {
    pub fn new(first: Totals) -> Self {
        Self { start: first, steps: 0, last: first }
    }

    pub fn add(&mut self, totals: Totals) {
        if totals.at - self.last.at < STEP {
            return;
        }
        // If every message succeeded at its second try, the two would be equal.
        let Totals { redelivered, acknowledged, .. } = totals.since(self.last);
        if redelivered >= FEWEST_IN_A_STEP && redelivered - redelivered / 5 > acknowledged {
            self.steps += 1;
        } else {
            (self.start, self.steps) = (totals, 0);
        }
        self.last = totals;
    }

    /// When a loop began, and the counts since then.
    pub fn in_loop(&self) -> Option<Totals> {
        (self.steps >= FEWEST_STEPS).then(|| self.last.since(self.start))
    }
}
