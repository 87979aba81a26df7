//! A sparse latency histogram. Unlike the usual ones it can take a value out again, which an
//! amended flow needs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::TimeDelta;

/// 64 buckets for each power of two: a value is within 0.8% of its bucket's middle.
const PRECISION_BITS: u32 = 6;
/// How many buckets a merge steps over before it searches.
const NEAR: usize = 8;

/// Buckets in order, with their counts. A count may be negative, so that one histogram can describe
/// a change to another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram(Vec<(u16, i64)>);

impl Histogram {
    pub fn add(&mut self, value: TimeDelta, count: i64) {
        self.add_in_order([(bucket_of(value.0.max(0) as u64), count)]);
    }

    pub fn merge(&mut self, other: &Self) {
        self.add_in_order(other.0.iter().copied());
    }

    /// A chart sums millions of buckets, most of which closely follow the one before, and so need no
    /// binary search.
    fn add_in_order(&mut self, counts: impl IntoIterator<Item = (u16, i64)>) {
        let mut next = 0;
        for (bucket, count) in counts {
            let is_before = |(found, _): &(u16, i64)| *found < bucket;
            next += self.0[next..].iter().take(NEAR).take_while(|it| is_before(it)).count();
            if self.0.get(next).is_none_or(|(found, _)| *found != bucket) {
                next = self.0.partition_point(is_before);
            }
            match self.0.get_mut(next) {
                Some((found, total)) if *found == bucket => *total = total.saturating_add(count),
                _ => self.0.insert(next, (bucket, count)),
            }
            if self.0[next].1 == 0 {
                self.0.remove(next);
            } else {
                next += 1;
            }
        }
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|(_, count)| (*count).max(0) as u64).sum()
    }

    /// The smallest value that at least `share` of the values do not exceed.
    pub fn percentile(&self, share: f64) -> Option<TimeDelta> {
        let mut remaining = (self.count() as f64 * share).ceil().max(1.0) as i64;
        let (bucket, _) = self.0.iter().find(|(_, count)| {
            remaining -= (*count).max(0);
            remaining <= 0
        })?;
        Some(middle_of(*bucket))
    }

    /// The counts between bounds that go 1, 2, 5, 10, from the first in use to the last.
    pub fn bands(&self) -> Vec<(Range<TimeDelta>, u64)> {
        let mut bounds = (0..).flat_map(|power| {
            [100, 200, 500].map(|bound| TimeDelta(bound) * 10i64.saturating_pow(power))
        });
        let mut bands = Vec::new();
        let mut band = (TimeDelta::ZERO..TimeDelta::ZERO, 0);
        for (bucket, count) in self.0.iter().filter(|(_, count)| *count > 0) {
            while band.0.end <= middle_of(*bucket) && band.0.end < TimeDelta::MAX {
                let next = (band.0.end..bounds.next().unwrap_or(TimeDelta::MAX), 0);
                let done = std::mem::replace(&mut band, next);
                if done.1 > 0 || !bands.is_empty() {
                    bands.push(done);
                }
            }
            band.1 += count.unsigned_abs();
        }
        if band.1 > 0 {
            bands.push(band);
        }
        bands
    }

    /// Six bytes for each bucket in use: its number and its count, little-endian.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len() * 6);
        for (bucket, count) in self.0.iter().filter(|(_, count)| *count > 0) {
            bytes.extend(bucket.to_le_bytes());
            bytes.extend(u32::try_from(*count).unwrap_or(u32::MAX).to_le_bytes());
        }
        bytes
    }

    pub fn merge_bytes(&mut self, bytes: &[u8]) {
        self.add_in_order(bytes.as_chunks::<6>().0.iter().map(|&[low, high, a, b, c, d]| {
            (u16::from_le_bytes([low, high]), i64::from(u32::from_le_bytes([a, b, c, d])))
        }));
    }
}

fn bucket_of(value: u64) -> u16 {
    let shift = (u64::BITS - value.leading_zeros()).saturating_sub(PRECISION_BITS + 1);
    ((u64::from(shift) << PRECISION_BITS) + (value >> shift)) as u16
}

fn middle_of(bucket: u16) -> TimeDelta {
    let shift = u32::from(bucket >> PRECISION_BITS).saturating_sub(1);
    let leading = i64::from(bucket) - (i64::from(shift) << PRECISION_BITS);
    let width = 1i64 << shift.min(62);
    TimeDelta(leading) * width + TimeDelta(width / 2)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn percentiles_are_within_a_percent_after_removal_and_storage(
            mut kept in prop::collection::vec(0..4_000_000_000i64, 1..100),
            removed in prop::collection::vec(0..i64::MAX, 0..10),
            share in 0.01..1.0f64,
        ) {
            let mut histogram = Histogram::default();
            for value in kept.iter().chain(&removed) {
                histogram.add(TimeDelta(*value), 1);
            }
            for value in &removed {
                histogram.add(TimeDelta(*value), -1);
            }
            let mut stored = Histogram::default();
            stored.merge_bytes(&histogram.to_bytes());

            kept.sort_unstable();
            let exact = kept[(kept.len() as f64 * share).ceil() as usize - 1];
            let found = stored.percentile(share).unwrap().0;
            prop_assert!((found - exact).abs() <= exact / 100, "{found} for {exact}");
        }

        #[test]
        fn merging_is_adding_one_by_one(parts in prop::collection::vec(prop::collection::vec((0..40i64, -2..3i64), 0..30), 0..5)) {
            let mut merged = Histogram::default();
            let mut sums = [0; 40];
            for part in parts {
                let mut histogram = Histogram::default();
                for (value, count) in part {
                    histogram.add(TimeDelta(value), count);
                    sums[value as usize] += count;
                }
                merged.merge(&histogram);
            }
            prop_assert_eq!(merged.0, (0..).zip(sums).filter(|(_, sum)| *sum != 0).collect::<Vec<_>>());
        }
    }

    #[test]
    fn bands_have_round_bounds_and_no_holes() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.bands(), []);
        for millis in [3, 4, 15] {
            histogram.add(TimeDelta::millis(millis), 1);
        }
        let band = |from, to, count| (TimeDelta::millis(from)..TimeDelta::millis(to), count);
        assert_eq!(histogram.bands(), [band(2, 5, 2), band(5, 10, 0), band(10, 20, 1)]);
        for value in [TimeDelta::ZERO, TimeDelta::MAX] {
            histogram.add(value, 1);
        }
        assert_eq!(histogram.bands().iter().map(|(_, count)| count).sum::<u64>(), 5);
    }

    #[test]
    fn nothing_has_no_percentile() {
        assert_eq!(Histogram::default().percentile(0.5), None);
    }
}
