//! Takes up and gives up this member's part of a log.
//!
//! When its readers change, each stops, tells the others where it stands, and goes on once all of
//! them have done so. No record is then read twice or passed over.

use std::collections::BTreeMap;
use std::sync::Arc;

use ractor::ActorRef;

use super::{Review, Seat};
use crate::actors::cluster::state::{Duty, Post, Reader, Sharing};
use crate::actors::shard_owner::Inbound;
use crate::actors::supervisor::Restart;
use crate::actors::{Intake, Outcome, WatchedBroker, sources};
use crate::lock;
use crate::model::cluster::{Listing, Member, Portion, ranks};
use crate::model::explain::plural::counted;
use crate::model::{Micros, NodeIndex};

/// Members whose views differ for longer than this read on, and may then read some records twice.
const LONGEST_DISAGREEMENT: Micros = Micros::seconds(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    others: Vec<Member>,
    portion: Portion,
}

#[derive(Default)]
pub struct LogShare {
    pub post: Post,
    /// With since when it has been wanted.
    pool: Option<(Pool, Micros)>,
    reader: Option<ActorRef<Restart>>,
}

impl LogShare {
    /// The members that read the log, if this is one: the node's reader, and those linked with it.
    pub fn pool(
        listings: &[(&Seat, &Listing)],
        readers: &BTreeMap<NodeIndex, Reader>,
        review: &Review,
    ) -> Option<Pool> {
        let own = &review.steward.cluster.own;
        let able = listings.iter().filter(|(seat, listing)| {
            seat.is_at_hand
                && !seat.advert.is_leaving
                && listing.nodes.iter().any(|node| node.is_reachable)
        });
        let members: Vec<&Member> = able.map(|(seat, _)| &seat.member).collect();
        let (pool, place) =
            (ranks(members.iter().copied()), members.iter().position(|it| *it == own)?);
        let is_with_reader = readers.values().any(|reader| members.contains(&&reader.member));
        (is_with_reader && review.may_take_up && !review.is_leaving).then(|| Pool {
            others: members.into_iter().filter(|it| *it != own).cloned().collect(),
            portion: Portion { own: pool[place], pool },
        })
    }

    pub fn ranks(&self) -> Vec<u64> {
        self.pool.as_ref().map(|(pool, _)| pool.portion.pool.clone()).unwrap_or_default()
    }

    /// Returns whether the others must be told of a new pool.
    pub async fn plan(
        &mut self,
        broker: usize,
        wanted: Option<Pool>,
        is_contested: bool,
        sharing: &Sharing,
        review: &Review<'_>,
    ) -> bool {
        let has_changed = wanted.as_ref() != self.pool.as_ref().map(|(pool, _)| pool);
        if has_changed {
            if let Some(reader) = self.reader.take() {
                let _ = reader.stop_and_wait(None, None).await;
                review.steward.owner.flush().await;
            }
            (self.post.duty, self.pool) = (Duty::Off, wanted.map(|pool| (pool, review.now)));
        }
        if let Some((Pool { others, portion }, since)) =
            self.pool.as_ref().filter(|_| self.post.duty == Duty::Off)
        {
            let is_agreed =
                others.iter().all(|it| lock(&sharing.learnt).pools.get(it) == Some(&portion.pool));
            let is_overdue = review.now - *since > LONGEST_DISAGREEMENT;
            // Not once all agree: by then the quickest is reading on, and that is not to be doubted.
            if has_changed || is_overdue {
                review.steward.owner.send(Inbound::Resuming { broker }).await;
            }
            if is_agreed || is_overdue {
                self.post.duty = Duty::On;
            }
        }
        self.post.is_contested = is_contested;
        has_changed
    }

    pub async fn carry_out(
        &mut self,
        broker: &Arc<WatchedBroker>,
        intake: &Intake,
        review: &Review<'_>,
    ) -> Outcome {
        if let (Duty::On, Some((pool, _)), None) = (self.post.duty, &self.pool, &self.reader) {
            tracing::info!(
                "broker {}: sharing its partitions among {}",
                broker.config.name,
                counted(pool.portion.pool.len(), "member")
            );
            let readers =
                sources::of_log(broker, intake, &review.steward.database, Some(&pool.portion));
            self.reader = Some(review.start(readers).await?);
        }
        Ok(())
    }
}
