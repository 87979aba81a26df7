//! The taps that have been asked for on one broker.

use super::plan::TapSpec;
use crate::model::{TimeDelta, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct TapSchedule {
    /// May still include taps that have expired.
    pub specs: Vec<TapSpec>,
    /// Of two members' schedules, the one that was changed later wins.
    pub changed_at: Timestamp,
    /// Rises with each change, so that a caller can wait until its change has been carried out.
    pub version: u64,
    /// The agent is stopping. The taps are removed from the broker, and stay stored for the next
    /// start.
    pub is_suspended: bool,
}

#[derive(Clone, Debug)]
pub enum TapChange {
    /// Replaces any tap on the same routes.
    Start(TapSpec),
    Stop(Vec<TapSpec>),
    Suspend,
    /// Another member's schedule, which is adopted if it is newer, so that the taps outlast that
    /// member.
    Adopt {
        specs: Vec<TapSpec>,
        changed_at: Timestamp,
    },
    /// The taps that an earlier run stored. Their `changed_at` is kept, so that later changes by
    /// other members win.
    Restore {
        specs: Vec<TapSpec>,
        changed_at: Timestamp,
    },
    /// The clock has stepped by this much, and a timed tap keeps its length.
    ClockStepped(TimeDelta),
}

impl TapSchedule {
    pub fn new(configured: Option<TapSpec>) -> Self {
        Self {
            changed_at: configured.as_ref().map_or(Timestamp::MIN, |spec| spec.since),
            specs: Vec::from_iter(configured),
            version: 0,
            is_suspended: false,
        }
    }

    pub fn in_force(&self, now: Timestamp) -> Vec<TapSpec> {
        self.specs.iter().filter(|spec| spec.is_in_force(now)).cloned().collect()
    }

    /// Returns `false` if the change was ignored, as an older schedule is.
    pub fn apply(&mut self, change: TapChange, now: Timestamp) -> bool {
        match change {
            TapChange::Start(started) => {
                self.specs.retain(|spec| spec.is_in_force(now) && spec.route != started.route);
                self.specs.push(started);
                self.changed_at = now;
            }
            TapChange::Stop(stopped) => {
                self.specs.retain(|spec| spec.is_in_force(now) && !stopped.contains(spec));
                self.changed_at = now;
            }
            TapChange::Suspend => {
                self.specs.clear();
                self.is_suspended = true;
            }
            TapChange::Adopt { changed_at, .. } if changed_at <= self.changed_at => return false,
            TapChange::Adopt { specs, changed_at } => {
                self.specs = specs;
                self.changed_at = changed_at;
            }
            TapChange::Restore { specs, changed_at } => {
                self.specs.extend(specs);
                self.changed_at = self.changed_at.max(changed_at);
            }
            TapChange::ClockStepped(step) => {
                for spec in &mut self.specs {
                    spec.since = spec.since + step;
                    spec.until = spec.until.map(|until| until + step);
                }
                self.changed_at = self.changed_at.min(now);
            }
        }
        self.version += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    fn until(millis: i64) -> TapSpec {
        TapSpec { route: None, since: at(0), until: Some(at(millis)), is_configured: false }
    }

    #[test]
    fn a_stopped_tap_is_not_brought_back_by_a_members_older_schedule() {
        let mut schedule = TapSchedule::new(None);
        schedule.apply(TapChange::Start(until(9_000)), at(0));
        schedule.apply(TapChange::Stop(vec![until(9_000)]), at(2_000));
        let theirs = |time| TapChange::Adopt { specs: vec![until(9_000)], changed_at: at(time) };
        assert!(!schedule.apply(theirs(1_000), at(3_000)));
        assert_eq!(schedule.in_force(at(3_000)), []);
        assert!(schedule.apply(theirs(2_500), at(3_000)));
        assert_eq!(schedule.in_force(at(3_000)), [until(9_000)]);
    }

    #[test]
    fn a_timed_tap_keeps_its_length_across_a_step_of_the_clock() {
        let mut schedule = TapSchedule::new(Some(until(9_000)));
        schedule.apply(TapChange::ClockStepped(TimeDelta::seconds(60)), at(61_000));
        assert_eq!([68_000, 70_000].map(|now| schedule.in_force(at(now)).len()), [1, 0]);
    }
}
