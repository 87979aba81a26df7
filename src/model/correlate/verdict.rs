//! The rules that give a request its state and its reason.
//!
//! The agent can miss replies, so seeing none does not show that none was sent. A timeout needs one
//! of three proofs: the request expired, it was never delivered, or every message to its reply
//! address was seen. With no proof the state is `UNKNOWN`, and the reason names the blind spot.
//!
//! A flow stays `AWAITING_REPLY` until its caller stops waiting, and after that for as long as
//! evidence may still arrive: the grace period, or the time to read a log or a dead-letter queue.
//! Given a proof, the history of the consumers decides between `ORPHANED`, `RESPONDER_DROPPED` and
//! `TIMED_OUT`.
//!
//! The rules keep no state: a verdict depends only on a [`VerdictInput`] and the arguments.

use serde::{Deserialize, Serialize};

use super::evidence::{Evidence, Responders};
use super::request::{Reply, Request};
use crate::model::call::ReplyIs;
use crate::model::capture::profile::SourceProfile;
use crate::model::correlate::removal::Removal;
use crate::model::flow::{Capture, Latency, LatencySource, ReplyTo};
use crate::model::{GapCause, Interval, Name, Reason, State, TimeDelta, Timestamp};

/// The allowance for a tap's copy of a reply to reach the agent.
const COPY_DELAY: TimeDelta = TimeDelta::millis(250);
/// How long a verdict waits for a log to be read. Kafka lets a transaction stay open this long.
pub const LOG_READ_TIMEOUT: TimeDelta = TimeDelta::minutes(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub state: State,
    pub reason: Option<Reason>,
}

impl Verdict {
    pub const AWAITING: Self = Self { state: State::AwaitingReply, reason: None };
    const COMPLETED: Self = Self { state: State::Completed, reason: None };

    fn because(state: State, reason: Reason) -> Self {
        Self { state, reason: Some(reason) }
    }
}

/// One request and all that bears on it.
pub struct VerdictInput<'a> {
    pub request: &'a Request,
    /// The sender is known to wait for a reply.
    pub expects_reply: bool,
    pub deadline: Timestamp,
    /// The deadline is our own guess, so the caller may be waiting still.
    pub is_deadline_assumed: bool,
    /// The consumer history may still be on its way until this time, as it is after the start.
    pub consumers_due: Timestamp,
    pub caller_left: Option<Timestamp>,
    pub removal: Option<&'a Removal>,
    /// A verdict has been reported. A dead letter can amend it, but the flow does not go back to
    /// waiting for unread dead letters.
    pub has_verdict: bool,
    pub evidence: &'a Evidence,
    pub profile: SourceProfile,
    /// How long evidence may take to arrive.
    pub grace: TimeDelta,
    /// Why some messages of the request's shard may have gone to another member.
    pub shard_doubt: Option<Reason>,
}

impl VerdictInput<'_> {
    /// When the caller stopped waiting.
    pub fn end(&self) -> Timestamp {
        self.caller_left.map_or(self.deadline, |left| left.min(self.deadline))
    }

    /// The reply address or the fault address, if its log has not yet been read to the wait's end.
    pub fn unread_address(&self) -> Option<&Name> {
        let addresses = [&self.request.reply_to].into_iter().chain(self.request.fault_to());
        addresses.map(|it| &it.address).find(|it| self.evidence.is_unread(it, self.end()))
    }

    /// Whether the agent's clock stepped between the request and `time`, so that the wait has no
    /// known length.
    pub fn clock_stepped_by(&self, time: Timestamp) -> bool {
        let wait = Interval::new(self.request.sent.estimate(), time);
        self.evidence.has_gap(GapCause::ClockStepped, None, wait)
    }

    /// The verdict on a request whose last expected reply is `reply`.
    pub fn judge_answered(
        &self,
        reply: &Reply,
        latency: Option<Latency>,
        now: Timestamp,
    ) -> Verdict {
        let replied_at = match latency {
            Some(Latency {
                value, source: LatencySource::Broker | LatencySource::Wire, ..
            }) => self.request.sent.estimate() + value,
            _ => reply.sent.early_estimate(),
        };
        if self.clock_stepped_by(reply.sent.estimate().min(self.deadline)) {
            Verdict::COMPLETED
        } else if replied_at > self.deadline && !self.is_deadline_assumed {
            Verdict::because(State::LateReply, Reason::AfterDeadline)
        } else if self.caller_left.is_some_and(|left| self.came_after(reply, left)) {
            Verdict::because(State::LateReply, Reason::AfterCallerLeft)
        } else if reply.transit.is_pending_at(self.receivable_until()) && !self.reply_may_wait() {
            self.judge_unreceived(reply, now)
        } else {
            Verdict::COMPLETED
        }
    }

    /// Whether `reply` came after the deletion of the caller's queue, which was noticed at `left`.
    fn came_after(&self, reply: &Reply, left: Timestamp) -> bool {
        let address = &self.request.reply_to.address;
        let by_broker =
            reply.sent.broker_clock.and_then(|it| self.evidence.was_deleted_before(address, it));
        // A caller leaves just after its reply, and a tap's copy of the reply may arrive later.
        let allowance = if reply.capture == Capture::Tap { COPY_DELAY } else { TimeDelta::ZERO };
        by_broker.unwrap_or(reply.sent.early_estimate() > left + allowance)
    }

    /// The last time at which the delivery of a reply counts as in time.
    pub fn receivable_until(&self) -> Timestamp {
        if self.is_deadline_assumed { Timestamp::MAX } else { self.deadline }
    }

    fn reply_may_wait(&self) -> bool {
        self.request.details.as_ref().is_some_and(|details| details.reply_may_wait)
    }

    /// The verdict when the reply was sent in time, but was not seen to be delivered in time.
    fn judge_unreceived(&self, reply: &Reply, now: Timestamp) -> Verdict {
        let end = match self.is_deadline_assumed && self.caller_left.is_none() {
            true => self.deadline.max(reply.sent.latest + self.grace),
            false => self.end(),
        };
        let waited = Interval::new(reply.sent.latest, end);
        if reply.transit.delivered_after.is_some() || self.saw_all_deliveries(waited) {
            Verdict::because(State::LateReply, Reason::ReplyNotReceived)
        } else if now < waited.through + self.grace {
            Verdict::AWAITING
        } else {
            Verdict::COMPLETED
        }
    }

    fn saw_all_deliveries(&self, period: Interval) -> bool {
        let reported = Interval::new(period.from, period.through + self.grace);
        self.evidence.is_all_complete(period)
            && self.shard_doubt.is_none()
            && !self.evidence.has_gap(GapCause::ObservationsShed, None, reported)
    }

    /// The verdict on a request with no final reply. `doubt` says whether a reply that was seen
    /// during a period, and joined to nothing, could be this one's.
    pub fn judge_unanswered(
        &self,
        doubt: impl Fn(Interval) -> Option<Reason>,
        now: Timestamp,
    ) -> Verdict {
        if let Some(Removal::DeadLettered { .. }) = self.removal {
            return Verdict { state: State::DeadLettered, reason: None };
        } else if self.request.handling().is_unroutable {
            return Verdict::because(State::Orphaned, Reason::NotRouted);
        } else if self.request.handling().is_refused {
            return Verdict::because(State::Orphaned, Reason::Refused);
        }
        let end = self.end();
        if now < end || (self.unread_address().is_some() && now < end + LOG_READ_TIMEOUT) {
            return Verdict::AWAITING;
        }

        let may_yet_learn = now < self.deadline.max(self.request.sent.noticed()) + self.grace;
        let undecided = |reason| {
            if may_yet_learn { Verdict::AWAITING } else { Verdict::because(State::Unknown, reason) }
        };
        let life = Interval::new(self.request.sent.estimate().min(end), end);
        let responders = self.evidence.responders(&self.request.address, life);
        let proof = match self.proof(life, responders, doubt) {
            Ok(proof) => proof,
            Err(blind_spot) => return undecided(blind_spot),
        };

        let may_be_dead_letter = proof != Reason::Expired && self.undelivered_through() < Some(end);
        if may_be_dead_letter {
            let address = &self.request.address;
            if !self.has_verdict && self.evidence.has_unread_dead_letters(address, life) {
                return Verdict::AWAITING;
            } else if self.evidence.has_lost_dead_letters(address, life) {
                return undecided(Reason::ObservationsShed);
            }
        }

        let state = match responders {
            Responders::NotYetKnown
                if (may_yet_learn || now < self.consumers_due) && self.profile.sees_consumers =>
            {
                return Verdict::AWAITING;
            }
            Responders::NeverAttached if !self.was_delivered_by(end) => State::Orphaned,
            Responders::LastOneLeft => State::ResponderDropped,
            _ => State::TimedOut,
        };
        let has_no_consumer = state != State::TimedOut || self.request.last_unattended >= Some(end);
        // A command may rightly wait in the queue of a stopped service.
        let details = self.request.details.as_ref();
        let may_be_command = details.is_some_and(|it| it.reply_is == Some(ReplyIs::Optional));
        if self.expects_reply || (has_no_consumer && !may_be_command) {
            Verdict::because(state, proof)
        } else {
            undecided(Reason::RouteUnconfirmed)
        }
    }

    fn was_delivered_by(&self, time: Timestamp) -> bool {
        self.request.delivery.as_ref().is_some_and(|delivery| delivery.seen_at <= time)
    }

    /// The proof that no reply came during `life`, or else the blind spot.
    fn proof(
        &self,
        life: Interval,
        responders: Responders,
        doubt: impl Fn(Interval) -> Option<Reason>,
    ) -> Result<Reason, Reason> {
        let Self { request, evidence, .. } = self;
        if self.clock_stepped_by(life.through) {
            return Err(Reason::ClockStepped);
        }
        if let Some(Removal::Expired { at }) = self.removal
            && !self.was_delivered_by(*at - TimeDelta(1))
        {
            return Ok(Reason::Expired);
        }

        let undelivered_through = self.undelivered_through();
        // The queue had no consumer between the last browse that found the request and the end.
        let lay_untouched = undelivered_through.is_some_and(|seen| {
            let rest = Interval::new(seen, life.through);
            responders == Responders::NeverAttached
                || evidence.responders(&request.address, rest) == Responders::NeverAttached
        });
        let was_never_delivered =
            request.transit.is_pending_at(life.through) && self.saw_all_deliveries(life);
        if undelivered_through >= Some(life.through) || lay_untouched || was_never_delivered {
            return Ok(Reason::NeverDelivered);
        }

        let could_be_answered = undelivered_through.unwrap_or(Timestamp::MIN);
        let start = request.sent.early_estimate().max(could_be_answered).min(life.through);
        let exposed = Interval::new(start, life.through);
        // A reply is reported up to `grace` after it was sent, and may be lost or doubted then.
        let reported = Interval::new(start, life.through + self.grace);
        let reply_to = &request.reply_to;
        if let Some(reason) = self.shard_doubt {
            let gap = evidence
                .first_gap(&reply_to.address, exposed)
                .filter(|_| reason != Reason::NotForwarded);
            Err(gap.map_or(reason, GapCause::reason))
        } else if let Some(reason) = doubt(reported) {
            Err(reason)
        } else if evidence.has_gap(GapCause::ObservationsShed, None, reported) {
            Err(Reason::ObservationsShed)
        } else if evidence.has_leak(&reply_to.address, exposed) {
            Err(Reason::CaptureIncomplete)
        } else if evidence.is_complete(&reply_to.address, reply_to.kind, exposed)
            || (request.reply_to_matches_wildcard && evidence.is_wildcard_complete(exposed))
        {
            self.fault_blind_spot(exposed).map_or(Ok(Reason::NoReplySent), Err)
        } else if let Some(cause) = evidence.first_gap(&reply_to.address, exposed) {
            Err(cause.reason())
        } else if self.profile.is_resumable() {
            Err(Reason::ReplyTopicUnread)
        } else if self.caller_left.is_some() {
            Err(Reason::ReplyQueueDeleted)
        } else {
            Err(Reason::ReplyNotVisible)
        }
    }

    /// Why an error may have been sent to the request's fault address unseen, if it may have.
    fn fault_blind_spot(&self, exposed: Interval) -> Option<Reason> {
        let Self { evidence, .. } = self;
        let ReplyTo { kind, address } = self.request.fault_to()?;
        let is_complete =
            evidence.is_complete(address, *kind, exposed) || evidence.is_all_complete(exposed);
        (!is_complete || evidence.has_leak(address, exposed)).then_some(Reason::ReplyNotVisible)
    }

    /// The last time at which the request is known not to have been processed.
    fn undelivered_through(&self) -> Option<Timestamp> {
        let request = self.request;
        let first = request.first_undelivered?;
        let last = request.last_undelivered?;
        let had_outage = |through| {
            let period = Interval::new(request.sent.estimate(), through);
            self.evidence.has_gap(GapCause::BrokerUnreachable, None, period)
        };
        // A broker that restarts forgets its deliveries: what was answered but not yet
        // acknowledged comes back looking new.
        let may_only_look_new =
            had_outage(last) && (request.delivery.is_some() || had_outage(first));
        (!may_only_look_new).then_some(last)
    }
}
