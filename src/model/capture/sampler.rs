//! Decides which queues of one node to browse, and turns the results into observations.
//!
//! A browse costs the broker time, and finds only the messages that are still queued. So the
//! sampler browses only addresses that hold messages, and backs off from those that do not change
//! or show no request. Each address has a [`SampleReconciler`], which finds the periods in which
//! the browses missed nothing.
//!
//! - A round calls [`Sampler::add_snapshot`] first, and then [`Sampler::add_results`] for the
//!   addresses that [`Sampler::due`] returned and that were browsed.
//! - Counters are never compared across connections, or across epochs of an address. Either change
//!   restarts the proof of completeness.
//! - An address is reported as absent only for a period in which every snapshot was exhaustive.
//! - The waiting messages of a queue that is unsafe to browse are never read.

use foldhash::{HashMap, HashSet};

use super::sample_reconciler::{Count, SampleReconciler};
use crate::model::capture::profile::Proof;
use crate::model::capture::watch_list::WatchList;
use crate::model::event::{QueuedState, Stage};
use crate::model::flow::ReplyKind;
use crate::model::ids::mix;
use crate::model::observation::Scope;
use crate::model::route::RouteRules;
use crate::model::stats::queue_snapshot::{AddressStats, Counters, QueueKind, QueueStats};
use crate::model::{
    BrokerMessageKey, Interval, MessageEvent, Name, Observation, QueueSnapshot, TimeDelta,
    Timestamp,
};

/// How many messages one browse reads from the head of a traced queue.
pub const PAGE: usize = 200;
/// Enough to tell whether a queue that is not traced yet holds requests.
const DISCOVERY_PAGE: usize = 20;
/// The broker lists messages in delivery all at once, so it is asked only while they are few.
const FEW_IN_DELIVERY: u64 = 500;
/// A hung consumer holds a whole prefetch buffer, and is worth the longer list.
const STUCK_IN_DELIVERY: u64 = 3_000;
/// The longest pause between browses of a traced queue that is not changing, in rounds.
pub const LONGEST_PAUSE: i64 = 4;
/// The longest pause between browses of an untraced queue that has shown no request, in rounds.
const LONGEST_SEARCH_PAUSE: i64 = 30;
const VANISHED_MEMORY: TimeDelta = TimeDelta::minutes(15);
const MAX_VANISHED: usize = 10_000;

/// How much of a queue to browse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrowseLimits {
    pub waiting: usize,
    pub in_delivery: bool,
}

/// What one browse of one queue found.
#[derive(Debug, Default)]
pub struct BrowseResult {
    pub messages: Vec<MessageEvent>,
    /// The expiry or dead-lettering of each message that the broker moved here.
    pub removals: Vec<MessageEvent>,
    /// The browse reached the end of the queue, and listed the messages in delivery.
    pub is_exhaustive: bool,
}

#[derive(Debug)]
struct Watched {
    epoch: u64,
    kind: QueueKind,
    /// All its queues are temporary, so a snapshot may leave the address out.
    may_be_unlisted: bool,
    reconciler: SampleReconciler,
    /// The result of `totals` at the last browse.
    totals_at_last_browse: Option<[u64; 4]>,
    /// How many snapshots to wait between browses.
    pause: i64,
    /// How many snapshots have been added since the last browse.
    waited: i64,
}

fn totals(stats: &AddressStats) -> [u64; 4] {
    let counters: [fn(&Counters) -> u64; 4] =
        [|c| c.added, |c| c.depth, |c| c.in_delivery, |c| c.acknowledged];
    counters.map(|counter| stats.copies(counter))
}

#[derive(Debug)]
pub struct Sampler {
    pub rules: RouteRules,
    /// The wire is read too. It knows a message by its sender's id, and not by the broker's.
    pub is_beside_wire: bool,
    watched: HashMap<Name, Watched>,
    /// The connection of the last snapshot, and when that snapshot was requested.
    last_snapshot: Option<(u64, Timestamp)>,
    /// Since when every snapshot has listed every address.
    exhaustive_since: Option<Timestamp>,
    /// When the last snapshot that listed every temporary address was requested.
    temporary_listed_at: Timestamp,
    /// When shared addresses were first found to be gone.
    vanished: HashMap<Name, Timestamp>,
}

impl Sampler {
    pub fn new(rules: RouteRules) -> Self {
        Self {
            rules,
            is_beside_wire: false,
            watched: HashMap::default(),
            last_snapshot: None,
            exhaustive_since: None,
            temporary_listed_at: Timestamp::MIN,
            vanished: HashMap::default(),
        }
    }

    /// Records new counters, and returns the claims of completeness and the deletions of reply
    /// queues that follow from them.
    pub fn add_snapshot(
        &mut self,
        snapshot: &QueueSnapshot,
        watch_list: &WatchList,
    ) -> Vec<Observation> {
        let previous = self.last_snapshot.replace((snapshot.connection, snapshot.asked_at));
        if previous.is_none_or(|(connection, _)| connection != snapshot.connection) {
            self.watched.clear();
            self.exhaustive_since = None;
            self.temporary_listed_at = Timestamp::MIN;
        }

        let last_exhaustive = self.exhaustive_since.and(previous).map(|(_, asked_at)| asked_at);
        let read = Interval::new(snapshot.asked_at, snapshot.answered_at);
        for (address, stats) in &snapshot.addresses {
            self.add_address_stats(address, stats, read, last_exhaustive);
        }
        if snapshot.has_all_temporary {
            self.temporary_listed_at = snapshot.asked_at;
        }
        let mut observations = self.drop_vanished(snapshot, watch_list);
        self.exhaustive_since =
            snapshot.is_exhaustive.then(|| self.exhaustive_since.unwrap_or(snapshot.answered_at));

        let shared_replies = watch_list.replies.iter().map(|(address, kind)| (address, *kind));
        let routes = watch_list.routes.iter().map(|address| (address, ReplyKind::Queue));
        for (address, kind) in shared_replies.chain(routes) {
            let (period, scope) = match self.watched.get(address) {
                Some(watched) => (watched.reconciler.complete(), Scope::Address(address.clone())),
                None if kind == ReplyKind::Temporary => continue,
                None => (
                    self.absence(address, snapshot.asked_at),
                    Scope::AbsentAddress(address.clone()),
                ),
            };
            if let Some(period) = period {
                observations.push(Observation::complete(
                    snapshot.node,
                    scope,
                    period,
                    Proof::Counters,
                ));
            }
        }
        observations
    }

    fn add_address_stats(
        &mut self,
        address: &Name,
        stats: &AddressStats,
        read: Interval,
        last_exhaustive: Option<Timestamp>,
    ) {
        let [added, depth, ..] = totals(stats);
        let count = Count { read, added, depth };
        let epoch = stats.epoch();
        let kind = stats.kind_at(address);
        let may_be_unlisted = stats.kind() == QueueKind::Temporary;
        let created_after = match self.watched.get_mut(address) {
            Some(watched) if watched.epoch == epoch && watched.reconciler.added() <= added => {
                watched.kind = kind;
                watched.may_be_unlisted = may_be_unlisted;
                watched.waited += 1;
                return watched.reconciler.add_count(count);
            }
            Some(_) => None,
            // A temporary queue's counter covers its whole life, and no other queue has had its
            // name.
            None if kind == QueueKind::Temporary && !stats.queues[0].is_subscription => {
                Some(self.temporary_listed_at)
            }
            None => last_exhaustive,
        };
        let reconciler = SampleReconciler::new(count, created_after);
        let watched = Watched {
            epoch,
            kind,
            may_be_unlisted,
            reconciler,
            totals_at_last_browse: None,
            pause: 0,
            waited: 0,
        };
        self.watched.insert(address.clone(), watched);
    }

    fn drop_vanished(
        &mut self,
        snapshot: &QueueSnapshot,
        watch_list: &WatchList,
    ) -> Vec<Observation> {
        let at = snapshot.answered_at;
        let mut deletions = Vec::new();
        let gone = self.watched.extract_if(|address, watched| {
            let would_be_listed = snapshot.has_all_temporary || !watched.may_be_unlisted;
            would_be_listed && !snapshot.addresses.contains_key(address)
        });
        for (address, watched) in gone {
            if watched.kind != QueueKind::Temporary {
                self.vanished.insert(address, at);
            } else if watch_list.replies.contains_key(&address) {
                deletions.push(Observation::ReplyQueueDeleted { address, at, broker_clock: None });
            }
        }
        let is_full = self.vanished.len() > MAX_VANISHED;
        let lapsed = self.vanished.extract_if(|_, time| is_full || *time < at - VANISHED_MEMORY);
        if let Some(newest) = lapsed.map(|(_, time)| time).max() {
            self.exhaustive_since = self.exhaustive_since.map(|since| since.max(newest));
        }
        deletions
    }

    /// The period up to `through` in which `address` is known not to have existed.
    fn absence(&self, address: &Name, through: Timestamp) -> Option<Interval> {
        let since = self.exhaustive_since?;
        Interval::between(self.vanished.get(address).map_or(since, |at| since.max(*at)), through)
    }

    fn is_reply_address(&self, address: &Name, watch_list: &WatchList) -> bool {
        watch_list.replies.contains_key(address) || self.rules.replying_to(address).next().is_some()
    }

    fn is_traced(&self, address: &Name, watch_list: &WatchList) -> bool {
        watch_list.routes.contains(address) || self.is_reply_address(address, watch_list)
    }

    /// The addresses that are due for a browse, the most overdue first.
    pub fn due(&self, snapshot: &QueueSnapshot, watch_list: &WatchList) -> Vec<Name> {
        let mut due = Vec::new();
        for (address, stats) in &snapshot.addresses {
            let Some(watched) = self.watched.get(address) else { continue };
            let has_changed = watched.totals_at_last_browse != Some(totals(stats));
            let is_rested = watched.waited >= watched.pause;
            let is_traced = || self.is_traced(address, watch_list);
            let is_due = stats.copies(|counters| counters.depth) > 0
                && match watched.kind {
                    kind if kind.is_dlq() => watch_list.has_unanswered && has_changed,
                    _ if is_traced() => has_changed || is_rested,
                    QueueKind::Regular => is_rested && self.rules.may_trace(address),
                    _ => false,
                };
            if is_due {
                let priority = watched.waited * if is_traced() { LONGEST_SEARCH_PAUSE } else { 1 };
                due.push((std::cmp::Reverse(priority), address.clone()));
            }
        }
        due.sort();
        due.into_iter().map(|(_, address)| address).collect()
    }

    pub fn limits(
        &self,
        address: &Name,
        queue: &QueueStats,
        watch_list: &WatchList,
    ) -> BrowseLimits {
        let counters = &queue.counters;
        let is_traced = self.is_traced(address, watch_list) || queue.kind.is_dlq();
        let last_browse =
            self.watched.get(address).and_then(|watched| watched.totals_at_last_browse);
        let is_stuck =
            last_browse.is_some_and(|[.., acknowledged]| acknowledged == counters.acknowledged);
        let most = if is_stuck { STUCK_IN_DELIVERY } else { FEW_IN_DELIVERY };
        let page = if is_traced { PAGE } else { DISCOVERY_PAGE };
        BrowseLimits {
            waiting: if queue.is_unsafe_to_browse || counters.waiting() == 0 { 0 } else { page },
            in_delivery: (1..=most).contains(&counters.in_delivery),
        }
    }

    /// Records the browses of an address's queues, which ended at `ended_at`, and returns the
    /// events found. Each result comes with its queue's incarnation.
    pub fn add_results(
        &mut self,
        snapshot: &QueueSnapshot,
        address: &Name,
        results: Vec<(u64, BrowseResult)>,
        watch_list: &WatchList,
        ended_at: Timestamp,
    ) -> Vec<Observation> {
        let takes_replies = self.is_reply_address(address, watch_list);
        let was_traced = self.is_traced(address, watch_list);
        let (Some(watched), Some(stats)) =
            (self.watched.get_mut(address), snapshot.addresses.get(address))
        else {
            return Vec::new();
        };

        let mut observations = Vec::new();
        let mut found = HashSet::default();
        let mut is_exhaustive = true;
        for (incarnation, browse) in results {
            is_exhaustive &= browse.is_exhaustive;
            observations.extend(browse.removals.into_iter().map(Observation::from));
            for mut event in browse.messages {
                event.address_is_temporary |= watched.kind == QueueKind::Temporary;
                if !self.is_beside_wire {
                    event.identify_as_announced();
                }
                if watched.kind.is_dlq() || !(takes_replies || event.call.reply_to.is_some()) {
                    is_exhaustive = false;
                    continue;
                }
                let copy = BrokerMessageKey(mix(incarnation, event.key().0));
                event.sent.earliest = watched.reconciler.arrived_after(copy);
                found.insert(copy);
                complete_from_snapshot(&mut event, snapshot, stats);
                observations.push(Observation::Message(Box::new(event)));
            }
        }
        watched.reconciler.add_result(&found, is_exhaustive, ended_at);

        let has_changed =
            watched.totals_at_last_browse.replace(totals(stats)) != Some(totals(stats));
        watched.waited = 0;
        watched.pause = if !was_traced && found.is_empty() {
            (watched.pause * 2).clamp(1, LONGEST_SEARCH_PAUSE)
        } else if has_changed {
            1
        } else {
            (watched.pause + 1).min(LONGEST_PAUSE)
        };
        observations
    }
}

/// Adds what only the snapshot shows: that the queue has no consumer, or that the reply address is
/// temporary.
fn complete_from_snapshot(
    event: &mut MessageEvent,
    snapshot: &QueueSnapshot,
    own_address: &AddressStats,
) {
    if event.stage == Stage::Queued(QueuedState::Undelivered)
        && own_address.copies(|counters| counters.consumers) == 0
    {
        event.stage = Stage::Queued(QueuedState::NoConsumer);
    }
    if let Some(reply_to) = &mut event.call.reply_to
        && let Some(stats) = snapshot.addresses.get(&reply_to.address)
        && stats.kind_at(&reply_to.address) == QueueKind::Temporary
        && reply_to.kind == ReplyKind::Queue
    {
        reply_to.kind = ReplyKind::Temporary;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::observation::Completeness;
    use crate::model::testing::{at, snapshot};

    fn holding(depth: u64) -> Counters {
        Counters { added: depth, depth, ..Counters::default() }
    }

    /// The rounds, out of the first `rounds`, in which an unchanging queue is browsed.
    fn browses_of_idle_queue(watch_list: &WatchList, rounds: i64) -> Vec<i64> {
        let mut sampler = Sampler::new(RouteRules::default());
        let mut browsed = Vec::new();
        for round in 0..rounds {
            let snapshot = snapshot(round * 1_000, &[("q", holding(5)), ("empty", holding(0))]);
            sampler.add_snapshot(&snapshot, watch_list);
            for address in sampler.due(&snapshot, watch_list) {
                assert_eq!(&*address, "q");
                sampler.add_results(
                    &snapshot,
                    &address,
                    Vec::new(),
                    watch_list,
                    snapshot.answered_at,
                );
                browsed.push(round);
            }
        }
        browsed
    }

    #[test]
    fn an_unchanging_queue_is_browsed_less_and_less() {
        let traced = WatchList { routes: ["q".into()].into(), ..WatchList::default() };
        assert_eq!(browses_of_idle_queue(&traced, 19), [0, 1, 3, 6, 10, 14, 18]);
        assert_eq!(browses_of_idle_queue(&WatchList::default(), 70), [0, 1, 3, 7, 15, 31, 61]);
    }

    #[test]
    fn a_reconnect_breaks_the_proof_even_if_the_counter_looks_the_same() {
        let replies = [("r".into(), ReplyKind::Queue)].into();
        let watch_list = WatchList { replies, ..WatchList::default() };
        let mut sampler = Sampler::new(RouteRules::default());
        let mut complete_from = |time, connection| {
            let snapshot = QueueSnapshot { connection, ..snapshot(time, &[("r", holding(0))]) };
            match sampler.add_snapshot(&snapshot, &watch_list).pop() {
                Some(Observation::Complete(Completeness { period, .. })) => Some(period.from),
                _ => None,
            }
        };
        assert_eq!(complete_from(0, 1), None);
        assert_eq!(complete_from(1_000, 1), Some(at(5)));
        assert_eq!(complete_from(9_000, 2), None);
        assert_eq!(complete_from(10_000, 2), Some(at(9_005)));
    }

    #[test]
    fn a_temporary_queue_that_a_snapshot_left_out_is_not_called_deleted() {
        let watch_list = WatchList {
            replies: [("t".into(), ReplyKind::Temporary)].into(),
            ..WatchList::default()
        };
        let mut sampler = Sampler::new(RouteRules::default());
        let mut first = snapshot(0, &[("t", holding(0))]);
        first.addresses.get_mut("t").unwrap().queues[0].kind = QueueKind::Temporary;
        let mut is_deleted = |snapshot| {
            let observations = sampler.add_snapshot(&snapshot, &watch_list);
            observations.iter().any(|it| matches!(it, Observation::ReplyQueueDeleted { .. }))
        };
        assert!(!is_deleted(first));
        assert!(!is_deleted(QueueSnapshot { has_all_temporary: false, ..snapshot(1_000, &[]) }));
        assert!(is_deleted(snapshot(2_000, &[])));
    }

    #[test]
    fn a_queue_that_a_browser_could_purge_is_never_browsed() {
        let queue =
            QueueStats { is_unsafe_to_browse: true, counters: holding(3), ..Default::default() };
        let limits =
            Sampler::new(RouteRules::default()).limits(&"q".into(), &queue, &WatchList::default());
        assert_eq!(limits.waiting, 0);
    }
}
