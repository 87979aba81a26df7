//! The steward's care of one broker: its shard table, its readers, and the news that members swap.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;

use super::node_reader::NodePost;
use super::partitions::LogShare;
use super::{Review, Seat};
use crate::actors::cluster::state::{Duty, Reader, Roles, Share, Sharing};
use crate::actors::{Intake, Outcome, WatchedBroker};
use crate::cluster::{Dispatch, Link, News};
use crate::lock;
use crate::model::capture::sampler::Interest;
use crate::model::cluster::{Listed, Listing, Member, ShardTable, elect_readers};
use crate::model::{Gap, GapCause, Interval, Micros, NodeIndex, Observation};

/// A connection that is back within this time costs no change of reader.
const RECONNECTING_TIME: Micros = Micros::seconds(3);

pub struct Charge {
    pub index: usize,
    pub broker: Arc<WatchedBroker>,
    pub sharing: Arc<Sharing>,
    pub intake: Intake,
    posts: Vec<NodePost>,
    log: LogShare,
    /// What the table was made from.
    takers: Vec<(Member, bool)>,
    /// The links over which all our news has been sent.
    informed: HashMap<Member, Arc<Link>>,
    told_interest: Arc<Interest>,
    told_taps: Micros,
    /// Since when no member has reached any node, and when that was last reported.
    unreached: Option<Interval>,
}

impl Charge {
    pub fn new(index: usize, broker: &Arc<WatchedBroker>, intake: &Intake) -> Option<Self> {
        Some(Self {
            index,
            broker: broker.clone(),
            sharing: broker.sharing.clone()?,
            intake: intake.clone(),
            posts: broker
                .adapter
                .nodes()
                .into_iter()
                .map(|node| NodePost::new(broker, node, intake))
                .collect(),
            log: LogShare::default(),
            takers: Vec::new(),
            informed: HashMap::default(),
            told_interest: Arc::default(),
            told_taps: Micros::MIN,
            unreached: None,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.posts.iter().map(|it| it.post).chain([self.log.post]).all(|it| it.duty == Duty::Off)
    }

    pub fn listing(&self, now: Micros) -> Listing {
        let learnt = lock(&self.sharing.learnt);
        let nodes = learnt.identities.iter().map(|(&index, identity)| {
            let post = self.posts[index as usize].post;
            Listed {
                index,
                key: identity.key,
                is_reachable: identity.lost_at.is_none_or(|at| now - at < RECONNECTING_TIME),
                is_read: post.duty != Duty::Off && post.key == identity.key,
            }
        });
        let config = &self.broker.config;
        Listing {
            broker: config.name.clone(),
            routes: config.routes.get().digest(),
            nodes: nodes.collect(),
        }
    }

    pub async fn review(&mut self, review: &Review<'_>) -> Outcome {
        let (last, own) = (self.sharing.share(), &review.steward.cluster.own);
        let (listings, strangers) = self.listings(review);
        let readers = readers(&listings);
        let table = self.table(&listings, review).unwrap_or_else(|| last.table.clone());
        let contested = |key| {
            listings.iter().any(|(seat, it)| {
                seat.member != *own && it.nodes.iter().any(|node| node.key == key)
            })
        };
        let own_listing = listings.iter().find(|(seat, _)| seat.member == *own).map(|it| it.1);
        let own_nodes = own_listing.map_or(&[][..], |listing| &listing.nodes);
        for (index, post) in (0..).zip(&mut self.posts) {
            let key = own_nodes.iter().find(|node| node.index == index).map(|node| node.key);
            let is_ours = |key: &NodeIndex| readers.get(key).is_some_and(|it| it.member == *own);
            let wanted = key.filter(|key| is_ours(key) && !review.is_leaving);
            post.plan(wanted, key.is_some_and(contested), review).await;
        }
        let pool =
            self.broker.config.reads_log().then(|| LogShare::pool(&listings, &readers, review));
        let is_log_contested = own_nodes.iter().any(|node| contested(node.key));
        let has_new_pool = self
            .log
            .plan(self.index, pool.flatten(), is_log_contested, &self.sharing, review)
            .await;

        let dissenters =
            listings.iter().filter(|(_, it)| Some(it.routes) != own_listing.map(|own| own.routes));
        let roles = Roles {
            posts: self.posts.iter().map(|it| it.post).collect(),
            log: self.log.post,
            dissenters: dissenters.map(|(seat, _)| seat.member.clone()).collect(),
            strangers,
            readers,
        };
        if roles != last.roles || !Arc::ptr_eq(&table, &last.table) {
            self.sharing.share.send_replace(Arc::new(Share { table, roles }));
        }
        *lock(&self.sharing.reviewed_at) = review.now;

        // Only now, or the first of what they see would be dropped as not ours to read.
        for post in &mut self.posts {
            post.carry_out(&self.sharing, review).await?;
        }
        self.log.carry_out(&self.broker, &self.intake, review).await?;
        self.swap_news(has_new_pool);
        self.report_unreached(review.now).await;
        Ok(())
    }

    /// The members that list this broker, and those that mean another by its name.
    fn listings<'a>(&self, review: &'a Review) -> (Vec<(&'a Seat, &'a Listing)>, Vec<Member>) {
        let (config, own) = (&self.broker.config, &review.steward.cluster.own);
        let listings =
            review.seats.iter().filter_map(|seat| Some((seat, seat.advert.listing(&config.name)?)));
        let mut listings: Vec<_> = listings.collect();
        // Offsets of two different logs that were given one name must not mix.
        let log_of = |listing: &Listing| {
            listing.nodes.first().map(|it| it.key).filter(|_| config.reads_log())
        };
        let ours =
            listings.iter().find(|(seat, _)| seat.member == *own).and_then(|it| log_of(it.1));
        let strangers = listings.extract_if(.., |(_, it)| {
            ours.zip(log_of(it)).is_some_and(|(ours, theirs)| ours != theirs)
        });
        let strangers = strangers.map(|(seat, _)| seat.member.clone()).collect();
        (listings, strangers)
    }

    /// The new table, if it differs from the last.
    fn table(
        &mut self,
        listings: &[(&Seat, &Listing)],
        review: &Review,
    ) -> Option<Arc<ShardTable>> {
        let cluster = &review.steward.cluster;
        let at_hand = listings.iter().map(|(seat, _)| seat).filter(|seat| seat.is_at_hand);
        let takes = |seat: &Seat| {
            cluster.config.forwarding && seat.advert.forwards && !seat.advert.is_leaving
        };
        let mut takers: Vec<_> = at_hand.map(|seat| (seat.member.clone(), takes(seat))).collect();
        if takers.iter().all(|(_, takes)| !takes) {
            takers.iter_mut().for_each(|(member, takes)| *takes = *member == cluster.own);
        }
        (takers != self.takers).then(|| {
            self.takers = takers;
            Arc::new(ShardTable::new(cluster.config.shards as usize, &self.takers))
        })
    }

    fn swap_news(&mut self, has_new_pool: bool) {
        let Self { broker, sharing, .. } = self;
        let (share, interest) = (sharing.share(), sharing.own_interest.borrow().clone());
        let (orders, changed_at) = broker.shared_taps();
        let has_new_interest =
            !Arc::ptr_eq(&std::mem::replace(&mut self.told_interest, interest.clone()), &interest);
        let has_new_taps = std::mem::replace(&mut self.told_taps, changed_at) != changed_at;
        let mut informed = std::mem::take(&mut self.informed);
        for link in share.table.members.iter().filter_map(|member| sharing.cluster.link(member)) {
            let is_new =
                informed.remove(&link.peer).is_none_or(|known| !Arc::ptr_eq(&known, &link));
            let news = [
                (is_new || has_new_interest).then(|| News::Interest(interest.clone())),
                (is_new || has_new_taps).then(|| News::Taps { orders: orders.clone(), changed_at }),
                broker.checkpoint.borrow().as_ref().filter(|_| is_new || has_new_pool).map(
                    |whole| News::Positions {
                        bookmarks: whole.bookmarks.clone(),
                        pool: self.log.ranks(),
                    },
                ),
            ];
            news.into_iter()
                .flatten()
                .for_each(|news| link.tell(&Dispatch { broker: broker.config.name.clone(), news }));
            self.informed.insert(link.peer.clone(), link);
        }

        let mut learnt = lock(&sharing.learnt);
        let (count, links) = (learnt.interests.len(), sharing.cluster.links());
        let is_known = |member: &Member| {
            share.table.members.contains(member) || links.iter().any(|it| it.peer == *member)
        };
        learnt.interests.retain(|member, _| is_known(member));
        learnt.pools.retain(|member, _| is_known(member));
        learnt.surveyed.retain(|key, _| share.roles.readers.contains_key(key));
        if std::mem::take(&mut learnt.has_new_interest)
            || has_new_interest
            || learnt.interests.len() < count
        {
            let all: Vec<&Interest> =
                learnt.interests.values().chain([&interest]).map(|it| &**it).collect();
            let whole = Interest::of_all(&all);
            if whole != **broker.interest.borrow() {
                broker.interest.send_replace(Arc::new(whole));
            }
        }
    }

    /// A node that has been reached has a reader, which reports its outages. This is for when none has.
    async fn report_unreached(&mut self, now: Micros) {
        let is_unreached = self.sharing.share().roles.readers.is_empty();
        self.unreached = is_unreached.then(|| self.unreached.unwrap_or(Interval::instant(now)));
        if let Some(period) =
            self.unreached.as_mut().filter(|it| now - it.through > RECONNECTING_TIME)
        {
            period.widen(now);
            self.intake
                .note(Some(Observation::Gap(Gap::everywhere(GapCause::BrokerUnreachable, *period))))
                .await;
        }
    }
}

fn readers(listings: &[(&Seat, &Listing)]) -> BTreeMap<NodeIndex, Reader> {
    let staying = listings.iter().filter(|(seat, _)| !seat.advert.is_leaving);
    let candidates: Vec<_> = staying.map(|(seat, listing)| (&seat.member, *listing)).collect();
    let elected = elect_readers(&candidates).into_iter().map(|(key, member)| {
        let nodes = candidates
            .iter()
            .filter(|(it, _)| **it == member)
            .flat_map(|(_, listing)| &listing.nodes);
        let indexes =
            nodes.filter(|node| node.key == key && node.is_read).map(|node| node.index).collect();
        (key, Reader { member, indexes })
    });
    elected.collect()
}
