//! Builds a request's flow from all that the tracker holds: its verdict, timeline and labels.

use super::{Progress, Tracker};
use crate::model::call::Outcome;
use crate::model::correlate::join::{Answer, HeldRequest};
use crate::model::correlate::removal::Removal;
use crate::model::correlate::request::{Reply, Request};
use crate::model::correlate::verdict::{Verdict, VerdictInput};
use crate::model::flow::{DeadlineSource, Event, EventKind, Labels};
use crate::model::time_bounds::latency;
use crate::model::{Flow, Interval, Name, Reason, State, Timestamp};

/// A consumer that crashes causes one redelivery. From this many on, it gives the request back.
const REDELIVERIES_OF_A_LOOP: u32 = 3;

type Held = HeldRequest<Progress>;

pub struct Described {
    pub flow: Flow,
    /// When the caller stops waiting.
    pub end: Timestamp,
    /// A log that must be read up to `end` before the lack of a reply proves anything.
    pub unread: Option<Name>,
}

impl Tracker {
    pub(super) fn reply_of(&self, answer: &Answer) -> &Reply {
        &self.index.replies[&answer.reply].reply
    }

    pub(super) fn describe_request(&self, held: &Held, now: Timestamp) -> Described {
        let request = &held.request;
        let deadline = request.deadline(held.progress.timeout);
        let mut input = VerdictInput {
            request,
            expects_reply: self.routes.expects_reply(held.route, request),
            deadline: deadline.at,
            is_deadline_assumed: deadline.source == DeadlineSource::Default,
            consumers_due: self.consumers_due.unwrap_or(Timestamp::MIN),
            caller_left: self.evidence.caller_left(&request.reply_to),
            removal: held.progress.removal.as_deref(),
            has_verdict: held.progress.has_verdict(),
            evidence: &self.evidence,
            profile: self.profile,
            grace: self.grace,
            shard_doubt: None,
        };
        let answer = held.last_answer().map(|it| (self.reply_of(it), it.matched_by));
        if answer.is_none_or(|(reply, _)| reply.transit.is_pending_at(input.receivable_until())) {
            input.shard_doubt = self.routing_doubt(held);
        }

        let timed = answer.filter(|(reply, _)| !input.clock_stepped_by(reply.sent.estimate()));
        let latency = timed.and_then(|(reply, _)| latency(&request.sent, &reply.sent));
        let by_time = match answer {
            Some((reply, _)) => input.judge_answered(reply, latency, now),
            None => input.judge_unanswered(|period| self.doubt(held, period), now),
        };
        let verdict = self.refine(held, by_time);

        let answer = answer.filter(|_| by_time.state.is_answered());
        let started_at = request.sent.estimate();
        let latency = answer.and(latency);
        let replied_at = answer.map(|(reply, _)| match latency {
            Some(latency) => started_at + latency.value,
            None => reply.sent.estimate().max(started_at),
        });
        let caller_left = input.caller_left.filter(|_| by_time.state != State::Completed);
        let flow = Flow {
            id: request.id,
            request_address: Some(self.routes[held.route].address.clone()),
            reply_to: request.reply_to.clone(),
            state: verdict.state,
            reason: verdict.reason,
            correlation_id: request.correlation_id.clone(),
            request_message_id: request.message_id.clone(),
            started_at,
            deadline: Some(deadline),
            replied_at,
            latency,
            matched_by: answer.map(|(_, kind)| kind),
            reply_count: held
                .final_answers()
                .filter(|it| it.branches == 1)
                .count()
                .max(answer.is_some().into()) as u32,
            capture: request.capture,
            trace: request.trace.clone(),
            events: events(request, input.removal, caller_left),
            labels: self.labels(held),
            producer: request.handling().producer.clone(),
            redeliveries: request.handling().redeliveries(),
        };
        let unread = if answer.is_none() { input.unread_address().cloned() } else { None };
        Described { flow, end: input.end(), unread }
    }

    /// Adds what the replies say, or what happened in their place, to a verdict on time alone.
    fn refine(&self, held: &Held, verdict: Verdict) -> Verdict {
        let request = &held.request;
        let because = |reason| Verdict { reason: Some(reason), ..verdict };
        let unknown = |reason| Verdict { state: State::Unknown, reason: Some(reason) };
        match (verdict.state, verdict.reason) {
            (State::Completed, _) => match held.deciding_answer().map(|answer| answer.outcome) {
                Some(Outcome::Success) => verdict,
                Some(Outcome::Error) => Verdict { state: State::ErrorReply, reason: None },
                Some(_) => unknown(Reason::ReplyUnreadable),
                None => unknown(Reason::AmbiguousReply),
            },
            (_, Some(Reason::NoReplySent)) => self.cause_of_silence(held).map_or(verdict, because),
            // The default exchange reports any name as the queue that it routed to.
            (State::Orphaned, Some(Reason::NeverDelivered))
                if request.transit.expects_delivery
                    && self.routes.had_no_queue(held.route, request.sent.latest, self.grace) =>
            {
                because(Reason::NotRouted)
            }
            _ => verdict,
        }
    }

    fn cause_of_silence(&self, held: &Held) -> Option<Reason> {
        let handling = held.request.handling();
        if held.answers.iter().any(|answer| answer.outcome == Outcome::WrongPartition) {
            Some(Reason::ReplyOnWrongPartition)
        } else if self.has_reply_in_other_form(&held.request) {
            Some(Reason::ReplyIdInOtherForm)
        } else if handling.rejected_at.is_some() {
            Some(Reason::Rejected)
        } else if handling.redeliveries() >= REDELIVERIES_OF_A_LOOP {
            Some(Reason::RequeueLoop)
        } else if handling.progress_at.is_some() || handling.retry.is_some() {
            Some(Reason::NoFinalReply)
        } else {
            handling.hides_rejection.then_some(Reason::NoReplyOrRejected)
        }
    }

    fn has_reply_in_other_form(&self, request: &Request) -> bool {
        let orphan = self.reply_addresses.orphan_resembling(request);
        orphan
            .and_then(|id| self.index.replies.get(&id))
            .is_some_and(|held| request.keys.iter().all(|key| !held.reply.keys.contains(&key.hash)))
    }

    /// A service's name in the route counts before that in a message, and that before a connection's.
    fn labels(&self, held: &Held) -> Labels {
        let request = &held.request;
        let route = &self.routes[held.route];
        let details = request.details.as_deref();
        let reply =
            held.deciding_answer().filter(|it| it.branches == 1).map(|it| self.reply_of(it));
        let reading = reply.and_then(|reply| reply.reading_for(request));

        let requesters = [
            route.requester.as_ref(),
            details.and_then(|it| it.requester.as_ref()),
            request.handling().sender.as_ref().and_then(|it| it.service.as_ref()),
        ];
        let responders = [
            route.responder.as_ref(),
            reading.and_then(|it| it.responder.as_ref()),
            details.and_then(|it| it.responder.as_ref()),
            request.consumer().and_then(|it| it.service.as_ref()),
            reply.and_then(|it| it.sender.as_ref()?.service.as_ref()),
        ];
        Labels {
            convention: details.map(|it| it.convention.clone()),
            operation: details.and_then(|it| it.operation.clone()),
            error_type: reading.and_then(|it| it.error_type.clone()),
            requester: requesters.into_iter().flatten().next().cloned(),
            responder: responders.into_iter().flatten().next().cloned(),
        }
    }

    /// Why the request's reply may have gone to another member, if it may have.
    fn routing_doubt(&self, held: &Held) -> Option<Reason> {
        let request = &held.request;
        let progress = &held.progress;
        // What was proven while the shard was here stays proven.
        if progress.reported.is_some_and(|it| {
            it.verdict.reason.is_some() && it.verdict.state.rank() > State::Unknown.rank()
        }) {
            return None;
        }

        let since = request.sent.early_estimate();
        let mut addresses = [&request.reply_to].into_iter().chain(request.fault_to());
        addresses
            .find_map(|it| self.shard_doubt(&it.address, since))
            .or(progress.was_handed_off.then_some(Reason::ShardMoved))
    }

    /// Why the lack of a reply during `period` proves nothing about this request, if there is a
    /// reason.
    fn doubt(&self, held: &Held, period: Interval) -> Option<Reason> {
        let request = &held.request;
        if held.progress.may_be_removed {
            return Some(Reason::ObservationsShed);
        }
        let lacks_id = !self.profile.sees_replies_without_id && request.keys.is_empty();
        if lacks_id || request.keys.iter().any(|key| self.index.is_overflowed(key.hash)) {
            return Some(Reason::UnjoinableIds);
        }
        if held.final_answers().any(|answer| answer.branches > 1) {
            return Some(Reason::AmbiguousReply);
        }
        // A framework compares ids exactly. Any other caller may accept the other form.
        if request.details.is_none() && self.has_reply_in_other_form(request) {
            return Some(Reason::ReplyIdInOtherForm);
        }

        // Until a pair is seen, the route may correlate in a way that we do not know.
        let is_known = request.details.is_some() || self.routes[held.route].is_confirmed;
        let ids_are_unreliable = request.has_hidden_id || !is_known;
        self.reply_addresses.doubt(&request.reply_to.address, period, ids_are_unreliable)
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

    let handling = request.handling();
    if let Some((count @ 1.., at, _)) = handling.consumer {
        let detail = format!("{} deliveries in all", count.saturating_add(1));
        add(EventKind::Redelivered, at, Some(detail.into()));
    }
    if let Some((attempt, at, _)) = handling.retry {
        add(EventKind::Retried, at, Some(format!("retry {attempt}").into()));
    }
    // An acknowledgement before the last delivery was rolled back.
    let delivered_at = handling.consumer.as_ref().map(|(_, at, _)| *at);
    if let Some(at) = handling.acknowledged_at.filter(|at| Some(*at) >= delivered_at) {
        add(EventKind::Acknowledged, at, None);
    }
    if let Some(at) = handling.rejected_at {
        add(EventKind::Rejected, at, None);
    }
    if let Some(at) = handling.progress_at {
        add(EventKind::Progress, at, None);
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
