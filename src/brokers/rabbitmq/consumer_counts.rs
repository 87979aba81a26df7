//! Counts each queue's consumers. Events say which consumers came and went, and the statistics,
//! which are seconds old, say how many there were before.
//!
//! A consumer that ends with its channel may raise no event of its own, so closed channels and
//! connections count too. One consumer's leaving can thus be reported three times, and must be
//! counted once. When in doubt a count errs on the high side, which can only keep a verdict from
//! saying that the queue had no consumer.

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use crate::model::{Name, TimeDelta, Timestamp};

/// How old the statistics may be: a little over twice the broker's default interval.
pub const LAG: TimeDelta = TimeDelta::seconds(12);
/// This long after a queue's last event only the statistics count, which also makes up for events
/// that a crashed node never sent.
const MEMORY: TimeDelta = TimeDelta::minutes(1);
const MAX_QUEUES: usize = 50_000;
const MAX_CHANNELS: usize = 50_000;
/// The most consumers tracked for one queue, or for one channel.
const MAX_CONSUMERS: usize = 2_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerRef {
    pub queue: Name,
    pub tag: Name,
    pub user: Option<Name>,
}

/// A consumer that came or went, and how many consumers its queue has now.
pub type Move = (ConsumerRef, u64);

#[derive(Debug, Default)]
struct Recent {
    /// The consumers that were attached before the queue's first event, and have not left.
    older: u64,
    /// The tags of the consumers that have arrived since, each with its channel.
    came: Vec<(Name, u64)>,
    left: HashSet<Name>,
    last_event: Timestamp,
    /// The statistics have matched this count since `last_event`, so a later fall in them is real
    /// and not just lag.
    was_confirmed: bool,
}

impl Recent {
    fn count(&self) -> u64 {
        self.older.saturating_add(self.came.len() as u64)
    }
}

#[derive(Debug, Default)]
pub struct ConsumerCounts {
    recent: HashMap<Name, Recent>,
    /// The queues that had consumers in the last listing, once there has been one.
    counts: Option<HashMap<Name, u64>>,
    /// Events name a consumer's channel, and listings its connection.
    by_channel: HashMap<u64, SmallVec<[ConsumerRef; 1]>>,
    by_connection: Vec<(u64, ConsumerRef)>,
}

impl ConsumerCounts {
    fn recent(&mut self, queue: &Name, now: Timestamp) -> Option<&mut Recent> {
        if self.recent.len() >= MAX_QUEUES && !self.recent.contains_key(queue) {
            return None;
        }
        // Before the first listing, assume two consumers, so that one remains if one leaves.
        let older =
            self.counts.as_ref().map_or(2, |counts| counts.get(queue).copied().unwrap_or(0));
        let recent = self
            .recent
            .entry(queue.clone())
            .or_insert_with(|| Recent { older, ..Recent::default() });
        recent.last_event = now;
        recent.was_confirmed = false;
        Some(recent)
    }

    pub fn arrive(&mut self, reader: ConsumerRef, channel: u64, now: Timestamp) -> Move {
        if self.by_channel.len() < MAX_CHANNELS {
            let readers = self.by_channel.entry(channel).or_default();
            if readers.len() < MAX_CONSUMERS {
                readers.push(reader.clone());
            }
        }
        let Some(recent) = self.recent(&reader.queue, now) else { return (reader, 1) };
        if recent.came.len() < MAX_CONSUMERS {
            recent.came.push((reader.tag.clone(), channel));
        } else {
            recent.older = recent.older.saturating_add(1);
        }
        (reader, recent.count())
    }

    /// Returns `None` if the consumer is already known to have left, or its queue cannot be
    /// tracked.
    pub fn leave(&mut self, reader: ConsumerRef, channel: u64, now: Timestamp) -> Option<Move> {
        if let Some(readers) = self.by_channel.get_mut(&channel) {
            readers.retain(|other| other.tag != reader.tag);
        }
        let recent = self.recent(&reader.queue, now)?;
        let is_changed =
            recent.left.len() < MAX_CONSUMERS && recent.left.insert(reader.tag.clone());
        match recent.came.iter().position(|(tag, other)| (tag, *other) == (&reader.tag, channel)) {
            Some(index) => drop(recent.came.swap_remove(index)),
            None if is_changed => recent.older = recent.older.saturating_sub(1),
            None => return None,
        }
        Some((reader, recent.count()))
    }

    pub fn end_channel(&mut self, channel: u64, now: Timestamp) -> Vec<Move> {
        let readers = self.by_channel.remove(&channel).unwrap_or_default();
        readers.into_iter().filter_map(|reader| self.leave(reader, channel, now)).collect()
    }

    pub fn end_connection(&mut self, connection: u64, now: Timestamp) -> Vec<Move> {
        let mut moves = Vec::new();
        while let Some(index) =
            self.by_connection.iter().position(|(other, _)| *other == connection)
        {
            let (_, reader) = self.by_connection.swap_remove(index);
            let others = self
                .by_connection
                .iter()
                .map(|(_, other)| other)
                .filter(|other| other.queue == reader.queue);
            let others: Vec<Name> = others.map(|other| other.tag.clone()).collect();
            let Some(recent) = self.recent(&reader.queue, now) else { continue };
            // Another consumer may have the same tag, and the statistics may have dropped this
            // consumer already.
            let is_accompanied = others.iter().any(|tag| !recent.left.contains(tag));
            let namesake =
                recent.came.iter().find(|(tag, _)| *tag == reader.tag).map(|(_, channel)| *channel);
            if !(is_accompanied && recent.count() <= 1)
                && (namesake.is_none() || !others.contains(&reader.tag))
            {
                moves.extend(self.leave(reader, namesake.unwrap_or_default(), now));
            }
        }
        moves
    }

    /// Forgets all that events have shown. Called when events may have been lost.
    pub fn forget_events(&mut self) {
        self.recent.clear();
        self.by_channel.clear();
    }

    /// Replaces the listed consumers. Each comes with the hash of its connection's name.
    pub fn add_listed(&mut self, readers: Vec<(u64, ConsumerRef)>) {
        self.by_connection = readers;
    }

    /// Corrects a listing's counts with the events that are too recent for the listing to show.
    pub fn correct<'a>(
        &mut self,
        listed: impl Iterator<Item = (&'a Name, &'a mut u64)>,
        asked_at: Timestamp,
    ) {
        self.recent.retain(|_, recent| asked_at - recent.last_event < MEMORY);
        let mut counts = HashMap::default();
        for (queue, count) in listed {
            if let Some(recent) = self.recent.get_mut(queue) {
                recent.was_confirmed |= *count == recent.count();
                if recent.last_event < asked_at - LAG {
                    recent.came.retain(|_| !recent.was_confirmed);
                    recent.older = count.saturating_sub(recent.came.len() as u64);
                }
                *count = recent.count();
            }
            if *count > 0 {
                counts.insert(queue.clone(), *count);
            }
        }
        self.by_channel.retain(|_, readers| {
            readers.retain(|reader| {
                counts.contains_key(&reader.queue) || self.recent.contains_key(&reader.queue)
            });
            !readers.is_empty()
        });
        self.counts = Some(counts);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn corrected(consumer_counts: &mut ConsumerCounts, second: i64, mut count: u64) -> u64 {
        consumer_counts
            .correct([(&"q".into(), &mut count)].into_iter(), Timestamp::from_seconds(second));
        count
    }

    fn reader(tag: u64) -> ConsumerRef {
        ConsumerRef { queue: "q".into(), tag: tag.to_string().into(), user: None }
    }

    #[test]
    fn events_outrank_statistics_until_those_have_caught_up() {
        let mut consumer_counts = ConsumerCounts::default();
        assert_eq!(corrected(&mut consumer_counts, 0, 2), 2);
        assert_eq!(consumer_counts.arrive(reader(7), 7, Timestamp::from_seconds(1)).1, 3);
        assert_eq!(corrected(&mut consumer_counts, 3, 2), 3);
        assert_eq!(corrected(&mut consumer_counts, 4, 3), 3);
        assert_eq!(corrected(&mut consumer_counts, 20, 0), 0);
    }

    #[test]
    fn before_any_listing_nobody_is_taken_for_the_last_to_leave() {
        assert_eq!(
            ConsumerCounts::default().leave(reader(1), 1, Timestamp::EPOCH),
            Some((reader(1), 1))
        );
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_leaving_counts_once_however_it_is_told_of_and_never_too_soon(
            older in 0..4u64,
            tags in prop::sample::select(vec![1, 2, 100]),
            events in prop::collection::vec((1..=6u64, 0..3u8), 0..20),
        ) {
            let mut consumer_counts = ConsumerCounts::default();
            let now = Timestamp::EPOCH;
            let reader = |number| reader(number % tags);
            corrected(&mut consumer_counts, 0, older);
            for number in older + 1..=6 {
                consumer_counts.arrive(reader(number), number, now);
            }
            consumer_counts.add_listed((1..=6).map(|number| (number, reader(number))).collect());
            let mut gone = HashSet::default();
            for (number, way) in events {
                match way {
                    0 => drop(consumer_counts.leave(reader(number), number, now)),
                    1 if number > older => drop(consumer_counts.end_channel(number, now)),
                    _ => drop(consumer_counts.end_connection(number, now)),
                }
                gone.insert(number);
                let counted = corrected(&mut consumer_counts, 1, 6);
                let real = 6 - gone.len() as u64;
                prop_assert!(counted == real || (tags < 100 && counted > real), "{counted} for {real}");
            }
        }
    }
}
