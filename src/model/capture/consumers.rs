//! Works out when each address on one node had a consumer, from queue snapshots and an unbroken run
//! of consumer notifications.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::wildcards::{Wildcards, is_wildcard};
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
    /// Some snapshot has shown the temporary subscriptions that began before the notifications.
    has_listed_temporary: bool,
}

impl ConsumerTracker {
    /// Every notification from `since` on must reach [`Self::add_event`].
    pub fn new(since: Timestamp) -> Self {
        Self {
            since,
            reported_through: since,
            queues: HashMap::default(),
            ended: Vec::new(),
            has_overflowed: false,
            has_listed_temporary: false,
        }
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
        for (address, stats) in &snapshot.addresses {
            let is_traceable = stats.kind_at(address) == QueueKind::Regular
                && (rules.may_trace(address) || is_wildcard(address));
            if !is_traceable && !routes.contains(address) {
                continue;
            }
            for queue in stats.queues.iter().filter(|queue| queue.counters.consumers > 0) {
                let known = superseded.remove(&queue.name);
                let since = known.and_then(|queue| queue.attended_since).unwrap_or(from);
                self.queues.entry(queue.name.clone()).or_insert(Queue {
                    address: address.clone(),
                    attended_since: Some(since),
                    last_event: Timestamp::MIN,
                });
            }
        }

        self.has_listed_temporary |= snapshot.has_all_temporary;
        if !snapshot.has_all_temporary {
            // Only a notification can end a temporary subscription that the snapshot left out.
            let listed = HashSet::from_iter(snapshot.queues().map(|(_, queue)| &queue.name));
            self.queues.extend(superseded.extract_if(|name, queue| {
                queue.attended_since.is_some() && !listed.contains(name)
            }));
        }
        if !self.has_listed_temporary {
            // A route with no listed queue may have such a subscription, of which nothing is known.
            let unlisted = routes.iter().filter(|route| !snapshot.addresses.contains_key(*route));
            attended.extend(unlisted.map(|route| (route.clone(), Interval::new(from, through))));
        }

        attended.extend(self.queues.values().chain(superseded.values()).filter_map(still_there));
        attended.extend(through_wildcards(&attended, routes));
        for since in self.queues.values_mut().filter_map(|queue| queue.attended_since.as_mut()) {
            *since = through.max(*since);
        }
        let is_whole = !std::mem::take(&mut self.has_overflowed);
        let period = Interval::new(from, through);
        is_whole.then_some(Observation::ConsumerPresence { node: snapshot.node, period, attended })
    }
}

/// The periods in which a route's messages had a consumer on a wildcard address.
fn through_wildcards(
    attended: &[(Name, Interval)],
    routes: &BTreeSet<Name>,
) -> Vec<(Name, Interval)> {
    let mut periods = HashMap::<&Name, Vec<Interval>>::default();
    for (address, period) in attended.iter().filter(|(address, _)| is_wildcard(address)) {
        periods.entry(address).or_default().push(*period);
    }
    let wildcards: Wildcards = periods.keys().copied().collect();
    let mut found = Vec::new();
    for route in routes.iter().filter(|_| !wildcards.is_empty()) {
        for wildcard in wildcards.matching(route) {
            found.extend(periods[wildcard].iter().map(|period| (route.clone(), *period)));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TimeDelta;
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
            self.report_on(&snapshot, &[]);
        }

        fn report_on(&mut self, snapshot: &QueueSnapshot, routes: &[&str]) {
            let routes = routes.iter().map(|route| Name::from(*route)).collect();
            let through = snapshot.asked_at + TimeDelta::millis(20);
            let report = self.0.report(snapshot, &RouteRules::default(), &routes, through);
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

    fn subscribed(time: i64, address: &str) -> QueueSnapshot {
        let counters = Counters { consumers: 1, ..Counters::default() };
        let mut snapshot = snapshot(time, &[(address, counters)]);
        let queue = &mut snapshot.addresses.get_mut(address).unwrap().queues[0];
        (queue.name, queue.kind, queue.is_subscription) = ("s".into(), QueueKind::Temporary, true);
        snapshot
    }

    fn without_temporary(time: i64) -> QueueSnapshot {
        QueueSnapshot { has_all_temporary: false, ..snapshot(time, &[]) }
    }

    #[test]
    fn a_temporary_subscriber_counts_also_while_snapshots_leave_it_out() {
        let mut watch = Watch::new();
        watch.report_on(&without_temporary(1_000), &["q"]);
        watch.report_on(&subscribed(2_000, "q"), &[]);
        for time in [3_000, 4_000, 5_000] {
            watch.report_on(&without_temporary(time), &[]);
        }
        for from in [100, 1_100, 4_100] {
            assert_eq!(watch.during(from, from + 800), Responders::AttachedOrUnknown, "{from}");
        }
        watch.0.add_event("q".into(), "s".into(), 0, false, at(5_500));
        watch.report_on(&without_temporary(6_000), &["q"]);
        assert_eq!(watch.during(5_100, 5_900), Responders::LastOneLeft);
    }

    #[test]
    fn a_wildcard_subscriber_attends_the_routes_that_it_matches() {
        for (wildcard, responders) in
            [("*", Responders::AttachedOrUnknown), ("q.*", Responders::NeverAttached)]
        {
            let mut watch = Watch::new();
            watch.report_on(&subscribed(1_000, wildcard), &["q"]);
            assert_eq!(watch.during(100, 900), responders);
        }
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
