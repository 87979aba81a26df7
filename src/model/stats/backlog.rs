//! Follows one backlog over time: whether it keeps growing, and whether its consumer works in batches.

use crate::model::{TimeDelta, Timestamp};

/// Depths are compared this far apart, which is longer than RabbitMQ's statistics and Kafka's commits
/// take to change.
pub const STEP: TimeDelta = TimeDelta::seconds(9);
/// A backlog that rises for less than this is a burst, or the time between two commits.
const SHORTEST_GROWTH: TimeDelta = TimeDelta::seconds(35);
const FEWEST_RISES: u32 = 3;
const FEWEST_MESSAGES: u64 = 10;
/// A busy queue's depth varies by some seconds' worth of its traffic.
const SECONDS_OF_TRAFFIC: f64 = 8.0;
/// A step that rises this many times as fast as those before it starts a new growth, so that small
/// changes ahead of a burst do not add to its length.
const STEEPER: f64 = 4.0;
/// A growth is over when the depth has not risen for this long.
const LONGEST_PLATEAU: TimeDelta = TimeDelta::minutes(1);
/// A consumer has caught up when what is left has arrived within this time. Depths may be read some
/// time after a batch has ended.
const CAUGHT_UP_WITHIN: TimeDelta = TimeDelta::seconds(30);
/// A batch consumer takes nothing for at least this long while messages wait.
const SHORTEST_PAUSE: TimeDelta = TimeDelta::seconds(18);
/// A consumer that stays and keeps up for this long has recovered, and does not work in batches.
const STEADY_FOR: TimeDelta = TimeDelta::minutes(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub at: Timestamp,
    pub depth: u64,
    /// A total of what the consumers have taken.
    pub taken: u64,
    pub has_consumer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Growth {
    pub since: Timestamp,
    pub from_depth: u64,
    /// Messages a second, over the whole growth.
    pub gained: f64,
    pub taken: f64,
}

#[derive(Debug)]
pub struct Backlog {
    /// The last two steps, the newer first.
    steps: [Reading; 2],
    /// The step from which the depth has been rising.
    start: Reading,
    rises: u32,
    rose_at: Timestamp,
    growth: Option<Growth>,
    /// The last reading with progress or with nothing to do.
    worked: Reading,
    /// The start of a pause from which the consumer has not caught up, and the greatest depth since.
    pause: Option<(Reading, u64)>,
    /// The longest time that a batch consumer has needed to catch up, and when it last did.
    cycle: Option<(TimeDelta, Timestamp)>,
}

/// Messages gained a second.
fn slope(from: Reading, to: Reading) -> f64 {
    to.depth.saturating_sub(from.depth) as f64 / (to.at - from.at).max(STEP).as_seconds_f64()
}

impl Backlog {
    pub fn new(first: Reading) -> Self {
        Self {
            steps: [first; 2],
            start: first,
            rises: 0,
            rose_at: first.at,
            growth: None,
            worked: first,
            pause: None,
            cycle: None,
        }
    }

    pub fn add(&mut self, reading: Reading) {
        self.follow_batches(reading);
        if reading.at - self.steps[0].at >= STEP {
            self.follow_growth(reading);
            self.steps = [reading, self.steps[0]];
        }
    }

    pub fn growth(&self) -> Option<Growth> {
        self.growth
    }

    /// Whether the consumer has caught up before, after being behind for about as long as it is now.
    pub fn awaits_next_batch(&self, now: Timestamp) -> bool {
        let behind_since = self.pause.map_or(self.worked.at, |(start, _)| start.at);
        self.cycle.is_some_and(|(cycle, _)| now - behind_since <= cycle + cycle / 2 + STEP)
    }

    fn follow_batches(&mut self, reading: Reading) {
        let is_working = reading.taken != self.worked.taken || reading.depth == 0;
        if is_working {
            self.worked = reading;
        } else if reading.at - self.worked.at >= SHORTEST_PAUSE {
            self.pause.get_or_insert((self.worked, 0));
        }
        let Some((start, peak)) = &mut self.pause else {
            let is_steady = is_working && reading.has_consumer;
            self.cycle.take_if(|(_, at)| is_steady && reading.at - *at > STEADY_FOR);
            return;
        };

        *peak = reading.depth.max(*peak);
        let behind_for = reading.at - start.at;
        let recent_share =
            (CAUGHT_UP_WITHIN.as_seconds_f64() / behind_for.as_seconds_f64()).min(0.5);
        if !is_working || reading.depth as f64 > *peak as f64 * recent_share {
            return;
        }
        // A queue that was purged, or whose messages expired, says nothing of its consumer.
        if reading.taken > start.taken {
            let longest = self.cycle.map_or(behind_for, |(cycle, _)| cycle.max(behind_for));
            self.cycle = Some((longest, reading.at));
        }
        self.pause = None;
    }

    fn follow_growth(&mut self, reading: Reading) {
        let last = self.steps[0];
        if self.growth.is_none() && slope(last, reading) > STEEPER * slope(self.start, last) {
            (self.start, self.rises) = (last, 0);
        }
        if reading.depth > last.depth {
            (self.rises, self.rose_at) = (self.rises + 1, reading.at);
        }
        // One dip does not end a growth that has been reported, or its alert would come and go.
        let earlier = self.steps[usize::from(self.growth.is_some())];
        if reading.depth < earlier.depth
            || reading.depth <= self.start.depth
            || reading.at - self.rose_at > LONGEST_PLATEAU
        {
            (self.start, self.rises, self.growth) = (reading, 0, None);
            return;
        }

        let seconds = (reading.at - self.start.at).as_seconds_f64();
        let gained = reading.depth - self.start.depth;
        let taken = reading.taken.saturating_sub(self.start.taken);
        let arriving = gained.saturating_add(taken) as f64 / seconds;
        let is_proven = self.rises >= FEWEST_RISES
            && self.rose_at - self.start.at >= SHORTEST_GROWTH
            && gained >= FEWEST_MESSAGES
            && gained as f64 >= arriving * SECONDS_OF_TRAFFIC;
        self.growth = (is_proven || self.growth.is_some()).then_some(Growth {
            since: self.start.at,
            from_depth: self.start.depth,
            gained: slope(self.start, reading),
            taken: taken as f64 / seconds,
        });
    }
}

impl Growth {
    /// Completes a sentence about a backlog.
    pub fn describe(&self, depth: u64, now: Timestamp) -> String {
        let lasted = (now - self.since).to_words();
        format!(
            "has grown from {} to {depth} in {lasted}, by {:.1} a second",
            self.from_depth, self.gained
        )
    }

    pub fn forecast(&self, depth: u64, limit: u64) -> String {
        let left = TimeDelta((limit.saturating_sub(depth) as f64 / self.gained * 1e6) as i64);
        match depth < limit {
            true => format!("it will reach its limit of {limit} in about {}", left.to_words()),
            false => format!("it has reached its limit of {limit}"),
        }
    }
}
