//! Turns the observations of one broker into flows and their verdicts.
//!
//! Give the tracker observations with [`Tracker::handle`], then call [`Tracker::poll`] for the
//! changes to store. `poll` must also be called as time passes, because only `poll` notices
//! deadlines. `handle` merges each event into its request or reply, pairs the two, and marks the
//! messages that it affects. `poll` reviews the marked and the due messages, then evicts old ones.
//!
//! Invariants:
//!
//! - The final flows depend neither on the order of message events nor on their repetition, as long
//!   as sources keep the rules in [`crate::model::observation`].
//! - A failure needs proof. Whatever is dropped at one of the [`Limits`] is recorded, so that an
//!   affected flow becomes `UNKNOWN` and never a false failure.
//! - Once a verdict has settled, only a state of a higher rank replaces it.
//! - The tracker does no I/O and reads no clock. Flows from a log are judged by record time.

mod checkpoint;
mod describe;
mod eviction;
mod handoff;
mod messages;
mod orphans;
mod removals;
mod reply_addresses;
mod review;
mod stored;
#[cfg(test)]
mod tests;
mod watch_list;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use foldhash::{HashMap, HashSet};

use self::checkpoint::LogState;
use self::handoff::FinishedElsewhere;
pub use self::handoff::{PendingHandoff, ShardState};
use self::reply_addresses::ReplyAddresses;
pub use self::review::UNSTORED_TIME;
pub use self::stored::{Change, FlowChange, KeptReply, Saved};
use self::watch_list::WatchListState;
use super::evidence::Evidence;
use super::join::JoinIndex;
use super::route_table::{RouteIndex, RouteTable};
use super::unmatched::UnmatchedRemovals;
use super::verdict::Verdict;
use crate::model::bounds::{Bound, Limits};
use crate::model::capture::profile::{Proof, SourceProfile};
use crate::model::capture::sampler::LONGEST_PAUSE;
use crate::model::cluster::{Routed, RoutingGaps};
use crate::model::correlate::removal::Removal;
use crate::model::observation::Scope;
use crate::model::route::RouteRules;
use crate::model::stats::coverage::RequestCounter;
use crate::model::stats::non_requests::NonRequests;
use crate::model::{
    FlowId, Gap, GapCause, Interval, Name, NodeIndex, Observation, QueueSnapshot, TimeDelta,
    Timestamp,
};

/// The minimum grace period. A tap's completeness claim comes some rounds after its period.
const SHORTEST_GRACE: TimeDelta = TimeDelta::seconds(4);

#[derive(Clone, Debug)]
pub struct Settings {
    pub broker: Name,
    pub node_count: usize,
    pub rules: RouteRules,
    pub sample_interval: TimeDelta,
    /// The profile of the source that reads the broker when no tap is running.
    pub profile: SourceProfile,
    /// The agent is a cluster member: it tracks only its own shards, and learns the broker's nodes
    /// from the readers' routing reports.
    pub is_member: bool,
    pub limits: Limits,
}

/// What the store was last told about a message.
#[derive(Clone, Copy, Debug)]
struct Reported {
    row: u64,
    verdict: Verdict,
    since: Timestamp,
    digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct SavedReply {
    /// The reply's row in `rr_flow`, if it had been reported as an orphan when it was saved.
    orphan_row: Option<u64>,
}

/// The tracker's own state for one request or reply.
#[derive(Debug, Default)]
struct Progress {
    reported: Option<Reported>,
    review_at: Option<Timestamp>,
    /// The message is in `Tracker::marked`, to be reviewed at the next poll.
    is_marked: bool,
    is_in_answered_list: bool,
    /// The reply's key in the set of orphan replies, while it answers no request.
    orphan_at: Option<reply_addresses::OrphanKey>,
    /// The request waits for its reply topic to be read past its deadline.
    waits_for_log: bool,
    /// Set while a reply is saved in `rr_kept_reply`.
    saved_as: Option<SavedReply>,
    /// The verdict that another member gave.
    imported: Option<Verdict>,
    /// The request may have been answered before it came to this member.
    was_handed_off: bool,
    /// The route's timeout at the time when the request was first seen.
    timeout: Option<TimeDelta>,
    removal: Option<Box<Removal>>,
    /// The request's dead letter or expiry may have arrived first, and have been evicted since.
    may_be_removed: bool,
}

impl Progress {
    fn has_verdict(&self) -> bool {
        self.reported.is_some_and(|it| it.verdict != Verdict::AWAITING)
    }
}

#[derive(Debug)]
pub struct Tracker {
    broker: Name,
    profile: SourceProfile,
    /// How long evidence may take to arrive.
    grace: TimeDelta,
    limits: Limits,
    routes: RouteTable,
    index: JoinIndex<Progress>,
    reply_addresses: ReplyAddresses,
    evidence: Evidence,
    removals: UnmatchedRemovals,
    counter: RequestCounter,
    non_requests: NonRequests,
    /// Counters that lag delay the first consumer history until this time.
    consumers_due: Option<Timestamp>,
    /// The messages to review at the next poll.
    marked: Vec<FlowId>,
    review_all: bool,
    timers: BinaryHeap<Reverse<(Timestamp, FlowId)>>,
    /// The answered requests, oldest first, each with the time at which it was added.
    answered: VecDeque<(Timestamp, FlowId)>,
    polled_at: Timestamp,
    next_sweep: Timestamp,
    next_route_sweep: Timestamp,
    routes_changed_at: Timestamp,
    next_pairing: Timestamp,
    may_make_room: bool,
    watch_list: WatchListState,
    taps_temporary: bool,
    /// For each route, the period in which its evicted tapped requests were sent.
    forgotten: HashMap<RouteIndex, Interval>,
    is_closing: bool,
    /// The most queues that a listing has left out.
    most_unlisted: u32,
    log: Option<LogState>,
    /// The messages that readers may have routed elsewhere or lost. `None` outside a cluster.
    routing_gaps: Option<RoutingGaps>,
    closed: FinishedElsewhere,
    changes: Vec<Change>,
}

impl Tracker {
    pub fn new(settings: Settings, saved: Saved) -> Self {
        let mut tracker = Self {
            broker: settings.broker,
            profile: settings.profile,
            grace: SHORTEST_GRACE
                .max(settings.sample_interval * (LONGEST_PAUSE + 2) + TimeDelta::seconds(1)),
            limits: settings.limits,
            routes: RouteTable::new(settings.rules, settings.limits.routes),
            index: JoinIndex::default(),
            reply_addresses: ReplyAddresses::default(),
            evidence: Evidence::new(
                if settings.is_member && !settings.profile.is_resumable() {
                    0
                } else {
                    settings.node_count
                },
                settings.limits,
            ),
            removals: UnmatchedRemovals::default(),
            counter: RequestCounter::default(),
            non_requests: NonRequests::default(),
            consumers_due: None,
            marked: Vec::new(),
            review_all: false,
            timers: BinaryHeap::new(),
            answered: VecDeque::new(),
            polled_at: Timestamp::MIN,
            next_sweep: Timestamp::MIN,
            next_route_sweep: Timestamp::MIN,
            routes_changed_at: Timestamp::MIN,
            next_pairing: Timestamp::MIN,
            may_make_room: true,
            watch_list: WatchListState::default(),
            taps_temporary: false,
            forgotten: HashMap::default(),
            is_closing: false,
            most_unlisted: 0,
            log: settings.profile.is_resumable().then(LogState::default),
            routing_gaps: settings.is_member.then(RoutingGaps::default),
            closed: FinishedElsewhere::default(),
            changes: Vec::new(),
        };
        tracker.restore(saved);
        tracker
    }

    /// Applies new route rules. Open flows keep the timeout that they began with.
    pub fn set_rules(&mut self, rules: RouteRules, now: Timestamp) {
        if rules.digest() != self.routes.rules.digest() {
            // Until the sources apply the new rules, a new route's consumers and requests go
            // unreported.
            self.routes_changed_at = now + self.grace;
            self.evidence.lose_consumer_presence(self.routes_changed_at);
        }
        let old = &self.routes.rules;
        if rules.correlation_headers() != old.correlation_headers()
            || rules.conventions != old.conventions
        {
            // An open request and its reply may now be read for different ids.
            self.handle(Observation::Gap(Gap::everywhere(
                GapCause::ObservationsShed,
                Interval::instant(now),
            )));
        }
        self.routes.set_rules(rules, now);
    }

    fn admit_routes(&mut self, routes: Vec<(Name, bool)>) {
        for (address, is_confirmed) in routes {
            if let Some(route) = self.routes.admit_known(&address)
                && is_confirmed
            {
                self.routes.confirm(route);
            }
        }
    }

    pub fn handle(&mut self, observation: Observation) {
        if let Observation::Counters(snapshot) = &observation {
            self.note_listing(snapshot);
        }
        match observation {
            Observation::Message(event) => match Removal::of(&event) {
                Some(removal) => self.handle_removal(&event, removal),
                None => {
                    self.handle_reply(&event);
                    self.handle_request(*event);
                }
            },
            Observation::DeadLettersUnread { node, periods, is_final } => {
                self.note_unread_dead_letters(node, periods, is_final);
            }
            Observation::ReplyQueueDeleted { address, at, broker_clock } => {
                let waiting = self.reply_addresses.requests(&address);
                for id in &waiting {
                    self.watch_list.note_change(&self.index.requests[id].request);
                    self.mark(*id);
                }
                self.evidence.add_deletion(address, at, broker_clock, !waiting.is_empty());
            }
            Observation::ConsumerPresence { node, period, attended } => {
                self.evidence.add_consumer_presence(node, period, attended);
            }
            Observation::Complete(claim) => {
                if claim.scope == Scope::Wildcard && !self.taps_temporary {
                    self.taps_temporary = true;
                    self.watch_list.is_outdated = true;
                }
                self.evidence.add_completeness(claim);
            }
            Observation::Captured(captured) => {
                self.watch_list.is_outdated |= !std::mem::replace(&mut self.taps_temporary, true);
                self.evidence.add_captured(*captured);
            }
            Observation::Passive { node, period } => self.evidence.add_passive(node, period),
            Observation::Checkpoint(checkpoint) => self.handle_checkpoint(*checkpoint),
            // A log's requests are counted as they are read, and an outage of the broker or the
            // agent hides none of them.
            Observation::Counters(_)
            | Observation::Gap(Gap {
                cause: GapCause::BrokerUnreachable | GapCause::AgentStopped,
                ..
            }) if self.log.is_some() => {}
            Observation::Counters(snapshot) => self.handle_snapshot(&snapshot),
            Observation::Gap(gap) => {
                self.evidence.add_gap(&gap);
                self.changes.push(Change::Gap(gap));
            }
        }
    }

    /// Handles what a reader in the cluster has routed to this member.
    pub fn handle_routed(&mut self, routed: Routed) {
        match routed {
            Routed::Observation(observation) => self.handle(observation),
            Routed::AsReply(event) => self.handle_reply(&event),
            Routed::AsRequest(event) => self.handle_request(*event),
            Routed::Report(report) => {
                if let Some(routing_gaps) = &mut self.routing_gaps {
                    routing_gaps.add(&report);
                }
                if self.log.is_none() {
                    for node in &report.nodes {
                        self.evidence.add_listed(*node, report.period);
                    }
                }
            }
            Routed::Routes(routes) => self.admit_routes(routes),
            Routed::Counters { node, at, samples } => {
                let listed: HashSet<&Name> = samples.iter().map(|(address, _)| address).collect();
                self.routes.note_listing(node, at, |address| listed.contains(address));
                let traced = samples.into_iter().filter(|(it, _)| self.routes.find(it).is_some());
                self.counter.follow(node, traced);
                self.check_captured(node, at);
            }
        }
    }

    /// Records a gap if a node that was serving at `at` has a server whose packets nobody reads.
    fn check_captured(&mut self, node: NodeIndex, at: Timestamp) {
        if self.profile.proof == Some(Proof::Streams)
            && let Some(period) = self.evidence.uncaptured(node, at)
        {
            let gap = Gap::everywhere(GapCause::UncapturedNode, period);
            self.handle(Observation::Gap(Gap { node: Some(node), ..gap }));
        }
    }

    fn note_listing(&mut self, snapshot: &QueueSnapshot) {
        self.check_captured(snapshot.node, snapshot.asked_at);
        self.non_requests.age();
        if self.consumers_due.is_none() && snapshot.lag > TimeDelta::ZERO {
            self.consumers_due = Some(snapshot.answered_at + snapshot.lag + self.grace);
        }
        if snapshot.is_exhaustive {
            let lists = |address: &Name| snapshot.addresses.contains_key(address);
            self.routes.note_listing(snapshot.node, snapshot.asked_at, lists);
        }
        // Below the limit, queues are left out only for a moment, while they come and go.
        if snapshot.addresses.len() + snapshot.left_out as usize
            > crate::model::stats::queue_snapshot::MAX_QUEUES
        {
            let more = snapshot.left_out.saturating_sub(self.most_unlisted);
            self.evidence.overflows.count(Bound::ListedQueues, more.into());
            self.most_unlisted += more;
        }
    }

    fn handle_snapshot(&mut self, snapshot: &std::sync::Arc<QueueSnapshot>) {
        if !self.counter.add_snapshot(snapshot) {
            return;
        }
        if !self.routes.rules.declared.is_empty() {
            // A pattern's routes are shown from the start, even if no request is ever seen on them.
            for (address, stats) in &snapshot.addresses {
                if stats.kind() == crate::model::stats::queue_snapshot::QueueKind::Regular
                    && self.routes.rules.rule_for(address).is_some()
                {
                    self.routes.admit_listed(address);
                }
            }
        }
        for route in self.routes.active() {
            self.counter
                .count(&route.address, |counted| self.changes.push(Change::Counted(counted)));
        }
    }

    fn progress(&mut self, id: FlowId) -> Option<&mut Progress> {
        match self.index.requests.get_mut(&id) {
            Some(held) => Some(&mut held.progress),
            None => self.index.replies.get_mut(&id).map(|held| &mut held.progress),
        }
    }

    /// Schedules a message for review at the next poll.
    fn mark(&mut self, id: FlowId) {
        if let Some(progress) = self.progress(id)
            && !std::mem::replace(&mut progress.is_marked, true)
        {
            self.marked.push(id);
        }
    }

    /// Returns all changes since the last poll. New flows take their row number from `next_row`.
    pub fn poll(&mut self, now: Timestamp, next_row: &mut u64) -> Vec<Change> {
        self.polled_at = now;
        let (reading_at, now) = match self.log.as_ref().map(|log| log.clocks) {
            None => (now, now),
            Some(Some(clocks)) => clocks,
            Some(None) => return self.take_changes(),
        };

        self.pair_by_destination(now);
        self.review_marked_and_due(now, next_row);
        self.report_counts();
        self.forget_old(reading_at);
        self.report_kept_replies();
        self.changes.extend(self.evidence.overflows.take_gaps(now).into_iter().map(Change::Gap));
        self.take_changes()
    }

    fn take_changes(&mut self) -> Vec<Change> {
        let routes = self.routes.take_changed();
        self.watch_list.is_outdated |= !routes.is_empty();
        for route in routes {
            let address = route.address.clone();
            let is_retired = route.is_retired;
            self.changes.push(Change::Route(route));
            if !is_retired {
                self.non_requests.admit(&address);
                self.counter.count(&address, |counted| self.changes.push(Change::Counted(counted)));
            }
        }
        let at = self.polled_at;
        let non_requests = self.non_requests.take();
        self.changes.extend(non_requests.map(|(address, count)| Change::NotRequests {
            address,
            at,
            count,
        }));
        std::mem::take(&mut self.changes)
    }

    /// Makes the next poll report the requests that were held back, as that poll may be the last.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.review_all = true;
    }

    /// Reports every flow in memory again at the next poll, because earlier reports were lost.
    pub fn report_again(&mut self) {
        let requests = self.index.requests.iter_mut().map(|(id, held)| (*id, &mut held.progress));
        let replies = self.index.replies.iter_mut().map(|(id, held)| (*id, &mut held.progress));
        for (id, progress) in requests.chain(replies) {
            if let Some(reported) = &mut progress.reported {
                reported.digest = 0;
                self.marked.push(id);
            }
        }
        self.changes.extend(self.routes.all().map(|(_, route)| Change::Route(route.clone())));
    }

    /// Records a gap for the time before this tracker replaced one that crashed. The sources still
    /// count the replies that the crashed tracker held as seen.
    pub fn mark_unobserved_before(&mut self, now: Timestamp, last_report: Timestamp) {
        self.evidence.add_gap(&Gap::everywhere(
            GapCause::ObservationsShed,
            Interval::new(Timestamp::MIN, now),
        ));
        let unstored = Interval::new(last_report - UNSTORED_TIME, now);
        self.changes.push(Change::Gap(Gap::everywhere(GapCause::ObservationsShed, unstored)));
    }

    /// Returns how many entries were dropped at each bound since the last call.
    pub fn take_overflows(&mut self) -> BTreeMap<Bound, u64> {
        self.evidence.overflows.take_counts()
    }
}
