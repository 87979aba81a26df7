//! Finds the publish that a delivery belongs to.
//!
//! Most messages are known by their sender's id. But a sender need not give one, and the broker
//! hides it from an OpenWire consumer if the sender used another protocol. Such a delivery is taken
//! for the oldest undelivered message with its timestamp, reply address and correlation id.

use std::collections::VecDeque;

use crate::brokers::recent::Recent;
use crate::model::event::MessageRef;

/// The most messages with one timestamp and reply address that are told apart.
const MAX_ALIKE: usize = 2_000;

#[derive(Clone)]
pub struct Published {
    pub message: MessageRef,
    /// As the message's events have it.
    pub identity: u64,
    /// The hash of the sender's id, or else `identity`.
    pub id: u64,
    pub likeness: u64,
    pub correlation: Option<u64>,
    /// This agent has reported the publish, and a Core consumer sees no other ids than it had.
    pub is_known_in_full: bool,
}

#[derive(Default)]
pub struct Undelivered {
    by_id: Recent<Published>,
    /// The ids, oldest first.
    by_likeness: Recent<VecDeque<u64>>,
    /// The messages that were last delivered with no id of their sender, for their next delivery.
    delivered: Recent<Published>,
}

impl Undelivered {
    pub fn add(&mut self, published: Published) {
        let alike = self.by_likeness.entry(published.likeness);
        if alike.len() >= MAX_ALIKE {
            alike.pop_front();
        }
        alike.push_back(published.id);
        self.by_id.insert(published.id, published);
    }

    pub fn get(&self, id: u64) -> Option<&Published> {
        self.by_id.get(id)
    }

    pub fn take(&mut self, id: u64) -> Option<Published> {
        let published = self.by_id.remove(id)?;
        let alike = self.by_likeness.entry(published.likeness);
        if let Some(position) = alike.iter().position(|other| *other == id) {
            alike.remove(position);
        }
        if alike.is_empty() {
            self.by_likeness.remove(published.likeness);
        }
        Some(published)
    }

    /// For a delivery that shows no id of its sender. `key` is the same at each delivery of the
    /// message, and `is_known_first` says that no other message has it. `rank` says how well a
    /// publish fits, and the lowest wins.
    pub fn take_alike(
        &mut self,
        likeness: u64,
        key: u64,
        is_known_first: bool,
        rank: impl Fn(&Published) -> Option<u8>,
    ) -> Option<Published> {
        let earlier = self.delivered.get(key).cloned();
        if is_known_first && earlier.is_some() {
            return earlier;
        }
        let mut best: Option<(u8, u64)> = None;
        for &id in self.by_likeness.get(likeness).into_iter().flatten() {
            let ranked = self.by_id.get(id).and_then(&rank).map(|rank| (rank, id));
            best = ranked.filter(|(rank, _)| best.is_none_or(|best| *rank < best.0)).or(best);
            if best.is_some_and(|(rank, _)| rank == 0) {
                break;
            }
        }
        let Some(published) = best.and_then(|(_, id)| self.take(id)) else { return earlier };
        self.delivered.insert(key, published.clone());
        Some(published)
    }
}
