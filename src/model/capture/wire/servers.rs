//! Combines the claims about the servers of one node, which different agents may make.

use std::collections::BTreeMap;

use crate::model::observation::Captured;
use crate::model::{Interval, TimeDelta, Timestamp};

/// A claim follows a listing of the broker's connections, and so may come this long after its period.
const LONGEST_DELAY: TimeDelta = TimeDelta::seconds(8);

#[derive(Clone, Debug, Default)]
pub struct Servers {
    /// The last claim about each server.
    claims: BTreeMap<u64, Captured>,
    /// Up to this time every server has had an agent. It starts when the node is first seen.
    captured_through: Option<Timestamp>,
}

impl Servers {
    /// Returns the period in which every server is now known to have been read whole.
    pub fn add(&mut self, claim: Captured) -> Option<Interval> {
        let servers = claim.servers.clone();
        self.claims.retain(|server, _| servers.contains(server));
        self.claims.insert(claim.server, claim);
        // One agent may know of a new server before the others do.
        let mut known = self.claims.values().flat_map(|claim| &claim.servers);
        let (from, through) = known.try_fold((Timestamp::MIN, Timestamp::MAX), |all, server| {
            let unbroken = self.claims.get(server)?.unbroken;
            Some((all.0.max(unbroken.from), all.1.min(unbroken.through)))
        })?;
        self.captured_through = self.captured_through.max(Some(through));
        (from < through).then(|| Interval::new(from, through))
    }

    /// The period up to `now` in which some server has had no agent, once a claim is overdue.
    pub fn uncaptured(&mut self, now: Timestamp) -> Option<Interval> {
        let since = *self.captured_through.get_or_insert(now);
        (now - since > LONGEST_DELAY).then(|| Interval::new(since, now))
    }
}
