//! Tells how far the copies have been read, and whether the broker may have discarded any.
//!
//! We send marks to our own tap at the lowest priority, so every earlier copy is delivered first.
//! The broker discards silently, but only from a backlog at its limit. That backlog is then either
//! received between one mark's sending and the next one's arrival, or still waiting.

use crate::model::{TimeDelta, Timestamp};

/// While copies flow, marks are at least this far apart.
const SHORTEST_PAUSE: TimeDelta = TimeDelta::millis(50);
/// After this a mark counts as discarded, and another is sent.
pub const REQUEST_TIMEOUT: TimeDelta = TimeDelta::seconds(5);

/// Small copies and large ones wait in separate queues, both for Core and for AMQP.
pub const COPY_QUEUES: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    pub messages: [usize; COPY_QUEUES],
    /// Of the broker's memory.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
struct Marker {
    number: u64,
    sent_at: Timestamp,
    /// What had been received when it was sent.
    volume: Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Every copy made before this time has been received or lost.
    pub caught_up_to: Timestamp,
    /// None was lost from this time on.
    pub unbroken_since: Timestamp,
}

#[derive(Debug)]
pub struct Markers {
    limits: Volume,
    received: Volume,
    last_arrived: Marker,
    /// With the lanes in which it has arrived.
    pending: Option<(Marker, [bool; COPY_QUEUES])>,
    unbroken_since: Timestamp,
}

impl Markers {
    /// `now` is a time at which the queues were there, and empty.
    pub fn new(limits: Volume, now: Timestamp) -> Self {
        let received = Volume::default();
        let last_arrived = Marker { number: 0, sent_at: now, volume: received };
        Self { limits, received, last_arrived, pending: None, unbroken_since: now }
    }

    pub fn progress(&self) -> Progress {
        Progress { caught_up_to: self.last_arrived.sent_at, unbroken_since: self.unbroken_since }
    }

    pub fn note_loss(&mut self, now: Timestamp) {
        self.unbroken_since = self.unbroken_since.max(now);
    }

    /// The number of a mark to send now, if one is due. Someone waits for copies up to `wanted`.
    pub fn next_due(&mut self, wanted: Timestamp, now: Timestamp) -> Option<u64> {
        let last = self.pending.map_or(self.last_arrived, |(marker, _)| marker);
        let is_due = if self.pending.is_some() {
            now - last.sent_at > REQUEST_TIMEOUT
        } else {
            let is_flowing = self.received.messages != last.volume.messages;
            wanted > last.sent_at || (is_flowing && now - last.sent_at >= SHORTEST_PAUSE)
        };
        let marker = Marker { number: last.number + 1, sent_at: now, volume: self.received };
        if is_due {
            self.pending = Some((marker, [false; COPY_QUEUES]));
        }
        is_due.then_some(marker.number)
    }

    pub fn add_copy(&mut self, copy_queue: usize, bytes: usize, now: Timestamp) {
        self.received.messages[copy_queue] += 1;
        self.received.bytes += bytes;
        let received = self.received;
        let before = self.last_arrived.volume;
        let limits = self.limits;
        // A mark takes up a place too.
        let places = received.messages[copy_queue] - before.messages[copy_queue] + 1;
        if places >= limits.messages[copy_queue] || received.bytes - before.bytes >= limits.bytes {
            self.note_loss(now);
        }
    }

    pub fn add_arrival(&mut self, copy_queue: usize, number: u64) {
        let Some((marker, copy_queues)) =
            self.pending.as_mut().filter(|(marker, _)| marker.number == number)
        else {
            return;
        };
        copy_queues[copy_queue] = true;
        if *copy_queues == [true; COPY_QUEUES] {
            let marker = *marker;
            if marker.number > self.last_arrived.number + 1 {
                self.note_loss(marker.sent_at);
            }
            self.last_arrived = marker;
            self.pending = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::{at, seeded};

    const LIMIT: usize = 8;

    fn markers() -> Markers {
        Markers::new(Volume { messages: [LIMIT; COPY_QUEUES], bytes: usize::MAX }, at(0))
    }

    #[test]
    fn a_mark_counts_once_it_is_in_every_lane_and_one_that_never_comes_is_a_loss() {
        let mut markers = markers();
        assert_eq!(markers.next_due(at(0), at(900)), None);
        assert_eq!(markers.next_due(at(990), at(1_000)), Some(1));
        markers.add_arrival(0, 1);
        assert_eq!(markers.progress().caught_up_to, at(0));
        (1..COPY_QUEUES).for_each(|copy_queue| markers.add_arrival(copy_queue, 1));
        assert_eq!(markers.progress(), Progress { caught_up_to: at(1_000), unbroken_since: at(0) });

        let sent = [2_000, 3_000, 8_000].map(|now| markers.next_due(at(2_000), at(now)));
        assert_eq!(sent, [Some(2), None, Some(3)]);
        (0..COPY_QUEUES).for_each(|copy_queue| markers.add_arrival(copy_queue, 3));
        assert_eq!(
            markers.progress(),
            Progress { caught_up_to: at(8_000), unbroken_since: at(8_000) }
        );
    }

    proptest! {
        #![proptest_config(seeded(500))]

        /// A queue that discards its oldest or its newest when full, filled and read at any pace.
        #[test]
        fn no_loss_falls_in_a_period_that_is_called_unbroken(
            steps in prop::collection::vec((0..16usize, 0..20usize), 1..80),
            drops_oldest: bool,
        ) {
            let (mut markers, mut queue, mut losses) = (markers(), VecDeque::new(), Vec::new());
            let capacity = if drops_oldest { 2 * LIMIT } else { LIMIT };
            for (now, (made, read)) in (1..).map(|step| at(step * 1_000)).zip(steps) {
                let marker = markers.next_due(now, now);
                marker.inspect(|number| (1..COPY_QUEUES).for_each(|copy_queue| markers.add_arrival(copy_queue, *number)));
                for message in marker.map(Some).into_iter().chain(vec![None; made]) {
                    queue.push_back(message);
                    if queue.len() > capacity {
                        let lost = if drops_oldest { queue.pop_front() } else { queue.pop_back() };
                        losses.extend((lost == Some(None)).then_some(now + TimeDelta(1)));
                    }
                }
                for message in queue.drain(..read.min(queue.len())) {
                    match message {
                        Some(number) => markers.add_arrival(0, number),
                        None => markers.add_copy(0, 0, now + TimeDelta(2)),
                    }
                }
                if drops_oldest && queue.len() >= LIMIT {
                    markers.note_loss(now + TimeDelta(2));
                }
                let Progress { caught_up_to, unbroken_since } = markers.progress();
                prop_assert!(!losses.iter().any(|lost| (unbroken_since..caught_up_to).contains(lost)));
            }
        }
    }
}
