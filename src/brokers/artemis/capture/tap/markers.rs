//! Tracks how far a tap's copies have been read, and whether the broker may have dropped any.
//!
//! The agent sends numbered markers to its own tap address at the lowest priority, so every earlier
//! copy is delivered first. Once a marker has arrived in every copy queue, its send time becomes
//! the `caught_up_to` watermark.
//!
//! The broker drops copies silently, but only from a backlog that is at its limit. That backlog is
//! then either received between the sending of one marker and the arrival of the next, which this
//! module counts, or still waiting on the broker. A marker that never arrives is also a loss.

use crate::model::{TimeDelta, Timestamp};

/// While copies flow, markers are at least this far apart.
const SHORTEST_PAUSE: TimeDelta = TimeDelta::millis(50);
/// After this long a marker counts as dropped, and another is sent.
pub const MARKER_TIMEOUT: TimeDelta = TimeDelta::seconds(5);

/// Small copies and large ones wait in separate queues, both for Core and for AMQP.
pub const COPY_QUEUES: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    pub messages: [usize; COPY_QUEUES],
    /// An upper bound on the broker's memory for these messages.
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug)]
struct Marker {
    number: u64,
    sent_at: Timestamp,
    /// What had been received when the marker was sent.
    volume: Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Every copy made before this time has been received or lost.
    pub caught_up_to: Timestamp,
    /// No copy was lost from this time on.
    pub unbroken_since: Timestamp,
}

#[derive(Debug)]
pub struct Markers {
    limits: Volume,
    received: Volume,
    last_arrived: Marker,
    /// The marker in flight, and the copy queues in which it has arrived.
    pending: Option<(Marker, [bool; COPY_QUEUES])>,
    unbroken_since: Timestamp,
}

impl Markers {
    /// `now` is a time at which the copy queues existed and were empty.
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

    /// The number of a marker to send now, if one is due. A caller awaits copies up to `wanted`.
    pub fn next_due(&mut self, wanted: Timestamp, now: Timestamp) -> Option<u64> {
        let last = self.pending.map_or(self.last_arrived, |(marker, _)| marker);
        let is_due = if self.pending.is_some() {
            now - last.sent_at > MARKER_TIMEOUT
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
        // The marker takes up a place in the queue too.
        let places = received.messages[copy_queue] - before.messages[copy_queue] + 1;
        if places >= limits.messages[copy_queue] || received.bytes - before.bytes >= limits.bytes {
            self.note_loss(now);
        }
    }

    pub fn add_arrival(&mut self, copy_queue: usize, number: u64) {
        let Some((marker, arrived_in)) =
            self.pending.as_mut().filter(|(marker, _)| marker.number == number)
        else {
            return;
        };
        arrived_in[copy_queue] = true;
        if *arrived_in == [true; COPY_QUEUES] {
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
    fn a_marker_counts_once_it_is_in_every_copy_queue_and_one_that_never_comes_is_a_loss() {
        let mut markers = markers();
        assert_eq!(markers.next_due(at(0), at(900)), None);
        assert_eq!(markers.next_due(at(990), at(1_000)), Some(1));
        markers.add_arrival(0, 1);
        assert_eq!(markers.progress().caught_up_to, at(0));
        for copy_queue in 1..COPY_QUEUES {
            markers.add_arrival(copy_queue, 1);
        }
        assert_eq!(markers.progress(), Progress { caught_up_to: at(1_000), unbroken_since: at(0) });

        let sent = [2_000, 3_000, 8_000].map(|now| markers.next_due(at(2_000), at(now)));
        assert_eq!(sent, [Some(2), None, Some(3)]);
        for copy_queue in 0..COPY_QUEUES {
            markers.add_arrival(copy_queue, 3);
        }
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
            let mut markers = markers();
            let mut queue = VecDeque::new();
            let mut losses = Vec::new();
            let capacity = if drops_oldest { 2 * LIMIT } else { LIMIT };
            for (now, (made, read)) in (1..).map(|step| at(step * 1_000)).zip(steps) {
                let marker = markers.next_due(now, now);
                if let Some(number) = marker {
                    for copy_queue in 1..COPY_QUEUES {
                        markers.add_arrival(copy_queue, number);
                    }
                }
                for message in marker.map(Some).into_iter().chain(vec![None; made]) {
                    queue.push_back(message);
                    if queue.len() > capacity {
                        let lost = if drops_oldest { queue.pop_front() } else { queue.pop_back() };
                        if lost == Some(None) {
                            losses.push(now + TimeDelta(1));
                        }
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
