//! The settings of a topic that could refuse a copy, or drop it before it is read.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use super::candidate::Candidate;
use crate::model::{Name, TimeDelta};

/// With no consumer, a copy that is kept for less than this is not sent.
const SHORTEST_RETENTION: TimeDelta = TimeDelta::minutes(1);
/// With no consumer, the preview names a retention that is shorter than this.
const SHORT_RETENTION: TimeDelta = TimeDelta::minutes(24 * 60);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicLimits {
    pub is_compacted: bool,
    pub min_in_sync: usize,
    retention: Option<TimeDelta>,
    /// The size limit of each partition.
    retention_bytes: Option<u64>,
    max_message_bytes: Option<u64>,
}

impl TopicLimits {
    pub fn of(config: &BTreeMap<Name, Name>) -> Self {
        // A value of -1 means no limit, and fails to parse.
        let number = |name: &str| config.get(name)?.parse::<u64>().ok();
        let has_policy = |wanted: &str| {
            let policies = config.get("cleanup.policy");
            policies.is_some_and(|all| all.split(',').any(|policy| policy.trim() == wanted))
        };
        let retention = |name: &str| number(name).filter(|_| has_policy("delete"));
        Self {
            is_compacted: has_policy("compact"),
            min_in_sync: number("min.insync.replicas").unwrap_or(1) as usize,
            retention: retention("retention.ms").map(|ms| TimeDelta::millis(ms.cast_signed())),
            retention_bytes: retention("retention.bytes"),
            max_message_bytes: number("max.message.bytes"),
        }
    }

    /// Why no copy may be sent to a topic that has no consumer, if that is so.
    pub fn expires_unread(&self, topic: &str) -> Option<Name> {
        let retention = self.retention.filter(|it| *it < SHORTEST_RETENTION)?.to_words();
        Some(format!("{topic} keeps records for only {retention} and has no consumer, so the copy would be deleted unread; start a consumer, or raise retention.ms").into())
    }

    /// The ids of the copies that would fill a partition past half of its size limit, with the
    /// reason. The other half is left to the records that are there, and to those that arrive
    /// meanwhile.
    pub fn overflowing<'a>(
        &self,
        topic: &str,
        copies: impl Iterator<Item = (&'a Candidate, Option<i32>)>,
    ) -> Vec<(i64, Name)> {
        let Some(limit) = self.retention_bytes else { return Vec::new() };
        let reason: Name = format!(
            "{topic} keeps only {} of each partition, so more copies could push out records that are unread; run the job again once these are consumed, or raise retention.bytes",
            ByteSize(limit)
        )
        .into();
        let mut filled = BTreeMap::<Option<i32>, u64>::new();
        let mut overflowing = Vec::new();
        for (candidate, partition) in copies {
            let bytes = filled.entry(partition).or_default();
            *bytes += candidate.size;
            if *bytes > candidate.size.max(limit / 2) {
                overflowing.push((candidate.id, reason.clone()));
            }
        }
        overflowing
    }

    pub fn warnings(&self, topic: &str, largest: u64, has_consumers: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Some(limit) = self.max_message_bytes.filter(|limit| largest > *limit) {
            warnings.push(format!(
                "{topic} takes records of up to {}; a larger one is skipped unless it fits when compressed",
                ByteSize(limit)
            ));
        }
        let is_short = |it: &TimeDelta| (SHORTEST_RETENTION..SHORT_RETENTION).contains(it);
        if let Some(retention) = self.retention.filter(|it| is_short(it) && !has_consumers) {
            warnings.push(format!(
                "{topic} deletes records after {}, read or not",
                retention.to_words()
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(config: &[(&str, &str)]) -> TopicLimits {
        TopicLimits::of(&config.iter().map(|&(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn retention_counts_only_where_the_policy_deletes() {
        for (policy, millis, is_compacted, expires) in [
            ("delete", "5000", false, true),
            ("compact, delete", "5000", true, true),
            ("compact", "5000", true, false),
            ("delete", "-1", false, false),
            ("delete", "9223372036854775807", false, false),
        ] {
            let limits = limits(&[("cleanup.policy", policy), ("retention.ms", millis)]);
            let found = (limits.is_compacted, limits.expires_unread("t").is_some());
            assert_eq!(found, (is_compacted, expires), "{policy} {millis}");
        }
    }

    #[test]
    fn each_partition_is_filled_to_half_of_its_size_limit() {
        let limits = limits(&[("cleanup.policy", "delete"), ("retention.bytes", "1000")]);
        let candidates = [0, 1, 2, 3, 4].map(|id| {
            let mut candidate = Candidate::default();
            (candidate.id, candidate.size) = (id, 200);
            candidate
        });
        let copies = candidates.iter().zip([0, 0, 1, 0, 1].map(Some));
        let ids: Vec<i64> = limits.overflowing("t", copies).into_iter().map(|it| it.0).collect();
        assert_eq!(ids, [3]);
    }
}
