//! Pairs replies with requests by the ids that they share.
//!
//! Either side may be seen first, and applications reuse correlation ids, so the first match may be
//! the wrong one. Messages that share an id form a small group. Whenever one of them changes, the
//! whole group is paired again in the order in which it was sent, so the order in which it was seen
//! cannot matter.
//!
//! Invariants:
//!
//! - Pairs are symmetric: a request's `answers` lists a reply just when that reply's `answered`
//!   lists the request.
//! - A reply answers at most one request on each route, and one branch of a fan-out if that is known.
//! - A pair by id takes precedence over a pair by destination.
//! - The work for one message is bounded. A key that too many messages share overflows and joins
//!   nothing, and the search for a group stops at a fixed size.

use std::collections::hash_map::Entry;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::fan_out;
use super::key_bucket::KeyBucket;
use super::request::{Reply, Request};
use super::route_table::RouteIndex;
use crate::model::call::Outcome;
use crate::model::correlate::key_bucket::{MAX_SHARING_AN_ID, Side};
use crate::model::flow::MatchedBy;
use crate::model::time_bounds::Clock;
use crate::model::{BrokerMessageKey, FlowId, TimeDelta, Timestamp};

/// A caller's next request can follow a reply this closely, so that their times cannot say which
/// came first.
const NEAR_SIMULTANEOUS: TimeDelta = TimeDelta::millis(50);

pub type Ids = SmallVec<[FlowId; 2]>;

#[derive(Debug)]
pub struct HeldRequest<T> {
    pub request: Request,
    pub route: RouteIndex,
    pub deadline: Timestamp,
    pub expect_replies: u32,
    /// The replies to this request, in the order in which they were sent.
    pub answers: SmallVec<[Answer; 1]>,
    pub progress: T,
}

impl<T> HeldRequest<T> {
    pub fn is_answered(&self) -> bool {
        self.last_answer().is_some()
    }

    pub fn final_answers(&self) -> impl Iterator<Item = &Answer> {
        self.answers.iter().filter(|answer| answer.outcome.is_final())
    }

    /// The last of the replies that the request expects. Replies that may be another branch's count
    /// only once there are enough of them for every such branch.
    pub fn last_answer(&self) -> Option<&Answer> {
        let mut counted = 0;
        let mut shared = 0_u8;
        self.final_answers().find(|answer| {
            shared += u8::from(answer.branches > 1);
            if answer.branches == 1 || shared >= answer.branches {
                shared -= if answer.branches > 1 { answer.branches } else { 0 };
                counted += 1;
            }
            counted >= self.expect_replies
        })
    }

    /// The expected reply that decides the outcome: an error if there is one, else an unreadable
    /// reply. Returns `None` if the replies differ and it is not known which one is this request's.
    pub fn deciding_answer(&self) -> Option<&Answer> {
        let last = self.last_answer()?;
        let earlier = || self.final_answers().take_while(|it| it.reply != last.reply);
        if earlier().any(|it| it.branches > 1 && it.outcome != last.outcome) {
            return None;
        }
        let weight = |it: &&Answer| (it.outcome == Outcome::Error, it.outcome != Outcome::Success);
        earlier().chain([last]).max_by_key(weight)
    }
}

/// A reply, as one request sees it.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub reply: FlowId,
    pub matched_by: MatchedBy,
    pub outcome: Outcome,
    /// How many branches of a fan-out the reply may belong to. 1 if it is surely this request's.
    pub branches: u8,
}

#[derive(Debug)]
pub struct HeldReply<T> {
    pub reply: Reply,
    /// The requests that this reply answers. Empty for an orphan reply.
    pub answered: Ids,
    pub progress: T,
}

/// The messages whose pairing may have changed.
#[derive(Debug, Default)]
pub struct Group {
    pub requests: Ids,
    pub replies: Ids,
}

/// The requests and replies in memory. `T` is whatever the owner keeps beside each.
#[derive(Debug, Default)]
pub struct JoinIndex<T> {
    pub requests: HashMap<FlowId, Box<HeldRequest<T>>>,
    pub replies: HashMap<FlowId, Box<HeldReply<T>>>,
    buckets: HashMap<u64, KeyBucket>,
    /// The requests by the broker's own id, which is all that a dead letter or an expiry may give.
    located: HashMap<BrokerMessageKey, Ids>,
}

impl<T> JoinIndex<T> {
    /// Files a message under one of its keys. Returns whether any other message has that key.
    pub fn add_key(&mut self, key: u64, side: Side, id: FlowId) -> bool {
        let bucket = self.buckets.entry(key).or_default();
        bucket.add(side, id);
        bucket.count() > 1
    }

    fn unindex(&mut self, key: u64, side: Side, id: FlowId) {
        let Entry::Occupied(mut entry) = self.buckets.entry(key) else {
            return;
        };
        entry.get_mut().remove(side, id);
        if entry.get().count() == 0 {
            entry.remove();
        }
    }

    pub fn locate(&mut self, key: BrokerMessageKey, id: FlowId) {
        self.located.entry(key).or_default().push(id);
    }

    pub fn requests_at(&self, key: BrokerMessageKey) -> Ids {
        self.located.get(&key).cloned().unwrap_or_default()
    }

    pub fn is_overflowed(&self, key: u64) -> bool {
        self.buckets.get(&key).is_some_and(KeyBucket::is_overflowed)
    }

    /// Returns the answered requests under a key whose bucket is filling up. Evicting them keeps
    /// the id usable when an application reuses it for one call after another.
    pub fn evictable_requests(&self, key: u64) -> Ids {
        match self.buckets.get(&key).map(KeyBucket::requests) {
            Some(requests) if requests.len() >= MAX_SHARING_AN_ID / 4 => {
                requests.iter().copied().filter(|id| self.requests[id].is_answered()).collect()
            }
            _ => Ids::new(),
        }
    }

    /// Removes a request, and gives it back with the replies that now answer nothing.
    pub fn remove_request(&mut self, id: FlowId) -> Option<(Box<HeldRequest<T>>, Ids)> {
        let held = self.requests.remove(&id)?;
        for key in &held.request.keys {
            self.unindex(key.hash, Side::Request, id);
        }
        for key in &held.request.message_keys {
            if let Entry::Occupied(mut ids) = self.located.entry(*key) {
                ids.get_mut().retain(|other| *other != id);
                if ids.get().is_empty() {
                    ids.remove();
                }
            }
        }

        let mut spent = Ids::new();
        for Answer { reply: reply_id, .. } in &held.answers {
            if let Some(reply) = self.replies.get_mut(reply_id) {
                reply.answered.retain(|answered| *answered != id);
                if reply.answered.is_empty() {
                    spent.push(*reply_id);
                }
            }
        }
        Some((held, spent))
    }

    pub fn remove_reply(&mut self, id: FlowId) -> Option<Box<HeldReply<T>>> {
        self.unpair(id);
        let held = self.replies.remove(&id)?;
        for key in &held.reply.keys {
            self.unindex(*key, Side::Reply, id);
        }
        Some(held)
    }

    /// Pairs again every message that shares an id, directly or through others, with this one.
    pub fn rejoin(&mut self, side: Side, id: FlowId) -> Group {
        let mut group = self.group_of(side, id);
        group.replies.retain(|id| {
            let keys = &self.replies[id].reply.keys;
            // A reply with no usable id keeps its current pairing.
            keys.iter().any(|key| !self.is_overflowed(*key))
        });
        group.replies.sort_unstable_by_key(|id| self.sending_order(*id));
        for reply_id in &group.replies {
            group.requests.extend(self.unpair(*reply_id));
        }

        // Pairing by destination gets only the requests that ids leave unanswered, so undo it too.
        let answers = group.requests.iter().flat_map(|id| &self.requests[id].answers);
        let by_destination = answers.filter(|it| it.matched_by == MatchedBy::Destination);
        let undone: Ids = by_destination.map(|answer| answer.reply).collect();
        for reply_id in &undone {
            self.unpair(*reply_id);
        }

        for reply_id in &group.replies {
            for (request_id, kind, branches) in
                self.requests_answered_by(&self.replies[reply_id].reply)
            {
                self.pair(request_id, *reply_id, kind, branches);
            }
        }
        group.replies.extend(undone);
        group
    }

    fn group_of(&self, side: Side, id: FlowId) -> Group {
        let mut group = Group::default();
        match side {
            Side::Request => group.requests.push(id),
            Side::Reply => group.replies.push(id),
        }

        let mut requests_done = 0;
        let mut replies_done = 0;
        let mut keys_done = SmallVec::<[u64; 8]>::new();
        // Ids can chain messages without end, as when each request echoes the last reply's id.
        while requests_done + replies_done < MAX_SHARING_AN_ID * 4 {
            let keys: SmallVec<[u64; 4]> = if let Some(id) = group.requests.get(requests_done) {
                requests_done += 1;
                self.requests[id].request.keys.iter().map(|key| key.hash).collect()
            } else if let Some(id) = group.replies.get(replies_done) {
                replies_done += 1;
                self.replies[id].reply.keys.iter().copied().collect()
            } else {
                break;
            };
            for key in keys {
                if !keys_done.contains(&key)
                    && let Some(bucket) = self.buckets.get(&key)
                {
                    keys_done.push(key);
                    add_missing(&mut group.requests, bucket.requests());
                    add_missing(&mut group.replies, bucket.replies());
                }
            }
        }
        group
    }

    pub fn sending_order(&self, reply_id: FlowId) -> (Timestamp, FlowId) {
        (self.replies[&reply_id].reply.sent.estimate(), reply_id)
    }

    /// The requests that `reply` answers, at most one on each route, each with the number of
    /// branches that the reply may belong to. A request that is forwarded is two flows.
    fn requests_answered_by(&self, reply: &Reply) -> SmallVec<[(FlowId, MatchedBy, u8); 2]> {
        let mut candidates = SmallVec::<[(&HeldRequest<T>, MatchedBy); 2]>::new();
        for key in &reply.keys {
            let Some(requests) = self.buckets.get(key).map(KeyBucket::requests) else { continue };
            for held in requests.iter().map(|id| &*self.requests[id]) {
                let kinds = held.request.keys.iter().filter(|own| own.hash == *key);
                let kind = kinds.map(|own| own.kind).min().unwrap_or(MatchedBy::CorrelationId);
                // Correlation ids get reused, so an old reply must not answer a new request.
                if kind == MatchedBy::MessageId || could_answer(reply, &held.request) {
                    candidates.push((held, kind));
                }
            }
        }

        let replied_at = reply.sent.estimate();
        candidates.sort_unstable_by_key(|(held, kind)| {
            let sent = held.request.sent.estimate();
            let is_in_flight = !held.is_answered() && replied_at <= held.deadline;
            let age_order = if is_in_flight { sent.since_epoch() } else { Timestamp::EPOCH - sent };
            let sent_afterwards = sent > replied_at;
            let preference = (*kind, sent_afterwards, !is_in_flight, held.is_answered(), age_order);
            (held.route, preference, held.request.id)
        });
        candidates.dedup_by_key(|(held, _)| held.route);
        if let [(held, kind)] = candidates[..] {
            return smallvec::smallvec![(held.request.id, kind, 1)];
        }
        let requests = candidates.iter().map(|(held, _)| (&held.request, held.is_answered()));
        let shares = fan_out::shares(reply, &requests.collect::<SmallVec<[_; 2]>>());
        let answered = candidates.iter().zip(shares).filter(|(_, branches)| *branches > 0);
        answered.map(|((held, kind), branches)| (held.request.id, *kind, branches)).collect()
    }

    /// The request that a reply with no usable id must answer, if only one of `requests` can be
    /// waiting for it.
    pub fn sole_waiting(&self, requests: &[FlowId], reply: &Reply) -> Option<FlowId> {
        let replied_at = reply.sent.estimate();
        let mut waiting = requests.iter().map(|id| &self.requests[id]).filter(|held| {
            let request = &held.request;
            let is_next_call = request.sent.estimate() + NEAR_SIMULTANEOUS > replied_at
                && request.last_seen > reply.sent.latest + NEAR_SIMULTANEOUS;
            !held.is_answered() && could_answer(reply, request) && !is_next_call
        });
        let first = waiting.next()?;
        waiting.next().is_none().then_some(first.request.id)
    }

    pub fn pair(
        &mut self,
        request_id: FlowId,
        reply_id: FlowId,
        matched_by: MatchedBy,
        branches: u8,
    ) {
        let Some(held) = self.requests.get(&request_id) else { return };
        let order = self.sending_order(reply_id);
        let position = held.answers.partition_point(|it| self.sending_order(it.reply) < order);
        if let (Some(held), Some(reply)) =
            (self.requests.get_mut(&request_id), self.replies.get_mut(&reply_id))
        {
            let outcome = reply.reply.outcome_for(&held.request);
            held.answers
                .insert(position, Answer { reply: reply_id, matched_by, outcome, branches });
            reply.answered.push(request_id);
        }
    }

    /// Undoes a reply's pairing, and returns the requests that it answered.
    pub fn unpair(&mut self, reply_id: FlowId) -> Ids {
        let reply = self.replies.get_mut(&reply_id);
        let answered = reply.map(|reply| std::mem::take(&mut reply.answered)).unwrap_or_default();
        for request_id in &answered {
            if let Some(held) = self.requests.get_mut(request_id) {
                held.answers.retain(|answer| answer.reply != reply_id);
            }
        }
        answered
    }
}

fn could_answer(reply: &Reply, request: &Request) -> bool {
    let not_before =
        request.sent.early_estimate().max(request.last_undelivered.unwrap_or_default());
    // A log's partitions are read in no common order, and its times are those of two senders.
    request.sent.clock == Clock::Record || not_before <= reply.sent.latest
}

fn add_missing(all: &mut Ids, more: &[FlowId]) {
    for id in more {
        if !all.contains(id) {
            all.push(*id);
        }
    }
}
