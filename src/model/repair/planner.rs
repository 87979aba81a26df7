//! Makes a job's preview: fixes the selection during a scan of the queue, and notes which messages
//! the job will skip and why.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};

use super::{
    Action, Criteria, Item, ItemState, MAX_ITEMS, MessageSummary, Origin, Plan, QueueState,
    ScanEnd, Search, TargetCheck,
};
use crate::model::body::Contents;
use crate::model::explain::plural::{agreeing, counted};
use crate::model::{Name, Timestamp};

/// The most targets on one node. Checking each costs several management calls.
const MAX_TARGETS: usize = 200;
/// The most ids that an audit row or a warning lists. The job's own rows have them all.
const IDS_NAMED: usize = 50;

pub fn listed(ids: impl ExactSizeIterator<Item = i64>) -> String {
    let rest = ids.len().saturating_sub(IDS_NAMED);
    let named: Vec<String> = ids.take(IDS_NAMED).map(|id| id.to_string()).collect();
    named.join(", ") + &if rest > 0 { format!(" and {rest} more") } else { String::new() }
}

/// Why no message from the queue `source` may be sent to the queue `name`, whose state is `target`.
/// Returns `None` if nothing prevents it.
pub fn obstacle(source: Option<&str>, name: &str, target: Option<&QueueState>) -> Option<String> {
    match target {
        Some(_) if Some(name) == source => Some("it came from this very queue".to_owned()),
        None => Some(format!("the queue {name} does not exist")),
        Some(queue) => queue.hazard.map(|hazard| format!("the queue {name} {hazard}")),
    }
}

/// The selected messages of one node that go to one queue.
#[derive(Debug, Default)]
struct Target {
    /// The address that the queue had when the first of these messages was dead-lettered.
    address: Option<Name>,
    positions: Vec<usize>,
}

/// The queue on the node that is being planned.
#[derive(Debug, Default)]
struct Source {
    node: Name,
    queue: QueueState,
    first_position: usize,
    seen: u64,
    /// How many messages the scan had seen when it came to the last selected one.
    seen_through_selection: u64,
    targets: BTreeMap<Name, Target>,
}

/// Builds a preview. For each node, call `start_node`, then either `add` and `end_scan` or
/// `take_from_head`, then `admit_target` and `add_check` for each of `targets`. Call `finish` last.
#[derive(Debug)]
pub struct Planner {
    plan: Plan,
    criteria: Criteria,
    now: Timestamp,
    items: Vec<Item>,
    move_target: Option<Name>,
    source: Source,
    /// Each origin as JSON, so that items share the text.
    origins: BTreeMap<Origin, Name>,
    is_cut: bool,
    /// How many messages were replayed before, and are left out to make room for others.
    left_out: u64,
}

impl Planner {
    /// `plan` says what is asked, and the planner fills in the rest.
    pub fn new(plan: Plan, criteria: Criteria, now: Timestamp) -> Self {
        Self {
            move_target: plan.target.as_deref().map(Name::from),
            plan,
            criteria,
            now,
            items: Vec::new(),
            source: Source::default(),
            origins: BTreeMap::new(),
            is_cut: false,
            left_out: 0,
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn search(&self) -> &Search {
        &self.criteria.search
    }

    pub fn warn(&mut self, warning: String) {
        self.plan.warnings.push(warning);
    }

    /// Notes why messages that match may be missing from the selection.
    pub fn warn_of_omission(&mut self, warning: String) {
        self.plan.exact = false;
        self.warn(warning);
    }

    pub fn start_node(&mut self, node: &Name, queue: &QueueState) {
        self.source = Source {
            node: node.clone(),
            queue: queue.clone(),
            first_position: self.items.len(),
            ..Source::default()
        };
        // A move's target is checked even if no message matches.
        if let Some(target) = &self.move_target {
            self.source.targets.insert(target.clone(), Target::default());
        }
        let counters = queue.counters;
        let hidden = counters.in_delivery + counters.scheduled;
        if hidden > 0 {
            let hidden = agreeing(hidden, "message is", "messages are");
            self.warn_of_omission(format!(
                "{hidden} in delivery or scheduled, and out of a job's reach"
            ));
        }
        if counters.consumers > 0 && !queue.semantics.retains_consumed {
            let consumers = counted(counters.consumers, "consumer");
            self.warn(format!("the queue has {consumers}, which may take messages first"));
        }
    }

    fn is_full(&self) -> bool {
        self.is_cut || self.criteria.limit.is_some_and(|limit| self.items.len() >= limit)
    }

    fn new_item(&self, id: i64) -> Item {
        Item {
            target: self.move_target.clone(),
            ..Item::new(self.items.len(), &self.source.node, id)
        }
    }

    /// Takes the next message of a scan.
    pub fn add(&mut self, mut summary: MessageSummary, contents: &dyn Contents) -> ControlFlow<()> {
        self.criteria.parked.restore(&mut summary);
        self.source.seen += 1;
        if !self.is_full() && self.criteria.matches(&summary, contents) {
            let is_short_of_room =
                self.criteria.limit.is_some() || self.items.len() >= MAX_ITEMS / 10;
            if is_short_of_room && self.criteria.replay_obstacle(&summary).is_some() {
                self.left_out += 1;
            } else if self.items.len() >= MAX_ITEMS {
                self.is_cut = true;
            } else {
                self.select(summary);
            }
        }
        if self.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn select(&mut self, summary: MessageSummary) {
        let action = self.plan.action;
        let mut item = self.new_item(summary.id);
        self.criteria.fill(&mut item, action, &summary, self.now);
        if let Some(name) = item.target.take() {
            let is_to_origin = action == Action::Replay && summary.replay_to.is_none();
            let address = summary.origin.address.clone().filter(|_| is_to_origin);
            let entry = self.source.targets.entry(name);
            // One copy of the name serves all items.
            item.target = Some(entry.key().clone());
            let target = entry.or_insert(Target { address, positions: Vec::new() });
            if item.state == ItemState::Pending {
                target.positions.push(self.items.len());
            }
        }
        if action == Action::Move && self.source.queue.semantics.moves_atomically {
            let as_json = |origin: &Origin| serde_json::json!(origin).to_string().into();
            item.origin =
                Some(self.origins.entry(summary.origin).or_insert_with_key(as_json).clone());
        }
        self.items.push(item);
        self.source.seen_through_selection = self.source.seen;
    }

    pub fn end_scan(&mut self, end: ScanEnd) {
        let counters = self.source.queue.counters;
        let is_explained = counters.waiting() < counters.depth;
        if let (ScanEnd::Partial(reason), false) = (end, is_explained) {
            self.warn_of_omission(reason);
        }
    }

    /// The messages of this node that have not been skipped so far.
    pub fn pending(&self) -> Vec<&Item> {
        let items = self.items[self.source.first_position..].iter();
        items.filter(|item| item.state == ItemState::Pending).collect()
    }

    /// Skips messages of this node, each for its reason.
    pub fn skip_by_id(&mut self, skipped: Vec<(i64, Name)>) {
        let mut skipped: HashMap<i64, Name> = skipped.into_iter().collect();
        for position in self.source.first_position..self.items.len() {
            if let Some(reason) = skipped.remove(&self.items[position].id) {
                self.skip(position, reason);
            }
        }
        for target in self.source.targets.values_mut() {
            target.positions.retain(|position| self.items[*position].state == ItemState::Pending);
        }
    }

    /// Selects by count alone, from a queue that cannot be scanned. Until the job takes an item's
    /// message, the item's id is its place in the queue.
    pub fn take_from_head(&mut self, holding_queue: &str) {
        let waiting = usize::try_from(self.source.queue.counters.waiting()).unwrap_or(usize::MAX);
        let wanted = waiting.min(self.criteria.limit.unwrap_or(usize::MAX));
        self.is_cut = wanted > MAX_ITEMS;
        for place in 1..=wanted.min(MAX_ITEMS) {
            self.items.push(self.new_item(place as i64));
        }
        self.plan.holding_queue = Some(holding_queue.to_owned());
        if self.move_target.as_deref() == Some(holding_queue) {
            // The adapter makes that queue when the job starts.
            self.source.targets.clear();
        }
        self.warn(format!(
            "the queue could discard a message that is read and given back, so this preview only counts: the job takes that many messages from the head, and those that it skips go to the queue {holding_queue}"
        ));
    }

    /// The queues that this node's messages go to.
    pub fn targets(&mut self) -> Vec<Name> {
        let mut names: Vec<Name> = self.source.targets.keys().cloned().collect();
        for name in names.split_off(names.len().min(MAX_TARGETS)) {
            let reason =
                format!("a job replays to at most {MAX_TARGETS} queues; run another for the rest");
            self.skip_all(&name, reason);
        }
        names
    }

    fn positions(&self, target: &str) -> &[usize] {
        self.source.targets.get(target).map_or(&[], |target| &target.positions)
    }

    fn skip_all(&mut self, target: &str, reason: String) {
        let reason = Name::from(reason);
        for position in self.positions(target).to_vec() {
            self.skip(position, reason.clone());
        }
    }

    fn skip(&mut self, position: usize, reason: Name) {
        self.items[position].state = ItemState::Skipped;
        self.items[position].reason = Some(reason);
    }

    /// Skips the messages for a target that can take none of them, and returns the reason.
    pub fn admit_target(&mut self, name: &str, target: Option<&QueueState>) -> Result<(), String> {
        let address = self.source.targets.get(name).and_then(|target| target.address.as_ref());
        let found = obstacle(Some(&self.plan.queue), name, target).or_else(|| {
            let address =
                address.filter(|address| target.is_some_and(|it| it.address != **address))?;
            Some(format!("the queue {name} is no longer on the address {address}"))
        });
        if let Some(caveat) = target.and_then(|target| target.caveat) {
            self.warn(format!("the queue {name} {caveat}"));
        }
        let Some(reason) = found else { return Ok(()) };
        self.skip_all(name, reason.clone());
        Err(reason)
    }

    /// The messages of this node that are still to be sent to a target.
    pub fn items_for(&self, target: &str) -> Vec<&Item> {
        self.positions(target).iter().map(|position| &self.items[*position]).collect()
    }

    pub fn add_check(&mut self, target: &str, check: TargetCheck) {
        self.plan.warnings.extend(check.warnings);
        let mut skipped: HashMap<i64, Name> = check.skipped.into_iter().collect();
        let mut is_any_sent = false;
        for position in self.positions(target).to_vec() {
            match skipped.remove(&self.items[position].id) {
                Some(reason) => self.skip(position, reason),
                None => is_any_sent = true,
            }
        }
        if self.plan.action == Action::Replay && is_any_sent && !check.has_consumers {
            self.warn(format!(
                "{target} has no consumer that the broker lists, so the replay goes ahead without seeing whether its messages fail again"
            ));
        }
    }

    /// How many messages of this node stay, and may lie ahead of some that the job takes.
    pub fn passed_over(&self) -> u64 {
        let acted_on = self.pending().len() as u64;
        // The scan does not see the messages that a selector rejects, which may be all the rest.
        let reach = match self.criteria.search.selector {
            Some(_) => self.source.queue.counters.depth,
            None => self.source.seen_through_selection,
        };
        if acted_on == 0 { 0 } else { reach.saturating_sub(acted_on) }
    }

    pub fn skip_archive(&mut self) {
        self.plan.archive = None;
        let consequence =
            if self.plan.action.may_destroy() { ", so this cannot be undone" } else { "" };
        self.warn(format!(
            "the messages CANNOT BE ARCHIVED, as they cannot be read whole just now{consequence}"
        ));
    }

    /// Fails with the reason if the selection is ambiguous.
    pub fn finish(mut self) -> Result<(Plan, Vec<Item>), String> {
        if let Some(asked) = self.criteria.ids.take() {
            let mut found = HashSet::default();
            if let Some(item) = self.items.iter().find(|item| !found.insert(item.id)) {
                return Err(format!(
                    "several nodes have a message {}; name one as `node`",
                    item.id
                ));
            }
            let missing: Vec<i64> = asked.into_iter().filter(|id| !found.contains(id)).collect();
            if !missing.is_empty() {
                let missing = listed(missing.into_iter());
                self.warn(format!("not found among the waiting messages that match: {missing}"));
            }
        }
        if self.left_out > 0 {
            let left_out = agreeing(
                self.left_out,
                "message is left out, as it has",
                "messages are left out, as they have",
            );
            self.warn(format!("{left_out} been replayed before"));
        }
        if self.is_cut {
            self.warn_of_omission(format!(
                "a job takes at most {MAX_ITEMS} messages; run another for the rest"
            ));
        }
        if self.items.is_empty() {
            self.warn("no message matches".to_owned());
        }
        let mut seen = BTreeSet::new();
        self.plan.warnings.retain(|warning| seen.insert(warning.clone()));
        self.plan.group_description = self.criteria.search.group.as_ref().map(Origin::describe);
        self.plan.count = self.items.len() as u64;
        Ok((self.plan, self.items))
    }
}
