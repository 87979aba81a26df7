//! Which messages a job selects, and which of those it skips as stale, replayed before, or lacking
//! an origin.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{Action, Item, MessageSummary, NO_ORIGIN, ParkedOrigins, REPLAYED, STALE, mark};
use crate::model::route::RouteRules;
use crate::model::time::least;
use crate::model::{FlowId, Name, Timestamp};

/// The deadlines that a route or a request states. The default deadline is only a guess, and is not
/// used here.
#[derive(Debug, Default)]
pub struct Deadlines {
    pub broker: Name,
    pub rules: RouteRules,
    /// Deadlines that flows took from a time to live, which a dead letter no longer shows.
    pub recorded: HashMap<FlowId, Timestamp>,
}

impl Deadlines {
    fn of(&self, summary: &MessageSummary) -> Option<Timestamp> {
        let request = summary.request.as_ref()?;
        let timeout = self.rules.rule_for(&request.address).and_then(|rule| rule.deadline);
        let declared = summary.sent_at.zip(timeout).map(|(sent_at, timeout)| sent_at + timeout);
        let recorded = summary.flow_id(&self.broker).and_then(|id| self.recorded.get(&id).copied());
        least(declared, least(recorded, summary.expired_at))
    }
}

#[derive(Debug, Default)]
pub struct Criteria {
    pub ids: Option<BTreeSet<i64>>,
    pub group: Option<String>,
    pub since: Option<Timestamp>,
    pub limit: Option<usize>,
    /// `None` if stale requests are wanted too, and in any job but a replay.
    pub deadlines: Option<Deadlines>,
    /// The keys ([`Item::mark`]) of the records that must not be replayed again.
    pub replayed: HashSet<u64>,
    pub parked: ParkedOrigins,
}

impl Criteria {
    pub fn matches(&self, summary: &MessageSummary) -> bool {
        self.ids.as_ref().is_none_or(|ids| ids.contains(&summary.id))
            && self.group.as_ref().is_none_or(|group| summary.origin.is_in_group(group))
            && self.since.is_none_or(|since| summary.sent_at >= Some(since))
    }

    pub fn was_replayed(&self, summary: &MessageSummary) -> bool {
        self.replayed.contains(&mark(summary.id, summary.identity))
    }

    /// Makes `item` stand for a message. In a replay, its target becomes the message's origin.
    pub fn fill(&self, item: &mut Item, action: Action, summary: &MessageSummary, now: Timestamp) {
        item.id = summary.id;
        item.handle.clone_from(&summary.handle);
        item.identity = summary.identity;
        item.deadline = self.deadlines.as_ref().and_then(|deadlines| deadlines.of(summary));
        let replay_to = summary.replay_to.as_ref().filter(|_| action == Action::Replay);
        if action == Action::Replay {
            item.target = replay_to.map_or(summary.origin.queue.clone(), |to| to.clone().ok());
        }
        if let Some(Err(reason)) = replay_to {
            item.skip(reason);
        } else if action == Action::Replay && item.target.is_none() {
            item.skip(NO_ORIGIN);
        } else if self.was_replayed(summary) {
            item.skip(REPLAYED);
        } else if item.deadline.is_some_and(|deadline| deadline < now) {
            item.skip(STALE);
        }
    }
}
