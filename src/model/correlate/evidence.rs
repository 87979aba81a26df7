//! What is known about a broker apart from its messages: when addresses had consumers, which
//! periods were fully observed, and where the gaps are.
//!
//! A verdict has to prove that something did not happen, such as a reply. This module keeps the
//! periods for which that can be said, by node and address.
//!
//! Invariants:
//!
//! - Periods are merged by union, so the order in which they arrive does not matter.
//! - A claim about a period must hold on every node that the broker had then. The exception is a
//!   temporary queue, which lives on one node.
//! - The tables are bounded. A dropped claim just proves nothing. Where the lack of an entry could
//!   pass for proof, as with consumers and nodes, the time of the loss is recorded.

use std::collections::BTreeMap;

use foldhash::HashMap;
use strum::IntoEnumIterator;

use crate::model::bounds::{Bound, Limits, Overflows};
use crate::model::capture::wire::servers::Servers;
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::intervals::IntervalSet;
use crate::model::observation::{Captured, Completeness, Scope};
use crate::model::time::least;
use crate::model::{Gap, GapCause, Interval, Name, NodeIndex, TimeDelta, Timestamp};

/// Evidence that nothing has added to for this long is dropped.
pub const MEMORY: TimeDelta = TimeDelta::minutes(15);
/// How long the deletion of a queue is remembered if no request names the queue.
const UNCLAIMED_MEMORY: TimeDelta = TimeDelta::seconds(20);
/// How long verdicts wait for a dead-letter queue to be read.
const DEAD_LETTER_TIMEOUT: TimeDelta = TimeDelta::minutes(5);
/// A deletion this close to an outage does not mean that the caller left. A node that stops deletes
/// its temporary queues, and clients that fail over create them again.
const SHUTDOWN_LEAD: TimeDelta = TimeDelta::seconds(5);

/// What is known of the consumers of a request's address during the request's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Responders {
    NeverAttached,
    LastOneLeft,
    AttachedOrUnknown,
    /// The consumer history has not yet reached the end of the request's life.
    NotYetKnown,
}

#[derive(Clone, Debug, Default)]
struct AddressHistory {
    counted: IntervalSet,
    counted_or_absent: IntervalSet,
}

#[derive(Clone, Debug, Default)]
struct NodeHistory {
    /// The periods in which the node was one of the broker's nodes.
    listed: IntervalSet,
    /// The periods for which `attended` lists every consumer of this node.
    watched: IntervalSet,
    passive: IntervalSet,
    wildcard_complete: IntervalSet,
    all_complete: IntervalSet,
    servers: Servers,
}

#[derive(Debug)]
pub struct Evidence {
    limits: Limits,
    pub overflows: Overflows,
    nodes: BTreeMap<NodeIndex, NodeHistory>,
    /// Up to this time `nodes` may lack one that was listed.
    nodes_lost_through: Option<Timestamp>,
    /// By address, the periods in which a consumer was attached.
    attended: HashMap<Name, IntervalSet>,
    /// Up to this time `attended` may lack an address that did have a consumer.
    consumer_presence_lost_through: Option<Timestamp>,
    complete: HashMap<Name, Vec<(NodeIndex, AddressHistory)>>,
    gaps: HashMap<(GapCause, Option<Name>), IntervalSet>,
    /// When each queue's deletion was noticed, and when it happened by its node's clock.
    deleted: HashMap<Name, (Timestamp, Option<(NodeIndex, Timestamp)>)>,
    /// By node and address, when there were dead letters that are yet to be read.
    unread_dead_letters: BTreeMap<NodeIndex, HashMap<Name, Interval>>,
    /// By address, when there were dead letters that will never be read.
    lost_dead_letters: HashMap<Name, IntervalSet>,
    /// The record time up to which each topic has been read, for the topics that are still being
    /// read.
    pub read_through: HashMap<Name, Timestamp>,
}

impl Evidence {
    /// The first `node_count` nodes count as listed at all times. [`Self::add_listed`] adds others.
    pub fn new(node_count: usize, limits: Limits) -> Self {
        let mut lasting = NodeHistory::default();
        lasting.listed.insert(Interval::new(Timestamp::MIN, Timestamp::MAX));
        Self {
            limits,
            overflows: Overflows::default(),
            nodes: (0..).zip(vec![lasting; node_count]).collect(),
            nodes_lost_through: None,
            attended: HashMap::default(),
            consumer_presence_lost_through: None,
            complete: HashMap::default(),
            gaps: HashMap::default(),
            deleted: HashMap::default(),
            unread_dead_letters: BTreeMap::new(),
            lost_dead_letters: HashMap::default(),
            read_through: HashMap::default(),
        }
    }

    fn history(&mut self, node: NodeIndex) -> Option<&mut NodeHistory> {
        (self.nodes.len() < self.limits.nodes || self.nodes.contains_key(&node))
            .then(|| self.nodes.entry(node).or_default())
    }

    pub fn add_listed(&mut self, node: NodeIndex, period: Interval) {
        if let Some(history) = self.history(node) {
            history.listed.insert(period);
        } else {
            self.nodes_lost_through = self.nodes_lost_through.max(Some(period.through));
            self.overflows.record(Bound::Nodes, None, period);
        }
    }

    fn listed(&self, period: Interval) -> impl Iterator<Item = (&NodeIndex, &NodeHistory)> {
        self.nodes.iter().filter(move |(_, node)| node.listed.may_touch(period))
    }

    /// Whether the broker's nodes during `period` are known, and `holds` is true for each.
    fn on_every_node(
        &self,
        period: Interval,
        holds: impl Fn(NodeIndex, &NodeHistory) -> bool,
    ) -> bool {
        self.nodes_lost_through < Some(period.from)
            && self.listed(period).next().is_some()
            && self.listed(period).all(|(index, node)| holds(*index, node))
    }

    pub fn add_consumer_presence(
        &mut self,
        node: NodeIndex,
        period: Interval,
        attended: Vec<(Name, Interval)>,
    ) {
        for (address, attached) in attended {
            if has_room(&self.attended, &address, self.limits.addresses) {
                self.attended.entry(address).or_default().insert(attached);
            } else {
                self.lose_consumer_presence(attached.through);
                self.overflows.record(Bound::Addresses, Some(&address), attached);
            }
        }
        if let Some(history) = self.history(node) {
            history.watched.insert(period);
        }
    }

    pub fn lose_consumer_presence(&mut self, through: Timestamp) {
        self.consumer_presence_lost_through =
            self.consumer_presence_lost_through.max(Some(through));
    }

    pub fn add_passive(&mut self, node: NodeIndex, period: Interval) {
        if let Some(history) = self.history(node) {
            history.watched.insert(period);
            history.passive.insert(period);
        }
    }

    pub fn add_completeness(&mut self, claim: Completeness) {
        let Completeness { node, scope, period, .. } = claim;
        match scope {
            Scope::Address(address) => self.add_complete_address(node, address, period, true),
            Scope::AbsentAddress(address) => {
                self.add_complete_address(node, address, period, false)
            }
            Scope::Wildcard | Scope::Everything => {
                let Some(history) = self.history(node) else { return };
                history.wildcard_complete.insert(period);
                if scope == Scope::Everything {
                    history.all_complete.insert(period);
                }
            }
        }
    }

    fn add_complete_address(
        &mut self,
        node: NodeIndex,
        address: Name,
        period: Interval,
        exists: bool,
    ) {
        if !has_room(&self.complete, &address, self.limits.addresses) {
            return self.overflows.record(Bound::Addresses, Some(&address), period);
        }
        let nodes = self.complete.entry(address).or_insert_with(|| Vec::with_capacity(1));
        if nodes.len() < self.limits.nodes && nodes.iter().all(|(index, _)| *index != node) {
            nodes.push((node, AddressHistory::default()));
        }
        if let Some((_, known)) = nodes.iter_mut().find(|(index, _)| *index == node) {
            known.counted_or_absent.insert(period);
            if exists {
                known.counted.insert(period);
            }
        }
    }

    pub fn add_captured(&mut self, captured: Captured) {
        if let Some(history) = self.history(captured.node)
            && let Some(period) = history.servers.add(captured)
        {
            history.wildcard_complete.insert(period);
            history.all_complete.insert(period);
        }
    }

    /// The period up to `now` for which some server of `node` is overdue with its packets.
    pub fn uncaptured(&mut self, node: NodeIndex, now: Timestamp) -> Option<Interval> {
        self.history(node)?.servers.uncaptured(now)
    }

    /// Whether every message and every delivery of `period` is known.
    pub fn is_all_complete(&self, period: Interval) -> bool {
        !self.has_gap(GapCause::UnwatchedNode, None, period)
            && self.on_every_node(period, |_, node| {
                node.all_complete.covers(period) || node.passive.covers(period)
            })
    }

    /// Whether records that were written up to `time` are yet to be read.
    pub fn is_unread(&self, topic: &str, time: Timestamp) -> bool {
        self.read_through.get(topic).is_some_and(|through| *through < time)
    }

    /// Whether a tap has copied temporary queues at any time from `since` on.
    pub fn taps_temporary(&self, since: Timestamp) -> bool {
        self.nodes.values().any(|node| node.wildcard_complete.end() >= Some(since))
    }

    pub fn add_gap(&mut self, gap: &Gap) {
        let mut key = (gap.cause, gap.address.clone());
        if key.1.is_some() && !has_room(&self.gaps, &key, self.limits.addresses) {
            // Only this cause overrules a claim that any address is complete.
            key = (GapCause::ObservationsShed, None);
            self.overflows.record(Bound::Addresses, None, gap.period);
        }
        self.gaps.entry(key).or_default().insert(gap.period);
    }

    /// Records a gap for a message to `address` that was dropped at a limit.
    pub fn add_overflow(&mut self, bound: Bound, address: Option<&Name>, at: Timestamp) {
        self.overflows.record(bound, address, Interval::instant(at));
        // Whole seconds merge into one interval, where single instants would fill the set.
        let second = Timestamp::from_seconds(at.whole_seconds());
        let period = Interval::new(second, second + TimeDelta::seconds(1));
        let gap = Gap::everywhere(GapCause::ObservationsShed, period);
        self.add_gap(&Gap { address: address.cloned(), ..gap });
    }

    /// Records the deletion of a reply queue. The limit does not apply if a request awaits a reply
    /// there, since the number of requests is limited already.
    pub fn add_deletion(
        &mut self,
        address: Name,
        at: Timestamp,
        broker_clock: Option<(NodeIndex, Timestamp)>,
        is_awaited: bool,
    ) {
        if is_awaited || has_room(&self.deleted, &address, self.limits.addresses) {
            let known = self.deleted.entry(address).or_insert((at, broker_clock));
            *known = (at.min(known.0), least(known.1, broker_clock));
        } else {
            self.overflows.record(Bound::Addresses, Some(&address), Interval::instant(at));
        }
    }

    /// Replaces the node's unread dead letters. The addresses must be routes, which bounds the
    /// table.
    pub fn set_unread_dead_letters(&mut self, node: NodeIndex, periods: HashMap<Name, Interval>) {
        self.unread_dead_letters.insert(node, periods);
    }

    pub fn add_lost_dead_letters(&mut self, address: Name, period: Interval) {
        self.overflows.record(Bound::DeadLetters, Some(&address), period);
        self.lost_dead_letters.entry(address).or_default().insert(period);
    }

    fn give_up_on_dead_letters_before(&mut self, time: Timestamp) {
        let mut lost = Vec::new();
        self.unread_dead_letters.retain(|_, periods| {
            periods.retain(|address, period| {
                let overdue = Interval::between(period.from, period.through.min(time));
                lost.extend(overdue.map(|overdue| (address.clone(), overdue)));
                period.from = period.from.max(time);
                period.through > time
            });
            !periods.is_empty()
        });
        for (address, period) in lost {
            self.add_lost_dead_letters(address, period);
        }
    }

    /// Whether a message to `address` may have become a dead letter that is yet to be read.
    pub fn has_unread_dead_letters(&self, address: &str, life: Interval) -> bool {
        let mut periods = self.unread_dead_letters.values().filter_map(|it| it.get(address));
        periods.any(|period| period.from <= life.through && life.from <= period.through)
    }

    pub fn has_lost_dead_letters(&self, address: &str, life: Interval) -> bool {
        self.lost_dead_letters.get(address).is_some_and(|periods| periods.may_touch(life))
    }

    /// When the caller's temporary reply queue was deleted. Returns `None` if the queue came back,
    /// or if a node's outage may explain the deletion.
    pub fn caller_left(&self, reply_to: &ReplyTo) -> Option<Timestamp> {
        let (at, _) = *self.deleted.get(&reply_to.address)?;
        let around = Interval::new(at - SHUTDOWN_LEAD, at + SHUTDOWN_LEAD);
        let node_stopped = self.has_gap(GapCause::BrokerUnreachable, None, around);
        let came_back = self.complete.get(&reply_to.address).is_some_and(|nodes| {
            nodes.iter().any(|(_, node)| node.counted.end() > Some(at + SHUTDOWN_LEAD))
        });
        (!node_stopped && !came_back).then_some(at)
    }

    /// Whether a queue was deleted before `routed`, if one node's clock gives both times.
    pub fn was_deleted_before(
        &self,
        address: &str,
        routed: (NodeIndex, Timestamp),
    ) -> Option<bool> {
        let (node, deleted_at) = self.deleted.get(address)?.1?;
        (node == routed.0).then_some(deleted_at < routed.1)
    }

    pub fn has_gap(&self, cause: GapCause, address: Option<&Name>, period: Interval) -> bool {
        let touches = |key| self.gaps.get(&key).is_some_and(|gaps| gaps.may_touch(period));
        touches((cause, None)) || (address.is_some() && touches((cause, address.cloned())))
    }

    pub fn first_gap(&self, address: &Name, period: Interval) -> Option<GapCause> {
        GapCause::iter().find(|cause| self.has_gap(*cause, Some(address), period))
    }

    /// Whether every message sent to an address during `period` is known, on every node.
    pub fn is_complete(&self, address: &str, kind: ReplyKind, period: Interval) -> bool {
        let Some(nodes) = self.complete.get(address) else { return false };
        if kind == ReplyKind::Temporary && nodes.iter().any(|(_, node)| node.counted.covers(period))
        {
            // A temporary queue lives on one node, and every message sent to it ends up there.
            return true;
        }
        let exists = nodes.iter().any(|(_, node)| node.counted.last_touching(period).is_some());
        exists
            && !self.has_gap(GapCause::UnwatchedNode, None, period)
            && self.on_every_node(period, |index, history| {
                nodes.iter().any(|(it, node)| *it == index && node.counted_or_absent.covers(period))
                    || history.passive.covers(period)
            })
    }

    /// Like [`Self::is_complete`], for all addresses with a generated name.
    pub fn is_wildcard_complete(&self, period: Interval) -> bool {
        !self.has_gap(GapCause::UnwatchedNode, None, period)
            && self.on_every_node(period, |_, node| {
                node.wildcard_complete.covers(period) || node.passive.covers(period)
            })
    }

    /// Whether messages to this very address are known to have escaped a tap, which overrules any
    /// claim that it is complete.
    pub fn has_leak(&self, address: &Name, period: Interval) -> bool {
        let gaps = self.gaps.get(&(GapCause::CaptureIncomplete, Some(address.clone())));
        gaps.is_some_and(|gaps| gaps.may_touch(period))
    }

    pub fn responders(&self, address: &str, life: Interval) -> Responders {
        if !self.on_every_node(Interval::instant(life.through), |_, node| {
            node.watched.end() >= Some(life.through)
        }) {
            return Responders::NotYetKnown;
        }
        let attended = self.attended.get(address);
        match attended.and_then(|periods| periods.last_touching(life)) {
            None if self.is_watched(life) && !attended.is_some_and(|all| all.may_touch(life)) => {
                Responders::NeverAttached
            }
            Some(last)
                if last.through < life.through
                    && self.is_watched(Interval::new(last.through, life.through)) =>
            {
                Responders::LastOneLeft
            }
            _ => Responders::AttachedOrUnknown,
        }
    }

    fn is_watched(&self, period: Interval) -> bool {
        self.consumer_presence_lost_through < Some(period.from)
            && self.on_every_node(period, |_, node| node.watched.covers(period))
            && !self.has_gap(GapCause::UnwatchedNode, None, period)
            && !self.has_gap(GapCause::ObservationsShed, None, period)
    }

    /// Drops old evidence. `is_awaited` says whether requests in memory name a reply address.
    pub fn forget_old(&mut self, now: Timestamp, is_awaited: impl Fn(&str) -> bool) {
        let horizon = Some(now - MEMORY);
        let lapsed = self.attended.extract_if(|_, periods| periods.end() < horizon);
        if let Some(through) = lapsed.filter_map(|(_, periods)| periods.end()).max() {
            self.lose_consumer_presence(through);
        }

        self.complete.retain(|_, nodes| {
            nodes.iter().any(|(_, node)| node.counted_or_absent.end() >= horizon)
        });
        self.gaps.retain(|(_, address), periods| address.is_none() || periods.end() >= horizon);
        self.deleted.retain(|address, (at, _)| {
            *at >= now - if is_awaited(address) { MEMORY } else { UNCLAIMED_MEMORY }
        });

        self.give_up_on_dead_letters_before(now - DEAD_LETTER_TIMEOUT);
        self.lost_dead_letters.retain(|_, periods| periods.end() >= horizon);

        let gone = self.nodes.extract_if(.., |_, node| node.last_known() < horizon);
        let last_listed = gone.filter_map(|(_, node)| node.listed.end()).max();
        self.nodes_lost_through = self.nodes_lost_through.max(last_listed);
    }
}

impl NodeHistory {
    fn last_known(&self) -> Option<Timestamp> {
        [&self.listed, &self.watched, &self.wildcard_complete]
            .map(IntervalSet::end)
            .into_iter()
            .max()?
    }
}

fn has_room<K: Eq + std::hash::Hash, V>(map: &HashMap<K, V>, key: &K, limit: usize) -> bool {
    map.len() < limit || map.contains_key(key)
}
