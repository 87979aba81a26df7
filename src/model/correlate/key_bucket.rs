//! The messages that have one id. There is one of these for each id in memory, so it is kept small.

use smallvec::SmallVec;

use crate::model::FlowId;

#[derive(Debug, Default)]
pub struct KeyBucket {
    /// The requests, then the replies. Empty for a crowd, which is only counted.
    ids: SmallVec<[FlowId; 2]>,
    requests: u32,
    count: u32,
}

impl KeyBucket {
    pub fn count(&self) -> usize {
        self.count as usize
    }

    pub fn is_overflowed(&self) -> bool {
        self.ids.len() < self.count()
    }

    pub fn requests(&self) -> &[FlowId] {
        &self.ids[..self.requests as usize]
    }

    pub fn replies(&self) -> &[FlowId] {
        &self.ids[self.requests as usize..]
    }

    pub fn add(&mut self, side: Side, id: FlowId) {
        if self.is_overflowed() || self.count() >= MAX_SHARING_AN_ID * 2 {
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
        if self.is_overflowed() {
            self.count -= 1;
        } else if let Some(place) = held.iter().position(|held| *held == id) {
            self.ids.remove(start + place);
            self.requests -= u32::from(side == Side::Request);
            self.count -= 1;
        }
    }
}

/// An id that more messages share than this tells them apart no longer.
pub const MAX_SHARING_AN_ID: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Request,
    Reply,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sides_stay_apart_and_a_crowd_stays_one_until_its_last_has_gone() {
        let (mut buckets, [first, second, third]) = (KeyBucket::default(), [1, 2, 3].map(FlowId));
        buckets.add(Side::Reply, first);
        buckets.add(Side::Request, second);
        buckets.add(Side::Request, third);
        buckets.remove(Side::Reply, second);
        buckets.remove(Side::Request, third);
        assert_eq!((buckets.requests(), buckets.replies()), (&[second][..], &[first][..]));

        let more = (10..).map(FlowId).take(MAX_SHARING_AN_ID * 2);
        more.clone().for_each(|id| buckets.add(Side::Request, id));
        more.for_each(|id| buckets.remove(Side::Request, id));
        assert!(buckets.is_overflowed() && buckets.requests().is_empty() && buckets.count() == 2);
    }
}
