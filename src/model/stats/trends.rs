//! Rates and warnings drawn from one node's counters alone.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::backlog::{Backlog, Reading};
use super::findings::{Finding, FindingKind, Severity};
use super::queue_snapshot::{Counters, QueueKind, QueueStats};
use super::redelivery::{Redeliveries, Totals};
use crate::model::conventions::dead_letters::holders::is_delay_name;
use crate::model::explain::plural::counted;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::{Name, QueueSnapshot, TimeDelta, Timestamp};

/// Rates are averaged over one to two of these periods.
const RATE_PERIOD: TimeDelta = TimeDelta::seconds(10);
/// A consumer that reconnects is away for less than this.
const ABSENCE_ALLOWED: TimeDelta = TimeDelta::seconds(2);
/// How long a queue with no declared deadline may go without an acknowledgement.
const STALL_ALLOWED: TimeDelta = TimeDelta::seconds(30);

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
    /// Since when the queue has had messages and no progress, and whether it lacks a consumer.
    trouble: Option<(FindingKind, Timestamp)>,
    has_had_consumer: bool,
    backlog: Backlog,
    redeliveries: Redeliveries,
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
            let mut trend = previous
                .remove(&queue.name)
                .filter(|trend| trend.epoch == epoch && trend.latest.added <= queue.counters.added)
                .unwrap_or_else(|| Trend::new(epoch, now, queue));
            trend.advance(now, queue);
            if let Some(rates) = trend.rates(now, queue) {
                assessment.rates.insert(queue.name.clone(), rates);
            }
            // Subscribers come and go by design, and a temporary queue concerns only its owner.
            let is_expected = queue.is_subscription || queue.kind == QueueKind::Temporary;
            let severity = if is_expected { Severity::Note } else { Severity::Warning };
            let found = trend.finding(snapshot, queue, || rules.rule_for(address));
            assessment.findings.extend(found.map(|it| Finding {
                address: address.clone(),
                severity,
                ..it
            }));
            self.0.insert(queue.name.clone(), trend);
        }
        assessment
    }
}

fn reading(at: Timestamp, queue: &QueueStats) -> Reading {
    let Counters { depth, scheduled, acknowledged, consumers, .. } = queue.counters;
    let depth = depth.saturating_sub(scheduled);
    Reading { at, depth, taken: acknowledged, has_consumer: consumers > 0 }
}

fn totals(at: Timestamp, queue: &QueueStats) -> Totals {
    Totals { at, redelivered: queue.redelivered, acknowledged: queue.counters.acknowledged }
}

/// Whether consumers are meant to empty the queue. A topic is judged by its consumer groups.
fn is_for_work(queue: &QueueStats) -> bool {
    matches!(queue.kind, QueueKind::Regular | QueueKind::Temporary)
}

impl Trend {
    fn new(epoch: (u64, u64), now: Timestamp, queue: &QueueStats) -> Self {
        Self {
            epoch,
            older: (now, queue.counters),
            newer: (now, queue.counters),
            latest: queue.counters,
            trouble: None,
            has_had_consumer: false,
            backlog: Backlog::new(reading(now, queue)),
            redeliveries: Redeliveries::new(totals(now, queue)),
        }
    }

    fn advance(&mut self, now: Timestamp, queue: &QueueStats) {
        let counters = queue.counters;
        if now - self.newer.0 >= RATE_PERIOD {
            self.older = std::mem::replace(&mut self.newer, (now, counters));
        }
        let progressed = counters.acknowledged != self.latest.acknowledged;
        let kind = if counters.depth <= counters.scheduled {
            None
        } else if counters.consumers == 0 {
            Some(FindingKind::NoConsumer)
        } else {
            (!queue.hides_progress).then_some(FindingKind::Stalled)
        };
        let continued = self.trouble.filter(|(old, _)| Some(*old) == kind && !progressed);
        self.trouble = continued.or(kind.map(|kind| (kind, now)));
        self.latest = counters;
        self.has_had_consumer |= counters.consumers > 0;
        self.backlog.add(reading(now, queue));
        self.redeliveries.add(totals(now, queue));
    }

    /// The one finding that explains most. `rule` gives the queue's declared route.
    fn finding<'a>(
        &self,
        snapshot: &QueueSnapshot,
        queue: &QueueStats,
        rule: impl Fn() -> Option<&'a RouteRule>,
    ) -> Option<Finding> {
        let now = snapshot.answered_at;
        if !is_for_work(queue) {
            return None;
        }
        let has_consumer = queue.counters.consumers > 0;
        if let Some(looping) =
            self.redeliveries.in_loop().filter(|_| has_consumer && !queue.hides_progress)
        {
            return Some(redelivery_loop(looping, now, queue));
        }

        // Counters that lag behind the broker may only appear to be stalled.
        let proven_through = now - snapshot.lag;
        let stuck = self.trouble.filter(|(kind, since)| {
            proven_through - *since
                >= match kind {
                    FindingKind::NoConsumer => ABSENCE_ALLOWED,
                    _ => rule().and_then(|rule| rule.deadline).unwrap_or(STALL_ALLOWED),
                }
        });
        let found = match stuck {
            Some((kind, since)) => standstill(kind, since, proven_through, queue),
            None if has_consumer => growing(&self.backlog, now, queue)?,
            None => return None,
        };
        let delays = (queue.delays && !self.has_had_consumer) || is_delay_name(&queue.name);
        // The callers of a declared route cannot wait for a batch.
        let awaits_batch = self.backlog.awaits_next_batch(now) && rule().is_none();
        (!delays && !awaits_batch).then_some(found)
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

fn standstill(kind: FindingKind, since: Timestamp, now: Timestamp, queue: &QueueStats) -> Finding {
    let Counters { depth, in_delivery, consumers, .. } = queue.counters;
    let name = &queue.name;
    let lasted = (now - since).to_words();
    let (message, remedy) = match kind {
        FindingKind::NoConsumer => (
            format!(
                "{name} holds {depth} and has had no consumer for at least {lasted}",
                depth = counted(depth, "message")
            ),
            "start the service that reads this queue, or check that it uses this queue's name",
        ),
        _ => (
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
    Finding::warning(kind, name, since, message, remedy)
}

fn growing(backlog: &Backlog, now: Timestamp, queue: &QueueStats) -> Option<Finding> {
    let (growth, name) = (backlog.growth()?, &queue.name);
    let depth = reading(now, queue).depth;
    let mut message = format!("the backlog of {name} {}", growth.describe(depth, now));
    if !queue.hides_progress {
        message += &format!(", while its consumers took {:.1} a second", growth.taken);
    }
    message.extend(queue.limit.map(|limit| format!("; {}", growth.forecast(depth, limit))));
    let remedy = "add consumers, find what has slowed them, or send less";
    Some(Finding::warning(FindingKind::BacklogGrowing, name, growth.since, message, remedy))
}

fn redelivery_loop(looping: Totals, now: Timestamp, queue: &QueueStats) -> Finding {
    let message = format!(
        "{} has delivered messages again {} times in {}, and had {}",
        queue.name,
        looping.redelivered,
        (now - looping.at).to_words(),
        counted(looping.acknowledged, "acknowledgement"),
    );
    let remedy = "a consumer gives back a message that it cannot process: read its log, and have it reject such a message to a dead-letter queue";
    Finding::warning(FindingKind::RedeliveryLoop, &queue.name, looping.at, message, remedy)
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
    fn a_growing_backlog_says_when_it_will_reach_its_limit() {
        let mut trends = Trends::default();
        let messages = (0..=4).flat_map(|step| {
            let (added, acknowledged, depth) = (step * 30, step * 10, step * 20);
            let counters =
                Counters { added, acknowledged, depth, consumers: 1, ..Default::default() };
            let mut snapshot = snapshot(step as i64 * 10_000, &[("q", counters)]);
            snapshot.addresses.get_mut("q").unwrap().queues[0].limit = Some(180);
            trends.assess(&snapshot, &RouteRules::default()).findings
        });
        assert_eq!(
            Vec::from_iter(messages.map(|finding| finding.message)),
            [
                "the backlog of q has grown from 0 to 80 in 40 s, by 2.0 a second, while its consumers \
              took 1.0 a second; it will reach its limit of 180 in about 50 s"
            ]
        );
    }

    #[test]
    fn a_batch_that_is_overdue_is_reported_and_so_is_a_service_that_had_recovered() {
        let state = |depth, acknowledged, consumers| Counters {
            depth,
            acknowledged,
            consumers,
            ..Default::default()
        };
        for (stays_until, reported_from) in [(101, 261), (200, 203)] {
            let mut trends = Trends::default();
            let mut is_reported = |second| {
                let counters = match second {
                    ..100 => state(50, 0, 0),
                    _ if second <= stays_until => state(0, 50, 1),
                    _ => state(50, 50, 0),
                };
                !assess(&mut trends, second, counters).findings.is_empty() && second >= 100
            };
            assert_eq!((0..400).find(|second| is_reported(*second)), Some(reported_from));
        }
    }

    #[test]
    fn a_consumer_that_dies_while_it_works_off_an_outage_is_reported_at_once() {
        let mut trends = Trends::default();
        let reported = (0..8_000).filter(|second| {
            let acknowledged = (*second as u64).clamp(3_600, 7_000) - 3_600;
            let consumers = (3_600..7_000).contains(second).into();
            let counters = Counters {
                depth: 3_600 - acknowledged,
                acknowledged,
                consumers,
                ..Default::default()
            };
            !assess(&mut trends, *second, counters).findings.is_empty()
        });
        assert_eq!(reported.filter(|second| *second >= 3_600).min(), Some(7_002));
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
