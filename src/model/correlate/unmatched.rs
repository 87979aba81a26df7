//! Dead letters and expiries that came before their request, or that have none.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::model::observation::Departure;
use crate::model::{BrokerMessageKey, Timestamp};

#[derive(Debug, Default)]
pub struct UnmatchedDepartures {
    by_locator: HashMap<BrokerMessageKey, Departure>,
    /// In the order of arrival. It may still list those that were taken.
    order: VecDeque<BrokerMessageKey>,
    /// A message that departed up to this time may have been forgotten.
    pub forgot_through: Option<Timestamp>,
}

impl UnmatchedDepartures {
    pub fn add(&mut self, locator: BrokerMessageKey, departure: Departure, limit: usize) {
        if let Some(known) = self.by_locator.get_mut(&locator) {
            *known = departure.min(known.clone());
            return;
        }
        self.by_locator.insert(locator, departure);
        self.order.push_back(locator);
        if self.order.len() > limit {
            self.forget_first();
        }
    }

    pub fn take(&mut self, locator: BrokerMessageKey) -> Option<Departure> {
        if self.by_locator.is_empty() { None } else { self.by_locator.remove(&locator) }
    }

    pub fn forget_before(&mut self, horizon: Timestamp) {
        while let Some(first) = self.order.front()
            && self.by_locator.get(first).is_none_or(|departure| departure.at() < horizon)
        {
            self.forget_first();
        }
    }

    fn forget_first(&mut self) {
        let forgotten = self.order.pop_front().and_then(|first| self.by_locator.remove(&first));
        self.forgot_through = self.forgot_through.max(forgotten.map(|departure| departure.at()));
    }
}
