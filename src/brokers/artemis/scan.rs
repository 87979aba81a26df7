//! Reads a queue's waiting messages, whatever their protocol or size, and leaves them in it.
//!
//! A scan is not a snapshot. It cannot see messages in delivery or scheduled, and the queue can
//! change meanwhile. So the queue's counters from before and after are compared with what was seen,
//! and `End` says what the scan may have missed.
//!
//! If the broker fails to convert an AMQP message, later scans of that queue convert less. A scan
//! for summaries and a search then start again by themselves.

mod amqp_bodies;
mod cursor;
mod listed;

use std::sync::Arc;

use self::cursor::{Bodies, Cursor};
use super::connection::Connection;
use super::control::Control;
use super::listing::{self, QueueRow};
use super::selector;
use crate::brokers::BrokerError;
use crate::brokers::repair::{Browsed, Page, Scan, ScanVisitor, Visitor};
use crate::model::explain::plural::{agreeing, counted};
use crate::model::message::Message;
use crate::model::repair::{MessageSummary, ScanEnd};
use crate::model::stats::queue_snapshot::Counters;
use crate::protocols::core::{self, CoreError};

/// A scan that has to start again remembers this many ids, so as to visit no message twice.
const MAX_REMEMBERED: usize = 250_000;

#[derive(Clone)]
pub struct Scanner {
    connection: Arc<Connection>,
}

impl Scanner {
    pub fn new(connection: Arc<Connection>) -> Self {
        Self { connection }
    }

    pub async fn summaries(
        &self,
        queue: &str,
        filter: Option<&str>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<ScanEnd, BrokerError> {
        let scan = Scan { queue, selector: filter, ..Scan::default() };
        self.scan(scan, &mut |summary, _| visit(summary)).await
    }

    pub async fn scan(
        &self,
        scan: Scan<'_>,
        visit: ScanVisitor<'_>,
    ) -> Result<ScanEnd, BrokerError> {
        let Scan { queue, selector, needs_contents, .. } = scan;
        let bodies = if needs_contents { Bodies::Whole } else { Bodies::None };
        let mut visited = Vec::new();
        let mut is_first = true;
        loop {
            let mut cursor =
                Cursor::open(&self.connection, queue, selector, bodies, usize::MAX).await?;
            let mut earlier = std::mem::take(&mut visited);
            earlier.sort_unstable();
            while let Some(entry) = cursor.next().await? {
                if earlier.binary_search(&entry.id()).is_ok() {
                    continue;
                }
                if visited.len() < MAX_REMEMBERED {
                    visited.push(entry.id());
                }
                if cursor.visit(entry, visit).await?.is_break() {
                    cursor.close().await;
                    return Ok(ScanEnd::Complete);
                }
            }

            match cursor.finish().await? {
                // Start again: the failure has made the next scan of this queue convert less.
                End::FailedConversion if is_first && visited.len() < MAX_REMEMBERED => {
                    is_first = false;
                }
                end => return Ok(end.into()),
            }
        }
    }

    /// A message that cannot be read whole is visited too, with `body_truncated` set.
    pub async fn messages(
        &self,
        queue: &str,
        filter: Option<&str>,
        visit: Visitor<'_, (MessageSummary, Message)>,
    ) -> Result<ScanEnd, BrokerError> {
        let mut cursor =
            Cursor::open(&self.connection, queue, filter, Bodies::Whole, usize::MAX).await?;
        while let Some(entry) = cursor.next().await? {
            let (message, summary) = cursor.read(entry).await?;
            if visit((summary, message)).is_break() {
                cursor.close().await;
                return Ok(ScanEnd::Complete);
            }
        }
        cursor.finish().await.map(ScanEnd::from)
    }

    /// Reads one page of the matching messages. Large bodies are left out.
    pub async fn page(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        let is_wanted = |index, _| index >= page.offset;
        let search =
            Search { bodies: Bodies::Small, expected: page.offset + page.limit, most: page.limit };
        self.search(queue, page.filter.as_deref(), search, is_wanted).await
    }

    pub async fn message(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        let search = Search { bodies: Bodies::Whole, expected: usize::MAX, most: 1 };
        Ok(self.search(queue, None, search, |_, found| found == id).await?.pop())
    }

    /// `is_wanted` is given each message's index among the matches, and its id.
    async fn search(
        &self,
        queue: &str,
        filter: Option<&str>,
        Search { bodies, expected, most }: Search,
        is_wanted: impl Fn(usize, i64) -> bool,
    ) -> Result<Vec<Browsed>, BrokerError> {
        loop {
            let mut cursor =
                Cursor::open(&self.connection, queue, filter, bodies, expected).await?;
            let mut found = Vec::new();
            for index in 0.. {
                let Some(entry) = cursor.next().await? else { break };
                if is_wanted(index, entry.id()) {
                    found.push(cursor.read(entry).await?);
                }
                if found.len() >= most {
                    cursor.close().await;
                    return Ok(found);
                }
            }
            // Messages in delivery are not expected to show, and the result has no way to warn of
            // other omissions.
            match cursor.finish().await? {
                // Each failure leaves less to convert, so the retries end.
                End::FailedConversion => {}
                End::Short { missing } if filter.is_none() => {
                    let cause = shortfall(missing);
                    return Err(BrokerError::transient(format!(
                        "{queue} was not read to its end: {cause}"
                    )));
                }
                _ => return Ok(found),
            }
        }
    }
}

struct Search {
    bodies: Bodies,
    /// How many messages the search is likely to read.
    expected: usize,
    most: usize,
}

/// The queue and filter of one scan, and the connection that it uses.
struct ScanTarget<'a> {
    connection: &'a Connection,
    control: Arc<Control>,
    /// The queue as it was when the scan began.
    queue: QueueRow,
    filter: Option<&'a str>,
}

impl<'a> ScanTarget<'a> {
    async fn find(
        connection: &'a Connection,
        control: Arc<Control>,
        name: &str,
        filter: Option<&'a str>,
    ) -> Result<Self, BrokerError> {
        let action = format!("browse {name:?}");
        // An unbalanced filter could close the parentheses that keep our own conditions in force.
        if filter.is_some_and(|filter| !selector::is_balanced(filter)) {
            let error =
                CoreError::Refused { code: super::core::code::BAD_FILTER, text: String::new() };
            return Err(connection.management_error(&error, &action));
        }
        let queue = find_queue(&control, name).await;
        let queue = queue.map_err(|error| connection.management_error(&error, &action))?;
        Ok(Self { connection, control, queue, filter })
    }

    fn narrowed(&self, condition: String) -> String {
        selector::narrowed(self.filter, Some(condition)).unwrap_or_default()
    }

    fn error(&self, error: &CoreError) -> BrokerError {
        self.connection.browse_error(error, &self.queue.name)
    }

    async fn counters_now(&self) -> core::Result<Counters> {
        let queue = find_queue(&self.control, &self.queue.name).await?;
        if queue.id.0 != self.queue.id.0 {
            return Err(CoreError::Management("the queue was deleted and made again".into()));
        }
        Ok(queue.counters())
    }

    /// The most messages that the scan could have met so far.
    async fn waiting_with_arrivals(&self) -> core::Result<u64> {
        let before = self.queue.counters();
        Ok(before.depth + self.counters_now().await?.added.saturating_sub(before.added))
    }

    /// Whether no message has left the queue since the scan began, and the numbers in delivery and
    /// scheduled are the same.
    async fn is_unchanged(&self) -> Result<bool, BrokerError> {
        let before = self.queue.counters();
        let now = self.counters_now().await.map_err(|error| self.error(&error))?;
        Ok(removed_count(&before, &now) == 0
            && (before.in_delivery, before.scheduled) == (now.in_delivery, now.scheduled))
    }
}

async fn find_queue(control: &Control, name: &str) -> core::Result<QueueRow> {
    let queue = listing::row_named(control, name).await?;
    queue.ok_or_else(|| CoreError::Management("there is no such queue".into()))
}

/// How many messages have left a queue, for any cause.
fn removed_count(before: &Counters, after: &Counters) -> u64 {
    let by_depth =
        (before.depth + after.added.saturating_sub(before.added)).saturating_sub(after.depth);
    let total = |it: &Counters| it.acknowledged + it.expired + it.dead_lettered;
    by_depth.max(total(after).saturating_sub(total(before)))
}

/// What a scan that ran out of messages may have missed.
#[derive(Debug, PartialEq, Eq)]
enum End {
    Complete,
    /// This many messages are in delivery or scheduled.
    Hidden(u64),
    /// A consumer may have held a message just while the scan passed its place.
    Consumed,
    /// Messages left between two pages of a listing, which shifts the rest.
    Shifted,
    Short {
        missing: u64,
    },
    FailedConversion,
}

impl End {
    fn of(before: &Counters, after: &Counters, seen: u64, has_filter: bool, pages: usize) -> Self {
        let left = removed_count(before, after);
        let hidden = |it: &Counters| it.in_delivery + it.scheduled;
        let hidden = hidden(before).max(hidden(after));
        let has_consumers = before.consumers + after.consumers > 0;
        let has_seen_all = after.depth == 0 || (left == 0 && seen >= after.depth);
        let missing = before.waiting().saturating_sub(left + seen);
        if has_seen_all && after.in_delivery + after.scheduled == 0 {
            Self::Complete
        } else if hidden > 0 {
            Self::Hidden(hidden)
        } else if has_consumers {
            Self::Consumed
        } else if left > 0 && pages > 1 {
            Self::Shifted
        } else if missing > 0 && !has_filter {
            Self::Short { missing }
        } else {
            Self::Complete
        }
    }
}

fn shortfall(missing: u64) -> String {
    format!("the broker counts {} more than it showed", counted(missing, "message"))
}

impl From<End> for ScanEnd {
    fn from(end: End) -> Self {
        Self::Partial(match end {
            End::Complete => return Self::Complete,
            End::Hidden(count) => format!(
                "{} in delivery or scheduled",
                agreeing(count, "message is", "messages are")
            ),
            End::Consumed => "the queue has a consumer, which may have held messages".to_owned(),
            End::Shifted => "messages left the queue while it was read".to_owned(),
            End::Short { missing } => shortfall(missing),
            End::FailedConversion => {
                "the broker failed to convert an AMQP message, which the next scan avoids"
                    .to_owned()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(added: u64, depth: u64) -> Counters {
        Counters { added, depth, acknowledged: added - depth, ..Counters::default() }
    }

    #[test]
    fn a_scan_is_complete_only_if_no_match_can_be_elsewhere() {
        let still = queue(10, 10);
        let held = Counters { in_delivery: 2, consumers: 1, ..still };
        let attended = Counters { consumers: 1, ..still };
        let scheduled = Counters { scheduled: 1, ..still };
        for (before, after, seen, has_filter, pages, end) in [
            (&still, &still, 10, false, 1, End::Complete),
            (&still, &still, 3, true, 1, End::Complete),
            (&still, &still, 7, false, 1, End::Short { missing: 3 }),
            (&still, &queue(15, 15), 10, false, 1, End::Complete),
            (&still, &queue(10, 7), 7, false, 1, End::Complete),
            (&still, &queue(10, 7), 7, false, 2, End::Shifted),
            (&held, &still, 8, false, 1, End::Hidden(2)),
            (&still, &scheduled, 0, true, 1, End::Hidden(1)),
            (&attended, &attended, 3, true, 1, End::Consumed),
            (&attended, &attended, 10, false, 1, End::Complete),
            (&held, &queue(10, 0), 0, true, 1, End::Complete),
        ] {
            assert_eq!(
                End::of(before, after, seen, has_filter, pages),
                end,
                "{before:?} {after:?}"
            );
        }
    }
}
