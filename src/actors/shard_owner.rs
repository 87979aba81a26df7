//! Sends each observation to the member that owns its shard. An agent that is alone owns them all.
//!
//! Every batch passes through this actor on its way to the `Correlator`. In a cluster:
//!
//! - Only batches from this agent's own sources are routed. What another member sends stays here,
//!   so nothing is forwarded twice.
//! - A batch is dropped, and counted, unless this member is the reader of its origin. The wire has
//!   no reader but the member on its host.
//! - Nodes are renumbered from their position in `urls` to the key that all members share.
//! - After a dropped batch, a crash of this actor or a change of a log's readers, the [`Router`] is
//!   told that earlier observations may not have reached their owners.
//! - The offsets of all of a log's readers are merged into one checkpoint.
//!
//! This actor also receives the other members' watch lists, taps and offsets.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ractor::{Actor, ActorRef};

use super::cluster::state::{ClusterState, RoleState};
use super::supervisor::Address;
use super::{Outcome, WatchedBroker};
use crate::actors::batch::{Batch, BatchGuard, LossTracker, Origin};
use crate::actors::messages::{CorrelatorMessage, OwnerMessage};
use crate::clock;
use crate::cluster::{Delivery, Dispatch, PeerMessage};
use crate::export::metrics::Metrics;
use crate::model::capture::offsets::{Checkpoint, TopicOffsets};
use crate::model::capture::tap::TapChange;
use crate::model::cluster::{Member, MergedOffsets, Routed, Router, RoutingContext};
use crate::model::{Observation, Timestamp};
use crate::store::{Database, Reader};

#[derive(Clone)]
pub struct ShardOwner {
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub correlator: Address<CorrelatorMessage>,
    pub database: Database,
    pub losses: Arc<LossTracker>,
    pub metrics: Arc<Metrics>,
    pub has_run_before: Arc<AtomicBool>,
}

/// The routing state of one broker in a cluster.
pub struct Routing {
    router: Router,
    merged_offsets: MergedOffsets,
}

impl Actor for ShardOwner {
    type Msg = OwnerMessage;
    type State = Vec<Routing>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<OwnerMessage>, (): ()) -> Outcome<Vec<Routing>> {
        let mut routings = Vec::new();
        let now = clock::now();
        let has_crashed = self.has_run_before.swap(true, Ordering::Relaxed);
        for broker in self.brokers.iter() {
            let Some(cluster_state) = &broker.cluster_state else { continue };
            let name = broker.config.name.clone();
            let cluster = &cluster_state.cluster;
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
            if broker.profile.is_resumable() {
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
        message: OwnerMessage,
        routings: &mut Vec<Routing>,
    ) -> Outcome {
        match message {
            OwnerMessage::Seen(Batch { broker, origin, observations, guard }) => {
                let inputs = match &self.brokers[broker].cluster_state {
                    Some(cluster_state) => self.route(
                        &self.brokers[broker],
                        cluster_state,
                        &mut routings[broker],
                        origin,
                        observations,
                    ),
                    None => observations.into_iter().map(Routed::Observation).collect(),
                };
                self.correlate(broker, inputs, guard).await;
            }
            OwnerMessage::Delivered(delivery) => self.receive(*delivery, routings).await,
            OwnerMessage::Resuming { broker } => {
                let routing = &mut routings[broker];
                routing.mark_misrouted(&routing.merged_offsets.positions());
            }
            OwnerMessage::PrunePeerReports { broker } => {
                if let Some(cluster_state) = &self.brokers[broker].cluster_state {
                    prune_peer_reports(cluster_state);
                }
            }
            OwnerMessage::Flush(done) => {
                let _ = done.send(());
            }
        }
        Ok(())
    }
}

impl ShardOwner {
    async fn correlate(&self, broker: usize, inputs: Vec<Routed>, guard: BatchGuard) {
        if inputs.is_empty() {
            guard.settle();
        } else {
            self.correlator.send(CorrelatorMessage::Observe { broker, inputs, guard }).await;
        }
    }

    /// Forwards what belongs to other members, and returns the rest.
    fn route(
        &self,
        broker: &WatchedBroker,
        cluster_state: &ClusterState,
        routing: &mut Routing,
        origin: Origin,
        mut observations: Vec<Observation>,
    ) -> Vec<Routed> {
        let cluster = &cluster_state.cluster;
        let assignment = cluster_state.assignment();
        let now = clock::now();
        let role = match origin {
            Origin::Node(index) => assignment.roles.node_roles.get(index as usize),
            Origin::Log => Some(&assignment.roles.log),
            Origin::Wire(_) | Origin::Agent => None,
        };
        // Another member reads these messages, or soon will. Its copy of a message could arrive
        // long after this one, and make a second flow.
        if role.is_some_and(|role| {
            role.state == RoleState::Off || (role.is_contested && cluster_state.has_stalled(now))
        }) {
            let messages = observations.iter().filter(|it| it.is_message()).count();
            self.metrics.count_dropped("cluster", "not_the_reader", messages as u64);
            routing.router.mark_misrouted_through(now, now);
            return Vec::new();
        }
        if let (Origin::Node(_), Some(role)) = (origin, role) {
            for observation in &mut observations {
                observation.renumber(role.key);
            }
        }

        if let Origin::Wire(index) = origin {
            match *cluster_state.identities[index as usize].borrow() {
                Some(node) => observations.iter_mut().for_each(|it| it.renumber(node.key)),
                None => observations.retain(|it| !matches!(it, Observation::Captured(_))),
            }
        }

        let members = &assignment.table.members;
        let links: Vec<_> = members.iter().map(|member| cluster.link(member)).collect();
        let epochs: Vec<u64> =
            links.iter().map(|link| link.as_ref().map_or(0, |it| it.epoch())).collect();
        let watch_list = broker.watch_list.borrow().clone();
        let nodes = assignment.nodes();
        let context =
            RoutingContext { epochs: &epochs, watch_list: &watch_list, nodes: &nodes, now };
        routing.router.follow(&assignment.table);
        let parts = routing.router.route(observations, &context);

        let mut own = Vec::new();
        for ((member, link), part) in members.iter().zip(links).zip(parts) {
            let messages = part.iter().filter(|it| it.is_message()).count() as u64;
            match link {
                _ if part.is_empty() => {}
                _ if *member == cluster.own => own = part,
                Some(link) => {
                    let message = PeerMessage::Routed(part);
                    link.forward(
                        &Dispatch { broker: broker.config.name.clone(), message },
                        messages,
                    );
                }
                None => self.metrics.count_forwarded(
                    &cluster.own.name,
                    &member.name,
                    "dropped",
                    messages,
                ),
            }
        }
        routing.track_positions(broker, cluster_state, &mut own);
        own
    }

    async fn receive(&self, delivery: Delivery, routings: &mut [Routing]) {
        let Delivery { from, dispatch: Dispatch { broker: name, message }, receipt } = delivery;
        let Some(index) = self.brokers.iter().position(|broker| broker.config.name == name) else {
            return;
        };
        if let Some(inputs) =
            routings[index].handle_peer_message(&self.brokers[index], from, message).await
        {
            self.correlate(index, inputs, BatchGuard::for_delivery(&self.losses, receipt)).await;
        }
    }
}

fn prune_peer_reports(cluster_state: &ClusterState) {
    let readers = cluster_state.assignment().nodes();
    cluster_state.peer_reports.send_modify(|reports| {
        reports.watch_lists.retain(|member, _| cluster_state.is_current(member));
        reports.groups.retain(|member, _| cluster_state.is_current(member));
        reports.snapshot_times.retain(|key, _| readers.contains(key));
    });
}

impl Routing {
    /// Returns the inputs for the tracker, if the message has any.
    async fn handle_peer_message(
        &mut self,
        broker: &WatchedBroker,
        from: Member,
        message: PeerMessage,
    ) -> Option<Vec<Routed>> {
        let cluster_state = broker.cluster_state.as_ref()?;
        match message {
            PeerMessage::Routed(mut inputs) => {
                // A member does not report the consumers of routes that it does not trace.
                if cluster_state.assignment().roles.route_mismatch.contains(&from) {
                    inputs.retain(|it| {
                        !matches!(it, Routed::Observation(Observation::ConsumerPresence { .. }))
                    });
                }
                for input in &mut inputs {
                    if let Routed::Observation(Observation::Checkpoint(checkpoint)) = input {
                        // Only the reader counts the records that were lost.
                        for loss in &mut checkpoint.losses {
                            loss.offsets = 0;
                        }
                    }
                }
                self.track_positions(broker, cluster_state, &mut inputs);
                Some(inputs)
            }
            PeerMessage::WatchList(watch_list) => {
                let routes = watch_list
                    .routes
                    .iter()
                    .map(|it| (it.clone(), watch_list.confirmed.contains(it)));
                let routes = Routed::Routes(routes.collect());
                cluster_state.peer_reports.send_modify(|reports| {
                    reports.watch_lists.insert(from, watch_list);
                });
                Some(vec![routes])
            }
            PeerMessage::Taps { specs, changed_at } => {
                broker.tap_scheduler.apply(TapChange::Adopt { specs, changed_at }).await;
                None
            }
            PeerMessage::Offsets { positions, group } => {
                self.learn(broker, &positions);
                cluster_state.peer_reports.send_modify(|reports| {
                    reports.groups.insert(from, group);
                });
                None
            }
        }
    }

    /// Marks the time up to `positions` as possibly misrouted: records that earlier readers took
    /// from the log may have gone to any member, or to none.
    fn mark_misrouted(&mut self, positions: &[TopicOffsets]) {
        let reached = positions.iter().map(|it| it.reached.max(it.through)).max();
        if let Some(time) = reached {
            self.router.mark_misrouted_through(time, clock::now());
        }
    }

    /// Merges offsets from the database or from another member, and publishes the merged
    /// checkpoint.
    fn learn(&mut self, broker: &WatchedBroker, positions: &[TopicOffsets]) {
        self.merged_offsets.learn(positions, clock::now());
        self.mark_misrouted(positions);
        let clock = broker.checkpoint.borrow().as_ref().map_or(Timestamp::MIN, |last| last.clock);
        let merged = Checkpoint {
            clock,
            positions: self.merged_offsets.positions(),
            ..Checkpoint::default()
        };
        broker.checkpoint.send_replace(Some(Arc::new(merged)));
    }

    /// Notes how far each reader has got, and gives the tracker one checkpoint for all of them.
    fn track_positions(
        &mut self,
        broker: &WatchedBroker,
        cluster_state: &ClusterState,
        inputs: &mut [Routed],
    ) {
        let note_snapshot = |node, at| {
            cluster_state.peer_reports.send_modify(|reports| {
                reports.snapshot_times.insert(node, at);
            });
        };
        for input in inputs {
            match input {
                Routed::Observation(Observation::Checkpoint(checkpoint)) => {
                    self.merged_offsets.add(checkpoint, clock::now());
                    broker.checkpoint.send_replace(Some(Arc::new((**checkpoint).clone())));
                }
                Routed::Observation(Observation::Counters(snapshot)) => {
                    note_snapshot(snapshot.node, snapshot.asked_at)
                }
                Routed::Counters { node, at, .. } => note_snapshot(*node, *at),
                _ => {}
            }
        }
    }
}
