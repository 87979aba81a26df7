//! Counts the messages on each route that are no requests: one-way messages, retries and replies.
//!
//! The broker's counters include them, so they are taken off the total that coverage is measured
//! against. A route's first count reaches back to the snapshot before the latest. So messages to an
//! address that is not a route are counted tentatively for that long, in case it becomes one.

use foldhash::HashMap;

use crate::model::Name;

#[derive(Debug, Default)]
pub struct NonRequests {
    on_routes: HashMap<Name, u64>,
    /// Since the latest snapshot, and between that and the one before.
    tentative: [HashMap<Name, u64>; 2],
}

impl NonRequests {
    pub fn add(&mut self, route: &Name) {
        *self.on_routes.entry(route.clone()).or_default() += 1;
    }

    /// Past `limit` addresses the message is not counted, which can only understate coverage.
    pub fn add_tentative(&mut self, address: &Name, limit: usize) {
        let counts = &mut self.tentative[0];
        if let Some(count) = counts.get_mut(address) {
            *count += 1;
        } else if counts.len() < limit {
            counts.insert(address.clone(), 1);
        }
    }

    /// Call this at each snapshot.
    pub fn age(&mut self) {
        self.tentative[1] = std::mem::take(&mut self.tentative[0]);
    }

    /// Call this when an address has become a route.
    pub fn admit(&mut self, route: &Name) {
        for count in self.tentative.iter_mut().filter_map(|counts| counts.remove(route)) {
            *self.on_routes.entry(route.clone()).or_default() += count;
        }
    }

    pub fn take(&mut self) -> impl Iterator<Item = (Name, u64)> {
        self.on_routes.drain()
    }
}
