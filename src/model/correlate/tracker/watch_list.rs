//! Works out which addresses the sources should watch, and only when that may have changed.

use super::Tracker;
use crate::model::bounds::Bound;
use crate::model::capture::watch_list::WatchList;
use crate::model::correlate::request::Request;
use crate::model::flow::ReplyKind;
use crate::model::{Interval, Name, State};

#[derive(Debug)]
pub struct WatchListState {
    pub is_outdated: bool,
    /// Whether any request is unanswered. Cached until a request comes or goes that may change it.
    has_unanswered: bool,
    is_unanswered_in_doubt: bool,
    /// How many reply addresses did not fit in the last watch list.
    left_out: usize,
}

impl Default for WatchListState {
    fn default() -> Self {
        Self {
            is_outdated: true,
            has_unanswered: false,
            is_unanswered_in_doubt: false,
            left_out: 0,
        }
    }
}

impl WatchListState {
    /// Notes that a request has begun or ceased to wait for its reply.
    pub fn note_change(&mut self, request: &Request) {
        self.is_outdated |= needs_own_watch(request);
        self.is_unanswered_in_doubt = true;
    }
}

/// Whether the request's reply address needs its own entry in the watch list. A tap copies the
/// replies to its own requests, and shared reply addresses are watched anyway.
fn needs_own_watch(request: &Request) -> bool {
    request.was_browsed && request.reply_to.kind == ReplyKind::Temporary
}

impl Tracker {
    /// The addresses that sources should watch, if they may have changed since the last call.
    pub fn take_watch_list(&mut self) -> Option<WatchList> {
        if std::mem::take(&mut self.watch_list.is_unanswered_in_doubt)
            || self.watch_list.is_outdated
        {
            let has_unanswered = self.index.requests.values().any(|held| !held.is_answered());
            self.watch_list.is_outdated |=
                std::mem::replace(&mut self.watch_list.has_unanswered, has_unanswered)
                    != has_unanswered;
        }
        if !std::mem::take(&mut self.watch_list.is_outdated) {
            return None;
        }

        let confirmed = self.routes.active().filter(|route| route.is_confirmed);
        let mut watch_list = WatchList {
            routes: self.routes.active().map(|route| route.address.clone()).collect(),
            confirmed: confirmed.map(|route| route.address.clone()).collect(),
            has_unanswered: self.watch_list.has_unanswered,
            all_temporary: self.taps_temporary,
            ..WatchList::default()
        };

        let mut left_out = self.add_temporary_addresses(&mut watch_list);
        left_out.extend(self.add_shared_addresses(&mut watch_list));
        let known = std::mem::replace(&mut self.watch_list.left_out, left_out.len());
        for address in left_out.iter().skip(known) {
            let now = Interval::instant(self.polled_at);
            self.evidence.overflows.record(Bound::ReplyAddresses, Some(address), now);
        }
        Some(watch_list)
    }

    /// Adds the temporary reply addresses, those of undecided flows first and by deadline. Returns
    /// the addresses of the undecided flows that do not fit.
    fn add_temporary_addresses(&self, watch_list: &mut WatchList) -> Vec<Name> {
        let waiting = self.index.requests.values().filter(|held| {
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
            if watch_list.replies.len() < self.limits.temporary_reply_addresses {
                watch_list.replies.insert(address.clone(), ReplyKind::Temporary);
            } else if !is_decided && !watch_list.replies.contains_key(address) {
                left_out.push(address.clone());
            }
        }
        left_out
    }

    /// Adds the shared reply addresses. Returns the addresses that have requests and do not fit.
    fn add_shared_addresses(&self, watch_list: &mut WatchList) -> Vec<Name> {
        let mut shared = self.reply_addresses.shared();
        for (address, kind, routes, has_generated_name) in
            shared.by_ref().take(self.limits.shared_reply_addresses)
        {
            let routes = routes.iter().map(|route| &self.routes[*route]);
            let routes =
                routes.filter(|it| !(it.is_retired || has_generated_name && self.taps_temporary));
            watch_list
                .reply_links
                .extend(routes.map(|route| (route.address.clone(), address.clone())));
            watch_list.replies.entry(address.clone()).or_insert(kind);
        }
        let awaited =
            shared.filter(|(address, ..)| !self.reply_addresses.requests(address).is_empty());
        awaited.map(|(address, ..)| address.clone()).collect()
    }
}
