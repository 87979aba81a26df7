//! Merges each message event into its request or its reply, and pairs the two.

use super::{Progress, Tracker};
use crate::model::bounds::Bound;
use crate::model::call::{Outcome, Role};
use crate::model::capture::profile::Visibility;
use crate::model::correlate::join::{Group, HeldReply, HeldRequest, Ids};
use crate::model::correlate::key_bucket::Side;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::{Route, RouteIndex, Untraced};
use crate::model::event::Stage;
use crate::model::{FlowId, Interval, MessageEvent};

impl Tracker {
    pub(super) fn handle_reply(&mut self, event: &MessageEvent) {
        if event.call.role != Role::Any {
            return;
        } else if event.is_update {
            return self.update_reply(event);
        }
        // Drop an announced delivery if a wildcard tap copies its address. The tap reports the same
        // reply with its id, perhaps from another node and so under another key.
        if event.source.visibility == Visibility::Announced
            && self.evidence.taps_temporary(event.sent.latest - self.grace)
            && self.reply_addresses.has_generated_name(&event.address)
        {
            return;
        }
        // In a conversation, one message is both a reply and a request. Tapped requests are too
        // many to keep in both roles, unless they were sent to a known reply address.
        if event.asks_for_reply().is_none()
            || !event.source.sees_every_message()
            || self.reply_addresses.is_linked(&event.address)
        {
            self.add_reply(Reply::new(&self.broker, event));
        }
    }

    fn update_reply(&mut self, event: &MessageEvent) {
        let is_wanted = event.stage == Stage::Delivered
            && (event.call.reply_to.is_none() || self.reply_addresses.is_linked(&event.address));
        if is_wanted
            && let Some(held) = self.index.replies.get_mut(&Reply::id_of(&self.broker, event))
        {
            held.reply.update(event);
            for request in held.answered.clone() {
                self.mark(request);
            }
        }
    }

    pub(super) fn handle_request(&mut self, event: MessageEvent) {
        let Some(reply_to) = event.asks_for_reply().cloned() else {
            return self.note_non_request(&event);
        };
        let id = event.flow_id(&self.broker);
        if event.is_update {
            if let Some(held) = self.index.requests.get_mut(&id) {
                held.request.update(&event);
                self.mark(id);
            }
            return;
        }
        if event.attempt() > Some(0) && self.index.requests.contains_key(&id) {
            self.note_non_request(&event);
        }
        let followed = || self.index.requests.get(&id).map(|held| held.route);
        match self.routes.admit(&event.address).or_else(|untraced| followed().ok_or(untraced)) {
            Ok(route) => {
                let request = Request::new(id, reply_to, event);
                // After a change of reader, a record may be read a second time.
                if let Some(log) = &mut self.log
                    && !self.index.requests.contains_key(&id)
                {
                    log.count(route, request.last_seen, 1);
                }
                if !self.is_forgotten(&request, route) {
                    self.add_request(request, route);
                }
            }
            Err(Untraced::TooManyRoutes) => {
                let at = Interval::instant(event.sent.noticed());
                self.evidence.overflows.record(Bound::Routes, Some(&event.address), at);
            }
            Err(Untraced::NotDeclared) => {}
        }
    }

    pub(super) fn add_request(&mut self, request: Request, route: RouteIndex) {
        let id = request.id;
        if self.closed.has(id, request.last_seen) {
            return;
        }
        let Route { timeout, expect_replies, .. } = self.routes[route];
        let seen_at = request.last_seen;

        let known = self.index.requests.get_mut(&id);
        let mut must_rejoin = known.is_some();
        let (known_keys, known_message_keys) = if let Some(held) = known {
            let known = (held.request.keys.len(), held.request.message_keys.len());
            if request.was_browsed && !held.request.was_browsed {
                self.watch_list.note_change(&request);
            }
            if held.request.is_completed_by(&request) {
                self.reply_addresses.remove_request(&held.request);
                self.reply_addresses.add_request(&request, route);
            }
            held.request.merge(request);
            held.deadline = held.request.deadline(held.progress.timeout).at;
            known
        } else {
            if !self.has_room_for(&request) {
                return self.evidence.add_overflow(
                    Bound::OpenFlows,
                    Some(&request.address),
                    seen_at,
                );
            }
            let is_new_link = self.reply_addresses.add_request(&request, route);
            self.watch_list.is_outdated |= is_new_link;
            if request.was_browsed {
                self.watch_list.note_change(&request);
            }
            let deadline = request.deadline(timeout).at;
            let answers = Default::default();
            let was_handed_off = self.routing_gaps.is_some()
                && self.may_be_answered_already(&request, route, is_new_link);
            let progress = Progress { was_handed_off, timeout, ..Progress::default() };
            let held = HeldRequest { request, route, deadline, expect_replies, answers, progress };
            self.index.requests.insert(id, Box::new(held));
            (0, 0)
        };

        self.routes.note_request(route, seen_at, !must_rejoin);
        self.locate(id, known_message_keys);
        let keys = self.index.requests[&id].request.keys.clone();
        for key in &keys[known_keys..] {
            must_rejoin |= self.index.add_key(key.hash, Side::Request, id);
        }
        self.mark(id);
        if must_rejoin {
            let group = self.index.rejoin(Side::Request, id);
            self.note_pairing(group);
        }
    }

    pub(super) fn add_reply(&mut self, reply: Reply) {
        let id = reply.id;
        if self.closed.has(id, reply.last_seen) {
            return;
        }
        let known_keys = if let Some(held) = self.index.replies.get_mut(&id) {
            let known_keys = held.reply.keys.len();
            held.reply.merge(reply);
            known_keys
        } else {
            let held = HeldReply { reply, answered: Ids::new(), progress: Progress::default() };
            self.index.replies.insert(id, Box::new(held));
            0
        };

        let reply = &self.index.replies[&id].reply;
        let keys = reply.keys.clone();
        if keys.is_empty() {
            self.reply_addresses.add_anonymous(&reply.address, id, reply.last_seen);
        }
        for key in &keys[known_keys..] {
            self.index.add_key(*key, Side::Reply, id);
        }

        let mut group = self.index.rejoin(Side::Reply, id);
        if !group.replies.contains(&id) {
            group.replies.push(id);
            group.requests.extend(self.index.replies[&id].answered.iter().copied());
        }
        self.note_pairing(group);
    }

    pub(super) fn note_pairing(&mut self, group: Group) {
        for id in group.requests {
            if let Some(held) = self.index.requests.get(&id)
                && (held.is_answered() || held.answers.iter().any(|answer| answer.branches == 1))
            {
                self.routes.note_answered(held.route, &held.request);
            }
            self.mark(id);
        }
        for id in group.replies {
            let Some(held) = self.index.replies.get_mut(&id) else { continue };
            self.reply_addresses.file(held);
            if let Some(log) = &mut self.log {
                log.touched.push(id);
            }
            if held.reply.keys.is_empty() && held.answered.is_empty() {
                self.reply_addresses.pair_soon(&held.reply.address);
            }
            if held.answered.is_empty() || held.progress.reported.is_some() {
                self.mark(id);
            }
            self.absorb_if_progress(id);
        }
    }

    /// Moves a progress reply's time to its requests, and forgets the reply. A stream of replies
    /// would otherwise fill the bucket of their id.
    fn absorb_if_progress(&mut self, id: FlowId) {
        let held = &self.index.replies[&id];
        let is_progress = |request: &FlowId| {
            let answers = &self.index.requests[request].answers;
            answers.iter().any(|it| it.reply == id && it.outcome == Outcome::Progress)
        };
        if held.answered.is_empty() || !held.answered.iter().all(is_progress) {
            return;
        }
        let sent_at = held.reply.sent.estimate();
        // A reply that was stored as an orphan stays until that row has been withdrawn.
        let may_forget = held.progress.reported.is_none();
        for request in held.answered.clone() {
            let Some(held) = self.index.requests.get_mut(&request) else { continue };
            held.request.note_progress(sent_at);
            held.deadline = held.request.deadline(held.progress.timeout).at;
        }
        if may_forget {
            self.forget_reply(id);
        }
    }

    /// Counts a message that the broker's counters include, and that starts no flow.
    fn note_non_request(&mut self, event: &MessageEvent) {
        if event.stage != Stage::Published
            || !event.source.sees_every_message()
            || self.log.is_some()
        {
            return;
        }
        match self.routes.find(&event.address) {
            Some(route) if !self.routes[route].is_retired => self.non_requests.add(&event.address),
            _ if event.address_is_temporary || self.reply_addresses.is_linked(&event.address) => {}
            _ => self.non_requests.add_tentative(&event.address, self.limits.routes),
        }
    }
}
