//! Whole clusters with no sockets: members tap a broker of two nodes while links and members fail.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::tests::member;
use super::*;
use crate::model::capture::watch_list::WatchList;
use crate::model::correlate::tracker::{PendingHandoff, Saved, Settings, ShardState};
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::ids::mix;
use crate::model::observation::Scope;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::testing::{SAMPLING, at, claim, during, reply, request};
use crate::model::{
    Change, Flow, MessageEvent, NodeIndex, Observation, State, TimeDelta, Timestamp, Tracker,
};

/// In milliseconds, as are all times here.
const STEP: i64 = 100;
const DEADLINE: i64 = 2_000;
const FAULTS: std::ops::Range<i64> = 5_000..35_000;
/// Calls from here on must all get their true verdict.
const CALM: i64 = FAULTS.end + 15_000;
const LAST_CALL: i64 = CALM + 4_000;
const END: i64 = LAST_CALL + 12_000;
const NODES: [NodeIndex; 2] = [1 << 31, 1 << 31 | 1];
const SHARED: [&str; 3] = ["replies.a", "replies.b", "replies.c"];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 += 1;
        (mix(0, self.0) % limit as u64) as usize
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}

#[derive(Clone)]
enum Dispatch {
    Routed(Vec<Routed>),
    ShardState(ShardState),
}

struct Agent {
    member: Member,
    is_alive: bool,
    side: bool,
    /// How many steps the agent's view of the gossip lags.
    lag: usize,
    view: Debounce<Vec<Member>>,
    table: Arc<ShardTable>,
    router: Router,
    tracker: Tracker,
    /// Since when the agent has been the reader of each node.
    reading: [Option<i64>; 2],
    next_row: u64,
}

#[derive(Default)]
struct Link {
    epoch: u64,
    in_flight: VecDeque<(i64, Dispatch)>,
}

struct World {
    dice: Dice,
    agents: Vec<Agent>,
    /// At each step, who was alive and on which side of a split.
    history: Vec<Vec<(Member, bool)>>,
    links: BTreeMap<(usize, usize), Link>,
    tables: BTreeMap<Vec<Member>, Arc<ShardTable>>,
    /// The messages and their nodes, by the time at which they enter the broker.
    traffic: BTreeMap<i64, Vec<(usize, MessageEvent)>>,
    /// By message id: when each call was made, and whether it is answered.
    calls: BTreeMap<String, (i64, bool)>,
    rows: BTreeMap<(Member, u64), Flow>,
    false_verdicts: usize,
    /// A planted bug: readers do not report what they routed elsewhere.
    hides_reports: bool,
}

fn agent(member: Member, lag: usize) -> Agent {
    let rule =
        RouteRule { deadline: Some(TimeDelta::millis(DEADLINE)), ..RouteRule::new("orders") };
    let settings = Settings {
        limits: crate::model::bounds::Limits::DEFAULT,
        broker: "main".into(),
        node_count: 2,
        rules: RouteRules::new(vec![rule]),
        sample_interval: TimeDelta::millis(200),
        profile: SAMPLING,
        is_member: true,
    };
    let table = Arc::new(ShardTable::new(8_192, &[(member.clone(), true)]));
    let router = Router::new("main".into(), member.clone(), true, table.clone());
    let tracker = Tracker::new(settings, Saved::default());
    Agent {
        member,
        is_alive: true,
        side: false,
        lag,
        view: Debounce::default(),
        table,
        router,
        tracker,
        reading: [None; 2],
        next_row: 1,
    }
}

impl World {
    fn run(size: usize, seed: u64, hides_reports: bool) -> Self {
        let mut dice = Dice(seed << 32);
        let agents = (0..size).map(|number| agent(member(number), dice.below(12))).collect();
        let (history, links, tables, traffic, calls, rows) = Default::default();
        let mut world = Self {
            dice,
            agents,
            history,
            links,
            tables,
            traffic,
            calls,
            rows,
            false_verdicts: 0,
            hides_reports,
        };
        for now in (0..END).step_by(STEP as usize) {
            world.disturb(now);
            world.call(now);
            let entering = world.traffic.remove(&now).unwrap_or_default();
            world.deliver(now);
            for index in 0..size {
                if world.agents[index].is_alive {
                    world.follow_gossip(index, now);
                    world.read(index, &entering, now);
                    world.judge(index, now);
                }
            }
        }
        world
    }

    fn disturb(&mut self, now: i64) {
        if FAULTS.contains(&now) && self.dice.one_in(25) {
            // Readers are hit as often as all the others together.
            let readers: Vec<_> =
                (0..self.agents.len()).filter(|it| self.agents[*it].reading != [None; 2]).collect();
            let victim = readers
                .get(self.dice.below(4))
                .copied()
                .unwrap_or(self.dice.below(self.agents.len()));
            match self.dice.below(4) {
                0 => {
                    self.agents[victim].is_alive = false;
                    self.agents[victim].reading = [None; 2];
                }
                1 => {
                    for agent in &mut self.agents {
                        agent.side = self.dice.one_in(3);
                    }
                }
                _ => self.heal(),
            }
        }
        if now == FAULTS.end {
            self.heal();
        }
        let alive = self.agents.iter().filter(|it| it.is_alive);
        self.history.push(alive.map(|it| (it.member.clone(), it.side)).collect());
    }

    fn heal(&mut self) {
        for known in &mut self.agents {
            known.side = false;
            if !known.is_alive {
                *known = agent(
                    Member { generation: known.member.generation + 1, ..known.member.clone() },
                    known.lag,
                );
            }
        }
    }

    fn call(&mut self, now: i64) {
        for number in (0..4).filter(|_| now < LAST_CALL) {
            let id = format!("{now}.{number}");
            let is_answered = !self.dice.one_in(4);
            let replied_at = now + STEP * self.dice.below((DEADLINE / STEP) as usize) as i64;
            let address = SHARED
                .get(self.dice.below(6))
                .map_or(format!("ID:{now}-{number}"), |it| it.to_string());
            let (mut asking, mut answer) = (request(&id, now), reply(&id, replied_at));
            asking.call.reply_to_matches_wildcard = address.starts_with("ID:");
            let kind = if asking.call.reply_to_matches_wildcard {
                ReplyKind::Temporary
            } else {
                ReplyKind::Queue
            };
            answer.address = address.into();
            asking.call.reply_to = Some(ReplyTo { kind, address: answer.address.clone() });
            self.traffic.entry(now).or_default().push((self.dice.below(2), asking));
            if is_answered {
                self.traffic.entry(replied_at).or_default().push((self.dice.below(2), answer));
            }
            self.calls.insert(id, (now, is_answered));
        }
    }

    fn follow_gossip(&mut self, index: usize, now: i64) {
        let agent = &mut self.agents[index];
        let heard = &self.history[self.history.len().saturating_sub(agent.lag + 1)];
        let is_beside = |(member, side): &&(Member, bool)| {
            *side == agent.side && member.name != agent.member.name
        };
        let others = heard.iter().filter(is_beside).map(|(member, _)| member.clone());
        if !agent.view.observe(others.collect(), at(now)) {
            return;
        }
        let mut members: Vec<_> =
            agent.view.settled.iter().flatten().chain([&agent.member]).cloned().collect();
        members.sort();
        let takers: Vec<_> = members.iter().map(|member| (member.clone(), true)).collect();
        agent.table = self
            .tables
            .entry(members.clone())
            .or_insert_with(|| Arc::new(ShardTable::new(8_192, &takers)))
            .clone();

        let nodes =
            NODES.map(|key| NodeMetadata { index: 0, key, is_reachable: true, is_read: false });
        let metadata = BrokerMetadata { nodes: nodes.into(), ..BrokerMetadata::default() };
        let readers =
            elect_readers(&members.iter().map(|member| (member, &metadata)).collect::<Vec<_>>());
        for (since, key) in agent.reading.iter_mut().zip(NODES) {
            *since = (readers[&key] == agent.member).then(|| since.unwrap_or(now));
        }
    }

    /// The index of `member`, if agent `from` can reach it.
    fn reach(&self, from: usize, member: &Member) -> Option<usize> {
        let to = usize::from(member.address.port());
        let peer = &self.agents[to];
        (peer.member == *member && peer.is_alive && peer.side == self.agents[from].side)
            .then_some(to)
    }

    fn read(&mut self, index: usize, entering: &[(usize, MessageEvent)], now: i64) {
        for (node, since) in self.agents[index].reading.into_iter().enumerate() {
            let Some(since) = since else { continue };
            let seen = entering.iter().filter(|(on, _)| *on == node);
            let mut observations: Vec<_> =
                seen.map(|(_, it)| Observation::Message(Box::new(it.clone()))).collect();
            if now % 500 == 0 {
                let period = during(since, now);
                let scopes =
                    SHARED.map(|it| Scope::Address(it.into())).into_iter().chain([Scope::Wildcard]);
                observations.extend(scopes.map(|scope| claim(NODES[node], scope, period)));
            }

            let table = self.agents[index].table.clone();
            let epoch = |member: &Member| {
                self.links.get(&(index, member.address.port().into())).map_or(0, |it| it.epoch)
            };
            let epochs: Vec<u64> = table.members.iter().map(epoch).collect();
            let watch_list = WatchList { routes: ["orders".into()].into(), ..WatchList::default() };
            let context = RoutingContext {
                epochs: &epochs,
                watch_list: &watch_list,
                nodes: &NODES.into(),
                now: at(now),
            };
            self.agents[index].router.follow(&table);
            let batches = self.agents[index].router.route(observations, &context);
            for (member, batch) in table.members.iter().zip(batches).filter(|it| !it.1.is_empty()) {
                self.send(index, member, Dispatch::Routed(batch), now);
            }
        }
    }

    /// Returns whether the batch was sent. A link that breaks loses everything in flight.
    fn send(&mut self, from: usize, member: &Member, batch: Dispatch, now: i64) -> bool {
        let to = usize::from(member.address.port());
        let is_troubled = FAULTS.contains(&now);
        let is_broken = self.reach(from, member).is_none()
            || (from != to && is_troubled && self.dice.one_in(150));
        let link = self.links.entry((from, to)).or_default();
        if is_broken {
            *link = Link { epoch: link.epoch + 1, ..Link::default() };
            return false;
        }
        let delay = self.dice.below(if is_troubled && self.dice.0.is_multiple_of(40) {
            6_000
        } else {
            200
        });
        let copies = 1 + usize::from(self.dice.one_in(10));
        link.in_flight.extend(vec![(now + delay as i64, batch); copies]);
        true
    }

    fn deliver(&mut self, now: i64) {
        for ((_, to), link) in &mut self.links {
            while let Some((_, batch)) = link.in_flight.pop_front_if(|(due, _)| *due <= now) {
                let tracker = &mut self.agents[*to].tracker;
                match batch {
                    Dispatch::ShardState(shard_state) => {
                        tracker.import_shards(shard_state, at(now))
                    }
                    Dispatch::Routed(observations) => {
                        for mut observation in observations {
                            if self.hides_reports
                                && let Routed::Report(report) = &mut observation
                            {
                                report.elsewhere = Vec::new();
                                report.lost_through = Timestamp::MIN;
                            }
                            tracker.handle_routed(observation);
                        }
                    }
                }
            }
        }
    }

    fn judge(&mut self, index: usize, now: i64) {
        let Agent { member, tracker, next_row, table, .. } = &mut self.agents[index];
        for change in tracker.poll(at(now), next_row) {
            match change {
                Change::Flow(change) => {
                    let flow = change.flow;
                    let is_answered =
                        flow.request_message_id.as_deref().is_none_or(|id| self.calls[id].1);
                    let is_false =
                        if is_answered { flow.is_failure() } else { flow.state.is_answered() };
                    self.false_verdicts += usize::from(is_false);
                    self.rows.insert((member.clone(), change.row), flow);
                }
                Change::Withdrawn { row } | Change::HandedOff { row, .. } => {
                    drop(self.rows.remove(&(member.clone(), row)))
                }
                _ => {}
            }
        }

        let table = table.clone();
        let own = table.index_of(member);
        let handoffs = tracker.export_shards(|key| {
            Some(table.owner(key)).filter(|new_owner| Some(*new_owner) != own)
        });
        for (new_owner, PendingHandoff { shard_state, rows }) in
            handoffs.into_iter().collect::<BTreeMap<_, _>>()
        {
            let is_taken = self.send(
                index,
                &table.members[new_owner],
                Dispatch::ShardState(shard_state.clone()),
                now,
            );
            let tracker = &mut self.agents[index].tracker;
            tracker.drop_rows(rows);
            tracker
                .import_shards(if is_taken { ShardState::default() } else { shard_state }, at(now));
        }
    }

    /// For each call made within `made`: whether it was answered, and the states of its flows.
    fn verdicts(&self, made: std::ops::Range<i64>) -> BTreeMap<&str, (bool, Vec<State>)> {
        let calls = self.calls.iter().filter(|(_, (at, _))| made.contains(at));
        let mut calls: BTreeMap<_, _> = calls.map(|(id, it)| (&**id, (it.1, Vec::new()))).collect();
        for flow in self.rows.values() {
            let call = flow.request_message_id.as_deref().and_then(|id| calls.get_mut(id));
            if let Some((_, states)) = call {
                states.push(flow.state);
            }
        }
        calls
    }
}

#[test]
fn no_fault_gives_a_false_verdict_and_true_ones_resume() {
    let sizes = [3, 3, 3, 3, 3, 4, 4, 5, 5, 7, 10, 10, 30, 100];
    for (size, seed) in sizes.into_iter().zip(1..) {
        let world = World::run(size, seed, false);
        assert_eq!(world.false_verdicts, 0, "{size} members, seed {seed}");
        for (id, (is_answered, states)) in world.verdicts(CALM..END) {
            let truth = if is_answered { State::Completed } else { State::TimedOut };
            assert_eq!(states, [truth], "call {id} of {size} members, seed {seed}");
        }
        let troubled: BTreeSet<State> =
            world.verdicts(FAULTS).into_values().flat_map(|it| it.1).collect();
        assert!(
            troubled.is_superset(&[State::Completed, State::Unknown].into()),
            "seed {seed}: {troubled:?}"
        );
    }
}

#[test]
fn the_same_faults_give_false_verdicts_if_readers_hide_their_routing_reports() {
    assert!(World::run(3, 1, true).false_verdicts > 0);
}
