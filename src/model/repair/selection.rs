//! Freezes a selection, as the queue's messages pass by.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};

use super::{Action, Item, ItemState, MAX_ITEMS, NO_ORIGIN, REPLAYED, STALE, mark};
use crate::model::ids::hash;
use crate::model::repair::MessageSummary;
use crate::model::route::RouteRules;
use crate::model::time::least;
use crate::model::{FlowId, Micros, Name};

/// Past this many messages, handles are no longer known to be unique, and are not used.
const MAX_HANDLES: usize = 1_000_000;

/// The deadlines that someone has stated. The default one is only a guess, and is not among them.
#[derive(Debug, Default)]
pub struct Deadlines {
    pub broker: Name,
    pub rules: RouteRules,
    /// From a time to live, which a dead letter no longer shows.
    pub recorded: HashMap<FlowId, Micros>,
}

impl Deadlines {
    fn of(&self, letter: &MessageSummary) -> Option<Micros> {
        let request = letter.request.as_ref()?;
        let timeout = self.rules.rule_for(&request.address).and_then(|rule| rule.deadline);
        let declared = letter.sent_at.zip(timeout).map(|(sent_at, timeout)| sent_at + timeout);
        let recorded = letter.flow_id(&self.broker).and_then(|id| self.recorded.get(&id).copied());
        least(declared, least(recorded, letter.expired_at))
    }
}

#[derive(Debug, Default)]
pub struct Criteria {
    pub ids: Option<BTreeSet<i64>>,
    pub group: Option<String>,
    pub since: Option<Micros>,
    pub limit: Option<usize>,
    /// Missing if stale requests are wanted too.
    pub deadlines: Option<Deadlines>,
    /// The marks of those that must not be replayed again.
    pub replayed: HashSet<u64>,
}

#[derive(Debug)]
pub struct Selector {
    action: Action,
    criteria: Criteria,
    target: Option<Name>,
    now: Micros,
    pub items: Vec<Item>,
    /// Each origin queue on each node, with the address that it had.
    pub origins: HashMap<(Name, Name), Option<Name>>,
    pub is_cut: bool,
    /// Replayed before, and left out so that they take no room from others.
    pub left_out: u64,
    handles: HashSet<u64>,
    shared_handles: HashSet<u64>,
}

fn handle_hash(node: &str, handle: &str) -> u64 {
    hash(hash(0, node.as_bytes()), handle.as_bytes())
}

impl Selector {
    pub fn new(action: Action, criteria: Criteria, target: Option<Name>, now: Micros) -> Self {
        let (items, origins, handles, shared_handles) = Default::default();
        Self {
            action,
            criteria,
            target,
            now,
            items,
            origins,
            is_cut: false,
            left_out: 0,
            handles,
            shared_handles,
        }
    }

    pub fn is_full(&self) -> bool {
        self.is_cut || self.criteria.limit.is_some_and(|limit| self.items.len() >= limit)
    }

    pub fn add(&mut self, node: &Name, mut letter: MessageSummary) -> ControlFlow<()> {
        letter.handle.take_if(|_| self.handles.len() >= MAX_HANDLES);
        if let Some(handle) = letter.handle.as_ref().map(|handle| handle_hash(node, handle))
            && !self.handles.insert(handle)
            && self.shared_handles.len() < MAX_HANDLES
        {
            self.shared_handles.insert(handle);
        }
        let Criteria { ids, group, since, .. } = &self.criteria;
        let is_selected = !self.is_full()
            && ids.as_ref().is_none_or(|ids| ids.contains(&letter.id))
            && group.as_ref().is_none_or(|group| letter.origin.is_in_group(group))
            && since.is_none_or(|since| letter.sent_at >= Some(since));
        let is_short_of_room = self.criteria.limit.is_some() || self.items.len() >= MAX_ITEMS / 10;
        if is_selected && is_short_of_room && self.was_replayed(&letter) {
            self.left_out += 1;
        } else if is_selected && self.items.len() >= MAX_ITEMS {
            self.is_cut = true;
        } else if is_selected {
            let item = self.item(node, letter);
            self.items.push(item);
        }
        // What removes messages goes through the whole queue, so a twin may lie anywhere in it.
        let may_stop = !self.action.may_destroy() || self.is_cut;
        if self.is_full() && may_stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn was_replayed(&self, letter: &MessageSummary) -> bool {
        self.criteria.replayed.contains(&mark(letter.id, letter.identity))
    }

    fn item(&mut self, node: &Name, letter: MessageSummary) -> Item {
        let was_replayed = self.was_replayed(&letter);
        let is_replay = self.action == Action::Replay;
        let deadlines = self.criteria.deadlines.as_ref().filter(|_| is_replay);
        let deadline = deadlines.and_then(|deadlines| deadlines.of(&letter));
        let target = if is_replay { letter.origin.queue } else { self.target.clone() };
        if let Some(queue) = &target {
            let address = letter.origin.address.filter(|_| is_replay);
            self.origins.entry((node.clone(), queue.clone())).or_insert(address);
        }
        let mut item = Item {
            position: self.items.len() as i64,
            node: node.clone(),
            id: letter.id,
            handle: letter.handle,
            identity: letter.identity,
            target,
            deadline,
            is_archived: false,
            state: ItemState::Pending,
            reason: None,
        };
        if is_replay && item.target.is_none() {
            item.skip(NO_ORIGIN);
        } else if was_replayed {
            item.skip(REPLAYED);
        } else if deadline.is_some_and(|deadline| deadline < self.now) {
            item.skip(STALE);
        }
        item
    }

    /// The ids that were asked for and are on no node.
    pub fn missing_ids(&self) -> Vec<i64> {
        let found: HashSet<i64> = self.items.iter().map(|item| item.id).collect();
        self.criteria.ids.iter().flatten().copied().filter(|id| !found.contains(id)).collect()
    }

    /// An id that was asked for and names different messages on different nodes.
    pub fn ambiguous_id(&self) -> Option<i64> {
        let mut seen = HashSet::default();
        self.criteria
            .ids
            .as_ref()
            .and_then(|_| self.items.iter().map(|item| item.id).find(|id| !seen.insert(*id)))
    }

    /// A handle that two messages share would take both, so those go by their ids.
    pub fn finish(mut self) -> Vec<Item> {
        for Item { node, handle, .. } in &mut self.items {
            handle.take_if(|handle| self.shared_handles.contains(&handle_hash(node, handle)));
        }
        self.items
    }
}
