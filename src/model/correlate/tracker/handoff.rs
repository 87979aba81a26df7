//! Moves the flows of a shard from its old owner to its new one.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Change, Progress, Tracker};
use crate::model::bounds::Bound;
use crate::model::cluster::ShardKey;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::route_table::RouteIndex;
use crate::model::correlate::verdict::Verdict;
use crate::model::{FlowId, Reason, TimeDelta, Timestamp};

const CLOSED_MEMORY: TimeDelta = TimeDelta::minutes(1);
/// How long a message that is found again waits for its flow to be handed over.
const HANDOFF_TIME: TimeDelta = TimeDelta::seconds(3);

/// What one member holds of the shards of another. Each message comes with its last verdict.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardState {
    pub requests: Vec<(Request, Option<Verdict>)>,
    pub replies: Vec<(Reply, Option<Verdict>)>,
    /// The messages of answered flows. Those stay where they are stored.
    pub closed: Vec<(FlowId, ShardKey)>,
}

/// An estate that has left memory. Its rows stay until the new owner has it, so a crash loses nothing.
#[derive(Debug, Default)]
pub struct PendingHandoff {
    pub shard_state: ShardState,
    pub rows: Vec<(FlowId, u64)>,
}

impl PendingHandoff {
    /// Returns the verdict that travels with a message.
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
    pub fn has(&mut self, id: FlowId, seen_at: Timestamp) -> bool {
        let known = if self.0.is_empty() { None } else { self.0.get_mut(&id) };
        known.map(|(_, last_seen)| *last_seen = seen_at.max(*last_seen)).is_some()
    }

    pub fn forget_old(&mut self, now: Timestamp) {
        self.0.retain(|_, (_, last_seen)| now - *last_seen < CLOSED_MEMORY);
    }
}

impl Tracker {
    /// Takes out all that `new_owner_of` gives to another member. It must follow a poll.
    pub fn export_shards(
        &mut self,
        new_owner_of: impl Fn(ShardKey) -> Option<usize>,
    ) -> HashMap<usize, PendingHandoff> {
        let (mut handoffs, broker) =
            (HashMap::<usize, PendingHandoff>::default(), self.broker.clone());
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
            let (Some(held), handoff) =
                (self.index.remove_reply(id), handoffs.entry(new_owner).or_default())
            else {
                continue;
            };
            self.reply_addresses.remove_reply(&held);
            self.changes.extend(held.progress.saved_as.map(|_| Change::Kept(id, None)));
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
            let (Some((held, _)), handoff) =
                (self.index.remove_request(id), handoffs.entry(new_owner).or_default())
            else {
                continue;
            };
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
            new_owner_of(*key)
                .map(|new_owner| {
                    handoffs.entry(new_owner).or_default().shard_state.closed.push((*id, *key))
                })
                .is_none()
        });
        handoffs
    }

    /// Has the store drop the rows of a bequest. One that was not taken is then inherited here.
    pub fn drop_rows(&mut self, rows: Vec<(FlowId, u64)>) {
        for (id, row) in rows {
            self.changes.push(Change::HandedOff { id, row });
            // It may have been found again meanwhile, and be taken for stored.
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
            self.drop_second_event(id);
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
            self.progress(id).into_iter().for_each(|it| it.imported = verdict.or(it.imported));
        }
    }

    /// Forgets a message that was seen here after another member had finished its flow.
    fn drop_second_event(&mut self, id: FlowId) {
        let is_unanswered = self.index.requests.get(&id).is_some_and(|it| !it.is_answered());
        let is_orphan = self.index.replies.get(&id).is_some_and(|it| it.answered.is_empty());
        if is_unanswered || is_orphan {
            let reported = self.progress(id).and_then(|progress| progress.reported.take());
            self.changes.extend(reported.map(|it| Change::HandedOff { id, row: it.row }));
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
        // Readers forward a route's messages as replies only once they know that it takes any.
        if is_new_link && self.routes.find(&request.reply_to.address).is_some() {
            self.reply_addresses
                .doubt_through(&request.reply_to.address, request.last_seen + HANDOFF_TIME);
        }
        // A second reader that lags may bring up a flow that is finished and forgotten.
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

    /// Until when the first report of a request must wait, as its shard has only just come here.
    pub(super) fn awaits_handoff(&self, request: &Request) -> Option<Timestamp> {
        let routing_gaps = self.routing_gaps.as_ref().filter(|_| request.was_browsed)?;
        let held_after =
            routing_gaps.held_after(ShardKey::new(&self.broker, &request.reply_to.address));
        Some((held_after + self.grace).min(request.sent.latest + HANDOFF_TIME))
    }
}
