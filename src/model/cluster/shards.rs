//! Rendezvous hashing: each shard belongs to the member that scores highest on it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Member;
use crate::model::conventions::direct_reply;
use crate::model::ids::{hash, score};

/// A hash of the broker's name and the reply address, which a request and its reply share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardKey(u64);

impl ShardKey {
    pub fn new(broker: &str, reply_address: &str) -> Self {
        Self::within(Self::scope(broker), reply_address)
    }

    pub(super) fn scope(broker: &str) -> u64 {
        hash(0, broker.as_bytes())
    }

    pub(super) fn within(scope: u64, reply_address: &str) -> Self {
        // A request must reach one owner both before and after the broker completes its address.
        Self(hash(scope, direct_reply::as_published(reply_address).as_bytes()))
    }

    fn shard(self, count: usize) -> usize {
        self.0.checked_rem(count as u64).unwrap_or(0) as usize
    }
}

/// The number by which each member is scored: a hash of its name, so that it keeps its shards when
/// its address changes. Members that share a name are told apart by address.
pub fn ranks<'a>(members: impl Iterator<Item = &'a Member> + Clone) -> Vec<u64> {
    let rank = |member: &Member| {
        let by_name = hash(0, member.name.as_bytes());
        let has_namesake = members.clone().filter(|other| other.name == member.name).count() > 1;
        if has_namesake { hash(by_name, member.address.to_string().as_bytes()) } else { by_name }
    };
    members.clone().map(rank).collect()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardSet {
    count: usize,
    bits: Vec<u8>,
}

impl ShardSet {
    fn of(count: usize, includes: impl Fn(usize) -> bool) -> Self {
        let mut bits = vec![0; count.div_ceil(8)];
        for shard in (0..count).filter(|shard| includes(*shard)) {
            bits[shard / 8] |= 1 << (shard % 8);
        }
        Self { count, bits }
    }

    pub fn contains(&self, key: ShardKey) -> bool {
        let shard = key.shard(self.count);
        self.bits.get(shard / 8).is_none_or(|byte| byte & (1 << (shard % 8)) != 0)
    }

    pub fn union(&self, other: &Self) -> Self {
        let bits = self.bits.iter().zip(&other.bits).map(|(left, right)| left | right);
        Self { count: self.count, bits: bits.collect() }
    }
}

/// The members that list one broker, and which of them owns each shard.
#[derive(Debug)]
pub struct ShardTable {
    pub members: Vec<Member>,
    owners: Vec<u16>,
    /// For each member, the shards that it does not own.
    foreign: Vec<Arc<ShardSet>>,
}

impl ShardTable {
    /// Each member comes with whether it takes shards, as at least one must.
    pub fn new(count: usize, members: &[(Member, bool)]) -> Self {
        let ranks = ranks(members.iter().map(|(member, _)| member));
        let takers: Vec<u16> = (0..).zip(members).filter(|(_, it)| it.1).map(|it| it.0).collect();
        let owner = |shard| {
            let best = takers.iter().max_by_key(|it| score(ranks[usize::from(**it)], shard));
            best.copied().unwrap_or(0)
        };
        let owners: Vec<u16> = (0..count as u64).map(owner).collect();
        let mut foreign = vec![ShardSet::of(count, |_| true); members.len()];
        for (shard, owner) in owners.iter().enumerate() {
            foreign[usize::from(*owner)].bits[shard / 8] &= !(1 << (shard % 8));
        }
        let members = members.iter().map(|(member, _)| member.clone()).collect();
        Self { members, owners, foreign: foreign.into_iter().map(Arc::new).collect() }
    }

    /// The owner's index in `members`.
    pub fn owner(&self, key: ShardKey) -> usize {
        self.owners[key.shard(self.owners.len())].into()
    }

    pub fn index_of(&self, member: &Member) -> Option<usize> {
        self.members.iter().position(|it| it == member)
    }

    pub fn shards_of(&self, member: &Member) -> usize {
        let place = self.index_of(member);
        self.owners.iter().filter(|owner| Some(usize::from(**owner)) == place).count()
    }

    pub fn foreign_to(&self, place: usize) -> Arc<ShardSet> {
        self.foreign[place].clone()
    }

    /// The shards that have another owner in `next`.
    pub fn moved_in(&self, next: &Self) -> ShardSet {
        let places: Vec<_> = self.members.iter().map(|member| next.index_of(member)).collect();
        ShardSet::of(self.owners.len(), |shard| {
            places[usize::from(self.owners[shard])] != Some(next.owners[shard].into())
        })
    }
}
