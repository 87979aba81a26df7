//! Decides this member's part in a cluster, and starts and stops its reading accordingly.

mod broker;
mod node_reader;
mod partitions;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use ractor::{Actor, ActorCell, ActorRef, SupervisionEvent};
use tokio::sync::oneshot;

use self::broker::Charge;
use crate::actors::shard_owner::Inbound;
use crate::actors::supervisor::{Address, Child, Restart, Supervisor};
use crate::actors::{Intake, Outcome, WatchedBroker};
use crate::clock;
use crate::cluster::{Cluster, Link};
use crate::export::metrics::Metrics;
use crate::model::cluster::{Advert, Member, Settling};
use crate::model::correlate::tracker::UNSTORED_TIME;
use crate::model::{Gap, GapCause, Interval, Micros, Observation};
use crate::store::Database;

const TICK: Duration = Duration::from_millis(100);
/// How long it takes to hear from the others, after a start or a stall.
const LISTENING_TIME: Micros = Micros::seconds(2);

pub enum Order {
    Tick,
    /// Answered once the view has been reviewed.
    Review(oneshot::Sender<()>),
    /// Answered once this member reads nothing and owns no shard that another could.
    Resign(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Steward {
    pub cluster: Arc<Cluster>,
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub intakes: Vec<Intake>,
    pub owner: Address<Inbound>,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    /// When this agent's last run ended.
    pub alive_at: Option<Micros>,
}

pub struct State {
    /// The other members, each with whether we have a link to it.
    view: Settling<Vec<(Member, bool)>>,
    alive: Vec<Member>,
    /// Also of those that are dead and still in the settled view.
    adverts: HashMap<Member, Arc<Advert>>,
    advertised: Advert,
    /// The link to each owner as it was at the last review, with its contact then.
    links: HashMap<Member, (Arc<Link>, u64)>,
    lost_since: Option<Micros>,
    /// No reading is taken up before this time, nor until the view has then come to rest.
    listens_until: Option<Micros>,
    charges: Vec<Charge>,
    is_leaving: bool,
    resigning: Option<oneshot::Sender<()>>,
}

/// What one review has to go by.
struct Review<'a> {
    steward: &'a Steward,
    cell: ActorCell,
    /// The settled view, with this member among them.
    seats: Vec<Seat>,
    may_take_up: bool,
    is_leaving: bool,
    has_stalled: bool,
    now: Micros,
}

struct Seat {
    member: Member,
    advert: Arc<Advert>,
    /// It is linked with us, or is us.
    is_at_hand: bool,
}

impl Review<'_> {
    async fn start(&self, children: Vec<Child>) -> Outcome<ActorRef<Restart>> {
        let supervisor =
            Supervisor { children: children.into(), metrics: self.steward.metrics.clone() };
        Ok(Actor::spawn_linked(None, supervisor, (), self.cell.clone()).await?.0)
    }
}

impl Actor for Steward {
    type Msg = Order;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Order>, (): ()) -> Outcome<State> {
        myself.cast(Order::Tick)?;
        let pause = if self.cluster.config.join.is_empty() { Micros::ZERO } else { LISTENING_TIME };
        let charges = self.brokers.iter().zip(&self.intakes).enumerate();
        let charges =
            charges.filter_map(|(index, (broker, intake))| Charge::new(index, broker, intake));
        Ok(State {
            view: Settling::default(),
            alive: Vec::new(),
            adverts: HashMap::default(),
            advertised: Advert::default(),
            links: HashMap::default(),
            lost_since: None,
            listens_until: Some(clock::now() + pause),
            charges: charges.collect(),
            is_leaving: false,
            resigning: None,
        })
    }

    async fn handle(&self, myself: ActorRef<Order>, order: Order, state: &mut State) -> Outcome {
        let mut reviewed = None;
        match order {
            Order::Tick => drop(myself.send_after(TICK, || Order::Tick)),
            Order::Review(done) => reviewed = Some(done),
            Order::Resign(done) => (state.is_leaving, state.resigning) = (true, Some(done)),
        }
        self.review(myself.get_cell(), state).await?;
        let has_resigned = state.advertised.is_leaving;
        for done in reviewed.into_iter().chain(state.resigning.take_if(|_| has_resigned)) {
            let _ = done.send(());
        }
        Ok(())
    }

    /// Its children are supervisors, which end only when they are told to.
    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<Order>,
        _: SupervisionEvent,
        _: &mut State,
    ) -> Outcome {
        Ok(())
    }
}

impl Steward {
    async fn review(&self, cell: ActorCell, state: &mut State) -> Outcome {
        let (cluster, now) = (&self.cluster, clock::now());
        let has_stalled = state.charges.iter().any(|charge| charge.sharing.has_stalled(now));
        if has_stalled {
            tracing::warn!(
                "cluster: this agent stood still, and gives up the reading that others may have taken over"
            );
            state.view.restart();
            state.listens_until = Some(now + LISTENING_TIME);
        }
        self.settle(state, now);
        let advert = Advert {
            forwards: cluster.config.forwarding,
            is_leaving: state.is_leaving && state.charges.iter().all(Charge::is_idle),
            brokers: state.charges.iter().map(|charge| charge.listing(now)).collect(),
        };
        if advert != state.advertised {
            cluster.advertise(&advert).await;
            state.advertised = advert.clone();
        }
        let others = state.view.settled.iter().flatten().filter_map(|(member, is_linked)| {
            Some(Seat {
                member: member.clone(),
                advert: state.adverts.get(member)?.clone(),
                is_at_hand: *is_linked,
            })
        });
        let own = Seat { member: cluster.own.clone(), advert: Arc::new(advert), is_at_hand: true };
        let mut seats: Vec<Seat> = others.chain([own]).collect();
        seats.sort_by(|left, right| left.member.cmp(&right.member));
        let may_take_up = state.listens_until.is_none();
        let review = Review {
            steward: self,
            cell,
            seats,
            may_take_up,
            is_leaving: state.is_leaving,
            has_stalled,
            now,
        };
        let loss = self.find_loss(state, now);
        for charge in &mut state.charges {
            charge.review(&review).await?;
            charge.intake.note(loss.clone()).await;
        }
        Ok(())
    }

    fn settle(&self, state: &mut State, now: Micros) {
        let (cluster, peers) = (&self.cluster, self.cluster.peers());
        let alive: Vec<Member> = peers.iter().map(|(peer, _)| peer.clone()).collect();
        self.call_roll(&state.alive, &alive);
        let mut view: Vec<_> =
            alive.iter().map(|peer| (peer.clone(), cluster.link(peer).is_some())).collect();
        view.sort();
        // One that has said goodbye needs no waiting for.
        if let Some(settled) = &mut state.view.settled {
            settled.retain(|(member, _)| !cluster.has_left(member));
        }
        let is_listening = state.listens_until.is_some_and(|until| now < until);
        if !(is_listening && view.is_empty()) {
            state.view.observe(view, now);
        }
        state.listens_until.take_if(|_| !is_listening && state.view.is_at_rest());
        let settled = state.view.settled.iter().flatten();
        state.adverts.retain(|member, _| settled.clone().any(|(seated, _)| seated == member));
        state.adverts.extend(peers);
        state.alive = alive;
    }

    fn call_roll(&self, before: &[Member], now: &[Member]) {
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

    /// The gap that is open, if a member that owns shards has not had all that was meant for it.
    fn find_loss(&self, state: &mut State, now: Micros) -> Option<Observation> {
        let owners = state.view.settled.iter().flatten().filter(|(_, is_linked)| *is_linked);
        let (mut known, mut since) = (std::mem::take(&mut state.links), None::<Micros>);
        for (member, _) in owners {
            let (current, last) = (self.cluster.link(member), known.remove(member));
            if let Some((link, contact)) = &last
                && current.as_ref().is_none_or(|current| current.contact() != *contact)
            {
                since = since.into_iter().chain([link.heard_at() - UNSTORED_TIME]).min();
            }
            let current = current.map(|link| (link.clone(), link.contact()));
            state.links.extend(current.or(last).map(|link| (member.clone(), link)));
        }
        state.lost_since = since.map(|since| state.lost_since.unwrap_or(since));
        Some(Observation::Gap(Gap::everywhere(
            GapCause::MemberLost,
            Interval::new(state.lost_since?, now),
        )))
    }
}
