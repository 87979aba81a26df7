//! Samples the messages that wait at the head of a queue.
//!
//! Only a Core browser shows whether a message has been delivered before, so it reads every message
//! that the broker is known to convert safely. The other AMQP messages come from a management
//! listing. Management calls are rate-limited, so most browses go without one.
//!
//! Whether a queue's AMQP messages convert is learnt by reading a few over AMQP. The broker does
//! not report a failed conversion, so one is inferred when the browser twice skips a message that a
//! listing shows. The queue's conversion limit is then tightened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value as Json};
use tokio::time::timeout;

use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::conversion::{Conversion, JMS_TYPE};
use crate::brokers::artemis::core::browser::Browser;
use crate::brokers::artemis::rows;
use crate::brokers::artemis::stats::SessionOwner;
use crate::brokers::artemis::view::{Fields, bare_address};
use crate::model::conventions::Interpreter;
use crate::model::event::{QueuedState, Stage};
use crate::model::stats::queue_snapshot::QueueStats;
use crate::model::{Name, TimeDelta, Timestamp};
use crate::protocols::{amqp10, core};
use crate::{clock, lock};

/// A browse ends after this many bytes, however few messages it has read.
const BROWSE_BYTES: usize = 2 << 20;
/// Management calls are rate-limited, so a queue is not listed again for this long if the Core
/// browser missed nothing.
const LISTING_PAUSE: TimeDelta = TimeDelta::seconds(5);
/// `listMessages` takes no limit but the address's `management-browse-page-size`.
const LONGEST_LISTING: u64 = 1_000;
/// The pause between two attempts to learn whether a queue's AMQP messages convert.
const TRIAL_PAUSE: TimeDelta = TimeDelta::seconds(30);
const MAX_REMEMBERED_QUEUES: usize = 10_000;
/// An AMQP browser is not told of the end of a queue, so it stops after this long with no frame.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct FoundMessage {
    pub fields: Fields,
    pub stage: Stage,
    /// The message was at that stage at some time from `not_before` to `seen_at`.
    pub not_before: Option<Timestamp>,
    pub seen_at: Timestamp,
    pub consumer: Option<SessionOwner>,
}

impl FoundMessage {
    pub fn queued(fields: Fields, seen_at: Timestamp) -> Self {
        let stage = Stage::Queued(QueuedState::Unknown);
        Self { fields, stage, not_before: None, seen_at, consumer: None }
    }
}

#[derive(Default)]
pub struct Head {
    pub messages: Vec<FoundMessage>,
    /// `messages` holds every waiting message.
    pub is_whole: bool,
}

/// What earlier browses have shown of a queue.
#[derive(Clone, Default)]
struct Known {
    next_listing: Timestamp,
    next_trial: Timestamp,
    /// Whether the queue's AMQP messages convert to Core. `None` until some have been checked.
    all_converted: Option<bool>,
    /// The ids of listed messages that the Core browser skipped.
    passed_over: HashSet<i64>,
}

/// The first messages of a queue, from a management listing.
struct Listing {
    at: Timestamp,
    /// Each message, with its [`JMS_TYPE`].
    messages: Vec<(Fields, Option<i64>)>,
    is_whole: bool,
}

pub struct QueueHeads {
    connection: Arc<Connection>,
    interpreter: Interpreter,
    known: Mutex<HashMap<Name, Known>>,
}

/// The parameters of one browse of one queue.
pub struct Request<'a> {
    pub address: &'a str,
    pub queue: &'a QueueStats,
    pub limit: usize,
    /// The address's `management-browse-page-size`.
    pub page_size: u64,
}

impl QueueHeads {
    pub fn new(connection: Arc<Connection>, interpreter: Interpreter) -> Self {
        Self { connection, interpreter, known: Mutex::default() }
    }

    /// Samples the head of a queue. Nothing else may use `link` meanwhile.
    pub async fn read(&self, link: &Link, request: &Request<'_>) -> core::Result<Head> {
        let name = &request.queue.name;
        let mut known = lock(&self.known).get(name).cloned().unwrap_or_default();
        let had_chosen = known.all_converted;
        let mut head = self.read_once(link, request, &mut known).await?;
        if had_chosen.is_none() && known.all_converted == Some(true) {
            head = self.read_once(link, request, &mut known).await?;
        }

        let mut all = lock(&self.known);
        if all.len() >= MAX_REMEMBERED_QUEUES {
            all.clear();
        }
        all.insert(name.clone(), known);
        Ok(head)
    }

    async fn read_once(
        &self,
        link: &Link,
        request: &Request<'_>,
        known: &mut Known,
    ) -> core::Result<Head> {
        let name = &request.queue.name;
        // An older broker lists too little of an AMQP message, so conversion is always tried there.
        let is_trusted = known.all_converted == Some(true) || !link.lists_amqp();
        let trusted = if is_trusted { Conversion::AllSmall } else { Conversion::Jms };
        let conversion = trusted.min(self.connection.conversion_limit(name));
        let is_over_core = |(fields, kind): &(Fields, Option<i64>)| {
            !fields.is_amqp() || conversion.covers(*kind) || !link.lists_amqp()
        };

        let waiting = usize::try_from(request.queue.counters.waiting()).unwrap_or(usize::MAX);
        let has_consumers = request.queue.counters.consumers > 0;
        let is_due = clock::now() >= known.next_listing;

        // To fill its limit, a browser scans past every message that its filter rejects. So in a
        // deep queue, list the head first and ask the browser only for the messages that it can get
        // there.
        let mut listing = None;
        let mut limit = request.limit;
        if is_due && waiting > limit {
            let listed = listing.insert(self.list(link, request, None).await?);
            if !listed.messages.iter().all(is_over_core) {
                limit = listed.messages.iter().filter(|message| is_over_core(message)).count();
            }
        }

        let mut head = self.browse(link, request, conversion, limit).await?;
        let is_short = head.messages.len() < waiting.min(limit);
        // With a consumer, a shortfall is most often a message that has been taken since the count.
        let is_alarming = is_short && (!has_consumers || conversion == Conversion::AllSmall);
        let is_in_doubt = head.messages.len() != waiting || !known.passed_over.is_empty();
        if listing.is_none() && (is_alarming || (is_due && is_in_doubt)) {
            listing = Some(self.list(link, request, None).await?);
        }

        let Some(mut listing) = listing else {
            head.is_whole &= !is_short || known.passed_over.is_empty();
            return Ok(head);
        };

        let delivered: HashSet<i64> = head.messages.iter().map(|it| it.fields.broker_id).collect();
        listing.messages.retain(|(it, _)| it.is_amqp() && !delivered.contains(&it.broker_id));
        let reached = if head.is_whole { Some(&i64::MAX) } else { delivered.iter().max() };
        let passed_over = listing.messages.iter().filter(|message| is_over_core(message));
        let passed_over = passed_over.map(|(fields, _)| fields.broker_id);
        let passed_over = passed_over.filter(|id| Some(id) < reached).collect();
        let before = std::mem::replace(&mut known.passed_over, passed_over);

        // One skip proves nothing: the message may have come or gone between browse and listing.
        let passed_twice: HashSet<i64> = before.intersection(&known.passed_over).copied().collect();
        self.check_conversions(link, request, conversion, &passed_twice).await?;

        let has_unconverted = !listing.messages.iter().all(is_over_core);
        let needs_listings = has_unconverted || !passed_twice.is_empty();
        known.next_listing = if needs_listings { listing.at } else { listing.at + LISTING_PAUSE };
        if has_unconverted && known.all_converted.is_none() && listing.at >= known.next_trial {
            known.next_trial = listing.at + TRIAL_PAUSE;
            known.all_converted = self.all_convert(request, listing.messages.len()).await;
        }

        if !link.lists_amqp() {
            head.is_whole &= listing.messages.is_empty();
            return Ok(head);
        }
        head.is_whole &= listing.is_whole || listing.messages.is_empty();
        let listed = listing.messages.into_iter();
        head.messages.extend(listed.map(|(fields, _)| FoundMessage::queued(fields, listing.at)));
        Ok(head)
    }

    async fn browse(
        &self,
        link: &Link,
        request: &Request<'_>,
        conversion: Conversion,
        limit: usize,
    ) -> core::Result<Head> {
        let began_at = clock::now();
        let queue = format!("{}::{}", request.address, request.queue.name);
        let browser = Browser::open(&link.browsing, &queue, &conversion.over_core()).await?;
        let mut browser = browser.limited(limit, BROWSE_BYTES);

        let mut messages = Vec::new();
        let mut are_all_readable = true;
        for _ in 0..limit {
            let Some(arrival) = browser.next().await? else { break };
            let (stage, not_before) = match arrival.message.delivery_count {
                0 => (Stage::Queued(QueuedState::Undelivered), Some(began_at)),
                _ => (Stage::Delivered, None),
            };
            match Fields::from_message(&arrival.message, &self.interpreter) {
                Ok(mut fields) => {
                    let address = arrival.message.headers()?.address;
                    fields.address = address.map(|it| bare_address(it.decode().into()));
                    let found = FoundMessage::queued(fields, arrival.at);
                    messages.push(FoundMessage { stage, not_before, ..found });
                }
                Err(_) => are_all_readable = false,
            }
        }

        let is_whole = are_all_readable && browser.has_reached_end();
        browser.close().await?;
        Ok(Head { messages, is_whole })
    }

    /// Lists the first messages. With a `filter`, the broker may scan the whole queue.
    async fn list(
        &self,
        link: &Link,
        request: &Request<'_>,
        filter: Option<&str>,
    ) -> core::Result<Listing> {
        let Request { queue, limit, page_size, .. } = *request;
        if page_size.min(queue.counters.depth) > LONGEST_LISTING {
            let rows = rows::page(link, &queue.name, filter, 0, limit).await?;
            let messages = rows.iter().map(|row| (row.fields(&self.interpreter), row.jms_type()));
            let messages = messages.collect();
            let is_whole = rows.len() < limit;
            return Ok(Listing { at: clock::now(), messages, is_whole });
        }

        let resource = format!("queue.{}", queue.name);
        let elements: Vec<Map<String, Json>> = link
            .json(&resource, "listMessagesAsJSON", &[filter.unwrap_or_default().into()])
            .await?;
        let messages = elements.iter().take(limit).filter_map(|element| {
            let jms_type = element.get(JMS_TYPE).and_then(Json::as_i64);
            Some((Fields::from_listing(element, &self.interpreter)?, jms_type))
        });
        let messages: Vec<_> = messages.collect();
        let is_whole = messages.len() == elements.len() && (elements.len() as u64) < page_size;
        Ok(Listing { at: clock::now(), messages, is_whole })
    }

    /// Tightens the queue's conversion limit if a skipped message should have been converted. A
    /// message that the browser keeps skipping is either large or fails its conversion.
    async fn check_conversions(
        &self,
        link: &Link,
        request: &Request<'_>,
        conversion: Conversion,
        passed_over: &HashSet<i64>,
    ) -> core::Result<()> {
        if passed_over.is_empty() {
            return Ok(());
        }
        let converted = self.list(link, request, Some(&conversion.converted())).await?.messages;
        if converted.iter().any(|(fields, _)| passed_over.contains(&fields.broker_id)) {
            self.connection.note_failed_conversion(&request.queue.name, conversion);
        }
        Ok(())
    }

    /// Whether the first small AMQP messages of a queue would all convert, or `None` if that cannot
    /// be told now. Returns `Some(true)` if AMQP is unavailable, as only converting can then tell.
    async fn all_convert(&self, request: &Request<'_>, count: usize) -> Option<bool> {
        let filter = Conversion::Jms.not_over_core() + " AND AMQSize > 0";
        let name = &request.queue.name;
        let mut receiver =
            match self.connection.browse_over_amqp(request.address, name, &filter, 0).await {
                Ok(receiver) => receiver,
                Err(error) => return error.is_permanent().then_some(true),
            };

        receiver.set_credit(count as u32);
        let mut received = 0;
        while received < count {
            let Ok(frame) = timeout(IDLE_TIMEOUT, receiver.next_frame()).await else { break };
            if let Some(delivery) = frame.ok()? {
                if !amqp10::message::Message::read(&delivery.bytes).converts_to_core() {
                    return Some(false);
                }
                received += 1;
            }
        }
        // If none arrived, the messages are all large or have just been consumed.
        (received > 0).then_some(true)
    }
}
