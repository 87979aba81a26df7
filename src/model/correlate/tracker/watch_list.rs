//! Works out which addresses the sources should watch, and only when that may have changed.

use super::Tracker;
use crate::model::bounds::Bound;
use crate::model::capture::sampler::Interest;
use crate::model::correlate::request::Request;
use crate::model::flow::ReplyKind;
use crate::model::{Interval, Name, State};

#[derive(Debug)]
pub struct InterestState {
    pub is_outdated: bool,
    /// What was last said, until a request comes or goes that may change it.
    has_unanswered: bool,
    is_unanswered_in_doubt: bool,
    /// The reply addresses that did not fit last time.
    left_out: usize,
}

impl Default for InterestState {
    fn default() -> Self {
        Self {
            is_outdated: true,
            has_unanswered: false,
            is_unanswered_in_doubt: false,
            left_out: 0,
        }
    }
}

impl InterestState {
    /// For a request that has begun or ceased to wait for its reply.
    pub fn note_change(&mut self, request: &Request) {
        self.is_outdated |= needs_own_watch(request);
        self.is_unanswered_in_doubt = true;
    }
}

/// A tap copies the replies to its own requests, and shared reply addresses are watched anyway.
fn needs_own_watch(request: &Request) -> bool {
    request.lingered && request.reply_to.kind == ReplyKind::Temporary
}

impl Tracker {
    /// The addresses that sources should watch, if they may have changed since the last call.
    pub fn take_interest(&mut self) -> Option<Interest> {
        if std::mem::take(&mut self.interest.is_unanswered_in_doubt) || self.interest.is_outdated {
            let now = self.ledger.requests.values().any(|held| !held.is_answered());
            self.interest.is_outdated |=
                std::mem::replace(&mut self.interest.has_unanswered, now) != now;
        }
        if !std::mem::take(&mut self.interest.is_outdated) {
            return None;
        }
        let confirmed = self.routes.active().filter(|route| route.is_confirmed);
        let mut interest = Interest {
            routes: self.routes.active().map(|route| route.address.clone()).collect(),
            confirmed: confirmed.map(|route| route.address.clone()).collect(),
            has_unanswered: self.interest.has_unanswered,
            all_temporary: self.taps_temporary,
            ..Interest::default()
        };
        let mut left_out = self.add_temporary_addresses(&mut interest);
        left_out.extend(self.add_shared_addresses(&mut interest));
        let known = std::mem::replace(&mut self.interest.left_out, left_out.len());
        for address in left_out.iter().skip(known) {
            let now = Interval::instant(self.polled_at);
            self.evidence.overflows.record(Bound::ReplyAddresses, Some(address), now);
        }
        Some(interest)
    }

    /// Undecided flows come first, by deadline. Returns the addresses of those that do not fit.
    fn add_temporary_addresses(&self, interest: &mut Interest) -> Vec<Name> {
        let waiting = self.ledger.requests.values().filter(|held| {
            needs_own_watch(&held.request)
                && !held.is_answered()
                && self.evidence.caller_left(&held.request.reply_to).is_none()
        });
        let mut waiting = Vec::from_iter(waiting.map(|held| {
            let state = held.progress.reported.map(|reported| reported.verdict.state);
            let is_decided = state.is_some_and(|state| state != State::AwaitingReply);
            (is_decided, held.deadline, &held.request.reply_to.address)
        }));
        waiting.sort_unstable();
        let mut left_out = Vec::new();
        for (is_decided, _, address) in waiting {
            if interest.replies.len() < self.limits.temporary_reply_addresses {
                interest.replies.insert(address.clone(), ReplyKind::Temporary);
            } else if !is_decided && !interest.replies.contains_key(address) {
                left_out.push(address.clone());
            }
        }
        left_out
    }

    /// Returns those that do not fit.
    fn add_shared_addresses(&self, interest: &mut Interest) -> Vec<Name> {
        let mut shared = self.inboxes.shared();
        for (address, kind, routes, has_generated_name) in
            shared.by_ref().take(self.limits.shared_reply_addresses)
        {
            let routes = routes.iter().map(|route| &self.routes[*route]);
            let routes =
                routes.filter(|it| !(it.is_retired || has_generated_name && self.taps_temporary));
            interest
                .reply_links
                .extend(routes.map(|route| (route.address.clone(), address.clone())));
            interest.replies.entry(address.clone()).or_insert(kind);
        }
        let awaited = shared.filter(|(address, ..)| !self.inboxes.requests(address).is_empty());
        awaited.map(|(address, ..)| address.clone()).collect()
    }
}
