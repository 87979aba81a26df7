//! Gives each dead letter and expiry to its request, whichever of the two is seen first.

use super::{Progress, Tracker};
use crate::model::bounds::Bound;
use crate::model::capture::offsets::SKEW;
use crate::model::observation::Departure;
use crate::model::{BrokerMessageKey, FlowId, Interval, Name, NodeIndex, TimeDelta};

impl Progress {
    /// Returns whether this is news.
    fn note_departure(&mut self, departure: &Departure) -> bool {
        let is_news = self.departure.as_deref().is_none_or(|known| departure < known);
        if is_news {
            self.departure = Some(Box::new(departure.clone()));
        }
        is_news
    }
}

impl Tracker {
    pub(super) fn add_departure(&mut self, locator: BrokerMessageKey, departure: Departure) {
        let requests = self.index.requests_at(locator);
        if requests.is_empty() {
            return self.departures.add(locator, departure, self.limits.departures);
        }
        for id in requests {
            if self.progress(id).is_some_and(|progress| progress.note_departure(&departure)) {
                self.mark(id);
            }
        }
    }

    /// Indexes a request under its locators after the first `known`.
    pub(super) fn locate(&mut self, id: FlowId, known: usize) {
        let Some(held) = self.index.requests.get_mut(&id) else { return };
        let (request, progress) = (&held.request, &mut held.progress);
        let locators = request.locators.clone();
        for departure in locators[known..].iter().filter_map(|it| self.departures.take(*it)) {
            progress.note_departure(&departure);
        }
        let present_at = match request.lingered {
            true => request.last_seen - self.grace,
            false => {
                request.sent.early_estimate()
                    - if request.sent.is_from_log { SKEW } else { TimeDelta::ZERO }
            }
        };
        let may_be_forgotten = self.departures.forgot_through >= Some(present_at);
        if known < locators.len() && progress.departure.is_none() && may_be_forgotten {
            progress.may_have_departed = true;
            let sent = Interval::instant(request.sent.estimate());
            self.evidence.overflows.record(Bound::DeadLetters, Some(&request.address), sent);
        }
        locators[known..].iter().for_each(|locator| self.index.locate(*locator, id));
    }

    pub(super) fn note_unread_dead_letters(
        &mut self,
        node: NodeIndex,
        periods: Vec<(Name, Interval)>,
        is_final: bool,
    ) {
        let on_routes = periods.into_iter().filter(|(it, _)| self.routes.find(it).is_some());
        if is_final {
            on_routes
                .for_each(|(address, period)| self.evidence.add_lost_dead_letters(address, period));
        } else {
            self.evidence.set_unread_dead_letters(node, on_routes.collect());
        }
    }
}
