//! Builders shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

use super::flow::{MatchedBy, ReplyKind, ReplyTo};
use super::ids::hash;
use super::stats::queue_snapshot::{Counters, QueueStats};
use super::time_bounds::TimeBounds;
use super::{BrokerMessageKey, Interval, MessageEvent, QueueSnapshot, TimeDelta, Timestamp};
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::event::{JoinKey, QueuedState, Stage};
use crate::model::observation::Scope;
use crate::model::time_bounds::Clock;
use crate::model::{NodeIndex, Observation};

pub const SAMPLING: SourceProfile = SourceProfile {
    proof: Some(Proof::Counters),
    sees_consumers: true,
    sees_replies_without_id: true,
    ..SourceProfile::new(Visibility::Browsed)
};
pub const TAP: SourceProfile =
    SourceProfile { visibility: Visibility::ChosenAddresses, ..SAMPLING };
pub const LOG: SourceProfile = SourceProfile {
    clock: Clock::Record,
    proof: Some(Proof::Offsets),
    ..SourceProfile::new(Visibility::AllAddresses)
};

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

/// A snapshot that took 5 ms, of addresses with one queue each.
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
    let sent = TimeBounds {
        earliest: Some(at(sent - 100)),
        sender_clock: Some(at(sent)),
        ..TimeBounds::seen_at(at(sent + 10))
    };
    let key = BrokerMessageKey(hash(hash(0, address.as_bytes()), id.as_bytes()));
    MessageEvent::with_broker_id(TAP, address.into(), key, Stage::Published, sent)
}

/// A tap's copy of a request to `orders` that wants its reply at `replies`.
pub fn request(id: &str, sent: i64) -> MessageEvent {
    let mut request = message("orders", id, sent);
    request.call.message_id = Some(id.into());
    request.call.reply_to = Some(ReplyTo { kind: ReplyKind::Queue, address: "replies".into() });
    request
        .call
        .answers_to
        .push(JoinKey { hash: hash(0, id.as_bytes()), kind: MatchedBy::MessageId });
    request
}

/// A tap's copy of a reply.
pub fn reply(echoed: &str, sent: i64) -> MessageEvent {
    let mut reply = message("replies", &format!("{echoed} {sent}"), sent);
    reply.call.correlation_id = Some(echoed.into());
    reply.call.echoes.push(hash(0, echoed.as_bytes()));
    reply
}

impl MessageEvent {
    pub fn correlated(mut self, id: &str) -> Self {
        self.call.correlation_id = Some(id.into());
        let key = JoinKey { hash: hash(0, id.as_bytes()), kind: MatchedBy::CorrelationId };
        self.call.answers_to.push(key);
        self
    }

    /// The message as a browse at `time` finds it.
    fn browsed(mut self, time: i64, stage: Stage) -> Self {
        self.sent.latest = at(time);
        Self { stage, source: SAMPLING, ..self }
    }

    pub fn waiting(self, time: i64) -> Self {
        Self {
            not_before: Some(at(time)),
            ..self.browsed(time, Stage::Queued(QueuedState::Undelivered))
        }
    }

    pub fn held(self, time: i64) -> Self {
        Self { client: Some("worker".into()), ..self.browsed(time, Stage::Delivered) }
    }
}

pub fn claim(node: NodeIndex, scope: Scope, period: Interval) -> Observation {
    Observation::complete(node, scope, period, Proof::Counters)
}
