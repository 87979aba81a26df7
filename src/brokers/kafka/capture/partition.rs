//! The reading of one partition: which records have been fetched and emitted, and up to what time
//! the partition is known to be completely read.
//!
//! That time is [`PartitionReader::through`]. Producers may set any timestamp, so it advances in
//! only two ways:
//!
//! - Once reading passes a high watermark, to just before the time when that watermark was asked
//!   for.
//! - While catching up, to `DISORDER` before the oldest record in the buffer.
//!
//! Records are emitted once each, in offset order. Records that the broker deleted before they were
//! read are reported as a [`Hole`]. This module does no I/O.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::model::{Interval, Observation, TimeDelta, Timestamp};

/// A record is emitted only with this many records buffered, if the partition has that many, so
/// that one wrong timestamp cannot hold the others back.
const LOOKAHEAD: usize = 16;
const BUFFER: usize = 128;
/// While catching up, no later record is assumed to be this much older than all buffered ones.
const DISORDER: TimeDelta = TimeDelta::minutes(1);
/// A record is in the log a little before it is replicated, and so before a watermark shows it.
const REPLICATION_TIME: TimeDelta = TimeDelta::millis(250);
/// The merge waits this long for a partition that should have records and delivers none.
const STARVATION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MARKS: usize = 8;

#[derive(Debug)]
pub struct Entry {
    pub offset: i64,
    /// When the record was written. Once the entry is buffered, this is the earliest such time
    /// among the entry and those behind it.
    pub time: Timestamp,
    pub observation: Option<Observation>,
}

/// Records are missing before the next record to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hole {
    /// The records were deleted before this partition was first read.
    Old,
    /// Up to this many records were lost while they were due to be read.
    Lost(u64),
}

#[derive(Debug, Default)]
pub struct PartitionReader {
    /// Another member reads this partition, so this reader is never placed.
    pub is_foreign: bool,
    /// The first offset that has not been emitted.
    pub next: Option<i64>,
    /// Every record that was written up to this time has been emitted.
    pub through: Timestamp,
    /// The latest time of any emitted record.
    pub reached: Timestamp,
    pub last_record: Option<i64>,
    pub hole: Option<Hole>,
    /// The broker says that it has no such offset.
    pub is_out_of_range: bool,
    /// The first offset that has not been fetched. `None` until [`Self::place`] is called.
    fetched: Option<i64>,
    buffer: VecDeque<Entry>,
    /// The last stable offset at the last probe: the end of what can be read.
    stable: i64,
    /// High watermarks that have not been reached, each with a time before it was read.
    marks: VecDeque<(i64, Timestamp)>,
    waited: Duration,
}

impl PartitionReader {
    pub fn new(next: Option<i64>, through: Timestamp) -> Self {
        Self { next, through, ..Self::default() }
    }

    /// Places the reader within the offsets that the partition holds, and returns the offset to
    /// fetch from. `first` is where a partition that has never been read starts.
    pub fn place(&mut self, held: Range<i64>, first: i64) -> i64 {
        let start = match self.next {
            None if first <= held.start && held.start > 0 => {
                self.hole.get_or_insert(Hole::Old);
                held.start
            }
            None => first,
            Some(next) if next < held.start => {
                self.hole = Some(Hole::Lost(held.start.abs_diff(next)));
                held.start
            }
            // An unclean election has cut the log short.
            Some(next) if next > held.end && self.is_out_of_range => {
                self.hole = Some(Hole::Lost(0));
                self.last_record = None;
                held.end
            }
            Some(next) => next,
        };
        self.fetched = Some(start);
        self.is_out_of_range = false;
        start
    }

    /// Forgets what was fetched and not emitted.
    pub fn unplace(&mut self) {
        self.fetched = None;
        self.buffer.clear();
    }

    pub fn add_watermarks(&mut self, stable: i64, high: i64, asked_at: Timestamp) {
        self.stable = stable;
        if self.marks.len() == MAX_MARKS || self.marks.back().is_some_and(|(last, _)| *last == high)
        {
            self.marks.pop_back();
        }
        self.marks.push_back((high, asked_at - REPLICATION_TIME));
    }

    pub fn is_running_low(&self) -> bool {
        self.buffer.len() < LOOKAHEAD
    }

    fn wants_records(&self) -> bool {
        self.fetched.is_some_and(|fetched| fetched < self.stable) && self.is_running_low()
    }

    /// Takes records for as long as `fetch` has any and there is room. An `Err` is the offset at
    /// which the partition ends.
    pub fn fill(&mut self, mut fetch: impl FnMut() -> Option<Result<Entry, i64>>) {
        while self.buffer.len() < BUFFER
            && let Some(fetched) = fetch()
        {
            let end =
                fetched.as_ref().map_or_else(|end| *end, |entry| entry.offset.saturating_add(1));
            if Some(end) > self.fetched {
                self.fetched = Some(end);
                self.waited = Duration::ZERO;
                self.buffer.extend(fetched.ok());
            }
        }
        let mut earliest = Timestamp::MAX;
        for entry in self.buffer.iter_mut().rev() {
            earliest = earliest.min(entry.time);
            entry.time = earliest;
        }
    }

    /// Whether the merge should wait for this partition's records to be fetched.
    pub fn is_starved(&self) -> bool {
        self.wants_records() && self.waited < STARVATION_TIMEOUT
    }

    pub fn wait(&mut self, pause: Duration) {
        self.waited += pause;
    }

    pub fn give_up_waiting(&mut self) {
        self.waited = STARVATION_TIMEOUT;
    }

    /// The time of the next record to emit. Records that came after the last probe wait for the
    /// next probe, by which the other partitions will have caught up too.
    pub fn due(&self) -> Option<Timestamp> {
        self.buffer.front().filter(|entry| entry.offset < self.stable).map(|entry| entry.time)
    }

    pub fn pop(&mut self) -> Option<Observation> {
        let entry = self.buffer.pop_front()?;
        self.next = Some(entry.offset.saturating_add(1));
        self.last_record = Some(entry.offset);
        self.reached = self.reached.max(entry.time);
        entry.observation
    }

    /// Advances `next` and `through` by the offsets passed. Returns a hole and its period, once the
    /// end of that period is known.
    pub fn settle(&mut self, now: Timestamp) -> Option<(Hole, Interval)> {
        let fetched = self.fetched?;
        let front = self.buffer.front();
        if self.hole.is_some() && front.is_none() && fetched < self.stable {
            return None;
        }
        let hole = self
            .hole
            .take()
            .map(|hole| (hole, Interval::new(self.through, front.map_or(now, |it| it.time))));
        // Markers, aborted records and compacted ones leave offsets with no record.
        let next = front.map_or(fetched, |entry| entry.offset);
        self.next = Some(next);
        if let Some(front) = front.filter(|_| !self.wants_records()) {
            self.through = self.through.max(front.time - DISORDER);
        }
        while let Some(&(high, at)) = self.marks.front()
            && high <= next
        {
            self.through = self.through.max(at);
            self.marks.pop_front();
        }
        hole
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::{at, during, seeded};

    fn fill(reader: &mut PartitionReader, records: &[(i64, i64)], end: Option<i64>) {
        let entries = records
            .iter()
            .map(|&(offset, time)| Ok(Entry { offset, time: at(time), observation: None }));
        let mut fetched = entries.chain(end.map(Err));
        reader.fill(|| fetched.next());
    }

    fn placed(next: i64, held: Range<i64>) -> PartitionReader {
        let mut reader = PartitionReader::new(Some(next), at(0));
        reader.place(held, 0);
        reader
    }

    #[test]
    fn an_open_transaction_holds_the_proof_back_until_its_marker_is_passed() {
        let mut reader = placed(6, 0..8);
        reader.add_watermarks(6, 8, at(5_000));
        reader.settle(at(5_000));
        assert_eq!((reader.through, reader.is_starved()), (at(0), false));

        reader.add_watermarks(9, 9, at(9_000));
        fill(&mut reader, &[], Some(9));
        assert_eq!(reader.settle(at(9_000)), None);
        assert_eq!((reader.next, reader.through), (Some(9), at(8_750)));
    }

    #[test]
    fn deleted_offsets_are_a_hole_up_to_the_first_record_left() {
        let mut reader = placed(3, 10..12);
        reader.add_watermarks(12, 12, at(9_000));
        assert_eq!((reader.settle(at(9_000)), reader.next), (None, Some(3)));
        fill(&mut reader, &[(10, 4_000), (11, 5_000)], None);
        assert_eq!(reader.settle(at(9_000)), Some((Hole::Lost(7), during(0, 4_000))));
    }

    #[test]
    fn a_timestamp_from_the_future_proves_nothing_and_holds_nothing_back() {
        let mut reader = placed(0, 0..2);
        reader.add_watermarks(2, 2, at(900_000));
        fill(&mut reader, &[(0, 800_000), (1, 1_000)], None);
        reader.settle(at(900_000));
        assert_eq!((reader.due(), reader.through), (Some(at(1_000)), at(0)));
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn no_unread_record_is_older_than_the_time_claimed_complete(
            steps in prop::collection::vec((0..6u8, 0..40_000i64), 0..300),
        ) {
            let mut reader = placed(0, 0..0);
            let mut log = Vec::new();
            let mut emitted = Vec::new();
            let mut now = 0;
            for (step, pause) in steps {
                now += 1 + pause;
                let high = log.len() as i64;
                match step {
                    0 => log.push(Some(now)),
                    1 => log.push(None),
                    2 => reader.add_watermarks(high, high, at(now)),
                    3 => {
                        let rest = (0..).zip(&log).filter_map(|(offset, time)| Some((offset, (*time)?)));
                        fill(&mut reader, &rest.collect::<Vec<_>>(), Some(high));
                    }
                    4 => {
                        reader.unplace();
                        reader.place(0..high, 0);
                    }
                    _ if reader.due().is_some() => {
                        reader.pop();
                        emitted.extend(reader.last_record);
                    }
                    _ => {}
                }
                reader.settle(at(now));
                let records: Vec<_> = (0..).zip(&log).filter_map(|(offset, time)| Some((offset, (*time)?))).collect();
                prop_assert!(emitted.iter().eq(records.iter().map(|(offset, _)| offset).take(emitted.len())));
                prop_assert!(records[emitted.len()..].iter().all(|(_, time)| at(*time) > reader.through));
            }
        }
    }
}
