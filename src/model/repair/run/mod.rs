//! Decides a running job's next step, and how the job ends.
//!
//! A job can be killed or lose an answer at any point, and must still report truthfully on each
//! message. [`Run`] is a state machine with no I/O: the driver asks for a [`Step`], carries it out,
//! and reports back.
//!
//! - Changed items are collected with [`Run::unsaved`], and must be on disk before the broker is
//!   asked to act on them.
//! - An item that stays `Acting` has an unknown outcome. It is tried again, unless the job copies
//!   from a log, and ends in doubt unless the retry shows what the first try did.
//! - A replay sends each target only its trial until [`ReplayBreaker`] lets the target pass.
//! - Open items are worked through in passes. A deferred item waits for the next pass, and the job
//!   is interrupted once it has made no progress for `DEFERRAL_TIMEOUT`.

mod batch;
mod head;
mod resume;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use foldhash::HashSet;

use super::trial::{Abort, ReplayBreaker};
use super::{Action, Consumption, Item, ItemState, JobState, Plan, QueueState};
use crate::model::explain::plural::{agreeing, counted};
use crate::model::{Name, TimeDelta, Timestamp};

/// Messages are taken in queue order, this many at a time. A larger window makes the broker pass
/// over more messages, and a smaller one uses more of the rate-limited management calls.
const WINDOW: usize = 10_000;
/// With a rate, a batch has the messages of this long. A batch costs the broker more the more
/// messages it passes over, so it grows to what the last one took, or the job would fall behind.
const BATCH_PERIOD: RangeInclusive<TimeDelta> = TimeDelta::millis(250)..=TimeDelta::seconds(1);
/// Deferred messages are tried again until the job has made no progress for this long.
const DEFERRAL_TIMEOUT: TimeDelta = TimeDelta::seconds(5);
const DEFERRAL_PAUSE: TimeDelta = TimeDelta::millis(500);
/// Counting the messages that were dead-lettered again may read a whole queue, so the pause after a
/// count is this many times its duration.
const DEATH_COUNT_PAUSE_FACTOR: i64 = 4;
const SHORTEST_DEATH_COUNT_PAUSE: TimeDelta = TimeDelta::millis(500);

/// What a job keeps from one run to the next, besides its items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub died_again: u64,
    /// A trial was inconclusive, so a resume sends the rest with no further trial.
    pub skips_trial: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ending {
    pub state: JobState,
    pub message: Option<String>,
}

impl Ending {
    pub fn new(state: JobState, message: impl Into<String>) -> Self {
        Self { state, message: Some(message.into()) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Act on the items at these positions, which are all of one node. Then call `end_batch`.
    Apply(Vec<usize>),
    /// Take up to this many messages from the head of the queue. Then call `end_batch`.
    Take(usize),
    /// Ask how far consumers are on these targets, each with how many messages it was sent. Then
    /// call `note_consumption`.
    CheckConsumers(Vec<(Name, u64)>),
    /// Count the replayed messages that were dead-lettered again. Then call `note_dead_lettered`.
    CountDeadLettered,
    WaitUntil(Timestamp),
    End(Ending),
}

/// One pass over the open items.
#[derive(Debug, Default)]
struct Pass {
    /// No item before this position is due.
    cursor: usize,
    deferred: HashSet<usize>,
    /// The pairs of node and target for which a batch settled no item. The pass skips their items.
    blocked: HashSet<(Name, Option<Name>)>,
    not_before: Timestamp,
}

#[derive(Debug)]
pub struct Run {
    action: Action,
    rate: Option<u32>,
    holding_queue: Option<Name>,
    /// For a run from the head: the queues that are known to dead-letter into the source.
    origins: Vec<Name>,
    source: QueueState,
    /// All of the job's items, by position.
    items: Vec<Item>,
    unsaved: BTreeSet<usize>,
    /// Items that an earlier try had begun, with no known outcome.
    retried: HashSet<usize>,
    progress: Progress,
    breaker: ReplayBreaker,
    /// Messages have been sent since the last [`Step::CountDeadLettered`].
    has_uncounted: bool,
    next_death_count: Timestamp,
    abort: Option<Abort>,
    pass: Pass,
    /// Why an item was last deferred.
    deferral: Option<Name>,
    progressed_at: Timestamp,
    /// When the rate allows the next batch.
    paced_until: Timestamp,
    batch_started_at: Timestamp,
    batch_period: TimeDelta,
}

impl Run {
    /// `source` is the job's queue on any of its nodes.
    pub fn new(
        plan: &Plan,
        source: &QueueState,
        items: Vec<Item>,
        progress: Progress,
        now: Timestamp,
    ) -> Self {
        let mut run = Self {
            action: plan.action,
            rate: plan.rate,
            holding_queue: plan.holding_queue.as_deref().map(Name::from),
            origins: Vec::new(),
            source: source.clone(),
            items,
            unsaved: BTreeSet::new(),
            retried: HashSet::default(),
            progress,
            breaker: ReplayBreaker::new(progress.skips_trial || plan.action != Action::Replay),
            has_uncounted: false,
            next_death_count: now,
            abort: None,
            pass: Pass::default(),
            deferral: None,
            progressed_at: now,
            paced_until: now,
            batch_started_at: now,
            batch_period: *BATCH_PERIOD.start(),
        };
        run.take_up_unanswered();
        run
    }

    pub fn items(&self) -> &[Item] {
        &self.items
    }

    pub fn progress(&self) -> Progress {
        Progress {
            died_again: self.progress.died_again + self.breaker.died(),
            skips_trial: self.progress.skips_trial
                || matches!(self.abort, Some(Abort::Undecided(_))),
        }
    }

    /// The items that have changed since `note_saved`.
    pub fn unsaved(&self) -> Vec<Item> {
        self.unsaved.iter().map(|position| self.items[*position].clone()).collect()
    }

    pub fn note_saved(&mut self) {
        self.unsaved.clear();
    }

    fn change(&mut self, position: usize) -> &mut Item {
        self.unsaved.insert(position);
        &mut self.items[position]
    }

    pub fn note_consumers(&mut self, target: &Name) {
        self.breaker.note_consumers(target);
    }

    pub fn next_step(&mut self, now: Timestamp) -> Step {
        match self.abort.clone() {
            Some(Abort::Undecided(why)) => return Step::End(Ending::new(JobState::Failed, why)),
            Some(Abort::Deaths(what)) => return Step::End(self.ending_for_deaths(&what)),
            None => {}
        }

        match self.breaker.next_poll() {
            Some(at) if now < at => return Step::WaitUntil(at),
            Some(_) => return Step::CheckConsumers(self.breaker.awaited()),
            None if self.breaker.is_verdict_due() => return Step::CountDeadLettered,
            None => {}
        }

        let work = if self.holding_queue.is_some() { self.next_take() } else { self.next_batch() };
        let due = self.paced_until.max(self.pass.not_before);
        match work {
            Some(_) if now < due => Step::WaitUntil(due),
            Some(_) if self.is_death_count_due(now) => Step::CountDeadLettered,
            Some(step) => {
                // Time spent waiting for a trial or for the broker must not allow a burst above the
                // rate afterwards.
                self.paced_until = self.paced_until.max(now - *BATCH_PERIOD.start());
                self.batch_started_at = now;
                step
            }
            None if self.breaker.sent_on_trial() > 0 => {
                self.breaker.start_waiting(now);
                Step::CheckConsumers(self.breaker.awaited())
            }
            None if self.has_uncounted => Step::CountDeadLettered,
            None => self.end_pass(now),
        }
    }

    /// During a trial, dead letters are counted only at its end, as stopping earlier would leave
    /// some uncounted.
    fn is_death_count_due(&self, now: Timestamp) -> bool {
        self.has_uncounted && now >= self.next_death_count && self.breaker.sent_on_trial() == 0
    }

    fn batch_size(&self) -> usize {
        let in_period = |rate| (f64::from(rate) * self.batch_period.as_seconds_f64()) as usize;
        self.rate.map_or(WINDOW, |rate| in_period(rate).clamp(1, WINDOW))
    }

    fn is_due(&self, position: usize) -> bool {
        let item = &self.items[position];
        let is_blocked = || self.pass.blocked.contains(&(item.node.clone(), item.target.clone()));
        item.is_open()
            && !self.pass.deferred.contains(&position)
            && (self.pass.blocked.is_empty() || !is_blocked())
    }

    /// The items that are due next on one node.
    fn window(&self, most: usize) -> Vec<usize> {
        let Some(first) = self.items.get(self.pass.cursor) else { return Vec::new() };
        let on_node = (self.pass.cursor..self.items.len())
            .take_while(|position| self.items[*position].node == first.node);
        on_node.filter(|position| self.is_due(*position)).take(most).collect()
    }

    /// Returns `None` when the job must wait for a trial's outcome, and at the end of a pass.
    fn next_batch(&mut self) -> Option<Step> {
        while self.pass.cursor < self.items.len() && !self.is_due(self.pass.cursor) {
            self.pass.cursor += 1;
        }
        let batch = self.window(self.batch_size());
        let targets = batch.iter().filter_map(|position| self.items[*position].target.as_ref());
        let untried: BTreeSet<&Name> =
            targets.filter(|name| !self.breaker.has_passed(name)).collect();
        if untried.is_empty() && self.breaker.sent_on_trial() == 0 {
            return (!batch.is_empty()).then_some(Step::Apply(batch));
        }

        for target in untried {
            self.breaker.meet(target);
        }
        let mut allowances = self.breaker.allowances();
        let mut trial = self.window(WINDOW);
        trial.retain(|position| {
            let allowance =
                self.items[*position].target.as_ref().and_then(|it| allowances.get_mut(it));
            allowance.filter(|left| **left > 0).map(|left| *left -= 1).is_some()
        });
        trial.truncate(self.batch_size());
        (!trial.is_empty()).then_some(Step::Apply(trial))
    }

    /// Ends the batch of the items at `positions`: defers those that are still open, and charges
    /// those that were acted on to the rate.
    pub fn end_batch(&mut self, positions: &[usize], now: Timestamp) {
        let place = |position: &usize| {
            let item = &self.items[*position];
            (item.node.clone(), item.target.clone())
        };
        let (open, settled): (Vec<usize>, Vec<usize>) =
            positions.iter().partition(|position| self.items[**position].is_open());
        if !open.is_empty() {
            let served: HashSet<_> = settled.iter().map(place).collect();
            let blocked: Vec<_> =
                open.iter().map(place).filter(|it| !served.contains(it)).collect();
            self.pass.blocked.extend(blocked);
            self.pass.deferred.extend(open);
        }
        if settled.is_empty() {
            return;
        }

        // Half as long again leaves room for the work between two batches.
        let taken = now - self.batch_started_at;
        self.batch_period = (taken + taken / 2).clamp(*BATCH_PERIOD.start(), *BATCH_PERIOD.end());
        self.progressed_at = now;
        self.has_uncounted = self.action == Action::Replay && self.breaker.sent() > 0;
        if let Some(rate) = self.rate {
            let was_acted_on =
                |position: &&usize| self.items[**position].state != ItemState::Skipped;
            let count = settled.iter().filter(was_acted_on).count() as i64;
            self.paced_until = self.paced_until + TimeDelta::seconds(count) / i64::from(rate);
        }
    }

    pub fn note_consumption(&mut self, now: Timestamp, states: Vec<(Name, Consumption)>) {
        self.breaker.note_consumption(now, states);
    }

    /// Records how many replayed messages were dead-lettered again from each target. The count was
    /// requested at `asked_at`.
    pub fn note_dead_lettered(
        &mut self,
        asked_at: Timestamp,
        now: Timestamp,
        deaths: &[(Name, u64)],
    ) {
        let is_trial = self.breaker.is_verdict_due();
        let is_from_head = self.holding_queue.is_some();
        let items = &self.items;
        let has_more = |target: &str| {
            let may_go_there = |item: &Item| is_from_head || item.target.as_deref() == Some(target);
            items.iter().any(|item| item.is_open() && may_go_there(item))
        };
        let verdict = self.breaker.note_dead_lettered(deaths, has_more);
        // Past the trial and with nothing left to send, there is nothing to stop.
        self.abort = verdict.err().filter(|_| is_trial || items.iter().any(Item::is_open));
        self.has_uncounted = false;
        let pause = (now - asked_at) * DEATH_COUNT_PAUSE_FACTOR;
        self.next_death_count = now + pause.max(SHORTEST_DEATH_COUNT_PAUSE);
        if is_trial {
            self.progressed_at = now;
        }
    }

    fn count(&self, state: ItemState) -> u64 {
        self.items.iter().filter(|item| item.state == state).count() as u64
    }

    fn ending_for_deaths(&self, what: &str) -> Ending {
        let has_more = self.items.iter().any(Item::is_open);
        let next = if has_more { "resume the job" } else { "replay them in a new job" };
        Ending::new(JobState::Failed, format!("{what}; fix the consumer, then {next}"))
    }

    fn end_pass(&mut self, now: Timestamp) -> Step {
        if self.holding_queue.is_some() {
            self.give_up_unanswered();
        }
        let open = self.count(ItemState::Pending) + self.count(ItemState::Acting);
        if open == 0 {
            return Step::End(self.final_ending());
        }
        if now - self.progressed_at < DEFERRAL_TIMEOUT {
            self.pass = Pass { not_before: now + DEFERRAL_PAUSE, ..Pass::default() };
            return Step::WaitUntil(self.pass.not_before);
        }
        let message = format!(
            "{} left to do: {}; resume the job when that has changed, or plan a new one",
            agreeing(open, "message is", "messages are"),
            self.deferral.as_deref().unwrap_or("the broker did not say what became of them")
        );
        Step::End(Ending::new(JobState::Interrupted, message))
    }

    fn final_ending(&self) -> Ending {
        let acted_on = self.count(ItemState::Done) + self.count(ItemState::InDoubt);
        if acted_on == 0 && !self.items.is_empty() {
            return Ending::new(JobState::Failed, "every message was skipped");
        }
        if acted_on > 0 && self.progress().died_again >= acted_on {
            let sent = counted(acted_on, "replayed message");
            let verb = if acted_on == 1 { "has" } else { "have" };
            return self.ending_for_deaths(&format!("{acted_on} of the {sent} {verb} died again"));
        }
        Ending { state: JobState::Done, message: None }
    }
}
