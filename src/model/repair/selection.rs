//! Which messages a job selects, and which of those it skips as stale, replayed before, or lacking
//! an origin.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::{
    Action, EDITED, Item, MessageSummary, NO_ORIGIN, ParkedOrigins, REPLAYED, STALE, Search,
};
use crate::model::body::Contents;
use crate::model::ids::mix;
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

/// The key under which a replayed record is remembered. The id alone is not enough, as a topic that
/// is recreated uses the same ids for other records.
pub(super) fn mark(id: i64, identity: Option<u64>) -> u64 {
    mix(id.cast_unsigned(), identity.unwrap_or_default())
}

/// The records of one log that have been replayed or moved, by their marks.
#[derive(Debug, Default)]
pub struct Replays {
    pub marks: HashSet<u64>,
    /// Whether such records may be sent again.
    pub is_forced: bool,
    /// The job edits its record, and so does not send an original that has been edited before.
    pub is_edit: bool,
}

impl Replays {
    /// The further mark of a record whose copy was edited.
    pub fn edited(mark: u64) -> u64 {
        mix(mark, 1)
    }

    pub fn has(&self, summary: &MessageSummary) -> bool {
        self.marks.contains(&mark(summary.id, summary.identity))
    }

    /// Why the record with this mark must not be sent, if it must not.
    pub fn obstacle(&self, mark: u64) -> Option<&'static str> {
        match self.marks.contains(&mark) {
            true if !self.is_edit && self.marks.contains(&Self::edited(mark)) => Some(EDITED),
            true if !self.is_forced => Some(REPLAYED),
            _ => None,
        }
    }

    /// The marks that a record needs under `new`, to count as it did under `old`.
    pub fn carried_over(&self, old: u64, new: u64) -> impl Iterator<Item = u64> {
        let pairs = [(old, new), (Self::edited(old), Self::edited(new))];
        pairs.into_iter().filter(|(old, _)| self.marks.contains(old)).map(|(_, new)| new)
    }
}

#[derive(Debug, Default)]
pub struct Criteria {
    pub ids: Option<BTreeSet<i64>>,
    pub search: Search,
    pub limit: Option<usize>,
    /// `None` if stale requests are wanted too, and in any job but a replay.
    pub deadlines: Option<Deadlines>,
    pub replays: Replays,
    pub parked: ParkedOrigins,
}

impl Criteria {
    pub fn matches(&mut self, summary: &MessageSummary, contents: &dyn Contents) -> bool {
        self.ids.as_ref().is_none_or(|ids| ids.contains(&summary.id))
            && self.search.matches(summary, contents)
    }

    pub fn replay_obstacle(&self, summary: &MessageSummary) -> Option<&'static str> {
        self.replays.obstacle(mark(summary.id, summary.identity))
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
        } else if let Some(reason) = self.replay_obstacle(summary) {
            item.skip(reason);
        } else if item.deadline.is_some_and(|deadline| deadline < now) {
            item.skip(STALE);
        }
    }
}
