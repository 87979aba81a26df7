//! Tracks the agent's own reads of queues, which the firehose records as deliveries too.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::model::{Name, TimeDelta, Timestamp};
use crate::{clock, lock};

/// How long a finished read is remembered: longer than the firehose can lag without a gap.
const MEMORY: TimeDelta = TimeDelta::minutes(1);
/// The margin after a read ends, because a record from another node may follow a later marker.
const CROSSING_TIME: TimeDelta = TimeDelta::millis(500);

#[derive(Debug, Default)]
pub struct OwnReads {
    /// The user that read each queue, and until when.
    reads: Mutex<HashMap<Name, (String, Timestamp)>>,
    has_hidden_records: AtomicBool,
}

/// A guard for a read in progress. Dropping the guard ends the read.
pub struct OwnRead(Arc<OwnReads>, Name);

impl OwnReads {
    /// Records that `user` is reading `queue`, until the returned guard is dropped. An empty `user`
    /// stands for a login whose name only the broker knows, and so may be any user.
    pub fn begin(self: &Arc<Self>, queue: &Name, user: &str) -> OwnRead {
        let mut reads = lock(&self.reads);
        let horizon = clock::now() - MEMORY;
        reads.retain(|_, (_, until)| *until > horizon);
        reads.insert(queue.clone(), (user.to_owned(), Timestamp::MAX));
        OwnRead(self.clone(), queue.clone())
    }

    /// Whether a delivery that was recorded later than `after` may have been to the agent itself.
    pub fn may_explain(&self, queue: &str, user: &str, after: Timestamp) -> bool {
        let is_ours = lock(&self.reads).get(queue).is_some_and(|(reader, until)| {
            (reader.is_empty() || reader == user) && after < *until + CROSSING_TIME
        });
        self.has_hidden_records.fetch_or(is_ours, Ordering::Relaxed);
        is_ours
    }

    /// Whether records were skipped as own reads since the last call. Some of those records may
    /// have been deliveries to an application that logs in as the agent's user.
    pub fn take_skipped_records(&self) -> bool {
        self.has_hidden_records.swap(false, Ordering::Relaxed)
    }
}

impl Drop for OwnRead {
    fn drop(&mut self) {
        if let Some((_, until)) = lock(&self.0.reads).get_mut(&self.1) {
            *until = clock::now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_by_a_login_of_unknown_name_may_explain_a_delivery_to_any_user() {
        let reads = Arc::new(OwnReads::default());
        let _reads = [reads.begin(&"named".into(), "agent"), reads.begin(&"unnamed".into(), "")];
        let is_explained = |queue| reads.may_explain(queue, "shop", clock::now());
        assert_eq!(["named", "unnamed", "other"].map(is_explained), [false, true, false]);
    }
}
