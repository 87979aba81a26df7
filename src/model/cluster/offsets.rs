//! Merges the offsets of the readers that share a log's partitions.
//!
//! A topic counts as read only as far as its slowest partition. Within one incarnation of a topic,
//! offsets never go back, whatever a slow or returning member reports.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::model::capture::offsets::{Checkpoint, Purpose, TopicOffsets};
use crate::model::{Name, TimeDelta, Timestamp};

/// A topic that no reader has reported for this long is dropped.
const UNNAMED_LIFE: TimeDelta = TimeDelta::minutes(1);
const MAX_TOPICS: usize = 2_000;

/// How far one partition has been read.
#[derive(Clone, Copy, Debug)]
struct Place {
    through: Timestamp,
    purpose: Purpose,
    is_unreadable: bool,
}

#[derive(Debug)]
struct Topic {
    whole: TopicOffsets,
    /// One entry for each partition in `whole.offsets`.
    places: Vec<Place>,
    /// The topic's previous incarnation, which a slow reader may still report.
    replaced: u64,
    named_at: Timestamp,
}

impl Topic {
    fn new(whole: TopicOffsets, replaced: u64, named_at: Timestamp) -> Self {
        let place = Place { through: whole.through, purpose: whole.purpose, is_unreadable: false };
        Self { places: vec![place; whole.offsets.len()], whole, replaced, named_at }
    }

    /// Merges one reader's offsets, which count only for the partitions that `covers` accepts.
    fn add(&mut self, part: &TopicOffsets, covers: impl Fn(usize) -> bool, now: Timestamp) {
        if ![0, self.whole.incarnation].contains(&part.incarnation) {
            if self.whole.incarnation == 0 {
                self.whole.incarnation = part.incarnation;
            } else if part.incarnation == self.replaced || part.reached < self.whole.through {
                return;
            } else {
                let incarnation = part.incarnation;
                let offsets = Vec::new();
                let since = self.whole.through;
                let whole = TopicOffsets { incarnation, offsets, since, ..self.whole.clone() };
                *self = Self::new(whole, self.whole.incarnation, now);
            }
        }

        let Self { whole, places, .. } = self;
        let count = places.len().max(part.offsets.len());
        places.resize(
            count,
            Place { through: whole.through, purpose: whole.purpose, is_unreadable: false },
        );
        whole.offsets.resize(count, None);
        whole.purpose = whole.purpose.max(part.purpose);
        whole.needed_at = whole.needed_at.max(part.needed_at);
        whole.reached = whole.reached.max(part.reached);

        for (partition, offset) in part.offsets.iter().enumerate().filter(|it| covers(it.0)) {
            let through = places[partition].through.max(part.through);
            places[partition] =
                Place { through, purpose: part.purpose, is_unreadable: part.is_unreadable };
            whole.offsets[partition] = whole.offsets[partition].max(*offset);
            whole.since = whole.since.max(part.since);
        }

        match places.iter().map(|place| place.through).min() {
            Some(through) => {
                whole.through = through;
                whole.is_unreadable = places.iter().any(|place| place.is_unreadable);
            }
            None => {
                whole.through = whole.through.max(part.through);
                whole.is_unreadable = part.is_unreadable;
            }
        }

        // A reader that does not know yet that the topic takes replies is skipping them.
        let unaware = places.iter().filter(|place| place.purpose < whole.purpose);
        whole.since = unaware.fold(whole.since, |since, place| since.max(place.through));
        self.named_at = now;
    }
}

/// How far a broker's log has been read by all its readers together.
#[derive(Debug, Default)]
pub struct MergedOffsets {
    topics: BTreeMap<Name, Topic>,
    /// The record time of each reader's last checkpoint, by the reader's rank.
    clocks: HashMap<u64, Timestamp>,
}

impl MergedOffsets {
    /// Merges offsets that were stored, or that another member knows of.
    pub fn learn(&mut self, positions: &[TopicOffsets], now: Timestamp) {
        for position in positions {
            self.add_position(position, |_| true, now);
        }
    }

    fn add_position(
        &mut self,
        part: &TopicOffsets,
        covers: impl Fn(usize) -> bool,
        now: Timestamp,
    ) {
        if self.topics.len() < MAX_TOPICS && !self.topics.contains_key(&part.topic) {
            let unread = TopicOffsets {
                offsets: Vec::new(),
                through: part.since.min(part.through),
                ..part.clone()
            };
            self.topics.insert(part.topic.clone(), Topic::new(unread, 0, now));
        }
        if let Some(topic) = self.topics.get_mut(&part.topic) {
            topic.add(part, covers, now);
        }
    }

    /// Merges one reader's checkpoint, and rewrites it as the checkpoint of all readers together,
    /// which is that of the slowest.
    pub fn add(&mut self, checkpoint: &mut Checkpoint, now: Timestamp) {
        let Some(assignment) = checkpoint.assignment.take() else { return };
        for position in &checkpoint.positions {
            self.add_position(
                position,
                |partition| assignment.includes(&position.topic, partition),
                now,
            );
        }
        self.clocks.insert(assignment.own, checkpoint.clock);
        self.clocks.retain(|rank, _| assignment.group.contains(rank));
        if self.clocks.len() == assignment.group.len() {
            self.topics.retain(|_, topic| now - topic.named_at < UNNAMED_LIFE);
        }

        checkpoint.positions = self.positions();
        let unheard = checkpoint
            .positions
            .iter()
            .map(|it| it.through)
            .filter(|_| self.clocks.len() < assignment.group.len());
        checkpoint.clock =
            self.clocks.values().copied().chain(unheard).fold(checkpoint.clock, Timestamp::min);
    }

    pub fn positions(&self) -> Vec<TopicOffsets> {
        self.topics.values().map(|topic| topic.whole.clone()).collect()
    }
}
