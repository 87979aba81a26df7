//! Sends each observation to the agent that owns its shard. An agent that is alone owns them all.
//!
//! Only what comes from this agent's own sources is routed. What another member sends stays here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ractor::{Actor, ActorRef};
use tokio::sync::oneshot;

use super::cluster::state::{Duty, Sharing};
use super::correlator::Work;
use super::observation_sender::{Batch, Losses, Origin, Ticket};
use super::supervisor::Address;
use super::{Outcome, WatchedBroker};
use crate::cluster::{Delivery, Dispatch, News};
use crate::export::metrics::Metrics;
use crate::model::capture::offsets::{Bookmark, Checkpoint};
use crate::model::cluster::{Member, Positions, Router, Surroundings};
use crate::model::{Micros, Observation};
use crate::store::{Database, Reader};
use crate::{clock, lock};

pub enum Inbound {
    Seen(Batch),
    Delivered(Box<Delivery>),
    /// This agent is to read a log on from where it has been read to by now.
    Resuming {
        broker: usize,
    },
    /// Answered once all that came before it has been passed on.
    Flush(oneshot::Sender<()>),
}

impl Address<Inbound> {
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        self.send(Inbound::Flush(done)).await;
        let _ = flushed.await;
    }
}

#[derive(Clone)]
pub struct ShardOwner {
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub correlator: Address<Work>,
    pub database: Database,
    pub losses: Arc<Losses>,
    pub metrics: Arc<Metrics>,
    pub has_run_before: Arc<AtomicBool>,
}

/// For one broker, in a cluster.
pub struct Routing {
    router: Router,
    positions: Positions,
}

impl Actor for ShardOwner {
    type Msg = Inbound;
    type State = Vec<Routing>;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Inbound>, (): ()) -> Outcome<Vec<Routing>> {
        let (mut routings, now) = (Vec::new(), clock::now());
        let has_crashed = self.has_run_before.swap(true, Ordering::Relaxed);
        for broker in self.brokers.iter() {
            let Some(sharing) = &broker.sharing else { continue };
            let (name, cluster) = (broker.config.name.clone(), &sharing.cluster);
            let router = Router::new(
                name.clone(),
                cluster.own.clone(),
                cluster.config.forwarding,
                sharing.share().table.clone(),
            );
            let mut routing = Routing { router, positions: Positions::default() };
            if has_crashed {
                routing.router.disown_through(now, now);
            }
            if broker.config.reads_log() {
                let database = self.database.clone();
                let stored =
                    tokio::task::spawn_blocking(move || Reader::open(&database)?.bookmarks(&name));
                routing.learn(broker, &stored.await??);
            }
            routings.push(routing);
        }
        Ok(routings)
    }

    async fn handle(
        &self,
        _: ActorRef<Inbound>,
        inbound: Inbound,
        routings: &mut Vec<Routing>,
    ) -> Outcome {
        let batch = match inbound {
            Inbound::Seen(batch) => match &self.brokers[batch.broker].sharing {
                Some(sharing) => Some(self.route(sharing, &mut routings[batch.broker], batch)),
                None => Some(batch),
            },
            Inbound::Delivered(delivery) => self.take_in(*delivery, routings),
            Inbound::Resuming { broker } => {
                let routing = &mut routings[broker];
                routing.disown(&routing.positions.bookmarks());
                None
            }
            Inbound::Flush(done) => {
                let _ = done.send(());
                None
            }
        };
        match batch {
            Some(batch) if batch.observations.is_empty() => batch.ticket.settle(),
            Some(batch) => self.correlator.send(Work::Observe(batch)).await,
            None => {}
        }
        Ok(())
    }
}

impl ShardOwner {
    /// Forwards what is for others, and returns the rest.
    fn route(&self, sharing: &Sharing, routing: &mut Routing, mut batch: Batch) -> Batch {
        let (broker, share, now) = (&self.brokers[batch.broker], sharing.share(), clock::now());
        let (cluster, mut observations) =
            (&sharing.cluster, std::mem::take(&mut batch.observations));
        let post = match batch.origin {
            Origin::Node(index) => share.roles.posts.get(index as usize),
            Origin::Log => Some(&share.roles.log),
            Origin::Agent => None,
        };
        // Another reader has these, or will have, and the two copies could be far apart in time.
        if post.is_some_and(|post| {
            post.duty == Duty::Off || (post.is_contested && sharing.has_stalled(now))
        }) {
            let messages = count_messages(&observations);
            self.metrics.count_dropped("cluster", "not_the_reader", messages);
            routing.router.disown_through(now, now);
            return batch;
        }
        if let (Origin::Node(_), Some(post)) = (batch.origin, post) {
            observations.iter_mut().for_each(|observation| observation.renumber(post.key));
        }
        let links: Vec<_> = share.table.members.iter().map(|member| cluster.link(member)).collect();
        let contacts: Vec<u64> =
            links.iter().map(|link| link.as_ref().map_or(0, |it| it.contact())).collect();
        let (interest, nodes) = (broker.interest.borrow().clone(), share.nodes());
        routing.router.follow(&share.table);
        let parcels = routing.router.route(
            observations,
            &Surroundings { contacts: &contacts, interest: &interest, nodes: &nodes, now },
        );
        for ((member, link), parcel) in share.table.members.iter().zip(links).zip(parcels) {
            let messages = count_messages(&parcel);
            match link {
                _ if parcel.is_empty() => {}
                _ if *member == cluster.own => batch.observations = parcel,
                Some(link) => link.forward(
                    &Dispatch {
                        broker: broker.config.name.clone(),
                        news: News::Observations(parcel),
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
        routing.read_along(broker, sharing, &mut batch.observations);
        batch
    }

    fn take_in(&self, delivery: Delivery, routings: &mut [Routing]) -> Option<Batch> {
        let Delivery { from, dispatch: Dispatch { broker: name, news }, receipt } = delivery;
        let index = self.brokers.iter().position(|broker| broker.config.name == name)?;
        let observations = routings[index].hear(&self.brokers[index], from, news)?;
        let ticket = Ticket::for_delivery(&self.losses, receipt);
        Some(Batch { broker: index, origin: Origin::Agent, observations, ticket })
    }
}

fn count_messages(observations: &[Observation]) -> u64 {
    observations.iter().filter(|observation| observation.is_message()).count() as u64
}

impl Routing {
    /// Returns what the tracker is to be told.
    fn hear(
        &mut self,
        broker: &WatchedBroker,
        from: Member,
        news: News,
    ) -> Option<Vec<Observation>> {
        let sharing = broker.sharing.as_ref()?;
        match news {
            News::Observations(mut observations) => {
                // It does not report the consumers of routes that it does not trace.
                if sharing.share().roles.dissenters.contains(&from) {
                    observations.retain(|it| !matches!(it, Observation::Attendance { .. }));
                }
                for observation in &mut observations {
                    if let Observation::Checkpoint(checkpoint) = observation {
                        // Their reader counts them.
                        checkpoint.losses.iter_mut().for_each(|loss| loss.offsets = 0);
                    }
                }
                self.read_along(broker, sharing, &mut observations);
                return Some(observations);
            }
            News::Interest(interest) => {
                let routes =
                    interest.routes.iter().map(|it| (it.clone(), interest.confirmed.contains(it)));
                let routes = Observation::Routes(routes.collect());
                let mut learnt = lock(&sharing.learnt);
                learnt.interests.insert(from, interest);
                learnt.has_new_interest = true;
                return Some(vec![routes]);
            }
            News::Taps { orders, changed_at } => broker.adopt_taps(orders, changed_at),
            News::Positions { bookmarks, pool } => {
                self.learn(broker, &bookmarks);
                lock(&sharing.learnt).pools.insert(from, pool);
            }
        }
        None
    }

    /// What earlier readers took from a log may have gone to any member, or to none.
    fn disown(&mut self, bookmarks: &[Bookmark]) {
        let reached = bookmarks.iter().map(|it| it.reached.max(it.through)).max();
        reached.into_iter().for_each(|time| self.router.disown_through(time, clock::now()));
    }

    fn learn(&mut self, broker: &WatchedBroker, bookmarks: &[Bookmark]) {
        self.positions.learn(bookmarks, clock::now());
        self.disown(bookmarks);
        let clock = broker.checkpoint.borrow().as_ref().map_or(Micros::MIN, |last| last.clock);
        let whole =
            Checkpoint { clock, bookmarks: self.positions.bookmarks(), ..Checkpoint::default() };
        broker.checkpoint.send_replace(Some(Arc::new(whole)));
    }

    /// Notes how far each reader has got, and gives the tracker one checkpoint for all of them.
    fn read_along(
        &mut self,
        broker: &WatchedBroker,
        sharing: &Sharing,
        observations: &mut [Observation],
    ) {
        for observation in observations {
            match observation {
                Observation::Checkpoint(checkpoint) => {
                    self.positions.add(checkpoint, clock::now());
                    broker.checkpoint.send_replace(Some(Arc::new((**checkpoint).clone())));
                }
                Observation::Counters(survey) => {
                    lock(&sharing.learnt).surveyed.insert(survey.node, survey.asked_at);
                }
                Observation::Readings { node, at, .. } => {
                    lock(&sharing.learnt).surveyed.insert(*node, *at);
                }
                _ => {}
            }
        }
    }
}
