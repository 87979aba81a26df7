//! What is known of each reply address: its routes, its requests and its orphan replies.
//!
//! A reply with no usable id, an *anonymous* reply, cannot be joined by key. It is paired by its
//! destination, but only if exactly one request can be waiting there and every request of that time
//! was seen. A reply that stays unpaired may be the answer to any request on its address, and so
//! may an orphan reply that was evicted. `ReplyAddresses::doubt` reports both cases, so that such a
//! request becomes `UNKNOWN` and not a false timeout.
//!
//! A *shared* address is any reply address that is not a temporary queue. It is remembered after
//! its requests have left memory.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{Progress, Tracker};
use crate::model::correlate::join::{Group, HeldReply};
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::RouteIndex;
use crate::model::flow::{Capture, MatchedBy, ReplyKind, ReplyTo};
use crate::model::ids::hash;
use crate::model::{FlowId, Interval, Name, Reason, TimeDelta, Timestamp};

/// With more requests or anonymous replies than this on an address, none is paired by destination.
const MAX_PAIRED_BY_DESTINATION: usize = 256;
const PAIRING_PERIOD: TimeDelta = TimeDelta::millis(100);
/// How long an unused shared reply address is remembered.
const SHARED_MEMORY: TimeDelta = TimeDelta::minutes(24 * 60);

/// The sort key of an orphan reply: the hash of its address, whether it has an id to join on, when
/// it was sent, and its own id.
pub type OrphanKey = (u64, bool, Timestamp, FlowId);

#[derive(Debug)]
struct ReplyAddress {
    /// `None` until a request names the address.
    kind: Option<ReplyKind>,
    routes: SmallVec<[RouteIndex; 2]>,
    requests: HashSet<FlowId>,
    /// The replies that have no id to join on.
    anonymous: Vec<FlowId>,
    /// Some request with this reply address has an id that some responders cannot echo.
    has_hidden_ids: bool,
    has_generated_name: bool,
    /// The period in which the evicted tapped replies were sent.
    forgotten: Option<Interval>,
    /// Replies sent up to this time may have been forgotten without being joined.
    forgot_through: Option<Timestamp>,
    last_used: Timestamp,
}

impl ReplyAddress {
    fn is_shared(&self) -> bool {
        self.kind.is_some_and(|kind| kind != ReplyKind::Temporary)
    }

    fn is_pairable(&self) -> bool {
        !self.requests.is_empty() && !self.anonymous.is_empty()
    }

    fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.anonymous.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct ReplyAddresses {
    by_address: HashMap<Name, ReplyAddress>,
    /// The addresses with both requests and anonymous replies, which new evidence can pair at any
    /// time.
    pairable: HashSet<Name>,
    /// The pairable addresses with a reply that must not wait for the next pass over all addresses.
    urgent: HashSet<Name>,
    orphans: BTreeSet<OrphanKey>,
    /// The orphan replies by [`loose_id`].
    orphans_by_loose_id: HashMap<u64, FlowId>,
    /// Like `ReplyAddress::forgot_through`, for the addresses that had no entry in `by_address`.
    forgot_others_through: Option<Timestamp>,
}

impl ReplyAddresses {
    fn entry(&mut self, address: &Name, now: Timestamp) -> &mut ReplyAddress {
        let entry = self.by_address.entry(address.clone()).or_insert_with(|| ReplyAddress {
            kind: None,
            routes: SmallVec::new(),
            requests: HashSet::default(),
            anonymous: Vec::new(),
            has_hidden_ids: false,
            has_generated_name: false,
            forgotten: None,
            forgot_through: self.forgot_others_through,
            last_used: now,
        });
        entry.last_used = now;
        entry
    }

    /// Links the reply address to `route`. Returns its entry, and whether it is a shared address
    /// that was not yet linked to that route.
    fn linked(
        &mut self,
        reply_to: &ReplyTo,
        route: RouteIndex,
        now: Timestamp,
    ) -> (&mut ReplyAddress, bool) {
        let entry = self.entry(&reply_to.address, now);
        entry.kind = entry.kind.max(Some(reply_to.kind));
        let is_new = !entry.routes.contains(&route);
        if is_new {
            entry.routes.push(route);
        }
        let is_changed = is_new && entry.is_shared();
        (entry, is_changed)
    }

    pub fn link(&mut self, reply_to: &ReplyTo, route: RouteIndex, now: Timestamp) {
        self.linked(reply_to, route, now);
    }

    /// Returns whether the request names a shared reply address that is new for its route.
    pub fn add_request(&mut self, request: &Request, route: RouteIndex) -> bool {
        let is_new_for_faults =
            request.fault_to().is_some_and(|it| self.linked(it, route, request.last_seen).1);
        let (entry, is_changed) = self.linked(&request.reply_to, route, request.last_seen);
        entry.requests.insert(request.id);
        entry.has_hidden_ids |= request.has_hidden_id;
        entry.has_generated_name |= request.reply_to_matches_wildcard;
        if entry.is_pairable() {
            self.pairable.insert(request.reply_to.address.clone());
        }
        is_changed || is_new_for_faults
    }

    pub fn remove_request(&mut self, request: &Request) {
        if let Some(entry) = self.by_address.get_mut(&request.reply_to.address) {
            entry.requests.remove(&request.id);
            if entry.is_empty() && !entry.is_shared() {
                self.by_address.remove(&request.reply_to.address);
            }
        }
    }

    pub fn add_anonymous(&mut self, address: &Name, id: FlowId, now: Timestamp) {
        let entry = self.entry(address, now);
        if entry.anonymous.len() <= MAX_PAIRED_BY_DESTINATION && !entry.anonymous.contains(&id) {
            entry.anonymous.push(id);
        }
        if entry.is_pairable() {
            self.pairable.insert(address.clone());
        }
    }

    pub fn pair_soon(&mut self, address: &Name) {
        if self.pairable.contains(address) {
            self.urgent.insert(address.clone());
        }
    }

    /// Takes the addresses to pair now: the urgent ones, or all. The caller must put back those
    /// that stay pairable.
    fn take_pairable(&mut self, all: bool) -> HashSet<Name> {
        let urgent = std::mem::take(&mut self.urgent);
        if all {
            return std::mem::take(&mut self.pairable);
        }
        urgent.into_iter().filter(|address| self.pairable.remove(address)).collect()
    }

    /// Updates the set of orphan replies, which holds a reply for as long as it answers no request.
    pub(super) fn file(&mut self, held: &mut HeldReply<Progress>) {
        if let Some(key) = held.progress.orphan_at.take() {
            self.orphans.remove(&key);
            self.unfile_loose_id(&held.reply);
        }
        if held.answered.is_empty() {
            let reply = &held.reply;
            let scope = hash(0, reply.address.as_bytes());
            let key = (scope, !reply.keys.is_empty(), reply.sent.estimate(), reply.id);
            self.orphans.insert(key);
            held.progress.orphan_at = Some(key);
            if let Some(id) = &reply.correlation_id {
                self.orphans_by_loose_id.insert(loose_id(&reply.address, id), reply.id);
            }
        }
    }

    fn unfile_loose_id(&mut self, reply: &Reply) {
        if let Some(id) = &reply.correlation_id
            && let Entry::Occupied(entry) =
                self.orphans_by_loose_id.entry(loose_id(&reply.address, id))
            && *entry.get() == reply.id
        {
            entry.remove();
        }
    }

    /// An orphan reply whose id looks like the request's correlation id to a person.
    pub fn orphan_resembling(&self, request: &Request) -> Option<FlowId> {
        let id = request.correlation_id.as_ref().filter(|_| !self.orphans.is_empty())?;
        self.orphans_by_loose_id.get(&loose_id(&request.reply_to.address, id)).copied()
    }

    pub(super) fn remove_reply(&mut self, held: &HeldReply<Progress>) {
        let was_orphan = held.progress.orphan_at.is_some_and(|key| self.orphans.remove(&key));
        let reply = &held.reply;
        if was_orphan {
            self.unfile_loose_id(reply);
        }
        let forgot_through = was_orphan.then_some(reply.sent.noticed());
        let Some(entry) = self.by_address.get_mut(&reply.address) else {
            self.forgot_others_through = self.forgot_others_through.max(forgot_through);
            return;
        };
        entry.anonymous.retain(|id| *id != reply.id);
        entry.forgot_through = entry.forgot_through.max(forgot_through);
        if reply.capture != Capture::Sample {
            let sent = reply.sent.estimate();
            entry.forgotten.get_or_insert(Interval::instant(sent)).widen(sent);
        }
    }

    /// Notes that replies up to `through` may have been forgotten, on any address.
    pub fn forget_through(&mut self, through: Option<Timestamp>) {
        self.forgot_others_through = through;
        for entry in self.by_address.values_mut() {
            entry.forgot_through = through;
        }
    }

    /// Notes that replies to `address` up to `through` may have been missed.
    pub fn doubt_through(&mut self, address: &str, through: Timestamp) {
        if let Some(entry) = self.by_address.get_mut(address) {
            entry.forgot_through = entry.forgot_through.max(Some(through));
        }
    }

    /// Whether a browsed reply may be one that the tap has reported, and that has been evicted
    /// since.
    pub fn is_forgotten(&self, reply: &Reply) -> bool {
        let forgotten = self.by_address.get(&reply.address).and_then(|entry| entry.forgotten);
        forgotten.is_some_and(|sent| sent.contains(reply.sent.estimate()))
    }

    pub fn has_generated_name(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|entry| entry.has_generated_name)
    }

    pub fn orphan_count(&self) -> usize {
        self.orphans.len()
    }

    pub fn orphans(&self) -> impl Iterator<Item = FlowId> {
        self.orphans.iter().map(|(.., id)| *id)
    }

    pub fn is_linked(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|entry| !entry.routes.is_empty())
    }

    pub fn has_hidden_ids(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|entry| entry.has_hidden_ids)
    }

    pub fn requests(&self, address: &str) -> Vec<FlowId> {
        self.by_address.get(address).iter().flat_map(|entry| &entry.requests).copied().collect()
    }

    pub fn kind_and_routes(&self, address: &str) -> (ReplyKind, &[RouteIndex]) {
        let entry = self.by_address.get(address);
        let kind = entry.and_then(|entry| entry.kind).unwrap_or(ReplyKind::Queue);
        (kind, entry.map_or(&[], |entry| &entry.routes))
    }

    /// Why the lack of a reply on `address` during `period` proves nothing, if there is a reason.
    /// An orphan reply with an id counts only if `ids_are_unreliable`; otherwise it answers some
    /// other request.
    pub fn doubt(
        &self,
        address: &str,
        period: Interval,
        ids_are_unreliable: bool,
    ) -> Option<Reason> {
        let scope = hash(0, address.as_bytes());
        let has_orphan = |has_id| {
            let first = (scope, has_id, period.from, FlowId(0));
            self.orphans.range(first..=(scope, has_id, period.through, FlowId(u64::MAX))).next()
        };
        if has_orphan(false).is_some() {
            Some(Reason::AmbiguousReply)
        } else if ids_are_unreliable && has_orphan(true).is_some() {
            Some(Reason::UnjoinableIds)
        } else {
            let forgot_through = self.by_address.get(address)?.forgot_through?;
            (forgot_through >= period.from).then_some(Reason::ReplyNotVisible)
        }
    }

    /// Each shared reply address, with its kind, its routes and whether its name is generated.
    pub fn shared(&self) -> impl Iterator<Item = (&Name, ReplyKind, &[RouteIndex], bool)> {
        self.by_address.iter().filter(|(_, entry)| entry.is_shared()).filter_map(
            |(address, entry)| {
                Some((address, entry.kind?, &entry.routes[..], entry.has_generated_name))
            },
        )
    }

    pub fn unlink(&mut self, forgotten: &HashSet<RouteIndex>) {
        for entry in self.by_address.values_mut() {
            entry.routes.retain(|route| !forgotten.contains(route));
        }
    }

    /// Returns whether a shared reply address was dropped.
    pub fn forget_unused(&mut self, now: Timestamp, limit: usize) -> bool {
        let idle = self.by_address.values().filter(|entry| entry.is_empty()).count();
        let memory = if idle > limit { TimeDelta::minutes(1) } else { SHARED_MEMORY };
        let unused = self.by_address.extract_if(|_, entry| {
            // An address that was restored from an earlier run counts as used now.
            entry.last_used = entry.last_used.min(now);
            entry.is_empty() && (!entry.is_shared() || entry.last_used < now - memory)
        });
        unused.filter(|(_, entry)| entry.is_shared()).count() > 0
    }
}

/// A hash that is the same for an id as bytes and as text, in either case, with or without dashes.
fn loose_id(address: &str, shown: &str) -> u64 {
    let bare = shown.trim_matches('"').replace('-', "").to_ascii_lowercase();
    hash(hash(0, address.as_bytes()), bare.as_bytes())
}

impl Tracker {
    /// Pairs the replies that have no usable id, each only if one request alone can be waiting.
    pub(super) fn pair_by_destination(&mut self, now: Timestamp) {
        let is_due = now >= self.next_pairing;
        if is_due {
            self.next_pairing = now + PAIRING_PERIOD;
        }

        for address in self.reply_addresses.take_pairable(is_due) {
            let Some(entry) = self.reply_addresses.by_address.get_mut(&address) else { continue };
            let replies = &self.index.replies;
            // A later event may have shown the reply's id.
            entry
                .anonymous
                .retain(|id| replies.get(id).is_some_and(|held| held.reply.keys.is_empty()));
            if !entry.is_pairable() {
                continue;
            }
            self.reply_addresses.pairable.insert(address.clone());
            if entry.requests.len().max(entry.anonymous.len()) <= MAX_PAIRED_BY_DESTINATION {
                let anonymous = entry.anonymous.clone();
                let group =
                    self.pair_anonymous(&self.reply_addresses.requests(&address), anonymous);
                self.note_pairing(group);
            }
        }
    }

    fn pair_anonymous(&mut self, requests: &[FlowId], mut replies: Vec<FlowId>) -> Group {
        replies.sort_unstable_by_key(|id| self.index.sending_order(*id));
        let before: Vec<_> = replies.iter().map(|id| self.index.unpair(*id)).collect();
        let expected = |id| {
            let held = &self.index.requests[id];
            (held.expect_replies as usize).saturating_sub(held.final_answers().count())
        };
        // More replies than requests show that this address has callers that we have not seen.
        let is_accounted_for = replies.len() <= requests.iter().map(expected).sum();

        let mut changed = Group::default();
        for (id, before) in replies.into_iter().zip(before) {
            let reply = &self.index.replies[&id].reply;
            let sole = self.index.sole_waiting(requests, reply).filter(|request| {
                is_accounted_for && !reply.is_also_request && self.saw_all_requests(*request, reply)
            });
            if let Some(request) = sole {
                self.index.pair(request, id, MatchedBy::Destination, 1);
            }
            if sole != before.first().copied() {
                changed.requests.extend(before.into_iter().chain(sole));
                changed.replies.push(id);
            }
        }
        changed
    }

    /// Whether every request was seen that came to the same address while this one waited.
    fn saw_all_requests(&self, request: FlowId, reply: &Reply) -> bool {
        let request = &self.index.requests[&request].request;
        let waited = Interval::new(request.sent.estimate(), reply.sent.estimate());
        self.saw_all_sent_to(&request.address, waited)
            && self.shard_doubt(&reply.address, waited.from).is_none()
    }

    pub(super) fn saw_all_sent_to(&self, address: &Name, period: Interval) -> bool {
        let shed = crate::model::GapCause::ObservationsShed;
        (self.evidence.is_all_complete(period)
            || self.evidence.is_complete(address, ReplyKind::Queue, period))
            && !self.evidence.has_gap(shed, Some(address), period)
            && !self.evidence.has_leak(address, period)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_with_no_id_causes_work_only_on_its_own_address_and_only_if_a_request_names_that() {
        let mut reply_addresses = ReplyAddresses::default();
        let [first, second, unnamed] = ["first", "second", "unnamed"].map(Name::from);
        for (number, address) in [&first, &second].into_iter().enumerate() {
            reply_addresses.entry(address, Timestamp(0)).requests.insert(FlowId(number as u64));
        }
        for address in [&first, &second, &unnamed] {
            reply_addresses.add_anonymous(address, FlowId(9), Timestamp(0));
        }
        reply_addresses.pair_soon(&first);
        reply_addresses.pair_soon(&unnamed);
        assert_eq!(Vec::from_iter(reply_addresses.take_pairable(false)), [first]);
        assert_eq!(Vec::from_iter(reply_addresses.take_pairable(true)), [second]);
    }
}
