//! Judges the messages that are marked or due, and reports those whose flow has changed.
//!
//! Evidence about an address, such as a completeness claim, marks no message. So a flow that such
//! evidence may still change is reviewed again on a timer, at growing intervals.
//!
//! A flow is reported only if its digest differs from that of its last report. After
//! `SETTLING_TIME` a verdict is settled, and only a state of a higher rank replaces it.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use super::{Change, FlowChange, Progress, Reported, Tracker};
use crate::model::correlate::join::{HeldRequest, Ids};
use crate::model::correlate::removal::Removal;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::verdict::{LOG_READ_TIMEOUT, Verdict, VerdictInput};
use crate::model::flow::{Capture, Event, EventKind, MatchedBy, ReplyKind, ReplyTo};
use crate::model::time_bounds::latency;
use crate::model::{Flow, FlowId, Interval, Reason, State, TimeDelta, Timestamp};

/// How long a tapped request's first report is held back. Most are answered within this time, and
/// are then written once instead of twice.
const FIRST_REPORT_DELAY: TimeDelta = TimeDelta::seconds(1);
/// A request that was sent this long before a crash may not have reached the store.
pub const UNSTORED_TIME: TimeDelta = TimeDelta(FIRST_REPORT_DELAY.0 * 3 / 2);
/// After this a verdict no longer rests on evidence in memory, and only a stronger one replaces it.
const SETTLING_TIME: TimeDelta = TimeDelta::minutes(1);
const SHORTEST_RECHECK: TimeDelta = TimeDelta::millis(100);
const LONGEST_RECHECK: TimeDelta = TimeDelta::seconds(30);
/// How far before an orphan reply its request is looked for, on a route with no declared deadline.
const ORPHAN_LOOKBACK: TimeDelta = TimeDelta::seconds(30);

impl Tracker {
    pub(super) fn review_marked_and_due(&mut self, now: Timestamp, next_row: &mut u64) {
        if std::mem::take(&mut self.review_all) {
            self.marked.extend(self.index.requests.keys());
        }

        while let Some(&Reverse((at, id))) = self.timers.peek()
            && at <= now
        {
            self.timers.pop();
            if let Some(progress) = self.progress(id)
                && progress.review_at.take_if(|wanted| *wanted == at).is_some()
            {
                self.marked.push(id);
            }
        }

        for id in std::mem::take(&mut self.marked) {
            let again_at = if self.index.requests.contains_key(&id) {
                self.review_request(id, now, next_row)
            } else {
                self.review_reply(id, now, next_row)
            };
            let Some(progress) = self.progress(id) else { continue };
            progress.is_marked = false;
            if let Some(at) = again_at
                && progress.review_at.is_none_or(|planned| at < planned)
            {
                progress.review_at = Some(at);
                self.timers.push(Reverse((at, id)));
            }
        }
    }

    /// Returns when the request should be reviewed again.
    fn review_request(
        &mut self,
        id: FlowId,
        now: Timestamp,
        next_row: &mut u64,
    ) -> Option<Timestamp> {
        let held = self.index.requests.get(&id)?;
        let request = &held.request;
        let has_arrived = self
            .answer(held)
            .is_some_and(|(reply, _)| !reply.transit.is_pending_at(Timestamp::MAX));
        let first_report_at = held.deadline.min(request.sent.noticed() + FIRST_REPORT_DELAY);
        let may_hold_back =
            !request.was_browsed && !held.progress.was_handed_off && !self.stores_all_at_once();
        if !has_arrived && may_hold_back && now < first_report_at {
            return Some(first_report_at);
        }
        let is_unreported =
            held.progress.reported.is_none() && !held.progress.was_handed_off && !self.is_closing;
        if let Some(until) =
            self.awaits_handoff(request).filter(|until| is_unreported && now < *until)
        {
            return Some(until);
        }

        let (mut flow, end) = self.describe_request(held, now);
        let is_answered = flow.state.is_answered();
        if let Some(settled) = settled_verdict(&held.progress, flow.state, now) {
            if settled.state.is_answered() && !is_answered {
                return Some(now + LONGEST_RECHECK);
            }
            flow.state = settled.state;
            flow.reason = settled.reason;
        }

        let first_seen = request.sent.noticed();
        let mut may_reappear = Ids::new();
        let is_unread = !is_answered && self.evidence.is_unread(&request.reply_to.address, end);
        let again_at = match flow.state {
            State::Completed => None,
            State::AwaitingReply if is_unread => Some(end + LOG_READ_TIMEOUT),
            // On a log only a new record can change a proven state, and that marks the request.
            state if self.log.is_some() && state.rank() > State::Unknown.rank() => None,
            _ => Some(recheck(now, end, end.max(first_seen))),
        };

        let may_be_found_again = request.was_browsed || (!is_answered && self.log.is_none());
        if may_be_found_again {
            may_reappear.push(id);
        }
        let answers = held.answers.iter().map(|(id, _)| &self.index.replies[id].reply);
        may_reappear.extend(answers.filter(|reply| reply.was_browsed).map(|reply| reply.id));

        let held = self.index.requests.get_mut(&id)?;
        if let Some(log) = self.log.as_mut().filter(|_| is_unread)
            && !std::mem::replace(&mut held.progress.waits_for_log, true)
        {
            log.wait(&held.request.reply_to.address, end, id);
        }
        if is_answered && !std::mem::replace(&mut held.progress.is_in_answered_list, true) {
            self.answered.push_back((now, id));
            if held.request.was_browsed || held.progress.reported.is_some() {
                self.watch_list.note_change(&held.request);
            }
        }
        if let Some((row, is_new)) = note_report(&mut held.progress, &flow, now, next_row) {
            let open = (!is_answered).then(|| Box::new(held.request.clone()));
            if is_new && !is_answered {
                self.watch_list.note_change(&held.request);
            }
            let imported = held.progress.imported.map(|verdict| verdict.state);
            let change = FlowChange { row, is_new, flow, first_seen, may_reappear, open, imported };
            self.changes.push(Change::Flow(Box::new(change)));
        }
        again_at
    }

    /// The last of the replies that a request expects.
    fn answer(&self, held: &HeldRequest<Progress>) -> Option<(&Reply, MatchedBy)> {
        let (id, kind) = held.answers.get((held.expect_replies as usize).saturating_sub(1))?;
        Some((&self.index.replies[id].reply, *kind))
    }

    /// Returns the request's current flow, and the time at which its caller stops waiting.
    fn describe_request(&self, held: &HeldRequest<Progress>, now: Timestamp) -> (Flow, Timestamp) {
        let request = &held.request;
        let route = &self.routes[held.route];
        let caller_left = self.evidence.caller_left(&request.reply_to);
        let deadline = held.deadline;
        let evidence = &self.evidence;
        let grace = self.grace;
        let is_delivered = |(reply, _): (&Reply, _)| !reply.transit.is_pending_at(deadline);
        let is_answered_in_time = self.answer(held).is_some_and(is_delivered);
        let shard_doubt = if is_answered_in_time { None } else { self.routing_doubt(held) };
        let removal = held.progress.removal.as_deref();
        let has_verdict = held.progress.reported.is_some_and(|it| it.verdict != Verdict::AWAITING);
        let input = VerdictInput {
            request,
            route,
            deadline,
            caller_left,
            removal,
            has_verdict,
            evidence,
            profile: self.profile,
            grace,
            shard_doubt,
        };

        let answer = self.answer(held);
        let timed = answer.filter(|(reply, _)| !input.clock_stepped_by(reply.sent.estimate()));
        let latency = timed.and_then(|(reply, _)| latency(&request.sent, &reply.sent));
        let verdict = match answer {
            Some((reply, _)) => input.judge_answered(reply, latency, now),
            None => input.judge_unanswered(|period| self.doubt(held, period), now),
        };

        let answer = answer.filter(|_| verdict.state.is_answered());
        let started_at = request.sent.estimate();
        let latency = answer.and(latency);
        let replied_at = answer.map(|(reply, _)| match latency {
            Some(latency) => started_at + latency.value,
            None => reply.sent.estimate().max(started_at),
        });

        let flow = Flow {
            id: request.id,
            request_address: Some(route.address.clone()),
            reply_to: request.reply_to.clone(),
            state: verdict.state,
            reason: verdict.reason,
            correlation_id: request.correlation_id.clone(),
            request_message_id: request.message_id.clone(),
            started_at,
            deadline: Some(request.deadline(held.progress.timeout)),
            replied_at,
            latency,
            matched_by: answer.map(|(_, kind)| kind),
            reply_count: held.answers.len() as u32,
            capture: request.capture,
            trace: request.trace.clone(),
            events: events(
                request,
                removal,
                caller_left.filter(|_| verdict.state != State::Completed),
            ),
        };
        (flow, input.end())
    }

    /// Why the request's reply may have gone to another member, if it may have.
    fn routing_doubt(&self, held: &HeldRequest<Progress>) -> Option<Reason> {
        let request = &held.request;
        let progress = &held.progress;
        // What was proven while the shard was here stays proven.
        if progress.reported.is_some_and(|it| {
            it.verdict.reason.is_some() && it.verdict.state.rank() > State::Unknown.rank()
        }) {
            return None;
        }
        let since = request.sent.early_estimate();
        self.shard_doubt(&request.reply_to.address, since)
            .or(progress.was_handed_off.then_some(Reason::ShardMoved))
    }

    /// Why the lack of a reply during `period` proves nothing about this request, if there is a
    /// reason.
    fn doubt(&self, held: &HeldRequest<Progress>, period: Interval) -> Option<Reason> {
        let request = &held.request;
        if held.progress.may_be_removed {
            return Some(Reason::ObservationsShed);
        }
        let lacks_id = !self.profile.sees_replies_without_id && request.keys.is_empty();
        if lacks_id || request.keys.iter().any(|key| self.index.is_overflowed(key.hash)) {
            return Some(Reason::UnjoinableIds);
        }
        // Until a pair is seen, the route may correlate in a way that we do not know.
        let ids_are_unreliable = request.has_hidden_id || !self.routes[held.route].is_confirmed;
        self.reply_addresses.doubt(&request.reply_to.address, period, ids_are_unreliable)
    }

    fn review_reply(
        &mut self,
        id: FlowId,
        now: Timestamp,
        next_row: &mut u64,
    ) -> Option<Timestamp> {
        let held = self.index.replies.get_mut(&id)?;
        if !held.answered.is_empty() {
            let row = held.progress.reported.take()?.row;
            self.changes.push(Change::Withdrawn { row });
            return None;
        }

        let held = &self.index.replies[&id];
        let first_seen = held.reply.sent.noticed();
        let was_browsed = held.reply.was_browsed;
        let due = first_seen + self.grace;
        // A reply that a browse finds only briefly is healthy traffic whose request was missed.
        let stayed = held.reply.capture == Capture::Tap
            || (was_browsed
                && held.reply.last_seen >= due
                && !self.reply_addresses.is_forgotten(&held.reply));
        if held.reply.is_also_request || !stayed {
            return None;
        }

        let is_final = held.progress.reported.is_some()
            && settled_verdict(&held.progress, State::OrphanedReply, now).is_some();
        if now >= due
            && !is_final
            && let Some(flow) = self.describe_orphan(&held.reply)
            && let Some(held) = self.index.replies.get_mut(&id)
            && let Some((row, is_new)) = note_report(&mut held.progress, &flow, now, next_row)
        {
            let may_reappear = was_browsed.then_some(id).into_iter().collect();
            let imported = held.progress.imported.map(|verdict| verdict.state);
            let change =
                FlowChange { row, is_new, flow, first_seen, may_reappear, open: None, imported };
            if let Some(log) = &mut self.log {
                log.touched.push(id);
            }
            self.changes.push(Change::Flow(Box::new(change)));
        }
        (now < due + SETTLING_TIME).then(|| recheck(now, due, due))
    }

    /// Builds the flow of an orphan reply. Returns `None` if its address belongs to no route, or if
    /// its request may be in an unread part of a log.
    fn describe_orphan(&self, reply: &Reply) -> Option<Flow> {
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
        })
    }
}

fn events(
    request: &Request,
    removal: Option<&Removal>,
    caller_left: Option<Timestamp>,
) -> Vec<Event> {
    let mut events = Vec::new();
    let mut add = |kind, at, detail| events.push(Event::new(kind, at, detail));
    if let Some(at) = request.first_undelivered {
        add(EventKind::SeenWaiting, at, None);
    }
    if let Some(delivery) = &request.delivery {
        let is_timed =
            request.transit.expects_delivery && request.transit.delivered_after.is_some();
        let kind = if is_timed { EventKind::Delivered } else { EventKind::SeenDelivered };
        add(kind, delivery.seen_at, delivery.consumer.clone());
    }
    if let Some(at) = caller_left {
        add(EventKind::CallerLeft, at, None);
    }
    match removal {
        Some(Removal::Expired { at }) => add(EventKind::Expired, *at, None),
        Some(Removal::DeadLettered { at, location }) => {
            let event = Event::new(EventKind::DeadLettered, *at, Some(location.to_string().into()));
            events.push(Event { dead_letter: Some(location.clone()), ..event });
        }
        None => {}
    }
    events
}

/// Returns the settled or imported verdict, if `proposed` does not rank high enough to replace it.
fn settled_verdict(progress: &Progress, proposed: State, now: Timestamp) -> Option<Verdict> {
    let settled = progress
        .reported
        .filter(|old| old.verdict != Verdict::AWAITING && now > old.since + SETTLING_TIME);
    let current = settled.map(|old| old.verdict).or(progress.imported);
    current.filter(|verdict| proposed.rank() <= verdict.state.rank())
}

/// The time of the next review: at `end`, and after that at intervals that grow from `due` on.
fn recheck(now: Timestamp, end: Timestamp, due: Timestamp) -> Timestamp {
    if now < end { end } else { now + ((now - due) / 4).clamp(SHORTEST_RECHECK, LONGEST_RECHECK) }
}

/// Records that `flow` is reported, and returns its row and whether the row is new. Returns `None`
/// if the flow has not changed since its last report.
fn note_report(
    progress: &mut Progress,
    flow: &Flow,
    now: Timestamp,
    next_row: &mut u64,
) -> Option<(u64, bool)> {
    let digest = foldhash::quality::FixedState::default().hash_one(flow);
    let verdict = Verdict { state: flow.state, reason: flow.reason };
    let previous = progress.reported;
    if previous.is_some_and(|previous| previous.digest == digest) {
        return None;
    }
    let row = previous.map_or_else(|| std::mem::replace(next_row, *next_row + 1), |old| old.row);
    let since = previous.filter(|old| old.verdict == verdict).map_or(now, |old| old.since);
    progress.reported = Some(Reported { row, verdict, since, digest });
    Some((row, previous.is_none()))
}
