//! Gives each dead letter and expiry to its request, whichever of the two is seen first.

use super::{Progress, Tracker};
use crate::model::bounds::Bound;
use crate::model::capture::offsets::SKEW;
use crate::model::correlate::removal::Removal;
use crate::model::flow::Capture;
use crate::model::time_bounds::Clock;
use crate::model::{BrokerMessageKey, FlowId, Interval, MessageEvent, Name, NodeIndex, TimeDelta};

impl Progress {
    /// Keeps the lesser of `removal` and the known removal. Returns whether that changed anything.
    fn note_removal(&mut self, removal: &Removal) -> bool {
        let is_changed = self.removal.as_deref().is_none_or(|known| removal < known);
        if is_changed {
            self.removal = Some(Box::new(removal.clone()));
        }
        is_changed
    }
}

impl Tracker {
    pub(super) fn handle_removal(&mut self, event: &MessageEvent, removal: Removal) {
        // On the wire, a request that is never delivered never shows the broker's id for it.
        let id = event.flow_id(&self.broker);
        let held =
            self.index.requests.get_mut(&id).filter(|it| it.request.capture == Capture::Wire);
        match held.map(|held| held.progress.note_removal(&removal)) {
            Some(true) => self.mark(id),
            Some(false) => {}
            None => self.add_removal(event.key(), removal),
        }
    }

    pub(super) fn add_removal(&mut self, key: BrokerMessageKey, removal: Removal) {
        let requests = self.index.requests_at(key);
        if requests.is_empty() {
            return self.removals.add(key, removal, self.limits.removals);
        }
        for id in requests {
            if self.progress(id).is_some_and(|progress| progress.note_removal(&removal)) {
                self.mark(id);
            }
        }
    }

    /// Indexes a request under its broker message keys, skipping the first `known`, and applies any
    /// removal that arrived before the request.
    pub(super) fn locate(&mut self, id: FlowId, known: usize) {
        let Some(held) = self.index.requests.get_mut(&id) else { return };
        let request = &held.request;
        let progress = &mut held.progress;
        let message_keys = request.message_keys.clone();
        for removal in message_keys[known..].iter().filter_map(|it| self.removals.take(*it)) {
            progress.note_removal(&removal);
        }

        let present_at = match request.was_browsed {
            true => request.last_seen - self.grace,
            false => {
                request.sent.early_estimate()
                    - if request.sent.clock == Clock::Record { SKEW } else { TimeDelta::ZERO }
            }
        };
        let may_be_forgotten = self.removals.forgot_through >= Some(present_at);
        if known < message_keys.len() && progress.removal.is_none() && may_be_forgotten {
            progress.may_be_removed = true;
            let sent = Interval::instant(request.sent.estimate());
            self.evidence.overflows.record(Bound::DeadLetters, Some(&request.address), sent);
        }

        for key in &message_keys[known..] {
            self.index.locate(*key, id);
        }
    }

    pub(super) fn note_unread_dead_letters(
        &mut self,
        node: NodeIndex,
        periods: Vec<(Name, Interval)>,
        is_final: bool,
    ) {
        let on_routes = periods.into_iter().filter(|(it, _)| self.routes.find(it).is_some());
        if is_final {
            for (address, period) in on_routes {
                self.evidence.add_lost_dead_letters(address, period);
            }
        } else {
            self.evidence.set_unread_dead_letters(node, on_routes.collect());
        }
    }
}
