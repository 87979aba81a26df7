//! Sends each observation to the agent that owns its shard. An agent that is alone owns them all.
//!
//! Only what comes from this agent's own sources is routed. What another member sends stays here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ractor::{Actor, ActorRef};
use tokio::sync::oneshot;

use super::cluster::state::{ClusterState, RoleState};
use super::correlator::CorrelatorMessage;
use super::observation_sender::{Batch, BatchGuard, LossTracker, Origin};
use super::supervisor::Address;
use super::{Outcome, WatchedBroker};
use crate::cluster::{Delivery, Dispatch, PeerMessage};
use crate::export::metrics::Metrics;
use crate::model::capture::offsets::{Checkpoint, TopicOffsets};
use crate::model::cluster::{Member, MergedOffsets, Router, RoutingContext};
use crate::model::{Observation, Timestamp};
use crate::store::{Database, Reader};
use crate::{clock, lock};

pub enum OwnerMessage {
    Seen(Batch),
    Delivered(Box<Delivery>),
    /// This agent is to read a log on from where it has been read to by now.
    Resuming {
        broker: usize,
    },
    /// Answered once all that came before it has been passed on.
    Flush(oneshot::Sender<()>),
}

impl Address<OwnerMessage> {
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.send(OwnerMessage::Flush(done)).await;
        let _ = flushed.await;
    }
}

#[derive(Clone)]
pub struct ShardOwner {
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub correlator: Address<CorrelatorMessage>,
    pub database: Database,
    pub losses: Arc<LossTracker>,
    pub metrics: Arc<Metrics>,
    pub has_run_before: Arc<AtomicBool>,
}

/// For one broker, in a cluster.
pub struct Routing {
    router: Router,
    merged_offsets: MergedOffsets,
}

impl Actor for ShardOwner {
    type Msg = OwnerMessage;
    type State = Vec<Routing>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<OwnerMessage>, (): ()) -> Outcome<Vec<Routing>> {
        let (mut routings, now) = (Vec::new(), clock::now());
        let has_crashed = self.has_run_before.swap(true, Ordering::Relaxed);
        for broker in self.brokers.iter() {
            let Some(cluster_state) = &broker.cluster_state else { continue };
            let (name, cluster) = (broker.config.name.clone(), &cluster_state.cluster);
            let router = Router::new(
                name.clone(),
                cluster.own.clone(),
                cluster.config.forwarding,
                cluster_state.assignment().table.clone(),
            );
            let mut routing = Routing { router, merged_offsets: MergedOffsets::default() };
            if has_crashed {
                routing.router.mark_misrouted_through(now, now);
            }
            if broker.config.reads_log() {
                let database = self.database.clone();
                let stored =
                    tokio::task::spawn_blocking(move || Reader::open(&database)?.positions(&name));
                routing.learn(broker, &stored.await??);
            }
            routings.push(routing);
        }
        Ok(routings)
    }

    async fn handle(
        &self,
        _: ActorRef<OwnerMessage>,
        inbound: OwnerMessage,
        routings: &mut Vec<Routing>,
    ) -> Outcome {
        let batch = match inbound {
            OwnerMessage::Seen(batch) => match &self.brokers[batch.broker].cluster_state {
                Some(cluster_state) => {
                    Some(self.route(cluster_state, &mut routings[batch.broker], batch))
                }
                None => Some(batch),
            },
            OwnerMessage::Delivered(delivery) => self.receive(*delivery, routings),
            OwnerMessage::Resuming { broker } => {
                let routing = &mut routings[broker];
                routing.mark_misrouted(&routing.merged_offsets.positions());
                None
            }
            OwnerMessage::Flush(done) => {
                let _ = done.send(());
                None
            }
        };
        match batch {
            Some(batch) if batch.observations.is_empty() => batch.guard.settle(),
            Some(batch) => self.correlator.send(CorrelatorMessage::Observe(batch)).await,
            None => {}
        }
        Ok(())
    }
}

impl ShardOwner {
    /// Forwards what is for others, and returns the rest.
    fn route(
        &self,
        cluster_state: &ClusterState,
        routing: &mut Routing,
        mut batch: Batch,
    ) -> Batch {
        let (broker, assignment, now) =
            (&self.brokers[batch.broker], cluster_state.assignment(), clock::now());
        let (cluster, mut observations) =
            (&cluster_state.cluster, std::mem::take(&mut batch.observations));
        let role = match batch.origin {
            Origin::Node(index) => assignment.roles.node_roles.get(index as usize),
            Origin::Log => Some(&assignment.roles.log),
            Origin::Agent => None,
        };
        // Another reader has these, or will have, and the two copies could be far apart in time.
        if role.is_some_and(|role| {
            role.state == RoleState::Off || (role.is_contested && cluster_state.has_stalled(now))
        }) {
            let messages = count_messages(&observations);
            self.metrics.count_dropped("cluster", "not_the_reader", messages);
            routing.router.mark_misrouted_through(now, now);
            return batch;
        }
        if let (Origin::Node(_), Some(role)) = (batch.origin, role) {
            observations.iter_mut().for_each(|observation| observation.renumber(role.key));
        }
        let links: Vec<_> =
            assignment.table.members.iter().map(|member| cluster.link(member)).collect();
        let contacts: Vec<u64> =
            links.iter().map(|link| link.as_ref().map_or(0, |it| it.contact())).collect();
        let (watch_list, nodes) = (broker.watch_list.borrow().clone(), assignment.nodes());
        routing.router.follow(&assignment.table);
        let parts = routing.router.route(
            observations,
            &RoutingContext { contacts: &contacts, watch_list: &watch_list, nodes: &nodes, now },
        );
        for ((member, link), part) in assignment.table.members.iter().zip(links).zip(parts) {
            let messages = count_messages(&part);
            match link {
                _ if part.is_empty() => {}
                _ if *member == cluster.own => batch.observations = part,
                Some(link) => link.forward(
                    &Dispatch {
                        broker: broker.config.name.clone(),
                        message: PeerMessage::Observations(part),
                    },
                    messages,
                ),
                None => self.metrics.count_forwarded(
                    &cluster.own.name,
                    &member.name,
                    "dropped",
                    messages,
                ),
            }
        }
        routing.track_positions(broker, cluster_state, &mut batch.observations);
        batch
    }

    fn receive(&self, delivery: Delivery, routings: &mut [Routing]) -> Option<Batch> {
        let Delivery { from, dispatch: Dispatch { broker: name, message }, receipt } = delivery;
        let index = self.brokers.iter().position(|broker| broker.config.name == name)?;
        let observations =
            routings[index].handle_peer_message(&self.brokers[index], from, message)?;
        let guard = BatchGuard::for_delivery(&self.losses, receipt);
        Some(Batch { broker: index, origin: Origin::Agent, observations, guard })
    }
}

fn count_messages(observations: &[Observation]) -> u64 {
    observations.iter().filter(|observation| observation.is_message()).count() as u64
}

impl Routing {
    /// Returns what the tracker is to be told.
    fn handle_peer_message(
        &mut self,
        broker: &WatchedBroker,
        from: Member,
        message: PeerMessage,
    ) -> Option<Vec<Observation>> {
        let cluster_state = broker.cluster_state.as_ref()?;
        match message {
            PeerMessage::Observations(mut observations) => {
                // It does not report the consumers of routes that it does not trace.
                if cluster_state.assignment().roles.route_mismatch.contains(&from) {
                    observations.retain(|it| !matches!(it, Observation::ConsumerPresence { .. }));
                }
                for observation in &mut observations {
                    if let Observation::Checkpoint(checkpoint) = observation {
                        // Their reader counts them.
                        checkpoint.losses.iter_mut().for_each(|loss| loss.offsets = 0);
                    }
                }
                self.track_positions(broker, cluster_state, &mut observations);
                return Some(observations);
            }
            PeerMessage::WatchList(watch_list) => {
                let routes = watch_list
                    .routes
                    .iter()
                    .map(|it| (it.clone(), watch_list.confirmed.contains(it)));
                let routes = Observation::Routes(routes.collect());
                let mut peer_state = lock(&cluster_state.peer_state);
                peer_state.watch_lists.insert(from, watch_list);
                peer_state.has_new_watch_list = true;
                return Some(vec![routes]);
            }
            PeerMessage::Taps { specs, changed_at } => broker.adopt_taps(specs, changed_at),
            PeerMessage::Offsets { positions, group } => {
                self.learn(broker, &positions);
                lock(&cluster_state.peer_state).groups.insert(from, group);
            }
        }
        None
    }

    /// What earlier readers took from a log may have gone to any member, or to none.
    fn mark_misrouted(&mut self, positions: &[TopicOffsets]) {
        let reached = positions.iter().map(|it| it.reached.max(it.through)).max();
        reached.into_iter().for_each(|time| self.router.mark_misrouted_through(time, clock::now()));
    }

    fn learn(&mut self, broker: &WatchedBroker, positions: &[TopicOffsets]) {
        self.merged_offsets.learn(positions, clock::now());
        self.mark_misrouted(positions);
        let clock = broker.checkpoint.borrow().as_ref().map_or(Timestamp::MIN, |last| last.clock);
        let whole = Checkpoint {
            clock,
            positions: self.merged_offsets.positions(),
            ..Checkpoint::default()
        };
        broker.checkpoint.send_replace(Some(Arc::new(whole)));
    }

    /// Notes how far each reader has got, and gives the tracker one checkpoint for all of them.
    fn track_positions(
        &mut self,
        broker: &WatchedBroker,
        cluster_state: &ClusterState,
        observations: &mut [Observation],
    ) {
        for observation in observations {
            match observation {
                Observation::Checkpoint(checkpoint) => {
                    self.merged_offsets.add(checkpoint, clock::now());
                    broker.checkpoint.send_replace(Some(Arc::new((**checkpoint).clone())));
                }
                Observation::Counters(snapshot) => {
                    lock(&cluster_state.peer_state)
                        .snapshot_times
                        .insert(snapshot.node, snapshot.asked_at);
                }
                Observation::Readings { node, at, .. } => {
                    lock(&cluster_state.peer_state).snapshot_times.insert(*node, *at);
                }
                _ => {}
            }
        }
    }
}
