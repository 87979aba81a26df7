//! When a person reads a queue through us, the firehose records that as deliveries too.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::model::{Name, TimeDelta, Timestamp};
use crate::{clock, lock};

/// Longer than the firehose can be behind without a gap.
const MEMORY: TimeDelta = TimeDelta::minutes(1);
/// A record from another node may follow a later marker.
const CROSSING_TIME: TimeDelta = TimeDelta::millis(500);

#[derive(Debug, Default)]
pub struct OwnReads {
    /// The user that read each queue, and until when.
    reads: Mutex<HashMap<Name, (String, Timestamp)>>,
    has_hidden_records: AtomicBool,
}

pub struct OwnRead(Arc<OwnReads>, Name);

impl OwnReads {
    /// It lasts until the result is dropped.
    pub fn begin(self: &Arc<Self>, queue: &Name, user: &str) -> OwnRead {
        let mut reads = lock(&self.reads);
        let horizon = clock::now() - MEMORY;
        reads.retain(|_, (_, until)| *until > horizon);
        reads.insert(queue.clone(), (user.to_owned(), Timestamp::MAX));
        OwnRead(self.clone(), queue.clone())
    }

    /// Whether a delivery that was recorded after that time may have been to us.
    pub fn may_explain(&self, queue: &str, user: &str, after: Timestamp) -> bool {
        let is_ours = lock(&self.reads)
            .get(queue)
            .is_some_and(|(reader, until)| reader == user && after < *until + CROSSING_TIME);
        self.has_hidden_records.fetch_or(is_ours, Ordering::Relaxed);
        is_ours
    }

    /// Whether records were passed over since the last call. An application with our user may have caused some.
    pub fn take_blindness(&self) -> bool {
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
