//! Decides which nodes and partitions this member reads and which shards it owns, and starts and
//! stops its sources to match.
//!
//! No member decides for the others. On every tick each member runs a *review*, which computes the
//! assignment from the metadata that members gossip. These rules limit the harm while their views
//! differ:
//!
//! - A review uses the debounced view of the membership, not the latest one.
//! - After a start or a stall, a member waits to hear from the others before it starts to read.
//! - A member that has stalled gives up the nodes that another member could have taken over.
//! - A leaving member advertises that it is leaving only once it has stopped reading.
//! - Observations that may not have reached a shard's owner are reported as a gap.

mod broker;
mod node_reader;
mod partitions;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use ractor::{Actor, ActorCell, ActorRef, SupervisionEvent};
use tokio::sync::oneshot;

use self::broker::BrokerCoordinator;
use crate::actors::messages::{CoordinatorMessage, OwnerMessage};
use crate::actors::supervisor::{Address, Child, Restart, Supervisor};
use crate::actors::{ObservationSender, Outcome, WatchedBroker};
use crate::clock;
use crate::cluster::{Cluster, Link};
use crate::export::metrics::Metrics;
use crate::model::cluster::{Debounce, Member, MemberMetadata};
use crate::model::correlate::tracker::UNSTORED_TIME;
use crate::model::{Gap, GapCause, Interval, Observation, TimeDelta, Timestamp};
use crate::store::Database;

const TICK: Duration = Duration::from_millis(100);
/// How long to wait for the other members' gossip after a start or a stall.
const LISTENING_TIME: TimeDelta = TimeDelta::seconds(2);

#[derive(Clone)]
pub struct ClusterCoordinator {
    pub cluster: Arc<Cluster>,
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub senders: Vec<ObservationSender>,
    pub owner: Address<OwnerMessage>,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    /// When this agent's last run ended.
    pub alive_at: Option<Timestamp>,
}

pub struct State {
    /// The other members, each with whether this member has a link to it.
    view: Debounce<Vec<(Member, bool)>>,
    alive: Vec<Member>,
    /// Each member's last metadata. A dead member's is kept while it is still in the settled view.
    metadata: HashMap<Member, Arc<MemberMetadata>>,
    advertised: MemberMetadata,
    /// The link to each owner at the last review, with the value of [`Link::epoch`] at that time.
    links: HashMap<Member, (Arc<Link>, u64)>,
    lost_since: Option<Timestamp>,
    /// No reading starts before this time, nor afterwards until the view has stopped changing.
    listens_until: Option<Timestamp>,
    broker_coordinators: Vec<BrokerCoordinator>,
    is_leaving: bool,
    leaving_waiter: Option<oneshot::Sender<()>>,
}

/// The inputs of one review.
struct Review<'a> {
    coordinator: &'a ClusterCoordinator,
    cell: ActorCell,
    /// The settled view, including this member.
    peer_views: Vec<PeerView>,
    may_start_reading: bool,
    is_leaving: bool,
    has_stalled: bool,
    now: Timestamp,
}

struct PeerView {
    member: Member,
    metadata: Arc<MemberMetadata>,
    /// The member has a link to this member, or is this member.
    is_connected: bool,
}

impl Review<'_> {
    async fn start(&self, children: Vec<Child>) -> Outcome<ActorRef<Restart>> {
        let supervisor =
            Supervisor { children: children.into(), metrics: self.coordinator.metrics.clone() };
        Ok(Actor::spawn_linked(None, supervisor, (), self.cell.clone()).await?.0)
    }
}

impl Actor for ClusterCoordinator {
    type Msg = CoordinatorMessage;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<CoordinatorMessage>, (): ()) -> Outcome<State> {
        myself.cast(CoordinatorMessage::Tick)?;
        let pause =
            if self.cluster.config.join.is_empty() { TimeDelta::ZERO } else { LISTENING_TIME };
        let broker_coordinators = self.brokers.iter().zip(&self.senders).enumerate();
        let broker_coordinators = broker_coordinators
            .filter_map(|(index, (broker, sender))| BrokerCoordinator::new(index, broker, sender));
        Ok(State {
            view: Debounce::default(),
            alive: Vec::new(),
            metadata: HashMap::default(),
            advertised: MemberMetadata::default(),
            links: HashMap::default(),
            lost_since: None,
            listens_until: Some(clock::now() + pause),
            broker_coordinators: broker_coordinators.collect(),
            is_leaving: false,
            leaving_waiter: None,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<CoordinatorMessage>,
        request: CoordinatorMessage,
        state: &mut State,
    ) -> Outcome {
        let mut reviewed = None;
        match request {
            CoordinatorMessage::Tick => drop(myself.send_after(TICK, || CoordinatorMessage::Tick)),
            CoordinatorMessage::Review(done) => reviewed = Some(done),
            CoordinatorMessage::Leave(done) => {
                state.is_leaving = true;
                state.leaving_waiter = Some(done);
            }
        }
        self.review(myself.get_cell(), state).await?;
        let has_left = state.advertised.is_leaving;
        for done in reviewed.into_iter().chain(state.leaving_waiter.take_if(|_| has_left)) {
            let _ = done.send(());
        }
        Ok(())
    }

    /// Ignores the event: the coordinator's children are supervisors, which end only when told to.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<CoordinatorMessage>,
        _: SupervisionEvent,
        _: &mut State,
    ) -> Outcome {
        Ok(())
    }
}

impl ClusterCoordinator {
    async fn review(&self, cell: ActorCell, state: &mut State) -> Outcome {
        let cluster = &self.cluster;
        let now = clock::now();
        let has_stalled = state
            .broker_coordinators
            .iter()
            .any(|broker_coordinator| broker_coordinator.cluster_state.has_stalled(now));
        if has_stalled {
            tracing::warn!(
                "cluster: this agent was stalled, and gives up the reading that others may have taken over"
            );
            state.view.restart();
            state.listens_until = Some(now + LISTENING_TIME);
        }
        self.settle(state, now);

        let metadata = MemberMetadata {
            forwards: cluster.config.forwarding,
            is_leaving: state.is_leaving
                && state.broker_coordinators.iter().all(BrokerCoordinator::is_idle),
            brokers: state
                .broker_coordinators
                .iter()
                .map(|broker_coordinator| broker_coordinator.broker_metadata(now))
                .collect(),
        };
        if metadata != state.advertised {
            cluster.advertise(&metadata).await;
            state.advertised = metadata.clone();
        }

        let others = state.view.settled.iter().flatten().filter_map(|(member, is_linked)| {
            Some(PeerView {
                member: member.clone(),
                metadata: state.metadata.get(member)?.clone(),
                is_connected: *is_linked,
            })
        });
        let own = PeerView {
            member: cluster.own.clone(),
            metadata: Arc::new(metadata),
            is_connected: true,
        };
        let mut peer_views: Vec<PeerView> = others.chain([own]).collect();
        peer_views.sort_by(|left, right| left.member.cmp(&right.member));
        let may_start_reading = state.listens_until.is_none();
        let review = Review {
            coordinator: self,
            cell,
            peer_views,
            may_start_reading,
            is_leaving: state.is_leaving,
            has_stalled,
            now,
        };

        let loss = self.find_loss(state, now);
        for broker_coordinator in &mut state.broker_coordinators {
            broker_coordinator.review(&review).await?;
            broker_coordinator.sender.note(loss.clone()).await;
        }
        Ok(())
    }

    /// Feeds the current members and links into the debounced view.
    fn settle(&self, state: &mut State, now: Timestamp) {
        let cluster = &self.cluster;
        let peers = self.cluster.peers();
        let alive: Vec<Member> = peers.iter().map(|(peer, _)| peer.clone()).collect();
        self.log_membership_changes(&state.alive, &alive);
        let mut view: Vec<_> =
            alive.iter().map(|peer| (peer.clone(), cluster.link(peer).is_some())).collect();
        view.sort();

        // A member that has announced that it is leaving is removed without debouncing.
        if let Some(settled) = &mut state.view.settled {
            settled.retain(|(member, _)| !cluster.has_left(member));
        }

        let is_listening = state.listens_until.is_some_and(|until| now < until);
        if !(is_listening && view.is_empty()) {
            state.view.observe(view, now);
        }
        state.listens_until.take_if(|_| !is_listening && state.view.is_settled());

        let settled = state.view.settled.iter().flatten();
        state.metadata.retain(|member, _| {
            settled.clone().any(|(settled_member, _)| settled_member == member)
        });
        state.metadata.extend(peers);
        state.alive = alive;
    }

    fn log_membership_changes(&self, before: &[Member], now: &[Member]) {
        for member in now.iter().filter(|member| !before.contains(member)) {
            self.metrics.count_member_event("joined");
            tracing::info!("cluster: member {} at {} has joined", member.name, member.address);
        }
        for member in before.iter().filter(|member| !now.contains(member)) {
            if self.cluster.has_left(member) {
                self.metrics.count_member_event("left");
                tracing::info!("cluster: member {} has left", member.name);
            } else {
                self.cluster.note_absence(member, false);
                self.metrics.count_member_event("failed");
                tracing::warn!("cluster: member {} is dead or out of reach", member.name);
            }
        }
    }

    /// Returns the open gap, if an owner may have missed observations that were routed to it,
    /// because its link was lost or a dispatch was dropped.
    fn find_loss(&self, state: &mut State, now: Timestamp) -> Option<Observation> {
        let owners = state.view.settled.iter().flatten().filter(|(_, is_linked)| *is_linked);
        let mut known = std::mem::take(&mut state.links);
        let mut since = None::<Timestamp>;
        for (member, _) in owners {
            let current = self.cluster.link(member);
            let last = known.remove(member);
            if let Some((link, epoch)) = &last
                && current.as_ref().is_none_or(|current| current.epoch() != *epoch)
            {
                since = since.into_iter().chain([link.heard_at() - UNSTORED_TIME]).min();
            }
            let current = current.map(|link| (link.clone(), link.epoch()));
            if let Some(link) = current.or(last) {
                state.links.insert(member.clone(), link);
            }
        }

        state.lost_since = since.map(|since| state.lost_since.unwrap_or(since));
        Some(Observation::Gap(Gap::everywhere(
            GapCause::MemberLost,
            Interval::new(state.lost_since?, now),
        )))
    }
}
