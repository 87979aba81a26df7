//! When a message was sent, as far as the clocks can tell, and the latency between two messages.

use serde::{Deserialize, Serialize};

use super::flow::{Latency, LatencySource};
use super::time::least;
use super::{NodeIndex, TimeDelta, Timestamp};

/// A timestamp is set before the message travels, so it may fairly precede its earliest arrival.
const TRANSIT_ALLOWANCE: TimeDelta = TimeDelta::millis(250);
/// Message and broker clocks count whole milliseconds.
const CLOCK_RESOLUTION: TimeDelta = TimeDelta::millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeBounds {
    /// By the agent's clock, a time at which the message had not yet reached the broker.
    pub earliest: Option<Timestamp>,
    /// By the agent's clock, a time at which the message had reached the broker.
    pub latest: Timestamp,
    /// The message's own timestamp.
    pub sender_clock: Option<Timestamp>,
    /// When a node routed the message, by that node's clock.
    pub broker_clock: Option<(NodeIndex, Timestamp)>,
    pub clock: Clock,
}

/// The clock by which a source's messages are judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clock {
    /// The agent's own: messages are seen as they pass.
    Agent,
    /// The timestamps of the records, which may be read long after they were written.
    Record,
    /// The kernel's timestamps of the packets, on the host with this number.
    Packet(Host),
}

/// Tells apart the hosts whose packets are read. It is 0 for an agent that is in no cluster.
pub type Host = u16;

/// Members whose clocks differ by more than this do not work together.
pub const CLOCK_TOLERANCE: TimeDelta = TimeDelta::millis(500);

impl TimeBounds {
    pub fn seen_at(latest: Timestamp) -> Self {
        Self { earliest: None, latest, sender_clock: None, broker_clock: None, clock: Clock::Agent }
    }

    /// For a message whose last packet passed at `at`. Another host's clock may be behind.
    pub fn captured_at(at: Timestamp, host: Host) -> Self {
        let earliest = Some(if host == 0 { at } else { at - CLOCK_TOLERANCE });
        Self { earliest, clock: Clock::Packet(host), ..Self::seen_at(at) }
    }

    /// When the message counts as seen, by the clock on which its broker's flows are judged.
    pub fn noticed(&self) -> Timestamp {
        match self.clock {
            Clock::Agent | Clock::Packet(_) => self.latest,
            Clock::Record => self.estimate(),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        // A packet's time is exact, and no other adds to it.
        match (self.clock, other.clock) {
            (Clock::Packet(_), Clock::Packet(_)) if self.latest <= other.latest => return,
            (_, Clock::Packet(_)) => return *self = *other,
            (Clock::Packet(_), _) => return,
            _ => {}
        }
        self.earliest = self.earliest.max(other.earliest);
        self.latest = self.latest.min(other.latest);
        self.sender_clock = least(self.sender_clock, other.sender_clock);
        self.broker_clock = least(self.broker_clock, other.broker_clock);
    }

    /// `earliest`, unless it is after `latest`. That happens when a message moves between nodes,
    /// and reaches the second after it was seen on the first.
    fn lower_bound(&self) -> Option<Timestamp> {
        self.earliest.filter(|earliest| *earliest <= self.latest)
    }

    /// The sender's timestamp, unless the observed bounds contradict it.
    fn credible_sender_clock(&self) -> Option<Timestamp> {
        let floor =
            self.lower_bound().map_or(Timestamp(1), |earliest| earliest - TRANSIT_ALLOWANCE);
        self.sender_clock.filter(|claim| (floor..=self.latest).contains(claim))
    }

    /// The best estimate of when the message was sent. It errs late, which can only postpone a
    /// request's deadline.
    pub fn estimate(&self) -> Timestamp {
        self.credible_sender_clock().unwrap_or(self.latest)
    }

    /// Like [`Self::estimate`], but errs early.
    pub fn early_estimate(&self) -> Timestamp {
        self.credible_sender_clock().or(self.lower_bound()).unwrap_or(Timestamp::MIN)
    }

    /// The earliest that the message can have been sent. With no observed lower bound, this rests
    /// on the sender's clock.
    fn floor(&self) -> Option<Timestamp> {
        least(self.lower_bound(), self.credible_sender_clock())
    }
}

/// The time from a request to its reply, unless no clock gives a figure that can be true.
pub fn latency(request: &TimeBounds, reply: &TimeBounds) -> Option<Latency> {
    if let (Clock::Packet(host), Clock::Packet(reply_host)) = (request.clock, reply.clock) {
        let value = (reply.latest - request.latest).max(TimeDelta::ZERO);
        let error = if host == reply_host { TimeDelta(1) } else { CLOCK_TOLERANCE };
        return Some(Latency { value, error, source: LatencySource::Wire });
    }
    if let (Some((node, sent)), Some((reply_node, replied))) =
        (request.broker_clock, reply.broker_clock)
        && node == reply_node
        && replied >= sent
    {
        let source = LatencySource::Broker;
        return Some(Latency { value: replied - sent, error: CLOCK_RESOLUTION, source });
    }
    let longest = reply.latest - request.floor()?;
    let shortest = (reply.floor().unwrap_or(Timestamp::MIN) - request.latest).max(TimeDelta::ZERO);
    let figure = |value: TimeDelta, source| {
        let error = (longest - value).max(value - shortest).max(CLOCK_RESOLUTION);
        (value >= TimeDelta::ZERO).then_some(Latency { value, error, source })
    };
    let uses_sender_clock = request.credible_sender_clock().or(reply.credible_sender_clock());
    uses_sender_clock
        .and_then(|_| figure(reply.estimate() - request.estimate(), LatencySource::Message))
        .or_else(|| figure(reply.latest - request.latest, LatencySource::Observed))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn bounds(earliest: i64, latest: i64, sender: i64) -> TimeBounds {
        TimeBounds {
            earliest: Some(Timestamp::from_millis(earliest)),
            sender_clock: Some(Timestamp::from_millis(sender)),
            ..TimeBounds::seen_at(Timestamp::from_millis(latest))
        }
    }

    #[test]
    fn a_sender_clock_that_contradicts_the_observed_bounds_is_not_used() {
        assert_eq!(bounds(9_000, 10_000, 9_400).estimate(), Timestamp::from_millis(9_400));
        assert_eq!(bounds(9_000, 10_000, 1_000).estimate(), Timestamp::from_millis(10_000));
        assert_eq!(bounds(9_000, 10_000, 70_000).estimate(), Timestamp::from_millis(10_000));
    }

    #[test]
    fn the_broker_clock_wins_only_on_one_node() {
        let stamped = |node, at| TimeBounds {
            broker_clock: Some((node, Timestamp::from_millis(at))),
            ..bounds(9_000, 10_000, 9_400)
        };
        let same = latency(&stamped(0, 500), &stamped(0, 512)).unwrap();
        assert_eq!((same.source, same.value), (LatencySource::Broker, TimeDelta::millis(12)));
        let apart = latency(&stamped(0, 500), &stamped(1, 512)).unwrap();
        assert_eq!(apart.source, LatencySource::Message);
    }

    proptest! {
        #![proptest_config(seeded(1024))]

        #[test]
        fn the_true_latency_is_within_the_error_whatever_the_skew(
            true_latency in 0..5_000i64,
            margins in prop::array::uniform4(0..1_500i64),
            skews in prop::array::uniform2(-3_000..3_000i64),
        ) {
            let (sent, replied) = (100_000, 100_000 + true_latency);
            let request = bounds(sent - margins[0], sent + margins[1], sent + skews[0]);
            let reply = bounds(replied - margins[2], replied + margins[3], replied + skews[1]);
            if let Some(figure) = latency(&request, &reply) {
                prop_assert!(figure.value >= TimeDelta::ZERO);
                let off_by = (figure.value - TimeDelta::millis(true_latency)).0.abs();
                prop_assert!(off_by <= figure.error.0, "{figure:?}");
            }
        }
    }
}
