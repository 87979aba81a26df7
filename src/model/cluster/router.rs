//! Splits what one reader sees of one broker among the members.
//!
//! A request or a reply goes to the owner of its reply address's shard. Claims, gaps and removals
//! go to every member. A claim says that all messages were reported, but some may have gone to an
//! earlier owner, or have been lost with a link. So the router keeps a watermark of the send times
//! that it has routed, and notes that watermark at each change of the shard table and each loss.
//!
//! Invariants:
//!
//! - Each member's batch keeps the order of the observations.
//! - A batch with a claim starts with a [`RoutingReport`], which repeats every move and loss that
//!   still matters.
//! - The history of moves is bounded. Merging or dropping a move only widens what is in doubt.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::shards::{ShardKey, ShardSet, ShardTable};
use super::{CLOCK_TOLERANCE, Member, RoutingReport};
use crate::model::call::Role;
use crate::model::capture::offsets::SKEW;
use crate::model::capture::watch_list::WatchList;
use crate::model::cluster::Routed;
use crate::model::flow::ReplyKind;
use crate::model::stats::coverage::CounterSample;
use crate::model::{Interval, MessageEvent, Name, NodeIndex, Observation, TimeDelta, Timestamp};

const MAX_MOVES: usize = 4;
/// A move older than this counts as a loss on every shard, so reports need not repeat its shards.
const MOVE_MEMORY: TimeDelta = TimeDelta::minutes(15);
const MAX_SHARED: usize = 10_000;
/// A reader's first claims reach back no further than this.
const FIRST_PERIOD: TimeDelta = TimeDelta::seconds(5);

pub struct RoutingContext<'a> {
    /// For each member of the table, the link's epoch: a number that changes whenever something
    /// sent to that member was lost.
    pub epochs: &'a [u64],
    pub watch_list: &'a WatchList,
    pub nodes: &'a BTreeSet<NodeIndex>,
    pub now: Timestamp,
}

#[derive(Debug)]
pub struct Router {
    scope: u64,
    own: Member,
    forwards: bool,
    table: Arc<ShardTable>,
    /// No message that has been routed was sent later than this.
    watermark: Timestamp,
    /// The watermark at the last loss that affects every member.
    lost_through: Timestamp,
    /// For each member, the epoch of its link, and the watermark when that epoch last changed.
    link_epochs: HashMap<Member, (u64, Timestamp)>,
    /// For each recent change of the table, the shards that moved and the watermark at that time.
    moves: VecDeque<(Arc<ShardSet>, Timestamp)>,
    /// The reply addresses that routed requests have named, except temporary queues.
    shared: HashSet<Name>,
    /// The nodes and the time of the last routing report.
    stated: Option<(BTreeSet<NodeIndex>, Timestamp)>,
}

impl Router {
    /// `own` must be in every table.
    pub fn new(broker: Name, own: Member, forwards: bool, table: Arc<ShardTable>) -> Self {
        Self {
            scope: ShardKey::scope(&broker),
            own,
            forwards,
            table,
            watermark: Timestamp::MIN,
            lost_through: Timestamp::MIN,
            link_epochs: HashMap::default(),
            moves: VecDeque::new(),
            shared: HashSet::default(),
            stated: None,
        }
    }

    /// Switches to `table`, and records which shards have moved.
    pub fn follow(&mut self, table: &Arc<ShardTable>) {
        if Arc::ptr_eq(table, &self.table) {
            return;
        }
        self.moves.push_back((Arc::new(self.table.moved_in(table)), self.watermark));
        if self.moves.len() > MAX_MOVES
            && let Some((oldest, _)) = self.moves.pop_front()
        {
            self.moves[0].0 = Arc::new(self.moves[0].0.union(&oldest));
        }
        self.table = table.clone();
        self.link_epochs.retain(|member, _| table.members.contains(member));
    }

    /// Notes that messages sent up to `time` may have been dropped, or routed by an earlier reader.
    pub fn mark_misrouted_through(&mut self, time: Timestamp, now: Timestamp) {
        self.raise_watermark(time, now);
        self.lost_through = self.watermark;
    }

    /// Adds `SKEW`, because a reply from a log may bear an earlier time than its request.
    fn raise_watermark(&mut self, time: Timestamp, now: Timestamp) {
        self.watermark = self.watermark.max((time + SKEW).min(now + CLOCK_TOLERANCE));
    }

    /// Returns one batch for each member of the table, in the table's order.
    pub fn route(
        &mut self,
        observations: Vec<Observation>,
        context: &RoutingContext,
    ) -> Vec<Vec<Routed>> {
        let table = self.table.clone();
        let own = table.index_of(&self.own).unwrap_or(0);
        for (member, epoch) in table.members.iter().zip(context.epochs) {
            if self.link_epochs.get(member).is_none_or(|(known, _)| known != epoch) {
                self.link_epochs.insert(member.clone(), (*epoch, self.watermark));
            }
        }

        let mut batches = vec![Vec::new(); table.members.len()];
        let mut has_claims = false;
        let mut new_routes = BTreeSet::new();
        for observation in observations {
            match observation {
                Observation::Message(event) if !event.stage.is_removal() => {
                    self.raise_watermark(event.sent.noticed(), context.now);
                    self.route_event(event, context.watch_list, &mut batches, &mut new_routes);
                }
                Observation::ReplyQueueDeleted { ref address, .. } => {
                    batches[self.owner(address)].push(Routed::Observation(observation));
                }
                // The reader alone counts the requests. The others note where its count stands.
                Observation::Counters(snapshot) => {
                    let samples = context.watch_list.routes.iter().filter_map(|route| {
                        Some((
                            route.clone(),
                            CounterSample::of(&snapshot, snapshot.addresses.get(route)?),
                        ))
                    });
                    let node = snapshot.node;
                    let at = snapshot.asked_at;
                    let counters = Routed::Counters { node, at, samples: samples.collect() };
                    for (index, batch) in batches.iter_mut().enumerate() {
                        batch.push(if index == own {
                            Routed::Observation(Observation::Counters(snapshot.clone()))
                        } else {
                            counters.clone()
                        });
                    }
                }
                // Not needed in a cluster: a node is known by its key, which its backup shares.
                Observation::Passive { .. } => {}
                // The rest goes to every member. That includes removals, which do not name their
                // reply address.
                fact => {
                    has_claims |= !matches!(
                        fact,
                        Observation::Message(_)
                            | Observation::DeadLettersUnread { .. }
                            | Observation::Gap(_)
                    );
                    for batch in &mut batches {
                        batch.push(Routed::Observation(fact.clone()));
                    }
                }
            }
        }

        if !new_routes.is_empty() {
            batches[own]
                .push(Routed::Routes(new_routes.into_iter().map(|it| (it, false)).collect()));
        }
        if has_claims {
            self.add_routing_reports(&mut batches, context);
        }
        batches
    }

    fn owner(&self, reply_address: &str) -> usize {
        self.table.owner(ShardKey::within(self.scope, reply_address))
    }

    fn route_event(
        &mut self,
        event: Box<MessageEvent>,
        watch_list: &WatchList,
        batches: &mut [Vec<Routed>],
        new_routes: &mut BTreeSet<Name>,
    ) {
        let reply_owner = self.owner(&event.address);
        let Some(reply_to) = event.asks_for_reply() else {
            return batches[reply_owner].push(Routed::Observation(Observation::Message(event)));
        };
        let request_owner = self.owner(&reply_to.address);
        let address = &event.address;
        if reply_to.kind != ReplyKind::Temporary && !self.shared.contains(&reply_to.address) {
            if self.shared.len() >= MAX_SHARED {
                self.shared.clear();
            }
            self.shared.insert(reply_to.address.clone());
        }
        let is_route = watch_list.routes.contains(address);
        if !is_route {
            new_routes.insert(address.clone());
        }

        if request_owner == reply_owner {
            return batches[request_owner].push(Routed::Observation(Observation::Message(event)));
        }

        // In a conversation, one message is both a reply and a request, and belongs to two shards.
        let takes_replies =
            self.shared.contains(address) || watch_list.replies.contains_key(address);
        if event.call.role == Role::Any
            && (takes_replies || !is_route || !event.source.sees_every_message())
        {
            batches[reply_owner].push(Routed::AsReply(event.clone()));
        }
        batches[request_owner].push(Routed::AsRequest(event));
    }

    fn add_routing_reports(&mut self, batches: &mut [Vec<Routed>], context: &RoutingContext) {
        let horizon = self.watermark - MOVE_MEMORY;
        while let Some((_, through)) = self.moves.pop_front_if(|(_, through)| *through <= horizon) {
            self.lost_through = self.lost_through.max(through);
        }

        let last = self.stated.replace((context.nodes.clone(), context.now));
        let (last_nodes, since) = last.unwrap_or((BTreeSet::new(), context.now - FIRST_PERIOD));
        for (index, (member, batch)) in self.table.members.iter().zip(batches).enumerate() {
            let foreign = (self.table.foreign_to(index), self.watermark);
            let broken_through =
                self.link_epochs.get(member).map_or(self.watermark, |(_, watermark)| *watermark);
            let routing_report = RoutingReport {
                elsewhere: self.moves.iter().cloned().chain([foreign]).collect(),
                lost_through: self.lost_through.max(broken_through),
                keeps_all: !self.forwards && *member != self.own,
                nodes: last_nodes.union(context.nodes).copied().collect(),
                period: Interval::new(since, context.now),
            };
            batch.insert(0, Routed::Report(Box::new(routing_report)));
        }
    }
}
