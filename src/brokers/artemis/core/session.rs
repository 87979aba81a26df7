//! A logged-in session: temporary queues, consumers, browsing and sending.

use std::ops::ControlFlow;
use std::sync::Arc;

use super::Result;
use super::client::Client;
use super::consumer::{Arrival, Consumer, Received};
use super::message::BODY_OFFSET;
use super::packet::{Outgoing, TemporaryQueue};
use super::wire::Writer;
use crate::config::{Login, Secret};

/// Our consumers' ids start here, so that a filter can tell our deliveries from an application's.
pub const FIRST_CONSUMER_ID: i64 = 0x6273 << 48;
/// A browse holds up the queue's real deliveries, so each pass is kept this short.
const BROWSE_PASS_BYTES: usize = 128 << 10;
/// About the size of a small message, for sizing a pass that needs only a few.
const TYPICAL_MESSAGE_BYTES: usize = 1 << 10;
/// Newer brokers refuse a frame of over 128 KiB.
const SEND_CHUNK: usize = 100 << 10;
/// A browse ends after this many bytes, however few messages they were.
const BROWSE_BYTES: usize = 2 << 20;

#[derive(Debug)]
struct Channel {
    client: Client,
    id: i64,
    with_bodies: bool,
}

impl Drop for Channel {
    fn drop(&mut self) {
        drop(self.client.ask(self.id, Outgoing::CloseSession));
    }
}

/// Closed when its last clone and its last consumer are dropped.
#[derive(Clone, Debug)]
pub struct Session(Arc<Channel>);

/// The head of a queue.
#[derive(Debug, Default)]
pub struct Browsed {
    pub messages: Vec<Arrival>,
    pub reached_end: bool,
}

impl Session {
    /// Without `with_bodies`, its consumers get only the headers of large messages.
    pub async fn open(client: &Client, login: &Login, with_bodies: bool) -> Result<Self> {
        let password = login.password.as_ref().map(Secret::expose);
        let id = client.create_session(login.user.as_deref(), password, with_bodies).await?;
        client.tell(id, Outgoing::Start);
        Ok(Self(Arc::new(Channel { client: client.clone(), id, with_bodies })))
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }

    pub fn wants_bodies(&self) -> bool {
        self.0.with_bodies
    }

    pub fn tell(&self, packet: Outgoing) {
        self.0.client.tell(self.0.id, packet);
    }

    pub fn ask(&self, packet: Outgoing) -> impl Future<Output = Result<()>> + use<> {
        self.0.client.ask(self.0.id, packet)
    }

    /// Makes a queue and consumes from it. The queue is deleted when the consumer is dropped.
    pub async fn subscribe(&self, queue: TemporaryQueue<'_>, window: usize) -> Result<Consumer> {
        let mut consumer = Consumer::new(self, Some(queue.name));
        self.ask(Outgoing::CreateQueue(queue)).await?;
        consumer.attach(queue.name, None, false).await?;
        consumer.grant(window);
        Ok(consumer)
    }

    /// Reads up to `limit` messages from the head of a queue, leaving them as they are.
    pub async fn browse(&self, queue: &str, limit: usize) -> Result<Browsed> {
        let mut messages = Vec::new();
        let pass = BROWSE_PASS_BYTES.min(limit.saturating_mul(TYPICAL_MESSAGE_BYTES));
        let visit = |arrival| {
            messages.push(arrival);
            if messages.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let reached_end = self.walk(queue, None, pass, BROWSE_BYTES, visit).await?;
        Ok(Browsed { messages, reached_end })
    }

    /// Goes through a whole queue in the same way, until `visit` has seen enough.
    pub async fn scan(
        &self,
        queue: &str,
        filter: Option<&str>,
        visit: impl FnMut(Arrival) -> ControlFlow<()>,
    ) -> Result<()> {
        self.walk(queue, filter, BROWSE_PASS_BYTES, usize::MAX, visit).await.map(drop)
    }

    /// Returns whether it reached the end.
    async fn walk(
        &self,
        queue: &str,
        filter: Option<&str>,
        pass: usize,
        most_bytes: usize,
        mut visit: impl FnMut(Arrival) -> ControlFlow<()>,
    ) -> Result<bool> {
        let mut browser = Consumer::new(self, None);
        browser.attach(queue, filter, true).await?;
        let (mut credit, mut spent, mut was_empty, mut has_enough) = (pass, 0, false, false);
        // No packet announces the end. A marker also comes when a pass stops for another reason,
        // so the end is a pass that had credit and room on the socket, and delivered nothing. It takes
        // two in a row, as the broker can learn late that the socket has room again.
        while pass > 0
            && (spent < most_bytes || (self.wants_bodies() && browser.is_within_large_message()))
        {
            browser.grant(credit);
            browser.request_marker();
            let was_crowded = loop {
                match browser.next_in_time().await? {
                    Received::Message(arrival) => {
                        has_enough = has_enough || visit(arrival).is_break();
                        // Closing during a pass logs an error on the broker. A filtered pass is
                        // not waited for, because it can go through the rest of the queue.
                        if has_enough && filter.is_some() {
                            return Ok(false);
                        }
                    }
                    Received::Marker { was_crowded } => break was_crowded,
                }
            };
            credit = browser.take_spent();
            let is_empty = credit == 0 && !was_crowded && !browser.is_within_large_message();
            if has_enough || (is_empty && was_empty) {
                return Ok(!has_enough);
            }
            was_empty = is_empty;
            // An empty pass counts as a full one, so that a crowded browse ends.
            spent = spent.saturating_add(if credit == 0 { BROWSE_PASS_BYTES } else { credit });
        }
        Ok(false)
    }

    /// Returns once the broker has stored the message. Nothing else may be sending on this session.
    pub async fn send(&self, envelope: &[u8], body: &[u8]) -> Result<()> {
        if envelope.len() + body.len() <= SEND_CHUNK || body.is_empty() {
            let message =
                Writer::default().length(body.len() + BODY_OFFSET).raw(body).raw(envelope);
            return self.ask(Outgoing::Send { message: &message.0 }).await;
        }
        let (first, last) = body.split_at((body.len() - 1) / SEND_CHUNK * SEND_CHUNK);
        self.tell(Outgoing::SendLarge { envelope });
        first
            .chunks(SEND_CHUNK)
            .for_each(|bytes| self.tell(Outgoing::SendChunk { bytes, total: None }));
        self.ask(Outgoing::SendChunk { bytes: last, total: Some(body.len()) }).await
    }
}
