//! Recognises a batch's messages as a scan passes them, and notes their twins.
//!
//! A twin is another message with the same handle (see [`super::filters`]). A filter on that handle
//! could select the twin, so a message that has one is acted on by id.

use foldhash::{HashMap, HashSet};

use super::calls::Found;
use super::identity;
use super::room::Room;
use crate::brokers::artemis::conversion::IS_AMQP;
use crate::model::Name;
use crate::model::message::Message;
use crate::model::repair::{Action, Item, ItemOutcome, MessageSummary, NOT_ARCHIVED};

/// A part is acted on whole, so this limit and the next bound how long a job takes to stop.
pub const MAX_CALLS_BY_ID: usize = 40;
const MAX_BODY_BYTES: usize = 128 << 20;
const NO_IDENTITY: &str = "an older version planned this job, and kept too little to tell the message from another with its id; plan a new job";

/// What one scan finds of a batch.
pub struct Part<'a> {
    action: Action,
    unseen: HashMap<i64, &'a Item>,
    handles: HashSet<&'a str>,
    /// The messages to act on, in the queue's order.
    pub found: Vec<Found<'a>>,
    /// The handles of the batch that other messages have too.
    pub twins: HashSet<&'a str>,
    /// Whether filters can be trusted to select these messages.
    uses_handles: bool,
    /// The room left in each target that refuses messages when it is full.
    pub rooms: HashMap<Name, Room>,
    calls_by_id: usize,
    body_bytes: usize,
    /// Whether the messages selected by handle may include AMQP ones, and may include any others.
    has_amqp: bool,
    has_core: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Seen {
    /// The message is not in this part.
    Other,
    ToActOn,
    /// The item with this message's id has its outcome, and will not be acted on.
    Settled(ItemOutcome),
}

/// Whether `summary` is the message that `item` was planned for. The id alone does not tell,
/// because ids start again on a broker that has lost its data.
pub fn is_item(item: &Item, summary: &MessageSummary) -> bool {
    let identities = item.identity.zip(summary.identity);
    identities.is_none_or(|(planned, seen)| identity::is_same(planned, seen))
}

impl<'a> Part<'a> {
    pub fn new(action: Action, items: &[&'a Item], uses_handles: bool) -> Self {
        Self {
            action,
            unseen: items.iter().map(|item| (item.id, *item)).collect(),
            handles: items.iter().filter_map(|item| item.handle.as_deref()).collect(),
            found: Vec::new(),
            twins: HashSet::default(),
            uses_handles,
            rooms: HashMap::default(),
            calls_by_id: 0,
            body_bytes: 0,
            has_amqp: false,
            has_core: false,
        }
    }

    pub fn is_full(&self) -> bool {
        self.calls_by_id >= MAX_CALLS_BY_ID
            || self.body_bytes >= MAX_BODY_BYTES
            || !self.rooms.values().all(|room| room.is_left())
    }

    pub fn wants_more(&self) -> bool {
        !self.unseen.is_empty() && !self.is_full()
    }

    /// A scan keeps the queue's order only among the AMQP messages and among the others. With both
    /// kinds in a part, only a scan to the end has met every twin that lies ahead of one.
    pub fn has_mixed_protocols(&self) -> bool {
        self.has_amqp && self.has_core
    }

    /// If the part's messages are all AMQP or all not, a filter condition that excludes twins of
    /// the other kind.
    pub fn protocol_condition(&self) -> Option<String> {
        match (self.has_amqp, self.has_core) {
            (true, false) => Some(IS_AMQP.to_owned()),
            (false, true) => Some(format!("NOT {IS_AMQP}")),
            _ => None,
        }
    }

    pub fn has_seen(&self, item: &Item) -> bool {
        !self.unseen.contains_key(&item.id)
    }

    /// Notes the handle of a message that is in the queue and must stay.
    pub fn add_other(&mut self, handle: Option<&str>) {
        if let Some(shared) = handle.and_then(|handle| self.handles.get(handle)) {
            self.twins.insert(shared);
        }
    }

    /// Takes in the next message of the scan. `message` is `None` if the job has no archive.
    pub fn add(&mut self, summary: &MessageSummary, message: Option<&Message>) -> Seen {
        let item = if self.is_full() { None } else { self.unseen.remove(&summary.id) };
        let is_cut = message.is_some_and(|message| message.body_truncated);
        let seen = match item {
            None => Seen::Other,
            Some(item) if !is_item(item, summary) => Seen::Settled(ItemOutcome::Gone),
            Some(Item { identity: None, .. }) => {
                Seen::Settled(ItemOutcome::Skipped(NO_IDENTITY.into()))
            }
            Some(_) if is_cut && self.action.may_destroy() => {
                Seen::Settled(ItemOutcome::Skipped(NOT_ARCHIVED.into()))
            }
            Some(_) => Seen::ToActOn,
        };
        let Some(item) = item.filter(|_| seen == Seen::ToActOn) else {
            self.add_other(summary.handle.as_deref());
            return seen;
        };

        let is_usable = self.uses_handles && item.handle == summary.handle;
        let handle = item.handle.as_deref().filter(|it| is_usable && !self.twins.contains(it));
        if handle.is_none() {
            self.calls_by_id += 1;
            self.add_other(summary.handle.as_deref());
        } else if let Some(message) = message {
            self.has_amqp |= is_cut || message.amqp.is_some();
            self.has_core |= is_cut || message.amqp.is_none();
        }

        self.body_bytes += message.and_then(|it| it.body.as_ref()).map_or(0, String::len);
        if let Some(room) = item.target.as_ref().and_then(|target| self.rooms.get_mut(target)) {
            room.take(message);
        }
        let priority = message.and_then(|message| message.priority);
        self.found.push(Found { id: item.id, handle, target: item.target.as_ref(), priority });
        seen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn item(id: i64, identity: Option<u64>) -> Item {
        Item { handle: Some(format!("{id} orders")), identity, ..Item::new(0, &"node".into(), id) }
    }

    fn summary(id: i64, identity: u64) -> MessageSummary {
        let handle = Some(format!("{id} orders"));
        MessageSummary { id, handle, identity: Some(identity), ..MessageSummary::default() }
    }

    #[test]
    fn an_id_alone_does_not_make_a_message_the_jobs() {
        let items = [item(1, Some(11)), item(2, Some(12)), item(3, None)];
        let mut part = Part::new(Action::Purge, &items.each_ref(), true);
        assert_eq!(part.add(&summary(1, 11), None), Seen::ToActOn);
        assert_eq!(part.add(&summary(2, 99), None), Seen::Settled(ItemOutcome::Gone));
        assert!(matches!(part.add(&summary(3, 13), None), Seen::Settled(ItemOutcome::Skipped(_))));
        assert_eq!(part.found.len(), 1);
        assert!(!part.wants_more());
    }

    #[test]
    fn a_message_that_cannot_be_archived_may_be_moved_but_not_removed() {
        let cut = Message { body_truncated: true, ..Message::default() };
        let items = [item(1, Some(11))];
        let seen =
            |action| Part::new(action, &items.each_ref(), true).add(&summary(1, 11), Some(&cut));
        assert_eq!(seen(Action::Replay), Seen::ToActOn);
        assert_eq!(seen(Action::Delete), Seen::Settled(ItemOutcome::Skipped(NOT_ARCHIVED.into())));
    }
}
