//! Builders shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

use super::flow::{MatchedBy, ReplyKind, ReplyTo};
use super::ids::hash;
use super::observation::{JoinKey, Presence};
use super::stats::queue_snapshot::{Counters, QueueStats};
use super::time_bounds::TimeBounds;
use super::{BrokerMessageKey, Interval, MessageEvent, QueueSnapshot, TimeDelta, Timestamp};

/// Property tests run the same cases every time.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7420), failure_persistence: None, ..Config::default() }
}

/// The instant `millis` into a test, which starts on a whole hour.
pub fn at(millis: i64) -> Timestamp {
    Timestamp::from_seconds(1_800_000_000) + TimeDelta::millis(millis)
}

pub fn during(from: i64, through: i64) -> Interval {
    Interval::new(at(from), at(through))
}

/// A survey that took 5 ms, of addresses with one queue each.
pub fn snapshot(asked: i64, queues: &[(&str, Counters)]) -> QueueSnapshot {
    let mut snapshot = QueueSnapshot {
        asked_at: at(asked),
        answered_at: at(asked + 5),
        is_exhaustive: true,
        has_all_temporary: true,
        ..QueueSnapshot::default()
    };
    for &(name, counters) in queues {
        let queue = QueueStats { name: name.into(), counters, ..QueueStats::default() };
        snapshot.addresses.entry(name.into()).or_default().queues.push(queue);
    }
    snapshot
}

fn message(address: &str, id: &str, sent: i64) -> MessageEvent {
    let moment = TimeBounds {
        earliest: Some(at(sent - 100)),
        sender_clock: Some(at(sent)),
        ..TimeBounds::seen_at(at(sent + 10))
    };
    let locator = BrokerMessageKey(hash(hash(0, address.as_bytes()), id.as_bytes()));
    MessageEvent::bare(address.into(), locator, moment, Presence::Routed)
}

/// A tap's copy of a request to `orders` that wants its reply at `replies`.
pub fn request(id: &str, sent: i64) -> MessageEvent {
    let mut request = message("orders", id, sent);
    request.message_id = Some(id.into());
    request.reply_to = Some(ReplyTo { kind: ReplyKind::Queue, address: "replies".into() });
    request.answers_to.push(JoinKey { hash: hash(0, id.as_bytes()), kind: MatchedBy::MessageId });
    request
}

/// A tap's copy of a reply.
pub fn reply(echoed: &str, sent: i64) -> MessageEvent {
    let mut reply = message("replies", &format!("{echoed} {sent}"), sent);
    reply.correlation_id = Some(echoed.into());
    reply.echoes.push(hash(0, echoed.as_bytes()));
    reply
}

impl MessageEvent {
    pub fn correlated(mut self, id: &str) -> Self {
        self.correlation_id = Some(id.into());
        let key = JoinKey { hash: hash(0, id.as_bytes()), kind: MatchedBy::CorrelationId };
        self.answers_to.push(key);
        self
    }

    pub fn seen(mut self, time: i64, presence: Presence) -> Self {
        self.sent.latest = at(time);
        self.presence = presence;
        self
    }

    pub fn waiting(self, time: i64) -> Self {
        self.seen(time, Presence::Undelivered { at: at(time), has_consumer: true })
    }

    pub fn held(self, time: i64) -> Self {
        self.seen(time, Presence::Delivered { consumer: Some("worker".into()) })
    }
}
