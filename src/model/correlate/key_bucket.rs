//! The messages that have one id. There is one of these for each id in memory, so it is kept small.

use smallvec::SmallVec;

use super::join::{MAX_SHARING_AN_ID, Side};
use crate::model::FlowId;

#[derive(Debug, Default)]
pub struct Holders {
    /// The requests, then the replies. Empty for a crowd, which is only counted.
    ids: SmallVec<[FlowId; 2]>,
    requests: u32,
    count: u32,
}

impl Holders {
    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn is_crowd(&self) -> bool {
        self.ids.len() < self.count()
    }

    pub fn requests(&self) -> &[FlowId] {
        &self.ids[..self.requests as usize]
    }

    pub fn replies(&self) -> &[FlowId] {
        &self.ids[self.requests as usize..]
    }

    pub fn add(&mut self, side: Side, id: FlowId) {
        if self.is_crowd() || self.count() >= MAX_SHARING_AN_ID * 2 {
            (self.ids, self.requests) = Default::default();
        } else if side == Side::Request {
            self.ids.insert(self.requests as usize, id);
            self.requests += 1;
        } else {
            self.ids.push(id);
        }
        self.count += 1;
    }

    pub fn remove(&mut self, side: Side, id: FlowId) {
        let (start, held) = match side {
            Side::Request => (0, self.requests()),
            Side::Reply => (self.requests as usize, self.replies()),
        };
        if self.is_crowd() {
            self.count -= 1;
        } else if let Some(place) = held.iter().position(|held| *held == id) {
            self.ids.remove(start + place);
            self.requests -= u32::from(side == Side::Request);
            self.count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sides_stay_apart_and_a_crowd_stays_one_until_its_last_has_gone() {
        let (mut holders, [first, second, third]) = (Holders::default(), [1, 2, 3].map(FlowId));
        holders.add(Side::Reply, first);
        holders.add(Side::Request, second);
        holders.add(Side::Request, third);
        holders.remove(Side::Reply, second);
        holders.remove(Side::Request, third);
        assert_eq!((holders.requests(), holders.replies()), (&[second][..], &[first][..]));

        let more = (10..).map(FlowId).take(MAX_SHARING_AN_ID * 2);
        more.clone().for_each(|id| holders.add(Side::Request, id));
        more.for_each(|id| holders.remove(Side::Request, id));
        assert!(holders.is_crowd() && holders.requests().is_empty() && holders.count() == 2);
    }
}
