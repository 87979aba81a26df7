//! Explains a route in plain sentences: why it fails, or why little of it is seen.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::stats::coverage::ratio;
use crate::model::{GapCause, Reason, State, TimeDelta, Timestamp};

/// Below this coverage, percentiles describe only the requests that were slow enough to be sampled.
pub const LOW_COVERAGE: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum NoteKind {
    Failures,
    Unknowns,
    LowCoverage,
    NotSampled,
    NotTapped,
    TapCost,
    NoTraffic,
    NoSuchAddress,
    Gap,
    NoRoutes,
    BrokerNotObserved,
    ReadingBehind,
    Cluster,
    TapEnded,
    DefaultDeadline,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Note {
    pub kind: NoteKind,
    pub message: String,
    pub remedy: String,
}

impl Note {
    pub fn new(kind: NoteKind, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: remedy.into() }
    }
}

/// What is known of one route over a window.
#[derive(Debug, Default)]
pub struct RouteFacts {
    pub verdicts: BTreeMap<(State, Option<Reason>), u64>,
    pub seen: u64,
    pub total: u64,
    /// A tap copies the route now.
    pub is_tapped: bool,
    /// The broker keeps its messages, and the agent reads them all from its topics.
    pub retains_consumed: bool,
    /// Whether a node has the address; unknown while no node is observed.
    pub exists: Option<bool>,
    /// Why the adapter does not browse the address.
    pub not_sampled: Option<Note>,
    /// The total length, by cause, of the gaps that concern only this route.
    pub gaps: BTreeMap<GapCause, TimeDelta>,
}

const NOTABLE_DELAY: TimeDelta = TimeDelta::seconds(10);
const WHY_SAMPLING_MISSES: &str = "sampling sees only requests that linger in the queue or \
    with a consumer, and healthy ones are gone within milliseconds";
const HOW_TO_SEE_MORE: &str = "run `brokerscope tap ROUTE --for 10m`, or set capture = \"tap\"; \
     stuck requests are found without that";

/// The note for a broker whose queues cannot be sampled at all.
pub fn explain_counters_only(broker: &str) -> Note {
    Note::new(
        NoteKind::NotSampled,
        format!(
            "broker {broker} shows requests only while it is tapped, because a look into its queues would disturb them"
        ),
        "run `brokerscope tap '*' --for 10m`; `brokerscope queues` shows stuck queues without that",
    )
}

/// The note for a route whose callers' timeout is neither declared nor sent with the request.
pub fn explain_default_deadline(route: &str) -> Note {
    Note::new(
        NoteKind::DefaultDeadline,
        "the callers' timeout is not known, so the agent waits a default of 30 s, and calls no reply late",
        format!(
            "declare the timeout: [[broker.route]] with request = {route:?} and deadline = \"5s\", or whatever the callers use; \
             discover = true in [[broker]] keeps the other routes"
        ),
    )
}

/// The note for a topic that has been read only up to `through`, if that is a notable delay.
pub fn explain_delay(topic: &str, through: Timestamp, now: Timestamp) -> Option<Note> {
    (now - through > NOTABLE_DELAY).then(|| {
        let message = format!(
            "{topic} has been read up to {} ago, and verdicts wait for the rest",
            (now - through).to_words()
        );
        let remedy = "none is needed while brokerscope catches up; otherwise look for an open transaction, or a partition with no leader";
        Note::new(NoteKind::ReadingBehind, message, remedy)
    })
}

pub fn diagnose(facts: &RouteFacts) -> Vec<Note> {
    let mut notes = Vec::new();
    for (&(state, reason), count) in &facts.verdicts {
        let Some((meaning, remedy)) = advice(state, reason) else { continue };
        let is_proven = state != State::OrphanedReply || reason == Some(Reason::NoSuchRequest);
        let kind = if state != State::Unknown && is_proven {
            NoteKind::Failures
        } else {
            NoteKind::Unknowns
        };
        let explained: Vec<&str> = meaning.into_iter().chain(reason.map(Reason::explain)).collect();
        notes.push(Note::new(kind, format!("{count} {state}: {}", explained.join("; ")), remedy));
    }
    let RouteFacts { seen, total, .. } = *facts;
    let is_low = ratio(seen, total).is_some_and(|ratio| ratio < LOW_COVERAGE);
    if facts.retains_consumed && is_low {
        let message =
            format!("{seen} of up to {total} requests were seen: the rest were deleted or shed");
        notes.push(Note::new(NoteKind::LowCoverage, message, "ask for a shorter window"));
    } else if facts.retains_consumed && facts.exists == Some(true) && total == 0 {
        let message = "no record on this topic in the window names a reply topic";
        let remedy = "ask for a longer window; if the callers' framework is not a built-in one, set the route's `reply_header` and `correlation_header`";
        notes.push(Note::new(NoteKind::NoTraffic, message, remedy));
    } else if facts.is_tapped && is_low {
        let message = format!(
            "{seen} of {total} requests were seen: the capture began within the window, or has had gaps"
        );
        let remedy = "ask for a window that starts after the capture began, such as 1m; coverage rises as the capture goes on";
        notes.push(Note::new(NoteKind::LowCoverage, message, remedy));
    } else if let Some(note) = facts.not_sampled.as_ref().filter(|_| !facts.is_tapped) {
        notes.push(note.clone());
    } else if is_low {
        let message = format!("{seen} of {total} requests were seen: {WHY_SAMPLING_MISSES}");
        notes.push(Note::new(NoteKind::LowCoverage, message, HOW_TO_SEE_MORE));
    } else if facts.exists == Some(false) && facts.verdicts.is_empty() {
        let remedy =
            "check the spelling of `request` in the route; `brokerscope queues` lists the names";
        notes.push(Note::new(
            NoteKind::NoSuchAddress,
            if facts.retains_consumed {
                "the broker has no such topic"
            } else {
                "the broker has no queue on this address"
            },
            remedy,
        ));
    } else if facts.exists == Some(true) && total == 0 && facts.verdicts.is_empty() {
        let message = "the broker counted no request on this address in the window";
        notes.push(Note::new(NoteKind::NoTraffic, message, "ask for a longer window"));
    }
    notes.extend(explain_gaps("this route", &facts.gaps));
    notes
}

/// `gaps` gives the total length for each cause.
pub fn explain_gaps(
    subject: &str,
    gaps: &BTreeMap<GapCause, TimeDelta>,
) -> impl Iterator<Item = Note> {
    gaps.iter().map(move |(cause, lasted)| {
        let reason = cause.reason();
        let message = format!(
            "{subject} was not fully observed for {}: {}",
            lasted.to_words(),
            reason.explain()
        );
        Note::new(NoteKind::Gap, message, blind_spot_remedy(reason))
    })
}

/// The note for a broker whose topics are read in full, and show no further route.
pub fn explain_no_requests_in_log(broker: &str) -> Note {
    Note::new(
        NoteKind::NoRoutes,
        format!(
            "the latest records of the topics on broker {broker} name no reply topic, except on the routes shown"
        ),
        "if the callers' framework is not a built-in one, declare a [[broker.route]] with `reply_header` and `correlation_header`",
    )
}

/// Explains why a broker that is being read shows no route, lacks the route that was asked for, or
/// has busy queues besides its routes.
pub fn explain_missing_routes(
    broker: &str,
    discovers: bool,
    has_routes: bool,
    is_tapped: bool,
    asked_for: Option<&str>,
) -> Note {
    let (message, remedy) = match asked_for {
        Some(address) => (
            format!("{address:?} is not a route on broker {broker}"),
            "`brokerscope stats` lists the routes",
        ),
        None if discovers && is_tapped => (
            format!(
                "the capture on broker {broker} has found no message with a reply-to, except on the routes shown"
            ),
            "none is needed: an address becomes a route at its first request",
        ),
        None if discovers => {
            let place = if has_routes { "some busy queues of" } else { "any queue of" };
            let message = format!(
                "no request has been seen on {place} broker {broker}: {WHY_SAMPLING_MISSES}"
            );
            (message, HOW_TO_SEE_MORE)
        }
        None => (
            format!("no address on broker {broker} matches a declared route"),
            "check each route's `request` against `brokerscope queues`",
        ),
    };
    Note::new(NoteKind::NoRoutes, message, remedy)
}

/// What a state means beyond its reason, and the remedy. Returns `None` for a state that is not a
/// problem, and for `UNKNOWN` with no reason.
pub fn advice(
    state: State,
    reason: Option<Reason>,
) -> Option<(Option<&'static str>, &'static str)> {
    Some(match (state, reason) {
        (State::Completed | State::AwaitingReply, _) => return None,
        (State::ErrorReply, _) => (
            Some("the responder answered that the call failed"),
            "read the responder's log for these errors",
        ),
        (_, Some(Reason::NotRouted)) => (
            None,
            "check the caller's exchange and routing key, and that the responder has declared and bound its queue",
        ),
        (_, Some(Reason::Refused)) => {
            (None, "see the caller's error, its user's permissions, and whether the queue is full")
        }
        (_, Some(Reason::Rejected)) => (None, "read the responder's log for why it rejects them"),
        (_, Some(Reason::ReplyOnWrongPartition)) => {
            (None, "make the responder write to the partition that the request's header names")
        }
        (_, Some(Reason::ReplyIdInOtherForm)) => {
            (None, "make the responder copy the request's id byte for byte")
        }
        (State::TimedOut, Some(Reason::RequeueLoop)) => (
            None,
            "the responder fails and requeues these requests: read its log, and make it reject them with no requeue",
        ),
        (State::TimedOut, Some(Reason::NoFinalReply)) => {
            (None, "read the responder's log, or lengthen the deadline if the work takes this long")
        }
        (State::TimedOut, Some(Reason::NoReplyOrRejected)) => {
            (None, "read the responder's log, and browse the queue's dead-letter queue")
        }
        (State::Orphaned, _) => (
            Some("no responder was attached"),
            "start the responder, or check that it reads this address",
        ),
        (State::ResponderDropped, _) => (
            Some("the last responder left while they waited"),
            "find out why the responder disconnected, and start it again",
        ),
        (State::TimedOut, Some(Reason::NoReplySent)) => {
            (None, "the responder is hung or drops requests: read its log, take a thread dump")
        }
        (State::TimedOut, _) => (None, "the responders are absent or too few: start or add some"),
        (State::LateReply, Some(Reason::ReplyNotReceived)) => (
            None,
            "check that the caller stays connected, and reads the queue that it names as reply-to",
        ),
        (State::LateReply, _) => (None, "speed the responder up, or lengthen the deadline"),
        (State::DeadLettered, _) => {
            (Some("they were given up on"), "the responder rejects these requests: read its log")
        }
        (State::OrphanedReply, Some(Reason::RequestNotCaptured)) => {
            (None, "none is needed, unless they pile up in the reply queue")
        }
        (State::OrphanedReply, _) => (
            Some("a reply answers no known request"),
            "check that the responder echoes the request's message id or correlation id",
        ),
        (State::Unknown, reason) => (None, blind_spot_remedy(reason?)),
    })
}

fn blind_spot_remedy(reason: Reason) -> &'static str {
    match reason {
        Reason::RouteUnconfirmed => "declare it as a [[broker.route]] if it does expect replies",
        Reason::ReplyUnreadable => {
            "have the framework send its replies as JSON of at most 8 MiB; under sampling, tap the route"
        }
        Reason::UnjoinableIds | Reason::AmbiguousReply => {
            "give each request a unique correlation id that the responder echoes, or set the \
             route's `correlation_header`"
        }
        Reason::BrokerUnreachable => "see the broker's log for that time",
        Reason::AgentStopped => "keep brokerscope running beside the broker",
        Reason::ObservationsShed => {
            "give brokerscope more CPU or a faster disk, or trace fewer routes"
        }
        Reason::RecordsDeleted => {
            "keep the topic's records for longer than brokerscope is ever stopped"
        }
        Reason::ReplyTopicUnread => {
            "run `brokerscope doctor`, and see that the reply topic exists, has leaders and may be read"
        }
        Reason::ClockStepped => "have NTP slew the agent's clock rather than step it",
        Reason::UnwatchedNode => "list every node of the cluster in `urls`",
        Reason::ReaderChanged | Reason::MemberLost | Reason::ShardMoved => {
            "none is needed if members were starting or stopping; otherwise see `brokerscope cluster` and their logs"
        }
        Reason::TlsTraffic => {
            "end TLS in front of the broker, as a service mesh does, or set capture = \"tap\""
        }
        Reason::UndecodedProtocol | Reason::UnreadConnection => {
            "`brokerscope doctor` lists such connections; set capture = \"tap\" to see their messages"
        }
        Reason::RingOverflow | Reason::PacketsMissing => "give brokerscope more CPU",
        Reason::ConnectionJoined => {
            "none is needed just after a start; if this goes on, have the older clients reconnect"
        }
        Reason::UncapturedNode => {
            "run an agent in each node's network namespace, and join the agents in a [cluster]"
        }
        Reason::NotForwarded => "set cluster.forwarding = true on every member",
        Reason::CaptureIncomplete => {
            "if this goes on, run `brokerscope doctor` and see that the agent has enough CPU; on Artemis, \
             also declare the route's `reply` addresses, and look for sends to address::queue or an exclusive divert"
        }
        _ => {
            "tap the route to see whether such requests are answered; for temporary reply queues on \
             Artemis before 2.43, also set `tap_temporary_queues = true`"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(facts: &RouteFacts) -> Vec<NoteKind> {
        diagnose(facts).iter().map(|note| note.kind).collect()
    }

    #[test]
    fn an_empty_route_always_says_why() {
        let empty =
            |exists, total| RouteFacts { exists: Some(exists), total, ..Default::default() };
        assert_eq!(kinds(&empty(false, 0)), [NoteKind::NoSuchAddress]);
        assert_eq!(kinds(&empty(true, 0)), [NoteKind::NoTraffic]);
        assert_eq!(kinds(&empty(true, 1_000)), [NoteKind::LowCoverage]);
    }

    #[test]
    fn failures_are_explained_and_successes_are_not() {
        let orphaned = (State::Orphaned, Some(Reason::NeverDelivered));
        let verdicts = [(orphaned, 15), ((State::Completed, None), 5)].into();
        let notes = diagnose(&RouteFacts { verdicts, seen: 20, total: 20, ..Default::default() });
        assert_eq!(notes.len(), 1);
        assert!(
            notes[0].message.starts_with("15 ORPHANED: no responder was attached; no consumer")
        );
    }
}
