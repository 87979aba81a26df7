//! Holds a changing value back until it has been stable for a while.

use crate::model::{TimeDelta, Timestamp};

const SETTLING_TIME: TimeDelta = TimeDelta::millis(1_500);
/// A member that keeps coming and going must not freeze the view for ever.
const LONGEST_WAIT: TimeDelta = TimeDelta::seconds(8);

#[derive(Debug, Default)]
pub struct Debounce<T> {
    pub settled: Option<T>,
    /// The latest value that differs from `settled`, since when it has been stable, and since when
    /// any value has differed.
    pending: Option<(T, Timestamp, Timestamp)>,
}

impl<T: PartialEq> Debounce<T> {
    /// Returns whether `value` has just become the settled one.
    pub fn observe(&mut self, value: T, now: Timestamp) -> bool {
        let pending = self.pending.take();
        if self.settled.as_ref() == Some(&value) {
            return false;
        }
        let (stood_since, differs_since) = match pending {
            Some((old, stood, differs)) => (if old == value { stood } else { now }, differs),
            None => (now, now),
        };
        let is_due = now - stood_since >= SETTLING_TIME || now - differs_since >= LONGEST_WAIT;
        if is_due {
            self.settled = Some(value);
        } else {
            self.pending = Some((value, stood_since, differs_since));
        }
        is_due
    }

    pub fn is_settled(&self) -> bool {
        self.settled.is_some() && self.pending.is_none()
    }

    /// Restarts the wait, after a time that passed unobserved and so must not count as stable.
    pub fn restart(&mut self) {
        self.pending = None;
    }
}
