//! Moves the flows of a shard from its old owner to its new one.
//!
//! The old owner takes the flows out of memory with `export_shards` and sends them. The new owner
//! merges them, in `import_shards`, with whatever it has seen itself. The old owner then calls
//! `drop_rows`, and imports the flows again if the handoff failed.
//!
//! Invariants:
//!
//! - The old owner's rows stay in its store until the handoff has ended, so a crash loses no flow.
//! - An answered flow stays where it is stored. Only its ids move, so that the new owner does not
//!   make a second flow if it sees the same messages.
//! - A verdict moves with its flow, so that it is not counted or exported twice.
//! - A request that was handed off may have a reply that the new owner never saw, so the lack of a
//!   reply does not prove its failure.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Change, Progress, Tracker};
use crate::model::bounds::Bound;
use crate::model::cluster::ShardKey;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::RouteIndex;
use crate::model::correlate::verdict::Verdict;
use crate::model::{FlowId, Reason, TimeDelta, Timestamp};

/// How long a message that another member has finished is remembered after it was last seen.
const CLOSED_MEMORY: TimeDelta = TimeDelta::minutes(1);
/// How long a message that is found again waits for the handoff of its flow.
const HANDOFF_TIME: TimeDelta = TimeDelta::seconds(3);

/// The messages that one member hands off to another, each with its last verdict.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardState {
    pub requests: Vec<(Request, Option<Verdict>)>,
    pub replies: Vec<(Reply, Option<Verdict>)>,
    /// The ids of the messages of answered flows, which stay where they are stored.
    pub closed: Vec<(FlowId, ShardKey)>,
}

/// Flows that have left memory for a handoff. Their rows stay in the store until the new owner has
/// the flows, so a crash loses nothing.
#[derive(Debug, Default)]
pub struct PendingHandoff {
    pub shard_state: ShardState,
    pub rows: Vec<(FlowId, u64)>,
}

impl PendingHandoff {
    /// Records the message's row, if it has one, and returns the verdict to send with the message.
    fn note(&mut self, id: FlowId, progress: &Progress) -> Option<Verdict> {
        self.rows.extend(progress.reported.map(|reported| (id, reported.row)));
        let reported = progress.reported.map(|reported| reported.verdict);
        reported.filter(|verdict| *verdict != Verdict::AWAITING).or(progress.imported)
    }
}

/// The messages whose flows another member has finished, each with when it was last seen.
#[derive(Debug, Default)]
pub struct FinishedElsewhere(HashMap<FlowId, (ShardKey, Timestamp)>);

impl FinishedElsewhere {
    /// Whether another member has finished the message's flow. If so, updates when it was last
    /// seen.
    pub fn has(&mut self, id: FlowId, seen_at: Timestamp) -> bool {
        let known = if self.0.is_empty() { None } else { self.0.get_mut(&id) };
        let Some((_, last_seen)) = known else { return false };
        *last_seen = seen_at.max(*last_seen);
        true
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.0.retain(|_, (_, last_seen)| now - *last_seen < CLOSED_MEMORY);
    }
}

impl Tracker {
    /// Removes the messages that `new_owner_of` assigns to other members, and returns them by new
    /// owner. Must be called right after a poll.
    pub fn export_shards(
        &mut self,
        new_owner_of: impl Fn(ShardKey) -> Option<usize>,
    ) -> HashMap<usize, PendingHandoff> {
        let mut handoffs = HashMap::<usize, PendingHandoff>::default();
        let broker = self.broker.clone();
        let foreign = |id: &FlowId, address: &str| {
            let key = ShardKey::new(&broker, address);
            new_owner_of(key).map(|new_owner| (*id, key, new_owner))
        };
        let is_finished = |progress: &Progress| {
            progress.reported.is_some_and(|it| it.verdict.state.is_answered())
        };

        let replies = self.index.replies.iter().filter_map(|(id, held)| {
            let found = foreign(id, &held.reply.address)?;
            let mut answered = held.answered.iter().map(|id| &self.index.requests[id].progress);
            Some((found, !held.answered.is_empty() && answered.all(is_finished)))
        });
        for ((id, key, new_owner), is_spent) in replies.collect::<Vec<_>>() {
            let handoff = handoffs.entry(new_owner).or_default();
            let Some(held) = self.index.remove_reply(id) else { continue };
            self.reply_addresses.remove_reply(&held);
            if held.progress.saved_as.is_some() {
                self.changes.push(Change::Kept(id, None));
            }
            if is_spent {
                handoff.shard_state.closed.push((id, key));
            } else {
                let verdict = handoff.note(id, &held.progress);
                handoff.shard_state.replies.push((held.reply, verdict));
            }
        }

        let requests = self.index.requests.iter();
        let requests =
            requests.filter_map(|(id, held)| foreign(id, &held.request.reply_to.address));
        for (id, key, new_owner) in requests.collect::<Vec<_>>() {
            let handoff = handoffs.entry(new_owner).or_default();
            let Some((held, _)) = self.index.remove_request(id) else { continue };
            self.reply_addresses.remove_request(&held.request);
            self.routes.note_request_forgotten(held.route);
            self.watch_list.note_change(&held.request);
            if is_finished(&held.progress) {
                handoff.shard_state.closed.push((id, key));
            } else {
                let verdict = handoff.note(id, &held.progress);
                handoff.shard_state.requests.push((held.request, verdict));
            }
        }

        self.closed.0.retain(|id, (key, _)| {
            let Some(new_owner) = new_owner_of(*key) else { return true };
            handoffs.entry(new_owner).or_default().shard_state.closed.push((*id, *key));
            false
        });
        handoffs
    }

    /// Deletes the local rows of flows that were sent to another member. If the handoff failed, the
    /// caller imports those flows again, and they get new rows.
    pub fn drop_rows(&mut self, rows: Vec<(FlowId, u64)>) {
        for (id, row) in rows {
            self.changes.push(Change::HandedOff { id, row });
            // The message may have been found again during the handoff, and would wrongly count as
            // stored.
            if let Some(again) = self.progress(id).and_then(|progress| progress.reported.take()) {
                self.changes.push(Change::HandedOff { id, row: again.row });
                self.mark(id);
            }
        }
    }

    pub fn import_shards(&mut self, shard_state: ShardState, now: Timestamp) {
        for (id, key) in shard_state.closed {
            if self.closed.0.len() < self.limits.finished_elsewhere {
                self.closed.0.insert(id, (key, now));
            } else {
                self.evidence.add_overflow(Bound::FinishedElsewhere, None, now);
            }
            self.drop_finished_elsewhere(id);
        }

        for (request, verdict) in shard_state.requests {
            let id = request.id;
            let is_new = !self.index.requests.contains_key(&request.id);
            let route = self.routes.admit_for_open_flow(&request.address);
            self.add_request(request, route);
            if let Some(progress) = self.progress(id) {
                progress.was_handed_off |= is_new;
                progress.imported = verdict.or(progress.imported);
            }
        }

        for (reply, verdict) in shard_state.replies {
            let id = reply.id;
            self.add_reply(reply);
            if let Some(progress) = self.progress(id) {
                progress.imported = verdict.or(progress.imported);
            }
        }
    }

    /// Forgets a message that was seen here after another member had finished its flow.
    fn drop_finished_elsewhere(&mut self, id: FlowId) {
        let is_unanswered = self.index.requests.get(&id).is_some_and(|it| !it.is_answered());
        let is_orphan = self.index.replies.get(&id).is_some_and(|it| it.answered.is_empty());
        if is_unanswered || is_orphan {
            let reported = self.progress(id).and_then(|progress| progress.reported.take());
            if let Some(reported) = reported {
                self.changes.push(Change::HandedOff { id, row: reported.row });
            }
            self.forget_request(id);
            self.forget_reply(id);
        }
    }

    /// Whether a request that is new here may have a reply that will not be joined to it.
    pub(super) fn may_be_answered_already(
        &mut self,
        request: &Request,
        route: RouteIndex,
        is_new_link: bool,
    ) -> bool {
        // Readers forward a route's messages as replies only once they know that the route is also
        // a reply address.
        if is_new_link && self.routes.find(&request.reply_to.address).is_some() {
            self.reply_addresses
                .doubt_through(&request.reply_to.address, request.last_seen + HANDOFF_TIME);
        }

        // A second reader that lags may report a request whose flow is finished and evicted.
        let sent = request.sent.estimate();
        let is_overdue = request.deadline(self.routes[route].timeout).at < self.polled_at;
        self.log.is_none()
            && is_overdue
            && self.forgotten.get(&route).is_some_and(|it| it.contains(sent))
    }

    /// Why a reply to `address` that was sent from `since` on may have gone to another member.
    pub(super) fn shard_doubt(&self, address: &str, since: Timestamp) -> Option<Reason> {
        self.routing_gaps.as_ref()?.since(ShardKey::new(&self.broker, address), since)
    }

    /// The time until which a browsed request's first report must wait, because its shard has only
    /// just moved to this member.
    pub(super) fn awaits_handoff(&self, request: &Request) -> Option<Timestamp> {
        let routing_gaps = self.routing_gaps.as_ref().filter(|_| request.was_browsed)?;
        let held_after =
            routing_gaps.held_after(ShardKey::new(&self.broker, &request.reply_to.address));
        Some((held_after + self.grace).min(request.sent.latest + HANDOFF_TIME))
    }
}
