//! Splits what one reader sees of one broker among the members.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::shards::{ShardKey, ShardSet, ShardTable};
use super::{CLOCK_TOLERANCE, Custody, Member};
use crate::model::capture::offsets::SKEW;
use crate::model::capture::sampler::Interest;
use crate::model::flow::ReplyKind;
use crate::model::stats::coverage::Reading;
use crate::model::{Interval, Micros, Name, NodeIndex, Observation, Sighting};

const MAX_MOVES: usize = 4;
/// An older move casts doubt on every shard, which spares repeating its list.
const MOVE_MEMORY: Micros = Micros::minutes(15);
const MAX_SHARED: usize = 10_000;
/// A reader's first claims reach back no further than this.
const FIRST_PERIOD: Micros = Micros::seconds(5);

pub struct Surroundings<'a> {
    /// For each member of the table, a number that changes whenever something for it was lost.
    pub contacts: &'a [u64],
    pub interest: &'a Interest,
    pub nodes: &'a BTreeSet<NodeIndex>,
    pub now: Micros,
}

#[derive(Debug)]
pub struct Router {
    scope: u64,
    own: Member,
    forwards: bool,
    table: Arc<ShardTable>,
    /// No message that has been routed was sent later than this.
    mark: Micros,
    /// The mark when something was last lost to every member.
    lost_through: Micros,
    /// For each member, its contact and the mark when that last changed.
    outlets: HashMap<Member, (u64, Micros)>,
    moves: VecDeque<(Arc<ShardSet>, Micros)>,
    /// The lasting reply addresses that routed requests have named.
    shared: HashSet<Name>,
    /// The nodes of the last statement, and its time.
    stated: Option<(BTreeSet<NodeIndex>, Micros)>,
}

impl Router {
    /// `own` must be in every table.
    pub fn new(broker: Name, own: Member, forwards: bool, table: Arc<ShardTable>) -> Self {
        let (outlets, moves, shared, stated) = Default::default();
        let (mark, lost_through) = (Micros::MIN, Micros::MIN);
        Self {
            scope: ShardKey::scope(&broker),
            own,
            forwards,
            table,
            mark,
            lost_through,
            outlets,
            moves,
            shared,
            stated,
        }
    }

    pub fn follow(&mut self, table: &Arc<ShardTable>) {
        if Arc::ptr_eq(table, &self.table) {
            return;
        }
        self.moves.push_back((Arc::new(self.table.moved_in(table)), self.mark));
        if self.moves.len() > MAX_MOVES
            && let Some((oldest, _)) = self.moves.pop_front()
        {
            self.moves[0].0 = Arc::new(self.moves[0].0.union(&oldest));
        }
        self.table = table.clone();
        self.outlets.retain(|member, _| table.members.contains(member));
    }

    /// For messages sent up to `time` that were dropped, or that an earlier reader routed.
    pub fn disown_through(&mut self, time: Micros, now: Micros) {
        self.raise_mark(time, now);
        self.lost_through = self.mark;
    }

    /// A reply from a log may bear an earlier time than its request.
    fn raise_mark(&mut self, time: Micros, now: Micros) {
        self.mark = self.mark.max((time + SKEW).min(now + CLOCK_TOLERANCE));
    }

    /// What goes to each member of the table.
    pub fn route(
        &mut self,
        observations: Vec<Observation>,
        around: &Surroundings,
    ) -> Vec<Vec<Observation>> {
        let table = self.table.clone();
        let own = table.place_of(&self.own).unwrap_or(0);
        for (member, contact) in table.members.iter().zip(around.contacts) {
            if self.outlets.get(member).is_none_or(|(known, _)| known != contact) {
                self.outlets.insert(member.clone(), (*contact, self.mark));
            }
        }
        let mut parcels = vec![Vec::new(); table.members.len()];
        let (mut has_claims, mut new_routes) = (false, BTreeSet::new());
        for observation in observations {
            match observation {
                Observation::Message(sighting) => {
                    self.raise_mark(sighting.sent.noticed(), around.now);
                    self.route_sighting(sighting, around.interest, &mut parcels, &mut new_routes);
                }
                Observation::ReplyQueueDeleted { ref address, .. } => {
                    parcels[self.owner(address)].push(observation);
                }
                // The reader alone counts the requests. The others note where its count stands.
                Observation::Counters(survey) => {
                    let readings = around.interest.routes.iter().filter_map(|route| {
                        Some((route.clone(), Reading::of(&survey, survey.addresses.get(route)?)))
                    });
                    let (node, at) = (survey.node, survey.asked_at);
                    let readings = Observation::Readings { node, at, readings: readings.collect() };
                    let others = parcels.iter_mut().enumerate().filter(|(place, _)| *place != own);
                    others.for_each(|(_, parcel)| parcel.push(readings.clone()));
                    parcels[own].push(Observation::Counters(survey));
                }
                // A node is known by its key, which its backup shares.
                Observation::Passive { .. } => {}
                fact => {
                    has_claims |= !matches!(
                        fact,
                        Observation::Departed(..)
                            | Observation::DeadLettersUnread { .. }
                            | Observation::Gap(_)
                    );
                    parcels.iter_mut().for_each(|parcel| parcel.push(fact.clone()));
                }
            }
        }
        if !new_routes.is_empty() {
            parcels[own]
                .push(Observation::Routes(new_routes.into_iter().map(|it| (it, false)).collect()));
        }
        if has_claims {
            self.state_custody(&mut parcels, around);
        }
        parcels
    }

    fn owner(&self, reply_address: &str) -> usize {
        self.table.owner(ShardKey::within(self.scope, reply_address))
    }

    fn route_sighting(
        &mut self,
        sighting: Box<Sighting>,
        interest: &Interest,
        parcels: &mut [Vec<Observation>],
        new_routes: &mut BTreeSet<Name>,
    ) {
        let as_reply = self.owner(&sighting.address);
        let Some(reply_to) = sighting.asks_for_reply() else {
            return parcels[as_reply].push(Observation::Message(sighting));
        };
        let (as_request, address) = (self.owner(&reply_to.address), &sighting.address);
        if reply_to.kind != ReplyKind::Temporary && !self.shared.contains(&reply_to.address) {
            if self.shared.len() >= MAX_SHARED {
                self.shared.clear();
            }
            self.shared.insert(reply_to.address.clone());
        }
        let is_route = interest.routes.contains(address);
        new_routes.extend((!is_route).then(|| address.clone()));
        if as_request == as_reply {
            return parcels[as_request].push(Observation::Message(sighting));
        }
        // In a conversation one message answers and asks, and so belongs to two shards.
        let takes_replies = self.shared.contains(address) || interest.replies.contains_key(address);
        if takes_replies || !is_route || !sighting.presence.is_tapped() {
            parcels[as_reply].push(Observation::AsReply(sighting.clone()));
        }
        parcels[as_request].push(Observation::AsRequest(sighting));
    }

    fn state_custody(&mut self, parcels: &mut [Vec<Observation>], around: &Surroundings) {
        let horizon = self.mark - MOVE_MEMORY;
        while let Some((_, through)) = self.moves.pop_front_if(|(_, through)| *through <= horizon) {
            self.lost_through = self.lost_through.max(through);
        }
        let last = self.stated.replace((around.nodes.clone(), around.now));
        let (last_nodes, since) = last.unwrap_or((BTreeSet::new(), around.now - FIRST_PERIOD));
        for (place, (member, parcel)) in self.table.members.iter().zip(parcels).enumerate() {
            let foreign = (self.table.foreign_to(place), self.mark);
            let broken_through = self.outlets.get(member).map_or(self.mark, |(_, mark)| *mark);
            let custody = Custody {
                elsewhere: self.moves.iter().cloned().chain([foreign]).collect(),
                lost_through: self.lost_through.max(broken_through),
                keeps_all: !self.forwards && *member != self.own,
                nodes: last_nodes.union(around.nodes).copied().collect(),
                period: Interval::new(since, around.now),
            };
            parcel.insert(0, Observation::Custody(Box::new(custody)));
        }
    }
}
