//! Keeps the tracker's memory bounded: what is forgotten, and when.

use super::{Change, Tracker};
use crate::model::flow::Capture;
use crate::model::request::Request;
use crate::model::route::RouteIndex;
use crate::model::verdict::Verdict;
use crate::model::{FlowId, Interval, Micros};

/// Requests in memory. Past this, those with a verdict make room, and then new ones are shed.
pub const MAX_REQUESTS: usize = 100_000;
/// Answered requests are kept only to count a second reply, and to know a second sighting.
const MAX_ANSWERED: usize = 8_192;
const ANSWERED_MEMORY: Micros = Micros::seconds(30);
pub const MAX_STRAYS: usize = 20_000;
/// A reply this much after the deadline still finds its request.
pub const UNANSWERED_MEMORY: Micros = Micros::minutes(10);
const SWEEP_PERIOD: Micros = Micros::seconds(5);
/// Record time passes quickly while a log is caught up on.
const LOG_SWEEP_PERIOD: Micros = Micros::seconds(30);

impl Tracker {
    pub(super) fn has_room_for(&mut self, request: &Request) -> bool {
        for key in &request.keys {
            for id in self.ledger.spent_holders(key.hash) {
                if self.ledger.requests.get(&id).is_some_and(|held| {
                    held.progress.is_in_answered_list && !held.progress.is_marked
                }) {
                    self.forget_request(id);
                }
            }
        }
        if self.ledger.requests.len() >= MAX_REQUESTS && std::mem::take(&mut self.may_make_room) {
            let decided = self.ledger.requests.iter().filter(|(_, held)| {
                let reported = held.progress.reported;
                !held.progress.is_marked
                    && reported.is_some_and(|old| old.verdict != Verdict::AWAITING)
            });
            let mut by_age: Vec<_> =
                decided.map(|(id, held)| (held.request.last_seen, *id)).collect();
            by_age.sort_unstable();
            by_age.truncate(MAX_REQUESTS / 4);
            self.may_make_room = by_age.len() == MAX_REQUESTS / 4;
            by_age.into_iter().for_each(|(_, id)| self.forget_request(id));
        }
        self.ledger.requests.len() < MAX_REQUESTS
    }

    /// Whether a sample may have found a request that the tap has dealt with already.
    pub(super) fn is_forgotten(&self, request: &Request, route: RouteIndex) -> bool {
        request.capture == Capture::Sample
            && self.forgotten.get(&route).is_some_and(|sent| sent.contains(request.sent.estimate()))
            && !self.ledger.requests.contains_key(&request.id)
    }

    pub(super) fn forget_old(&mut self, now: Micros) {
        self.forget_answered(now);
        if self.inboxes.stray_count() > MAX_STRAYS {
            let mut by_age = self.strays_by_last_sighting();
            by_age.truncate(by_age.len() - MAX_STRAYS * 3 / 4);
            // A tap also copies replies that belong to no route.
            let is_traced = |id| self.inboxes.is_linked(&self.ledger.replies[id].reply.address);
            self.shed.too_many_strays +=
                by_age.iter().filter(|(_, id)| is_traced(id)).count() as u64;
            by_age.into_iter().for_each(|(_, id)| self.forget_reply(id));
        }
        // A log's clock can go back.
        let period = if self.log.is_some() { LOG_SWEEP_PERIOD } else { SWEEP_PERIOD };
        if (self.next_sweep - period * 2..self.next_sweep).contains(&now) {
            return;
        }
        self.next_sweep = now + period;
        self.may_make_room = true;
        self.closed.forget_old(self.polled_at);
        let horizon = now - UNANSWERED_MEMORY;
        let stale = self.ledger.requests.iter().filter(|(_, held)| {
            let is_decided =
                held.progress.reported.is_some_and(|old| old.verdict != Verdict::AWAITING);
            is_decided && held.request.last_seen.max(held.deadline) < horizon
        });
        stale
            .map(|(id, _)| *id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.forget_request(id));
        let strays = self.strays_by_last_sighting().into_iter();
        strays.take_while(|(seen, _)| *seen < horizon).for_each(|(_, id)| self.forget_reply(id));
        if let Some(log) = &mut self.log {
            log.retain_waiting(|id| self.ledger.requests.contains_key(id));
        }
        self.interest_changed |= self.inboxes.forget_unused(now);
        self.evidence.forget_old(now, |address| self.inboxes.is_linked(address));
        let taps_temporary = self.evidence.taps_temporary(now - ANSWERED_MEMORY);
        self.interest_changed |=
            std::mem::replace(&mut self.taps_temporary, taps_temporary) != taps_temporary;
        // Timers of messages that are gone would otherwise wait for their far-off deadlines.
        if self.timers.len() > 2 * (self.ledger.requests.len() + self.ledger.replies.len()) {
            let ledger = &self.ledger;
            self.timers.retain(|timer| {
                ledger.requests.contains_key(&timer.0.1) || ledger.replies.contains_key(&timer.0.1)
            });
        }
    }

    fn forget_answered(&mut self, now: Micros) {
        let horizon = now - ANSWERED_MEMORY;
        while let Some(&(since, id)) = self.answered.front() {
            let is_over_limit = self.answered.len() > MAX_ANSWERED;
            if !is_over_limit && since >= horizon {
                break;
            }
            self.answered.pop_front();
            let Some(held) = self.ledger.requests.get_mut(&id) else { continue };
            let is_in_sight = || {
                let replies =
                    held.answers.iter().map(|(id, _)| self.ledger.replies[id].reply.last_seen);
                replies.chain([held.request.last_seen]).any(|seen| seen >= horizon)
            };
            if !held.is_answered() {
                held.progress.is_in_answered_list = false;
            } else if !is_over_limit && is_in_sight() {
                self.answered.push_back((now, id));
            } else {
                self.forget_request(id);
            }
        }
    }

    fn strays_by_last_sighting(&self) -> Vec<(Micros, FlowId)> {
        let strays = self.inboxes.strays().map(|id| (self.ledger.replies[&id].reply.last_seen, id));
        let mut strays: Vec<_> = strays.collect();
        strays.sort_unstable();
        strays
    }

    pub(super) fn forget_request(&mut self, id: FlowId) {
        let Some((held, spent_replies)) = self.ledger.remove_request(id) else { return };
        self.inboxes.remove_request(&held.request);
        if held.request.capture == Capture::Tap {
            let sent = held.request.sent.estimate();
            self.forgotten.entry(held.route).or_insert(Interval::instant(sent)).widen(sent);
        }
        spent_replies.into_iter().for_each(|id| self.forget_reply(id));
        if !held.is_answered() {
            self.interest_changed = true;
            self.changes
                .extend(held.progress.reported.map(|old| Change::Closed { id, row: old.row }));
        }
    }

    pub(super) fn forget_reply(&mut self, id: FlowId) {
        if let Some(held) = self.ledger.remove_reply(id) {
            self.inboxes.remove_reply(&held);
            self.changes.extend(held.progress.kept_with.map(|_| Change::Kept(id, None)));
        }
    }
}
