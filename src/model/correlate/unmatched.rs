//! Dead letters and expiries that came before their request, or that have none.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::model::correlate::removal::Removal;
use crate::model::{BrokerMessageKey, Timestamp};

#[derive(Debug, Default)]
pub struct UnmatchedRemovals {
    by_key: HashMap<BrokerMessageKey, Removal>,
    /// The keys in order of arrival, including some whose removal has since been taken.
    order: VecDeque<BrokerMessageKey>,
    /// A removal that happened up to this time may have been forgotten.
    pub forgot_through: Option<Timestamp>,
}

impl UnmatchedRemovals {
    pub fn add(&mut self, key: BrokerMessageKey, removal: Removal, limit: usize) {
        if let Some(known) = self.by_key.get_mut(&key) {
            *known = removal.min(known.clone());
            return;
        }
        self.by_key.insert(key, removal);
        self.order.push_back(key);
        if self.order.len() > limit {
            self.forget_first();
        }
    }

    pub fn take(&mut self, key: BrokerMessageKey) -> Option<Removal> {
        if self.by_key.is_empty() { None } else { self.by_key.remove(&key) }
    }

    pub fn forget_before(&mut self, horizon: Timestamp) {
        while let Some(first) = self.order.front()
            && self.by_key.get(first).is_none_or(|removal| removal.at() < horizon)
        {
            self.forget_first();
        }
    }

    fn forget_first(&mut self) {
        let forgotten = self.order.pop_front().and_then(|first| self.by_key.remove(&first));
        self.forgot_through = self.forgot_through.max(forgotten.map(|removal| removal.at()));
    }
}
