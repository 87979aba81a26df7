//! Counts each queue's consumers. Events say who came and went, and the statistics, which are
//! seconds old, say how many there were before.

use foldhash::{HashMap, HashSet};

use crate::model::{Micros, Name};

/// How old the statistics may be, at twice the broker's default interval and a little more.
pub const LAG: Micros = Micros::seconds(12);
/// After this the statistics alone count, which also mends events that a crashed node never sent.
const MEMORY: Micros = Micros::minutes(1);
const MAX_QUEUES: usize = 50_000;
const MAX_CONSUMERS: usize = 10_000;

#[derive(Debug, Default)]
struct Recent {
    /// Those that were there before its first event, and have not left.
    older: u64,
    came: HashSet<u64>,
    /// A leaving can be announced twice.
    left: HashSet<u64>,
    last_event: Micros,
}

impl Recent {
    fn count(&self) -> u64 {
        self.older.saturating_add(self.came.len() as u64)
    }
}

#[derive(Debug, Default)]
pub struct Census {
    recent: HashMap<Name, Recent>,
    /// The queues that had consumers in the last listing, once there has been one.
    listed: Option<HashMap<Name, u64>>,
}

impl Census {
    /// Returns how many consumers the queue has now. In doubt it errs towards more.
    pub fn add_event(&mut self, queue: &Name, consumer: u64, arrived: bool, now: Micros) -> u64 {
        let older = self
            .listed
            .as_ref()
            .map_or(1 + u64::from(!arrived), |listed| listed.get(queue).copied().unwrap_or(0));
        if self.recent.len() >= MAX_QUEUES && !self.recent.contains_key(queue) {
            return older.max(1);
        }
        let recent = self
            .recent
            .entry(queue.clone())
            .or_insert_with(|| Recent { older, ..Recent::default() });
        recent.last_event = now;
        if recent.left.len() >= MAX_CONSUMERS {
            recent.left.clear();
        }
        if !arrived {
            let is_news = recent.left.insert(consumer);
            if !recent.came.remove(&consumer) && is_news {
                recent.older = recent.older.saturating_sub(1);
            }
        } else if recent.came.len() < MAX_CONSUMERS {
            recent.came.insert(consumer);
        } else {
            recent.older = recent.older.saturating_add(1);
        }
        recent.count()
    }

    /// For when events have been lost.
    pub fn forget_events(&mut self) {
        self.recent.clear();
    }

    /// Corrects the counts of a listing by the events that it is too old to show.
    pub fn correct<'a>(
        &mut self,
        counts: impl Iterator<Item = (&'a Name, &'a mut u64)>,
        asked_at: Micros,
    ) {
        self.recent.retain(|_, recent| asked_at - recent.last_event < MEMORY);
        let mut listed = HashMap::default();
        for (queue, count) in counts {
            if let Some(recent) = self.recent.get_mut(queue) {
                if recent.last_event < asked_at - LAG {
                    recent.older = count.saturating_sub(recent.came.len() as u64);
                }
                *count = recent.count();
            }
            listed.extend((*count > 0).then(|| (queue.clone(), *count)));
        }
        self.listed = Some(listed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(census: &mut Census, second: i64, mut count: u64) -> u64 {
        census.correct([(&"q".into(), &mut count)].into_iter(), Micros::seconds(second));
        count
    }

    #[test]
    fn events_outrank_statistics_until_those_have_caught_up() {
        let (mut census, queue) = (Census::default(), Name::from("q"));
        assert_eq!(corrected(&mut census, 0, 2), 2);
        assert_eq!(census.add_event(&queue, 7, true, Micros::seconds(1)), 3);
        for (consumer, remaining) in [(7, 2), (7, 2), (1, 1), (1, 1)] {
            assert_eq!(census.add_event(&queue, consumer, false, Micros::seconds(2)), remaining);
        }
        assert_eq!(corrected(&mut census, 3, 3), 1);
        assert_eq!(corrected(&mut census, 20, 4), 4);
    }

    #[test]
    fn before_any_listing_nobody_is_taken_for_the_last_to_leave() {
        assert_eq!(Census::default().add_event(&"q".into(), 1, false, Micros::ZERO), 1);
    }
}
