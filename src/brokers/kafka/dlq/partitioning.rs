//! Chooses a copy's partition, which for a key is where the topic's producers put that key now.
//!
//! Kafka does not record how a producer chose a partition, so that is inferred from where keys lie.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// This many keys are too many to all lie, by chance, where one hash would put them.
const CONVINCING_KEYS: usize = 8;

/// The hashes by which the common clients place a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partitioner {
    /// The Java client, KafkaJS, kafka-python and franz-go.
    Murmur2,
    /// librdkafka, and so Confluent's Python, Go and .NET clients.
    Crc32,
    /// Sarama.
    Fnv1a,
}

const PARTITIONERS: [Partitioner; 3] =
    [Partitioner::Murmur2, Partitioner::Crc32, Partitioner::Fnv1a];

/// A key's hash under each [`Partitioner`]. Together they also stand for the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyHashes([u32; 3]);

impl KeyHashes {
    pub fn of(key: &[u8]) -> Self {
        let mut crc = flate2::Crc::new();
        crc.update(key);
        Self([murmur2(key) & 0x7fff_ffff, crc.sum(), fnv1a(key).cast_signed().unsigned_abs()])
    }

    fn partition(self, partitioner: Partitioner, count: i32) -> i32 {
        (self.0[partitioner as usize] % count.max(1).cast_unsigned()).cast_signed()
    }
}

/// MurmurHash2, with the seed that Kafka's Java client uses.
fn murmur2(key: &[u8]) -> u32 {
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    let (words, rest) = key.as_chunks::<4>();
    for word in words {
        let word = u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER);
        hash = hash.wrapping_mul(MULTIPLIER) ^ (word ^ (word >> 24)).wrapping_mul(MULTIPLIER);
    }
    if !rest.is_empty() {
        let word = rest.iter().rev().fold(0, |word, byte| word << 8 | u32::from(*byte));
        hash = (hash ^ word).wrapping_mul(MULTIPLIER);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MULTIPLIER);
    hash ^ (hash >> 15)
}

fn fnv1a(key: &[u8]) -> u32 {
    key.iter().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
}

/// A key, and a partition in which a record of that key was seen.
pub type Placed = (KeyHashes, i32);

/// The partitioner that puts each of these keys where it lies, on a topic of `count` partitions.
pub fn explaining(placed: &BTreeSet<Placed>, count: i32) -> Option<Partitioner> {
    PARTITIONERS.into_iter().find(|partitioner| {
        placed.iter().all(|(key, partition)| key.partition(*partitioner, count) == *partition)
    })
}

/// Infers how a topic's producers place keys, if they do so by a known hash. `latest` is sampled
/// from the ends of the partitions, and `originals` is where the dead letters were before they
/// failed.
pub fn infer(
    latest: &BTreeSet<Placed>,
    originals: &BTreeSet<Placed>,
    count: i32,
) -> Option<Partitioner> {
    let all: BTreeSet<Placed> = latest.union(originals).copied().collect();
    let by_latest = || explaining(latest, count).filter(|_| latest.len() >= CONVINCING_KEYS);
    let before_growth = |partitioner: &Partitioner| {
        let misplaced: Vec<_> = all
            .iter()
            .filter(|(key, partition)| key.partition(*partitioner, count) != *partition)
            .collect();
        (1..count).any(|earlier| {
            misplaced
                .iter()
                .all(|(key, partition)| key.partition(*partitioner, earlier) == *partition)
        })
    };
    explaining(&all, count)
        .or_else(by_latest)
        .or_else(|| PARTITIONERS.into_iter().find(before_growth))
}

/// The partition for a copy of a record that had `key`, and was in partition `original` of the same
/// topic. Returns `None` if any partition will do.
pub fn choose(
    key: Option<KeyHashes>,
    original: Option<i32>,
    partitioner: Option<Partitioner>,
    count: i32,
) -> Option<i32> {
    match (key, original, partitioner) {
        (Some(key), None, _) => {
            Some(key.partition(partitioner.unwrap_or(Partitioner::Murmur2), count))
        }
        (Some(key), Some(original), Some(partitioner)) => {
            let was_hashed =
                (1..=count).any(|earlier| key.partition(partitioner, earlier) == original);
            Some(if was_hashed { key.partition(partitioner, count) } else { original })
        }
        _ => original,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: i32) -> KeyHashes {
        KeyHashes::of(format!("key-{number}").as_bytes())
    }

    fn hashed(keys: std::ops::Range<i32>, by: Partitioner, count: i32) -> BTreeSet<Placed> {
        keys.map(|number| (key(number), key(number).partition(by, count))).collect()
    }

    fn copies(
        latest: &BTreeSet<Placed>,
        originals: &BTreeSet<Placed>,
        count: i32,
    ) -> BTreeSet<Placed> {
        let partitioner = infer(latest, originals, count);
        let copy = |&(key, original): &Placed| {
            (key, choose(Some(key), Some(original), partitioner, count).unwrap())
        };
        originals.iter().map(copy).collect()
    }

    #[test]
    fn the_hashes_are_those_of_the_clients() {
        let murmur = ["21", "foobar", "abc"].map(|key| murmur2(key.as_bytes()).cast_signed());
        assert_eq!(murmur, [-973_932_308, -790_332_482, 479_470_107]);
        assert_eq!(KeyHashes::of(b"123456789").0[1], 0xcbf4_3926);
        assert_eq!(fnv1a(b"foobar"), 0xbf9c_f968);
    }

    #[test]
    fn a_key_follows_its_producers_hash_after_partitions_were_added() {
        for partitioner in PARTITIONERS {
            let originals = hashed(0..12, partitioner, 2);
            let after_one_growth = [hashed(20..40, partitioner, 2), hashed(20..40, partitioner, 3)];
            for latest in after_one_growth.iter().chain([&BTreeSet::new()]) {
                assert_eq!(copies(latest, &originals, 3), hashed(0..12, partitioner, 3));
            }
            let of_two_sizes = &originals | &hashed(12..20, partitioner, 3);
            let latest = hashed(20..40, partitioner, 5);
            assert_eq!(copies(&latest, &of_two_sizes, 5), hashed(0..20, partitioner, 5));
        }
    }

    #[test]
    fn a_record_stays_in_its_partition_if_no_hash_put_it_there_or_none_was_added() {
        let in_turn = |keys: std::ops::Range<i32>| keys.map(|n| (key(n), n % 3)).collect();
        for original in in_turn(0..12) as BTreeSet<Placed> {
            let alone = BTreeSet::from([original]);
            assert_eq!(copies(&in_turn(0..30), &alone, 3), alone);
        }
        for partitioner in PARTITIONERS {
            for original in hashed(0..12, partitioner, 6) {
                let alone = BTreeSet::from([original]);
                assert_eq!(copies(&BTreeSet::new(), &alone, 6), alone);
            }
        }
        assert_eq!(choose(None, Some(2), Some(Partitioner::Crc32), 3), Some(2));
    }
}
