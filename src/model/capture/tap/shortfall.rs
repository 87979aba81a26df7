//! Compares one address's tap copies with its counter, reading after reading.
//!
//! The *shortfall* is the messages counted less the messages copied. It stays the same while the
//! tap misses nothing. Copies and counter are never read at one instant, so a reading gives only a
//! lower and an upper bound on the shortfall. Three rules follow:
//!
//! - A lower bound above an earlier upper bound (the ceiling) shows a miss.
//! - An upper bound at or below an earlier lower bound (the floor) proves that nothing was missed
//!   in between.
//! - On a busy address the bounds never meet. A period then counts as complete *by agreement*, once
//!   later readings have not contradicted it. That is weaker than a proof, so
//!   [`ShortfallBounds::distrust`] suspends it after a miss.

use std::collections::VecDeque;

use crate::model::{Interval, TimeDelta, Timestamp};

/// On a busy address the bounds never meet. A period then counts as complete once this many later
/// readings have not contradicted it.
const AGREEING_READINGS: usize = 2;
/// After a miss, agreeing readings are not accepted as completeness for this long.
const DISTRUST: TimeDelta = TimeDelta::minutes(10);
/// How far back the gap of a miss at an unknown time can reach. Older verdicts are settled.
const LONGEST_DOUBT: TimeDelta = TimeDelta::minutes(1);

#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub at_least: i64,
    pub at_most: i64,
    /// When the counters were read.
    pub read: Interval,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Nothing was missed in these periods.
    Complete(Vec<Interval>),
    Missed {
        count: u64,
        period: Interval,
    },
}

#[derive(Debug)]
pub struct ShortfallBounds {
    /// The start of the current run of readings that show no miss.
    since: Timestamp,
    /// The lowest upper bound on the shortfall since `since`, taken over two readings in a row.
    ceiling: i64,
    last_at_most: i64,
    /// A lower bound on the shortfall, and the time at which it held.
    floor: (i64, Timestamp),
    /// The last time up to which a miss is ruled out.
    proven_through: Timestamp,
    /// The times of the readings that still await `AGREEING_READINGS` later ones.
    unconfirmed: VecDeque<Timestamp>,
    distrusted_until: Timestamp,
}

impl ShortfallBounds {
    pub fn new(first: Shortfall) -> Self {
        let since = first.read.through;
        Self {
            since,
            ceiling: first.at_most,
            last_at_most: first.at_most,
            floor: (first.at_least, since),
            proven_through: first.read.from,
            unconfirmed: VecDeque::new(),
            distrusted_until: Timestamp::MIN,
        }
    }

    pub fn restart(&mut self, first: Shortfall) {
        *self = Self { distrusted_until: self.distrusted_until, ..Self::new(first) };
    }

    /// Stops accepting agreement for a while, as the address has traffic that the tap cannot see.
    pub fn distrust(&mut self, now: Timestamp) {
        self.distrusted_until = now + DISTRUST;
    }

    pub fn is_proven_through(&self, time: Timestamp) -> bool {
        self.proven_through >= time
    }

    pub fn add(&mut self, reading: Shortfall) -> Outcome {
        let Shortfall { at_least, at_most, read } = reading;
        if at_least > self.ceiling {
            let count = at_least.abs_diff(self.ceiling);
            let from = self.proven_through.max(read.from - LONGEST_DOUBT);
            self.restart(reading);
            return Outcome::Missed { count, period: Interval::new(from, read.through) };
        }
        // A copy is made just before its original is counted, so one low reading proves nothing.
        let last_at_most = std::mem::replace(&mut self.last_at_most, at_most);
        self.ceiling = self.ceiling.min(at_most.max(last_at_most));

        let mut complete = Vec::new();
        if at_most <= self.floor.0 {
            complete.extend(Interval::between(self.floor.1, read.from));
            self.floor.0 = at_most;
            self.proven_through = read.from;
        } else if at_least > self.floor.0 {
            self.floor = (at_least, read.through);
        }
        self.unconfirmed.push_back(read.from);
        if self.unconfirmed.len() > AGREEING_READINGS
            && let Some(through) = self.unconfirmed.pop_front()
            && read.from > self.distrusted_until
            && complete.first().is_none_or(|proven| proven.from > self.since)
        {
            complete.extend(Interval::between(self.since, through));
        }
        Outcome::Complete(complete)
    }
}
