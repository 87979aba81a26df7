//! Rates and warnings drawn from one node's counters alone.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::queue_snapshot::{Counters, QueueKind, QueueStats};
use crate::model::explain::plural::counted;
use crate::model::route::RouteRules;
use crate::model::{Name, QueueSnapshot, TimeDelta, Timestamp};

/// Rates are averaged over one to two of these periods.
const RATE_PERIOD: TimeDelta = TimeDelta::seconds(10);
/// A consumer that reconnects is away for less than this.
const ABSENCE_ALLOWED: TimeDelta = TimeDelta::seconds(2);
/// How long a queue with no declared deadline may go without an acknowledgement.
const STALL_ALLOWED: TimeDelta = TimeDelta::seconds(30);

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum FindingKind {
    NoConsumer,
    Stalled,
    ProducerOffLeader,
    ConsumerOnLeader,
    NoReplica,
    MemberOffline,
    LeaderSkew,
    PartitionOffline,
    UnderReplicated,
    AbandonedTap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Severity {
    Note,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    pub address: Name,
    pub queue: Name,
    /// The node concerned, if that is not the node whose counters showed the problem.
    pub node: Option<Name>,
    pub client: Option<Name>,
    pub since: Timestamp,
    pub message: String,
    pub remedy: std::borrow::Cow<'static, str>,
}

/// Messages a second, in and acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub incoming: f64,
    pub outgoing: Option<f64>,
}

#[derive(Debug)]
struct Trend {
    /// The connection and the queue's incarnation: counters compare only within both.
    epoch: (u64, u64),
    older: (Timestamp, Counters),
    newer: (Timestamp, Counters),
    latest: Counters,
    trouble: Option<(FindingKind, Timestamp)>,
}

#[derive(Debug, Default)]
pub struct Trends(HashMap<Name, Trend>);

/// The rates and findings that follow from one snapshot.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Assessment {
    /// By queue. A queue that has been read only once has none.
    pub rates: HashMap<Name, Rates>,
    pub findings: Vec<Finding>,
}

impl Trends {
    pub fn assess(&mut self, snapshot: &QueueSnapshot, rules: &RouteRules) -> Assessment {
        let now = snapshot.answered_at;
        let mut previous = std::mem::take(&mut self.0);
        let mut assessment = Assessment::default();
        for (address, queue) in snapshot.queues() {
            let epoch = (snapshot.connection, queue.incarnation);
            let counters = queue.counters;
            let point = (now, counters);
            let mut trend = previous
                .remove(&queue.name)
                .filter(|trend| trend.epoch == epoch && trend.latest.added <= counters.added)
                .unwrap_or(Trend {
                    epoch,
                    older: point,
                    newer: point,
                    latest: counters,
                    trouble: None,
                });
            trend.advance(now, queue);
            if let Some(rates) = trend.rates(now, queue) {
                assessment.rates.insert(queue.name.clone(), rates);
            }
            if let Some((kind, since)) = trend.trouble {
                // Counters that lag behind the broker may only appear to be stalled.
                let proven_through = now - snapshot.lag;
                assessment.findings.extend(finding(
                    kind,
                    since,
                    proven_through,
                    address,
                    queue,
                    rules,
                ));
            }
            self.0.insert(queue.name.clone(), trend);
        }
        assessment
    }
}

impl Trend {
    fn advance(&mut self, now: Timestamp, queue: &QueueStats) {
        let counters = queue.counters;
        if now - self.newer.0 >= RATE_PERIOD {
            self.older = std::mem::replace(&mut self.newer, (now, counters));
        }
        let progressed = counters.acknowledged != self.latest.acknowledged;
        let kind = if queue.kind.is_dlq()
            || matches!(queue.kind, QueueKind::Stream | QueueKind::Topic)
            || counters.depth <= counters.scheduled
        {
            None
        } else if counters.consumers == 0 {
            Some(FindingKind::NoConsumer)
        } else {
            (!queue.hides_progress).then_some(FindingKind::Stalled)
        };
        let continued = self.trouble.filter(|(old, _)| Some(*old) == kind && !progressed);
        self.trouble = continued.or(kind.map(|kind| (kind, now)));
        self.latest = counters;
    }

    fn rates(&self, now: Timestamp, queue: &QueueStats) -> Option<Rates> {
        let (then, old) = self.older;
        let seconds = (now - then).as_seconds_f64();
        // The broker counts only a stream's AMQP traffic, so a stream gets no rates.
        (seconds > 0.0 && queue.kind != QueueKind::Stream).then(|| Rates {
            incoming: self.latest.added.saturating_sub(old.added) as f64 / seconds,
            outgoing: (!queue.hides_progress).then(|| {
                self.latest.acknowledged.saturating_sub(old.acknowledged) as f64 / seconds
            }),
        })
    }
}

fn finding(
    kind: FindingKind,
    since: Timestamp,
    now: Timestamp,
    address: &Name,
    queue: &QueueStats,
    rules: &RouteRules,
) -> Option<Finding> {
    let Counters { depth, in_delivery, consumers, .. } = queue.counters;
    let name = &queue.name;
    let lasted = (now - since).to_words();
    let (allowed, message, remedy) = match kind {
        FindingKind::NoConsumer => (
            ABSENCE_ALLOWED,
            format!(
                "{name} holds {depth} and has had no consumer for at least {lasted}",
                depth = counted(depth, "message")
            ),
            "start the service that reads this queue, or check that it uses this queue's name",
        ),
        _ => (
            rules.rule_for(address).and_then(|rule| rule.deadline).unwrap_or(STALL_ALLOWED),
            format!(
                "{name} has {consumers} but nothing was acknowledged for {lasted}; \
                 {in_delivery} of its {depth} {verb} in delivery",
                consumers = counted(consumers, "consumer"),
                depth = counted(depth, "message"),
                verb = if in_delivery == 1 { "is" } else { "are" }
            ),
            if in_delivery > 0 {
                "the consumer is hung or slow: take a thread dump of it, or restart it"
            } else {
                "check that the queue is not paused, that the consumers' connections are started \
                 and that their selectors match the messages"
            },
        ),
    };
    // Subscribers come and go by design, and a temporary queue concerns only its owner.
    let is_expected = queue.is_subscription || queue.kind == QueueKind::Temporary;
    let severity = if is_expected { Severity::Note } else { Severity::Warning };
    let address = address.clone();
    let queue = name.clone();
    (now - since >= allowed).then_some(Finding {
        kind,
        severity,
        address,
        queue,
        node: None,
        client: None,
        since,
        message,
        remedy: remedy.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::snapshot;

    fn assess(trends: &mut Trends, second: i64, counters: Counters) -> Assessment {
        trends.assess(&snapshot(second * 1_000, &[("q", counters)]), &RouteRules::default())
    }

    fn kinds(assessment: Assessment) -> Vec<FindingKind> {
        assessment.findings.iter().map(|finding| finding.kind).collect()
    }

    #[test]
    fn a_missing_consumer_is_reported_once_it_lasts() {
        let mut trends = Trends::default();
        let waiting = Counters { depth: 3, ..Default::default() };
        assert_eq!(kinds(assess(&mut trends, 0, waiting)), []);
        assert_eq!(kinds(assess(&mut trends, 2, waiting)), [FindingKind::NoConsumer]);
        assert_eq!(kinds(assess(&mut trends, 3, Counters { consumers: 1, ..waiting })), []);
    }

    #[test]
    fn a_slow_consumer_is_not_a_stalled_one() {
        let mut trends = Trends::default();
        let busy =
            |acknowledged| Counters { depth: 9, consumers: 1, acknowledged, ..Default::default() };
        for step in 0..5 {
            assert_eq!(kinds(assess(&mut trends, step * 20, busy(step as u64))), []);
        }
        assert_eq!(kinds(assess(&mut trends, 110, busy(4))), [FindingKind::Stalled]);
    }

    #[test]
    fn rates_need_two_readings_and_start_again_after_a_reset() {
        let mut trends = Trends::default();
        let moved = |added| Counters { added, acknowledged: added / 2, ..Default::default() };
        assert_eq!(assess(&mut trends, 0, moved(1_000)).rates.get("q"), None);
        let rates = assess(&mut trends, 4, moved(1_400)).rates["q"];
        assert_eq!(rates, Rates { incoming: 100.0, outgoing: Some(50.0) });
        assert_eq!(assess(&mut trends, 5, moved(7)).rates.get("q"), None);
    }
}
