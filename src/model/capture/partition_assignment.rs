//! The partitions of a log that fall to one of several readers.

use crate::model::ids::hash;
use crate::model::ids::mix;
use crate::model::ids::score;
use serde::Deserialize;
use serde::Serialize;

/// The partitions that fall to one of several readers, which are given by their ranks.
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
