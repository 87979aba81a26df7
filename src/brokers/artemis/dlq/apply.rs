//! Carries out one batch: a scan finds and archives its messages, and then a few calls act on them.
//!
//! The batch is worked through in [`Part`]s, and each part keeps these rules:
//!
//! - If the job has an archive, a message is saved there before any call acts on it. A message
//!   whose body is truncated is not saved, and is never destroyed by such a job.
//! - A call's messages are marked as begun in the journal before the call is made. If the answer is
//!   lost, they get no outcome and so stay in doubt.
//! - A call reports only a count. If the count falls short, the queue is scanned again to tell
//!   which messages have left.
//! - A message that a partial scan misses is never recorded as gone.

use std::ops::ControlFlow;

use foldhash::{HashMap, HashSet};

use super::calls::{self, Call};
use super::discard::DiscardQueue;
use super::node::{MAX_LISTED, NodeClient};
use super::operations::{self, Operation};
use super::part::{self, MAX_CALLS_BY_ID, Part, Seen};
use super::room::Room;
use super::routes::TargetPath;
use super::targets::CheckedTarget;
use super::{ArtemisDlq, filters};
use crate::brokers::BrokerError;
use crate::brokers::artemis::selector;
use crate::brokers::repair::{Batch, Journal};
use crate::model::Name;
use crate::model::explain::plural::counted;
use crate::model::message::Message;
use crate::model::repair::{Action, Item, ItemOutcome, MessageSummary, ScanEnd};
use crate::protocols::core::CoreError;

const MAX_REMEMBERED_IDS: usize = 500_000;
const NO_SUCH_QUEUE: &str = "AMQ229049";
const ADDRESS_FULL: &str = "AMQ229102";
const HELD: &str = "a consumer holds it, or it is scheduled for a later delivery";
const HIDDEN: &str =
    "its target is full, and the broker hides a message that it could not move until it restarts";
const CALL_FAILED: &str = "it left the queue during a call that failed, most likely by that call";

struct Run<'a> {
    dlq: &'a ArtemisDlq,
    node: &'a NodeClient,
    batch: &'a Batch<'a>,
    journal: &'a mut dyn Journal,
    /// The handles of the messages that are scheduled or in delivery, which no scan shows.
    held_handles: Vec<String>,
    uses_handles: bool,
    discard_queue: Option<DiscardQueue>,
}

/// A call that did not simply act on all of its messages.
struct Shortfall {
    ids: Vec<i64>,
    /// How many messages the call acted on. `None` if the call failed, and there is no telling how
    /// far it got.
    acted: Option<u64>,
    /// The call's error, if the call failed.
    failure: Option<BrokerError>,
}

pub async fn apply(
    dlq: &ArtemisDlq,
    batch: &Batch<'_>,
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    let node = dlq.node();
    if batch.is_archived {
        // Only Core shows whole messages.
        node.connection.link()?;
    }
    let held_handles = Vec::new();
    let mut run =
        Run { dlq, node, batch, journal, held_handles, uses_handles: true, discard_queue: None };
    let outcome = run.all_parts().await;
    if let Some(queue) = run.discard_queue {
        queue.release(&node.connection).await;
    }
    outcome
}

impl<'a> Run<'a> {
    async fn all_parts(&mut self) -> Result<(), BrokerError> {
        let scanned_ids = self.dlq.0.scanned_ids.get(&self.scan_key());
        let (gone, rest): (Vec<&Item>, Vec<&Item>) = self.batch.items.iter().partition(|item| {
            scanned_ids.as_ref().is_some_and(|ids| ids.binary_search(&item.id).is_err())
        });
        self.record_all(gone.iter().map(|item| item.id), &ItemOutcome::Gone);
        if rest.is_empty() {
            return Ok(());
        }

        let held_ids = self.list_held().await?;
        let (held, mut rest): (Vec<&Item>, Vec<&Item>) =
            rest.into_iter().partition(|item| held_ids.contains(&item.id));
        self.record_all(held.iter().map(|item| item.id), &ItemOutcome::Deferred(HELD.into()));

        while !rest.is_empty() && !self.journal.should_stop() {
            let rooms = self.read_rooms(&mut rest).await?;
            if rest.is_empty() {
                break;
            }
            let part = self.read(&rest, rooms).await?;
            // An older broker shows AMQP messages as Core ones, in the queue's order.
            let is_protocol_known = self.node.connection.control()?.lists_amqp();
            let protocol = part.protocol_condition().filter(|_| is_protocol_known);
            let selection = selector::narrowed(self.batch.filter, protocol);
            self.act(calls::plan(&part.found, &part.twins, selection.as_deref())).await?;
            rest.retain(|item| !part.has_seen(item));
            if rest.is_empty() || part.is_full() {
                continue;
            }

            let (present, end) = self.find_present(&rest).await?;
            let absent = match end {
                ScanEnd::Complete => ItemOutcome::Gone,
                ScanEnd::Partial(why) => ItemOutcome::Deferred(why.into()),
            };
            self.record_all(
                rest.iter().map(|it| it.id).filter(|id| !present.contains(id)),
                &absent,
            );
            rest.retain(|item| present.contains(&item.id));
            // A filter misses an AMQP message whose sender has set a property that has the name of
            // one of the broker's own. So try the remaining messages once more, by id.
            if !std::mem::replace(&mut self.uses_handles, false) {
                self.record_all(
                    rest.drain(..).map(|it| it.id),
                    &ItemOutcome::Deferred(HELD.into()),
                );
            }
        }
        Ok(())
    }

    fn scan_key(&self) -> String {
        format!("{:?} {:?}", self.batch.source.name, self.batch.filter)
    }

    fn record_all(&mut self, ids: impl IntoIterator<Item = i64>, outcome: &ItemOutcome) {
        for id in ids {
            self.journal.record(id, outcome.clone());
        }
    }

    /// Notes the handles of the messages that are scheduled or in delivery, and returns their ids.
    async fn list_held(&mut self) -> Result<HashSet<i64>, BrokerError> {
        let source = self.batch.source;
        // The batch has the counters from the job's start.
        let counters = if self.batch.action.may_destroy() {
            self.node.row(&source.name).await?.map(|row| row.counters())
        } else {
            let rows = self.node.recent_rows_on(&source.address).await?;
            rows.iter().find(|row| row.name == source.name).map(|row| row.counters())
        };
        let counters = counters.unwrap_or(source.counters);
        let mut held = Vec::new();
        if (1..=MAX_LISTED).contains(&counters.in_delivery) {
            held.extend(self.node.in_delivery(&source.name).await?);
        }
        if (1..=MAX_LISTED).contains(&counters.scheduled) {
            held.extend(self.node.scheduled(&source.name).await?);
        }
        // A move reaches scheduled messages after those in memory, but before paged ones. So on a
        // paging address, a scheduled twin that was not listed makes filters unsafe.
        if counters.scheduled > MAX_LISTED || held.iter().any(Option::is_none) {
            self.uses_handles = !self.node.is_paging(&source.address).await?;
        }
        self.held_handles = held.iter().flatten().filter_map(filters::handle_of).collect();
        Ok(held.iter().flatten().map(|fields| fields.broker_id).collect())
    }

    /// Reads the free room of each target that refuses messages when it is full. Items for a target
    /// with no room are deferred, and removed from `items`.
    async fn read_rooms(
        &mut self,
        items: &mut Vec<&'a Item>,
    ) -> Result<HashMap<Name, Room>, BrokerError> {
        let targets: HashSet<&Name> = items.iter().filter_map(|it| it.target.as_ref()).collect();
        let mut rooms = HashMap::default();
        for name in targets {
            let checked = self.dlq.checked(self.batch.action, name);
            let Some(target) = checked.filter(|target| target.may_refuse) else { continue };
            let room = Room::read(self.node, &target.address).await?;
            if room.is_left() {
                rooms.insert(name.clone(), room);
                continue;
            }
            let waiting = items.extract_if(.., |item| item.target.as_ref() == Some(name));
            let reason = format!("the queue {name} has no room for more");
            self.record_all(waiting.map(|item| item.id), &ItemOutcome::Deferred(reason.into()));
        }
        Ok(rooms)
    }

    /// Scans for `items` and archives them, until all are found or the part is full.
    async fn read(
        &mut self,
        items: &[&'a Item],
        rooms: HashMap<Name, Room>,
    ) -> Result<Part<'a>, BrokerError> {
        let Batch { action, source, filter, is_archived, .. } = *self.batch;
        let mut part = Part::new(action, items, self.uses_handles);
        part.rooms = rooms;
        for handle in &self.held_handles {
            part.add_other(Some(handle));
        }
        let handles: Option<Vec<&str>> = items.iter().map(|item| item.handle.as_deref()).collect();
        let covering = handles.filter(|_| self.uses_handles).and_then(filters::covering);
        // An expiry takes no count, so a twin anywhere in the queue matters.
        let reads_to_end = action == Action::Expire && self.uses_handles;
        let filter = selector::narrowed(filter, covering);

        let mut archived = Ok(());
        let mut visit = |summary: MessageSummary, message: Option<Message>| {
            match (part.add(&summary, message.as_ref()), message) {
                (Seen::ToActOn, Some(message)) if !message.body_truncated => {
                    archived = self.journal.archive(summary.id, &message)
                }
                (Seen::Settled(outcome), _) => self.journal.record(summary.id, outcome),
                _ => {}
            }
            if archived.is_ok() && (reads_to_end || part.wants_more() || part.has_mixed_protocols())
            {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };

        let scanner = &self.node.scanner;
        let filter = filter.as_deref();
        let end = if is_archived {
            let mut visit = |(summary, message)| visit(summary, Some(message));
            scanner.messages(&source.name, filter, &mut visit).await?
        } else {
            scanner.summaries(&source.name, filter, &mut |summary| visit(summary, None)).await?
        };
        archived?;
        if reads_to_end && end != ScanEnd::Complete {
            for message in &mut part.found {
                message.handle = None;
            }
        }
        Ok(part)
    }

    /// Returns the ids of the `items` that are waiting in the queue, and how the scan ended.
    async fn find_present(
        &mut self,
        items: &[&Item],
    ) -> Result<(HashSet<i64>, ScanEnd), BrokerError> {
        let mut unseen: HashMap<i64, &Item> = items.iter().map(|item| (item.id, *item)).collect();
        let mut present = HashSet::default();
        let mut scanned_ids = Vec::new();
        let mut visit = |summary: MessageSummary| {
            if scanned_ids.len() < MAX_REMEMBERED_IDS {
                scanned_ids.push(summary.id);
            }
            if unseen.remove(&summary.id).is_some_and(|item| part::is_item(item, &summary)) {
                present.insert(summary.id);
            }
            if unseen.is_empty() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let Batch { source, filter, .. } = *self.batch;
        let end = self.node.scanner.summaries(&source.name, filter, &mut visit).await?;
        if !unseen.is_empty() && end == ScanEnd::Complete && scanned_ids.len() < MAX_REMEMBERED_IDS
        {
            scanned_ids.sort_unstable();
            self.dlq.0.scanned_ids.put(&self.scan_key(), scanned_ids.into());
        }
        Ok((present, end))
    }

    async fn act(&mut self, calls: Vec<Call<'_>>) -> Result<(), BrokerError> {
        let mut shortfalls: Vec<Shortfall> = Vec::new();
        for (index, call) in calls.iter().enumerate() {
            let has_failed = shortfalls.last().is_some_and(|last| last.failure.is_some());
            if has_failed || (index > MAX_CALLS_BY_ID && self.journal.should_stop()) {
                break;
            }
            shortfalls.extend(self.make_call(call).await?);
        }
        self.settle(shortfalls).await
    }

    /// Returns the queue that the call moves its messages to, or `None` if the call is not a move.
    /// The inner `Err` is the reason why the call must wait.
    async fn destination(
        &mut self,
        call: &Call<'_>,
    ) -> Result<Result<Option<Name>, Name>, BrokerError> {
        let action = self.batch.action;
        if !action.may_destroy() {
            return Ok(match self.checked(call).map(|checked| checked.route) {
                Some(TargetPath::Local { .. }) => Ok(call.target.cloned()),
                Some(TargetPath::Remote(remote)) => Ok(Some(remote.binding)),
                Some(TargetPath::Blocked(reason)) => Err(reason),
                None => Err("its target has not been checked".into()),
            });
        }
        if action == Action::Expire || call.filter.is_none() {
            return Ok(Ok(None));
        }
        if self.discard_queue.is_none() {
            self.discard_queue = Some(self.dlq.0.discard_queues.get(&self.node.connection).await?);
        }
        Ok(Ok(self.discard_queue.as_ref().map(|queue| queue.name.clone())))
    }

    fn checked(&self, call: &Call<'_>) -> Option<CheckedTarget> {
        self.dlq.checked(self.batch.action, call.target?)
    }

    /// If the answer is lost, the call's messages are left begun and with no outcome.
    async fn make_call(&mut self, call: &Call<'_>) -> Result<Option<Shortfall>, BrokerError> {
        let Batch { action, source, .. } = *self.batch;
        let ids = || call.ids.iter().copied();
        let destination = match self.destination(call).await? {
            Ok(destination) => destination,
            Err(reason) => {
                self.record_all(ids(), &ItemOutcome::Deferred(reason));
                return Ok(None);
            }
        };
        let operation = match &destination {
            Some(queue) => Operation::MoveTo(queue),
            None if action == Action::Expire => Operation::Expire,
            None => Operation::RemoveOne,
        };
        let refusing = call.target.filter(|_| self.checked(call).is_some_and(|it| it.may_refuse));
        let added_before = self.added_to(refusing).await?;
        let control = self.node.connection.control()?;

        self.journal.begin(&call.ids).await?;
        let size = call.ids.len() as u64;
        let error = match operations::call(&control, &source.name, operation, call).await {
            Ok(acted) if acted < size => {
                return Ok(Some(Shortfall {
                    ids: call.ids.clone(),
                    acted: Some(acted),
                    failure: None,
                }));
            }
            Ok(acted) => {
                self.record_all(ids(), &ItemOutcome::Done);
                return if acted == size { Ok(None) } else { Err(too_many(acted, size)) };
            }
            Err(error) => error,
        };

        let failure = self.node.error(&error, &format!("{action} messages of {:?}", source.name));
        let says = |code| matches!(&error, CoreError::Management(text) if text.contains(code));
        if says(NO_SUCH_QUEUE) {
            let queue = call.target.or(destination.as_ref()).map_or("", |name| name);
            let reason = format!("the queue {queue} does not exist");
            self.record_all(ids(), &ItemOutcome::Deferred(reason.into()));
            return Ok(None);
        }
        if says(ADDRESS_FULL) && call.filter.is_none() {
            self.record_all(ids(), &ItemOutcome::Skipped(HIDDEN.into()));
            return Err(failure);
        }
        if !matches!(error, CoreError::Management(_) | CoreError::JolokiaRefused(_)) {
            return Err(failure);
        }

        let added = self.added_to(refusing).await?.zip(added_before);
        let acted = added.map(|(after, before)| after.saturating_sub(before));
        Ok(Some(Shortfall { ids: call.ids.clone(), acted, failure: Some(failure) }))
    }

    /// Reads how many messages have been added to `target`. A failed move does not say how far it
    /// got, but this counter does.
    async fn added_to(&mut self, target: Option<&Name>) -> Result<Option<u64>, BrokerError> {
        let Some(target) = target else { return Ok(None) };
        Ok(self.node.row(target).await?.map(|row| row.counters().added))
    }

    /// Reads the queue again, to tell on which messages the calls have acted.
    async fn settle(&mut self, shortfalls: Vec<Shortfall>) -> Result<(), BrokerError> {
        if shortfalls.is_empty() {
            return Ok(());
        }
        let ids: HashSet<i64> = shortfalls.iter().flat_map(|it| &it.ids).copied().collect();
        let items: Vec<&Item> = self.batch.items.iter().filter(|it| ids.contains(&it.id)).collect();
        let (present, end) = self.find_present(&items).await?;
        let mut outcome = Ok(());
        for shortfall in shortfalls {
            let absent = shortfall.ids.iter().filter(|id| !present.contains(id)).count() as u64;
            for id in &shortfall.ids {
                match (shortfall.outcome(absent, present.contains(id), &end), &end) {
                    (Some(known), _) => self.journal.record(*id, known),
                    (None, ScanEnd::Partial(why)) if outcome.is_ok() => {
                        outcome = Err(BrokerError::transient(format!(
                            "the broker acted on only some messages of a call, and which cannot be told: {why}"
                        )));
                    }
                    (None, _) => {}
                }
            }
            outcome = shortfall.failure.map_or(outcome, Err);
        }
        outcome
    }
}

impl Shortfall {
    /// The outcome for one of the call's messages. `absent` is how many of those messages the scan
    /// did not find. Returns `None` if the outcome is not known.
    fn outcome(&self, absent: u64, is_present: bool, end: &ScanEnd) -> Option<ItemOutcome> {
        // After a failure the count comes from the target's counter, which includes other senders'
        // messages.
        let acted =
            self.acted.map(|acted| if self.failure.is_some() { acted.min(absent) } else { acted });
        match (acted, &self.failure, end) {
            (_, Some(failure), _) if is_present => {
                Some(ItemOutcome::Deferred(failure.to_string().into()))
            }
            (Some(0), _, ScanEnd::Partial(why)) if !is_present => {
                Some(ItemOutcome::Deferred((**why).into()))
            }
            (Some(acted), _, _) if is_present || acted == absent || *end == ScanEnd::Complete => {
                Some(ItemOutcome::by_count(acted, absent, is_present))
            }
            (None, _, ScanEnd::Complete) => Some(ItemOutcome::InDoubt(CALL_FAILED.into())),
            _ => None,
        }
    }
}

fn too_many(acted: u64, size: u64) -> BrokerError {
    BrokerError::input(format!(
        "the broker expired {} in place of {size}, as copies of them arrived during the call",
        counted(acted, "message")
    ))
    .with_remedy("look for those on the expiry address")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_a_partial_scan_misses_is_never_gone() {
        let partial = ScanEnd::Partial("one is in delivery".into());
        let short = |acted| Shortfall { ids: Vec::new(), acted: Some(acted), failure: None };
        assert_eq!(short(0).outcome(2, false, &ScanEnd::Complete), Some(ItemOutcome::Gone));
        assert!(matches!(short(0).outcome(2, false, &partial), Some(ItemOutcome::Deferred(_))));
        assert_eq!(short(2).outcome(2, false, &partial), Some(ItemOutcome::Done));
        assert_eq!(short(1).outcome(2, false, &partial), None);
    }
}
