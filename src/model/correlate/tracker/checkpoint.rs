//! The tracker's extra work when its messages come from a log, such as a Kafka topic.
//!
//! A log may be read long after it was written. So flows are judged by record time, and a deadline
//! passes only when the reply topic has been read past it.
//!
//! Records before a stored offset are not read again. So at each checkpoint the tracker gives the
//! store all that a restart from there needs: the offsets, the open requests, and the replies whose
//! flows are not complete.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashMap;

use super::eviction::UNANSWERED_MEMORY;
use super::{Change, Reported, SavedReply, Tracker};
use crate::model::capture::offsets::{Checkpoint, Loss, TopicOffsets};
use crate::model::capture::profile::Proof;
use crate::model::correlate::route_table::RouteIndex;
use crate::model::correlate::tracker::KeptReply;
use crate::model::correlate::verdict::Verdict;
use crate::model::observation::{Completeness, Scope};
use crate::model::stats::coverage::{Counted, CounterSample};
use crate::model::{FlowId, Gap, GapCause, Interval, Name, State, Timestamp};

#[derive(Debug, Default)]
pub struct LogState {
    /// The record time of the last checkpoint, and the highest record time so far. `None` before
    /// the first checkpoint.
    pub clocks: Option<(Timestamp, Timestamp)>,
    stored: HashMap<Name, TopicOffsets>,
    /// The replies that may have to be saved, or deleted from the store, at the next poll.
    pub touched: Vec<FlowId>,
    /// The number of requests, by route and second.
    counted: BTreeMap<(RouteIndex, i64), u64>,
    /// By reply topic, the requests that wait for the topic to be read past their deadline.
    waiting: HashMap<Name, BinaryHeap<Reverse<(Timestamp, FlowId)>>>,
}

impl LogState {
    pub fn count(&mut self, route: RouteIndex, at: Timestamp, requests: u64) {
        let count = self.counted.entry((route, at.whole_seconds())).or_default();
        *count = count.saturating_add(requests);
    }

    pub fn wait(&mut self, topic: &Name, deadline: Timestamp, id: FlowId) {
        self.waiting.entry(topic.clone()).or_default().push(Reverse((deadline, id)));
    }

    pub fn retain_waiting(&mut self, is_open: impl Fn(&FlowId) -> bool) {
        self.waiting.retain(|_, waiting| {
            waiting.retain(|Reverse((_, id))| is_open(id));
            !waiting.is_empty()
        });
    }
}

impl Tracker {
    /// Whether messages are stored without delay. A single agent stores its offsets at once, so it
    /// must also store every message before them. In a cluster, a request and its reply come from
    /// different readers, and storing at once would write each flow twice.
    pub(super) fn stores_all_at_once(&self) -> bool {
        self.is_closing || (self.log.is_some() && self.routing_gaps.is_none())
    }

    pub(super) fn resume_log(&mut self, positions: Vec<TopicOffsets>, kept: Vec<KeptReply>) {
        let Some(log) = &mut self.log else { return };
        let read_through = positions.iter().map(|position| position.through).max();
        log.stored = positions.into_iter().map(|it| (it.topic.clone(), it)).collect();
        let Some(read_through) = read_through else { return };

        // Answered requests are not restored, so a second reply to one looks like an orphan.
        let before = Interval::new(Timestamp::MIN, read_through);
        self.forgotten.extend(self.routes.all().map(|(route, _)| (route, before)));
        let oldest = kept.iter().map(|kept| kept.reply.last_seen).min();
        let evicted_through = oldest.filter(|_| kept.len() >= self.limits.orphan_replies * 3 / 4);
        self.reply_addresses
            .forget_through(evicted_through.max(Some(read_through - UNANSWERED_MEMORY)));

        for KeptReply { reply, row } in kept {
            let id = reply.id;
            self.add_reply(reply);
            let Some(held) = self.index.replies.get_mut(&id) else { continue };
            let verdict = Verdict { state: State::OrphanedReply, reason: None };
            held.progress.saved_as = Some(SavedReply { orphan_row: row });
            held.progress.reported =
                row.map(|row| Reported { row, verdict, since: Timestamp::MIN, digest: 0 });
        }
    }

    pub(super) fn handle_checkpoint(&mut self, checkpoint: Checkpoint) {
        let Checkpoint { clock, positions, losses, .. } = checkpoint;
        let Some(log) = &mut self.log else { return };
        log.clocks = Some((clock, log.clocks.map_or(clock, |(_, latest)| latest.max(clock))));
        for Loss { topic, period, offsets } in losses {
            if let Some(route) = self.routes.find(&topic) {
                log.count(route, period.through, offsets);
            }
            let gap =
                Gap { address: Some(topic), ..Gap::everywhere(GapCause::RecordsDeleted, period) };
            self.evidence.add_gap(&gap);
            self.changes.push(Change::Gap(gap));
        }

        let mut dropped = std::mem::take(&mut log.stored);
        self.evidence.read_through.clear();
        for position in positions {
            let topic = position.topic.clone();
            if let Some(period) = Interval::between(position.since, position.through) {
                let scope = Scope::Address(topic.clone());
                self.evidence.add_completeness(Completeness {
                    node: 0,
                    scope,
                    period,
                    proof: Proof::Offsets,
                });
            }
            if !position.is_unreadable {
                self.evidence.read_through.insert(topic.clone(), position.through);
            }
            let stored = dropped.remove(&topic).filter(|stored| !position.outdates(stored));
            if stored.is_none() {
                self.changes
                    .push(Change::TopicOffsets(topic.clone(), Some(Box::new(position.clone()))));
            }
            log.stored.insert(topic, stored.unwrap_or(position));
        }
        self.changes.extend(dropped.into_keys().map(|topic| Change::TopicOffsets(topic, None)));

        for (topic, waiting) in &mut log.waiting {
            while let Some(&Reverse((deadline, id))) = waiting.peek()
                && !self.evidence.is_unread(topic, deadline)
            {
                waiting.pop();
                if let Some(held) = self.index.requests.get_mut(&id) {
                    held.progress.waits_for_log = false;
                    self.marked.push(id);
                }
            }
        }
    }

    /// Reports the requests that were counted.
    pub(super) fn report_counts(&mut self) {
        let Some(log) = &mut self.log else { return };
        for ((route, second), requests) in std::mem::take(&mut log.counted) {
            let reading =
                CounterSample { at: Timestamp::from_seconds(second), ..CounterSample::default() };
            let address = self.routes[route].address.clone();
            self.changes.push(Change::Counted(Counted { address, node: 0, requests, reading }));
        }
    }

    /// Reports the replies that a restart would need.
    pub(super) fn report_kept_replies(&mut self) {
        let keeps_replies = self.stores_all_at_once();
        let Some(log) = &mut self.log else { return };
        if self.is_closing {
            log.touched.extend(self.index.replies.keys());
        }
        for id in log.touched.drain(..) {
            let Some(held) = self.index.replies.get_mut(&id) else { continue };
            let is_open = |id| self.index.requests.get(id).is_some_and(|it| !it.is_answered());
            let is_needed = held.answered.is_empty() || held.answered.iter().any(is_open);
            let may_keep = keeps_replies || held.progress.saved_as.is_some();
            let orphan_row = held.progress.reported.map(|reported| reported.row);
            let saved_as = (is_needed && may_keep).then_some(SavedReply { orphan_row });
            if std::mem::replace(&mut held.progress.saved_as, saved_as) != saved_as {
                let kept = saved_as
                    .map(|_| Box::new(KeptReply { reply: held.reply.clone(), row: orphan_row }));
                self.changes.push(Change::Kept(id, kept));
            }
        }
    }
}
