//! One pass through a queue, which merges two sources into the queue's order.
//!
//! A Core browser supplies the messages that Core may deliver, and a management listing supplies
//! the rest. Their filters are complementary, so each message comes from one source. In a deep
//! queue whose head has messages of only one source, that source is read first instead.
//!
//! Every message is listed, and none is read whole, if Core is down or if closing a browser would
//! purge the queue.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::sync::Arc;

use super::amqp_bodies::{AmqpBodies, Place};
use super::listed::Listed;
use super::{End, ScanTarget};
use crate::brokers::BrokerError;
use crate::brokers::artemis::amqp;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::connection::pool::Lease;
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::conversion::{Conversion, JMS_TYPE};
use crate::brokers::artemis::core::browser::Browser;
use crate::brokers::artemis::core::contents;
use crate::brokers::artemis::dlq::{identity, summary};
use crate::brokers::artemis::rows::{self, Row};
use crate::brokers::artemis::view::Fields;
use crate::brokers::repair::{Browsed, ScanVisitor};
use crate::model::body::{Body, Contents};
use crate::model::conventions::Interpreter;
use crate::model::message::{Message, Transport};
use crate::model::repair::MessageSummary;
use crate::protocols::amqp10;
use crate::protocols::core::message::{self, MAX_BODY};
use crate::protocols::core::{self};

/// To find that a source has no match, the broker scans the whole queue. So in a queue deeper than
/// this, a source is asked at the start only if the head has messages of its kind.
const DEEPEST_ALWAYS_MERGED: u64 = 2_000;
const LISTED_BY_OLD_BROKER: u64 = 200;
const HEAD_ROWS: usize = 20;
const LARGEST_LISTED_BODY: usize = 32 << 10;
const LEFT_OUT: &str = "a large body is left out of a list; ask for this message by its id";
const TOO_LARGE: &str = "the body is over 32 MiB or cannot be inflated, so brokerscope does not hold it; use a client of the broker";
const MALFORMED: &str = "this AMQP message is malformed; use a client of the broker";
const WOULD_PURGE: &str = "the queue has purge-on-no-consumers set and no consumer, so reading a message whole would purge it; \
    unset that, or attach a consumer";
const NO_CORE: &str =
    "Core is not connected, and Jolokia shows no message whole; try again when Core is back";
const OLD_BROKER: &str = "before 2.20 the broker lists too little of this AMQP message to read it whole; \
    upgrade it, or use a client of the broker";
const LOOKS_LIKE_AMQP: &str = "its property JMSXGroupSeq makes the broker's filters take it for an AMQP message, \
    so brokerscope cannot read it whole; use a client of the broker";

/// How much of each message is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bodies {
    None,
    Small,
    Whole,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Merged,
    CoreFirst,
    ListedFirst,
}

pub enum Entry {
    Core(message::Message, Box<Fields>),
    Listed(Row, Place),
}

impl Entry {
    pub fn id(&self) -> i64 {
        match self {
            Self::Core(_, fields) => fields.broker_id,
            Self::Listed(row, _) => row.id(),
        }
    }
}

pub struct Cursor<'a> {
    subject: ScanTarget<'a>,
    bodies: Bodies,
    conversion: Conversion,
    order: Order,
    /// Missing while Core is not connected.
    lease: Option<Lease>,
    /// Missing if all messages are listed.
    browser: Option<Browser>,
    next_over_core: Option<(message::Message, Box<Fields>)>,
    listed: Listed,
    amqp_bodies: AmqpBodies,
    seen: u64,
    seen_converted: u64,
}

impl<'a> Cursor<'a> {
    /// `expected` is how many messages the caller is likely to take.
    pub async fn open(
        connection: &'a Connection,
        queue: &str,
        filter: Option<&'a str>,
        bodies: Bodies,
        expected: usize,
    ) -> Result<Self, BrokerError> {
        let lease = match connection.link() {
            Ok(main) => Some(connection.scan_pool.take(connection, &main).await?),
            Err(failure) if connection.jolokia.is_none() => return Err(failure),
            Err(_) => None,
        };
        let control: Arc<Control> = match &lease {
            Some(lease) => lease.control.clone(),
            None => connection.reach_jolokia().await?,
        };
        let subject = ScanTarget::find(connection, control, queue, filter).await?;

        // A Core message that was once an AMQP one looks converted, so only a listing tells which
        // bodies to read over AMQP. A `hyphenated_props:` filter cannot name an annotation, which
        // `Conversion::Jms` needs.
        let is_hyphenated = filter.is_some_and(|filter| filter.contains("hyphenated_props:"));
        let limit = connection.conversion_limit(queue);
        let conversion = if !subject.control.lists_amqp() {
            if is_hyphenated && limit == Conversion::Jms { Conversion::None } else { limit }
        } else if bodies != Bodies::None || is_hyphenated {
            Conversion::None
        } else {
            limit.min(Conversion::Jms)
        };

        let mut cursor = Self {
            listed: Listed::new(filter.map(str::to_owned), expected),
            subject,
            bodies,
            conversion,
            order: Order::Merged,
            lease,
            browser: None,
            next_over_core: None,
            amqp_bodies: AmqpBodies::default(),
            seen: 0,
            seen_converted: 0,
        };
        cursor.start_browser(expected).await.map_err(|error| cursor.subject.error(&error))?;
        Ok(cursor)
    }

    async fn start_browser(&mut self, expected: usize) -> core::Result<()> {
        let ScanTarget { queue, control, .. } = &self.subject;
        let counters = queue.counters();
        // Closing any browser, even one that has read nothing, would purge such a queue.
        let would_purge = queue.purge_on_no_consumers.0 != 0 && counters.consumers == 0;
        let Some(lease) = self.lease.as_ref().filter(|_| !would_purge) else { return Ok(()) };

        if counters.depth > DEEPEST_ALWAYS_MERGED && control.lists_amqp() {
            let head = rows::page(control, &queue.name, None, 0, HEAD_ROWS).await?;
            let is_over_core = |row: &Row| {
                !row.is_amqp() || (!row.is_large() && self.conversion.covers(row.jms_type()))
            };
            if head.iter().all(is_over_core) {
                self.order = Order::CoreFirst;
            } else if !head.iter().any(is_over_core) {
                self.order = Order::ListedFirst;
            }
        }

        let session =
            if self.bodies == Bodies::Whole { &lease.with_bodies } else { &lease.browsing };
        let name = format!("{}::{}", queue.address, queue.name);
        let filter = self.subject.narrowed(self.conversion.over_core());
        let browser = Browser::open(session, &name, &filter).await?;
        self.browser = Some(browser.limited(expected, usize::MAX));
        self.listed =
            Listed::new(Some(self.subject.narrowed(self.conversion.not_over_core())), expected);
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Entry>, BrokerError> {
        let next = self.next_entry().await.map_err(|error| self.subject.error(&error))?;
        self.seen += u64::from(next.is_some());
        Ok(next)
    }

    async fn next_entry(&mut self) -> core::Result<Option<Entry>> {
        let order = self.order;
        let is_listed = match order {
            Order::Merged => match (self.peek_listed().await?, self.peek_core().await?) {
                (Some(listed), Some(core)) => listed < core,
                (_, core) => core.is_none(),
            },
            Order::ListedFirst => {
                self.peek_listed().await?.is_some() || self.peek_core().await?.is_none()
            }
            Order::CoreFirst if self.peek_core().await?.is_some() => false,
            Order::CoreFirst => {
                self.order = Order::ListedFirst;
                if self.seen >= self.subject.waiting_with_arrivals().await? {
                    self.listed.skip_rest();
                }
                self.peek_listed().await?.is_some()
            }
        };

        if is_listed {
            return Ok(self.listed.take().map(|(row, place)| Entry::Listed(row, place)));
        }
        let Some((message, fields)) = self.next_over_core.take() else { return Ok(None) };
        self.seen_converted += u64::from(fields.is_amqp());
        Ok(Some(Entry::Core(message, fields)))
    }

    /// The sort key of the next listed message. A queue is ordered by priority and then by arrival,
    /// and ids rise with arrival.
    async fn peek_listed(&mut self) -> core::Result<Option<(Reverse<i64>, i64)>> {
        let row = self.listed.peek(&self.subject.control, &self.subject.queue.name).await?;
        Ok(row.map(|row| (Reverse(row.number("priority")), row.id())))
    }

    async fn peek_core(&mut self) -> core::Result<Option<(Reverse<i64>, i64)>> {
        if self.next_over_core.is_none()
            && let Some(browser) = &mut self.browser
            && let Some(arrival) = browser.next().await?
        {
            let fields = Fields::from_message(&arrival.message, &Interpreter::default())?;
            let fields = identity::with_contents(fields, &arrival.message);
            self.next_over_core = Some((arrival.message, Box::new(fields)));
        }
        let Some((message, fields)) = &self.next_over_core else { return Ok(None) };
        Ok(Some((Reverse(message.headers()?.priority.into()), fields.broker_id)))
    }

    fn summary(&self, entry: Entry) -> MessageSummary {
        self.summarize(match entry {
            Entry::Core(_, fields) => *fields,
            Entry::Listed(row, _) => identity::fields_of(&row),
        })
    }

    fn summarize(&self, mut fields: Fields) -> MessageSummary {
        fields.resolve_reply_to(&self.subject.connection.naming.get());
        summary::of(fields, self.subject.control.node_hash)
    }

    /// Passes a message to `visit`. A Core message is converted only as far as the visitor asks.
    pub async fn visit(
        &mut self,
        entry: Entry,
        visit: ScanVisitor<'_>,
    ) -> Result<ControlFlow<()>, BrokerError> {
        Ok(match entry {
            _ if self.bodies == Bodies::None => visit(self.summary(entry), &Message::default()),
            Entry::Core(source, fields) => {
                let summary = self.summarize(*fields);
                let message = OnceCell::new();
                visit(summary, &Scanned { cursor: self, source: &source, message })
            }
            listed => {
                let (message, summary) = self.read(listed).await?;
                visit(summary, &message)
            }
        })
    }

    pub async fn read(&mut self, entry: Entry) -> Result<Browsed, BrokerError> {
        let (message, fields) = match entry {
            Entry::Core(source, fields) => {
                (self.read_core(&source).map_err(|error| self.subject.error(&error))?, *fields)
            }
            Entry::Listed(row, place) => {
                (self.read_listed(&row, place).await?, identity::fields_of(&row))
            }
        };
        Ok((self.with_ids(message, &fields), self.summarize(fields)))
    }

    fn with_ids(&self, mut message: Message, fields: &Fields) -> Message {
        message.id = Some(fields.broker_id.to_string());
        message.node = Some(self.subject.connection.endpoint.to_string());
        if message.transport.is_none() {
            let has_core = self.lease.is_some();
            message.transport = Some(if has_core { Transport::Core } else { Transport::Jolokia });
            message.message_id = fields.own_id().map(|id| id.shown().to_string());
        }
        message
    }

    /// The size of the largest body that is read, and the truncation note for a larger one.
    fn body_limit(&self) -> (usize, &'static str) {
        match self.bodies {
            Bodies::Whole => (MAX_BODY, TOO_LARGE),
            _ => (LARGEST_LISTED_BODY, LEFT_OUT),
        }
    }

    fn read_core(&self, source: &message::Message) -> core::Result<Message> {
        let (largest, note) = self.body_limit();
        let mut message = contents::read(source)?;
        match source.plain_body() {
            Ok(body) if body.len() <= largest => contents::set_body(&mut message, &body),
            _ => message.note_truncation(note),
        }
        if self.conversion != Conversion::None && may_have_lost_body(source) {
            message.note_truncation(OLD_BROKER);
        }
        Ok(message)
    }

    async fn read_listed(&mut self, row: &Row, place: Place) -> Result<Message, BrokerError> {
        let (largest, too_large) = self.body_limit();
        let is_too_large = row.is_large() && row.number("persistentSize") > largest as i64;
        let delivery = match (&self.lease, &self.browser) {
            (None, _) => Err(NO_CORE.to_owned()),
            (_, None) => Err(WOULD_PURGE.to_owned()),
            _ if !self.subject.control.lists_amqp() => Err(OLD_BROKER.to_owned()),
            _ if !row.is_amqp() => Err(LOOKS_LIKE_AMQP.to_owned()),
            _ if is_too_large => Err(too_large.to_owned()),
            _ => self.amqp_bodies.read(&self.subject, place, &self.listed.places).await?,
        };

        let (mut message, note) = match &delivery {
            Err(reason) => (row.describe(-1), reason.as_str()),
            Ok(delivery) => {
                let source = amqp10::message::Message::read(&delivery.bytes);
                let is_held = delivery.is_whole() && delivery.size <= largest;
                if is_held && source.is_well_formed {
                    return Ok(amqp::contents::read(&source));
                }
                (amqp::contents::read_headers(&source), if is_held { MALFORMED } else { too_large })
            }
        };
        message.note_truncation(note);
        Ok(message)
    }

    /// Ends the scan where it is.
    pub async fn close(self) {
        let is_idle = match self.browser {
            Some(browser) => browser.close().await.is_ok(),
            None => true,
        };
        if let Some(lease) = self.lease.filter(|_| is_idle) {
            self.subject.connection.scan_pool.give_back(lease);
        }
    }

    /// Ends a scan that has run out of messages, and tells whether it may have missed any.
    pub async fn finish(self) -> Result<End, BrokerError> {
        let end = self.judge().await.map_err(|error| self.subject.error(&error))?;
        self.close().await;
        Ok(end)
    }

    async fn judge(&self) -> core::Result<End> {
        let ScanTarget { connection, control, queue, filter } = &self.subject;
        let before = queue.counters();
        let after = self.subject.counters_now().await?;
        // An older broker lists only the head, so what a filtered scan has not seen may still
        // match.
        let can_judge_filter = filter.is_some()
            && (control.lists_amqp()
                || before.depth <= LISTED_BY_OLD_BROKER
                || (self.browser.is_some() && self.conversion == Conversion::AllSmall));
        let end = End::of(&before, &after, self.seen, can_judge_filter, self.listed.pages_read);

        if self.browser.is_none()
            || self.conversion == Conversion::None
            || self.seen >= after.waiting()
        {
            return Ok(end);
        }
        // The broker does not report a failed conversion, but a listing then has an extra message.
        let arrivals = after.added.saturating_sub(before.added);
        let beyond = (self.seen_converted + arrivals) as usize;
        let converted = self.subject.narrowed(self.conversion.converted());
        // On an older broker, a shortfall may also be a message that lies too deep to be listed.
        let is_suspect = control.lists_amqp() || self.conversion == Conversion::AllSmall;
        let has_failed = (is_suspect && matches!(end, End::Short { .. }))
            || !rows::page(control, &queue.name, Some(&converted), beyond, 1).await?.is_empty();
        if has_failed {
            connection.note_failed_conversion(&queue.name, self.conversion);
        }
        Ok(if has_failed { End::FailedConversion } else { end })
    }
}

/// A Core message that a scan is passing.
struct Scanned<'a> {
    cursor: &'a Cursor<'a>,
    source: &'a message::Message,
    message: OnceCell<Message>,
}

impl Scanned<'_> {
    fn message(&self) -> &Message {
        self.message.get_or_init(|| {
            let read =
                Fields::from_message(self.source, &Interpreter::default()).and_then(|fields| {
                    Ok(self.cursor.with_ids(self.cursor.read_core(self.source)?, &fields))
                });
            read.unwrap_or_else(|error| {
                let mut unread = Message::default();
                unread.note_truncation(&error.to_string());
                unread
            })
        })
    }
}

impl Contents for Scanned<'_> {
    fn body(&self) -> Option<Body<'_>> {
        // Text needs none of the headers, whose conversion would cost more than the search.
        let is_whole = self.cursor.conversion == Conversion::None;
        match self.source.kind() {
            Some(message::Kind::Text) if is_whole => {
                let bytes = self.source.text().ok()?.unwrap_or_default().into_bytes().into();
                Some(Body { bytes, is_text: true, ..Body::default() })
            }
            _ => self.message().body(),
        }
    }

    fn value_of(&self, name: &str) -> Option<String> {
        self.message().value_of(name)
    }

    fn to_message(&self) -> Message {
        self.message().clone()
    }
}

/// Whether conversion to Core may have damaged the body. It keeps only the first Data or Sequence
/// section, and garbles a lone number. A JMS client sends neither several sections nor such a
/// number.
fn may_have_lost_body(source: &message::Message) -> bool {
    const DATA_OR_SEQUENCE: [i64; 2] = [2, 3];
    let has = |name: &str| source.property(name).is_some();
    let is_lossy = match source.property("JMS_AMQP_ORIGINAL_ENCODING") {
        Some(encoding) => encoding.integer().is_some_and(|it| DATA_OR_SEQUENCE.contains(&it)),
        None => has("JMS_AMQP_HEADER") || has("NATIVE_MESSAGE_ID"),
    };
    is_lossy && !has(&format!("JMS_AMQP_MA_{JMS_TYPE}"))
}
