//! Holds a job's record against what the broker's own clients saw.

mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use super::broker::{Rules, Sighting};
use super::scenario::{Action, Consumer, Fault, Names, Scenario};

/// The most messages that a replay sends to a target before it knows what becomes of them.
const TRIAL: usize = 20;

/// What a job says of one of its messages.
#[derive(Clone, Debug)]
pub struct Row {
    /// Missing if the agent has not shown the message: a job from the head has not taken it.
    pub number: Option<u64>,
    pub state: String,
}

/// A job that has stopped.
#[derive(Clone, Debug)]
pub struct Stop {
    pub job: Value,
    pub rows: Vec<Row>,
}

impl Stop {
    fn count(&self, field: &str) -> usize {
        self.job[field].as_u64().unwrap_or(0) as usize
    }

    fn rows_in(&self, states: &[&str]) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(move |row| states.contains(&&*row.state))
    }

    /// The messages that a resume would deal with.
    pub fn open_count(&self) -> usize {
        let settled = self.rows_in(&["DONE", "SKIPPED", "IN_DOUBT"]).count();
        self.count("count").saturating_sub(settled)
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} {}/{}",
            self.job["state"].as_str().unwrap(),
            self.job["done"],
            self.job["count"]
        )?;
        for field in ["skipped", "inDoubt", "diedAgain"] {
            if self.count(field) > 0 {
                write!(out, " {field}={}", self.count(field))?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// What the queues held before the job or were given during it, less what a fault deleted.
    pub before: Vec<Sighting>,
    pub after: Vec<Sighting>,
    /// What the targets' consumers accepted.
    pub consumed: Vec<Sighting>,
    /// What another client removed from the dead-letter queue.
    pub taken: Vec<Sighting>,
    pub archived: BTreeSet<u64>,
    /// Null if it was refused.
    pub preview: Value,
    /// Why the preview or the latest start was refused.
    pub refusal: Option<String>,
    pub stops: Vec<Stop>,
}

pub struct Verdict {
    pub breaches: Vec<String>,
    /// What happened, for the count of what was covered.
    pub labels: Vec<String>,
}

/// Where the copies of one dead letter are.
#[derive(Clone, Copy, Default)]
struct Whereabouts {
    /// The original, in the dead-letter queue or its holding queue.
    left: usize,
    taken: usize,
    /// Copies that reached the target, whether they wait, were consumed or died again.
    arrived: usize,
    died_again: usize,
}

struct Oracle<'a> {
    scenario: &'a Scenario,
    rules: &'a Rules,
    names: &'a Names,
    evidence: &'a Evidence,
    letters: BTreeMap<u64, Whereabouts>,
    /// Each breach, with the messages that it concerns.
    breaches: BTreeMap<String, BTreeSet<u64>>,
}

pub fn judge(scenario: &Scenario, rules: &Rules, names: &Names, evidence: &Evidence) -> Verdict {
    let letters = (0..scenario.letter_count()).map(|it| (it, Whereabouts::default())).collect();
    let mut oracle =
        Oracle { scenario, rules, names, evidence, letters, breaches: BTreeMap::new() };
    oracle.locate_copies();
    oracle.check_messages();
    oracle.check_refusal();
    if let Some(last) = evidence.stops.last() {
        oracle.check_selection(last);
        evidence.stops.iter().for_each(|stop| oracle.check_counts(stop));
        oracle.check_trial(&evidence.stops[0], last);
        oracle.check_ending(last);
    }
    let describe = |(breach, numbers): (&String, &BTreeSet<u64>)| match numbers.len() {
        0 => breach.clone(),
        count => format!("{breach}: {count}, such as {:?}", Vec::from_iter(numbers.iter().take(5))),
    };
    Verdict { breaches: oracle.breaches.iter().map(describe).collect(), labels: oracle.labels() }
}

impl Oracle<'_> {
    fn breach(&mut self, breach: impl ToString, number: Option<u64>) {
        self.breaches.entry(breach.to_string()).or_default().extend(number);
    }

    fn source_was_lost(&self) -> bool {
        matches!(self.scenario.fault, Some(Fault::SourceRemade | Fault::NewVolume))
    }

    fn deaths(&self) -> usize {
        self.letters.values().map(|letter| letter.died_again).sum()
    }

    /// Accounts for every copy that a client saw. Only dead letters of the scenario may have moved.
    fn locate_copies(&mut self) {
        let Evidence { before, after, consumed, taken, .. } = self.evidence;
        let source = self.names.source();
        let mut unseen: Vec<&Sighting> = before.iter().collect();
        let taken = taken.iter().map(|sighting| (sighting, true));
        let others = after.iter().chain(consumed).map(|sighting| (sighting, false));
        for (sighting, is_taken) in taken.chain(others) {
            let Sighting { queue, number, mark, flaw } = sighting;
            let is_same =
                |it: &&Sighting| (&it.queue, &it.number, &it.mark) == (queue, number, mark);
            let earlier = unseen.iter().position(is_same).map(|index| unseen.swap_remove(index));
            if let Some(flaw) = flaw
                && earlier.is_none_or(|earlier| earlier.flaw.is_none())
            {
                self.breach(flaw, *number);
            }
            let Some(number) = *number else {
                self.breach(format!("a body in {queue} is damaged"), None);
                continue;
            };
            if earlier.is_some() && (*queue != source || !self.letters.contains_key(&number)) {
                continue;
            }
            let target = self.scenario.target_of(number).map(|index| self.names.queue(index));
            let is_holding = self.evidence.preview["holdingQueue"] == **queue;
            match self.letters.get_mut(&number) {
                Some(letter) if is_taken => letter.taken += 1,
                Some(letter) if earlier.is_some() || is_holding => letter.left += 1,
                Some(letter) if target.as_ref() == Some(queue) => letter.arrived += 1,
                Some(letter) if *queue == source && self.scenario.action == Action::Replay => {
                    letter.arrived += 1;
                    letter.died_again += 1;
                }
                _ => {
                    self.breach(format!("reached {queue}, where it does not belong"), Some(number))
                }
            }
        }
        for Sighting { queue, number, .. } in unseen {
            if *queue != source || number.is_none_or(|it| !self.letters.contains_key(&it)) {
                self.breach(format!("not in the job, and gone from {queue}"), *number);
            }
        }
    }

    fn check_messages(&mut self) {
        let rows = self.evidence.stops.last().map_or(&[][..], |stop| &stop.rows);
        for (number, letter) in self.letters.clone() {
            let own = rows.iter().filter(|row| row.number == Some(number));
            let states: Vec<&str> = own.map(|row| &*row.state).collect();
            let is_in_doubt = |state: &&str| ["IN_DOUBT", "ACTING"].contains(state);
            let state = match states[..] {
                _ if states.iter().any(is_in_doubt) => "IN_DOUBT",
                [] => "not in the job",
                [state] => state,
                _ => {
                    self.breach("listed twice", Some(number));
                    continue;
                }
            };
            if let Some(breach) = self.fault_in(number, letter, state) {
                self.breach(format!("{state}, but {breach}"), Some(number));
            }
        }
    }

    /// What is wrong with a message that the job has in this state.
    fn fault_in(&self, number: u64, letter: Whereabouts, state: &str) -> Option<&'static str> {
        let Whereabouts { left, taken, arrived, .. } = letter;
        let target = self.scenario.target_of(number);
        let is_archived = self.evidence.archived.contains(&number);
        let stays = self.rules.is_log && target.is_some();
        let originals = left + taken;
        let is_lost = match (state, target) {
            ("DONE", Some(_)) => {
                arrived + originals == 0 && self.scenario.fault != Some(Fault::NewVolume)
            }
            ("DONE" | "IN_DOUBT", None) => {
                originals == 0 && !is_archived && !self.source_was_lost()
            }
            _ => arrived + originals == 0 && !self.source_was_lost(),
        };
        if is_lost {
            return Some("LOST");
        }
        if arrived > 0 && self.rules.superseded.contains(&number) {
            return Some("it overwrote a newer value");
        }
        if stays && originals == 0 && !self.source_was_lost() {
            return Some("its original has gone from the log");
        }
        // A message from the head cannot be left pending once it is in hand.
        let may_be_hindered = self.scenario.fault.is_some()
            || target.is_some_and(|target| self.rules.targets[target].is_limited);
        let may_skip = taken > 0
            || (self.rules.takes_from_head && may_be_hindered)
            || self.source_was_lost()
            || self.rules.superseded.contains(&number)
            || target.is_some_and(|target| self.rules.targets[target].is_unsafe);
        let may_doubt = self.scenario.fault.is_some();
        let should_arrive = target.is_some() && self.scenario.fault != Some(Fault::NewVolume);
        // A crash can undo acknowledgements, which only a resume can find out.
        let may_be_back =
            self.scenario.fault == Some(Fault::BrokerKilled) && self.evidence.stops.len() == 1;
        match state {
            "IN_DOUBT" if !may_doubt => Some("nothing went wrong"),
            "IN_DOUBT" if arrived > 0 && !is_archived => Some("it is not in the archive"),
            "IN_DOUBT" => None,
            "DONE" if should_arrive && arrived == 0 => Some("it never reached its target"),
            "DONE" if arrived > 1 => Some("DOUBLED in its target"),
            "DONE" if taken > 0 => Some("another client had taken it"),
            "DONE" if left > usize::from(stays || may_be_back) => Some("it is still a dead letter"),
            "DONE" if !is_archived => Some("it is not in the archive"),
            "DONE" => None,
            _ if arrived > 0 => Some("it was sent"),
            _ if originals > 1 => Some("DOUBLED as a dead letter"),
            "SKIPPED" if !may_skip => Some("nothing stood in its way"),
            _ => None,
        }
    }

    fn check_refusal(&mut self) {
        let Some(refusal) = &self.evidence.refusal else { return };
        let is_unsafe = self.scenario.targets().iter().any(|it| self.rules.targets[*it].is_unsafe);
        if !(is_unsafe && self.scenario.action == Action::Move || self.source_was_lost()) {
            self.breach(format!("refused without cause: {refusal}"), None);
        }
    }

    fn check_selection(&mut self, last: &Stop) {
        let expected = self.scenario.selected_count();
        for count in [&self.evidence.preview["count"], &last.job["count"]] {
            if *count != expected {
                self.breach(format!("the job counts {count} messages, not {expected}"), None);
            }
        }
        if !self.rules.takes_from_head && last.rows.len() as u64 != expected {
            self.breach(format!("the job lists {} of {expected} messages", last.rows.len()), None);
        }
        let unseen_skips = last.rows_in(&["SKIPPED"]).filter(|row| row.number.is_none()).count();
        // A full disk sends messages to the holding queue before the archive can show their ids.
        let is_held_unseen = |it: &&Sighting| {
            self.evidence.preview["holdingQueue"] == *it.queue
                && it.number.is_some_and(|number| !self.evidence.archived.contains(&number))
        };
        let held_unseen = self.evidence.after.iter().filter(is_held_unseen).count();
        if unseen_skips > self.evidence.taken.len() + held_unseen {
            self.breach(format!("{unseen_skips} are skipped as gone, and nobody took them"), None);
        }
        for row in &last.rows {
            let is_selected = match row.number {
                Some(number) => self.scenario.selects(number),
                None => self.rules.takes_from_head && row.state != "DONE",
            };
            if !is_selected {
                self.breach("in the job, but not in its selection", row.number);
            }
        }
    }

    fn check_counts(&mut self, stop: &Stop) {
        let fields: [(&str, &[&str]); 3] =
            [("done", &["DONE"]), ("skipped", &["SKIPPED"]), ("inDoubt", &["IN_DOUBT", "ACTING"])];
        for (field, states) in fields {
            let listed = stop.rows_in(states).count();
            if stop.count(field) != listed {
                self.breach(format!("{stop}, but it lists {listed} as {field}"), None);
            }
        }
        if stop.count("diedAgain") > self.deaths() {
            self.breach(format!("{stop}, but only {} died again", self.deaths()), None);
        }
        let is_explained = self.scenario.fault.is_some() || self.explains(stop);
        if !is_explained {
            self.breach(format!("{stop} without cause: {}", stop.job["message"]), None);
        }
    }

    /// Whether the topology or the consumers are cause for a job to stop in this state.
    fn explains(&self, stop: &Stop) -> bool {
        let targets = self.scenario.targets();
        let may_be_full = targets.iter().any(|it| self.rules.targets[*it].is_limited);
        let did_nothing = stop.count("skipped") == stop.count("count");
        match stop.job["state"].as_str().unwrap() {
            "DONE" => true,
            "FAILED" => did_nothing || (self.deaths() > 0 && stop.job["diedAgain"] != 0),
            "INTERRUPTED" => may_be_full,
            _ => false,
        }
    }

    /// Without a fault, the first run sends a failing consumer only the trial, and counts its deaths.
    fn check_trial(&mut self, first: &Stop, last: &Stop) {
        if self.scenario.fault.is_some() {
            return;
        }
        let sent_to = |stop: &Stop, target: usize| {
            let done = stop.rows_in(&["DONE"]).filter_map(|row| row.number);
            done.filter(|number| self.scenario.target_of(*number) == Some(target)).count()
        };
        let mut breaches = Vec::new();
        let mut is_only_trial = true;
        for target in self.scenario.targets() {
            let consumer = self.scenario.consumers[target];
            if consumer.fails_all() && sent_to(first, target) > TRIAL {
                breaches.push(format!("{first}, although a consumer failed the whole trial"));
            }
            let can_die = !matches!(consumer, Consumer::Absent | Consumer::Succeeds);
            is_only_trial &= !self.rules.targets[target].expires;
            // Each run that sends to a consumer that fails them all ends at its trial.
            let ends_at_trial = consumer.fails_all();
            is_only_trial &= !can_die || ends_at_trial || sent_to(last, target) <= TRIAL;
        }
        let deaths = self.deaths();
        if is_only_trial && last.job.get("diedAgain").is_some_and(|count| *count != deaths) {
            breaches.push(format!("{last}, but {deaths} died again in the trial"));
        }
        breaches.into_iter().for_each(|breach| self.breach(breach, None));
    }

    fn check_ending(&mut self, last: &Stop) {
        let count = last.count("count");
        let is_watched = |target: &usize| self.scenario.consumers[*target].fails_all();
        let all_died_in_view = self.deaths() >= count
            && self.scenario.fault.is_none()
            && self.scenario.targets().iter().all(is_watched);
        let fault = match last.job["state"].as_str().unwrap() {
            "DONE" if last.open_count() > 0 => "messages are pending",
            "DONE" if last.count("skipped") == count => "every message was skipped",
            "DONE" if all_died_in_view || last.count("diedAgain") == count => "all died again",
            _ if self.explains(last) || self.source_was_lost() => return,
            _ => "the fault is over and nothing stands in its way",
        };
        self.breach(format!("{last} in the end, but {fault}"), None);
    }

    fn labels(&self) -> Vec<String> {
        let Evidence { stops, .. } = self.evidence;
        let Some(last) = stops.last() else { return vec!["outcome refused".to_owned()] };
        let was_stopped_by_fault =
            self.scenario.fault.is_some() && stops[0].job["state"] == "INTERRUPTED";
        let copies = |it: &Whereabouts| it.arrived + if self.rules.is_log { 0 } else { it.left };
        let outcomes = [
            (last.job["state"].as_str().unwrap(), true),
            ("interrupted by its fault", was_stopped_by_fault),
            ("messages skipped", last.count("skipped") > 0),
            ("messages in doubt", last.count("inDoubt") > 0),
            ("messages doubled", self.letters.values().any(|letter| copies(letter) > 1)),
            ("second deaths", self.deaths() > 0),
        ];
        outcomes.iter().filter(|it| it.1).map(|(name, _)| format!("outcome {name}")).collect()
    }
}
