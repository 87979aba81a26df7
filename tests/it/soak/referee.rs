//! Holds the record of a soak against what the agent promises.

use std::collections::{BTreeSet, HashSet};

use super::record::{Books, Call, DEADLINE_MS, DROP_EVERY, Flow, Record, Round, Usage};
use crate::support::usage::median;

pub const RESUME_WITHIN_MS: i64 = 15_000;
/// Verdicts have resumed where this many calls in a row have true ones.
const STREAK: usize = 30;
/// A gap is drawn from when the agent noticed, and a call is timed by its sender.
const GAP_SLACK_MS: i64 = 250;
/// A reply this close to the deadline may fairly be seen on either side of it.
const CLOSE_CALL_MS: f64 = 500.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    NoFalseVerdict,
    FlowOrGap,
    VerdictsResume,
    SpansArrive,
    NoLetterLost,
    ApplicationsUnharmed,
    NothingLeft,
    UsageFlat,
    NoCrash,
}

pub type Breach = (Promise, String);

pub fn judge(record: &Record) -> Vec<Breach> {
    let mut breaches = Vec::new();
    for books in &record.books {
        let mut add = |promise, text: String| {
            breaches.push((promise, format!("{}: {text}", books.broker)));
        };
        for round in &record.rounds {
            judge_round(record, books, round, &mut |promise, text| {
                add(promise, format!("{}: {text}", round.fault));
            });
        }
        judge_whole(record, books, &mut add);
    }
    breaches.extend(growth(&record.usage).map(|text| (Promise::UsageFlat, text)));
    breaches.extend(record.crashes.iter().map(|line| (Promise::NoCrash, line.clone())));
    breaches
}

fn calls_of<'a>(books: &'a Books, round: &Round) -> &'a [Call] {
    let first = |time| books.calls.partition_point(|call| call.sent_at < time);
    &books.calls[first(round.traffic.start)..first(round.traffic.end)]
}

fn flows_of<'a>(books: &'a Books, call: &Call) -> &'a [Flow] {
    books.flows.get(&call.id).map_or(&[], Vec::as_slice)
}

/// How long after a fault's end the first of a streak of true verdicts was sent.
pub fn resumed_after(books: &Books, round: &Round) -> Option<i64> {
    let calls = calls_of(books, round);
    let later = &calls[calls.partition_point(|call| call.sent_at < round.ended_at)..];
    let is_true = |call: &Call| matches!(flows_of(books, call), [it] if it.state == call.truth);
    let streak = later.windows(STREAK).find(|calls| {
        calls.iter().all(is_true) && calls.iter().any(|call| call.truth == "TIMED_OUT")
    });
    streak.map(|calls| calls[0].sent_at - round.ended_at)
}

/// A broker that fails loses messages on their way, so what passed through it may never reach the
/// caller. Even then, a call that was answered in time is no failure.
fn is_false(call: &Call, state: &str, is_stricken: bool) -> bool {
    let is_close = call.latency.is_some_and(|it| (it - DEADLINE_MS as f64).abs() < CLOSE_CALL_MS);
    match (call.truth, state) {
        (_, "UNKNOWN") => false,
        (truth, state) if truth == state => false,
        ("COMPLETED", "LATE_REPLY") | ("LATE_REPLY", "COMPLETED") if is_close => false,
        ("LATE_REPLY", "TIMED_OUT") => false,
        (_, "AWAITING_REPLY") | ("COMPLETED", _) => true,
        _ => !is_stricken,
    }
}

fn judge_round(
    record: &Record,
    books: &Books,
    round: &Round,
    add: &mut dyn FnMut(Promise, String),
) {
    let (calls, is_stricken) = (calls_of(books, round), round.stricken == Some(books.broker));
    for call in calls {
        let (flows, when) = (flows_of(books, call), call.sent_at - round.ended_at);
        let call_is = format!("{} at {when:+} ms is {}", call.id, call.truth);
        let exported = flows.iter().filter_map(|flow| record.exported.get(&flow.id)).flatten();
        let stored = flows.iter().map(|flow| &flow.state);
        if flows.len() > 1
            || stored.chain(exported.clone()).any(|it| is_false(call, it, is_stricken))
        {
            let spans = Vec::from_iter(exported);
            add(Promise::NoFalseVerdict, format!("{call_is}, but has {flows:?} and {spans:?}"));
        }
        let is_in_gap = [0, round.clock_error].iter().any(|error| {
            let at = call.sent_at + error;
            books
                .gaps
                .iter()
                .any(|it| (it.start - GAP_SLACK_MS..it.end + GAP_SLACK_MS).contains(&at))
        });
        let may_not_have_arrived = is_stricken && call.truth == "TIMED_OUT";
        if flows.is_empty() && !is_in_gap && !may_not_have_arrived {
            add(Promise::FlowOrGap, format!("{call_is}, and has neither a flow nor a gap"));
        }
    }
    match resumed_after(books, round) {
        Some(..=RESUME_WITHIN_MS) => {}
        late => add(Promise::VerdictsResume, format!("true verdicts resumed after {late:?} ms")),
    }
    let unanswered = calls.iter().filter(|call| call.truth == "TIMED_OUT").count();
    if unanswered > calls.len().div_ceil(DROP_EVERY) && !is_stricken {
        add(Promise::ApplicationsUnharmed, format!("{unanswered} of {} unanswered", calls.len()));
    }
    for (_, error) in books.errors.iter().filter(|it| round.traffic.contains(&it.0) && !is_stricken)
    {
        add(Promise::ApplicationsUnharmed, error.clone());
    }
}

fn judge_whole(record: &Record, books: &Books, add: &mut dyn FnMut(Promise, String)) {
    for flow in books.flows.values().flatten().chain(&books.strays) {
        if !record.exported.get(&flow.id).is_some_and(|states| states.contains(&flow.state)) {
            add(Promise::SpansArrive, format!("no span tells of {flow:?}"));
        }
    }
    for stray in books.strays.iter().filter(|stray| stray.reason == "NO_SUCH_REQUEST") {
        add(Promise::NoFalseVerdict, format!("every reply has a request, but there is {stray:?}"));
    }
    // A send that failed may have arrived.
    let known: HashSet<&String> = books.calls.iter().map(|call| &call.id).collect();
    let invented: Vec<_> = books.flows.keys().filter(|id| !known.contains(id)).collect();
    if invented.len() > books.errors.len() {
        add(Promise::NoFalseVerdict, format!("nobody made the calls {invented:?}"));
    }
    for replay in &books.replays {
        let distinct = BTreeSet::from_iter(replay.replayed.iter().copied());
        // Only Artemis moves a message in one transaction.
        let is_doubled = books.broker == "artemis" && replay.replayed.len() > distinct.len();
        if is_doubled || !distinct.iter().copied().eq(0..replay.buried) {
            let (fault, buried, all) = (&replay.fault, replay.buried, replay.replayed.len());
            let text =
                format!("{fault}: {} of {buried} came back, in {all} copies", distinct.len());
            add(Promise::NoLetterLost, text);
        }
    }
    books.leftovers.iter().for_each(|left| add(Promise::NothingLeft, left.clone()));
}

/// The medians of the second and the last quarter. In the first, caches fill.
pub fn early_and_late(usage: &[Usage], figure: Figure) -> Option<[f64; 2]> {
    let quarter = usage.len() / 4;
    let typical = |from| median(usage[from..][..quarter].iter().map(figure));
    (quarter > 0).then(|| [quarter, usage.len() - quarter].map(typical))
}

type Figure = fn(&Usage) -> f64;

/// Each with the growth that is put down to chance.
pub const FIGURES: [(&str, Figure, f64); 4] = [
    ("MB", |it| it.megabytes, 16.0),
    ("file handles", |it| it.files, 6.0),
    ("threads", |it| it.threads, 4.0),
    ("tasks", |it| it.tasks, 6.0),
];

fn growth(usage: &[Usage]) -> impl Iterator<Item = String> {
    FIGURES.into_iter().filter_map(|(name, figure, allowance)| {
        let [early, late] = early_and_late(usage, figure)?;
        (late > early + allowance).then(|| format!("from {early:.0} to {late:.0} {name}"))
    })
}
