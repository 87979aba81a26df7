//! Summarises a route in a few sentences, for an operator who is on call.

use std::collections::BTreeMap;

use super::diagnostics::{self, RouteFacts};
use super::plural::{agreeing, counted};
use crate::model::capture::responders::ResponderEvent;
use crate::model::stats::coverage::ratio;
use crate::model::{Name, Reason, State, TimeDelta, Timestamp};

const CONSUMERS_NAMED: usize = 3;
const OPERATIONS_NAMED: usize = 5;
const PARTICULAR_CAUSES: [Reason; 8] = [
    Reason::Refused,
    Reason::Rejected,
    Reason::NotRouted,
    Reason::NoFinalReply,
    Reason::NoReplyOrRejected,
    Reason::RequeueLoop,
    Reason::ReplyOnWrongPartition,
    Reason::ReplyIdInOtherForm,
];

/// The route's queues as they are now.
#[derive(Debug, Default)]
pub struct Backlog {
    pub waiting: u64,
    pub held: u64,
    pub consumer_count: u64,
    /// Users and hosts, with how many requests each holds where that is known.
    pub consumers: Vec<(String, Option<u64>)>,
    pub is_stalled: bool,
    /// `waiting` is a consumer group's lag. It is then an upper bound, and consumers outside groups
    /// are not seen.
    pub is_lag: bool,
}

#[derive(Debug, Default)]
pub struct RouteSummary {
    pub window: TimeDelta,
    pub facts: RouteFacts,
    /// When the first and the last failed request of the window were sent.
    pub failing: Option<(Timestamp, Timestamp)>,
    pub last_answered: Option<Timestamp>,
    /// `None` while no node with the address is being read.
    pub backlog: Option<Backlog>,
    pub responders: Vec<ResponderEvent>,
    pub examples: Vec<(State, String)>,
    /// Each operation, with its flows by state.
    pub operations: Vec<(Name, BTreeMap<State, u64>)>,
    /// The types of the latest error replies, newest first.
    pub error_types: Vec<Name>,
    /// The time in the queue and the time in the responder, for the latest answered requests that
    /// have both.
    pub splits: Vec<[TimeDelta; 2]>,
}

impl RouteSummary {
    pub fn tell(&self, now: Timestamp) -> Vec<String> {
        let when = |at: Timestamp| {
            let time = at.to_iso();
            let clock = time.get(11..19).unwrap_or(&time);
            format!("{clock} UTC ({} ago)", (now - at).max(TimeDelta::ZERO).to_words())
        };
        let mut sentences = vec![self.share()];
        sentences.extend(self.particular_causes());
        sentences.extend(self.failing_operations());
        sentences.extend(self.commonest_errors());
        sentences.extend(self.split());
        if let Some((first, last)) = self.failing {
            let answered =
                self.last_answered.map_or("none was seen answered in time".to_owned(), |at| {
                    format!("the last one answered in time at {}", when(at))
                });
            let first = when(first);
            let last = when(last);
            let latest =
                if first == last { String::new() } else { format!(", the latest at {last}") };
            sentences.push(format!(
                "The first failed request was sent at {first}{latest}, and {answered}."
            ));
        }
        sentences.extend(self.backlog.as_ref().map(Backlog::describe));
        for event in &self.responders {
            let verb = if event.arrived { "attached" } else { "left" };
            let rest = if event.remaining == 0 { ", leaving none" } else { "" };
            sentences.push(format!(
                "Responder {} {verb} at {}{rest}.",
                event.client,
                when(event.at)
            ));
        }
        if !self.examples.is_empty() {
            let examples = self.examples.iter().map(|(state, trace)| format!("{trace} ({state})"));
            sentences.push(format!("Example traces: {}.", examples.collect::<Vec<_>>().join(", ")));
        }
        sentences
    }

    /// What to do about the commonest failure.
    pub fn remedy(&self) -> Option<&'static str> {
        let verdicts = self.facts.verdicts.iter();
        let remedies = verdicts.filter_map(|(&(state, reason), count)| {
            Some((count, diagnostics::advice(state, reason).filter(|_| is_failed(state))?.1))
        });
        remedies.max_by_key(|(weight, _)| *weight).map(|(_, remedy)| remedy)
    }

    /// The reasons that say more than their state does.
    fn particular_causes(&self) -> impl Iterator<Item = String> {
        self.facts.verdicts.iter().filter_map(|(&(state, reason), count)| {
            let reason =
                reason.filter(|reason| is_failed(state) && PARTICULAR_CAUSES.contains(reason))?;
            Some(format!("{count} {state}: {}.", reason.explain()))
        })
    }

    fn failing_operations(&self) -> Option<String> {
        let failing = self.operations.iter().map(|(operation, counts)| {
            let sum = |is_wanted: fn(State) -> bool| {
                counts.iter().filter(|(state, _)| is_wanted(**state)).map(|(_, n)| n).sum::<u64>()
            };
            let failed = sum(is_failed);
            (failed, format!("{operation} ({failed} of {})", sum(|it| it != State::AwaitingReply)))
        });
        Some(format!("Failing operations: {}.", commonest(failing)?))
    }

    fn commonest_errors(&self) -> Option<String> {
        let mut counts = BTreeMap::<&Name, u64>::new();
        for error_type in &self.error_types {
            *counts.entry(error_type).or_default() += 1;
        }
        let errors = counts.into_iter().map(|(name, count)| (count, format!("{name} ({count})")));
        Some(format!("Types of the latest errors: {}.", commonest(errors)?))
    }

    fn split(&self) -> Option<String> {
        let [queued, in_responder] = [0, 1].map(|part| {
            let mut times = Vec::from_iter(self.splits.iter().map(|split| split[part]));
            times.sort_unstable();
            let [median, longest] = [times.get(times.len() / 2)?, times.last()?];
            let [median, longest] = [median, longest].map(|time| time.as_millis_f64());
            Some(format!("{median:.1} ms (at most {longest:.1} ms)"))
        });
        Some(format!(
            "Of the latest {}, the median time in the queue is {}, and in the responder {}.",
            counted(self.splits.len(), "answered request"),
            queued?,
            in_responder?
        ))
    }

    fn share(&self) -> String {
        let mut counts = BTreeMap::<State, u64>::new();
        for ((state, _), count) in &self.facts.verdicts {
            *counts.entry(*state).or_default() += count;
        }
        let count = |state| counts.get(&state).copied().unwrap_or(0);
        let failures: Vec<_> = counts.iter().filter(|(state, _)| is_failed(**state)).collect();
        let failed: u64 = failures.iter().map(|(_, count)| *count).sum();
        let decided = failed + count(State::Completed) + count(State::Unknown);
        let window = self.window.to_words();
        let mut text = if decided == 0 {
            format!("No request has had a verdict in the last {window}.")
        } else if failed == 0 {
            format!(
                "None of {decided} is known to have failed in the last {window}.",
                decided = counted(decided, "request")
            )
        } else {
            let kinds = failures.iter().map(|(state, count)| format!("{count} {state}"));
            let percent = (failed as f64 * 1e3 / decided as f64).floor().max(1.0) / 10.0;
            let kinds = kinds.collect::<Vec<_>>().join(", ");
            format!(
                "{failed} of {decided} ({percent}%) failed in the last {window}: {kinds}.",
                decided = counted(decided, "request")
            )
        };
        for (state, words) in [(State::Unknown, "UNKNOWN"), (State::AwaitingReply, "still open")] {
            if count(state) > 0 {
                let verb = if count(state) == 1 { "is" } else { "are" };
                text += &format!(" {} {verb} {words}.", count(state));
            }
        }
        let RouteFacts { seen, total, .. } = self.facts;
        if ratio(seen, total).is_some_and(|ratio| ratio < diagnostics::LOW_COVERAGE) {
            text += &match seen {
                0 => {
                    format!(" The broker counted {}, and none was seen.", counted(total, "message"))
                }
                _ => format!(
                    " Only {seen} of the {total} that the broker counted were seen, so this says little of the rest."
                ),
            };
        }
        text
    }
}

/// Joins the texts with the highest counts. Returns `None` if no count is above 0.
fn commonest(counted: impl Iterator<Item = (u64, String)>) -> Option<String> {
    let mut counted: Vec<_> = counted.filter(|(count, _)| *count > 0).collect();
    counted.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let mut texts: Vec<String> = counted.into_iter().map(|(_, text)| text).collect();
    if texts.len() > OPERATIONS_NAMED {
        texts.truncate(OPERATIONS_NAMED);
        texts.push("others".to_owned());
    }
    (!texts.is_empty()).then(|| texts.join(", "))
}

/// Whether the caller got an error, or no reply in time.
pub fn is_failed(state: State) -> bool {
    state.is_unanswered()
        || matches!(state, State::LateReply | State::DeadLettered | State::ErrorReply)
}

impl Backlog {
    fn describe(&self) -> String {
        let Self { waiting, held, consumer_count, .. } = *self;
        if self.is_lag && consumer_count == 0 {
            return "Now no member of a consumer group is seen on the topic.".to_owned();
        }
        if consumer_count == 0 {
            return format!(
                "Now no responder is attached, and {waiting} in the queue.",
                waiting = agreeing(waiting, "request waits", "requests wait")
            );
        }
        let mut consumers: Vec<_> = self.consumers.iter().collect();
        consumers.sort_by_key(|(_, holds)| std::cmp::Reverse(*holds));
        let named = consumers.iter().take(CONSUMERS_NAMED).map(|(client, holds)| match holds {
            Some(holds @ 1..) if *holds <= held => format!("{client} holding {holds}"),
            _ => client.clone(),
        });
        let mut names: Vec<String> = named.collect();
        if consumers.len() > CONSUMERS_NAMED {
            names.push("others".to_owned());
        }
        let names =
            if names.is_empty() { String::new() } else { format!(": {}", names.join(", ")) };
        if self.is_lag {
            let stalled = if self.is_stalled { " A group has stopped committing." } else { "" };
            let lag = match waiting {
                0 => "no record is".to_owned(),
                _ => format!(
                    "up to {waiting}",
                    waiting = agreeing(waiting, "record is", "records are")
                ),
            };
            return format!(
                "Now {lag} uncommitted, and groups have {consumer_count} on the topic{names}.{stalled}",
                consumer_count = counted(consumer_count, "member")
            );
        }
        let stalled = if self.is_stalled { " Nothing is being acknowledged." } else { "" };
        format!(
            "Now {waiting} in the queue and {held} held by {consumer_count}{names}.{stalled}",
            waiting = agreeing(waiting, "request waits", "requests wait"),
            held = agreeing(held, "is", "are"),
            consumer_count = counted(consumer_count, "consumer")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    #[test]
    fn a_hung_responder_is_named_with_the_share_the_start_and_a_trace() {
        let verdicts = [
            ((State::Completed, None), 5),
            ((State::TimedOut, Some(Reason::NoReplySent)), 3),
            ((State::AwaitingReply, None), 1),
        ];
        let consumers = vec![("idle@a:1".into(), Some(0)), ("app@b:2".into(), Some(4))];
        let summary = RouteSummary {
            window: TimeDelta::minutes(15),
            facts: RouteFacts {
                verdicts: verdicts.into(),
                seen: 9,
                total: 9,
                ..Default::default()
            },
            failing: Some((at(60_000), at(61_000))),
            last_answered: Some(at(59_000)),
            backlog: Some(Backlog {
                is_lag: false,
                waiting: 0,
                held: 4,
                consumer_count: 2,
                consumers,
                is_stalled: true,
            }),
            responders: vec![ResponderEvent {
                at: at(0),
                arrived: true,
                client: "app@b:2".into(),
                remaining: 2,
            }],
            examples: vec![(State::TimedOut, "ab12".into())],
            ..RouteSummary::default()
        };
        assert_eq!(
            summary.tell(at(90_000)),
            [
                "3 of 8 requests (37.5%) failed in the last 15 min: 3 TIMED_OUT. 1 is still open.",
                "The first failed request was sent at 08:01:00 UTC (30 s ago), the latest at 08:01:01 UTC \
                 (29 s ago), and the last one answered in time at 08:00:59 UTC (31 s ago).",
                "Now 0 requests wait in the queue and 4 are held by 2 consumers: app@b:2 holding 4, \
                 idle@a:1. Nothing is being acknowledged.",
                "Responder app@b:2 attached at 08:00:00 UTC (90 s ago).",
                "Example traces: ab12 (TIMED_OUT).",
            ]
        );
        assert!(summary.remedy().unwrap().contains("thread dump"));
    }

    #[test]
    fn a_share_of_a_sample_says_that_it_is_one() {
        let verdicts = [((State::Orphaned, None), 2)].into();
        let facts = RouteFacts { verdicts, seen: 2, total: 900, ..Default::default() };
        assert!(
            RouteSummary { facts, ..RouteSummary::default() }.tell(at(0))[0]
                .contains("Only 2 of the 900")
        );
    }
}
