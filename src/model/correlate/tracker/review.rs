//! Judges the messages that are marked or due, and reports those whose flow has changed.
//!
//! Evidence about an address, such as a completeness claim, marks no message. So a flow that such
//! evidence may still change is reviewed again on a timer, at growing intervals.
//!
//! A flow is reported only if its digest differs from that of its last report. After
//! `SETTLING_TIME` a verdict is settled, and only a state of a higher rank replaces it.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use super::describe::Described;
use super::{Change, FlowChange, Progress, Reported, Tracker};
use crate::model::correlate::join::Ids;
use crate::model::correlate::verdict::{LOG_READ_TIMEOUT, Verdict};
use crate::model::flow::Capture;
use crate::model::{Flow, FlowId, State, TimeDelta, Timestamp};

/// How long a tapped request's first report is held back. Most are answered within this time, and
/// are then written once instead of twice.
const FIRST_REPORT_DELAY: TimeDelta = TimeDelta::seconds(1);
/// A request that was sent this long before a crash may not have reached the store.
pub const UNSTORED_TIME: TimeDelta = TimeDelta(FIRST_REPORT_DELAY.0 * 3 / 2);
/// After this a verdict no longer rests on evidence in memory, and only a stronger one replaces it.
const SETTLING_TIME: TimeDelta = TimeDelta::minutes(1);
const SHORTEST_RECHECK: TimeDelta = TimeDelta::millis(100);
const LONGEST_RECHECK: TimeDelta = TimeDelta::seconds(30);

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
        let has_arrived = held
            .last_answer()
            .is_some_and(|answer| !self.reply_of(answer).transit.is_pending_at(Timestamp::MAX));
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

        let Described { mut flow, end, unread } = self.describe_request(held, now);
        // A reply whose outcome is not known ends the wait all the same.
        let is_answered = flow.replied_at.is_some();
        // A late sign of life moves an assumed deadline, but a flow does not go back to waiting.
        let has_late_sign = held.is_answered() || request.handling().active_at().is_some();
        if flow.state == State::AwaitingReply && has_late_sign && held.progress.has_verdict() {
            return Some(recheck(now, end, end));
        }
        if let Some(settled) = settled_verdict(&held.progress, flow.state, now) {
            if settled.state.is_answered() && !is_answered {
                return Some(now + LONGEST_RECHECK);
            }
            flow.state = settled.state;
            flow.reason = settled.reason;
        }

        let first_seen = request.sent.noticed();
        let mut may_reappear = Ids::new();
        let again_at = match flow.state {
            State::Completed | State::ErrorReply => None,
            State::Unknown if is_answered => None,
            State::AwaitingReply if unread.is_some() => Some(end + LOG_READ_TIMEOUT),
            // On a log only a new record can change a proven state, and that marks the request.
            state if self.log.is_some() && state.rank() > State::Unknown.rank() => None,
            _ => Some(recheck(now, end, end.max(first_seen))),
        };

        let may_be_found_again = request.was_browsed || (!is_answered && self.log.is_none());
        if may_be_found_again {
            may_reappear.push(id);
        }
        let answers = held.answers.iter().map(|answer| self.reply_of(answer));
        may_reappear.extend(answers.filter(|reply| reply.was_browsed).map(|reply| reply.id));

        let held = self.index.requests.get_mut(&id)?;
        if let Some((log, topic)) = self.log.as_mut().zip(unread)
            && !std::mem::replace(&mut held.progress.waits_for_log, true)
        {
            log.wait(&topic, end, id);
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
        let stayed = held.reply.capture != Capture::Sample
            || (was_browsed
                && held.reply.last_seen >= due
                && !self.reply_addresses.is_forgotten(&held.reply));
        // The publication of a reply that was seen only as it was delivered came long before, or
        // before the tap.
        let is_only_delivered = held.reply.capture != Capture::Sample
            && held.reply.transit.delivered_after.is_some()
            && held.reply.sent.earliest.is_none();
        if held.reply.is_also_request || !stayed || is_only_delivered {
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
