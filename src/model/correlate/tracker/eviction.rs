//! Keeps the tracker's memory bounded: what is evicted, and when.
//!
//! Only requests with a verdict are evicted. If that frees no room, new requests are shed. An
//! eviction must not cause a false verdict later, so the tracker remembers when the evicted tapped
//! messages and orphan replies were sent.

use super::{Change, Tracker};
use crate::model::bounds::Bound;
use crate::model::correlate::evidence;
use crate::model::correlate::request::Request;
use crate::model::correlate::route_table::RouteIndex;
use crate::model::correlate::verdict::Verdict;
use crate::model::flow::Capture;
use crate::model::{FlowId, Interval, TimeDelta, Timestamp};

const ANSWERED_MEMORY: TimeDelta = TimeDelta::seconds(30);
/// How long an unanswered request is kept, so that a reply this late still finds it.
pub const UNANSWERED_MEMORY: TimeDelta = TimeDelta::minutes(10);
const SWEEP_PERIOD: TimeDelta = TimeDelta::seconds(5);
/// Longer than `SWEEP_PERIOD`, because record time passes quickly while a reader catches up.
const LOG_SWEEP_PERIOD: TimeDelta = TimeDelta::seconds(30);

impl Tracker {
    /// Evicts requests that have a verdict if space is short, and returns whether `request` fits.
    pub(super) fn has_room_for(&mut self, request: &Request) -> bool {
        for key in &request.keys {
            for id in self.index.evictable_requests(key.hash) {
                if self.index.requests.get(&id).is_some_and(|held| {
                    held.progress.is_in_answered_list && !held.progress.is_marked
                }) {
                    self.forget_request(id);
                }
            }
        }

        if self.index.requests.len() >= self.limits.requests
            && std::mem::take(&mut self.may_make_room)
        {
            let decided = self.index.requests.iter().filter(|(_, held)| {
                let reported = held.progress.reported;
                !held.progress.is_marked
                    && reported.is_some_and(|old| old.verdict != Verdict::AWAITING)
            });
            let mut by_age: Vec<_> =
                decided.map(|(id, held)| (held.request.last_seen, *id)).collect();
            by_age.sort_unstable();
            let wanted = self.limits.requests.div_ceil(4);
            by_age.truncate(wanted);
            self.may_make_room = by_age.len() == wanted;
            for (_, id) in by_age {
                self.forget_request(id);
            }
        }
        self.index.requests.len() < self.limits.requests
    }

    /// Whether a request that is found in a queue, or seen only at a delivery, may be one whose
    /// publication was reported, and that has been evicted since.
    pub(super) fn is_forgotten(&self, request: &Request, route: RouteIndex) -> bool {
        let is_redelivery = request.capture == Capture::Wire && request.sent.earliest.is_none();
        (request.capture == Capture::Sample || is_redelivery)
            && self.forgotten.get(&route).is_some_and(|sent| sent.contains(request.sent.estimate()))
            && !self.index.requests.contains_key(&request.id)
    }

    pub(super) fn forget_old(&mut self, now: Timestamp) {
        self.forget_answered(now);

        // Queue listings use the wall clock, even while a reader catches up on a log.
        if !(self.next_route_sweep - SWEEP_PERIOD..self.next_route_sweep).contains(&self.polled_at)
        {
            self.next_route_sweep = self.polled_at + SWEEP_PERIOD;
            self.forget_routes();
        }

        if self.reply_addresses.orphan_count() > self.limits.orphan_replies {
            let mut by_age = self.orphans_by_last_seen();
            by_age.truncate(by_age.len() - self.limits.orphan_replies * 3 / 4);
            for (seen_at, id) in by_age {
                let address = &self.index.replies[&id].reply.address;
                // A tap also copies replies that belong to no route.
                if self.reply_addresses.is_linked(address) {
                    let seen_at = Interval::instant(seen_at);
                    self.evidence.overflows.record(Bound::OrphanReplies, Some(address), seen_at);
                }
                self.forget_reply(id);
            }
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
        let stale = self.index.requests.iter().filter(|(_, held)| {
            let is_decided =
                held.progress.reported.is_some_and(|old| old.verdict != Verdict::AWAITING);
            is_decided && held.request.last_seen.max(held.deadline) < horizon
        });
        let stale: Vec<_> = stale.map(|(id, _)| *id).collect();
        for id in stale {
            self.forget_request(id);
        }
        let orphans = self.orphans_by_last_seen().into_iter();
        for (_, id) in orphans.take_while(|(seen, _)| *seen < horizon) {
            self.forget_reply(id);
        }
        if let Some(log) = &mut self.log {
            log.retain_waiting(|id| self.index.requests.contains_key(id));
        }
        self.watch_list.is_outdated |=
            self.reply_addresses.forget_unused(now, self.limits.shared_reply_addresses);

        self.removals.forget_before(now - evidence::MEMORY);
        self.evidence.forget_old(now, |address| self.reply_addresses.is_linked(address));
        let taps_temporary = self.evidence.taps_temporary(now - ANSWERED_MEMORY);
        self.watch_list.is_outdated |=
            std::mem::replace(&mut self.taps_temporary, taps_temporary) != taps_temporary;

        // Timers of messages that are gone would otherwise wait for their far-off deadlines.
        if self.timers.len() > 2 * (self.index.requests.len() + self.index.replies.len()) {
            let index = &self.index;
            self.timers.retain(|timer| {
                index.requests.contains_key(&timer.0.1) || index.replies.contains_key(&timer.0.1)
            });
        }
    }

    fn forget_routes(&mut self) {
        let forgotten = self.routes.sweep(self.polled_at, self.grace);
        if forgotten.is_empty() {
            return;
        }
        self.reply_addresses.unlink(&forgotten.iter().map(|(route, _)| *route).collect());
        self.counter.retain(|address| self.routes.find(address).is_some());
        for (route, address) in forgotten {
            self.forgotten.remove(&route);
            self.changes.push(Change::RouteForgotten(address));
        }
    }

    fn forget_answered(&mut self, now: Timestamp) {
        let horizon = now - ANSWERED_MEMORY;
        while let Some(&(since, id)) = self.answered.front() {
            let is_over_limit = self.answered.len() > self.limits.answered;
            if !is_over_limit && since >= horizon {
                break;
            }
            self.answered.pop_front();
            let Some(held) = self.index.requests.get_mut(&id) else { continue };
            let was_seen_recently = || {
                let replies =
                    held.answers.iter().map(|it| self.index.replies[&it.reply].reply.last_seen);
                replies.chain([held.request.last_seen]).any(|seen| seen >= horizon)
            };
            if !held.is_answered() {
                held.progress.is_in_answered_list = false;
            } else if !is_over_limit && was_seen_recently() {
                self.answered.push_back((now, id));
            } else {
                self.forget_request(id);
            }
        }
    }

    fn orphans_by_last_seen(&self) -> Vec<(Timestamp, FlowId)> {
        let orphans =
            self.reply_addresses.orphans().map(|id| (self.index.replies[&id].reply.last_seen, id));
        let mut orphans: Vec<_> = orphans.collect();
        orphans.sort_unstable();
        orphans
    }

    pub(super) fn forget_request(&mut self, id: FlowId) {
        let Some((held, spent_replies)) = self.index.remove_request(id) else { return };
        self.reply_addresses.remove_request(&held.request);
        self.routes.note_request_forgotten(held.route);
        if held.request.capture != Capture::Sample {
            let sent = held.request.sent.estimate();
            self.forgotten.entry(held.route).or_insert(Interval::instant(sent)).widen(sent);
        }
        for reply_id in spent_replies {
            self.forget_reply(reply_id);
        }
        if !held.is_answered() {
            self.watch_list.note_change(&held.request);
            if let Some(reported) = held.progress.reported {
                self.changes.push(Change::Closed { id, row: reported.row });
            }
        }
    }

    pub(super) fn forget_reply(&mut self, id: FlowId) {
        if let Some(held) = self.index.remove_reply(id) {
            self.reply_addresses.remove_reply(&held);
            if held.progress.saved_as.is_some() {
                self.changes.push(Change::Kept(id, None));
            }
        }
    }
}
