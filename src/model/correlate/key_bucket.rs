//! The messages that share one join key. There is a bucket for each key in memory, so it is small.

use smallvec::SmallVec;

use crate::model::FlowId;

#[derive(Debug, Default)]
pub struct KeyBucket {
    /// The requests, then the replies. Empty once the bucket has overflowed: it then only counts.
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
        } else if let Some(position) = held.iter().position(|held| *held == id) {
            self.ids.remove(start + position);
            self.requests -= u32::from(side == Side::Request);
            self.count -= 1;
        }
    }
}

/// An id that is shared by more messages than this no longer tells them apart. A bucket holds
/// requests and replies, and overflows at twice this number.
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
    fn the_sides_stay_apart_and_a_bucket_stays_overflowed_until_it_is_empty() {
        let mut bucket = KeyBucket::default();
        let [first, second, third] = [1, 2, 3].map(FlowId);
        bucket.add(Side::Reply, first);
        bucket.add(Side::Request, second);
        bucket.add(Side::Request, third);
        bucket.remove(Side::Reply, second);
        bucket.remove(Side::Request, third);
        assert_eq!((bucket.requests(), bucket.replies()), (&[second][..], &[first][..]));

        let more = (10..).map(FlowId).take(MAX_SHARING_AN_ID * 2);
        for id in more.clone() {
            bucket.add(Side::Request, id);
        }
        for id in more {
            bucket.remove(Side::Request, id);
        }
        assert!(bucket.is_overflowed() && bucket.requests().is_empty() && bucket.count() == 2);
    }
}
