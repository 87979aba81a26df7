//! Browses a queue over Core, leaving its messages as they are.
//!
//! No packet announces the end of a queue. A marker follows each delivery pass, and a pass also
//! stops when the socket is full. So a browser needs a connection on which the broker writes
//! nothing else meanwhile: then only its own frames can fill the socket, and they all precede the
//! marker.

use super::consumer::{Arrival, Consumer, Received};
use super::session::Session;
use crate::protocols::core::Result;

/// A browse blocks the queue's real deliveries, so each pass is limited to this many bytes.
const PASS_BYTES: usize = 128 << 10;
/// About the size of a small message, for sizing a pass that needs only a few.
const TYPICAL_MESSAGE_BYTES: usize = 1 << 10;
/// How many empty passes in a row mean the end of the queue. One is not enough, because the broker
/// can learn one pass late that its socket has room again.
const EMPTY_PASSES_AT_END: u8 = 2;

pub struct Browser {
    consumer: Consumer,
    /// The credit to grant for the next pass, in bytes.
    credit: usize,
    bytes_left: usize,
    is_in_pass: bool,
    empty_passes: u8,
}

impl Browser {
    /// `queue` is `address::queue`: from a bare name the acceptor would strip its `anycastPrefix`,
    /// and so find another queue.
    pub async fn open(session: &Session, queue: &str, filter: &str) -> Result<Self> {
        let mut consumer = Consumer::new(session, None);
        consumer.attach(queue, Some(filter), true).await?;
        let credit = PASS_BYTES;
        Ok(Self { consumer, credit, bytes_left: usize::MAX, is_in_pass: false, empty_passes: 0 })
    }

    /// Sizes the passes for `messages` messages, and stops the browse after `bytes` bytes.
    pub fn limited(self, messages: usize, bytes: usize) -> Self {
        let credit = PASS_BYTES.min(messages.max(1).saturating_mul(TYPICAL_MESSAGE_BYTES));
        Self { credit, bytes_left: bytes, ..self }
    }

    pub fn has_reached_end(&self) -> bool {
        self.empty_passes >= EMPTY_PASSES_AT_END
    }

    pub async fn next(&mut self) -> Result<Option<Arrival>> {
        while !self.has_reached_end() && self.bytes_left > 0 {
            if !std::mem::replace(&mut self.is_in_pass, true) {
                self.consumer.grant(self.credit);
                self.consumer.request_marker();
            }
            if let Received::Message(arrival) = self.consumer.next_in_time().await? {
                return Ok(Some(arrival));
            }
            self.is_in_pass = false;
            self.credit = self.consumer.take_spent();
            self.bytes_left = self.bytes_left.saturating_sub(self.credit);
            let is_empty = self.credit == 0 && !self.consumer.is_within_large_message();
            self.empty_passes = if is_empty { self.empty_passes + 1 } else { 0 };
        }
        Ok(None)
    }

    /// Closes the browser. The broker logs an error if that happens mid-pass, so the pass ends
    /// first.
    pub async fn close(mut self) -> Result<()> {
        if self.is_in_pass {
            self.consumer.revoke_credit();
            while let Received::Message(_) = self.consumer.next_in_time().await? {}
        }
        Ok(())
    }
}
