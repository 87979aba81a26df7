//! Holds the publishes that were seen on the wire against the broker's counters.
//!
//! An address can get messages that pass no port: from a divert, a shovel or the broker's console.
//! If the broker counts more messages than were seen, that address has a gap. Counters that agree
//! prove nothing, since a message is counted some time after it is seen.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::model::stats::queue_snapshot::MAX_QUEUES;
use crate::model::{Gap, GapCause, Interval, Name, QueueSnapshot, TimeDelta, Timestamp};

/// A message that has been seen, and is not counted within this time, never will be.
const LONGEST_DELAY: TimeDelta = TimeDelta::seconds(30);
/// Messages that were sent before the capture may be counted this long after its start.
const START_DELAY: TimeDelta = TimeDelta::seconds(2);

/// Publishes by address.
pub type Counts = HashMap<Name, u64>;

#[derive(Debug, Default)]
struct Balance {
    /// The address's epoch and counter at the last snapshot.
    counted: Option<(u64, u64)>,
    /// The messages that were seen and are not counted yet, oldest first.
    uncounted: VecDeque<(Timestamp, u64)>,
    /// Counters that lag have never counted just the time that was captured. They may be ahead by
    /// as many messages as pass while they lag, of which the start gives an estimate.
    tolerance: u64,
    gap: Option<Interval>,
}

#[derive(Debug, Default)]
pub struct CounterCheck {
    seen: Counts,
    balances: HashMap<Name, Balance>,
    /// When the first snapshot was asked for, and the last.
    snapshots: Option<Interval>,
}

impl CounterCheck {
    pub fn add_seen(&mut self, counts: Counts) {
        for (address, count) in counts {
            if self.seen.len() < 2 * MAX_QUEUES || self.seen.contains_key(&address) {
                *self.seen.entry(address).or_default() += count;
            }
        }
    }

    /// Call this once every publish up to the snapshot's answer has been added. Returns the gaps.
    pub fn add_snapshot(&mut self, snapshot: &QueueSnapshot) -> Vec<Gap> {
        let now = snapshot.answered_at;
        let earlier = self.snapshots.unwrap_or(Interval::instant(snapshot.asked_at));
        self.snapshots = Some(Interval::new(earlier.from, snapshot.asked_at));
        let is_starting = earlier.through - earlier.from < START_DELAY + snapshot.lag;
        for (address, count) in self.seen.drain() {
            let balance = self.balances.entry(address).or_default();
            balance.uncounted.push_back((now, count));
            if is_starting && snapshot.lag > TimeDelta::ZERO {
                balance.tolerance += count;
            }
        }

        let mut gaps = Vec::new();
        for (address, stats) in &snapshot.addresses {
            let balance = self.balances.entry(address.clone()).or_default();
            let (epoch, added) = (stats.epoch(), stats.messages(|counters| counters.added));
            let before = balance.counted.replace((epoch, added)).filter(|it| it.0 == epoch);
            let Some((_, before)) = before else { continue };
            let unseen = balance.take(added.saturating_sub(before), is_starting);
            if unseen > 0 {
                let from = earlier.through - snapshot.lag;
                let ongoing = balance.gap.filter(|gap| gap.through >= from);
                let period =
                    *balance.gap.insert(Interval::new(ongoing.map_or(from, |it| it.from), now));
                let gap = Gap::everywhere(GapCause::CaptureIncomplete, period);
                gaps.push(Gap { address: Some(address.clone()), ..gap });
            }
        }
        self.balances.retain(|address, balance| {
            while balance.uncounted.pop_front_if(|(at, _)| now - *at > LONGEST_DELAY).is_some() {}
            // A temporary queue may be missing from one snapshot and be in the next.
            snapshot.addresses.contains_key(address)
                || balance.uncounted.back().is_some_and(|(at, _)| *at >= earlier.through)
        });
        gaps
    }
}

impl Balance {
    /// Sets `counted` messages against those that were seen, and returns how many are left.
    fn take(&mut self, mut counted: u64, is_starting: bool) -> u64 {
        // At the start there is no telling which of the counted messages were seen.
        if is_starting {
            return 0;
        }
        while counted > 0
            && let Some((_, seen)) = self.uncounted.front_mut()
        {
            let both = counted.min(*seen);
            *seen -= both;
            counted -= both;
            self.uncounted.pop_front_if(|(_, seen)| *seen == 0);
        }
        let tolerated = counted.min(self.tolerance);
        self.tolerance -= tolerated;
        counted - tolerated
    }
}
