//! Turns a publish or a delivery into observations, for the tap and for the wire.
//!
//! RabbitMQ gives a message no id, so a publish and its deliveries are matched by a hash of the
//! message's content. Identical messages are told apart by numbering their records in order.
//!
//! A reply must be reported on the address that its request gave as reply-to, which need not be a
//! queue. The decoder therefore remembers the reply addresses of recent requests.

use smallvec::SmallVec;

use crate::brokers::rabbitmq::view::{self, DIRECT_REPLY_PREFIX};
use crate::brokers::recent::Recent;
use crate::model::call::Role;
use crate::model::capture::profile::SourceProfile;
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::{Declared, FailureInfo, Place, queues};
use crate::model::event::{CallFields, Stage};
use crate::model::ids::{hash, mix};
use crate::model::time_bounds::TimeBounds;
use crate::model::{MessageEvent, Name, Observation, Timestamp};
use crate::protocols::amqp091::Properties;

/// What the decoder needs from the rest of the adapter.
pub trait QueueContext {
    fn count_publish(&mut self, queue: &Name, at: Timestamp);
    fn is_dead_letter_queue(&self, queue: &str) -> bool;
    fn dead_letter_conventions(&self) -> &[Declared] {
        &[]
    }
    fn is_stream(&self, queue: &str) -> bool;
    /// Whether `queue` would dead-letter a message with this key out of the source's sight.
    fn hides_rejection(&self, _queue: &str, _key: &str) -> bool {
        false
    }
}

/// Counts the records of identical messages. A queue delivers such messages in the order of their
/// arrival.
#[derive(Default)]
struct Repeats {
    published: u32,
    delivered: u32,
    redelivered: u32,
}

pub struct Decoder {
    source: SourceProfile,
    interpreter: Interpreter,
    sees_direct_replies: bool,
    /// Keeps the messages that have no id apart from those of an earlier capture.
    salt: u64,
    repeats: Recent<Repeats>,
    reply_addresses: Recent<()>,
}

/// One publish or one delivery.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub properties: Properties<'a>,
    pub identity: u64,
    pub exchange: &'a str,
    pub key: &'a str,
    /// The queues that a publish has reached, or the one that a delivery came from.
    pub queues: &'a [&'a str],
    /// `queues` is known to have all that a publish reached.
    pub has_all_queues: bool,
    /// `None` for a publish.
    pub is_redelivery: Option<bool>,
    pub at: Timestamp,
    /// Gives an event its stage, its times and its client.
    pub stamp: &'a dyn Fn(&mut MessageEvent),
}

impl Decoder {
    pub fn new(
        source: SourceProfile,
        interpreter: Interpreter,
        sees_direct_replies: bool,
        salt: u64,
    ) -> Self {
        let (repeats, reply_addresses) = Default::default();
        Self { source, interpreter, sees_direct_replies, salt, repeats, reply_addresses }
    }

    /// `content` is the message's [`view::identity`].
    pub fn salted(&self, content: u64, properties: &Properties) -> u64 {
        let has_id = properties.message_id.or(properties.correlation_id).is_some();
        if has_id { content } else { mix(content, self.salt) }
    }

    pub fn read(
        &mut self,
        record: &Record,
        context: &mut impl QueueContext,
        found: &mut Vec<Observation>,
    ) {
        let Record { ref properties, exchange, key, queues, .. } = *record;
        // A message that reached no queue is reported under its routing key.
        let first = queues.first().copied().unwrap_or(if key.is_empty() { exchange } else { key });
        let first_call = view::read_call(properties, first, &self.interpreter);
        let fault_to = first_call.request.as_ref().and_then(|details| details.fault_to.as_ref());
        for reply_to in first_call.reply_to.iter().chain(fault_to) {
            self.reply_addresses.entry(hash(0, reply_to.address.as_bytes()));
        }
        if queues.is_empty() && is_lost_request(record, &first_call) {
            let event =
                MessageEvent { stage: Stage::Unroutable, ..self.event(record, first.into()) };
            return found.push(view::with_call(event, first_call).into());
        }

        let places = self.live_queues(record, &first_call, context, found);
        // Deliveries from a stream are not followed.
        let is_unwatched = |queue: &Name| match queue.starts_with(DIRECT_REPLY_PREFIX) {
            true => !self.sees_direct_replies,
            false => context.is_stream(queue),
        };
        let is_followed = !places.iter().any(is_unwatched);
        let addresses = self.addresses(record, &first_call, places);
        let calls = std::iter::repeat_n(first_call, addresses.len());
        for (address, mut call) in addresses.into_iter().zip(calls) {
            if call.reply_to.is_some() && *address != *first {
                call = view::read_call(properties, &address, &self.interpreter);
            }
            let mut event = self.event(record, address);
            event.source.sees_deliveries &= is_followed;
            if let Some(reply_to) = &call.reply_to {
                // The Stream protocol is not seen, so a reply may reach a stream unseen.
                call.reply_to_matches_wildcard &= !context.is_stream(&reply_to.address);
                event.hides_rejection = context.hides_rejection(&event.address, key);
            }
            found.push(view::with_call(event, call).into());
        }
    }

    /// Reads a message that a dead-letter exchange has routed to `queue`.
    pub fn read_dead_letter(
        &self,
        record: &Record,
        queue: Name,
        context: &impl QueueContext,
    ) -> Option<Observation> {
        view::read_call(&record.properties, &queue, &self.interpreter).reply_to?;
        // The broker notes the time in whole seconds, so the record's own is closer.
        let failure = FailureInfo { failed_at: None, ..failure(record, &queue, context)? };
        self.dead_letter_event(record, &failure, queue)
    }

    /// The addresses to report a record on. For a request these are the queues that it reached. For
    /// a reply it is what the request gave as reply-to, which is up to the two applications: a
    /// queue, a routing key, an exchange, or "exchange/key".
    fn addresses(
        &self,
        record: &Record,
        call: &CallFields,
        mut queues: SmallVec<[Name; 2]>,
    ) -> SmallVec<[Name; 2]> {
        let Record { exchange, key, .. } = *record;
        if exchange.is_empty() || call.role != Role::Any {
            return queues;
        }

        let is_named = |address: &str| match &call.reply_to {
            Some(own) => *own.address == *address,
            None => self.reply_addresses.contains(hash(0, address.as_bytes())),
        };
        let both = format!("{exchange}/{key}");
        let others = [&*both, key, exchange].into_iter().filter(|other| !other.is_empty());
        let named: SmallVec<[&str; 3]> = others.clone().filter(|other| is_named(other)).collect();
        let is_settled = !named.is_empty() || queues.iter().any(|queue| is_named(queue));
        if !named.is_empty() {
            queues.retain(|queue| is_named(queue));
        }

        // From another node, a reply's record can come before that of its request.
        let may_be_early = !is_settled && call.reply_to.is_none() && !call.echoes.is_empty();
        for other in others.filter(|other| may_be_early || named.contains(other)) {
            if queues.iter().all(|queue| **queue != *other) {
                queues.push(other.into());
            }
        }
        queues
    }

    /// Counts the first delivery of the first message with this identity, which is not [read](Self::read).
    pub fn note_first_delivery(&mut self, identity: u64, queue: &str) {
        self.repeats.entry(hash(identity, queue.as_bytes())).delivered = 1;
    }

    /// Equal messages are numbered in the order of their records, and each gets its own identity.
    fn event(&mut self, record: &Record, address: Name) -> MessageEvent {
        let repeats = self.repeats.entry(hash(record.identity, address.as_bytes()));
        let sent = TimeBounds::seen_at(record.at);
        let mut event =
            MessageEvent::new(self.source, address, record.identity, Stage::Published, sent);
        (record.stamp)(&mut event);
        let number = match record.is_redelivery {
            None => {
                let number = repeats.published;
                repeats.published = number.saturating_add(1);
                // Which repeat a delivery belongs to is a guess, so no repeat counts as never
                // delivered.
                event.source.sees_deliveries = number == 0;
                number
            }
            Some(is_redelivery) => {
                let delivered = repeats.delivered.saturating_add((!is_redelivery).into());
                repeats.delivered = delivered.min(repeats.published.max(1));
                repeats.redelivered = repeats.redelivered.saturating_add(is_redelivery.into());
                event.redeliveries = repeats.redelivered;
                repeats.delivered.saturating_sub(1)
            }
        };
        if number > 0 {
            event.identity = mix(record.identity ^ self.salt, number.into());
        }
        event
    }

    /// Counts a publish, and reports the dead letters among its queues. Returns the other queues.
    fn live_queues(
        &self,
        record: &Record,
        call: &CallFields,
        context: &mut impl QueueContext,
        found: &mut Vec<Observation>,
    ) -> SmallVec<[Name; 2]> {
        let mut live = SmallVec::new();
        for &queue in record.queues {
            let queue = Name::from(queue);
            if record.is_redelivery.is_none() {
                context.count_publish(&queue, record.at);
            }
            // aio-pika has an expired request dead-lettered to its caller's reply queue.
            let is_returned = |failure: &FailureInfo| {
                failure.is_expiry() && call.reply_to.as_ref().is_some_and(|it| it.address == queue)
            };
            let failure = failure(record, &queue, context);
            match failure.filter(|it| context.is_dead_letter_queue(&queue) || is_returned(it)) {
                Some(_) if call.reply_to.is_none() => {}
                Some(failure) => found.extend(self.dead_letter_event(record, &failure, queue)),
                None => live.push(queue),
            }
        }
        live
    }

    /// The event for a request that is seen in a dead-letter queue. The broker's own dead-lettering
    /// shows no publish, but a framework's does, and each read of the queue shows a delivery.
    fn dead_letter_event(
        &self,
        record: &Record,
        failure: &FailureInfo,
        queue: Name,
    ) -> Option<Observation> {
        let at = failure.failed_at.unwrap_or(Timestamp::MAX).min(record.at);
        let stage =
            if failure.is_expiry() { Stage::Expired } else { Stage::dead_lettered(queue, None) };
        let sent = TimeBounds::seen_at(at);
        Some(
            MessageEvent::new(self.source, failure.origin.clone()?, record.identity, stage, sent)
                .into(),
        )
    }
}

/// Whether a record with no queue is that of a request which no responder will get. The
/// delayed-message exchange routes its messages later, and a reply may have copied the reply-to.
fn is_lost_request(record: &Record, call: &CallFields) -> bool {
    let Record { properties, exchange, key, .. } = record;
    let is_delayed = properties.headers.is_some_and(|headers| headers.contains_key("x-delay"));
    let is_elsewhere =
        |address: &str| ![*key, *exchange, &format!("{exchange}/{key}")].contains(&address);
    record.has_all_queues
        && !is_delayed
        && call.reply_to.as_ref().is_some_and(|it| is_elsewhere(&it.address))
}

/// What the headers of a message in `queue` say about its failure in another queue.
fn failure(record: &Record, queue: &Name, context: &impl QueueContext) -> Option<FailureInfo> {
    let place = Place { queue, exchange: record.exchange, key: record.key };
    let failure =
        queues::read(context.dead_letter_conventions(), record.properties.headers?, place)?;
    (failure.origin.as_ref() != Some(queue)).then_some(failure)
}
