//! Turns rounds of counters and tap copies into claims of completeness, and gaps.
//!
//! A tap can miss messages without any error, so each round compares the copies of each address
//! with the broker's counter, through [`ShortfallBounds`]. All nodes are taken together, because a
//! message is copied on the node that it enters and counted on the node that queues it.
//!
//! - Counters are compared only between rounds with the same nodes and connections.
//! - A break in the tap is a gap for all addresses, even if the counters agree. A shortfall or a
//!   bypass is a gap for that address alone.
//! - The copies of a failed or partly listed round are carried over to the next round.
//! - A probe gets no claim and no gap of its own.
//! - A wildcard subscription is not compared, since its messages are copied under other addresses.
//!
//! Two kinds of claim rest on a marker and not on counters: the claim for temporary queues, and the
//! claim of a tap that copies everything ([`TapReconciler::add_marker_round`]).

use std::collections::BTreeSet;

use foldhash::HashMap;

use serde::{Deserialize, Serialize};

use super::shortfall::{Outcome, Shortfall, ShortfallBounds};
use super::{InstalledTap, TapPlan, matches_any};
use crate::model::capture::profile::Proof;
use crate::model::capture::wildcards::is_wildcard;
use crate::model::observation::Scope;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{
    Gap, GapCause, Interval, Name, NodeIndex, Observation, QueueSnapshot, Timestamp,
};

/// The most addresses whose copies are counted. Leaving out the rest can only cause a gap.
const MAX_COUNTED: usize = 100_000;

/// Copies by the address that they were made on.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CopyCounts(HashMap<Name, i64>);

impl CopyCounts {
    pub fn add(&mut self, address: &Name, copies: i64) {
        if let Some(count) = self.0.get_mut(address) {
            *count += copies;
        } else if self.0.len() < MAX_COUNTED {
            self.0.insert(address.clone(), copies);
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (address, copies) in &other.0 {
            self.add(address, *copies);
        }
    }

    fn get(&self, address: &str) -> i64 {
        self.0.get(address).copied().unwrap_or(0)
    }
}

/// One serving node's part in a round. Its tap was installed, then its snapshot was taken, and then
/// every copy made until then was read.
#[derive(Debug)]
pub struct NodeRound {
    pub placement: InstalledTap,
    pub snapshot: QueueSnapshot,
    /// The tap has lost no copy that it made from this time on.
    pub unbroken_since: Timestamp,
}

#[derive(Debug)]
struct AddressState {
    /// Each node's counter at the last reading.
    added: Vec<(NodeIndex, u64)>,
    /// The node on which the address was a temporary queue at the last reading.
    temporary_on: Option<NodeIndex>,
    /// Messages counted less messages copied, up to the last reading.
    shortfall: i64,
    shortfall_bounds: ShortfallBounds,
    gap: Option<Interval>,
}

#[derive(Debug, Default)]
pub struct TapReconciler {
    address_states: HashMap<Name, AddressState>,
    /// Copies that are not in an `AddressState` yet, and count towards the next round.
    carried: CopyCounts,
    /// The nodes and connections of the last round, and when it was read.
    last: Option<(Vec<(NodeIndex, u64)>, Interval)>,
    /// The tap of each node in the last round.
    placements: Vec<InstalledTap>,
    /// An address with no `AddressState` has not existed since this time.
    listed_since: Timestamp,
    /// Like `listed_since`, for temporary addresses. They have also been tapped since this time.
    temporary_listed_since: Option<Timestamp>,
    /// The start of the rounds in which temporary queues were copied without a break.
    temporary_since: Option<Timestamp>,
    /// The start of the time in which the tap as a whole has not worked.
    broken_since: Option<Timestamp>,
    /// The last gap of the tap as a whole.
    gap: Option<Interval>,
    /// Messages that are known to have gone uncopied.
    missed: u64,
}

/// What all addresses of one round have in common.
struct Round<'a> {
    nodes: &'a [NodeRound],
    plan: &'a TapPlan,
    read: Interval,
    previous: Option<Interval>,
    is_unbroken: bool,
}

impl TapReconciler {
    /// A reconciler for a tap that was last in place at `since`. The time until the tap works again
    /// is a gap.
    pub fn resuming(since: Option<Timestamp>) -> Self {
        Self { broken_since: since, ..Self::default() }
    }

    /// Records a round, begun at `began_at`, in which some node's tap could not be installed or
    /// read. Returns the gap.
    pub fn add_failure(
        &mut self,
        copies: [CopyCounts; 2],
        began_at: Timestamp,
        now: Timestamp,
    ) -> Observation {
        for counts in copies {
            self.carried.merge(counts);
        }
        let last_good = self.last.as_ref().map_or(began_at, |(_, read)| read.from);
        let since = *self.broken_since.get_or_insert(last_good);
        incomplete(None, &mut self.gap, Interval::new(since, now))
    }

    /// Records a round of a tap that copies everything. Each node's tap was in place at `through`,
    /// and had then lost nothing since the time given in `nodes`.
    pub fn add_marker_round(
        &mut self,
        nodes: &[(NodeIndex, Timestamp)],
        through: Timestamp,
    ) -> Vec<Observation> {
        let since = nodes.iter().map(|(_, since)| *since).max().unwrap_or(through);
        let claimed = self.last.replace((Vec::new(), Interval::instant(through.max(since))));
        let broken_since = self.broken_since.take().or(claimed.map(|(_, read)| read.through));
        let gap = broken_since.filter(|from| *from < since).map(|from| Interval::new(from, since));
        let mut observations = Vec::from_iter(gap.map(|gap| incomplete(None, &mut self.gap, gap)));
        if let Some(period) = Interval::between(since, through) {
            observations.extend(nodes.iter().map(|&(node, _)| {
                Observation::complete(node, Scope::Everything, period, Proof::Marker)
            }));
        }
        observations
    }

    pub fn take_missed(&mut self) -> u64 {
        std::mem::take(&mut self.missed)
    }

    /// Records a round, and returns its claims and gaps. `before` has the copies that were read
    /// between the last round and the request for the snapshots, and `after` the copies read later.
    pub fn add_round(
        &mut self,
        plan: &TapPlan,
        nodes: &[NodeRound],
        mut before: CopyCounts,
        after: CopyCounts,
    ) -> Vec<Observation> {
        before.merge(std::mem::take(&mut self.carried));
        let snapshots = || nodes.iter().map(|node| &node.snapshot);
        let times =
            (snapshots().map(|it| it.asked_at).min(), snapshots().map(|it| it.answered_at).max());
        let (Some(from), Some(through), true) =
            (times.0, times.1, snapshots().all(|it| it.is_exhaustive))
        else {
            // A later round can make up for this one only by comparing with an earlier one.
            if let (None, (Some(from), Some(through))) = (&self.last, times) {
                return vec![self.add_failure([before, after], from, through)];
            }
            before.merge(after);
            self.carried = before;
            return Vec::new();
        };

        let read = Interval::new(from, through);
        let connections: Vec<_> = snapshots().map(|it| (it.node, it.connection)).collect();
        let last = self.last.replace((connections.clone(), read));
        let last_read = last.as_ref().map(|(_, read)| *read);
        // Counters cannot be compared across connections.
        let previous = last.filter(|(old, _)| *old == connections).map(|(_, read)| read);
        let is_unbroken = self.broken_since.is_none()
            && previous.is_some_and(|previous| {
                nodes.iter().all(|node| node.unbroken_since <= previous.through)
            });
        if previous.is_none() {
            self.address_states.clear();
        }
        if !is_unbroken {
            self.listed_since = read.through;
            self.temporary_listed_since = None;
            self.temporary_since = None;
        }

        let mut observations = Vec::new();
        let broken_since = self.broken_since.take().or(last_read.map(|read| read.from));
        if let Some(since) = broken_since.filter(|_| !is_unbroken) {
            observations.push(incomplete(None, &mut self.gap, Interval::new(since, read.through)));
        }

        let round = Round { nodes, plan, read, previous, is_unbroken };
        let listed = snapshots().flat_map(|snapshot| snapshot.addresses.keys());
        let addresses: BTreeSet<&Name> =
            listed.chain(&plan.addresses).filter(|address| !is_wildcard(address)).collect();
        self.close_address_states(&round, &addresses);
        for address in addresses {
            self.review(
                &round,
                address,
                (before.get(address), after.get(address)),
                &mut observations,
            );
        }

        // These copies may be for a queue that was created after its node's snapshot.
        let unlisted =
            after.0.iter().filter(|(address, _)| !self.address_states.contains_key(*address));
        for (address, copies) in unlisted {
            self.carried.add(address, *copies);
        }
        self.claim_temporary_complete(&round, &mut observations);
        self.placements = nodes.iter().map(|node| node.placement.clone()).collect();
        observations
    }

    fn close_address_states(&mut self, round: &Round, kept: &BTreeSet<&Name>) {
        let closed = self.address_states.extract_if(|address, _| !kept.contains(address));
        if closed.filter(|(address, _)| !round.covers_temporary(address)).count() > 0 {
            self.listed_since = round.read.through;
        }
    }

    /// Compares one address's counters with its copies, and adds any claims or gap to
    /// `observations`.
    fn review(
        &mut self,
        round: &Round,
        address: &Name,
        (before, after): (i64, i64),
        observations: &mut Vec<Observation>,
    ) {
        let listed = round.nodes.iter().filter_map(|node| {
            node.snapshot.addresses.get(address).map(|stats| (node.snapshot.node, stats))
        });
        let temporary_on =
            listed.clone().find(|(_, it)| it.kind() == QueueKind::Temporary).map(|(node, _)| node);
        if let Some(address_state) = self.address_states.get_mut(address)
            && round.is_unbroken
            && temporary_on.is_none()
            && address_state.temporary_on.is_some_and(|node| round.omits_temporary(node))
        {
            // The snapshot omits this queue's counter, which is compared once it is listed again.
            address_state.shortfall =
                address_state.shortfall.saturating_sub(before).saturating_sub(after);
            return;
        }

        let added: Vec<_> =
            listed.map(|(node, it)| (node, it.messages(|counters| counters.added))).collect();
        let is_named = round.nodes.iter().all(|node| node.placement.covers(address));
        let is_covered = is_named || round.covers_temporary(address);

        let absent_since = if temporary_on.is_some() {
            self.temporary_listed_since
        } else {
            round.is_unbroken.then_some(self.listed_since)
        };
        let is_comparable = absent_since.is_some() || self.address_states.contains_key(address);
        let address_state = self.address_states.entry(address.clone()).or_insert_with(|| {
            let read = Interval::instant(absent_since.unwrap_or_default());
            let shortfall_bounds =
                ShortfallBounds::new(Shortfall { at_least: 0, at_most: 0, read });
            AddressState {
                added: Vec::new(),
                temporary_on,
                shortfall: 0,
                shortfall_bounds,
                gap: None,
            }
        });
        address_state.temporary_on = temporary_on;
        let at_most = address_state.count(added).saturating_sub(before);
        address_state.shortfall = at_most.saturating_sub(after);
        let reading = Shortfall { at_least: address_state.shortfall, at_most, read: round.read };
        let was_covered =
            self.placements.iter().all(|it| it.covers(address) || it.covers_temporary(address));
        if !is_comparable || !is_covered {
            return address_state.shortfall_bounds.restart(reading);
        }

        let is_traced = round.traces(address);
        let since_last =
            Interval::new(round.previous.unwrap_or(round.read).from, round.read.through);
        let mut outcome = address_state.shortfall_bounds.add(reading);
        // For a time in which the address was not yet tapped, readings that merely agree are not
        // enough: the bounds must prove that nothing was missed.
        let began_late =
            !was_covered && !address_state.shortfall_bounds.is_proven_through(round.read.from);
        if began_late
            || round.nodes.iter().any(|node| matches_any(&node.placement.bypassed, address))
        {
            address_state.shortfall_bounds.restart(reading);
            outcome = Outcome::Missed { count: 0, period: since_last };
        }

        match outcome {
            Outcome::Missed { count, period } => {
                self.missed += if was_covered { count } else { 0 };
                if !round.is_unbroken {
                    return;
                }
                if was_covered {
                    address_state.shortfall_bounds.distrust(round.read.through);
                }
                let period = if was_covered { period } else { since_last };
                if is_traced {
                    observations.push(incomplete(Some(address), &mut address_state.gap, period));
                }
            }
            Outcome::Complete(_) if !round.is_unbroken => {
                address_state.shortfall_bounds.restart(reading)
            }
            Outcome::Complete(periods) if is_named && is_traced => {
                for period in periods {
                    observations.extend(round.nodes.iter().map(
                        |NodeRound { snapshot, .. }| {
                            let scope = match snapshot.addresses.contains_key(address) {
                                true => Scope::Address(address.clone()),
                                false => Scope::AbsentAddress(address.clone()),
                            };
                            Observation::complete(snapshot.node, scope, period, Proof::Counters)
                        },
                    ));
                }
            }
            Outcome::Complete(_) => {}
        }
    }

    /// Claims completeness for temporary queues. Most are gone before they are counted, so the
    /// claim rests on the tap alone.
    fn claim_temporary_complete(&mut self, round: &Round, observations: &mut Vec<Observation>) {
        let is_copied = round.nodes.iter().all(|node| node.placement.temporary);
        let is_listed = round.nodes.iter().all(|node| node.snapshot.has_all_temporary);
        self.temporary_listed_since = (is_copied && is_listed).then_some(round.read.through);
        self.temporary_since =
            is_copied.then(|| self.temporary_since.unwrap_or(round.read.through));
        if let Some(since) = self.temporary_since {
            let period = Interval::new(since, round.read.from);
            let nodes = round.nodes.iter().map(|node| node.snapshot.node);
            observations.extend(
                nodes.map(|node| {
                    Observation::complete(node, Scope::Wildcard, period, Proof::Marker)
                }),
            );
        }
    }
}

impl Round<'_> {
    /// Whether the address is copied for its flows, and not only by a probe of itself or of a
    /// wildcard.
    fn traces(&self, address: &Name) -> bool {
        let TapPlan { patterns, addresses, probes, .. } = self.plan;
        !probes.contains(address)
            && (addresses.contains(address)
                || matches_any(patterns, address)
                || self.covers_temporary(address))
    }

    fn omits_temporary(&self, node: NodeIndex) -> bool {
        self.nodes.iter().any(|it| it.snapshot.node == node && !it.snapshot.has_all_temporary)
    }

    fn covers_temporary(&self, address: &str) -> bool {
        self.nodes.iter().all(|node| node.placement.covers_temporary(address))
    }
}

impl AddressState {
    /// Records the counters, and returns the shortfall before this round's copies.
    fn count(&mut self, added: Vec<(NodeIndex, u64)>) -> i64 {
        let arrivals = added.iter().map(|(node, now)| {
            let earlier = self.added.iter().find(|(other, _)| other == node);
            now.saturating_sub(earlier.map_or(0, |(_, count)| *count))
        });
        let shortfall = arrivals.fold(self.shortfall, i64::saturating_add_unsigned);
        self.added = added;
        shortfall
    }
}

/// Builds the gap for `period`. A gap that touches the `last` one continues it, so that a lasting
/// failure is stored once.
fn incomplete(
    address: Option<&Name>,
    last: &mut Option<Interval>,
    period: Interval,
) -> Observation {
    let from = last
        .filter(|last| last.through >= period.from)
        .map_or(period.from, |last| last.from.min(period.from));
    let period = *last.insert(Interval::new(from, period.through));
    Observation::Gap(Gap {
        address: address.cloned(),
        ..Gap::everywhere(GapCause::CaptureIncomplete, period)
    })
}
