//! Shares the partitions of a log among several readers, by rendezvous hashing.

use crate::model::ids::hash;
use crate::model::ids::mix;
use crate::model::ids::score;
use serde::Deserialize;
use serde::Serialize;

/// The partitions assigned to one reader. `group` has the ranks of the readers, and `own` is this
/// reader's rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionAssignment {
    pub group: Vec<u64>,
    pub own: u64,
}

impl PartitionAssignment {
    pub fn includes(&self, topic: &str, partition: usize) -> bool {
        let subject = mix(hash(0, topic.as_bytes()), partition as u64);
        let own = score(self.own, subject);
        self.group.iter().all(|rank| score(*rank, subject) <= own)
    }
}
