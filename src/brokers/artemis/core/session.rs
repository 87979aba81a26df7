//! A logged-in session: temporary queues, consumers, browsing and sending.

use std::sync::Arc;

use super::Result;
use super::client::Client;
use super::consumer::{Arrival, Consumer, Received};
use super::packet::{Outgoing, TemporaryQueue};
use crate::config::{Login, Secret};

/// Our consumers' ids start here, so that a filter can tell our deliveries from an application's.
pub const FIRST_CONSUMER_ID: i64 = 0x6273 << 48;
/// A browse holds up the queue's real deliveries, so each pass is kept this short.
const BROWSE_PASS_BYTES: usize = 128 << 10;
/// About the size of a small message, for sizing a pass that needs only a few.
const TYPICAL_MESSAGE_BYTES: usize = 1 << 10;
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
        consumer.attach(queue.name, false).await?;
        consumer.grant(window);
        Ok(consumer)
    }

    /// Reads up to `limit` messages from the head of a queue, leaving them as they are.
    pub async fn browse(&self, queue: &str, limit: usize) -> Result<Browsed> {
        let mut browser = Consumer::new(self, None);
        browser.attach(queue, true).await?;
        let pass = BROWSE_PASS_BYTES.min(limit.saturating_mul(TYPICAL_MESSAGE_BYTES));
        let (mut browsed, mut spent) = (Browsed::default(), 0);
        browser.grant(pass);
        // No packet announces the end. A marker also comes when a pass stops for another reason,
        // so the end is a pass that had credit and delivered nothing.
        while browsed.messages.len() < limit && !browsed.reached_end {
            browser.request_marker();
            while let Received::Message(arrival) = browser.next_in_time().await? {
                browsed.messages.push(arrival);
                if browsed.messages.len() >= limit {
                    return Ok(browsed);
                }
            }
            let cost = browser.take_spent();
            browsed.reached_end = cost == 0 && !browser.is_within_large_message();
            spent += cost;
            if spent >= BROWSE_BYTES && !(self.wants_bodies() && browser.is_within_large_message())
            {
                break;
            }
            browser.grant(cost);
        }
        Ok(browsed)
    }
}
