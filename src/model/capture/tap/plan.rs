//! Decides which addresses a tap copies.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;

use serde::{Deserialize, Serialize};

use super::matches_any;
use crate::model::capture::watch_list::WatchList;
use crate::model::capture::wildcards::{Wildcards, is_wildcard};
use crate::model::flow::ReplyKind;
use crate::model::glob::Glob;
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{Name, QueueSnapshot, TimeDelta, Timestamp};

/// The most addresses that a plan lists. Each needs a durable object on the broker.
pub const MAX_ADDRESSES: usize = 1_000;
pub const MAX_PROBES: usize = 64;
/// A probe that has copied this many messages and found no request stops for `PROBE_REST`.
const PROBE_MESSAGES: u64 = 100;
const PROBE_REST: TimeDelta = TimeDelta::minutes(10);
/// Long enough for the tracker to have named the routes among what a probe copied.
const PROBE_VERDICT_DELAY: TimeDelta = TimeDelta::millis(500);
/// A tap keeps an address from being auto-deleted, so an address whose queues have been gone for
/// this long is dropped from the plan.
const ABSENCE_ALLOWED: TimeDelta = TimeDelta::minutes(1);
/// A caller that receives on more addresses than this through one wildcard subscription makes up an
/// address for each call, and those addresses are not worth keeping.
const MAX_KEPT_PER_WILDCARD: usize = 16;

/// A tap that has been asked for: which routes, and for how long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TapSpec {
    /// `None` means every route.
    pub route: Option<Glob>,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    /// The tap comes from `capture = "tap"` in the settings.
    pub is_configured: bool,
}

impl TapSpec {
    pub fn is_in_force(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    pub fn includes(&self, address: &str) -> bool {
        self.route.as_ref().is_none_or(|route| route.matches(address))
    }
}

/// What to copy. Temporary reply queues are implied, where the adapter can copy them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TapPlan {
    /// Patterns are tapped before their addresses exist, where the broker can do that.
    pub patterns: Vec<Glob>,
    /// Routes and reply addresses, including the known ones that match a pattern.
    pub addresses: BTreeSet<Name>,
    /// Addresses that are copied to find out whether they are routes.
    pub probes: BTreeSet<Name>,
    /// How many addresses did not fit in `MAX_ADDRESSES`.
    pub left_out: usize,
}

#[derive(Debug)]
struct Known {
    added: u64,
    /// All its queues are temporary subscriptions, so a snapshot may leave the address out.
    may_be_unlisted: bool,
    moved_at: Timestamp,
    /// The value of `added` when the address's probe began.
    probed_from: Option<u64>,
    /// When the probe had copied `PROBE_MESSAGES` messages.
    cleared_at: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct TapPlanner {
    pub rules: RouteRules,
    /// The regular addresses in the latest snapshots.
    known: HashMap<Name, Known>,
    /// The wildcard addresses among those.
    wildcards: Wildcards,
    /// Since when each address from the watch list has been missing from the snapshots.
    absent: HashMap<Name, Timestamp>,
}

impl TapPlanner {
    pub fn new(rules: RouteRules) -> Self {
        Self { rules, ..Self::default() }
    }

    /// Records one snapshot of each node.
    pub fn add_snapshots<'a>(
        &mut self,
        snapshots: impl Iterator<Item = &'a QueueSnapshot>,
        now: Timestamp,
    ) {
        let mut totals = HashMap::<&Name, (u64, bool)>::default();
        let mut has_all_temporary = true;
        for snapshot in snapshots {
            has_all_temporary &= snapshot.has_all_temporary;
            for (address, stats) in &snapshot.addresses {
                if stats.kind_at(address) == QueueKind::Regular {
                    let (total, may_be_unlisted) = totals.entry(address).or_default();
                    *total = total.saturating_add(stats.messages(|counters| counters.added));
                    *may_be_unlisted |= stats.kind() == QueueKind::Temporary;
                }
            }
        }
        self.known.retain(|address, known| {
            totals.contains_key(address) || (known.may_be_unlisted && !has_all_temporary)
        });
        for (address, (added, may_be_unlisted)) in totals {
            let moved_at = Timestamp::MIN;
            let fresh =
                Known { added: 0, may_be_unlisted, moved_at, probed_from: None, cleared_at: None };
            let known = self.known.entry(address.clone()).or_insert(fresh);
            known.may_be_unlisted = may_be_unlisted;
            if std::mem::replace(&mut known.added, added) != added {
                known.moved_at = now;
            }
            if known.probed_from.is_some_and(|from| added.abs_diff(from) >= PROBE_MESSAGES) {
                known.cleared_at.get_or_insert(now);
            }
        }
        self.wildcards = self.known.keys().collect();
    }

    pub fn plan(&mut self, specs: &[TapSpec], watch_list: &WatchList, now: Timestamp) -> TapPlan {
        let is_requested = |route: &str| specs.iter().any(|spec| spec.includes(route));
        let mut plan = TapPlan::default();
        let mut wanted: Vec<Name> = Vec::new();
        for glob in self.named(specs, watch_list) {
            match glob.literal() {
                Some(address) => wanted.push(address.into()),
                None if !plan.patterns.contains(&glob) => plan.patterns.push(glob),
                None => {}
            }
        }

        let routes = watch_list.routes.iter().filter(|route| is_requested(route));
        let links = watch_list.reply_links.iter().filter(|(route, _)| is_requested(route));
        let learnt: Vec<&Name> = routes.chain(links.map(|(_, reply)| reply)).collect();
        let unknown = learnt.iter().copied().filter(|address| !self.known.contains_key(*address));
        self.absent = self
            .without_subscribed(unknown.collect(), watch_list)
            .into_iter()
            .map(|address| (address.clone(), *self.absent.get(address).unwrap_or(&now)))
            .collect();
        let is_gone = |address: &Name| {
            self.absent.get(address).is_some_and(|since| now - *since > ABSENCE_ALLOWED)
        };
        wanted.extend(learnt.into_iter().filter(|address| !is_gone(address)).cloned());
        let matching = self.known.keys().filter(|address| matches_any(&plan.patterns, address));
        let matching = matching.filter(|address| !is_wildcard(address));
        wanted.extend(matching.cloned().collect::<BTreeSet<_>>());

        let mut left_out = BTreeSet::new();
        for address in wanted {
            if plan.addresses.len() < MAX_ADDRESSES {
                plan.addresses.insert(address);
            } else if !plan.addresses.contains(&address) {
                left_out.insert(address);
            }
        }
        plan.left_out = left_out.len();
        if self.rules.discovers() && specs.iter().any(|spec| spec.route.is_none()) {
            plan.probes = self.probes(watch_list, now);
        }
        plan
    }

    /// Leaves out the addresses that have no queue because their consumer subscribes to a wildcard.
    fn without_subscribed<'a>(
        &self,
        mut addresses: BTreeSet<&'a Name>,
        watch_list: &WatchList,
    ) -> BTreeSet<&'a Name> {
        let mut replies = HashMap::<&Name, Vec<&Name>>::default();
        addresses.retain(|address| {
            let wildcards = self.wildcards.matching(address);
            if watch_list.routes.contains(*address) {
                return wildcards.is_empty();
            }
            for wildcard in wildcards {
                replies.entry(wildcard).or_default().push(*address);
            }
            true
        });
        for address in replies.values().filter(|it| it.len() <= MAX_KEPT_PER_WILDCARD).flatten() {
            addresses.remove(*address);
        }
        addresses
    }

    /// The addresses and patterns that the specs name, directly or through the declared routes.
    fn named(&self, specs: &[TapSpec], watch_list: &WatchList) -> Vec<Glob> {
        let mut named: Vec<Glob> = specs.iter().filter_map(|spec| spec.route.clone()).collect();
        for rule in self.rules.declared.iter().filter(|rule| rule.expect_replies > 0) {
            let is_whole = specs.iter().any(|spec| spec.includes(rule.request.pattern()));
            let mut routes = watch_list.routes.iter().filter(|route| rule.request.matches(route));
            let is_partly = specs.iter().any(|spec| {
                spec.route.as_ref().is_some_and(|route| rule.request.matches(route.pattern()))
            }) || routes.any(|route| specs.iter().any(|spec| spec.includes(route)));
            if is_whole {
                named.push(rule.request.clone());
            }
            if is_whole || is_partly {
                named.extend(rule.replies.iter().cloned());
            }
        }
        named
    }

    /// Chooses the addresses to probe for requests, preferring those with the most recent traffic.
    fn probes(&mut self, watch_list: &WatchList, now: Timestamp) -> BTreeSet<Name> {
        let mut candidates = Vec::new();
        for (address, known) in &mut self.known {
            if known.cleared_at.take_if(|at| now - *at > PROBE_REST).is_some() {
                known.probed_from = None;
            }
            let is_traced = watch_list.routes.contains(address)
                || watch_list
                    .replies
                    .get(address)
                    .is_some_and(|kind| *kind != ReplyKind::Temporary);
            if !is_traced && known.cleared_at.is_none_or(|at| now - at < PROBE_VERDICT_DELAY) {
                // Whole minutes, so that equally busy addresses do not keep changing places.
                let minute = known.moved_at.whole_seconds() / 60;
                candidates.push(((Reverse(minute), known.probed_from.is_none(), address), known));
            }
        }
        candidates.sort_unstable_by_key(|(rank, _)| *rank);
        let mut probes = BTreeSet::new();
        for ((.., address), known) in candidates {
            let is_chosen = probes.len() < MAX_PROBES && probes.insert(address.clone());
            known.probed_from = known.probed_from.or(Some(known.added)).filter(|_| is_chosen);
        }
        probes
    }
}
