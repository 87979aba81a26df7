//! Turns the broker's statistics into totals that start with the agent and never fall.
//!
//! Those statistics come seconds late and leave AMQP 1.0 clients out. So while the firehose is on,
//! its publish records are a second count of the same messages, and the higher of the two stands.

use foldhash::HashMap;

use super::catalog::Queue;
use crate::model::{Micros, Name};

const MAX_QUEUES: usize = 100_000;
/// By then the statistics have caught up with the last traced message.
const CATCHING_UP: Micros = Micros::minutes(2);

#[derive(Debug, Default)]
struct Book {
    /// The last reading of what was published and taken.
    last: Option<[u64; 2]>,
    added: u64,
    taken: u64,
    /// The two counts since tracing began, which are not in `added` yet.
    counted: u64,
    traced: u64,
    traced_at: Option<Micros>,
    touched_at: Micros,
}

#[derive(Debug, Default)]
pub struct Ledger {
    books: HashMap<Name, Book>,
    /// A queue that appears after the first listing is new, and so are its totals.
    has_listed: bool,
}

impl Ledger {
    pub fn add_traced(&mut self, queue: &Name, now: Micros) {
        if !self.books.contains_key(queue) && self.books.len() < MAX_QUEUES {
            self.books.insert(queue.clone(), Book::default());
        }
        if let Some(book) = self.books.get_mut(queue) {
            (book.traced, book.traced_at, book.touched_at) = (book.traced + 1, Some(now), now);
        }
    }

    /// Returns the messages that were put on the queue and taken from it.
    pub fn read(&mut self, queue: &Queue, now: Micros) -> (u64, u64) {
        let (book, totals) =
            (self.books.entry(queue.name.clone()).or_default(), &queue.message_stats);
        let taken =
            totals.ack.saturating_add(totals.deliver_no_ack).saturating_add(totals.get_no_ack);
        let reading = [totals.publish, taken];
        let before =
            book.last.replace(reading).unwrap_or(if self.has_listed { [0; 2] } else { reading });
        book.touched_at = now;
        book.taken = book.taken.saturating_add(taken.saturating_sub(before[1]));
        book.counted = book.counted.saturating_add(totals.publish.saturating_sub(before[0]));
        let added = book.added.saturating_add(book.counted.max(book.traced));
        if book.traced_at.is_none_or(|at| now - at > CATCHING_UP) {
            (book.added, book.counted, book.traced, book.traced_at) = (added, 0, 0, None);
        }
        (added, book.taken)
    }

    pub fn end_listing(&mut self, now: Micros) {
        self.has_listed = true;
        self.books.retain(|_, book| now - book.touched_at < CATCHING_UP);
    }
}

#[cfg(test)]
mod tests {
    use super::super::catalog::Totals;
    use super::*;

    fn read(ledger: &mut Ledger, second: i64, publish: u64, ack: u64) -> (u64, u64) {
        let queue = Queue {
            name: "q".into(),
            message_stats: Totals { publish, ack, ..Default::default() },
            ..Default::default()
        };
        let totals = ledger.read(&queue, Micros::seconds(second));
        ledger.end_listing(Micros::seconds(second));
        totals
    }

    #[test]
    fn a_message_that_is_both_traced_and_counted_is_added_once() {
        let mut ledger = Ledger::default();
        assert_eq!(read(&mut ledger, 0, 900, 0).0, 0);
        assert_eq!(read(&mut ledger, 1, 905, 0).0, 5);
        (0..10).for_each(|_| ledger.add_traced(&"q".into(), Micros::seconds(2)));
        assert_eq!(read(&mut ledger, 3, 905, 0).0, 15);
        assert_eq!(read(&mut ledger, 8, 915, 0).0, 15);
        assert_eq!(read(&mut ledger, 9, 918, 0).0, 18);
    }

    #[test]
    fn totals_do_not_fall_when_the_statistics_start_again() {
        let mut ledger = Ledger::default();
        read(&mut ledger, 0, 0, 0);
        assert_eq!(read(&mut ledger, 1, 50, 30), (50, 30));
        assert_eq!(read(&mut ledger, 2, 0, 0), (50, 30));
        assert_eq!(read(&mut ledger, 3, 4, 1), (54, 31));
    }
}
