//! Where partitions began and ended at one probe.

use crate::brokers::kafka::native::{Offsets, TopicPartition};
use crate::model::Timestamp;

#[derive(Default)]
pub struct Probe {
    /// A time just before the partitions were listed.
    pub asked_at: Timestamp,
    pub(super) high: Offsets,
    pub(super) stable: Offsets,
    pub(super) low: Offsets,
    pub(super) first: Offsets,
}

pub(super) fn offset(offsets: &Offsets, place: &TopicPartition) -> Option<i64> {
    offsets.get(place)?.ok().filter(|offset| *offset >= 0)
}

impl Probe {
    /// Returns the last stable offset and the high watermark.
    pub fn ends(&self, place: &TopicPartition) -> Option<(i64, i64)> {
        let high = offset(&self.high, place)?;
        let stable = self.stable.get(place).map_or(Some(high), |stable| stable.ok())?;
        Some((stable.min(high), high))
    }

    /// Returns the low watermark and, if the reader `is_new`, the first offset from its start time
    /// on, if there is one.
    pub fn starts(&self, place: &TopicPartition, is_new: bool) -> Option<(i64, Option<i64>)> {
        let first = if is_new { self.first.get(place)?.ok()? } else { -1 };
        Some((offset(&self.low, place)?, Some(first).filter(|first| *first >= 0)))
    }
}
