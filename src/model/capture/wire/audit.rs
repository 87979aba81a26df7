//! Decides for which periods the packets that were read are all of a server's traffic.
//!
//! A period is claimed once its packets have been read, and the broker has listed its connections
//! after it. It must have no lost packet, no bytes that could not be read, and no listed connection
//! that bypasses the captured ports. Bytes of a connection that the listing shows to be irrelevant,
//! such as the agent's own, do not count. Any other time is a gap with its cause.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use crate::model::observation::Captured;
use crate::model::{Gap, GapCause, Interval, NodeIndex, Observation, TimeDelta, Timestamp};

/// Between listings that are further apart, an unread connection may have come and gone.
const LONGEST_PAUSE: TimeDelta = TimeDelta::seconds(15);
/// Gaps with one cause that are this close are reported as one.
const SMALLEST_BREAK: TimeDelta = TimeDelta::seconds(2);
/// Beyond this, unread bytes are no longer kept apart by connection.
const MAX_CONNECTIONS: usize = 10_000;

/// When bytes passed that were not read, by their cause and their connection's client.
#[derive(Debug, Default)]
pub struct Unread(HashMap<(GapCause, Option<SocketAddr>), Interval>);

impl Unread {
    pub fn add(&mut self, cause: GapCause, client: Option<SocketAddr>, period: Interval) {
        let client = client.filter(|_| self.0.len() < MAX_CONNECTIONS);
        let known = self.0.entry((cause, client)).or_insert(period);
        known.widen(period.from);
        known.widen(period.through);
    }

    pub fn merge(&mut self, other: Self) {
        for ((cause, client), period) in other.0 {
            self.add(cause, client, period);
        }
    }

    pub fn causes(&self) -> impl Iterator<Item = GapCause> {
        self.0.keys().map(|(cause, _)| *cause)
    }
}

/// What one listing of the broker's connections showed.
#[derive(Debug, Default)]
pub struct Listing {
    pub asked_at: Timestamp,
    /// It says of every connection whether it is relevant, and which protocol it has.
    pub is_whole: bool,
    /// All servers of the node, sorted.
    pub servers: Vec<u64>,
    /// The servers that have a relevant connection on no captured port.
    pub bypassed: Vec<u64>,
    /// The clients whose connections can carry no application's message of this broker.
    pub irrelevant: HashSet<SocketAddr>,
}

#[derive(Debug, Default)]
pub struct Audit {
    pub unread: Unread,
    /// The end of the last period that was audited, and the servers at that time.
    last: Option<(Timestamp, Vec<u64>)>,
    unbroken_since: Timestamp,
    /// The last gap of each cause.
    gaps: BTreeMap<GapCause, Interval>,
}

impl Audit {
    /// Audits the time up to `listing`, whose packets must all have been read. The packets of the
    /// `captured` servers have been read since `since`. Returns the gaps, and then the claims.
    pub fn close_period(
        &mut self,
        node: NodeIndex,
        listing: &Listing,
        captured: &[u64],
        since: Timestamp,
    ) -> Vec<Observation> {
        let through = listing.asked_at;
        let last = self.last.replace((through, listing.servers.clone()));
        let from = last.as_ref().map_or(since, |(at, _)| *at).min(through);
        let mut found = BTreeMap::<GapCause, Timestamp>::new();
        self.unread.0.retain(|(cause, client), period| {
            if client.is_some_and(|client| listing.irrelevant.contains(&client)) {
                return false;
            } else if period.from <= through {
                let end = found.entry(*cause).or_insert(from);
                *end = period.through.clamp(*end, through);
            }
            period.from = period.from.max(through);
            period.through > through
        });
        if through - from > LONGEST_PAUSE {
            found.insert(GapCause::CaptureIncomplete, through);
        }
        if listing.bypassed.iter().any(|server| captured.contains(server)) {
            found.insert(GapCause::UnreadConnection, through);
        } else if last.is_some() && since > from {
            // A new port is being read, on which anything may have passed before.
            found.insert(GapCause::UnreadConnection, since.min(through));
        }
        if last.is_some_and(|(_, servers)| servers != listing.servers) {
            found.insert(GapCause::UncapturedNode, through);
        }

        let mut observations = Vec::new();
        self.unbroken_since = self.unbroken_since.max(since);
        for (cause, end) in found {
            let earlier = self.gaps.get(&cause).filter(|it| from - it.through <= SMALLEST_BREAK);
            let period = Interval::new(earlier.map_or(from, |it| it.from), end);
            self.gaps.insert(cause, period);
            self.unbroken_since = self.unbroken_since.max(end + TimeDelta(1));
            observations
                .push(Observation::Gap(Gap { node: Some(node), ..Gap::everywhere(cause, period) }));
        }
        // An empty period claims nothing, but shows that the server has an agent.
        let unbroken = Interval::new(self.unbroken_since.min(through), through);
        observations.extend(captured.iter().map(|&server| {
            let servers = listing.servers.clone();
            Observation::Captured(Box::new(Captured { node, server, servers, unbroken }))
        }));
        observations
    }
}
