//! Works out when each address on one node had a consumer, from queue snapshots and an unbroken run
//! of consumer notifications.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{Interval, Name, Observation, QueueSnapshot, Timestamp};

/// The most queues whose consumers are tracked. A period that exceeds this is not reported.
const MAX_QUEUES: usize = 50_000;

#[derive(Debug)]
struct Queue {
    address: Name,
    /// The start of the unreported time in which the queue has had a consumer.
    attended_since: Option<Timestamp>,
    last_event: Timestamp,
}

#[derive(Debug)]
pub struct ConsumerTracker {
    since: Timestamp,
    reported_through: Timestamp,
    queues: HashMap<Name, Queue>,
    ended: Vec<(Name, Interval)>,
    has_overflowed: bool,
}

impl ConsumerTracker {
    /// Every notification from `since` on must reach [`Self::add_event`].
    pub fn new(since: Timestamp) -> Self {
        let queues = HashMap::default();
        Self { since, reported_through: since, queues, ended: Vec::new(), has_overflowed: false }
    }

    /// Records that a consumer attached or left, leaving `count` consumers on the queue.
    pub fn add_event(
        &mut self,
        address: Name,
        queue: Name,
        count: u64,
        arrived: bool,
        at: Timestamp,
    ) {
        if self.queues.len().max(self.ended.len()) >= MAX_QUEUES {
            self.has_overflowed = true;
            return;
        }
        let fresh = Queue { address, attended_since: None, last_event: at };
        let queue = self.queues.entry(queue).or_insert(fresh);
        let had_one_before = !arrived || count > 1;
        let start = if had_one_before { self.reported_through.min(at) } else { at };
        let since = queue.attended_since.take().unwrap_or(start);
        queue.last_event = at;
        if count > 0 {
            queue.attended_since = Some(since);
        } else {
            self.ended.push((queue.address.clone(), Interval::new(since, at)));
        }
    }

    /// Reports consumer presence up to `through`, by which time all notifications must have been
    /// added. `snapshot` was taken before then, and covers the queues that had no notification.
    pub fn report(
        &mut self,
        snapshot: &QueueSnapshot,
        rules: &RouteRules,
        routes: &BTreeSet<Name>,
        through: Timestamp,
    ) -> Option<Observation> {
        let counted_after = snapshot.asked_at - snapshot.lag;
        if !snapshot.is_exhaustive || counted_after < self.since || through < self.reported_through
        {
            return None;
        }

        let from = std::mem::replace(&mut self.reported_through, through);
        let mut attended = std::mem::take(&mut self.ended);
        let still_there = |queue: &Queue| {
            Some((queue.address.clone(), Interval::new(queue.attended_since?, through)))
        };

        // An event that is newer than the snapshot overrides it. For every other queue the snapshot
        // decides.
        let superseded = self.queues.extract_if(|_, queue| queue.last_event < counted_after);
        let mut superseded: HashMap<Name, Queue> = superseded.collect();
        for (address, stats) in snapshot.queues() {
            let is_traceable = stats.kind == QueueKind::Regular && rules.may_trace(address);
            if stats.counters.consumers > 0 && (is_traceable || routes.contains(address)) {
                let known = superseded.remove(&stats.name);
                let since = known.and_then(|queue| queue.attended_since).unwrap_or(from);
                self.queues.entry(stats.name.clone()).or_insert(Queue {
                    address: address.clone(),
                    attended_since: Some(since),
                    last_event: Timestamp::MIN,
                });
            }
        }

        attended.extend(self.queues.values().chain(superseded.values()).filter_map(still_there));
        for since in self.queues.values_mut().filter_map(|queue| queue.attended_since.as_mut()) {
            *since = through.max(*since);
        }
        let is_whole = !std::mem::take(&mut self.has_overflowed);
        let period = Interval::new(from, through);
        is_whole.then_some(Observation::ConsumerPresence { node: snapshot.node, period, attended })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::correlate::evidence::{Evidence, Responders};
    use crate::model::stats::queue_snapshot::Counters;
    use crate::model::testing::{at, snapshot};

    struct Watch(ConsumerTracker, Evidence);

    impl Watch {
        fn new() -> Self {
            Self(
                ConsumerTracker::new(at(0)),
                Evidence::new(1, crate::model::bounds::Limits::DEFAULT),
            )
        }

        fn event(&mut self, time: i64, count: u64, arrived: bool) {
            self.0.add_event("q".into(), "q".into(), count, arrived, at(time));
        }

        fn report(&mut self, time: i64, consumers: u64) {
            let snapshot = snapshot(time, &[("q", Counters { consumers, ..Counters::default() })]);
            let report =
                self.0.report(&snapshot, &RouteRules::default(), &BTreeSet::new(), at(time + 20));
            let Some(Observation::ConsumerPresence { node, period, attended }) = report else {
                panic!("no report");
            };
            self.1.add_consumer_presence(node, period, attended);
        }

        fn during(&self, from: i64, through: i64) -> Responders {
            self.1.responders("q", Interval::new(at(from), at(through)))
        }
    }

    #[test]
    fn a_consumer_that_came_and_went_between_two_snapshots_is_not_missed() {
        let mut watch = Watch::new();
        watch.report(1_000, 0);
        watch.event(1_200, 1, true);
        watch.event(1_300, 0, false);
        watch.report(2_000, 0);
        assert_eq!(watch.during(100, 1_100), Responders::NeverAttached);
        assert_eq!(watch.during(100, 1_900), Responders::LastOneLeft);
        assert_eq!(watch.during(1_400, 1_900), Responders::NeverAttached);
        assert_eq!(watch.during(1_400, 2_500), Responders::NotYetKnown);
        assert_eq!(watch.during(-50, 900), Responders::AttachedOrUnknown);
    }

    #[test]
    fn a_consumer_that_left_before_the_first_snapshot_was_there_from_the_start() {
        let mut watch = Watch::new();
        watch.event(500, 0, false);
        watch.report(1_000, 0);
        assert_eq!(watch.during(10, 400), Responders::AttachedOrUnknown);
        assert_eq!(watch.during(10, 900), Responders::LastOneLeft);
    }

    #[test]
    fn an_event_outranks_the_snapshot_before_it() {
        let mut watch = Watch::new();
        watch.report(1_000, 1);
        watch.event(2_010, 0, false);
        watch.report(2_000, 1);
        watch.report(3_000, 0);
        assert_eq!(watch.during(500, 2_000), Responders::AttachedOrUnknown);
        assert_eq!(watch.during(2_015, 3_000), Responders::NeverAttached);
    }
}
