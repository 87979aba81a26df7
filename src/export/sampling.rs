//! Samples the spans of successes and error replies when there are more than the rate allows.
//!
//! Other failures and amendments are always exported. Error replies get the rest of the rate, and
//! successes what those leave. The load is estimated from the counts of this second and the last,
//! whichever is higher.

use super::pace::Rate;
use crate::model::Timestamp;
use crate::model::ids::hash;

/// Each sampled class gets this fraction of the rate even when failures use all of it. The excess then waits
/// in the outbox.
const SMALLEST_PART: f64 = 0.1;
/// The fraction of the rate that new traces get during a backlog. The rest lets the backlog drain.
const PART_BESIDE_BACKLOG: f64 = 0.75;

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    successes: u32,
    errors: u32,
    /// Failures and amendments.
    unsampled: u32,
}

#[derive(Debug, Default)]
pub struct SuccessSampler {
    second: i64,
    in_this_second: Counts,
    in_last_second: Counts,
}

impl SuccessSampler {
    fn counts_at(&mut self, now: Timestamp) -> &mut Counts {
        let second = now.whole_seconds();
        if second != self.second {
            let ended = std::mem::take(&mut self.in_this_second);
            self.in_last_second = if second == self.second + 1 { ended } else { Counts::default() };
            self.second = second;
        }
        &mut self.in_this_second
    }

    pub fn note_unsampled(&mut self, now: Timestamp) {
        self.counts_at(now).unsampled += 1;
    }

    /// Returns the sampling ratio if this trace is kept, and `None` if not. The choice depends on a
    /// hash of the trace id, so at a given ratio all flows of a trace are kept or dropped together.
    pub fn keeps(
        &mut self,
        trace_id: &[u8; 16],
        is_error: bool,
        Rate(rate): Rate,
        has_backlog: bool,
        now: Timestamp,
    ) -> Option<f64> {
        let counts = self.counts_at(now);
        *if is_error { &mut counts.errors } else { &mut counts.successes } += 1;
        let this = self.in_this_second;
        let last = self.in_last_second;
        let usable = if has_backlog { rate * PART_BESIDE_BACKLOG } else { rate };
        let smallest = rate * SMALLEST_PART;
        let room = usable - f64::from(this.unsampled.max(last.unsampled));
        let errors = f64::from(this.errors.max(last.errors));
        let successes = f64::from(this.successes.max(last.successes));
        let share = match is_error {
            true => (room - successes.min(smallest)).max(smallest) / errors,
            false => (room - errors).max(smallest) / successes,
        };
        (share >= 1.0 || (hash(0, trace_id) as f64) < share * u64::MAX as f64)
            .then_some(share.min(1.0))
    }
}
