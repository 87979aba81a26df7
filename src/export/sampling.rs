//! Thins out the spans of successes when there are more than the trace store should get.

use crate::model::Micros;
use crate::model::ids::hash;

#[derive(Debug, Default)]
pub struct SuccessSampler {
    /// 0 is no limit.
    per_second: u32,
    second: i64,
    in_this_second: u32,
    in_last_second: u32,
}

impl SuccessSampler {
    pub fn new(per_second: u32) -> Self {
        Self { per_second, ..Self::default() }
    }

    /// The share that is being kept, if this trace is in it. At one share, every flow of a trace
    /// fares the same.
    pub fn keeps(&mut self, trace_id: &[u8; 16], now: Micros) -> Option<f64> {
        let second = now.whole_seconds();
        if second != self.second {
            self.in_last_second = if second == self.second + 1 { self.in_this_second } else { 0 };
            (self.second, self.in_this_second) = (second, 0);
        }
        self.in_this_second = self.in_this_second.saturating_add(1);
        let rate = self.in_this_second.max(self.in_last_second);
        if self.per_second == 0 || rate <= self.per_second {
            return Some(1.0);
        }
        let share = f64::from(self.per_second) / f64::from(rate);
        ((hash(0, trace_id) as f64) < share * u64::MAX as f64).then_some(share)
    }
}
