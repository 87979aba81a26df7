//! Decides whether a copy would overwrite a newer value of its key on a compacted topic.
//!
//! A copy is appended, so compaction keeps the copy and drops every earlier record of its key. A
//! copy is therefore safe only if the key's latest record is the original or has the same value,
//! and the key has not been deleted since. This module does no I/O: [`super::key_reader`] fills the
//! [`KeyIndex`].

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::candidate::Candidate;
use super::partitioning::KeyHashes;

/// Why a copy must not be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// The key's latest record is neither the original nor has the same value.
    NewerValue,
    /// Compaction has removed the original, and then the tombstone that replaced it.
    Deleted,
    /// The job has a later dead letter of the same key.
    NewerDeadLetter,
}

#[derive(Clone, Copy, Debug)]
struct Latest {
    partition: i32,
    offset: i64,
    identity: u64,
}

/// The latest committed records of some keys, in the part of a topic that has been read.
#[derive(Debug, Default)]
pub struct KeyIndex {
    /// For each key, its latest record in each partition that has one.
    latest: HashMap<KeyHashes, Vec<Latest>>,
    /// The partitions and offsets that dead letters name, and whether a record was found there.
    originals: HashMap<(i32, i64), bool>,
    /// The offsets that have been read, for each partition.
    read: BTreeMap<i32, Range<i64>>,
}

impl KeyIndex {
    /// Follows these records' keys from now on. For a new key, the topic must be read again.
    pub fn follow(&mut self, candidates: &[&Candidate]) {
        let is_followed = |candidate: &&Candidate| {
            candidate.key.is_none_or(|key| self.latest.contains_key(&key))
                && original(candidate).is_none_or(|place| self.originals.contains_key(&place))
        };
        if candidates.iter().all(is_followed) {
            return;
        }
        *self = Self::default();
        for candidate in candidates {
            if let Some(key) = candidate.key {
                self.latest.insert(key, Vec::new());
            }
            if let Some(place) = original(candidate) {
                self.originals.insert(place, false);
            }
        }
    }

    /// The offset at which to resume reading a partition, so that the index covers it from `start`
    /// on.
    pub fn resume_at(&self, partition: i32, start: i64) -> i64 {
        match self.read.get(&partition) {
            Some(read) if read.start <= start => read.end,
            _ => start,
        }
    }

    pub fn mark_read(&mut self, partition: i32, offsets: Range<i64>) {
        let read = self.read.entry(partition).or_insert(offsets.clone());
        *read = read.start.min(offsets.start)..offsets.end;
    }

    /// Adds a record that was read. `identity` is called only if the key is followed.
    pub fn add(&mut self, place: (i32, i64), key: KeyHashes, identity: impl FnOnce() -> u64) {
        let (partition, offset) = place;
        if let Some(was_found) = self.originals.get_mut(&place) {
            *was_found = true;
        }
        if let Some(latest) = self.latest.get_mut(&key) {
            latest.retain(|it| it.partition != partition);
            latest.push(Latest { partition, offset, identity: identity() });
        }
    }

    pub fn has_key_of(&self, candidate: &Candidate) -> bool {
        !self.latest_of(candidate).is_empty()
    }

    fn latest_of(&self, candidate: &Candidate) -> &[Latest] {
        candidate.key.and_then(|key| self.latest.get(&key)).map_or(&[], Vec::as_slice)
    }

    /// Why the copy of `candidate` must not be written, if there is a reason. `held` has the
    /// offsets that each partition holds.
    pub fn conflict(&self, candidate: &Candidate, held: &[Range<i64>]) -> Option<Conflict> {
        let latest = self.latest_of(candidate);
        let original = original(candidate);
        let is_newer = |latest: &Latest| {
            latest.identity != candidate.identity
                && Some((latest.partition, latest.offset)) != original
        };
        if latest.iter().any(is_newer) {
            return Some(Conflict::NewerValue);
        }
        let was_compacted = original.is_some_and(|place @ (partition, offset)| {
            held.get(partition as usize).is_some_and(|held| held.contains(&offset))
                && self.originals.get(&place) == Some(&false)
        });
        (was_compacted && latest.is_empty() && !candidate.is_tombstone).then_some(Conflict::Deleted)
    }
}

fn original(candidate: &Candidate) -> Option<(i32, i64)> {
    candidate.partition.zip(candidate.offset)
}

/// The ids of the records whose key has another value in a later one of `candidates`.
pub fn superseded(candidates: &[&Candidate]) -> HashSet<i64> {
    let is_later = |one: &Candidate, other: &Candidate| match (original(one), original(other)) {
        (Some(one), Some(other)) if one.0 == other.0 && one.1 != other.1 => one.1 > other.1,
        _ => (one.sent_at, one.id) > (other.sent_at, other.id),
    };
    let mut last = HashMap::<KeyHashes, &Candidate>::default();
    for candidate in candidates {
        let Some(key) = candidate.key else { continue };
        let so_far = last.entry(key).or_insert(candidate);
        if is_later(candidate, so_far) {
            *so_far = candidate;
        }
    }
    let is_superseded = |candidate: &Candidate| {
        candidate.key.is_some_and(|key| last[&key].identity != candidate.identity)
    };
    candidates.iter().filter(|it| is_superseded(it)).map(|it| it.id).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A dead letter of the key `k` and the value `identity`, that was at `offset` of partition 0.
    fn dead_letter(id: i64, identity: u64, offset: Option<i64>) -> Candidate {
        let mut candidate = Candidate::default();
        candidate.id = id;
        candidate.identity = identity;
        candidate.key = Some(KeyHashes::of(b"k"));
        candidate.partition = offset.map(|_| 0);
        candidate.offset = offset;
        candidate
    }

    fn conflict(candidate: &Candidate, log: &[((i32, i64), &str, u64)]) -> Option<Conflict> {
        let mut index = KeyIndex::default();
        index.follow(&[candidate]);
        for (place, key, identity) in log {
            index.add(*place, KeyHashes::of(key.as_bytes()), || *identity);
        }
        index.conflict(candidate, &[2..10, 0..10])
    }

    #[test]
    fn a_copy_may_follow_only_its_original_or_its_own_value() {
        let dead = dead_letter(0, 1, Some(5));
        let newer = Some(Conflict::NewerValue);
        // A framework may have serialised the value anew for the dead letter.
        assert_eq!(conflict(&dead, &[((0, 4), "k", 7), ((0, 5), "k", 9), ((0, 6), "j", 2)]), None);
        assert_eq!(conflict(&dead, &[((0, 5), "k", 1), ((0, 6), "k", 2)]), newer);
        assert_eq!(conflict(&dead, &[((0, 5), "k", 1), ((1, 0), "k", 2)]), newer);
        assert_eq!(conflict(&dead, &[((0, 6), "k", 2), ((0, 7), "k", 1)]), None);
        let of_no_origin = dead_letter(0, 1, None);
        assert_eq!(conflict(&of_no_origin, &[((0, 3), "k", 2)]), newer);
        assert_eq!(conflict(&of_no_origin, &[((0, 3), "k", 1)]), None);
    }

    #[test]
    fn a_key_whose_tombstone_is_gone_too_is_not_brought_back() {
        let log = [((0, 6), "j", 2)];
        assert_eq!(conflict(&dead_letter(0, 1, Some(5)), &log), Some(Conflict::Deleted));
        for not_compacted in [1, 6, 10] {
            assert_eq!(conflict(&dead_letter(0, 1, Some(not_compacted)), &log), None);
        }
    }

    #[test]
    fn of_one_keys_dead_letters_the_last_to_be_sent_counts_not_the_last_to_die() {
        let dead = [(0, 3, 9), (1, 1, 7), (2, 3, 9), (3, 2, 8)]
            .map(|(id, identity, offset)| dead_letter(id, identity, Some(offset)));
        assert_eq!(superseded(&dead.each_ref()), HashSet::from_iter([1, 3]));
    }

    #[test]
    fn only_what_is_new_is_read_while_the_keys_stay_the_same() {
        let (first, second) = (dead_letter(0, 1, Some(5)), dead_letter(1, 2, Some(6)));
        let mut index = KeyIndex::default();
        index.follow(&[&first]);
        index.mark_read(0, 5..9);
        index.follow(&[&first]);
        assert_eq!([5, 7, 0].map(|start| index.resume_at(0, start)), [9, 9, 0]);
        index.follow(&[&second]);
        assert_eq!(index.resume_at(0, 6), 6);
    }
}
