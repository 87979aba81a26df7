//! What is known of each reply address: its routes, its requests and its unexplained replies.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{Progress, Tracker};
use crate::model::correlate::join::{Group, HeldReply};
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::RouteIndex;
use crate::model::flow::{Capture, MatchedBy, ReplyKind, ReplyTo};
use crate::model::ids::hash;
use crate::model::{FlowId, Interval, Micros, Name, Reason};

/// With more messages than this on an address, its destination no longer singles one out.
const MAX_PAIRED_BY_DESTINATION: usize = 256;
const PAIRING_PERIOD: Micros = Micros::millis(100);
const SHARED_MEMORY: Micros = Micros::minutes(24 * 60);

/// The hash of the address, whether the reply has an id, when it was sent, and which it is.
pub type StrayKey = (u64, bool, Micros, FlowId);

#[derive(Debug)]
struct Inbox {
    /// Known once a request names it.
    kind: Option<ReplyKind>,
    routes: SmallVec<[RouteIndex; 2]>,
    requests: HashSet<FlowId>,
    anonymous: Vec<FlowId>,
    /// A request has named it whose id some responders cannot echo.
    has_hidden_ids: bool,
    has_generated_name: bool,
    /// When the tapped replies were sent that have left memory.
    forgotten: Option<Interval>,
    /// Replies sent up to this time may have been forgotten without being joined.
    forgot_through: Option<Micros>,
    last_used: Micros,
}

impl Inbox {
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
pub struct Inboxes {
    by_address: HashMap<Name, Inbox>,
    /// Those with both requests and anonymous replies. New evidence can pair these at any time.
    pairable: HashSet<Name>,
    /// Those of them with a reply that must not wait for the next pass over all.
    urgent: HashSet<Name>,
    strays: BTreeSet<StrayKey>,
    /// As `forgot_through`, for the addresses that had no inbox.
    forgot_others_through: Option<Micros>,
}

impl Inboxes {
    fn entry(&mut self, address: &Name, now: Micros) -> &mut Inbox {
        let inbox = self.by_address.entry(address.clone()).or_insert_with(|| Inbox {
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
        inbox.last_used = now;
        inbox
    }

    /// Returns the inbox, and whether it is a shared one that was not known to serve `route`.
    fn linked(&mut self, reply_to: &ReplyTo, route: RouteIndex, now: Micros) -> (&mut Inbox, bool) {
        let inbox = self.entry(&reply_to.address, now);
        inbox.kind = inbox.kind.max(Some(reply_to.kind));
        let is_new = !inbox.routes.contains(&route);
        if is_new {
            inbox.routes.push(route);
        }
        let is_news = is_new && inbox.is_shared();
        (inbox, is_news)
    }

    pub fn link(&mut self, reply_to: &ReplyTo, route: RouteIndex, now: Micros) {
        self.linked(reply_to, route, now);
    }

    /// Returns whether this taught us a shared reply address of the route.
    pub fn add_request(&mut self, request: &Request, route: RouteIndex) -> bool {
        let (inbox, is_news) = self.linked(&request.reply_to, route, request.last_seen);
        inbox.requests.insert(request.id);
        inbox.has_hidden_ids |= request.has_hidden_id;
        inbox.has_generated_name |= request.reply_has_generated_name;
        if inbox.is_pairable() {
            self.pairable.insert(request.reply_to.address.clone());
        }
        is_news
    }

    pub fn remove_request(&mut self, request: &Request) {
        if let Some(inbox) = self.by_address.get_mut(&request.reply_to.address) {
            inbox.requests.remove(&request.id);
            if inbox.is_empty() && !inbox.is_shared() {
                self.by_address.remove(&request.reply_to.address);
            }
        }
    }

    pub fn add_anonymous(&mut self, address: &Name, id: FlowId, now: Micros) {
        let inbox = self.entry(address, now);
        if inbox.anonymous.len() <= MAX_PAIRED_BY_DESTINATION && !inbox.anonymous.contains(&id) {
            inbox.anonymous.push(id);
        }
        if inbox.is_pairable() {
            self.pairable.insert(address.clone());
        }
    }

    pub fn pair_soon(&mut self, address: &Name) {
        if self.pairable.contains(address) {
            self.urgent.insert(address.clone());
        }
    }

    /// The addresses to pair now: the urgent ones, or all. Those that stay pairable must be put back.
    fn take_pairable(&mut self, all: bool) -> HashSet<Name> {
        let urgent = std::mem::take(&mut self.urgent);
        if all {
            return std::mem::take(&mut self.pairable);
        }
        urgent.into_iter().filter(|address| self.pairable.remove(address)).collect()
    }

    /// Keeps a reply among the strays for as long as it answers nothing.
    pub(super) fn file(&mut self, held: &mut HeldReply<Progress>) {
        if let Some(key) = held.progress.stray_at.take() {
            self.strays.remove(&key);
        }
        if held.answered.is_empty() {
            let reply = &held.reply;
            let scope = hash(0, reply.address.as_bytes());
            let key = (scope, !reply.keys.is_empty(), reply.sent.estimate(), reply.id);
            self.strays.insert(key);
            held.progress.stray_at = Some(key);
        }
    }

    pub(super) fn remove_reply(&mut self, held: &HeldReply<Progress>) {
        let was_stray = held.progress.stray_at.is_some_and(|key| self.strays.remove(&key));
        let reply = &held.reply;
        let forgot_through = was_stray.then_some(reply.sent.noticed());
        let Some(inbox) = self.by_address.get_mut(&reply.address) else {
            self.forgot_others_through = self.forgot_others_through.max(forgot_through);
            return;
        };
        inbox.anonymous.retain(|id| *id != reply.id);
        inbox.forgot_through = inbox.forgot_through.max(forgot_through);
        if reply.capture == Capture::Tap {
            let sent = reply.sent.estimate();
            inbox.forgotten.get_or_insert(Interval::instant(sent)).widen(sent);
        }
    }

    /// Replies up to this time may have been forgotten on any address.
    pub fn forget_through(&mut self, through: Option<Micros>) {
        self.forgot_others_through = through;
        self.by_address.values_mut().for_each(|inbox| inbox.forgot_through = through);
    }

    /// Replies to `address` up to this time may have been missed.
    pub fn doubt_through(&mut self, address: &str, through: Micros) {
        if let Some(inbox) = self.by_address.get_mut(address) {
            inbox.forgot_through = inbox.forgot_through.max(Some(through));
        }
    }

    /// Whether a sample may have found a reply that the tap has dealt with already.
    pub fn is_forgotten(&self, reply: &Reply) -> bool {
        let forgotten = self.by_address.get(&reply.address).and_then(|inbox| inbox.forgotten);
        forgotten.is_some_and(|sent| sent.contains(reply.sent.estimate()))
    }

    pub fn has_generated_name(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|inbox| inbox.has_generated_name)
    }

    pub fn stray_count(&self) -> usize {
        self.strays.len()
    }

    pub fn strays(&self) -> impl Iterator<Item = FlowId> {
        self.strays.iter().map(|(.., id)| *id)
    }

    pub fn is_linked(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|inbox| !inbox.routes.is_empty())
    }

    pub fn has_hidden_ids(&self, address: &str) -> bool {
        self.by_address.get(address).is_some_and(|inbox| inbox.has_hidden_ids)
    }

    pub fn requests(&self, address: &str) -> Vec<FlowId> {
        self.by_address.get(address).iter().flat_map(|inbox| &inbox.requests).copied().collect()
    }

    pub fn kind_and_routes(&self, address: &str) -> (ReplyKind, &[RouteIndex]) {
        let inbox = self.by_address.get(address);
        let kind = inbox.and_then(|inbox| inbox.kind).unwrap_or(ReplyKind::Queue);
        (kind, inbox.map_or(&[], |inbox| &inbox.routes))
    }

    /// Why silence on `address` during `period` cannot be trusted, if it cannot. A stray with an
    /// id counts only where `ids_are_unreliable`; elsewhere it is somebody else's.
    pub fn doubt(
        &self,
        address: &str,
        period: Interval,
        ids_are_unreliable: bool,
    ) -> Option<Reason> {
        let scope = hash(0, address.as_bytes());
        let has_stray = |has_id| {
            let first = (scope, has_id, period.from, FlowId(0));
            self.strays.range(first..=(scope, has_id, period.through, FlowId(u64::MAX))).next()
        };
        if has_stray(false).is_some() {
            Some(Reason::AmbiguousReply)
        } else if ids_are_unreliable && has_stray(true).is_some() {
            Some(Reason::UnjoinableIds)
        } else {
            let forgot_through = self.by_address.get(address)?.forgot_through?;
            (forgot_through >= period.from).then_some(Reason::ReplyNotVisible)
        }
    }

    /// Each shared reply address, with its kind, its routes and whether its name is a generated one.
    pub fn shared(&self) -> impl Iterator<Item = (&Name, ReplyKind, &[RouteIndex], bool)> {
        self.by_address.iter().filter(|(_, inbox)| inbox.is_shared()).filter_map(
            |(address, inbox)| {
                Some((address, inbox.kind?, &inbox.routes[..], inbox.has_generated_name))
            },
        )
    }

    pub fn unlink(&mut self, forgotten: &HashSet<RouteIndex>) {
        for inbox in self.by_address.values_mut() {
            inbox.routes.retain(|route| !forgotten.contains(route));
        }
    }

    /// Returns whether a shared reply address was dropped.
    pub fn forget_unused(&mut self, now: Micros, limit: usize) -> bool {
        let idle = self.by_address.values().filter(|inbox| inbox.is_empty()).count();
        let memory = if idle > limit { Micros::minutes(1) } else { SHARED_MEMORY };
        let unused = self.by_address.extract_if(|_, inbox| {
            // One that an earlier run left counts from now.
            inbox.last_used = inbox.last_used.min(now);
            inbox.is_empty() && (!inbox.is_shared() || inbox.last_used < now - memory)
        });
        unused.filter(|(_, inbox)| inbox.is_shared()).count() > 0
    }
}

impl Tracker {
    /// Pairs the replies that have no usable id, each only if one request alone can be waiting.
    pub(super) fn pair_by_destination(&mut self, now: Micros) {
        let is_due = now >= self.next_pairing;
        if is_due {
            self.next_pairing = now + PAIRING_PERIOD;
        }
        for address in self.inboxes.take_pairable(is_due) {
            let Some(inbox) = self.inboxes.by_address.get_mut(&address) else { continue };
            let replies = &self.ledger.replies;
            // A later sighting may have shown the reply's id.
            inbox
                .anonymous
                .retain(|id| replies.get(id).is_some_and(|held| held.reply.keys.is_empty()));
            if !inbox.is_pairable() {
                continue;
            }
            self.inboxes.pairable.insert(address.clone());
            if inbox.requests.len().max(inbox.anonymous.len()) <= MAX_PAIRED_BY_DESTINATION {
                let anonymous = inbox.anonymous.clone();
                let group = self.pair_anonymous(&self.inboxes.requests(&address), anonymous);
                self.note_pairing(group);
            }
        }
    }

    fn pair_anonymous(&mut self, requests: &[FlowId], mut replies: Vec<FlowId>) -> Group {
        replies.sort_unstable_by_key(|id| self.ledger.sending_order(*id));
        let before: Vec<_> = replies.iter().map(|id| self.ledger.unpair(*id)).collect();
        let expected = |id| {
            let held = &self.ledger.requests[id];
            (held.expect_replies as usize).saturating_sub(held.answers.len())
        };
        // More replies than requests show that this address has callers that we have not seen.
        let is_accounted_for = replies.len() <= requests.iter().map(expected).sum();
        let mut changed = Group::default();
        for (id, before) in replies.into_iter().zip(before) {
            let reply = &self.ledger.replies[&id].reply;
            let sole = self.ledger.sole_waiting(requests, reply).filter(|request| {
                is_accounted_for && !reply.is_also_request && self.saw_all_requests(*request, reply)
            });
            if let Some(request) = sole {
                self.ledger.pair(request, id, MatchedBy::Destination);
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
        let request = &self.ledger.requests[&request].request;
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
        let mut inboxes = Inboxes::default();
        let [first, second, unnamed] = ["first", "second", "unnamed"].map(Name::from);
        for (number, address) in [&first, &second].into_iter().enumerate() {
            inboxes.entry(address, Micros(0)).requests.insert(FlowId(number as u64));
        }
        for address in [&first, &second, &unnamed] {
            inboxes.add_anonymous(address, FlowId(9), Micros(0));
        }
        inboxes.pair_soon(&first);
        inboxes.pair_soon(&unnamed);
        assert_eq!(Vec::from_iter(inboxes.take_pairable(false)), [first]);
        assert_eq!(Vec::from_iter(inboxes.take_pairable(true)), [second]);
    }
}
