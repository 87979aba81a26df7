//! Builds the flow of a reply that answers no known request.

use super::Tracker;
use crate::model::correlate::request::Reply;
use crate::model::flow::{Labels, ReplyKind, ReplyTo};
use crate::model::{Flow, Interval, Reason, State, TimeDelta};

/// How far before an orphan reply its request is looked for, on a route with no declared deadline.
const ORPHAN_LOOKBACK: TimeDelta = TimeDelta::seconds(30);

impl Tracker {
    /// Builds the flow of an orphan reply. Returns `None` if its address belongs to no route, or if
    /// its request may be in an unread part of a log.
    pub(super) fn describe_orphan(&self, reply: &Reply) -> Option<Flow> {
        let (kind, learnt) = self.reply_addresses.kind_and_routes(&reply.address);
        let mut routes = learnt.to_vec();
        let mut is_declared = false;
        for rule in self.routes.rules.replying_to(&reply.address) {
            is_declared = true;
            let all = self.routes.all();
            routes.extend(
                all.filter(|(_, route)| rule.request.matches(&route.address)).map(|(n, _)| n),
            );
        }
        routes.sort_unstable();
        routes.dedup();
        if routes.is_empty() && !is_declared {
            return None;
        }

        let sent_at = reply.sent.estimate();
        let since = |index: usize| sent_at - self.routes[index].timeout.unwrap_or(ORPHAN_LOOKBACK);
        let was_watched = |index: &usize| {
            self.saw_all_sent_to(
                &self.routes[*index].address,
                Interval::new(since(*index), sent_at),
            )
        };
        let saw_all_on = |index: &usize| {
            was_watched(index)
                && self.routes_changed_at < since(*index)
                && self.shard_doubt(&reply.address, since(*index)).is_none()
                && self.forgotten.get(index).is_none_or(|sent| sent.through < since(*index))
        };
        // The reply's request may be in a part of the log that is not read, or not yet.
        if self.profile.is_resumable() && !routes.iter().all(was_watched) {
            return None;
        }

        let reason = if reply.keys.iter().all(|key| self.index.is_overflowed(*key))
            || self.reply_addresses.has_hidden_ids(&reply.address)
        {
            Reason::UnjoinableIds
        } else if kind != ReplyKind::Temporary
            && !routes.is_empty()
            && routes.iter().all(saw_all_on)
        {
            // A temporary queue is left out: its owner may use it for calls that are not traced.
            Reason::NoSuchRequest
        } else {
            Reason::RequestNotCaptured
        };
        Some(Flow {
            id: reply.id,
            request_address: (routes.len() == 1).then(|| self.routes[routes[0]].address.clone()),
            reply_to: ReplyTo { kind, address: reply.address.clone() },
            state: State::OrphanedReply,
            reason: Some(reason),
            correlation_id: reply.correlation_id.clone(),
            request_message_id: None,
            started_at: sent_at,
            deadline: None,
            replied_at: Some(sent_at),
            latency: None,
            matched_by: None,
            reply_count: 1,
            capture: reply.capture,
            trace: reply.trace.clone(),
            events: Vec::new(),
            labels: Labels::default(),
            producer: None,
            redeliveries: 0,
        })
    }
}
