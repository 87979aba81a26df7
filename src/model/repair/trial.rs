//! Stops a replay whose messages are dead-lettered again ("die" again).
//!
//! If the consumer has not been fixed, a replay only sends every message back to the dead-letter
//! queue. So each target first gets at most [`TRIAL_SIZE`] messages, the trial. The rest follow
//! once consumers have handled those and few have come back.
//!
//! - The job waits only for targets that were seen to have a consumer, and for at most
//!   `TRIAL_TIMEOUT`.
//! - A trial that is not seen to be consumed is undecided, and stops the job.
//! - After the trial, a high count of new dead letters still stops the job.
//! - The counts cover one run. A resumed job has a new trial, unless the last one was undecided.

use std::collections::BTreeMap;

use super::Consumption;
use crate::model::explain::plural::counted;
use crate::model::{Name, TimeDelta, Timestamp};

/// How many messages each target gets in its trial.
pub const TRIAL_SIZE: u64 = 20;
const TRIAL_TIMEOUT: TimeDelta = TimeDelta::seconds(60);
/// A rejected message takes a moment to reach its dead-letter queue, or to cross to another node.
const SETTLING_TIME: TimeDelta = TimeDelta::millis(500);
const SHORTEST_POLL: TimeDelta = TimeDelta::millis(50);
const LONGEST_POLL: TimeDelta = TimeDelta::seconds(1);

/// Whether so many replayed messages were dead-lettered again that the cause cannot have been
/// fixed.
fn should_abort(died: u64, sent: u64) -> bool {
    died >= 100 || (died >= 5 && died * 10 >= sent)
}

/// Like `should_abort`, but also true if more than half came back, as a trial may be too small to
/// reach those thresholds.
pub fn has_failed_trial(died: u64, sent: u64) -> bool {
    should_abort(died, sent) || died * 2 > sent
}

#[derive(Debug, Default)]
struct Target {
    sent: u64,
    died: u64,
    has_passed: bool,
    /// Stays set if the consumers leave, as a consumer may crash on the trial messages themselves.
    had_consumers: bool,
}

/// The wait for consumers to get through a trial.
#[derive(Debug)]
struct Wait {
    since: Timestamp,
    next_poll: Timestamp,
    consumed_since: Option<Timestamp>,
    is_over: bool,
    /// A target that was not seen to be consumed at the last poll.
    unconsumed: Option<(Name, Consumption)>,
}

/// Why a replay must stop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Abort {
    Deaths(String),
    /// The trial was inconclusive.
    Undecided(String),
}

/// What one run of a replay has sent to each target, and what has come of it.
#[derive(Debug, Default)]
pub struct ReplayBreaker {
    skips_trial: bool,
    targets: BTreeMap<Name, Target>,
    wait: Option<Wait>,
}

impl ReplayBreaker {
    pub fn new(skips_trial: bool) -> Self {
        Self { skips_trial, ..Self::default() }
    }

    fn target(&mut self, name: &Name) -> &mut Target {
        let fresh = Target { has_passed: self.skips_trial, ..Target::default() };
        self.targets.entry(name.clone()).or_insert(fresh)
    }

    /// Puts a target on trial, unless the target is known already or the run skips trials.
    pub fn meet(&mut self, target: &Name) {
        self.target(target);
    }

    pub fn note_consumers(&mut self, target: &Name) {
        self.target(target).had_consumers = true;
    }

    pub fn note_sent(&mut self, target: &Name) {
        self.target(target).sent += 1;
    }

    pub fn has_passed(&self, target: &str) -> bool {
        self.targets.get(target).map_or(self.skips_trial, |target| target.has_passed)
    }

    fn on_trial(&self) -> impl Iterator<Item = (&Name, &Target)> {
        self.targets.iter().filter(|(_, target)| !target.has_passed)
    }

    /// How many more messages a target may be sent now.
    pub fn allowance(&self, target: &str) -> u64 {
        let sent = self.targets.get(target).map_or(0, |target| target.sent);
        if self.has_passed(target) { u64::MAX } else { TRIAL_SIZE.saturating_sub(sent) }
    }

    /// How many more messages each target on trial may be sent.
    pub fn allowances(&self) -> BTreeMap<Name, u64> {
        let allowed = |target: &Target| TRIAL_SIZE.saturating_sub(target.sent);
        let open = self.on_trial().filter(|(_, target)| allowed(target) > 0);
        open.map(|(name, target)| (name.clone(), allowed(target))).collect()
    }

    /// How many messages are in trials that have no verdict yet.
    pub fn sent_on_trial(&self) -> u64 {
        self.on_trial().map(|(_, target)| target.sent).sum()
    }

    /// Whether all of `targets` have passed. An empty list gives `false`, unless the run skips
    /// trials.
    pub fn have_all_passed(&self, targets: &[Name]) -> bool {
        self.skips_trial || (!targets.is_empty() && targets.iter().all(|it| self.has_passed(it)))
    }

    pub fn sent(&self) -> u64 {
        self.targets.values().map(|target| target.sent).sum()
    }

    pub fn died(&self) -> u64 {
        self.targets.values().map(|target| target.died).sum::<u64>().min(self.sent())
    }

    pub fn start_waiting(&mut self, now: Timestamp) {
        let wait = Wait {
            since: now,
            next_poll: now,
            consumed_since: None,
            is_over: false,
            unconsumed: None,
        };
        self.wait = Some(wait);
    }

    /// When to poll the consumers next. Returns `None` unless the job is waiting for a trial.
    pub fn next_poll(&self) -> Option<Timestamp> {
        self.wait.as_ref().filter(|wait| !wait.is_over).map(|wait| wait.next_poll)
    }

    /// Whether the wait is over, so that the trial needs only the count of new dead letters.
    pub fn is_verdict_due(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_over)
    }

    /// The targets whose consumers are awaited, with how many messages each was sent.
    pub fn awaited(&self) -> Vec<(Name, u64)> {
        let awaited = self.on_trial().filter(|(_, target)| target.had_consumers && target.sent > 0);
        awaited.map(|(name, target)| (name.clone(), target.sent)).collect()
    }

    /// Takes the state of each awaited target on each node.
    pub fn note_consumption(&mut self, now: Timestamp, mut states: Vec<(Name, Consumption)>) {
        let Some(wait) = &mut self.wait else { return };
        states.retain(|(_, state)| *state != Consumption::Consumed);
        let waiting = states.iter().find(|(_, state)| *state == Consumption::Waiting);
        wait.unconsumed = waiting.or(states.first()).cloned();
        if waiting.is_some() {
            let waited = now - wait.since;
            wait.consumed_since = None;
            wait.next_poll = now + (waited / 10).clamp(SHORTEST_POLL, LONGEST_POLL);
            wait.is_over = waited >= TRIAL_TIMEOUT;
        } else {
            wait.next_poll = *wait.consumed_since.get_or_insert(now) + SETTLING_TIME;
            wait.is_over = now >= wait.next_poll;
        }
    }

    /// Records each node's count of new dead letters by target, and decides whether the replay must
    /// stop. `has_more` tells whether the job has further messages for a target.
    pub fn note_dead_lettered(
        &mut self,
        deaths: &[(Name, u64)],
        has_more: impl Fn(&str) -> bool,
    ) -> Result<(), Abort> {
        for (name, target) in &mut self.targets {
            let counted = deaths.iter().filter(|(of, _)| of == name).map(|(_, died)| died).sum();
            target.died = target.died.max(counted);
        }
        let Some(wait) = self.wait.take() else { return self.judge(should_abort, has_more) };
        self.judge(has_failed_trial, has_more)?;
        if let Some((target, state)) = wait.unconsumed {
            return Err(Abort::Undecided(undecided(&target, &state, self.died())));
        }
        for target in self.targets.values_mut().filter(|target| target.sent > 0) {
            target.has_passed = true;
        }
        Ok(())
    }

    /// Applies `has_failed` to the totals, and then to each target. A single target stops the job
    /// only while the job has more messages for it.
    fn judge(
        &self,
        has_failed: fn(u64, u64) -> bool,
        has_more: impl Fn(&str) -> bool,
    ) -> Result<(), Abort> {
        let fails = |(name, target): &(&Name, &Target)| {
            has_failed(target.died.min(target.sent), target.sent) && has_more(name)
        };
        let (died, sent, place) = if has_failed(self.died(), self.sent()) {
            (self.died(), self.sent(), String::new())
        } else if let Some((name, target)) = self.targets.iter().find(fails) {
            (target.died.min(target.sent), target.sent, format!(" in {name}"))
        } else {
            return Ok(());
        };
        Err(Abort::Deaths(format!(
            "{died} of the {} {} died again{place}",
            counted(sent, "replayed message"),
            if died == 1 { "has" } else { "have" },
        )))
    }
}

fn undecided(target: &str, state: &Consumption, died: u64) -> String {
    let cause = match state {
        Consumption::Unknown(reason) => {
            format!(
                "the agent cannot see whether the trial messages in {target} are consumed: {reason}"
            )
        }
        _ => format!(
            "the trial messages in {target} were not consumed within {}",
            TRIAL_TIMEOUT.to_words()
        ),
    };
    let deaths = if died > 0 { format!(", and {died} died again") } else { String::new() };
    format!(
        "{cause}{deaths}; check the consumer, then resume the job, which sends the rest with no further trial"
    )
}
